"""Writes one band as a nest of tile loops around its instructions."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from msgspec import structs

from autotile.ir import plan as plans
from autotile.ir import tile_program as ir
from autotile.ir.affine import ZERO, Affine, constant, extremum, iterator
from autotile.ir.expr import Expr, Load, apply, iterators, loads, substitute
from autotile.ir.intervals import Ranges
from autotile.ir.isl import Isl
from autotile.ir.kernel import Kernel, Tensor
from autotile.ir.strides import row_major_strides
from autotile.lower.buffers import Buffers
from autotile.lower.computes import Interleaving, Points, in_tile, is_conditional
from autotile.lower.copies import Elements, loaded_box, routed
from autotile.lower.loops import TileLoops
from autotile.lower.nests import Around, Mark, Outline, outline
from autotile.lower.padding import padding
from autotile.lower.scope import Scope
from autotile.lower.tiling import Position
from autotile.polyhedral.band import Loop, Member
from autotile.program.program import PIECE, Move, Operation, Point, Program, Route
from autotile.program.splitting import partial_results, split_reductions
from autotile.rewrite.joins import workspace_name
from autotile.targets.schema import Target


def point_of(program: Program, band: plans.Band) -> Point:
    """Return the plan's tiles and parts."""
    names = [loop.name for loop in program.band.loops]
    tiles = ((*band.tiles[name], band.tiles[name][-1])[: len(program.levels)] for name in names)
    return (*tiles, *((band.split.get(name, 1),) for name in names))


