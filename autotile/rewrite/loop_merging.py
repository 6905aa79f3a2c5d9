"""Merges two loops, `h` and `w`, into one, `h_w`, where every tensor has them side by side and its rows are ragged."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

from msgspec import structs

from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.builder import unique
from autotile.ir.expr import Expr, Load, iterators, loads, rewrite, substitute
from autotile.ir.isl import box_text
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.size import MAX_EXTENT
from autotile.polyhedral.contraction import writes_once
from autotile.rewrite.editing import Rewrite
from autotile.rewrite.views import index_tensors

BLOCK_BITS = 256  # rows that are whole blocks need no padding, and gain nothing


def with_merged_loops(kernel: Kernel) -> Kernel:
    while merger := next(filter(None, (_Merger(kernel).closed(name) for name in _ragged_rows(kernel))), None):
        kernel = merger.merged()
    return kernel


def _ragged_rows(kernel: Kernel) -> list[str]:
    matrices = (
        tensor for tensor in kernel.tensors.values() if min(tensor.shape[-2:], default=1) > 1 < len(tensor.shape)
    )
    return [tensor.name for tensor in matrices if tensor.shape[-1] * tensor.dtype.bits % BLOCK_BITS]


def values_of(statement: Statement) -> list[Expr]:
    return [statement.write.element, statement.value, statement.guard or ZERO]


class _Merger:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.dims: dict[str, int] = {}  # by tensor, the first of the two dimensions
        self.pairs: dict[int, tuple[int, int]] = {}  # by statement, the two loops
        self.users: dict[str, list[int]] = defaultdict(list)
        for index, statement in enumerate(kernel.statements):
            for name in statement.tensors:
                self.users[name].append(index)

    def closed(self, name: str) -> _Merger | None:
        """Merge the tensor's last two dimensions, and all that this entails. Return None if that cannot be."""
        self.dims[name], pending = len(self.kernel.tensors[name].shape) - 2, [name]
        while pending:
            name = pending.pop()
            for index in self.users[name]:
                known = set(self.dims)
                if not self._follow(index, name):
                    return None
                pending += self.dims.keys() - known
        tensors = [self.kernel.tensors[name] for name in self.dims]
        plain = not any(tensor.fractal or tensor.dtype.bits < 8 for tensor in tensors)
        free = self.pairs and index_tensors(self.kernel).isdisjoint(self.dims) and all(map(self._may_move, self.pairs))
        return self if plain and free else None

    def _follow(self, index: int, name: str) -> bool:
        """Find the loops of a statement in the tensor's dimensions, and the dimensions that they have elsewhere."""
        statement = self.kernel.statements[index]
        elements = [load for value in values_of(statement) for load in loads(value)]
        first = next(load for load in elements if load.tensor == name).subscripts[self.dims[name] :][:2]
        a, b = (form.plain if isinstance(form, Affine) and not form.const else None for form in first)
        if a is None or b is None or a == b or self.pairs.setdefault(index, (a, b)) != (a, b):
            return False
        if not statement.rectangular or statement.ragged or statement.ranges[a].start or statement.ranges[b].start:
            return False
        if len(statement.ranges[a]) * len(statement.ranges[b]) > MAX_EXTENT:
            return False
        for load in (load for load in elements if load.tensor in self.dims or iterators(load) & {a, b}):
            places = [dim for dim, form in enumerate(load.subscripts) if iterators(form) & {a, b}]
            if [load.subscripts[dim] for dim in places] != list(first) or places[1] != places[0] + 1:
                return False
            whole = self.kernel.tensors[load.tensor].shape[places[1]] == len(statement.ranges[b])
            if not whole or self.dims.setdefault(load.tensor, places[0]) != places[0]:
                return False
        hidden = (rewrite(each, lambda node: ZERO if isinstance(node, Load) else node) for each in values_of(statement))
        return not any(iterators(value) & {a, b} for value in hidden)

    def _may_move(self, index: int) -> bool:
        """Whether the two loops are one directly inside the other for all their statements, or may be reordered."""
        statement, (a, b) = self.kernel.statements[index], self.pairs[index]
        depth = min(a, b)
        inside = [n for n, s in enumerate(self.kernel.statements) if s.nest[: depth + 1] == statement.nest[: depth + 1]]
        if inside == [index] and statement.write.tensor not in statement.inputs:
            return bool(statement.reduction) or writes_once(statement)
        shared = (self.kernel.statements[n].nest[: b + 1] == statement.nest[: b + 1] for n in inside)
        return b == a + 1 and all(shared) and all(self.pairs.get(n) == (a, b) for n in inside)

    def merged(self) -> Kernel:
        edit = Rewrite(self.kernel)
        for name, dim in self.dims.items():
            tensor = self.kernel.tensors[name]
            shape = (*tensor.shape[:dim], tensor.shape[dim] * tensor.shape[dim + 1], *tensor.shape[dim + 2 :])
            edit.builder.tensors[name] = structs.replace(tensor, shape=shape, declared=tensor.declared or tensor.shape)
        taken = {loop for statement in self.kernel.statements for loop in statement.loops}
        for index, (a, b) in self.pairs.items():
            old = self.kernel.statements[index]
            kept = [k for k in range(len(old.loops)) if k != a]
            loops = tuple(unique(f"{old.loops[a]}_{old.loops[b]}", taken) if k == b else old.loops[k] for k in kept)
            ranges = [range(len(old.ranges[a]) * len(old.ranges[b])) if k == b else old.ranges[k] for k in kept]
            new = structs.replace(old, loops=loops, nest=tuple(old.nest[k] for k in kept), domain=box_text(ranges))
            places = [iterator(kept.index(k)) if k != a else ZERO for k in range(len(old.loops))]
            edit.replaced[index] = edit.mapped(new, partial(self._in_view, places))
        return edit.finished()

    def _in_view(self, places: list[Affine], value: Expr) -> Expr:
        def joined(node: Expr) -> Expr:
            if not isinstance(node, Load) or (dim := self.dims.get(node.tensor)) is None:
                return node
            return Load(node.tensor, (*node.subscripts[:dim], *node.subscripts[dim + 1 :]), node.dtype)

        return substitute(rewrite(value, joined), places)
