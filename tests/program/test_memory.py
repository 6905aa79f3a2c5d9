"""Flows, buffers, the timetable and addresses."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

import autotile
from autotile import BufferUsageTimetable, Infeasible, InputError
from autotile.alloc.blocks import Block
from autotile.alloc.placement import place
from autotile.frontends.source import shipped_kernels
from autotile.targets.reader import shipped_targets
from tests.checks import REFUSED, check, verified


def buffers(plan, band=0):
    return {buffer.name: buffer for buffer in plan.bands[band].buffers}


@pytest.mark.parametrize("target", [name for name in shipped_targets() if name[:-1] != "ascend910b"])
@pytest.mark.parametrize("name", shipped_kernels())
@pytest.mark.sampled
def test_every_shipped_kernel_is_optimal_on_every_target(name, target):
    if (name, target) in REFUSED:
        with pytest.raises(autotile.InputError, match=f"{target} has no instruction for (bf16|f8e4m3)"):
            autotile.tile(name, target)
    else:
        assert check(autotile.tile(name, target)).status == "optimal"


def test_the_peak_does_not_depend_on_the_order_of_buffers():
    """AKG took this order from a hash map, and a matmul with a cast needed 786,432 B or 1,179,648 B."""
    tile = 393_216
    usages = [("a", "UB", tile, 0, 2), ("b", "UB", tile, 1, 3), ("c", "UB", tile, 2, 4), ("d", "L1", 64, 0, 2)]
    for shuffled in itertools.permutations(usages):
        table = BufferUsageTimetable(shuffled)
        assert table.peak == {"UB": 786_432, "L1": 64}
        assert [e for e in table.events if e.step == 2] == [(2, "erase", "a"), (2, "erase", "d"), (2, "alloc", "c")]
        assert table.live("UB", 2) == ["b", "c"]


@pytest.mark.parametrize("usages", [[("a", "UB", 1, 2, 2)], [("a", "UB", 1, 0, 1), ("a", "L1", 1, 0, 1)]])
def test_the_timetable_refuses_nonsense(usages):
    with pytest.raises(InputError):
        BufferUsageTimetable(usages)


def test_a_band_has_its_timetable():
    band = autotile.tile("layer_norm").bands[0]
    assert band.timetable.peak == band.peak
    assert len(band.timetable.events) == 2 * len(band.buffers)
    assert band.peak["UB"] < sum(buffer.bytes * buffer.copies for buffer in band.buffers)


def test_flows_on_coupled_cores():
    plan = autotile.tile("matmul_cast", "ascend910")
    assert plan.bands[0].flows == {
        "A": ["DDR", "L1", "L0A"],
        "B": ["DDR", "L1", "L0B"],
        "acc": ["L0C"],
        "C": ["L0C", "UB", "DDR"],
    }
    assert {"A_local_L1_local_L0A", "acc_local_UB_local_L0C", "C_local_UB"} < buffers(plan).keys()
    (fused,) = autotile.tile("matmul_bias_gelu", "ascend910").bands
    assert (fused.flows["acc"], fused.flows["Bias"], fused.flows["Y"]) == (["L0C", "UB"], ["DDR", "UB"], ["UB", "DDR"])


def test_flows_on_split_cores():
    assert autotile.tile("matmul_cast", "ascend910b").bands[0].flows["C"] == ["L0C", "DDR"]
    plan = autotile.tile("matmul_bias_gelu", "ascend910b", mixed=False)
    assert [band.flows["acc"] for band in plan.bands] == [["L0C", "DDR"], ["DDR", "UB"]]
    assert plan.workspace_bytes == 2048 * 4096 * 4


def test_f32_goes_to_the_cube_only_where_the_cube_takes_it(write):
    nest = write(shipped_kernels()["matmul"].read_text().replace("f16", "f32"))
    assert autotile.tile(nest, "ascend910b").bands[0].levels == ["L1", "L0"]
    assert autotile.tile(nest, "ascend910").bands[0].levels == ["UB"]


def test_a_scratchpad_holds_only_tensors():
    plan = autotile.tile("matmul", "scratchpad", fix={"m": 10, "n": 7, "k": 3}, hoist=0)
    assert {b.name: (b.shape, b.copies) for b in plan.bands[0].buffers} == {
        "A_local_SRAM": ([10, 3], 1),
        "B_local_SRAM": ([3, 7], 1),
        "C_local_SRAM": ([10, 7], 1),
    }


def test_a_row_longer_than_ub_is_cut_into_bands():
    assert len(autotile.tile("softmax").bands) == 1
    plan = check(autotile.tile("softmax", sizes={"R": 64, "C": 200_000}))
    assert [band.statements for band in plan.bands] == [["S0", "S1"], ["S2", "S3", "S4"], ["S5"]]
    assert plan.workspace_bytes == 64 * (200_000 * 4 + 4 + 2)


def test_a_band_with_too_many_buffers_is_halved(write):
    names = [f"X{k}" for k in range(12)]
    nest = f"def f({', '.join(f'{n}: f32[64]' for n in names)}):\n for i in range(64):\n"
    nest += "".join(f"  {b}[i] = {a}[i] + 1\n" for a, b in itertools.pairwise(names))
    assert (
        len(check(autotile.tile(write(nest), write('base = "ascend910b"\nmemory.UB.bytes = 512'), copies=2)).bands) == 2
    )


def test_rows_are_padded_for_the_narrowest_type():
    options = {"sizes": {"S0": 8, "S1": 1000, "S2": 100}, "fix": {"z0": 1, "z1": 140, "z2": 100}}
    plan = autotile.tile("load_cast_store", dense=False, **options)
    assert [b.shape for b in plan.bands[0].buffers] == [[1, 140, 112]] * 2


@pytest.mark.parametrize(
    ("body", "tile", "width"),
    [
        ("X[i] + X[i + 2]", 16, 18),
        ("X[2 * i + 3]", 16, 31),
        ("X[i // 2]", 9, 5),
        ("X[i % 8]", 20, 8),
        ("X[63 - i]", 7, 7),
    ],
)
def test_footprints(body, tile, width, write):
    nest = write(f"def f(X: f32[200], Y: f32[64]):\n for i in range(64):\n  Y[i] = {body}\n")
    assert buffers(autotile.tile(nest, "scratchpad", fix={"i": tile}))["X_local_SRAM"].shape == [width]


def test_what_a_reduction_reuses_lives_across_it(write):
    nest = write(
        """
        def f(X: f32[8, 4096], W: f32[8], Y: f32[8]):
            for i in range(8):
                w: f32 = exp(W[i])
                Y[i] = 0
                for k in range(4096):
                    Y[i] += tanh(X[i, k] * w) * 3
        """
    )
    found = buffers(check(autotile.tile(nest, fix={"k": 512})))
    assert found["w_local_UB"].erase > found["Y_tmp2_local_UB"].alloc


def test_scratch_and_reserved_ranges_are_counted(write):
    target = write('base = "ascend910b"\nvector.scratch.cast = 8192\nmemory.UB.reserved = [[0, 5000]]')
    pins = {"copies": 2, "dense": False}
    plan = autotile.tile("load_cast_store", target, fix={"z0": 1, "z1": 15, "z2": 1000}, **pins)
    check(plan, {"UB": [[0, 5000]]})
    assert plan.bands[0].peak == {"UB": 12 * 15 * 1008 + 8192}
    with pytest.raises(Infeasible, match=r"has 191584 B \(196608 B less"):
        autotile.tile("load_cast_store", target, fix={"z0": 1, "z1": 16, "z2": 1000}, **pins)


def test_instruction_limits_bind(write):
    target = write('base = "ascend910b"\ncube.max_tile = 48\npath."DDR->UB".max_rows = 5')
    assert max(tiles[1] for tiles in autotile.tile("matmul", target).bands[0].tiles.values()) == 48
    assert autotile.tile("swiglu", target, fix={"d": 64}).bands[0].tiles["t"] <= [5]
    with pytest.raises(Infeasible, match="16 rows in the transfer X_local_UB = X, and an instruction takes 5"):
        autotile.tile("swiglu", target, fix={"t": 16})


def test_the_gemm_rule():
    assert autotile.tile("matmul", fix={"m": (256, 64)}, sizes={"K": 256}).bands[0].tiles["k"][0] == 256
    with pytest.raises(Infeasible, match="equal L1 and L0 tiles"):
        autotile.tile("matmul", fix={"m": (256, 64), "k": 128})


def test_copies_by_memory_and_by_buffer():
    found = buffers(autotile.tile("matmul", copies={"*": 1, "L0B": 4, "A_local_L1": 3}))
    assert {name: b.copies for name, b in found.items()} == {
        "A_local_L1": 3,
        "A_local_L1_local_L0A": 1,
        "B_local_L1": 1,
        "B_local_L1_local_L0B": 4,
        "C_local_L0C": 1,
    }


@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(0, 3), st.integers(1, 3)), min_size=1, max_size=5),
    st.sampled_from([[range(6)], [range(3), range(4, 8)], [range(1, 3), range(4, 6), range(7, 10)]]),
)
def test_placement_against_brute_force(specs, free):
    blocks = [Block(size, start, start + length) for size, start, length in specs]

    def apart(offsets):
        return all(
            a.erase <= b.alloc or b.erase <= a.alloc or x + a.size <= y or y + b.size <= x
            for (a, x), (b, y) in itertools.combinations(zip(blocks, offsets, strict=True), 2)
        )

    homes = [[o for room in free for o in room if o + block.size <= room.stop] for block in blocks]
    offsets = place(blocks, free)
    assert (offsets is not None) == any(map(apart, itertools.product(*homes)))
    assert offsets is None or (apart(offsets) and all(o in own for o, own in zip(offsets, homes, strict=True)))


PRODUCT = """
def f(A: f16[4, 256, 256], B: f16[4, 256, 256], C: f32[4, 256, 256], D: f32[256, 256]):
    for b in range(4):
        for m in range(256):
            for n in range(256):
                {}
                for k in range(256):
                    {}
