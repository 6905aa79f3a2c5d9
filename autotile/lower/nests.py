"""Where each step and each buffer of a band lies among its loops.

All steps share one nest of tile loops. An epilogue, and each stage of a mixed band, branches off into its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from autotile.lower.loops import Header, TileLoops
from autotile.program.program import Move, Operation, Program, Step, TileLoop


class Mark(Struct, frozen=True):
    """A step; or before it, a buffer that moves on to its next copy (rotate) or to another of its tiles (select)."""

    kind: Literal["rotate", "select", "load", "compute", "store"]
    step: int
    buffer: str = ""


class Around(Struct, frozen=True):
    """A tile loop and what lies in it."""

    header: Header
    body: Outline
    branch: bool


Outline = tuple[Around | Mark, ...]


def outline(program: Program, loops: TileLoops) -> Outline:
    steps, nests = program.steps, _Nests(program, loops)
    homes = nests.homes({n: crossed[0] for n, step in enumerate(steps) if (crossed := _crossed(step, loops))})
    for number, step in enumerate(steps):
        for name in (name for name in step.buffers if name in homes):
            nest, home = homes.pop(name)
            nest.add(number, home, Mark("rotate", number, name))
        nest, depth = nests.places[number]
        if crossed := _crossed(step, loops):  # a hoisted load fills all its tiles in a nest of its own
            home = loops.levels.index(crossed[0])
            packing = loops.branch(home, [pair for pair in crossed if pair in step.around]).headers(home)
            select = (Mark("select", number, step.buffers[0]),) if packing else ()
            nest.add(-1, home, *_nested(packing, (*select, Mark("load", number))))
            nest.add(number, depth, *select)
        elif isinstance(step, Move):
            nest.add(number, depth, Mark("store" if step.stores else "load", number))
        elif isinstance(step, Operation) and step.action:
            nest.add(number, depth, Mark("compute", number))
        nests.close(number)
    body = nests.main.body()
    return _grouped(body) if program.band.recurrence else body


def _crossed(step: Step, loops: TileLoops) -> list[TileLoop]:
    hoisted = step.hoisted if isinstance(step, Move) else ()
    return [pair for pair in loops.levels if pair in hoisted and pair not in loops.jobs]


def _grouped(body: Outline) -> Outline:
    """A recurrence's operations interleave, so all its loads come before the first of them, and its stores after."""
    if len(body) == 1 and isinstance(body[0], Around):
        return (Around(body[0].header, _grouped(body[0].body), body[0].branch),)
    places = {"compute": 1, "store": 2}
    return tuple(sorted(body, key=lambda node: places.get(node.kind, 0) if isinstance(node, Mark) else 0))


class _Nest:
    """Each step goes before or after the loop that lies next inside its own."""

    def __init__(self, loops: TileLoops, start: int, depths: Mapping[int, int]) -> None:
        """Its own loops begin at the depth `start`. `depths` are by step."""
        self.loops, self.start, self.last = loops, start, max(depths)
        self._last_inside = [
            max((n for n, deep in depths.items() if deep > depth), default=self.last)
            for depth in range(len(loops.levels) + 1)
        ]
        self._parts: dict[tuple[int, bool], list[Around | Mark]] = defaultdict(list)

    def add(self, step: int, depth: int, *nodes: Around | Mark) -> None:
        self._parts[depth, step > self._last_inside[depth]] += nodes

    def body(self, branch: bool = False) -> Outline:
        parts, body = self._parts, tuple(self._parts[len(self.loops.levels), False])
        for depth, header in reversed(list(enumerate(self.loops.headers(self.start), self.start))):
            body = (*parts[depth, False], Around(header, body, branch), *parts[depth, True])
        return body


class _Nests:
    def __init__(self, program: Program, loops: TileLoops) -> None:
        self.program = program
        self.depths = [
            loops.depth(step.around.union(step.hoisted) if isinstance(step, Move) else step.around)
            for step in program.steps
        ]
        self.main = _Nest(loops, 0, dict(enumerate(self.depths)))
        self.places = [(self.main, depth) for depth in self.depths]
        finer = [pair for pair in loops.counts if pair not in loops.levels]
        branches: dict[tuple[int | None, int], dict[int, list[TileLoop]]] = defaultdict(dict)
        for number, step in enumerate(program.steps):
            if inner := [pair for pair in finer if pair in step.around]:
                order = program.band.order if step.stage is None else program.stages[step.stage].loops
                branches[step.stage, self.depths[number]][number] = sorted(inner, key=lambda p: order.index(p[0]))
        for (_, start), steps in branches.items():
            depths = {number: start + len(inner) for number, inner in steps.items()}
            nest = _Nest(loops.branch(start, sorted(steps.values(), key=len)[-1]), start, depths)
            for number, depth in depths.items():
                self.places[number] = nest, depth

    def close(self, step: int) -> None:
        """A branch joins the main nest after its last step."""
        nest, _ = self.places[step]
        if nest is not self.main and step == nest.last:
            self.main.add(step, nest.start, *nest.body(branch=True))

    def homes(self, hoisted: Mapping[int, TileLoop]) -> dict[str, tuple[_Nest, int]]:
        """A buffer rotates in the outermost loop that uses it. `hoisted` has the outermost that a load leaves."""
        program, loops = self.program, self.main.loops
        outside = loops.depth([pair for pair in loops.levels if program.band.loops[pair[0]].kind != "reduced"])
        homes = {} if program.stages else dict.fromkeys(program.zeroed, (self.main, outside))
        for number, step in enumerate(program.steps):
            nest, depth = (self.main, loops.levels.index(hoisted[number])) if number in hoisted else self.places[number]
            for name in step.buffers:
                other, known = homes.get(name, (nest, depth))
                if other is nest:
                    homes[name] = nest, min(depth, known)
                else:
                    shared = (
                        at if where is self.main else where.start for where, at in ((nest, depth), (other, known))
                    )
                    homes[name] = self.main, min(shared)
        return homes


def _nested(headers: Sequence[Header], body: Outline) -> Outline:
    for header in reversed(headers):
        body = (Around(header, body, True),)
    return body
