"""Each operation runs once, on its pipe and core, for as long as it takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from autotile.graph.checker.index import Index
from autotile.graph.records import VIEWS
from autotile.graph.schedule import Issued


def check_listing(index: Index) -> Iterator[str]:
    ops, machine = index.schedule.ops, index.machine
    if len(index.position) != len(ops):
        for name, count in Counter(issued.name for issued in ops).items():
            if count > 1:
                yield f"listing: {name} is listed {count} times"
    for name in index.op:
        if name not in index.position:
            yield f"listing: {name} does not run"
    cores = {machine.cube_core, *machine.vector_cores}
    for issued in ops:
        name, op = issued.name, index.op.get(issued.name)
        if op is None and issued.role not in ("save", "reload"):
            yield f"listing: {name} is neither in the graph nor a save or reload"
        if issued.core not in cores:
            yield f"core: {name} is on {issued.core}, which the machine lacks"
        if not 0 <= issued.start <= issued.end:
            yield f"cycles: {name} runs from {issued.start} to {issued.end}"
        if issued.role in ("save", "reload"):
            if issued.buffer not in index.size:
                yield f"listing: {name} spills {issued.buffer}, which is no buffer on chip"
            if issued.of is not None and issued.of not in index.op:
                yield f"listing: {name} is of {issued.of}, which is not in the graph"
        elif issued.bytes:
            yield f"listing: {name} is no spill, but is charged {issued.bytes} bytes"
        if op is not None and issued.role is not None and (index.contest or op.kind in VIEWS):
            yield f"listing: {name} cannot be replaced"
    for pair in index.schedule.fused:
        if pair.first not in index.op or pair.second not in index.op:
            yield f"listing: the fused {pair.first} and {pair.second} are not both in the graph"


def check_pipes(index: Index) -> Iterator[str]:
    partner = {a: b for pair in index.schedule.fused for a, b in ((pair.first, pair.second), (pair.second, pair.first))}
    latest: dict[tuple[str, str], Issued] = {}
    start = 0
    for issued in index.schedule.ops:
        name, length, op = issued.name, issued.end - issued.start, index.op.get(issued.name)
        if issued.start < start:
            yield f"listing: {name} starts at {issued.start}, but is listed after one that starts at {start}"
        start = issued.start
        if issued.role == "deleted" or (op is not None and op.kind in VIEWS):
            if issued.pipe is not None or length:
                yield f"pipe: {name} does no work, but takes a pipe or time"
        elif op is not None and issued.role is None:
            if issued.pipe != op.pipe:
                yield f"pipe: {name} is on {issued.pipe}, not on {op.pipe}"
            if name not in partner and (length < 1 if op.cycles is None else length != op.cycles):
                yield f"cycles: {name} takes {length}, not {'one or more' if op.cycles is None else op.cycles}"
        if issued.pipe is not None:
            other = latest.get((issued.core, issued.pipe))
            if other is not None and issued.start < other.end and partner.get(name) != other.name:
                yield f"pipe: {name} starts at {issued.start}, while {other.name} holds {issued.pipe} of {issued.core}"
            if other is None or issued.end >= other.end:
                latest[issued.core, issued.pipe] = issued


def check_cores(index: Index) -> Iterator[str]:
    """Check the cores of the graph's operations. The cores of spills are checked in `Replay.transfer`."""
    vectors = index.machine.vector_cores
    if index.graph.coupled:
        return
    for name, buffers in index.operands.items():
        issued, pin = index.issued(name), index.op[name].core
        if issued.role is not None:
            continue
        owners = [core for buffer in buffers if (core := index.core(buffer))]
        expected = owners[0] if owners else pin or vectors[0]
        if issued.core != expected:
            yield f"core: {name} is on {issued.core}, not on {expected}"
        elif expected in vectors and any(core in vectors and core != expected for core in owners):
            yield f"core: {name} has operands on both vector cores"
        # The cube runs a move into a vector core's memory, so a pin on that move can only mean its destination.
        elif pin is not None and pin != expected and not (pin in vectors and pin in owners):
            yield f"pin: {name} is on {issued.core}, but pinned to {pin}"
    used = {issued.core for issued in index.schedule.ops if issued.pipe}
    used |= {stay.core for stay in index.schedule.buffers}
    if vectors[-1] in used and vectors[0] not in used and all(op.core != vectors[-1] for op in index.graph.ops):
        yield f"core: {vectors[-1]} is used, but {vectors[0]} is not"
