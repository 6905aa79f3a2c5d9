"""Plans each timed row once, and makes its modelled time a quick function of the target's constants.

With the mapping fixed, every lane of the model is linear in each cost, or in the inverse of each rate. So one pricing
for each constant gives all the lanes for any values, and a band takes its longest.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from autotile.calibration.constants import Key, doubt, is_rate, scaled, value_of
from autotile.calibration.timings import Timing
from autotile.errors import Infeasible
from autotile.frontends.source import load_kernel
from autotile.ir.isl import within_limits
from autotile.ir.kernel import Kernel
from autotile.model.model import Model
from autotile.options.keywords import space_of
from autotile.program.build import builder_for
from autotile.program.program import Move
from autotile.search.planner import Planning, plan_kernel
from autotile.search.plans import best_plans
from autotile.targets.schema import Target

Floats = NDArray[np.float64]
Constant = tuple[Key, ...]  # keys that are scaled together

_STEP = 1.5
_ROOM = 4  # times the vector unit's memory. Tiles that ran have fitted, if not with our buffers


@within_limits()
def plan_as_timed(timing: Timing, target: Target) -> Planning:
    """Return the best plan with the row's tiles."""
    kernel = load_kernel(timing.kernel, timing.sizes)
    if len(timing.bands) > 1:  # pins do not count a band that joins, so first see whether they are needed
        with suppress(Infeasible):
            free = _planned(kernel, target, timing.pins)
            if tuple(band.tiles for band in best_plans(free, 1)[0].bands) == timing.bands:
                return free
    prefixes = [f"{number}." * (len(timing.bands) > 1) for number in range(len(timing.bands))]
    fix = {
        prefix + loop: tiles
        for prefix, band in zip(prefixes, timing.bands, strict=True)
        for loop, tiles in band.items()
    }
    try:
        return _planned(kernel, target, timing.pins | {"fix": fix})
    except Infeasible:
        memory = target.memory[name := target.vector.memory]
        roomy = structs.replace(
            target, memory=target.memory | {name: structs.replace(memory, bytes=_ROOM * memory.bytes)}
        )
        return _planned(kernel, roomy, timing.pins | {"fix": fix})


def _planned(kernel: Kernel, target: Target, pins: dict[str, Any]) -> Planning:
    return plan_kernel(kernel, target, space_of(**pins), "auto", 1, "cycles")


class Response(NamedTuple):
    """One row's lanes in microseconds, each with what its band adds to it, and their slopes by constant."""

    lanes: Floats
    slopes: Floats
    starts: list[int]  # of each band's lanes


@within_limits()
def response(planning: Planning, constants: Sequence[Constant]) -> Response:
    target, slopes = planning.target, []
    bands = list(_lanes(planning, target, rebuilt=False))
    lanes = np.concatenate(bands)
    for keys in constants:
        slope = np.zeros_like(lanes)
        if any(_matters(key, planning) for key in keys):
            changed = scaled(target, dict.fromkeys(keys, 1 / _STEP))
            step = (value_of(changed, keys[0]) / value_of(target, keys[0])) ** (-1 if is_rate(keys[0]) else 1) - 1
            rebuilt = any(key[0] in ("path", "vector", "cube") for key in keys)  # a program's steps hold these
            slope = (np.concatenate(list(_lanes(planning, changed, rebuilt))) - lanes) / step if step else slope
        slopes.append(slope)
    return Response(lanes, np.array(slopes).T, np.cumsum([0, *map(len, bands[:-1])]).tolist())


def _matters(key: Key, planning: Planning) -> bool:
    programs = [program for program, _ in planning.programs]
    if key[0] == "path":
        paths = (step.path for program in programs for step in program.steps if isinstance(step, Move))
        return planning.target.path[key[1]] in paths
    buffers = (buffer for program in programs for buffer in program.buffers)
    if key[0] == "cube":
        assert planning.target.cube
        return any((buffer.memory, buffer.dtype.name) == (planning.target.cube.left, key[2]) for buffer in buffers)
    return key[0] != "memory" or any(buffer.memory == key[1] for buffer in buffers)


def _lanes(planning: Planning, target: Target, rebuilt: bool) -> Iterator[Floats]:
    """Yield each band's lanes. The first also has the launch."""
    launch = target.barrier
    for solution, beside in (pair for band in planning.bands for pair in band.solutions[0].in_order()):
        program, point, analysis = solution.model.program, solution.point, (beside or planning).analysis
        if rebuilt:
            program = builder_for(analysis, target, program.mapping).program(program.mapping)
        model = Model(
            structs.replace(solution.model.structure, program=program, tiles=point[: len(program.band.loops)]),
            target,
            solution.model.cores,
            solution.model.first,
        )
        *lanes, common = map(float, model.lane_cycles(point))
        added = model.barrier + model.core_start * min(model.jobs(point), model.cores) + launch
        yield ((np.array(lanes) + common) * model.runs + added) / target.clock_mhz
        launch = 0


class Prices:
    """The modelled times of many rows, for the logarithms of factors on the constants."""

    def __init__(self, responses: Iterable[Response], constants: Sequence[Constant]) -> None:
        lanes, slopes, starts = zip(*responses, strict=True)
        self.lanes, self.slopes = np.concatenate(lanes), np.concatenate(slopes)
        offsets = np.cumsum([0, *map(len, lanes[:-1])])
        self.bands = np.concatenate([offset + np.array(each) for offset, each in zip(offsets, starts, strict=True)])
        self.rows = np.cumsum([0, *map(len, starts[:-1])])
        self.band_of = np.repeat(np.arange(len(self.bands)), np.diff([*self.bands, len(self.lanes)]))
        self.signs = np.array([-1 if is_rate(keys[0]) else 1 for keys in constants])
        self.doubts = np.array([doubt(keys[0]) for keys in constants])

    def at(self, logs: Floats, sharpness: float = 1000) -> tuple[Floats, Floats]:
        """Return each row's time, and its derivatives. With a low `sharpness`, lanes near the longest count too."""
        factors = np.exp(self.signs * logs)
        lanes = np.maximum(self.lanes + self.slopes @ (factors - 1), 1e-9)
        longest = np.maximum.reduceat(lanes, self.bands)
        weights = (lanes / longest[self.band_of]) ** sharpness
        weights /= np.add.reduceat(weights, self.bands)[self.band_of]
        derivatives = np.add.reduceat(weights[:, None] * self.slopes, self.bands[self.rows]) * factors * self.signs
        return np.add.reduceat(np.add.reduceat(weights * lanes, self.bands), self.rows), derivatives
