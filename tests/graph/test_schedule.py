"""What the scheduler of tile graphs must do. Every result here has also passed the independent checker."""

import contextlib
import json
import os
import random
import subprocess
import sys

import pytest

import autotile
from autotile.graph.readers.source import load_graph
from autotile.graph.scheduler import orders
from autotile.graph.scheduler.dependences import dependences
from autotile.graph.scheduler.issue import latency
from autotile.graph.scheduler.orders import Descent, Eager, Skeleton, ordered
from tests.random_graphs import random_contest_graph, random_graph
from tests.tile_graphs import TILE, by_name, graph, problem_of, product, refused, run

GOALS = ("cycles", "traffic", "memory")


def follows(text):
    loaded = load_graph(graph(text))
    return {loaded.ops[k].name[3:]: {loaded.ops[p].name[3:] for p in ps} for k, ps in dependences(loaded).real.items()}


@pytest.mark.parametrize("goal", GOALS)
def test_graphs_with_nothing_on_chip(goal):
    assert run("", goal=goal).ops == []
    result = run("buffer x:DDR; y<x>[256,64] = reshape x", goal=goal)
    assert ([op.name for op in result.ops], result.cycles, result.buffers) == (["do_y"], 0, [])


class TestDependences:
    def test_readers_follow_the_writer_behind_a_chain_of_views(self):
        text = "a = load; v<a>[64,128] = view a; w<a>[128,64] = reshape v; unread<a> = view a; p = exp w"
        assert follows(text) == {"a": set(), "p": {"a"}}
        assert [op.name for op in run(text).ops] == ["do_a", "do_v", "do_w", "do_p", "do_unread"]

    def test_pieces_are_independent_and_the_whole_follows_them_all(self):
        text = "buffer w; t<w>[64,128] = load; b<w+64,0>[64,128] = load; w = assemble t; w = assemble b; p = exp w"
        assert follows(text) == {"t": set(), "b": set(), "p": {"t", "b"}}

    def test_work_in_place_follows_those_who_read_what_it_overwrites(self):
        text = """a = load; t<a>[64,128] = view a; b<a+64,0>[64,128] = view a
            whole = exp a; top = exp t; bottom = exp b; u<a>[64,128] = neg t"""
        assert follows(text)["u"] == {"a", "whole", "top"}

    def test_a_reader_of_the_reassembled_buffer_is_no_reader_of_the_old_value(self):
        text = """a = load; t<a>[64,128] = view a; b<a+64,0>[64,128] = view a; u<a>[64,128] = neg t
            n<a> = assemble u; n = assemble b; p = exp n"""
        assert follows(text) == {"a": set(), "u": {"a"}, "p": {"a", "u"}}


class TestAddresses:
    def test_one_allocation_precedes_every_writer(self):
        text = """x = load @5; y = exp x @50; buffer w[256,128]; t<w>[128,128] = load @7; b<w+128,0>[128,128] = exp y @9
            w = assemble t; w = assemble b; store w @3"""
        result = run(text, goal="cycles")
        (stay,), ops = [stay for stay in result.buffers if stay.name == "w"], by_name(result.ops)
        assert (stay.alloc, stay.erase) == (min(ops["do_t"].start, ops["do_b"].start), ops["store_w"].end)

    def test_an_address_is_taken_over_only_once_it_is_released(self):
        result = run("a = load @10; store a @20; b = load @10; store b @20", {"UB": TILE}, goal="cycles")
        assert [(s.offset, s.alloc, s.erase) for s in result.buffers] == [(0, 0, 30), (0, 30, 60)]

    def test_an_unread_output_has_room_while_it_is_written(self):
        result = run("a = load @1; m waste = rowmax a @4; store m @2")
        stays = by_name(result.buffers)
        assert (stays["waste"].alloc, stays["waste"].erase, result.memories[0].peak) == (1, 5, 3 * TILE)

    def test_aliases_report_their_buffer_and_their_place_in_it(self):
        result = run("b = load; a[64,64] = load; v<a+32,8>[32,32] = view a; u<a> = add a b; p[32,32] = exp v; store u")
        regions, (stay,) = by_name(result.tensors), [stay for stay in result.buffers if stay.name == "a"]
        assert stay.bytes == 16384
        assert [regions[name].address - stay.offset for name in "auv"] == [0, 0, (32 * 64 + 8) * 4]

    def test_alignment_and_reserved_ranges_are_kept(self):
        keys = {"alignment": {"UB": 32}, "reserved": {"UB": [[0, 10], [100, 128]]}}
        result = run("a[3,3] = load; b[3,3] = load; c[3,3] = add a b", {"UB": 256}, **keys)
        assert sorted(stay.offset for stay in result.buffers) == [32, 128, 192]

    def test_odd_and_empty_sizes_are_not_padded(self):
        result = run("a[62,69] = load; e[0,0] = load; p[62,69] = add a e", {"UB": 2 * 17112})
        assert sorted(stay.bytes for stay in result.buffers) == [0, 17112, 17112]


