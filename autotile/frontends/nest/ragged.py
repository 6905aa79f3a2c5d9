"""Reads the bounds of a ragged loop, and finds how far its subscripts let it run."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress

from autotile.errors import InputError
from autotile.frontends.nest.values import Scope, called, indices
from autotile.frontends.nesting import Variable
from autotile.ir.affine import Affine
from autotile.ir.dtypes import Kind
from autotile.ir.expr import Expr, Load, Op, walk
from autotile.ir.ragged import OPERATORS
from autotile.ir.size import symbols_in


def bound(scope: Scope, node: ast.expr) -> Expr:
    """Return a loop bound, which must be affine or computed from elements that are marked as `ragged`."""
    with scope.at(node):
        value, text = scope.value(node, indexing=True), ast.unparse(node)
        if isinstance(value, Affine):
            return value
        parts = list(walk(value))
        loads = [part for part in parts if isinstance(part, Load)]
        if not loads or any(part.dtype.kind is not Kind.INT for part in parts):
            raise InputError(f"the bound {text} is not an integer, affine in loops and sizes")
        if any(isinstance(part, Op) and part.op not in OPERATORS for part in parts):
            raise InputError(f"the bound {text} may only use + - * // % min and max")
        if not all(load.is_affine for load in loads):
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


def hull(scope: Scope, body: Sequence[ast.AST], counter: Affine) -> str | None:
    """Return the constraint that keeps in bounds every subscript that uses only this loop, or None if there is none.

    A condition may be what keeps the subscripts under it in bounds. So those count only if there are no others, and
    then the loop can run as far as any one branch allows.
    """
    always: dict[str, None] = {}
    branches: list[Sequence[ast.AST]] = []

    def visit(node: ast.AST) -> None:
        match node:
            case ast.If(test) | ast.IfExp(test):
                branches.extend(arm if isinstance(arm, list) else [arm] for arm in (node.body, node.orelse))
                return visit(test)
            case ast.Subscript(ast.Name(tensor)) if isinstance(variable := scope.names.get(tensor), Variable):
                for index, size in zip(indices(node), variable.shape, strict=False):
                    form = None if any(s.high is None for s in symbols_in([size])) else _form(scope, index)
                    if form and form.iterators == counter.iterators:
                        always[f"0 <= {form.text()} < {size}"] = None
        for child in ast.iter_child_nodes(node):
            visit(child)

    for node in body:
        visit(node)
    limits = () if always else (hull(scope, branch, counter) for branch in branches)
    return " and ".join(always) or " or ".join(f"({limit})" for limit in limits if limit) or None


def _form(scope: Scope, index: ast.expr) -> Affine | None:
    """Return the subscript if it is affine in the names defined so far and grows without limit, else None."""
    if all(part.id in scope.names or part.id in scope.constants for part in ast.walk(index) if type(part) is ast.Name):
        with suppress(InputError):  # the error is raised again when its statement is read
            form = scope.value(index)
            return form if isinstance(form, Affine) and (form.linear or len(form.terms) == 1) else None
    return None
