"""Proves that a program's signals and waits order every hazard between pipes, and that none of them can hang.

It runs each band on abstract states, until no new one turns up. A state has the flags that are set, the remainders of
the variables that pick copies, event ids and vector cores, and for each pipe the accesses that may be unfinished when
it starts its next instruction. A condition goes both ways, and a loop runs any number of times unless it is short, so
the proof holds for every core and for any ragged data, and its cost does not grow with the sizes.

It leaves to the order rules that the tiles of a parallel loop, and the pieces of two vector cores, share no elements.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from autotile.check.turns import operands, turn_faults
from autotile.errors import TooHard
from autotile.ir.affine import Affine, Floor, iterator
from autotile.ir.expr import Const, Expr, Op
from autotile.ir.tile_program import (
    Band,
    Barrier,
    Body,
    For,
    If,
    Instruction,
    Let,
    Node,
    Pipe,
    Signal,
    TileProgram,
    Wait,
    nodes,
)
from autotile.targets.schema import Target

MAX_STEPS = 2_000_000  # for one band: the nodes visited, counted once for each state

Queue = tuple[str, int | None]  # a pipe's name and its vector core
Known = frozenset[tuple[int | Affine, int]]  # variables' remainders, and whether some loops' tests are positive
State = tuple[Known, frozenset[object]]  # and the flags that are set
Pending = dict[object, int]  # for each pipe and each flag that is set, a bit for each access that may be unfinished
States = dict[State, Pending]


class _Access(NamedTuple):
    queue: Queue
    space: object  # a memory and its vector core, a tensor in DDR, or a flag
    start: int
    stop: int
    writes: bool
    pieces: object = None  # the loop at which its vector core took turns with another


_Running = dict[int, tuple[Band, bool]]  # by number, each with whether a core that goes on has drained its own pipes


class SyncRules:
    """Each rule raises TooHard if it cannot judge a band."""

    def __init__(self, program: TileProgram, target: Target) -> None:
        self.program, self.target = program, target

    @cached_property
    def _proofs(self) -> list[_Proof]:
        return [_Proof(band, self.target) for band in self.program.bands]

    def hazards(self) -> Iterator[str]:
        """Yield the accesses that may race, and the reads that do not find the data that they name."""
        unfenced: dict[str, None] = {}
        _last_bands(self.program.body, {}, unfenced)
        yield from unfenced
        for band, proof in zip(self.program.bands, self._proofs, strict=True):
            yield from (f"band {band.number}: {fault}" for fault in (*turn_faults(band), *proof.races(flags=False)))

    def deadlocks(self) -> Iterator[str]:
        """Yield the waits that may hang, and the flags that are set twice, left set, or beyond the chip's ids."""
        for band, proof in zip(self.program.bands, self._proofs, strict=True):
            yield from (f"band {band.number}: {fault}" for fault in (*proof.misuses, *proof.races(flags=True)))


def _last_bands(body: Body, running: _Running, faults: dict[str, None]) -> _Running:
    """Return the bands that may still run after the body. Note each band that starts while it must not."""
    for node in body:
        if isinstance(node, Band):
            clashing = (n for n, (other, drained) in running.items() if not drained or _share_data(node, other))
            faults |= {f"no barrier separates band {node.number} from band {other}": None for other in clashing}
            running = running | {node.number: (node, False)}
        elif isinstance(node, Barrier):
            running = {number: (band, True) for number, (band, _) in running.items() if node.local}
        elif isinstance(node, For | If):
            for _ in range(2 if isinstance(node, For) else 1):
                running = running | _last_bands(node.body, running, faults)
    return running


def _share_data(band: Band, other: Band) -> bool:
    """Whether one writes a tensor that the other uses, or both have rings, which lie in the same bytes."""
    pairs = ((a.statement, b.statement) for a in band.members for b in other.members)
    shared = (a.write.tensor in b.tensors or b.write.tensor in a.tensors for a, b in pairs)
    return bool(band.ring_bytes and other.ring_bytes) or any(shared)