class TestRefusals:
    @pytest.mark.parametrize(
        ("text", "reason", "words"),
        [
            ("a[256,256] = load; p = exp a", "tensor_too_large", "a needs 262144 bytes.*196608"),
            ("a[216,128] = load; p[216,128] = exp a", "operands_too_large", "do_p needs 221184.*196608"),
            ("u:L1[1,16] = load; b:BT[1,16] c:BT[1,16] = move u", "operands_too_large", "holds 1 at a time"),
            ("buffer a; p = exp a", "unwritten_input", "do_p reads a in UB"),
            ("buffer q; p = exp q; q = exp p", "cycle", "do_p -> do_q -> do_p"),
            ("a = load; u<a> = neg a; v<a> = exp a", "cycle", "do_u -> do_v -> do_u"),
            ("a = load; v = view a", "alias_mismatch", "do_v"),
            ("a = load; p = call a", "unsupported_op", "do_p"),
        ],
    )
    def test_each_has_its_reason_and_names_the_culprit(self, text, reason, words):
        kind = autotile.Infeasible if reason.endswith("too_large") else autotile.InputError
        with pytest.raises(kind, match=f"{reason}: .*{words}") as caught:
            run(text, slots={"BT": 1})
        assert caught.value.reason == reason

    def test_exactly_full_is_legal(self):
        assert run("a = load; b = load; p = add a b").memories[0].peak_share == 1

    def test_a_fixed_order_must_follow_the_dependences(self):
        assert "lists do_p before do_a" in str(refused("buffer a; p = exp a; a = load", fixed_order=True))

    def test_a_memory_that_the_machine_lacks(self):
        assert "unknown memory 'L2'" in str(refused("a:L2 = load"))


