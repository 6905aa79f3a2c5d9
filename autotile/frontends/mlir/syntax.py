"""MLIR's tokens, types, attributes and affine maps."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from autotile.errors import InputError, Position, unknown
from autotile.ir.dtypes import DTYPES, INTEGER, DType

T = TypeVar("T")
# An affine expression: a number, an operand's place or name, or an operator with its operands.
Tree = int | str | tuple[Any, ...]

_BLANKS = re.compile(r"(?:\s+|//.*)*")
NAME, VALUE, STRING = r"[A-Za-z_][\w$.]*", r"%[\w$.-]+(?:#\d+)?", r'"(?:\\.|[^"\\\n])*"'
_NUMBER = r"-?(?:0x[0-9A-Fa-f]{1,32}|\d{1,60}(?:\.\d*(?:[eE][-+]?\d{1,4})?)?)"
_ELEMENTS = {name: DTYPES[name] for name in ("f16", "bf16", "f32", "f64")} | {"i1": DTYPES["bool"], "index": INTEGER}
_ELEMENTS |= {f"{sign}i{bits}": DTYPES[f"i{bits}"] for sign in ("", "s") for bits in (4, 8, 16, 32, 64)}
_ELEMENTS |= {f"ui{bits}": DTYPES[f"u{bits}"] for bits in (8, 16, 32, 64)}
_ELEMENTS |= {"f8E4M3FN": DTYPES["f8e4m3"], "f8E5M2": DTYPES["f8e5m2"], "f4E2M1FN": DTYPES["f4e2m1"]}
_MOST_NESTED = 100


class Type(NamedTuple):
    dtype: DType
    kind: str = ""  # memref or tensor, unless it is a scalar
    shape: tuple[int | None, ...] = ()  # None where it is dynamic
    element: str = ""  # as it is written


class Map(NamedTuple):
    """An affine map, or an integer set: then its results are comparisons."""

    inputs: tuple[str, ...]  # its dimensions, then its symbols
    results: tuple[Tree, ...]


class Scanner:
    def __init__(self, text: str, file: str) -> None:
        self.text, self.file, self.at, self.depth = text, file, 0, 0
        self.aliases: dict[str, Any] = {}
        self._starts = [0, *(found.end() for found in re.finditer("\n", text))]

    @property
    def position(self) -> Position:
        self.sees("")
        line = bisect.bisect(self._starts, self.at)
        return Position(self.file, line, self.at - self._starts[line - 1] + 1)

    def sees(self, pattern: str) -> re.Match[str] | None:
        self.at = next(_BLANKS.finditer(self.text, self.at)).end()
        return re.compile(pattern).match(self.text, self.at)

    def take(self, pattern: str) -> str | None:
        found = self.sees(pattern)
        self.at = found.end() if found else self.at
        return found[0] if found else None

    def skip(self, word: str) -> bool:
        """Pass over this keyword or sign, if it comes next."""
        return self.take(re.escape(word) + r"(?![\w$.])" * word[-1].isalnum()) is not None

    def need(self, word: str) -> None:
        if not self.skip(word):
            raise self.expected(f"`{word}`")

    def read(self, pattern: str, what: str) -> str:
        if (found := self.take(pattern)) is None:
            raise self.expected(what)
        return found

    def expected(self, what: str) -> InputError:
        found = self.sees(r"\S{1,30}")
        return InputError(f"expected {what}, not {f'`{found[0]}`' if found else 'the end of the file'}", self.position)

    def nested(self, read: Callable[[], T]) -> T:
        self.depth += 1
        if self.depth > _MOST_NESTED:
            raise InputError(f"this is nested over the limit of {_MOST_NESTED}", self.position)
        found = read()
        self.depth -= 1
        return found

    def several(self, read: Callable[[], T]) -> list[T]:
        found = [self.nested(read)]
        while self.skip(","):
            found.append(self.nested(read))
        return found

    def within(self, brackets: str, read: Callable[[], T]) -> list[T]:
        self.need(brackets[0])
        if self.skip(brackets[1]):
            return []
        found = self.several(read)
        self.need(brackets[1])
        return found

    def pass_over(self, brackets: str) -> str:
        """Return what stands between two brackets, unread."""
        self.need(brackets[0])
        start, depth = self.at, 1
        while depth:
            token = self.read(rf"{STRING}|->|>=|\w+|\S", f"`{brackets[1]}`")
            depth += (token == brackets[0]) - (token == brackets[1])
        return self.text[start : self.at - 1]

    def alias(self, name: str) -> Any:
        if name not in self.aliases:
            raise unknown("alias", name, self.aliases, self.position)
        return self.aliases[name]

    def type(self) -> Type:
        if name := self.take(rf"!{NAME}"):
            found: Type = self.alias(name)
            return found
        if not (kind := self.take(r"(memref|tensor)(?=\s*<)")):
            place, element = self.position, self.read(NAME, "a type")
            if element not in _ELEMENTS:
                raise InputError(f"no target has the type {element}", place)
            return Type(_ELEMENTS[element], element=element)
        self.need("<")
        sizes = re.findall(r"\d+|\?", self.read(r"((\d{1,15}|\?)\s*x\s*)*", "a shape"))
        scalar = self.nested(self.type)
        if scalar.kind or (self.skip(",") and not self.take(r"\d+( : i\d+)?|#\w+\.\w+<[\w.]+>")) or not self.skip(">"):
            raise InputError(f"a {kind} holds numbers, row by row and with no other layout", self.position)
        return scalar._replace(kind=kind, shape=tuple(None if size == "?" else int(size) for size in sizes))

    def types(self) -> list[Type]:
        return self.within("()", self.type) if self.sees(r"\(") else self.several(self.type)

    def attribute(self) -> Any:
        """Return a number, a string, a list, a dict or a Map. A dense attribute gives its elements."""
        if self.sees(r"\["):
            return self.within("[]", self.attribute)
        if self.sees("{"):
            return self.attributes()
        if self.take("affine_(map|set)\\b"):
            return self._map()
        if (name := self.take(r"#[\w$]+(?![\w$.<])")) is not None:
            return self.alias(name)
        found: Any
        if self.take(r"dense\s*<"):
            found = self.nested(self.attribute)
            self.need(">")
        elif number := self.take(_NUMBER):
            found = number if "x" in number else float(number) if "." in number else int(number)  # hex may be bits
        else:
            found = self.read(rf"{STRING}|[#@]?{NAME}(::@{NAME})*", "an attribute").strip('"')
            found = self.pass_over("<>") if self.sees("<") else self.pass_over("()") if found == "loc" else found
        if self.sees(r":\s*(vector|tensor)\s*<") and self.depth:
            self.take(r":\s*\w+")
            self.pass_over("<>")
        elif self.depth:
            self.take(r":\s*\w+")
        return found

    def attributes(self) -> dict[str, Any]:
        """Return the dictionary that comes next, if one does."""
        if self.sees(r"#[\w$]+(?![\w$.<]|\s*=)") and isinstance(found := self.attribute(), dict):
            return found

        def entry() -> tuple[str, Any]:
            return self.read(f"{NAME}|{STRING}", "a name").strip('"'), self.attribute() if self.skip("=") else True

        return dict(self.within("{}", entry)) if self.sees(rf"{{\s*({NAME}|{STRING})\s*[=,}}]") else {}

    def _map(self) -> Map:
        self.need("<")
        inputs = self.within("()", lambda: self.read(NAME, "a dimension"))
        inputs += self.within("[]", lambda: self.read(NAME, "a symbol")) if self.sees(r"\[") else []
        names, compares = {name: f"#{k}" for k, name in enumerate(inputs)}, self.read("->|:", "`->`") == ":"

        def result() -> Tree:
            left = self.affine(names)
            sign = self.read(">=|<=|==", "a comparison") if compares else None
            return ({">=": "ge", "<=": "le", "==": "eq"}[sign], left, self.affine(names)) if sign else left

        results = self.within("()", result)
        self.need(">")
        return Map(tuple(inputs), tuple(results))

    def affine(self, names: Mapping[str, str] = {}) -> Tree:
        tree, depth = self._term(names), self.depth
        while sign := self.take(r"[-+](?!>)"):
            self.depth += 1
            tree = ("add" if sign == "+" else "sub", tree, self.nested(lambda: self._term(names)))
        self.depth = depth
        return tree

    def _term(self, names: Mapping[str, str]) -> Tree:
        tree, depth = self._factor(names), self.depth
        while op := self.take(r"\*|(floordiv|ceildiv|mod)\b"):
            self.depth += 1
            other = self.nested(lambda: self._factor(names))
            tree = (
                ("neg", ("floordiv", ("neg", tree), other))
                if op == "ceildiv"
                else (op.replace("*", "mul"), tree, other)
            )
        self.depth = depth
        return tree

    def _factor(self, names: Mapping[str, str]) -> Tree:
        if self.skip("-"):
            return "neg", self.nested(lambda: self._factor(names))
        if self.take(r"(symbol\s*)?\("):
            tree = self.nested(lambda: self.affine(names))
            self.need(")")
            return tree
        place, word = self.position, self.read(rf"\d{{1,30}}|%[\w$.]+(?:#\d+)?|{NAME}", "an affine expression")
        if not word.isdigit() and word[0] != "%" and word not in names:
            raise unknown("dimension", word, names, place)
        return int(word) if word.isdigit() else names.get(word, word)


def bound_to(tree: Tree, operands: list[str]) -> Tree:
    """Return an expression of a map with these operands in place of the map's inputs."""
    if isinstance(tree, tuple):
        return (tree[0], *(bound_to(part, operands) for part in tree[1:]))
    return operands[int(tree[1:])] if isinstance(tree, str) and tree[0] == "#" else tree


def leaves(tree: Tree) -> list[str]:
    if isinstance(tree, tuple):
        return [name for part in tree[1:] for name in leaves(part)]
    return [tree] if isinstance(tree, str) else []
