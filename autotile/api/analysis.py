"""The functions that search for no tiles: regions, packing and pack."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from autotile.api.request import Request
from autotile.errors import InputError
from autotile.files import read_text
from autotile.frontends.open_builder import OpenBuilder
from autotile.frontends.source import load_kernel
from autotile.ir.isl import within_limits
from autotile.ir.pins import integer
from autotile.options.keywords import takes
from autotile.options.table import PackingOptions, SizeOptions
from autotile.targets.reader import TargetSource, parse_bytes

if TYPE_CHECKING:
    from autotile.alloc.buffer_csv import Buffers


@takes(SizeOptions)
def regions(kernel: object, depth: int = 0, **options: Unpack[SizeOptions]) -> list[dict[str, Any]]:
    """Return, for each nest, each tensor's reads and its writes inside the `depth` outermost loops.

    The sizes of a nest may be left unknown. docs/guides/regions.md describes the fields.
    """
    from autotile.report.regions import tensor_regions

    if integer(depth, "the depth") < 0:
        raise InputError(f"the depth must be at least 0, not {depth}")
    builder, request = OpenBuilder(), Request(kernel, None, options)
    loaded = load_kernel(request.source, request.fixed_sizes, builder)
    if depth > (deepest := max(len(statement.loops) for statement in loaded.statements)):
        raise InputError(f"the depth is {depth}, and loops are nested only {deepest} deep")
    return list(tensor_regions(loaded, depth, builder.isl))


@takes(PackingOptions)
def packing(kernel: object, target: TargetSource = None, **options: Unpack[PackingOptions]) -> list[dict[str, Any]]:
    """Return, for each load from DDR, its padded tile and the packed buffer that its hoist builds. Nothing is searched.

    A size with no value, or one named in `unknown`, stays a name in the shapes. A loop that is not in `fix` stays
    whole, and the default target pads no rows. docs/guides/hoisting.md describes the fields.
    """
    from autotile.report.packing import PLAIN_TARGET, packed_loads

    request = Request(kernel, PLAIN_TARGET if target is None else target, options)
    return packed_loads(request.source, request.target, request.fixed_sizes, request["unknown"] or (), request.space)


@within_limits()
def pack(
    buffers: str | os.PathLike[str] | Iterable[Mapping[str, object]], capacity: int | str, *, effort: float = 1
) -> list[int]:
    """Return an offset for each buffer, in their order, such that none that are live together overlap.

    Args:
        buffers: the path of a CSV, or its rows, as in `{"lower": 0, "upper": 3, "size": 64}`.
            docs/guides/pack.md describes the columns.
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
    """Return the function that places buffers. Bad options are refused now, before standard input is waited for."""
    from autotile.alloc.blocks import Budget
    from autotile.alloc.static import STEPS, fit

    room = integer(parse_bytes(capacity, "the capacity") if isinstance(capacity, str) else capacity, "the capacity")
    if room < 0:
        raise InputError(f"the capacity must be at least 0, not {room}")
    if not isinstance(effort, numbers.Real) or not 0 <= effort <= 1_000_000:
        raise InputError(f"the effort must be a number from 0 to 1000000, not {effort!r}")
    return lambda buffers: fit(buffers, room, Budget(round(float(effort) * STEPS)))