class BandNest:
    def __init__(
        self, kernel: Kernel, target: Target, program: Program, placed: plans.Band, cleared: bool, joined: bool
    ) -> None:
        """`cleared` and `joined` are whether the band has such a band beside it."""
        self.kernel, self.target, self.program, self.band, self.placed = kernel, target, program, program.band, placed
        self.cleared, self.joined = cleared, joined
        self.vector_cores = target.cube.vector_cores if target.cube and self.band.mixed else 0
        self.point = point_of(program, placed)
        self.buffers = Buffers(program, self.point, placed)
        self.pads, self.granules = padding(program, self.point)
        # The cube multiplies whole granules, so what lies beyond a tail must add nothing.
        self.pads = {name: 0.0 for step in program.products for name in step.buffers[1:3]} | self.pads
        self.pads |= {name: 1.0 for step in program.products for name in step.buffers[3:]}

    def written(self, context: Isl, number: int, outer: Sequence[str], tensors: dict[str, Tensor]) -> ir.Band:
        """`outer` names the loops around it, and `tensors` are all that lie in DDR."""
        band, program = self.band, self.program
        loops = TileLoops(context, program, self.point, self.placed.cores)
        scope = Scope(context, band, outer, self.buffers.placed, tensors)
        Position(scope, loops, self.joined).run(partial(self._fill, outline(program, loops)))
        names, stages = scope.variables.names, [step.stage for step in program.steps]
        early = {reader: band.member[each.maximum].statement.name for each in band.online for reader in each.readers}
        return ir.Band(
            number=number,
            variables=tuple(names),
            loops=tuple(self._loop(names[k], loop, k) for k, loop in enumerate(band.loops)),
            outer=tuple(map(self._loop, outer, band.outer)),
            levels=program.levels,
            members=tuple(
                ir.Member(
                    statement=member.statement,
                    iterators=member.iterators,
                    schedule=member.schedule,
                    serial=member.serial,
                    reads_early=early.get(member.index),
                )
                for member in band.members
            ),
            cores=loops.cores,
            vector_cores=self.vector_cores,
            buffers=self.buffers.placed,
            ring_bytes=max((ring.offset + ring.bytes * ring.copies for ring in self.placed.rings), default=0),
            body=tuple(scope.body),
            recurrence=band.recurrence,
            mixed=band.mixed,
            stages=tuple(stages.index(stage) for stage in dict.fromkeys(stages) if stage is not None),
            role=self.placed.role,
        )

    def _loop(self, name: str, loop: Loop, k: int | None = None) -> ir.Loop:
        """`k` is its place among the band's own loops, if it is one of those."""
        return ir.Loop(
            name=name,
            start=loop.start,
            extent=loop.extent,
            kind=loop.kind,
            tiles=(1,) if k is None else tuple(self.point[k]),
            parts=self.point[len(self.band.loops) + k][0] if k in self.program.shared else None,
            whole=bool(loop.whole),
            ragged=loop.ragged,
        )

    def _fill(self, body: Outline, at: Position) -> None:
        def interleaves(node: Around | Mark) -> bool:
            return self.band.recurrence and isinstance(node, Mark) and node.kind == "compute"

        for interleaved, run in itertools.groupby(body, interleaves):
            if interleaved:
                steps = [self._operation(mark.step) for mark in run if isinstance(mark, Mark)]
                at.scope.body += Interleaving(at.scope, partial(self._compute, at)).nest(steps)
            else:
                for node in run:
                    self._write(node, at)

    def _operation(self, number: int) -> tuple[int, Operation, Member]:
        step = self.program.steps[number]
        assert isinstance(step, Operation) and step.action
        return number, step, step.action.member

    def _write(self, node: Around | Mark, at: Position) -> None:
        if isinstance(node, Around):
            at.enter(node.header, node.branch, partial(self._fill, node.body))
        elif node.kind == "rotate":
            self._rotate(node.step, node.buffer, at)
        elif node.kind == "select":
            self._select(node.step, node.buffer, at)
        elif isinstance(step := self.program.steps[node.step], Move):
            self._transfer(node.step, step, at)
        else:
            _, step, _ = self._operation(node.step)
            assert step.action
            granules = self.program.granules if step.on_cube else self.granules.get(node.step)
            compute = self._compute(at, node.step, in_tile(at.scope, step, step.action, granules))
            at.scope.body += self._in_partial_tiles(compute, at) if step.masks else [compute]

    def _in_partial_tiles(self, compute: ir.Compute, at: Position) -> list[ir.If]:
        """Return the instruction under that condition, together with those just before it that have the same."""
        strip, body = self.program.strip, at.scope.body
        assert strip
        numbers = (at.value(at.loops.variable(k, 0)) if (k, 0) in at.loops.levels else ZERO for k in strip.loops)
        condition = strip.is_partial(tuple(numbers), *(self.point[k][0] for k in strip.loops))
        earlier = body.pop() if body and isinstance(body[-1], ir.If) and body[-1].condition == condition else None
        return [
            ir.If(
                condition=condition,
                optional=True,
                body=(*(earlier.body if isinstance(earlier, ir.If) else ()), compute),
            )
        ]

    def _side(self, number: int, at: Position) -> Affine | None:
        """Return the vector core whose turn it is, inside a loop at which they take turns."""
        pair = self.program.steps[number].turns, PIECE
        found = (at.value(at.loops.iteration(level)) for level in at.loops.levels if level == pair)
        return next((iteration % self.vector_cores for iteration in found), None)

    def _vector_pipe(self, name: str, side: Affine | None) -> ir.Pipe:
        return ir.Pipe(name=name, vector_core=(side or ZERO) if self.vector_cores else None)

    def _rotate(self, number: int, name: str, at: Position) -> None:
        """From now on the buffer stands for this tile's part of the tensor."""
        scope, unit, cube = at.scope, self.target.vector, self.target.cube
        private = bool(self.vector_cores) and scope.buffers[name].memory == unit.memory
        origin = self.buffers.origin(name, scope) if scope.buffers[name].packed == 1 else ()
        scope.views[name] = ir.View(buffer=name, origin=origin, vector_core=ZERO if private else None)
        fill = self.program.zeroed.get(name)
        if (value := 0 if fill else self.program.cleared.get(name)) is None:
            return
        # The accumulator of an online sum holds one tile's share, and the fill itself is the vector unit's.
        shares = fill and any(fill.index == start for each in self.band.online for _, start in each.sums)
        shares = shares or (fill and fill.statement.atomic is not None)  # an atomic sum has no fill
        side = self._side(number, at)
        for core in map(constant, range(self.vector_cores)) if private and not side and not fill else [side]:
            scope.body.append(
                ir.Fill(
                    pipe=ir.Pipe(name=cube.pipe) if fill and cube else self._vector_pipe(unit.pipe, core),
                    views=scope.views_for([name], core, (), ()),
                    step=number,
                    tile=scope.tile,
                    performs=fill.statement.name if fill and not shares else None,
                    value=value,
                )
            )

    def _select(self, number: int, name: str, at: Position) -> None:
        """One tile of a packed buffer stands for this tile's part of the tensor from now on."""
        move, slot = self.program.steps[number], ZERO
        assert isinstance(move, Move)
        for pair in at.loops.levels:
            if pair in move.hoisted and pair in move.around and pair not in at.loops.jobs:
                slot = slot * at.loops.counts[pair] + at.value(at.loops.iteration(pair))
        origin = self.buffers.origin(name, at.scope)
        at.scope.views[name] = structs.replace(at.scope.views[name], origin=origin, slot=slot)

    def _compute(self, at: Position, number: int, points: Points) -> ir.Compute:
        _, step, member = self._operation(number)
        assert step.action
        action, scope, side = step.action, at.scope, self._side(number, at)
        values = [self.buffers.numbered(value) for value in (action.write, action.value, action.guard or ZERO)]
        padded = step.on_cube or number in self.granules
        doubtful = self._leaving(values[1:], scope) if not padded and (points.beyond or is_conditional(member)) else []
        write, value, guard = (substitute(value, points.loops) for value in values) if points.loops else values
        assert isinstance(write, Load)
        fields: dict[str, Any] = {
            "pipe": ir.Pipe(name=step.pipe) if step.on_cube else self._vector_pipe(step.pipe, side),
            "views": scope.views_for([write.tensor, *step.buffers], side, values, doubtful),
            "step": number,
            "tile": scope.tile,
            "performs": step.performs and step.performs.statement.name,
            "axes": _axes(points.axes),
            "write": write,
            "value": value,
            "mask": points.mask,
            "guard": guard if action.guard else None,
            "statement": member.statement.name,
            "instance": points.instance,
            "padded": padded,
            "method": step.method,
        }
        if step.on_cube:
            return ir.Matmul(**fields, reduction="add", sides=self._sides(step.stage))
        return ir.Reduce(**fields, reduction=action.reduction) if action.reduction else ir.Map(**fields)

    def _leaving(self, values: Iterable[Expr], scope: Scope) -> list[tuple[str, int]]:
        """Return the dimensions of buffers in which these values have a subscript that may leave the tensor."""
        return [
            (load.tensor, dim)
            for load in (load for value in values for load in loads(value) if load.tensor in scope.buffers)
            for dim, (index, size) in enumerate(zip(load.subscripts, scope.buffers[load.tensor].sizes, strict=True))
            if isinstance(index, Affine) and not self.buffers.slots[load.tensor][dim]
            if not (scope.always(index) and scope.always(constant(size - 1) - index))
        ]

    def _sides(self, stage: int | None) -> tuple[tuple[int, ...], ...]:
        program = self.program
        matrix = program.matrix if stage is None else program.stages[stage].matrix
        merged = zip(matrix or (), (*program.sides, ()), (*program.layout.merged, False), strict=False)
        return tuple(side if on else (loop,) for loop, side, on in merged)

    def _transfer(self, number: int, move: Move, at: Position) -> None:
        scope, near, numbered = at.scope, move.buffers[0], self.buffers.numbered
        far = move.region.tensor.name if move.region else move.buffers[1]
        routes = [
            Route(r.member, tuple(map(numbered, r.near)), tuple(map(numbered, r.far)), r.guard and numbered(r.guard))
            for r in move.routes
        ]
        if move.region and not move.stores:
            found = [loaded_box(scope, far, move.region.load or (), self.buffers.slots[near], routes)]
            if move.pages and move.pages.loop in found[0].axes:
                scope.body.append(self._by_page(number, move, found[0], at))
                return
        else:
            box = (move.region.store or ()) if move.region else self.buffers.boxes[near]
            found = list(routed(scope, far, box, routes, bool(move.combines)))
        # What every tile computes anew, only the first stores.
        repeating = [
            (k, level)
            for k, level in at.loops.levels
            if move.stores and not move.crosses and not any(route.member.schedule[k] for route in routes)
            if self.band.loops[k].kind == "parallel"
            or (k in self.program.shared and move.region and not (move.combines or move.partial))
        ]
        copies = tuple(self._copy(number, move, far, elements, at) for elements in found)
        scope.body += [ir.If(condition=_all_first(repeating, at), body=copies)] if repeating else copies

    def _by_page(self, number: int, move: Move, rows: Elements, at: Position) -> ir.Node:
        """Return one transfer for each page that a tile has rows of: in a loop, unless no tile has more than one."""
        assert move.pages and move.region
        (k, size), scope, loop = move.pages, at.scope, self.band.loops[move.pages.loop]
        (start, stop), tile = rows.axes[k], self.point[k][0]
        within = not (size % tile or loop.start % tile or (loop.ragged and loop.ragged.start))
        page = start // size if within else iterator(variable := scope.variables.made(scope.variables.names[k], "page"))
        first, axes = page * size, dict(rows.axes)
        if not within:
            axes[k] = extremum("max", [start, first]), extremum("min", [stop, first + size])
        in_page = [first if j == k else iterator(j) for j in range(len(scope.variables.names))]
        far = (iterator(k) - first if each == iterator(k) % size else substitute(each, in_page) for each in rows.far)
        copy = self._copy(number, move, move.region.tensor.name, rows._replace(axes=axes, far=tuple(far)), at)
        return (
            copy
            if within
            else ir.For(variable=variable, start=start // size, stop=(stop + size - 1) // size, body=(copy,))
        )

    def _copy(self, number: int, move: Move, tensor: str, elements: Elements, at: Position) -> ir.Copy:
        scope, side, reduction = at.scope, self._side(number, at), move.combines or move.partial
        near = Load(move.buffers[0], elements.near, scope.buffers[move.buffers[0]].dtype)
        far = Load(tensor, elements.far, (scope.tensors if move.region else scope.buffers)[tensor].dtype)
        joined_later, first = bool(move.partial) and self.joined, None
        if joined_later:
            subscripts = (self._part(tensor, at), *(far.subscripts or (ZERO,)))
            far = Load(workspace_name(self.kernel, tensor), subscripts, far.dtype)
        elif reduction and not (self.cleared or near.tensor in self.program.cleared or move.adds_to_contents):
            indexing = {k for route in move.routes for index in route.near for k in iterators(index)}
            first = _all_first([(k, level) for k, level in at.loops.levels if k not in indexing], at)
        write, value = (far, near) if move.stores else (near, far)
        indices = [index for index in elements.far if not isinstance(index, Affine)]
        doubtful = self._leaving(indices, scope) if any(is_conditional(r.member) for r in move.routes) else []
        if move.region and not move.stores:
            doubtful += [(tensor, dim) for dim, slot in enumerate(self.buffers.slots[near.tensor]) if slot]
        buffers = [name for name in (write.tensor, *move.buffers) if name in scope.buffers]
        pipe = move.path.pipe
        return ir.Copy(
            pipe=ir.Pipe(name=pipe) if move.pipe == pipe else self._vector_pipe(pipe, side),
            views=scope.views_for(buffers, side, (write, value, elements.guard or ZERO), doubtful),
            step=number,
            tile=scope.tile,
            performs=move.performs.statement.name if move.performs else None,
            axes=_axes(elements.axes),
            write=write,
            value=value,
            mask=elements.mask,
            guard=elements.guard,
            pad=None if move.stores else self.pads.get(near.tensor),
            combine=None if joined_later else reduction,
            first=first,
            partial=(tensor, reduction) if joined_later and reduction else None,
            apart=tuple(_too_far_apart(far, elements.axes, scope.tensors, move)),
        )

    def _part(self, tensor: str, at: Position) -> Affine:
        """Return the number of the current part of a tensor's reduction."""
        part = ZERO
        for trips in partial_results(self.program, split_reductions(self.program)[tensor]):
            part = part * int(trips.value(self.point)) + at.value(at.loops.job(trips.loop))
        return part


def _axes(ranges: Ranges) -> tuple[ir.Axis, ...]:
    return tuple(ir.Axis(variable=variable, start=start, stop=stop) for variable, (start, stop) in ranges.items())


def _all_first(levels: Sequence[tuple[int, int]], at: Position) -> Expr:
    """Return the condition that each of these tile loops is at its first iteration."""
    return apply("eq", sum((at.value(at.loops.variable(*pair)) for pair in levels), ZERO), ZERO)


def _too_far_apart(far: Load, axes: Ranges, tensors: dict[str, Tensor], move: Move) -> Iterator[int]:
    """Yield the axes whose stride in DDR the path cannot take. Blocks are copied as they lie."""
    if move.region and move.path.max_pitch and not tensors[far.tensor].fractal:
        terms = zip(far.subscripts, row_major_strides(tensors[far.tensor].shape), strict=True)
        address = sum((index * stride for index, stride in terms if isinstance(index, Affine)), ZERO)
        yield from (k for k in axes if abs(dict(address.terms).get(k, 0)) > move.path.max_pitch)
