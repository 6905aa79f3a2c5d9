"""Constant tiles for several sizes, by branch and bound with the planner as its relaxation.

A node holds each tile within a range. There each size takes its own optimum, so the sum of their relative costs is a
lower bound, and it is reached if the sizes agree. If they do not, a range is cut between two that differ.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import structs

from autotile.errors import Infeasible, InputError
from autotile.ir.kernel import Kernel
from autotile.ir.pins import NONE
from autotile.ir.space import Allowed, Space
from autotile.model.model import Goal
from autotile.program.build import band_of
from autotile.program.respelling import RESPELLINGS
from autotile.report.band_names import sizes_text
from autotile.report.diagnosis import explained
from autotile.search.planner import Planning, plan_kernel
from autotile.search.reuse import reusing
from autotile.search.solvers import Solver
from autotile.search.stagings import stagings
from autotile.targets.schema import Target

PLANS = 60  # for each size. Counted, not timed, so that the answer is the same on every machine
_ANY = range(1, 1 << 42)

Place = tuple[int, str, int]  # a band, a loop and a level
Box = Mapping[Place, range]


class _StagedApart(InputError):
    """One size lacks statements that another has."""


class Common(NamedTuple):
    tiles: dict[Place, int]
    plans: list[Planning]  # with those tiles, for each size
    optima: list[Planning]
    cost: Fraction  # the sum over the sizes of their figure over their optimum's
    lower_bound: Fraction


def _constants(planning: Planning) -> dict[Place, range]:
    """Return the constants that give each of the plan's tiles. Any that is large enough makes a loop whole."""
    found = {}
    for index, band in enumerate(planning.bands):
        program, point = band.model.program, band.solutions[0].point
        for k, loop in enumerate(program.band.loops):
            for level, tile in enumerate(point[k]):
                found[index, loop.name, level] = range(tile, _ANY.stop if tile == program.whole_tile(k) else tile + 1)
    return found


