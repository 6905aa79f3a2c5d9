"""A memory as a row of segments, each with its owner or the time at which it was vacated. All compiled."""

from __future__ import annotations

import math

from autotile.graph.scheduler.problem import Exit
from autotile.graph.scheduler.tables import BARRED, FREE, Policy, State, Table, Tables, compiled, inlined

_NEVER = int(Exit.NEVER)
_SPARE = 24  # segments that a row may have beyond a hole for each buffer
_ENOUGH = 256  # segments to look at once there is room without a spill


@inlined
def segment_at(row: Table, count: int, address: int) -> int:
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) >> 1
        if row[middle].start <= address:
            low = middle
        else:
            high = middle
    return low


@inlined
def eviction_price(buffer: Table, resident: Table, now: int, policy: Policy) -> float:
    """Return the cost of evicting a buffer. This is Belady's rule with weights: a later next use costs less."""
    if buffer.exit == _NEVER or resident.next <= now or resident.blockers:
        return math.inf
    cycles = buffer.load_cycles + resident.dirty * buffer.save_cycles
    moved = buffer.load_bytes + resident.dirty * buffer.save_bytes
    price = policy.spill_cycle * cycles + policy.spill_byte * moved
    return float(price * resident.worth * policy.horizon / (policy.horizon + resident.next - now))


@inlined
def _appraise(
    tables: Tables, state: State, row: Table, at: int, high: int, now: int, due: int, policy: Policy, limit: float
) -> tuple[float, int]:
    """Return the price of the addresses from segment `at` up to `high`, and the segment after them.

    The price is infinite if it reaches `limit`.
    """
    victims, price, ready = 0.0, 0.0, 0
    while row[at].start < high and price < limit:
        state.tally[0].looked += 1
        owner = row[at].owner
        if owner == BARRED:
            return math.inf, at
        if owner == FREE:
            ready = max(ready, row[at].vacated)
        else:
            buffer, resident = tables.buffers[owner], state.residents[owner]
            victims += eviction_price(buffer, resident, now, policy)
            ready = max(ready, resident.touched, resident.dirty * (resident.written + buffer.save_cycles))
        price = victims + policy.wait * max(0, ready - due) + policy.age * ready / (due + 1)
        at += 1
    return (price if price < limit else math.inf), at


@inlined
def choose_address(
    tables: Tables, state: State, b: int, twin: int, now: int, due: int, aim: float, policy: Policy
) -> int:
    """Return the cheapest address for a buffer and for its twin in the other core's memory, or -1.

    A buffer starts where a segment starts, or ends where one ends. `aim` is the preferred place, from 0 to 1.
    """
    buffers, size = tables.buffers, tables.buffers[b].size
    if buffers[b].home >= 0 and twin < 0:
        row, home = state.segments[buffers[b].space], buffers[b].home
        at = segment_at(row, state.rooms[buffers[b].space].segments, home)
        while row[at].owner == FREE and row[at].start < home + size:
            at += 1
        if row[at].start >= home + size:
            return int(home)
    pull = policy.small if buffers[b].small else policy.large
    if aim < 0:
        aim = 1.0 if buffers[b].small else 0.0
    else:
        pull = 8 * (policy.small + policy.large + policy.flush + policy.fit)
    best, least = -1, math.inf
    for first, other in ((b, twin), (twin, b)):
        if first < 0:
            break
        space = buffers[first].space
        row, count, top = state.segments[space], state.rooms[space].segments, tables.spaces[space].top
        left = right = -1  # the segments that bound the present hole
        for k in range(count - 1):
            if k > _ENOUGH and best >= 0 and row[segment_at(row, count, best)].owner == FREE:
                break
            if row[k].owner == FREE and k > right:
                left, right = k - 1, k
                while row[right].owner == FREE:
                    right += 1
            for from_top in range(1 + (row[k + 1].start - row[k].start != size)):
                low = row[k + 1].start - size if from_top else row[k].start
                price = pull * abs(low - aim * (top - size)) / top
                if k < right:
                    price += policy.fit * max(0, row[right].start - row[left + 1].start - size) / top
                if price >= least or low < row[0].start or low + size > top:
                    continue
                at = segment_at(row, k + 1, low) if from_top else k
                more, stop = _appraise(tables, state, row, at, low + size, now, due, policy, least - price)
                if more == math.inf:
                    continue
                below = row[at].start < low or (at > 0 and row[at - 1].owner == FREE)
                above = row[stop].start > low + size or (stop < count and row[stop].owner == FREE)
                price += more + policy.flush * (below and above)
                if other >= 0:
                    beside = state.segments[buffers[other].space]
                    at = segment_at(beside, state.rooms[buffers[other].space].segments, low)
                    price += _appraise(tables, state, beside, at, low + size, now, due, policy, least)[0]
                if price < least:
                    best, least = low, price
    return best


@inlined
def occupy(row: Table, room: Table, low: int, high: int, owner: int) -> int:
    """Give the free addresses [low, high) to a buffer. Returns when the last of them was vacated."""
    first = last = segment_at(row, room.segments, low)
    ready = row[first].vacated
    while row[last + 1].start < high:
        last += 1
        ready = max(ready, row[last].vacated)
    rest, rest_vacated = int(row[last + 1].start > high), row[last].vacated
    at = first + (row[first].start < low)
    shift = at + rest - last
    if shift > 0:
        for k in range(room.segments - 1, last, -1):
            row[k + shift] = row[k]
    elif shift < 0:
        for k in range(last + 1, room.segments):
            row[k + shift] = row[k]
    room.segments += shift
    row[at].start, row[at].owner, row[at].vacated = low, owner, 0
    if rest:
        row[at + 1].start, row[at + 1].owner, row[at + 1].vacated = high, FREE, rest_vacated
    if room.segments > 2 * room.count + _SPARE:
        _coalesce(row, room)
    return int(ready)


@compiled
def _coalesce(row: Table, room: Table) -> None:
    """Join neighbours among the holes that were vacated longest ago, so that the row stays short."""
    latest, earliest = 0, 1 << 62
    for k in range(room.segments):
        if row[k].owner == FREE and row[k].vacated:
            latest, earliest = max(latest, row[k].vacated), min(earliest, row[k].vacated)
    for old in ((earliest + latest) >> 1, latest):
        kept = 0
        for k in range(1, room.segments):
            if row[k].owner == row[kept].owner == FREE and max(row[k].vacated, row[kept].vacated) <= old:
                row[kept].vacated = max(row[k].vacated, row[kept].vacated)
            else:
                kept += 1
                row[kept] = row[k]
        room.segments = kept + 1
        if room.segments <= 2 * room.count + _SPARE - 4:
            break
