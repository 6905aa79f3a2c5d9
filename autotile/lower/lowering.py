"""Lowers a plan to its tile program."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from msgspec import structs

from autotile.ir import plan as plans
from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.descriptors import Layout
from autotile.ir.expr import Expr, Load, Op, apply, rewrite
from autotile.ir.isl import Isl
from autotile.ir.kernel import Kernel
from autotile.lower.old_loops import TileLoops
from autotile.lower.old_nests import Body, Nests, nested
from autotile.lower.padding import padding
from autotile.lower.tile_program import (
    BandProgram,
    Compute,
    For,
    Outer,
    Rotate,
    Select,
    Storage,
    Tile,
    TileProgram,
    Transfer,
)
from autotile.program.program import PIECE, SLOT, Action, Buffer, Move, Operation, Point, Program, Route, Step, TileLoop
from autotile.program.splitting import partial_results, split_reductions
from autotile.rewrite.joins import workspace_name
from autotile.targets.schema import DDR, Target


def lower(
    source: Kernel, kernel: Kernel, target: Target, programs: Sequence[tuple[Program, Kernel | None]], plan: plans.Plan
) -> TileProgram:
    """Tiles, cores, offsets and lifetimes are the plan's, right or wrong: judging them is for the checker.

    A band that clears or joins comes with the small kernel that it runs.
    """
    context, bands, tensors = Isl(), [], dict(kernel.tensors)
    planned = plan.bands_as_run
    for number, ((program, small), band) in enumerate(zip(programs, planned, strict=True)):
        joined = [later.role for later in planned[number + 1 :][:1]] == ["join"]
        cleared = [earlier.role for earlier in planned[:number][-1:]] == ["clear"]
        lowered = _BandLowering(context, target, kernel, program, band, cleared, joined).lower()
        bands.append(structs.replace(lowered, role=band.role, kernel=small))
        for name, tensor in small.tensors.items() if small else ():
            if name not in kernel.tensors and tensor.shape >= tensors.get(name, tensor).shape:
                tensors[name] = structs.replace(tensor, role="temporary")
    body = _outer(bands, range(len(bands)), 0)
    return TileProgram(source, structs.replace(kernel, tensors=tensors), target, tuple(bands), body)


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
    def __init__(
        self,
        context: Isl,
        target: Target,
        kernel: Kernel,
        program: Program,
        band: plans.Band,
        cleared: bool,
        joined: bool,
    ) -> None:
        """`cleared` and `joined` are whether it has such a band beside it."""
        self.kernel, self.program, self.band = kernel, program, program.band
        self.cleared, self.joined = cleared, joined
        self.vector_cores = target.cube.vector_cores if target.cube else 0
        self.point = point_of(program, band)
        self.tiling = self.point[: len(self.band.loops)]
        self.loops = TileLoops(context, program, self.point, band.cores)
        placed = {buffer.name: buffer for buffer in (*band.on_chip, *band.rings)}
        self.buffers = {own.name: self._storage(own, placed[own.name]) for own in (*program.buffers, *program.rings)}
        self.pads, self.static = padding(program, self.point)
        self.multiplied = {name for step in program.products for name in step.buffers[1:]}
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
        dense, levels = self.program.dense, {dim.span: dim.level for dim in buffer.dims}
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
            tuple(self._slot(span.loops, levels.get(span, 0)) if span.gathered else None for span in buffer.box),
            placed.offset,
            packed * int(buffer.tile_bytes(math.prod(stored))),
            placed.copies,
            placed.alloc,
            placed.erase,
            buffer.transposed,
            packed,
            buffer.in_scratch,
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
        band = self.band
        body = self._body()
        return BandProgram(
            band.loops,
            band.outer,
            band.members,
            self.tiling,
            self._sides(None),
            band.recurrence,
            self.loops.cores,
            self.buffers,
            _grouped(body) if band.recurrence else body,
            band.online,
            band.mixed,
            {k: self.point[len(band.loops) + k][0] for k in sorted(self.program.shared)},
        )

    def _sides(self, stage: int | None) -> tuple[tuple[int, ...], ...]:
        program = self.program
        matrix = program.matrix if stage is None else program.stages[stage].matrix
        merged = zip(matrix or (), (*program.sides, ()), (*program.layout.merged, False), strict=False)
        return tuple(side if on else (loop,) for loop, side, on in merged)

    def _body(self) -> Body:
        steps, nests = self.program.steps, Nests(self.program, self.loops)
        homes = nests.homes({n: crossed[0] for n, step in enumerate(steps) if (crossed := self._crossed(step))})
        for number, step in enumerate(steps):
            for name in (name for name in step.buffers if name in homes):
                nest, home = homes.pop(name)
                nest.add(number, home, self._rotate(number, name, nest.loops.branch(home, ())))
            nest, depth = nests.places[number]
            around = nest.loops.branch(depth, ())
            if isinstance(step, Move) and (crossed := self._crossed(step)):
                home = self.loops.levels.index(crossed[0])
                packing = self.loops.branch(home, [pair for pair in crossed if pair in step.around])
                selects = [
                    [self._select(number, step, own)] * (len(packing.levels) > home) for own in (packing, around)
                ]
                fill = (*selects[0], self._transfer(number, step, packing))
                nest.add(-1, home, *nested(packing.headers(home), fill))
                nest.add(number, depth, *selects[1])
            elif isinstance(step, Move):
                nest.add(number, depth, self._transfer(number, step, around))
            elif isinstance(step, Operation) and step.action:
                nest.add(number, depth, self._compute(number, step, step.action, around))
            nests.close(number)
        return nests.main.body()

    def _crossed(self, step: Step) -> list[TileLoop]:
        hoisted = step.hoisted if isinstance(step, Move) else ()
        return [pair for pair in self.loops.levels if pair in hoisted and pair not in self.loops.jobs]

    def _vector_core(self, number: int, loops: TileLoops) -> Affine | None:
        turns = self.program.steps[number].turns
        if turns is None or (turns, PIECE) not in loops.levels:
            return None
        return loops.iteration((turns, PIECE)) % self.vector_cores

    def _rotate(self, number: int, name: str, loops: TileLoops) -> Rotate:
        fill = self.program.zeroed.get(name)
        partial = fill and any(fill.index == own for online in self.band.online for _, own in online.sums)
        return Rotate(
            step=number,
            tile=self._tile(loops, len(loops.levels)),
            buffers=(name,),
            performs=None if partial else fill,
            vector_core=self._vector_core(number, loops),
            clear=0 if fill else self.program.cleared.get(name),
        )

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
        combines, partial = move.combines or move.partial, bool(move.partial) and self.joined
        lacking = [
            iterator(loops.first + place)
            for place, (k, _) in enumerate(loops.levels)
            if move.stores
            and not move.crosses
            and (self.band.loops[k].kind == "parallel" or (k in self.program.shared and move.region and not combines))
            and not any(r.member.schedule[k] for r in routes)
        ]
        # The cube multiplies whole granules, so what lies beyond a tail must add nothing.
        zeroed = near.name in self.multiplied
        return Transfer(
            step=number,
            tile=self._tile(loops, len(loops.levels)),
            buffers=move.buffers,
            performs=move.performs,
            vector_core=self._vector_core(number, loops),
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
            combines=combines,
            first_stores=bool(combines) and not (partial or self.cleared or near.name in self.program.cleared),
            workspace=workspace_name(self.kernel, far) if partial else None,
            part=self._part(far, loops) if partial else None,
        )

    def _part(self, tensor: str, loops: TileLoops) -> Affine:
        """Numbers the parts of a tensor's reduction."""
        part = ZERO
        for trips in partial_results(self.program, split_reductions(self.program)[tensor]):
            part = part * int(trips.value(self.point)) + loops.job(trips.loop)
        return part

    def _compute(self, number: int, step: Operation, action: Action, loops: TileLoops) -> Compute:
        write = self._numbered(action.write)
        assert isinstance(write, Load)
        guard = action.guard and self._numbered(action.guard)
        on_cube = step.on_cube
        return Compute(
            step=number,
            tile=self._tile(loops, len(loops.levels)),
            buffers=step.buffers,
            performs=step.performs,
            vector_core=self._vector_core(number, loops),
            action=structs.replace(action, write=write, value=self._numbered(action.value), guard=guard),
            granules=self.program.granules if on_cube else self.static.get(number),
            sides=self._sides(step.stage) if on_cube else (),
            method=step.method,
        )


def _grouped(body: Body) -> Body:
    """A recurrence's operations interleave, so all its buffers rotate before the first of them."""
    if len(body) == 1 and isinstance(body[0], For):
        return (structs.replace(body[0], body=_grouped(body[0].body)),)
    return tuple(
        sorted(body, key=lambda n: 1 if isinstance(n, Compute) else 2 * (isinstance(n, Transfer) and n.outward))
    )
