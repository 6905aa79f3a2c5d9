"""Lower bounds on cycles, spill traffic and peak memory, in time linear in the graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from heapq import nlargest
from itertools import accumulate, pairwise

import numpy as np

from autotile.graph.scheduler.problem import Exit, Problem

_PROBES = 62  # how many steps to probe for what must be live; each takes one bit of an integer


def least_cycles(problem: Problem, pooled: bool = False, fusable: Collection[int] = ()) -> int:
    """Return a bound summed between barriers: the longest path, or a pipe's load plus its least head and tail.

    If `pooled`, it holds for any assignment of vector work to cores, and any fusion of `fusable` operations.
    """
    steps, cores = problem.steps, problem.machine.vector_cores
    # A spill may put another operation in the place of a move.
    replaceable = {
        k
        for b, buffer in enumerate(problem.buffers)
        if buffer.exit in (Exit.DRAIN, Exit.SOURCES) and problem.contested[buffer.space]
        for k in problem.users[b]
        if (steps[k].instead if buffer.exit is Exit.DRAIN else b in steps[k].writes)
    }
    replaceable |= {p for k in replaceable for p in steps[k].after if problem.op(p).kind == "convert"}
    cycles = [0 if k in replaceable else step.cycles for k, step in enumerate(steps)]
    pipes = [
        None if k in replaceable or step.ops[0] in fusable else (None if pooled and core in cores else core, pipe)
        for k, step in enumerate(steps)
        for core, pipe in [problem.pipes[step.pipe]]
    ]
    heads, tails = [0] * len(steps), [0] * len(steps)
    total = 0
    for phase in _phases(problem):
        for k in phase:
            heads[k] = max([heads[p] + cycles[p] for p in steps[k].after if p >= phase.start], default=0)
        for k in reversed(phase):
            tails[k] = max([tails[s] + cycles[s] for s in problem.successors[k] if s < phase.stop], default=0)
        bound = max(heads[k] + cycles[k] + tails[k] for k in phase)
        by_pipe = defaultdict(list)
        for k in phase:
            if on := pipes[k]:
                by_pipe[on].append(k)
        for (owner, _), on_pipe in by_pipe.items():
            shares = len(cores) if owner is None else 1
            for first, last in ((heads, tails), (tails, heads)):
                load, least = 0, bound
                for k in sorted(on_pipe, key=first.__getitem__, reverse=True):
                    load, least = load + cycles[k], min(least, last[k])
                    bound = max(bound, first[k] - -load // shares + least)
        total += bound
    return total


def _phases(problem: Problem) -> Iterator[range]:
    """Runs of steps that cannot overlap: each ends at a barrier, which follows all before it and precedes the rest."""
    count = len(problem.steps)
    reach = list(accumulate((min(later, default=count) for later in problem.successors), max, initial=0))
    latest = (max(step.after, default=-1) for step in reversed(problem.steps))
    roots = list(accumulate(latest, min, initial=count))[::-1]
    ends = [k + 1 for k in range(count) if k == count - 1 or reach[k] <= k <= roots[k + 1]]
    return (range(start, stop) for start, stop in pairwise([0, *ends]))


def _must_be_live(problem: Problem, order: Sequence[int]) -> list[list[int]]:
    """Return, for the steps at which `order` holds most, the bytes in each space that every order holds there.

    These are the buffers that both an ancestor and a descendant of the step use. The step counts as either.
    """
    steps, buffers = problem.steps, problem.buffers
    place = dict(zip(order, range(len(order)), strict=True))
    change = [0] * (len(order) + 1)
    for buffer, users in zip(buffers, problem.users, strict=True):
        change[min(map(place.__getitem__, users))] += buffer.size
        change[max(map(place.__getitem__, users)) + 1] -= buffer.size
    live = list(accumulate(change))
    probes = nlargest(_PROBES - 8, order, key=lambda k: live[place[k]])
    probes += nlargest(8, order, key=lambda k: sum(buffers[b].size for b in steps[k].uses))
    after = [0] * len(steps)
    for bit, k in enumerate(probes):
        after[k] |= 1 << bit
    before = after.copy()
    for k, step in enumerate(steps):
        for p in step.after:
            after[k] |= after[p]
    for k in reversed(range(len(steps))):
        for p in steps[k].after:
            before[p] |= before[k]
    spans = np.zeros(len(buffers), np.int64)
    for b, users in enumerate(problem.users):
        early = late = 0
        for k in users:
            early, late = early | before[k], late | after[k]
        spans[b] = early & late
    spaces, sizes = np.array([b.space for b in buffers], int), np.array([b.tensor.bytes for b in buffers], np.int64)
    masks = [spaces == s for s in range(len(problem.spaces))]
    return [[int(sizes[mask & (spans >> bit & 1 > 0)].sum()) for mask in masks] for bit in range(len(probes))]


def least_peak(problem: Problem, order: Sequence[int]) -> int:
    held = _must_be_live(problem, order)
    return max((sum(n for n, s in zip(row, problem.spaces, strict=True) if not s.tight) for row in held), default=0)


def least_traffic(problem: Problem, order: Sequence[int]) -> int:
    """Return a bound on spill traffic: whatever must be live but cannot be resident has to be reloaded."""
    held = _must_be_live(problem, order)
    excess = ((n - s.capacity for n, s in zip(row, problem.spaces, strict=True) if not s.tight) for row in held)
    return max((sum(max(0, n) for n in row) for row in excess), default=0)
