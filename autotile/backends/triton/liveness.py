"""The blocks that Huawei's compiler keeps in the vector unit's memory, step by step, with its scratch and copies."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from autotile.backends.triton.blocks import moved_tensors, narrows_to_bytes
from autotile.codegen.triton.accesses import loop_order, memory_order
from autotile.codegen.triton.values import KEEP_ZERO
from autotile.ir.affine import Affine
from autotile.ir.dtypes import DType, Kind, bf16, bool_, f16, i4
from autotile.ir.expr import COMPARISONS, MATH, Const, Expr, Load, Op, iterators, loads
from autotile.program.program import Action, Move, Operation, Program, Step
from autotile.targets.schema import Target

ROW_BITS = 256  # for each row of a value that is broadcast along rows
_REPEAT_BITS = 2048  # a row of up to this is reduced by one instruction
# The 32-bit blocks that an operation needs beside its operands and its result.
_SCRATCH = {"rsqrt": 1, "isnan": 1, "isinf": 2, "erf": 2, "sin": 4, "cos": 4, "tanh": 5, "round": 6}
_SCRATCH |= {"floordiv": 9, "mod": 9, "fmod": 10, "pow": 10, "log1p": 4, "expm1": 4, "exp2": 1, "log2": 2}
_IN_PLACE = {"add", "sub", "mul", "div", "min", "max", "neg", "abs", "exp", "log", "sqrt", "rsqrt", "erf", "cast"}

Axes = frozenset[int]


@dataclass(eq=False)
class _Block:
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
    over: list[_Block] = field(default_factory=list)  # the operands that it may overwrite


class Liveness:
    """Follows the blocks of a band through its steps."""

    def __init__(self, program: Program, target: Target, loops: set[int], tails: set[int], registers: bool) -> None:
        """`loops` have blocks, and `tails` may end in a partial one. With `registers`, the chip is a 950."""
        self.program, self.loops, self.tails = program, loops, tails
        self.buffers = {buffer.name: buffer for buffer in program.buffers if buffer.memory == target.vector.memory}
        self.registers = registers
        self.blocks: list[_Block] = []
        self.held: dict[Expr, _Block] = {}  # by element of a buffer
        self.computed: dict[object, _Block] = {}  # equal expressions are computed once
        self.loaded: dict[str, int] = {}  # by buffer, the tile loops around its load
        self.stored = {s.buffers[0] for s in program.steps if isinstance(s, Move) and s.stores and s.region}
        actions = [step.action for step in program.steps if isinstance(step, Operation) and step.action]
        written = [each.write for each in actions if each.member.statement.write.tensor == self._tensor(each.write)]
        products = [step.action.write for step in program.products if step.action]
        read = [load for action in actions for load in loads(action.value)]
        self.order = loop_order([*products, *reversed(written), *read], dict.fromkeys(loops, 0), [])
        self.number = self.start = self.depth = 0
        for self.number, step in enumerate(program.steps):
            self.depth = len(step.around)
            self._follow(step)

    def _tensor(self, element: Load) -> str:
        return self.buffers[element.tensor].tensor if element.tensor in self.buffers else ""

    def _follow(self, step: Step) -> None:
        if isinstance(step, Operation) and step.action and not step.on_cube:
            self._compute(step.action)
        elif isinstance(step, Move) and step.buffers[0] in self.buffers and not step.stores:
            self.loaded[step.buffers[0]] = len(step.around.difference(step.hoisted))
            for index in (index for route in step.routes for index in route.far if not isinstance(index, Affine)):
                self._scratch(self._axes(index), 4 * 64)  # the indices, held within the tensor
        elif isinstance(step, Move) and not (set(step.buffers) & self.buffers.keys()):
            if step.region and step.stores and not all(r.member.statement.rectangular for r in step.routes):
                axes = Axes().union(*(self._axes(index) for route in step.routes for index in route.near))
                self._scratch(axes, 8 * 32)  # the cube's result passes through here to be masked
        elif isinstance(step, Move):
            stored = [(e, block) for e, block in self.held.items() if isinstance(e, Load) and e.tensor in step.buffers]
            for element, block in stored:
                self._use(block).moved = True
                if self._is_transposed(element):
                    self._block(block.axes, block.bits, moved=True)
                    self._scratch(block.axes, 0 if block.bits == 16 else block.bits)
                if self._spacing(element) > 1:
                    self._scratch(block.axes, 2 * (block.bits + 128))
        if step.performs:
            self.start = self.number + 1  # a statement's loads all come before its work

    def _compute(self, action: Action) -> None:
        value, write, statement = self._found(action.value), action.write, action.member.statement
        guard = self._value(action.guard) if action.guard else None
        masked = guard or (not statement.rectangular and self._tensor(write) == statement.write.tensor)
        axes, bits = self._axes(write), write.dtype.bits
        if action.reduction:
            scheduled = {k for k, row in enumerate(action.member.schedule) if row} & self.loops
            source, wide = Axes(scheduled), max(bits, 32)
            folded = source - axes
            if value:
                self._use(value).readers += 1
            if masked or (folded & self.tails and not (value and value.padded)):
                value = self._select(source, bits, [value])
            if folded and bits < 32:
                value = self._block(source, wide)
            along_rows = [k for k in self.order if k in source][-1:] == list(folded)
            halves = along_rows and action.reduction != "mul"
            loops = [self.program.band.loops[k] for k in folded]
            row_bits = loops[0].extent * wide if folded and halves and loops[0].whole else math.inf
            if _REPEAT_BITS < row_bits < 2 * _REPEAT_BITS:  # half of a row is at least one repeat
                self._scratch(axes, _REPEAT_BITS)
            elif folded and row_bits > _REPEAT_BITS:
                self._scratch(source, wide // 2 if halves else 2 * wide)
            self._scratch(axes, 2 * wide + (ROW_BITS if along_rows else 0))
            self._value(write)
            self.held[write].lasting = True
        elif masked and (write.tensor in self.loaded or write in self.held or write.tensor in self.stored):
            self.held[write] = self._select(axes, bits, [value, self._value(write)])
            self._scratch(axes, 80 if self.program.matrix and write.tensor in self.stored else 0)
        elif value and not isinstance(action.value, Load):
            self.held[write] = value
        else:
            self.held[write] = value or self._block(axes, bits)

    def _value(self, value: Expr) -> _Block | None:
        """Return the block of a value, which this step uses. A literal has none."""
        block = self._found(value)
        return block and self._use(block)

    def _found(self, value: Expr) -> _Block | None:
        if isinstance(value, Const) or not self._axes(value):
            return None if not isinstance(value, Load) else self.held.setdefault(value, _Block(Axes(), 0, 0, 0))
        if isinstance(value, Affine):
            self._block(self._axes(value), 32 * len(value.terms), lasting=True)
            return self._block(self._axes(value), 32)
        if isinstance(value, Load):
            return self.held.get(value) or self._load(value)
        operands = [self._found(arg) for arg in value.args]
        key = value.op, value.dtype, tuple(block or arg for block, arg in zip(operands, value.args, strict=True))
        if key not in self.computed:
            self.computed[key] = self._operation(value, operands)
        return self.computed[key]

    def _load(self, element: Load) -> _Block:
        axes, bits, spacing = self._axes(element), max(element.dtype.bits, 8), self._spacing(element)
        block = self._block(axes, bits * min(spacing, 2) if spacing < 3 else ROW_BITS, moved=True)
        block.first, block.padded, block.loaded = min(self.start, self.number), True, True
        block.depth = self.loaded.get(element.tensor, self.depth)
        if element.dtype == i4:
            self._scratch(axes, 10 * 32)
        if spacing == 2 or element.dtype in (i4, bool_) or self._is_transposed(element):
            self._scratch(axes, 2 * max(bits, 16))
            block = self._block(axes, bits)
        self.held[element] = block
        return block

    def _operation(self, node: Op, operands: Sequence[_Block | None]) -> _Block:
        blocks, operand = [block for block in operands if block], node.args[-1].dtype
        axes, bits = Axes().union(*(block.axes for block in blocks)), node.dtype.bits or 32
        for block in set(blocks):
            self._use(block).readers += 1
        if node.op == "select":
            return self._select(axes, bits, operands[1:])
        floats, widened = operand.kind is Kind.FLOAT, operand == bf16 or (operand == f16 and node.op in ("div", *MATH))
        scratch = 32 * _SCRATCH.get(node.op, 0) * (2 if bits == 64 else 1)
        scratch += 32 * len(blocks) if widened and node.op != "cast" else 0
        if node.op == "cast":
            scratch += _cast_scratch(operand, node.dtype)
            if narrows_to_bytes(node) and len(axes) > 1:  # it is transposed, in blocks of 32 rows
                self._scratch(axes, 13 * 8)
                self._scratch(Axes([k for k in self.order if k in axes][-1:]), 31 * 13 * 8)
        elif node.op in COMPARISONS or not floats:
            spread = sum(block.axes != axes for block in blocks) + (not floats)
            scratch += spread * max(operand.bits, 32)
            if floats and len(blocks) == 1 and node.op not in ("eq", "ne"):  # a literal is spread, outside the loops
                self._block(axes, operand.bits, lasting=True)
        elif not any(block and block.axes == axes for block in operands[: 1 if node.op in ("div", "sub") else None]):
            scratch += bits  # the first operand must be a whole block
        self._scratch(axes, scratch)
        for block in (block for block in blocks if block.axes and block.axes != axes):
            if len(axes - block.axes) > 1:  # an instruction spreads its operand along one axis only
                self._block(axes, block.bits, lasting=True)
            self._scratch(block.axes, ROW_BITS if [k for k in self.order if k in axes][-1] not in block.axes else 0)
        result = self._block(axes, 8 if node.dtype == bool_ else bits)
        if node.op == "cast" and blocks[0].loaded and bits > blocks[0].bits:  # it is written with the load
            result.first = max(blocks[0].first, min(self.start, self.number))
        result.padded = node.op in KEEP_ZERO and all(block.padded and block.axes == axes for block in blocks)
        if (node.op in _IN_PLACE and not widened) or node.op in ("cast", *COMPARISONS):
            result.over = [block for block in blocks if block.axes == axes and block.bits >= bits]
        return result

    def _select(self, axes: Axes, bits: int, arms: Sequence[_Block | None]) -> _Block:
        """The mask is spread over a whole block, as 16 bits. So is each arm, but the second may be a scalar."""
        first, second, *_ = *arms, None
        constants = (not first or first.axes != axes) + bool(second and second.axes and second.axes != axes)
        for arm in filter(None, arms):
            self._use(arm)
        self._block(axes, constants * bits + 16, lasting=True)
        if bits < 16 or not all(member.statement.rectangular for member in self.program.band.members):
            self._scratch(axes, 64)
        return self._block(axes, bits)

    def _axes(self, value: Expr) -> Axes:
        return iterators(value) & self.loops

    def _is_transposed(self, element: Load) -> bool:
        axes = memory_order(element.subscripts, self.loops)
        return list(axes) != [k for k in self.order if k in axes]

    def _spacing(self, element: Load) -> int:
        """Return how far apart the elements of a row lie: 1, 2, or 3 for anything more."""
        axes, last = memory_order(element.subscripts, self.loops), element.subscripts[-1:]
        if not axes or self._tensor(element) not in {tensor.name for tensor in moved_tensors(self.program)}:
            return 1
        steps = dict(last[0].terms) if isinstance(last[0], Affine) and last[0].linear else {axes[-1]: 1}
        ones = all(span.size == 1 for span in self.buffers[element.tensor].box[-1:])
        return 1 if ones else min(max(steps.get(axes[-1], 3), 1), 3)

    def _block(self, axes: Axes, bits: int, moved: bool = False, lasting: bool = False) -> _Block:
        self.blocks.append(_Block(axes, bits, self.number, self.number, moved, self.depth, lasting))
        return self.blocks[-1]

    def _scratch(self, axes: Axes, bits: int) -> None:
        self._block(axes, bits)

    def _use(self, block: _Block) -> _Block:
        block.last = self.number
        block.lasting |= self.depth > block.depth and block.axes != self.loops  # a loop inside its own reads it
        return block

    def _chains(self) -> list[_Block]:
        """Return the blocks, with each that is computed in place merged into the operand that dies there."""
        chains: dict[_Block, _Block] = {}
        for block in self.blocks:
            dying = [each for each in block.over if each.last == block.first and not each.lasting]
            dying = [each for each in dying if each.readers == 1 or not self.registers]  # only those stay in registers
            free = [chains[each] for each in dying if chains[each].last == block.first]
            free.sort(key=lambda each: not each.moved)  # such a one already has its second copy
            chain = next((each for each in free if not (self.registers and (each.moved or block.moved))), None)
            if not chain:
                chain = _Block(block.axes, block.bits, block.first, block.last, loaded=block.loaded)
            chain.last, chain.moved, chain.lasting = block.last, chain.moved or block.moved, block.lasting
            chains[block] = chain
        return list(dict.fromkeys(chains.values()))

    def peaks(self) -> list[Counter[Axes]]:
        """Return the bits for each shape of block, at those steps at which the memory may be fullest."""
        program = self.program
        doubled = any(buffer.copies > 1 for buffer in self.buffers.values())
        # Beside a cube, each of its two vector cores takes half of the rows.
        rows = {stage.matrix[0] for stage in program.stages if stage.matrix}
        halved = min(rows) if len(rows) == 1 and not self.registers else None
        needs: dict[int, Counter[Axes]] = defaultdict(Counter)
        chains = self._chains()
        # With one copy, what a lone narrow load frees is too small for the 32-bit blocks that follow.
        narrow = Counter(chain.axes for chain in chains if chain.loaded and chain.bits < 32 and not doubled)
        for chain in chains:
            bits = chain.bits * (2 if chain.moved and doubled else 1)
            stranded = chain.loaded and chain.bits < 32 and narrow[chain.axes] == 1
            lasting = chain.lasting or stranded or (chain.moved and doubled and self.registers)
            for step in range(len(program.steps)) if lasting else range(chain.first, chain.last + 1):
                needs[step][chain.axes] += -(-bits // 2) if halved in chain.axes else bits
        found: list[Counter[Axes]] = []
        for need in sorted(needs.values(), key=Counter.total, reverse=True):
            if not any(need <= other for other in found):
                found.append(+need)
        return found


def _cast_scratch(source: DType, result: DType) -> int:
    """Return the bits for each element. Only a cast between f32 and another float is one instruction."""
    if source.kind is result.kind is Kind.FLOAT and 32 in (source.bits, result.bits):
        return 0
    bits = result.bits or 32
    return 16 if source.bits == 8 < bits and source != bool_ else 2 * max(32, bits, source.bits)
