"""What integer inputs are promised to hold. Analysis relies on it, and `run` checks it."""

from __future__ import annotations

import itertools
import math

from msgspec import Struct, structs

from autotile.ir.affine import Affine
from autotile.ir.expr import Const, Expr, Load, Op, iterators
from autotile.ir.kernel import Access, Kernel, Statement


class Scatter(Struct, frozen=True):
    index: Load
    axes: tuple[int, ...]  # of the index tensor: two of its elements could meet if they differ only along these


def scatter(statement: Statement, kernel: Kernel) -> Scatter | None:
    """For an assignment to `X[I[t]]` or `X[I[t] // c, I[t] % c]`, if X has room for distinct indices."""
    write, shape = statement.write, kernel.tensors[statement.write.tensor].shape
    index: Expr | None
    match [(own, size) for own, size in zip(write.subscripts, shape, strict=True) if not isinstance(own, Affine)]:
        case [(index, room)]:
            pass
        case [(Op("floordiv", (index, Const(step)) as args), pages), (Op("mod", same), size)] if same == args:
            room = pages * int(step) * (step <= size)
        case _:
            return None
    if statement.reduction or not isinstance(index, Load) or kernel.tensors[index.tensor].role != "input":
        return None
    if not all(isinstance(own, Affine) and (own.plain is not None or not own.terms) for own in index.subscripts):
        return None
    apart = {own.plain for own in write.subscripts if isinstance(own, Affine)}
    axes = tuple(dim for dim, own in enumerate(index.subscripts) if iterators(own) - apart)
    count = math.prod(kernel.tensors[index.tensor].shape[dim] for dim in axes)
    values = 1 << index.dtype.bits - index.dtype.name.startswith("i")
    return Scatter(index, axes) if 1 < count <= min(room, values) else None


def with_distinct_indices(kernel: Kernel) -> Kernel:
    """With each scatter marked, unless the kernel lets its indices repeat."""
    found = {s.name: own.index for s in kernel.statements if kernel.distinct and (own := scatter(s, kernel))}
    marked = (structs.replace(s, distinct=found[s.name]) if s.name in found else s for s in kernel.statements)
    return structs.replace(kernel, statements=tuple(marked)) if found else kernel


def promised(first: Statement, a: Access, second: Statement, b: Access) -> str:
    """What holds of any instances `i` and `o` that touch one element through these accesses, in isl's syntax."""
    found = []
    for own, other in itertools.product(first.ragged, second.ragged):
        if own.limits != other.limits or own.consecutive is None:
            continue
        differing = [
            f"i{own.loop} != o{other.loop}",
            *(f"i{k} != o{k}" for k in sorted(own.groups - {own.consecutive})),
        ]
        found.append(f"({' or '.join(differing)} or i{own.consecutive} = o{own.consecutive})")
    if first.distinct and first is second and a.writes and b.writes:
        found += [f"i{k} = o{k}" for k in sorted(iterators(first.distinct))]
    return " and ".join(found) or "true"
