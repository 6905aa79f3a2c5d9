"""The statements of a kernel as they might round if their sums ran in another order.

A plan may reorder a sum or a product, and nothing else that rounds. So only their terms are nudged, and by about
as much as an order could matter: the square root of their number, in units of the last place, within limits.
A sum into a 16-bit float accumulates in f32, so it gets no more room than one into f32.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec import structs

from autotile.check.arrays import Array, numpy_type
from autotile.ir.affine import Affine
from autotile.ir.dtypes import Kind, f32
from autotile.ir.expr import Expr, Load, Op, cast, iterators
from autotile.ir.kernel import Statement
from autotile.ir.ragged import with_groups

_FACTORS = 251  # random ones for each statement, which its instances share
_LEAST_ULPS, _MOST_ULPS = 4, 64


def reorderable(statement: Statement) -> bool:
    return statement.reduction in ("add", "mul") and statement.write.element.dtype.kind >= Kind.FLOAT


def summed_loops(statement: Statement) -> list[int]:
    """Return the loops along which a statement may update one element again."""
    forms = (index for index in statement.write.subscripts if isinstance(index, Affine))
    apart = [k for index in forms if index.linear and len(index.terms) == 1 for k in index.iterators]
    offsets = (bound for bound in statement.ragged if bound.consecutive is not None)
    kept = with_groups(apart, offsets)
    return [k for k, values in enumerate(statement.ranges) if k not in kept and len(values) > 1]


def nudged(statements: Sequence[Statement], seed: int) -> tuple[list[Statement], dict[str, Array]]:
    """Return the statements, and the tables of factors that they read. Seeds 2n and 2n + 1 nudge in opposite ways."""
    terms: Counter[str] = Counter()
    for statement in filter(reorderable, statements):
        terms[statement.write.tensor] += math.prod(len(statement.ranges[k]) for k in summed_loops(statement))
    generator, result, tables = np.random.default_rng(seed // 2), list(statements), {}
    for place, statement in enumerate(statements):
        dtype = statement.write.element.dtype
        # What a sum starts from is one of its terms. In 16 bits, that would round back to what it was.
        if statement.write.tensor not in terms or (dtype.bits < 32 and not reorderable(statement)):
            continue
        wide = f32 if dtype.bits < 32 else dtype
        count = terms[statement.write.tensor]
        # The errors of a product's factors add up by themselves.
        ulps = 1 if statement.reduction == "mul" else min(max(math.sqrt(count), _LEAST_ULPS), _MOST_ULPS)
        # All lean one way, or a long sum of one sign would average them out.
        shifts = (generator.choice([-1, 1]) + generator.uniform(-1, 1, _FACTORS)) * (-1) ** seed
        factors = 1 + shifts * ulps * float(np.finfo(numpy_type(wide)).eps)
        table = Load(f"factors of statement {place}", (), wide)
        tables[table.tensor] = Array(factors.astype(numpy_type(wide)), [0])
        result[place] = structs.replace(statement, value=_scaled(statement.value, table))
    return result, tables


def _scaled(value: Expr, table: Load) -> Expr:
    """Of a product, only one side is scaled, so that a sum of them is still a matrix product."""
    if isinstance(value, Op) and value.op == "mul":
        return Op("mul", (_scaled(value.args[0], table), cast(value.args[1], table.dtype)), table.dtype)
    index = Affine.of((k, 7 + 6 * k) for k in iterators(value)) % _FACTORS
    return Op("mul", (cast(value, table.dtype), structs.replace(table, subscripts=(index,))), table.dtype)
