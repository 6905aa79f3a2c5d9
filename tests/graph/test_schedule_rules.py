"""The checker accepts schedules made by hand, and each of its rules can fail."""

import random

import pytest
from msgspec.structs import replace

import autotile
from autotile.errors import InputError
from autotile.graph.checker import check_schedule
from autotile.graph.readers.source import load_graph
from autotile.graph.schedule import Fused
from autotile.graph.writers.contest import contest_files
from tests.hand_schedules import graph_of, machine_of, schedule_of
from tests.random_graphs import random_graph


def save(buffer, workspace=0, bytes=128, **more):
    return {"role": "save", "buffer": buffer, "workspace": workspace, "bytes": bytes, **more}


def reload(buffer, workspace=0, bytes=128, **more):
    return save(buffer, workspace, bytes, **more) | {"role": "reload"}


class Case:
    """A valid schedule, and the same with something changed."""

    def __init__(self, tensors, ops, order, stays, issued=(), parts=(), fused=(), **keys):
        self.source, self.parts, self.keys = (tensors, ops), dict(parts), keys
        self.order, self.stays, self.issued, self.fused = order, stays, dict(issued), fused

    def made(self, order=None, stays=None, issued=(), parts=(), fused=None, **keys):
        graph = graph_of(*self.source, merged(self.parts, parts), **self.keys | keys)
        fused = self.fused if fused is None else fused
        return graph, schedule_of(graph, order or self.order, stays or self.stays, merged(self.issued, issued), fused)

    def check(self, edit=lambda schedule: schedule, **changes):
        graph, schedule = self.made(**changes)
        return check_schedule(graph, machine_of(graph), edit(schedule))


def merged(rows, changes):
    return rows | {name: rows.get(name, {}) | fields for name, fields in dict(changes).items()}


def field(**fields):
    return {"edit": lambda schedule: replace(schedule, **fields)}


def row(table, k, **fields):
    def edit(schedule):
        rows = list(getattr(schedule, table))
        rows[k] = replace(rows[k], **fields)
        return replace(schedule, **{table: rows})

    return {"edit": edit}


PLAIN = Case(
    "a:UB:4x8 b:UB:4x8 c:UB:4x8",
    "la copy_in MTE2 A > a \n lb copy_in MTE2 B > b \n add add VECTOR a b > c \n out copy_out MTE3 c > C",
    "la lb add out",
    "a@0:la-add b@128:lb-add c@256:add-out",
    vector_cores=2,
)
VIEWED = Case(
    "a:UB:4x8 top=a:2x8@0,0 low=a:2x8@2,0 top2=a:2x8@0,0 a2=a:4x8",
    """la copy_in MTE2 A > a
       vt view - a > top
       vl view - a > low
       all copy_out MTE3 a > P
       rest copy_out MTE3 low > Q
       neg neg VECTOR top > top2
       j1 assemble - top2 > a2
       j2 assemble - low > a2
       out copy_out MTE3 a2 > R""",
    "la all vt neg vl rest j1 j2 out",
    "a@0:la-out",
)
SPILLED = Case(
    "a:UB:4x8 b:UB:4x8 b2=b:4x8 A:DDR:4x8 A2=A:4x8",
    """la copy_in MTE2 A > a
       exp exp VECTOR a > b
       neg neg VECTOR b > b2
       oa copy_out MTE3 a > P
       ob copy_out MTE3 b2 > Q
       over fill SCALAR A > A2""",
    "la exp neg sb ra oa rb ob over",
    "a@0:la-exp b@128:exp-sb a@128:ra-oa b@0:rb-ob",
    {"sb": save("b"), "rb": reload("b"), "ra": reload("a", None, of="la", cycles=10), "sa": save("a", 64)},
)
CUBE = """l copy_in MTE2 A > a1
          ma move MTE1 a1 > a0
          mu move MTE1 a1 > u
          mm matmul CUBE a0 u > c
          mv move MTE1 a1 > v
          m0 move FIXP c > h0
          m1 move FIXP c > h1
          """
