"""What a tiling function computes for each band, and how its formulas become straight-line code in any language."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autotile.dynamic.band import SymbolicBand
from autotile.dynamic.seeds import Recipe
from autotile.ir.formula import Formula, Number, equal, evaluate, nodes, where
from autotile.program.hoisting import loads

_LONGEST = 80  # characters of an expression that is written where it is used


def code(
    results: Sequence[Number], places: Mapping[Formula, int], spell: Callable[[Formula], str]
) -> tuple[list[tuple[str, str]], dict[Number, str]]:
    """Return the names to define, each with its value, and the text of each result.

    Variables lie in the array `x`. `spell` gives a template for a node's operands, with no outer brackets.
    """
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
    return definitions, {result: str(int(result)) if isinstance(result, int) else texts[result] for result in results}


def places_of(recipe: Recipe) -> dict[Formula, int]:
    """Return where each variable lies in `x`."""
    variables = [*recipe.band.launch.inputs, *recipe.fields.values(), *recipe.band.variables]
    return {variable: place for place, variable in enumerate(variables)}


def routines(recipe: Recipe) -> dict[str, tuple[Number, Mapping[Formula, Number]]]:
    """Return the routines of the launch search by name, each as its result and what it stores in `x`."""
    (fits,) = evaluate([recipe.band.fits], recipe.proposal)
    return {"propose": (fits, recipe.proposal), "squeeze": recipe.squeeze, "price": (recipe.band.cost, {})}


def description(band: SymbolicBand) -> dict[str, Any]:
    """Return what a tiling function answers for a band: the fields of a plan's band, with a formula for each number."""
    program, point, names = band.program, band.point, [loop.name for loop in band.loops]
    return {
        "tiles": {name: list(tiles) for name, tiles in zip(names, point, strict=False)},
        "tails": {loop.name: (loop.extent - 1) % tiles[0] + 1 for loop, tiles in zip(band.loops, point, strict=False)},
        "levels": list(program.levels),
        "extents": {loop.name: loop.extent for loop in band.loops},
        "order": list(band.form.mapping.order),
        "cores": band.working_cores,
        "split": {names[pair[0]]: program.trips(pair).value(point) for pair in sorted(program.jobs)},
        "tiles_per_core": band.waves,
        "tiles_on_last_core": (band.jobs - 1) % band.waves + 1,
        "statements": list(band.form.mapping.statements),
        "outer": [loop.name for loop in program.band.outer],
        "ragged": [loop.name for loop in band.loops if loop.ragged],
        "strip": list(program.band.named(program.tied)),
        "wavefronts": band.wavefronts,
        "dense": list(program.layout.dense_row),
        "buffers": _buffers(band),
        "ring_bytes": band.ring_bytes,
        "rings": [
            {
                "name": ring.name,
                "shape": shape,
                "bytes": size,
                "copies": ring.copies,
                "offset": end - size * ring.copies,
            }
            for ring, (shape, size, end) in zip(program.rings, band.rings, strict=True)
        ],
    }


def _buffers(band: SymbolicBand) -> list[dict[str, Any]]:
    program = band.program
    single = [equal(count, 1) * 1 for count in band.copies]
    overwritten = {reuse.operand: reuse for reuse in program.in_place}
    crossed = {move.buffers[0]: move.hoisted for move in loads(program).values()}
    found = []
    for n, buffer in enumerate(program.buffers):
        reuse = overwritten.get(n)
        erase = where(single[reuse.result], reuse.step, buffer.erase) if reuse else buffer.erase
        found.append(
            {
                "name": buffer.name,
                "tensor": buffer.tensor,
                "memory": buffer.memory,
                "dtype": buffer.dtype.name,
                "shape": band.shapes[n],
                "bytes": band.sizes[n],
                "copies": band.copies[n],
                "hoist": sum(program.trips(pair).value(band.point) > 1 for pair in crossed.get(buffer.name, ())),
                "alloc": where(single[n], buffer.alloc, 0),
                "erase": where(single[n], erase, len(program.steps)),
                "offset": band.placement[0][n],
            }
        )
    return found
