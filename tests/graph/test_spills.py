"""Spills and fragmentation. Every result here has also passed the independent checker."""

import random

import numpy as np
import pytest

import autotile
from autotile.graph.scheduler.local_search import LocalSearch
from autotile.graph.scheduler.timeline import Timeline
from tests.tile_graphs import TILE, by_name, problem_of, refused, run

# Enough independent work to put a graph beyond the exact searches.
PADDING = "".join(f"; z{k}:L1[1,1] = load @1" for k in range(41))


@pytest.mark.parametrize("padding", ["", PADDING], ids=["exact", "searched"])
class TestSpills:
    def test_a_clean_tile_is_loaded_again(self, padding):
        result = run("a = load @7; b = load @7; p = add a b; q = add a p; r = add b q; store r" + padding)
        (reload,) = [op for op in result.ops if op.role]
        assert (reload.of, reload.end - reload.start, reload.workspace) == ("do_b", 7, None)
        assert (result.spill_bytes, result.workspace_bytes) == (TILE, 0)

    def test_a_computed_tile_goes_out_and_comes_back(self, padding):
        result = run("a = load; b = load; p = add a b; q = sub a b; r = add b q; s = add p r; store s" + padding)
        assert result.spill_bytes == 2 * TILE

    def test_a_tile_updated_in_place_is_dirty(self, padding):
        text = "a = load; u<a> = neg a; c = load; d = load; e = add c d; v<a> = add u e; store v" + padding
        result = run(text, fixed_order=True)
        assert [(op.role, op.pipe, op.workspace) for op in result.ops if op.role] == [
            ("save", "MTE3", 0),
            ("reload", "MTE2", 0),
        ]
        assert run(text).spill_bytes == 0

    def test_a_load_whose_source_is_overwritten_cannot_be_repeated(self, padding):
        text = "buffer g:DDR; a = load g; c = load; h<g> = store c after=['do_a']; d = load; e = add c d; v = add a e"
        assert run(text + padding, fixed_order=True).spill_write_bytes == TILE

    def test_an_image_serves_until_the_tile_changes(self, padding):
        text = "x = load; a = exp x; c = load; d = load; e = add c d; f = add a e; g = load; h = add f g; i = add a h"
        result = run(text + padding, fixed_order=True)
        assert [(s.buffer, s.written, s.reloaded) for s in result.spills] == [("a", TILE, TILE), ("a", 0, TILE)]

    def test_one_request_evicts_several(self, padding):
        text = "c[64,128] = load; d[64,128] = load; x = load; y = load; q = add x y; r[1,1] = add c d q" + padding
        assert sorted((s.buffer, s.request) for s in run(text, fixed_order=True).spills) == [("c", TILE), ("d", TILE)]

    def test_views_and_pending_writers_go_to_the_new_address(self, padding):
        text = """buffer w; t<w>[64,128] = load; c = load; d = load; e = add c d; b<w+64,0>[64,128] = exp e
            w = assemble t; w = assemble b; v<w+32,0>[64,128] = view w; store v"""
        result = run(text + padding, fixed_order=True)
        first, second = (stay for stay in result.buffers if stay.name == "w")
        regions = by_name(result.tensors)
        assert [regions[name].address for name in "tbv"] == [first.offset, second.offset + 32768, second.offset + 16384]

    def test_mixed_sizes_do_not_loop(self, padding):
        text = "a[40,128] = load; b[176,128] = load; p[176,128] = exp a; q[32,128] = add b p; r[8,16] = add a q"
        assert run(text + padding).spill_bytes == 20480

    def test_a_short_lived_tile_does_not_split_the_memory(self, padding):
        assert run("note[32,32] a = load; b = load; s = add a b" + padding, effort=1).spill_bytes == 0


def test_an_operand_in_the_way_of_another_is_moved_by_a_copy():
    problem = problem_of("a[1,1] = fill; b[1,2] = exp a", {"UB": 12})
    search = LocalSearch(problem, "traffic")
    in_the_middle = search.walker.candidate([0, 1], search.policy)._replace(homes=np.array([4, -1]))
    timeline = Timeline(problem, search.walker.events(in_the_middle))
    assert [(stay.buffer, stay.address) for stay in timeline.residences] == [(0, 4), (1, 0), (0, 8)]
    assert timeline.traffic == 8


def test_an_unspillable_memory_is_placed_with_hindsight():
    # Every round fills L0A exactly, and its survivor must leave room in one piece for the next.
    rng, lines = random.Random(3), ["x:L1[1,1] = load", "k0:L0A[1,1] = move x"]
    held = 1
    for k in range(1, 20):
        size = rng.randint(1, 15 - held)
        lines += [f"w{k}:L0A[1,{16 - held - size}] = move x", f"k{k}:L0A[1,{size}] = move x"]
        lines.append(f"c{k}:L0C[1,1] = matmul w{k} k{k} k{k - 1}")
        held = size
    assert run("\n".join(lines), {"L0A": 64}, effort=1, fixed_order=True).spill_bytes == 0


def test_an_empty_tile_is_spilled_for_its_slot():
    text = "x[0,1] = fill; y[0,1] = fill; z[0,1] = fill; p:L1 = add x y; q:L1 = add y z; r:L1 = add x z"
    result = run(text, slots={"UB": 2}, fixed_order=True)
    assert "save" in {op.role for op in result.ops}
    assert result.spill_bytes == 0


