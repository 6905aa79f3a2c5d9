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
from autotile.lower.descriptors import Layout
from autotile.lower.loops import TileLoops
from autotile.lower.padding import padding
from autotile.lower.tile_program import (
    BandProgram,
    Compute,
    For,
    Instruction,
    Outer,
    Rotate,
    Select,
    Storage,
    Tile,
    TileProgram,
    Transfer,
)
from autotile.memory.program import SLOT, Action, Buffer, Move, Operation, Point, Program, Route, TileLoop
from autotile.targets.schema import DDR, Target

Body = tuple[For | Instruction, ...]


def lower(source: Kernel, kernel: Kernel, target: Target, programs: Sequence[Program], plan: plans.Plan) -> TileProgram:
    """Tiles, cores, offsets and lifetimes are the plan's, right or wrong: judging them is for the checker."""
    context = Isl()
    bands = tuple(_BandLowering(context, p, band).lower() for p, band in zip(programs, plan.bands, strict=True))
    return TileProgram(source, kernel, target, bands, _outer(bands, range(len(bands)), 0))


def point_of(program: Program, band: plans.Band) -> Point:
    """The plan's tiles and parts."""
    names = [loop.name for loop in program.band.loops]
    tiles = ((*band.tiles[name], band.tiles[name][-1])[: len(program.levels)] for name in names)
    return (*tiles, *((band.split.get(name, 1),) for name in names))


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
        self.point = point_of(program, band)
        self.tiling = self.point[: len(self.band.loops)]
        self.loops = TileLoops(context, program, self.point, band.cores)
        placed = {buffer.name: buffer for buffer in band.buffers}
        self.buffers = {buffer.name: self._storage(buffer, placed[buffer.name]) for buffer in program.buffers}
        self.pads, self.static = padding(program, self.point)
        products = (step for step in program.steps if isinstance(step, Operation) and step.buffers)
        self.multiplied = {name for step in products if step.buffers[0] in program.zeroed for name in step.buffers[1:]}
        self._gathers = any(any(storage.slots) for storage in self.buffers.values())
        self._tiles: dict[tuple[TileLoop, ...], Tile] = {}

    def _storage(self, buffer: Buffer, placed: plans.Buffer) -> Storage:
        stored = [int(dim.width(self.point)) for dim in buffer.dims]
        direction = -1 if buffer.transposed else 1
        widths, spans = iter(stored), [dim.span for dim in buffer.dims]
        shape = []
        for span in buffer.box[::direction]:
            kept = bool(spans) and span == spans[0]
            shape.append(next(widths) if kept else 1)
            spans = spans[kept:]
        dense = self.program.layout.dense
        packed = math.prod(self.program.counts(buffer.packed, self.point).values())
        return Storage(
            buffer.name,
            buffer.tensor,
            buffer.memory,
            buffer.dtype,
            buffer.box,
            tuple(shape[::direction]),
            Layout.of(shape).strides[::direction],
            math.prod(stored[-len(dense) :]) if set(dense) & set(buffer.dims[-1].span.loops) else stored[-1],
            tuple(self._slot(span.loops, buffer.dims[0].level) if span.gathered else None for span in buffer.box),
            placed.offset,
            packed * math.prod(stored) * buffer.dtype.bits // 8,
            placed.copies,
            placed.alloc,
            placed.erase,
            buffer.transposed,
            packed,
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
                *loops, level = (arg for arg in node.args if isinstance(arg, Affine))
                return self._slot([k for arg in loops for k in arg.iterators], level.const)
            return node

        return rewrite(value, rule) if self._gathers else value

    def _tile(self, loops: TileLoops, depth: int) -> Tile:
        if (key := tuple(loops.levels[:depth])) not in self._tiles:
            self._tiles[key] = loops.tile(depth)
        return self._tiles[key]

    def lower(self) -> BandProgram:
        band, program = self.band, self.program
        body = self._body()
        merged = zip(program.matrix or (), (*program.sides, ()), (*program.layout.merged, False), strict=False)
        return BandProgram(
            band.loops,
            band.outer,
            band.members,
            self.tiling,
            tuple(side if on else (loop,) for loop, side, on in merged),
            band.recurrence,
            self.loops.cores,
            self.buffers,
            _grouped(body) if band.recurrence else body,
        )

    def _body(self) -> Body:
        """Each step goes before or after the loop that lies next inside its own."""
        steps, loops = self.program.steps, self.loops
        depths = [
            loops.depth(step.around.union(step.hoisted) if isinstance(step, Move) else step.around) for step in steps
        ]
        homes = self._homes(depths)
        last_inside = [
            max((n for n, d in enumerate(depths) if d > depth), default=len(steps))
            for depth in range(len(loops.levels) + 1)
        ]
        finer = [pair for pair in loops.counts if pair not in loops.levels]
        epilogue = loops.branch(depths[-1], finer)

        parts: dict[tuple[int, bool], list[For | Instruction]] = defaultdict(list)
        tail: list[For | Instruction] = []
        for number, (step, depth) in enumerate(zip(steps, depths, strict=True)):
            in_tail = bool(finer) and finer[0] in step.around
            for name in (name for name in step.buffers if name in homes):
                home = homes.pop(name)
                if in_tail:
                    tail.append(self._rotate(number, name, self._tile(epilogue, len(epilogue.levels))))
                else:
                    parts[home, number > last_inside[home]].append(self._rotate(number, name, self._tile(loops, home)))
            here = tail if in_tail else parts[depth, number > last_inside[depth]]
            around = epilogue if in_tail else loops.branch(depth, ())
            if isinstance(step, Move) and (crossed := self._crossed(step)):
                packing = loops.branch(home, [pair for pair in crossed if pair in step.around])
                selects = [
                    [self._select(number, step, own)] * (len(packing.levels) > home) for own in (packing, around)
                ]
                parts[home, False] += _nested(
                    packing.headers(home), (*selects[0], self._transfer(number, step, packing))
                )
                here += selects[1]
            elif isinstance(step, Move):
                here.append(self._transfer(number, step, around))
            elif isinstance(step, Operation) and step.action:
                here.append(self._compute(number, step, step.action, around))
        if tail:
            parts[depths[-1], depths[-1] < len(loops.levels)] += _nested(epilogue.headers(depths[-1]), tuple(tail))

        headers = loops.headers()
        body = tuple(parts[len(headers), False])
        for depth, header in reversed(list(enumerate(headers))):
            body = (*parts[depth, False], structs.replace(header, body=body), *parts[depth, True])
        return body

    def _crossed(self, move: Move) -> list[TileLoop]:
        return [pair for pair in self.loops.levels if pair in move.hoisted and pair not in self.loops.jobs]

    def _homes(self, depths: Sequence[int]) -> dict[str, int]:
        """A buffer rotates in the outermost loop that uses it."""
        loops = self.loops
        outside = loops.depth([pair for pair in loops.levels if self.band.loops[pair[0]].kind != "reduced"])
        homes = dict.fromkeys(self.program.zeroed, outside)
        for step, depth in zip(self.program.steps, depths, strict=True):
            crossed = self._crossed(step) if isinstance(step, Move) else []
            own = loops.levels.index(crossed[0]) if crossed else depth
            homes |= {name: min(own, homes.get(name, own)) for name in step.buffers}
        return homes

    def _rotate(self, number: int, name: str, tile: Tile) -> Rotate:
        fill = self.program.zeroed.get(name)
        clear = 0 if fill else self.program.cleared.get(name)
        return Rotate(step=number, tile=tile, buffers=(name,), performs=fill, clear=clear)

    def _select(self, number: int, move: Move, loops: TileLoops) -> Select:
        slot = ZERO
        for pair in (pair for pair in self._crossed(move) if pair in move.around):
            slot = slot * loops.counts[pair] + loops.iteration(pair)
        return Select(step=number, tile=self._tile(loops, len(loops.levels)), buffers=move.buffers[:1], slot=slot)

    def _transfer(self, number: int, move: Move, loops: TileLoops) -> Transfer:
        near = self.buffers[move.buffers[0]]
        far = move.region.tensor.name if move.region else move.buffers[1]
        ends = (near.memory, DDR if move.region else self.buffers[far].memory)
        footprint = (move.region.store if move.stores else move.region.load) if move.region else None
        box = None if move.stores and all(route.far for route in move.routes) else footprint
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
            iterator(loops.first + place)
            for place, (k, _) in enumerate(loops.levels)
            if move.stores
            and (
                self.band.loops[k].kind == "parallel"
                or (k in self.program.shared and move.region and not move.combines)
            )
            and not any(r.member.schedule[k] for r in routes)
        ]
        # The cube multiplies whole granules, so what lies beyond a tail must add nothing.
        zeroed = near.name in self.multiplied
        return Transfer(
            step=number,
            tile=self._tile(loops, len(loops.levels)),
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
            footprint=footprint or (),
            condition=apply("eq", sum(lacking, ZERO), ZERO) if lacking else None,
            pad=self.pads.get(near.name, 0 if zeroed else None),
            prefetch=near.copies > 1 and not move.stores and near.packed == 1 and not (move.region and any(near.slots)),
            combines=move.combines,
            first_stores=bool(move.combines) and near.name not in self.program.cleared,
        )

    def _compute(self, number: int, step: Operation, action: Action, loops: TileLoops) -> Compute:
        write = self._numbered(action.write)
        assert isinstance(write, Load)
        guard = action.guard and self._numbered(action.guard)
        on_cube = write.tensor in self.program.zeroed
        return Compute(
            step=number,
            tile=self._tile(loops, len(loops.levels)),
            buffers=step.buffers,
            performs=step.performs,
            action=structs.replace(action, write=write, value=self._numbered(action.value), guard=guard),
            granules=self.program.granules if on_cube else self.static.get(number),
            on_cube=on_cube,
        )


def _nested(headers: Sequence[For], body: Body) -> Body:
    for header in reversed(headers):
        body = (structs.replace(header, body=body, branch=True),)
    return body


def _grouped(body: Body) -> Body:
    """A recurrence's operations interleave, so all its buffers rotate before the first of them."""
    if len(body) == 1 and isinstance(body[0], For):
        return (structs.replace(body[0], body=_grouped(body[0].body)),)
    return tuple(
        sorted(body, key=lambda n: 1 if isinstance(n, Compute) else 2 * (isinstance(n, Transfer) and n.outward))
    )
