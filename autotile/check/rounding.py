"""How the order of a sum changes its rounding, and how sums in 16 bits drift.

A plan may reorder a sum or a product, and nothing else that rounds. So only their terms are nudged, and by about
as much as an order could matter: the square root of their number, in units of the last place, within limits.
A sum into a 16-bit float accumulates in f32, so it gets no more room than one into f32.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec import structs

from autotile.check.arrays import Array, numpy_type
from autotile.check.tensors import Contents
from autotile.ir.affine import Affine
from autotile.ir.dtypes import Kind, f32
from autotile.ir.expr import Expr, Load, Op, cast, iterators
from autotile.ir.kernel import Statement, Tensor
from autotile.ir.ragged import with_groups
from autotile.ir.tile_program import Band, Member

_FACTORS = 251  # random ones for each statement, which its instances share
_LEAST_ULPS, _MOST_ULPS = 4, 64
STRICTER = 1 / 4  # times the tolerance, on equal terms: it leaves two or three units in the last place
_TERMS = (1.0, 0.09)  # the second is for sums that are exact on ones, or that overflow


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


def narrow_sums(band: Band) -> list[Member]:
    """Return the float sums whose result, or any buffer of it, has fewer than 32 bits."""
    narrow = {buffer.tensor for buffer in band.buffers.values() if buffer.dtype.bits < 32}
    sums = (m for m in band.members if reorderable(m.statement) and m.statement.reduction == "add")
    return [
        member
        for member in sums
        if summed_loops(member.statement)
        and (member.statement.write.tensor in narrow or member.statement.write.element.dtype.bits < 32)
    ]


def steady_contents(random: Contents) -> Iterator[Contents]:
    """Return sets of contents on which a narrow sum drifts. In each, all floats have one value.

    On random terms the roundings of such a sum mostly cancel. On equal terms they all lean one way.
    """

    def contents(term: float, tensor: Tensor, box: Sequence[range]) -> Any:
        if tensor.dtype.kind < Kind.FLOAT:
            return random(tensor, box)
        return np.full([len(values) for values in box], term, numpy_type(tensor.dtype))

    return (partial(contents, term) for term in _TERMS)
