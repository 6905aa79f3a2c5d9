"""A greedy search in the manner of CANN Autofuse's AxesReorder, written from its design documents.

It gets a tiling function's keys as its tiling cases, and the same formulas for what fits and what it costs.
"""

from __future__ import annotations

import ctypes
import math
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotile.dynamic.band import CYCLE
from autotile.dynamic.c import CSource, c_function, helpers
from autotile.dynamic.function import TilingFunction
from autotile.dynamic.seeds import Recipe
from autotile.dynamic.statements import places_of
from autotile.ir.formula import Formula, Number, evaluate, larger, smaller, where


def _case(recipe: Recipe, number: int, state: int) -> tuple[list[str], str]:
    """Its unknowns are the tiles, in units of their granules. They lie after the state, behind a flag for one copy."""
    band, program = recipe.band, recipe.program
    variable = band.launch.ranges.formulas.variable
    single = variable("single", 0, 1)
    values: dict[Formula, Any] = {band.point[v][0]: where(single, 1, n) for v, n in band.model.copies.most.items()}
    unknowns: list[tuple[Formula, Number, int]] = []

    def unknown(k: int) -> Any:
        granule = program.granules[k]
        most = -(-band.whole(k) // granule)
        unknowns.append((variable("units", 1, most), most, k))
        return smaller(unknowns[-1][0] * granule, band.whole(k))

    deep = [k for k in recipe.free if program.matrix and band.loops[k].kind == "reduced"]
    for k in [*(k for k in reversed(program.band.order) if k in recipe.free and k not in deep), *deep]:
        values |= dict.fromkeys(band.point[k], unknown(k))
        if k in deep:
            values[band.point[k][0]] = larger(unknown(k), values[band.point[k][1]])
    tiles = (tile for levels in band.point[: len(band.loops)] for tile in levels if tile in band.variables)
    values |= {tile: tile.low for tile in tiles if tile not in values}  # the inner tiles of a loop that stays whole
    trips = dict(
        zip(recipe.dealt, evaluate([program.tiles(k).value(band.point) for k in recipe.dealt], values), strict=True)
    )
    taken = math.prod(count for k, count in trips.items() if k not in program.shared)
    for k in sorted(program.shared):
        values[band.point[len(band.loops) + k][0]] = parts = smaller(trips[k], larger(band.cores // taken, 1))
        taken *= parts

    places = places_of(recipe) | {x: state + n for n, x in enumerate([single, *(x for x, _, _ in unknowns)])}
    fits, jobs = evaluate([band.fits, band.jobs], values)
    stores = {f"x[{places[tile]}]": values[tile] for tile in band.variables}
    bounds = {f"most[{n}]": most for n, (_, most, _) in enumerate(unknowns)}
    dealt = sum(1 << n for n, (_, _, k) in enumerate(unknowns) if band.loops[k].kind == "parallel")
    serves = 0 if band.launch.ranges.zeros else band.serves  # no size of the race is 0
    functions = [
        c_function(f"int64_t bounds{number}(int64_t *x, int64_t *most)", bounds, places, band.cores * serves),
        c_function(f"int64_t fits{number}(int64_t *x)", {}, places, fits),
        c_function(f"int64_t settle{number}(int64_t *x)", stores, places, jobs),
    ]
    return functions, f"{{{len(unknowns)}, {dealt}, bounds{number}, fits{number}, settle{number}}}"


class Race:
    """Both searches, compiled in one file with the same options."""

    def __init__(self, function: TilingFunction, folder: Path) -> None:
        tables, layout, ours = function._tables, CSource(function._tables), function.c_source()
        state = max(len(places_of(recipe)) for recipe in tables.recipes)
        cases = [_case(recipe, number, state) for number, recipe in enumerate(tables.recipes)]
        functions = [text for written, _ in cases for text in written]
        self.count, self.most = len(function.ranges), (tables.launch.cores.high, tables.launch.ub_bytes.high)
        parts = [
            ours,
            *(text for text in helpers(functions) if text not in ours),
            *functions,
            f"#define CASES {', '.join(entry for _, entry in cases)}",
            f"#define OURS(x, out) {layout.name}({', '.join(f'(x)[{n}]' for n in range(self.count + 2))}, out)",
            Path(__file__).with_suffix(".c").read_text(),
        ]
        (folder / "race.c").write_text("\n\n".join(parts))
        library = folder.resolve() / f"{layout.name}.so"
        subprocess.run(["cc", "-std=c99", "-O2", "-shared", "-fPIC", "race.c", "-o", library], cwd=folder, check=True)
        self.library = ctypes.CDLL(str(library))
        self.library.greedy_cost.restype = ctypes.c_int64

    def inputs(self, sizes: Sequence[Sequence[int]]) -> Any:
        words = [word for point in sizes for word in (*point, *self.most)]
        return (ctypes.c_int64 * len(words))(*words)

    def greedy_cycles(self, sizes: Sequence[int]) -> float:
        cost = self.library.greedy_cost(self.inputs([sizes]))
        return math.ceil(cost / CYCLE) if cost >= 0 else math.inf
