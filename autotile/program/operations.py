"""Lowers one statement to the vector unit: an operation and a buffer for each operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import structs

from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.dtypes import DType, u8
from autotile.ir.expr import Const, Expr, Load, Op, constraint, iterators, loads, substitute, walk
from autotile.ir.isl import box_constraints, set_text
from autotile.ir.size import between, length
from autotile.ir.tile_program import Method
from autotile.polyhedral.band import Member
from autotile.polyhedral.dependences import Reference
from autotile.polyhedral.footprint import Piece, Span
from autotile.polyhedral.regions import Box, Region, separable
from autotile.program.assembly import buffers_in
from autotile.program.granules import stored_spans
from autotile.program.program import Action, Operation, Route, slot_of
from autotile.program.scratch import UNBOUNDED
from autotile.rewrite.vector_types import Composer, accumulating_type
from autotile.targets.instructions import instruction, reserving_operator, vector_unit_takes
from autotile.targets.schema import exact

if TYPE_CHECKING:
    from autotile.program.vector import VectorLowering

_METHODS = {"vector": "", "tree": ", as a tree", "scalar": ", on the scalar unit"}


class StatementLowering:
    """Turns each value into one that reads buffers. On a unit with temporaries, that is a single load."""

    def __init__(self, lowering: VectorLowering, member: Member, slot: int) -> None:
        self.lowering, self.assembly, self.unit = lowering, lowering.assembly, lowering.unit
        self.member, self.statement, self.slot = member, member.statement, slot
        accesses = self.statement.accesses
        regions = [self.assembly.region_of[Reference(member.index, n)] for n in range(len(accesses))]
        self.result = regions[-1]
        self.operands = {access.element: region for access, region in zip(accesses[:-1], regions, strict=False)}
        self.values: dict[Expr, Expr] = {}
        self.layout = self._layout(regions[::-1])

    def _loops(self, value: Expr) -> set[int]:
        loops = self.assembly.band.loops
        own = iterators(value)
        places = {k for i in own for k in self.member.iterators[i].iterators}
        # In a skewed band, one of the statement's iterators also moves loops that it cannot be read from.
        places.update(k for k, row in enumerate(self.member.schedule) if row and not own.isdisjoint(row.iterators))
        return {k for k in places if k < len(loops) and loops[k].extent > 1}

    def _layout(self, regions: Sequence[Region]) -> list[int]:
        """The statement's loops in the order of its largest buffer. The vector unit runs along the last."""
        loops = self.assembly.band.loops
        long = [k for k, row in enumerate(self.member.schedule) if row is not None and loops[k].extent > 1]
        boxes = (
            [k for span in region.box for k in sorted(span.loops, key=lambda k: loops[k].extent) if k in long]
            for region in regions
        )
        order = [*long, *max(boxes, key=lambda box: len(set(box)))]
        return list(dict.fromkeys(reversed(order)))[::-1]

    def lower(self) -> Route:
        """Add the statement's steps, and return the elements that it writes."""
        statement = self.statement
        value, element = statement.value, statement.write.element
        guard = statement.guard and self._value(statement.guard)
        unmasked = None if statement.reduction or guard else self._unmasked(value)
        value = unmasked or value
        if statement.reduction:
            op, result = statement.reduction, self._value(value)
        elif isinstance(value, Op):
            op, result = value.op, self._apply(value)
        elif isinstance(value, Load):
            op, result = "transpose" if self._rearranged(value) else "copy", self._fetch(value)
        else:
            op, result = "fill", self._value(value)
        route = self._route(self.result, element, guard)
        write = Load(self._home(self.result, route), route.near, element.dtype)
        if statement.reduction:
            self._reduce(Action(self.member, write, result, op, guard), op)
        else:
            operands = result.args if isinstance(result, Op) else (result,)
            loops = self._loops(element) | self._loops(statement.value)
            self._emit(op, operands, loops, element.dtype, Action(self.member, write, result, None, guard))
        if unmasked:
            self._mask(statement.value, write, loops)
        for other in self._mirrored() if self.assembly.layout.apart else ():
            copy = Action(self.member, structs.replace(write, tensor=self.lowering.home(other, self.slot)), write)
            self._emit("copy", (write,), self._loops(element), element.dtype, copy)
            self.assembly.steps.append(structs.replace(self.assembly.steps.pop(), mirrors=other.box))
        return route

    def _mirrored(self) -> list[Region]:
        """Return the other regions of the result's tensor that may read what it writes, or store the same elements."""
        write, band = Reference(self.member.index, len(self.statement.accesses) - 1), self.assembly.band
        met = {d.sink for d in band.dependences if d.source == write and d.kind == "flow"}
        others = (r for r in self.assembly.regions if r.tensor is self.result.tensor and r is not self.result)
        parted = self.result.tensor.name in separable(band)
        return [region for region in others if parted and (region.writes or not met.isdisjoint(region.references))]

    def _unmasked(self, value: Expr) -> Expr | None:
        """If the value is a constant beyond the band's strip and something else within it, return that."""
        band, strip, context = self.assembly.band, self.assembly.strip, self.assembly.analysis.isl
        if not (strip and self.unit.repeat_bytes and isinstance(value, Op) and value.op == "select"):
            return None
        test, *arms = value.args
        text = constraint(substitute(test, self.member.iterators))
        if not text or not self._loops(test).issuperset(strip.loops):
            return None
        box = box_constraints(between(loop.start, loop.start + loop.extent) for loop in (*band.loops, *band.outer))
        for (arm, other), fails in ((arms, f"not ({text})"), (arms[::-1], text)):
            within = context.set(set_text(len(box), [*box, *strip.constraints(band), fails]))
            if isinstance(other, Const) and within.is_empty():
                return arm
        return None

    def _mask(self, select: Expr, result: Load, loops: set[int]) -> None:
        """Put the constant into a result that was computed without it, in those tiles that need it."""
        assert isinstance(select, Op)
        steps, (test, *arms) = self.assembly.steps, select.args
        first, known, self.values = len(steps), self.values, {}  # what is computed here is there only in those tiles
        operands = (self._value(test), *(result if arm is self._unmasked(select) else arm for arm in arms))
        masked = Action(self.member, result, Op("select", operands, result.dtype))
        self._emit("select", operands, loops, result.dtype, masked)
        steps[first:], self.values = [structs.replace(step, masks=True, performs=None) for step in steps[first:]], known

    def _reduce(self, action: Action, op: str) -> None:
        """Where the unit lacks the result's type, the result is widened for each tile, and narrowed again."""
        result, kept, every = action.write, self._loops(self.statement.write.element), set(self.layout)
        if every - kept:
            self.assembly.accumulators.add(result.tensor)
        wide = accumulating_type(op, result.dtype, self.unit)
        if wide != result.dtype:
            value = self._into_temporary(Op("cast", (action.value,), wide), self._loops(self.statement.value))
            total = self._into_temporary(Op("cast", (result,), wide), kept)
            assert isinstance(total, Load)  # only a unit with temporaries widens
            action = structs.replace(action, write=total, value=value)
        operands: tuple[Expr, ...] = (action.value, action.write)
        if self.unit.repeat_bytes and self.layout and self.layout[-1] not in kept:
            loops, operands = self._folded(op, operands, kept, wide)
            self._along_rows(op, operands, loops, action)
        else:
            self._emit(op, operands, every, wide, action)
        if wide != result.dtype:
            narrowed = Action(self.member, result, Op("cast", (action.write,), result.dtype), None, action.guard)
            self._emit("cast", (action.write,), kept, result.dtype, narrowed)

    def _along_rows(self, op: str, operands: Sequence[Expr], loops: set[int], action: Action) -> None:
        """Reduce along rows. If no instruction does that, elementwise ones halve each row repeatedly in scratch."""
        dtype, row = action.write.dtype, self.layout[-1]
        if vector_unit_takes(self.unit, f"row_{op}", [dtype]) or not vector_unit_takes(self.unit, op, [dtype]):
            self._emit(f"row_{op}", operands, loops, dtype, action)
            return
        rows = self.assembly.loop_box([k for k in self.layout[:-1] if k in loops and k not in self.member.serial])
        half = Span(UNBOUNDED, (ZERO,), (row,), (Piece((), (iterator(0) + 1) // 2),))
        scratch = self.lowering.temporary(self.statement.write.tensor, dtype, (*rows, half), self.slot)
        operands = (*operands, Load(scratch, (), dtype))
        self._emit(op, operands, loops, dtype, None)
        self._emit(f"row_{op}", operands, loops - {row}, dtype, action, tree=True)

    def result_buffer(self) -> Load:
        route = self._route(self.result, self.statement.write.element)
        return Load(self._home(self.result, route), route.near, self.statement.write.element.dtype)

    def extra(self, value: Op, write: Load | None = None, lasting: bool = False) -> Load:
        """Add an operation on each instance of the statement, and return its result: `write`, or a new buffer."""

        def computed(node: Expr) -> Expr:
            return self._extra(node, tuple(map(computed, node.args))) if isinstance(node, Op) else node

        composed = Composer(self.unit)(value)
        composed = composed if isinstance(composed, Op) else value  # a copy, which works in any type
        return self._extra(composed, tuple(map(computed, composed.args)), write, lasting)

    def _extra(self, node: Op, operands: tuple[Expr, ...], write: Load | None = None, lasting: bool = False) -> Load:
        if write is None:
            box = self.assembly.loop_box(self.layout)
            name = self.lowering.temporary(self.statement.write.tensor, node.dtype, box, self.slot, lasting)
            write = Load(name, tuple(span.forms[0] for span in box), node.dtype)
        action = Action(self.member, write, Op(node.op, operands, node.dtype))
        self._emit(node.op, operands, set(self.layout), node.dtype, action)
        self.assembly.steps.append(structs.replace(self.assembly.steps.pop(), performs=None, rescales=True))
        return write

    def _folded(
        self, op: str, operands: tuple[Expr, ...], kept: set[int], dtype: DType
    ) -> tuple[set[int], tuple[Expr, ...]]:
        """The loops and operands of a reduction along rows. Each takes a repeat, so short rows are folded first."""
        assembly, remaining = self.assembly, [k for k in self.layout if k in kept or k == self.layout[-1]]
        short = assembly.band.loops[remaining[-1]].extent * dtype.bits < 8 * (self.unit.repeat_bytes or 0)
        foldable = short and len(remaining) < len(self.layout) and not assembly.band.recurrence
        assembly.foldable |= foldable
        if not (foldable and assembly.layout.folded):
            return set(self.layout), operands
        name = self.lowering.temporary(self.statement.write.tensor, dtype, assembly.loop_box(remaining), self.slot)
        row = Load(name, (), dtype)
        self._emit(op, (operands[0], row), set(self.layout), dtype, None)
        return set(remaining), (*operands, row)

    def _rearranged(self, value: Load) -> bool:
        """Whether an operand is first transposed: it lies across the unit's direction, or has gaps and no gather."""
        if not self.layout or not self.unit.repeat_bytes:
            return False
        if not vector_unit_takes(self.unit, "gather", [value.dtype]) and self._strided(self._fetch(value)):
            return True
        region = self.operands[value]
        spans = stored_spans(region.box[::-1] if self.lowering.transposed(region) else region.box)
        return self.layout[-1] in self._loops(value) and bool(spans) and self.layout[-1] not in spans[-1].loops

    def _strided(self, value: Expr) -> bool:
        """Whether it skips elements of a row, which must then be gathered or scattered within the unit's memory."""
        if not isinstance(value, Load) or not self.layout or not self.unit.repeat_bytes:
            return False
        box = self.assembly.buffers[value.tensor].box
        rows = [index for index, span in zip(value.subscripts, box, strict=False) if span.size > 1][-1:]
        return any(isinstance(index, Affine) and abs(dict(index.terms).get(self.layout[-1], 0)) > 1 for index in rows)

    def _is_column(self, value: Expr) -> bool:
        """Whether a step of a recurrence along rows takes one element from each of several."""
        if not isinstance(value, Load) or not self.unit.repeat_bytes or not self.member.serial:
            return False
        spans = [span for span in self.assembly.buffers[value.tensor].box if span.size > 1 and span.loops]
        across = any(not self.member.serial.issuperset(span.loops) for span in spans)
        return across and self.layout[-1] in self.member.serial and self.layout[-1] in spans[-1].loops

    def _route(self, region: Region, load: Load, guard: Expr | None = None) -> Route:
        """In a gathered dimension, the place in the buffer follows the loops and not the index."""
        far = self.assembly.in_band(self.member, load.subscripts)
        if not any(span.gathered or not isinstance(index, Affine) for span, index in zip(region.box, far, strict=True)):
            return Route(self.member, far, far)
        far = tuple(map(self._address if self.member.serial else self._value, load.subscripts))
        level = self.lowering.level(self.slot)
        near = tuple(
            slot_of(span.loops, self.assembly.level_of(span, level)) if span.gathered else index
            for span, index in zip(region.box, far, strict=True)
        )
        if near == far:  # the buffer holds the whole dimension, and moves as a box
            return Route(self.member, near, ())
        return Route(self.member, near, far, guard)

    def _address(self, value: Expr) -> Expr:
        """Return a serial statement's index without temporaries, which hold one instance and not the whole tile."""
        if isinstance(value, Op):
            return Op(value.op, tuple(map(self._address, value.args)), value.dtype)
        return self._fetch(value) if value in self.operands else self._value(value)

    def _home(self, region: Region, route: Route) -> str:
        gather = [route] if any(span.gathered for span in region.box) else []
        return self.lowering.home(region, self.slot, gather)

    def _fetch(self, load: Load) -> Load:
        for rescaling in self.lowering.rescalings:
            maximum = self.assembly.band.member[rescaling.online.maximum].statement.write.tensor
            if self.member.index in rescaling.online.readers and load.tensor == maximum:
                return rescaling.shift
        route = self._route(self.operands[load], load)
        return Load(self._home(self.operands[load], route), route.near, load.dtype)

    def _apply(self, value: Op) -> Op:
        return Op(value.op, tuple(map(self._value, value.args)), value.dtype)

    def _value(self, value: Expr) -> Expr:
        if value not in self.values:
            self.values[value] = self._compute(value)
        return self.values[value]

    def _compute(self, value: Expr) -> Expr:
        if isinstance(value, Affine):
            return value.substitute(self.member.iterators)
        if isinstance(value, Const):
            return value
        if isinstance(arm := self._unmasked(value), Op):
            result = self._into_temporary(self._apply(arm), self._loops(value))
            assert isinstance(result, Load)
            self._mask(value, result, self._loops(value))
            return result
        if isinstance(value, Op):
            return self._into_temporary(self._apply(value), self._loops(value))
        if value not in self.operands:  # in an arm of a condition that never holds
            return Const(0, value.dtype)
        fetched = self._fetch(value)
        return self._into_temporary(fetched, self._loops(value)) if self._rearranged(value) else fetched

    def _into_temporary(self, value: Op | Load, loops: set[int]) -> Op | Load:
        """Add an operation on buffers, or a transposition. A unit with no temporaries leaves it in a register."""
        op, operands = (value.op, value.args) if isinstance(value, Op) else ("transpose", (value,))
        action = None
        if self.unit.repeat_bytes:
            box = self.assembly.loop_box([k for k in self.layout if k in loops and k not in self.member.serial])
            name = self.lowering.temporary(self.statement.write.tensor, value.dtype, box, self.slot)
            action = Action(self.member, Load(name, tuple(span.forms[0] for span in box), value.dtype), value)
        self._emit(op, operands, loops, value.dtype, action)
        return action.write if action else value

    def _covered(self, loops: Sequence[int]) -> Box:
        """Return the box that an operation works on. Along a skewed loop, it has no more than its own loop's values."""
        if not self.assembly.band.recurrence:
            return self.assembly.loop_box(loops)
        solved = {k for index in self.member.iterators for k in index.iterators}  # any other loop follows from these
        rows = {k: row for k in loops if k in solved and (row := self.member.schedule[k])}
        lengths = (length(self.statement.ranges[max(row.iterators)]) for row in rows.values())
        spans = zip(self.assembly.loop_box(list(rows)), rows.values(), lengths, strict=True)
        return tuple(
            span if row.plain is not None else structs.replace(span, size=min(span.size, n)) for span, row, n in spans
        )

    def _needs_scalar_unit(self, op: str, dtypes: Sequence[DType], action: Action | None) -> bool:
        """Whether the vector unit lacks the type, or cannot gather or scatter along a row as the action needs."""
        if not vector_unit_takes(self.unit, op, dtypes):
            return True
        nodes = (node for root in (action.write, action.value) for node in walk(root)) if action else ()
        on_data = (node for node in nodes if isinstance(node, Op) and loads(node)) if self.member.serial else ()
        if not all(vector_unit_takes(self.unit, *instruction(node)) for node in on_data):
            return True  # in an address
        if not action or not self.layout or self.layout[-1] in self.member.serial:
            return False
        ends = [("scatter", action.write), *(("gather", load) for load in loads(action.value))]
        return any(
            loads(index) and self.layout[-1] in iterators(index) and not vector_unit_takes(self.unit, how, [load.dtype])
            for how, load in ends
            for index in load.subscripts
        )

    def _emit(
        self,
        op: str,
        operands: Sequence[Expr],
        loops: set[int],
        dtype: DType,
        action: Action | None,
        tree: bool = False,
    ) -> None:
        """With `tree`, it finishes a reduction whose rows have been halved down to one repeat."""
        assembly, unit, level = self.assembly, self.unit, self.lowering.level(self.slot)
        tensors = [operand for operand in operands if isinstance(operand, Load | Op)]
        widest = max([dtype, *(operand.dtype.settled() for operand in operands)], key=lambda dtype: dtype.bits)
        touched = buffers_in([action.write, *tensors, *([action.guard] if action.guard else [])] if action else tensors)
        if op in unit.scratch:
            scratch = Span(unit.scratch[op], (ZERO,), (), ())
            touched.append(self.lowering.temporary(self.statement.write.tensor, u8, (scratch,), self.slot))
        serial = [k for k in self.layout if k in self.member.serial]
        box = self._covered([k for k in self.layout if k in loops and k not in serial])
        if tree:
            box += (Span(2, (ZERO,), (), ()),)
        entry, dtypes = instruction(Op(op, tuple(operands), dtype))
        scalar = unit.scalar if not tree and self._needs_scalar_unit(entry, dtypes, action) else None
        method: Method
        row_bytes: int | None
        if scalar:
            method, row_bytes, per_element = "scalar", 1, exact(scalar.cycles)
        else:
            assembly.operators.add(reserving_operator(op, dtypes))
            method = "tree" if tree else "vector"
            row_bytes = unit.repeat_bytes if op.startswith("row_") else None  # at least one repeat for each row
            ends = (*tensors, *([action.write] if action else []))
            strided = {load for load in ends if self._strided(load) or self._is_column(load)}
            per_element = unit.per_element(op, widest.bits, binary=len(tensors) > 1 or op.startswith("row_"))
            per_element += sum(unit.per_element("strided", load.dtype.bits) for load in strided)
        names = ", ".join(operand.tensor if isinstance(operand, Load) else "a register" for operand in tensors)
        final = action is not None and action.write.tensor == self.lowering.homes.get(id(self.result))
        assembly.steps.append(
            Operation(
                label=f"{action.write.tensor if action else 'a register'} = {op}({names}){_METHODS[method]}",
                pipe=unit.pipe,
                buffers=tuple(touched),
                slot=self.slot,
                around=self.lowering.around(self.slot),
                performs=self.member if final else None,
                dims=assembly.shape(box, level, unit.memory, widest, row_bytes),
                start=unit.start_of(op, widest.bits),
                per_element=per_element,
                serial=assembly.shape(assembly.loop_box(serial), level, unit.memory, u8, 1) if serial else (),
                member=self.member,
                action=action,
                method=method,
            )
        )