CUBE_TENSORS = "a1:L1:4x8 a0:L0A:4x8 u:BT:1x8 v:BT:1x8 c:L0C:4x8 h0:UB:2x8 h1:UB:2x8"
CUBE_STAYS = "a1@0:l-mv a0@0:ma-mm u@0:mu-mm v@64:mv-mv "
DUAL = Case(
    CUBE_TENSORS,
    CUBE,
    "l ma mu mm mv m0 m1",
    CUBE_STAYS + "c@0:mm-m1 h0@64:m0-m0 h1@64:m1-m1/vector1",
    {"m1": {"start": 50}},
    {"m0": {"src_offset": [0, 0]}, "m1": {"src_offset": [2, 0]}},
    [Fused("m0", "m1", "M")],
    vector_cores=2,
)
DRAINED = Case(
    CUBE_TENSORS,
    CUBE,
    "l ma mu mm mv m0 sc m1",
    CUBE_STAYS + "c@0:mm-sc h0@0:m0-m0 h1@0:m1-m1",
    {"sc": save("c", 0, 64, dtype="f16", pipe="FIXP"), "m1": reload("c", 0, 32, core="vector0")},
    {"h1": {"dtype": "fp16"}},
)
STAGED = Case(
    "x:UB:2x8 x2=x:2x8 y:UB:2x8 z:UB:2x8 w:L1:4x8 w0=w:2x8@0,0 w1=w:2x8@2,0 a0:L0A:4x8",
    """lx copy_in MTE2 X > x
       ly copy_in MTE2 Y > y
       m0 move MTE3 x > w0
       nz convert VECTOR y > z
       m1 move MTE3 z > w1
       j0 assemble - w0 > w
       j1 assemble - w1 > w
       use move MTE1 w > a0
       neg neg VECTOR x > x2""",
    "lx ly m0 nz m1 s0 s1 rw j0 j1 use neg",
    "x@0:lx-neg y@64:ly-s1 z@128:nz-m1 w@0:m0-m1 w@128:rw-use a0@0:use-use",
    {"s0": save("w", 0, 64, of="m0", core="vector0"), "s1": save("w", 0, 64, of="nz", core="vector0")}
    | {"rw": reload("w")},
)
UNREAD = Case(
    *STAGED.source,
    "lx ly nz m1 rw m0 j0 j1 use neg",
    "x@0:lx-neg y@64:ly-nz w@0:rw-use a0@0:use-use",
    {"nz": save("w", 0, 64), "m1": {"role": "deleted", "buffer": "w"}, "rw": reload("w")},
)
SECOND = "a@0:la-add/vector1 b@128:lb-add/vector1 c@256:add-out/vector1"
ROOMY = "a@0:la-exp b@128:exp-neg a@256:ra-oa b@384:rb-ob"


@pytest.mark.parametrize("case", [PLAIN, VIEWED, SPILLED, DUAL, DRAINED, STAGED, UNREAD])
def test_valid_schedules_pass(case):
    assert case.check() == []


def test_the_empty_graph_passes():
    graph = graph_of("", "")
    assert check_schedule(graph, machine_of(graph), schedule_of(graph, "", "")) == []


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        (PLAIN, {"stays": SECOND, "parts": {"add": {"core": "vector1"}}}),
        (PLAIN, {"parts": {"add": {"cycles": None}}, "issued": {"add": {"cycles": 3}}}),
        (SPILLED, {"parts": {"la": {"cycles": None}}, "issued": {"la": {"cycles": 1}, "ra": {"cycles": 7}}}),
        (DUAL, {"parts": {"h0": {"valid_shape": [{"symbol": "m", "value": 1}, "n"]}, "h1": {"valid_shape": [1, "n"]}}}),
    ],
)
def test_other_valid_choices_pass(case, changes):
    assert case.check(**changes) == []


