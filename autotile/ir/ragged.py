"""Loops whose bounds are read from integer inputs. A statement's domain holds every value that such a loop may take."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import Struct

from autotile.ir.affine import Affine, iterator
from autotile.ir.dtypes import i64, wrapped
from autotile.ir.expr import Const, Expr, Load, iterators, loads, substitute

OPERATORS: dict[str, Any] = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "mod")}
OPERATORS |= {"min": np.minimum, "max": np.maximum, "cast": lambda values: values}

Contents = Mapping[str, Any]  # the tensors that ragged bounds read, as arrays


class Ragged(Struct, frozen=True, cache_hash=True, dict=True):
    """`start <= loop < stop`. A bound that is None is affine, and so part of the domain."""

    loop: int
    start: Expr | None
    stop: Expr | None
    hull: range  # the values that keep its subscripts in bounds

    @property
    def limits(self) -> tuple[object, ...]:
        """A key that is equal for loops with the same bounds, whatever their depth."""
        return self.start, self.stop, self.hull

    @cached_property
    def reads(self) -> tuple[Load, ...]:
        return tuple(dict.fromkeys(load for bound in (self.start, self.stop) if bound for load in loads(bound)))

    @cached_property
    def groups(self) -> frozenset[int]:
        """The loops on which its bounds depend."""
        return frozenset(k for bound in (self.start, self.stop) if bound for k in iterators(bound))

    @cached_property
    def consecutive(self) -> int | None:
        """The loop `g`, if each range starts where that of `g - 1` stopped. Offsets are promised not to fall."""
        for g in sorted(self.groups) if self.start else ():
            following = [iterator(k) + int(k == g) for k in range(max(self.groups) + 1)]
            if self.start and substitute(self.start, following) == self.stop:
                return g
        return None

    def renumbered(self, places: Sequence[Affine]) -> Ragged:
        start, stop = (bound and substitute(bound, places) for bound in (self.start, self.stop))
        (loop,) = places[self.loop].iterators
        return Ragged(loop, start, stop, self.hull)

    def bounds(self, arrays: Contents, point: Any) -> tuple[Any, Any]:
        """Return the start and stop that the data gives, at one point or at arrays of points."""
        ends = ((self.start, self.hull.start), (self.stop, self.hull.stop))
        start, stop = (_value(bound, arrays, point) if bound else end for bound, end in ends)
        return start, stop


def with_groups(loops: Iterable[int], ragged: Iterable[Ragged]) -> frozenset[int]:
    """Return the loops, plus those on which the bounds of the ragged ones among them depend."""
    given = frozenset(loops)
    return given.union(*(bound.groups for bound in ragged if bound.loop in given))


def _value(node: Expr, arrays: Contents, point: Any) -> Any:
    if isinstance(node, Affine):
        return node.evaluate(point)
    if isinstance(node, Const):
        return int(node.value)
    if isinstance(node, Load):
        # Tiles also cover the corner that a triangular domain lacks. Nothing runs there, so any element will do.
        array = arrays[node.tensor]
        index = zip(node.subscripts, array.shape, strict=True)
        return np.int64(array[tuple(_value(sub, arrays, point) % size for sub, size in index)])
    exact = OPERATORS[node.op](*(_value(arg, arrays, point) for arg in node.args))
    return exact if node.dtype == i64 else wrapped(exact, node.dtype)
