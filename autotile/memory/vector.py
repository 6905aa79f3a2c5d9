"""Lowers statements to the vector unit: a buffer for each region, an operation and a buffer for each operator."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from autotile.ir.affine import ZERO, Affine
from autotile.ir.builder import unique
from autotile.ir.dtypes import DType, u8
from autotile.ir.expr import Const, Expr, Load, Op, iterators
from autotile.ir.kernel import BLOCK
from autotile.memory.assembly import Assembly
from autotile.memory.program import Operation
from autotile.polyhedral.band import Member
from autotile.polyhedral.dependences import Reference
from autotile.polyhedral.footprint import Span
from autotile.polyhedral.regions import Box, Region
from autotile.targets.schema import DDR, exact


def _lane(span: Span, assembly: Assembly) -> int | None:
    """The longest loop that steps through a dimension element by element."""
    form = span.forms[0]
    steps = [k for k, c in form.terms if abs(c) == 1] if isinstance(form, Affine) else []
    loops = [k for k in span.loops if k in steps and assembly.band.loops[k].extent > 1]
    return max(loops, key=lambda k: assembly.band.loops[k].extent, default=None)


def _stored(box: Box) -> list[Span]:
    return [span for span in box if span.size > 1]


def set_granules(assembly: Assembly) -> None:
    """A loop that runs along the rows of its largest buffers is tiled in whole blocks of its narrowest type.

    A loop that is last only in a smaller buffer, as the rows of a softmax are in its sums, is not.
    """
    target = assembly.target
    align = target.memory[target.vector.memory].align * 8
    kinds = {(region.box, region.tensor.dtype.bits, region.tensor.fractal) for region in assembly.regions}
    rank: dict[int, int] = {}
    rows: list[tuple[int, int, int]] = []
    for box, bits, fractal in kinds:
        spans = _stored(box)
        count = sum(bool(span.loops) for span in spans)
        rank |= {k: max(rank.get(k, 0), count) for span in spans for k in span.loops}
        for span in spans[-2:] if fractal else spans[-1:]:
            if (loop := _lane(span, assembly)) is not None:
                rows.append((loop, len(box) if fractal else count, math.lcm(max(align // bits, 1), BLOCK**fractal)))
    aligned = {loop for loop, count, _ in rows if count >= rank[loop]}
    for loop, _, granule in rows:
        if loop in aligned:
            assembly.granules[loop] = math.lcm(assembly.granules[loop], granule)


class VectorLowering:
    """`level` and `inner` say at which tile level it works, and which loops of that level enclose it."""

    def __init__(self, assembly: Assembly, level: int = 0, inner: Sequence[int] = ()) -> None:
        self.assembly, self.level, self.inner = assembly, level, inner
        self.unit = assembly.target.vector
        self.homes: dict[int, str] = {}  # buffers, by the id of their region
        self._temporaries: dict[str, int] = {}

    def home(self, region: Region, slot: int) -> str:
        """The region's buffer, loaded before its first use if it must be."""
        if id(region) not in self.homes:
            assembly, tensor = self.assembly, region.tensor
            name = assembly.buffer(tensor.name, tensor.name, self.unit.memory, tensor.dtype, region.box, self.level)
            self.homes[id(region)] = name
            flow = assembly.flows.setdefault(tensor.name, [self.unit.memory])
            if region.carried:
                assembly.carried.add(name)
            if region.load is not None:
                slot = slot if assembly.band.depth(slot) == region.depth else region.depth
                assembly.move(name, region, False, slot, self.inner, "merged")
                if flow[0] == self.unit.memory:
                    flow.insert(0, DDR)
        return self.homes[id(region)]

    def store(self, region: Region, slot: int, indices: Sequence[str] = ()) -> None:
        """`indices` are the buffers that say which elements were written."""
        if region.store is None:
            return
        band = self.assembly.band
        slot = slot if band.depth(slot) == region.depth else 2 * len(band.stepped) - region.depth
        self.assembly.move(self.homes[id(region)], region, True, slot, self.inner, _store_bursts(region.store), indices)
        flow = self.assembly.flows[region.tensor.name]
        if flow[-1] == self.unit.memory:
            flow.append(DDR)

    def lower(self, members: Sequence[Member], slot: int | None = None) -> None:
        """In their own slots, or all in the given one."""
        results = [self._region(member, len(member.statement.accesses) - 1) for member in members]
        last = {id(region): member for region, member in zip(results, members, strict=True)}
        indices: dict[int, list[str]] = defaultdict(list)
        for member, region in zip(members, results, strict=True):
            own = member.slot if slot is None else slot
            statement = _Statement(self, member, own)
            statement.lower()
            indices[id(region)] += statement.indices
            if last[id(region)] is member:
                self.store(region, own, indices[id(region)])

    def _region(self, member: Member, access: int) -> Region:
        return self.assembly.region_of[Reference(member.index, access)]

    def temporary(self, tensor: str, dtype: DType, box: Box) -> str:
        count = self._temporaries[tensor] = self._temporaries.get(tensor, -1) + 1
        name = unique(f"{tensor}_tmp{count}", self.assembly.analysis.kernel.tensors)
        return self.assembly.buffer(name, name, self.unit.memory, dtype, box, self.level)


