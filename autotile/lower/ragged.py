"""Moves the tiles of ragged loops to where the data puts them. A tile program counts them from the hull's start."""

from __future__ import annotations

from autotile.ir.ragged import Contents
from autotile.lower.instances import Place
from autotile.lower.tile_program import BandProgram, Compute, Instruction


def shifted(band: BandProgram, place: Place, data: Contents) -> list[range]:
    """A loop stays as it is while the tile spans several of its groups."""
    moved = list(place)
    for k, loop in enumerate(band.loops):
        if loop.ragged and all(len(place[g]) == 1 for g in loop.ragged.groups):
            hull = range(loop.start, loop.start + loop.extent)
            start, stop = map(int, loop.ragged.bounds(data, [values.start for values in place]))
            shift = max(start - hull.start, 0)
            moved[k] = range(place[k].start + shift, min(place[k].stop + shift, stop, hull.stop))
    return moved


def past_the_end(band: BandProgram, place: Place, data: Contents) -> list[int]:
    """The loops along which a tile has no work. An empty group keeps its first, for statements outside the loop."""
    return [
        k
        for k, values in enumerate(shifted(band, place, data))
        if not values and (place[k].start > band.loops[k].start or all(m.schedule[k] for m in band.members))
    ]


def has_work(band: BandProgram, instruction: Instruction, place: Place) -> bool:
    empty = [k for k, values in enumerate(place) if not values]
    if not all(band.loops[k].ragged for k in empty):
        return False
    if isinstance(instruction, Compute):
        return not any(instruction.action.member.schedule[k] for k in empty)
    return not any(k in span.loops for k in empty for span in band.buffers[instruction.buffers[0]].box)
