"""Each vector operation is in a type that its chip has: as it stands, composed exactly, or on the scalar unit."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
from msgspec import structs

import autotile
from autotile import Infeasible, InputError
from autotile.frontends.nest.reader import read_nest
from autotile.ir.tile_program import Compute
from autotile.targets.reader import load_target
from tests.checks import lowered, simulate, verified
from tests.corruptions import broken_rules, buffer, corrupted, nodes

CHIPS = ["ascend910", "ascend310p", "ascend910b", "ascend950"]
NUMPY = {"i8": np.int8, "u8": np.uint8, "i16": np.int16, "i32": np.int32, "u32": np.uint32, "i64": np.int64}


def elementwise(value, dtype, result=None, size=64):
    head = f"def f(A: {dtype}[{size}], B: {dtype}[{size}], Y: {result or dtype}[{size}]):\n"
    return read_nest(f"{head} for i in range({size}):\n  Y[i] = {value}\n", "nest", {})


def row_maximum(dtype):
    text = f"def f(X: {dtype}[5, 300], Y: {dtype}[5]):\n for r in range(5):\n  for c in range(300):\n"
    return read_nest(text + "   Y[r] = max(Y[r], X[r, c])\n", "nest", {})


def methods(program):
    return {node.method for band in program.nest.bands for node, _ in band.instructions() if isinstance(node, Compute)}


def extremes(dtype):
    """Every pair of some values at which types end, or floats stop being exact."""
    info = np.iinfo(NUMPY[dtype])
    values = [info.min, info.min + 1, -1, 0, 1, (1 << 24) + 1, (1 << 24) + 2, info.max - 1, info.max]
    values = [*(value for value in values if info.min <= value <= info.max), 2, 3, 5, 7, 9, 100][:8]
    return np.array(list(itertools.product([*values[:-1], info.max], repeat=2)), NUMPY[dtype]).T


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("dtype", NUMPY)
@pytest.mark.sampled
def test_integers_are_exact_at_their_extremes(dtype, target):
    a, b = extremes(dtype)
    cases = {f"A[i] {sign} B[i]": getattr(operator, name) for sign, name in (("<", "lt"), ("<=", "le"), (">", "gt"))}
    cases |= {"A[i] >= B[i]": operator.ge, "A[i] == B[i]": operator.eq, "A[i] != B[i]": operator.ne}
    cases |= {"A[i] + B[i]": operator.add, "A[i] * B[i]": operator.mul, "max(A[i], B[i])": max}
    cases |= {"abs(A[i])": lambda x, _: abs(x), "A[i] if B[i] > 0 else B[i]": lambda x, y: x if y > 0 else y}
    cases |= {"A[i] // 3": lambda x, _: x // 3, "A[i] % 7": lambda x, _: x % 7}
    for value, python in cases.items():
        _, found = simulate(elementwise(value, dtype), {"A": a, "B": b}, target)
        wanted = [int(python(x, y)) % (1 << 8 * a.itemsize) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
        assert [value % (1 << 8 * a.itemsize) for value in found["Y"].tolist()] == wanted, value


@pytest.mark.parametrize(
    ("value", "dtype", "scalar"),
    [
        ("A[i] < B[i]", "i32", False),
        ("A[i] >= 0", "i64", False),
        ("A[i] // 16", "u8", False),
        ("A[i] if B[i] > 0 else 3", "i32", False),
        ("A[i] // 16", "i32", True),
        ("A[i] + B[i]", "i64", True),
    ],
)
def test_the_scalar_unit_comes_last(value, dtype, scalar):
    assert ("scalar" in methods(verified(elementwise(value, dtype, "i32"), "ascend910b")[0])) == scalar


def test_the_scalar_unit_has_its_price():
    plan = autotile.tile(elementwise("A[i] + B[i]", "i64", size=1 << 16), "ascend910b", cores=1)
    assert 34 << 16 < plan.cycles < 40 << 16


def test_bf16_goes_through_f32_and_is_rounded_after_each_operation():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 64)).astype(ml_dtypes.bfloat16)
    kernel = elementwise("max(A[i] * B[i] + 0.1, A[i]) / 3", "bf16")
    plan, found = simulate(kernel, {"A": a.astype(np.float32), "B": b.astype(np.float32)}, "ascend910b")
    wanted = np.maximum(a * b + ml_dtypes.bfloat16(0.1), a) / ml_dtypes.bfloat16(3)
    assert np.array_equal(found["Y"], wanted.astype(np.float32))
    assert "f32" in {buffer.dtype for buffer in plan.bands[0].buffers}


def test_the_casts_count_against_the_capacity():
    kernel = elementwise("exp(A[i] + B[i])", "bf16", size=1 << 22)
    with pytest.raises(Infeasible, match="UB needs 245760 B"):
        autotile.tile(kernel, "ascend910b", fix={"i": 12288}, copies=2)


def test_the_950_multiplies_bf16_as_it_is():
    plan = verified(elementwise("A[i] * B[i]", "bf16"), "ascend950")[1]
    assert {buffer.dtype for buffer in plan.bands[0].buffers} == {"bf16"}


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("dtype", ["i8", "u8", "i16", "i32", "i64", "f16", "f32"])
def test_a_maximum_along_rows(dtype, target):
    x = np.random.default_rng(0).integers(0, 100, (5, 300))
    _, found = simulate(row_maximum(dtype), {"X": x, "Y": np.full(5, 98)}, target, fix={"c": 128})
    assert np.array_equal(found["Y"], np.maximum(x.max(1), 98))


def test_the_910_takes_an_f32_maximum_as_a_tree_in_scratch():
    (tree, scratch), (plain, none) = (verified(row_maximum("f32"), target) for target in ("ascend910", "ascend310p"))
    assert "tree" in methods(tree) and "tree" not in methods(plain)
    assert len(scratch.bands[0].buffers) == len(none.bands[0].buffers) + 1


ONLINE = """
def f(X: bf16[4, 96], Y: f32[4]):
    for r in range(4):
        top: bf16 = -inf
        for c in range(96):
            top = running_max(top, X[r, c])
        Y[r] = 0
        for c in range(96):
            Y[r] += exp(X[r, c] - top)
