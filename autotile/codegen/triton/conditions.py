"""Where an instruction acts. The compiler takes only a bound on one axis as a mask, so those are kept apart."""

from __future__ import annotations

from collections.abc import Collection
from functools import reduce
from typing import NamedTuple

from autotile.codegen.triton.accesses import Limits
from autotile.codegen.triton.expressions import Expressions
from autotile.codegen.triton.indices import maximands
from autotile.codegen.triton.values import Inexpressible, Value
from autotile.ir.affine import Affine, iterator
from autotile.ir.dtypes import bool_
from autotile.ir.expr import Expr, Op, conjuncts
from autotile.ir.tile_program import Compute


class Conditions(NamedTuple):
    """Where an instruction acts, beyond its tile."""

    scalars: list[Value]  # the same for all of a block
    limits: Limits
    others: list[Value]


def conditions_of(expressions: Expressions) -> Conditions:
    """Return those of the instruction that is being written."""
    node, indices = expressions.node, expressions.indices
    found = Conditions([], limits := {}, [])
    for axis in () if isinstance(node, Compute) and node.padded else node.axes:
        if (k := axis.variable) >= len(node.tile):
            raise Inexpressible(f"the elements of {node.write.tensor} that a tile writes are not one block")
        first, end = node.tile[k]
        starts = [start for start in maximands(axis.start) if start != first]
        known = indices.minimands(end) if k in expressions.blocks else [first + 1]
        limits[k] = starts, [stop for stop in indices.minimands(axis.stop) if stop not in known]
    for test in (part for whole in (node.mask, node.guard) if whole for part in conjuncts(expressions.placed(whole))):
        if not _as_limit(test, limits, expressions.blocks):
            value = expressions.value(test)
            (found.others if value.axes else found.scalars).append(value)
    for k in limits.keys() - expressions.blocks.keys():
        (starts, stops), place = limits.pop(k), node.tile[k][0]
        tests = [*(Op("ge", (place, a), bool_) for a in starts), *(Op("lt", (place, b), bool_) for b in stops)]
        found.scalars.extend(map(expressions.value, tests))
    return found


def _as_limit(test: Expr, limits: dict[int, tuple[list[Affine], list[Affine]]], blocks: Collection[int]) -> bool:
    """Add a test to the limits if it bounds one axis of a block, and return whether it does."""
    match test:
        case Op("ge", (Affine() as high, Affine() as low), _) if (
            len(moving := (high - low).iterators.intersection(blocks)) == 1
        ):
            (k,), side = moving, high - low
            step = dict(side.terms).get(k, 0)
            if k in limits and k not in (rest := side - iterator(k) * step).iterators:
                limits[k][step < 0].append(rest // -step + 1 if step < 0 else (rest // step) * -1)
                return True
    return False


def all_of(conditions: Conditions, expressions: Expressions) -> Value | None:
    """Return them as one value, or None if there are none."""
    tests = [*conditions.scalars]
    for k, (starts, stops) in conditions.limits.items():
        tests += expressions.indices.within(expressions.indices.axis(k, expressions.node.tile), starts, stops)
    tests += conditions.others
    return reduce(lambda a, b: expressions.operations.apply("and", [a, b], bool_), tests) if tests else None
