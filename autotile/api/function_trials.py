"""Holds a tiling function's answers to `verify`, at the ends of the ranges and at sizes that reach each key."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from autotile.check.verification import Check
from autotile.dynamic.function import TilingFunction
from autotile.dynamic.sampling import sample
from autotile.errors import InputError
from autotile.ir.builder import NothingRuns
from autotile.ir.plan import Plan
from autotile.search.planner import Planning

_SAMPLES, _FOR_A_KEY = 400, 2


def trials(
    function: TilingFunction, checks: Callable[[Planning, Plan], list[Check]]
) -> Iterator[tuple[dict[str, int], int, list[Check]]]:
    """Yield each point that is tried, with the key that it gets and its checks."""
    box = [range(max(values.start, 1), values.stop) for values in function.ranges.values()]
    by_key: dict[int, list[tuple[int, ...]]] = {}
    for sizes in sample(box, _SAMPLES):
        by_key.setdefault(function(**dict(zip(function.ranges, sizes, strict=True))).key, []).append(sizes)
    chosen = {sizes for reached in by_key.values() for sizes in reached[:_FOR_A_KEY]}
    for end in (0, -1):  # and with each choice of sizes at 0
        ends = zip(box, function.ranges.values(), strict=True)
        chosen.update(itertools.product(*({values[end], 0} if 0 in given else {values[end]} for values, given in ends)))
    for sizes in sorted(chosen):
        named = dict(zip(function.ranges, sizes, strict=True))
        answer = function(**named)
        if not answer.bands:
            yield named, 0, [_idle(function, named)]
            continue
        try:
            planning, plan = function.planned(**named)
        except InputError as error:
            yield named, answer.key, [Check("plan", (), f"not checked: {error}", ran=False)]
        else:
            yield named, answer.key, checks(planning, plan)


def _idle(function: TilingFunction, sizes: dict[str, int]) -> Check:
    """An answer with no band is right only if the source runs nothing."""
    try:
        statement = function.kernel(sizes).statements[0]
    except NothingRuns:
        return Check("plan", (), "nothing runs")
    except InputError as error:
        return Check("plan", (str(error),))
    return Check("plan", (f"it has no band, and the source writes {statement.write.tensor}",))
