"""Start times for tasks on pipes: in a given order, or out of order as each becomes ready."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from msgspec import Struct

from autotile.graph.scheduler.dependences import successors, topological_order
from autotile.graph.scheduler.problem import Problem


class Task(Struct, gc=False):
    """Work for a pipe. A task with no pipe takes no time: it marks the moment when all its predecessors have ended."""

    pipe: int | None
    cycles: int
    after: list[int]
    rank: tuple[int, ...] = ()  # lower goes first
    behind: int | None = None  # a task that it may not start before


class Timing(NamedTuple):
    starts: list[int]
    order: list[int]  # by start, and where starts are equal, by dependence
    cycles: int


def _timing(tasks: Sequence[Task], starts: list[int], order: list[int]) -> Timing:
    cycles = max((start + task.cycles for task, start in zip(tasks, starts, strict=True)), default=0)
    return Timing(starts, sorted(order, key=starts.__getitem__), cycles)


def in_order(tasks: Sequence[Task]) -> Timing:
    """Each pipe takes its tasks by rank, each as early as it can."""
    before = [task.after if task.behind is None else [*task.after, task.behind] for task in tasks]
    previous: dict[int, int] = {}
    last: dict[int, int] = {}
    for _, k, pipe in sorted((task.rank, k, task.pipe) for k, task in enumerate(tasks) if task.pipe is not None):
        if pipe in last:
            previous[k], before[k] = last[pipe], [*before[k], last[pipe]]
        last[pipe] = k
    order = topological_order(before)
    assert len(order) == len(tasks), "the ranks contradict the dependences"
    starts, ends = [0] * len(tasks), [0] * len(tasks)
    for k in order:
        task = tasks[k]
        start = max(map(ends.__getitem__, task.after), default=0)
        if k in previous:
            start = max(start, ends[previous[k]])
        if task.behind is not None:
            start = max(start, starts[task.behind])
        starts[k], ends[k] = start, start + task.cycles
    return _timing(tasks, starts, order)


def out_of_order(tasks: Sequence[Task]) -> Timing:
    """An event simulation: whenever a pipe is idle, it starts the ready task of lowest rank."""
    after, waiting = successors([task.after for task in tasks]), [len(task.after) for task in tasks]
    starts = [0] * len(tasks)
    order: list[int] = []
    queues: dict[int, list[tuple[tuple[int, ...], int]]] = defaultdict(list)
    busy: set[int | None] = set()
    running: list[tuple[int, int]] = []
    woken, now = [k for k, count in enumerate(waiting) if not count], 0

    def retire(k: int) -> None:
        busy.discard(tasks[k].pipe)
        for other in after[k]:
            waiting[other] -= 1
            if not waiting[other]:
                woken.append(other)

    while True:
        while woken:
            if (pipe := tasks[k := woken.pop()].pipe) is None:
                starts[k] = now
                order.append(k)
                retire(k)
            else:
                heappush(queues[pipe], (tasks[k].rank, k))
        for pipe, queue in queues.items():
            if queue and pipe not in busy:
                k = heappop(queue)[1]
                starts[k] = now
                order.append(k)
                busy.add(pipe)
                heappush(running, (now + tasks[k].cycles, k))
        if not running:
            return _timing(tasks, starts, order)
        now = running[0][0]
        while running and running[0][0] == now:
            retire(heappop(running)[1])


def latency(problem: Problem, steps: Collection[int]) -> int:
    """Return how long these steps take alone, issued out of order, assuming that their other inputs are ready."""
    place = {k: at for at, k in enumerate(sorted(steps))}
    tasks = []
    for k in place:
        step = problem.steps[k]
        tasks.append(Task(step.pipe, step.cycles, [place[p] for p in step.after if p in place], (-problem.tails[k],)))
    return out_of_order(tasks).cycles
