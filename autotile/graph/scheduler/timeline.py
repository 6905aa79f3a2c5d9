"""Turns the events of a search into tasks: spills become operations, and reused addresses become dependences."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from msgspec import Struct

from autotile.graph.schedule import Role
from autotile.graph.scheduler.issue import Task, in_order, out_of_order
from autotile.graph.scheduler.problem import Copy, Effect, Event, Exit, Happening, Problem
from autotile.targets.schema import DDR


class Job(Task, gc=False):
    """A step, or with a `role` a part of a spill."""

    step: int | None = None
    role: Role | None = None
    buffer: int | None = None
    bytes: int = 0
    image: tuple[int, str] | None = None  # a buffer and a type
    of: int | None = None  # the step whose load it repeats, or whose input it saves


class Residence(Struct, gc=False):
    """A buffer at one address, from the job `opened` to the job `closed`, which follows all its users."""

    buffer: int
    address: int
    opened: int
    closed: int
    writers: list[int]
    read: bool = False
    void: bool = False  # nothing is written to it after all


class Eviction(Struct, gc=False):
    buffer: int
    request: int
    fill: int
    saves: list[int]
    reloads: list[int]


class Timeline:
    def __init__(self, problem: Problem, events: Iterable[Event]) -> None:
        self.problem = problem
        self.jobs: list[Job] = []
        self.residences: list[Residence] = []
        self.evictions: list[Eviction] = []
        self._resident: dict[int, Residence] = {}
        self._evicted: dict[int, Eviction] = {}
        self._dirty: set[int] = set()
        self._filled: dict[int, int] = {}  # by clean buffer, the load to repeat
        self._ran: dict[int, int] = {}
        self._operands: dict[int, dict[int, Residence]] = {}
        self._closed: dict[int, int] = {}
        self._left = [len(users) for users in problem.users]
        self._fill = [0] * len(problem.spaces)
        # For each space, the addresses at which the last occupant changes, and the job that closed each.
        self._edges: list[list[int]] = [[0] for _ in problem.spaces]
        self._occupants: list[list[int | None]] = [[None] for _ in problem.spaces]
        self._gates: dict[int, int] = {}
        self._last: int | None = None
        for kind, subject, value, start in events:
            if kind == Happening.RUN:
                self._run(subject, start)
            elif kind == Happening.EVICT:
                self._evict(subject, value, start)
            else:
                self._open(subject, value, start)

        timings = [in_order(self.jobs)] + ([] if problem.graph.fixed_order else [out_of_order(self.jobs)])
        self.starts, order, self.cycles = min(timings, key=lambda timing: timing.cycles)
        self.order = [j for j in order if self.jobs[j].pipe is not None or self.jobs[j].role]
        self.traffic = sum(job.bytes for job in self.jobs)
        self.drains = any(problem.buffers[eviction.buffer].exit is Exit.DRAIN for eviction in self.evictions)

    def _add(self, job: Job) -> int:
        self.jobs.append(job)
        return len(self.jobs) - 1

    def _rank(self, start: int, cycles: int, number: int) -> tuple[int, ...]:
        return start, 0 if self.problem.graph.fixed_order else cycles, number

    def _copy(self, copy: Copy, role: Role, b: int, after: list[int], start: int) -> Job:
        rank = self._rank(start, copy.cycles, len(self.jobs))
        return Job(copy.pipe, copy.cycles, after, rank, role=role, buffer=b, bytes=copy.bytes, image=(b, ""))

    def _open(self, b: int, address: int, start: int) -> None:
        buffer = self.problem.buffers[b]
        if b in self._resident:  # moved before it was written, which is free
            self._close(b).void = True
        edges, occupants = self._edges[buffer.space], self._occupants[buffer.space]
        after: list[int] = []
        closed = self._add(Job(None, 0, []))
        if buffer.size:
            low, high = bisect_right(edges, address) - 1, bisect_left(edges, address + buffer.size)
            after = [job for job in occupants[low:high] if job is not None]
            rest = [] if edges[high : high + 1] == [address + buffer.size] else [occupants[high - 1]]
            low += edges[low] < address
            edges[low:high], occupants[low:high] = [address, address + buffer.size][: 1 + len(rest)], [closed, *rest]
        if (gate := self.problem.spaces[buffer.space].gate) in self._gates:
            after.append(self._gates[gate])
        if b in self._evicted:
            eviction = self._evicted.pop(b)
            job = self._copy(buffer.reload, "reload", b, [*after, self._closed[b], *eviction.saves], start)
            if b in self._filled:
                job.pipe, job.cycles, job.bytes = buffer.refill
                job.rank = self._rank(start, min(job.cycles, buffer.reload.cycles), len(self.jobs))
                job.image, job.of = None, self._filled[b]
            if self.problem.forgetful:
                self._dirty.add(b)
            eviction.reloads.append(len(self.jobs))
        else:
            job = Job(None, 0, after)
        self._resident[b] = Residence(b, address, self._add(job), closed, [])
        self.jobs[closed].after.append(self._resident[b].opened)
        self.residences.append(self._resident[b])
        self._fill[buffer.space] += buffer.size

    def _close(self, b: int) -> Residence:
        residence, buffer = self._resident.pop(b), self.problem.buffers[b]
        self._closed[b] = residence.closed
        self._fill[buffer.space] -= buffer.size
        if (gate := self.problem.spaces[buffer.space].gate) is not None:
            earlier = [self._gates[gate]] if gate in self._gates else []
            self._gates[gate] = self._add(Job(None, 0, [residence.closed, *earlier]))
        return residence

    def _run(self, k: int, start: int) -> None:
        step, number = self.problem.steps[k], len(self.jobs)
        job = Job(step.pipe, step.cycles, [self._ran[other] for other in step.after], step=k)
        self._ran[k] = self._add(job)
        if self.problem.graph.fixed_order:
            job.behind, self._last = self._last, number
        self._operands[number] = operands = {b: self._resident[b] for b in step.uses if b in self._resident}
        for b, effect in step.uses.items():
            if b not in operands:
                assert step.instead
                job.pipe, job.cycles, job.bytes = step.instead
                job.role, job.buffer, job.image = "reload", b, (b, self.problem.output(k).dtype)
                job.after += self._evicted[b].saves
                self._evicted[b].reloads.append(number)
                continue
            residence = operands[b]
            job.after.append(residence.opened)
            self.jobs[residence.closed].after.append(number)
            residence.read |= b in step.reads
            if effect is Effect.MAKES:
                self._filled[b] = k
            elif effect is Effect.SPOILS:
                self._filled.pop(b, None)
                self._dirty.add(b)
            if effect is not Effect.KEEPS:
                residence.writers.append(number)
            self._left[b] -= 1
            if not self._left[b]:
                self._close(b)
        job.rank = self._rank(start, job.cycles, number)

    def _evict(self, b: int, request: int, start: int) -> None:
        buffer, residence = self.problem.buffers[b], self._resident[b]
        eviction = self._evicted[b] = Eviction(b, request, self._fill[buffer.space], [], [])
        self.evictions.append(eviction)
        if buffer.exit is Exit.SOURCES:
            residence.void = not residence.read and self.jobs[residence.opened].pipe is None
            eviction.saves += (self._save_source(b, writer, residence.void) for writer in residence.writers)
        elif b in self._dirty or buffer.exit is Exit.DRAIN:
            saves = {"": buffer.save}
            if buffer.exit is Exit.DRAIN:
                saves = self.problem.images(b, (k for k in self.problem.users[b] if k not in self._ran))
            for dtype, save in saves.items():
                job = self._copy(save, "save", b, [residence.opened, *residence.writers], start)
                # Ranked as the search timed it: as one copy.
                job.image, job.rank = (b, dtype), self._rank(start, buffer.save.cycles, len(self.jobs))
                eviction.saves.append(self._add(job))
            self.jobs[residence.closed].after += eviction.saves
        self._dirty.discard(b)
        self._close(b)

    def _save_source(self, b: int, writer: int, instead: bool) -> int:
        """Save the source of a move into buffer `b`, as it was before any change of layout. Return the save's job."""
        problem, move = self.problem, self.jobs[writer]
        assert move.step is not None
        size, moved = problem.output(move.step).bytes, problem.steps[move.step].reads[0]
        origin, staged, k = writer, self._operands[writer][moved], move.step
        if len(staged.writers) == 1 and len(problem.users[moved]) == 2:
            converts = self.jobs[staged.writers[0]].step
            assert converts is not None
            step = problem.steps[converts]
            if problem.op(converts).kind == "convert" and len(step.reads) == len(step.writes) == 1 < len(step.uses):
                same = problem.buffers[step.reads[0]].space == problem.buffers[moved].space
                origin, k = (staged.writers[0], converts) if same else (origin, k)
        source = self._operands[origin][problem.steps[k].reads[0]]
        space = problem.spaces[problem.buffers[source.buffer].space]
        link = problem.machine.link(space.memory, DDR)
        assert link
        job = self.jobs[origin]
        if not instead:
            job = Job(None, 0, list(job.after), (*job.rank, 1), of=k)
            overwrites = [writer for writer in source.writers if origin in self.jobs[writer].after]
            origin = self._add(job)
            for later in (*overwrites, source.closed):
                self.jobs[later].after.append(origin)
        elif origin != writer:
            move.pipe, move.cycles, move.role, move.buffer, staged.void = None, 0, "deleted", b, True
        job.pipe, job.cycles = problem.pipes.index((space.core, link.pipe)), link.cycles(size)
        job.role, job.buffer, job.bytes, job.image = "save", b, size, (b, "")
        return origin
