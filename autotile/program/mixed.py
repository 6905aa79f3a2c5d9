"""Lowers a mixed band: each stage as its unit does, and between them a path on the chip or a ring in DDR."""

from __future__ import annotations

import math
from collections.abc import Sequence

from msgspec import structs

from autotile.ir.expr import Expr, Load
from autotile.polyhedral.band import Member
from autotile.polyhedral.regions import Box, Region
from autotile.program.assembly import Assembly
from autotile.program.cube import CubeLowering
from autotile.program.mixed_match import CubeStage, MixedBand, VectorStage, adds_atomically, is_extra
from autotile.program.program import PIECE, Move, Operation, Program, Route, Stage, Step, TileLoop, fill_step
from autotile.program.vector import VectorLowering
from autotile.targets.schema import DDR


class MixedLowering:
    def __init__(self, assembly: Assembly, match: MixedBand) -> None:
        assert assembly.target.cube
        self.assembly, self.match, self.cube = assembly, match, assembly.target.cube
        self.cube_stages = [stage for stage in match.stages if isinstance(stage, CubeStage)]
        self.shared = VectorLowering(assembly, 0, 0)  # what all vector stages know
        # By the id of a region: the buffer in which the other unit finds it, with the subscripts for a result.
        self.operands: dict[int, str] = {}
        self.results: dict[int, Load] = {}
        self.staged: dict[int, str] = {}
        self.in_place: set[int] = set()  # results that the vector unit reads in the accumulator
        self.equal = {k for k, loop in enumerate(assembly.band.loops) if loop.kind == "parallel" and not loop.whole}

    def program(self) -> Program:
        assembly, unit = self.assembly, self.assembly.target.vector
        products = [stage.match for stage in self.cube_stages]
        for product in products:
            m, n, k = product.matrix
            for loop, granule in zip((m, k, n), product.rule.granule, strict=True):
                assembly.granules[loop] = math.lcm(assembly.granules[loop], granule)
        stages = []
        for number, stage in enumerate(self.match.stages):
            first, turns = len(assembly.steps), None
            if isinstance(stage, CubeStage):
                stages.append(_CubeStage(self, stage).run())
            else:
                stages.append(_VectorStage(self, stage).run())
                turns = stage.pieces[0] if stage.pieces and self.cube.vector_cores > 1 else None
            assembly.steps[first:] = [structs.replace(s, stage=number, turns=turns) for s in assembly.steps[first:]]
        assembly.matrix, assembly.sides, assembly.pieces = products[0].matrix, products[0].sides, None
        assembly.resident |= {name for name, buffer in assembly.buffers.items() if buffer.memory != unit.memory}
        assembly.resident |= {n for s in assembly.steps if isinstance(s, Operation) and s.on_cube for n in s.buffers}
        # Stages overlap, so a transfer into bytes that another stage uses would wait for that stage.
        if sum(isinstance(stage, VectorStage) for stage in self.match.stages) > 1:
            assembly.resident |= {step.buffers[0] for step in assembly.steps if isinstance(step, Move)}
        program = assembly.program((*self.cube.levels, unit.memory), self.cube.cores)
        program = structs.replace(program, stages=tuple(stages), equal=frozenset(self.equal))
        return self._relayed(program) if adds_atomically(assembly.band) else program

    def _relayed(self, program: Program) -> Program:
        """Let the products hand the cube's small memories on, since so many have no room there side by side.

        Each is one instruction for a tile, and keeps its bytes until the next has run. So the transfers of one
        overlap the work of the next, as two copies would.
        """
        stages = [step.stage for step in program.products]
        places = {stage: [n for n, step in enumerate(program.steps) if step.stage == stage] for stage in stages}
        lives = {}
        for step, following in zip(program.products, [*stages[1:], stages[-1]], strict=True):
            for name in step.buffers[:3]:
                users = {(other.stage, other.slot) for other in program.steps if name in other.buffers}
                if len(users) == 1:
                    lives[name] = places[step.stage][0], places[following][-1] + 1
        relayed = {b.name for b in program.buffers if b.name in lives and (b.flexible or b.copies == 1)}
        relayed -= {
            b.name for b in program.buffers if b.memory in (self.cube.staging, self.assembly.target.vector.memory)
        }
        buffers = tuple(
            structs.replace(b, copies=1, flexible=False, alloc=lives[b.name][0], erase=lives[b.name][1])
            if b.name in relayed and program.mapping.reuse
            else b
            for b in program.buffers
        )
        equal = program.equal.union(*(stage.matrix or () for stage in program.stages))
        return structs.replace(program, buffers=buffers, equal=equal, relayed=frozenset(relayed))

    def forms(self, region: Region) -> tuple[Member, tuple[Expr, ...]]:
        """The statement that first writes a region, and its subscripts in the band's loops."""
        member = self.assembly.band.member[region.references[0].statement]
        return member, self.assembly.in_band(member, member.statement.write.subscripts)

    def stays(self, region: Region) -> bool:
        """Whether the vector unit makes an operand in the memory from which the cube takes it."""
        cube, made_in = self.cube, self.assembly.target.vector.memory
        products = [product for stage in self.cube_stages for product in stage.match.products.values()]
        memories = {cube.left for product in products if product.left.tensor == region.tensor.name}
        memories |= {cube.right for product in products if product.right.tensor == region.tensor.name}
        return id(region) in self.match.operands and (made_in == cube.staging or memories == {made_in})

    def has_tail(self, region: Region) -> bool:
        """Whether a tile of it can end within a granule of a loop that a product sums along."""
        loops, granules = self.assembly.band.loops, self.assembly.granules
        summed = {stage.match.matrix[2] for stage in self.cube_stages} & {k for span in region.box for k in span.loops}
        return any(loops[k].ragged or loops[k].extent % granules[k] for k in summed)


