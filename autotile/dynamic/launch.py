"""The search that runs at launch. Emitted modules carry this text, and launch.c is the same search in C.

It works on one list of integers: the sizes, the cores and the bytes of UB, then a seed, then its tiles.
"""

from __future__ import annotations

import operator
from typing import Any

ROUNDS = 8  # how often a seed's tiles are proposed, smaller each time, before it is given up
CLOSE = 8  # a key's moves are tried if saving this part of its cost would make it the cheapest
KEEP = -1  # in a seed: the field stays as in the band's best seed so far


class NoTiling(ValueError):
    """Nothing fits in so few bytes of UB."""


class Tiling(dict[str, Any]):
    """Its entries are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name + ": with several bands, each has its own under .bands" * ("bands" in self))
        return self[name]


def _whole(name: str, value: Any, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValueError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if number < least or (most is not None and number > most):
        raise ValueError(
            f"{name} is {number}, and must be " + (f"from {least} to {most}" if most else f"{least} or more")
        )
    return number


def _floor_sum(a: int, b: int, c: int, n: int) -> int:
    """The sum of `(a * x + b) // c` for x in `range(n)`. It counts the tiles of a triangle."""
    if not n:
        return 0
    top = a % c * n + b % c
    return n * (n - 1) // 2 * (a // c) + n * (b // c) + _floor_sum(c, top % c, a % c, top // c)


def _case(tables: Any, sizes: Any) -> Any:
    """For the sizes that are 0: the first cell, which is -1 if nothing runs, and the run of last resorts."""
    return tables["cases"][sum(1 << axis for axis, size in enumerate(sizes) if size == 0)]


def _picks(tables: Any, sizes: Any) -> tuple[Any, Any]:
    """The seeds and the moves of the cell that holds these sizes."""
    axis, threshold, first, last = tables["cells"][_case(tables, sizes)[0]]
    while axis >= 0:
        axis, threshold, first, last = tables["cells"][first if sizes[axis] <= threshold else last]
    return tables["picks"][first : first + threshold], tables["picks"][first + threshold : last]


def _follow(tables: Any, picks: Any, inputs: list[int], best: dict[int, tuple[int, list[int], list[int]]]) -> None:
    """`best` has each band's least cost so far, with its seed and state."""
    for pick in picks:
        number, *seed = tables["seeds"][pick]
        seed = [best[number][1][place] if value == KEEP else value for place, value in enumerate(seed)]
        propose, squeeze, price, _ = tables["bands"][number]
        x = inputs + seed + [0] * tables["variables"]
        for _ in range(ROUNDS):
            if propose(x):
                cost = price(x)
                if number not in best or cost < best[number][0]:
                    best[number] = cost, seed, x
                break
            if not squeeze(x):
                break


def _totals(tables: Any, best: dict[int, tuple[int, list[int], list[int]]]) -> dict[int, int]:
    """The cost of each key whose bands all fit."""
    keys = ((key, bands) for key, bands in enumerate(tables["keys"]) if all(number in best for number in bands))
    return {key: min(sum(best[number][0] for number in bands), 1 << 61) for key, bands in keys}


def _search(tables: Any, inputs: list[int]) -> tuple[int, list[list[int]]]:
    """The cheapest key, with the state of each of its bands."""
    best: dict[int, tuple[int, list[int], list[int]]] = {}
    seeds, moves = _picks(tables, inputs)
    _follow(tables, seeds, inputs, best)
    if not _totals(tables, best):
        _follow(tables, range(*_case(tables, inputs)[1:]), inputs, best)
    if not (totals := _totals(tables, best)):
        raise NoTiling(f"nothing fits in {inputs[-1]} B of UB; {tables['least_ub_bytes']} B suffice at every size")
    fewer, least = inputs[-2] < tables["cores"], min(totals.values())
    close = (key for key, total in totals.items() if fewer or total - total // CLOSE <= least)
    bands = {number for key in close for number in tables["keys"][key]}
    if fewer:  # the cell's moves were chosen for all the cores
        moves = [move for number in bands for move in range(*tables["moves"][number])]
    _follow(tables, [move for move in moves if tables["seeds"][move][0] in bands], inputs, best)
    totals = _totals(tables, best)
    key = min(totals, key=totals.__getitem__)
    return key, [best[number][2] for number in tables["keys"][key]]


def _inputs(tables: Any, sizes: list[Any], cores: Any, ub_bytes: Any) -> list[int]:
    inputs = [_whole(name, size, *ends) for (name, ends), size in zip(tables["ranges"].items(), sizes)]  # noqa: B905
    for name, value in (("cores", cores), ("ub_bytes", ub_bytes)):
        inputs.append(tables[name] if value is None else min(_whole(name, value, 1), tables[name]))
    return inputs


def _tiling(tables: Any, inputs: list[int]) -> Tiling:
    if _case(tables, inputs)[0] < 0:
        nothing = Tiling(tiles={}, tails={}, split={}, buffers=[], bands=[])
        return Tiling(nothing, key=0, block_dim=1, workspace_bytes=0, workspace={})
    key, states = _search(tables, inputs)
    bands = [Tiling(tables["bands"][number][3](x)) for number, x in zip(tables["keys"][key], states)]  # noqa: B905
    for band in bands:
        band["split"] = {loop: parts for loop, parts in band["split"].items() if parts > 1}
        band.update({field: list(map(Tiling, band[field])) for field in ("buffers", "rings")})
    found = Tiling(key=key, block_dim=max(band["cores"] for band in bands))
    rings, places = max(band["cores"] * band["ring_bytes"] for band in bands), tables["workspace"](inputs)[key]
    found["workspace"] = {name: Tiling(offset=rings + offset, bytes=size) for name, (offset, size) in places.items()}
    found["workspace_bytes"] = rings + sum(size for _, size in places.values())
    if len(bands) == 1:
        found.update(bands[0])
    found["bands"] = bands
    return found
