"""Graphs of mixed, ragged and online plans say all that their programs need, and no more."""

import json
import os
import random
from collections import defaultdict

import numpy as np
import pytest
from msgspec import structs

import autotile
from autotile.api import planning as api
from autotile.ir.tile_program import Compute, Copy
from autotile.ir.trace import follow, start_values
from tests.checks import with_its_types
from tests.graph.test_scheduled import passes, scheduled
from tests.unrolled import ROOMY, Planned, any_schedule, predecessors

SEEDS = range(int(os.environ.get("AUTOTILE_FUZZ", 200)) // 100)
ATTENTION = {"sizes": {"H": 1, "S": 100, "D": 16}, "fix": {"i": (64, 64, 32), "j": 32}, "mixed": True, "cores": 1}
DECODE = {"sizes": {"B": 1, "H": 16, "P": 150, "DK": 32, "DV": 32}, "fix": {"j": 32}, "split": {"j": 3}}
GROUPED = {"sizes": {"G": 3, "M": 100, "N": 40, "K": 64}, "fix": {"m": 32, "n": 32}}
CASES = {
    "attention": ("flash_attention", ATTENTION),
    "split keys": ("flash_attention", {**ATTENTION, "split": {"j": 2}, "cores": 3}),
    "decode": ("decode", {**DECODE, "cores": 2}),
    "w4a8": ("w4a8", {"sizes": {"M": 100, "N": 320, "K": 512}, "fix": {"k": 128}, "mixed": True, "cores": 2}),
    "grouped": ("grouped", {**GROUPED, "cores": 2}),
}
RAGGED_SUM = """
def f(A: f16[2, 32, 64], B: f16[64, 32], Len: i32[2], C: f32[2, 32, 32]):
    for b in range(2):
        for m in range(32):
            for n in range(32):
                s: f32 = 0
                for k in range(ragged(Len[b])):
                    s += A[b, m, k] * B[k, n]
                C[b, m, n] = s
"""
ONLINE = """
def f(X: f32[4, 200], Y: f32[4]):
    for r in range(4):
        top: f32 = -inf
        total: f32 = 0
        for c in range(200):
            top = running_max(top, X[r, c])
        for c in range(200):
            total += exp(X[r, c] - top)
        Y[r] = log(total) + top
"""


@pytest.fixture(scope="module")
def attention():
    return Planned("flash_attention", **ATTENTION)


def ancestors(graph):
    before = predecessors(graph)
    for op in graph.ops:  # listed in a valid order
        before[op.name] = before[op.name].union(*(before[name] for name in before[op.name]))
    return before


def unordered(planned, kind, seeds=range(40)):
    """The faults of random orders, once the operations of a kind have lost their `after`."""
    groups = planned.groups(dict.fromkeys(planned.lowered.target.memory, ROOMY))
    for seed in seeds:
        runs = []
        for group in groups:
            ops = []
            for op in group.graph.ops:
                if op.kind == "barrier":
                    op = structs.replace(op, after=tuple(earlier.name for earlier in ops))
                elif kind(group.work[op.name].instruction):
                    op = structs.replace(op, after=())
                ops.append(op)
            runs.append((group, any_schedule(structs.replace(group.graph, ops=tuple(ops)), random.Random(seed))))
        yield from planned.faults(runs)


@pytest.mark.parametrize("target", ["ascend910b", "ascend950", "ascend910"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled
def test_any_order_is_right_and_so_is_the_least_memory(case, target):
    name, options = CASES[case]
    planned = Planned(name, with_its_types(name, target), **options)
    assert any(band.mixed or band.ragged for band in planned.program.bands)
    assert not any(planned.faults_in_any_order(seed) for seed in SEEDS)
    passes(planned, scheduled(planned, planned.least_capacities(), fixed_order=True))


def test_both_vector_cores_work_and_share_no_buffer(attention):
    graph = attention.groups()[0].graph
    held = {tensor.name: tensor.buffer for tensor in graph.tensors if tensor.memory == "UB"}
    used = {
        core: {held[name] for op in graph.ops if op.core == core for name in op.inputs + op.outputs if name in held}
        for core in (None, "vector0", "vector1")
    }
    assert not used[None] and not used["vector0"] & used["vector1"]
    assert all(any(name.startswith("acc_local_UB") for name in used[core]) for core in ("vector0", "vector1"))


def test_a_slot_is_rewritten_after_its_readers_and_the_other_slot_does_not_wait(attention):
    graph = attention.groups()[0].graph
    before = ancestors(graph)
    stores = [op for op in graph.ops if op.outputs and op.outputs[0].startswith("score_ring")]
    readers = [{op.name for op in graph.ops if store.outputs[0] in op.inputs} for store in stores]
    assert len(stores) == 8 and all(len(loads) == 2 for loads in readers)
    assert all(loads <= before[store.name] for loads, store in zip(readers, stores[2:], strict=False))
    assert not any(loads & before[store.name] for loads, store in zip(readers, stores[1:], strict=False))


def test_a_slot_that_is_rewritten_early_is_caught(attention):
    assert "O[" in next(unordered(attention, lambda node: any(view.buffer.endswith("_ring") for view in node.views)))


def test_pieces_reach_l1_side_by_side_and_can_be_saved_from_their_sources():
    planned = Planned("decode", "ascend950", DECODE["sizes"], fix={"j": (32, 32, 16)}, mixed=True, cores=1)
    graph = planned.groups()[0].graph
    tensors, before = {tensor.name: tensor for tensor in graph.tensors}, ancestors(graph)
    first, second = (next(op for op in graph.ops if f"KC_operand_local_L1.{k}" in op.outputs) for k in (1, 2))
    assert [(op.core, tensors[op.outputs[0]].offset) for op in (first, second)] == [
        ("vector0", (0, 0)),
        ("vector1", (16, 0)),
    ]
    assert first.name not in before[second.name]
    spills = passes(planned, scheduled(planned, {"L1": 2048}, fixed_order=True))
    assert any(spill.memory == "L1" and spill.written for spill in spills)


def test_each_pipe_is_as_busy_as_the_model_says():
    planned = Planned("flash_attention", **{**ATTENTION, "sizes": {"H": 1, "S": 128, "D": 16}})
    model, ops = planned.planning.bands[0].model, planned.groups()[0].graph.ops
    lanes = dict(zip(model.cost.lanes, model.lane_cycles(planned.planning.bands[0].solutions[0].point), strict=False))
    for core, pipe, lane in [("vector0", "VECTOR", "Vector"), ("vector1", "VECTOR", "Vector"), (None, "CUBE", "Cube")]:
        (modelled,) = (cycles for each, cycles in lanes.items() if each.name == lane)
        assert sum(op.cycles for op in ops if (op.core, op.pipe) == (core, pipe)) == pytest.approx(modelled, rel=0.02)


def test_each_pipe_keeps_the_order_of_the_program(attention):
    (band,), group = attention.program.bands, attention.groups()[0]
    values, expected, listed = start_values(band, (), 0), defaultdict(list), defaultdict(list)

    def note(lists, node, values):
        if isinstance(node, Copy | Compute):
            side = node.pipe.vector_core and node.pipe.vector_core.evaluate(values)
            lists[side, node.pipe.name].append((node.step, [start.evaluate(values) for start, _ in node.tile]))

    for node in follow(band.body, values):
        note(expected, node, values)
    for op in group.graph.ops:
        note(listed, group.work[op.name].instruction, group.work[op.name].values)
    assert listed == expected and {side for side, _ in listed} == {None, 0, 1}


def test_a_fixed_order_keeps_the_overlap_of_the_program():
    plan = autotile.tile("flash_attention", sizes={"H": 1, "S": 3072, "D": 128}, cores=12)
    graph = autotile.unroll("flash_attention", plan=plan, fixed_order=True)
    assert autotile.schedule(graph, effort=1).cycles == pytest.approx(plan.cycles, rel=0.15)


def test_the_parts_of_an_online_softmax_are_joined_once_all_are_stored(write):
    planned = Planned(write(ONLINE), fix={"r": 4, "c": 32}, split={"c": 4}, cores=4)
    assert (
        any(member.reads_early for member in planned.program.bands[0].members)
        and planned.program.bands[1].role == "join"
    )
    group = planned.groups()[0]
    stores, loads = (
        [op.name for op in group.graph.ops if op.kind == kind and group.work[op.name].band == band]
        for kind, band in (("copy_out", 0), ("copy_in", 1))
    )
    before = ancestors(group.graph)
    assert len(stores) == 4 and loads and all(store in before[load] for store in stores for load in loads)
    passes(planned, scheduled(planned, fixed_order=True))


def test_a_ragged_band_follows_its_sample_or_else_an_even_spread():
    def rows(**inputs):
        graph = autotile.unroll("grouped", **GROUPED, cores=1, **inputs)
        stored = (tensor for tensor in graph.tensors if tensor.name.startswith("D@0["))
        return sorted({row for box in stored for row in range(box.offset[0], box.offset[0] + box.shape[0])}), graph

    def starts(graph):
        return sorted({tensor.offset[0] for tensor in graph.tensors if tensor.name.startswith("A[")})

    covered, graph = rows()
    assert covered == list(range(100)) and starts(graph) == [0, 32, 34, 66, 67, 99]
    covered, graph = rows(inputs={"Off": np.array([0, 5, 5, 45])})
    assert covered == list(range(45)) and starts(graph) == [0, 5, 37]


@pytest.mark.parametrize("target", ["ascend910b", "ascend910"])
def test_an_empty_reduction_still_clears_its_accumulator(target, write, cli, tmp_path):
    np.savez(tmp_path / "in.npz", Len=np.array([0, 40], np.int32))
    arguments = [write(RAGGED_SUM), "-t", target, "--inputs", tmp_path / "in.npz", "--cores", 1]
    ops = json.loads(cli("emit", *arguments, "--format", "graph").out)["ops"]
    assert {op["pipe"] for op in ops if op["kind"] == "fill"} == {"CUBE"}
    result = cli("verify", *arguments, "--scheduled")
    assert result.status == 0 and "scheduled results     ok" in result.out


@pytest.mark.parametrize("case", ["attention", "grouped"])
def test_the_count_of_operations_is_foreseen(case, monkeypatch):
    name, options = CASES[case]
    planned = Planned(name, **options)
    unrolling = api.unrolling(planned.planning, planned.plan)
    count = len(unrolling.graph(0).ops)
    monkeypatch.setattr("autotile.graph.unroll.unrolling.MAX_OPS", count)
    assert len(unrolling.graph(0).ops) == count
    monkeypatch.setattr("autotile.graph.unroll.unrolling.MAX_OPS", count - 1)
    monkeypatch.delattr("autotile.graph.unroll.core_graph.CoreGraph.operations")
    with pytest.raises(autotile.InputError, match="too_many_ops"):
        unrolling.graph(0)


def test_emit_pipes_into_schedule_and_its_timeline_has_all_three_cores(cli, tmp_path):
    sizes = ["-D", "H=1", "-D", "S=128", "-D", "D=16", "--fix", "i=64,64,32", "--mixed", "on", "--cores", 1]
    graph = cli("emit", "flash_attention", *sizes, "--format", "graph").out
    result = cli("schedule", "-", "--effort", 1, "--html", tmp_path / "page.html", stdin=graph)
    assert {use["core"] for use in json.loads(result.out)["pipes"] if use["busy"]} == {"cube", "vector0", "vector1"}
    assert "vector1" in (tmp_path / "page.html").read_text()
