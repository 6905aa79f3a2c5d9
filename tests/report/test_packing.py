"""Padding, hoisting and packing: against NumPy, the plan's own buffers, and MLIR's `hoist_pad`."""

import json
import math
import random
import re

import numpy as np
import pytest

import autotile
from autotile import Infeasible
from autotile.check.verification import verify
from autotile.frontends.source import load_kernel, shipped_kernels
from autotile.ir.tile_program import Copy
from autotile.ir.trace import follow, start_values
from tests.checks import lowered, simulate
from tests.corruptions import corrupted, nodes
from tests.mlir_oracle import hoist_pad, needs_mlir

SIZES = {"M": 24, "N": 25, "K": 12}
ONE_LEVEL = {"m": 5, "n": 7, "k": 6}
TWO_LEVELS = {"m": (15, 5), "n": (16, 6)}

# The tiles and the other pins; then by tensor, the hoist, the packed shape and the loop that it is built inside.
MATMULS = {
    "H1": (ONE_LEVEL, {}, {"A": (2, [2, 5, 6], "m"), "B": (1, [2, 6, 7], "n")}),
    "H3": (TWO_LEVELS, {}, {"A": (3, [3, 5, 12], "m@outer"), "B": (2, [3, 12, 6], "n@outer")}),
    "H4": (TWO_LEVELS, {}, {"A": (4, [2, 3, 5, 12], None), "B": (3, [2, 3, 12, 6], "m@outer")}),
    "H5": (ONE_LEVEL, {}, {"A": (3, [5, 2, 5, 6], None), "B": (3, [4, 2, 6, 7], None)}),
    "H6": ({"m": 5}, {"transpose": "A"}, {"A": (1, [5, 12, 5], None)}),
    "N8": ({"m": 5, "n": 7}, {}, {"A": (1, [5, 12], "m")}),
}

DOT = """
def dot(X: f32[L], Y: f32[L], S: f32):
    S = 0
    for i in range(L):
        S += X[i] * Y[i]
"""

ROWS = """
def rows(X: {0}[5, 10], Y: {0}[5]):
    for r in range(5):
        Y[r] = {1}
        for c in range(10):
            Y[r] = {2}
"""


def small_integers(kernel, sizes):
    """Sums of their products are exact in any order."""
    rng, tensors = np.random.default_rng(0), load_kernel(kernel, sizes).tensors.values()
    return {t.name: rng.integers(-4, 5, t.shape) for t in tensors if t.role != "temporary"}


def by_tensor(kernel, **options):
    return {entry["tensor"]: entry for entry in autotile.packing(kernel, **options)}


