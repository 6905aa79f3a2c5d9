"""Local search over an order, a window at a time, so that the work grows no faster than the graph. All compiled."""

from __future__ import annotations

import math
from typing import NamedTuple

from autotile.graph.scheduler.tables import NEVER, ZERO, Policy, State, Table, Tables, compiled, inlined
from autotile.graph.scheduler.walk import count, link, walk

_FAR = 160  # the narrowest window that shows whether a victim was well chosen


class Objective(NamedTuple):
    """What a search minimises. With a `scale` it counts live bytes, and chooses no addresses."""

    cycle: float
    byte: float
    debt: float = 0.0  # the price of a spilled byte in a window before the last, where its delay does not show yet
    scale: float = 0.0


class Scratch(NamedTuple):
    saved: State  # at the start of the window
    involved: Table  # the buffers whose state a window can change
    current: Table
    best: Table
    best_uses: Table
    log: Table  # empty
    seed: Table


@inlined
def _below(seed: Table, limit: int) -> int:
    """Return a random integer below `limit`, from Park and Miller's generator, which is the same on every machine."""
    seed[0] = seed[0] * 48271 % 2147483647
    return int(seed[0] % limit)


@compiled
def _length(seed: Table, limit: int) -> int:
    """Return a random length from 1 to `limit`, with each power of two about as likely."""
    bits = 0
    while 1 << bits < limit:
        bits += 1
    return 1 + _below(seed, min(limit, 2 << _below(seed, bits + 1)))


@compiled
def _copy(source: State, to: State, involved: Table, many: int) -> None:
    for k in range(many):
        to.residents[involved[k]] = source.residents[involved[k]]
    for s in range(len(source.rooms)):
        to.rooms[s] = source.rooms[s]
        for k in range(source.rooms[s].segments):
            to.segments[s, k] = source.segments[s, k]
    for p in range(len(source.pipes)):
        to.pipes[p] = source.pipes[p]
        for k in range(source.pipes[p].count):
            to.busy[p, k] = source.busy[p, k]
    to.tally[0] = source.tally[0]


