"""Every affine subscript stays within its view or its tensor, decided by isl at full size."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from autotile.check.scopes import Scope, scoped_instructions
from autotile.ir.affine import ZERO, Affine
from autotile.ir.expr import Expr, Load, Op
from autotile.ir.isl import Isl, space
from autotile.ir.tile_program import Band, Elementwise, Instruction, TileProgram

_LAZY = ("select", "and", "or")  # only their first operand is always used


class BoundsRule:
    def __init__(self, program: TileProgram, context: Isl) -> None:
        self.program, self.isl = program, context

    def faults(self) -> Iterator[str]:
        for band in self.program.bands:
            seen: set[object] = set()
            for instruction, scope in scoped_instructions(band):
                faults = [*self._slots(band, instruction, scope)]
                if isinstance(instruction, Elementwise):
                    faults += self._subscripts(band, instruction, scope, seen)
                yield from (f"band {band.number}, step {instruction.step}, {fault}" for fault in faults)

    def _slots(self, band: Band, instruction: Instruction, scope: Scope) -> Iterator[str]:
        for view in instruction.views:
            packed = band.buffers[view.buffer].packed if view.slot != ZERO else None
            if packed and (slot := scope.affine(view.slot)) and (wrong := self._outside(scope, slot, packed)):
                yield f"buffer {view.buffer}: it packs {packed} tiles, and tile {wrong} is asked for"

    def _subscripts(self, band: Band, instruction: Elementwise, scope: Scope, seen: set[object]) -> Iterator[str]:
        """Yield the faults of an instruction's subscripts. `seen` has the questions that were already answered."""
        parts = (instruction.write, instruction.value, instruction.guard)
        for load, conditional in dict.fromkeys(pair for part in parts if part for pair in _elements(part, False)):
            view, buffer = instruction.view(load.tensor), band.buffers.get(load.tensor)
            if not view and conditional:  # in an arm that is never chosen
                continue
            shape, sizes = (buffer.shape, buffer.sizes) if buffer else (self.program.tensors[load.tensor].shape,) * 2
            clamped = dict(view.clamped if view else ())
            for dim, (index, width) in enumerate(zip(load.subscripts, shape, strict=True)):
                origin, size = view.origin[dim] if view else ZERO, sizes[dim] if conditional else None
                wrong = str(clamped[dim] - 1) if clamped.get(dim, 0) > width else None
                if isinstance(index, Affine) and dim not in clamped:
                    axes = tuple(a for a in instruction.axes if instruction.mask or a.variable in index.iterators)
                    if (key := (id(scope), axes, instruction.mask, index, origin, width, size)) not in seen:
                        seen.add(key)
                        reached = partial(self._reached, scope, index=index, origin=origin, width=width, size=size)
                        # The other axes matter only if they are empty where the subscript is out of range.
                        if reached(scope.inside(axes, instruction.mask)):
                            wrong = reached(scope.inside(instruction.axes, instruction.mask))
                if wrong:
                    where = f"{'buffer' if buffer else 'tensor'} {load.tensor}"
                    yield f"{where}: a tile reaches element {wrong} of dimension {dim}, which has {width}"

    def _reached(
        self, scope: Scope, points: Scope, index: Affine, origin: Affine, width: int, size: int | None
    ) -> str | None:
        """Return an element outside the view that a subscript reaches. With `size`, only those in the tensor count."""
        subscript, start = points.affine(index), points.affine(origin)
        if subscript is None:
            return None
        used = [] if size is None else [f"0 <= {subscript.text()} < {size}"]
        if start is not None:
            return self._outside(points, subscript - start, width, *used)
        # The origin is found by cases or by a scan. Then no two elements of one tile may lie too far apart.
        tile = ", ".join(f"i{k}" for k in range(scope.count))
        pairs = self.isl.map(f"{{ {space(points.count)} -> [[{tile}] -> [{subscript.text()}]] }}")
        reached = self.isl.set(points.text(*used)).apply(pairs).unwrap()
        distances = reached.reverse().apply_range(reached).deltas()
        most = 0 if distances.is_empty() else self.isl.ranges(distances)[0][-1]
        return str(most) if most >= width else None

    def _outside(self, scope: Scope, value: Affine, count: int, *further: str) -> str | None:
        """Return, as text, a value outside [0, count) that the expression takes in the scope, if there is one."""
        if not value.terms and 0 <= value.const < count:
            return None
        text = value.text()
        points = self.isl.set(scope.text(*further, f"{text} < 0 or {text} >= {count}"))
        if points.is_empty():
            return None
        values = self.isl.ranges(points.apply(self.isl.map(f"{{ {space(scope.count)} -> [{text}] }}")))[0]
        return str(values[-1] if values[-1] >= count else values[0])


def _elements(value: Expr, conditional: bool) -> Iterator[tuple[Load, bool]]:
    """Each load of a value, and whether a condition may leave it unused."""
    if isinstance(value, Load):
        yield value, conditional
        for index in value.subscripts:
            yield from _elements(index, conditional)
    elif isinstance(value, Op):
        for position, arg in enumerate(value.args):
            yield from _elements(arg, conditional or (position > 0 and value.op in _LAZY))
