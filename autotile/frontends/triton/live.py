"""Kernels, grids and heuristics as objects of a running program, where a file's are only parsed."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partialmethod
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from autotile.errors import InputError
from autotile.frontends.triton.arguments import argument, type_of
from autotile.frontends.triton.interpreter import Interpreter
from autotile.frontends.triton.launch import Rule
from autotile.frontends.triton.source import Function, Library, parsed
from autotile.frontends.triton.symbols import call
from autotile.frontends.triton.trace import Pointer, Tile
from autotile.frontends.triton.tracer import Tracer


class _Globals:
    def __init__(self, file: str, values: Mapping[str, Any]) -> None:
        self.file, self._values = file, values

    def meanings(self, name: str) -> Iterator[Any]:
        if name not in self._values:
            return
        value = self._values[name]
        value = value.value if type(value).__name__ == "constexpr" else value
        if isinstance(value, ModuleType):
            known = value.__name__.partition(".")[0] in ("triton", "math")
            yield Library(value.__name__) if known else _Globals(self.file, vars(value))
        elif isinstance(value, str | None):
            yield value
        elif callable(value) and (module := getattr(_innermost(value), "__module__", "") or "").startswith("triton."):
            yield Library(f"{module.replace('.core', '').replace('.standard', '')}.{_innermost(value).__name__}")
        elif callable(value) and hasattr(value, "fn"):
            yield function_of(value)
        else:
            with suppress(InputError):
                yield type_of(value) if type(value).__name__ == "dtype" else argument(name, value)


def _innermost(kernel: Any) -> Any:
    """Each of Triton's decorators keeps what it wraps in `fn`."""
    return _innermost(kernel.fn) if hasattr(kernel, "fn") else kernel


def function_of(kernel: object) -> Function:
    if not hasattr(kernel, "fn") or not isinstance(function := _innermost(kernel), FunctionType):
        raise InputError(f"a {type(kernel).__name__} is no Triton kernel; give FILE:FUNCTION, or one under @triton.jit")
    return _parsed_function(function)


@lru_cache(maxsize=256)
def _parsed_function(function: FunctionType) -> Function:
    try:
        lines, first = inspect.getsourcelines(function)
    except OSError:
        raise InputError(f"Python has no source for {function.__name__}; define it in a file or a notebook") from None
    file = function.__code__.co_filename
    node = parsed("\n" * (first - 1) + textwrap.dedent("".join(lines)), file).body[0]
    assert isinstance(node, ast.FunctionDef)
    node.decorator_list = [each for each in node.decorator_list if "jit" in ast.unparse(each).partition("(")[0]]
    node.decorator_list = node.decorator_list or [ast.Name("jit")]
    return Function(node, _Globals(file, function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)))


def calling(function: Callable[[dict[str, Any]], Any], given: Mapping[str, Any]) -> Rule:
    """Return the rule for a user's function of the arguments, of which `given` has the real tensors."""

    def rule(host: Interpreter, values: dict[str, Any]) -> Any:
        open_ = {name: _Open(host.tracer, value) for name, value in values.items() if isinstance(value, Tile)}
        known = {name: value for name, value in values.items() if not isinstance(value, Pointer)}
        return _unwrapped(function({**known, **given, **open_}))

    return rule


def _unwrapped(value: Any) -> Any:
    if isinstance(value, _Open):
        return value.tile
    return tuple(map(_unwrapped, value)) if type(value) in (tuple, list) else argument("", value)


class _Open:
    """An integer that depends on the blocks. Asking for its truth or its value becomes a guard of the trace."""

    def __init__(self, tracer: Tracer, tile: Tile) -> None:
        self.tracer, self.tile = tracer, tile

    def _with(self, op: str, other: Any, swapped: bool = False) -> Any:
        operands = self.tile, _unwrapped(other)
        return _Open(self.tracer, self.tracer.apply(op, *(operands[::-1] if swapped else operands)))

    __add__ = __radd__ = partialmethod(_with, "add")
    __mul__ = __rmul__ = partialmethod(_with, "mul")
    __sub__, __rsub__ = partialmethod(_with, "sub"), partialmethod(_with, "sub", swapped=True)
    __mod__, __rmod__ = partialmethod(_with, "mod"), partialmethod(_with, "mod", swapped=True)
    __floordiv__, __rfloordiv__ = partialmethod(_with, "floordiv"), partialmethod(_with, "floordiv", swapped=True)
    __lt__, __le__ = partialmethod(_with, "lt"), partialmethod(_with, "le")
    __gt__, __ge__ = partialmethod(_with, "gt"), partialmethod(_with, "ge")
    __eq__, __ne__ = partialmethod(_with, "eq"), partialmethod(_with, "ne")

    def __neg__(self) -> Any:
        return self._with("mul", -1)

    def __truediv__(self, other: Any) -> _Ratio:
        return _Ratio(self, other)

    def __rtruediv__(self, other: Any) -> _Ratio:
        return _Ratio(other, self)

    def __bool__(self) -> bool:
        return not self.tracer.decided(call("zero", self.tracer.integer(self.tile, "a condition")))

    def __index__(self) -> int:
        value = self.tracer.blocks(index := self.tracer.integer(self.tile, "a number"))
        self.tracer.decided(call("zero", index - value))
        return int(value)

    def __getattr__(self, name: str) -> Any:
        return getattr(int(self), name)

    def __rshift__(self, other: int) -> int:
        return int(self) >> other

    def __or__(self, other: int) -> int:
        return int(self) | other


class _Ratio(NamedTuple):
    """As in `math.ceil(n / BLOCK)`."""

    top: Any
    bottom: Any

    def __ceil__(self) -> Any:
        return (self.top + self.bottom - 1) // self.bottom

    def __floor__(self) -> Any:
        return self.top // self.bottom

    def __int__(self) -> int:
        return int(self.top // self.bottom)
