"""Takes a traced kernel's operations on the vector unit through the rules of Huawei's compiler."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autotile.backends.triton.ledger import Axes, Block, Ledger
from autotile.backends.triton.memory import has_registers
from autotile.blocking.body import Body, in_loop, is_transposition, lengths
from autotile.frontends.triton.symbols import Int
from autotile.frontends.triton.trace import Tile
from autotile.ir.dtypes import Kind, bool_, f16, u8
from autotile.ir.expr import COMPARISONS, LOGIC, Load, Op
from autotile.targets.schema import Target

_ACCUMULATING = ("add", "sub", "mul")  # they write straight into the value that a loop carries


class Follower(Ledger):
    def __init__(self, body: Body, target: Target) -> None:
        super().__init__(has_registers(target))
        self.body, self.target = body, target
        self.padded: set[Axes] = set()  # shapes in which the compiler gives each element a row
        self._axes: dict[tuple[Int, int], int] = {}  # by length, and how many later dimensions have it too
        self._of: dict[Tile, Block] = {}
        self._made: dict[Block, tuple[Tile, Sequence[int]]] = {}  # with the order of its axes
        self._constants: dict[object, Block] = {}
        for self.number, self.tile in enumerate(body.tiles):
            self.start, self.order = self.number, self._order(self.tile)
            if self.tile.op == "dot":
                self._use_all([self._of.get(body.source(each) or each) for each in self.tile.operands])
            elif self.tile not in body.accumulated and self.tile not in body.staged:
                self._follow(self.tile, Axes(self.order))
        self._tiles = {block: tile for tile, block in reversed(self._of.items())}

    def described(self, chain: Block) -> tuple[Tile, bool, tuple[Int, ...]]:
        """Return the tile that a chain first holds or is scratch for, whether it is scratch, and its shape."""
        tile, order = self._made[chain.members[0]]
        held = next((self._tiles[each] for each in chain.members if each in self._tiles), None)
        sides = {axis: length for (length, _), axis in self._axes.items()}
        axes = sorted(chain.axes, key=lambda axis: order.index(axis) if axis in order else -1)
        return held or tile, not held, tuple(map(sides.__getitem__, axes))

    def shares(self, shape: Sequence[Int]) -> int:
        """Return how many vector cores divide the rows of a block. They do beside products of regular operands."""
        body, cube = self.body, self.target.cube
        if not cube or self.registers or len(shape) < 2 or any(walk.computed for walk in body.walks.values()):
            return 1
        return max(cube.vector_cores, 1) if {product.shape[0] for product in body.products} == {shape[0]} else 1

    def block(self, axes: Axes, bits: int, moved: bool = False) -> Block:
        block = super().block(axes, bits, moved and in_loop(self.tile))
        self._made[block] = self.tile, self.order
        return block

    def hoisted(self, axes: Axes, bits: int) -> None:
        """It is made at the start, and once for all equal operations on equal literals."""
        key = axes, bits, tuple(each.value for each in self.tile.operands if each.value is not None) or self.tile
        if key not in self._constants:
            self._constants[key] = self.block(axes, bits)
        self._constants[key].first, self._constants[key].last = 0, self.body.until((), self.tile)

    def use(self, block: Block) -> Block:
        made = self._made[block][0]
        block.last = max(block.last, self.body.until(() if made.op == "index" else made.loops, self.tile))
        return block

    def _use_all(self, blocks: Sequence[Block | None]) -> None:
        for block in filter(None, blocks):
            self.use(block)

    def _order(self, tile: Tile) -> list[int]:
        shape = lengths(tile)
        return [self._axes.setdefault((n, shape[k + 1 :].count(n)), len(self._axes)) for k, n in enumerate(shape)]

    def _operand(self, tile: Tile | None) -> Block | None:
        if tile in self.body.accumulated and tile not in self._of:  # it comes from the cube
            self._of[tile] = self.block(Axes(self._order(tile)), tile.dtype.bits)
        return self._of.get(tile) if tile else None

    def _follow(self, tile: Tile, axes: Axes) -> None:
        given = self.body.operands(tile)
        operands = list(map(self._operand, given[:1] if tile.op == "carried" else given))
        if tile.op.startswith("reduce"):
            self._reduce(tile, operands[0])
        elif tile.op == "result" and operands[0]:
            self._of[tile] = operands[0]
        elif not axes:
            self._use_all(operands)
        elif tile.access:
            self._of[tile] = self._access(tile, axes, operands)
        elif tile.op == "carried":
            self._use_all(operands)
            self.hoisted(axes, 0 if operands[0] else tile.dtype.bits)
            self._of[tile] = self.block(axes, tile.dtype.bits)
            self._of[tile].last = self.body.until(tile.loops[:-1], tile)
        elif not any(operands):
            self._of[tile] = self.block(axes, tile.dtype.settled().bits)
            self._of[tile].first = 0 if tile.op == "index" else self.number
        elif tile.op == "select":
            self._use_all(operands)
            spreads = not operands[0] or operands[0].axes != axes
            self._of[tile] = self.select(axes, tile.dtype.settled().bits, operands[1:], spreads)
        elif tile.op in LOGIC:  # on bits, but a mask is spread as 16
            self._use_all(operands)
            spread = sum(each.axes != axes for each in filter(None, operands))
            self.scratch(axes, 16 * (spread > 1))
            self._of[tile] = self.block(axes, 16 if spread else 1)
        elif tile.op in ("scan", "branch", "transpose", "copy", "reshape") or is_transposition(tile):
            self._of[tile] = self._rearranged(tile, axes, operands)
        else:
            self._of[tile] = self._elementwise(tile, axes, operands)

    def _access(self, tile: Tile, axes: Axes, operands: list[Block | None]) -> Block:
        assert tile.access
        walk, value = self.body.walks[tile.access], operands.pop(0) if tile.op == "store" else None
        self._use_all([value, *operands])
        if walk.computed and walk.carried:  # the addresses are kept, in 64 bits
            self.hoisted(axes, 64)
        if walk.spaced:
            self.padded.add(axes)
        transposed, masks = walk.transposed and not walk.computed, self.body.masks(tile)
        spreads = masks and not (operands[-1] and operands[-1].axes == axes)
        if tile.op == "load":
            loaded = self.load(axes, u8 if tile.dtype == bool_ else tile.dtype, 1, transposed, 0)
            return self.select(axes, loaded.bits, [loaded], spreads) if masks else loaded
        if not value or value.axes != axes:
            value = self.block(axes, tile.dtype.bits)
        if masks and not walk.by_element:  # what it leaves out is read, and stored again
            value = self.select(axes, tile.dtype.bits, [value, self.load(axes, tile.dtype, 1, False, 0)], spreads)
        doubled = value.moved or in_loop(tile)
        self.store(value, 1, transposed)
        value.moved = doubled
        return value

    def _reduce(self, tile: Tile, source: Block | None) -> None:
        whole, op = tile.operands[0], tile.op.removeprefix("reduce_")
        self.order = self._order(whole)
        long = [k for k, length in enumerate(whole.shape) if length != 1]
        kept = Axes(axis for k, axis in zip(long, self.order, strict=True) if k not in tile.axes)
        self._use_all([source])
        self.scratch(Axes(self.order), 32 * (op.startswith("arg") or op == "other"))
        if kept or len(long) < 2:
            row = whole.shape[-1] if whole.shape and isinstance(whole.shape[-1], int) else math.inf
            self.reduction(op, Axes(self.order), kept, whole.dtype.bits, row)
        else:
            self.scratch(Axes(self.order), 16)
        if order := self._order(tile):
            self.order = order
            self._of[tile] = self.block(Axes(order), tile.dtype.bits)

    def _rearranged(self, tile: Tile, axes: Axes, operands: Sequence[Block | None]) -> Block:
        self._use_all(operands)
        if tile.op in ("scan", "transpose") or (tile.op == "view" and tile.dtype.bits != 16):
            self.scratch(axes, 32)
        others = (each for reader in self.body.readers[tile] for each in self.body.operands(reader) if each)
        if tile.op == "scan" and any(0 < len(lengths(each)) < len(axes) for each in others):
            self.padded.add(axes)
        result = self.block(axes, tile.dtype.settled().bits)
        result.over = list(filter(None, operands)) if tile.op == "reshape" else []
        return result

    def _elementwise(self, tile: Tile, axes: Axes, operands: Sequence[Block | None]) -> Block:
        op, dtype = ("cast", f16) if tile.op == "saturate" else (tile.op, tile.dtype.settled())
        node = Op(op, tuple(Load("", (), each.dtype.settled()) for each in tile.operands), dtype)
        floats, readers = node.args[-1].dtype.kind is Kind.FLOAT, self.body.readers[tile]
        if op == "div" and tile.operands[0].value == 1 and [reader.op for reader in readers] == ["mul"]:
            operands = operands[1:]  # the two become one division
        first = len(self.blocks)
        result = self.operation(node, operands, axes)
        if op in ("max", "min") and floats:  # it picks the other operand where one is NaN
            self.scratch(axes, result.bits * (1 + all(operands)))
            self.hoisted(axes, result.bits * (not all(operands)))
        elif op in COMPARISONS and (not floats or not (all(operands) or in_loop(tile))):
            result.bits, result.over = max(node.args[0].dtype.bits, 16 if floats else 32), []  # it takes their place
        if not floats and op in (*_ACCUMULATING, *COMPARISONS) and all(b.axes == axes for b in operands if b):
            self.blocks[first].bits = 0  # integers need scratch only to spread an operand
        carried = next((r for r in readers if r.op == "carried" and r.operands[0] is not tile), None)
        if carried in self._of and self._of[carried] in operands and op in _ACCUMULATING:
            result.bits = 0
            return self._of[carried]
        return result
