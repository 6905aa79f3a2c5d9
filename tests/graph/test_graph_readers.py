"""Tile graphs read the same however they were saved, and bad ones are refused by name."""

import copy
import gzip
import io
import json
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from autotile.errors import InputError
from autotile.graph.readers import checks as graph_checks
from autotile.graph.readers import source as reader
from autotile.graph.readers.source import load_graph
from autotile.graph.records import ContestGraph, Known, graph_json
from autotile.graph.schedule import Issued
from autotile.graph.writers.contest import contest_files
from tests.random_graphs import random_contest_graph, random_graph

STORED = Path(__file__).parents[1] / "stored" / "graph-1.json"
NODES = """Id,Op,BufId,Size,Type,Pipe,Cycles,Bufs
0,ALLOC,0,64,UB,,,
1,COPY_IN,,,,MTE2,90,"0"
2,ALLOC,1,32,UB,,,
3,VIEW,,,,VECTOR,12,"1,0"
4,FREE,0,64,UB,,,
5,FREE,1,32,UB,,,
"""
EDGES = "StartNodeId,EndNodeId\n0,1\n1,3\n2,3\n3,4\n3,5\n"


def own_graph(**changes):
    """The stored graph, with more keys for the tensors and operations that are named, or for the graph."""
    data = json.loads(STORED.read_text())
    for row in data["tensors"] + data["ops"]:
        row |= changes.pop(row["name"], {})
    return data | changes


def contest_graph(edges=(), **changes):
    nodes = [
        {"Id": 0, "Op": "ALLOC", "BufId": 0, "Size": 64, "Type": "UB"},
        {"Id": 1, "Op": "COPY_IN", "Pipe": "MTE2", "Cycles": 90, "Bufs": [0]},
        {"Id": 2, "Op": "ALLOC", "BufId": 1, "Size": 32, "Type": "UB"},
        {"Id": 3, "Op": "VIEW", "Pipe": "VECTOR", "Cycles": 12, "Bufs": [1, 0]},
        {"Id": 4, "Op": "FREE", "BufId": 0, "Size": 64, "Type": "UB"},
        {"Id": 5, "Op": "FREE", "BufId": 1, "Size": 32, "Type": "UB"},
    ]
    nodes = [node | changes.get(f"n{node['Id']}", {}) for node in nodes]
    return {"Nodes": nodes, "Edges": [[0, 1], [1, 3], [2, 3], [3, 4], [3, 5], *edges]}


def test_a_stored_graph_opens_and_is_written_as_it_was():
    graph = load_graph(STORED)
    assert (graph.name, graph.vector_cores, graph.reserved) == ("halves", 2, {"UB": ((0, 1024),)})
    assert graph.tensors[8].valid_shape == (Known("m", 9), "n") and graph.ops[1].after == ("load_a",)
    assert graph_json(graph) == STORED.read_text()


@pytest.mark.parametrize("seed", range(6))
def test_graphs_read_back_equal(seed):
    for data in (random_graph(seed), random_contest_graph(seed, odd_edges=seed), {"Nodes": [], "Edges": []}):
        graph = load_graph(data)
        assert load_graph(json.loads(graph_json(graph))) == graph and load_graph(graph) is graph


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_encodings_and_gzip(encoding, pack, write, monkeypatch):
    data = pack(STORED.read_text().replace("\n", "\r\n").encode(encoding))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert load_graph(write(data)) == load_graph("-") == load_graph(STORED)


def test_letter_case_and_notes_do_not_matter():
    loose = own_graph(a={"memory": "l0a", "dtype": "F16", "requested_memory": "L0A"}, capacities={"ub": 16384})
    loose["ops"][3] |= {"kind": "MOVE", "pipe": "FixPipe"}
    loose["ops"][5] |= {"core": "Vector1"}
    assert load_graph(loose | {"about": "text", "expect": {}}) == load_graph(STORED)


def test_one_graph_is_picked_from_a_list(write):
    path = write(json.dumps([own_graph(name="first"), own_graph(name="second")]))
    assert load_graph(f"{path}:second").name == "second"
    with pytest.raises(InputError, match=r"list of 2 graphs; pick one, as .*:first"):
        load_graph(path)
    with pytest.raises(InputError, match="did you mean 'second'"):
        load_graph(f"{path}:secnd")


def test_a_reshaped_region_is_a_run_of_bytes():
    assert load_graph(own_graph(low2={"shape": [64, 8]})) and load_graph(own_graph(C1={"shape": [512]}))


