"""Lowers a plan to its tile program."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from msgspec import structs

from autotile.ir import plan as plans
from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.expr import Expr, Load, Op, apply, rewrite
from autotile.ir.isl import Isl
from autotile.ir.kernel import Kernel
from autotile.lower.loops import TileLoops
from autotile.lower.tile_program import (
    BandProgram,
    Compute,
    For,
    Instruction,
    Outer,
    Rotate,
    Storage,
    Tile,
    TileProgram,
    Transfer,
)
from autotile.memory.program import SLOT, Action, Buffer, Move, Operation, Program, Route, Tiling
from autotile.targets.schema import DDR, Target


def lower(kernel: Kernel, target: Target, programs: Sequence[Program], plan: plans.Plan) -> TileProgram:
    """Tiles, cores, offsets and lifetimes are the plan's, right or wrong: judging them is for the checker."""
    context = Isl()
    bands = tuple(_BandLowering(context, p, band).lower() for p, band in zip(programs, plan.bands, strict=True))
    return TileProgram(kernel, target, bands, _outer(bands, range(len(bands)), 0))


def _outer(bands: Sequence[BandProgram], numbers: Sequence[int], depth: int) -> tuple[Outer | int, ...]:
    def source_loop(number: int) -> int | None:
        return bands[number].members[0].statement.nest[depth] if len(bands[number].outer) > depth else None

    body: list[Outer | int] = []
    for loop, run in itertools.groupby(numbers, source_loop):
        inside = list(run)
        if loop is None:
            body += inside
        else:
            loops = [bands[number].outer[depth] for number in inside]
            values = range(min(o.start for o in loops), max(o.start + o.extent for o in loops))
            body.append(Outer(loops[0].name, values, _outer(bands, inside, depth + 1)))
    return tuple(body)


