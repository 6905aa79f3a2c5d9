"""Gives a function the keywords of the table, and turns their values into what the planner takes."""

from __future__ import annotations

import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast, get_args

from autotile.errors import InputError, unknown
from autotile.ir.isl import within_limits
from autotile.ir.pins import NONE, Pins
from autotile.ir.space import Needs, Space
from autotile.options.table import OPTIONS, PinOptions, entries

_Function = TypeVar("_Function", bound=Callable[..., Any])


class UnknownOption(InputError, TypeError):
    """A keyword that the function does not take."""


def takes(*classes: type) -> Callable[[_Function], _Function]:
    """Show these classes' options in a function's signature and docstring, and refuse any other keyword."""

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        parameters = {name: p for name, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD}
        hints = {name: get_args(hint)[0] for kind in classes for name, hint in kind.__annotations__.items()}
        lines = [inspect.cleandoc(function.__doc__ or ""), "", "Keywords, and the flags that do the same:"]
        for name, option in entries(*classes).items():
            keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default)
            parameters.setdefault(name, keyword.replace(annotation=hints[name]))
            flag = "" if option.form.argument is None else f" ({option.flag} {option.metavar or ''}".rstrip() + ")"
            text = f"{name}{flag}: {option.help}."
            lines += textwrap.wrap(text, 110, initial_indent=" " * 4, subsequent_indent=" " * 8)

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if others := [name for name in keywords if name not in parameters]:
                raise UnknownOption(unknown("option", others[0], parameters).cause)
            with within_limits():
                return function(*arguments, **keywords)

        call.__doc__ = "\n".join(lines)
        vars(call)["__signature__"] = signature.replace(parameters=list(parameters.values()))
        return cast(_Function, call)

    return decorate


def checked(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values as the planner takes them. Those that are None are left out."""
    return {name: OPTIONS[name].form.check(value, name) for name, value in keywords.items() if value is not None}


def space_of(**keywords: Any) -> Space:
    """Return the pins and the kernel's needs among these keywords."""
    fields = checked({name: value for name, value in keywords.items() if name in PinOptions.__annotations__})
    if fields.get("split", {}).pop(NONE, None):
        fields["split_reductions"] = False
    if fields.get("queues"):
        if not fields.get("scratch"):
            raise InputError("queues need a scratch, in which all other buffers lie")
        fields.setdefault("cut", ())  # queues describe one kernel
    needs = {name: fields.pop(name) for name in Needs.__struct_fields__ if name in fields}
    return Space(Pins(**fields), Needs(**needs))
