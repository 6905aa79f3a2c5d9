"""Formulas as straight-line code, for any language that can spell their operations."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from autotile.dynamic.seeds import Recipe
from autotile.ir.formula import Formula, Number, evaluate, nodes

_LONGEST = 80  # characters of an expression that is written where it is used


class Code(NamedTuple):
    definitions: list[tuple[str, str]]  # a name and its value
    results: dict[Number, str]


def code(results: Sequence[Number], places: Mapping[Formula, int], spell: Callable[[Formula], str]) -> Code:
    """Variables lie in the array `x`. `spell` gives a template for a node's operands, with no outer brackets."""
    order = nodes(results)
    uses = Counter(arg for node in order for arg in node.args)
    uses.update(list(results) * 2)  # so that all results are known before any is stored in `x`
    texts: dict[Number, str] = {}
    bare: dict[Number, str] = {}
    definitions: list[tuple[str, str]] = []
    for node in order:
        if not node.args:
            texts[node] = bare[node] = f"x[{places[node]}]"
            continue
        template = spell(node)
        call = template.partition("(")[0].isidentifier() and " <=" not in template and " ==" not in template
        operands = []
        for arg in node.args:
            chained = isinstance(arg, Formula) and arg.op == node.op == "add"
            operands.append(str(int(arg)) if isinstance(arg, int) else (bare if call or chained else texts)[arg])
        text = template.format(*operands)
        if uses[node] > 1 or len(text) > _LONGEST:
            texts[node] = bare[node] = f"v{len(definitions)}"
            definitions.append((texts[node], text))
        else:
            texts[node], bare[node] = text if template.partition("(")[0].isidentifier() else f"({text})", text
    return Code(definitions, {own: str(int(own)) if isinstance(own, int) else texts[own] for own in results})


def places_of(recipe: Recipe) -> dict[Formula, int]:
    band = recipe.band
    return {
        variable: place
        for place, variable in enumerate([*band.launch.inputs, *recipe.fields.values(), *band.variables])
    }


def routines(recipe: Recipe) -> dict[str, tuple[Number, Mapping[Formula, Number]]]:
    """What each returns, and what it stores in `x`."""
    (fits,) = evaluate([recipe.band.fits], recipe.proposal)
    return {"propose": (fits, recipe.proposal), "squeeze": recipe.squeeze, "price": (recipe.band.cost, {})}