class _CubeStage(CubeLowering):
    def __init__(self, mixed: MixedLowering, stage: CubeStage) -> None:
        super().__init__(mixed.assembly, stage.match)
        self.mixed, self.stage, self.staged = mixed, stage, mixed.staged
        self.route, self.last, self.outputs = (self.cube.accumulator, DDR), stage.drained, list(stage.outputs)

    def run(self) -> Stage:
        assembly, stage, mixed = self.assembly, self.stage, self.mixed
        assembly.pieces, loops = None, (*stage.outputs, *stage.reduced)
        self.multiply(assembly.around(self.innermost, 1, loops))
        direct = assembly.target.between(self.cube.accumulator, assembly.target.vector.memory)
        around = assembly.around(self.last, 1, stage.outputs)
        for tensor, (region, source) in self.accumulators.items():
            readers = {r.statement for r in region.references[1:]} - stage.match.products.keys()
            online = id(region) in mixed.match.held
            if tensor in stage.match.riders or not (readers or online):
                self.drain(tensor, around)
            elif direct:
                mixed.results[id(region)] = source
                assembly.slotted.add(source.tensor)
                if self.in_vector_reach(region, source, mixed.forms(region)[1]):
                    mixed.in_place.add(id(region))
            else:
                (fill, forms), ring = mixed.forms(region), assembly.region_buffer(region, DDR, 0)
                mixed.results[id(region)] = Load(ring, forms, region.tensor.dtype)
                routes = [Route(fill, source.subscripts, forms)]
                assembly.move(source.tensor, ring, True, self.last, around, routes=routes)
                assembly.flows[tensor].append(DDR)
            if self.last > self.innermost or source in mixed.results.values():  # it holds the whole of an outer tile
                mixed.equal.update(stage.outputs)
        return Stage(stage.members, stage.match.matrix, loops)

    def _staged(self, region: Region, memory: str) -> str:
        assembly, source = self.assembly, self.mixed.operands.get(id(region))
        if source is None:
            return super()._staged(region, memory)
        if id(region) not in self.staged:
            member, forms = self.mixed.forms(region)
            around, routes = assembly.around(member.slot, 0), [Route(member, forms, forms)]
            self.staged[id(region)] = assembly.region_buffer(region, self.cube.staging, 0)
            assembly.move(self.staged[id(region)], source, False, member.slot, around, routes=routes)
        if (flow := assembly.flows[region.tensor.name])[-1] in (DDR, assembly.target.vector.memory):
            flow += [assembly.buffers[self.staged[id(region)]].memory, memory]
        return self.staged[id(region)]

    def _reads_in_place(self, region: Region, sides: Box) -> bool:
        """Not if the vector unit sends pieces with a tail: unlike a load from DDR, that adds no padding."""
        mixed = self.mixed
        sent = mixed.operands.get(id(region)) == self.staged[id(region)] and not mixed.stays(region)
        return super()._reads_in_place(region, sides) and not (sent and mixed.has_tail(region))


