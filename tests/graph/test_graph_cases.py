"""The public cases and contest graphs that lie beside the checkout, held to their own expectations and scorer."""

import gzip
import json
import random
import subprocess
import sys

import pytest

import autotile
from autotile.graph.readers.source import load_graph
from autotile.graph.scheduler.dependences import dependences

GOALS = ("cycles", "traffic", "memory")


def ancestors(graph, name):
    real, names = dependences(graph).real, [op.name for op in graph.ops]
    found = [names.index(name)]
    for k in found:
        found += real[k] - set(found)
    return {names[k] for k in found}


def breaches(case, goal):
    expect = dict(case["expect"])
    try:
        result = autotile.schedule(case, goal=goal)
    except autotile.Error as error:
        return [] if error.reason == expect.get("reason", "") else [str(error)]
    graph = load_graph(case)
    ops = {op.name: op for op in result.ops}
    regions = {region.name: region for region in result.tensors}
    first = {stay.name: stay for stay in reversed(result.buffers)}
    peaks = {use.memory: use.peak for use in result.memories}

    def apart(a, b):
        a, b = (first[regions[name].buffer] for name in (a, b))
        return a.offset + a.bytes <= b.offset or b.offset + b.bytes <= a.offset

    def least_peak(memory, least):
        return peaks.get(memory, 0) == least if goal == "memory" else peaks.get(memory, 0) >= least

    holds = {
        "schedulable": lambda schedulable: schedulable,
        "must_precede": lambda pairs: all(ops[a].end <= ops[b].start for a, b in pairs),
        "independent": lambda pairs: all(
            a not in ancestors(graph, b) and b not in ancestors(graph, a) for a, b in pairs
        ),
        "same_address": lambda groups: all(len({regions[name].address for name in group}) == 1 for group in groups),
        "address_delta": lambda rows: all(regions[b].address - regions[a].address == n for a, b, n in rows),
        "disjoint": lambda pairs: all(apart(a, b) for a, b in pairs),
        "max_spill_bytes": lambda most: result.spill_bytes <= most,
        "min_spill_bytes": lambda least: result.spill_bytes >= least,
        "max_spill_write_bytes": lambda most: result.spill_write_bytes <= most,
        "least_peak_bytes": lambda table: all(least_peak(*entry) for entry in table.items()),
        "least_cycles": lambda least: result.cycles == least if goal == "cycles" else result.cycles >= least,
        "on_cube": lambda names: all(ops[name].core == "cube" for name in names),
        "same_core": lambda pairs: all(ops[a].core == ops[b].core for a, b in pairs),
        "different_cores": lambda pairs: goal != "cycles" or all(ops[a].core != ops[b].core for a, b in pairs),
        "fusable": lambda pairs: (
            json.loads(result.to_json())["fused"] == pairs
            and all(
                first[graph_output(case, p["first"])].offset == first[graph_output(case, p["second"])].offset
                for p in pairs
            )
        ),
        "reason": lambda _: False,
    }
    unproved = result.status != "optimal" and (goal != "cycles" or len(case["ops"]) <= 20)
    return [key for key, value in expect.items() if not holds[key](value)] + ["proved"] * unproved


def graph_output(case, op):
    return next(each["outputs"][0] for each in case["ops"] if each["name"] == op)


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("number", range(38))
@pytest.mark.sampled
def test_every_case_holds_and_is_proved_best(shared, number, goal):
    """A sample has every case, under one of the goals."""
    cases = json.loads((shared / "data/tile-graphs/cases.json").read_text())
    assert len(cases) == 38
    assert breaches(cases[number], goal) == [], cases[number]["name"]


def scored(shared, cli, graph, folder, goal, effort):
    assert cli("schedule", graph, "--goal", goal, "--effort", effort, "--format", "contest", "-o", folder).status == 0
    files = [next(folder.glob(f"*_{part}.txt")) for part in ("schedule", "memory", "spill")]
    arguments = [files[0], "--l0-limit", "1"] if goal == "memory" else files
    run = subprocess.run(
        [sys.executable, shared / "tools/score_npu_schedule.py", graph, *arguments], capture_output=True
    )
    score = json.loads(run.stdout)
    assert score["valid"], score
    return score[{"memory": "peak_residency"}.get(goal, goal)]


@pytest.mark.parametrize(
    ("name", "goal", "record"),
    [
        ("FlashAttention_Case0", "traffic", 3584),
        ("FlashAttention_Case0", "cycles", 36344),
        ("FlashAttention_Case0", "memory", 6286),
        ("Conv_Case0", "cycles", 436520),
        ("Matmul_Case0", "memory", 9216),
    ],
)
@pytest.mark.sampled
def test_the_scorer_agrees_and_shuffled_ids_still_take_the_record(shared, cli, tmp_path, name, goal, record):
    data = json.loads(gzip.decompress((shared / f"data/npu-graphs/{name}.json.gz").read_bytes()))
    ids = list(range(len(data["Nodes"])))
    random.Random(1).shuffle(ids)
    nodes = sorted((node | {"Id": ids[node["Id"]]} for node in data["Nodes"]), key=lambda node: node["Id"])
    graph = tmp_path / "shuffled.json"
    graph.write_text(json.dumps({"Nodes": nodes, "Edges": sorted([ids[a], ids[b]] for a, b in data["Edges"])}))
    result = autotile.schedule(graph, goal=goal, effort=4)
    figure = {"cycles": result.cycles, "traffic": result.spill_bytes, "memory": result.peak_bytes}[goal]
    assert result.lower_bound <= figure == scored(shared, cli, graph, tmp_path / "out", goal, 4) <= record