class TestOrders:
    @pytest.mark.parametrize("density", [0, 0.1, 0.5, 1])
    def test_every_order_is_topological(self, density):
        rng = random.Random(density)
        lines = ["t0[1,1] = load"]
        for k in range(1, 40):
            lines.append(
                f"t{k}[1,1] = add " + " ".join([f"t{j}" for j in range(k) if rng.random() < density] or ["t0"])
            )
        problem = problem_of("\n".join(lines))
        skeleton = Skeleton(problem)
        for eager in (None, *Eager):
            for descent in Descent:
                order = ordered(skeleton, skeleton.ends, eager, descent)
                assert sorted(order) == list(range(40))
                assert all(set(problem.steps[k].after) <= set(order[:at]) for at, k in enumerate(order))

    def test_products_that_feed_an_accumulation_fit_memories_that_hold_one_tile(self):
        lines = ["x:L1[8,8] = load"]
        for k in range(12):
            lines += [
                f"l{k}:L0A = move x",
                f"r{k}:L0B = move x",
                f"p{k}:L0C = matmul l{k} r{k}",
                f"y{k}:L1[8,8] = move p{k}",
            ]
            lines += [f"m{k}:L0A = move y{k}", f"n{k}:L0B = move x"]
            lines.append(f"c{k}<c0> = matmul m{k} n{k} c{k - 1}" if k else "c0:L0C = matmul m0 n0")
        assert run("\n".join([*lines, "store c11"]), {"L0C": TILE}, effort=1).spill_bytes == 0

    def test_the_users_of_a_held_operand_are_pulled_forward(self):
        lines = ["x:L1[8,8] = load"]
        for k in range(10):
            lines.append(f"l{k}:L0A = move x")
            for c in "cd":
                lines.append(f"r{c}{k}:L0B = move x")
                lines.append(f"{c}{k}<{c}0> = matmul l{k} r{c}{k} {c}{k - 1}" if k else f"{c}0:L0C = matmul l0 r{c}0")
        assert run("\n".join([*lines, "store c9", "store d9"]), effort=1).spill_bytes == 0

    @pytest.mark.parametrize("count", [2, 20])
    def test_the_bias_table_holds_one_buffer_whatever_its_size(self, count):
        text = "; ".join(f"b{k}:BT[1,16] = move x @5; c{k}:L0C[4,4] = matmul b{k} @5" for k in range(count))
        free, one = (run(f"x:L1 = load @1; {text}", goal="cycles", slots={"BT": n}) for n in (count, 1))
        assert (free.cycles, one.cycles) == (6 + 5 * count, 1 + 10 * count)

    def test_the_score_favours_releasing_and_stays_finite(self):
        credits = [orders.credit(64, left) for left in (9, 3, 2, 1)]
        assert credits[0] > 0 and credits == sorted(set(credits))
        assert orders.cost(64, 1) < orders.cost(64, 2) < orders.cost(64, 9)
        assert (
            orders.weight(0.1, False)
            < orders.weight(0.9, False)
            < orders.weight(0.9, True)
            <= orders.weight(5, True)
            <= 4
        )

    def test_of_two_ready_readers_the_one_that_gives_memory_back_goes_first(self):
        problem = problem_of(
            "x = load; a = exp x; grow[200,128] = exp a; shrink[1,1] = sum a; store grow; store shrink"
        )
        skeleton = Skeleton(problem)
        names = [problem.op(k).name for k in ordered(skeleton, skeleton.ends, Eager.ALL)]
        assert names.index("do_shrink") < names.index("do_grow")

    def test_bands_are_found_in_a_shuffled_product(self):
        # L1 holds two rows of A and two tiles more. By rows, all of B is read eight times; by pairs of rows, four.
        data = graph(product(8, 8, 6), {"L1": 14 * 1024, "L0A": 2048, "L0B": 2048, "L0C": 2048})
        random.Random(0).shuffle(data["ops"])
        assert autotile.schedule(data, goal="traffic", effort=1).spill_bytes <= 3 * 48 * 1024

    def test_more_effort_does_better(self):
        data = graph(product(5, 7, 4), {"L1": 11 * 1024, "L0A": 2048, "L0B": 2048, "L0C": 2048})
        shares = []
        quick, thorough = autotile.schedule(data, effort=1), autotile.schedule(data, effort=20, progress=shares.append)
        assert quick.lower_bound <= thorough.cycles < quick.cycles
        assert shares == sorted(shares) and 0.9 < shares[-1] <= 1

    def test_the_same_bytes_whatever_the_hash_seed(self, write):
        path = write(json.dumps(random_graph(5, 30)))
        command = [sys.executable, "-m", "autotile", "schedule", path, "--effort", "3"]
        printed = subprocess.run(
            command, env=os.environ | {"PYTHONHASHSEED": "7"}, capture_output=True, text=True
        ).stdout
        assert printed == autotile.schedule(path, effort=3).to_json() == autotile.schedule(path, effort=3).to_json()


class TestTime:
    CHAINS = "; ".join(f"{c}[8,8] = load @20; {c}2[8,8] = exp {c} @30; store {c}2 @10" for c in "abc")

    def test_the_latency_of_a_part_takes_the_rest_for_granted(self):
        problem = problem_of(self.CHAINS)
        kinds = {kind: [k for k in range(9) if problem.op(k).kind == kind] for kind in ("copy_in", "exp", "copy_out")}
        assert latency(problem, range(8, -1, -1)) == 120
        assert latency(problem, kinds["copy_out"] + kinds["exp"]) == 100
        assert latency(problem, []) == 0

    def test_the_bound_adds_up_what_a_barrier_keeps_apart(self):
        first, second = ([f"{stem}{k}" for k in range(25)] for stem in "ab")
        lines = [f"{name}[1,1] = load @10" for name in first]
        lines.append("gate[1,1] = barrier @7 after=" + repr([f"do_{name}" for name in first]).replace(" ", ""))
        lines += [f"{name}[1,1] = fill @4 after=['do_gate']" for name in second]
        result = run("\n".join(lines), goal="cycles", effort=1)
        assert result.lower_bound == result.cycles == 250 + 7 + 100

    def test_statistics(self):
        result = run(self.CHAINS, {"UB": 2560}, goal="cycles")
        assert (result.cycles, result.lower_bound, result.status) == (120, 120, "optimal")
        assert [(use.pipe, use.busy, use.share) for use in result.pipes] == [
            ("MTE2", 60, 0.5),
            ("MTE3", 30, 0.25),
            ("VECTOR", 90, 0.75),
        ]
        held = sum(256 * (stay.erase - stay.alloc) for stay in result.buffers)
        assert result.memories[0].mean_share == round(held / 120 / 2560, 4)

    def test_a_spill_tells_how_full_the_memory_was(self):
        (spill,) = run("a = load; b = load; p = add a b; q = add a p; r = add b q").spills
        assert (spill.memory, spill.bytes, spill.request, spill.fill, spill.written) == ("UB", TILE, TILE, 3 * TILE, 0)