BREACHES = [
    (PLAIN, "listing: out does not run", {"order": "la lb add", "stays": "a@0:la-add b@128:lb-add c@256:add-add"}),
    (PLAIN, "listing: out is listed 2 times", {"order": "la lb add out out"}),
    (PLAIN, "listing: other is neither", row("ops", 0, name="other")),
    (PLAIN, "is listed after one", {"issued": {"la": {"start": 10}, "lb": {"start": 0}}}),
    (PLAIN, "is charged 4 bytes", {"issued": {"la": {"bytes": 4}}}),
    (PLAIN, "cycles: la runs from -1", row("ops", 0, start=-1)),
    (PLAIN, "cycles: add takes 9", {"issued": {"add": {"cycles": 9}}}),
    (PLAIN, "cycles: add takes 0", {"parts": {"add": {"cycles": None}}}),
    (PLAIN, "pipe: add is on MTE1", {"issued": {"add": {"pipe": "MTE1"}}}),
    (PLAIN, "while la holds MTE2", {"issued": {"lb": {"start": 9}}}),
    (PLAIN, "core: add is on vector1", {"issued": {"add": {"core": "vector1"}}}),
    (PLAIN, "which the machine lacks", {"issued": {"add": {"core": "vector2"}}}),
    (PLAIN, "on both vector cores", {"stays": "a@0:la-add b@128:lb-add/vector1 c@256:add-out"}),
    (PLAIN, "which has no UB", {"stays": "a@0:la-add/cube b@128:lb-add c@256:add-out"}),
    (PLAIN, "but vector0 is not", {"stays": SECOND}),
    (PLAIN, "pin: add", {"parts": {"add": {"core": "vector1"}}}),
    (PLAIN, "add does not wait for lb, which writes b", {"issued": {"add": {"start": 19}}}),
    (PLAIN, "la does not wait for lb, which it is after", {"parts": {"la": {"after": ["lb"]}}}),
    (PLAIN, "fixed_order: lb", {"order": "lb la add out", "fixed_order": True}),
    (PLAIN, "residency: add needs a", {"stays": "a@0:la-lb b@128:lb-add c@256:add-out"}),
    (PLAIN, "residency: add needs a", row("buffers", 0, erase=29)),
    (PLAIN, "residency: lb needs b", row("buffers", 1, alloc=11)),
    (PLAIN, "overlap: c", {"stays": "a@0:la-add b@128:lb-add c@224:add-out"}),
    (PLAIN, "not aligned", {"stays": "a@0:la-add b@128:lb-add c@260:add-out"}),
    (PLAIN, "is outside", {"capacities": {"UB": 383}}),
    (PLAIN, "is outside", {"stays": "a@-128:la-add b@128:lb-add c@256:add-out"}),
    (PLAIN, "reserved", {"reserved": {"UB": [[383, 400]]}}),
    (PLAIN, "is given 64 bytes", row("buffers", 0, bytes=64)),
    (PLAIN, "stay: A is no buffer", row("buffers", 0, name="A")),
    (PLAIN, "operations 0 to 4", row("buffers", 0, last=4)),
    (PLAIN, "in two places", {"stays": PLAIN.stays + " a@512:add-out"}),
    (PLAIN, "region: a is said", row("tensors", 0, address=32)),
    (PLAIN, "region: a is not listed", field(tensors=[])),
    (PLAIN, "totals: cycles", field(cycles=39)),
    (PLAIN, "totals: peak_bytes is 384", field(peak_bytes=256)),
    (PLAIN, "no lower bound", field(lower_bound=41)),
    (PLAIN, "the status is optimal", field(status="optimal")),
    (PLAIN, "the status is feasible", field(goal="traffic")),
    (PLAIN, "MTE2 of vector0 is busy", row("pipes", 0, busy=10)),
    (PLAIN, "MTE2 of vector0 is not listed", field(pipes=[])),
    (PLAIN, "peaks at 384", row("memories", 0, peak=128)),
    (PLAIN, "on average", row("memories", 0, mean_share=0.5)),
    (PLAIN, "does not have 1 bytes", row("memories", 0, capacity=1)),
    (PLAIN, "UB of vector0 is not listed", field(memories=[])),
    (VIEWED, "neg does not wait for all", {"order": "la vt neg all vl rest j1 j2 out"}),
    (VIEWED, "neg does not wait for rest", {"parts": {"low": {"offset": [1, 0]}}}),
    (VIEWED, "out does not wait for j2", {"order": "la all vt neg vl rest j1 out j2"}),
    (VIEWED, "vt does no work", {"issued": {"vt": {"cycles": 1}}}),
    (VIEWED, "low starts 64 bytes", row("tensors", 2, within=0)),
    (SPILLED, "rb reloads b without what neg wrote", {"order": "la exp sb neg ra oa rb ob over", "stays": ROOMY}),
    (SPILLED, "where it was not saved", {"order": "la exp neg ra oa rb ob over", "stays": ROOMY}),
    (SPILLED, "where it was not saved", {"issued": {"rb": {"workspace": 128}}}),
    (SPILLED, "saves b while it is being written", {"issued": {"sb": {"start": 29}}}),
    (SPILLED, "before b has been saved", {"order": "la exp neg sb rb ra oa ob over", "issued": {"rb": {"start": 36}}}),
    (SPILLED, "that sa has overwritten", {"order": "la exp neg sb ra sa oa rb ob over"}),
    (SPILLED, "still being copied", {"order": "la exp neg sb ra rb sa oa ob over", "issued": {"sa": {"start": 48}}}),
    (SPILLED, "no place in the workspace", {"issued": {"sb": {"workspace": None}}}),
    (SPILLED, "oa reads a where", {"order": "la exp neg sb oa rb ob over", "stays": SPILLED.stays.replace("ra", "oa")}),
    (SPILLED, "ob reads b2 where", {"issued": {"ob": {"start": 63}}}),
    (SPILLED, "has been overwritten since", {"order": "la exp neg sb over ra oa rb ob"}),
    (SPILLED, "while ra copies it", {"order": "la exp neg sb ra over oa rb ob", "issued": {"over": {"start": 40}}}),
    (SPILLED, "not the last to have written b", {"issued": {"rb": {"workspace": None, "of": "la"}}}),
    (SPILLED, "neither an image nor a load", {"issued": {"rb": {"workspace": None, "of": "neg"}}}),
    (SPILLED, "which has not left", {"stays": "a@0:la-oa b@128:exp-sb b@256:rb-ob"}),
    (SPILLED, "which is not in the graph", {"issued": {"ra": {"of": "nothing"}}}),
    (SPILLED, "cycles: ra takes 7, not 10", {"issued": {"ra": {"cycles": 7}}}),
    (SPILLED, "cycles: sb takes 6", {"issued": {"sb": {"cycles": 6}}}),
    (SPILLED, "pipe: sb is on MTE2", {"issued": {"sb": {"pipe": "MTE2"}}}),
    (SPILLED, "core: sb is on cube", {"issued": {"sb": {"core": "cube"}}}),
    (SPILLED, "moves 128 bytes, not 64", {"issued": {"rb": {"bytes": 64}}}),
    (SPILLED, "totals: spill_bytes is 384", field(spill_bytes=256)),
    (SPILLED, "totals: spill_write_bytes", field(spill_write_bytes=0)),
    (SPILLED, "totals: workspace_bytes", field(workspace_bytes=64)),
    (SPILLED, "differ from its listed spills", field(spills=[])),
    (SPILLED, "at a fill of -1", row("spills", 0, fill=-1)),
    (DUAL, "slots: BT", {"order": "l ma mu mv mm m0 m1", "stays": DUAL.stays.replace("l-mv", "l-mm")}),
    (DUAL, "while m0 holds FIXP", {"fused": []}),
    (DUAL, "not adjacent along N", {"fused": [Fused("m0", "m1", "N")]}),
    (DUAL, "not adjacent along M", {"parts": {"m1": {"src_offset": [1, 0]}}}),
    (DUAL, "m0 is in 2 pairs", {"fused": DUAL.fused * 2}),
    (DUAL, "not two plain moves", {"fused": [Fused("mm", "m1", "M")]}),
    (DUAL, "the same accumulator", {"fused": [Fused("mu", "mv", "M")]}),
    (DUAL, "constant offsets", {"parts": {"m1": {"src_offset": ["i", 0]}}}),
    (DUAL, "different shapes", {"parts": {"h1": {"shape": [1, 8]}}}),
    (DUAL, "valid shapes", {"parts": {"h0": {"valid_shape": ["m", 8]}, "h1": {"valid_shape": ["n", 8]}}}),
    (DUAL, "vector cores 0 and 1", {"stays": CUBE_STAYS + "c@0:mm-m1 h0@64:m0-m0/vector1 h1@64:m1-m1"}),
    (DUAL, "different offsets", {"stays": DUAL.stays.replace("h1@64", "h1@0")}),
    (DUAL, "do not run together", {"issued": {"m1": {"start": 60}}}),
    (DUAL, "take 21 cycles", {"issued": {"m0": {"cycles": 21}, "m1": {"cycles": 21}}}),
    (DUAL, "take 9 cycles", {"issued": {"m0": {"cycles": 9}, "m1": {"cycles": 9}}}),
    (DRAINED, "not saved in that type", {"issued": {"sc": {"dtype": "f32", "bytes": 128}}}),
    (DRAINED, "without a type", {"issued": {"sc": {"dtype": None}}}),
    (DRAINED, "core: m1 is on cube", {"issued": {"m1": {"core": "cube"}}}),
    (DRAINED, "is no move out of c", {"issued": {"mv": reload("c")}}),
    (DRAINED, "is no accumulator", {"issued": {"mv": reload("a1")}}),
    (DRAINED, "never comes back", {"order": DRAINED.order + " rc", "issued": {"rc": reload("c")}}),
    (DRAINED, "unspillable: ra", {"order": DRAINED.order + " ra", "issued": {"ra": reload("a0")}}),
    (STAGED, "without what m1 wrote", {"order": STAGED.order.replace("s1 rw", "rw s1")}),
    (STAGED, "before its last piece is saved", {"issued": {"rw": {"start": 63}}}),
    (STAGED, "needs a path from L1 to DDR", {"issued": {"s0": {"of": None}}}),
    (STAGED, "which is no source of w", {"issued": {"s0": {"of": "lx"}}}),
    (STAGED, "residency: s1 needs y", {"stays": STAGED.stays.replace("ly-s1", "ly-nz")}),
    (STAGED, "saves another x than m0 read", {"order": "lx ly m0 nz m1 neg s0 s1 rw j0 j1 use"}),
    (UNREAD, "before the rest of w is back", {"order": "lx ly nz m1 m0 j0 j1 use neg", "stays": "w@0:m0-use"}),
    (UNREAD, "m1 is not deleted", {"issued": {"m1": {"role": None, "buffer": None}}}),
    (UNREAD, "no save stands for it", {"issued": {"m0": {"role": "deleted"}}}),
]


