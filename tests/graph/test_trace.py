"""The trace shows what the schedule says."""

import json

from autotile.graph.writers.trace import chrome_trace
from tests.graph.test_schedule_rules import DUAL, SPILLED, VIEWED
from tests.hand_schedules import graph_of, schedule_of


def traced(case):
    """Slices as (core, pipe, name, category, start, length), and each counter's steps."""
    events = json.loads(chrome_trace(case.made()[1]))["traceEvents"]
    names = {
        (event["pid"], event.get("tid")): event["args"]["name"] for event in events if event["name"].endswith("_name")
    }
    slices, counters = [], {}
    for event in events:
        core = names[event["pid"], None]
        if event["ph"] == "X":
            slices.append(
                (core, names[event["pid"], event["tid"]], event["name"], event["cat"], event["ts"], event["dur"])
            )
        elif event["ph"] == "C":
            counters.setdefault((core, event["name"]), []).append((event["ts"], event["args"]["bytes"]))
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
    assert [event for event in slices if event[1] == "FIXP"] == [("cube", "FIXP", "m0 + m1", "fused", 50, 10)]
    assert counters["vector0", "UB"] == counters["vector1", "UB"] == [(0, 0), (50, 64), (60, 0)]


def test_views_and_empty_graphs_show_nothing():
    assert [event[2] for event in traced(VIEWED)[0]] == ["la", "all", "neg", "rest", "out"]
    assert json.loads(chrome_trace(schedule_of(graph_of("", ""), "", "")))["traceEvents"] == []
