"""What each operation takes of the vector unit's memory under Huawei's compiler: results, scratch and copies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from autotile.backends.triton.blocks import narrows_to_bytes
from autotile.codegen.triton.values import KEEP_ZERO
from autotile.ir.dtypes import DType, Kind, bf16, bool_, f16, i4
from autotile.ir.expr import COMPARISONS, MATH, Op

ROW_BITS = 256  # for each row of a value that is broadcast along rows
REPEAT_BITS = 2048  # a row of up to this is reduced by one instruction
# The 32-bit blocks that an operation needs beside its operands and its result.
_SCRATCH = {"rsqrt": 1, "isnan": 1, "isinf": 2, "erf": 2, "sin": 4, "cos": 4, "tanh": 5, "round": 6}
_SCRATCH |= {"floordiv": 9, "mod": 9, "fmod": 10, "pow": 10, "log1p": 4, "expm1": 4, "exp2": 1, "log2": 2}
_IN_PLACE = {"add", "sub", "mul", "div", "min", "max", "neg", "abs", "exp", "log", "sqrt", "rsqrt", "erf", "cast"}

Axes = frozenset[int]


@dataclass(eq=False)
class Block:
    axes: Axes
    bits: int  # of an element
    first: int  # the steps through which it lives
    last: int
    moved: bool = False  # it is loaded or stored, so that a loop gives it a second copy
    depth: int = 0  # the tile loops around its first step
    lasting: bool = False  # it lives throughout
    padded: bool = False  # past the end of a partial tile it holds what a reduction needs
    readers: int = 0
    loaded: bool = False
    over: list[Block] = field(default_factory=list)  # the operands that it may overwrite
    members: list[Block] = field(default_factory=list)  # of a chain: those that take its place in turn


class Ledger:
    """Collects the blocks of a kernel. A subclass goes through its steps, and says how long a use keeps a block."""

    def __init__(self, registers: bool) -> None:
        """With `registers`, the chip is a 950."""
        self.registers = registers
        self.blocks: list[Block] = []
        self.order: Sequence[int] = ()  # of the axes; rows run along the last
        self.number = self.depth = 0  # of the current step
        self.start = 0  # the step at which its loads are made

    def block(self, axes: Axes, bits: int, moved: bool = False) -> Block:
        self.blocks.append(Block(axes, bits, self.number, self.number, moved, self.depth))
        return self.blocks[-1]

    def scratch(self, axes: Axes, bits: int) -> None:
        self.block(axes, bits)

    def hoisted(self, axes: Axes, bits: int) -> None:
        """Add a block that is made once, outside the loops."""
        self.block(axes, bits).lasting = True

    def use(self, block: Block) -> Block:
        block.last = self.number
        return block

    def load(self, axes: Axes, dtype: DType, spacing: int, transposed: bool, depth: int) -> Block:
        """`spacing` is how far apart the elements of a row lie: 1, 2, or 3 for anything more."""
        bits = max(dtype.bits, 8)
        block = self.block(axes, bits * spacing if spacing < 3 else ROW_BITS, moved=True)
        block.first, block.padded, block.loaded, block.depth = min(self.start, self.number), True, True, depth
        if dtype == i4:
            self.scratch(axes, 10 * 32)
        if spacing == 2 or dtype in (i4, bool_) or transposed:
            self.scratch(axes, 2 * max(bits, 16))
            block = self.block(axes, bits)
        elif spacing > 2 and not self.registers:  # it is packed into a block of its own
            block.lasting = True
            block = self.block(axes, bits, moved=True)
            block.padded = True
        return block

    def store(self, block: Block, spacing: int, transposed: bool) -> None:
        self.use(block).moved = True
        if transposed:
            self.block(block.axes, block.bits, moved=True)
            self.scratch(block.axes, 0 if block.bits == 16 else block.bits)
        if spacing > 1:
            self.scratch(block.axes, 2 * (block.bits + 128))

    def operation(self, node: Op, operands: Sequence[Block | None], axes: Axes) -> Block:
        """Return the result of any elementwise operation but a select. A scalar operand has no block."""
        blocks, operand, bits = [block for block in operands if block], node.args[-1].dtype, node.dtype.bits or 32
        for block in set(blocks):
            self.use(block).readers += 1
        floats, widened = operand.kind is Kind.FLOAT, operand == bf16 or (operand == f16 and node.op in ("div", *MATH))
        scratch = 32 * _SCRATCH.get(node.op, 0) * (2 if bits == 64 else 1)
        scratch += 32 * len(blocks) if widened and node.op != "cast" else 0
        if node.op == "cast":
            scratch += _cast_scratch(operand, node.dtype)
            if narrows_to_bytes(node) and len(axes) > 1:  # it is transposed, in blocks of 32 rows
                self.scratch(axes, 13 * 8)
                self.scratch(Axes([self._row(axes)]), 31 * 13 * 8)
        elif node.op in COMPARISONS or not floats:
            spread = sum(block.axes != axes for block in blocks) + (not floats)
            scratch += spread * max(operand.bits, 32)
            if floats and len(blocks) == 1 and node.op not in ("eq", "ne"):  # a literal is spread
                self.hoisted(axes, operand.bits)
        elif not any(block and block.axes == axes for block in operands[: 1 if node.op in ("div", "sub") else None]):
            scratch += bits  # the first operand must be a whole block
        self.scratch(axes, scratch)
        for block in (block for block in blocks if block.axes and block.axes != axes):
            if len(axes - block.axes) > 1:  # an instruction spreads its operand along one axis only
                self.hoisted(axes, block.bits)
            self.scratch(block.axes, ROW_BITS if self._row(axes) not in block.axes else 0)
        result = self.block(axes, 8 if node.dtype == bool_ else bits)
        if node.op == "cast" and blocks[0].loaded and bits > blocks[0].bits:  # it is written with the load
            result.first = max(blocks[0].first, min(self.start, self.number))
        result.padded = node.op in KEEP_ZERO and all(block.padded and block.axes == axes for block in blocks)
        if (node.op in _IN_PLACE and not widened) or node.op in ("cast", *COMPARISONS):
            result.over = [block for block in blocks if block.axes == axes and block.bits >= bits]
        return result

    def select(self, axes: Axes, bits: int, arms: Sequence[Block | None], spreads_mask: bool = True) -> Block:
        """The mask is spread over a whole block, as 16 bits. So is each arm, but the second may be a scalar."""
        first, second, *_ = *arms, None
        constants = (not first or first.axes != axes) + bool(second and second.axes and second.axes != axes)
        for arm in filter(None, arms):
            self.use(arm)
        self.hoisted(axes, constants * bits + 16 * spreads_mask)
        if bits < 16:
            self.scratch(axes, 64)
        return self.block(axes, bits)

    def reduction(self, op: str, source: Axes, axes: Axes, bits: int, row: float) -> None:
        """Add the scratch for reducing `source` to `axes`. `row` is the length of the reduced axis, or inf."""
        folded, wide = source - axes, max(bits, 32)
        if folded and bits < 32:
            self.block(source, wide)
        along_rows = [k for k in self.order if k in source][-1:] == list(folded)
        halves = along_rows and op != "mul"
        row_bits = row * wide if halves else float("inf")
        if REPEAT_BITS < row_bits < 2 * REPEAT_BITS:  # half of a row is at least one repeat
            self.scratch(axes, REPEAT_BITS)
        elif folded and row_bits > REPEAT_BITS:
            self.scratch(source, wide // 2 if halves else 2 * wide)
        self.scratch(axes, 2 * wide + (ROW_BITS if along_rows else 0))

    def _row(self, axes: Axes) -> int:
        return [k for k in self.order if k in axes][-1]

    def _chains(self) -> list[Block]:
        """Return the blocks, with each that is computed in place merged into the operand that dies there."""
        chains: dict[Block, Block] = {}
        for block in self.blocks:
            dying = [each for each in block.over if each.last == block.first and not each.lasting]
            dying = [each for each in dying if each.readers == 1 or not self.registers]  # only those stay in registers
            free = [chains[each] for each in dying if chains[each].last == block.first]
            free.sort(key=lambda each: not each.moved)  # such a one already has its second copy
            chain = next((each for each in free if not (self.registers and (each.moved or block.moved))), None)
            if not chain:
                chain = Block(block.axes, block.bits, block.first, block.last, loaded=block.loaded)
            chain.last, chain.moved, chain.lasting = block.last, chain.moved or block.moved, block.lasting
            chain.members.append(block)
            chains[block] = chain
        return list(dict.fromkeys(chains.values()))

    def holdings(self, doubled: bool, steps: int) -> Iterator[tuple[Block, int, range]]:
        """Yield each chain of blocks, with its copies and the steps in which it takes room."""
        chains = self._chains()
        # With one copy, what a lone narrow load frees is too small for the 32-bit blocks that follow.
        narrow = Counter(chain.axes for chain in chains if chain.loaded and chain.bits < 32 and not doubled)
        for chain in chains:
            stranded = chain.loaded and chain.bits < 32 and narrow[chain.axes] == 1
            lasting = chain.lasting or stranded or (chain.moved and doubled and self.registers)
            yield chain, 1 + (chain.moved and doubled), range(steps) if lasting else range(chain.first, chain.last + 1)


def _cast_scratch(source: DType, result: DType) -> int:
    """Return the bits for each element. Only a cast between f32 and another float is one instruction."""
    if source.kind is result.kind is Kind.FLOAT and 32 in (source.bits, result.bits):
        return 0
    bits = result.bits or 32
    return 16 if source.bits == 8 < bits and source != bool_ else 2 * max(32, bits, source.bits)
