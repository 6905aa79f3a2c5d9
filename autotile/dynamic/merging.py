"""Merges loops for all sizes, as the planner merges them at odd sizes, where it merges most.

isl takes no product of parameters, so the extent of a merged loop becomes a parameter itself.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import structs

from autotile.dynamic.ranges import Ranges
from autotile.errors import Infeasible
from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.builder import unique
from autotile.ir.expr import Expr, Load, iterators, rewrite, substitute
from autotile.ir.isl import box_text
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.size import MAX_EXTENT, Size, Symbol, between
from autotile.rewrite.editing import Rewrite
from autotile.rewrite.loop_merging import BLOCK_BITS, values_of, with_merged_loops


class Merged:
    """The `kernel` with its loops merged, and the `products` that its new parameters stand for."""

    def __init__(self, ranges: Ranges, ones: Sequence[str]) -> None:
        self.ranges, self.source = ranges, ranges.with_ones(ones)
        odd = {name: max(values[-1] - 1 | 1, values[0]) for name, values in ranges.running.items()}
        example = with_merged_loops(ranges.read(odd | dict.fromkeys(ranges.zeros, 0) | dict.fromkeys(ones, 1)))
        if [s.name for s in example.statements] != [s.name for s in self.source.statements]:
            raise Infeasible("the statements differ by size, so no loops are merged")
        self.products: dict[Size, Symbol] = {}
        self._joined: dict[str, set[int]] = {}  # by tensor, the dimensions that become part of the next
        pairs = enumerate(zip(self.source.statements, example.statements, strict=True))
        changed = {index: (old, new) for index, (old, new) in pairs if old.loops != new.loops}
        boxes = {index: self._box(old, new) for index, (old, new) in changed.items()}
        for old, new in zip(self.source.statements, example.statements, strict=True):
            if not self._only_in_runs(old, new):
                raise Infeasible(f"{old.name} tells the loops apart at some sizes, so none are merged")

        tensors = dict(self.source.tensors)
        for name in self._joined:
            shape = tuple(map(self._product, self._runs(name)))
            tensors[name] = structs.replace(tensors[name], shape=shape, declared=tensors[name].shape)
        sizes = self.source.sizes | {symbol.name: symbol.size for symbol in self.products.values()}
        edit = Rewrite(structs.replace(self.source, sizes=sizes, tensors=tensors))
        for index, (old, new) in changed.items():
            edit.replaced[index] = self._statement(edit, old, new, boxes[index])
        self.kernel: Kernel = edit.finished()

    @property
    def joins(self) -> bool:
        """Whether any loops are merged."""
        return bool(self._joined)

    def _box(self, old: Statement, new: Statement) -> list[range]:
        """Return the ranges of the merged statement, and note which dimensions it joins."""
        gone = {k for k, loop in enumerate(old.nest) if loop not in new.nest}
        box = dict(enumerate(old.ranges))
        for access in old.accesses:
            loops = [form.plain if isinstance(form, Affine) else None for form in access.subscripts]
            if joined := {dim for dim, k in enumerate(loops) if k in gone}:
                self._joined[access.tensor] = joined
                shape = self.source.tensors[access.tensor].shape
                for dim, k in enumerate(loops):
                    if joined.isdisjoint((dim - 1, dim)):
                        continue
                    if k is None or old.ranges[k] != between(0, shape[dim]) or not old.rectangular:
                        raise Infeasible(f"the loops do not span {access.tensor} at every size, so none are merged")
                    if dim not in joined:
                        run = self._runs(access.tensor)[dim - sum(other < dim for other in joined)]
                        box[k] = between(0, self._product(run))
        return [values for k, values in box.items() if k not in gone]

    def _only_in_runs(self, old: Statement, new: Statement) -> bool:
        """Whether joined dimensions hold just the merged loops, and nothing else has those.

        The example does not show that, since a term may vanish at its sizes.
        """
        merged = {k for k, name in enumerate(old.loops) if name not in new.loops}
        runs: set[tuple[Expr, ...]] = set()

        def without_runs(node: Expr) -> Expr:
            if not isinstance(node, Load) or not (joined := self._joined.get(node.tensor)):
                return node
            rest: list[Expr] = []
            for dims in self._dimensions(node.tensor):
                forms = tuple(node.subscripts[dim] for dim in dims)
                runs.update([forms] if dims[0] in joined else [])
                rest += [] if dims[0] in joined else forms
            return structs.replace(node, subscripts=tuple(rest))

        left = set().union(*(iterators(rewrite(value, without_runs)) for value in values_of(old)))
        in_runs = [form for run in runs for form in run]
        return merged.isdisjoint(left) and len(in_runs) == len(merged) and {*in_runs} == {*map(iterator, merged)}

    def _dimensions(self, tensor: str) -> list[range]:
        """Return the source's dimensions that make up each merged one."""
        ends = [dim + 1 for dim in range(len(self.source.tensors[tensor].shape)) if dim not in self._joined[tensor]]
        return [range(*pair) for pair in itertools.pairwise([0, *ends])]

    def _runs(self, tensor: str) -> list[list[Any]]:
        """Return their sizes."""
        return [[self.source.tensors[tensor].shape[dim] for dim in dims] for dims in self._dimensions(tensor)]

    def _product(self, sizes: Sequence[Any]) -> Any:
        product = math.prod(sizes)
        if not isinstance(product, Size) or product.is_affine:
            return product
        if product.ends[1] > MAX_EXTENT:
            raise Infeasible("a merged loop could be too long")
        name = unique(f"product{len(self.products)}", self.source.sizes)
        return self.products.setdefault(product, Symbol(name, *product.ends)).size

    def _statement(self, edit: Rewrite, old: Statement, new: Statement, box: list[range]) -> Statement:
        places = [iterator(new.nest.index(loop)) if loop in new.nest else ZERO for loop in old.nest]

        def in_view(node: Expr) -> Expr:
            if not isinstance(node, Load) or not (joined := self._joined.get(node.tensor)):
                return node
            return structs.replace(node, subscripts=tuple(s for n, s in enumerate(node.subscripts) if n not in joined))

        merged = structs.replace(old, loops=new.loops, nest=new.nest, domain=box_text(box))
        return edit.mapped(merged, lambda value: substitute(rewrite(value, in_view), places))

    def conditions(self) -> Iterator[Any]:
        """Yield formulas that are all 1 where the planner merges as much, so that a plan can express the answer."""
        bits: dict[tuple[Any, ...], int] = {}  # of the narrowest tensor whose rows end in these sizes
        for name in self._joined:
            run, width = self._runs(name)[-1], self.source.tensors[name].dtype.bits
            for row in (tuple(run[start:]) for start in range(1, len(run))):
                bits[row] = min(bits.get(row, width), width)
            yield from (self.ranges.formula(size) > 1 for size in run if len(run) > 1)
        yield from (self.ranges.formula(math.prod(row)) * width % BLOCK_BITS > 0 for row, width in bits.items())
