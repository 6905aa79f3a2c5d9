"""A band as a tree of tasks, and the flags that order them. Every hazard gets a flag here; many are redundant."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from autotile.ir.affine import ZERO, Affine, constant
from autotile.ir.tile_program import Band, Body, For, If, Instruction, Let, Node, Pipe
from autotile.lower.accesses import Access, Accesses, contested, trips_of, vector_core_of


@dataclass(eq=False)
class Task:
    """A node of a body. Signals and waits stand between tasks, so they run even where a loop is empty."""

    node: Node
    number: float  # its place in the body
    ahead: bool  # it works for the loop's next iteration
    accesses: list[Access] = field(default_factory=list)  # only those that two pipes contend for
    tasks: list[Task] = field(default_factory=list)  # inside it, in the order of the text
    gate: Task | None = None  # between a loop's prologue and the loop, for waits that the prologue does not need
    sides: int = 1  # the vector cores that take turns at its iterations
    counter: int | None = None  # the variable that counts them
    period: int = 1  # after so many turns, its buffers are back at the same copies
    apart: set[object] = field(default_factory=set)  # tensors of which each iteration has elements to itself


@dataclass(eq=False)
class Flag:
    """Set after one task and waited for before another of the same body. It has an event id for each copy."""

    source: Pipe
    to: Pipe
    after: Task | None  # None: it is set just before its wait, on an id that such flags of these two pipes share
    before: Task
    depth: int  # of the body
    primed: bool = False  # the wait is for an earlier iteration's signal, so the flag starts out set
    copies: int = 1
    turns: tuple[Affine, Affine] = (ZERO, ZERO)  # at the signal and at the wait
    in_prologue: bool | None = None  # if it is only in a loop's prologue, or only in the loop

    @property
    def kind(self) -> object:
        """Flags of one kind and one body differ only in where they stand."""
        return (
            self.source,
            self.to,
            self.primed,
            self.copies,
            self.turns,
            self.after and self.after.ahead,
            self.before.ahead,
        )


def on_side(core: Affine | None, side: int) -> Affine | None:
    """Return a vector core's number, when it is the turn of `side`."""
    return constant(side) if core and core.terms else core


def pipe_on(pipe: Pipe, side: int) -> Pipe:
    return Pipe(name=pipe.name, vector_core=on_side(pipe.vector_core, side))


class Tasks:
    def __init__(self, band: Band) -> None:
        self.band, self._accesses = band, Accesses(band)
        everything = [access for node in band.body for access in self._accesses.of(node)]
        self._contested = contested(everything)
        self._periods: dict[int, int] = defaultdict(lambda: 1)
        for access in everything:
            for counter in access.turn.iterators:
                self._periods[counter] = math.lcm(self._periods[counter], access.copies)
        self.bodies: list[list[Flag]] = []  # the flags of each
        self.root = self._task(band, 0, False, 0, False)
        self._mark_apart(self.root, {a.place for a in self.root.accesses if a.name not in band.buffers})

    def _task(self, node: Node, number: int, ahead: bool, depth: int, repeats: bool) -> Task:
        task = Task(node, number, ahead)
        if isinstance(node, Instruction):
            task.accesses = [access for access in self._accesses.of(node) if access.place in self._contested]
        elif isinstance(node, For | If | Band):
            repeats |= isinstance(node, For) and trips_of(node) != 1
            task.tasks = [self._task(inner, n, early, depth + 1, repeats) for inner, n, early in _unskewed(node.body)]
            task.sides = self.band.vector_cores if isinstance(node, For) and vector_core_of(node) else 1
            accesses = dict.fromkeys(access for inner in task.tasks for access in inner.accesses)
            task.accesses = (
                list(accesses)
                if task.sides == 1
                else [
                    access._replace(pipe=pipe_on(access.pipe, side), vector_core=on_side(access.vector_core, side))
                    for access in accesses
                    for side in range(task.sides)
                ]
            )
            if any(inner.ahead for inner in task.tasks):
                task.gate = Task(node, number + 0.5, ahead)
            first = next(iter(node.body), None)
            first = first.body[0] if task.sides > 1 and isinstance(first, If) else first
            if isinstance(first, Let) and first.variable in self._periods and not isinstance(node, Band):
                task.counter, task.period = first.variable, self._periods[first.variable]
            self.bodies.append(_across_phases(list(_hazards(task.tasks, depth, repeats))))
        return task

    def _mark_apart(self, task: Task, tensors: set[object]) -> None:
        """Tiles of a parallel loop could as well run on different cores, so they share no elements in DDR."""
        used = [tensors.intersection(access.place for access in inner.accesses) for inner in task.tasks]
        for inner, names in zip(task.tasks, used, strict=True):
            node = inner.node
            if isinstance(node, For) and not (node.tiles and self.band.loops[node.tiles[0]].kind == "parallel"):
                continue
            if alone := {name for name in names if sum(name in others for others in used) == 1}:
                inner.apart = alone if isinstance(node, For) else set()
                self._mark_apart(inner, alone)