@pytest.mark.parametrize(("case", "words", "changes"), BREACHES, ids=[words for _, words, _ in BREACHES])
def test_each_rule_can_fail(case, words, changes):
    breaches = case.check(**changes)
    assert any(words in breach for breach in breaches), breaches


def test_a_reload_does_not_wait_for_a_piece_that_is_yet_to_be_moved():
    issued = {"s0": save("w", 0, 64, of="m0", core="vector0"), "rw": {"start": 27}}
    assert UNREAD.check(order="lx ly nz m1 s0 rw m0 j0 j1 use neg", issued=issued) == []


@pytest.mark.parametrize("seed", range(12))
def test_the_schedulers_results_pass_until_they_are_changed(seed):
    graph = load_graph(random_graph(seed, steps=10))
    machine, schedule = machine_of(graph), autotile.schedule(graph, goal="traffic", effort=1)
    assert check_schedule(graph, machine, schedule) == []
    rng = random.Random(seed)
    working = [k for k, issued in enumerate(schedule.ops) if issued.pipe]
    k, stay = rng.choice(working), rng.randrange(len(schedule.buffers))
    changes = [row("ops", k, pipe="SCALAR"), row("ops", k, end=schedule.cycles + 1), row("buffers", stay, offset=2**20)]
    changes += [row("buffers", stay, erase=schedule.buffers[stay].alloc)]
    changes += [row("ops", k, workspace=2**20) for k in working if schedule.ops[k].role]
    assert all(check_schedule(graph, machine, change["edit"](schedule)) for change in changes)