class _Proof:
    def __init__(self, band: Band, target: Target) -> None:
        self.band, self.target, self.steps = band, target, 0
        self.misuses: dict[str, None] = {}
        self.bits: dict[_Access, int] = {}
        self.labels: dict[_Access, str] = {}
        self.unfinished: dict[_Access, int] = defaultdict(int)  # all that may be, when it starts
        self.flags_to: dict[Queue, set[str]] = defaultdict(set)  # those that only this pipe waits for
        self.heads: dict[object, States] = defaultdict(dict)
        everything = [node for node, _ in nodes(band.body)]
        self.tests = {test for node in everything if isinstance(node, For) for test in _tests(node)}
        self.periods: dict[int, int] = defaultdict(lambda: 1)
        choices = {choice for node in everything for choice in self._choices(node)}
        for choice in choices:
            for k in choice.iterators:
                self.periods[k] = math.lcm(self.periods[k], _period(choice))
        if not all(map(self._repeats, choices)):
            raise TooHard(f"band {band.number} has an event id or a vector core that does not repeat")
        self.private = self._private_tensors()
        pipes = {pipe for node in everything for pipe in _pipes(node)}
        sides = range(max(band.vector_cores, 1))
        start: Pending = {(pipe.name, side if pipe.vector_core else None): 0 for pipe in pipes for side in sides}
        for _, flags in self._run(band.body, {(frozenset(), frozenset()): start}, (), None):
            self.misuses |= {f"{flag} is left set": None for flag in sorted(map(str, flags))}

    def races(self, flags: bool) -> Iterator[str]:
        spaces = defaultdict(list)
        for access in self.bits:
            spaces[access.space].append(access)
        for later, unfinished in self.unfinished.items():
            for earlier in spaces[later.space] if isinstance(later.space, str) == flags else ():
                overlap = earlier.start < later.stop and later.start < earlier.stop and (earlier.writes or later.writes)
                apart = later.pieces and later.pieces == earlier.pieces and later.queue[1] != earlier.queue[1]
                if overlap and not apart and unfinished & self.bits[earlier]:
                    yield f"{self.labels[later]} may start before {self.labels[earlier]} is done"

    def _choices(self, node: Node) -> list[Affine]:
        """Return the expressions by which a node picks its vector cores, its copies and its event id."""
        found = [pipe.vector_core for pipe in _pipes(node)]
        if isinstance(node, Signal | Wait):
            found.append(node.event)
        for view in node.views if isinstance(node, Instruction) else ():
            if buffer := self.band.buffers.get(view.buffer):
                found += [view.vector_core, view.turn % buffer.copies]
        return [choice for choice in found if choice]

    def _repeats(self, value: Affine) -> bool:
        """Return whether the remainders of its variables are enough to tell the value."""
        same = {k: iterator(k) for k in value.iterators}
        return all(k in self.periods and value.substitute(same | {k: same[k] + self.periods[k]}) == value for k in same)

    def _private_tensors(self) -> dict[int, set[object]]:
        """Return, by the id of a loop, the tensors that only it uses, if it and all loops around it are parallel."""
        loops: dict[str, list[For]] = {}
        for node, around in self.band.instructions():
            tiled = (outer for outer in around if isinstance(outer, For))
            parallel = list(
                itertools.takewhile(lambda f: f.tiles and self.band.loops[f.tiles[0]].kind == "parallel", tiled)
            )
            for name in operands(node).keys() - self.band.buffers.keys():
                loops[name] = [loop for loop in loops.get(name, parallel) if any(loop is other for other in parallel)]
        private: dict[int, set[object]] = defaultdict(set)
        for name, loop in ((name, loop) for name, around in loops.items() for loop in around):
            private[id(loop)].add((name,))
        return private

    def _run(self, body: Body, states: States, path: tuple[int, ...], pieces: object) -> States:
        for number, node in enumerate(body):
            self.steps += len(states)
            if self.steps > MAX_STEPS:
                raise TooHard(f"the waits of band {self.band.number} take over {MAX_STEPS:,} steps to follow")
            if not states:
                break
            if isinstance(node, Let):
                states = self._assign(states, node.variable, node.value)
            elif isinstance(node, If):
                taken, skipped = self._branch(states, node.condition)
                states = _union([*skipped.items(), *self._run(node.body, taken, (*path, number), pieces).items()])
            elif isinstance(node, For):
                states = self._loop(node, states, (*path, number), pieces)
            elif isinstance(node, Instruction | Signal | Wait):
                states = self._settled(states, {k for choice in self._choices(node) for k in choice.iterators})
                states = _union(self._step(node, state, pending, pieces) for state, pending in states.items())
        return states

    def _loop(self, loop: For, states: States, path: tuple[int, ...], pieces: object) -> States:
        (length, further), variable = _tests(loop), loop.variable
        inside = [node for node, _ in nodes(loop.body)]
        if any(variable in p.vector_core.iterators for node in inside for p in _pipes(node) if p.vector_core):
            pieces = min(node.step for node in inside if isinstance(node, Instruction)) + 1
        short = not length.terms and length.const <= 2 * self.periods.get(variable, 1)
        states, finished = self._test(states, length)
        states, done = self._assign(_forget(states, lambda key: key == length), variable, loop.start), [finished]
        for trip in itertools.count():
            if short:
                states = _changed(states, lambda known, n=trip: known | {further: n + 1 < length.const})  # type: ignore[misc]
            else:
                states = _news(self.heads[path], states)
            if not states:
                break
            others = ~sum(bit for access, bit in self.bits.items() if access.space in self.private[id(loop)])
            states = {state: {at: bits & others for at, bits in pending.items()} for state, pending in states.items()}
            states, finished = self._test(self._run(loop.body, states, (*path, trip if short else 0), pieces), further)
            states = self._assign(states, variable, iterator(variable) + 1)
            done.append(finished)
        local = {variable, *(node.variable for node in inside if isinstance(node, Let))}
        states = _union(item for finished in done for item in finished.items())
        return _forget(states, lambda key: key == length or _mentions(key, local))

    def _assign(self, states: States, variable: int, value: Expr) -> States:
        """Only constants and counting are followed. After anything else the variable may hold any value."""
        followed = variable in self.periods and isinstance(value, Affine) and value.terms in ((), ((variable, 1),))

        def change(known: dict[Any, int]) -> dict[Any, int]:
            kept = {key: fact for key, fact in known.items() if not _mentions(key, {variable})}
            if followed and isinstance(value, Affine) and value.iterators <= known.keys():
                kept[variable] = value.evaluate(known) % self.periods[variable]
            return kept

        return _changed(states, change)

    def _settled(self, states: States, unknowns: Iterable[int | Affine]) -> States:
        """Return a state for each remainder of these variables, or each outcome of these tests, that is still open."""
        for key in unknowns:
            count = self.periods[key] if isinstance(key, int) else 2
            states = _union(
                ((known | {(key, value)}, flags), pending)
                for (known, flags), pending in states.items()
                for value in ([dict(known)[key]] if key in dict(known) else range(count))
            )
        return states

    def _test(self, states: States, test: Affine) -> tuple[States, States]:
        """Return the states in which the test is positive, and the others. They remember which it was."""
        if not test.terms:
            return (states, {}) if test.const > 0 else ({}, states)
        return _split(self._settled(states, [test]), lambda known: bool(known[test]))

    def _branch(self, states: States, condition: Expr) -> tuple[States, States]:
        match condition:
            case Const(value, _):
                return (states, {}) if value else ({}, states)
            case Op("lt", (Affine() as low, Affine() as high), _) if high - low in self.tests:
                return self._test(states, high - low)
            case Op("eq", (Affine() as a, Affine() as b), _) if self._repeats(a - b):
                return _split(self._settled(states, (a - b).iterators), lambda known: not (a - b).evaluate(known))
        return states, states

    def _step(
        self, node: Instruction | Signal | Wait, state: State, pending: Pending, pieces: object
    ) -> tuple[State, Pending]:
        known, flags = state
        values: dict[Any, int] = dict(known)
        queues = [(p.name, int(p.vector_core.evaluate(values)) if p.vector_core else None) for p in _pipes(node)]
        if isinstance(node, Instruction):
            return state, self._start(self._accesses(node, queues[0], values, pieces), queues[0], pending)
        (source, to), event = queues, int(node.event.evaluate(values))
        crosses = source[1] != to[1]  # between cores, all pipes draw on the same ids
        flag = "event {} from {} to {}".format(event, *(_name(("core", q[1]) if crosses else q) for q in queues))
        if not 0 <= event < (self.target.cube.cross_events if crosses and self.target.cube else self.target.events):
            self.misuses[f"the target has no {flag}"] = None
        if not crosses:
            self.flags_to[to].add(flag)
        if (flag in flags) == isinstance(node, Signal):
            self.misuses[f"{flag} is set twice" if flag in flags else f"the wait for {flag} may hang"] = None
        elif isinstance(node, Signal):
            pending = self._start([(_Access(source, flag, 0, 1, False), f"the signal of {flag}")], source, pending)
            return (known, flags | {flag}), pending | {flag: pending[source]}
        else:
            pending = dict(pending)
            pending[to] &= pending.pop(flag)
            for other in flags & self.flags_to[to] - {flag}:  # or a join of two states would bring finished work back
                pending[other] &= pending[to]
            cleared = _Access(to, flag, 0, 1, True), "the wait for its previous signal"
            return (known, flags - {flag}), self._start([cleared], to, pending)
        return state, pending

    def _accesses(
        self, node: Instruction, queue: Queue, values: Mapping[int, int], pieces: object
    ) -> Iterator[tuple[_Access, str]]:
        for name, (_, writes) in operands(node).items():
            space: object = (name,)
            start, size = 0, 1
            if (buffer := self.band.buffers.get(name)) and (view := node.view(name)):
                space, size = (buffer.memory, view.vector_core and view.vector_core.evaluate(values)), buffer.bytes
                start = buffer.offset + (view.turn % buffer.copies).evaluate(values) * size
            access = _Access(queue, space, start, start + size, writes, None if queue[1] is None else pieces)
            yield access, f"the {'write' if writes else 'read'} of {name} on {_name(queue)} (step {node.step})"

    def _start(self, accesses: Iterable[tuple[_Access, str]], queue: Queue, pending: Pending) -> Pending:
        """Note what may be unfinished at these accesses. They are unfinished in turn, for all but their own pipe."""
        started = 0
        for access, label in accesses:
            started |= self.bits.setdefault(access, 1 << len(self.bits))
            self.labels.setdefault(access, label)
            self.unfinished[access] |= pending[queue]
        return {holder: bits if holder == queue else bits | started for holder, bits in pending.items()}


