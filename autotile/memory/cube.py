"""Lowers a band of matrix products to the cube: both matrices through two levels, and the way out."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction

from autotile.ir.dtypes import DTYPES
from autotile.ir.expr import Load, Op
from autotile.memory.assembly import Assembly
from autotile.memory.cube_match import CubeBand
from autotile.memory.program import Action, Operation, Program, Route
from autotile.memory.vector import VectorLowering
from autotile.polyhedral.band import Member
from autotile.polyhedral.dependences import Reference
from autotile.polyhedral.regions import Region
from autotile.targets.schema import DDR, exact


class CubeLowering:
    def __init__(self, assembly: Assembly, match: CubeBand) -> None:
        assert assembly.target.cube
        self.assembly, self.match, self.cube = assembly, match, assembly.target.cube
        self.band = assembly.band
        self.innermost, self.last = len(self.band.stepped), 2 * len(self.band.stepped)
        self.staged: dict[int, str] = {}
        self.operands: dict[object, str] = {}
        self.accumulators: dict[str, tuple[Region, str]] = {}
        # Loops in the accumulator's subscripts go round its drain; the others lie inside it.
        self.outputs = [k for k in self.band.order if self.band.loops[k].kind != "reduced"]
        self.route = assembly.target.drain()
        if match.epilogue:
            self.route = (self.cube.accumulator, assembly.target.vector.memory, DDR)

    def program(self, copies: Mapping[str, int]) -> Program:
        assembly = self.assembly
        m, n, k = assembly.matrix = self.match.matrix
        assembly.granules[m], assembly.granules[k], assembly.granules[n] = self.match.rule.granule
        for index, product in self.match.products.items():
            member = self.band.member[index]
            left = self._operand(member, product.left, self.cube.left)
            right = self._operand(member, product.right, self.cube.right)
            result = self._accumulator(member)
            value = Op("mul", (left, right), result.dtype)
            assembly.steps.append(
                Operation(
                    label=f"{result.tensor} += {left.tensor} x {right.tensor}",
                    pipe=self.cube.pipe,
                    buffers=(result.tensor, left.tensor, right.tensor),
                    performs=member,
                    action=Action(member, result, value, "add"),
                    slot=self.innermost,
                    repeats=assembly.repeats(self.innermost, self.band.order),
                    dims=assembly.shape(assembly.loop_box((m, n, k)), 1, self.cube.left, DTYPES["u8"], 1),
                    start=exact(self.cube.start),
                    per_element=Fraction(1) / exact(self.match.rule.macs),
                )
            )
        vector = VectorLowering(assembly, 1, self.outputs)
        for name in self.accumulators:
            self._drain(name, vector)
        vector.lower(self.match.epilogue, self.last)
        return assembly.program(self.cube.levels, self.cube.cores, copies)

    def _operand(self, member: Member, load: Load, memory: str) -> Load:
        assembly, staging = self.assembly, self.cube.staging
        number = [access.element for access in member.statement.accesses].index(load)
        region = assembly.region_of[Reference(member.index, number)]
        tensor = region.tensor
        if id(region) not in self.staged:
            name = assembly.buffer(tensor.name, tensor.name, staging, tensor.dtype, region.box, 0)
            self.staged[id(region)] = name
            assembly.resident.add(name)
            assembly.flows.setdefault(tensor.name, [DDR, staging, memory])
            assembly.move(name, region, False, region.depth)
        forms = assembly.in_band(member, load.subscripts)
        key = (tensor.name, forms, memory)
        if key not in self.operands:
            box = tuple(
                assembly.footprints.span(self.band, size, (form,), False)
                for size, form in zip(tensor.shape, forms, strict=True)
            )
            source = self.staged[id(region)]
            self.operands[key] = assembly.buffer(source, tensor.name, memory, tensor.dtype, box, 1)
            routes = [Route(member, forms, forms)]
            assembly.move(self.operands[key], source, False, self.innermost, self.band.order, routes=routes)
        return Load(self.operands[key], forms, tensor.dtype)

    def _accumulator(self, member: Member) -> Load:
        assembly, region, dtype = self.assembly, self.assembly.written(member), DTYPES[self.match.rule.accumulator]
        tensor = region.tensor.name
        if tensor not in self.accumulators:
            # As in AKG, a name spells the way from DDR.
            stem = "_local_".join([tensor, *self.route[-2:0:-1]])
            name = assembly.buffer(stem, tensor, self.cube.accumulator, dtype, region.box, 1)
            assembly.resident.add(name)
            assembly.flows[tensor] = [self.cube.accumulator]
            assembly.zeroed[name] = self.band.member[region.references[0].statement]
            self.accumulators[tensor] = (region, name)
        return Load(self.accumulators[tensor][1], assembly.in_band(member, member.statement.write.subscripts), dtype)

    def _drain(self, tensor: str, vector: VectorLowering) -> None:
        assembly, (region, source) = self.assembly, self.accumulators[tensor]
        member, rider = assembly.zeroed[source], self.match.riders.get(tensor)
        near = far = assembly.in_band(member, member.statement.write.subscripts)
        if rider:
            region, far = self.assembly.written(rider), assembly.in_band(rider, rider.statement.write.subscripts)
        routes = [Route(member, near, far)]
        flow = assembly.flows[region.tensor.name] = list(self.route[:-1])
        if len(self.route) == 2:
            if region.store is not None:
                assembly.move(source, region, True, self.last, self.outputs, routes=routes, performs=rider)
                flow.append(DDR)
            return
        home = vector.home(region, self.last)
        assembly.move(source, home, True, self.last, self.outputs, routes=routes, performs=rider)
        vector.written[id(region)].append(Route(member, far, far))
        if all(self.assembly.written(member) is not region for member in self.match.epilogue):
            vector.store(region, self.last)
