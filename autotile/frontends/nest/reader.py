"""Reads a loop nest written in Python syntax. The text is parsed and never executed."""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from collections.abc import Mapping
from functools import partial

from autotile.errors import InputError, Position, unknown
from autotile.frontends.arithmetic import Arithmetic, Types
from autotile.frontends.nest.conditions import Implications, assignments, is_overwritten, keeps_place
from autotile.frontends.nest.privatisation import privatised
from autotile.frontends.nest.ragged import bound, hull
from autotile.frontends.nest.syntax import parse_nest, plain_spaces
from autotile.frontends.nest.values import OPERATORS, Scope, called
from autotile.frontends.nesting import Context, Variable, affine_loop, declare, mark_outputs
from autotile.frontends.open_builder import OpenBuilder
from autotile.ir.affine import Affine, constant, iterator
from autotile.ir.builder import KernelBuilder, OutOfBounds
from autotile.ir.conversions import converted, summand
from autotile.ir.dtypes import bool_, f32, is_half, promote
from autotile.ir.expr import MAX_DEPTH, Const, Expr, Load, Op, apply, combined, loads, number
from autotile.ir.isl import box_constraints, set_text
from autotile.ir.kernel import Access, Kernel, Promises, Role
from autotile.ir.promises import with_promises
from autotile.ir.ragged import Ragged

_PROMISES = Promises.__struct_fields__


def read_nest(
    text: str,
    file: str,
    sizes: Mapping[str, int],
    function: str | None = None,
    constants: Mapping[str, float] | None = None,
    builder: OpenBuilder | None = None,
    types: Types | None = None,
) -> Kernel:
    """Return the kernel in `text`. `sizes` override the file's defaults, and `constants` are defaults from outside it.

    With a `builder`, sizes may be unknown. `types` is shared with readings of the same text at other sizes.
    """
    text = plain_spaces(text)
    types = types or Types()
    types.place = 0
    assembler = builder or KernelBuilder()
    assembler.isl.admit(sizes.values())
    scope = Scope(file, text, sizes, constants or {}, Arithmetic(assembler, 0, Context().domain, types))
    if builder:
        scope.symbol = builder.symbol
        builder.read_again = lambda more, *rest: read_nest(text, file, {**sizes, **more}, function, constants, *rest)
    functions = {}
    for node in parse_nest(text, file, function):
        with scope.at(node):
            if isinstance(node, ast.FunctionDef):
                functions[node.name] = node
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                scope.define(node)
            elif not isinstance(node, ast.Import | ast.ImportFrom) and not _says_nothing(node):
                raise InputError("only sizes and functions may stand outside a function")
    if function is not None and function not in functions:
        raise unknown("function", function, functions, file)
    if not functions:
        raise InputError("there is no function; a kernel is `def name(X: f16[N], ...):` with loops", file)
    if function is None and len(functions) > 1:
        raise InputError(f"name one of its functions, as FILE:function: {', '.join(functions)}", file)
    return _Reader(scope, assembler).read(functions[function or next(iter(functions))])


def _says_nothing(node: ast.stmt) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


