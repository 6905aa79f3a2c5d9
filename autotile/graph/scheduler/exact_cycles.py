"""The shortest schedule of a small graph, spills included, by branch and bound.

Steps, saves and reloads are chosen in the order of their starts, each as early as its pipe, its predecessors and the
free bytes of its memories allow. Some shortest schedule has that form.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, combinations
from typing import NamedTuple

from autotile.graph.scheduler.exact import Outcome, Sets, mask_of, members
from autotile.graph.scheduler.problem import Copy, Event, Exit, Happening, Problem

_MOST_VICTIMS = 6  # with more to choose from, the search no longer claims to be complete


class _Node(NamedTuple):
    done: int
    away: int
    dirty: int
    last: tuple[int, int]  # the latest start, and the choice that was made for it
    issued: int  # the start of the latest step
    ends: tuple[int, ...]  # by step
    idle: tuple[int, ...]  # by pipe
    ready: tuple[int, ...]  # by buffer, when its reload ends
    written: tuple[int, ...]
    touched: tuple[int, ...]
    saved: tuple[int, ...]  # when its save starts
    leaving: tuple[tuple[int, int], ...]  # buffers that hold their room until a time
    traffic: int
    events: tuple[Event, ...]


def _with(values: tuple[int, ...], places: int, value: int) -> tuple[int, ...]:
    return tuple(max(old, value) if places >> at & 1 else old for at, old in enumerate(values))


class _Search:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.sets = problem, Sets(problem, lazy=False)
        self.contested = [s for s, contested in enumerate(problem.contested) if contested]
        self.spillable = sum(self.sets.in_space[s] for s in self.contested)
        self.free_saves = mask_of([b for b, buffer in enumerate(problem.buffers) if not buffer.save.cycles])
        self.complete = True
        self.work = 0
        drainable = self.sets.drains & self.spillable
        self.cycles = [
            0 if s.instead and uses & drainable else s.cycles
            for s, uses in zip(problem.steps, self.sets.uses, strict=True)
        ]
        self.tails = [0] * len(problem.steps)
        for k in reversed(range(len(problem.steps))):
            self.tails[k] = max((self.tails[s] + self.cycles[s] for s in problem.successors[k]), default=0)

    def bound(self, node: _Node) -> int:
        steps, now = self.problem.steps, node.last[0]
        ends, bound = list(node.ends), max(node.idle, default=0)
        pending: dict[int, list[tuple[int, int, int]]] = {}
        back = {}
        for b in members(node.away & ~self.sets.drains):
            reload = self.sets.reload(b, node.done)
            back[b] = max(now, node.idle[reload.pipe]) + reload.cycles
            pending.setdefault(reload.pipe, []).append((back[b] - reload.cycles, reload.cycles, 0))
        for k in members(self.sets.everything & ~node.done):
            idle = node.idle[steps[k].pipe] if self.cycles[k] else 0
            start = max(now, idle, *[ends[p] for p in steps[k].after], *[back.get(b, 0) for b in steps[k].uses])
            ends[k] = start + self.cycles[k]
            bound = max(bound, ends[k] + self.tails[k])
            if self.cycles[k]:
                pending.setdefault(steps[k].pipe, []).append((start, self.cycles[k], self.tails[k]))
        for on_pipe in pending.values():
            load, least = 0, bound
            for start, cycles, tail in sorted(on_pipe, reverse=True):
                load, least = load + cycles, min(least, tail)
                bound = max(bound, start + load + least)
        return bound

    def _room(self, node: _Node, resident: int, new: int, gone: int) -> int | None:
        """Return the earliest time at which the new buffers fit, or None if they never do."""
        time, buffers = 0, self.problem.buffers
        leaving = sorted([*node.leaving, *((node.touched[b], b) for b in members(gone))], reverse=True)
        for s in self.contested:
            in_space, space = self.sets.in_space[s], self.problem.spaces[s]
            if not new & in_space:
                continue
            sizes = [buffers[b].size for b in members((resident & ~gone | new) & in_space)]
            if sum(sizes) > space.capacity or len(sizes) > space.slots:
                return None
            for until, b in leaving:
                if in_space >> b & 1:
                    sizes.append(buffers[b].size)
                if sum(sizes) > space.capacity or len(sizes) > space.slots:
                    time = max(time, until)
                    break
        return time

    def _admissions(self, node: _Node, resident: int, needed: int, ready: int) -> Iterator[tuple[int, _Node]]:
        """Yield (start, node after evictions) for each set of victims that starts earlier than its subsets do."""
        new = needed & ~resident
        crowd = sum(mask for mask in self.sets.in_space if mask & new) & self.spillable & resident & ~needed
        clean = [b for b in members(crowd & (~node.dirty | self.free_saves)) if self.sets.can_leave(b, node.done)]
        if len(clean) > _MOST_VICTIMS:
            self.complete, clean = False, clean[:_MOST_VICTIMS]
        starts: dict[int, int] = {}
        request = sum(self.problem.buffers[b].size for b in members(new))
        for gone in map(mask_of, chain.from_iterable(combinations(clean, n) for n in range(len(clean) + 1))):
            self.work += 1
            if (room := self._room(node, resident, new, gone)) is None:
                continue
            start = max(ready, room)
            if all(start < other for fewer, other in starts.items() if fewer & gone == fewer):
                starts[gone] = start
                saved = {b: (node.touched if self.free_saves >> b & 1 else node.saved)[b] for b in members(gone)}
                events = [(Happening.EVICT, b, request, time) for b, time in saved.items()]
                admitted = node._replace(
                    away=node.away | gone,
                    leaving=node.leaving + tuple((node.touched[b], b) for b in members(gone)),
                    traffic=node.traffic + sum(self.sets.spill_bytes(b, node.done, 0) for b in members(gone)),
                    events=(*node.events, *events, *((Happening.ALLOCATE, b, 0, start) for b in members(new))),
                )
                yield start, admitted
            if not gone and start == ready:
                return

    def _booked(self, node: _Node, choice: int, start: int, work: Copy) -> _Node | None:
        """Return the node with `work` booked, or None if another order of choices gives a schedule as good."""
        if start < node.last[0] or (start == node.last[0] and work.cycles and choice < node.last[1]):
            return None
        last = start, choice if work.cycles and not self.problem.graph.fixed_order else -1
        return node._replace(last=last, idle=_with(node.idle, 1 << work.pipe, start + work.cycles))

    def children(self, node: _Node) -> Iterator[_Node]:
        problem, sets = self.problem, self.sets
        resident, drained = sets.live(node.done) & ~node.away, node.away & sets.drains
        for k in sets.ready(node.done):
            step, needed = problem.steps[k], sets.uses[k] & ~drained
            if needed & node.away:
                continue
            work = step.instead if step.instead and sets.uses[k] & drained else Copy(step.pipe, step.cycles)
            waits = [node.touched[b] if drained >> b & 1 else node.ready[b] for b in step.uses]
            waits += [node.touched[b] for b in members(sets.spoils[k]) if node.saved[b] and not node.dirty >> b & 1]
            ready = max(node.idle[work.pipe], node.issued, *waits, *[node.ends[p] for p in step.after], 0)
            for start, admitted in self._admissions(node, resident, needed, ready):
                if child := self._booked(admitted, k, start, work):
                    done, end = node.done | 1 << k, start + work.cycles
                    touched, live = _with(node.touched, needed, end), sets.live(done)
                    yield child._replace(
                        done=done,
                        away=child.away & live,
                        dirty=(node.dirty | sets.spoils[k]) & live,
                        issued=start if problem.graph.fixed_order else 0,
                        ends=_with(node.ends, 1 << k, end),
                        written=_with(node.written, sets.spoils[k], end),
                        touched=touched,
                        leaving=child.leaving + tuple((touched[b], b) for b in members(needed & ~live)),
                        events=(*child.events, (Happening.RUN, k, 0, start)),
                    )
        for b in members(node.away & ~drained):
            work = sets.reload(b, node.done)
            for start, admitted in self._admissions(node, resident, 1 << b, max(node.idle[work.pipe], node.touched[b])):
                if child := self._booked(admitted, len(problem.steps) + b, start, work):
                    ready_at = _with(node.ready, 1 << b, start + work.cycles)
                    touched = _with(node.touched, 1 << b, start + work.cycles)
                    dirty = node.dirty | problem.forgetful << b
                    yield child._replace(away=child.away & ~(1 << b), dirty=dirty, ready=ready_at, touched=touched)
        for b in members(resident & node.dirty & self.spillable & ~self.free_saves):
            if not sets.can_leave(b, node.done):
                continue
            work = problem.buffers[b].save
            if problem.buffers[b].exit is Exit.DRAIN:
                saves = problem.images(b, members(sets.users[b] & ~node.done)).values()
                work = Copy(work.pipe, sum(save.cycles for save in saves))
            start = max(node.idle[work.pipe], node.written[b], node.ready[b])
            if child := self._booked(node, len(problem.steps) + b, start, work):
                yield child._replace(
                    dirty=node.dirty & ~(1 << b),
                    touched=_with(node.touched, 1 << b, start + work.cycles),
                    saved=_with(node.saved, 1 << b, start),
                    traffic=node.traffic + (0 if problem.forgetful else work.bytes),
                )


def shortest_events(problem: Problem, below: tuple[float, float], budget: int) -> Outcome:
    """Search for a schedule that beats `below`, (cycles, traffic): fewer cycles, or as many with less traffic."""
    search = _Search(problem)
    ends, idle, times = (0,) * len(problem.steps), (0,) * len(problem.pipes), (0,) * len(problem.buffers)
    root = _Node(0, 0, 0, (0, -1), 0, ends, idle, times, times, times, times, (), 0, ())
    stack, best = [(search.bound(root), root)], None
    floor = stack[0][0]
    while stack and search.work < budget:
        bound, node = stack.pop()
        if (bound, node.traffic) >= below:
            continue
        if node.done == search.sets.everything:
            below, best = (bound, node.traffic), list(node.events)
            continue
        children = [(max(bound, search.bound(child)), child) for child in search.children(node)]
        search.work += len(children)
        stack += sorted(children, key=lambda child: (child[0], child[1].traffic, child[1].last), reverse=True)
    least = min([below[0], *(bound for bound, _ in stack)]) if search.complete else floor
    return Outcome(None if least == float("inf") else int(least), best)
