"""A tiling function as a Python module that imports only the standard library."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from autotile.dynamic import launch
from autotile.dynamic.seeds import Recipe
from autotile.dynamic.statements import code, description, places_of, routines
from autotile.dynamic.training import Tables
from autotile.ir.formula import CAP, Formula, Number

RESERVED = ("cores", "ub_bytes", "_TABLES", "_inputs", "_tiling")  # a size cannot have these names

_TEMPLATES = {
    "add": "{} + {}",
    "mul": "{} * {}",
    "div": "{} // {}",
    "ceil": "-(-{} // {})",
    "mod": "{} % {}",
    "min": "min({}, {})",
    "max": "max({}, {})",
    "at_most": "int({} <= {})",
    "equal": "int({} == {})",
    "where": "{1} if {0} else {2}",
    "gcd": "gcd({}, {})",
    "floor_sum": "_floor_sum({}, {}, {}, {})",
}


def _spell(node: Formula) -> str:
    return f"min({_TEMPLATES[node.op].replace('{}', '({})')}, CAP)" if node.capped else _TEMPLATES[node.op]


def python_source(tables: Tables) -> str:
    ranges, bands = tables.launch.ranges, range(len(tables.recipes))
    search = inspect.getsource(launch)
    search = search[search.index("ROUNDS") :].replace("  # noqa: B905", "")
    workspaces = [{name: list(at) for name, at in tables.temporaries(key).items()} for key in range(len(tables.keys))]
    inputs = {variable: place for place, variable in enumerate(tables.launch.inputs)}
    data = {
        "ranges": {name: (values[0], values[-1]) for name, values in ranges.ranges.items()},
        "cores": tables.launch.cores.high,
        "ub_bytes": tables.launch.ub_bytes.high,
        "least_ub_bytes": tables.least_ub_bytes,
        "variables": max(len(recipe.band.variables) for recipe in tables.recipes),
        "cases": list(map(tuple, tables.cases)),
        "keys": tables.keys,
        "moves": tables.moves,
        "cells": tables.cells,
        "picks": tables.picks,
        "seeds": tables.seeds,
    }
    entries = [f"{name!r}: {value!r}," for name, value in data.items()]
    entries += [f"'bands': [{', '.join(f'(_propose{n}, _squeeze{n}, _price{n}, _describe{n})' for n in bands)}],"]
    entries += ["'workspace': _workspace,"]
    wrapper = textwrap.TextWrapper(120, " " * 4, " " * 8, break_long_words=False, break_on_hyphens=False)
    names = ", ".join(ranges.names)
    about = f"The tiling function of {ranges.kernel.name} on {tables.launch.target.name}. Written by autotile."
    about = "\n".join([about, *ranges.kernel.promises.sentences()])
    parts = [
        f"{ast.unparse(ast.Module([ast.Expr(ast.Constant(about))], []))}\n\nfrom __future__ import annotations\n\n"
        f"import operator\nfrom math import gcd\nfrom typing import Any\n\nCAP = {CAP}",
        f"def tiling({names}, *, cores=None, ub_bytes=None):\n"
        f'    """{", ".join(f"{name}: {values[0]} to {values[-1]}" for name, values in ranges.ranges.items())}. '
        'Raises ValueError outside that."""\n'
        f"    return _tiling(_TABLES, _inputs(_TABLES, [{names}], cores, ub_bytes))",
        search.rstrip(),
        *(function for number in bands for function in _band(tables.recipes[number], number)),
        _function("_workspace", workspaces, {}, inputs),
        "\n".join(["_TABLES = {", *map(wrapper.fill, entries), "}"]),
    ]
    return "\n\n\n".join(parts) + "\n"


def _band(recipe: Recipe, number: int) -> Iterator[str]:
    places = places_of(recipe)
    for name, (result, stores) in routines(recipe).items():
        yield _function(f"_{name}{number}", result, stores, places)
    yield _function(f"_describe{number}", description(recipe.band), {}, places)


def _function(name: str, result: Any, stores: Any, places: dict[Formula, int]) -> str:
    definitions, texts = code([*stores.values(), *_numbers(result)], places, _spell)

    def literal(value: Any, depth: int) -> str:
        if isinstance(value, dict | list):
            pairs = value.items() if isinstance(value, dict) else (("", item) for item in value)
            items = [f"{key!r}: " * isinstance(value, dict) + literal(item, depth + 1) for key, item in pairs]
            tall = depth < 2 and len(", ".join(items)) > 100
            inside = "".join(f"\n{'    ' * (depth + 2)}{item}," for item in items) + "\n" + "    " * (depth + 1)
            return ("{%s}" if isinstance(value, dict) else "[%s]") % (inside if tall else ", ".join(items))
        return repr(value) if isinstance(value, str) else texts[value]

    lines = [f"{local} = {text}" for local, text in definitions]
    lines += [f"x[{places[variable]}] = {texts[value]}" for variable, value in stores.items()]
    return "\n    ".join([f"def {name}(x):", *lines, f"return {literal(result, 0)}"])


def _numbers(value: Any) -> Iterator[Number]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers(item)
    elif not isinstance(value, str):
        yield value
