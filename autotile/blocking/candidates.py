"""The values that each block may take, and all their combinations as arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from autotile.backends.triton.ledger import ROW_BITS
from autotile.blocking.body import Body, lengths
from autotile.blocking.memory import FRACTAL
from autotile.blocking.roles import Meaning
from autotile.blocking.steps import TYPICAL
from autotile.frontends.triton.symbols import blocks_in
from autotile.ir.formula import ceil_div, round_up

_MOST = 20_000  # combinations
_LARGEST = 1 << 20  # elements in a tile, as Triton allows


def combinations(meaning: Meaning, body: Body, cores: int, powers_of_two: bool) -> dict[str, Any]:
    """Return an array for each block. With many blocks, the steps between values grow."""
    names = meaning.launch.blocks
    for steps in (8, 4, 2, 1, 0):
        pools = [_pool(meaning, body, name, cores, steps, powers_of_two) for name in names]
        if math.prod(map(len, pools)) <= _MOST:
            break
    while math.prod(map(len, pools)) > 8 * _MOST:
        longest = max(pools, key=len)
        del longest[1::2]
    columns = (column.ravel() for column in np.meshgrid(*pools, indexing="ij"))
    return {name: np.append(column, meaning.reference[name]) for name, column in zip(names, columns, strict=True)}


def _pool(meaning: Meaning, body: Body, name: str, cores: int, steps: int, powers_of_two: bool) -> list[int]:
    """`steps` is the number of values in each doubling. 0 leaves out even splits too."""
    role, value = meaning.roles[name], meaning.reference[name]
    if role.kind == "kept":
        return [value]
    extents, granule = meaning.extents(name, TYPICAL) or [value], granule_of(body, name)
    top = 1 << (max(extents[-1], role.extent) - 1).bit_length()
    powers = {1 << k for k in range(top.bit_length())}
    if role.kind == "divides":
        found = set(_divisors(role.extent))
        found = {n for n in found if n % granule == 0} or found
    else:
        found = {n for n in powers if n >= min(granule, top)}
        ladder = {power * k // steps for power in powers for k in range(steps, 2 * steps)}
        splits = {ceil_div(extent, parts) for extent in extents[-2:] for parts in _counts(cores, steps)}
        if role.kind != "tied":
            found |= {round_up(n, granule) for n in (*ladder, *splits, role.extent) if 0 < n <= extents[-1]}
        found = {n for n in found | {role.extent} if n >= max(role.extent, 1)}
    found = found & powers if powers_of_two else found
    return sorted(n for n in found | {meaning.launch.authors.get(name, 0)} if 0 < n <= _LARGEST) or [value]


def _counts(cores: int, steps: int) -> set[int]:
    """Return numbers of tiles: a few, or a few for each core."""
    return {count * each for count in range(1, 2 * steps + 1) for each in (1, cores)} if steps else set()


def granule_of(body: Body, name: str) -> int:
    """Rows come in whole blocks of 32 B, and the sides of a product in whole fractals."""
    rows = (tile for tile in body.tiles if lengths(tile) and name in blocks_in(lengths(tile)[-1]))
    widest = [tile for tile in rows if tile.access]
    least = max((len(lengths(tile)) for tile in body.tiles if name in blocks_in(*tile.shape)), default=0)
    granules = [ROW_BITS // max(tile.dtype.bits, 8) for tile in widest if len(lengths(tile)) == least]
    sides = (side for product in body.products for operand in product.operands for side in operand.shape[-2:])
    return math.lcm(*granules, FRACTAL if name in blocks_in(*sides) else 1)


def _divisors(number: int) -> Iterator[int]:
    small = np.arange(1, min(math.isqrt(number), _LARGEST) + 1)
    for divisor in small[number % small == 0].tolist():
        yield from (divisor, number // divisor)
