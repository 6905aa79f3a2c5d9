"""Each decision beyond the tiles: that the solver takes it where it pays, that a pin holds, and what it refuses."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

import autotile
from autotile import Infeasible
from autotile.ir.expr import literal
from autotile.ir.tile_program import Copy, Instruction
from benchmarks.composites import matmul
from tests.check.test_verify import failures
from tests.checks import check, simulate, verified
from tests.corruptions import buffer, nodes

IMAGE = """
def f(X: u8[{0}], Y: f16[{0}]{3}):
    for h in range({1}):
        for w in range({2}):
            for c in range(3):
                Y[h, w, c] = f16(X[h, w, c]){4}
"""
TOTAL = "def f(X: i32[N], S: i32):\n {}\n for i in range(N):\n  {}\n"


def buffers(plan, band=0):
    return {own.name: own for own in plan.bands[band].buffers}


def in_blocks(m, n, k, transpose_b="0"):
    flags = dict.fromkeys(["transpose_a", "bias"], "0") | {"transpose_b": transpose_b}
    return matmul(flags | {"batch": "1", "M": m, "N": n, "K": k, "out_dtype": "float16"})


@pytest.mark.parametrize(("sizes", "resident"), [({"M": 200, "N": 4000}, "A"), ({"M": 4000, "N": 200}, "B")])
def test_the_smaller_operand_stays_resident(sizes, resident):
    plan = verified("matmul", sizes=sizes | {"K": 1000}, goal="traffic", cores=1)[1]
    assert plan.ddr_bytes == 2 * 1000 * 4200 + 4 * 200 * 4000
    assert buffers(plan)[f"{resident}_local_L1"].hoist
    assert autotile.tile("matmul", sizes=sizes | {"K": 1000}, goal="traffic", hoist=0).ddr_bytes > plan.ddr_bytes


def test_a_broadcast_operand_is_loaded_once_a_core():
    plan = verified("layer_norm", sizes={"T": 2000, "D": 4096}, cores=4)[1]
    assert buffers(plan)["Gamma_local_UB"].hoist == 1 and plan.bands[0].split == {"t": 4}
    assert plan.ddr_bytes == 2 * 2 * 2000 * 4096 + 4 * 2 * buffers(plan)["Gamma_local_UB"].bytes


def test_one_copy_is_taken_where_two_do_not_fit():
    plan = verified("matmul", fix={"m": (128, 128), "n": (256, 256), "k": (256, 128)})[1]
    assert [buffers(plan)[f"{name}_local_L1_local_L0{name}"].copies for name in "AB"] == [2, 1]


def test_a_result_takes_the_place_of_its_operand(write):
    nest = write("def f(X: f32[4096], Y: f32[4096]):\n for i in range(4096):\n  Y[i] = exp(sqrt(abs(X[i])))\n")
    x = np.linspace(-3, 3, 4096, dtype=np.float32)
    plan, outputs = simulate(nest, {"X": x}, fix={"i": 1024}, copies=1)
    np.testing.assert_allclose(outputs["Y"], np.exp(np.sqrt(abs(x))), 1e-6)
    assert plan.bands[0].peak == {"UB": 4096} and {own.offset for own in plan.bands[0].buffers} == {0}
    assert all(a.erase == b.alloc for a, b in itertools.pairwise(plan.bands[0].buffers))
    assert autotile.tile(nest, fix={"i": 1024}, copies=1, in_place=False).bands[0].peak == {"UB": 8192}


def test_a_loop_of_one_iteration_does_not_keep_a_result_from_its_operand():
    one, two = (verified("softmax", sizes={"R": rows, "C": 19115}, fix={"r": 1}, copies=1)[1] for rows in (1, 2))
    assert one.bands[0].peak == two.bands[0].peak


@pytest.mark.parametrize("value", ["X[i, j] + X[i + 1, j]", "X[j, i]", "X[i, 0]"])
def test_nothing_is_in_place_that_reads_elsewhere(value, write):
    nest = write(f"def f(X: f32[9, 9], Y: f32[8, 8]):\n for i in range(8):\n  for j in range(8):\n   Y[i, j] = {value}")
    plan = verified(nest, "scratchpad", fix={"i": 4, "j": 4})[1]
    assert buffers(plan)["X_local_SRAM"].erase > buffers(plan)["Y_local_SRAM"].alloc


def test_an_operand_in_blocks_may_skip_l1():
    kernel = in_blocks(32, 512, 256, transpose_b="1")
    free, staged = (verified(kernel, "ascend910", bypass=bypass)[1] for bypass in (None, "none"))
    assert free.bands[0].flows["b"] == ["DDR", "L0B"] and staged.bands[0].flows["b"] == ["DDR", "L1", "L0B"]
    assert free.cycles < staged.cycles


def test_a_row_major_operand_skips_l1_only_if_told():
    sizes = {"M": 50, "N": 70, "K": 90}
    plan = verified("matmul", sizes=sizes, bypass="A")[1]
    assert [plan.bands[0].flows[name] for name in "AB"] == [["DDR", "L0A"], ["DDR", "L1", "L0B"]]
    assert "L1" in autotile.tile("matmul", sizes=sizes).bands[0].flows["A"]


def test_short_rows_are_stored_densely(write):
    flat = write("def f(X: u8[6220800], Y: f16[6220800]):\n for i in range(6220800):\n  Y[i] = f16(X[i])\n")
    nest = write(IMAGE.format("1080, 1920, 3", 1080, 1920, "", ""))
    assert verified(nest)[1].cycles < 1.01 * autotile.tile(flat).cycles < autotile.tile(nest, dense=False).cycles / 10
    x = np.arange(7 * 45 * 3).reshape(7, 45, 3) % 251
    plan, outputs = simulate(write(IMAGE.format("7, 45, 3", 7, 45, "", "")), {"X": x}, dense=True, fix={"w": 20})
    assert plan.bands[0].dense == ["w", "c"] and np.array_equal(outputs["Y"], x)


@pytest.mark.parametrize(("shape", "more", "factor"), [("8, 40, 3", ", G: f16[3]", " * G[c]"), ("8, 40, 4", "", "")])
def test_rows_that_are_not_contiguous_stay_padded(shape, more, factor, write):
    with pytest.raises(Infeasible, match="no rows can be dense"):
        autotile.tile(write(IMAGE.format(shape, 8, 40, more, factor)), dense=True)


@pytest.mark.parametrize(
    ("start", "update", "expected"),
    [
        ("S = 0", "S += X[i]", np.sum),
        ("pass", "S += X[i]", lambda x: 7 + x.sum()),
        ("S = -5", "S = max(S, X[i])", np.max),
        ("pass", "S = min(S, X[i])", np.min),
    ],
)
def test_a_long_reduction_is_split_over_cores(start, update, expected, write):
    nest, x = write(TOTAL.format(start, update)), np.random.default_rng(0).integers(-99, 99, 1_000_003)
    plan, outputs = simulate(nest, {"X": x, "S": np.array(7)}, sizes={"N": len(x)})
    assert outputs["S"] == expected(x) and plan.bands[0].split["i"] == plan.bands[0].cores > 8
    assert 4 * plan.cycles < autotile.tile(nest, sizes={"N": len(x)}, split="none").cycles


def test_a_sum_that_starts_elsewhere_is_not_split(write):
    with pytest.raises(Infeasible, match="i cannot be split: S0 uses S in the same band"):
        autotile.tile(write(TOTAL.format("S = 3", "S += X[i]")), sizes={"N": 4096}, split={"i": 2})


@pytest.mark.parametrize("target", ["ascend910", "ascend910b"])
def test_a_split_product_is_finished_in_a_band_of_its_own(target):
    a, b = np.arange(40 * 300).reshape(40, 300) % 3, np.arange(300 * 50).reshape(300, 50) % 2
    plan, outputs = simulate(
        "matmul_cast", {"A": a, "B": b}, target, sizes={"M": 40, "N": 50, "K": 300}, split={"k": 4}
    )
    assert plan.bands[0].split["k"] == 4 and plan.bands[1].statements == ["S2"] and plan.workspace_bytes == 40 * 50 * 4
    assert np.array_equal(outputs["C"], a @ b)


def test_k_is_split_only_where_cores_would_idle():
    assert "k" in autotile.tile("matmul", sizes={"M": 128, "N": 128, "K": 65536}).bands[0].split
    assert "k" not in autotile.tile("matmul", sizes=dict.fromkeys("MNK", 4096)).bands[0].split


def test_a_reduction_ordered_outside_spills_its_sums():
    sizes = {"M": 10, "N": 12, "K": 9}
    plan = verified("matmul", "scratchpad", sizes=sizes, order="k,m,n", fix={"m": 5, "n": 4, "k": 3}, hoist=0)[1]
    assert plan.ddr_bytes == 2 * 90 * 3 + 2 * 108 * 2 + 4 * 120 * (2 * 3 - 1)


def test_cuts():
    assert [band.statements for band in verified("softmax", cut="S5", budget=0)[1].bands][1:] == [["S5"]]
    long = {"R": 2, "C": 20000}
    assert len(autotile.tile("softmax", sizes=long, cut="none").bands) == 1
    with pytest.raises(Infeasible, match="S1 cannot begin a band: it stays with the fill"):
        autotile.tile("softmax", cut="S1")


def test_the_solver_cuts_so_that_a_reduction_can_be_split(write):
    nest = write(
        """
        def f(X: f32[65536, 64], Y: f32[64]):
            for j in range(64):
                total: f32 = 0
                for i in range(65536):
                    total += X[i, j]
                Y[j] = sqrt(abs(total))
        """
    )
    plan = verified(nest)[1]
    assert [band.statements for band in plan.bands] == [["S0", "S1"], ["S2"]]
    assert 1.3 * plan.cycles < autotile.tile(nest, cut="none").cycles


def test_an_epilogue_has_a_level_of_its_own():
    sizes, fix = {"M": 300, "N": 520, "K": 64}, {"m": (256, 256), "n": (256, 256)}
    (band,) = verified("matmul_bias_gelu", "ascend910", np.inf, sizes=sizes, fix=fix)[1].bands
    assert band.levels == ["L1", "L0", "UB"] and band.tiles["m"][2] < 256
    (band,) = verified("matmul_bias_gelu", "ascend910", np.inf, sizes=sizes, fix={"m": 64, "n": (64, 64), "n@UB": 16})[
        1
    ].bands
    assert band.tiles["n"][2] == 16


def test_several_loops_form_one_side_of_a_convolution():
    sizes = {"N": 4, "H": 7, "W": 7, "C": 32, "O": 32}
    plan = verified("conv2d", sizes=sizes, fix={"n": (1, 1), "h": (7, 7), "w": (7, 7)})[1]
    assert buffers(plan)["X_local_L1_local_L0A"].shape[0] == 64  # 49 pixels, padded once
    sizes = {"N": 32, "H": 7, "W": 7, "C": 512, "O": 512}
    assert (
        2 * autotile.tile("conv2d", sizes=sizes).cycles
        < autotile.tile("conv2d", sizes=sizes, fix={"n@L0": 1, "h@L0": 1}).cycles
    )


def test_tiles_that_divide():
    (band,) = check(autotile.tile("load_cast_store", sizes={"S0": 1, "S1": 1001, "S2": 999}, divide="z1,z2")).bands
    assert 1001 % band.tiles["z1"][0] == 999 % band.tiles["z2"][0] == 0


def least_traffic(m, n, k, room):
    """Of every tiling that keeps a block of A, B or C resident and passes the others by in rows or single elements."""
    for tm, tn, tk in itertools.product(range(1, m + 1), range(1, n + 1), range(1, k + 1)):
        a, b, c = 2 * m * k * math.ceil(n / tn), 2 * k * n * math.ceil(m / tm), 4 * m * n * (2 * math.ceil(k / tk) - 1)
        if 4 * tm * tn + 2 * min(tm, tn) + 2 <= room:
            yield a + b + 4 * m * n
        if 2 * tm * tk + min(4 * tm + 2, 2 * tk + 4) <= room:
            yield 2 * m * k + b + c
        if 2 * tk * tn + min(4 * tn + 2, 2 * tk + 4) <= room:
            yield a + 2 * k * n + c


@settings(max_examples=60)
@given(st.tuples(*[st.integers(2, 24)] * 3), st.integers(16, 600))
def test_brute_force_finds_no_less_traffic(target_file, sizes, room):
    target = target_file(f'base = "scratchpad"\nmemory.SRAM.bytes = {room}')
    plan = verified("matmul", target, 1e7, sizes=dict(zip("MNK", sizes, strict=True)), goal="traffic")[1]
    assert (plan.status, plan.goal) == ("optimal", "traffic") and plan.ddr_bytes <= min(least_traffic(*sizes, room))


SPLIT = {"sizes": {"M": 32, "N": 32, "K": 128}, "split": {"k": 2}}
PACKED = {"target": "scratchpad", "sizes": {"M": 10, "N": 14, "K": 12}, "fix": {"m": 5, "n": 7, "k": 6}, "hoist": 2}


def next_slot(instruction):
    return {"views": tuple(structs.replace(v, slot=v.slot + 1) if v.slot.terms else v for v in instruction.views)}


@pytest.mark.parametrize(
    ("kernel", "options", "corrupt", "rules"),
    [
        ("matmul", SPLIT, nodes(Copy, lambda _: {"combine": None}), {"partial results", "cores do not race"}),
        ("matmul", SPLIT, nodes(Copy, lambda store: {"first": literal(True)} if store.combine else {}), {"joins"}),
        ("matmul", PACKED, nodes(Instruction, next_slot), {"bounds"}),
        ("matmul", PACKED, buffer("A_local_SRAM", erase=3), {"lifetimes"}),
    ],
)
def test_the_checker_knows_these_decisions(kernel, options, corrupt, rules):
    assert rules <= failures(kernel, options, corrupt).keys()


def test_an_operation_is_in_place_only_at_the_same_address():
    options = {"sizes": {"R": 8, "C": 64}, "fix": {"r": 4}}
    assert "lifetimes" in failures("softmax", options, buffer("e_local_UB", offset=65536))


@pytest.mark.parametrize("split", [{"k": 4}, {"m": 3}])
def test_greedy_leaves_a_tile_for_each_part(split):
    (band,) = check(autotile.tile("matmul", sizes=dict.fromkeys("MNK", 64), split=split, solver="greedy")).bands
    assert all(band.split[loop] == parts <= 64 // band.tiles[loop][0] for loop, parts in split.items())


@pytest.mark.parametrize("name", ["A_local_L1", "A_local_L0A"])
def test_a_pinned_buffer_exists(name):
    assert buffers(autotile.tile("matmul", sizes={"M": 64, "N": 768, "K": 16}, copies={name: 1}))[name].copies == 1


def test_with_several_levels_the_reduction_is_still_the_solvers():
    options = {"fix": {"m": (64, 8)}, "goal": "traffic", "sizes": dict.fromkeys("MNK", 512)}
    best = verified("matmul", "scratchpad", budget=0, **options)[1]
    assert (
        best.ddr_bytes <= autotile.tile("matmul", "scratchpad", **options | {"fix": {"m": (64, 8), "k": 8}}).ddr_bytes
    )


def test_either_of_two_reduced_loops_may_be_split(write):
    nest = write("def f(X: f32[1000, 1024], S: f32):\n for m in range(1000):\n  for k in range(1024):\n   S += X[m, k]")
    assert verified(nest)[1].cycles <= min(autotile.tile(nest, split={loop: 24}).cycles for loop in "mk")


def test_three_levels_can_be_pinned_as_they_are_printed():
    plan = autotile.tile("matmul_bias_gelu", "ascend910", fix={"m": (256, 256), "n": (256, 256)})
    assert autotile.tile("matmul_bias_gelu", "ascend910", fix=plan.bands[0].tiles).bands == plan.bands


def test_a_split_for_one_band_makes_the_cut_that_has_it():
    assert autotile.tile("softmax", split={"1.c": 4}).bands[1].split["c"] == 4


def test_one_of_two_loads_is_hoisted_by_its_buffers_name(write):
    nest = write(
        "def f(A: f32[9, 4], C: f32[9, 9]):\n for m in range(9):\n  for n in range(9):\n   for k in range(4):\n"
        "    C[m, n] += A[m, k] * A[n, k]"
    )
    hoist = {"A_local_SRAM": 1, "A_local_SRAM_1": 0}
    found = buffers(verified(nest, "scratchpad", fix={"m": 3, "n": 3, "k": 2}, hoist=hoist)[1])
    assert {name: found[name].hoist for name in hoist} == hoist


def test_short_rows_are_folded_before_they_are_reduced(write, cli):
    nest = write(
        "def f(X: f32[64, 32, 16, 16], S: f32[64, 16]):\n for b in range(64):\n  for j in range(32):\n"
        "   for r in range(16):\n    for c in range(16):\n     S[b, r] = max(S[b, r], X[b, j, r, c])"
    )
    plan = verified(nest, "ascend910", np.inf, cores=1)[1]
    assert buffers(plan)["S_tmp0_local_UB"].shape[-1] == 16
    assert plan.cycles < 64 * 32 * 16 * 7 / 4  # a repeat for each row would take four times this
    assert cli("verify", nest, "--plan", write(plan.to_json())).status == 0


def test_a_split_product_with_a_loop_on_neither_side(write):
    nest = write(
        """
        def f(A: f16[2, 19, 30], B: f16[2, 30, 13], C: f32[2, 19, 2, 13]):
            for a in range(2):
                for m in range(19):
                    for b in range(2):
                        for n in range(13):
                            C[a, m, b, n] = 0
                            for k in range(30):
                                C[a, m, b, n] += A[a, m, k] * B[b, k, n]
        """
    )
    fix = {"a": (2, 2), "m": (19, 19), "b": (1, 1), "n": (16, 16)}
    assert verified(nest, fix=fix, split={"k": 2})[1].bands[0].merged[:2] == ["a", "m"]


def test_a_split_product_with_a_merged_side():
    """Several of its tiles begin at the same place in the accumulator's numbering."""
    sizes = {"N": 2, "H": 4, "W": 6, "C": 40, "O": 16}
    fix = {"n": (1, 1), "h": (2, 2), "w": (2, 2)}
    assert verified("conv2d", budget=np.inf, sizes=sizes, fix=fix, split={"c": 2})[1].bands[0].merged == ["n", "h", "w"]
