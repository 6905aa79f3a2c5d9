"""Exact searches for small graphs: the least peak, and the least traffic, over all orders and victims.

They count bytes, so their figures are lower bounds. Addresses are found afterwards, and mostly exist.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from heapq import heappop, heappush
from itertools import combinations, product
from operator import or_
from typing import NamedTuple, TypeVar

from autotile.graph.scheduler.problem import Copy, Effect, Event, Exit, Happening, Problem

State = TypeVar("State")


class Outcome(NamedTuple):
    """No schedule is below `bound`; None if there is no schedule at all. The events have no addresses."""

    bound: int | None
    events: list[Event] | None


def members(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


def mask_of(numbers: Sequence[int] | dict[int, Effect]) -> int:
    return sum(1 << number for number in set(numbers))


class Sets:
    """A problem's steps and buffers as bit masks."""

    def __init__(self, problem: Problem, lazy: bool = True) -> None:
        """With `lazy`, a load runs as part of its first reader, which loses nothing when time does not count."""
        self.problem, steps = problem, problem.steps
        self.everything = (1 << len(steps)) - 1
        self.before = [(1 << k) - 1 if problem.graph.fixed_order else mask_of(s.after) for k, s in enumerate(steps)]
        loads = [k for k in range(len(steps)) if lazy and not problem.graph.fixed_order and self._only_loads(k)]
        self.loads = [before & mask_of(loads) for before in self.before]
        self.everything &= ~mask_of(loads)
        self.before = [before & self.everything for before in self.before]
        self.uses = [mask_of(step.uses) for step in steps]
        self.spoils = [mask_of([b for b, effect in s.uses.items() if effect is Effect.SPOILS]) for s in steps]
        self.users = [mask_of(users) for users in problem.users]
        self.blockers = [mask_of([k for k in users if not steps[k].instead]) for users in problem.users]
        self.drains = mask_of([b for b, buffer in enumerate(problem.buffers) if buffer.exit is Exit.DRAIN])
        self.in_space = [
            mask_of([b for b, buffer in enumerate(problem.buffers) if buffer.space == s])
            for s in range(len(problem.spaces))
        ]

    def _only_loads(self, k: int) -> bool:
        steps, later = self.problem.steps, self.problem.successors[k]
        if steps[k].after or steps[k].reads or len(steps[k].writes) != 1 or not later:
            return False
        (b,) = steps[k].writes
        return all(b in steps[other].reads for other in {*later, *self.problem.users[b]} - {k})

    def with_loads(self, k: int, done: int) -> list[int]:
        return [*members(self.loads[k] & ~done), k]

    def reload(self, b: int, done: int) -> Copy:
        changed = any(self.spoils[k] >> b & 1 for k in members(self.users[b] & done))
        return self.problem.buffers[b].reload if changed else self.problem.buffers[b].refill

    def ready(self, done: int) -> list[int]:
        return [k for k in members(self.everything & ~done) if not self.before[k] & ~done]

    def live(self, done: int) -> int:
        return sum(1 << b for b, users in enumerate(self.users) if users & done and users & ~done)

    def fits(self, space: int, resident: int) -> bool:
        held, room = resident & self.in_space[space], self.problem.spaces[space]
        sizes = (self.problem.buffers[b].size for b in members(held))
        return held.bit_count() <= room.slots and sum(sizes) <= room.capacity

    def can_leave(self, b: int, done: int) -> bool:
        way = self.problem.buffers[b].exit
        return way is Exit.COPY or (way is Exit.DRAIN and not self.blockers[b] & ~done)

    def spill_bytes(self, b: int, done: int, dirty: int) -> int:
        """Return the bytes that evicting a buffer now would move, including the reloads that follow."""
        buffer = self.problem.buffers[b]
        if buffer.exit is not Exit.DRAIN:
            saved = self.problem.forgetful or dirty >> b & 1
            return buffer.reload.bytes + (buffer.save.bytes if saved else 0)
        readers = list(members(self.users[b] & ~done))
        saves = sum(save.bytes for save in self.problem.images(b, readers).values())
        return saves + sum(self.problem.output(k).bytes for k in readers)


