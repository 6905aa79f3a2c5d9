"""Addresses chosen with hindsight, by the allocator of plans, once every lifetime is known."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from autotile.alloc.blocks import Block
from autotile.alloc.placement import place
from autotile.graph.scheduler.problem import Event, Happening, Problem

_STEPS = 1000  # of the allocator's search, beyond first fit

Moment = tuple[int, int]  # a time, and a place among the events


def _placed(problem: Problem, stays: Sequence[tuple[int, Moment, Moment]]) -> list[int | None]:
    """An address for each (buffer, start, end); None for all of a space that has no room."""
    rank = {moment: at for at, moment in enumerate(sorted({moment for _, *span in stays for moment in span}))}
    addresses: list[int | None] = [None] * len(stays)
    buffers = problem.buffers
    for s, space in enumerate(problem.spaces):
        here = [(k, buffers[b].size, span) for k, (b, *span) in enumerate(stays) if buffers[b].space == s]
        blocks = [Block(size, rank[start], rank[end] + 1) for _, size, (start, end) in here if size]
        if (offsets := place(blocks, space.free, _STEPS)) is not None:
            remaining = iter(offsets)
            for k, size, _ in here:
                addresses[k] = next(remaining) if size else 0
    return addresses


def homes(problem: Problem, order: Sequence[int], spaces: Collection[int]) -> list[int]:
    """Return an address for each buffer in those `spaces` that hold the order without a spill, and -1 for the rest."""
    place = {k: at for at, k in enumerate(order)}
    spans = {
        b: [place[k] for k in users] for b, users in enumerate(problem.users) if problem.buffers[b].space in spaces
    }
    stays = [(b, (0, min(span)), (0, max(span))) for b, span in spans.items()]
    placed = {b: address for b, address in zip(spans, _placed(problem, stays), strict=True) if address is not None}
    return [placed.get(b, -1) for b in range(len(problem.buffers))]


def addressed(problem: Problem, events: Sequence[Event], timed: bool) -> list[Event] | None:
    """Return an exact search's events with addresses, or None. Events that are not `timed` happen one by one."""
    if not timed:
        gap = 1 + max((max(b.save.cycles, b.reload.cycles, b.refill.cycles) for b in problem.buffers), default=0)
        gap += max((max(step.cycles, step.instead.cycles if step.instead else 0) for step in problem.steps), default=0)
        events = [(kind, subject, value, at * gap) for at, (kind, subject, value, _) in enumerate(events)]
    stays: list[tuple[int, Moment, Moment]] = []
    current: dict[int, int] = {}
    for at, (kind, subject, _, start) in enumerate(events):
        if kind == Happening.ALLOCATE:
            current[subject] = len(stays)
            stays.append((subject, (start, at), (start, at)))
            continue
        if kind == Happening.EVICT:
            cycles, buffers = problem.buffers[subject].save.cycles if start else 0, [subject]
        else:
            step = problem.steps[subject]
            buffers = [b for b in step.uses if b in current]
            cycles = step.instead.cycles if step.instead and len(buffers) < len(step.uses) else step.cycles
        for b in buffers:
            _, first, last = stays[current[b]]
            stays[current[b]] = b, first, max(last, (start + cycles, at))
        if kind == Happening.EVICT:
            del current[subject]
    addresses = _placed(problem, stays)
    first_address = {b: address for (b, _, _), address in reversed(list(zip(stays, addresses, strict=True)))}
    twins = (step.writes for step in problem.steps if len(step.ops) > 1)
    if None in addresses or any(first_address[a] != first_address[b] for a, b in twins):
        return None
    remaining = iter(addresses)
    return [
        (kind, subject, next(remaining) or 0 if kind == Happening.ALLOCATE else value, start)
        for kind, subject, value, start in events
    ]
