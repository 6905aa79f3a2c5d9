"""Faults that people who tile kernels have reported, each as a small kernel that invites the same fault."""

import numpy as np
import pytest

import autotile
from autotile import Infeasible, InputError
from autotile.alloc.blocks import Block
from autotile.alloc.placement import place
from autotile.check.simulator import Simulator
from autotile.check.tensors import allocate
from autotile.ir.tile_program import Copy
from autotile.ir.trace import follow, start_values
from tests.checks import lowered, simulate, verified

RNG = np.random.default_rng(0)


def buffers(plan, band=0):
    return {buffer.name: buffer for buffer in plan.bands[band].buffers}


def halves(*shape):
    return RNG.integers(-4, 5, shape).astype(np.float16) / 2


def product(m, n, k, dtype="f16", result="f32"):
    return f"""
        def f(A: {dtype}[{m}, {k}], B: {dtype}[{k}, {n}], C: {result}[{m}, {n}]):
            for m in range({m}):
                for n in range({n}):
                    C[m, n] = 0
                    for k in range({k}):
                        C[m, n] += {result}(A[m, k]) * {result}(B[k, n])
        """


def moves(nest, tensor, **pins):
    """The rows of a tensor that each transfer touches."""
    (band,), found = lowered(nest, **pins)[0].program.bands, set()
    for core in range(band.cores):
        values = start_values(band, (), core)
        for copy in (node for node in follow(band.body, values) if isinstance(node, Copy)):
            if tensor in (copy.write.tensor, copy.value.tensor):
                rows = copy.axes[0]
                found.add(range(rows.start.evaluate(values), rows.stop.evaluate(values)))
    return found


def test_the_second_copy_is_counted(write):
    """triton-lang/triton-ascend#302"""
    nest = write("def double(X: f32[960000]):\n for i in range(960000):\n  X[i] = X[i] * 2\n")
    assert autotile.tile(nest, copies=2).bands[0].tiles["i"] <= [24576]
    with pytest.raises(Infeasible) as refusal:
        autotile.tile(nest, fix={"i": 48000}, copies=2)
    for part in ("UB needs 384000 B and has 196608 B", "X_local_UB f32[48000]: 2 copies", "--fix i=24576"):
        assert part in str(refusal.value)
    plan, outputs = simulate(nest, {"X": np.arange(960000.0)}, fix={"i": 48000}, copies=1)
    assert plan.bands[0].peak == {"UB": 192000} and np.array_equal(outputs["X"], 2 * np.arange(960000))


def test_a_tile_constant_does_not_outlive_its_shape(write):
    """vllm-project/vllm-ascend#12733"""
    nest = write(
        """
        def rope(X: f32[3, 64, 192], Cos: f32[3, 96], Sin: f32[3, 96], Y: f32[3, 64, 192]):
            for t in range(3):
                for h in range(64):
                    for d in range(96):
                        Y[t, h, d] = X[t, h, d] * Cos[t, d] - X[t, h, d + 96] * Sin[t, d]
                        Y[t, h, d + 96] = X[t, h, d + 96] * Cos[t, d] + X[t, h, d] * Sin[t, d]
        """
    )
    with pytest.raises(Infeasible, match="UB needs"):
        autotile.tile(nest, fix={"t": 1, "d": 96, "h": 64}, copies=2)
    x, cos, sin = halves(3, 64, 192), halves(3, 96), halves(3, 96)
    plan, outputs = simulate(nest, {"X": x, "Cos": cos, "Sin": sin}, fix={"t": 1, "d": 96}, copies=2, cores=1)
    assert plan.bands[0].tiles["h"] <= [63]
    a, b, cos, sin = x[..., :96], x[..., 96:], cos[:, None], sin[:, None]
    assert np.array_equal(outputs["Y"], np.concatenate([a * cos - b * sin, b * cos + a * sin], -1))


@pytest.mark.parametrize(("depth", "widest"), [(128, 128), (64, 256)])
def test_l0b_bounds_n_as_well_as_k(depth, widest, write):
    """tile-ai/tilelang-ascend#1312"""
    nest, a, b = write(product(64, 512, 128)), halves(64, 128), halves(128, 512)
    with pytest.raises(Infeasible, match="L0B needs"):
        autotile.tile(nest, fix={"k@L0": depth, "n@L0": widest + 16}, copies=2)
    plan, outputs = simulate(nest, {"A": a, "B": b}, fix={"k": (128, depth), "n": (512, widest)})
    assert buffers(plan)["B_local_L1"].shape == [128, 512]
    assert np.array_equal(outputs["C"], a.astype(float) @ b)


