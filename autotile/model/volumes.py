"""How much data a band moves at the least, and how much of what it reads misses the cache."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from autotile.ir.affine import Affine
from autotile.ir.expr import substitute
from autotile.ir.formula import Formula, Number, ceil_div, larger, smaller
from autotile.model.algebra import Given, Terms
from autotile.model.trips import expected_extents
from autotile.polyhedral.regions import Box
from autotile.program.program import Move, Program, Step
from autotile.targets.schema import Target

_ALL = Given((1,))


def bits_once(program: Program, move: Move) -> Any:
    """Of moving once all that it moves to or from DDR."""
    return sum(_whole(program, move, box) * bits * (1 + move.adds_to_contents) for _, box, bits in _transfers([move]))


def _whole(program: Program, move: Move, box: Box) -> Any:
    band, indexing = program.band, {k for span in box for k in span.loops}
    volume = _volume(box, expected_extents(program, indexing))
    users = [band.member[reference.statement] for reference in move.region.references] if move.region else []
    for k, loop in enumerate(band.loops):
        # An empty group never reads what is its own, such as an idle expert's weights.
        apart = loop.ragged and k not in indexing and loop.ragged.groups <= indexing
        if apart and loop.lengths and all(member.schedule[k] for member in users):
            return volume * loop.lengths.busy // loop.lengths.groups
    return volume


def miss_share(program: Program, target: Target, cores: Number, terms: Terms) -> Given:
    """The share of reads that find their data outside the cache. It depends on the problem, not the tile."""
    moves = ((id(move.region), move.stores, id(move.path)) for move, _, _ in _transfers(program.steps))
    return terms.kept((cores, *moves), partial(_miss_share, program, target, cores))


def _miss_share(program: Program, target: Target, cores: Number) -> Given:
    if not program.matrix or not target.cube:
        return _ALL
    if program.miss_share is not None:
        return Given((program.miss_share.numerator,), program.miss_share.denominator)
    whole = expected_extents(program, range(len(program.band.loops)))
    sparse = {k: n for k, loop in enumerate(program.band.loops) if (n := loop.lengths) and n.busy not in (0, n.groups)}
    for k, lengths in sparse.items():  # only the groups with rows have tiles
        whole[k] = ceil_div(lengths.total, lengths.busy)
    tile = [1 if loop.kind == "parallel" else extent for loop, extent in zip(program.band.loops, whole, strict=True)]
    for side, size in zip(program.sides, target.cube.reference_tile, strict=True):
        left: Any = size  # all the loops that could form the side share the tile, so their spelling is no matter
        for k in sorted(side, key=partial(_stride, program)):
            tile[k] = smaller(left, whole[k])
            left = ceil_div(left, tile[k])
    tiles = math.prod(map(ceil_div, whole, tile))
    if sample := next(iter(sparse.values()), None):
        tiles = ceil_div(tiles * sample.busy, sample.groups)
    boxes = [(move, box) for move, box, _ in _transfers(program.steps) if move.path.miss_rate]
    first, every = sum(_whole(program, *pair) for pair in boxes), sum(_volume(box, tile) for _, box in boxes)
    return Given((smaller(larger(cores * every, first), tiles * every),), tiles * every) if boxes else _ALL


def uncached_share(program: Program, target: Target, bits: Number) -> Given:
    """The share of the tensors that the cache does not hold, for a band that moves so many bits."""
    if not (held := target.cached_bytes):
        return _ALL
    touched = larger(larger(program.residence.working_set, bits // 8), held)
    return Given((touched - held,), touched)


def _stride(program: Program, loop: int) -> tuple[int, int]:
    """Orders the loops of a side as the product's result has them, innermost first."""
    member = program.products[0].performs
    assert member
    for place, index in enumerate(reversed(member.statement.write.subscripts)):
        form = substitute(index, member.iterators)
        if isinstance(form, Affine) and loop in form.iterators:
            return place, abs(dict(form.terms)[loop])
    return len(member.statement.write.subscripts), 0


def _transfers(steps: Iterable[Step]) -> Iterator[tuple[Move, Box, int]]:
    for step in steps:
        if isinstance(step, Move) and step.region:
            yield step, (step.region.store if step.stores else step.region.load) or (), step.region.tensor.dtype.bits


def _volume(box: Box, tiles: list[int]) -> Any:
    loops = [k for span in box for k in span.loops]
    if len(set(loops)) < len(loops):  # a diagonal
        return math.prod(tiles[k] for k in set(loops))
    widths = (span.width(tiles) for span in box)
    return math.prod(width if isinstance(width, Formula) else int(width) for width in widths)