class TestCubeSpills:
    WRITERS = "buffer w:L1[256,128]; u = load; t<w>[128,128] = move u; v = load; b<w+128,0>[128,128] = move v"
    OTHER = "o:L1[256,128] = load; r:L0B = move o"
    READ = "w = assemble t; w = assemble b; l:L0A = move w"

    def spill(self, text, target):
        result = run(text, {"L1": 3 * TILE}, fixed_order=True, target=target)
        return result, [(op.name, op.role, op.of, op.bytes) for op in result.ops if op.role]

    def test_l1_is_copied_out_where_there_is_a_path(self):
        _, ops = self.spill(f"{self.WRITERS}; {self.OTHER}; {self.READ}", "ascend910b")
        assert ops == [("save w#1", "save", None, 2 * TILE), ("reload w#1", "reload", None, 2 * TILE)]

    def test_moves_into_an_unread_buffer_become_saves(self):
        result, ops = self.spill(f"{self.WRITERS}; {self.OTHER}; {self.READ}", "ascend950")
        assert ops == [
            ("do_t", "save", None, TILE),
            ("do_b", "save", None, TILE),
            ("reload w#1", "reload", None, 2 * TILE),
        ]
        assert [stay.name for stay in result.buffers].count("w") == 1

    def test_the_sources_of_a_buffer_that_was_read_are_saved_beside_their_moves(self):
        _, ops = self.spill(f"{self.WRITERS}; {self.READ}; {self.OTHER}; again:L0A = move w", "ascend950")
        assert [(role, of) for _, role, of, _ in ops] == [("save", "do_t"), ("save", "do_b"), ("reload", None)]

    def test_writers_that_have_not_run_write_into_the_restored_buffer(self):
        result, ops = self.spill(
            self.WRITERS.replace("v = load", f"{self.OTHER}; v = load") + f"; {self.READ}", "ascend950"
        )
        assert [name for name, *_ in ops] == ["do_t", "reload w#1"]
        assert result.spill_bytes == 3 * TILE

    def test_a_change_of_layout_is_dropped_with_its_move(self):
        _, ops = self.spill(
            f"u = load; n = convert u; w:L1[256,128] = move n; {self.OTHER}; l:L0A = move w", "ascend950"
        )
        assert [(name, role) for name, role, *_ in ops] == [
            ("do_n", "save"),
            ("do_w", "deleted"),
            ("reload w#1", "reload"),
        ]

    def test_a_source_that_is_saved_early_is_seen_through_its_view(self):
        late = "u = load; s<u>[64,128] = view u; slow[1,1] = exp u @5000; n[64,128] = convert s"
        result, _ = self.spill(
            f"{late}; w:L1[256,128] = move n; l:L0A = move w; {self.OTHER}; again:L0A = move w", "ascend950"
        )
        names = [op.name for op in result.ops]
        assert names.index("do_s") < names.index("save w#1")

    def test_only_ub_and_the_accumulator_are_saved_as_sources(self):
        text = "x:L1 = load; l:L0A = move x; m:L0A = move x; c:L0C = matmul m; d:L0C = matmul l"
        paths = {name: {"pipe": "MTE2", "rate": 64} for name in ("DDR->L0A", "L1->DDR")}
        assert refused(text, fixed_order=True, target="scratchpad", paths=paths).reason == "unspillable"

    def test_any_other_source_keeps_a_buffer_in_l1(self):
        text = f"buffer w:L1[256,128]; t<w>[128,128] = load; b<w+128,0>[128,128] = load; {self.OTHER}; {self.READ}"
        assert refused(text, {"L1": 3 * TILE}, fixed_order=True, target="ascend950").reason == "unspillable"

    OPERANDS = "x:L1 = load; l:L0A = move x; r:L0B = move x"

    def test_an_accumulator_is_saved_once_for_each_type_and_never_reloaded(self):
        text = f"""{self.OPERANDS}; c:L0C = matmul l r; store c; d:L0C = matmul l r; store d
            p = move c; q[128,128]fp16 = move c; s:L1[128,128]fp16 = move c"""
        result = run(text, {"L0C": TILE}, fixed_order=True)
        assert [(op.dtype, op.bytes, op.pipe) for op in result.ops if op.role == "save"] == [
            ("fp32", TILE, "FIXP"),
            ("fp16", TILE // 2, "FIXP"),
        ]
        loads = {op.name: (op.core, op.pipe) for op in result.ops if op.role == "reload"}
        assert loads == {"do_p": ("vector0", "MTE2"), "do_q": ("vector0", "MTE2"), "do_s": ("cube", "MTE2")}
        assert [stay.name for stay in result.buffers].count("c") == 1

    @pytest.mark.parametrize("memory", ["L0A", "L0B", "BT"])
    def test_operands_of_the_cube_cannot_be_spilled(self, memory):
        text = f"x:L1 = load; p:{memory} = move x; q:{memory} = move x; c:L0C = matmul p; d:L0C = matmul q"
        error = refused(text, {memory: TILE}, fixed_order=True)
        assert (type(error), error.reason) == (autotile.Infeasible, "unspillable")
        assert f"do_q needs {TILE} bytes of {memory}" in str(error)
        assert run(text, {memory: TILE}).spill_bytes == 0

    def test_it_is_said_when_no_order_can_fit(self):
        text = """x:L1 = load; p:L0A = move x; c:L0C = matmul p; y:L1 = move c
            q:L0A = move y; d:L0C = matmul q; e:L0C = matmul p d"""
        assert "no order fits" in str(refused(text))