@compiled
def _shift(tables: Tables, order: Table, old: Table, low: int, high: int, seed: Table) -> bool:
    """Move a run of steps earlier with all that they need, or later with all that needs them."""
    steps, edges = tables.steps, tables.edges
    run = 1 if _below(seed, 2) else _length(seed, (high - low) // 2)
    reach = min(run + _length(seed, high - low), high - low)
    first = low + _below(seed, high - low - reach + 1)
    last, earlier = first + reach, _below(seed, 2)
    if run > 1 and _below(seed, 2):  # whole strands: cut only after steps that nothing follows
        cut = last - run if earlier else first + run
        while first > low and not steps[old[first - 1]].ends:
            first -= 1
        while cut < high and not steps[old[cut - 1]].ends:
            cut += 1
        while last < high and (last <= cut or not steps[old[last - 1]].ends):
            last += 1
        run = last - cut if earlier else cut - first
    # A mark says that a step goes to the front.
    for at in range(first, last):
        steps[old[at]].mark = at >= last - run if earlier else at >= first + run
    if not earlier:
        for at in range(first + run, last):
            step = steps[old[at]]
            for edge in range(step.edges, step.last_edge):
                if steps[edges[edge]].mark == 0:
                    step.mark = 0
        for at in range(first, last):  # feeders stay only with a step that needs them
            if steps[old[at]].feeds >= 0:
                steps[old[at]].mark = 0
    for at in range(last - 1, first - 1, -1):
        step = steps[old[at]]
        if step.mark == 1:
            for edge in range(step.edges, step.last_edge):
                if steps[edges[edge]].mark == 0:
                    steps[edges[edge]].mark = 1
    to, changed = first, False
    for mark in (1, 0):
        for at in range(first, last):
            if steps[old[at]].mark == mark:
                order[to], changed = old[at], changed or to != at
                to += 1
    for at in range(first, last):
        steps[old[at]].mark = -1
    return changed


@compiled
def _run(
    tables: Tables, state: State, order: Table, start: int, stop: int, policy: Policy, goal: Objective, log: Table
) -> float:
    """Run a linked stretch of the order, and return the objective's value after it."""
    tally = state.tally[0]
    if goal.scale:
        count(tables, state, order, start, stop, goal.scale)
        return float(1e6 * tally.overflow + goal.byte * tally.area)
    if not walk(tables, state, order, start, stop, policy, log):
        return math.inf
    progress = 0.0
    for pipe in state.pipes:
        progress += pipe.weight * pipe.end
    if stop == len(order):
        return float(goal.cycle * (0.9 * tally.makespan + 0.1 * progress) + goal.byte * tally.traffic)
    return float(goal.cycle * progress + goal.debt * (tally.traffic + tally.regret))


@compiled
def _keep(tables: Tables, source: Table, to: Table, uses: Table, to_uses: Table, start: int, stop: int) -> None:
    for at in range(start, stop):
        to[at] = source[at]
        for u in range(tables.steps[source[at]].uses, tables.steps[source[at]].last_use):
            to_uses[u] = uses[u]


@compiled
def sweep(
    tables: Tables,
    state: State,
    order: Table,
    scratch: Scratch,
    policy: Policy,
    goal: Objective,
    width: int,
    trials: int,
    heat: float,
) -> bool:
    """Improve an order, and the uses' aims and worths, from the first window to the last.

    Return whether the order can still be walked. Each window gets `trials` trials, judged some way past its end. A
    trial that is worse by up to `heat` may be accepted, less often as the window cools.
    """
    steps, uses, buffers, seed = tables.steps, tables.uses, tables.buffers, scratch.seed
    saved, involved, current, total = scratch.saved, scratch.involved, scratch.current, len(order)
    for buffer in buffers:
        buffer.beyond, buffer.mark = NEVER, -1
    for step in steps:
        step.mark = -1
    start = horizon = ZERO
    link(tables, state, order, start, total)
    for b in range(len(buffers)):
        buffers[b].beyond = state.residents[b].next
    while start < total:
        stop = min(total, start + width)
        while horizon < min(total, stop + width // 2):
            for u in range(steps[order[horizon]].uses, steps[order[horizon]].last_use):
                buffers[uses[u].buffer].beyond = uses[u].following
            horizon += 1
        many = ZERO
        for at in range(start, horizon):
            current[at] = order[at]
            for u in range(steps[order[at]].uses, steps[order[at]].last_use):
                if buffers[uses[u].buffer].mark != start:
                    involved[many], buffers[uses[u].buffer].mark = uses[u].buffer, start
                    many += 1
        for s in range(len(tables.spaces)):
            for k in range(state.rooms[s].segments):
                owner = state.segments[s, k].owner
                if owner >= 0 and buffers[owner].mark != start:
                    involved[many] = owner
                    many += 1
        _copy(state, saved, involved, many)

        cost = least = math.inf
        for trial in range(trials):
            step = steps[order[start + _below(seed, stop - start)]]
            u, aim, worth = -1, 0.0, 0.0
            reorder = stop - start > 1 and not tables.fixed_order and (goal.scale > 0 or _below(seed, 3) > 0)
            if trial and reorder:
                for _ in range(8):
                    if _shift(tables, order, current, start, stop, seed):
                        break
            elif trial and step.uses < step.last_use:
                u = step.uses + _below(seed, step.last_use - step.uses)
                aim, worth = uses[u].aim, uses[u].worth
                if width < min(total, _FAR) or _below(seed, 2):
                    uses[u].aim = -1.0 if _below(seed, 5) == 0 else _below(seed, 9) / 8
                else:
                    uses[u].worth = (1 << _below(seed, 7)) / 8
            link(tables, state, order, start, horizon)
            tried = _run(tables, state, order, start, horizon, policy, goal, scratch.log)
            _copy(saved, state, involved, many)
            taken = tried <= cost + heat * (1 - trial / trials) * _below(seed, 1024) / 1024
            for at in range(start, stop):
                order[at] = current[at] = order[at] if taken else current[at]
            if taken:
                cost = tried
            elif u >= 0:
                uses[u].aim, uses[u].worth = aim, worth
            if taken and tried <= least:
                least = tried
                _keep(tables, order, scratch.best, uses, scratch.best_uses, start, stop)
        _keep(tables, scratch.best, order, scratch.best_uses, uses, start, stop)

        settled = total if stop == total else start + width // 2
        link(tables, state, order, start, horizon)
        if _run(tables, state, order, start, settled, policy, goal, scratch.log) == math.inf:
            return False
        start = settled
    return True