class _VectorStage(VectorLowering):
    def __init__(self, mixed: MixedLowering, stage: VectorStage) -> None:
        super().__init__(mixed.assembly, 0, PIECE)
        self.mixed, self.stage, shared = mixed, stage, mixed.shared
        self.written, self.temporaries, self.rescalings = shared.written, shared.temporaries, shared.rescalings
        self.homes = dict(shared.homes)
        self.products = {member.index for product in mixed.cube_stages for member in product.members}

    def run(self) -> Stage:
        assembly, stage, first = self.assembly, self.stage, len(self.assembly.steps)
        assembly.pieces = frozenset(stage.pieces)
        if stage.adds:
            for member in stage.members:
                rescaling = next(r for r in self.rescalings if member.index in dict(r.online.sums).values())
                region, forms = assembly.written(member), assembly.in_band(member, member.statement.write.subscripts)
                addend = Load(self._from_cube(region, f"{region.tensor.name}_tile"), forms, region.tensor.dtype)
                rescaling.rescale(self, member.index, stage.slot, addend)
                assembly.slotted.add(rescaling.factor.tensor)  # the next tile's is made meanwhile
        elif stage.stores:
            for member in stage.members:
                super().store(assembly.written(member), stage.slot)
        elif stage.loads:
            for region in map(assembly.written, stage.members):
                name = self.home(region, stage.slot)
                assembly.move(name, region, False, stage.slot, self.around(stage.slot), "merged")
                assembly.flows[region.tensor.name].insert(0, DDR)
        else:
            self.lower(stage.members)
        if self.mixed.cube.vector_cores:
            assembly.steps[first:] = map(self._on_own_pipe, assembly.steps[first:])
        return Stage(() if is_extra(stage) else stage.members, None, stage.pieces)

    def _on_own_pipe(self, step: Step) -> Step:
        """Vector cores have transfer pipes of their own. Only the cube's accumulator is emptied by the cube's core."""
        drain = self.assembly.target.between(self.mixed.cube.accumulator, self.unit.memory)
        by_vector_core = isinstance(step, Move) and step.path is not drain
        return structs.replace(step, pipe=f"{self.unit.pipe} {step.pipe}") if by_vector_core else step

    def level(self, slot: int) -> int:
        return PIECE

    def around(self, slot: int) -> frozenset[TileLoop]:
        return self.assembly.around(slot, 0).union((k, PIECE) for k in self.stage.pieces)

    def transfer_slot(self, region: Region, slot: int, outward: bool) -> int:
        return slot

    def home(self, region: Region, slot: int, gather: Sequence[Route] = ()) -> str:
        assembly, tensor, key = self.assembly, region.tensor, id(region)
        held = key in self.mixed.match.held
        if key not in self.homes and (held or self.mixed.stays(region)):
            name = self.homes[key] = assembly.region_buffer(region, self.unit.memory, 0)
            assembly.flows[tensor.name] = [self.unit.memory]
            self._clear_padding(region, slot)
            if held:
                self.mixed.shared.homes[key] = name
                assembly.resident.add(name)
                assembly.accumulators.add(name)
        elif key not in self.homes and key in self.mixed.results:
            self.homes[key] = self._from_cube(region, tensor.name)
            if region.store is not None:
                fill, forms = self.mixed.forms(region)
                self.written[key].append(Route(fill, forms, forms))
        return super().home(region, slot, gather)

    def _clear_padding(self, region: Region, slot: int) -> None:
        """If the cube multiplies an operand where it is made, no transfer puts zeros after its tail."""
        assembly, cube, name = self.assembly, self.mixed.cube, self.homes[id(region)]
        if self.mixed.stays(region) and self.unit.memory in (cube.left, cube.right) and self.mixed.has_tail(region):
            assembly.cleared[name] = 0
            dims, around = assembly.buffers[name].dims, assembly.around(slot, 0)
            assembly.steps.append(fill_step(self.unit, name, dims, region.tensor.dtype, slot, around))

    def _from_cube(self, region: Region, stem: str) -> str:
        assembly, tensor, slot = self.assembly, region.tensor, self.stage.slot
        source = self.mixed.results[id(region)]
        if id(region) in self.mixed.in_place:
            return source.tensor
        name = assembly.buffer(stem, tensor.name, self.unit.memory, tensor.dtype, region.box, PIECE)
        route = Route(*self.mixed.forms(region), source.subscripts)
        assembly.move(name, source.tensor, False, slot, self.around(slot), routes=[route])
        if (flow := assembly.flows[tensor.name])[-1] != self.unit.memory:
            flow.append(self.unit.memory)
        return name

    def rescaled_here(self, index: int) -> bool:
        return index not in self.products

    def store(self, region: Region, slot: int) -> None:
        assembly, mixed, key = self.assembly, self.mixed, id(region)
        if mixed.stays(region):
            mixed.operands[key] = mixed.staged[key] = self.homes[key]
            assembly.resident.add(self.homes[key])
            if key not in mixed.match.held:
                assembly.slotted.add(self.homes[key])
        elif key in mixed.match.operands:
            if assembly.target.between(self.unit.memory, mixed.cube.staging):
                mixed.operands[key] = mixed.staged[key] = assembly.region_buffer(region, mixed.cube.staging, 0)
                assembly.slotted.add(mixed.staged[key])
            else:
                mixed.operands[key] = assembly.region_buffer(region, DDR, 0)
                assembly.flows[region.tensor.name].append(DDR)
            assembly.move(self.homes[key], mixed.operands[key], True, slot, self.around(slot), routes=self.written[key])
        if key not in mixed.match.held:
            super().store(region, slot)
