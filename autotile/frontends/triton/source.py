"""Finds what the names in a Triton kernel stand for, by parsing its file and those that it imports from."""

from __future__ import annotations

import ast
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from autotile.errors import InputError, Position, unknown
from autotile.files import read_text
from autotile.frontends.nest.syntax import plain_spaces

_LIBRARIES = ("triton", "math")  # they are known, and never read
# Projects import Triton through modules of their own, which may not be at hand.
_USUAL_NAMES = {"tl": "triton.language", "triton": "triton", "libdevice": "triton.language.extra.libdevice"}


class Namespace(Protocol):
    file: str

    def meanings(self, name: str) -> Iterator[Any]:
        """Yield what a name may stand for, the likeliest first."""


class Library(NamedTuple):
    """A name in Triton or in `math`."""

    path: str

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


class Function(NamedTuple):
    node: ast.FunctionDef | ast.Lambda
    namespace: Namespace

    @property
    def parameters(self) -> list[ast.arg]:
        return [*self.node.args.posonlyargs, *self.node.args.args, *self.node.args.kwonlyargs]

    @property
    def defaults(self) -> dict[str, ast.expr]:
        arguments = self.node.args
        last = zip(reversed(arguments.posonlyargs + arguments.args), reversed(arguments.defaults), strict=False)
        named = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        return {parameter.arg: default for parameter, default in (*last, *named) if default}

    def place(self, node: ast.AST | None = None) -> Position:
        at: Any = node or self.node
        return Position(self.namespace.file, at.lineno, at.col_offset + 1)


class Expression(NamedTuple):
    """The value that a file gives a name, which is worked out only if a kernel needs it."""

    node: ast.expr
    namespace: Namespace


def is_constexpr(parameter: ast.arg) -> bool:
    return parameter.annotation is not None and "constexpr" in ast.unparse(parameter.annotation)


def is_jit(node: ast.FunctionDef) -> bool:
    called = (each.func if isinstance(each, ast.Call) else each for each in node.decorator_list)
    return any(ast.unparse(each).endswith("jit") for each in called)


def parsed(text: str, file: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes in the user's strings
            return ast.parse(plain_spaces(text))
    except SyntaxError as error:
        raise InputError(error.msg, Position(file, error.lineno or 1, error.offset or 1)) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise InputError(str(error) or "this is nested too deeply", file) from None


def kernel_in(given: str) -> Function:
    """Return the function that FILE:FUNCTION names. A file with one kernel needs no name."""
    file, _, name = given.rpartition(":")
    if not file or not name.isidentifier() or Path(given).exists():
        file, name = given, ""
    module = Module(Path(file), {})
    nodes = (node for node in ast.walk(module.tree) if isinstance(node, ast.FunctionDef) and is_jit(node))
    kernels = {node.name: node for node in sorted(nodes, key=lambda node: node.lineno)}
    if not kernels:
        raise InputError("it has no function under @triton.jit", file)
    if not name and len(kernels) > 1:
        raise InputError(f"name one of its kernels, as FILE:function: {', '.join(kernels)}", file)
    if name and name not in kernels:
        raise unknown("kernel", name, kernels, file)
    return Function(kernels[name or next(iter(kernels))], module)


class Module:
    def __init__(self, path: Path, known: dict[Path, Module]) -> None:
        self.path, self.file, self._known = path, str(path), known
        self._looking_for: set[str] = set()  # imports may go round in a circle

    @cached_property
    def tree(self) -> ast.Module:
        return parsed(read_text(self.path), self.file)

    @cached_property
    def _bindings(self) -> dict[str, list[tuple[ast.stmt, str]]]:
        found: dict[str, list[tuple[ast.stmt, str]]] = defaultdict(list)
        for node in _top_level(self.tree.body):
            match node:
                case (
                    ast.FunctionDef(name) | ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name), _, ast.expr())
                ):
                    found[name].append((node, name))
                case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) if len(names) == len(values):
                    for target, value in zip(names, values, strict=True):
                        found[ast.unparse(target)].append((ast.Assign([target], value), ""))
                case ast.Import(names) | ast.ImportFrom(names=names):
                    for alias in names:
                        whole = alias.asname or isinstance(node, ast.ImportFrom)
                        source = alias.name if whole else alias.name.partition(".")[0]
                        found[alias.asname or source].append((node, source))
        return found

    def meanings(self, name: str) -> Iterator[Any]:
        if name in self._looking_for:
            return
        self._looking_for.add(name)
        try:
            bindings = [*reversed(self._bindings.get(name, ())), *((n, name) for n, _ in self._bindings.get("*", ()))]
            found = [meaning for node, source in bindings for meaning in self._bound(node, source)]
        finally:
            self._looking_for.remove(name)
        yield from found
        if self.path.name == "__init__.py":
            yield from self._imported(name, 1)

    def _bound(self, node: ast.stmt, name: str) -> Iterator[Any]:
        match node:
            case ast.FunctionDef():
                yield Function(node, self)
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                yield Expression(value, self)
            case ast.Import():
                yield from self._imported(name, 0)
            case ast.ImportFrom(package, _, level):
                if name in _USUAL_NAMES and (level or not (package or "").startswith("triton")):
                    yield Library(_USUAL_NAMES[name])
                    return
                for module in self._imported(package or "", level):
                    yield from (
                        [Library(f"{module.path}.{name}")] if isinstance(module, Library) else module.meanings(name)
                    )
                yield from (
                    each for each in self._imported(f"{package or ''}.{name}", level) if isinstance(each, Module)
                )

    def _imported(self, dotted: str, level: int) -> Iterator[Module | Library]:
        parts = [part for part in dotted.split(".") if part]
        if not level and parts[0] in _LIBRARIES:
            yield Library(dotted)
            return
        folders = self.path.resolve().parents
        for root in folders[level - 1 : level] if level else [*folders, *map(Path, filter(None, sys.path))]:
            for path in (root.joinpath(*parts, "__init__.py"), Path(f"{root.joinpath(*parts)}.py")):
                if path.is_file():
                    yield self._known.setdefault(path, Module(path, self._known))
                    return


def _top_level(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Of two bindings the later counts. So an `else` wins, as a default does, and so does what a `try` tries."""
    for node in body:
        if isinstance(node, ast.If):
            yield from _top_level(node.body + node.orelse)
        elif isinstance(node, ast.Try):
            yield from _top_level(
                [*(each for handler in node.handlers for each in handler.body), *node.body, *node.orelse]
            )
        else:
            yield node
