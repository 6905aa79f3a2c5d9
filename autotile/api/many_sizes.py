"""The pipelines for more than one size: constant tiles for a list, and a tiling function for ranges."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, cast

from msgspec import structs

from autotile.api.planning import TargetName, check_search, checked_sizes, split_options
from autotile.errors import InputError
from autotile.frontends.sample import Inputs, read_arrays, with_sample
from autotile.frontends.source import kernel_text, load_kernel
from autotile.ir.isl import within_limits
from autotile.ir.kernel import Kernel
from autotile.ir.pins import Pins
from autotile.ir.promises import check_room, relied_on
from autotile.model.model import Goal
from autotile.report.notes import notes_for
from autotile.search.solvers import Solver
from autotile.targets.reader import load_target
from autotile.targets.schema import Target

if TYPE_CHECKING:
    from autotile.dynamic.function import TilingFunction

_MAX_SIZES = 64


@within_limits()
def common_tiles(kernel: object, target: TargetName = None, *, inputs: Inputs = None, **options: Any) -> dict[str, Any]:
    """The constant tiles that fit several sizes and have the least summed relative cost, with each size's regret.

    Args:
        kernel, target, inputs, options: as for `tile`, but a size may be a list, as in `sizes={"T": [1, 16, 2048]}`.
    """
    kernel, sizes, goal, solver, pins = split_options(kernel, options)
    return tiles_for_sizes(kernel, target, sizes, pins, goal, solver, inputs)


def tiles_for_sizes(
    kernel: object,
    target: TargetName,
    sizes: Mapping[str, Any] | None,
    pins: Pins,
    goal: str,
    solver: str,
    inputs: Inputs = None,
) -> dict[str, Any]:
    from autotile.dynamic.common_report import common_fields
    from autotile.dynamic.common_tiles import common_tiles

    kernels = kernel_at_sizes(kernel, sizes, goal, solver, inputs)
    chip = load_target(target)
    common = common_tiles(kernels, chip, pins, cast(Solver, solver), cast(Goal, goal))
    promises = reduce(operator.or_, (relied_on(planning.analysis.kernel) for planning in common.plans))
    more = {"distinct": promises.distinct, "finite": promises.finite}
    more["notes"] = notes_at_sizes(kernels, chip, pins, solver, goal)
    return common_fields(common) | {name: list(entries) for name, entries in more.items() if entries}


def notes_at_sizes(kernels: Sequence[Kernel], target: Target, pins: Pins, solver: str, goal: str) -> tuple[str, ...]:
    """Those of the largest kernel that has any."""
    for kernel in sorted(kernels, key=lambda kernel: -sum(kernel.sizes.values())):
        if notes := notes_for(kernel, target, pins, cast(Solver, solver), cast(Goal, goal)):
            sizes = " ".join(f"{name}={size}" for name, size in kernel.sizes.items())
            return tuple(f"{note} That is at {sizes}." for note in notes) if sizes else notes
    return ()


def kernel_at_sizes(
    kernel: object, sizes: Mapping[str, Any] | None, goal: str, solver: str, inputs: Inputs = None
) -> list[Kernel]:
    """At each point of the crossed lists."""
    check_search(goal, solver)
    given = sizes if isinstance(sizes, Mapping) else checked_sizes(sizes)
    lists = [own if isinstance(own, list | tuple | range) else [own] for own in given.values()]
    if not 1 <= (count := math.prod(map(len, lists))) <= _MAX_SIZES or solver == "greedy":
        raise InputError(
            f"one tiling takes the solver scip or exhaustive, and 1 to {_MAX_SIZES} sizes; these are {count}"
        )
    source = kernel_text(kernel) if isinstance(kernel, str) else kernel
    points, arrays = (dict(zip(given, own, strict=True)) for own in itertools.product(*lists)), read_arrays(inputs)
    kernels = [with_sample(load_kernel(source, checked_sizes(point)), arrays) for point in points]
    for loaded in kernels:
        check_room(loaded)
    return kernels


@within_limits()
def tiling_function(kernel: object, target: TargetName = None, **options: Any) -> TilingFunction:
    """A function that tiles the kernel at any sizes within ranges, with no solver. Making it takes some seconds.

    Args:
        kernel: a loop nest: a shipped kernel's name, a path, or a function under `@autotile.kernel`.
        target: as for `tile`.
        options: the pins, promises and `solver` of `tile`, and `sizes`, where at least one is a range: `(0, 65536)`
            with both ends included, or a `range`.

    Raises:
        InputError: the kernel, the target or an option is wrong, or no one schedule serves the ranges.
        Infeasible: at some size nothing fits.
    """
    kernel, sizes, goal, solver, pins = split_options(kernel, options)
    return function_over_ranges(kernel, target, sizes, pins, goal, solver)


def function_over_ranges(
    kernel: object, target: TargetName, sizes: Mapping[str, Any] | None, pins: Pins, goal: str, solver: str
) -> TilingFunction:
    from autotile.dynamic.band import Launch
    from autotile.dynamic.function import TilingFunction
    from autotile.dynamic.python import RESERVED
    from autotile.dynamic.ranges import Ranges, size_range
    from autotile.dynamic.training import train

    check_search(goal, solver)
    if goal != "cycles" or pins.divide:
        raise InputError(
            "a tiling function minimises cycles, and its tiles need not divide: it takes no goal or divide"
        )
    for pin in ["--mixed on"] * bool(pins.mixed) + ["--queues"] * bool(pins.queues) + pins.band_keys:
        raise InputError(f"a tiling function cannot take the pin {pin}")
    pins = structs.replace(pins, mixed=False)
    given = sizes.items() if isinstance(sizes, Mapping) else checked_sizes(sizes).items()
    ranges = {str(name): size_range(name, own) for name, own in given if isinstance(own, range | tuple | list)}
    for name in (name for name in RESERVED if name in ranges):
        raise InputError(f"a size cannot be called {name}, which the tiling function uses itself")
    fixed = checked_sizes({name: size for name, size in given if name not in ranges})
    launch = Launch.of(Ranges(kernel, fixed, ranges), load_target(target), pins)
    tables = train(launch, cast(Solver, solver))
    # A promise may be of use only in the middle of a range: a scatter can outgrow its tensor.
    largest = {name: values[-1] for name, values in ranges.items()}
    middle = {name: max(math.isqrt(max(values[0], 1) * values[-1]), 1) for name, values in ranges.items()}
    kernels = [launch.ranges.read(point) for point in (largest, middle)]
    return TilingFunction(tables, notes_at_sizes(kernels, launch.target, pins, solver, goal))
