"""A launch of a Triton kernel: its arguments, its grid and the blocks to choose."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from autotile.errors import InputError, check_known
from autotile.frontends.triton.interpreter import Interpreter
from autotile.frontends.triton.source import Function, is_constexpr, parsed
from autotile.frontends.triton.symbols import block, blocks_in, is_static, of_atom
from autotile.frontends.triton.trace import Pointer, Tensor, Tile, Trace
from autotile.frontends.triton.tracer import Tracer
from autotile.ir.dtypes import INTEGER, bool_, f32, i32, i64

# Works something out as the host does, from the arguments so far.
Rule = Callable[[Interpreter, dict[str, Any]], Any]


class Launch(NamedTuple):
    kernel: Function
    arguments: Mapping[str, Any]  # a Tensor for each pointer. That of a block is its author's value
    blocks: Sequence[str]
    grid: Sequence[Rule]  # each gives one axis, or a tuple of them
    derived: Mapping[str, Rule] = {}
    required: Mapping[str, Rule] = {}  # by what to call each

    @property
    def authors(self) -> dict[str, int]:
        return {name: self.arguments[name] for name in self.blocks if name in self.arguments}

    def checked(self) -> Launch:
        """Return it with the kernel's own `triton.heuristics` for the arguments that it lacks."""
        names, place = [parameter.arg for parameter in self.kernel.parameters], self.kernel.place()
        check_known("argument", [*self.blocks, *self.arguments, *self.derived], names, place)
        constants = {parameter.arg for parameter in self.kernel.parameters if is_constexpr(parameter)}
        for name in self.blocks:
            value = self.arguments.get(name, 1)
            if name in self.derived:
                raise InputError(f"{name} cannot be both chosen and derived")
            if name not in constants:
                raise InputError(f"{name} cannot be chosen: it is no tl.constexpr", place)
            if type(value) is not int or not 1 <= value < 1 << 31:
                raise InputError(f"the block {name} must be from 1 to 2^31, not {value!r:.40}")
        given = {*self.arguments, *self.blocks, *self.derived}
        derived = {**self.derived, **{name: rule for name, rule in _heuristics(self.kernel) if name not in given}}
        if missing := [name for name in names if name not in {*given, *derived, *self.kernel.defaults}]:
            raise InputError(f"these arguments have no value: {', '.join(missing)}", place)
        return self._replace(derived=derived, blocks=list(dict.fromkeys(self.blocks)))

    def values(self, blocks: Mapping[str, int]) -> dict[str, Any]:
        """Return every argument at these blocks."""
        host = Interpreter(Tracer({}, self.kernel.place()), self.kernel, {})
        found = self._on_host(host, blocks)
        numbers = {name: v.index if v.value is None else v.value for name, v in found.items() if isinstance(v, Tile)}
        return found | numbers | {name: v.tensor for name, v in found.items() if isinstance(v, Pointer)}

    def programs(self, blocks: Mapping[str, int]) -> tuple[int, ...]:
        """Return the grid at these blocks."""
        host = Interpreter(tracer := Tracer({}, self.kernel.place()), self.kernel, {})
        values = self._on_host(host, blocks)
        return tuple(_static(tracer, axis, "the grid") for rule in self.grid for axis in _as_tuple(rule(host, values)))

    def _on_host(self, host: Interpreter, blocks: Mapping[str, Any]) -> dict[str, Any]:
        found = {**self.arguments, **blocks}
        found |= {name: Pointer(v, host.tracer.index(0, i32)) for name, v in found.items() if isinstance(v, Tensor)}
        for name, default in self.kernel.defaults.items():
            if name not in found and name not in self.derived:
                with host.at(default):
                    found[name] = host.value(default)
        for name, rule in self.derived.items():
            found[name] = rule(host, found)
        return found

    def trace(self, blocks: Mapping[str, int]) -> Trace:
        """Return what the kernel does at any blocks that take its branches as these do."""
        tracer = Tracer(blocks, self.kernel.place())
        host = Interpreter(tracer, self.kernel, {})
        values = self._on_host(host, {name: tracer.index(of_atom(block(name))) for name in self.blocks})
        for text, rule in self.required.items():
            tracer.trace.required[_static(tracer, tracer.cast(rule(host, values), bool_), text)] = text
        earlier = set(tracer.trace.guards)
        axes = [axis for rule in self.grid for found in [rule(host, values)] for axis in _as_tuple(found)]
        if not 1 <= len(axes) <= 3:
            raise InputError(f"a grid has 1 to 3 axes, not {len(axes)}")
        hidden = blocks_in(*tracer.trace.guards.keys() - earlier)  # a user's function may have made numbers of them
        for axis in axes:
            if (
                isinstance(programs := _static(tracer, axis, "an axis of the grid"), int)
                and programs < 1
                and not hidden
            ):
                raise InputError(f"an axis of the grid has {programs} programs")
            tracer.enter(programs, blocks_in(programs) | hidden, of_grid=True)
        for parameter in self.kernel.parameters:
            value = values[parameter.arg]
            # As in a launch, None and 1 are constants, and any other number is a scalar with a type.
            if not is_constexpr(parameter) and isinstance(value, int | float) and (type(value), value) != (int, 1):
                wide = f32 if isinstance(value, float) else i32 if abs(value) < 1 << 31 else i64
                values[parameter.arg] = tracer.tile(value, bool_ if isinstance(value, bool) else wide)
            elif not is_constexpr(parameter) and isinstance(value, Tile) and value.dtype == INTEGER:
                values[parameter.arg] = tracer.cast(value, i32)
        host.run(self.kernel, values)
        tracer.dataflow.finish()
        if all(access.kind == "load" for access in tracer.trace.accesses):
            raise InputError("with these arguments the kernel stores nothing", self.kernel.place())
        return tracer.trace


def formula(text: str, what: str) -> Rule:
    """Return the rule for an expression over the arguments. It is evaluated as the kernel's own are."""
    body = parsed(text.strip(), what).body
    if len(body) != 1 or not isinstance(statement := body[0], ast.Expr):
        raise InputError("this is not one expression", what)

    def rule(host: Interpreter, values: dict[str, Any]) -> Any:
        inner = Interpreter(host.tracer, host.function, values)
        try:
            with inner.at(statement):
                return inner.value(statement.value)
        except InputError as error:
            raise InputError(error.cause, what) from None

    return rule


def _heuristics(kernel: Function) -> Iterator[tuple[str, Rule]]:
    for decorator in getattr(kernel.node, "decorator_list", ()):
        match decorator:
            case ast.Call(function, args, keywords) if ast.unparse(function).endswith("heuristics"):
                for table in (each for each in (*args, *(k.value for k in keywords)) if isinstance(each, ast.Dict)):
                    for key, value in zip(table.keys, table.values, strict=True):
                        if (
                            isinstance(key, ast.Constant)
                            and isinstance(key.value, str)
                            and isinstance(value, ast.Lambda)
                        ):
                            yield key.value, _calling(Function(value, kernel.namespace))


def _calling(function: Function) -> Rule:
    def rule(host: Interpreter, values: dict[str, Any]) -> Any:
        with host.at(function.node):
            return host.call(function, values)

    return rule


def _static(tracer: Tracer, value: Any, what: str) -> Any:
    with suppress(InputError):
        if is_static(found := tracer.integer(value, what)):
            return found
    raise InputError(f"{what} must be an integer or a condition that the arguments decide")


def _as_tuple(value: Any) -> Sequence[Any]:
    return value if type(value) in (tuple, list) else [value]