def _unskewed(body: Body) -> Iterator[tuple[Node, int, bool]]:
    """Yield each node with its number and whether it runs ahead. A prologue is part of the loop that follows it."""
    for number, node in enumerate(body):
        if isinstance(node, If) and node.phase == "ahead":
            yield from ((inner, n - len(node.body), True) for inner, n, _ in _unskewed(node.body))
        elif not (isinstance(node, If) and node.phase):
            yield node, number, False


def _hazards(tasks: Sequence[Task], depth: int, repeats: bool) -> Iterator[Flag]:
    """Yield a flag to each access from the last write of its bytes and, if it writes, from the reads since then.

    A second pass through the body finds the hazards between iterations. Those within one task are its own affair.
    """
    recent: dict[object, dict[tuple[Pipe, bool], tuple[Task, Affine]]] = defaultdict(dict)
    for task in sorted(tasks, key=lambda task: task.number) * (2 if repeats else 1):
        early = {access for inner in task.tasks if inner.ahead for access in inner.accesses}
        for access in task.accesses:
            before = task.gate if task.gate and access not in early else task
            for (pipe, wrote), (earlier, turn) in recent[access.place, access.vector_core].items():
                if pipe != access.pipe and earlier is not task and (wrote or access.writes):
                    primed = earlier.number > task.number
                    yield Flag(pipe, access.pipe, earlier, before, depth, primed, access.copies, (turn, access.turn))
        for access in task.accesses:
            if access.writes:
                recent[access.place, access.vector_core].clear()
        for access in task.accesses:
            recent[access.place, access.vector_core][access.pipe, access.writes] = task, access.turn


def _across_phases(flags: list[Flag]) -> list[Flag]:
    """Where work that runs ahead shares bytes with the rest, signals and waits would not pair up. Handshakes do."""
    across = [flag for flag in flags if flag.copies == 1 and flag.after and flag.after.ahead != flag.before.ahead]
    distinct = {(flag.source, flag.to, flag.before): flag for flag in across}
    others = _strongest(flag for flag in flags if flag not in across)
    return [*others, *(each for flag in distinct.values() for each in handshake(flag))]


def handshake(flag: Flag) -> Sequence[Flag]:
    """Return a signal each way just before the flag's wait. The answer makes their ids safe to use again at once."""
    a, b = sorted(
        (flag.source, flag.to), key=lambda pipe: (pipe.vector_core is None, pipe.name, repr(pipe.vector_core))
    )
    places = (True, False) if flag.before.ahead else (None,)  # it may be needed in only one of the two
    ways = ((a, b), (b, a))
    return [Flag(*ends, None, flag.before, flag.depth, in_prologue=place) for place in places for ends in ways]


def _strongest(flags: Iterator[Flag]) -> list[Flag]:
    """Return the flags without those for which another of their kind is set no sooner and waited for no later."""
    kept = []
    latest: dict[object, float] = {}
    for flag in sorted(flags, key=lambda flag: (flag.before.number, -signal_place(flag))):
        if signal_place(flag) > latest.get(flag.kind, -math.inf):
            latest[flag.kind] = signal_place(flag)
            kept.append(flag)
    return kept


def signal_place(flag: Flag) -> float:
    return flag.after.number if flag.after else flag.before.number
