"""Parses the functions of a file in MLIR's custom form into operations."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from autotile.errors import InputError, Position, unknown
from autotile.frontends.mlir.named_ops import is_linalg
from autotile.frontends.mlir.scalars import is_scalar_op
from autotile.frontends.mlir.syntax import NAME, STRING, VALUE, Map, Scanner, Tree, Type, bound_to, leaves

ENDS = ("return", "func.return", "affine.yield", "scf.yield", "linalg.yield")
ALLOCATIONS = ("memref.alloc", "memref.alloca", "tensor.empty")
_PLAIN = (*ENDS, "memref.dim", "tensor.dim", "memref.dealloc", "llvm.mlir.undef")


@dataclass
class Block:
    arguments: dict[str, Type | None] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)


@dataclass
class Operation:
    name: str
    place: Position
    results: list[str] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)
    outs: list[str] = field(default_factory=list)  # of linalg
    forms: list[list[Tree]] = field(default_factory=list)  # subscripts or conditions; or each loop's starts and stops
    steps: list[Tree] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    types: list[Type] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)

    def within(self) -> Iterator[Operation]:
        """Yield it, and all that its blocks hold."""
        yield self
        yield from (inner for block in self.blocks for each in block.operations for inner in each.within())

    @property
    def uses(self) -> set[str]:
        trees = [*self.steps, *(tree for group in self.forms for tree in group)]
        return {*self.operands, *self.outs, *(name for tree in trees for name in leaves(tree))}


def parse_function(text: str, file: str, name: str | None) -> Operation:
    """Return the named function, or else the only one but main. The others are not read."""
    parser = _Parser(text, file)
    starts = dict(parser.functions())
    if name is not None and name not in starts:
        raise unknown("function", name, starts, file)
    names = [name] if name else [each for each in starts if each != "main"] or list(starts)
    if not names:
        raise InputError("there is no function; a kernel is `func.func @name(%X: memref<...>) { ... }`", file)
    if len(names) > 1:
        raise InputError(f"name one of its functions, as FILE:function: {', '.join(names)}", file)
    parser.at = starts[names[0]]
    return parser.function(names[0])


class _Parser(Scanner):
    def functions(self) -> Iterator[tuple[str, int]]:
        """Yield each function that has a body, with where its arguments begin."""
        while not self.sees(r"\Z"):
            if name := self.take(r"[#!][\w$]+(?=\s*=)"):
                self.need("=")
                self.aliases[name] = self.type() if name[0] == "!" else self.attribute()
            elif self.take(r"(builtin\.)?module\b(\s*@[\w$.]+)?"):
                script = self.skip("attributes") and "transform.with_named_sequence" in self.pass_over("{}")
                self.need("{")
                while script and self.take(r"transform\.\w+[^{]*({transform\.\w+}[^{]*)*"):
                    self.pass_over("{}")
            elif self.take(r"(func\.)?func\b(\s+(private|public))?"):
                name, start = self.read(rf"@([\w$.]+|{STRING})", "the function's name")[1:].strip('"'), self.at
                self.pass_over("()")
                self._results()
                if self.sees("{"):
                    self.pass_over("{}")
                    yield name, start
            elif self.sees('"'):
                raise InputError("this is MLIR's generic form; mlir-opt prints the custom one", self.position)
            elif self.take(r"([\w.]+\.global|llvm\.func)\b.*|\{-#(?s:.*?)#-\}"):
                pass  # a function that uses one is refused there
            elif not self.skip("}") and not self._location():
                raise self.expected("a function, a module or an alias")

    def _results(self) -> None:
        if self.skip("->"):
            self.take(rf"!?{NAME}")
            for brackets in ("()", "<>"):
                if self.sees("\\" + brackets[0]):
                    self.pass_over(brackets)
        if self.skip("attributes"):
            self.pass_over("{}")

    def _location(self) -> bool:
        return self.skip("loc") and bool(self.pass_over("()"))

    def function(self, name: str) -> Operation:
        function, arguments = Operation(name, self.position), self._arguments()
        self._results()
        function.blocks.append(self._block(arguments))
        return function

    def _arguments(self) -> dict[str, Type | None]:
        def argument() -> tuple[str, Type]:
            name = self._value()
            self.need(":")
            found = self.type()
            self.attributes()
            self._location()
            return name, found

        return dict(self.within("()", argument))

    def _value(self) -> str:
        return self.read(VALUE, "a value such as %x")

    def _values(self) -> list[str]:
        return self.several(self._value) if self.sees(rf"{VALUE}(?![\w$.#-]|(:\d+)?\s*(=|(,\s*{VALUE}\s*)+=))") else []

    def _block(self, arguments: dict[str, Type | None]) -> Block:
        self.need("{")
        if self.take(r"\^[\w$.]+"):
            arguments = arguments | (self._arguments() if self.sees(r"\(") else {})
            self.need(":")
        block = Block(arguments)
        while not self.skip("}"):
            block.operations.append(self.nested(self._operation))
        return block

    def _operation(self) -> Operation:
        results = []
        for name, _, count in (each.partition(":") for each in self._defined()):
            results += [f"{name}#{k}" for k in range(int(count))] if count and count != "1" else [name]
        place = self.position
        if self.sees('"'):
            raise InputError("this is MLIR's generic form; mlir-opt prints the custom one", place)
        op = Operation(self.read(NAME, "an operation"), place, results)
        self._rest(op)
        op.attributes |= self.attributes()
        self._location()
        return op

    def _defined(self) -> list[str]:
        names = self.several(lambda: self.read(rf"{VALUE}(:\d{{1,3}})?", "a result")) if self.sees("%") else []
        if names:
            self.need("=")
        return names

    def _rest(self, op: Operation) -> None:
        match op.name:
            case "affine.if" | "affine.parallel" if op.results:
                raise InputError(f"{op.name} may not have results; store them in a memref", op.place)
            case "affine.for" | "scf.for" | "affine.parallel":
                return self._loop(op)
            case "affine.if":
                op.forms = [self._applied()]
                op.blocks = [self._block({}), self._block({}) if self.skip("else") else Block()]
                return None
            case "affine.apply" | "affine.min" | "affine.max":
                op.forms = [self._applied()]
                return None
            case "affine.load" | "affine.store" | "memref.load" | "memref.store" | "tensor.extract":
                op.operands, op.forms = self.several(self._value), [self.within("[]", self.affine)]
            case "arith.constant" | "linalg.index":
                op.attributes = self.attributes()
                depth, self.depth = self.depth, 0  # so that its type is left for the operation
                op.attributes["value"], self.depth = self.attribute(), depth
            case name if name in ALLOCATIONS:
                op.operands = self.within("()", self._value)
            case name if is_linalg(name):
                return self._linalg(op)
            case name if name in _PLAIN or is_scalar_op(name):
                if name.startswith("arith.cmp"):
                    op.attributes["predicate"] = self.read(r'"?\w+"?', "a predicate").strip('"')
                    self.need(",")
                op.operands = self._values()
                self.take(r"(fastmath|overflow)\s*<[\w, ]*>|(exact|to_nearest_even)\b")
            case name:
                raise InputError(f"{name} is not among the operations that a kernel may have", op.place)
        op.attributes |= self.attributes()
        op.types = self.several(self.type) if self.skip(":") else []
        op.types += [self.type()] if self.skip("to") else []
        return None

    def _applied(self) -> list[Tree]:
        """Return the results of a map or a set at the operands that follow it."""
        place, found = self.position, self.attribute()
        operands = self.within("()", self._value)
        operands += self.within("[]", self._value) if self.sees(r"\[") else []
        if not isinstance(found, Map) or len(found.inputs) != len(operands):
            raise InputError(f"this is no affine map or set of {len(operands)} operands", place)
        return [bound_to(tree, operands) for tree in found.results]

    def _bound(self) -> list[Tree]:
        self.take(r"(min|max)\b")
        return self._applied() if self.sees("#|affine_map") else [self.affine()]

    def _loop(self, op: Operation) -> None:
        several = op.name == "affine.parallel"
        counters = self.within("()", self._value) if several else [self._value()]
        self._location()

        def group() -> list[Tree]:
            return self.within("()", self.affine) if self.take(r"(min|max)\b") else [self.affine()]

        self.need("=")
        starts = self.within("()", group) if several else [self._bound()]
        self.need("to")
        stops = self.within("()", group) if several else [self._bound()]
        op.steps = [1] * len(counters)
        if self.skip("step"):
            op.steps = self.within("()", self.affine) if several else [self.affine()]
        if not len(counters) == len(starts) == len(stops) == len(op.steps) or not all([*starts, *stops]):
            raise InputError("each loop needs a start, a stop and a step", op.place)
        op.forms = [bound for pair in zip(starts, stops, strict=True) for bound in pair]

        def carried() -> tuple[str, str]:
            name = self._value()
            self.need("=")
            return name, self._value()

        pairs = dict(self.within("()", carried)) if self.skip("iter_args") else {}
        op.operands = list(pairs.values())
        if self.skip("->"):
            self.types()
        op.types = [self.type()] if self.skip(":") else []  # that of the counter
        op.blocks = [self._block(dict.fromkeys([*counters, *pairs]))]

    def _linalg(self, op: Operation) -> None:
        def operands() -> list[str]:
            self.need("(")
            found = self._values()
            op.types += self.several(self.type) if self.skip(":") else []
            self.need(")")
            return found

        def settings() -> None:
            while self.skip("indexing_maps") and self.skip("="):
                op.attributes["indexing_maps"] = self.attribute()
            self.take(r"attrs\s*=")
            op.attributes |= self.attributes()

        settings()
        op.operands = operands() if self.skip("ins") else []
        self.need("outs")
        op.outs = operands()
        settings()
        if op.name == "linalg.generic":
            op.blocks = [self._block({})]
        if self.skip("->"):
            self.types()
