"""Deals the vector work to the vector cores. Operations that share a buffer form a task, which stays on one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, product

from autotile.errors import refusal
from autotile.graph.scheduler.building import Builder
from autotile.graph.scheduler.dual import adjacent_moves, fused_moves
from autotile.graph.scheduler.issue import latency
from autotile.graph.scheduler.problem import Problem
from autotile.ir.graphs import Partition

Deal = tuple[int, ...]  # the core of each task that is not pinned


class Tasks:
    def __init__(self, builder: Builder, fuse: bool) -> None:
        self.builder, self.cores = builder, builder.machine.vector_cores
        self.pairs = adjacent_moves(builder) if fuse else []
        self.task: dict[int, int] = {}  # by buffer. A task is known by its first buffer
        self.pinned: dict[int, int] = {}
        self.free: list[int] = []
        if len(self.cores) == 1:
            return
        sharing = Partition[int]()
        for k in builder.order:
            operands = list(filter(builder.on_vector, builder.reads[k] + builder.writes[k]))
            for b in operands[1:]:
                sharing.join(operands[0], b)
        self.task = {b: group[0] for group in sharing.groups(range(len(builder.buffers))) for b in group}
        by: dict[int, str] = {}
        for k in builder.order:
            op, host = builder.graph.ops[k], builder.host(k)
            if op.core is None or host is None:
                continue
            if builder.on_vector(host) != (op.core in self.cores):
                cause = f"{op.name} is pinned to {op.core}, and works on {builder.buffers[host].memory}"
                raise refusal("core_conflict", cause)
            if op.core in self.cores:
                task, core = self.task[host], self.cores.index(op.core)
                if self.pinned.setdefault(task, core) != core:
                    cause = f"{by[task]} and {op.name} share buffers, and are pinned to two cores"
                    raise refusal("core_conflict", cause)
                by.setdefault(task, op.name)
        tasks = {self.task[b] for b in range(len(builder.buffers)) if builder.on_vector(b)}
        self.free = sorted(tasks - set(self.pinned))

    def problem(self, deal: Deal) -> Problem:
        builder = self.builder
        if len(self.cores) == 1:
            return builder.build({}, {})
        if all(deal) and not self.pinned:  # a single core is core 0
            deal = (0,) * len(deal)
        cores = self.pinned | dict(zip(self.free, deal, strict=True))
        homes = {b: self.cores[cores[self.task[b]]] for b in range(len(builder.buffers)) if builder.on_vector(b)}
        chosen = {}
        for k in builder.order:
            host, pin = builder.host(k), builder.graph.ops[k].core
            if core := pin if host is None else homes.get(host):
                chosen[k] = core
        return builder.build(chosen, homes, fused_moves(builder, self.pairs, homes))

    def every_deal(self) -> list[Deal]:
        return list(product((0, 1), repeat=len(self.free)))

    def first_deals(self) -> list[Deal]:
        """Return starting deals: each task goes where it can start first. The second keeps fusable halves apart."""
        builder, problem = self.builder, self.problem((0,) * len(self.free))
        steps = defaultdict(list)
        for k, step in enumerate(problem.steps):
            if (host := builder.host(step.ops[0])) is not None and builder.on_vector(host):
                steps[self.task[host]].append(k)
        tasks = [
            (min(problem.heads[k] for k in members), latency(problem, members), task) for task, members in steps.items()
        ]
        tasks.sort(key=lambda task: (task[0], -task[1]))
        halves: dict[int, int] = {}
        for pair in self.pairs:
            first, second = (self.task[builder.writes[k][0]] for k in (pair.first, pair.second))
            if first != second and first not in halves and second not in halves:
                halves |= {first: 0, second: 1}
        deals = []
        for settled in (self.pinned, halves | self.pinned):
            cores, idle = dict(settled), [0, 0]
            for start, cycles, task in tasks:
                core = cores.setdefault(task, int(max(idle[1], start) < max(idle[0], start)))
                idle[core] = max(idle[core], start) + cycles
            deals.append(tuple(cores.get(task, 0) for task in self.free))
        return list(dict.fromkeys(deals))


def neighbours(deal: Deal) -> Iterator[Deal]:
    """Yield the deals in which one task goes to the other core, or two tasks swap cores."""
    for moved in (pair for count in (1, 2) for pair in combinations(range(len(deal)), count)):
        if len(moved) == 1 or deal[moved[0]] != deal[moved[1]]:
            yield tuple(1 - core if task in moved else core for task, core in enumerate(deal))
