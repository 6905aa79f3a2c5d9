"""One cube core and two vector cores, and the moves that feed both at once."""

import pytest

import autotile
from tests.tile_graphs import TILE, graph

PRODUCT = "x:L1[16,16] = load @10; l:L0A[16,16] = move x @5; c:L0C = matmul l @40"


def run(text, capacities=(), valid=(), fuse=True, effort=3, **keys):
    data = graph(text, capacities, **{"vector_cores": 2} | keys)
    for tensor in data["tensors"]:
        if tensor["name"] in valid:
            tensor["valid_shape"] = valid[tensor["name"]]
    result = autotile.schedule(data, effort=effort, fuse=fuse)
    return result, {op.name: op for op in result.ops}


def windows(*places, shape="[32,32]", source="c"):
    """A move for each (offset, core), with a reader that is pinned there."""
    lines = (
        f"h{source}{k}{shape} = move {source} @10 src_offset={offset!r}; "
        f"r{source}{k}[1,1] = exp h{source}{k} core='vector{core}'"
        for k, (offset, core) in enumerate(places)
    )
    return "; ".join(lines).replace(", ", ",")


def fused(text, **keys):
    return [(pair.first[4:], pair.second[4:], pair.axis) for pair in run(f"{PRODUCT}; {text}", **keys)[0].fused]


def test_each_kind_of_work_is_on_its_core_while_cube_and_vector_alternate():
    _, ops = run(f"{PRODUCT}; u = move c; p = exp u; y:L1 = move p; m:L0A = move y; d:L0C = matmul m; store d")
    assert {name for name, op in ops.items() if op.core == "vector0"} == {"do_p", "do_y"}
    assert {op.core for op in ops.values()} == {"cube", "vector0"}


@pytest.mark.parametrize("count", [2, 4, 30])
def test_independent_branches_use_both_cores(count):
    text = "; ".join(f"a{k}[8,8] = load @1; b{k}[8,8] = exp a{k} @100; store b{k} @1" for k in range(count))
    result, ops = run(text)
    assert (result.cycles, result.status) == (2 + 50 * count, "optimal")
    assert all(ops[f"do_a{k}"].core == ops[f"do_b{k}"].core == ops[f"store_b{k}"].core for k in range(count))


def test_a_deal_that_earliest_finish_gets_wrong_is_mended():
    text = "; ".join(f"a{k}[8,8] = fill @{cycles}" for k, cycles in enumerate([300, 300, 200, 200, 200]))
    assert (run(text, effort=1)[0].cycles, run(text, effort=10)[0].cycles) == (700, 600)


def test_each_core_has_a_memory_of_its_own():
    result, _ = run("a = load @5; b = load @5; store a @5; store b @5", {"UB": TILE})
    assert (result.cycles, sorted((s.core, s.offset) for s in result.buffers)) == (10, [("vector0", 0), ("vector1", 0)])


def test_operations_that_share_a_buffer_cannot_be_pinned_apart():
    with pytest.raises(autotile.InputError, match="core_conflict: do_p and do_q share buffers"):
        run("a = load; p = exp a core='vector0'; q = exp a core='vector1'")


@pytest.mark.parametrize(
    ("places", "pairs"),
    [
        ([([0, 0], 0), ([0, 32], 1)], [("c0", "c1", "N")]),
        ([([32, 8], 1), ([0, 8], 0)], [("c1", "c0", "M")]),
        ([([0, 0], 0), ([0, 64], 1)], []),
        ([([0, 0], 0), ([0, 16], 1)], []),
        ([([0, 0], 0), ([32, 32], 1)], []),
        ([([0, 0], 1), ([0, 32], 0)], []),
        ([([0, 0], 0), ([0, 32], 0)], []),
        ([(["i", 0], 0), (["i", 32], 1)], []),
        ([([0, 32 * k], k % 2) for k in range(4)], [("c0", "c1", "N"), ("c2", "c3", "N")]),
        ([([0, 0], 0), ([0, 32], 1), ([0, 32], 1)], [("c0", "c1", "N")]),
        ([([0, 0], 0), ([0, 32], 1), ([32, 0], 1)], [("c0", "c2", "M")]),
        (
            [([0, 0], 0), ([0, 32], 1), ([32, 0], 1), ([64, 64], 0), ([64, 96], 1)],
            [("c0", "c1", "N"), ("c3", "c4", "N")],
        ),
    ],
)
def test_only_adjacent_windows_for_cores_0_and_1_are_fused(places, pairs):
    assert fused(windows(*places)) == pairs


HALVES = windows(([0, 0], 0), ([0, 32], 1))


def known(symbol, value):
    return {"symbol": symbol, "value": value}


@pytest.mark.parametrize(
    ("first", "second", "equal"),
    [
        (["m", "n"], ["m", "n"], True),
        (["m", "n"], ["m", "k"], False),
        ([known("a", 20), "n"], [known("b", 20), "n"], True),
        ([known("m", 20), known("n", 8)], [known("m", 21), known("n", 8)], False),
        ([known("m", 20), "n"], ["m", "n"], True),
        ([32, known("n", 32)], None, True),
        (["m", 32], None, False),
    ],
)
def test_valid_shapes_must_be_provably_equal(first, second, equal):
    assert bool(fused(HALVES, valid={"hc0": first, "hc1": second})) == equal


def test_other_shapes_other_accumulators_and_other_machines_are_left_alone():
    assert fused(HALVES.replace("hc1[32,32]", "hc1[32,16]")) == []
    assert fused(f"d:L0C = matmul l; {windows(([0, 0], 0))}; {windows(([0, 32], 1), source='d')}") == []
    assert fused(HALVES, fuse=False) == []
    assert fused(HALVES.replace("vector1", "vector0"), vector_cores=1) == []


def test_free_halves_are_dealt_so_that_they_fuse():
    halves = "; ".join(f"h{k}[8,8] = move c @30 src_offset=[0,{8 * k}]; r{k}[8,8] = exp h{k} @100" for k in range(16))
    assert len(run(f"{PRODUCT}; {halves}", target="ascend950")[0].fused) == 8


def test_a_fused_move_runs_once_into_one_offset_and_its_halves_leave_apart():
    text = f"o[20,32] = load core='vector1'; {PRODUCT}; {HALVES}; late[1,1] = add hc1 o @500 core='vector1'"
    result, ops = run(text)
    first, second = (next(stay for stay in result.buffers if stay.name == name) for name in ("hc0", "hc1"))
    assert (ops["do_hc0"].start, ops["do_hc0"].end) == (ops["do_hc1"].start, ops["do_hc1"].end)
    assert (first.core, second.core, first.offset, first.alloc) == ("vector0", "vector1", second.offset, second.alloc)
    assert first.erase < second.erase


def test_a_joint_allocation_evicts_from_both_memories():
    text = f"""a[64,32] = load core='vector0'; b[64,32] = load core='vector1'; {PRODUCT}
        h[32,32] = move c src_offset=[0,0]; k[32,32] = move c src_offset=[0,32]
        p[1,1] = exp h core='vector0'; q[1,1] = exp k core='vector1'; store a; store b"""
    result, _ = run(text, {"UB": 8192}, fixed_order=True)
    assert len(result.fused) == 1
    assert sorted((spill.buffer, spill.core) for spill in result.spills) == [("a", "vector0"), ("b", "vector1")]
