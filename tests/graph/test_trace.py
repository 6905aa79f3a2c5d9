"""The trace shows what the schedule says."""

import json

from autotile.graph.writers.trace import chrome_trace
from tests.graph.test_schedule_rules import DUAL, SPILLED, VIEWED
from tests.hand_schedules import graph_of, schedule_of


def traced(case):
    """Slices as (core, pipe, name, category, start, length), and each counter's steps."""
    events = json.loads(chrome_trace(case.made()[1]))["traceEvents"]
    names = {(own["pid"], own.get("tid")): own["args"]["name"] for own in events if own["name"].endswith("_name")}
    slices, counters = [], {}
    for own in events:
        core = names[own["pid"], None]
        if own["ph"] == "X":
            slices.append((core, names[own["pid"], own["tid"]], own["name"], own["cat"], own["ts"], own["dur"]))
        elif own["ph"] == "C":
            counters.setdefault((core, own["name"]), []).append((own["ts"], own["args"]["bytes"]))
    return slices, counters


def test_spills_stand_out_and_the_counter_follows_them():
    slices, counters = traced(SPILLED)
    assert slices[2:5] == [
        ("vector0", "VECTOR", "neg", "op", 20, 10),
        ("vector0", "MTE3", "save", "spill", 30, 7),
        ("vector0", "MTE2", "reload", "spill", 37, 10),
    ]
    assert counters == {("vector0", "UB"): [(0, 128), (10, 256), (20, 128), (74, 0)]}


def test_a_fused_pair_is_one_slice_and_each_core_has_its_counters():
    slices, counters = traced(DUAL)
    assert [own for own in slices if own[1] == "FIXP"] == [("cube", "FIXP", "m0 + m1", "fused", 50, 10)]
    assert counters["vector0", "UB"] == counters["vector1", "UB"] == [(0, 0), (50, 64), (60, 0)]


def test_views_and_empty_graphs_show_nothing():
    assert [own[2] for own in traced(VIEWED)[0]] == ["la", "all", "neg", "rest", "out"]
    assert json.loads(chrome_trace(schedule_of(graph_of("", ""), "", "")))["traceEvents"] == []
