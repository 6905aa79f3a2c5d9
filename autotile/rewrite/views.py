"""Reads a flat subscript as several: `A[t * K + k]` becomes `A[t, k]`, in a view of the same memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec import structs

from autotile.ir.affine import ZERO, Affine, constant
from autotile.ir.dtypes import Kind
from autotile.ir.expr import Const, Expr, Load, Op, loads, rewrite
from autotile.ir.intervals import Intervals
from autotile.ir.kernel import Kernel, Statement
from autotile.rewrite.editing import Rewrite

_Use = tuple[Expr, Statement]  # a subscript, and where it stands
_Halves = dict[Expr, tuple[Expr, Affine]]  # of each subscript, the row and the place within it


def with_views(kernel: Kernel) -> Kernel:
    while found := next(_flat_dimensions(kernel), None):
        kernel = _viewed(kernel, *found)
    return kernel


def index_tensors(kernel: Kernel) -> set[str]:
    """Return those that subscripts and bounds read. Promises, samples and checks know them by their declared axes."""
    bounds = (load for statement in kernel.statements for bound in statement.ragged for load in bound.reads)
    indices = (index for statement in kernel.statements for access in statement.accesses for index in access.subscripts)
    return {load.tensor for load in (*bounds, *(load for index in indices for load in loads(index)))}


def _flat_dimensions(kernel: Kernel) -> Iterator[tuple[str, int, int, _Halves]]:
    """Yield a tensor, a dimension and a pitch, where every subscript stays within one row of that pitch."""
    uses: dict[tuple[str, int], list[_Use]] = defaultdict(list)
    for statement in kernel.statements:
        for access in statement.accesses:
            for dim, index in enumerate(access.subscripts):
                uses[access.tensor, dim].append((index, statement))
    indices = index_tensors(kernel)
    for (name, dim), found in uses.items():
        tensor = kernel.tensors[name]
        pitches = sorted({pitch for index, _ in found for pitch in _pitches(index)}, reverse=True)
        for pitch in pitches if name not in indices and not tensor.fractal and tensor.dtype.bits >= 8 else ():
            if tensor.shape[dim] % pitch == 0 and (halves := _all_halves(found, pitch)):
                yield name, dim, pitch, halves


def _pitches(index: Expr) -> list[int]:
    if isinstance(index, Affine):
        return [abs(factor) for _, factor in index.terms if abs(factor) > 1] if len(index.terms) > 1 else []
    return [found[1]] if (found := _row_from_data(index)) and found[1] > 1 else []


def _all_halves(uses: Sequence[_Use], pitch: int) -> _Halves | None:
    found: _Halves = {}
    for index, statement in uses:
        halves = _halves(index, pitch, Intervals(statement.ranges))
        if not halves or found.setdefault(index, halves) != halves:
            return None
    return found if any(place.terms for _, place in found.values()) else None


def _halves(index: Expr, pitch: int, intervals: Intervals) -> tuple[Expr, Affine] | None:
    row: Expr
    if isinstance(index, Affine):
        place = Affine(tuple(term for term in index.terms if term[1] % pitch), index.const)
        place -= intervals.of(place).low // pitch * pitch
        row = (index - place) // pitch
    elif (found := _row_from_data(index)) and found[1] == pitch:
        row, _, place = found
    else:
        return None
    low, high = intervals.of(place)
    return (row, place) if low >= 0 and high < pitch else None


def _row_from_data(index: Expr) -> tuple[Load, int, Affine] | None:
    """Return the three parts of `Index[n] * pitch + place`."""
    match _bare(index):
        case Op("add", (first, second)):
            for start, place in ((first, _bare(second)), (second, _bare(first))):
                if isinstance(place, Affine) and (found := _row_from_data(start)):
                    return found[0], found[1], found[2] + place
        case Op("mul", (first, second)):
            for row, pitch in ((_bare(first), _bare(second)), (_bare(second), _bare(first))):
                if isinstance(row, Load) and isinstance(pitch, Affine) and not pitch.terms:
                    return row, pitch.const, ZERO
    return None


def _bare(value: Expr) -> Expr:
    """Return an integer without the casts that widen it. A literal becomes a form."""
    while isinstance(value, Op) and value.op == "cast" and value.args[0].dtype.kind is Kind.INT:
        if not isinstance(value.args[0], Affine) and value.dtype.bits <= value.args[0].dtype.bits:
            break
        value = value.args[0]
    return constant(int(value.value)) if isinstance(value, Const) else value


def _viewed(kernel: Kernel, name: str, dim: int, pitch: int, halves: _Halves) -> Kernel:
    edit, tensor = Rewrite(kernel), kernel.tensors[name]
    shape = (*tensor.shape[:dim], tensor.shape[dim] // pitch, pitch, *tensor.shape[dim + 1 :])
    edit.builder.tensors[name] = structs.replace(tensor, shape=shape, declared=tensor.declared or tensor.shape)

    def split(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.tensor != name:
            return node
        old = node.subscripts  # one that is not known stands in an arm of a select that is never taken
        return Load(name, (*old[:dim], *halves.get(old[dim], (ZERO, ZERO)), *old[dim + 1 :]), node.dtype)

    for index, statement in enumerate(kernel.statements):
        if name in statement.tensors:
            edit.replaced[index] = edit.mapped(statement, partial(rewrite, rule=split))
    return edit.finished()