class _Reader:
    def __init__(self, scope: Scope, builder: KernelBuilder) -> None:
        self.scope, self.builder, self.types = scope, builder, scope.arithmetic.types
        self.loop_ids = itertools.count()
        self.written: set[str] = set()
        self.bounding: dict[str, Position] = {}  # the tensors in ragged bounds
        self.promises: list[tuple[Promises, ast.expr]] = []
        self.conditions = 0  # how many `if`s are open
        self.assignments = Counter[str]()  # to each name in the text
        self.scalars: dict[Load, Expr] = {}  # those that are set once, from inputs

    def read(self, function: ast.FunctionDef) -> Kernel:
        arguments = function.args
        self.assignments.update(name for name, _ in assignments(function.body))
        with self.scope.at(function):
            if arguments.vararg or arguments.kwarg or arguments.defaults or any(arguments.kw_defaults):
                raise InputError("parameters are tensors, with no defaults, * or **")
            for parameter in arguments.posonlyargs + arguments.args + arguments.kwonlyargs:
                with self.scope.at(parameter):
                    if parameter.annotation is None:
                        raise InputError(f"{parameter.arg} needs a type, such as `{parameter.arg}: f16[M, K]`")
                    self.declare(parameter.arg, parameter.annotation, "input", Context())
            self.block(privatised(function.body), Context())
            for name, place in self.bounding.items():
                if name in self.written or self.builder.tensors[name].role != "input":
                    raise InputError(f"{name} is in a ragged bound, so it must be an input, never written", place)
            mark_outputs(self.builder, self.written, function.name)
            kernel = self.builder.kernel(function.name, self.scope.sizes)
        for promise, node in self.promises:
            with self.scope.at(node):
                kernel = with_promises(kernel, promise)
        self.scope.check_overrides()
        return kernel

    def declare(self, name: str, annotation: ast.expr, role: Role, context: Context) -> None:
        if name in self.scope.names:
            raise InputError(f"{name} is already defined")
        self.scope.names[name] = declare(self.builder, name, *self.scope.annotation(annotation), role, context)

    def block(self, body: list[ast.stmt], context: Context) -> None:
        defined = len(self.scope.names)
        for node in body:
            with self.scope.at(node), self.builder.isl.limited():
                self.statement(node, context)
        while len(self.scope.names) > defined:
            self.scope.names.popitem()

    def statement(self, node: ast.stmt, context: Context) -> None:
        self.scope.arithmetic = Arithmetic(self.builder, len(context.loops), context.domain, self.types)
        match node:
            case ast.For(orelse=[]):
                self.loop(node, context)
            case ast.If(test, body, orelse):
                with self.scope.at(test):
                    holds, fails = self.branches(node, self.scope.condition(test), context)
                self.conditions += 1
                self.block(body, holds)
                self.block(orelse, fails)
                self.conditions -= 1
            case ast.AnnAssign(ast.Name(name) as target, annotation, value):
                self.declare(name, annotation, "temporary", context)
                if value is not None:
                    self.assign(target, None, value, context, once=self.assignments[name] == 1)
            case ast.Assign([target], value):
                self.assign(target, None, value, context)
            case ast.AugAssign(target, op, value) if type(op) in OPERATORS:
                self.assign(target, OPERATORS[type(op)], value, context)
            case ast.Assert(test):
                if self.conditions:
                    raise InputError("a promise holds for a whole tensor, so it cannot stand under an `if`")
                self.promise(test)
            case _ if not _says_nothing(node):
                raise InputError(
                    "a kernel holds only `for ... in range`, `if`, declarations and assignments, and promises"
                )

    def promise(self, test: ast.expr) -> None:
        with self.scope.at(test):
            match test:
                case ast.BoolOp(ast.And(), parts):
                    for part in parts:
                        self.promise(part)
                case ast.Call(function, [_, *_] as args, []) if (kind := called(function)) in _PROMISES:
                    self.promises += [(Promises(**{kind: (self.promised(kind, arg),)}), arg) for arg in args]
                case ast.Call(function) if called(function) not in _PROMISES:
                    raise unknown("promise", called(function), _PROMISES)
                case _:
                    raise InputError("an assert states a promise: `assert distinct(TENSOR)` or `assert finite(TENSOR)`")

    def promised(self, kind: str, node: ast.expr) -> str:
        """Return the tensor's name in the kernel, which has a suffix if the source declares that name twice."""
        if not isinstance(node, ast.Name):
            raise InputError(f"{kind} takes the name of a whole tensor, not {ast.unparse(node):.80}")
        variable = self.scope.names.get(node.id)
        return variable.tensor.name if isinstance(variable, Variable) else node.id

    def known(self, context: Context) -> Implications:
        return Implications(self.builder.isl, len(context.loops), context.domain, context.ragged, self.scalars)

    def branches(self, node: ast.If, condition: Expr, context: Context) -> tuple[Context, Context]:
        """Each statement evaluates its guard anew, so a condition that the branches change is kept in a bool."""
        if not is_overwritten(node):
            return context.under(condition), context.under(apply("not", condition))
        kept, affine = (
            declare(self.builder, "condition", bool_, (), "temporary", context),
            self.known(context).of(condition),
        )
        element = Load(kept.tensor.name, kept.private, bool_)
        value = Op("select", (affine, condition, Const(False, bool_)), bool_) if affine else condition
        self.add(element, value, context, self.scope.position(node.test))
        return (context.under(affine) if affine else context).under(element), context.under(apply("not", element))

    def loop(self, node: ast.For, context: Context) -> None:
        match node:
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), [_, *more] as args, [])) if len(more) < 3:
                pass
            case _:
                raise InputError("a loop is `for name in range(...)`")
        if name in self.scope.names:
            raise InputError(f"{name} is already defined")
        bounds = [bound(self.scope, arg) for arg in args]
        start, stop = bounds[:2] if len(bounds) > 1 else (constant(0), bounds[0])
        step = number(bounds[2]) if len(bounds) > 2 else 1
        if not isinstance(step, int) or step == 0:
            raise InputError("the step of a loop is a constant other than 0")
        counter, ragged = iterator(len(context.loops)), list[Ragged]()
        if isinstance(start, Affine) and isinstance(stop, Affine):
            self.scope.names[name], limits = affine_loop(self.builder, context, start, stop, step)
        elif step != 1:
            raise InputError("the step of a ragged loop is 1")
        else:
            self.scope.names[name] = counter
            ends = [f"{counter.text()} >= {start.text()}"] if isinstance(start, Affine) else []
            ends += [f"{counter.text()} < {stop.text()}"] if isinstance(stop, Affine) else []
            limits = " and ".join([*ends, self.ragged_hull(node.body, name, len(context.loops))])
            ragged.append(self.ragged(node, context, start, stop, limits))
        self.block(node.body, context.inside(name, next(self.loop_ids), limits, ragged))
        del self.scope.names[name]

    def ragged_hull(self, body: list[ast.stmt], name: str, depth: int) -> str:
        if not (limit := hull(self.scope, body, iterator(depth))):
            raise InputError(
                f"nothing limits the ragged loop {name}: some tensor of known size needs it as a subscript"
            )
        if not (box := self.builder.box(set_text(depth + 1, [*box_constraints([range(1)] * depth), limit]))):
            if self.builder.has_empty:
                return f"0 <= i{depth} < 0"
            raise InputError(f"no value of the ragged loop {name} keeps all its subscripts in bounds")
        return f"{box[0][depth].start} <= i{depth} < {box[0][depth].stop}"

    def ragged(self, node: ast.For, context: Context, start: Expr, stop: Expr, limits: str) -> Ragged:
        depth = len(context.loops)
        box = self.builder.box(set_text(depth + 1, (*context.constraints, limits)))
        ends: list[Expr | None] = [None if isinstance(end, Affine) else end for end in (start, stop)]
        for outer in context.ragged:  # a causal loop, which ends at a row of its group, ends within the group
            beyond = number(stop - iterator(outer.loop)) if isinstance(stop, Affine) else None
            if beyond is not None and beyond <= 1 and outer.stop and start == outer.start:
                ends[1] = outer.stop if beyond == 1 else apply("add", outer.stop, constant(int(beyond) - 1))
        found = Ragged(depth, ends[0], ends[1], box[0][depth] if box else range(0))
        for load in found.reads:
            place = self.bounding.setdefault(load.tensor, self.scope.position(node.iter))
            self.builder.check_bounds(Access(load, context.domain, True, False, True), context.loops, place)
        return found

    def assign(self, target: ast.expr, op: str | None, source: ast.expr, context: Context, once: bool = False) -> None:
        """Set `once` if nothing else writes the target."""
        scope = self.scope
        if isinstance(target, ast.Name) and target.id not in scope.names:
            raise InputError(f"{target.id} is not declared; give it a type, as in `{target.id}: f32 = ...`")
        if isinstance(target, ast.Tuple):
            raise InputError("assign one element at a time")
        write = scope.value(target)
        if not isinstance(write, Load):
            raise InputError(f"{ast.unparse(target)} is not an element of a tensor")
        position = scope.position(target)
        if op is None:
            op, source = _as_update(target, source)
        running = op == "running_max"
        op = "max" if running else op
        if op is None and is_half(write.dtype) and (terms := _added_terms(target, source)):
            op, value = "add", self.total(terms)
        else:
            value = scope.value(source)
        if op == "sub":
            op, value = "add", scope.arithmetic.apply("neg", value)
        commutes = op is not None and scope.arithmetic.commutes(op, write, value)
        if op is not None and not commutes:
            value, op = scope.arithmetic.apply(op, write, value), None
        if op in ("max", "min") and keeps_place(self.builder.statements, context.nest, write, value):
            beats = scope.arithmetic.apply("gt" if op == "max" else "lt", value, write)
            value, op = scope.arithmetic.apply("select", beats, value, write), None  # Python's own, which skips a NaN
        self.add(write, value, context, position, op, running and commutes and op is not None)
        if once and all(load in self.scalars or load.tensor not in self.assignments for load in loads(value)):
            self.scalars[write] = converted(value, write.dtype)

    def add(
        self,
        write: Load,
        value: Expr,
        context: Context,
        position: Position,
        op: str | None = None,
        running: bool = False,
    ) -> None:
        count, positions = len(self.builder.statements), self.scope.references | {write: position}
        add = partial(self.builder.add, reduction=op, guard=context.guard, ragged=context.ragged, running=running)
        try:
            add(context.loops, context.nest, context.domain, write, value, positions=positions)
        except OutOfBounds:  # unless a condition on data rules those instances out
            known = self.known(context)
            context = context.under(implied) if context.guard and (implied := known.of(context.guard)) else context
            add(context.loops, context.nest, context.domain, write, known.narrowed(value), positions=positions)
        for statement in self.builder.statements[count:]:
            for access in statement.accesses:
                always = statement.rectangular and access.domain == statement.domain and access.exact
                unset = self.builder.tensors[access.tensor].role == "temporary" and access.tensor not in self.written
                if access.reads and unset and always and len(context.constraints) == len(context.loops):
                    raise InputError(f"{access.tensor} is read before anything is written to it")
        self.written.add(write.tensor)
        self.scope.references.clear()

    def total(self, terms: list[ast.expr]) -> Expr:
        """The sum of several terms in f32, as if each were added to a 16-bit sum on its own."""
        values = [self.scope.value(term) for term in terms]
        return combined("add", (summand(value, promote(value.dtype, f32)) for value in values))


