"""Says why nothing fits, and what would."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator

from autotile.ir.timetable import BufferUsageTimetable
from autotile.memory.placement import place_buffers
from autotile.memory.program import Tiling
from autotile.solve.model import Model, Pinned
from autotile.solve.space import least_tilings

_MAX_LISTED = 12


def fits(model: Model, pinned: Pinned) -> bool:
    return any(
        not model.broken(tiling) and isinstance(place_buffers(model.program, tiling, model.target), list)
        for tiling in least_tilings(model.program, pinned)
    )


def diagnose(model: Model, pinned: Pinned, band: int | None) -> str:
    """`model` is free of the user's pins. `band` is the band's number, if there are several."""

    def excess(tiling: Tiling) -> float:
        values = model.terms.values(tiling)
        return max(float(limit.poly.exact(values)) / (limit.bound or 1e-99) for limit in model.limits)

    tiling = min(least_tilings(model.program, pinned), key=excess)
    tiles = " ".join(f"{loop.name}={','.join(map(str, t))}" for loop, t in zip(model.loops, tiling, strict=True))
    has_pins = list(pinned) != list(model.pinned)
    lines = [f"nothing fits{'' if band is None else f' in band {band}'}: "]
    lines[0] += next(cause := _cause(model, tiling))
    lines.append(f"  at the smallest tiles{' that the pins allow' if has_pins else ''}: {tiles or 'there is no loop'}")
    lines += cause
    lines += [f"  {loop.name} stays whole because {loop.whole}" for loop in model.loops if loop.whole]
    if nearest := _nearest(model, pinned):
        lines.append(f"  the nearest tiles that fit: {' '.join(_options(model, pinned, nearest, band))}")
    else:
        lines.append("  no tiles are small enough")
    return "\n".join(lines)


def _cause(model: Model, tiling: Tiling) -> Iterator[str]:
    """A headline, then details."""
    program, limit = model.program, model.broken(tiling)
    if limit and limit.kind == "rule":
        outer, inner = program.levels
        yield (
            f"while the reduction is split in {outer}, every other loop needs equal {outer} and {inner} tiles, "
            "since partial sums stay in the accumulator"
        )
        return
    if limit and limit.kind == "instruction":
        yield f"{limit.poly.exact(model.terms.values(tiling))} {limit.name}, and an instruction takes {limit.bound}"
        return
    name = limit.name if limit else place_buffers(program, tiling, model.target)
    if not isinstance(name, str):
        yield "the search found no tiling that it could place"
        return
    memory = model.target.memory[name]
    own = {
        b.name: (b, size) for b, size in zip(program.buffers, program.sizes(tiling), strict=True) if b.memory == name
    }
    table = BufferUsageTimetable((b.name, name, size * b.copies, b.alloc, b.erase) for b, size in own.values())
    need, room = table.peak[name], sum(map(len, memory.free))
    reserved = f" ({memory.bytes} B less {memory.bytes - room} B reserved)" if memory.reserved else ""
    unplaced = "" if need > room else ", but not in ranges that hold each buffer whole"
    yield f"{name} needs {need} B and has {room} B{reserved}{unplaced}"
    live = sorted((own[n] for n in table.live(name, table.peak_step[name])), key=lambda item: -item[0].copies * item[1])
    yield f"  live in {name} at the peak:"
    for buffer, size in live[:_MAX_LISTED]:
        copies = f"{buffer.copies} {'copy' if buffer.copies == 1 else 'copies'}"
        yield f"    {buffer.name} {buffer.dtype}{buffer.shape(tiling)}: {copies} of {size} B"
    if len(live) > _MAX_LISTED:
        yield f"    and {len(live) - _MAX_LISTED} more"
    if sum(size for _, size in live) <= room < need:
        yield f"  with one copy of each (--copies {name}=1) these would take {sum(size for _, size in live)} B"


def _nearest(model: Model, pinned: Pinned) -> Pinned | None:
    """Shrink the one pin that gives way least. Failing that, halve the largest until they fit, then regrow."""
    places = [(k, level) for k, t in enumerate(pinned) for level in range(len(t)) if t[level] != model.pinned[k][level]]

    def changed(current: Pinned, k: int, level: int, tile: int) -> Pinned:
        # Levels that were equal stay so, for the GEMM rule's sake.
        tied = model.loops[k].kind == "parallel" and len(set(pinned[k])) == 1
        tiles = [
            tile if place == level or tied else t and (min if place > level else max)(t, tile)
            for place, t in enumerate(current[k])
        ]
        return [*current[:k], tuple(tiles), *current[k + 1 :]]

    def largest(current: Pinned, k: int, level: int) -> Pinned | None:
        granule, pin = model.program.granules[k], pinned[k][level] or 0
        if fits(model, changed(current, k, level, pin)):
            return changed(current, k, level, pin)
        sizes = range(granule, pin, granule)
        count = bisect.bisect(sizes, False, key=lambda tile: not fits(model, changed(current, k, level, tile)))
        return changed(current, k, level, sizes[count - 1]) if count else None

    options = [found for place in places if (found := largest(pinned, *place))]
    if options:
        return max(options, key=lambda found: math.prod(found[k][level] or 1 for k, level in places))
    current = pinned
    while not fits(model, current):
        blocks = {(k, level): (current[k][level] or 0) // model.program.granules[k] for k, level in places}
        k, level = max(blocks, key=blocks.__getitem__, default=(-1, 0))
        if blocks.get((k, level), 0) <= 1:
            return None
        current = changed(current, k, level, blocks[k, level] // 2 * model.program.granules[k])
    for place in places:
        current = largest(current, *place) or current
    return current


def _options(model: Model, pinned: Pinned, nearest: Pinned, band: int | None) -> Iterator[str]:
    prefix = "" if band is None else f"{band}."
    for loop, forced, asked, tiles in zip(model.loops, model.pinned, pinned, nearest, strict=True):
        if asked != forced and tiles[0]:
            yield f"--fix {prefix}{loop.name}={','.join(str(tile) for tile in tiles if tile)}"
        elif asked != forced:
            yield f"--fix {prefix}{loop.name}@{model.program.levels[-1]}={tiles[-1]}"
