"""A kernel's tile graph says all that its program needs, and no more."""

import itertools
import json
import os
import random
from collections import Counter

import pytest

import autotile
from autotile.api import planning as api
from autotile.graph.readers.source import load_graph
from autotile.graph.unroll.overlaps import Overlaps
from tests.planned_share import first_planned
from tests.unrolled import Planned, planned_nest, planned_product, predecessors

CASES = int(os.environ.get("AUTOTILE_FUZZ", 200)) // 8
MATMUL = {"sizes": {"M": 32, "N": 32, "K": 72}, "fix": {"m": 32, "n": 32, "k": (32, 16)}}
SOFTMAX = {"sizes": {"R": 24, "C": 100}, "fix": {"r": 4}}
SCAN = """
def f(A: i32[13, 13]):
    for i in range(1, 13):
        for j in range(1, 13):
            A[i, j] = A[i - 1, j] + A[i, j - 1]
"""
INDEXED = """
def f(X: f32[50, 20], From: i32[9], To: i32[9], Y: f32[50, 20]):
    for t in range(9):
        for d in range(20):
            Y[To[t], d] += X[From[t], d]
"""


def kinds(graph):
    return Counter(op.kind for op in graph.ops)


@pytest.mark.parametrize("seed", range(CASES))
@pytest.mark.parametrize("draw", [planned_nest, planned_product])
@pytest.mark.sampled
def test_any_order_that_the_graph_allows_is_right(draw, seed, target_file):
    planned = first_planned(draw, seed, target_file)
    assert not planned.faults_in_any_order(seed)


def test_an_accumulator_is_one_buffer_and_each_load_a_new_one():
    graph = autotile.unroll("matmul_cast", **MATMUL)
    buffers = Counter(tensor.memory for tensor in graph.tensors if not tensor.alias_of)
    assert kinds(graph) == {"copy_in": 6, "move": 10, "matmul": 5, "copy_out": 1}
    assert buffers == {"DDR": 3, "L1": 6, "L0A": 5, "L0B": 5, "L0C": 1}
    assert [op.src_offset for op in graph.ops if op.kind == "move"][:4] == [(0, 0), (0, 0), (0, 16), (16, 0)]


