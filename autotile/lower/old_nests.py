"""Where each step and each buffer of a band lies among its loops.

All steps share one nest of tile loops. An epilogue, and each stage of a mixed band, branches off into its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import structs

from autotile.lower.old_loops import TileLoops
from autotile.lower.tile_program import For, Instruction
from autotile.program.program import Move, Program, TileLoop

Body = tuple[For | Instruction, ...]


class Nest:
    """Each step goes before or after the loop that lies next inside its own."""

    def __init__(self, loops: TileLoops, start: int, depths: Mapping[int, int]) -> None:
        """Its own loops begin at the depth `start`. `depths` are by step."""
        self.loops, self.start, self.last = loops, start, max(depths)
        self._last_inside = [
            max((n for n, own in depths.items() if own > depth), default=self.last)
            for depth in range(len(loops.levels) + 1)
        ]
        self._parts: dict[tuple[int, bool], list[For | Instruction]] = defaultdict(list)

    def add(self, step: int, depth: int, *nodes: For | Instruction) -> None:
        self._parts[depth, step > self._last_inside[depth]] += nodes

    def body(self, branch: bool = False) -> Body:
        parts, body = self._parts, tuple(self._parts[len(self.loops.levels), False])
        for depth, header in reversed(list(enumerate(self.loops.headers(self.start), self.start))):
            body = (*parts[depth, False], structs.replace(header, body=body, branch=branch), *parts[depth, True])
        return body


class Nests:
    def __init__(self, program: Program, loops: TileLoops) -> None:
        self.program = program
        self.depths = [
            loops.depth(step.around.union(step.hoisted) if isinstance(step, Move) else step.around)
            for step in program.steps
        ]
        self.main = Nest(loops, 0, dict(enumerate(self.depths)))
        self.places = [(self.main, depth) for depth in self.depths]
        finer = [pair for pair in loops.counts if pair not in loops.levels]
        branches: dict[tuple[int | None, int], dict[int, list[TileLoop]]] = defaultdict(dict)
        for number, step in enumerate(program.steps):
            if own := [pair for pair in finer if pair in step.around]:
                order = program.band.order if step.stage is None else program.stages[step.stage].loops
                branches[step.stage, self.depths[number]][number] = sorted(own, key=lambda p: order.index(p[0]))
        for (_, start), steps in branches.items():
            depths = {number: start + len(own) for number, own in steps.items()}
            nest = Nest(loops.branch(start, sorted(steps.values(), key=len)[-1]), start, depths)
            for number, depth in depths.items():
                self.places[number] = nest, depth

    def close(self, step: int) -> None:
        """A branch joins the main nest after its last step."""
        nest, _ = self.places[step]
        if nest is not self.main and step == nest.last:
            self.main.add(step, nest.start, *nest.body(branch=True))

    def homes(self, hoisted: Mapping[int, TileLoop]) -> dict[str, tuple[Nest, int]]:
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
                        own if where is self.main else where.start for where, own in ((nest, depth), (other, known))
                    )
                    homes[name] = self.main, min(shared)
        return homes


def nested(headers: Sequence[For], body: Body) -> Body:
    for header in reversed(headers):
        body = (structs.replace(header, body=body, branch=True),)
    return body