def _best_first(
    start: State,
    moves: Callable[[State], Iterator[tuple[int, State, list[Event]]]],
    combine: Callable[[int, int], int],
    depth: int,
    below: float,
    budget: int,
) -> Outcome:
    """Dijkstra's search for `depth` moves that cost less than `below`. Among equals it goes deepest first."""
    reached: dict[State, tuple[int, State, list[Event]]] = {start: (0, start, [])}
    frontier = [(0, depth, 0, start)]
    pushed = 0
    while frontier:
        cost, left, _, state = heappop(frontier)
        if cost > reached[state][0]:
            continue
        if not left:
            events: list[Event] = []
            while state != start:
                _, state, last = reached[state]
                events[:0] = last
            return Outcome(cost, events)
        if pushed > budget:
            return Outcome(cost, None)
        for price, following, happened in moves(state):
            pushed += 1
            if (total := combine(cost, price)) < (reached[following][0] if following in reached else below):
                reached[following] = total, state, happened
                heappush(frontier, (total, left - 1, pushed, following))
    return Outcome(None if below == float("inf") else int(below), None)


def least_peak_order(problem: Problem, below: float, budget: int, drain: bool) -> Outcome:
    """Search for the order of least peak that fits the tight memories. With `drain`, accumulators may be spilled."""
    sets = Sets(problem)
    tight = [s for s, space in enumerate(problem.spaces) if space.tight]
    sizes = [0 if buffer.space in tight else buffer.tensor.bytes for buffer in problem.buffers]

    def moves(done: int) -> Iterator[tuple[int, int, list[Event]]]:
        live, ready = sets.live(done), sets.ready(done)
        gone = mask_of([b for b in members(live & sets.drains) if sets.can_leave(b, done)]) if drain else 0
        # A step that allocates nothing loses nothing by running now.
        for k in [k for k in ready if not sets.uses[k] & ~live][:1] or ready:
            if all(sets.fits(s, (live | sets.uses[k]) & ~gone) for s in tight):
                run = sets.with_loads(k, done)
                peak = sum(sizes[b] for b in members(live | sets.uses[k]))
                yield peak, done | mask_of(run), [(Happening.RUN, step, 0, 0) for step in run]

    return _best_first(0, moves, max, sets.everything.bit_count(), below, budget)


def least_traffic_events(problem: Problem, below: float, budget: int) -> Outcome:
    """Search for the least traffic. Evicting early never helps, so only minimal sets of victims are tried."""
    sets = Sets(problem)

    def victims(space: int, wanted: int, candidates: list[int]) -> list[int]:
        found: list[int] = []
        for count in range(len(candidates) + 1) if sets.fits(space, wanted & ~mask_of(candidates)) else ():
            fresh = [m for m in map(mask_of, combinations(candidates, count)) if all(m & f != f for f in found)]
            found += (mask for mask in fresh if sets.fits(space, wanted & ~mask))
            if not fresh:
                break
        return found

    def moves(state: tuple[int, int, int]) -> Iterator[tuple[int, tuple[int, int, int], list[Event]]]:
        done, away, dirty = state
        resident, ready = sets.live(done) & ~away, sets.ready(done)
        harmless = [k for k in ready if not sets.uses[k] & ~resident and not sets.spoils[k] & ~dirty]
        for k in harmless[:1] or ready:
            run = sets.with_loads(k, done)
            needed, live = sets.uses[k] & ~(away & sets.drains), sets.live(done | mask_of(run))
            spoiled = reduce(or_, (sets.spoils[step] for step in run))
            idle = resident & ~needed
            options = [
                victims(s, resident | needed, [b for b in members(idle & in_space) if sets.can_leave(b, done)])
                for s, in_space in enumerate(sets.in_space)
                if needed & ~resident & in_space
            ]
            request = sum(problem.buffers[b].size for b in members(needed & ~resident))
            for gone in map(sum, product(*options)):
                events: list[Event] = [(Happening.EVICT, b, request, 0) for b in members(gone)]
                events += ((Happening.ALLOCATE, b, 0, 0) for b in members(needed & ~resident))
                events += ((Happening.RUN, step, 0, 0) for step in run)
                following = done | mask_of(run), (away & ~needed | gone) & live, (dirty & ~gone | spoiled) & live
                yield sum(sets.spill_bytes(b, done, dirty) for b in members(gone)), following, events

    return _best_first((0, 0, 0), moves, int.__add__, sets.everything.bit_count(), below, budget)