def test_positions_decide_between_stays_of_no_length():
    ops = "la copy_in MTE2 A > a \n lb copy_in MTE2 B > b \n oa copy_out MTE3 a > P"
    instant = {name: {"cycles": 0} for name in ("la", "lb", "oa")}
    graph = graph_of("a:UB:4x8 b:UB:4x8", ops + "\n wait fill SCALAR > Q", instant)
    for order, expected in [("la oa lb wait", False), ("la lb oa wait", True)]:
        breaches = check_schedule(graph, machine_of(graph), schedule_of(graph, order, "a@0:la-oa b@0:lb-lb"))
        assert any(breach.startswith("overlap") for breach in breaches) == expected


def test_one_among_many_views_is_found():
    rows = range(40)
    tensors = "a:UB:40x8 new=a:1x8@7,0 " + " ".join(f"r{k}=a:1x8@{k},0" for k in rows) + " own=a:1x8@7,0"
    ops = ["la copy_in MTE2 A > a", "v view - a > own", "neg neg VECTOR own > new"]
    ops += [line for k in rows for line in (f"v{k} view - a > r{k}", f"o{k} copy_out MTE3 r{k} > P{k}")]
    graph = graph_of(tensors, "\n".join(ops))
    schedule = schedule_of(graph, " ".join(op.name for op in graph.ops), "a@0:la-o39")
    assert [breach.split(",")[0] for breach in check_schedule(graph, machine_of(graph), schedule)] == [
        "dependence: neg does not wait for o7"
    ]


