"""The rules of the cube's paths, addresses and sides: the planner keeps each, and `verify` names one that is broken."""

import json

import numpy as np
import pytest
from msgspec import structs

import autotile
from autotile import Infeasible, InputError
from autotile.ir.tile_program import Copy
from tests.checks import lowered, simulate, verified
from tests.composites import composite, op, tensor
from tests.corruptions import broken_rules, corrupted, nodes

# A 910 and a 950 as they would be without the rules. Plans made for these are then held to the real ones.
ANY_WAY = """
base = "ascend910"
[path]
"DDR->L0B".transposes = ["f16", "i8"]
"L1->L0A".transposes = ["f16", "i8"]
"L1->L0B".transposes = ["f16", "i8"]
"""
WITH_BYPASS = 'base = "ascend950"\npath."DDR->L0A" = { pipe = "MTE2", rate = 100 }\n'
SMALL = {"M": 40, "N": 70, "K": 100}


def product(left="m, k", right="k, n", dtype="f16", sizes=(40, 70, 100)):
    wide = {"f16": "f32", "i8": "i32"}[dtype]
    return f"""
    M, N, K = {sizes}
    def f(A: {dtype}[{left.upper()}], B: {dtype}[{right.upper()}], C: {wide}[M, N]):
        for m in range(M):
            for n in range(N):
                C[m, n] = 0
                for k in range(K):
                    C[m, n] += A[{left}] * B[{right}]
    """


def failed(cli, write, kernel, plan, target):
    """The checks that a plan fails on a target."""
    result = cli("verify", kernel, "-t", target, "--plan", write(plan.to_json(), "plan.json"))
    assert result.status == 1, result.err
    return {line.partition("FAILED")[0].strip() for line in (result.out + result.err).splitlines() if "FAILED" in line}


def broken_on(program, target):
    return broken_rules(structs.replace(program, target=target)).keys()


@pytest.mark.parametrize("left, right", [("m, k", "k, n"), ("k, m", "n, k")])
def test_only_an_operand_with_k_innermost_skips_l1(write, left, right):
    nest = write(product(left, right, sizes=(16, 16, 256)))
    straight, turned = ("A", "B") if left == "m, k" else ("B", "A")
    assert "L1" in verified(nest)[1].bands[0].flows[turned]
    assert "L1" not in verified(nest, bypass=straight)[1].bands[0].flows[straight]
    with pytest.raises(Infeasible, match=f"{turned} cannot skip L1: the cube wants k innermost"):
        autotile.tile(nest, bypass=turned)


@pytest.mark.parametrize("transpose_b", [False, True])
def test_blocks_skip_l1_only_as_they_lie(write, transpose_b):
    a, b, c = (tensor(name, [64, 64], "float16", nz=True) for name in "abc")
    ops = [op("MatMul", [a, b], c, transpose_a=False, transpose_b=transpose_b)]
    path = write(json.dumps(composite([a, b], ops)), "nz.json")
    assert verified(path, bypass="a")[1].bands[0].flows["a"] == ["DDR", "L0A"]
    if transpose_b:
        assert verified(path, bypass="b")[1].bands[0].flows["b"] == ["DDR", "L0B"]
    else:
        with pytest.raises(Infeasible, match="b cannot skip L1"):
            autotile.tile(path, bypass="b")


def test_the_950_has_no_bypass():
    sizes = {"M": 4096, "N": 16, "K": 4096}
    assert all("L1" in autotile.tile("matmul", "ascend950", sizes=sizes).bands[0].flows[name] for name in "AB")
    with pytest.raises(Infeasible, match="A cannot skip L1: there is no path DDR->L0A"):
        autotile.tile("matmul", "ascend950", sizes=sizes, bypass="A")


@pytest.mark.parametrize(
    "kernel, lenient, real, pins",
    [
        ("matmul", WITH_BYPASS, "ascend950", {"bypass": "A"}),
        ("matmul", ANY_WAY, "ascend910", {"bypass": "B"}),
        ("matmul_int8", ANY_WAY, "ascend910", {}),
        ("w4a8", ANY_WAY, "ascend910", {"mixed": True}),
    ],
    ids=["no such path", "a bypass that transposes", "i8 from L1", "i8 that a stage computes"],
)
def test_a_stored_plan_that_breaks_a_path_rule_opens_and_fails_by_name(cli, write, kernel, lenient, real, pins):
    plan = verified(kernel, write(lenient, "lenient.toml"), sizes={"M": 48, "N": 64, "K": 128}, **pins)[1]
    assert failed(cli, write, kernel, plan, real) == {"paths"}


