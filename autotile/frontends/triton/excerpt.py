"""A module with a kernel and its helpers alone, so that compiling it runs nothing else of the user's files."""

from __future__ import annotations

import ast
import copy
from contextlib import suppress
from typing import Any

from autotile.errors import InputError
from autotile.frontends.triton.expressions import Evaluator
from autotile.frontends.triton.language import TYPES
from autotile.frontends.triton.source import Function, Library, is_constexpr, is_jit
from autotile.frontends.triton.tracer import Tracer
from autotile.ir.dtypes import DType

KERNEL = "kernel_0"
# Each release keeps its extensions in another place, so they are looked up by their own names.
_PRELUDE = """\
import math as math_0
import types
import triton
import triton.language as tl
import triton.language as tl_0
from triton.language.extra.ascend import libdevice
extra_0 = types.ModuleType("triton.language.extra_0")
extra_0.__getattr__ = lambda name: getattr(tl if hasattr(tl, name) else libdevice, name)
"""
_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


def excerpt(kernel: Function) -> str:
    """Return the module's text. The kernel is called `KERNEL` there."""
    functions, texts = [kernel], []
    for number, function in enumerate(functions):
        node = _Renamer(function, functions).rewritten(f"kernel_{number}")
        texts.append(ast.unparse(ast.fix_missing_locations(node)))
    return "\n".join([_PRELUDE, *texts, ""])


def spelled_type(dtype: DType) -> str:
    """Return its name in `triton.language`."""
    return _TYPE_NAMES[dtype]


class _Renamer(ast.NodeTransformer):
    """Puts what each global name stands for in its place, and adds the helpers that it meets to `functions`."""

    def __init__(self, function: Function, functions: list[Function]) -> None:
        self.function, self.functions = function, functions
        self.evaluator = Evaluator(Tracer({}, function.place()), function, {})
        names = (node for node in ast.walk(function.node) if isinstance(node, ast.Name))
        self.local = {node.id for node in names if isinstance(node.ctx, ast.Store)} | {
            p.arg for p in function.parameters
        }

    def rewritten(self, name: str) -> ast.FunctionDef:
        node = copy.deepcopy(self.function.node)
        assert isinstance(node, ast.FunctionDef)
        options = (k for each in node.decorator_list if isinstance(each, ast.Call) for k in each.keywords)
        unspecialised = [k for k in options if k.arg == "do_not_specialize" and _is_literal(k.value)]
        node.name, node.returns, arguments = name, None, node.args
        node.decorator_list = [ast.Call(_parsed("triton.jit"), [], unspecialised)]
        for parameter in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs):
            parameter.annotation = _parsed("tl.constexpr") if is_constexpr(parameter) else None
        # Python would evaluate a default as it reads the module.
        arguments.defaults = [self._spelled(default) or ast.Constant(None) for default in arguments.defaults]
        arguments.kw_defaults = [default and self._spelled(default) for default in arguments.kw_defaults]
        arguments.vararg = arguments.kwarg = None
        node.body = list(map(self.visit, node.body))
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return node if node.id in self.local or node.id == "range" else self._spelled(node) or node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        root: ast.expr = node
        while isinstance(root, ast.Attribute):
            root = root.value
        is_global = isinstance(root, ast.Name) and root.id not in self.local
        return (self._spelled(node) if is_global else None) or self.generic_visit(node)

    def _spelled(self, node: ast.expr) -> ast.expr | None:
        with suppress(InputError), self.evaluator.at(node):
            return _parsed(text) if (text := self._text(self.evaluator.value(node))) else None
        return None

    def _text(self, value: Any) -> str | None:
        if isinstance(value, Function) and isinstance(value.node, ast.FunctionDef) and is_jit(value.node):
            if not any(value.node is other.node for other in self.functions):
                self.functions.append(value)
            return f"kernel_{[other.node for other in self.functions].index(value.node)}"
        if isinstance(value, Library):
            root, _, rest = value.path.partition(".")
            if ".extra." in value.path or value.path.startswith("triton.language.math."):
                return f"extra_0.{value.name}"
            if root == "math":
                return f"math_0.{rest}".rstrip(".")
            return value.path.replace("triton.language", "tl_0", 1).replace("triton.cdiv", "tl_0.cdiv")
        if isinstance(value, DType):
            return f"tl_0.{spelled_type(value)}"
        if isinstance(value, tuple) and type(value) is tuple:
            return f"({''.join(f'{self._text(each)}, ' for each in value)})"
        if isinstance(value, float):
            return f"float({str(value)!r})"
        return repr(value) if isinstance(value, int | str | None) else None


def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _is_literal(node: ast.expr) -> bool:
    return all(isinstance(each, ast.Constant | ast.List | ast.Tuple | ast.Load) for each in ast.walk(node))
