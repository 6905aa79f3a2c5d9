"""`autotile blocks` on other people's kernels, beside their authors' blocks and beside bisection with the compiler.

RECORDS has a JSON object on each line, with `repo`, `path`, `function`, `args`, `blocks`, `author`, `grid` and
`derived`. A tensor is {"dtype": "f16", "shape": [...]}. FOLDER has a checkout of each repository, by its last name.
It exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import autotile
from autotile.api.blocks import launch_of
from autotile.blocking.boxes import at
from autotile.blocking.candidates import granule_of
from autotile.blocking.confirming import faults
from autotile.blocking.roles import Meaning
from autotile.blocking.search import Config, Search
from autotile.report.tables import table

COMPILES, LARGEST, TIME = 0.9, 0.8, 0.1
_BEYOND_ANY = 1 << 16


class Row(NamedTuple):
    name: str
    compiles: bool
    confirmed: bool
    seconds: float
    cycles: float | None  # over those of the author's blocks, if they compile
    authors_compile: bool
    largest: float | None = None  # over the compiler's
    bisection: float | None = None  # seconds


def largest(fits: Callable[[int], bool], granule: int) -> int:
    """Bisect to within a granule, or a twenty-fifth."""
    low, high = granule, _BEYOND_ANY
    while high - low > max(granule, low // 25):
        middle = max(math.isqrt(low * high) // granule * granule, low + granule)
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def measure(record: dict[str, Any], folder: Path, target: autotile.Target) -> Row:
    kernel = f"{folder / record['repo'].rpartition('/')[2] / record['path']}:{record['function']}"
    given = {name: value for name, value in record["args"].items() if name not in record["derived"]}
    given = {n: f"{v['dtype']}{v['shape']}" if isinstance(v, dict) else repr(v) for n, v in given.items()}
    options: Any = {"arg": given | record["author"], "choose": record["blocks"], "grid": record["grid"]}
    options["derive"] = record["derived"]
    start = time.perf_counter()
    first = autotile.blocks(kernel, target, **options)[0]
    seconds, launch, chip = time.perf_counter() - start, launch_of(kernel, options), target.soc_version
    search = Search(meaning := Meaning(launch), target)
    form = search.form(meaning.variant(first.blocks) or meaning.traced)
    doubled, name = form.settings[-1], launch.blocks[0]
    ours, theirs = faults(launch, [first, Config(record["author"], doubled, 0)], chip)
    try:
        confirmed = bool(autotile.blocks(kernel, target, **options, check=True, top=1))
    except autotile.CheckFailed:
        confirmed = False
    authors = None if theirs else search.priced(record["author"], doubled)
    row = Row(record["function"], not ours, confirmed, seconds, authors and first.cycles / authors.cycles, not theirs)

    def allowed(value: int) -> bool:
        return bool(form.memories[doubled].use(at(form.trace, first.blocks | {name: value}, 0)) <= 1)

    def timed(configs: list[Config]) -> tuple[bool, float]:
        start = time.perf_counter()
        return not any(faults(launch, configs, chip)), time.perf_counter() - start

    if meaning.roles[name].kind == "kept" or allowed(_BEYOND_ANY):
        return row
    start_up, steps = min(timed([])[1] for _ in range(2)), list[float]()

    def compiles(value: int) -> bool:
        fits, seconds = timed([Config(first.blocks | {name: value}, doubled, 0)])
        steps.append(seconds - start_up)  # one process could do all steps
        return fits

    granule = granule_of(form.body, name)
    return row._replace(largest=largest(allowed, granule) / largest(compiles, granule), bisection=sum(steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, metavar="RECORDS")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    options, target = parser.parse_args(), autotile.load_target(None)
    rows = [measure(json.loads(line), options.folder, target) for line in options.records.read_text().splitlines()]

    def shown(value: object) -> str:
        return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)

    headings = ["kernel", "compiles", "with --check", ">s", ">cycles / author's", "author's compile"]
    print("\n".join(table([*headings, ">largest / compiler's", ">bisection s"], (list(map(shown, r)) for r in rows))))
    share, sizes = statistics.mean(row.compiles for row in rows), [row.largest for row in rows if row.largest]
    times = statistics.median(row.seconds / row.bisection for row in rows if row.bisection)
    cycles = [row.cycles for row in rows if row.cycles]
    print(f"{sum(row.compiles for row in rows)} of {len(rows)} first choices compile with their buffering")
    print(f"largest over the compiler's: median {statistics.median(sizes):.2f}, {min(sizes):.2f} to {max(sizes):.2f}")
    print(f"time over bisection: median {times:.3f}")
    print(
        f"modelled cycles over the author's, on {len(cycles)}: geometric mean {statistics.geometric_mean(cycles):.2f}"
    )
    if share < COMPILES or statistics.median(sizes) < LARGEST or times > TIME:
        raise SystemExit("a target is missed")


if __name__ == "__main__":
    main()
