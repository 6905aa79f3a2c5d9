"""What decides whether a kernel's tensors are found in the L2 cache."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, NamedTuple

from autotile.ir.expr import Expr, Op, iterators, walk
from autotile.ir.kernel import Kernel, Statement

_Writers = dict[tuple[Expr, tuple[int, ...]], list[Expr]]  # the values of each element, within one nest of loops


class Residence(NamedTuple):
    working_set: Any = 0  # the bytes of the parameters that the kernel uses
    # The inputs of a kernel with a weighted sum are mostly weights or cached keys, which no recent kernel has touched.
    cold_inputs: bool = False


def residence(kernel: Kernel) -> Residence:
    used = dict.fromkeys(access.tensor for statement in kernel.statements for access in statement.accesses)
    parameters = (tensor for name in used if (tensor := kernel.tensors[name]).role != "temporary")
    bits = sum(math.prod(tensor.shape) * tensor.dtype.bits for tensor in parameters)
    writers: _Writers = defaultdict(list)
    for statement in kernel.statements:
        writers[statement.write.element, statement.nest] += [] if statement.reduction else [statement.value]
    return Residence(bits // 8, any(_weighs(s, writers) for s in kernel.statements if s.reduction == "add"))


def _weighs(total: Statement, writers: _Writers) -> bool:
    """Whether it sums a product in which one factor serves many of the other, as in any product with a matrix."""
    terms, seen = [total.value], set[Expr]()
    while terms:
        for node in set(walk(terms.pop())) - seen:
            seen.add(node)
            terms += writers.get((node, total.nest), ())  # a part of the term that has a name
            if isinstance(node, Op) and node.op == "mul":
                left, right = map(iterators, node.args)
                if left != right and left & right & total.reduced:
                    return True
    return False
