"""Constant tiles for several sizes, with what each size loses by them."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from autotile.dynamic.common_tiles import Common, bands_of
from autotile.ir.pins import NONE


def common_fields(common: Common) -> dict[str, Any]:
    """docs/guides/tuning.md describes them."""
    first, bands, pins = common.plans[0], [], []
    for index, band in enumerate(first.bands):
        solutions = [own.bands[index].solutions[0] for own in common.plans]
        count = max(own.model.program.levels_used(own.point) for own in solutions)
        tiles: dict[str, list[int]] = {loop.name: [] for own in solutions for loop in own.model.loops}
        for (number, loop, level), tile in sorted(common.tiles.items(), key=lambda item: item[0][2]):
            if number == index and level < count:
                tiles[loop].append(tile)
        statements = [member.statement.name for member in band.model.program.band.members]
        bands.append({"tiles": tiles, "levels": list(band.model.program.levels[:count]), "statements": statements})
        prefix = f"{index}." * (len(first.bands) > 1)
        pins += [f"--fix {prefix}{loop}={','.join(map(str, own))}" for loop, own in tiles.items()]
    if any(bands_of(own) != bands_of(first) for own in common.optima):  # alone, some size would be cut otherwise
        programs = [band.model.program for band in first.bands]
        starts = (min(own.band.members, key=attrgetter("index")).statement.name for own in programs[1:])
        pins += [f"--cut {','.join(starts) or NONE}", f"--mixed {'on' if any(p.stages for p in programs) else 'off'}"]
    name = "cycles" if first.goal == "cycles" else "ddr_bytes"
    proved = common.cost == common.lower_bound
    return {
        "kernel": first.source.name,
        "target": first.target.name,
        "status": "optimal" if proved else "feasible",
        "goal": first.goal,
        "cost": round(float(common.cost), 6),
        "lower_bound": round(float(common.lower_bound), 6),
        "bands": bands,
        "pins": " ".join(pins),
        "regrets": [
            {
                "sizes": dict(own.source.sizes),
                name: own.figure,
                "optimum": best.figure,
                "regret": round(own.figure / (best.figure or 1) - 1, 6),
            }
            for own, best in zip(common.plans, common.optima, strict=True)
        ],
    }
