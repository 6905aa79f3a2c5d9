"""A target fitted to timings, with its error on rows that it was not fitted to."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from autotile.calibration.constants import fittable, scaled, spelled, value_of
from autotile.calibration.fitting import Fit
from autotile.calibration.pricing import Constant, Floats, Prices, plan_as_timed, response
from autotile.calibration.timings import Timing
from autotile.errors import Error, InputError
from autotile.report.tables import table
from autotile.search.planner import Planning
from autotile.targets.schema import Target

LEAST_ROWS, MOST_ROWS = 5, 400
_FOLDS = 5
_WORTH_IT = 0.95  # the held-out error after, over that before
_SUSPECT = 0.4  # an error that the model itself seldom has


class Calibration(NamedTuple):
    """`str()` gives the command's report."""

    target: Target
    changes: dict[str, tuple[float, float]]  # by key, the old value and the new
    rows: int
    error_before: float  # the median of |modelled / measured - 1|
    error_after: float  # the same, with each row priced by a fit that was made without it

    def to_toml(self, base: str) -> str:
        """Return a target file that extends `base`, the name or the path of the target that was fitted."""
        lines = [
            f"# Fitted to {self.rows} timings by autotile calibrate.",
            f"base = {json.dumps(base, ensure_ascii=False)}",
        ]
        return (
            "\n".join([*lines, *(f"{key} = {new:g}  # was {old:g}" for key, (old, new) in self.changes.items())]) + "\n"
        )

    def __str__(self) -> str:
        errors = f"median error on held-out rows: {self.error_before:.1%} before, {self.error_after:.1%} after"
        rows = ([key, f"{old:g}", f"{new:g}"] for key, (old, new) in self.changes.items())
        lines = [f"{self.rows} rows; {errors}"]
        lines += table(["constant", ">before", ">after"], rows) if self.changes else ["No change clearly lowers it."]
        if self.error_after > _SUSPECT:
            lines.append("That error is large. Check the chip and the unit of the times, or time more problems.")
        return "\n".join(lines)


def calibrated(
    timings: Sequence[Timing], target: Target, tell: Callable[[str], None], progress: Callable[[float], None]
) -> Calibration:
    if len(timings) > MOST_ROWS:
        tell(f"Of {len(timings):,} different rows, {MOST_ROWS} are taken at random.")
        timings = random.Random(0).sample(timings, MOST_ROWS)
    planned = _planned(timings, target, tell, lambda share: progress(share / 4))
    timings, constants = [timing for timing, _ in planned], [(key,) for key in fittable(target)]
    fit = _fit(planned, constants, lambda share: progress(1 / 4 + share / 2))

    problems = list(dict.fromkeys(timing.problem for timing in timings))
    groups = [problems.index(t.problem) if len(problems) >= _FOLDS else number for number, t in enumerate(timings)]
    folds, after = np.array(groups) % _FOLDS, np.zeros(len(timings))
    for fold in range(_FOLDS):
        after[folds == fold] = fit.residuals(fit.determined(folds != fold))[folds == fold]
    errors = median_error(fit.residuals(fit.start)), median_error(after)
    logs = fit.determined(folds >= 0)
    if errors[1] > _WORTH_IT * errors[0] or not logs.any():
        return Calibration(target, {}, len(timings), errors[0], errors[0])

    # Once more from there, since the decisions that a row leaves open may now differ.
    moved = [keys for keys, log in zip(constants, logs, strict=True) if log]
    fitted, logs = with_factors(target, constants, logs), logs[logs != 0]
    again = _fit(_planned(timings, fitted, lambda _: None, lambda share: progress(3 / 4 + share / 4)), moved)
    logs += again._replace(start=-logs).determined(again.measured > 0, np.zeros(len(logs)))
    fitted = with_factors(target, moved, logs)
    values = {spelled(key): (value_of(target, key), value_of(fitted, key)) for (key,) in moved}
    return Calibration(fitted, {key: pair for key, pair in values.items() if pair[0] != pair[1]}, len(timings), *errors)


def median_error(residuals: Floats) -> float:
    return float(np.median(abs(np.expm1(residuals))))


def with_factors(target: Target, constants: Sequence[Constant], logs: Floats) -> Target:
    return scaled(
        target, {key: float(np.exp(log)) for keys, log in zip(constants, logs, strict=True) for key in keys if log}
    )


def _planned(
    timings: Sequence[Timing], target: Target, tell: Callable[[str], None], progress: Callable[[float], None]
) -> list[tuple[Timing, Planning]]:
    planned, failures = [], []
    for number, timing in enumerate(timings, 1):
        try:
            planned.append((timing, plan_as_timed(timing, target)))
        except Error as error:
            failures.append(f"{timing.place}: {str(error).splitlines()[0]}")
        progress(number / len(timings))
    if len(planned) < LEAST_ROWS:
        cause = f"a fit needs {LEAST_ROWS} different timed rows, and has {len(planned)}"
        raise InputError(f"{cause}; {failures[0]}" if failures else cause)
    if failures:
        tell(f"{len(failures)} of the rows cannot be planned, and are left out. The first is at {failures[0]}")
    return planned


def _fit(
    planned: Sequence[tuple[Timing, Planning]],
    constants: Sequence[Constant],
    progress: Callable[[float], None] = lambda _: None,
) -> Fit:
    responses = []
    for _, planning in planned:
        responses.append(response(planning, constants))
        progress(len(responses) / len(planned))
    measured, pinned = zip(*((timing.time_us, bool(timing.bands)) for timing, _ in planned), strict=True)
    return Fit(Prices(responses, constants), np.array(measured), np.array(pinned), np.zeros(len(constants)))
