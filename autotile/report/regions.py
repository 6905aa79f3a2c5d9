"""For each nest and tensor, the region that the loops below some depth access."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

import islpy as isl

from autotile.ir.isl import IN, OUT, PARAM, SET, Isl, affine_of, inequalities, set_text
from autotile.ir.kernel import Access, Kernel, Statement, Tensor, relation_text
from autotile.ir.size import Size, readable
from autotile.ir.strides import row_major_strides
from autotile.polyhedral.footprint import reach
from autotile.polyhedral.notation import isl_names


def tensor_regions(kernel: Kernel, depth: int, context: Isl) -> Iterator[dict[str, Any]]:
    """A nest is what one loop at `depth` encloses."""
    nests: dict[object, dict[tuple[str, str], list[tuple[Statement, Access]]]] = {}
    for statement in (s for s in kernel.statements if len(s.loops) >= depth):
        uses = nests.setdefault(statement.nest[: depth or 1] or statement.name, {})
        for access in statement.accesses:
            for kind, happens in (("read", access.reads), ("write", access.writes)):
                if happens:
                    uses.setdefault((access.tensor, kind), []).append((statement, access))
    for number, uses in enumerate(nests.values()):
        for (name, kind), accesses in uses.items():
            region = _Region(context, kernel.tensors[name], accesses, depth)
            yield {"nest": number, "tensor": name, "access": kind, **region.fields(kind == "write")}


class _Region:
    def __init__(self, context: Isl, tensor: Tensor, accesses: Sequence[tuple[Statement, Access]], depth: int) -> None:
        self.isl, self.tensor, shape = context, tensor, tensor.shape
        self.declared = [readable(size) if isinstance(size, Size) else size for size in shape]
        self.subscripts = [access.subscripts for _, access in accesses]
        self.notes: list[str] = []
        self.loops = accesses[0][0].loops[:depth]
        self.exact = all(access.exact for _, access in accesses)
        parts = []
        for statement, access in accesses:
            count = len(statement.loops)
            relation = context.accesses(access.domain, relation_text(count, access.subscripts))
            parts.append(relation.project_out(IN, depth, count - depth))
        self.unclamped = reduce(isl.Map.union, parts).coalesce()  # from the outer loops to the elements
        limits = [f"0 <= i{k} < {size}" for k, size in enumerate(shape)]
        self.elements = self.unclamped.intersect_range(context.set(set_text(len(shape), limits))).coalesce()

    def _named(self, relation: isl.Map) -> isl.Set:
        """Return the elements with the outer loops as parameters, and everything under the source's names."""
        known = [readable(relation.get_dim_name(PARAM, k)) for k in range(relation.dim(PARAM))]
        names = isl_names([*known, *self.loops])
        for k, name in enumerate(names):
            relation = relation.set_dim_name(*((PARAM, k) if k < len(known) else (IN, k - len(known))), name)
        return relation.move_dims(PARAM, len(known), IN, 0, len(self.loops)).range()

    def _dimension(self, relation: isl.Map, dim: int) -> isl.Map:
        return relation.project_out(OUT, dim + 1, relation.dim(OUT) - dim - 1).project_out(OUT, 0, dim)

    def _bounds(self, dim: int) -> tuple[int | str, int | str, int | None]:
        """Return the region's offset and count in one dimension, and a constant that bounds the count."""
        found = self.isl.attempt(partial(self._exact_bounds, dim), (indices[dim] for indices in self.subscripts))
        if found is None:
            self.notes.append(f"To bound dimension {dim} is over isl's limits, so all of it is taken.")
        return found or self._whole(dim)

    def _whole(self, dim: int) -> tuple[int, int | str, int | None]:
        size = self.declared[dim]
        return 0, size, size if isinstance(size, int) else None

    def _exact_bounds(self, dim: int) -> tuple[int | str, int | str, int | None]:
        values = self._dimension(self.unclamped, dim)
        widest = reach(values.move_dims(IN, 0, PARAM, 0, values.dim(PARAM)))
        if widest is None:
            return self._whole(dim)
        points = self._named(values)
        low, high = points.dim_min(0), points.dim_max(0)
        count = high.sub(low).add_constant_val(isl.Val.one(points.get_ctx()))
        most = widest.max_val().to_python()
        return expression(low), expression(count), min(most, self._whole(dim)[2] or most)

    def fields(self, writes: bool) -> dict[str, Any]:
        dimensions = [self._bounds(dim) for dim in range(len(self.declared))]
        offsets, counts, shape = zip(*dimensions, strict=True) if dimensions else ((), (), ())
        bounded = None not in shape
        points = self._named(self.elements).drop_unused_params()
        for k in range(points.dim(SET)):
            points = points.set_dim_name(SET, k, f"x{k}")
        fields = {
            "set": str(points.set_tuple_name(isl_names([self.tensor.name])[0])),
            "offset": list(offsets),
            "shape": list(shape) if bounded else None,
            "bytes": -(-math.prod(shape) * self.tensor.dtype.bits // 8) if bounded else None,
            "transfer": self._transfer(shape, counts, writes) if bounded else None,
        }
        return fields | {"notes": self.notes} if self.notes else fields

    def _transfer(self, shape: Sequence[int], counts: Sequence[int | str], writes: bool) -> dict[str, Any]:
        """Return the strided copy that moves the region, in elements. Its counts shrink at a tail."""
        steps, dense = [1] * len(shape), not writes
        if writes and not self.notes:  # else the box is wider than what is written
            if lattice := self.isl.attempt(self._lattice, (index for indices in self.subscripts for index in indices)):
                steps, dense = lattice
            else:
                self.notes.append("To find gaps in the write is over isl's limits, so its box is loaded first.")
        near = row_major_strides(shape)
        burst: int | str = 1
        levels: list[dict[str, int | str]] = []
        far: int | str = 1
        for dim in reversed(range(len(shape))):
            step = steps[dim]
            count = counts[dim] if step == 1 else _divided(counts[dim], step)
            stride, buffer_stride = _product(far, step), near[dim] * step
            inner = levels[0] if levels else {"count": burst, "stride": 1, "buffer_stride": 1}
            adjacent = _product(inner["count"], inner["stride"]), _product(inner["count"], inner["buffer_stride"])
            if count == 1:
                pass
            elif (stride, buffer_stride) != adjacent:
                levels.insert(0, {"count": count, "stride": stride, "buffer_stride": buffer_stride})
            elif levels:
                inner["count"] = _product(count, inner["count"])
            else:
                burst = _product(count, burst)
            far = _product(self.declared[dim], far)
        return {"burst": burst, "levels": levels, "load_first": not dense}

    def _lattice(self) -> tuple[list[int], bool]:
        """Return a write's stride in each dimension, and whether it then leaves no gap."""
        lines = [self._dimension(self.unclamped, dim) for dim in range(len(self.declared))]
        if not self.exact:
            return [1] * len(lines), False
        steps, filled = [], []
        for line in lines:
            apart = line.reverse().apply_range(line).deltas()
            step = max(apart.get_stride(0).to_python(), 1)
            jump = isl.Map.read_from_str(line.get_ctx(), f"{{ [x] -> [y] : y > x and (y - x) mod {step} = 0 }}")
            filled.append(line.union(line.apply_range(jump).intersect(line.apply_range(jump.reverse()))))
            steps.append(step)
        dense = not lines or reduce(isl.Map.flat_range_product, filled).is_subset(self.unclamped)
        return (steps, True) if dense else ([1] * len(lines), False)


def expression(function: isl.PwAff) -> int | str:
    """Return a number, or a formula in Python's syntax with `floor`."""
    function = function.coalesce().gist_params(function.domain().params())
    names = [function.get_dim_name(PARAM, k) or "" for k in range(function.dim(PARAM))]
    pieces = function.get_pieces()
    # isl may split off a case, such as the tail, on which another case's formula holds as well.
    general = [piece for piece in pieces if function.ne_set(isl.PwAff.from_aff(piece[1])).is_empty()]
    *cases, (_, last) = general[:1] or pieces
    otherwise = affine_of(last, PARAM)
    text = otherwise.text(names)
    for where, value in cases:
        parts = (" and ".join(f"{side.text(names)} >= 0" for side in part) for part in inequalities(where, PARAM))
        text = f"{affine_of(value, PARAM).text(names)} if {' or '.join(parts)} else {text}"
    return text if cases or otherwise.terms else otherwise.const


def _product(a: int | str, b: int | str) -> int | str:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    factors = [str(x) if str(x).isalnum() else f"({x})" for x in (a, b) if x != 1]
    return (a if b == 1 else b) if len(factors) == 1 else "*".join(factors)


def _divided(count: int | str, step: int) -> int | str:
    return -(-count // step) if isinstance(count, int) else f"floor((({count}) + {step - 1})/{step})"