def _pipes(node: Node) -> tuple[Pipe, ...]:
    if isinstance(node, Signal | Wait):
        return node.source, node.to
    return (node.pipe,) if isinstance(node, Instruction) else ()


def _name(queue: Queue) -> str:
    return queue[0] if queue[1] is None else f"vector[{queue[1]}].{queue[0]}"


def _tests(loop: For) -> tuple[Affine, Affine]:
    """Return what is positive if the loop runs at all, and what is if it runs again."""
    return loop.stop - loop.start, loop.stop - iterator(loop.variable) - 1


def _period(value: Affine) -> int:
    return math.lcm(*(atom.divisor * _period(atom.dividend) for atom, _ in value.terms if isinstance(atom, Floor)))


def _mentions(key: int | Affine, variables: set[int]) -> bool:
    return key in variables if isinstance(key, int) else not variables.isdisjoint(key.iterators)


def _union(items: Iterable[tuple[State, Pending]]) -> States:
    states: States = {}
    for state, pending in items:
        other = states.get(state)
        states[state] = {holder: bits | other[holder] for holder, bits in pending.items()} if other else pending
    return states


def _news(seen: States, states: States) -> States:
    """Add the states to those seen at a loop's head, and return those that this changes."""
    joined = _union([*states.items(), *((state, seen[state]) for state in states if state in seen)])
    news = {state: pending for state, pending in joined.items() if seen.get(state) != pending}
    seen |= news
    return news


def _changed(states: States, change: Callable[[dict[Any, int]], dict[Any, int]]) -> States:
    return _union(((frozenset(change(dict(known)).items()), flags), p) for (known, flags), p in states.items())


def _forget(states: States, stale: Callable[[int | Affine], bool]) -> States:
    return _changed(states, lambda known: {key: fact for key, fact in known.items() if not stale(key)})


def _split(states: States, holds: Callable[[dict[Any, int]], bool]) -> tuple[States, States]:
    taken = {state: pending for state, pending in states.items() if holds(dict(state[0]))}
    return taken, {state: pending for state, pending in states.items() if state not in taken}
