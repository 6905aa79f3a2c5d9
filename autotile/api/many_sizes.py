"""The functions for more than one size: constant tiles for a list, and a tiling function for ranges."""

from __future__ import annotations

import operator
from functools import reduce
from typing import TYPE_CHECKING, Any, Unpack

from autotile.api.request import Request
from autotile.ir.promises import relied_on
from autotile.options.keywords import takes
from autotile.options.table import SearchOptions
from autotile.targets.reader import TargetSource

if TYPE_CHECKING:
    from autotile.dynamic.function import TilingFunction


@takes(SearchOptions)
def common_tiles(kernel: object, target: TargetSource = None, **options: Unpack[SearchOptions]) -> dict[str, Any]:
    """Return the constant tiles that fit several sizes at the least summed relative cost, with each size's regret.

    The arguments are those of `tile`, but a size may be a list, as in `sizes={"T": [1, 16, 2048]}`.
    """
    return tiles_for_sizes(Request(kernel, target, options))


def tiles_for_sizes(request: Request) -> dict[str, Any]:
    from autotile.dynamic.common_tiles import common_fields, common_tiles

    kernels = request.kernels()
    common = common_tiles(kernels, request.target, request.space, request.solver, request.goal)
    promises = reduce(operator.or_, (relied_on(planning.analysis.kernel) for planning in common.plans))
    notes = request.notes_at_sizes(kernels, request.space)
    more = {"distinct": list(promises.distinct), "finite": list(promises.finite), "notes": notes}
    return common_fields(common) | {name: entries for name, entries in more.items() if entries}


@takes(SearchOptions)
def tiling_function(kernel: object, target: TargetSource = None, **options: Unpack[SearchOptions]) -> TilingFunction:
    """Return a function that tiles a loop nest at any sizes within ranges, with no solver. Making it takes seconds.

    The arguments are those of `tile`, but at least one size is a range: `(0, 65536)` with both ends, or a `range`.

    Raises:
        InputError: the kernel, the target or an option is wrong, or no one schedule serves the ranges.
        Infeasible: at some size nothing fits.
    """
    request = Request(kernel, target, options)
    request.sizes = {name: tuple(size) if isinstance(size, list) else size for name, size in request.sizes.items()}
    return request.function()
