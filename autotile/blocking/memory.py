"""What a traced kernel takes of each memory under Huawei's compiler, as a function of its blocks."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from autotile.backends.triton.ledger import REPEAT_BITS, ROW_BITS, Axes, Block, Ledger
from autotile.backends.triton.memory import SPARE_BYTES, copies, has_registers
from autotile.blocking.body import Body, is_transposition, lengths
from autotile.frontends.triton.symbols import Int, Point
from autotile.frontends.triton.trace import Loop, Tile
from autotile.ir.dtypes import DType, Kind, bool_
from autotile.ir.expr import COMPARISONS, Load, Op
from autotile.ir.formula import ceil_div, round_up
from autotile.ir.pins import EVERY_BUFFER
from autotile.targets.schema import Target

_REARRANGING = ("transpose", "copy", "reshape")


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
    rows: Int = 2  # it is needed only if this is over 1

    def bytes(self, point: Point) -> Any:
        sides = list(map(point, self.shape))
        sides[:1] = [ceil_div(side, self.shares) for side in sides[:1]]
        for back, granule in enumerate(reversed(self.granules), 1):
            sides[-back:] = [round_up(side, granule) for side in sides[-back:][:1]] + sides[len(sides) - back + 1 :]
        return math.prod(sides, start=self.bits * self.copies / 8) * (point(self.rows) > 1)


class Memories:
    """The holdings of each memory, with or without `multibuffer`."""

    def __init__(self, body: Body, target: Target, multibuffer: bool) -> None:
        self.body, self.target = body, target
        self.held: dict[str, list[Holding]] = defaultdict(list)
        follower, counts = _Follower(body, target), copies(bool(body.products), 1 + multibuffer, target)
        doubled = counts.get(target.vector.memory, counts[EVERY_BUFFER]) > 1
        self.held[target.vector.memory] += follower.held(doubled)
        for memory, holding in _on_cube(body, target, follower, counts):
            self.held[memory].append(holding)

    def peaks(self, point: Point) -> dict[str, Any]:
        """Return the bytes of each memory at its fullest."""
        found = {}
        for memory, holdings in self.held.items():
            kinds = {_kind(holding): holding._replace(copies=1) for holding in holdings}
            sizes = {kind: holding.bytes(point) for kind, holding in kinds.items()}
            peak: Any = 0
            for step in _fullest(holdings):
                live = Counter[object]()
                for holding in (holding for holding in holdings if step in holding.steps):
                    live[_kind(holding)] += holding.copies
                peak = np.maximum(peak, sum(sizes[kind] * count for kind, count in live.items()))
            found[memory] = peak + SPARE_BYTES * (memory == self.target.vector.memory)
        return found

    def use(self, point: Point) -> Any:
        """Return the share of its size that the fullest memory needs."""
        found: Any = 0
        for memory, peak in self.peaks(point).items():
            found = np.maximum(found, peak / self.target.memory[memory].bytes)
        return found

    def at_peak(self, memory: str, point: Point) -> tuple[Tile, list[Holding]]:
        """Return the operation at which a memory is fullest, and what it holds then, the largest first."""
        holdings = sorted(self.held[memory], key=lambda holding: -holding.bytes(point))
        live = {step: [each for each in holdings if step in each.steps] for step in _fullest(holdings)}
        step = max(live, key=lambda step: sum(holding.bytes(point) for holding in live[step]))
        return self.body.tiles[step], live[step]


def _kind(holding: Holding) -> object:
    return holding.shape, holding.bits, holding.granules, holding.shares, holding.rows


def _fullest(holdings: Sequence[Holding]) -> Iterator[int]:
    """Yield the steps after which something is freed that has come since the last such step."""
    starts, rising = {holding.steps.start for holding in holdings}, False
    ends = {holding.steps[-1] for holding in holdings}
    for step in sorted(starts | ends):
        rising |= step in starts
        if rising and step in ends:
            rising = False
            yield step


def in_loop(tile: Tile) -> bool:
    return any(not loop.of_grid and not loop.unrolled and loop.trips != 1 for loop in tile.loops)


class _Follower(Ledger):
    """Goes through the operations on the vector unit."""

    def __init__(self, body: Body, target: Target) -> None:
        super().__init__(has_registers(target))
        self.body, self.target = body, target
        self.ends: dict[Loop, int] = {loop: n for n, tile in enumerate(body.tiles) for loop in tile.loops}
        self._axes: dict[tuple[Int, int], int] = {}  # by length, and how many later dimensions have it too
        self._of: dict[Tile, Block] = {}
        self._made: dict[Block, tuple[Tile, Sequence[int]]] = {}
        self._padded: set[Axes] = set()  # shapes in which each element takes a row
        self._halved: set[int] = set()
        on_unit = set(body.on_vector_unit())
        for self.number, self.tile in enumerate(body.tiles):
            self.start, self.order = self.number, self._order(self.tile)
            if self.tile in on_unit:
                self._follow(self.tile, Axes(self.order))
            elif self.tile.op == "dot":
                self._halved.update(self.order[:1])
                for operand in filter(None, map(body.source, self.tile.operands)):
                    self.use(self._of[operand]) if operand in self._of else None
        self._results = {block: tile for tile, block in reversed(self._of.items())}

    def _order(self, tile: Tile) -> list[int]:
        shape = lengths(tile)
        return [self._axes.setdefault((n, shape[k + 1 :].count(n)), len(self._axes)) for k, n in enumerate(shape)]

    def block(self, axes: Axes, bits: int, moved: bool = False) -> Block:
        block = super().block(axes, bits, moved and in_loop(self.tile))
        self._made[block] = self.tile, self.order
        return block

    def hoisted(self, axes: Axes, bits: int) -> None:
        block = self.block(axes, bits)
        block.first, block.last = 0, self.until((), self.number)

    def use(self, block: Block) -> Block:
        block.last = max(block.last, self.until(self._made[block][0].loops, self.number))
        return block

    def until(self, loops: Sequence[Loop], number: int) -> int:
        """Return the last step that needs a value which was made inside these loops, and is read at this step."""
        around = (loop for loop in self.body.tiles[number].loops if not loop.of_grid and loop not in loops)
        return next((self.ends[loop] for loop in around), number)

    def _operand(self, tile: Tile | None) -> Block | None:
        if tile in self.body.accumulated and tile not in self._of:  # it comes by way of DDR
            self._of[tile] = self.block(Axes(self._order(tile)), tile.dtype.bits)
        return self._of.get(tile) if tile else None

    def _follow(self, tile: Tile, axes: Axes) -> None:
        operands = [self._operand(each) for each in self.body.operands(tile) if tile.op != "carried"]
        blocks, bits, result = list(filter(None, operands)), tile.dtype.bits or 32, None
        if tile.access:
            result = self._access(tile, axes, operands) if axes else None
        elif tile.op == "carried":
            self._operand(start := self.body.operands(tile)[0])
            self.use(self._of[start]) if start in self._of else None
            result = self.block(axes, bits)
            result.last = self.ends[tile.loops[-1]]
        elif tile.op == "result":
            result = blocks[0] if blocks else None
        elif tile.op.startswith("reduce"):
            result = self._reduced(tile, axes, operands[0])
        elif not blocks or not axes:
            result = self.block(axes, bits) if axes else None
        elif tile.op == "select":
            spreads = not operands[0] or operands[0].axes != axes
            self.use(operands[0]) if operands[0] else None
            result = self.select(axes, bits, operands[1:], spreads)
        elif tile.op in ("scan", "branch", *_REARRANGING) or is_transposition(tile):
            result = self._rearranged(tile, axes, blocks)
        else:
            result = self._elementwise(tile, axes, operands)
        if result:
            self._of[tile] = result

    def _access(self, tile: Tile, axes: Axes, operands: list[Block | None]) -> Block | None:
        assert tile.access
        walk, value = self.body.walks[tile.access], operands.pop(0) if tile.op == "store" else None
        for index in filter(None, operands):
            self.scratch(index.axes, 64 * (index.bits == 32 and walk.by_element))
            self.use(index)
        if walk.spaced:
            self._padded.add(axes)
        transposed = walk.transposed and not walk.computed
        if tile.op == "load":
            loaded = self.load(axes, _stored(tile.dtype), 1, transposed, 0)
            return self.select(axes, loaded.bits, [loaded], False) if walk.by_element and operands else loaded
        if not value or value.axes != axes:
            self.use(value) if value else None
            value = self.block(axes, tile.dtype.bits)
        was = value.moved
        self.store(value, 1, transposed)
        value.moved = was or in_loop(tile)
        return value

    def _reduced(self, tile: Tile, axes: Axes, source: Block | None) -> Block | None:
        whole, op = tile.operands[0], tile.op.removeprefix("reduce_")
        self.order = self._order(whole)
        long = [k for k, length in enumerate(whole.shape) if length != 1]
        kept = Axes(axis for k, axis in zip(long, self.order, strict=True) if k not in tile.axes)
        self.use(source) if source else None
        row = whole.shape[-1] if isinstance(whole.shape[-1], int) else math.inf
        if op.startswith("arg") or op == "other":
            self.scratch(Axes(self.order), 32)
        if kept or len(long) < 2:
            self.reduction(op, Axes(self.order), kept, whole.dtype.bits, row)
        else:
            self.scratch(Axes(self.order), 16)
        self.order = self._order(tile)
        return self.block(axes, tile.dtype.bits) if axes else None

    def _rearranged(self, tile: Tile, axes: Axes, blocks: Sequence[Block]) -> Block:
        for block in blocks:
            self.use(block)
        if tile.op == "reshape":
            return blocks[0] if blocks[0].axes == axes else self._over(self.block(axes, blocks[0].bits), blocks)
        if tile.op in ("scan", "transpose", "view"):
            self.scratch(axes, 0 if tile.dtype.bits == 16 and tile.op == "view" else 32)
        if tile.op == "scan" and len(axes) > 1:
            self._padded.add(axes)
        return self.block(axes, tile.dtype.bits)

    @staticmethod
    def _over(result: Block, blocks: Sequence[Block]) -> Block:
        result.over = list(blocks)
        return result

    def _elementwise(self, tile: Tile, axes: Axes, operands: Sequence[Block | None]) -> Block:
        node = Op(tile.op, tuple(Load("", (), each.dtype.settled()) for each in tile.operands), tile.dtype.settled())
        result, floats = self.operation(node, operands, axes), node.args[-1].dtype.kind is Kind.FLOAT
        if tile.op in ("max", "min") and floats:  # it picks the other operand where one is NaN
            self.scratch(axes, 2 * result.bits)
        elif tile.op in COMPARISONS and not floats:  # the mask takes the place of a difference
            result.bits, result.over = max(node.args[0].dtype.bits, 32), []
            self.blocks[self.blocks.index(result) - 1].bits = 0 if len(axes) == 1 else self.blocks[-2].bits
        elif not floats and tile.op in ("add", "sub", "mul", "cast") and len(axes) == 1:
            self.blocks[-2].bits = 0
        carried = next((r for r in self.body.readers[tile] if r.op == "carried" and r.operands[0] is not tile), None)
        if carried in self._of and self._of[carried] in operands and tile.op in ("add", "sub", "mul"):
            result.bits = 0
            return self._of[carried]
        return result

    def held(self, doubled: bool) -> Iterator[Holding]:
        sides = {axis: length for (length, _), axis in self._axes.items()}
        cores = self.target.cube.vector_cores if self.target.cube and not self.registers else 1
        for chain, count, steps in self.holdings(doubled, len(self.body.tiles)):
            tile, order = self._made[first := chain.members[0]]
            axes = sorted(chain.axes, key=lambda axis: order.index(axis) if axis in order else -1)
            bits = max(chain.bits, ROW_BITS * (chain.axes in self._padded and first in self._results))
            if chain.bits and axes:
                named = next((self._results[each] for each in chain.members if each in self._results), None)
                shares = max(cores, 1) if axes[0] in self._halved and len(axes) > 1 else 1
                granule = max(ROW_BITS // bits, 1) if bits < REPEAT_BITS else 1
                turned = not named and tile.op == "cast" and tile.dtype.bits == 8 and len(order) > 1  # one row is not
                rows = lengths(tile)[0] if turned and chain.bits % 13 == 0 else 2
                shape = tuple(map(sides.__getitem__, axes))
                yield Holding(named or tile, not named, shape, bits, count, steps, (granule,), shares, rows)


def _stored(dtype: DType) -> DType:
    return dtype if dtype != bool_ else DType("u8", 8, Kind.INT)


def _on_cube(body: Body, target: Target, follower: _Follower, counts: dict[str, int]) -> Iterator[tuple[str, Holding]]:
    if not (cube := target.cube):
        return
    numbers, staged = {tile: n for n, tile in enumerate(body.tiles)}, dict[Tile, Holding]()
    for product in body.products:
        number = numbers[product]
        for operand in product.operands:
            tile = body.source(operand) or operand
            first = numbers[tile] if tile in body.staged else number
            steps = range(staged[tile].steps.start if tile in staged else first, follower.until(tile.loops, number) + 1)
            count, granules = counts[EVERY_BUFFER] if in_loop(tile) else 1, (16, ROW_BITS // max(operand.dtype.bits, 8))
            staged[tile] = Holding(tile, False, lengths(operand), operand.dtype.bits, count, steps, granules)
        readers, last = [product], number
        for tile in readers:
            readers += [each for each in body.readers[tile] if each in body.accumulated and each not in readers]
            last = max(last, numbers[tile])
        first = min(map(numbers.__getitem__, readers))
        if not any(each.op == "dot" and each is not product for each in _sharing(body, readers, product)):
            count = counts[cube.accumulator] if in_loop(body.tiles[first]) else 1
            shape, steps = lengths(product), range(first, last + 1)
            yield cube.accumulator, Holding(product, False, shape, product.dtype.bits, count, steps, (16, 16))
    yield from ((cube.staging, holding) for holding in staged.values())


def _sharing(body: Body, readers: Sequence[Tile], product: Tile) -> Iterator[Tile]:
    """Yield the earlier tiles that are added to the same accumulator as a product."""
    earlier = body.tiles[: body.tiles.index(product)]
    yield from (each for reader in readers if reader.op == "add" for each in body.operands(reader) if each in earlier)
