"""Decides whether a band can run on the cube and the vector unit at once, and sorts its statements into stages.

In each tile the stages run in turn. A value that one unit makes and the other reads *crosses* between them, and
one that several vector stages share is *held* in the vector unit's memory for the whole tile.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from autotile.polyhedral.band import Band, Member
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.regions import Region
from autotile.program.cube_match import CubeBand, accumulator_users, cube_products, rider_of, rule_of
from autotile.program.splitting import reduces
from autotile.targets.schema import DDR, Target


class CubeStage(Struct, frozen=True):
    match: CubeBand
    members: tuple[Member, ...]
    outputs: tuple[int, ...]  # its loops that index the results
    reduced: tuple[int, ...]
    drained: int  # the slot in which its results are finished


class VectorStage(Struct, frozen=True):
    """It runs its `members`; or only rescales and adds to the online sums that they start; or only moves results."""

    members: tuple[Member, ...]
    slot: int
    pieces: tuple[int, ...]  # the loops that it tiles further. The vector cores take turns at the first
    adds: bool = False
    stores: bool = False
    loads: bool = False  # the state of a recurrence, before its first step


class MixedBand(Struct, frozen=True):
    stages: tuple[CubeStage | VectorStage, ...]
    held: frozenset[int]  # regions, by id
    operands: frozenset[int]  # those that cross to the cube


class _Unsuited(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Unsuited


def match_mixed(analysis: Analysis, target: Target, band: Band, regions: Sequence[Region]) -> MixedBand | None:
    try:
        return _Matcher(analysis, target, band, regions).match()
    except _Unsuited:
        return None


class _Matcher:
    def __init__(self, analysis: Analysis, target: Target, band: Band, regions: Sequence[Region]) -> None:
        self.analysis, self.target, self.band, self.regions = analysis, target, band, regions
        self.drains_to_ddr = bool(target.cube and target.between(target.cube.accumulator, DDR))
        self.products = cube_products(band, target)
        self.long = [k for k in band.order if band.loops[k].extent > 1]
        self.fills = {index: fill for online in band.online for index, fill in online.sums}
        self.users, self.forms = band.users, band.forms
        self.riders: dict[str, Member] = {}
        self.on_cube = set(self.products)

    def match(self) -> MixedBand:
        band, products = self.band, [self.band.member[index] for index in self.products]
        _require(products and not band.recurrence)
        _require(all(any(member.schedule[k] for member in products) for k in self.long))
        scales = {scale.tensor for product in self.products.values() for scale in product.scales}
        _require(scales.isdisjoint(member.statement.write.tensor for member in band.members))
        _require(all(member.slot == len(band.stepped) for member in products))
        for name in dict.fromkeys(member.statement.write.tensor for member in products):
            self._accumulator(name)
        stages = list(self._stages())
        cube_stages = [stage for stage in stages if isinstance(stage, CubeStage)]
        sides = {k for stage in cube_stages for k in stage.match.matrix}
        for stage in cube_stages:
            _require(sides.intersection(stage.outputs + stage.reduced) <= set(stage.match.matrix))
        _require(len(cube_stages) < len(stages))
        held, operands = self._crossings(stages)
        stages = [*self._first_loads(held), *stages, *self._final_stores(held)]
        self._check_turns(stages, held)
        return MixedBand(tuple(stages), frozenset(map(id, held)), frozenset(map(id, operands)))

    def _accumulator(self, name: str) -> None:
        found = accumulator_users(self.band, self.users[name], self.products.keys())
        _require(found and len(self.forms[name]) == 1)
        assert found
        fill, sums, rest = found
        if not any(member.index in self.fills for member in sums):
            self.on_cube.add(fill.index)
            rule = rule_of(self.products[sums[0].index], self.target)
            rider = rider_of(self.analysis, self.target, self.band, rule, name, rest)
            if rider and self.drains_to_ddr and self.users[rider.statement.write.tensor] == [rider]:
                self.riders[name] = rider
                self.on_cube.add(rider.index)

    def _stages(self) -> Iterator[CubeStage | VectorStage]:
        run: list[Member] = []
        for member in self.band.members:
            if member.index in self.products or member.index not in self.on_cube:
                if run and not self._continues(run, member):
                    yield from self._stage(run)
                    run = []
                run.append(member)
        yield from self._stage(run)

    def _continues(self, run: list[Member], member: Member) -> bool:
        if member.slot != run[0].slot or (member.index in self.products) != (run[0].index in self.products):
            return False
        if member.index in self.products:
            return self._roles(member) == self._roles(run[0]) and not adds_atomically(self.band)
        return self._pieces([*run, member])[:1] == self._pieces(run)[:1] == self._pieces([member])[:1]

    def _roles(self, member: Member) -> tuple[object, ...]:
        product = self.products[member.index]
        kinds = [(row is None, reduces(member, k)) for k, row in enumerate(member.schedule)]
        return self._matrix(member), product.left.dtype, product.group, kinds, member.index in self.fills

    def _matrix(self, member: Member) -> tuple[int, int, int]:
        product = self.products[member.index]
        m, n, k = (member.iterators[i].plain for i in (product.m, product.n, product.k))
        if m is None or n is None or k is None:
            raise _Unsuited
        return m, n, k

    def _stage(self, run: list[Member]) -> Iterator[CubeStage | VectorStage]:
        band, first = self.band, run[0]
        if first.index not in self.products:
            yield VectorStage(tuple(run), first.slot, self._pieces(run))
            return
        matrix, rule = self._matrix(first), rule_of(self.products[first.index], self.target)
        loops = [k for k in band.order if first.schedule[k]]
        reduced = tuple(k for k in loops if reduces(first, k) and k not in band.stepwise)  # each step starts anew
        summed = [k in reduced for k in band.stepped]
        if online := first.index in self.fills:  # each tile's sum is drained, to be added to the rescaled total
            _require(len(band.stepped) == 1)
            summed = [False]
        _require(summed == sorted(summed))
        products = {member.index: self.products[member.index] for member in run}
        rows, columns = (
            tuple(k for loop in side if (k := first.iterators[loop].plain) in loops and k is not None)
            for side in (products[first.index].rows, products[first.index].columns)
        )
        match = CubeBand(matrix, (rows, columns), rule, products, self.riders, ())
        outputs = tuple(k for k in loops if k not in reduced)
        yield CubeStage(match, tuple(run), outputs, reduced, len(band.stepped) + sum(summed))
        if online:
            fills = [band.member[self.fills[member.index]] for member in run]
            yield VectorStage(tuple(fills), first.slot, self._pieces(fills), adds=True)

    def _pieces(self, members: Sequence[Member]) -> tuple[int, ...]:
        """Return the loops to tile further: the first of m, k and n that all members have, then parallel ones."""
        loops = self.band.loops
        free = [
            k for k in self.long if not loops[k].whole and all(m.schedule[k] and not reduces(m, k) for m in members)
        ]
        matrices = [self._matrix(self.band.member[index]) for index in self.products]
        ranked = [matrix[place] for place in (0, 2, 1) for matrix in matrices]
        first = [k for k in ranked if k in free][:1]
        return (*first, *(k for k in free if first and k not in first and loops[k].kind == "parallel"))

    def _crossings(self, stages: Sequence[CubeStage | VectorStage]) -> tuple[list[Region], list[Region]]:
        """The regions that are held, and those that cross to the cube."""
        band, held, operands = self.band, [], []
        runs = {m.index: n for n, stage in enumerate(stages) for m in stage.members if not is_extra(stage)}
        for region in (region for region in self.regions if region.writes):
            writers = {r.statement for r in region.references if self.analysis.access(r).writes}
            readers = {r.statement for r in region.references if not self.analysis.access(r).writes}
            vector = {runs[index] for index in (writers | readers) - self.on_cube}
            summed = writers & self.products.keys()
            if readers & self.products.keys():
                _require(region.load is None and len(self.forms[region.tensor.name]) == 1)
                _require(not writers & self.on_cube and len({runs[index] for index in writers}) == 1)
                operands.append(region)
            if summed and not summed & self.fills.keys():
                changed = writers - self.on_cube
                _require(len({runs[index] for index in summed}) == 1 and (len(vector) == 1 or not changed))
                _require(region.store is None or changed or (not vector and self.drains_to_ddr))
            elif summed or len(vector) > 1 or (band.stepwise and region.carried and not region.depth):
                state = band.stepwise and not region.depth
                _require((region.load is None or state) and not any(span.gathered for span in region.box))
                held.append(region)
            elif vector:
                _require(all(band.depth(band.member[index].slot) <= region.depth for index in writers))
        return held, operands

    def _first_writer(self, region: Region) -> Member:
        return next(self.band.member[r.statement] for r in region.references if self.analysis.access(r).writes)

    def _first_loads(self, held: Sequence[Region]) -> Iterator[VectorStage]:
        if members := [self._first_writer(region) for region in held if region.load is not None]:
            yield VectorStage(tuple(members), 0, self._pieces(members), loads=True)

    def _final_stores(self, held: Sequence[Region]) -> Iterator[VectorStage]:
        first_writers: dict[int, list[Member]] = defaultdict(list)
        for region in (region for region in held if region.store is not None):
            slot = 2 * len(self.band.stepped) - region.depth
            first_writers[slot].append(self._first_writer(region))
        for slot, members in first_writers.items():
            yield VectorStage(tuple(members), slot, self._pieces(members), stores=True)

    def _check_turns(self, stages: Sequence[CubeStage | VectorStage], held: Sequence[Region]) -> None:
        """Each vector core has a memory of its own, so every stage must give it the same rows of what is held."""
        band = self.band
        groups = [({r.statement for r in region.references}, region) for region in held]
        for online in band.online:
            region = next(region for statements, region in groups if online.maximum in statements)
            groups.append(({online.maximum, *(index for pair in online.sums for index in pair)}, region))
        for statements, region in groups:
            users = (s for s in stages if isinstance(s, VectorStage) and any(m.index in statements for m in s.members))
            dealt, *others = {stage.pieces[:1] for stage in users}
            rows = {span.loops for span in region.box if len(span.forms) == 1}
            _require(not others and (not dealt or dealt in rows))


def adds_atomically(band: Band) -> bool:
    """Whether some product of the band sends its sums off in every tile. Each product then has a stage to itself."""
    return any(member.statement.atomic for member in band.members)


def is_extra(stage: CubeStage | VectorStage) -> bool:
    """Whether it runs none of its members."""
    return isinstance(stage, VectorStage) and (stage.adds or stage.stores or stage.loads)