def evaluated(formula, values):
    return eval(str(formula), {"ceildiv": lambda a, b: -(-a // b), "floor": math.floor}, dict(values))


def agrees_with_plan(kernel, sizes, target="scratchpad", **pins):
    """With the sizes known and unknown. Gives the inputs and what the simulator made of them."""
    known = autotile.packing(kernel, target, sizes=sizes, **pins)
    opened = autotile.packing(kernel, target, unknown=list(sizes), **pins)
    loops = autotile.tile(kernel, target, sizes=sizes, cut="none").bands[0].tiles
    pins |= {"fix": dict.fromkeys(loops, 1 << 30) | pins["fix"], "hoist": {"*": 0} | pins["hoist"]}
    arrays = small_integers(kernel, sizes)
    plan, outputs = simulate(kernel, arrays, target, sizes=sizes, cut="none", dense=False, cores=1, **pins)
    buffers = {buffer.name: buffer for buffer in plan.bands[0].buffers}
    for entry, formulas in zip(known, opened, strict=True):
        assert (entry["shape"], entry["hoist"]) == (buffers[entry["buffer"]].shape, buffers[entry["buffer"]].hoist)
        assert [evaluated(size, sizes) for size in formulas["shape"]] == entry["shape"]
        assert all(formulas[key] == entry[key] for key in ("loops", "inside", "slot", "pad"))
    return arrays, outputs


def mlir_matmul(sizes, fix, order, tensor, count, transposed=False):
    """MLIR's shape, and our name for the loop that it is built inside."""
    fix = {loop: np.atleast_1d(tiles).tolist() for loop, tiles in fix.items()}
    depth = max(map(len, fix.values()))
    levels = [[], [], []][:depth]
    for loop in "mnk":
        above = sizes[loop.upper()]
        for level, tile in zip(levels, fix.get(loop, [above] * depth), strict=True):
            level.append(0 if tile == above else tile)
            above = tile
    suffixes = [*["@outer", "@outer2"][: depth - 1], "@SRAM" * (depth > 1)]
    nest = [k + at for tiles, at in zip(levels, suffixes, strict=True) for k in order if tiles["mnk".index(k)]]
    shapes = [[sizes[size] for size in names] for names in ("MK", "KN", "MN")]
    interchange = ["mnk".index(loop) for loop in order]
    found = hoist_pad("linalg.matmul", shapes, levels, interchange, "ABC".index(tensor), count, transposed)
    return found and (found[0], [None, *nest][found[1]])


@pytest.mark.parametrize("case", MATMULS)
def test_hoisted_matmul(case):
    fix, more, expected = MATMULS[case]
    pins = {"fix": fix, "order": "m,n,k", "hoist": {name: count for name, (count, _, _) in expected.items()}, **more}
    found = by_tensor("matmul", sizes=SIZES, **pins)
    assert {name: (found[name]["hoist"], found[name]["shape"], found[name]["inside"]) for name in expected} == expected
    arrays, outputs = agrees_with_plan("matmul", SIZES, **pins)
    assert np.array_equal(outputs["C"], arrays["A"] @ arrays["B"])


@needs_mlir
@pytest.mark.parametrize("case", MATMULS)
def test_mlir_gives_the_expected_shapes(case):
    fix, more, expected = MATMULS[case]
    for name, (count, shape, inside) in expected.items():
        assert mlir_matmul(SIZES, fix, "mnk", name, count, name == more.get("transpose")) == (shape, inside)


def test_h2_unknown_sizes(cli):
    text = shipped_kernels()["matmul"].read_text().replace("M, N, K = 1024, 1024, 1024", "")
    pins = ["--fix=m=5", "--fix=n=7", "--fix=k=6", "--order=m,n,k", "--hoist=A=2", "--hoist=B=1"]
    result = cli("packing", "-", *pins, stdin=text)
    a, b = json.loads(result.out)
    assert a == {
        "band": 0, "tensor": "A", "buffer": "A_local_SRAM", "shape": ["ceildiv(K, 6)", 5, 6], "tile": [5, 6],
        "pad": 0, "hoist": 2, "loops": ["k"], "inside": "m", "slot": ["k // 6"],
    }  # fmt: skip
    assert (b["shape"], b["inside"]) == (["ceildiv(K, 6)", 6, 7], "n")
    assert cli("packing", "matmul", "--unknown", "M,N,K", *pins).out == result.out
    assert json.loads(cli("packing", "-", "-D", "K=13", *pins, stdin=text).out)[0]["shape"] == [3, 5, 6]
    refusal = cli("tile", "-", *pins, stdin=text)
    assert refusal.status == 2 and "-D M=" in refusal.err


@pytest.mark.parametrize("length", [17, 21, 64])
def test_h7_dot_of_unknown_length(write, length):
    pins = {"fix": {"i": (8, 4, 2)}, "hoist": {"X": 2, "Y": 2}}
    for entry in autotile.packing(write(DOT), **pins):
        assert (entry["shape"], entry["inside"]) == ([2, 2, 2], "i@outer")
        assert entry["slot"] == ["i % 8 // 4", "i % 8 % 4 // 2"]
    arrays, outputs = agrees_with_plan(write(DOT), {"L": length}, **pins)
    assert outputs["S"] == arrays["X"] @ arrays["Y"]


@pytest.mark.parametrize("count", [1, 3])
def test_h8_too_large_a_count_is_clamped(write, count):
    pins = {"fix": {"i": 4}, "hoist": {"X": count}}
    entry = by_tensor(write(DOT), sizes={"L": 10}, **pins)["X"]
    assert (entry["shape"], entry["hoist"], entry["inside"]) == ([3, 4], 1, None)
    arrays, outputs = agrees_with_plan(write(DOT), {"L": 10}, **pins)
    assert outputs["S"] == arrays["X"] @ arrays["Y"]


@needs_mlir
def test_mlir_on_unknown_sizes_and_dots(write):
    def ours(kernel, name, **options):
        return [
            re.sub("[A-Z]", "?", n) if isinstance(n, str) else n for n in by_tensor(kernel, **options)[name]["shape"]
        ]

    for name, count in (("A", 2), ("B", 1), ("A", 3), ("B", 3)):
        shape, _ = mlir_matmul(dict.fromkeys("MNK", "?"), ONE_LEVEL, "mnk", name, count)
        assert ours("matmul", name, unknown="M,N,K", fix=ONE_LEVEL, hoist={name: count}) == shape
    for length, tiles, count in (("?", (8, 4, 2), 2), ("?", (8, 4, 2), 3), (10, (4,), 1), (10, (4,), 3)):
        shape, _ = hoist_pad("linalg.dot", [[length], [length], []], [[tile] for tile in tiles], [0], 0, count)
        sizes = {} if length == "?" else {"L": length}
        assert ours(write(DOT), "X", sizes=sizes, fix={"i": tiles}, hoist={"X": count}) == shape


def random_pins(seed):
    """Any order, up to three levels, and some loops left whole at some of them."""
    rng = random.Random(seed)
    sizes, depth = {name: rng.randint(8, 26) for name in "MNK"}, rng.choice([1, 1, 2, 2, 3])
    fix = {}
    for loop in rng.sample("mnk", rng.choice([1, 2, 3, 3])):
        tiles = [rng.randint(4, sizes[loop.upper()] - 1)]
        while len(tiles) < depth:
            tiles.append(rng.choice([tiles[-1], rng.randint(2, tiles[-1]), rng.randint(2, tiles[-1])]))
        fix[loop] = tiles
    hoist = {name: rng.randint(1, len(fix) * depth) for name in "AB"}
    return sizes, {"fix": fix, "order": rng.sample("mnk", 3), "hoist": hoist, "transpose": rng.choice([[], [], ["A"]])}


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sampled
def test_random_hoists_equal_the_plans(seed):
    sizes, pins = random_pins(seed)
    arrays, outputs = agrees_with_plan("matmul", sizes, **pins)
    assert np.array_equal(outputs["C"], arrays["A"] @ arrays["B"])


@needs_mlir
@pytest.mark.parametrize("seed", range(40))
def test_random_hoists_equal_mlir(seed):
    sizes, pins = random_pins(seed)
    for name, entry in by_tensor("matmul", sizes=sizes, **pins).items():
        transposed = name in pins["transpose"]
        if transposed and not entry["loops"]:
            continue  # MLIR 22 writes an invalid slice if it transposes with no packing loop
        theirs = mlir_matmul(sizes, pins["fix"], pins["order"], name, pins["hoist"][name], transposed)
        # Where no tile loop indexes an operand, MLIR takes no slice of it and refuses (N2). Here it moves out whole.
        sliced = pins["fix"].keys() & {"A": "mk", "B": "kn"}[name]
        assert theirs == ((entry["shape"], entry["inside"]) if sliced else None)


@pytest.mark.parametrize("seed", range(12))
def test_slots_and_pads_are_those_of_the_tile_program(seed):
    sizes, pins = random_pins(seed)
    entries = {entry["buffer"]: entry for entry in autotile.packing("matmul", sizes=sizes, **pins)}
    pins["fix"] = dict.fromkeys("mnk", 99) | pins["fix"]
    band = lowered("matmul", "scratchpad", sizes, **pins)[0].nest.bands[0]
    values = start_values(band, (), 0)
    for node in follow(band.body, values):
        if isinstance(node, Copy) and (entry := entries.get(node.write.tensor)):
            assert node.pad == entry["pad"]
        element = {loop.name: start.evaluate(values) for loop, (start, _) in zip(band.loops, node.tile, strict=True)}
        for view in (view for view in node.views if view.buffer in entries and entries[view.buffer]["slot"]):
            slot = [evaluated(index, element) for index in entries[view.buffer]["slot"]]
            assert np.ravel_multi_index(slot, entries[view.buffer]["shape"][: len(slot)]) == view.slot.evaluate(values)


SHIFTED = """
P = 2 * L + 3
def f(X: f16[R, P], W: f16[3], Q: f16[L + 3], Y: f16[R, L]):
    for r in range(2, R):
        for i in range(L - 1):
            for s in range(3):
                Y[r, i] += X[r, 2 * i + s] * W[s] + Q[i // 3]
"""
STEPPED = """
def f(X: f32[L], Y: f32[R]):
    for r in range(R):
        for i in range(0, min(L, 2 * R), 2):
            Y[r] += X[i]
"""


@pytest.mark.parametrize("target", ["scratchpad", "ascend910b"])
@pytest.mark.parametrize("sizes", [{"R": 23, "L": 75}, {"R": 50, "L": 48}], ids=str)
@pytest.mark.parametrize("fix", [{"r": 4}, {"i": 16}, {"r": 3, "i": 16}], ids=str)
@pytest.mark.parametrize("text", [SHIFTED, STEPPED], ids=["shifted", "stepped"])
@pytest.mark.sampled
def test_formulas_of_halos_strides_and_padded_rows(write, text, fix, sizes, target):
    agrees_with_plan(write(text), sizes, target, fix=fix, hoist={"X": 2})


def test_formulas_on_the_cube():
    pins = {"fix": {"m": 32, "n": 16}, "order": "m,n,k", "hoist": {"A": 1, "B": 2}}
    assert by_tensor("matmul", target="ascend910b", unknown="K", **pins)["A"]["shape"] == [32, "16*ceildiv(K, 16)"]
    agrees_with_plan("matmul", {"M": 70, "N": 40, "K": 50}, "ascend910b", **pins)


def test_a_slot_counts_from_the_start_of_its_loop(write):
    text = "def f(X: f32[N], Y: f32[N]):\n for i in range(S + 1, N):\n  Y[i] = X[i]\n"
    (entry,) = autotile.packing(write(text), fix={"i": 4}, hoist=1)
    sizes = {"S": 2, "N": 12}
    assert evaluated(entry["shape"][0], sizes) == 3
    assert [evaluated(entry["slot"][0], sizes | {"i": i}) for i in (3, 6, 7, 11)] == [0, 0, 1, 2]


# Three of MLIR's refusals cannot be written here. N2 pads a value that is no slice, and only tiles of tensors are
# padded. N5 computes an offset in an operation with a region, and a subscript is affine or read from data (N6).
# N7 has a pad value that is an argument or varies by position, and ours follows from the reduction.
REFUSALS = {
    "N1": ("Y[r] += X[r, c]", {}, "X", "no tile loop lies around its transfer"),
    "N3": ("X[r, c] = 2 * X[r, c]; Y[r] += X[r, c]", {"r": 2}, "X", "X[r, c] (line 4) writes it inside the tile loops"),
    "N4": ("Y[r] += X[r, c]", {"r": 2}, "Y", "Y[r] (line 4) writes it inside the tile loops"),
    "N4, two loops": ("Y[r] += X[r, c]", {"r": 2, "c": 4}, "Y", "Y[r] (line 4) writes it inside the tile loops"),
    "N6": ("Y[r] += X[I[r], c]", {"r": 2}, "X", "where its tile lies is read from data"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals_give_their_reason(cli, write, case):
    body, fix, tensor, reason = REFUSALS[case]
    path = write(
        f"def f(X: i32[5, 10], I: i32[5], Y: i32[5]):\n for r in range(5):\n  for c in range(10):\n   {body}\n"
    )
    fix = {"r": 5, "c": 10} | fix
    for command in ("tile", "packing"):
        pins = [f"--fix={loop}={tile}" for loop, tile in fix.items()]
        result = cli(command, path, "-t", "scratchpad", *pins, "--hoist", f"{tensor}=1")
        assert (result.status, result.out, result.err) == (1, "", f"autotile: {tensor} cannot be hoisted: {reason}\n")

    # A hoist of every tensor leaves this one where it is.
    entry = by_tensor(path, fix=fix, hoist=1)[tensor]
    assert (entry["hoist"], entry["loops"], entry.get("refused")) == (0, [], None if case == "N1" else reason)
    x, rows = np.arange(50).reshape(5, 10), np.array([3, 0, 3, 1, 4])
    _, outputs = simulate(path, {"X": x, "I": rows, "Y": np.ones(5, int)}, "scratchpad", fix=fix, hoist=1)
    assert np.array_equal(outputs["Y"], 1 + {"N3": 2 * x, "N6": x[rows]}.get(case, x).sum(1))


@needs_mlir
@pytest.mark.parametrize("fix", [{"m": 5}, {"m": 5, "k": 7}], ids=str)
def test_mlir_refuses_the_accumulator_too(fix):
    assert mlir_matmul(SIZES, fix, "mnk", "C", 1) is None
    with pytest.raises(Infeasible, match="writes it inside the tile loops"):
        autotile.packing("matmul", sizes=SIZES, fix=fix, hoist={"C": 1})


@pytest.mark.parametrize("hoist", [0, 2])
@pytest.mark.parametrize(
    ("dtype", "start", "update", "sign", "reference", "pad", "wrong"),
    [
        ("f32", "0", "Y[r] + X[r, c]", 1, np.sum, 0, 1),
        ("f32", "1", "Y[r] * X[r, c]", 1, np.prod, 1, 0),
        ("f32", "-inf", "max(Y[r], X[r, c])", -1, np.max, "-inf", 99),
        ("f32", "inf", "min(Y[r], X[r, c])", 1, np.min, "inf", -99),
        ("i8", "-128", "max(Y[r], X[r, c])", -1, np.max, -128, 127),
        ("i32", "1000", "min(Y[r], X[r, c])", 1, np.min, 2**31 - 1, -1000),
    ],
)
def test_partial_tiles_are_padded_with_what_is_neutral(write, dtype, start, update, sign, reference, pad, wrong, hoist):
    path, pins = write(ROWS.format(dtype, start, update)), {"fix": {"r": 2, "c": 4}, "hoist": hoist}
    assert by_tensor(path, **pins)["X"]["pad"] == pad
    x = sign * np.random.default_rng(0).integers(1, 4, (5, 10))  # a 0 would change each result but the sum
    assert np.array_equal(simulate(path, {"X": x}, "scratchpad", **pins)[1]["Y"], reference(x, axis=1))

    program, plan = lowered(path, "scratchpad", **pins)
    checks = verify(corrupted(program, nodes(Copy, lambda node: {"pad": None if node.pad is None else wrong})), plan)
    assert [check.name for check in checks if check.faults] == ["results"]


@pytest.mark.parametrize("target", ["scratchpad", "ascend910b"])
@pytest.mark.parametrize("name", shipped_kernels())
def test_whole_tiles_of_shipped_kernels(name, target):
    kernel = load_kernel(name, {})
    sizes, ragged = kernel.sizes, any(statement.ragged for statement in kernel.statements)
    unknown = [size for size, value in sizes.items() if value > 1 and not ragged]
    known, opened = (autotile.packing(name, target, unknown=names) for names in ([], unknown))
    for formulas, entry in zip(opened, known, strict=True):
        for formula, size in zip(formulas["shape"], entry["shape"], strict=True):
            staged = "?" in str(formula) and any("_operand" in own["tensor"] for own in known)
            assert staged or evaluated(formula, sizes) == size


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("matmul --unknown Q", 2, "unknown size 'Q'"),
        ("matmul --unknown K -D K=3", 2, "K is given a value"),
        ("matmul --fix q=3", 2, "unknown loop 'q'"),
        ("matmul --fix m=3 --hoist Z=1", 2, "unknown tensor 'Z'"),
        ("matmul --unknown M --fix m=3,5", 2, "an inner tile cannot exceed"),
        ("matmul --fix m=3 --transpose C", 1, "C cannot be transposed"),
        ("softmax --unknown C --fix c=4", 1, "it stays whole (C) because"),
    ],
)
def test_bad_requests(cli, arguments, status, cause):
    result = cli("packing", *arguments.split())
    assert (result.status, result.out) == (status, "") and cause in result.err
