"""The values that a declaration gives a scalar or an array."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pycparser import c_ast

from autotile.errors import InputError
from autotile.frontends.c.unit import Node
from autotile.frontends.c.values import Value, Values, typed
from autotile.ir.affine import ZERO, Affine, constant
from autotile.ir.dtypes import i32
from autotile.ir.expr import Expr, Op, apply

_MOST_LISTED = 256  # elements of an array


class Initial(NamedTuple):
    shape: list[int]
    elements: dict[int, Value]  # by the place, row by row, from which on the value holds

    def at(self, indices: Sequence[Affine]) -> Value:
        place = sum((index * math.prod(self.shape[k + 1 :]) for k, index in enumerate(indices)), ZERO)

        def among(starts: list[int]) -> Expr:
            if not (half := len(starts) // 2):
                return typed(self.elements[starts[0]])
            test = apply("lt", place, constant(starts[half]))
            return Op("select", (test, among(starts[:half]), among(starts[half:])), self.elements[0].dtype)

        return Value(among(sorted(self.elements)), self.elements[0].dtype)


def fixed_shape(values: Values, node: Node) -> list[int]:
    """A dimension that is left open is 0."""
    shape = [values.integer(each, "the dimension") if each else ZERO for each in values.declared(node)[1]]
    if any(size.terms for size in shape):
        raise InputError(f"the dimensions of {node.name} change with the loops")
    return [size.const for size in shape]


def initial(values: Values, node: Node) -> Initial:
    dtype, shape = values.declared(node)[0], fixed_shape(values, node)
    if isinstance(node.type, c_ast.PtrDecl) or bool(shape) != isinstance(node.init, c_ast.InitList):
        raise InputError(f"{node.name} must be a parameter: it is a pointer, or a string")
    listed = dict(_listed(node.init, shape, 0))
    if len(listed) > _MOST_LISTED:
        raise InputError(f"{node.name} must be a parameter: it lists over the limit of {_MOST_LISTED} elements")
    if shape and not node.type.dim:
        shape[0] = max(listed, default=0) // math.prod(shape[1:]) + 1
    zeros = dict.fromkeys([0, *(place + 1 for place in listed if shape)], Value(ZERO, i32))
    given = zeros | {place: values.value(each) for place, each in listed.items()}
    return Initial(shape, {place: values.converted(value, dtype) for place, value in given.items()})


def _listed(node: Node, shape: Sequence[int], start: int) -> Iterator[tuple[int, Node]]:
    if not isinstance(node, c_ast.InitList):
        yield start, node
        return
    nested = {isinstance(each, c_ast.InitList) for each in node}
    if not shape or len(nested) > 1:
        raise InputError("give braces to all the rows of an array, or to none")
    for k, each in enumerate(node):
        yield from _listed(each, shape[1:], start + k * (math.prod(shape[1:]) if True in nested else 1))
