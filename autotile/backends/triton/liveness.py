"""Follows the blocks of a planned band through its steps, as Huawei's compiler will keep them."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from autotile.backends.triton.blocks import moved_tensors
from autotile.backends.triton.ledger import ROW_BITS, Axes, Block, Ledger
from autotile.codegen.triton.accesses import loop_order, memory_order
from autotile.ir.affine import Affine
from autotile.ir.expr import Const, Expr, Load, iterators, loads
from autotile.ir.formula import ceil_div
from autotile.program.program import Action, Move, Operation, Program, Step
from autotile.targets.schema import Target


class Liveness(Ledger):
    def __init__(
        self, program: Program, target: Target, loops: set[int], tails: set[int], registers: bool, any_size: bool
    ) -> None:
        """`loops` have blocks, and `tails` may end in a partial one. With `registers`, the chip is a 950.

        With `any_size`, a tensor's pitch may be known only at launch.
        """
        super().__init__(registers)
        self.program, self.loops, self.tails, self.any_size = program, loops, tails, any_size
        self.padded_rows: set[int] = set()  # the loops along which a row takes 32 B for each element
        self.buffers = {buffer.name: buffer for buffer in program.buffers if buffer.memory == target.vector.memory}
        self.held: dict[Expr, Block] = {}  # by element of a buffer
        self.computed: dict[object, Block] = {}  # equal expressions are computed once
        self.loaded: dict[str, int] = {}  # by buffer, the tile loops around its load
        self.stored = {s.buffers[0] for s in program.steps if isinstance(s, Move) and s.stores and s.region}
        actions = [step.action for step in program.steps if isinstance(step, Operation) and step.action]
        written = [each.write for each in actions if each.member.statement.write.tensor == self._tensor(each.write)]
        products = [step.action.write for step in program.products if step.action]
        read = [load for action in actions for load in loads(action.value)]
        self.order = loop_order([*products, *reversed(written), *read], dict.fromkeys(loops, 0), [])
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
                self.scratch(self._axes(index), 4 * 64)  # the indices, held within the tensor
        elif isinstance(step, Move) and not (set(step.buffers) & self.buffers.keys()):
            if step.region and step.stores and not all(r.member.statement.rectangular for r in step.routes):
                axes = Axes().union(*(self._axes(index) for route in step.routes for index in route.near))
                self.scratch(axes, 8 * 32)  # the cube's result passes through here to be masked
        elif isinstance(step, Move):
            stored = [(e, block) for e, block in self.held.items() if isinstance(e, Load) and e.tensor in step.buffers]
            for element, block in stored:
                if block.axes != (axes := self._axes(element)):  # it is spread first
                    self.use(block)
                    block = self.block(axes, element.dtype.bits)
                alone = not any(_interleave(element, other) for other, _ in stored)
                self.store(block, self._in_memory(element, alone), self._is_transposed(element))
        if step.performs:
            self.start = self.number + 1  # a statement's loads all come before its work

    def _compute(self, action: Action) -> None:
        value, write, statement = self._found(action.value), action.write, action.member.statement
        guard = self._value(action.guard) if action.guard else None
        masked = guard or (not statement.rectangular and self._tensor(write) == statement.write.tensor)
        axes, bits = self._axes(write), write.dtype.bits
        if action.reduction:
            scheduled = {k for k, row in enumerate(action.member.schedule) if row} & self.loops
            source = Axes(scheduled)
            folded = source - axes
            if value:
                self.use(value).readers += 1
            spread = not value or not folded <= value.axes  # along a loop that the terms do not depend on
            if masked or (folded & self.tails and (spread or not (value and value.padded))):
                self._select(source, bits, [value])
            elif spread:
                self.scratch(source, bits)
            loops = [self.program.band.loops[k] for k in folded]
            self.reduction(
                action.reduction, source, axes, bits, loops[0].extent if loops and loops[0].whole else math.inf
            )
            self._value(write)
            self.held[write].lasting = True
        elif masked and (write.tensor in self.loaded or write in self.held or write.tensor in self.stored):
            self.held[write] = self._select(axes, bits, [value, self._value(write)])
            self.scratch(axes, 80 if self.program.matrix and write.tensor in self.stored else 0)
        else:
            self.held[write] = value or self.block(axes, bits)

    def _value(self, value: Expr) -> Block | None:
        """Return the block of a value, which this step uses. A literal has none."""
        block = self._found(value)
        return block and self.use(block)

    def _found(self, value: Expr) -> Block | None:
        if isinstance(value, Const) or not self._axes(value):
            return None if not isinstance(value, Load) else self.held.setdefault(value, Block(Axes(), 0, 0, 0))
        if isinstance(value, Affine):
            self.hoisted(self._axes(value), 32 * len(value.terms))
            return self.block(self._axes(value), 32)
        if isinstance(value, Load):
            return self.held.get(value) or self._load(value)
        operands = [self._found(arg) for arg in value.args]
        key = value.op, value.dtype, tuple(block or arg for block, arg in zip(operands, value.args, strict=True))
        if key not in self.computed:
            blocks = set(filter(None, operands))
            axes = Axes().union(*(block.axes for block in blocks))
            if value.op != "select":
                return self.computed.setdefault(key, self.operation(value, operands, axes))
            for block in blocks:
                self.use(block).readers += 1
            self.computed[key] = self._select(axes, value.dtype.bits or 32, operands[1:])
        return self.computed[key]

    def _load(self, element: Load) -> Block:
        depth = self.loaded.get(element.tensor, self.depth)
        way = self._in_memory(element, leaves_gaps=False), self._is_transposed(element), depth
        return self.held.setdefault(element, self.load(self._axes(element), element.dtype, *way))

    def _select(self, axes: Axes, bits: int, arms: Sequence[Block | None]) -> Block:
        if bits >= 16 and not all(member.statement.rectangular for member in self.program.band.members):
            self.scratch(axes, 64)
        return self.select(axes, bits, arms)

    def _axes(self, value: Expr) -> Axes:
        return iterators(value) & self.loops

    def _is_transposed(self, element: Load) -> bool:
        axes = memory_order(element.subscripts, self.loops)
        return list(axes) != [k for k in self.order if k in axes]

    def _in_memory(self, element: Load, leaves_gaps: bool) -> int:
        """Return its spacing, and note if that makes the compiler pad every row along the same loop.

        It does for a store that `leaves_gaps`, a stride that is known only at launch, and blocks of three axes.
        """
        if (spacing := self._spacing(element)) == 1 or self.registers:
            return spacing
        row = memory_order(element.subscripts, self.loops)[-1]
        at_launch = self.any_size and any(row in iterators(index) for index in element.subscripts[:-1])
        if leaves_gaps or at_launch or (spacing > 2 and len(self.loops) > 2):
            self.padded_rows.add(row)
        return 1 if leaves_gaps else spacing

    def _spacing(self, element: Load) -> int:
        """Return how far apart the elements of a row lie: 1, 2, or 3 for anything more."""
        axes = memory_order(element.subscripts, self.loops)
        tensor = next((each for each in moved_tensors(self.program) if each.name == self._tensor(element)), None)
        if not axes or not tensor:
            return 1
        stride = 0
        for dim, index in enumerate(element.subscripts):
            if axes[-1] in iterators(index):
                step = dict(index.terms)[axes[-1]] if isinstance(index, Affine) and index.linear else 1
                stride += max(step, 1) * math.prod(tensor.shape[dim + 1 :])  # a gather counts as a step of 1
        # Only pairs along the last dimension are loaded together, and then split.
        return 3 if stride > 1 and axes[-1] not in iterators(element.subscripts[-1]) else min(stride, 3)

    def use(self, block: Block) -> Block:
        block.lasting |= self.depth > block.depth and block.axes != self.loops  # a loop inside its own reads it
        return super().use(block)

    def peaks(self) -> list[Counter[Axes]]:
        """Return the bits for each shape of block, at those steps at which the memory may be fullest."""
        program = self.program
        doubled = any(buffer.copies > 1 for buffer in self.buffers.values())
        # Beside a cube, each of its two vector cores takes half of the rows.
        rows = {stage.matrix[0] for stage in program.stages if stage.matrix}
        halved = min(rows) if len(rows) == 1 and not self.registers else None
        needs: dict[int, Counter[Axes]] = defaultdict(Counter)
        for chain, copies, steps in self.holdings(doubled, len(program.steps)):
            spaced = chain.loaded and chain.bits == ROW_BITS  # it has that room already
            padded = chain.axes and self._row(chain.axes) in self.padded_rows and not spaced
            bits = (ceil_div(chain.bits, 32) * ROW_BITS if padded else chain.bits) * copies
            for step in steps:
                needs[step][chain.axes] += -(-bits // 2) if halved in chain.axes else bits
        found: list[Counter[Axes]] = []
        for need in sorted(needs.values(), key=Counter.total, reverse=True):
            if not any(need <= other for other in found):
                found.append(+need)
        return found


def _interleave(first: Load, second: Load) -> bool:
    """Whether they are neighbours in rows that are taken two elements at a time."""
    match first.subscripts[-1:], second.subscripts[-1:]:
        case (Affine() as a,), (Affine() as b,) if first.subscripts[:-1] == second.subscripts[:-1]:
            return a.terms == b.terms and a.const // 2 == b.const // 2 and a != b and 2 in dict(a.terms).values()
    return False
