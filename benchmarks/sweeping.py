"""A sweep on one worker and on two, its memory, and a kill halfway; then the memory of many calls in one process.

Linux only. It exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import autotile


def _start(path: Path, points: int, workers: int) -> subprocess.Popen[bytes]:
    sizes = ["-D", f"R=1..{points // 4}", "-D", "C=100,1000,4096,7777"]
    command = [sys.executable, "-m", "autotile", "sweep", "softmax", *sizes, "-j", str(workers), "-o", str(path)]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL)


def _run(path: Path, points: int, workers: int) -> tuple[float, float]:
    """Seconds, and the MB of the largest process at its peak."""
    start = time.perf_counter()
    usage = os.wait4(_start(path, points, workers).pid, 0)[2]
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def _rows(path: Path) -> list[dict[str, str]]:
    return [row | {"seconds": ""} for row in csv.DictReader(path.read_text().splitlines())]


def _resident() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=2000)
    parser.add_argument("--calls", type=int, default=10_000)
    options = parser.parse_args()
    points = options.points
    with tempfile.TemporaryDirectory() as name:
        one, two, few, killed = (Path(name, f"{n}.csv") for n in range(4))
        (slow, _), (fast, memory), (_, base) = _run(one, points, 1), _run(two, points, 2), _run(few, points // 5, 2)
        process = _start(killed, points, 2)
        while process.poll() is None and (not killed.exists() or killed.stat().st_size < one.stat().st_size // 2):
            time.sleep(0.1)
        process.kill()
        process.wait()
        left = len(_rows(killed))
        _run(killed, points, 2)
        same = _rows(killed) == _rows(one) == _rows(two) and left < len(_rows(one)) == points
    print(f"{points:,} points: {slow:.1f} s on one worker, {fast:.1f} s on two: {slow / fast:.2f}x (target 1.7)")
    print(f"largest process: {base:.0f} MB for {points // 5:,} points, {memory:.0f} MB for {points:,}")
    print(f"killed after {left:,} rows and resumed: {'the same rows' if same else 'OTHER ROWS'}", flush=True)

    marks = []
    for call in range(1, options.calls + 1):
        kernel, size = ("scale_tokens", "T") if call % 20 else ("matmul", "M")
        autotile.tile(kernel, sizes={size: call})
        marks += [_resident()] if call in (options.calls // 10, options.calls) else []
    print(
        f"one process: {marks[0]:.0f} MB after {options.calls // 10:,} calls, {marks[1]:.0f} MB after {options.calls:,}"
    )
    sys.exit(int(slow / fast < 1.7 or memory > 1.1 * base or marks[1] > 1.1 * marks[0] or not same))


if __name__ == "__main__":
    main()