@pytest.mark.parametrize("left, right", [("m, k", "k, n"), ("k, m", "n, k"), ("k, m", "k, n"), ("m, k", "n, k")])
def test_the_vector_unit_transposes_i8_where_no_path_can(write, left, right):
    rng = np.random.default_rng(1)
    a, b = rng.integers(-128, 128, (40, 100), np.int8), rng.integers(-128, 128, (100, 70), np.int8)
    arrays = {"A": a if left == "m, k" else a.T, "B": b if right == "k, n" else b.T}
    plan, results = simulate(write(product(left, right, "i8")), arrays, "ascend310p")
    assert (results["C"] == a.astype(np.int32) @ b.astype(np.int32)).all()
    on_cube = {b.memory: b.tensor for band in plan.bands for b in band.buffers if b.memory in ("L0A", "L0B")}
    assert on_cube == {
        "L0A": "A" if left == "m, k" else "A_transposed",
        "L0B": "B" if right == "n, k" else "B_transposed",
    }


CHANNELS_FIRST = """
def f(X: i8[20, 9, 19], F: i8[24, 20, 3, 3], Y: i32[24, 4, 9]):
    for o in range(24):
        for h in range(4):
            for w in range(9):
                Y[o, h, w] = 0
                for c in range(20):
                    for r in range(3):
                        for s in range(3):
                            Y[o, h, w] += X[c, 2 * h + r, 2 * w + s] * F[o, c, r, s]
"""
FLAT = """
def f(A: i8[24, 40], B: i8[40 * 20], C: i32[24, 20]):
    for m in range(24):
        for n in range(20):
            for k in range(40):
                C[m, n] += A[m, k] * B[20 * k + n]
"""
STRIDED = """
def f(A: i8[24, 40, 3], B: i8[80, 3, 20], C: i32[24, 20]):
    for m in range(24):
        for n in range(20):
            for c in range(40):
                for r in range(3):
                    C[m, n] += A[m, c, r] * B[2 * c, r, n]
"""
CHANGED_EACH_STEP = """
def f(A: i8[2400, 40], B: i8[40, 20], C: i32[3, 2400, 20]):
    for t in range(3):
        for m in range(2400):
            for n in range(20):
                C[t, m, n] = 0
                for k in range(40):
                    C[t, m, n] += A[m, k] * B[k, n]
        for k in range(40):
            for n in range(20):
                B[k, n] = i8(C[t, 0, n] % 7 + k)
"""
RAGGED_SUM = """
def f(A: i8[90, 24], B: i8[90, 20], Off: i32[4], C: i32[3, 24, 20]):
    for g in range(3):
        for m in range(24):
            for n in range(20):
                C[g, m, n] = 0
                for k in range(ragged(Off[g]), ragged(Off[g + 1])):
                    C[g, m, n] += A[k, m] * B[k, n]
"""


@pytest.mark.parametrize("nest", [CHANNELS_FIRST, FLAT, STRIDED, CHANGED_EACH_STEP, RAGGED_SUM], ids=range(5))
def test_other_i8_products_stay_on_the_910s_cube(write, nest):
    plan = verified(write(nest), "ascend910")[1]
    assert any(b.memory == "L0B" and b.tensor.endswith("_transposed") for band in plan.bands for b in band.buffers)
    assert "paths" in broken_on(lowered(write(nest), write(ANY_WAY))[0], autotile.load_target("ascend910"))


def test_pins_on_a_product_with_a_transposed_copy():
    plan = autotile.tile("matmul_int8", "ascend910", fix={"m": 128, "n": 256, "k": (1024, 128)})
    assert plan.bands[-1].tiles == {"m": [128, 128], "n": [256, 256], "k": [1024, 128]}
    with pytest.raises(Infeasible, match=r"A cannot reach the cube: .* L1->L0A cannot transpose i8"):
        autotile.tile("matmul_int8", "ascend910", sizes=SMALL, transpose="A")


@pytest.mark.parametrize("memory, step", [("L0A", 256), ("L0B", 32), ("L0C", 512)])
def test_the_cubes_operands_start_at_whole_blocks(cli, write, memory, step):
    fields = json.loads(autotile.tile("matmul", sizes=SMALL).to_json())
    next(b for b in fields["bands"][0]["buffers"] if b["memory"] == memory)["offset"] += step
    assert failed(cli, write, "matmul", autotile.Plan.from_json(json.dumps(fields)), "ascend910b") == {"alignment"}


STRICT = """
base = "ascend910"
[memory]
UB = { address_align = 2048, reserved = [[0, 96]] }
L1 = { address_align = 4096 }
L0A = { reserved = [[0, 32]] }
"""


@pytest.mark.parametrize("kernel, sizes", [("matmul_bias_gelu", SMALL), ("softmax", {"R": 300, "C": 50})])
def test_every_copy_starts_where_the_target_asks(write, kernel, sizes):
    target, steps = write(STRICT, "strict.toml"), {"UB": 2048, "L1": 4096, "L0A": 512, "L0B": 512, "L0C": 1024}
    assert autotile.verify(kernel, target, sizes=sizes, copies=2).ok
    program = autotile.tile_program(kernel, target, sizes=sizes, copies=2)
    for buffer in (buffer for band in program.bands for buffer in band.buffers.values()):
        starts = (buffer.offset + copy * buffer.bytes for copy in range(buffer.copies))
        assert buffer.memory == "DDR" or all(start % steps[buffer.memory] == 0 for start in starts)