@pytest.mark.parametrize(
    ("reason", "named", "data"),
    [
        ("duplicate", "'b'", own_graph(a={"name": "b"})),
        ("duplicate", "'relu'", own_graph(product={"name": "relu"})),
        ("duplicate", "'ub'", own_graph(capacities={"UB": 1, "ub": 2})),
        ("dangling", "'x'", own_graph(relu={"inputs": ["x"]})),
        ("dangling", "'x'", own_graph(relu={"after": ["x"]})),
        ("dangling", "'x'", own_graph(low2={"alias_of": "x"})),
        ("alias_mismatch", "'C1'", own_graph(C1={"alias_of": "C0"})),
        ("alias_mismatch", "'low2'", own_graph(low2={"memory": "L1"})),
        ("alias_mismatch", "'C1'", own_graph(C1={"offset": [17, 0]})),
        ("alias_mismatch", "'C1'", own_graph(C1={"offset": [0, 1]})),
        ("alias_mismatch", "'C1'", own_graph(C1={"shape": [513]})),
        ("alias_mismatch", "'C1'", own_graph(C1={"offset": [16]})),
        ("alias_mismatch", "'a'", own_graph(a={"offset": [1, 0]})),
        ("alias_mismatch", "'join'", own_graph(join={"outputs": ["A"]})),
        ("unsupported_op", "'relu'", own_graph(relu={"kind": "call"})),
        ("unsupported_op", "'relu'", own_graph(relu={"pipe": None})),
        ("unsupported_op", "'join'", own_graph(join={"pipe": "VECTOR"})),
        ("unsupported_op", "'join'", own_graph(join={"inputs": []})),
        ("dynamic_shape", "'top'", own_graph(top={"shape": ["m", 32]})),
        ("undecided_memory", "'top'", own_graph(top={"requested_memory": "L1"})),
        ("bad_number", "'top'", own_graph(top={"shape": [-1, 32]})),
        ("bad_number", "'top'", own_graph(top={"shape": [2**30, 2**30]})),
        ("bad_number", "'relu'", own_graph(relu={"cycles": 2**40 + 1})),
        ("bad_number", "vector_cores", own_graph(vector_cores=3)),
        ("bad_number", "'UB'", own_graph(alignment={"UB": 0})),
        ("bad_number", "'UB->DDR'", own_graph(paths={"UB->DDR": {"pipe": "MTE3", "rate": 0}})),
        ("unknown_core", "'relu'", own_graph(vector_cores=1)),
        ("unsupported_format", "not 2", own_graph(format=2)),
        ("malformed", "did you mean 'cycles'", own_graph(relu={"cycle": 3})),
        ("malformed", "'top'", own_graph(top={"dtype": "fp33"})),
        ("malformed", "tensors and ops", {"op_desc": []}),
        ("never_freed", "buffer 1", contest_graph(n5={"Op": "NOP", "Pipe": "CUBE", "Cycles": 1})),
        ("never_allocated", "buffer 7", contest_graph(n3={"Bufs": [7]})),
        ("never_allocated", "buffer 7", contest_graph(n5={"BufId": 7})),
        ("allocated_twice", "nodes 0 and 2", contest_graph(n2={"BufId": 0})),
        ("freed_twice", "nodes 4 and 5", contest_graph(n5={"BufId": 0})),
        ("several_buffers", "node 2", contest_graph(n2={"Bufs": [0, 1]})),
        ("several_buffers", "entry 3", contest_graph(n2={"BufId": [0, 1]})),
        ("duplicate", "id 1", contest_graph(n3={"Id": 1})),
        ("dangling", "node 9", contest_graph([[3, 9]])),
        ("cycle", "4 (FREE)", contest_graph([[4, 3]])),
        ("cycle", "0 (ALLOC)", contest_graph([[3, 0]])),
        ("bad_number", "node 3", contest_graph(n3={"Cycles": -1})),
        ("malformed", "node 3", contest_graph(n3={"Pipe": None})),
        ("malformed", "node 2", contest_graph(n2={"Type": "L2"})),
        ("malformed", "nodes 2 and 5", contest_graph(n5={"Size": 1})),
        ("malformed", "Edges[5]", contest_graph([[1, 2, 3]])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(reason, named, data):
    with pytest.raises(InputError) as caught:
        load_graph(data)
    assert caught.value.reason == reason and named in str(caught.value)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b'{"ops": [],\n "tensors": [}', ":2:14: malformed"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"ops": NaN}', "NaN is no number"),
        (b"[1, 2]", "expected a graph"),
        (b"def kernel(): pass", "neither JSON nor a table"),
        (b"\xe9\xe9\xe9\xe9", "not UTF-8"),
        (gzip.compress(b"{}" * 100)[:-9], "gzip data is damaged"),
        (NODES.encode(), "need their edges beside them"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_hold_no_graph(data, words, write):
    with pytest.raises(InputError, match=words):
        load_graph(write(data))


def test_limits(write, monkeypatch):
    monkeypatch.setattr(graph_checks, "MAX_OPS", 1)
    for data in (own_graph(), contest_graph()):
        with pytest.raises(InputError, match="too_many_ops"):
            load_graph(data)
    monkeypatch.setattr("autotile.files.MAX_BYTES", 1000)
    monkeypatch.setattr(reader, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        load_graph(write(gzip.compress(b" " * 100_000)))


def test_no_edit_ends_in_a_traceback():
    rng = random.Random(0)
    junk = [None, True, -1, 0, 1, 2**70, 1.5, float("nan"), "", "a", "C", "\ud800", [], [[]], [0], ["a"], {}, {1: 2}]
    for _ in range(2500):
        node = data = rng.choice([own_graph, contest_graph])()
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.1:
                break
            node = node[key]
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = copy.deepcopy(rng.choice(junk))
        try:
            load_graph(data)
        except InputError:
            continue


def test_a_contest_graph():
    graph = load_graph(contest_graph())
    assert isinstance(graph, ContestGraph) and graph.coupled and graph.nodes == {"0": (0, 4), "1": (2, 5)}
    assert [(op.name, op.kind, op.inputs, op.outputs, op.after) for op in graph.ops] == [
        ("1", "copy_in", (), ("0",), ()),
        ("3", "view_", ("0",), ("1",), ("1",)),
    ]
    assert graph.paths["DDR->UB"].cycles(64) == 278
    backwards = {key.lower(): rows[::-1] for key, rows in contest_graph().items()}
    assert load_graph(backwards) == graph


@pytest.mark.parametrize("seed", range(60))
def test_every_order_of_the_operations_is_one_of_the_nodes(seed):
    data, rng = random_contest_graph(seed, odd_edges=seed % 12), random.Random(seed)
    graph = load_graph(data)
    done = {}
    while len(done) < len(graph.ops):
        op = rng.choice([op for op in graph.ops if op.name not in done and all(name in done for name in op.after)])
        started = {buffer for earlier in done.values() for buffer in earlier.outputs}
        assert started.issuperset(op.inputs)
        done[op.name] = op
    stays = [SimpleNamespace(name=buffer, first=0, offset=0) for buffer in graph.nodes]
    schedule = SimpleNamespace(ops=[Issued(name, "core", None, 0, 0) for name in done], buffers=stays)
    order = [int(line) for line in contest_files(graph, schedule)["graph_schedule.txt"].split()]
    assert sorted(order) == list(range(len(data["Nodes"])))
    assert all(order.index(source) < order.index(target) for source, target in data["Edges"])
    for node in data["Nodes"]:
        for alloc, free in (graph.nodes[str(buffer)] for buffer in node.get("Bufs", ())):
            assert order.index(alloc) < order.index(node["Id"]) < order.index(free)


def semicolons(text):
    return text.replace(",", ";").replace('"1;0"', "1,0")


@pytest.mark.parametrize(
    "resave",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: semicolons(text).replace(";", "\t").encode("utf-16"),
        lambda text: f"sep=;\n{semicolons(text)}".encode(),
        lambda text: ("Exported graph\n\n" + text.lower().replace("\n", "\n\n") + ",,\n").encode(),
        lambda text: text.replace(",", ", ").replace('"', "").encode(),
        lambda text: text.replace("64", "64.0").replace("32", "3.2E+01").replace('"1,0"', '"[1, 0]"').encode(),
        lambda text: text.replace(",90,", ",9e1,").replace("Id,Op", "ID,'Op'").replace("NodeId", " node_id").encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_tables_as_people_save_them(resave, write, tmp_path):
    paths = [write(resave(NODES), "Case0_Nodes.csv"), write(resave(EDGES), "Case0_edges.CSV")]
    expected = load_graph(write(gzip.compress(json.dumps(contest_graph()).encode()), "Case0.json.gz"))
    assert expected.name == "Case0"
    assert all(load_graph(source) == expected for source in (*paths, tmp_path, tmp_path / "Case0"))


@pytest.mark.parametrize(
    ("nodes", "edges", "words"),
    [
        (NODES.replace(",90,", ",1.000,"), EDGES, "Nodes.csv:3:1: bad_number: Cycles is '1.000'"),
        (NODES.replace(",90,", ",-90,"), EDGES, "Nodes.csv:3:1: bad_number: Cycles is '-90'"),
        (NODES.replace(",90,", ",1.25e1,"), EDGES, "Nodes.csv:3:1: bad_number: Cycles is '1.25e1'"),
        (NODES.replace('"1,0"', "10"), EDGES, "Nodes.csv:5:1: never_allocated: node 3 uses buffer 10"),
        (NODES.replace(",Bufs", ",Buffers"), EDGES, "the column Bufs is missing"),
        (NODES, EDGES + "\n3,9\n", "Edges.csv:8:1: dangling"),
        (NODES, EDGES + "3,4,5\n", "Edges.csv:7:1: malformed"),
        (NODES, "0,1\n", "starts with the header StartNodeId,EndNodeId"),
    ],
    ids=range(8),
)
def test_bad_tables_are_refused_with_their_line(nodes, edges, words, write):
    write(edges, "g_Edges.csv")
    with pytest.raises(InputError, match=words):
        load_graph(write(nodes, "g_Nodes.csv"))


def test_the_published_graphs_open(shared):
    for case in json.loads((shared / "data" / "tile-graphs" / "cases.json").read_text()):
        if (reason := case["expect"].get("reason")) in ("alias_mismatch", "unsupported_op"):
            with pytest.raises(InputError, match=reason):
                load_graph(case)
        else:
            assert len(load_graph(case).ops) == len(case["ops"])
    graph = load_graph(shared / "data" / "npu-graphs" / "Conv_Case0.json.gz")
    assert (graph.name, len(graph.tensors), len(graph.ops)) == ("Conv_Case0", 831, 2580 - 2 * 831)
