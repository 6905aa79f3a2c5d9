"""One pass over an order that chooses addresses and victims, and starts each step in the first gap of its pipe.

All compiled: a search walks an order, or a stretch of one, many thousand times.
"""

from __future__ import annotations

import math

from autotile.graph.scheduler.addresses import choose_address, eviction_price, occupy, segment_at
from autotile.graph.scheduler.problem import Effect, Exit
from autotile.graph.scheduler.tables import (
    ALLOCATE,
    AWAY,
    DRAINED,
    EVICT,
    FREE,
    NEVER,
    RECENT,
    RUN,
    UNBORN,
    ZERO,
    Policy,
    State,
    Table,
    Tables,
    compiled,
    inlined,
)

_COPY, _SOURCES, _DRAIN = int(Exit.COPY), int(Exit.SOURCES), int(Exit.DRAIN)
_SOON = 256  # steps
_LOWEST = Policy(0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 1.0, 1.0)
_KEEPS, _SPOILS = int(Effect.KEEPS), int(Effect.SPOILS)


@inlined
def _gap(pipe: Table, busy: Table, ready: int, cycles: int) -> tuple[int, int]:
    """The earliest start on a pipe, and its place among the pipe's operations."""
    start, at = max(ready, pipe.floor), pipe.count
    while at > 0 and busy[at - 1].end > start:
        at -= 1
    while at < pipe.count and busy[at].start < start + max(cycles, pipe.least):
        start = max(start, busy[at].end)
        at += 1
    return start, at


@inlined
def _book(pipe: Table, busy: Table, ready: int, cycles: int) -> int:
    start, at = _gap(pipe, busy, ready, cycles)
    for k in range(pipe.count, at, -1):
        busy[k] = busy[k - 1]
    busy[at].start, busy[at].end = start, start + cycles
    pipe.count, pipe.end = pipe.count + 1, max(pipe.end, start + cycles)
    if pipe.count == 2 * RECENT:
        pipe.floor, pipe.count = busy[RECENT - 1].end, RECENT
        for k in range(RECENT):
            busy[k] = busy[k + RECENT]
    return start


@inlined
def _note(log: Table, tally: Table, kind: int, subject: int, value: int, start: int) -> None:
    if tally.events < len(log):
        event = log[tally.events]
        event.kind, event.subject, event.value, event.start = kind, subject, value, start
    tally.events += 1


@inlined
def _release(tables: Tables, state: State, b: int, time: int, where: int) -> None:
    buffer = tables.buffers[b]
    room, gate = state.rooms[buffer.space], tables.spaces[buffer.space].gate
    if buffer.size:
        row = state.segments[buffer.space]
        segment = row[segment_at(row, room.segments, state.residents[b].address)]
        segment.owner, segment.vacated = FREE, time
    room.count -= 1
    if gate >= 0:
        state.rooms[gate].gate_time = max(state.rooms[gate].gate_time, time)
    state.residents[b].address = where


@compiled
def _evict(tables: Tables, state: State, b: int, request: int, now: int, log: Table) -> None:
    buffer, resident, tally = tables.buffers[b], state.residents[b], state.tally[0]
    start = resident.written
    if resident.dirty:
        start = _book(state.pipes[buffer.save_pipe], state.busy[buffer.save_pipe], start, buffer.save_cycles)
        resident.touched = max(resident.touched, start + buffer.save_cycles)
        tally.traffic += buffer.save_bytes
    tally.traffic += buffer.load_bytes
    tally.regret += buffer.load_bytes * _SOON / (_SOON + resident.next - now)
    state.rooms[buffer.space].evictions += 1
    resident.dirty = 0
    _release(tables, state, b, resident.touched, DRAINED if buffer.exit == _DRAIN else AWAY)
    _note(log, tally, EVICT, b, request, start)


