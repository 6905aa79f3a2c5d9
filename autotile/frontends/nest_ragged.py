"""Reads the bounds of a ragged loop, and finds how far its subscripts let it run."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress

from autotile.errors import InputError
from autotile.frontends.nest_values import Scope, Variable, called, indices
from autotile.ir.affine import Affine
from autotile.ir.dtypes import Kind
from autotile.ir.expr import Expr, Load, Op, walk
from autotile.ir.ragged import OPERATORS


def bound(scope: Scope, node: ast.expr) -> Expr:
    """Affine, or made of elements that are marked as `ragged`."""
    with scope.at(node):
        value, text = scope.value(node), ast.unparse(node)
        if isinstance(value, Affine):
            return value
        parts = list(walk(value))
        loads = [part for part in parts if isinstance(part, Load)]
        if not loads or any(part.dtype.kind is not Kind.INT for part in parts):
            raise InputError(f"the bound {text} is not an integer, affine in loops and sizes")
        if any(isinstance(part, Op) and part.op not in OPERATORS for part in parts):
            raise InputError(f"the bound {text} may only use + - * // % min and max")
        if not all(isinstance(index, Affine) for load in loads for index in load.subscripts):
            raise InputError(f"the bound {text} has a subscript that is itself read from data")
        if unmarked := next(_unmarked(scope, node), None):
            raise InputError(f"the bound {text} is not affine: it reads data, so write ragged({unmarked})")
        return value


def _unmarked(scope: Scope, node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Call(function) if called(function) == "ragged":
            pass
        case ast.Subscript(ast.Name(name)) | ast.Name(name) if isinstance(scope.names.get(name), Variable):
            yield ast.unparse(node)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _unmarked(scope, child)


def hull(scope: Scope, body: list[ast.stmt], name: str, counter: Affine) -> list[str]:
    """The constraints that keep in bounds each subscript of this loop alone.

    One under a condition counts only if there is no other: the condition may be there to keep it in bounds.
    """
    found: dict[bool, dict[str, None]] = {False: {}, True: {}}

    def visit(node: ast.AST, conditional: bool) -> None:
        match node:
            case ast.Subscript(ast.Name(tensor)) if isinstance(own := scope.names.get(tensor), Variable):
                for index, size in zip(indices(node), own.tensor.shape[len(own.private) :], strict=False):
                    if size and (form := _form(scope, index)) and form.iterators == counter.iterators:
                        found[conditional][f"0 <= {form.text()} < {size}"] = None
        for child in ast.iter_child_nodes(node):
            visit(child, conditional or (isinstance(node, ast.If | ast.IfExp) and child is not node.test))

    for node in body:
        visit(node, False)
    if not found[False] and not found[True]:
        raise InputError(f"nothing limits the ragged loop {name}: some tensor of known size needs it as a subscript")
    return list(found[False] or found[True])


def _form(scope: Scope, index: ast.expr) -> Affine | None:
    """The subscript, if it is affine in what is defined so far and grows without limit."""
    if all(part.id in scope.names or part.id in scope.constants for part in ast.walk(index) if type(part) is ast.Name):
        with suppress(InputError):  # which its own statement will raise
            form = scope.value(index)
            return form if isinstance(form, Affine) and (form.linear or len(form.terms) == 1) else None
    return None
