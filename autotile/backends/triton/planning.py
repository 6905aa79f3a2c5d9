"""Plans a kernel for the Triton back end, and lowers the plan to what that back end takes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from msgspec import structs

from autotile.backends.framework import why_not_as_blocks
from autotile.backends.rules import FrameworkRules
from autotile.backends.triton.blocks import paged_loops, single_loops, why_not_beside_product, why_not_stored
from autotile.backends.triton.configs import Triton
from autotile.backends.triton.memory import is_staging
from autotile.codegen.triton.module import Module
from autotile.codegen.triton.values import Inexpressible
from autotile.codegen.triton.variants import Launch, Variant
from autotile.errors import Error, Infeasible
from autotile.ir.formula import round_up
from autotile.ir.isl import within_limits
from autotile.ir.kernel import Kernel
from autotile.ir.pins import EVERY_BUFFER, Pins
from autotile.ir.plan import Band, Plan
from autotile.ir.promises import check_room
from autotile.ir.space import Cap, Space
from autotile.ir.tile_program import TileProgram
from autotile.lower.nest import nest
from autotile.model.model import Goal
from autotile.program.program import Move, Program
from autotile.report.diagnosis import explained
from autotile.search.planner import Planning, plan_kernel
from autotile.search.plans import best_plans
from autotile.search.reuse import reusing
from autotile.search.solvers import Solver
from autotile.targets.schema import Target

_COST_OF_A_MASK = 1.1  # the model does not see that a partial block of keys needs a select over every block of scores
# Bands apart need a workspace for all that passes between them, so they must cost at most this share of a mixed band.
_WORTH_A_CUT = 0.9


class Emitted(Triton):
    """The kernel is ours, so it has a loop wherever a block will not do, and a program for each core."""

    most_programs = None
    unpacked = True
    respells = True

    def __init__(self) -> None:
        super().__init__({})
        self.refusals: list[str] = []  # why it turned down bands on the cube

    def settings(self, pins: Pins, target: Target) -> list[Pins]:
        """Without `multibuffer`, cube and vector cores would take turns, which the model does not price."""
        return [
            structs.replace(setting, hoist={}, mixed=None if pins.copies or setting.copies[EVERY_BUFFER] > 1 else False)
            for setting in super().settings(pins, target)
        ]

    def why_not(self, program: Program, target: Target) -> str | None:
        carried = (region for region in program.regions if region.carried and program.band.stepwise)
        if any(region.depth or any(len(span.forms) > 1 for span in region.box) for region in carried):
            return "a state would pass through DDR within one launch, between units that nothing orders"
        return why_not_as_blocks(program)

    def caps(self, kernel: Kernel, program: Program, target: Target) -> Iterator[Cap]:
        if reason := why_not_beside_product(program, self.single_loops(program)):
            self.refusals.append(reason)
            raise Infeasible(reason)  # so that the search tries other layouts and cuts
        if reason := why_not_stored(program):
            raise Infeasible(reason)
        return super().caps(kernel, program, target)

    def divided(self, program: Program) -> dict[int, int]:
        return paged_loops(program)

    def single_loops(self, program: Program) -> set[int]:
        return super().single_loops(program) | single_loops(program)


class TritonPlan(NamedTuple):
    planning: Planning
    plan: Plan
    variant: Variant
    notes: tuple[str, ...] = ()


@within_limits()
def plan_for_triton(kernel: Kernel, target: Target, space: Space, solver: Solver, goal: Goal) -> TritonPlan:
    """Return the best plan that the back end can write."""
    return next(plans_for_triton(kernel, target, space, solver, goal))


def plans_for_triton(kernel: Kernel, target: Target, space: Space, solver: Solver, goal: Goal) -> Iterator[TritonPlan]:
    """Yield plans that the back end can write, from the best to the plainest. Raise if there is none."""
    check_room(kernel)
    framework, failures, found = Emitted(), list[Error](), False
    target = framework.within_reach(target)
    attempts = [(target, plainer) for plainer in _ever_plainer(space, kernel)]
    for (units, pinned), respells in product([*attempts, (structs.replace(target, cube=None), space)], (True, False)):
        notes: tuple[str, ...] = ()
        framework.respells = respells  # the cheapest spelling may be one that it cannot write
        if units is not target:
            if found or not framework.refusals:
                break
            notes = (f"The product runs on the vector unit, which is far slower, since {framework.refusals[0]}.",)
        for planning in _plannings(kernel, FrameworkRules(framework, units, False), pinned, solver, goal, failures):
            try:
                yield for_triton(planning, best_plans(planning, 1)[0])._replace(notes=notes)
                found = True
            except Inexpressible as error:
                failures.append(error)
    if not found:
        failures += map(Inexpressible, framework.refusals[:1])
        raise next((error for error in failures if isinstance(error, Inexpressible)), failures[0])


@reusing()
def _plannings(
    kernel: Kernel, rules: FrameworkRules, space: Space, solver: Solver, goal: Goal, failures: list[Error]
) -> list[Planning]:
    """Return the best plans with and without `multibuffer`, and mixed and not, best first."""
    found = []
    for setting in reversed(rules.spaces(space)):  # single copies win a tie
        try:
            found.append(plan_kernel(kernel, rules.target, setting, solver, 1, goal))
        except Infeasible as error:
            failures.append(Infeasible(f"within what Triton's compiler builds, {explained(error)}"))
            continue
        for index, band in enumerate(found[-1].bands):
            rules.check_pins(band.model.program, index, space.pins)
        if setting.with_defaults().pins.mixed is None and _could_mix(found[-1]):
            with suppress(Error):
                found.append(plan_kernel(kernel, rules.target, setting.pinning(mixed=True), solver, 1, goal))
    found.sort(key=_rank)
    if found and (loops := _masked_keys(found[0])) and not space.pins.divide and not kernel.any_size:
        with suppress(Error):
            setting = rules.spaces(space.pinning(divide=tuple(loops), mixed=True))[0]
            planning = plan_kernel(kernel, rules.target, setting, solver, 1, goal)
            if planning.figure <= found[0].figure * _COST_OF_A_MASK:
                found.insert(0, planning)
    return found


def _rank(planning: Planning) -> float:
    return planning.figure * (1 if _could_mix(planning) else _WORTH_A_CUT)


def _masked_keys(planning: Planning) -> list[str]:
    """Return the loops of an online softmax beside a product whose last block is partial."""
    solutions = (each for each in planning.solutions if each.model.program.stages and each.model.program.band.online)
    loops = (
        (each.model.program.band.loops[k], each.point[k][0])
        for each in solutions
        for k in each.model.program.band.stepped
    )
    return [loop.name for loop, tile in loops if loop.extent % tile and not loop.ragged]


def _could_mix(planning: Planning) -> bool:
    return len({bool(band.model.program.matrix) for band in planning.bands}) > 1


def _ever_plainer(space: Space, kernel: Kernel) -> Iterator[Space]:
    yield space
    pins, plain = space.pins, Pins(mixed=False, split_reductions=False)
    yield structs.replace(space, pins=pins.over(plain))
    if pins.cut is None and len(kernel.statements) > 1:
        apart = structs.replace(plain, cut=tuple(statement.name for statement in kernel.statements[1:]))
        yield structs.replace(space, pins=pins.over(apart))


def for_triton(planning: Planning, plan: Plan) -> TritonPlan:
    """Return a plan with its nest for the back end. Raises Inexpressible if that cannot write it."""
    programs, target = [program for program, _ in planning.programs], planning.target
    for program in programs:
        if program.layout.wavefronts or program.layout.apart:
            raise Inexpressible("its plan has wavefronts, or several buffers for one tensor; emit it without --plan")
        if reason := Emitted().why_not(program, target) or why_not_beside_product(
            program, Emitted().single_loops(program)
        ):
            raise Inexpressible(reason)
    launches = [_launch(program, band, target) for program, band in zip(programs, plan.bands_as_run, strict=True)]
    variant = Variant(nest_of_one_core(planning, plan), launches)
    Module(variant)
    return TritonPlan(planning, plan, variant)


def nest_of_one_core(planning: Planning, plan: Plan) -> TileProgram:
    """The compiler chooses the inner tiles, and the kernel deals out its own jobs."""

    def flat(band: Band) -> Band:
        tiles = {name: [levels[0]] * len(levels) for name, levels in band.tiles.items()}
        return structs.replace(band, cores=1, tiles=tiles, clearing=list(map(flat, band.clearing)))

    plan = structs.replace(plan, bands=list(map(flat, plan.bands)))
    return nest(planning.analysis.kernel, planning.target, planning.programs, plan)


def _launch(program: Program, band: Band, target: Target) -> Launch:
    multiples, blocks = Emitted().multiples(program, target), {}
    for k, loop in enumerate(program.band.loops):
        if (tile := band.tiles[loop.name][0]) > 1:
            blocks[k] = int(round_up(tile, multiples.get(k, 1))) if tile >= loop.extent else tile
    moved = {step.buffers[0] for step in program.steps if isinstance(step, Move) and step.region and not step.stores}
    multibuffer = any(buffer.copies > 1 for buffer in band.on_chip if not program.matrix or buffer.name in moved)
    return Launch(band.cores, blocks, multibuffer)


def expected_peaks(planned: TritonPlan, number: int) -> dict[str, int]:
    """Return the bytes that the compiler is expected to take of each memory, for the band with this number."""
    planning, blocks = planned.planning, planned.variant.launches[number].blocks
    ours, peaks = planned.plan.bands_as_run[number].peak, Counter[str]()
    loops = enumerate(planning.programs[number][0].band.loops)
    even = tuple(loop.name for k, loop in loops if loop.extent % blocks.get(k, 1) == 0)
    framework = Emitted().knowing(Pins(divide=even))
    for memory, terms in framework.needs(planning.source, planning.programs[number][0], planning.target):
        bits = sum(each * math.prod(blocks.get(k, 1) for k, _ in tiles) for each, tiles in terms)
        peaks[memory] = max(peaks[memory], bits // 8 + ours.get(memory, 0) * is_staging(planning.target, memory))
    return ours | peaks


def overflows(planned: TritonPlan) -> Iterator[str]:
    """Yield what the compiler is expected to refuse, in a plan that was made without its rules."""
    for number in range(len(planned.variant.launches)):
        for memory, need in expected_peaks(planned, number).items():
            if need > (room := planned.planning.target.memory[memory].bytes):
                yield f"Triton's compiler may need {need:,} B of {memory} for this plan, and has {room:,} B"
