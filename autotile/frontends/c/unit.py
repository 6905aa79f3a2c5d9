"""The declarations of a C file. Each is parsed alone, so what pycparser cannot read matters only if it is needed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pycparser import c_ast, c_parser

from autotile.errors import InputError, Position, unknown
from autotile.frontends.c.preprocess import Preprocessed
from autotile.frontends.c.types import NAMED

Node = Any  # pycparser's nodes have no types
_OPAQUE = ("FILE", "clock_t", "time_t", "va_list")
_PARTS = re.compile(r"""^#.*$|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\)\s*\{|[{};]""", re.MULTILINE)
_LINE = re.compile(r'#line (\d+)(?: "(.*)")?')


def position(node: Node) -> Position | None:
    return node.coord and Position(node.coord.file, node.coord.line, node.coord.column or 1)


@contextmanager
def at(node: Node) -> Iterator[None]:
    """Give the node's position to any error raised inside that has none yet."""
    try:
        yield
    except InputError as error:
        raise error.placed(position(node)) from None
    except RecursionError:
        raise InputError("this is nested too deeply", position(node)) from None


def walk(node: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        yield (found := pending.pop())
        pending += reversed(list(found))


class Unit:
    def __init__(self, source: Preprocessed, file: str) -> None:
        self.file, self.missing = file, source.missing
        self.typedefs: dict[str, Node] = {}
        self.globals: dict[str, Node] = {}  # declarations, and the constants of enums
        self.functions: dict[str, Node | InputError] = {}
        self.marked: list[str] = []  # the functions with a `#pragma scop`
        for text, place in _declarations(source.text, file):
            self._add(text, place)

    def _add(self, text: str, place: Position) -> None:
        words = set(re.findall(r"\w+", text))
        types = "".join(f"typedef int {name};" for name in words.intersection([*NAMED, *_OPAQUE, *self.typedefs]))
        defined = re.search(r"(\w+)\s*\(", text) if re.search(r"\)\s*\{", text) else None
        self.marked += [defined[1]] if defined and re.search(r"#\s*pragma\s+scop", text) else []
        try:
            nodes = c_parser.CParser().parse(f'{types}\n#line {place.line} "{place.file}"\n{text}').ext
        except (c_parser.ParseError, RecursionError, AssertionError, AttributeError, ValueError) as error:
            if defined:
                self.functions[defined[1]] = self._syntax_error(str(error), place)
            return
        for node in nodes[types.count(";") :]:
            if isinstance(node, c_ast.FuncDef):
                self.functions[node.decl.name] = node
            elif isinstance(node, c_ast.Typedef):
                self.typedefs.setdefault(node.name, node.type)
            elif isinstance(node, c_ast.Decl) and node.name and not isinstance(node.type, c_ast.FuncDecl):
                self.globals[node.name] = node
            for listed in (each for each in walk(node) if isinstance(each, c_ast.EnumeratorList)):
                last = c_ast.UnaryOp("-", c_ast.Constant("int", "1"))
                for each in listed:
                    each.value = each.value or c_ast.BinaryOp("+", last, c_ast.Constant("int", "1"))
                    self.globals[each.name], last = each, c_ast.ID(each.name)

    def _syntax_error(self, message: str, place: Position) -> InputError:
        if found := re.fullmatch(r"(.*):(\d+):(\d+): (.*)", message, re.DOTALL):
            place, message = Position(found[1], int(found[2]), int(found[3])), found[4]
        return InputError(
            f"this is not C99 ({message.replace('before: ', 'at ').rpartition(': ')[2]:.60}){self.hint}", place
        )

    @property
    def hint(self) -> str:
        """For an error that a missing header may have caused."""
        standard = re.compile(r"(std\w+|math|string|unistd|assert|float|limits|time|sched|omp|inttypes|sys/\w+)\.h")
        others = [name for name in self.missing if not standard.fullmatch(name)]
        return f"; {others[0]} was not found, so name its folder with -I" if others else ""

    def kernel(self, name: str | None) -> Node:
        """Return the named function; or else the one with a `#pragma scop`, or the only one with loops but main."""
        if name is not None and name not in self.functions:
            raise unknown("function", name, self.functions, self.file)
        looping = [each for each, node in self.functions.items() if isinstance(node, InputError) or _has_loop(node)]
        names = [name] if name else self.marked or [each for each in looping if each != "main"] or list(self.functions)
        if not names:
            raise InputError("there is no whole function; a kernel is `void name(float X[N], ...) { ... }`", self.file)
        if len(names) > 1:
            raise InputError(f"name one of its functions, as FILE:function: {', '.join(names)}", self.file)
        if isinstance(found := self.functions[names[0]], InputError):
            raise found
        return found

    def calls(self, name: str) -> Iterator[tuple[Node, list[Node]]]:
        """Yield each function that calls this one, with the arguments of the call."""
        for caller in (node for node in self.functions.values() if not isinstance(node, InputError)):
            for node in walk(caller):
                if isinstance(node, c_ast.FuncCall) and getattr(node.name, "name", None) == name:
                    yield caller, list(node.args or ())


def changed(node: Node) -> set[str]:
    """Return the names that are assigned to within a node, or whose address is taken."""
    found = set()
    for each in walk(node):
        stepped = isinstance(each, c_ast.UnaryOp) and each.op in ("++", "--", "p++", "p--", "&")
        target = each.lvalue if isinstance(each, c_ast.Assignment) else each.expr if stepped else None
        while isinstance(target, c_ast.ArrayRef | c_ast.UnaryOp):
            target = target.name if isinstance(target, c_ast.ArrayRef) else target.expr
        found |= {target.name} if isinstance(target, c_ast.ID) else set()
    return found


def names_in(*nodes: Node) -> set[str]:
    return {each.name for node in nodes for each in walk(node) if isinstance(each, c_ast.ID)}


def _has_loop(function: Node) -> bool:
    return any(isinstance(node, c_ast.For | c_ast.While) for node in walk(function))


def _declarations(text: str, file: str) -> Iterator[tuple[str, Position]]:
    """Yield the text of each declaration outside all braces, with where it begins."""
    start, depth, function, line = 0, 0, False, 1
    for part in (*_PARTS.finditer(text), None):
        last = part[0][-1] if part and not part[0].startswith("#") else ""
        function |= bool(part) and not depth and last == "{" and part[0] != "{"  # type: ignore[index]
        depth = max(depth + (last == "{") - (last == "}"), 0)
        if not part or (not depth and (last == ";" or (last == "}" and function))):
            piece, function = text[start : (start := part.end() if part else len(text))], False
            yield piece, Position(file, line, 1)
            for row in piece.split("\n")[:-1]:
                moved = _LINE.fullmatch(row.strip())
                line, file = (int(moved[1]), moved[2] or file) if moved else (line + 1, file)
