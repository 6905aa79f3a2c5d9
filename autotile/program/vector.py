"""Lowers statements to the vector unit: a buffer for each region, with its load and its store."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from autotile.ir.affine import Affine
from autotile.ir.builder import unique
from autotile.ir.dtypes import DType, bool_
from autotile.ir.expr import Const, Load, Op, cast, identity
from autotile.polyhedral.band import Member, Online
from autotile.polyhedral.regions import Box, Region
from autotile.program.assembly import Assembly
from autotile.program.granules import stored_spans
from autotile.program.operations import StatementLowering
from autotile.program.program import Route, TileLoop, fill_step
from autotile.rewrite.joins import finite
from autotile.targets.schema import DDR


class VectorLowering:
    """Inside all reductions it works at the tile level `innermost`, and elsewhere at `held`."""

    def __init__(self, assembly: Assembly, held: int, innermost: int, inner: Sequence[int] | None = None) -> None:
        """`inner` are the loops that have tiles below level 0, if not all do."""
        self.assembly, self.held, self.innermost, self.inner = assembly, held, innermost, inner
        self.unit = assembly.target.vector
        self.homes: dict[int, str] = {}  # buffers, by the id of their region
        self.written: dict[int, list[Route]] = defaultdict(list)
        self.temporaries: dict[str, int] = {}  # by tensor, the number of its last temporary
        self.rescalings = [Rescaling(online) for online in assembly.band.online]

    def level(self, slot: int) -> int:
        return self.innermost if slot == len(self.assembly.band.stepped) else self.held

    def around(self, slot: int) -> frozenset[TileLoop]:
        return self.assembly.around(slot, self.level(slot), self.inner)

    def transposed(self, region: Region) -> bool:
        return region.tensor.name in self.assembly.layout.transposed and not region.writes

    def transfer_slot(self, region: Region, slot: int, outward: bool) -> int:
        """Return the slot of a region's load or store, which lies outside the reductions that do not index it."""
        band = self.assembly.band
        if band.depth(slot) == region.depth:
            return slot
        return 2 * len(band.stepped) - region.depth if outward else region.depth

    def home(self, region: Region, slot: int, gather: Sequence[Route] = ()) -> str:
        """The region's buffer, loaded before its first use if it must be."""
        if id(region) not in self.homes:
            assembly, tensor = self.assembly, region.tensor
            slot = self.transfer_slot(region, slot, False)
            name = assembly.region_buffer(region, self.unit.memory, self.level(slot), self.transposed(region))
            self.homes[id(region)] = name
            flow = assembly.flows.setdefault(tensor.name, [self.unit.memory])
            if region.carried:
                assembly.carried.add(name)
            if region.combines:
                assembly.cleared[name], dims = identity(region.combines, tensor.dtype), assembly.buffers[name].dims
                assembly.steps.append(fill_step(self.unit, name, dims, tensor.dtype, slot, self.around(slot)))
            if region.load is not None:
                assembly.move(name, region, False, slot, self.around(slot), "merged", gather)
                if flow[0] == self.unit.memory:
                    flow.insert(0, DDR)
        return self.homes[id(region)]

    def store(self, region: Region, slot: int) -> None:
        if region.store is None:
            return
        routes, slot = self.written[id(region)], self.transfer_slot(region, slot, True)
        bursts = _store_bursts(region.store)
        self.assembly.move(self.homes[id(region)], region, True, slot, self.around(slot), bursts, routes)
        flow = self.assembly.flows[region.tensor.name]
        if flow[-1] == self.unit.memory:
            flow.append(DDR)

    def lower(self, members: Sequence[Member], slot: int | None = None) -> None:
        """Add the steps of these statements: each in its slot, or all in `slot` if that is given."""
        results = [self.assembly.written(member) for member in members]
        last = {id(region): member for region, member in zip(results, members, strict=True)}
        for member, region in zip(members, results, strict=True):
            member_slot = member.slot if slot is None else slot
            rescaling = next((one for one in self.rescalings if one.online.maximum == member.index), None)
            if rescaling:
                rescaling.before_maximum(self, member_slot)
            self.written[id(region)].append(self.statement(member.index, member_slot).lower())
            if rescaling:
                rescaling.after_maximum(self, member_slot)
                for fill in (fill for index, fill in rescaling.online.sums if self.rescaled_here(index)):
                    rescaling.rescale(self, fill, member_slot)
            if last[id(region)] is member:
                self.store(region, member_slot)

    def statement(self, index: int, slot: int) -> StatementLowering:
        return StatementLowering(self, self.assembly.band.member[index], slot)

    def rescaled_here(self, index: int) -> bool:
        """Whether this unit adds up that online sum."""
        return True

    def temporary(self, tensor: str, dtype: DType, box: Box, slot: int, lasting: bool = False) -> str:
        count = self.temporaries[tensor] = self.temporaries.get(tensor, -1) + 1
        name = unique(f"{tensor}_tmp{count}", self.assembly.analysis.kernel.tensors)
        level = self.held if lasting else self.level(slot)
        name = self.assembly.buffer(name, name, self.unit.memory, dtype, box, level)
        if lasting and self.assembly.band.mixed:
            self.assembly.resident.add(name)
        return name


def _store_bursts(box: Box) -> Literal["merged", "elements"]:
    """A store must leave the gaps of its box alone, so one with gaps in its rows goes element by element."""
    for span in stored_spans(box)[-1:]:
        form = span.forms[0]
        strides = [abs(c) for k, c in form.terms if k in span.loops] if isinstance(form, Affine) else []
        if span.gathered or min(strides, default=1) > len(span.forms):
            return "elements"
    return "merged"


class Rescaling:
    """The operations that no statement asks for, which keep online sums and argmax in step with their maximum.

    Weights are taken against the maximum raised to a finite number, so that a tile of -inf alone gives zeros.
    """

    def __init__(self, online: Online) -> None:
        self.online = online
        self.top: Load
        self.previous: Load
        self.shift: Load  # what stands for the maximum inside the loop
        self.factor: Load

    def before_maximum(self, lowering: VectorLowering, slot: int) -> None:
        rows = lowering.statement(self.online.start, slot)
        self.top = rows.result_buffer()
        copy = Op("cast", (self.top,), self.top.dtype)
        self.previous = rows.extra(copy if self.online.scale is None else finite(self.top))

    def after_maximum(self, lowering: VectorLowering, slot: int) -> None:
        rows, dtype = lowering.statement(self.online.start, slot), self.top.dtype
        if self.online.scale is None:
            self.shift, self.factor = self.top, rows.extra(Op("eq", (self.previous, self.top), bool_), lasting=True)
            return
        self.shift = rows.extra(finite(self.top), lasting=True)
        fall = rows.extra(Op("sub", (self.previous, self.shift), dtype))
        if self.online.scale != 1:
            fall = rows.extra(Op("mul", (fall, Const(self.online.scale, dtype)), dtype))
        self.factor = rows.extra(Op("exp", (fall,), dtype), lasting=True)

    def rescale(self, lowering: VectorLowering, fill: int, slot: int, addend: Load | None = None) -> None:
        """Rescale the sum that the statement `fill` starts. Then add `addend`, the cube's sum for this tile."""
        elements = lowering.statement(fill, slot)
        total = elements.result_buffer()
        if self.online.scale is None:  # the places that were found are those of a value that is now beaten
            elements.extra(Op("select", (self.factor, total, elements.statement.value), total.dtype), total)
            return
        elements.extra(Op("mul", (total, cast(self.factor, total.dtype)), total.dtype), total)
        if addend:
            elements.extra(Op("add", (total, addend), total.dtype), total)