def _both(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _suits(planning: Planning, box: Box) -> bool:
    """Whether some constants within the box give this plan, and still fit where they are written beyond an extent."""
    if not all(_both(values, box.get(place, _ANY)) for place, values in _constants(planning).items()):
        return False
    for index, band in enumerate(planning.bands):
        model, point = band.model, band.solutions[0].point
        if written := model.structure.written:
            tiles = itertools.product(enumerate(model.loops), range(len(model.program.levels)))
            more = [((k, level), box.get((index, loop.name, level), _ANY)) for (k, loop), level in tiles]
            constants = structs.replace(written, allowed=(*written.allowed, *more)).constants(point[: len(model.loops)])
            if written.overflow(model.program, point, constants, model.copies.at(point), model.target):
                return False
    return True


def bands_of(planning: Planning) -> list[set[str]]:
    return [{member.statement.name for member in band.model.program.band.members} for band in planning.bands]


def plan_like(model: Planning, kernel: Kernel, space: Space, solver: Solver, top: int = 1) -> Planning:
    """Return the kernel planned in the bands of another plan."""
    target, order = model.target, space.pins.order
    forms = stagings(kernel, target, spelling=set(RESPELLINGS).intersection(model.analysis.rewrites))
    if not (analysis := next((form for form in forms if form.names == model.analysis.names), None)):
        sizes = f"{sizes_text(model.source.sizes)} and at {sizes_text(kernel.sizes)}"
        raise _StagedApart(f"operands are staged for the cube in different ways at {sizes}; tile those apart")
    mappings = (structs.replace(band.model.program.mapping, order=order) for band in model.bands)
    keys = {(band_of, m.statements, m.order, m.outer, m.mixed): m for m in mappings}
    analysis.kept |= {key: band_of(analysis, target, m) for key, m in keys.items() if key not in analysis.kept}
    bands = [analysis.kept[key] for key in keys]
    return plan_kernel(kernel, target, space.pinning(cut=()), solver, top, model.goal, analysis, bands)


@reusing()
def common_tiles(
    kernels: Sequence[Kernel], target: Target, space: Space, solver: Solver, goal: Goal, like: Planning | None = None
) -> Common:
    """Return the best tiles for one kernel at several sizes. All take the bands of `like`, or of one of them."""
    optima = []
    for kernel in kernels:
        try:
            if like:
                optima.append(plan_like(like, kernel, space, solver))
            else:
                optima.append(plan_kernel(kernel, target, space, solver, 1, goal))
        except Infeasible as error:
            raise Infeasible(f"at {sizes_text(kernel.sizes)}, {explained(error)}") from None
    return _Search(kernels, optima, space, solver).run()


class _Node(NamedTuple):
    bound: Fraction
    age: int
    leader: int  # the size whose bands all take
    box: Box
    plans: list[Planning]


class _Search:
    def __init__(self, kernels: Sequence[Kernel], optima: list[Planning], space: Space, solver: Solver) -> None:
        self.kernels, self.optima, self.space, self.solver = kernels, optima, space, solver
        self.left = PLANS * len(kernels)
        self.ages = itertools.count()
        self.open: list[_Node] = []
        self.best: Common | None = None

    def run(self) -> Common:
        bands = list(map(bands_of, self.optima))
        leaders, refusals = [n for n, grouping in enumerate(bands) if bands.index(grouping) == n], []
        for leader in leaders:
            try:
                self._visit(leader, {}, self.optima, keep=True)
            except _StagedApart as error:
                refusals.append(error)
        if len(refusals) == len(leaders):
            raise refusals[0]
        for taken in itertools.count():
            if not self.open or self.left <= 0 or (self.best and self.open[0].bound >= self.best.cost):
                break
            node = heapq.heappop(self.open)
            if taken % 4 == 0:  # an incumbent from one size's tiles, the largest size's first
                largest_first = sorted(node.plans, key=attrgetter("figure"), reverse=True)
                self._dive(node, largest_first[taken // 4 % len(node.plans)])
            for half in self._halves(node):
                self._visit(node.leader, {**node.box, **half}, node.plans, keep=True)
        if not self.best:
            raise Infeasible("no constant tiles were found that fit all these sizes; pin less, or tile them apart")
        return self.best._replace(lower_bound=min([self.best.cost, *(node.bound for node in self.open)]))

    def _dive(self, node: _Node, model: Planning) -> None:
        """Look for an incumbent: fix the tiles of `model`, then any still open, from the largest size down."""
        box, plans = node.box, node.plans
        for place in range(len(plans) + 1):
            guide = sorted(plans, key=attrgetter("figure"), reverse=True)[place - 1] if place else model
            box = {**box, **{at: _both(values, box.get(at, _ANY)) for at, values in _constants(guide).items()}}
            if not (found := self._visit(node.leader, box, plans, keep=False)):
                return
            plans = found

    def _visit(self, leader: int, box: Box, known: list[Planning], keep: bool) -> list[Planning] | None:
        """Plan each size within the box, and return the plans unless that closes the node. `keep` queues it."""
        plans, bound = list(known), Fraction()
        for number, planning in enumerate(known):
            if not _suits(planning, box) or bands_of(planning) != bands_of(self.optima[leader]):
                if not (found := self._plan(number, leader, box)):
                    return None
                plans[number] = found
            bound += Fraction(plans[number].lower_bound, self.optima[number].figure or 1)
        if self.best and bound >= self.best.cost:
            return None
        agreed = dict(box)
        for place, values in (pair for planning in plans for pair in _constants(planning).items()):
            agreed[place] = _both(values, agreed.get(place, _ANY))
        if all(agreed.values()) and all(_suits(planning, agreed) for planning in plans):
            cost = sum(Fraction(a.figure, b.figure or 1) for a, b in zip(plans, self.optima, strict=True))
            if not self.best or cost < self.best.cost:
                tiles = {place: max(_constants(plan).get(place, _ANY).start for plan in plans) for place in agreed}
                self.best = Common(tiles, plans, self.optima, Fraction(cost), bound)
            return None
        if keep:
            heapq.heappush(self.open, _Node(bound, next(self.ages), leader, box, plans))
        return plans

    def _plan(self, number: int, leader: int, box: Box) -> Planning | None:
        allowed = (*self.space.rules.allowed, *(Allowed(*place, values) for place, values in box.items()))
        space = self.space.ruling(allowed=allowed)
        self.left -= 1
        try:
            return plan_like(self.optima[leader], self.kernels[number], space, self.solver)
        except Infeasible:
            return None

    def _halves(self, node: _Node) -> list[Box]:
        """Return two boxes, cut at the tile on which the sizes differ most.

        If they agree, then some size has no room for a constant beyond its extent, and the cut is just below that.
        """
        gaps: list[tuple[bool, Fraction, int, Place, int]] = []
        each = list(map(_constants, node.plans))
        for age, place in enumerate(dict.fromkeys(place for constants in each for place in constants)):
            values = [constants[place] for constants in each if place in constants]
            low, high = min(sizes[-1] for sizes in values), max(sizes[0] for sizes in values)
            least = max(min(sizes[0] for sizes in values), node.box.get(place, _ANY).start)
            if low < high:
                gaps.append((True, Fraction(high, low), -age, place, (low + high - 1) // 2))
            elif least < high:
                gaps.append((False, Fraction(high, least), -age, place, high - 1))
        if not gaps:
            return []
        *_, place, middle = max(gaps)
        whole = node.box.get(place, _ANY)
        return [{place: range(whole.start, middle + 1)}, {place: range(middle + 1, whole.stop)}]


def common_fields(common: Common) -> dict[str, Any]:
    """Return the tiles as JSON, with what each size loses by them. docs/guides/tuning.md describes the fields."""
    first, bands, pins = common.plans[0], [], []
    for index, band in enumerate(first.bands):
        solutions = [planning.bands[index].solutions[0] for planning in common.plans]
        count = max(solution.model.program.levels_used(solution.point) for solution in solutions)
        tiles: dict[str, list[int]] = {loop.name: [] for solution in solutions for loop in solution.model.loops}
        for (number, loop, level), tile in sorted(common.tiles.items(), key=lambda item: item[0][2]):
            if number == index and level < count:
                tiles[loop].append(tile)
        statements = [member.statement.name for member in band.model.program.band.members]
        bands.append({"tiles": tiles, "levels": list(band.model.program.levels[:count]), "statements": statements})
        prefix = f"{index}." * (len(first.bands) > 1)
        pins += [f"--fix {prefix}{loop}={','.join(map(str, levels))}" for loop, levels in tiles.items()]
    if any(bands_of(best) != bands_of(first) for best in common.optima):  # alone, some size would be cut otherwise
        programs = [band.model.program for band in first.bands]
        starts = (min(program.band.members, key=attrgetter("index")).statement.name for program in programs[1:])
        pins += [f"--cut {','.join(starts) or NONE}", f"--mixed {'on' if any(p.stages for p in programs) else 'off'}"]
    name = "cycles" if first.goal == "cycles" else "ddr_bytes"
    proved = common.cost == common.lower_bound
    return {
        "kernel": first.source.name,
        "target": first.target.name,
        "status": "optimal" if proved else "feasible",
        "goal": first.goal,
        "cost": round(float(common.cost), 6),
        "lower_bound": round(float(common.lower_bound), 6),
        "bands": bands,
        "pins": " ".join(pins),
        "regrets": [
            {
                "sizes": dict(plan.source.sizes),
                name: plan.figure,
                "optimum": best.figure,
                "regret": round(plan.figure / (best.figure or 1) - 1, 6),
            }
            for plan, best in zip(common.plans, common.optima, strict=True)
        ],
    }
