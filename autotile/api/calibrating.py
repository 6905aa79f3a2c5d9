"""The function that fits a target to timings."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from autotile.errors import InputError
from autotile.targets.reader import TargetSource, load_target

if TYPE_CHECKING:
    from autotile.calibration.calibration import Calibration


def calibrate(
    timings: str | os.PathLike[str],
    target: TargetSource = None,
    *,
    on_note: Callable[[str], None] | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> Calibration:
    """Fit a target's costs to timings from a device. The result has the `target`, its `changes` and its errors.

    Args:
        timings: a sweep's CSV with a column `time_us`, or msprof's `op_summary` or `kernel_details` file.
        target: the chip that they were taken on, as `load_target` takes it.
        on_note: is called with each remark, such as one on rows that are left out.
        on_progress: is called with the share of the work that is done.
    """
    from autotile.calibration.calibration import calibrated
    from autotile.calibration.timings import read_timings

    chip, tell = load_target(target), on_note or (lambda _: None)
    rows = read_timings(Path(timings), tell)
    named = {row.target.lower(): row for row in rows if row.target}
    if len(named) > 1 and chip.name.lower() not in named:
        raise InputError(f"its rows are for {', '.join(named)}; give one of those with -t", os.fspath(timings))
    if len(named) > 1:
        rows = [row for row in rows if row.target.lower() == chip.name.lower()]
    elif named and chip.name.lower() not in named:
        tell(f"The rows were planned for {min(named)}, and the base is {chip.name}.")
    return calibrated(rows, chip, tell, on_progress or (lambda _: None))
