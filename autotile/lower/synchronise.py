"""Puts in the signals and waits that order the pipes of a core, and a cube and its vector cores.

Every hazard first gets a flag (`flags`), and the redundant ones go (`redundancy`). If the rest need more event ids
than the chip has, neighbours merge, and failing that they share one id.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from msgspec import structs

from autotile.errors import InputError
from autotile.ir.affine import Affine, constant
from autotile.ir.expr import literal
from autotile.ir.tile_program import Band, Body, For, If, Let, Node, Pipe, Signal, TileProgram, Wait
from autotile.lower.accesses import each_band, substituted, trips_of
from autotile.lower.flags import Flag, Task, Tasks, handshake, pipe_on, signal_place
from autotile.lower.pipeline import first_iteration
from autotile.lower.redundancy import necessary
from autotile.targets.schema import Target

Pool = tuple[Pipe, Pipe]  # event ids are counted for each pair of pipes. Between cores the pipes' names are empty


def synchronise(program: TileProgram, target: Target) -> TileProgram:
    """Return a pipelined program with its signals and waits."""
    return each_band(program, lambda band: _Synchroniser(band, target).synchronised())


class _Synchroniser:
    def __init__(self, band: Band, target: Target) -> None:
        self.band, self.target, self.sides = band, target, max(band.vector_cores, 1)
        tasks = Tasks(band)
        self.root = tasks.root
        self.body_of = {flag.before: number for number, flags in enumerate(tasks.bodies) for flag in flags}
        self.flags = necessary(self.root, [flag for flags in tasks.bodies for flag in flags], self.sides)
        if self._crowded():
            while crowded := self._crowded():
                self._relieve(*crowded)
            self.flags = necessary(self.root, self.flags, self.sides)
        self.events = self._numbered()[0]
        self.waits: dict[Task | None, list[Flag]] = defaultdict(list)
        self.signals: dict[Task | None, list[Flag]] = defaultdict(list)
        for flag in self.flags:
            self.waits[flag.before].append(flag)
            self.signals[flag.after].append(flag)

    def _ends(self, flag: Flag) -> list[tuple[Pipe, Pipe]]:
        """Return the flag's two pipes, once for each vector core that it serves."""
        return list(dict.fromkeys((pipe_on(flag.source, side), pipe_on(flag.to, side)) for side in range(self.sides)))

    def _pools(self, flag: Flag) -> list[Pool]:
        return [
            (a, b) if a.vector_core == b.vector_core else (structs.replace(a, name=""), structs.replace(b, name=""))
            for a, b in self._ends(flag)
        ]

    def _numbered(self) -> tuple[dict[Flag, int], Counter[Pool]]:
        """Return each flag's first event id, and how many ids each pool then uses."""
        events: dict[Flag, int] = {}
        shared: dict[tuple[str, str, Pool], int] = {}
        used: Counter[Pool] = Counter()
        for flag in sorted(self.flags, key=lambda flag: -len(self._ends(flag))):
            pools = self._pools(flag)
            keys = [] if flag.after else [(flag.source.name, flag.to.name, pool) for pool in pools]
            events[flag] = shared[keys[0]] if keys and keys[0] in shared else max(used[pool] for pool in pools)
            shared |= dict.fromkeys(keys, events[flag])
            used |= dict.fromkeys(pools, events[flag] + flag.copies)
        return events, used

    def _crowded(self) -> tuple[Pool, int] | None:
        """Return a pool that uses more ids than the chip has, and how many more."""
        for pool, count in self._numbered()[1].items():
            limit = self.target.cube.cross_events if self.target.cube and not pool[0].name else self.target.events
            if count > limit:
                return pool, count - limit
        return None

    def _relieve(self, pool: Pool, excess: int) -> None:
        """Free ids of a pool at the least cost in overlap: merge the closest flags, or else share the outermost."""
        flags = [flag for flag in self.flags if flag.after and pool in self._pools(flag)]
        if not flags:
            raise InputError(
                f"band {self.band.number} needs more than the target's cube.cross_events", self.target.name
            )
        alike = defaultdict(list)
        for flag in sorted(flags, key=lambda flag: flag.before.number):
            alike[self.body_of[flag.before], flag.kind].append(flag)
        pairs = [pair for group in alike.values() for pair in pairwise(group) if _can_merge(*pair)]
        gone: set[Flag] = set()
        added: list[Flag] = []
        for first, second in sorted(pairs, key=lambda pair: pair[1].before.number - pair[0].before.number):
            if excess > 0 and gone.isdisjoint((first, second)):
                gone |= {first, second}
                added.append(replace(first, after=max(first, second, key=signal_place).after))
                excess -= first.copies
        for flag in [] if pairs else sorted(flags, key=lambda flag: (flag.depth, flag.primed, flag.copies)):
            if excess > 0:
                gone.add(flag)
                added += handshake(flag)
                excess -= flag.copies
        self.flags = [*(flag for flag in self.flags if flag not in gone), *added]

    def synchronised(self) -> Band:
        primed = [
            (source, to, constant(self.events[flag] + copy))
            for flag in self.flags
            if flag.primed
            for source, to in self._ends(flag)
            for copy in range(flag.copies)
        ]
        drain = [Wait(source=source, to=to, event=event) for source, to, event in primed]
        unspent = dict.fromkeys(drain)
        body = tuple(_without_first_waits(self._body(self.band.body, iter(self.root.tasks)), unspent, {}))
        prime = [Signal(source=wait.source, to=wait.to, event=wait.event) for wait in unspent]
        return structs.replace(self.band, body=(*prime, *body, *drain))

    def _body(self, body: Body, tasks: Iterator[Task], in_prologue: bool = False) -> Body:
        """Return the body with its signals and waits. Each of its nodes takes the next of the tasks."""
        written: list[Node] = []
        prologue = None
        for node in body:
            if isinstance(node, If) and node.phase == "prologue":
                prologue = node
            elif isinstance(node, If) and node.phase == "ahead":
                written.append(structs.replace(node, body=self._body(node.body, tasks)))
            else:
                task = next(tasks)
                written += [*self._waits(task, in_prologue), *self._with_signals(task, prologue)]
                prologue = None
        return tuple(written)

    def _waits(self, task: Task | None, in_prologue: bool = False) -> Iterator[Node]:
        for flag in (flag for flag in self.waits[task] if flag.in_prologue in (None, in_prologue)):
            event = self._event(flag, flag.turns[1])
            if not flag.after:
                yield Signal(source=flag.source, to=flag.to, event=event)
            yield Wait(source=flag.source, to=flag.to, event=event)

    def _with_signals(self, task: Task, prologue: If | None) -> Iterator[Node]:
        node = task.node
        if prologue and isinstance(node, For):
            ahead = next(inner for inner in node.body if isinstance(inner, If) and inner.phase == "ahead")
            early = self._body(ahead.body, (inner for inner in task.tasks if inner.ahead), in_prologue=True)
            yield structs.replace(prologue, body=first_iteration(node, early))
            yield from self._waits(task.gate)
        yield (
            structs.replace(node, body=self._body(node.body, iter(task.tasks))) if isinstance(node, For | If) else node
        )
        for flag in self.signals[task]:
            yield Signal(source=flag.source, to=flag.to, event=self._event(flag, flag.turns[0]))

    def _event(self, flag: Flag, turn: Affine) -> Affine:
        return turn % flag.copies + self.events[flag]


def _can_merge(first: Flag, second: Flag) -> bool:
    """Return whether the later signal of the two still comes before the earlier wait."""
    last = max(signal_place(first), signal_place(second))
    return first.primed or last < first.before.number


def _without_first_waits(body: Body, primed: dict[Wait, None], counters: dict[int, Affine]) -> Iterator[Node]:
    """Yield the body without the waits, in a prologue that runs just once, that would only take back a priming signal.

    Those flags are taken out of `primed`.
    """
    for node in body:
        if isinstance(node, Let) and isinstance(node.value, Affine):
            counters[node.variable] = substituted(node.value, counters)
        if isinstance(node, Wait) and (wait := substituted(node, counters)) in primed:
            del primed[wait]
        elif (isinstance(node, If) and node.condition == literal(True)) or (
            isinstance(node, For) and trips_of(node) == 1
        ):
            yield structs.replace(node, body=tuple(_without_first_waits(node.body, primed, counters)))
        else:
            yield node
