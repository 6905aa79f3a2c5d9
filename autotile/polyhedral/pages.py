"""Recognises a tensor that is read through a table of pages, as in `K[Table[b, j // 128], j % 128, d]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from autotile.ir.affine import Affine, iterator
from autotile.ir.expr import Expr, Load, iterators


class Pages(NamedTuple):
    loop: int
    rows: int  # of one page


def pages_of(subscripts: Sequence[Expr]) -> Pages | None:
    """Return the loop that runs through the pages, if one subscript is from a table and another is the row."""
    match [index for index in subscripts if not isinstance(index, Affine)]:
        case [Load(_, entry) as table] if table.is_affine:
            pass
        case _:
            return None
    for k in sorted(iterators(table)):
        page, *others = (form for form in entry if k in iterators(form))
        along = [index for index in subscripts if index is not table and k in iterators(index)]
        if others or len(along) != 1 or not isinstance(row := along[0], Affine) or row is subscripts[-1]:
            continue
        rows = max((abs(times) for _, times in row.terms), default=1)
        if rows > 1 and row == iterator(k) % rows and isinstance(page, Affine):
            return Pages(k, rows) if k not in (page - iterator(k) // rows).iterators else None
    return None