def test_a_deep_stencil_runs_layer_by_layer():
    """Depth first, it would hold a part of every layer and of their weights."""
    width, lines = 6, [f"x0_{x}[8,8] = load" for x in range(6)]
    for layer in range(12):
        lines.append(f"w{layer}[32,8] = load")
        for x in range(width):
            near = " ".join(f"x{layer}_{(x + d) % width}" for d in (-1, 0, 1))
            lines.append(f"x{layer + 1}_{x}[8,8] = conv w{layer} {near}")
    assert run("\n".join(lines), {"UB": 1024 + 2 * width * 256}, effort=1).spill_bytes == 0


class TestCommand:
    @pytest.fixture
    def path(self, write):
        return write(json.dumps(graph(TestTime.CHAINS)), "chains.json")

    def test_it_prints_the_schedule_and_writes_a_trace(self, cli, path, tmp_path):
        ran = cli("schedule", path, "--trace", tmp_path / "trace.json")
        printed = json.loads(ran.out)
        assert (ran.status, ran.err, printed["graph"], printed["cycles"]) == (0, "", "chains", 120)
        assert list(printed["ops"][0]) == ["name", "core", "pipe", "start", "end"]
        assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    def test_a_refusal_names_the_file_and_has_its_status(self, cli, write):
        for text, status in (("a[256,256] = load", 1), ("buffer a; p = exp a", 2)):
            ran = cli("schedule", path := write(json.dumps(graph(text))))
            assert (ran.status, ran.out, ran.err.count(path)) == (status, "", 1)

    @pytest.mark.parametrize(
        ("options", "words"),
        [
            (["--effort", "0"], "effort"),
            (["--format", "contest"], "name their folder"),
            (["--format", "contest", "-o", "out"], "Nodes and Edges"),
            (["--trace", "nowhere/trace.json"], "no such folder"),
            (["-t", "ascend951"], "ascend950"),
        ],
    )
    def test_bad_options(self, cli, path, tmp_path, monkeypatch, options, words):
        monkeypatch.chdir(tmp_path)
        ran = cli("schedule", path, *options)
        assert (ran.status, ran.out, os.listdir()) == (2, "", ["chains.json"])
        assert words in ran.err

    def test_planning_does_not_load_the_compiler(self):
        script = "import sys, autotile.cli; autotile.tile('softmax'); sys.exit('numba' in sys.modules)"
        assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.sampled
def test_random_graphs_pass_the_checker(goal):
    count = int(os.environ.get("AUTOTILE_FUZZ", 25))
    results = [
        autotile.schedule(random_graph(seed, 4 + seed % 30), goal=goal, effort=1 + seed % 2) for seed in range(count)
    ]
    results += [autotile.schedule(random_contest_graph(seed, 60, seed % 3), goal=goal, effort=2) for seed in range(5)]
    for seed in range(count):  # with what is rare: no cycles, no bytes, slots and reserved ranges
        with contextlib.suppress(autotile.Infeasible):
            results.append(autotile.schedule(random_graph(seed, 3 + seed % 8, odd=True), goal=goal, effort=1))
    assert len(results) - (count + 5) >= count // 2, "too few of the odd graphs were scheduled"
    assert {op.role for result in results for op in result.ops} >= {"save", "reload"}
