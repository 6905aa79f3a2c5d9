"""One isl context with its parsed sets and maps.

Kernels hold isl's text rather than its objects, so they compare, hash and cross threads freely.
Each call into autotile makes its own `Isl`, in the context of its thread.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import islpy as isl
import numpy as np

from autotile.errors import InputError
from autotile.ir.affine import Affine, constant, iterator

MAX_STEPS = 1_000_000  # for one statement; those of real kernels take under 30,000
SET, IN, OUT, PARAM, DIV = (getattr(isl.dim_type, n) for n in ("set", "in_", "out", "param", "div"))


def space(count: int, letter: str = "i") -> str:
    return f"[{', '.join(f'{letter}{k}' for k in range(count))}]"


def set_text(count: int, constraints: Iterable[str]) -> str:
    """The set of [i0, i1, ...] that meet all the constraints."""
    return f"{{ {space(count)} : {' and '.join(f'({c})' for c in constraints) or 'true'} }}"


def box_constraints(ranges: Iterable[range]) -> list[str]:
    return [f"{r.start} <= i{k} < {r.stop}" for k, r in enumerate(ranges)]


def affine_of(aff: isl.Aff, kind: isl.dim_type) -> Affine:
    """An isl expression of integer value over its inputs or over its parameters."""
    denominator = aff.get_denominator_val()
    total = constant(aff.get_constant_val().mul(denominator).to_python())
    for k in range(aff.dim(kind)):
        total += iterator(k) * aff.get_coefficient_val(kind, k).mul(denominator).to_python()
    for k in range(aff.dim(DIV)):
        if coefficient := aff.get_coefficient_val(DIV, k).mul(denominator).to_python():
            total += affine_of(aff.get_div(k), kind) * coefficient
    return total // denominator.to_python()


def inequalities(points: isl.Set, kind: isl.dim_type) -> list[tuple[Affine, ...]]:
    """A set as alternatives, each a tuple of expressions that are all at least 0."""
    parts = []
    for part in points.compute_divs().get_basic_sets():
        sides = [(affine_of(c.get_aff(), kind), c.is_equality()) for c in part.get_constraints()]
        parts.append((*(side for side, _ in sides), *(side * -1 for side, equal in sides if equal)))
    return parts


def contains(points: isl.Set, values: Sequence[Any]) -> Any:
    """Which of some points lie in the set. `values` has an array for each dimension."""
    inside = np.zeros(len(values[0]), bool)
    for part in inequalities(points, IN):
        inside |= reduce(np.logical_and, (side.evaluate(values) >= 0 for side in part), np.True_)
    return inside


class _Thread(threading.local):
    """islpy never frees a context that has been used, so a thread keeps one. Whoever needs an option sets it first."""

    def __init__(self) -> None:
        self.context = isl.Context()


_THREAD = _Thread()


class Isl:
    def __init__(self) -> None:
        self.context = _THREAD.context
        self.parameters: list[str] = []  # that any text may use without declaring them
        self._sets: dict[str, isl.Set] = {}
        self._maps: dict[str, isl.Map] = {}
        self._boxes: dict[str, tuple[tuple[range, ...], bool] | None] = {}

    @contextmanager
    def limited(self) -> Iterator[None]:
        """A few divisions or != can take isl for ever. Steps are counted, so that every machine refuses the same."""
        self.context.reset_operations()
        self.context.set_max_operations(MAX_STEPS)
        try:
            yield
        except isl.Error:  # its parser reports running out as a syntax error
            cause = f"its bounds, conditions and subscripts take over the limit of {MAX_STEPS:,} steps to analyse"
            raise InputError(f"{cause}; use fewer of %, // and !=") from None
        finally:
            self.context.set_max_operations(0)

    def _complete(self, text: str) -> str:
        return f"[{', '.join(self.parameters)}] -> {text}" if self.parameters and text.startswith("{") else text

    def set(self, text: str) -> isl.Set:
        if text not in self._sets:
            self._sets[text] = isl.Set.read_from_str(self.context, self._complete(text))
        return self._sets[text]

    def map(self, text: str) -> isl.Map:
        if text not in self._maps:
            self._maps[text] = isl.Map.read_from_str(self.context, self._complete(text))
        return self._maps[text]

    def box(self, text: str) -> tuple[tuple[range, ...], bool] | None:
        """The ranges that bound a set, and whether it fills them. None if it is empty."""
        if text not in self._boxes:
            points = self.set(text)
            if points.is_empty():
                self._boxes[text] = None
            else:
                ranges = self.ranges(points)
                full = self.set(set_text(len(ranges), box_constraints(ranges)))
                self._boxes[text] = ranges, full.is_subset(points)
        return self._boxes[text]

    @staticmethod
    def ranges(points: isl.Set) -> tuple[range, ...]:
        """Of a bounded set that is not empty."""
        return tuple(
            range(points.dim_min_val(k).to_python(), points.dim_max_val(k).to_python() + 1)
            for k in range(points.dim(SET))
        )