def _store_bursts(box: Box) -> Literal["merged", "elements"]:
    """A store must leave the gaps of its box alone, so one with gaps in its rows goes element by element."""
    for span in _stored(box)[-1:]:
        form = span.forms[0]
        strides = [abs(c) for k, c in form.terms if k in span.loops] if isinstance(form, Affine) else []
        if span.gathered or min(strides, default=1) > len(span.forms):
            return "elements"
    return "merged"


class _Statement:
    def __init__(self, lowering: VectorLowering, member: Member, slot: int) -> None:
        self.lowering, self.assembly, self.unit = lowering, lowering.assembly, lowering.unit
        self.member, self.statement, self.slot = member, member.statement, slot
        accesses = self.statement.accesses
        regions = [self.assembly.region_of[Reference(member.index, n)] for n in range(len(accesses))]
        self.result = regions[-1]
        self.operands = {access.element: region for access, region in zip(accesses[:-1], regions, strict=False)}
        self.values: dict[Expr, str | None] = {}
        self.held: list[str | None] = []  # buffers that stay until the statement's last operation
        self.indices: list[str] = []
        self.layout = self._layout(regions[::-1])

    def _loops(self, value: Expr) -> set[int]:
        loops = self.assembly.band.loops
        places = (k for i in iterators(value) for k in self.member.iterators[i].iterators)
        return {k for k in places if k < len(loops) and loops[k].extent > 1}

    def _layout(self, regions: Sequence[Region]) -> list[int]:
        """The statement's loops in the order of its largest buffer. The vector unit runs along the last."""
        loops = self.assembly.band.loops
        own = [k for k, row in enumerate(self.member.schedule) if row is not None and loops[k].extent > 1]
        boxes = (
            [k for span in region.box for k in sorted(span.loops, key=lambda k: loops[k].extent) if k in own]
            for region in regions
        )
        order = [*own, *max(boxes, key=lambda box: len(set(box)))]
        return list(dict.fromkeys(reversed(order)))[::-1]

    def lower(self) -> None:
        statement = self.statement
        value, dtype = statement.value, statement.write.element.dtype
        masks = [self._value(e) for e in (statement.guard, *statement.write.subscripts) if isinstance(e, Load | Op)]
        self.indices = [name for name in masks if name]
        self.held += masks
        loops = self._loops(statement.write.element) | self._loops(value)
        args: Sequence[Expr]
        if statement.reduction:
            op, args, loops = statement.reduction, (value,), set(self.layout)
        elif isinstance(value, Op):
            op, args = value.op, value.args
        else:
            op, args = (
                "transpose" if self._crosswise(value) else "copy" if isinstance(value, Load) else "fill",
                (value,),
            )
        operands = [self._fetch(arg) if op == "transpose" else self._value(arg) for arg in args]
        result = self.lowering.home(self.result, self.slot)
        if statement.reduction:
            self.assembly.accumulators.update([result] if loops - self._loops(statement.write.element) else [])
            along_rows = self.layout and self.layout[-1] not in self._loops(statement.write.element)
            op = f"row_{op}" if along_rows and self.unit.repeat_bytes else op
            operands.append(result)
        self._emit(op, result, operands, loops, [dtype, *(arg.dtype for arg in args)])

    def _crosswise(self, value: Expr) -> bool:
        """Whether an operand is laid out across the direction in which the unit runs."""
        if not isinstance(value, Load) or not self.layout or not self.unit.repeat_bytes:
            return False
        spans = _stored(self.operands[value].box)
        return self.layout[-1] in self._loops(value) and bool(spans) and self.layout[-1] not in spans[-1].loops

    def _fetch(self, load: Expr) -> str:
        assert isinstance(load, Load)
        self.held += [self._value(index) for index in load.subscripts if isinstance(index, Load | Op)]
        name = self.lowering.home(self.operands[load], self.slot)
        if not self.unit.repeat_bytes:  # one element goes through all the operators before the next
            self.held.append(name)
        return name

    def _value(self, value: Expr) -> str | None:
        """The buffer that holds a value. A constant is an immediate, and has none."""
        if value not in self.values:
            self.values[value] = self._compute(value)
        return self.values[value]

    def _compute(self, value: Expr) -> str | None:
        if isinstance(value, Const) or (isinstance(value, Affine) and not self._loops(value)):
            return None
        if isinstance(value, Load):
            if value not in self.operands:  # in an arm of a condition that never holds
                return None
            if not self._crosswise(value):
                return self._fetch(value)
        op, args = (value.op, value.args) if isinstance(value, Op) else ("iota", ())
        operands = [self._value(arg) for arg in args]
        if isinstance(value, Load):
            op, operands = "transpose", [self._fetch(value)]
        loops, dtype = self._loops(value), value.dtype.settled()
        result = None
        if self.unit.repeat_bytes:
            box = self.assembly.loop_box([k for k in self.layout if k in loops and k not in self.member.serial])
            result = self.lowering.temporary(self.statement.write.tensor, dtype, box)
        self._emit(op, result, operands, loops, [dtype, *(arg.dtype for arg in args)])
        return result

    def _emit(
        self,
        op: str,
        result: str | None,
        operands: Sequence[str | None],
        loops: set[int],
        dtypes: Sequence[DType],
    ) -> None:
        assembly, unit, level = self.assembly, self.unit, self.lowering.level
        names = [name for name in operands if name]
        widest = max((dtype.settled() for dtype in dtypes), key=lambda dtype: dtype.bits)
        default = unit.cycles["binary" if len(names) > 1 or op.startswith("row_") else "unary"]
        cycles = exact(unit.cycles.get(op, default)[widest.bits > 16])
        touched = [*([result] if result else []), *names, *(name for name in self.held if name)]
        if op in unit.scratch:
            scratch = Span(unit.scratch[op], (ZERO,), (), ())
            touched.append(self.lowering.temporary(self.statement.write.tensor, u8, (scratch,)))
        serial = [k for k in self.layout if k in self.member.serial]
        box = assembly.loop_box([k for k in self.layout if k in loops and k not in serial])
        # A reduction along rows takes at least one repeat for each.
        row_bytes = unit.repeat_bytes if op.startswith("row_") else None
        assembly.steps.append(
            Operation(
                label=f"{result or 'a register'} = {op}({', '.join(names)})",
                pipe=unit.pipe,
                buffers=tuple(dict.fromkeys(touched)),
                slot=self.slot,
                repeats=assembly.repeats(self.slot, self.lowering.inner),
                dims=assembly.shape(box, level, unit.memory, widest, row_bytes),
                start=exact(unit.start),
                per_element=cycles * widest.bits / (8 * unit.repeat_bytes) if unit.repeat_bytes else cycles,
                serial=assembly.shape(assembly.loop_box(serial), level, unit.memory, u8, 1) if serial else (),
            )
        )
