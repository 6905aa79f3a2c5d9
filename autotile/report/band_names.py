"""How reports name a band (by its lines in the source, and by what it writes), sizes and long lists."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby

from autotile.ir.plan import Band, Plan
from autotile.targets.schema import DDR

FEW = 8  # names. More than this are counted or folded


def lines_and_writes(plan: Plan, band: Band) -> str:
    """Return text such as "lines 7-12, 20; writes C". A span of lines ends where another band has a line."""
    every_line = sorted({line for other in plan.bands_as_run for line in other.lines})
    runs = [list(run) for inside, run in groupby(every_line, set(band.lines).__contains__) if inside]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    written = [tensor for tensor, flow in band.flows.items() if flow[-1:] == [DDR]]
    parts = {"lines" if len(band.lines) > 1 else "line": spans, "writes": written}
    return "; ".join(f"{word} {listed(names, ', ')}" for word, names in parts.items() if names)


def listed(names: Sequence[str], separator: str) -> str:
    if len(names) <= FEW:
        return separator.join(names)
    return f"{separator.join(names[: FEW - 2])} and {len(names) - FEW + 2:,} more"


def sizes_text(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())
