"""What each buffer of a band becomes. Triton has values and pointers, and no buffer that can be indexed.

- One that is only loaded is a name for its tensor, and each way of reading it is a load.
- One that is written, and whose every access has the same subscripts, is a variable.
- Any other is left in DDR, and each access goes there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import structs

from autotile.codegen.triton.values import KEEP_ZERO, Inexpressible
from autotile.ir.affine import Affine, iterator, told_apart
from autotile.ir.dtypes import Kind
from autotile.ir.expr import Expr, Load, Op, identity, iterators, loads, substitute
from autotile.ir.tile_program import (
    Band,
    Body,
    Compute,
    Copy,
    Elementwise,
    Fill,
    For,
    If,
    Instruction,
    Let,
    Matmul,
    Reduce,
    Tile,
)

Around = tuple[For | If, ...]


class Use(NamedTuple):
    element: Load
    tile: Tile
    around: Around
    writes: bool


class Buffers:
    def __init__(self, band: Band, blocks: Mapping[int, int]) -> None:
        """`blocks` has the length of each loop's blocks. A loop that it lacks goes one value at a time."""
        self.band, self.blocks = band, blocks
        self._pinned = dict(_pinned(band.body, {}))
        self.instructions = {id(node): self._in_band_loops(node, around) for node, around in band.instructions()}
        self.loaded: dict[str, tuple[Copy, Around]] = {}  # the copy that brings a box of its tensor
        self.uses: dict[str, list[Use]] = defaultdict(list)
        self.writes: dict[str, list[Around]] = defaultdict(list)
        for original, around in band.instructions():
            self._note(self.instructions[id(original)], around)
        self.variables = {name for name in self.writes if self._is_variable(name)}
        self.in_ddr = {name for name in self.writes if name not in self.variables and name in band.buffers}
        self.padding = self._padding()
        self._check_left_in_ddr()

    def is_box(self, node: Instruction) -> bool:
        """Whether it loads elements of a tensor to their own subscripts in a buffer."""
        if not isinstance(node, Copy) or node.value.tensor in self.band.buffers:
            return False
        return node.write.subscripts == node.value.subscripts

    def changes(self, name: str) -> bool:
        return len(self.writes.get(name, ())) + (name in self.loaded) > 1

    def home(self, name: str) -> Around:
        """Return the loops and conditions around all that touches a variable."""
        places = [*self.writes[name], *(use.around for use in self.uses[name])]
        places += [self.loaded[name][1]] if name in self.loaded else []
        shared = 0
        while all(len(place) > shared and place[shared] is places[0][shared] for place in places):
            shared += 1
        return places[0][:shared]

    def is_carried(self, name: str) -> bool:
        """Whether a loop or a condition changes it for what follows. Its shape must then stay the same."""
        depth = len(self.home(name))
        return any(len(around) > depth for around in self.writes[name])

    def _in_band_loops(self, node: Instruction, around: Around) -> Instruction:
        """Return the instruction with the band's loops as its axes. A recurrence has its statements' own instead."""
        if not isinstance(node, Elementwise) or not self.band.recurrence:
            return node
        renamed = list(map(iterator, range(len(self.band.variables))))
        if isinstance(node, Compute):
            member = next(each for each in self.band.members if each.statement.name == node.statement)
            rows = {row.substitute(node.instance): k for k, row in enumerate(member.schedule) if row}
            starts = [node.tile[k][0] for k in rows.values() if k not in self.blocks]
            for variable, value in self._pinned[id(node)].items():
                renamed[variable] = next((start for start in starts if start == value), renamed[variable])
            for axis in node.axes:
                if iterator(axis.variable) not in rows:
                    raise Inexpressible(f"the loops of the recurrence in {node.statement} are skewed")
                renamed[axis.variable] = iterator(rows[iterator(axis.variable)])
        parts = {name: getattr(node, name) for name in ("write", "value", "mask", "guard")}
        bounds = (end for axis in node.axes for end in (axis.start, axis.stop))
        scalars = {k for part in (*parts.values(), *bounds) if part for k in iterators(part)}
        scalars |= {loop.variable for loop in around if isinstance(loop, For)}
        taken = {renamed[k] for k in scalars.difference(axis.variable for axis in node.axes)}
        if any(renamed[axis.variable] in taken for axis in node.axes):
            raise Inexpressible("the statements of a recurrence give one loop different roles")
        axes = tuple(structs.replace(axis, variable=renamed[axis.variable].plain) for axis in node.axes)
        return structs.replace(node, axes=axes, **{k: v and substitute(v, renamed) for k, v in parts.items()})

    def placed(self, value: Expr, node: Elementwise) -> Expr:
        """Return the value with each loop that goes one at a time replaced by where its tile starts."""
        values = list(map(iterator, range(len(self.band.variables))))
        for axis in node.axes:
            if axis.variable < len(node.tile) and axis.variable not in self.blocks:
                values[axis.variable] = node.tile[axis.variable][0]
        return substitute(value, values)

    def _note(self, node: Instruction, around: Around) -> None:
        if isinstance(node, Fill):
            self.writes[node.views[0].buffer].append(around)
            return
        assert isinstance(node, Elementwise)
        if self.is_box(node):
            assert isinstance(node, Copy)
            self.loaded[node.write.tensor] = node, around
            return
        self.writes[node.write.tensor].append(around)
        parts = (*node.write.subscripts, node.value, *([node.guard] if node.guard else []))
        read = [load for part in parts for load in loads(part)]
        for element, writes in ((node.write, True), *((load, False) for load in read)):
            placed = self.placed(element, node)
            assert isinstance(placed, Load)
            self.uses[element.tensor].append(Use(placed, node.tile, around, writes))

    def _is_variable(self, name: str) -> bool:
        if name not in self.band.buffers:
            return False
        uses = self.uses[name]
        if len({(use.element, self._starts(use.element, use.tile)) for use in uses}) > 1:
            return False
        if not uses:
            return True
        element, home = uses[0].element, self.home(name)
        inner = {loop.variable for use in uses for loop in use.around[len(home) :] if isinstance(loop, For)}
        if name in self.loaded and self._starts(element, self.loaded[name][0].tile) != self._starts(
            element, uses[0].tile
        ):
            return False
        affine = all(isinstance(index, Affine) for index in element.subscripts)
        return affine and inner.isdisjoint(iterators(element)) and self._is_one_to_one(element)

    def _starts(self, element: Load, tile: Tile) -> tuple[Affine, ...]:
        return tuple(tile[k][0] for k in sorted(iterators(element)) if k < len(tile))

    def _is_one_to_one(self, element: Load) -> bool:
        """Whether each point of a block surely has an element to itself."""
        lengths = {k: min(block, self.band.loops[k].extent) for k, block in self.blocks.items()}
        return told_apart(element.subscripts, lengths) == iterators(element) & self.blocks.keys()

    def _padding(self) -> dict[str, float]:
        """Return, by buffer, what a reduction or a product would like to find past the end of a partial tile."""
        wanted: dict[str, float] = {}

        def ask(value: Expr, number: float) -> None:
            if isinstance(value, Load):
                wanted.setdefault(value.tensor, number)
            elif isinstance(value, Op) and value.op in KEEP_ZERO and number == 0:
                for arg in value.args:
                    ask(arg, number)
            elif (
                isinstance(value, Op)
                and value.op == "cast"
                and value.dtype.kind is value.args[0].dtype.kind is Kind.FLOAT
            ):
                ask(value.args[0], number)

        for node in reversed(self.instructions.values()):
            if isinstance(node, Reduce):
                ask(node.value, 0 if isinstance(node, Matmul) else identity(node.reduction, node.value.dtype))
            elif isinstance(node, Elementwise) and node.write.tensor in wanted:
                ask(node.value, wanted[node.write.tensor])
        return wanted

    def _check_left_in_ddr(self) -> None:
        jobs = {node.tiles[0] for node in _loops(self.band) if node.job and node.tiles}
        members = {member.statement.name: member for member in self.band.members}
        for node in self.instructions.values():
            names = [view.buffer for view in node.views if view.buffer in self.in_ddr]
            if not names:
                continue
            tensor = self.band.buffers[names[0]].tensor
            if isinstance(node, Copy) and not (self.is_box(node) or node.value.tensor in self.in_ddr):
                raise Inexpressible(f"{tensor} is handed from one unit to another in pieces")
            if isinstance(node, Fill | Matmul) or (isinstance(node, Copy) and (node.combine or node.partial)):
                raise Inexpressible(f"the partial results of {tensor} are not one block")
            if isinstance(node, Compute) and node.write.tensor in self.in_ddr:
                repeats = any(not members[node.statement].schedule[k] for k in jobs)
                if repeats or node.performs is None:
                    raise Inexpressible(f"{tensor} is computed anew in each tile, and read at other subscripts")


def _pinned(body: Body, known: Mapping[int, Expr]) -> Iterator[tuple[int, Mapping[int, Expr]]]:
    """Yield the id of each instruction, with the variables that have only one value there."""
    for node in body:
        if isinstance(node, Let):
            known = {**known, node.variable: node.value}
        elif isinstance(node, For):
            others = {variable: value for variable, value in known.items() if variable != node.variable}
            yield from _pinned(node.body, others | ({node.variable: node.start} if node.stop == node.start + 1 else {}))
        elif isinstance(node, If):
            yield from _pinned(node.body, known)
        else:
            yield id(node), known


def _loops(band: Band) -> Iterator[For]:
    return (outer for _, around in band.instructions() for outer in around if isinstance(outer, For))
