"""Reads the loops between `#pragma scop` and `#pragma endscop`, or else a whole function."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pycparser import c_ast

from autotile.errors import InputError, unknown
from autotile.frontends.c.preprocess import preprocess
from autotile.frontends.c.statements import Statements, counters
from autotile.frontends.c.unit import Node, Unit, at, changed, names_in, walk
from autotile.frontends.c.values import Value, Values, parameters_of
from autotile.frontends.nesting import Context, Variable, declare, fit_to_accesses, mark_outputs, size_named
from autotile.frontends.open_nest import OpenBuilder
from autotile.ir.affine import Affine, constant
from autotile.ir.builder import KernelBuilder
from autotile.ir.dtypes import Kind, i32
from autotile.ir.expr import Const
from autotile.ir.kernel import Kernel, Role
from autotile.ir.size import MAX_EXTENT

_INTEGER = r"\b(?:int|long|short|unsigned|\w+_t)\s+(?:const\s+)?(?:\w+\s*(?:=[^,;]*)?,\s*)*"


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
    variables = {name for name in sizes if re.search(rf"{_INTEGER}{re.escape(name)}\b", text)}
    source = preprocess(text, file, {**macros, **{n: v for n, v in sizes.items() if n not in variables}}, include)
    if builder:
        builder.read_again = lambda more, again=None, _=None: read_c(
            text, file, {**sizes, **more}, function, macros, include, again
        )
    unit = Unit(source, file)
    reader = _Function(unit, unit.kernel(function), {**source.sizes, **sizes}, builder or KernelBuilder())
    with at(reader.node):
        kernel = reader.read()
    for name in sorted({*sizes, *macros} - source.words):
        raise unknown("size or macro", name, sorted(source.words), file)
    return kernel


class _Function:
    """What surrounds the loops: the parameters, the sizes, and the variables that are declared elsewhere."""

    def __init__(self, unit: Unit, node: Node, sizes: Mapping[str, int], builder: KernelBuilder) -> None:
        self.unit, self.node, self.sizes, self.builder = unit, node, dict(sizes), builder
        builder.isl.admit(sizes.values())
        self.values = Values(unit, builder, self.outside)
        self.statements = Statements(self.values)
        self.parameters = {each.name: each for each in parameters_of(node)}
        self.region, around = _region(node)
        self.written = set().union(*map(changed, self.region))
        self.locals = {each.name: each for each in around if isinstance(each, c_ast.Decl) and each.name}
        self.shared = names_in(*(each for each in around if not isinstance(each, c_ast.Decl)))  # with the code around
        self.shared |= names_in(*(each.init for each in self.locals.values() if each.init)) & self.written
        self.indexing = names_in(*_indices([*self.region, *self.parameters.values(), *self.locals.values()]))
        self.known: dict[str, Value | Variable | None] = {}
        self.unsized: list[str] = []  # the tensors whose first dimension is as long as the loops reach

    def read(self) -> Kernel:
        name, builder, used = self.node.decl.name, self.builder, names_in(*self.region)
        for each in set().union(*map(counters, self.region)) & self._declarations().keys():
            self.values.names[each] = self.values.declared(self._declarations()[each])[0]
        for each in (*self.parameters, *self.locals, *self.unit.globals):  # so that the tensors are in this order
            if each in used and each not in self.values.names:
                self.outside(each)
        self.statements.result = self.node.decl.type.type
        self.statements.block(self.region, Context(), last=True)
        for tensor in self.unsized:
            fit_to_accesses(builder, tensor, [0])
        mark_outputs(builder, {statement.write.tensor for statement in builder.statements}, name)
        return builder.kernel(name, self.sizes)

    def _declarations(self) -> dict[str, Node]:
        return self.unit.globals | self.parameters | self.locals

    def outside(self, name: str) -> Value | Variable:
        if name not in self.known:
            self.known[name] = None
            if node := self._declarations().get(name):
                with at(node):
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
        if fixed and dtype.kind is Kind.INT and name in self.sizes:
            return Value(self._size(name), dtype)
        if fixed and node.init and name not in changed(self.node) and self._stays(name, node):
            with suppress(InputError):  # else it is an input
                if isinstance(
                    (value := self.values.converted(self.values.value(node.init), dtype)).expr, Affine | Const
                ):
                    return value
        if fixed and dtype.kind is Kind.INT and name in self.indexing:
            if name in self.parameters and (passed := self._passed(name)) is not None:
                self.sizes[name] = passed
            return Value(self._size(name), dtype)
        return self._tensor(name, node)

    def _stays(self, name: str, node: Node) -> bool:
        """Whether nothing but its declaration sets a variable."""
        functions = (each for each in self.unit.functions.values() if not isinstance(each, InputError))
        return name in self.locals or "const" in node.quals or not any(name in changed(each) for each in functions)

    def _tensor(self, name: str, node: Node) -> Variable:
        dtype, dimensions = self.values.declared(node)
        scratch = name in self.locals and name not in self.shared and None not in dimensions
        role: Role = "temporary" if scratch and name in self.written and not (dimensions and node.init) else "input"
        shape = [self.values.integer(each, "the dimension").const if each else MAX_EXTENT for each in dimensions]
        variable = declare(self.builder, name, dtype, shape, role, Context())
        self.unsized += [variable.tensor.name] * (None in dimensions)
        if role == "temporary" and node.init:
            self.statements.store(variable, self.values.value(node.init), node)
        elif name in self.parameters and name in self.written and not dimensions and name not in self.shared:
            given, variable = (
                variable,
                declare(self.builder, name, dtype, (), "temporary", Context()),
            )  # passed by value
            self.statements.store(variable, self.statements.loaded(given), node)
        return variable

    def _passed(self, name: str) -> int | None:
        """Return the constant that every call in the file passes for a parameter, if there is one."""
        place, found = list(self.parameters).index(name), set[int | None]()
        for caller, arguments in self.unit.calls(self.node.decl.name):
            there = _Function(self.unit, caller, self.sizes, KernelBuilder())
            there.locals = {each.name: each for each in walk(caller.body) if isinstance(each, c_ast.Decl)}
            there.written, there.indexing = changed(caller), set()
            try:
                found.add(there.values.integer(arguments[place], "the size").const)
            except (InputError, IndexError):
                return None
        return found.pop() if len(found) == 1 else None


def _region(function: Node) -> tuple[list[Node], list[Node]]:
    """Return the statements to read, and all of the function's declarations and names that lie around them."""
    marks = [(block, n) for block in walk(function) if isinstance(block, c_ast.Compound) for n in _marks(block)]
    if not marks:
        return list(function.body), []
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
    around = (node for node in walk(function.body) if id(node) not in inside)
    return items[first + 1 : last], [node for node in around if isinstance(node, c_ast.Decl | c_ast.ID)]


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