@inlined
def _admit(tables: Tables, state: State, b: int, low: int, now: int, policy: Policy, log: Table) -> bool:
    """Put a buffer at an address, evicting whatever lies there, and reload it if it was away."""
    buffer, resident = tables.buffers[b], state.residents[b]
    space, room, row = tables.spaces[buffer.space], state.rooms[buffer.space], state.segments[buffer.space]
    if buffer.size:
        at = segment_at(row, room.segments, low)
        while row[at].start < low + buffer.size:
            if row[at].owner >= 0:
                _evict(tables, state, row[at].owner, buffer.size, now, log)
            at += 1
    if room.count >= space.slots:
        victim, least = ZERO - 1, math.inf
        for k in range(room.segments):
            owner = row[k].owner
            if owner >= 0:
                price = eviction_price(tables.buffers[owner], state.residents[owner], now, policy)
                if price < least:
                    victim, least = owner, price
        if victim < 0:
            return False
        _evict(tables, state, victim, buffer.size, now, log)
    room.count += 1
    ready = occupy(row, room, low, low + buffer.size, b) if buffer.size else 0
    if space.gate >= 0:
        ready = max(ready, state.rooms[space.gate].gate_time)
    start = ready
    if resident.address == AWAY:
        pipe = buffer.load_pipe
        start = _book(state.pipes[pipe], state.busy[pipe], max(ready, resident.touched), buffer.load_cycles)
        ready = start + buffer.load_cycles
        resident.dirty = tables.forgetful
    _note(log, state.tally[0], ALLOCATE, b, low, start)
    resident.address, resident.ready, resident.written, resident.touched = low, ready, ready, ready
    return True


@inlined
def _gather(tables: Tables, state: State, step: Table, now: int, due: int, policy: Policy, log: Table) -> int:
    """Make a step's buffers resident. Returns one that found no room, or -1."""
    buffers, residents, uses = tables.buffers, state.residents, tables.uses
    crowded = 0  # the spaces, as bits, in which the operands lay in each other's way
    u = step.uses
    while u < step.last_use:
        b = uses[u].buffer
        buffer, resident = buffers[b], residents[b]
        u += 1
        if resident.address >= 0 or resident.address == DRAINED:
            continue
        twin, wanted, low = ZERO - 1, due, ZERO
        if step.twins and resident.address == UNBORN:
            for other in range(step.uses, step.last_use):
                if uses[other].buffer != b and residents[uses[other].buffer].address == UNBORN:
                    twin = uses[other].buffer
        if resident.address == AWAY:
            pipe = buffer.load_pipe
            wanted = _gap(state.pipes[pipe], state.busy[pipe], due - buffer.load_cycles, buffer.load_cycles)[0]
        packing = crowded >> buffer.space & 1
        if buffer.size:
            aim = 0.0 if packing else uses[u - 1].aim
            low = choose_address(tables, state, b, twin, now, wanted, aim, _LOWEST if packing else policy)
        if low >= 0:
            for one in (b, twin):
                if one >= 0 and not _admit(tables, state, one, low, now, policy, log):
                    return int(one)
            continue
        if packing:
            return int(b)
        # Compaction: the operands leave, written ones through DDR, and come back side by side from the bottom.
        crowded |= 1 << buffer.space
        for other in range(step.uses, step.last_use):
            o = uses[other].buffer
            if buffers[o].space != buffer.space or residents[o].address < 0 or not buffers[o].size:
                continue
            if not residents[o].worth:  # nothing has used it yet
                _release(tables, state, o, residents[o].ready, UNBORN)
            elif (buffers[o].exit == _COPY or buffers[o].exit == _SOURCES) and not residents[o].blockers:
                _evict(tables, state, o, buffer.size, now, log)
        u = step.uses
    return -1


@compiled
def link(tables: Tables, state: State, order: Table, start: int, stop: int) -> None:
    """Note where each buffer is next used, for a stretch of an order. What lies `beyond` it is already known."""
    for at in range(start, stop):
        step = tables.steps[order[at]]
        for u in range(step.uses, step.last_use):
            state.residents[tables.uses[u].buffer].next = tables.buffers[tables.uses[u].buffer].beyond
    for at in range(stop - 1, start - 1, -1):
        step = tables.steps[order[at]]
        for u in range(step.uses, step.last_use):
            resident = state.residents[tables.uses[u].buffer]
            tables.uses[u].following, resident.next = resident.next, at


