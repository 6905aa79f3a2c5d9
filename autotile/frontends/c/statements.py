"""Turns C's loops, conditions, declarations and assignments into statements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from pycparser import c_ast

from autotile.errors import InputError
from autotile.frontends.c.initialisers import Initial, fixed_shape, initial
from autotile.frontends.c.unit import Node, at, changed, names_in, position, walk
from autotile.frontends.c.values import OPERATORS, Value, Values, text_of, typed
from autotile.frontends.machine_arithmetic import as_reduction
from autotile.frontends.nesting import Context, Variable, affine_loop, declare
from autotile.ir.affine import Affine, constant, extremum, iterator
from autotile.ir.dtypes import DType, Kind, bool_, i32, i64
from autotile.ir.expr import Const, Expr, Load, Op, apply, constraint, loads, rewrite

_STEPS = {"++": 1, "p++": 1, "--": -1, "p--": -1}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "!=": "!="}
_LOOP = "a loop is `for (i = START; i < STOP; i += STEP)`, with <, <=, > or >=, and a constant step"


class Statements:
    def __init__(self, values: Values) -> None:
        self.values, self.builder = values, values.builder
        self.result: Node = None  # the type that the function returns
        self._loop_ids = itertools.count()

    def block(self, items: Sequence[Node], context: Context, last: bool = False) -> None:
        """If it is the `last` of the function, it may end in a `return`."""
        values = self.values
        values.names = values.names.new_child()
        for place, node in enumerate(items, 1):
            values.context = context
            with at(node), self.builder.isl.limited():
                if isinstance(node, c_ast.Decl):
                    self._declare(node, items[place:])
                elif isinstance(node, c_ast.Return) and last and place == len(items):
                    self._return(node)
                else:
                    self._statement(node, context)
        values.names = values.names.parents

    def _statement(self, node: Node, context: Context) -> None:
        match node:
            case c_ast.Compound() | c_ast.ExprList():
                self.block(list(node), context)
            case c_ast.For():
                self._loop(node, context)
            case c_ast.If():
                self._branches(node, context)
            case c_ast.Assignment():
                self._assign(node)
            case c_ast.UnaryOp(op=op) if op in _STEPS:
                self._update(node.expr, "add", Value(constant(_STEPS[op]), i32))
            case c_ast.Label():
                self._statement(node.stmt, context)
            case c_ast.EmptyStatement() | c_ast.Cast(expr=c_ast.ID()):
                pass
            case _:
                raise InputError(
                    f"a kernel holds only `for`, `if`, declarations and assignments, not `{text_of(node):.30}`"
                )

    def _declare(self, node: Node, later: Sequence[Node]) -> None:
        values = self.values
        dtype, dimensions = values.declared(node)
        first = initial(values, node) if node.init else None
        if (None in dimensions and not first) or ("static" in node.storage and "const" not in node.quals):
            raise InputError(f"{node.name} must be a parameter: it is a pointer, or static")
        written = set().union(*map(changed, later))
        if first and not dimensions and node.name not in written and not loads(first.elements[0].expr):
            values.names[node.name] = first.elements[0]
        elif dtype.kind is Kind.INT and any(node.name in counters(item) for item in later):
            values.names[node.name] = dtype
        else:
            shape = first.shape if first else fixed_shape(values, node)
            variable = values.names[node.name] = declare(
                self.builder, node.name, dtype, shape, "temporary", values.context
            )
            if first:
                self.initialise(variable, first, node)

    def initialise(self, variable: Variable, first: Initial, node: Node) -> None:
        values, tensor = self.values, variable.tensor
        outer, indices = values.context, []
        for size in first.shape:
            indices.append(index := iterator(len(values.context.loops)))
            values.context = values.context.inside("i", next(self._loop_ids), f"0 <= {index.text()} < {size}")
        self._add(Load(tensor.name, (*variable.private, *indices), tensor.dtype), first.at(indices), node)
        values.context = outer

    def _return(self, node: Node) -> None:
        if node.expr and not isinstance(node.expr, c_ast.Constant):  # which is only a status
            result = declare(self.builder, "result", self.values.declared(self.result)[0], (), "output", Context())
            self.store(result, self.values.value(node.expr), node)

    def _loop(self, node: Node, context: Context) -> None:
        values = self.values
        match node.init:
            case c_ast.DeclList(decls=[c_ast.Decl(name=name, init=first) as declaration]) if first:
                dtype = values.declared(declaration)[0]
            case c_ast.Assignment(op="=", lvalue=c_ast.ID(name=name), rvalue=first):
                if not isinstance(known := values.names.get(name), DType):
                    raise InputError(f"{name} is not declared as an integer, or already counts a loop")
                dtype = known
            case _:
                raise InputError(_LOOP)
        if name in changed(node.stmt) - redeclared(node.stmt) or dtype.kind is not Kind.INT:
            raise InputError(f"{name} must be an integer that only its `for` changes")
        start, step = values.integer(first, "the bound"), self._step(name, node.next)
        stop = extremum("min" if step > 0 else "max", self._stops(name, node.cond, step))
        index, limits = affine_loop(self.builder, context, start, stop, step)
        values.context = inner = context.inside(name, next(self._loop_ids), limits)
        if values.exact(values.converted(Value(index + step, i64), dtype)) != index + step:
            raise InputError(f"{name} wraps around in its type before the loop ends")
        values.names = values.names.new_child({name: Value(index, dtype)})
        if not (holds := constraint(values.condition(node.cond))) or not values.always(holds):
            raise InputError(f"{name} may be negative where it is compared as an unsigned number")
        self.block(
            without_exits(list(node.stmt) if isinstance(node.stmt, c_ast.Compound) else [node.stmt], c_ast.Continue),
            inner,
        )
        values.names = values.names.parents

    def _step(self, name: str, node: Node) -> int:
        match node:
            case c_ast.UnaryOp(op=op, expr=c_ast.ID(name=stepped)) if op in _STEPS and stepped == name:
                return _STEPS[op]
            case c_ast.Assignment(op="+=" | "-=" | "=", lvalue=c_ast.ID(name=stepped)) if stepped == name:
                after = (
                    node.rvalue if node.op == "=" else c_ast.BinaryOp(node.op[0], node.lvalue, node.rvalue, node.coord)
                )
                if not (step := self._offset(name, after)).terms and isinstance(step.const, int) and step.const:
                    return step.const
        raise InputError(_LOOP)

    def _stops(self, name: str, node: Node, step: int) -> list[Affine]:
        if isinstance(node, c_ast.BinaryOp) and node.op == "&&":
            return self._stops(name, node.left, step) + self._stops(name, node.right, step)
        if isinstance(node, c_ast.BinaryOp) and node.op in _MIRRORED:
            turned = name in names_in(node.right)
            moving, fixed = (node.right, node.left) if turned else (node.left, node.right)
            op = _MIRRORED[node.op] if turned else node.op
            offset = self._offset(name, moving)  # as in `i + 4 <= n`
            if op[0] == ("<" if step > 0 else ">") or (op == "!=" and abs(step) == 1):
                return [self.values.integer(fixed, "the bound") - offset + {"<=": 1, ">=": -1}.get(op, 0)]
        raise InputError(_LOOP)

    def _offset(self, name: str, node: Node) -> Affine:
        """Return what an expression adds to the variable of the loop that is being entered."""
        values, counter = self.values, iterator(len(self.values.context.loops))
        outer, values.names = values.context, values.names.new_child({name: Value(counter, i64)})
        values.context = outer.inside(name, -1, "true")
        offset = values.integer(node, "the bound") - counter
        values.context, values.names = outer, values.names.parents
        if counter.iterators & offset.iterators:
            raise InputError(_LOOP)
        return offset

    def _branches(self, node: Node, context: Context) -> None:
        condition, arms = self.values.condition(node.cond), [node.iftrue, node.iffalse]
        holds, fails = condition, apply("not", condition)
        read = names_in(node.cond)
        read |= self.values.unit.globals.keys() if read & self.values.unit.functions.keys() else set()
        if any(read & changed(arm) for arm in arms if arm):  # each statement would test it anew
            kept = declare(self.builder, "condition", bool_, (), "temporary", context)
            self.store(kept, Value(condition, bool_), node.cond)
            holds, fails = self.loaded(kept).expr, apply("not", self.loaded(kept).expr)
        for arm, test in zip(arms, (holds, fails), strict=True):
            if arm:
                self.block([arm], context.under(test))

    def _assign(self, node: Node) -> Value:
        chained = isinstance(node.rvalue, c_ast.Assignment)
        value = self._assign(node.rvalue) if chained else self.values.value(node.rvalue)
        if chained and len({load.tensor for load in loads(value.expr)}) < len(loads(value.expr)):
            raise InputError("the inner assignment may change its own subscript; write two statements")
        return self._update(node.lvalue, OPERATORS.get(node.op[:-1]), value)

    def _update(self, target: Node, op: str | None, value: Value) -> Value:
        values, old = self.values, self.values.value(target)
        if not isinstance(old.expr, Load):
            raise InputError(f"{text_of(target)} cannot be assigned to")
        self._add(old.expr, values.apply(op, old, value) if op else value, target)
        return old

    def loaded(self, scalar: Variable) -> Value:
        return Value(Load(scalar.tensor.name, scalar.private, scalar.tensor.dtype), scalar.tensor.dtype)

    def store(self, scalar: Variable, value: Value, node: Node) -> None:
        self._add(Load(scalar.tensor.name, scalar.private, scalar.tensor.dtype), value, node)

    def _add(self, write: Load, value: Value, node: Node) -> None:
        reduction, term = as_reduction(write, _short_circuited(typed(self.values.converted(value, write.dtype))))
        context, places = self.values.context, self.values.references
        places = places | ({write: place} if (place := position(node)) else {})
        add, where = self.builder.add, (context.loops, context.nest, context.domain)
        add(*where, write, term, reduction=reduction, guard=context.guard, positions=places)
        self.values.references.clear()


def without_exits(items: list[Node], exit_: type) -> list[Node]:
    """Return a body in which what follows `if (c) continue;`, or such a `return`, runs where c fails."""
    for place, node in enumerate(items):
        if isinstance(node, c_ast.If) and not node.iffalse:
            *before, last = [None, *node.iftrue] if isinstance(node.iftrue, c_ast.Compound) else [None, node.iftrue]
            if type(last) is exit_ and getattr(last, "expr", None) is None:
                arms = before[1:], without_exits(items[place + 1 :], exit_)
                return [
                    *items[:place],
                    c_ast.If(node.cond, *(c_ast.Compound(arm, node.coord) for arm in arms), node.coord),
                ]
    return items


def counters(node: Node) -> set[str]:
    """Return the variables that loops within the node count with, and that are declared outside those loops."""
    loops = (each for each in walk(node) if isinstance(each, c_ast.For) and isinstance(each.init, c_ast.Assignment))
    return set().union(*(changed(loop.init) for loop in loops))


def redeclared(node: Node) -> set[str]:
    return {each.name for each in walk(node) if isinstance(each, c_ast.Decl)}


def _short_circuited(value: Expr) -> Expr:
    """`i > 0 && A[i - 1]` reads A only where i > 0, which a select says."""

    def rule(node: Expr) -> Expr:
        match node:
            case Op("and" | "or" as op, (left, right)) if constraint(left) and loads(right):
                arms = (right, Const(False, bool_)) if op == "and" else (Const(True, bool_), right)
                return Op("select", (left, *arms), bool_)
        return node

    return rewrite(value, rule)
