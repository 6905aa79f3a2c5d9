"""Packs each NAME.CAPACITY.csv of a folder, beside largest-first. With --scaling, also large generated files."""

from __future__ import annotations

import argparse
import itertools
import random
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from autotile.alloc.blocks import Block, Budget, peak_live
from autotile.alloc.buffer_csv import read_csv
from autotile.alloc.static import STEPS, fit, height
from autotile.errors import NoRoom
from autotile.files import read_text
from autotile.report.tables import table

_LIVES: dict[str, Callable[[random.Random, int, int], tuple[int, int]]] = {
    "short lives": lambda rng, k, n: (k, k + rng.randint(1, 50)),
    "nested lives": lambda rng, k, n: (k, 2 * n - k),
}


def largest_first(blocks: Sequence[Block]) -> list[int]:
    """The usual heuristic, written plainly."""
    offsets: dict[int, int] = {}
    for k in sorted(range(len(blocks)), key=lambda k: -blocks[k].size):
        offset = 0
        for start, size in sorted((x, blocks[j].size) for j, x in offsets.items() if _together(blocks[j], blocks[k])):
            if start >= offset + blocks[k].size:
                break
            offset = max(offset, start + size)
        offsets[k] = offset
    return [offsets[k] for k in range(len(blocks))]


def _together(one: Block, other: Block) -> bool:
    return one.alloc < other.erase and other.alloc < one.erase


def _packed(text: str, capacity: int) -> tuple[list[Block], list[int], int, float]:
    """The blocks, the lowest offsets found, and the steps and CPU seconds that took, reading included."""
    budget, start = Budget(STEPS), time.process_time()
    buffers = read_csv(text, "buffers").buffers
    try:
        offsets = fit(buffers, capacity, budget)
    except NoRoom as refusal:
        offsets = refusal.offsets or []
    return buffers.blocks, offsets, budget.spent, time.process_time() - start


def _instance(path: Path) -> tuple[bool, list[object]]:
    name, capacity = path.name.split(".")[0], int(path.name.split(".")[1])
    blocks, offsets, steps, seconds = _packed(read_text(path), capacity)
    apart = not any(
        _together(a, b) and x < y + b.size and y < x + a.size
        for (a, x), (b, y) in itertools.combinations(zip(blocks, offsets, strict=True), 2)
    )
    ours, theirs = height(blocks, offsets), height(blocks, largest_first(blocks))
    plain = min(timeit.repeat(lambda: largest_first(blocks), timer=time.process_time, number=1))
    ratios = [f"{value / capacity:.3f}" for value in (peak_live(blocks)[0], theirs, ours)]
    row: list[object] = [
        name,
        len(blocks),
        *ratios,
        steps,
        f"{seconds:.2f}",
        round(seconds / plain),
        "" if apart else "OVERLAP",
    ]
    return apart and ours <= capacity, row


def _scaling() -> Iterator[list[object]]:
    for (kind, room), n in itertools.product(
        [("short lives", 2), ("short lives", 1.02), ("nested lives", 1)], (10_000, 100_000)
    ):
        rng = random.Random(0)
        blocks = [Block(rng.randint(1, 4096), *_LIVES[kind](rng, k, n)) for k in range(n)]
        text = "lower,upper,size\n" + "".join(f"{b.alloc},{b.erase},{b.size}\n" for b in blocks)
        peak = peak_live(blocks)[0]
        _, offsets, steps, seconds = _packed(text, int(peak * room))
        yield [kind, n, room, f"{height(blocks, offsets) / peak:.3f}", steps, f"{seconds:.1f}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="such as benchmarks/challenging of google/minimalloc")
    parser.add_argument("--scaling", action="store_true")
    options = parser.parse_args()
    if not (paths := sorted(options.folder.glob("*.[0-9]*.csv"))):
        parser.error(f"{options.folder} has no file named as NAME.CAPACITY.csv")
    fitted, rows = zip(*map(_instance, paths), strict=True)
    titles = ["", ">buffers", ">peak live", ">largest-first", ">pack", ">steps", ">seconds", ">x largest-first", ""]
    print("\n".join(table(titles, rows)))
    print(f"Heights are over the capacity. {sum(fitted)} of {len(paths)} fit.")
    if options.scaling:
        print("\n".join(table(["", ">buffers", ">capacity/peak", ">height/peak", ">steps", ">seconds"], _scaling())))
    return 0 if all(fitted) else 1


if __name__ == "__main__":
    raise SystemExit(main())
