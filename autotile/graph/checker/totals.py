"""The figures that a schedule states are those of its operations and stays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from autotile.graph.checker.index import Index
from autotile.graph.checker.stays import by_memory, most_resident

_ROUNDING = 1e-3  # the tolerance on a reported share


def check_totals(index: Index) -> Iterator[str]:
    schedule = index.schedule
    figures = {
        "cycles": max((issued.end for issued in schedule.ops), default=0),
        "spill_bytes": sum(issued.bytes for issued in schedule.ops),
        "spill_write_bytes": sum(issued.bytes for issued in schedule.ops if issued.role == "save"),
        "peak_bytes": _peak(index),
    }
    for name, figure in figures.items():
        if getattr(schedule, name) != figure:
            yield f"totals: {name} is {figure}, not {getattr(schedule, name)}"
    figure = figures[{"cycles": "cycles", "traffic": "spill_bytes", "memory": "peak_bytes"}[schedule.goal]]
    if not 0 <= schedule.lower_bound <= figure:
        yield f"totals: {schedule.lower_bound} is no lower bound on {figure}"
    elif (schedule.status == "optimal") != (schedule.lower_bound == figure):
        yield f"totals: the status is {schedule.status}, with {figure} against a bound of {schedule.lower_bound}"
    yield from _check_pipes(index, figures["cycles"])
    yield from _check_memories(index, figures["cycles"])
    yield from _check_spills(index)


def _peak(index: Index) -> int:
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for at, issued in enumerate(index.schedule.ops):
        for buffer in index.operands.get(issued.name, ()):
            first.setdefault(buffer, at)
            last[buffer] = at
    changes = [0] * (len(index.schedule.ops) + 1)
    for buffer, at in first.items():
        if not index.machine.is_tight(index.tensor[buffer].memory):
            changes[at] += index.size[buffer]
            changes[last[buffer] + 1] -= index.size[buffer]
    return max(accumulate(changes))


def _is_share(share: float, part: int, whole: int) -> bool:
    return abs(share - (part / whole if whole else 0)) <= _ROUNDING


def _check_pipes(index: Index, cycles: int) -> Iterator[str]:
    riders = {pair.second for pair in index.schedule.fused}
    busy: dict[tuple[str, str], int] = {}
    for issued in index.schedule.ops:
        if issued.pipe is not None and issued.name not in riders:
            busy[issued.core, issued.pipe] = busy.get((issued.core, issued.pipe), 0) + issued.end - issued.start
    for use in index.schedule.pipes:
        total = busy.pop((use.core, use.pipe), 0)
        if use.busy != total or not _is_share(use.share, total, cycles):
            yield f"statistics: {use.pipe} of {use.core} is busy for {total} of {cycles}, not {use.busy} ({use.share})"
    yield from (f"statistics: {pipe} of {core} is not listed" for (core, pipe), total in busy.items() if total)


def _check_memories(index: Index, cycles: int) -> Iterator[str]:
    groups = by_memory(index)
    for use in index.schedule.memories:
        where, stays = f"{use.memory} of {use.core}", groups.pop((use.core, use.memory), [])
        memory = index.machine.memory.get(use.memory)
        peak, area = most_resident(stays, True), sum(stay.bytes * (stay.erase - stay.alloc) for stay in stays)
        if memory is None or use.capacity != memory.bytes:
            yield f"statistics: {where} does not have {use.capacity} bytes"
        elif use.peak != peak or not _is_share(use.peak_share, peak, use.capacity):
            yield f"statistics: {where} peaks at {peak}, not at {use.peak} ({use.peak_share})"
        elif not _is_share(use.mean_share, area, use.capacity * cycles):
            yield f"statistics: {where} is not {use.mean_share} full on average"
    yield from (f"statistics: {memory} of {core} is not listed" for core, memory in groups)


def _check_spills(index: Index) -> Iterator[str]:
    moved: Counter[tuple[str | None, str]] = Counter()
    for issued in index.schedule.ops:
        if issued.role is not None:
            moved[issued.buffer, issued.role] += issued.bytes
    for spill in index.schedule.spills:
        name = spill.buffer
        if name not in index.size or (spill.memory, spill.bytes) != (index.tensor[name].memory, index.size[name]):
            yield f"statistics: the spilled {name} is no buffer of {spill.bytes} bytes in {spill.memory}"
        elif index.core(name) not in (None, spill.core):
            yield f"statistics: the spilled {name} is not on {spill.core}"
        elif spill.request < 0 or not 0 <= spill.fill <= index.machine.memory[spill.memory].bytes:
            yield f"statistics: {name} is spilled for {spill.request} bytes at a fill of {spill.fill}"
        moved[name, "save"] -= spill.written
        moved[name, "reload"] -= spill.reloaded
    for (buffer, role), left in moved.items():
        if left:
            yield f"statistics: the {role}s of {buffer} differ from its listed spills by {left} bytes"