@pytest.mark.parametrize(("pin", "tile"), [(32, 32), (64, 64), (1000, 96)])
def test_the_granule_of_k_follows_the_type(pin, tile, write):
    """tile-ai/tilelang-ascend#1723"""
    nest, a, b = write(product(32, 64, 80, "i8", "i32")), *(RNG.integers(-128, 128, s) for s in ((32, 80), (80, 64)))
    with pytest.raises(InputError, match="48 of k is not a multiple of 32"):
        autotile.tile(nest, fix={"k@L0": 48})
    plan, outputs = simulate(nest, {"A": a, "B": b}, fix={"k@L0": pin})
    assert plan.bands[0].tiles["k"][1] == tile and np.array_equal(outputs["C"], a @ b)


def test_rows_shorter_than_a_block(write):
    """tile-ai/tilelang-ascend#1453"""
    nest = (
        "def f(X: f16[6, 9], Y: f16[6, 9]):\n for r in range(6):\n  for c in range(9):\n   Y[r, c] = X[r, c] + X[r, c]"
    )
    x = halves(6, 9)
    plan, outputs = simulate(write(nest), {"X": x}, fix={"r": 6, "c": 9})
    assert [(b.shape, b.bytes) for b in plan.bands[0].buffers] == [([16, 9], 288)] * 2  # rows adjoin, in whole blocks
    assert np.array_equal(outputs["Y"], 2 * x)


def test_the_padded_tile_is_larger_than_the_axis(write):
    """iree-org/iree#17234"""
    a, b = halves(56, 64), halves(64, 64)
    plan, outputs = simulate(write(product(56, 64, 64)), {"A": a, "B": b}, fix=dict.fromkeys("mnk", (999, 999)))
    assert (buffers(plan)["A_local_L1_local_L0A"].bytes, buffers(plan)["C_local_L0C"].bytes) == (8192, 16384)
    assert plan.ddr_bytes == 56 * 64 * 2 + 64 * 64 * 2 + 56 * 64 * 4
    assert np.array_equal(outputs["C"], a.astype(float) @ b)


def test_the_last_tile_is_not_written_back_whole(write):
    """apache/tvm#10203"""
    nest = write("def tail(X: i32[28], Y: i32[28]):\n for i in range(28):\n  Y[i] = X[i] + 1\n")
    assert np.array_equal(simulate(nest, {"X": np.arange(28)}, fix={"i": 16})[1]["Y"], np.arange(1, 29))
    assert moves(nest, "X", fix={"i": 16}) == moves(nest, "Y", fix={"i": 16}) == {range(16), range(16, 28)}


def test_padding_takes_no_part_in_a_reduction(write):
    """llvm/llvm-project#216517"""
    nest = """
        def max_and_sumexp(X: f32[8, 27], Top: f32[8], Sum: f32[8]):
            for r in range(8):
                Top[r] = X[r, 0]
                Sum[r] = 0
                for c in range(27):
                    Top[r] = max(Top[r], X[r, c])
                    Sum[r] += exp(X[r, c])
        """
    plan, outputs = simulate(write(nest), {"X": -np.ones((8, 27))}, fix={"c": 27})
    assert max(b.shape[-1] for b in plan.bands[0].buffers if b.tensor == "X") == 32
    np.testing.assert_allclose([outputs["Top"], outputs["Sum"]], [[-1] * 8, [9.933] * 8], atol=1e-3)


