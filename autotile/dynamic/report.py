"""A tiling function for a person, and its symbolic plans as JSON."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from autotile.dynamic.expressions import definitions, text
from autotile.dynamic.symbolic_plan import BandPlan, symbolic_keys
from autotile.dynamic.training import Tables
from autotile.json_text import json_text
from autotile.report.tables import table


def plans_json(tables: Tables, notes: Sequence[str]) -> str:
    launch = tables.launch

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(name): plain(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(plain, value))
        return value if isinstance(value, int | str) else int(value) if value.is_Integer else str(value)

    ranges = {name: [values[0], values[-1]] for name, values in launch.ranges.ranges.items()}
    head: dict[str, Any] = {"kernel": launch.ranges.kernel.name, "target": launch.target.name, "ranges": ranges}
    promises = launch.ranges.kernel.promises
    more = {"distinct": promises.distinct, "finite": promises.finite, "notes": notes}
    head |= {name: list(entries) for name, entries in more.items() if entries}
    return json_text(head | {"least_ub_bytes": tables.least_ub_bytes, "keys": plain(symbolic_keys(tables))})


def explanation(tables: Tables, notes: Sequence[str]) -> str:
    launch, count = tables.launch, len(tables.keys)
    room = f", with {tables.least_ub_bytes:,} B of {launch.target.vector.memory} or more"
    lines = [
        f"{launch.title}: {count} tiling key{'s' * (count > 1)}",
        f"Key 0 is proved to fit at every size{room * (tables.least_ub_bytes > 1)}.",
        "At launch the function chooses the key, the tiles t_*, the parts p_* and the copies c_*.",
        "A loop z is split into zT (which tile) and zt (the place in it). [a <= b] is 1 or 0.",
        *launch.ranges.kernel.promises.sentences(),
        *notes,
    ]
    if any(recipe.band.launch.ranges.zeros for recipe in tables.recipes):
        lines.insert(2, "A size of 0 is the exception: the key that is only for that case is proved to fit there.")
    first: dict[int, int] = {}
    for key, numbers in enumerate(tables.keys):
        for index, number in enumerate(numbers):
            band = tables.recipes[number].band
            lines += ["", f"Key {key}{f', band {index}' * (len(numbers) > 1)}: {band.summary()}"]
            body = _band(BandPlan(band)) if first.setdefault(number, key) == key else [f"As in key {first[number]}."]
            lines += [f"  {line}".rstrip() for line in body]
    return "\n".join(lines)


def _band(plan: BandPlan) -> Iterator[str]:
    band = plan.schedule()
    loops = band["loops"].items()
    rows = ([name, loop["kind"], *map(text, (loop["extent"], *loop["tiles"], loop["split"]))] for name, loop in loops)
    yield from table(["loop", "kind", "extent", *(f"{level} tile" for level in band["levels"]), "core parts"], rows)
    merged = ", ".join(f"{name}T" for name in band["merged"]) or "none"
    yield from ("", f"Merged outer axes: {merged}. Block split: {text(band['tiles_per_core'])} jobs a core.")
    yield f"block_dim = {text(band['block_dim'])}"
    headings = ["buffer", "role", "vectorised axes", "shape", "strides", "bytes", "buffers", "depth"]
    yield from table(headings, map(_buffer, band["buffers"]))
    steps = ([number, step["unit"], step["does"]] for number, step in enumerate(band["steps"]))
    yield from table([">step", "unit", "does"], steps)
    shown = [band["block_dim"], *(loop["split"] for loop in band["loops"].values())]
    shown += [width for buffer in band["buffers"] for width in buffer["shape"]]
    cases = {"with all the copies": plan.copies(True), "with one copy of each": plan.copies(False)}
    for case, given in cases.items() if plan.copies(True) else [("", {})]:
        found = plan.limits(given)
        shown += [*found["limits"].values(), *found["largest"].values()]
        yield from ("", f"Limits {case}".rstrip() + ":")
        yield from _wrapped(f"{name}: {text(limit)}" for name, limit in found["limits"].items())
        yield from _wrapped(f"so {tile} <= {text(bound)}" for tile, bound in found["largest"].items())

    found = plan.cycles(plan.copies(True))
    lanes: Mapping[str, Any] = found["lanes"] | {"plus": found["common"]}
    each = f", for each {', '.join(band['outer'])}" * bool(band["outer"])
    yield from ("", f"Modelled cycles{' with all the copies' * bool(plan.copies(True))}{each}: the greatest of")
    yield from _wrapped(f"{name}: {text(cycles, decimal=True)}" for name, cycles in lanes.items())
    if where := definitions(plan.of.where, [*shown, *lanes.values()]):
        yield from ("", "where", *_wrapped(f"{name} = {text(value)}" for name, value in where.items()))


def _buffer(buffer: Mapping[str, Any]) -> list[str]:
    layout = ", ".join(buffer["axes"]), f"{buffer['dtype']}[{_list(buffer['shape'])}]", _list(buffer["strides"])
    return [buffer["name"], buffer["role"], *layout, *(text(buffer[name]) for name in ("bytes", "copies", "depth"))]


def _list(expressions: Iterable[Any]) -> str:
    return ", ".join(map(text, expressions))


def _wrapped(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        yield from textwrap.wrap(line, 116, initial_indent="  ", subsequent_indent="      ", break_long_words=False)
