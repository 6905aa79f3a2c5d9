"""A band's buffers at the plan's tiles and addresses."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autotile.ir import plan as plans
from autotile.ir import tile_program as ir
from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.expr import Expr, Op, rewrite
from autotile.ir.size import scalar
from autotile.ir.strides import row_major_strides
from autotile.lower.scope import Scope
from autotile.program.program import SLOT, Buffer, Point, Program


class Buffers:
    def __init__(self, program: Program, point: Point, band: plans.Band) -> None:
        self.program, self.point = program, point
        buffers, given = (*program.buffers, *program.rings), {b.name: b for b in (*band.on_chip, *band.rings)}
        self.placed = {buffer.name: self._placed(buffer, given[buffer.name]) for buffer in buffers}
        self.boxes = {buffer.name: buffer.box for buffer in buffers}
        self.slots = {buffer.name: self._slots(buffer) for buffer in buffers}
        self._gathers = any(map(any, self.slots.values()))

    def _placed(self, buffer: Buffer, given: plans.Buffer) -> ir.Buffer:
        stored = [scalar(dim.width(self.point)) for dim in buffer.dims]
        direction = -1 if buffer.transposed else 1
        widths, spans = iter(stored), [dim.span for dim in buffer.dims]
        shape = []
        for span in buffer.box[::direction]:
            kept = bool(spans) and span == spans[0]
            shape.append(next(widths) if kept else 1)
            spans = spans[kept:]
        dense = self.program.dense
        packed = math.prod(self.program.counts(buffer.packed, self.point).values())
        return ir.Buffer(
            name=buffer.name,
            tensor=buffer.tensor,
            memory=buffer.memory,
            dtype=buffer.dtype,
            shape=tuple(shape[::direction]),
            strides=row_major_strides(shape)[::direction],
            offset=given.offset,
            bytes=packed * scalar(buffer.tile_bytes(math.prod(stored))),
            copies=given.copies,
            packed=packed,
            pitch=math.prod(stored[-len(dense) :]) if set(dense) & set(buffer.dims[-1].span.loops) else stored[-1],
            sizes=tuple(span.size for span in buffer.box),
            loops=tuple(span.loops for span in buffer.box),
            alloc=given.alloc,
            erase=given.erase,
            transposed=buffer.transposed,
            in_scratch=buffer.in_scratch,
        )

    def _slots(self, buffer: Buffer) -> tuple[Affine | None, ...]:
        """Return, for each gathered dimension, the place of each index."""
        levels = {dim.span: dim.level for dim in buffer.dims}
        return tuple(self._slot(span.loops, levels.get(span, 0)) if span.gathered else None for span in buffer.box)

    def _slot(self, loops: Sequence[int], level: int) -> Affine:
        slot = ZERO
        for k in loops:
            slot = slot * self.point[k][level] + iterator(k)
        return slot

    def numbered(self, value: Expr) -> Expr:
        """Return the value with the places of gathered indices written out, now that the tiles are known."""

        def rule(node: Expr) -> Expr:
            if isinstance(node, Op) and node.op == SLOT:
                *loops, level = (arg for arg in node.args if isinstance(arg, Affine))
                return self._slot([k for arg in loops for k in arg.iterators], level.const)
            return node

        return rewrite(value, rule) if self._gathers else value

    def origin(self, name: str, scope: Scope) -> tuple[Affine, ...]:
        """Return the element of the tensor that comes first in the buffer while it stands for the scope's tile."""
        starts, tensor = [start for start, _ in scope.tile], self.placed[name].tensor
        return tuple(
            slot.substitute(starts) if slot else scope.reach(tensor, span)[0]
            for span, slot in zip(self.boxes[name], self.slots[name], strict=True)
        )
