"""Lowers a band of matrix products to the cube: both matrices through two levels, and the way out."""

from __future__ import annotations

import math
from fractions import Fraction

from autotile.errors import Infeasible
from autotile.ir.dtypes import DTYPES
from autotile.ir.expr import Expr, Load, Op, cast
from autotile.polyhedral.band import Member
from autotile.polyhedral.contraction import is_matrix
from autotile.polyhedral.dependences import Reference
from autotile.polyhedral.footprint import Span
from autotile.polyhedral.regions import Box, Region
from autotile.program.assembly import Assembly
from autotile.program.cube_match import CubeBand
from autotile.program.program import Action, Operation, Program, Route, TileLoop, slot_of
from autotile.program.vector import VectorLowering
from autotile.targets.schema import DDR, exact


class CubeLowering:
    def __init__(self, assembly: Assembly, match: CubeBand) -> None:
        assert assembly.target.cube
        self.assembly, self.match, self.cube = assembly, match, assembly.target.cube
        self.band = assembly.band
        self.innermost, self.last = len(self.band.stepped), 2 * len(self.band.stepped)
        self.staged: dict[int, str] = {}
        self.operands: dict[object, str] = {}
        self.accumulators: dict[str, tuple[Region, Load]] = {}
        # Loops in the accumulator's subscripts go round its drain; the others lie inside it.
        self.outputs = [k for k in self.band.order if self.band.loops[k].kind != "reduced"]
        self.route = assembly.target.drain()
        if match.epilogue:
            self.route = (self.cube.accumulator, assembly.target.vector.memory, DDR)

    def program(self) -> Program:
        assembly, match = self.assembly, self.match
        m, n, k = match.matrix
        assembly.granules[m], assembly.granules[k], assembly.granules[n] = match.rule.granule
        self.multiply(assembly.around(self.innermost, 1, self.band.order))
        levels = (*self.cube.levels, assembly.target.vector.memory) if match.epilogue else self.cube.levels
        vector = VectorLowering(assembly, len(levels) - 1, len(levels) - 1, self.outputs)
        for name in self.accumulators:
            self.drain(name, vector.around(self.last), vector if len(self.route) > 2 else None)
        vector.lower(match.epilogue, self.last)
        return assembly.program(levels, self.cube.cores)

    def multiply(self, inside: frozenset[TileLoop]) -> None:
        assembly, match = self.assembly, self.match
        m, n, k = assembly.matrix = match.matrix
        assembly.sides = match.sides
        rows, columns = map(self._side, (m, n), match.sides, assembly.layout.merged)
        depth = self._side(k, (), False)
        for index, product in match.products.items():
            member = self.band.member[index]
            left = self._operand(member, product.left, self.cube.left, (rows, depth), inside)
            right = self._operand(member, product.right, self.cube.right, (depth, columns), inside)
            result = self._accumulator(member, (rows, columns))
            scales = [self._scale(member, scale) for scale in product.scales]
            sides: list[Expr] = [left, right]
            for place, scale in enumerate(scales):
                sides[place] = Op("mul", (cast(sides[place], result.dtype), cast(scale, result.dtype)), result.dtype)
            value = Op("mul", tuple(sides), result.dtype)
            assembly.steps.append(
                Operation(
                    label=f"{result.tensor} += {left.tensor} x {right.tensor}",
                    pipe=self.cube.pipe,
                    buffers=tuple(load.tensor for load in (result, left, right, *scales)),
                    performs=member,
                    action=Action(member, result, value, "add"),
                    slot=self.innermost,
                    around=inside,
                    dims=assembly.shape((rows, columns, depth), 1, self.cube.left, DTYPES["u8"], 1),
                    start=exact(self.cube.start),
                    per_element=Fraction(1) / exact(match.rule.macs),
                    on_cube=True,
                )
            )

    def _side(self, loop: int, loops: tuple[int, ...], merged: bool) -> Span:
        """One side of the product. Where several loops form it, only their product is padded to the granule."""
        if not merged:
            return self.assembly.loop_box([loop])[0]
        size = math.prod(self.band.loops[k].extent for k in loops)
        span = Span(size, (slot_of(loops, 1),), loops, (), gathered=True)
        self.assembly.merged[span], self.assembly.granules[loop] = self.assembly.granules[loop], 1
        return span

    def _matrix(self, member: Member, load: Load, sides: Box) -> tuple[Box, tuple[Expr, ...], bool]:
        """Return the box of a cube's buffer, the subscripts into it, and whether they are the tensor's subscripts.

        Otherwise the matrix is gathered on its way in or scattered on its way out, as by im2col.
        """
        forms = self.assembly.in_band(member, load.subscripts)
        loops = [k for side in sides for k in side.loops]
        if any(side.gathered for side in sides) or not is_matrix(Load(load.tensor, forms, load.dtype), loops):
            return sides, tuple(side.forms[0] for side in sides), False
        shape = self.assembly.analysis.kernel.tensors[load.tensor].shape
        spans = (self.assembly.footprints.span(self.band, n, (f,), False) for n, f in zip(shape, forms, strict=True))
        return tuple(spans), forms, True

    def _region(self, member: Member, load: Load) -> Region:
        number = [access.element for access in member.statement.accesses].index(load)
        return self.assembly.region_of[Reference(member.index, number)]

    def _scale(self, member: Member, load: Load) -> Load:
        """Scales are counted in the staging memory. From there they go with their operand, to a place beside it."""
        name = self._staged(self._region(member, load), self.cube.staging)
        return Load(name, self.assembly.in_band(member, load.subscripts), load.dtype)

    def _operand(self, member: Member, load: Load, memory: str, sides: Box, inside: frozenset[TileLoop]) -> Load:
        assembly = self.assembly
        region = self._region(member, load)
        tensor, forms = region.tensor, assembly.in_band(member, load.subscripts)
        box, subscripts, plain = self._matrix(member, load, sides)
        key = (tensor.name, forms, memory)
        if key not in self.operands and tensor.name in assembly.layout.bypass:
            if not plain or box != region.box:
                raise Infeasible(f"{tensor.name} cannot skip {self.cube.staging}: its matrix is gathered from there")
            self.operands[key] = assembly.region_buffer(region, memory, 1)
            assembly.flows.setdefault(tensor.name, [DDR, memory])
            # Only the way through the staging memory turns rows into blocks.
            # A stored plan may use a path that the target lacks. Price it as the staging path: the checker rejects it.
            path = assembly.target.between(DDR, memory) or assembly.target.between(DDR, self.cube.staging)
            assembly.move(self.operands[key], region, False, self.innermost, inside, "pieces", path=path)
        elif key not in self.operands:
            source = self._staged(region, memory)
            there = assembly.buffers[source].memory == memory and plain and box == region.box
            if there and self._reads_in_place(region, sides):
                self.operands[key] = source
            else:
                self.operands[key] = assembly.buffer(source, tensor.name, memory, tensor.dtype, box, 1)
                staged = zip(region.box, forms, strict=True)
                routes = [Route(member, subscripts, tuple(slot_of(s.loops, 0) if s.gathered else f for s, f in staged))]
                assembly.move(self.operands[key], source, False, self.innermost, inside, routes=routes)
        return Load(self.operands[key], subscripts, tensor.dtype)

    def _reads_in_place(self, region: Region, sides: Box) -> bool:
        """The cube reads whole granules, so each side needs a dimension to itself, which padding can follow."""
        loops = {k for side in sides for k in side.loops}
        return all(len(span.loops) == 1 for span in region.box if loops.intersection(span.loops))

    def _staged(self, region: Region, memory: str) -> str:
        assembly, staging, tensor = self.assembly, self.cube.staging, region.tensor
        if id(region) not in self.staged:
            name = assembly.region_buffer(region, staging, 0, tensor.name in assembly.layout.transposed)
            self.staged[id(region)] = name
            assembly.resident.add(name)
            assembly.carried.update([name] if region.carried else [])
            assembly.flows.setdefault(tensor.name, [DDR, staging, memory])
            member, far = self.band.member[region.references[0].statement], tuple(s.forms[0] for s in region.box)
            routes = [Route(member, (), far)] if any(span.gathered for span in region.box) else []
            assembly.move(name, region, False, region.depth, assembly.around(region.depth, 0), routes=routes)
        return self.staged[id(region)]

    def _accumulator(self, member: Member, sides: Box) -> Load:
        assembly, region, dtype = self.assembly, self.assembly.written(member), DTYPES[self.match.rule.accumulator]
        tensor = region.tensor.name
        box, subscripts, _ = self._matrix(member, member.statement.write.element, sides)
        if tensor not in self.accumulators:
            # As in AKG, a name spells the way from DDR.
            stem = "_local_".join([tensor, *(via for via in self.route[-2:0:-1] if via != self.cube.accumulator)])
            name = assembly.buffer(stem, tensor, self.cube.accumulator, dtype, box, 1)
            assembly.resident.add(name)
            assembly.flows[tensor] = [self.cube.accumulator]
            assembly.zeroed[name] = self.band.member[region.references[0].statement]
            self.accumulators[tensor] = (region, Load(name, subscripts, dtype))
        return Load(self.accumulators[tensor][1].tensor, subscripts, dtype)

    def in_vector_reach(self, region: Region, result: Load, forms: tuple[Expr, ...]) -> bool:
        """Whether the vector unit can work on an accumulator where it lies."""
        buffer = self.assembly.buffers[result.tensor]
        alike = (buffer.dtype, buffer.box, result.subscripts) == (region.tensor.dtype, region.box, forms)
        return alike and buffer.memory == self.assembly.target.vector.memory and region.load is None

    def drain(self, tensor: str, around: frozenset[TileLoop], vector: VectorLowering | None = None) -> None:
        """Move an accumulator out: straight to DDR, or into the memory of the `vector` unit if that is given."""
        assembly, (region, source) = self.assembly, self.accumulators[tensor]
        member, rider = assembly.zeroed[source.tensor], self.match.riders.get(tensor)
        if rider:
            region = assembly.written(rider)
        far = assembly.in_band(rider or member, (rider or member).statement.write.subscripts)
        routes = [Route(member, source.subscripts, far)]
        flow = assembly.flows[region.tensor.name] = list(self.route[:-1])
        if vector is None:
            if region.store is not None:
                assembly.move(source.tensor, region, True, self.last, around, routes=routes, performs=rider)
                flow.append(DDR)
            return
        if not rider and self.in_vector_reach(region, source, far):
            vector.homes[id(region)] = source.tensor
        else:
            home = vector.home(region, self.last)
            assembly.move(source.tensor, home, True, self.last, around, routes=routes, performs=rider)
        vector.written[id(region)].append(Route(member, far, far))
        if all(self.assembly.written(member) is not region for member in self.match.epilogue):
            vector.store(region, self.last)
