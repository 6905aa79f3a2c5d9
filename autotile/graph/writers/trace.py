"""A schedule in Chrome's trace format, for Perfetto. One cycle is shown as one microsecond."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from autotile.graph.schedule import Schedule

FLOW = ("MTE2", "MTE1", "CUBE", "FIXP", "VECTOR", "MTE3")  # rows in the order that data passes them
_COLOURS = {"save": "terrible", "reload": "bad"}  # Chrome's names for red and amber

Event = dict[str, Any]


def chrome_trace(schedule: Schedule) -> str:
    """A process for each core, a row for each of its pipes, and a counter for each of its memories."""
    rows = {(issued.core, issued.pipe) for issued in schedule.ops if issued.pipe is not None}
    cores = sorted({core for core, _ in rows} | {stay.core for stay in schedule.buffers})
    pids = {core: number for number, core in enumerate(cores, 1)}
    ordered = sorted(rows, key=lambda row: (row[0], FLOW.index(row[1]) if row[1] in FLOW else len(FLOW), row[1]))
    # A thread with the id of a process would be taken for its main thread.
    tids = {row: number for number, row in enumerate(ordered, len(pids) + 1)}
    events: list[Event] = []
    for core, pid in pids.items():
        events += _naming("process", core, pid, {"pid": pid})
    for (core, pipe), tid in tids.items():
        events += _naming("thread", pipe, tid, {"pid": pids[core], "tid": tid})
    events += [*_slices(schedule, pids, tids), *_counters(schedule, pids)]
    about = {"graph": schedule.graph, "target": schedule.target, "goal": schedule.goal, "unit": "1 us is 1 cycle"}
    return f'{{"otherData": {json.dumps(about)},\n "traceEvents": [\n' + ",\n".join(map(json.dumps, events)) + "\n]}\n"


def _naming(kind: str, name: str, rank: int, ids: Event) -> list[Event]:
    return [
        {"ph": "M", "name": f"{kind}_name", **ids, "args": {"name": name}},
        {"ph": "M", "name": f"{kind}_sort_index", **ids, "args": {"sort_index": rank}},
    ]


def _slices(schedule: Schedule, pids: dict[str, int], tids: dict[tuple[str, str], int]) -> Iterator[Event]:
    pairs = {pair.first: pair for pair in schedule.fused}
    riders = {pair.second for pair in schedule.fused}
    for issued in schedule.ops:
        if issued.pipe is None or issued.name in riders:
            continue
        event: Event = {"ph": "X", "name": issued.name, "cat": "op", "pid": pids[issued.core]}
        event |= {"tid": tids[issued.core, issued.pipe], "ts": issued.start, "dur": issued.end - issued.start}
        if issued.role in _COLOURS:
            # Perfetto colours by name, so all saves share one and all reloads another.
            details = {"op": issued.name, "buffer": issued.buffer, "bytes": issued.bytes}
            details |= {"workspace": issued.workspace, "of": issued.of, "dtype": issued.dtype}
            event |= {"name": issued.role, "cat": "spill", "cname": _COLOURS[issued.role]}
            event["args"] = {key: value for key, value in details.items() if value is not None}
        elif pair := pairs.get(issued.name):
            event |= {"name": f"{pair.first} + {pair.second}", "cat": "fused", "args": {"axis": pair.axis}}
        yield event


def _counters(schedule: Schedule, pids: dict[str, int]) -> Iterator[Event]:
    changes: defaultdict[tuple[str, str], Counter[int]] = defaultdict(lambda: Counter({0: 0}))
    for stay in schedule.buffers:
        changes[stay.core, stay.memory][stay.alloc] += stay.bytes
        changes[stay.core, stay.memory][stay.erase] -= stay.bytes
    for (core, memory), steps in sorted(changes.items()):
        level = 0
        for cycle, change in sorted(steps.items()):
            level += change
            if change or not cycle:
                yield {"ph": "C", "name": memory, "pid": pids[core], "ts": cycle, "args": {"bytes": level}}