"""


@pytest.mark.parametrize("parts", [1, 2])
def test_a_running_maximum_in_bf16(parts):
    program, _ = verified(read_nest(ONLINE, "nest", {}), "ascend910b", fix={"c": 32}, split={"c": parts})
    assert any(member.reads_early for member in program.nest.bands[0].members) and "scalar" not in methods(program)


GATHER = """
def f(X: f32[8, 64], I: i32[64], Y: f32[8, 64]):
    for r in range(8):
        e: f32[64]
        for c in range(64):
            e[c] = exp(X[r, c])
        for c in range(64):
            Y[r, c] = e[I[c]] + X[r, 2 * (c // 2)]
"""


@pytest.mark.parametrize(("target", "scalar"), [("ascend910", True), ("ascend310p", False)])
def test_a_gather_within_the_vector_memory(target, scalar):
    program, _ = verified(read_nest(GATHER, "nest", {}), target, cut="none")
    assert ("scalar" in methods(program)) == scalar
    plain = nodes(Compute, lambda _: {"method": "vector"})
    assert ("types" in broken_rules(corrupted(program, plain))) == scalar


@pytest.mark.parametrize(
    ("dtype", "target"), [("f64", "ascend950"), ("complex64", "ascend910b"), ("bf16", "ascend310p")]
)
def test_a_type_that_no_unit_has_is_refused_by_name_and_place(dtype, target):
    with pytest.raises(InputError, match=f"nest:3:3: {target} has no instruction for {dtype}"):
        autotile.tile(elementwise("A[i] * B[i]", dtype), target)
    verified(elementwise("A[i]", dtype), target)  # a copy computes nothing


def test_the_checker_names_a_type_that_the_unit_lacks():
    program, _ = lowered(elementwise("A[i] * B[i]", "bf16"), "ascend950")
    assert "no mul for bf16" in broken_rules(structs.replace(program, target=load_target("ascend910b")))["types"]


@pytest.mark.parametrize(("dtype", "fault"), [("f32", "no row_max for f32"), ("i64", "max for i64")])
def test_the_checker_wants_the_tree_and_the_scalar_unit(dtype, fault):
    program, _ = lowered(row_maximum(dtype), "ascend910")
    plain = nodes(Compute, lambda _: {"method": "vector"})
    assert fault in broken_rules(corrupted(program, plain))["types"]


MASKED = """
def f(X: f32[4096, 8704], M: bool[4096, 8704], Y: f32[4096, 8704]):
    for r in range(4096):
        for c in range(8704):
            Y[r, c] = {}
"""


def test_select_keeps_its_8_kib():
    masked, plain = (read_nest(MASKED.format(v), "nest", {}) for v in ("X[r, c] if M[r, c] else 0", "X[r, c] + 1"))
    options = {"target": "ascend910b", "copies": 2}
    autotile.tile(plain, fix={"r": 3, "c": 4096}, **options)  # all of the 192 KiB
    with pytest.raises(Infeasible, match=r"has 188416 B \(196608 B less 8192 B reserved\)"):
        autotile.tile(masked, fix={"r": 2, "c": 5376}, **options)
    assert autotile.unroll(masked, "ascend910b", sizes={}).reserved == {"UB": ((188416, 196608),)}


def test_the_checker_names_the_reserved_bytes():
    program, _ = lowered(elementwise("A[i] if B[i] > 0 else 0", "f32"), "ascend910b")
    faults = broken_rules(corrupted(program, buffer("Y_local_UB", offset=190464)))
    assert faults.keys() == {"reserved bytes"} and "select overwrites [188416, 196608)" in faults["reserved bytes"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('vector.types.exq = ["f16"]', "unknown operator 'exq'"),
        ('vector.types.exp = ["half"]', "unknown type 'half'"),
        ("vector.reserved.select = [64, 32]", "needs start < end"),
        ('atomics.sum = ["f32"]', "unknown reduction 'sum'"),
        ('atomics.add = ["float"]', "unknown type 'float'"),
    ],
)
def test_a_misspelt_rule_is_refused(line, cause, cli, write):
    result = cli("tile", "softmax", "-t", write(f'base = "ascend910b"\n{line}\n', "chip.toml"))
    assert result.status == 2 and cause in result.err


def test_work_on_the_scalar_unit_gets_a_note(write):
    text = "def f(X: {0}[4096], Y: {0}[4096]):\n for i in range(4096):\n  Y[i] = X[i] + X[i]\n"
    slow, fast = (autotile.tile(write(text.format(dtype))) for dtype in ("i64", "i32"))
    assert "S0 runs on the scalar unit" in slow.notes[0] and not fast.notes