def test_cycles_come_from_the_target_and_a_tail_pays_for_its_own_size():
    graph = autotile.unroll("matmul", sizes={"M": 32, "N": 32, "K": 80}, fix={"m": 32, "n": 32, "k": (64, 64)})
    assert [op.cycles for op in graph.ops if op.kind == "matmul"] == [21 + 32 * 32 * k // 4096 for k in (64, 16)]


def test_a_core_keeps_within_its_share_of_the_bus():
    planned = Planned("load_cast_store")
    busiest = sum(op.cycles for op in planned.groups()[0].graph.ops if (op.core, op.pipe) == ("vector0", "MTE2"))
    assert busiest >= planned.plan.ddr_bytes / (1910 / 1.85)


@pytest.mark.parametrize("in_place", [True, False])
def test_what_the_plan_does_in_place_is_an_alias(in_place):
    graph = autotile.unroll("softmax", **SOFTMAX, in_place=in_place)
    buffer = {tensor.name: tensor.buffer for tensor in graph.tensors}
    assert {buffer[op.inputs[0]] == buffer[op.outputs[0]] for op in graph.ops if op.kind == "exp"} == {in_place}


def test_a_group_is_a_cube_core_and_two_vector_cores():
    def rows(core, target=None):
        graph = autotile.unroll("softmax", target, **SOFTMAX, cores=3, core=core)
        start = {tensor.name: tensor.offset[:1] for tensor in graph.tensors}
        return [(op.core, *start[op.outputs[0]]) for op in graph.ops if op.kind == "copy_out"]

    assert rows(0) == [("vector0", 0), ("vector1", 8), ("vector0", 4), ("vector1", 12)]
    assert rows(1) == [("vector0", 16), ("vector0", 20)]
    assert rows(1, "ascend910") == [(None, 8), (None, 12)]
    with pytest.raises(autotile.InputError, match="the plan uses cores 0 to 1"):
        rows(2)


def test_a_barrier_parts_the_bands_and_the_loads_after_it_are_clean():
    graph = autotile.unroll("matmul_bias_gelu", sizes={"M": 64, "N": 64, "K": 64}, cores=2, mixed=False)
    (barrier,) = (op for op in graph.ops if op.kind == "barrier")
    before = predecessors(graph)
    for op in graph.ops:  # listed in a valid order
        before[op.name] = before[op.name].union(*(before[name] for name in before[op.name]))
    at = graph.ops.index(barrier)
    assert barrier.cycles == 4255 and len(before[barrier.name]) == at
    assert all(barrier.name in before[op.name] for op in graph.ops[at + 1 :])
    buffer = {tensor.name: tensor.buffer for tensor in graph.tensors}
    written = {buffer[name] for op in graph.ops for name in op.outputs}
    assert not written & {buffer[op.inputs[0]] for op in graph.ops if op.kind == "copy_in"}


def test_a_load_follows_only_the_stores_that_it_overlaps(write):
    doubled = "def f(A: f32[64, 64]):\n for i in range(3, 64):\n  for j in range(64):\n   A[i, j] = A[i, j] * 2\n"
    graph = autotile.unroll(write(doubled), fix={"i": 8}, cores=1)
    assert not any(op.after for op in graph.ops if op.kind == "copy_in")
    scan = Planned(write(SCAN), fix={"i": 4, "j": 4})
    assert any(op.after for op in scan.groups()[0].graph.ops if op.kind == "copy_in")
    assert not scan.faults_in_any_order()


def test_the_parts_of_a_reduction_follow_only_the_one_that_replaces(write):
    total = "def f(X: i32[64], Y: i32[1]):\n Y[0] = 0\n for i in range(64):\n  Y[0] += X[i]\n"
    planned = Planned(write(total), "scratchpad", fix={"i": 16}, split={"i": 4}, cores=1)
    first, *others = (op for op in planned.groups()[0].graph.ops if op.kind == "copy_out")
    assert [op.after for op in others] == [(first.name,)] * 3
    assert not any(planned.faults_in_any_order(seed) for seed in range(3))


def test_a_load_by_indices_is_no_copy_in(write):
    planned = Planned(write(INDEXED), fix={"t": 2})
    graph = planned.groups()[0].graph
    assert kinds(graph)["gather"] and all(len(op.inputs) == 1 for op in graph.ops if op.kind == "copy_in")
    assert not any(planned.faults_in_any_order(seed) for seed in range(3))


@pytest.mark.parametrize("seed", range(4))
def test_every_overlap_is_ordered(seed):
    rng, overlaps, seen = random.Random(seed), Overlaps([8, 30]), []
    for op in range(300):
        box = tuple(range(at := rng.randrange(20), at + rng.randint(1, 3)) for _ in range(2))
        writes = rng.random() < 0.1 + 0.2 * seed
        direct = overlaps.add(op, box, writes)
        before, cells = set(direct).union(*(seen[k][0] for k in direct)), set(itertools.product(*box))
        assert all(k in before for k, (_, other, wrote) in enumerate(seen) if (writes or wrote) and cells & other)
        seen.append((before, cells, writes))


def test_a_graph_over_the_limit_is_refused_before_it_is_unrolled(cli, monkeypatch):
    monkeypatch.delattr("autotile.graph.unroll.core_graph.CoreGraph.operations")
    result = cli("emit", "load_cast_store", "-t", "scratchpad", "-D", "S0=10000000", "--format", "graph")
    assert result.status == 2 and "too_many_ops" in result.err and not result.out


@pytest.mark.parametrize("name", ["matmul", "softmax", "matmul_bias_gelu"])
def test_the_count_of_operations_is_foreseen_exactly(name, monkeypatch):
    planned = Planned(name, "ascend910", cores=7)
    unrolling = api.unrolling(planned.planning, planned.plan)
    count = len(unrolling.graph(0).ops)
    monkeypatch.setattr("autotile.graph.unroll.unrolling.MAX_OPS", count)
    assert len(unrolling.graph(0).ops) == count
    monkeypatch.setattr("autotile.graph.unroll.unrolling.MAX_OPS", count - 1)
    monkeypatch.delattr("autotile.graph.unroll.core_graph.CoreGraph.operations")
    with pytest.raises(autotile.InputError, match="too_many_ops"):
        unrolling.graph(0)


def test_the_command_and_the_call_agree_with_a_stored_plan_or_without(cli, write, tmp_path):
    options = ["-D", "R=24", "-D", "C=100", "--fix", "r=4"]
    plan, graph = autotile.tile("softmax", **SOFTMAX), autotile.unroll("softmax", **SOFTMAX)
    assert load_graph(json.loads(cli("emit", "softmax", "--format", "graph", *options).out)) == graph
    stored = write(plan.to_json())
    assert cli("emit", "softmax", "--format", "graph", "--plan", stored, "-o", tmp_path / "g.json").out == ""
    assert load_graph(tmp_path / "g.json") == graph
    assert autotile.unroll("softmax", plan=plan) == autotile.unroll("softmax", plan=stored) == graph

    edited = json.loads(plan.to_json())
    edited["bands"][0]["buffers"][0]["offset"] = 1 << 20
    result = cli("emit", "softmax", "--format", "graph", "--plan", write(json.dumps(edited)))
    assert result.status == 1 and "the plan fails: capacity" in result.err


def test_a_graph_names_only_a_shipped_target(write):
    mine = write(
        'base = "ascend910b"\nmemory.UB = { bytes = 8192, reserved = [[64, 96], [4000, 5000]] }', "ascend910.toml"
    )
    graph = autotile.unroll("softmax", mine, **SOFTMAX, capacities={"UB": 4096})
    assert (graph.target, graph.capacities["UB"], graph.reserved) == (None, 4096, {"UB": ((64, 96), (4000, 4096))})
    assert autotile.unroll("softmax", "ascend910", **SOFTMAX).target == "ascend910"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"capacities": {"UV": 1}}, "unknown memory"),
        ({"capacities": {"UB": 0}}, "the capacity of UB"),
        ({"capacities": 5}, "not a mapping"),
        ({"core": -1}, "the core is -1"),
        ({"core": "0"}, "the core"),
        ({"top": 2}, "unknown option"),
        ({"plan": 3}, "not a Plan"),
        ({"plan": "plan.json"}, "takes no pins"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(autotile.InputError, match=cause):
        autotile.unroll("softmax", **SOFTMAX, **options)