def contest_schedule(order="1 3 s0 s1 r0 r1 4", stays="0@0:1-s0 1@8:3-s1 0@16:r0-4 1@0:r1-4", **changes):
    nodes = [{"Op": "ALLOC", "BufId": 0}, {"Op": "COPY_IN", "Pipe": "MTE2", "Cycles": 5, "Bufs": [0]}]
    nodes += [{"Op": "ALLOC", "BufId": 1}, {"Op": "EXP", "Pipe": "VECTOR", "Cycles": 5, "Bufs": [0, 1]}]
    nodes += [{"Op": "ADD", "Pipe": "VECTOR", "Cycles": 5, "Bufs": [0, 1]}]
    nodes += [{"Op": "FREE", "BufId": 0}, {"Op": "FREE", "BufId": 1}]
    nodes = [{"Id": k, **node} | ({"Size": 8, "Type": "UB"} if "BufId" in node else {}) for k, node in enumerate(nodes)]
    graph = load_graph({"Nodes": nodes, "Edges": [[0, 1], [1, 3], [2, 3], [3, 4], [4, 5], [4, 6]]})
    issued = {"s0": save("0", None, 0, cycles=0), "r0": reload("0", None, 8, cycles=166, of="1")}
    issued |= {"s1": save("1", 0, 8, cycles=166), "r1": reload("1", 0, 8, cycles=166)}
    return graph, schedule_of(graph, order, stays, merged(issued, changes))


def test_a_contest_schedule_and_its_files():
    graph, schedule = contest_schedule()
    assert check_schedule(graph, machine_of(graph), schedule) == []
    assert {name: text.split() for name, text in contest_files(graph, schedule).items()} == {
        "graph_schedule.txt": ["0", "1", "2", "3", "7", "9", "8", "10", "4", "5", "6"],
        "graph_memory.txt": ["0:0", "1:8"],
        "graph_spill.txt": ["0:16", "1:0"],
    }
    with pytest.raises(InputError, match="needs a graph of Nodes and Edges"):
        contest_files(*PLAIN.made())


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("r0 reloads 0 before a save", {"order": "1 3 s1 r0 r1 4", "stays": "0@0:1-3 1@8:3-s1 0@16:r0-4 1@0:r1-4"}),
        ("1 is never reloaded", {"order": "1 3 4 s1", "stays": "0@0:1-4 1@8:3-s1"}),
        ("does not begin a stay", {"stays": "0@0:1-4 1@8:3-4"}),
        ("saves 0 before its users have ended", {"s0": {"start": 9}}),
        ("4 uses 1 before it has been reloaded", {"4": {"start": 500}}),
        ("s1 moves 8 bytes, not 0", {"s1": {"bytes": 0, "cycles": 0}}),
        ("r0 takes 5, not 166", {"r0": {"cycles": 5}}),
        ("3 does not wait for 1", {"3": {"start": 4}}),
    ],
)
def test_each_rule_of_the_contest_can_fail(words, changes):
    graph, schedule = contest_schedule(**changes)
    breaches = check_schedule(graph, machine_of(graph), schedule)
    assert any(words in breach for breach in breaches), breaches
