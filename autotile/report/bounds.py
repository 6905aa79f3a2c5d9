"""What no plan of a kernel can beat on a target: the bytes that must cross, and the roofline."""

from __future__ import annotations

import math
from collections import Counter
from fractions import Fraction

from msgspec import Struct

from autotile.ir.expr import Load, iterators
from autotile.ir.kernel import Kernel, Statement
from autotile.model.roofline import one_loop_each, roofline
from autotile.polyhedral.contraction import factors_of
from autotile.search.planner import Planning


class Bounds(Struct, frozen=True):
    compulsory: int  # bytes, to read each input and write each output once
    traffic: int  # bytes; more than those where a matrix product is too large for the chip
    capacity: int  # of one core, in bytes
    roofs: dict[str, int]  # cycles, of DDR and of each pipe at its peak on all cores. The largest is the plan's floor


def bounds(planning: Planning) -> Bounds:
    kernel, target = planning.source, planning.target
    least = roofline(kernel, target)
    compulsory = math.ceil(least.read_bytes + least.written_bytes)
    capacity = sum(len(room) for memory in target.tiled_memory.values() for room in memory.free)
    products = (_product_bytes(kernel, statement, capacity) + least.written_bytes for statement in kernel.statements)
    return Bounds(compulsory, max(compulsory, math.floor(max(products))), capacity, least.roofs)


def _product_bytes(kernel: Kernel, statement: Statement, capacity: int) -> Fraction:
    """Return the least that a matrix product moves besides its finished results, and 0 for any other statement.

    This is the argument of Hong and Kung with the constant of Smith, Lowery, Langou and van de Geijn, in bytes.
    With elements of a, b and c bytes, any sqrt(capacity^3 / abc) multiplications touch 3 x capacity bytes
    (Loomis and Whitney), of which a core holds a third at most. So F of them bring in 2 F sqrt(abc / capacity),
    however many cores share them. A sum that starts from zero counts as brought in: each one but the first of
    its element stands for a store of a partial sum.
    """
    result, factors = statement.write.element, factors_of(statement.value)
    operands = [load for load in factors if isinstance(load, Load) and kernel.tensors[load.tensor].role == "input"]
    if statement.reduction != "add" or not statement.rectangular or statement.guard or statement.ragged:
        return Fraction()
    if len(factors) != 2 or len({load.tensor for load in operands}) != 2:
        return Fraction()
    matrices, extents = [*operands, result], [len(values) for values in statement.ranges]
    users = Counter(k for matrix in matrices for k in iterators(matrix))
    shared = all(users[k] > 1 for k, extent in enumerate(extents) if extent > 1)
    if not shared or not all(one_loop_each(matrix.subscripts) for matrix in matrices):
        return Fraction()
    widths = math.prod(Fraction(matrix.dtype.bits, 8) for matrix in matrices)
    brought = math.isqrt(math.floor(4 * math.prod(extents) ** 2 * widths / max(capacity, 1)))
    return brought - Fraction(math.prod(extents[k] for k in iterators(result)) * result.dtype.bits, 8)