class _BandLowering:
    def __init__(self, context: Isl, program: Program, band: plans.Band) -> None:
        self.program, self.band = program, program.band
        self.tiling: Tiling = tuple(tuple(band.tiles[loop.name]) for loop in self.band.loops)
        self.loops = TileLoops(context, program, self.tiling, band.cores)
        placed = {buffer.name: buffer for buffer in band.buffers}
        self.levels = {buffer.name: buffer.dims[0].level for buffer in program.buffers}
        self.buffers = {buffer.name: self._storage(buffer, placed[buffer.name]) for buffer in program.buffers}
        self._gathers = any(any(storage.slots) for storage in self.buffers.values())
        self._tiles: dict[tuple[int, int], Tile] = {}

    def _storage(self, buffer: Buffer, placed: plans.Buffer) -> Storage:
        stored = buffer.shape(self.tiling)
        widths, spans = iter(stored), [dim.span for dim in buffer.dims]
        shape = []
        for span in buffer.box:
            kept = bool(spans) and span == spans[0]
            shape.append(next(widths) if kept else 1)
            spans = spans[kept:]
        level = buffer.dims[0].level
        return Storage(
            buffer.name,
            buffer.tensor,
            buffer.memory,
            buffer.dtype,
            buffer.box,
            tuple(shape),
            tuple(math.prod(shape[k + 1 :]) for k in range(len(shape))),
            stored[-1],
            tuple(self._slot(span.loops, level) if span.gathered else None for span in buffer.box),
            placed.offset,
            math.prod(stored) * buffer.dtype.bits // 8,
            buffer.copies,
            placed.alloc,
            placed.erase,
        )

    def _slot(self, loops: Sequence[int], level: int) -> Affine:
        slot = ZERO
        for k in loops:
            slot = slot * self.tiling[k][level] + iterator(k)
        return slot

    def _numbered(self, value: Expr) -> Expr:
        """With the places of gathered indices written out, now that the tiles are known."""

        def rule(node: Expr) -> Expr:
            if isinstance(node, Op) and node.op == SLOT:
                return self._slot([k for arg in node.args if isinstance(arg, Affine) for k in arg.iterators], -1)
            return node

        return rewrite(value, rule) if self._gathers else value

    def _tile(self, depth: int, level: int) -> Tile:
        if (depth, level) not in self._tiles:
            self._tiles[depth, level] = self.loops.tile(depth, level)
        return self._tiles[depth, level]

    def lower(self) -> BandProgram:
        steps = self.program.steps
        depths = [self.loops.depth(step.repeats) for step in steps]
        homes: dict[str, int] = {}  # a buffer rotates in the outermost loop that uses it
        for step, depth in zip(steps, depths, strict=True):
            homes |= {name: min(depth, homes.get(name, depth)) for name in step.buffers}
        for name in self.program.zeroed:
            homes[name] = min(homes[name], self._accumulating())
        last_inside = [
            max((n for n, d in enumerate(depths) if d > depth), default=len(steps))
            for depth in range(len(self.loops.levels) + 1)
        ]

        parts: dict[tuple[int, bool], list[For | Instruction]] = defaultdict(list)
        rotated: set[str] = set()
        for number, (step, depth) in enumerate(zip(steps, depths, strict=True)):
            for name in (name for name in step.buffers if name not in rotated):
                rotated.add(name)
                home, fill = homes[name], self.program.zeroed.get(name)
                parts[home, number > last_inside[home]].append(
                    Rotate(
                        step=number,
                        tile=self._tile(home, self.levels[name]),
                        buffers=(name,),
                        performs=fill,
                        clear=bool(fill),
                    )
                )
            if isinstance(step, Move):
                parts[depth, number > last_inside[depth]].append(self._transfer(number, step, depth))
            elif isinstance(step, Operation) and step.action:
                parts[depth, number > last_inside[depth]].append(self._compute(number, step, step.action, depth))

        headers = self.loops.headers()
        body = tuple(parts[len(headers), False])
        for depth, header in reversed(list(enumerate(headers))):
            body = (*parts[depth, False], structs.replace(header, body=body), *parts[depth, True])
        band, program = self.band, self.program
        if band.recurrence:
            body = _grouped(body)
        return BandProgram(
            band.loops,
            band.outer,
            band.members,
            self.tiling,
            program.matrix,
            band.recurrence,
            self.loops.cores,
            self.buffers,
            body,
        )

    def _accumulating(self) -> int:
        """How many loops lie outside the reduction."""
        return sum(self.band.loops[k].kind != "reduced" for k, _ in self.loops.levels)

    def _transfer(self, number: int, move: Move, depth: int) -> Transfer:
        near = self.buffers[move.buffers[0]]
        far = move.region.tensor.name if move.region else move.buffers[1]
        ends = (near.memory, DDR if move.region else self.buffers[far].memory)
        box = None
        if move.region and not (move.stores and all(route.far for route in move.routes)):
            box = move.region.store if move.stores else move.region.load
        routes = tuple(
            Route(
                r.member,
                tuple(map(self._numbered, r.near)),
                tuple(map(self._numbered, r.far)),
                r.guard and self._numbered(r.guard),
            )
            for r in move.routes
        )
        lacking = [
            iterator(self.loops.first + place)
            for place, (k, _) in enumerate(self.loops.levels[:depth])
            if move.stores and self.band.loops[k].kind == "parallel" and not any(r.member.schedule[k] for r in routes)
        ]
        return Transfer(
            step=number,
            tile=self._tile(depth, self.levels[near.name]),
            buffers=move.buffers,
            performs=move.performs,
            far=far,
            in_ddr=move.region is not None,
            outward=move.stores,
            memories=ends if move.stores else (ends[1], ends[0]),
            path=move.path,
            strides=near.strides,
            box=box,
            routes=routes,
            condition=apply("eq", sum(lacking, ZERO), ZERO) if lacking else None,
            # The cube multiplies whole granules, so what lies beyond a tail must add nothing.
            pad=0 if not move.region and not move.stores else None,
            prefetch=near.copies > 1 and not move.stores and not any(near.slots),
        )

    def _compute(self, number: int, step: Operation, action: Action, depth: int) -> Compute:
        write = self._numbered(action.write)
        assert isinstance(write, Load)
        guard = action.guard and self._numbered(action.guard)
        return Compute(
            step=number,
            tile=self._tile(depth, self.levels[write.tensor]),
            buffers=step.buffers,
            performs=step.performs,
            action=structs.replace(action, write=write, value=self._numbered(action.value), guard=guard),
            granules=self.program.granules if write.tensor in self.program.zeroed else None,
        )


def _grouped(body: tuple[For | Instruction, ...]) -> tuple[For | Instruction, ...]:
    """A recurrence's operations interleave, so all its buffers rotate before the first of them."""
    if len(body) == 1 and isinstance(body[0], For):
        return (structs.replace(body[0], body=_grouped(body[0].body)),)
    return tuple(
        sorted(body, key=lambda n: 1 if isinstance(n, Compute) else 2 * (isinstance(n, Transfer) and n.outward))
    )
