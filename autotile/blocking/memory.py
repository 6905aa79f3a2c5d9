"""What a traced kernel takes of each memory under Huawei's compiler, as a function of its blocks."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from autotile.backends.triton.ledger import ROW_BITS
from autotile.backends.triton.memory import SPARE_BYTES, copies
from autotile.blocking.body import Body, in_loop
from autotile.blocking.follower import Follower
from autotile.frontends.triton.symbols import Int, Point
from autotile.frontends.triton.trace import Tile
from autotile.ir.formula import ceil_div, round_up
from autotile.ir.pins import EVERY_BUFFER
from autotile.targets.schema import Target

FRACTAL = 16


class Holding(NamedTuple):
    """Some room that a memory gives."""

    tile: Tile  # that it holds, or whose operation needs it
    scratch: bool
    shape: tuple[Int, ...]
    bits: int
    copies: int
    steps: range
    granules: tuple[int, ...] = ()  # to which its last lengths are rounded up
    shares: int = 1  # among how many cores its rows are divided

    def bytes(self, point: Point) -> Any:
        sides = [ceil_div(point(side), 1 if place else self.shares) for place, side in enumerate(self.shape)]
        granules = (*[1] * len(sides), *self.granules)[-len(sides) :]
        sides = [round_up(side, granule) for side, granule in zip(sides, granules, strict=False)]
        return math.prod(sides, start=self.bits * self.copies / 8)


class Memories:
    """The holdings of each memory, with or without `multibuffer`."""

    def __init__(self, body: Body, target: Target, multibuffer: bool) -> None:
        self.body, self.target = body, target
        self.held: dict[str, list[Holding]] = defaultdict(list)
        follower, counts = Follower(body, target), copies(bool(body.products), 1 + multibuffer, target)
        doubled = counts.get(target.vector.memory, counts[EVERY_BUFFER]) > 1
        self.held[target.vector.memory] += _on_vector_unit(follower, doubled)
        for memory, holding in _on_cube(body, target, counts):
            self.held[memory].append(holding)

    def peaks(self, point: Point) -> dict[str, Any]:
        """Return the bytes of each memory at its fullest."""
        found = {}
        for memory, holdings in self.held.items():
            kinds = {_kind(holding): holding._replace(copies=1) for holding in holdings}
            sizes = {kind: holding.bytes(point) for kind, holding in kinds.items()}
            peak: Any = 0
            for step in _crests(holdings):
                live = Counter[object]()
                for holding in (holding for holding in holdings if step in holding.steps):
                    live[_kind(holding)] += holding.copies
                peak = np.maximum(peak, sum(sizes[kind] * count for kind, count in live.items()))
            found[memory] = peak + SPARE_BYTES * (memory == self.target.vector.memory)
        return found

    def shares(self, point: Point) -> dict[str, Any]:
        """Return the share of its size that each memory needs."""
        return {memory: peak / self.target.memory[memory].bytes for memory, peak in self.peaks(point).items()}

    def use(self, point: Point) -> Any:
        return fullest(self.shares(point))

    def at_peak(self, memory: str, point: Point) -> tuple[Tile, list[Holding]]:
        """Return the operation at which a memory is fullest, and what it holds then, the largest first."""
        holdings = sorted(self.held[memory], key=lambda holding: -holding.bytes(point))
        live = {step: [each for each in holdings if step in each.steps] for step in _crests(holdings)}
        step = max(live, key=lambda step: sum(holding.bytes(point) for holding in live[step]))
        return self.body.tiles[step], live[step]


def fullest(shares: Mapping[str, Any]) -> Any:
    return reduce(np.maximum, shares.values())


def _kind(holding: Holding) -> object:
    return holding.shape, holding.bits, holding.granules, holding.shares


def _crests(holdings: Sequence[Holding]) -> Iterator[int]:
    """Yield the steps after which something is freed that has come since the last such step."""
    starts, rising = {holding.steps.start for holding in holdings}, False
    ends = {holding.steps[-1] for holding in holdings}
    for step in sorted(starts | ends):
        rising |= step in starts
        if rising and step in ends:
            rising = False
            yield step


def _on_vector_unit(follower: Follower, doubled: bool) -> Iterator[Holding]:
    for chain, count, steps in follower.holdings(doubled, len(follower.body.tiles)):
        if chain.bits and chain.axes:
            tile, scratch, shape = follower.described(chain)
            bits = max(chain.bits, ROW_BITS * (chain.axes in follower.padded))
            granules = (max(ROW_BITS // bits, 1),)
            yield Holding(tile, scratch, shape, bits, count, steps, granules, follower.shares(shape))


def _on_cube(body: Body, target: Target, counts: dict[str, int]) -> Iterator[tuple[str, Holding]]:
    if not (cube := target.cube):
        return
    numbers, staged, counted = body.numbers, dict[Tile, Holding](), set[Tile]()
    for product in body.products:
        for operand in product.operands:
            tile = body.source(operand) or operand
            first = staged[tile].steps.start if tile in staged else numbers[tile if tile in body.staged else product]
            steps, bits = range(first, body.until(tile.loops, product) + 1), operand.dtype.bits
            count = counts[EVERY_BUFFER] if in_loop(tile) else 1
            staged[tile] = Holding(tile, False, operand.shape, bits, count, steps, (FRACTAL, ROW_BITS // bits))
        readers = [product]
        for tile in readers:
            readers += [each for each in body.readers[tile] if each in body.accumulated and each not in readers]
        if counted.isdisjoint(readers):  # several products may add to one accumulator
            places = sorted(map(numbers.__getitem__, readers))
            count = counts[cube.accumulator] if in_loop(body.tiles[places[0]]) else 1
            steps = range(places[0], places[-1] + 1)
            yield cube.accumulator, Holding(product, False, product.shape, 32, count, steps, (FRACTAL, FRACTAL))
        counted.update(readers)
    yield from ((cube.staging, holding) for holding in staged.values())