def test_a_subscript_with_floor_division(write):
    """iree-org/iree#20824"""
    nest = write("def repeat(X: f32[9], Y: f32[18]):\n for i in range(18):\n  Y[i] = X[i // 2]\n")
    assert np.array_equal(simulate(nest, {"X": np.arange(9)}, fix={"i": 9})[1]["Y"], np.arange(18) // 2)
    assert moves(nest, "X", fix={"i": 9}) == {range(5), range(4, 9)}


def test_a_write_with_gaps(write):
    """llvm/llvm-project#54994"""
    nest = write("def odd_slots(X: f32[64], Y: f32[128]):\n for i in range(64):\n  Y[2 * i + 1] = X[i]\n")
    plan, outputs = simulate(nest, {"X": np.arange(64), "Y": np.full(128, 7)})
    assert np.array_equal(outputs["Y"].reshape(64, 2).T, [[7] * 64, range(64)]) and plan.ddr_bytes == 2 * 64 * 4


def test_the_halo_is_smaller_at_the_edge(write):
    """apache/tvm#11428"""
    nest = """
        def pool(X: f32[32, 16], Y: f32[16, 16]):
            for h in range(16):
                for c in range(16):
                    Y[h, c] = X[2 * h, c]
                    for r in range(3):
                        if 2 * h + r >= 1:
                            Y[h, c] = max(Y[h, c], X[2 * h + r - 1, c])
        """
    x = -RNG.integers(1, 99, (32, 16))
    plan, outputs = simulate(write(nest), {"X": x}, fix={"h": 4, "c": 16})
    assert [b.shape for b in plan.bands[0].buffers if b.tensor == "X"] == [[9, 16]]
    assert moves(write(nest), "X", fix={"h": 4, "c": 16}) == {range(8), range(7, 16), range(15, 24), range(23, 32)}
    assert np.array_equal(outputs["Y"], [x[max(2 * h - 1, 0) : 2 * h + 2].max(0) for h in range(16)])


@pytest.mark.parametrize("fix", [{}, {"i": 8, "j": 8}])
def test_a_dependence_of_distance_one_minus_one(fix, write):
    """llvm/llvm-project#196972"""
    nest = "def f(A: i32[33, 33]):\n for i in range(32):\n  for j in range(1, 33):\n   A[i, j] = A[i + 1, j - 1] + 1"
    a = RNG.integers(0, 99, (33, 33))
    plan, outputs = simulate(write(nest), {"A": a}, fix=fix)
    a[:32, 1:] = a[1:, :32] + 1
    assert np.array_equal(outputs["A"], a)
    assert (plan.bands[0].cores, plan.bands[0].schedule) == (1, "{ S0[i, j] -> [i, i + j] }")


def test_what_cannot_be_analysed_is_refused(write):
    """llvm/llvm-project#210585"""
    nest = "def f(A: i32[64]):\n for i in range(1, 8):\n  for j in range(1, 8):\n   A[i * j] = A[i * j - 1] + 1"
    with pytest.raises(InputError, match=r":4:6: the subscript i \* j is not affine"):
        autotile.tile(write(nest))


def test_a_table_is_not_overwritten_inside_the_loop_that_needs_it(write):
    """tile-ai/tilelang-ascend#1156"""
    nest = """
        def carried(X: f32[4, 256], W: f32[256], Y: f32[4, 256]):
            w: f32[256]
            t: f32[4, 256]
            u: f32[4, 256]
            for j in range(256):
                w[j] = exp(W[j])
            for s in range(4):
                for j in range(256):
                    t[s, j] = X[s, j] * w[j]
                for j in range(256):
                    u[s, j] = tanh(t[s, j])
                    Y[s, j] = u[s, j] + t[s, j]
        """
    x, w = RNG.normal(size=(4, 256)), RNG.normal(size=256)
    outputs = simulate(write(nest), {"X": x, "W": w}, fix={"s": 1}, cores=1)[1]
    np.testing.assert_allclose(outputs["Y"], np.tanh(x * np.exp(w)) + x * np.exp(w), rtol=1e-5)


def test_a_dead_buffer_is_subdivided(write):
    """hw-native-sys/pypto#2633"""
    assert place([Block(65536, 0, 1), Block(32768, 1, 2), Block(32768, 1, 2)], [range(65536)]) == [0, 0, 32768]
    nest = """
        def panels(A: f16[16, 128], P: f16[128, 256], Q: f16[128, 128], R: f16[128, 128], C: f32[16, 256],
                   D: f32[16, 128]):
            for m in range(16):
                for n in range(256):
                    C[m, n] = 0
                    for k in range(128):
                        C[m, n] += A[m, k] * P[k, n]
            for m in range(16):
                for n in range(128):
                    D[m, n] = 0
                    for k in range(128):
                        D[m, n] += A[m, k] * Q[k, n]
                        D[m, n] += A[m, k] * R[k, n]
        """
    plan = verified(write(nest), fix=dict.fromkeys("mnk", (256, 256)), copies=1)[1]
    assert max(band.peak["L0B"] for band in plan.bands) == 65536


def test_reuse_does_not_undo_double_buffering():
    """hw-native-sys/pypto#1475"""
    fix = {"b": 1} | dict.fromkeys("mnk", (128, 128))
    program, plan = verified(
        "batch_matmul_cast", sizes={"B": 8, "M": 64, "N": 128, "K": 128}, fix=fix, copies=2, cores=1
    )
    right = buffers(plan)["Keys_local_L1_local_L0B"]
    assert (right.offset, right.bytes, right.copies) == (0, 32768, 2)
    ddr = {name: allocate(tensor) for name, tensor in program.nest.kernel.tensors.items()}
    ddr["Keys"].reshape(8, -1)[:] = np.arange(8)[:, None]
    simulator = Simulator(program, ddr)
    simulator.run()
    assert simulator.memories["L0B", 0, False].view(np.float16).reshape(2, -1).mean(1, dtype=float).tolist() == [6, 7]


def test_impossible_requests_give_no_answer(write, cli):
    """NVlabs/timeloop#187"""
    nest = write(
        """
        def taps(X: f32[66], W: f32[3], Y: f32[64]):
            for i in range(64):
                Y[i] = 0
                for r in range(3):
                    Y[i] += X[i + r] * W[r]
        """
    )
    result = cli("tile", nest, "--fix", "r=1", "--fix", "r=3")
    assert result.status == 2 and "r=1" in result.err and "r=3" in result.err
    x, w = halves(66), halves(3)
    assert np.array_equal(simulate(nest, {"X": x, "W": w}, fix={"r": 1})[1]["Y"], np.correlate(x, w))