"""


@pytest.mark.parametrize(
    "update",
    [
        "C[b, m, n] += 0.125 * A[b, m, k] * B[b, k, n]",
        "C[b, m, n] -= A[b, m, k] * B[b, k, n]",
        "C[b, m, n] += A[b, m, k] * B[b // 2, n, k]",
    ],
)
@pytest.mark.sampled
def test_scaled_and_grouped_products_reach_the_cube(update, write):
    plan = verified(write(PRODUCT.format("C[b, m, n] = 0", update)))[1]
    assert [band.flows["A"] for band in plan.bands if "A" in band.flows] == [["DDR", "L1", "L0A"]]


def test_a_fill_in_some_outer_iterations_is_not_the_cubes(write):
    plan = verified(write(PRODUCT.format("if b == 2: D[m, n] = 0", "D[m, n] += A[b, m, k] * B[0, k, n]")))[1]
    assert any(band.flows.get("D", [""])[0] == "DDR" for band in plan.bands)


def without_lines(plan):
    """Two spellings of a kernel have the same plan but for its source lines."""
    return structs.replace(plan, bands=[structs.replace(band, lines=[]) for band in plan.bands])


def test_a_scalar_declared_at_the_top_is_still_private(write):
    text = shipped_kernels()["batch_matmul_cast"].read_text().replace("acc: f32 = 0", "acc = 0")
    text = text.replace("    for b in", "    acc: f32\n    for b in")
    assert without_lines(autotile.tile(write(text))) == without_lines(autotile.tile("batch_matmul_cast"))


@pytest.mark.parametrize("index", ["(t + 1) % 200000", "t % 100000", "100000 * (t % 2)"])
def test_a_subscript_that_jumps_far_is_gathered(index, write):
    nest = write(f"def f(X: f32[200000], Y: f32[200000]):\n for t in range(200000):\n  Y[t] = X[{index}]\n")
    assert check(autotile.tile(nest, fix={"t": 1000})).ddr_bytes == 2 * 4 * 200000  # a pin keeps the loop as it is


def test_gathers_by_a_changing_index_are_kept_apart(write):
    nest = """
        def f(X: f32[1000000], Idx: i32[4096, 2], Y: f32[4096]):
            for t in range(4096):
                j: i32 = Idx[t, 0]
                a: f32 = X[j]
                j = Idx[t, 1]
                Y[t] = a + X[j]
        """
    assert sum(b.tensor == "X" for band in autotile.tile(write(nest)).bands for b in band.buffers) == 2