def test_a_scheduled_graph_keeps_the_alignment(cli, write):
    target, sizes = write(STRICT, "strict.toml"), ("-D", "M=40", "-D", "N=70", "-D", "K=100")
    graph = json.loads(cli("emit", "matmul_bias_gelu", "-t", target, *sizes, "--format", "graph").out)
    assert graph["alignment"]["L0A"] == 512 and graph["alignment"]["UB"] == 2048
    assert cli("verify", "matmul_bias_gelu", "-t", target, *sizes, "--cores", 1, "--scheduled").status == 0


def test_a_wide_matrix_moves_row_by_row(write):
    unlimited = write('base = "ascend910b"\npath."DDR->L1".max_pitch = 1000000\n', "unlimited.toml")
    pins = {"fix": {"m": 16, "n": 256, "k": 64}, "cores": 1, "hoist": 0, "bypass": "none"}

    def cycles(width, target):
        return autotile.tile("matmul", target, sizes={"M": 16, "N": width, "K": 64}, **pins).cycles

    assert cycles(65535, "ascend910b") == cycles(65535, unlimited)
    # Each of 256 tiles of B starts 64 transfers of 20 cycles in place of one, on the pipe that binds.
    assert cycles(65536, "ascend910b") - cycles(65536, unlimited) == pytest.approx(256 * 63 * 20, rel=0.06)

    sizes = {"M": 16, "N": 65536, "K": 32}
    good = verified("matmul", "ascend910b", sizes=sizes)[0]
    assert broken_on(lowered("matmul", unlimited, sizes=sizes)[0], good.target) == {"pitch"}
    assert broken_rules(corrupted(good, nodes(Copy, lambda _: {"apart": ()}))).keys() == {"pitch"}


HEADS = """
def q(X: bf16[1, 4096], W: bf16[32 * 128, 4096], Q: bf16[1, 32, 128]):
    for t in range(1):
        for h in range(32):
            for e in range(128):
                a: f32 = 0
                for d in range(4096):
                    a += X[t, d] * W[h * 128 + e, d]
                Q[t, h, e] = bf16(a)
"""


def test_a_loop_that_is_a_side_by_itself_is_cut_between_granules(write):
    nest = write(HEADS)
    assert autotile.tile(nest).bands[0].tiles["e"][0] % 16 == 0
    assert autotile.tile(nest, fix={"h": 1, "e": 43}).bands[0].levels == ["UB"]  # only the vector unit takes it
    with pytest.raises(InputError, match="the tile 43 of e is not a multiple of 16"):
        autotile.tile(nest, fix={"h": 1, "e": (43, 43)})
    program, _ = lowered(nest, fix={"h": (2, 2), "e": 43, "d": 64})
    assert not broken_rules(program)

    def alone(band):
        loops = (structs.replace(loop, tiles=(1, 1)) if loop.name == "h" else loop for loop in band.loops)
        return structs.replace(band, loops=tuple(loops))

    assert "the tile 43 of e is not whole granules of 16" in broken_rules(corrupted(program, alone))["GEMM rules"]


@pytest.mark.parametrize("rows", [("mo", "mi"), ("mi", "mo")])
def test_splitting_a_products_loops_saves_nothing(write, rows):
    extents = {"mo": 64, "mi": 32}
    nest = f"""
    def f(A: f16[64, 32, 2048], B: f16[64, 32, 2048], C: f32[64, 32, 64, 32]):
        for {rows[0]} in range({extents[rows[0]]}):
            for {rows[1]} in range({extents[rows[1]]}):
                for no in range(64):
                    for ni in range(32):
                        C[mo, mi, no, ni] = 0
                        for k in range(2048):
                            C[mo, mi, no, ni] += A[mo, mi, k] * B[no, ni, k]
    """
    common = {"hoist": 0, "split": "none", "bypass": "none"}
    fix = {"k": (256, 64)}
    split = autotile.tile(write(nest), fix=fix | {"mo": 4, "mi": 32, "no": 8, "ni": 32}, **common)
    plain = write(product(right="n, k", sizes=(2048, 2048, 2048)))
    assert split.cycles == autotile.tile(plain, fix=fix | {"m": 128, "n": 256}, **common).cycles


def test_akgs_string_has_no_band_that_transposes(cli):
    groups = cli("tile", "matmul_int8", "-t", "ascend910", "--format", "akg").out.split()
    assert len(groups) == 5 * 4 and set(groups[::4]) == {"0"}
