"""Schedules of our own kernels run in the simulator, spills included, and a corrupted one is caught."""

import os

import pytest
from msgspec import structs

import autotile
from autotile.frontends.source import shipped_kernels
from autotile.graph.simulator import verify_schedules
from tests.checks import with_its_types
from tests.planned_share import first_planned
from tests.unrolled import Planned, planned_nest, planned_product, small_sizes

CASES = int(os.environ.get("AUTOTILE_FUZZ", 200)) // 10

# In the listed order, a result waits while two others are computed.
WAITING = """
def f(X: f32[6, 64], Y: f32[6, 64]):
    for i in range(6):
        for j in range(64):
            Y[i, j] = exp(X[i, j]) * (sin(X[i, j]) * 2 + cos(X[i, j]) * 3)
"""
GATED = """
def f(X: f16[40, 32], U: f16[32, 32], V: f16[32, 32], Y: f16[40, 32]):
    for m in range(40):
        for n in range(32):
            u: f32 = 0
            v: f32 = 0
            for k in range(32):
                u += X[m, k] * U[k, n]
                v += X[m, k] * V[k, n]
            Y[m, n] = f16(u * max(v, 0))
"""
RENAMED = """
clock_mhz = 1000
memory.TCM = { bytes = 4096, align = 16, copies = 2 }
path."DDR->TCM" = { pipe = "In", rate = 8 }
path."TCM->DDR" = { pipe = "Out", rate = 8 }
vector = { cores = 2, pipe = "Simd", memory = "TCM", repeat_bytes = 64, cycles = { unary = [1, 1], binary = [1, 1] } }
"""


def scheduled(planned, capacities=None, fixed_order=False):
    groups = planned.groups(capacities, fixed_order)
    return [(group, autotile.schedule(group.graph, planned.target, effort=1)) for group in groups]


def passes(planned, groups):
    checks = verify_schedules(planned.lowered, groups)
    assert all(check.ran and not check.faults for check in checks), checks
    return [spill for _, schedule in groups for spill in schedule.spills]


@pytest.mark.parametrize("target", ["ascend910", "ascend910b", "ascend950", "scratchpad"])
@pytest.mark.parametrize("name", shipped_kernels())
@pytest.mark.sampled
def test_shipped_kernels(name, target):
    planned = Planned(name, with_its_types(name, target), small_sizes(name), cores=3)
    passes(planned, scheduled(planned))


@pytest.mark.parametrize("seed", range(100, 100 + CASES))
@pytest.mark.parametrize("draw", [planned_nest, planned_product])
@pytest.mark.sampled
def test_random_kernels_in_the_least_memory(draw, seed, target_file):
    planned = first_planned(draw, seed, target_file)
    passes(planned, scheduled(planned, planned.least_capacities(), fixed_order=seed % 2))


def test_clean_spills_of_l1():
    planned = Planned("matmul", sizes={"M": 70, "N": 90, "K": 64}, fix={"m": 32, "n": 32, "k": 32}, hoist=2, cores=2)
    spills = passes(planned, scheduled(planned, {"L1": 4096}, fixed_order=True))
    assert spills and all((spill.memory, spill.written) == ("L1", 0) for spill in spills)


@pytest.fixture
def dirty(write):
    planned = Planned(write(WAITING), fix={"i": 2, "j": 64}, in_place=False, cores=2)
    return planned, scheduled(planned, {"UB": 3 * 512}, fixed_order=True)


@pytest.fixture
def accumulator(write):
    planned = Planned(write(GATED), "ascend950", fix={"m": 32, "n": 32, "k": (32, 32)}, cut="none", cores=1)
    return planned, scheduled(planned, {"L0C": 4096}, fixed_order=True)


def test_dirty_spills_on_both_vector_cores(dirty):
    assert {spill.core for spill in passes(*dirty) if spill.written} == {"vector0", "vector1"}


def test_spills_of_an_accumulator(accumulator):
    assert any(spill.memory == "L0C" and spill.written for spill in passes(*accumulator))


def caught(planned, groups, **changes):
    """By the simulator, without the rules."""
    (group, schedule), *others = groups
    return planned.faults([(group, structs.replace(schedule, **changes)), *others])


def without(schedule, role):
    """The first such operation is gone, and the stays keep their other operations."""
    gone = next(k for k, op in enumerate(schedule.ops) if op.role == role)
    stays = [
        structs.replace(s, first=s.first - (s.first > gone), last=s.last - (s.last >= gone)) for s in schedule.buffers
    ]
    return {"ops": schedule.ops[:gone] + schedule.ops[gone + 1 :], "buffers": stays}


@pytest.mark.parametrize("role", ["save", "reload"])
@pytest.mark.parametrize("case", ["dirty", "accumulator"])
def test_a_dropped_transfer_is_caught(case, role, request):
    planned, groups = request.getfixturevalue(case)
    assert not caught(planned, groups) and "Y[" in caught(planned, groups, **without(groups[0][1], role))[0]


def test_a_wrong_address_is_caught(dirty):
    planned, groups = dirty
    stays = groups[0][1].buffers
    assert "Y[" in caught(planned, groups, buffers=[structs.replace(stay, offset=0) for stay in stays])[0]
    assert "outside UB" in caught(planned, groups, buffers=[structs.replace(stay, offset=1056) for stay in stays])[0]
    assert "is not in UB" in caught(planned, groups, buffers=stays[1:])[0]
    assert "outside the workspace" in caught(planned, groups, workspace_bytes=0)[0]


def test_a_buffer_that_left_is_gone_even_if_it_returns_to_its_place(dirty):
    planned, groups = dirty
    stays = groups[0][1].buffers
    stay = next(other for other in stays if other.last > other.first)
    halves = [structs.replace(stay, last=stay.first), structs.replace(stay, first=stay.first + 1)]
    assert "Y[" in caught(planned, groups, buffers=[other for other in stays if other is not stay] + halves)[0]


def test_verify_scheduled(cli, write):
    arguments = ["verify", write(WAITING), "--fix", "i=2", "--fix", "j=64", "--in-place", "off", "--fixed-order"]
    result = cli(*arguments, "--scheduled", "--capacity", "UB=1536")
    assert result.status == 0 and "scheduled results" in result.out and "spills 0 " not in result.out
    assert "operands_too_large" in cli(*arguments, "--scheduled", "--capacity", "UB=1024").err
    assert cli(*arguments).status == 2


@pytest.mark.parametrize("target", ["ascend910b", "ascend310p", "scratchpad", RENAMED])
def test_emit_pipes_into_schedule(target, cli, write):
    mine = ["-t", write(target, "mine.toml")] if "\n" in target else []
    graph = cli("emit", "softmax", "-D", "R=9", "-D", "C=50", "--format", "graph", *(mine or ["-t", target])).out
    result = cli("schedule", "-", "--effort", 1, *mine, stdin=graph)
    assert result.status == 0 and '"cycles"' in result.out
    assert not mine or "pass its file with -t" in cli("schedule", "-", stdin=graph).err