@compiled
def walk(tables: Tables, state: State, order: Table, start: int, stop: int, policy: Policy, log: Table) -> bool:
    """Run a linked stretch of an order. If a buffer finds no room, the tally names it and its step."""
    steps, uses, residents, tally = tables.steps, tables.uses, state.residents, state.tally[0]
    for now in range(start, stop):
        step = steps[order[now]]
        ready = tally.issued if tables.fixed_order else 0
        for edge in range(step.edges, step.last_edge):
            ready = max(ready, steps[tables.edges[edge]].end)
        due = ready if step.feeds < 0 else max(ready, state.pipes[step.feeds].end - step.lead)
        due = _gap(state.pipes[step.pipe], state.busy[step.pipe], due, step.cycles)[0]
        homeless = _gather(tables, state, step, now, due, policy, log)
        if homeless >= 0:
            tally.homeless, tally.stuck = homeless, order[now]
            return False

        replaced = False
        for u in range(step.uses, step.last_use):
            resident = residents[uses[u].buffer]
            if resident.address == DRAINED:
                replaced, ready = True, max(ready, resident.touched)
            ready = max(ready, resident.ready)
        pipe, cycles = (step.load_pipe, step.load_cycles) if replaced else (step.pipe, step.cycles)
        tally.issued = _book(state.pipes[pipe], state.busy[pipe], ready, cycles)
        step.end = tally.issued + cycles
        tally.makespan = max(tally.makespan, step.end)
        _note(log, tally, RUN, order[now], pipe, tally.issued)

        for u in range(step.uses, step.last_use):
            use = uses[u]
            resident = residents[use.buffer]
            resident.next, resident.worth = use.following, use.worth
            if resident.address == DRAINED:
                continue
            resident.touched = max(resident.touched, step.end)
            resident.blockers -= use.blocks
            if replaced and tables.buffers[use.buffer].exit == _SOURCES:
                resident.blockers = 1  # a load from the workspace is no source to save
            if use.effect != _KEEPS:
                resident.dirty, resident.written = use.effect == _SPOILS, max(resident.written, step.end)
            if use.following == NEVER:
                _release(tables, state, use.buffer, resident.touched, UNBORN)
    return True


@compiled
def count(tables: Tables, state: State, order: Table, start: int, stop: int, scale: float) -> None:
    """Follow only the live bytes of a linked stretch: their peak, and by how much the tight memories overflow.

    `area` sums a high power of the live bytes over `scale`, which lets a search lower one of several equal peaks.
    """
    tally = state.tally[0]
    for now in range(start, stop):
        step = tables.steps[order[now]]
        for u in range(step.uses, step.last_use):
            buffer, resident = tables.buffers[tables.uses[u].buffer], state.residents[tables.uses[u].buffer]
            if resident.address == UNBORN:
                resident.address = 0
                space, room = tables.spaces[buffer.space], state.rooms[buffer.space]
                room.used, room.count = room.used + buffer.size, room.count + 1
                if space.tight:
                    excess = -((space.capacity - room.used) // max(1, buffer.size))
                    tally.overflow += max(0, excess, room.count - space.slots)
                else:
                    tally.live += buffer.size
        tally.peak = max(tally.peak, tally.live)
        share = tally.live / scale
        fourth = share * share * (share * share)
        tally.area += fourth * fourth * (fourth * fourth)
        for u in range(step.uses, step.last_use):
            if tables.uses[u].following == NEVER:
                buffer = tables.buffers[tables.uses[u].buffer]
                room = state.rooms[buffer.space]
                room.used, room.count = room.used - buffer.size, room.count - 1
                tally.live -= 0 if tables.spaces[buffer.space].tight else buffer.size