def _added_terms(target: ast.expr, source: ast.expr) -> list[ast.expr]:
    """Return `a` and `-b` for `x = x + a - b`. Return no terms unless `x` is itself one of them."""
    terms: list[ast.expr] = []
    while isinstance(source, ast.BinOp) and isinstance(source.op, ast.Add | ast.Sub) and len(terms) < MAX_DEPTH:
        negated = ast.copy_location(ast.UnaryOp(ast.USub(), source.right), source.right)
        terms.insert(0, negated if isinstance(source.op, ast.Sub) else source.right)
        source = source.left
    terms.insert(0, source)
    others = [term for term in terms if not _same(term, target)]
    return others if len(others) == len(terms) - 1 else []


def _same(a: ast.expr, b: ast.expr) -> bool:
    return type(a) is type(b) and ast.unparse(a) == ast.unparse(b)


def _as_update(target: ast.expr, source: ast.expr) -> tuple[str | None, ast.expr]:
    """Return the operator and `v` for `x = x + v`, `x = max(x, v)` and the like. Otherwise return None and `source`."""
    match source:
        case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right):
            op = OPERATORS[type(operator)]
        case ast.Call(ast.Name("max" | "min" as op), [left, right], []):
            pass
        case ast.Call(function, [left, right], []) if called(function) == "running_max":
            op = "running_max"
        case _:
            return None, source
    for same, other in ((left, right), (right, left)):
        if _same(same, target):
            return op, other
    return None, source
