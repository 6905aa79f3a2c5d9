"""Proves from a kernel's promises that a value is never inf or NaN, so that its product with zero is zero.

Finite operands can overflow, as `f16(x)` and `x * y` do, so the proof is a bound on each part's magnitude.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from autotile.ir.affine import Affine
from autotile.ir.conversions import unwidened
from autotile.ir.dtypes import Kind, largest
from autotile.ir.expr import Const, Expr, Load, Op, loads
from autotile.ir.size import least, length, most
from autotile.polyhedral.scalars import Scalars, magnitude_bound

_ROUNDING = 1 + 2**-7  # no sum or product is rounded up by more
_MAX_CHAIN = 8  # of temporaries that are computed from one another


class _Bound(NamedTuple):
    magnitude: float
    promises: frozenset[str] = frozenset()  # the tensors whose promises the bound relies on


class Finiteness:
    def __init__(self, scalars: Scalars) -> None:
        self.scalars, self.kernel = scalars, scalars.kernel
        self.promised = self.kernel.promises.finite
        self._bounds: dict[tuple[Expr, int, int], _Bound | None] = {}
        self._named: dict[int, Mapping[Expr, str]] = {}

    def proof(self, values: Iterable[Expr], index: int) -> frozenset[str] | None:
        """Return the promises that prove these values of statement `index` finite, or None if there is no proof."""
        bounds = [self._bound(value, index, 0) for value in values]
        return _promises([bound for bound in bounds if bound]) if all(bounds) else None

    def _bound(self, value: Expr, index: int, chain: int) -> _Bound | None:
        if (key := (value, index, chain)) not in self._bounds:
            bound = self._from_parts(value, index, chain)
            if not bound or not bound.magnitude <= largest(value.dtype):
                name = self._promised_as(value, index)
                bound = _Bound(largest(value.dtype), frozenset([name])) if name else None
            self._bounds[key] = bound
        return self._bounds[key]

    def _from_parts(self, value: Expr, index: int, chain: int) -> _Bound | None:
        if isinstance(value, Const):
            return _Bound(max(abs(least(value.value)), abs(most(value.value))))
        if isinstance(value, Affine) and value.linear:
            return _Bound(magnitude_bound(value, self.kernel.statements[index].ranges))
        if isinstance(value, Affine) or value.dtype.kind < Kind.FLOAT:
            return _Bound(largest(value.dtype))
        if isinstance(value, Load):
            return self._from_writers(value.tensor, chain)
        match value:
            case Op("select", (Op("le", (Op("abs", (tested,)), Const(limit))), chosen, other)) if chosen == tested:
                rest = self._bound(other, index, chain)
                return rest and _Bound(max(limit, rest.magnitude), rest.promises)
        found = [self._bound(arg, index, chain) for arg in value.args]
        args = [bound for bound in found if bound]
        if len(args) < len(found):
            return None
        return _Bound(_magnitude(value.op, [arg.magnitude for arg in args]), _promises(args))

    def _from_writers(self, tensor: str, chain: int) -> _Bound | None:
        """Return a bound for a temporary that is only ever given finite values or terms, or else None."""
        statements, writers = self.kernel.statements, self.scalars.writers.get(tensor, [])
        if self.kernel.tensors[tensor].role != "temporary" or chain == _MAX_CHAIN:
            return None
        bounds, added = [], 0.0
        for w in writers:
            writer = statements[w]
            if writer.reduction not in (None, "add") or not (bound := self._bound(writer.value, w, chain + 1)):
                return None
            bounds.append(bound)
            if writer.reduction:  # rounding at most doubles what a term adds
                added += 2 * bound.magnitude * most(math.prod(map(length, writer.ranges)))
        return _Bound(max((bound.magnitude for bound in bounds), default=math.inf) + added, _promises(bounds))

    def _promised_as(self, value: Expr, index: int) -> str | None:
        if isinstance(value, Load) and value.tensor in self.promised:
            return value.tensor
        return self._scalars_of(index).get(value) if self.promised else None

    def _scalars_of(self, index: int) -> Mapping[Expr, str]:
        """Return the names of the promised scalars that a statement reads, keyed by their inlined definitions."""
        if index not in self._named:
            named: dict[Expr, str] = {}
            read = loads(self.kernel.statements[index].value)
            for _ in range(_MAX_CHAIN):
                defined = {load: value for load in read if (value := self.scalars.definition(load, index))}
                for load in defined:
                    if load.tensor in self.promised:
                        named.setdefault(unwidened(self.scalars.expanded(load, index)), load.tensor)
                read = [load for value in defined.values() for load in loads(value)]
            self._named[index] = named
        return self._named[index]


def _magnitude(op: str, args: Sequence[float]) -> float:
    """Return the largest magnitude that an operator gives for finite operands of these magnitudes."""
    match op:
        case "cast" | "neg" | "abs" | "max" | "min":
            return max(args)
        case "select":
            return max(args[1:])
        case "round" | "floor" | "ceil":
            return float(math.ceil(args[0]))
        case "add" | "sub":
            return sum(args) * _ROUNDING
        case "mul":
            return math.prod(args) * _ROUNDING
        case "tanh" | "erf" | "sin" | "cos":
            return 1
    return math.inf


def _promises(bounds: Iterable[_Bound]) -> frozenset[str]:
    return frozenset(name for bound in bounds for name in bound.promises)
