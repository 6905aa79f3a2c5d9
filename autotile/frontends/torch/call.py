"""One operator of an exported program, with the ways to build its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from autotile.frontends.te import expressions as te
from autotile.frontends.torch.values import Graph, Index, Value, common, converted
from autotile.ir.dtypes import DType, f32, is_half, rounded
from autotile.ir.size import Size


class Call(NamedTuple):
    """An operator's function takes this, and then its arguments by their names in ATen's schema."""

    graph: Graph
    shape: tuple[int, ...]  # of the first result
    dtype: DType

    @property
    def wide(self) -> DType:
        """The type that PyTorch computes in, before it rounds the result."""
        return f32 if is_half(self.dtype) else self.dtype

    def axis(self, dim: int, value: Value | None = None) -> int:
        return range(max(len(value.shape if value else self.shape), 1))[dim]

    def element(self, operand: Any, index: Index) -> Any:
        if isinstance(operand, Value):
            return operand.broadcast(index)
        return self.graph.sizes.formula(operand) if isinstance(operand, Size) else operand

    def mapped(self, function: Callable[..., Any], *operands: Any, dtype: DType | None = None, work: int = 1) -> Value:
        """Return an elementwise result. The tensors among the operands are first converted, if there is a `dtype`."""
        graph = self.graph
        # What is broadcast would be computed again for each element.
        operands = tuple(graph.stored(x) if isinstance(x, Value) and x.shape != self.shape else x for x in operands)
        tensors = [operand for operand in operands if isinstance(operand, Value)]

        def element(index: Index) -> Any:
            elements = (self.element(operand, index) for operand in operands)
            return function(*(converted(x, dtype) if dtype and isinstance(x, te.Node) else x for x in elements))

        factors = common(self.shape, (tensor.factors for tensor in tensors))
        return graph.lazy(factors, self.dtype, element, work + sum(tensor.work for tensor in tensors))

    def arithmetic(self, function: Callable[..., Any], *operands: Any) -> Value:
        """One operation rounds once in any case, so it needs the wide type only for a number that would be rounded."""
        numbers = (x for x in operands if isinstance(x, int | float))
        exact = not is_half(self.dtype) or all(rounded(x, self.dtype) == x for x in numbers)
        same = all(x.dtype.bits <= self.dtype.bits for x in operands if isinstance(x, Value))
        return self.mapped(function, *operands, dtype=self.dtype if exact and same else self.wide)

    def reduced(
        self, op: str, value: Value, dims: Sequence[int], dtype: DType, term: Callable[[Index], Any] | None = None
    ) -> Value:
        """Return a reduction that keeps its dimensions. `term` takes the place of the value's own elements."""
        loops = {k: self.graph.loops(value.factors[k], "r") for k in dims}
        axes = [axis for digits in loops.values() for axis, _ in digits]

        def element(index: Index) -> te.Node:
            summand = converted((term or value.at)([loops.get(k, digits) for k, digits in enumerate(index)]), dtype)
            return te.reduction(op, summand, axes) if axes else summand

        factors = [() if k in loops else sizes for k, sizes in enumerate(value.factors)]
        return self.graph.compute(factors, dtype, element, {"add": "sum"}.get(op, op))
