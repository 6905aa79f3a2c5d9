"""A program's waits order every hazard within the chip's event ids, and none of them is spare."""

import os
import random

import pytest
from msgspec import structs

import autotile
from autotile.frontends.source import shipped_kernels
from autotile.ir.affine import constant
from autotile.ir.tile_program import Barrier, Copy, If, Signal, Wait, nodes
from benchmarks.program_cycles import TOLERANCE, program_cycles
from tests.checks import verified, with_its_types
from tests.lower.flags import edited, faults, races, without_a_wait
from tests.planned_share import first_planned
from tests.unrolled import Planned, planned_nest, planned_product, small_sizes

CASES = int(os.environ.get("AUTOTILE_FUZZ", "8"))
GEMM = {"sizes": {"M": 200, "N": 300, "K": 700}, "fix": {"m": 64, "n": 64, "k": (128, 32)}, "cores": 2}


def assert_exactly_synchronised(lowered):
    assert faults(lowered.program, lowered.target) == []
    assert list(races(lowered.program)) == []
    every = list(without_a_wait(lowered.program))
    for damaged in random.Random(0).sample(every, min(len(every), 3 * CASES)):
        assert faults(damaged, lowered.target), f"this needs no more waits than it has:\n{damaged}"


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["ascend910b", "ascend910", "ascend950"])
@pytest.mark.parametrize("name", shipped_kernels())
def test_no_wait_of_a_shipped_kernel_can_go(name, target):
    assert_exactly_synchronised(Planned(name, with_its_types(name, target), small_sizes(name)).lowered)


@pytest.mark.parametrize("seed", range(CASES))
@pytest.mark.parametrize("draw", [planned_nest, planned_product])
def test_no_wait_of_a_random_kernel_can_go(draw, seed, target_file):
    assert_exactly_synchronised(first_planned(draw, seed, target_file).lowered)


def test_pipes_that_run_freely_meet_the_faults_that_the_checker_finds():
    lowered = Planned("matmul", **GEMM, hoist=0).lowered
    damaged = list(without_a_wait(lowered.program))
    assert len(damaged) > 20 and all(any(races(program, tries=20)) for program in damaged)


@pytest.mark.parametrize("events", [1, 2, 3])
@pytest.mark.parametrize("name", ["matmul_bias_gelu", "matmul_cast"])
@pytest.mark.sampled
def test_a_band_shares_ids_when_the_chip_has_few(name, events):
    target = {"base": "ascend910b", "events": events, "cube": {"cross_events": events + 1}}
    lowered, _ = verified(name, target, **GEMM, copies=3)
    assert list(races(lowered.program)) == []


def test_a_buffer_with_very_many_copies_uses_eight():
    lowered, _ = verified("softmax", sizes={"R": 900, "C": 16}, fix={"r": 1}, copies={"X_local_UB": 1000}, cores=2)
    assert lowered.program.bands[0].buffers["X_local_UB"].copies == 8


def test_ids_beyond_the_chips_fail():
    lowered = Planned("matmul", **GEMM).lowered
    assert "the target has no event" in faults(lowered.program, structs.replace(lowered.target, events=1))[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda node: [] if isinstance(node, Signal) and node.source.name == "Cube" else [node], "may hang"),
        (lambda node: [node, node] if isinstance(node, Signal) else [node], "is set twice"),
        (lambda node: [] if isinstance(node, Signal | Wait) else [node], "may start before"),
        (lambda node: [] if isinstance(node, If) and node.phase == "prologue" else [node], "may hold something else"),
        (lambda node: [] if isinstance(node, Barrier) else [node], "no barrier separates"),
        (lambda node: [_into_the_first_copy(node)] if isinstance(node, Copy) else [node], "may hold something else"),
    ],
)
def test_the_checker_names_what_is_broken(change, cause):
    lowered = Planned("matmul_bias_gelu", **GEMM, mixed=False).lowered
    assert any(cause in fault for fault in faults(edited(lowered.program, change), lowered.target))


def _into_the_first_copy(copy):
    return structs.replace(copy, views=(structs.replace(copy.views[0], turn=constant(0)), *copy.views[1:]))


def test_loads_run_ahead_only_with_a_second_copy():
    for copies, phases in ((1, set()), (2, {"prologue", "ahead"})):
        (band,) = autotile.tile_program("softmax", copies=copies).bands
        assert {node.phase for node, _ in nodes(band.body) if isinstance(node, If)} - {None} == phases


@pytest.mark.parametrize(
    ("name", "target", "sizes"),
    [
        *((name, "ascend910b", {}) for name in ("decode", "grouped", "matmul_bias_gelu", "swiglu_quant", "w4a8")),
        ("flash_attention", "ascend910b", {"H": 3}),
        ("flash_attention", "ascend910b", {"H": 24, "S": 1024}),
        ("flash_attention", "ascend950", {"H": 2, "D": 128}),
    ],
)
def test_a_mixed_program_overlaps_as_its_plan_assumes(name, target, sizes):
    planned = Planned(name, target, sizes)
    assert any(band.mixed for band in planned.program.bands)
    assert program_cycles(planned.planning, planned.plan, False) == pytest.approx(planned.plan.cycles, rel=TOLERANCE)
