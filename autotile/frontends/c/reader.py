"""Reads the loops between `#pragma scop` and `#pragma endscop`, or else a whole function."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from pycparser import c_ast

from autotile.errors import InputError, unknown
from autotile.frontends.c.initialisers import initial
from autotile.frontends.c.preprocess import preprocess
from autotile.frontends.c.statements import Statements, counters, without_exits
from autotile.frontends.c.unit import Node, Unit, at, changed, names_in, walk
from autotile.frontends.c.values import Value, Values, parameters_of
from autotile.frontends.machine_arithmetic import reduce_extrema
from autotile.frontends.nesting import Context, Variable, declare, fit_to_accesses, mark_outputs, size_named
from autotile.frontends.open_builder import OpenBuilder
from autotile.ir.affine import Affine, constant
from autotile.ir.builder import KernelBuilder
from autotile.ir.dtypes import Kind, i32
from autotile.ir.expr import Const
from autotile.ir.kernel import Kernel, Role
from autotile.ir.size import MAX_EXTENT


def read_c(
    text: str,
    file: str,
    sizes: Mapping[str, int],
    function: str | None = None,
    macros: Mapping[str, str] = {},
    include: Sequence[str] = (),
    builder: OpenBuilder | None = None,
) -> Kernel:
    """Each of `sizes` is the value of an integer variable, if the text declares one of that name, or else a macro."""
    source = preprocess(text, file, {**macros, **sizes}, include)
    if builder:
        builder.read_again = lambda more, again=None, _=None: read_c(
            text, file, {**sizes, **more}, function, macros, include, again
        )
    unit = Unit(source, file)
    reader = _Function(unit, unit.kernel(function), {**source.sizes, **sizes}, builder or KernelBuilder())
    with at(reader.node):
        kernel = reader.read()
    known = {*source.sizes, *reader.known, *reader.declarations}
    for name in sorted({*sizes} - known | {*macros} - source.words):
        raise unknown("size or macro", name, sorted(source.words - {name} if name in sizes else source.words), file)
    return kernel


class _Function:
    """What surrounds the loops: the parameters, the sizes, and the variables that are declared elsewhere."""

    def __init__(self, unit: Unit, node: Node, sizes: Mapping[str, int], builder: KernelBuilder) -> None:
        self.unit, self.node, self.sizes, self.builder = unit, node, dict(sizes), builder
        builder.isl.admit(sizes.values())
        self.values = Values(unit, builder, self.outside)
        self.statements = Statements(self.values)
        self.parameters = {each.name: each for each in parameters_of(node)}
        self.region, self.locals, self.altered, self.shared = _region(node)
        self.declarations = unit.globals | self.parameters | self.locals
        self.values.hidden = {*self.parameters, *self.locals}
        self.written = set().union(*map(changed, self.region))
        self.indexing = names_in(*_indices([*self.region, *self.parameters.values(), *self.locals.values()]))
        self.known: dict[str, Value | Variable | None] = {}
        self.unsized: list[str] = []  # the tensors whose first dimension is as long as the loops reach

    def read(self) -> Kernel:
        name, builder, used = self.node.decl.name, self.builder, names_in(*self.region)
        for each in set().union(*map(counters, self.region)) & self.declarations.keys():
            self.values.names[each] = self.values.declared(self.declarations[each])[0]
        for each in (*self.parameters, *self.locals, *self.unit.globals):  # so that the tensors are in this order
            if each in used and each not in self.values.names:
                self.outside(each)
        self.statements.result = self.node.decl.type.type
        self.statements.block(without_exits(self.region, c_ast.Return), Context(), last=True)
        for tensor in self.unsized:
            fit_to_accesses(builder, tensor, [0])
        reduce_extrema(builder)
        mark_outputs(builder, {statement.write.tensor for statement in builder.statements}, name)
        return builder.kernel(name, self.sizes)

    def outside(self, name: str) -> Value | Variable:
        if name not in self.known:
            self.known[name] = None
            if node := self.declarations.get(name):
                with at(node):
                    self.values.check_visible(names_in(node) if name not in self.values.hidden else ())
                    self.known[name] = self._declared(name, node)
            else:
                self.known[name] = Value(self._size(name, self.unit.hint), i32)
        if not (found := self.known[name]):
            raise InputError(f"{name} is defined by itself")
        return found

    def _size(self, name: str, hint: str = "") -> Affine:
        if hint and name not in self.sizes:
            raise InputError(f"{name} is not defined{hint}")
        return constant(self.sizes.setdefault(name, size_named(self.builder, self.sizes, name)))

    def _declared(self, name: str, node: Node) -> Value | Variable:
        if isinstance(node, c_ast.Enumerator):
            return Value(
                constant(self.sizes.setdefault(name, self.values.integer(node.value, "the constant").const)), i32
            )
        dtype, dimensions = self.values.declared(node)
        fixed = not dimensions and name not in self.written
        if name in self.sizes:
            if not fixed:
                raise InputError(f"{name} is an array or is assigned to, so -D cannot set it")
            return self.values.converted(Value(self._size(name), dtype if dtype.kind is Kind.INT else i32), dtype)
        if fixed and self._starts_as_declared(name, node):
            with suppress(InputError):  # else it is an input
                if isinstance(
                    (value := self.values.converted(self.values.value(node.init), dtype)).expr, Affine | Const
                ):
                    return value
        if fixed and dtype.kind is Kind.INT and name in self.indexing:
            if name in self.parameters.keys() - self.altered and (passed := self._passed(name)) is not None:
                self.sizes[name] = passed
            return Value(self._size(name), dtype)
        return self._tensor(name, node)

    def _starts_as_declared(self, name: str, node: Node) -> bool:
        """Whether a variable still has its initial value when the loops begin."""
        if not node.init or names_in(node.init) & self.altered or name in self.altered:
            return False
        if "const" in node.quals or (name in self.locals and "static" not in node.storage):
            return True
        functions = (each for each in self.unit.functions.values() if not isinstance(each, InputError))
        return not self.values.declared(node)[1] and not any(name in changed(each) for each in functions)

    def _tensor(self, name: str, node: Node) -> Variable:
        dtype, dimensions = self.values.declared(node)
        first = None
        if self._starts_as_declared(name, node):
            with suppress(InputError):  # else it is an input
                first = initial(self.values, node)
        local = name in self.locals and "static" not in node.storage and None not in dimensions
        private = (first or (local and not node.init and name in self.written)) and name not in self.shared
        role: Role = "temporary" if private or (first and name not in self.written) else "input"
        shape = [self.values.integer(each, "the dimension").const if each else MAX_EXTENT for each in dimensions]
        variable = declare(self.builder, name, dtype, first.shape if first else shape, role, Context())
        self.unsized += [variable.tensor.name] * (None in dimensions and not first)
        if first:
            self.statements.initialise(variable, first, node)
        elif name in self.parameters and name in self.written and not dimensions and name not in self.shared:
            given = variable  # it is passed by value
            variable = declare(self.builder, name, dtype, (), "temporary", Context())
            self.statements.store(variable, self.statements.loaded(given), node)
        return variable

    def _passed(self, name: str) -> int | None:
        """Return the constant that every call in the file passes for a parameter, if there is one."""
        place, found = list(self.parameters).index(name), set[int | None]()
        for caller, arguments in self.unit.calls(self.node.decl.name):
            there = _Function(self.unit, caller, self.sizes, KernelBuilder())
            there.locals = {each.name: each for each in walk(caller.body) if isinstance(each, c_ast.Decl)}
            there.declarations |= there.locals
            there.written, there.altered, there.indexing = changed(caller), changed(caller), set()
            try:
                found.add(there.values.integer(arguments[place], "the size").const)
            except (InputError, IndexError):
                return None
        return found.pop() if len(found) == 1 else None


class _Region(NamedTuple):
    statements: list[Node]
    locals: dict[str, Node]  # the declarations before it that it sees
    altered: set[str]  # the names that earlier code may have assigned to
    shared: set[str]  # those that any other code of the function uses


def _region(function: Node) -> _Region:
    marks = [(block, n) for block in walk(function) if isinstance(block, c_ast.Compound) for n in _marks(block)]
    if not marks:
        return _Region(list(function.body), {}, set(), set())
    (block, first), (other, last) = marks[0], marks[-1]
    items = block.block_items
    with at(items[first]):
        if (
            len(marks) != 2
            or other is not block
            or [items[n].string.strip() for n in (first, last)] != ["scop", "endscop"]
        ):
            raise InputError("a function has one `#pragma scop`, and one `#pragma endscop` after it in the same block")
    inside = {id(node) for item in items[first:last] for node in walk(item)}
    around = {node.name for node in walk(function.body) if isinstance(node, c_ast.ID) and id(node) not in inside}
    declared, altered, node = dict[str, Node](), set[str](), function.body
    while node is not items[first]:
        altered |= changed(node) if isinstance(node, c_ast.For | c_ast.While | c_ast.DoWhile) else set()
        for child in node:
            if any(each is items[first] for each in walk(child)):
                node = child
                break
            listed = child if isinstance(child, c_ast.DeclList) else [child]
            declared |= {each.name: each for each in listed if isinstance(each, c_ast.Decl) and each.name}
            calls = (each.args for each in walk(child) if isinstance(each, c_ast.FuncCall) and each.args)
            passed = {arg.name for args in calls for arg in args if isinstance(arg, c_ast.ID)}
            arrays = {name for name, each in declared.items() if isinstance(each.type, c_ast.ArrayDecl)}
            altered |= changed(child) | passed & arrays
    return _Region(items[first + 1 : last], declared, altered, around)


def _marks(block: Node) -> list[int]:
    return [n for n, item in enumerate(block) if isinstance(item, c_ast.Pragma)]


def _indices(nodes: Sequence[Node]) -> list[Node]:
    """Return the bounds, subscripts and dimensions, and what the variables in those start at."""
    found, every = [], list(itertools.chain(*map(walk, nodes)))
    for node in every:
        if isinstance(node, c_ast.For):
            found += [node.init, node.cond, node.next]
        found += [getattr(node, "subscript", None), getattr(node, "dim", None)]
    for node in reversed(every):
        if isinstance(node, c_ast.Decl) and node.init and node.name in names_in(*filter(None, found)):
            found.append(node.init)
    return list(filter(None, found))
