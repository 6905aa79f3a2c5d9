"""The pipeline, from any kind of kernel to its plans."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, cast, get_args, overload

from autotile.errors import CheckFailed, InputError, unknown
from autotile.files import read_text
from autotile.frontends.open_nest import OpenBuilder
from autotile.frontends.sample import Inputs, integer_inputs, read_arrays, stored_sample, with_sample
from autotile.frontends.source import given_promises, load_kernel, promised
from autotile.ir.isl import within_limits
from autotile.ir.pins import Counts, Names, Pins, integer, names_in, positive
from autotile.ir.plan import Plan
from autotile.ir.promises import check_room
from autotile.model.model import Goal
from autotile.report.notes import with_notes
from autotile.search.planner import Planning, plan_kernel
from autotile.search.plans import best_plans
from autotile.search.solvers import Solver
from autotile.targets.reader import load_target, parse_bytes, shipped_targets
from autotile.targets.schema import Target

if TYPE_CHECKING:
    from autotile.alloc.buffer_csv import Buffers
    from autotile.graph.records import Graph
    from autotile.graph.unroll.unrolling import Unrolling
    from autotile.lower.tile_program import TileProgram

TargetName = str | os.PathLike[str] | None
Fix = Mapping[str, int | Sequence[int]] | None


class Options(TypedDict, total=False):
    """The keywords of `tile`."""

    sizes: Mapping[str, int] | None
    goal: str
    solver: str
    fix: Fix
    order: Names
    copies: Counts
    cores: int | None
    hoist: Counts
    split: Mapping[str, int] | str | None
    bypass: Names
    in_place: bool | None
    dense: bool | None
    cut: Names
    divide: Names
    transpose: Names
    scratch: Mapping[str, int | str] | None
    reuse: bool | None
    mixed: bool | None
    queues: Names
    distinct: Names
    finite: Names


@overload
def tile(
    kernel: object, target: TargetName = None, *, top: None = None, inputs: Inputs = None, **options: Unpack[Options]
) -> Plan: ...
@overload
def tile(
    kernel: object, target: TargetName = None, *, top: int, inputs: Inputs = None, **options: Unpack[Options]
) -> list[Plan]: ...
@within_limits()
def tile(
    kernel: object,
    target: TargetName = None,
    *,
    top: int | None = None,
    inputs: Inputs = None,
    sizes: Mapping[str, int] | None = None,
    goal: str = "cycles",
    solver: str = "auto",
    fix: Fix = None,
    order: Names = None,
    copies: Counts = None,
    cores: int | None = None,
    hoist: Counts = None,
    split: Mapping[str, int] | str | None = None,
    bypass: Names = None,
    in_place: bool | None = None,
    dense: bool | None = None,
    cut: Names = None,
    divide: Names = None,
    transpose: Names = None,
    scratch: Mapping[str, int | str] | None = None,
    reuse: bool | None = None,
    mixed: bool | None = None,
    queues: Names = None,
    distinct: Names = None,
    finite: Names = None,
) -> Plan | list[Plan]:
    """Choose the mapping that fits the target and is best for the goal. Whatever is pinned stays.

    Args:
        kernel: a shipped kernel's name, a path, a composite description as a dict, a function under
            `@autotile.kernel`, a `Kernel`, or one or more output tensors of `autotile.te`.
        target: a shipped target's name, or the path of a TOML file or of a CANN platform file.
        top: return a list of up to this many plans, best first.
        inputs: arrays by name, or the path of an .npz file. Ragged loops are costed for their contents.
        sizes: values for the kernel's sizes, as in `{"M": 512}`.
        goal: what to minimise: modelled "cycles", or "traffic" to and from DDR.
        solver: "auto", "exhaustive" (the oracle) or "greedy" (AKG's search).
        fix: pinned tiles, as in `{"m": 128, "k": (256, 64), "1.n": 64, "n@L0": 128}`.
        order: tile loops, outermost first.
        copies: of every transferred buffer, or by memory or buffer, as in `{"*": 1, "L0B": 4}`.
        cores: the most cores to use.
        hoist: how many tile loops a load is moved above: for every tensor, or as in `{"A": 2}`.
        split: in how many parts a loop is dealt to the cores, as in `{"k": 4}`. "none" splits no reduction.
        bypass: the operands that skip L1, or "none".
        in_place: False does nothing in place.
        dense: whether short rows are stored without padding.
        cut: statements that begin a band, or "none" for no cut that fusion does not need.
        divide: loops whose tiles must divide their extents.
        transpose: tensors whose tiles are stored with their dimensions reversed.
        scratch: private bytes by memory, which may grow with tiles, as in `{"UB": "10240*s + 512"}`.
        reuse: False gives every buffer bytes of its own.
        mixed: whether cube and vector cores work at once, in one band, wherever they can.
        queues: the tensors that have buffers of their own. All other buffers then lie within the scratch.
        distinct: a promise that no two iterations reach one element through these index tensors.
        finite: a promise that these tensors hold no inf or NaN.

    Raises:
        InputError: the kernel, the target or an option is wrong.
        Infeasible: nothing fits.
    """
    count = 1 if top is None else positive(top, "the number of plans")
    pins = Pins.parse(
        fix, order, copies, cores, hoist=hoist, split=split, bypass=bypass,
        in_place=in_place, dense=dense, cut=cut, divide=divide, transpose=transpose, scratch=scratch, reuse=reuse,
        mixed=mixed, queues=queues,
    )  # fmt: skip
    kernel = promised(kernel, given_promises(distinct, finite))
    plans = best_plans(planning(kernel, target, sizes, pins, goal, solver, count, inputs), count)
    return plans[0] if top is None else plans


@within_limits()
def planning(
    kernel: object,
    target: TargetName | Target,
    sizes: Mapping[str, int] | None,
    pins: Pins,
    goal: str,
    solver: str,
    top: int,
    inputs: Inputs = None,
) -> Planning:
    check_search(goal, solver)
    loaded = with_sample(load_kernel(kernel, checked_sizes(sizes)), read_arrays(inputs))
    chip = target if isinstance(target, Target) else load_target(target)
    check_room(loaded)
    planned = plan_kernel(loaded, chip, pins, cast(Solver, solver), top, cast(Goal, goal))
    return with_notes(planned, pins, cast(Solver, solver))


def check_search(goal: str, solver: str) -> None:
    if goal not in get_args(Goal):
        raise unknown("goal", goal, get_args(Goal))
    if solver not in get_args(Solver):
        raise unknown("solver", solver, get_args(Solver))


def split_options(kernel: object, options: Mapping[str, Any]) -> tuple[object, Any, str, str, Pins]:
    """The kernel with the promises among the keywords of `tile`; and the sizes, goal, solver and pins."""
    for name in sorted(options.keys() - Options.__annotations__.keys()):
        raise unknown("option", name, Options.__annotations__)
    given = dict(options)
    kernel = promised(kernel, given_promises(given.pop("distinct", None), given.pop("finite", None)))
    sizes, goal, solver = given.pop("sizes", None), given.pop("goal", "cycles"), given.pop("solver", "auto")
    return kernel, sizes, goal, solver, Pins.parse(**given)


@within_limits()
def regions(kernel: object, depth: int = 0, *, sizes: Mapping[str, int] | None = None) -> list[dict[str, Any]]:
    """For each nest, each tensor's reads and its writes inside the `depth` outermost loops.

    The sizes of a nest may be left unknown. docs/regions.md describes the fields.
    """
    from autotile.report.regions import tensor_regions

    if integer(depth, "the depth") < 0:
        raise InputError(f"the depth must be at least 0, not {depth}")
    builder = OpenBuilder()
    loaded = load_kernel(kernel, checked_sizes(sizes), builder)
    if depth > (deepest := max(len(statement.loops) for statement in loaded.statements)):
        raise InputError(f"the depth is {depth}, and loops are nested only {deepest} deep")
    builder.tensors = loaded.tensors
    symbols = dict(zip(builder.isl.parameters, builder.symbols, strict=True))
    return list(tensor_regions(loaded, depth, builder.isl, symbols, builder.shape))


@within_limits()
def packing(
    kernel: object,
    target: TargetName = None,
    *,
    sizes: Mapping[str, int] | None = None,
    unknown: Names = None,
    fix: Fix = None,
    order: Names = None,
    hoist: Counts = None,
    transpose: Names = None,
    distinct: Names = None,
    finite: Names = None,
) -> list[dict[str, Any]]:
    """For each load from DDR, its padded tile and the packed buffer that its hoist builds. Nothing is searched.

    A size with no value, or one named in `unknown`, stays a name in the shapes. A loop that is not in `fix` stays
    whole, and the default target pads no rows. docs/packing.md describes the fields.
    """
    from autotile.report.packing import PLAIN_TARGET, packed_loads

    pins = Pins.parse(fix, order, hoist=hoist, transpose=transpose)
    kernel = promised(kernel, given_promises(distinct, finite))
    return packed_loads(
        kernel, load_target(target or PLAIN_TARGET), checked_sizes(sizes), names_in(unknown, "unknown"), pins
    )


@within_limits()
def pack(
    buffers: str | os.PathLike[str] | Iterable[Mapping[str, object]], capacity: int | str, *, effort: float = 1
) -> list[int]:
    """An offset for each buffer, in their order, such that none that are live together overlap.

    Args:
        buffers: the path of a CSV, or its rows, as in `{"lower": 0, "upper": 3, "size": 64}`.
            docs/placement.md describes the columns.
        capacity: bytes, or a size such as "192 KiB".
        effort: scales the steps that the search may take. 0 leaves first fit alone.

    Raises:
        InputError: a buffer or an option is wrong.
        Infeasible: no placement was found. It has `proved`, and the `height` and `offsets` of the lowest one reached.
    """
    from autotile.alloc.buffer_csv import read_csv, read_mappings

    run = packer(capacity, effort)
    if isinstance(buffers, str | os.PathLike):
        return run(read_csv(read_text(Path(buffers)), str(buffers)).buffers)
    if not isinstance(buffers, Iterable):
        raise InputError(f"buffers is {buffers!r}, not a path or a list of rows")
    return run(read_mappings(buffers))


def packer(capacity: int | str, effort: float) -> Callable[[Buffers], list[int]]:
    """Checks the options of `pack`, before any input is waited for."""
    from autotile.alloc.blocks import Budget
    from autotile.alloc.static import STEPS, fit

    room = integer(parse_bytes(capacity, "the capacity") if isinstance(capacity, str) else capacity, "the capacity")
    if room < 0:
        raise InputError(f"the capacity must be at least 0, not {room}")
    if not isinstance(effort, numbers.Real) or not 0 <= effort <= 1_000_000:
        raise InputError(f"the effort must be a number from 0 to 1000000, not {effort!r}")
    return lambda buffers: fit(buffers, room, Budget(round(float(effort) * STEPS)))


@within_limits()
def unroll(
    kernel: object,
    target: TargetName = None,
    *,
    plan: Plan | str | os.PathLike[str] | None = None,
    core: int = 0,
    capacities: Mapping[str, int] | None = None,
    fixed_order: bool = False,
    inputs: Inputs = None,
    **options: Unpack[Options],
) -> Graph:
    """Plan a kernel, and unroll one core's share of it into a tile graph. docs/unrolling.md says what is in it.

    Args:
        kernel, target, inputs, options: as for `tile`.
        plan: a plan, or the path of a stored one, in place of the search and its pins.
        core: the core group: a cube core with its vector cores, or one coupled core.
        capacities: bytes by memory, for the graph to state in place of the target's. The plan stays as it is.
        fixed_order: have the scheduler keep the tile program's order.
    """
    kernel, sizes, goal, solver, pins = split_options(kernel, options)
    if plan is None:
        planned = planning(kernel, target, sizes, pins, goal, solver, 1, inputs)
        plan = best_plans(planned, 1)[0]
    elif not isinstance(plan, Plan | str | os.PathLike):
        raise InputError(f"plan is a {type(plan).__name__}, not a Plan or a path")
    elif pins != Pins():
        raise InputError("a plan has made every decision, so it takes no pins")
    else:
        planned, plan = stored_plan(kernel, target, sizes, plan if isinstance(plan, Plan) else Path(plan), inputs)
        check_stored(tile_program(planned, plan))
    return unrolling(planned, plan, capacities, fixed_order).graph(core)


def unrolling(
    planned: Planning, plan: Plan, capacities: Mapping[str, int] | None = None, fixed_order: bool = False
) -> Unrolling:
    from autotile.graph.unroll.unrolling import Unrolling
    from autotile.lower.lowering import point_of
    from autotile.model.step_cycles import StepCycles

    bands = zip((solution.model for solution in planned.solutions), plan.bands_as_run, strict=True)
    prices = [StepCycles(model, point_of(model.program, band), band.cores) for model, band in bands]
    return Unrolling(tile_program(planned, plan), prices, capacities, bool(fixed_order))


def check_stored(program: TileProgram) -> None:
    """A plan that someone may have edited is held to the rules before it is used."""
    from autotile.check.verification import check_rules

    for check in check_rules(program):
        if check.faults:
            raise CheckFailed(f"the plan fails: {check.name}: {check.faults[0]}")


def stored_plan(
    kernel: object, target: TargetName, sizes: Mapping[str, int] | None, source: Path | Plan, inputs: Inputs = None
) -> tuple[Planning, Plan]:
    """A plan or its file, with the target and sizes that it names unless others are given."""
    from autotile.stored.replay import replay

    path, text = ("the plan", source.to_json()) if isinstance(source, Plan) else (source, read_text(source))
    try:
        stored = Plan.from_json(text)
    except InputError as error:
        raise InputError(error.cause, str(path)) from None
    if target is None and stored.target not in shipped_targets():
        raise InputError(f"it is for the target {stored.target}; pass that file with -t", str(path))
    loaded, chip = load_kernel(kernel, stored.sizes | checked_sizes(sizes)), load_target(target or stored.target)
    given = with_sample(loaded, arrays := read_arrays(inputs))
    try:
        sampled = given if inputs else with_sample(loaded, stored_sample(loaded, stored.sample))
        planned, plan = replay(sampled, chip, stored)
    except InputError as error:
        made = f"it was made for {stored.kernel} on {stored.target}, and " * (
            (stored.kernel, stored.target) != (loaded.name, chip.name)
        )
        raise InputError(f"{made}it does not suit {loaded.name} on {chip.name}: {error}", str(path)) from None
    if plan.distinct and arrays:
        from autotile.check.promises import check_distinct

        check_distinct(planned.analysis.kernel, integer_inputs(loaded, arrays))
    return planned, plan


def tile_program(planned: Planning, plan: Plan) -> TileProgram:
    return planned.lowered(plan)


def checked_sizes(sizes: Mapping[str, int] | None) -> dict[str, int]:
    if not isinstance(sizes, Mapping | None):
        raise InputError(f"sizes is {sizes!r}, not a mapping such as {{'M': 512}}")
    return {str(name): integer(size, f"the size {name}") for name, size in (sizes or {}).items()}
