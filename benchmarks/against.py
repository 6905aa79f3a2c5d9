"""Planning time beside an earlier commit's. Each plan is the first of its kernel in a fresh process."""

from __future__ import annotations

import argparse
import io
import json
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from autotile.report.tables import table
from benchmarks.tiling_functions import RANGES

_ROOT = Path(__file__).parents[1]
SHIPPED, SIZES, FUNCTION, FILES = 2, 4, 5, 5  # the speed-ups that are the targets beside 24f2425

# It uses only what every release has. The first call pays for the imports, which is why it is not timed.
_WORKER = """
import json, sys, time
folder, kernel, sizes, ranges = json.loads(sys.argv[1])
sys.path.insert(0, folder)
import autotile
assert autotile.__file__.startswith(folder)
autotile.tile("stencil" if kernel.endswith("transpose.nest") else "transpose", "ascend910")
wall, cpu = time.perf_counter(), time.process_time()
if ranges:
    function = autotile.tiling_function(kernel, sizes={name: (0, end) for name, end in ranges.items()})
else:
    plans = [autotile.tile(kernel, sizes=each) for each in sizes]
wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
plans = [function.plan(**each) for each in sizes] if ranges else plans
print(json.dumps([wall, cpu, sum(plan.cycles for plan in plans)]))
"""


class Job(NamedTuple):
    name: str
    kernel: Path
    target: int | None  # of its speed-up. The shipped kernels have one together
    sizes: Sequence[dict[str, int]] = ({},)
    ranges: dict[str, int] | None = None  # the greatest sizes of a tiling function, which is emitted instead


class Timing(NamedTuple):
    wall: float
    cpu: float
    cycles: int


def unpack(commit: str, folder: Path) -> None:
    done = subprocess.run(["git", "archive", commit], cwd=_ROOT, capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode(errors="replace").strip())
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")


def jobs(earlier: Path, files: list[Path]) -> Iterator[Job]:
    """Both sides plan the earlier commit's kernels."""
    yield from (Job(path.stem, path, None) for path in sorted(earlier.glob("schedules/*.nest")))
    matmul = earlier / "schedules" / "matmul.nest"
    sizes = [{"M": 96 + 131 * n, "N": 512 + 64 * (7 * n % 60), "K": 4096 - 48 * n} for n in range(60)]
    yield Job("matmul at 60 sizes", matmul, SIZES, sizes)
    yield Job("matmul's tiling function", matmul, FUNCTION, sizes, RANGES["matmul"])
    yield from (Job(path.stem, path.resolve(), FILES) for path in files)


def timed(folder: Path, job: Job) -> Timing | None:
    """Return None if that side refuses the kernel."""
    request = json.dumps([str(folder), str(job.kernel), job.sizes, job.ranges])
    done = subprocess.run([sys.executable, "-c", _WORKER, request], capture_output=True, text=True)
    if done.returncode:
        print(f"{job.name}: {done.stderr.strip().splitlines()[-1]}", file=sys.stderr)
        return None
    return Timing(*json.loads(done.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="any name that git knows")
    parser.add_argument("files", nargs="*", type=Path, help="more kernels to plan")
    parser.add_argument("--rounds", type=int, default=3, help="the least time counts")
    parser.add_argument("--targets", action="store_true", help="fail below the speed-ups that are asked beside 24f2425")
    options = parser.parse_args()

    rows, gains, missed = [], [], []
    with tempfile.TemporaryDirectory() as name:
        unpack(options.commit, earlier := Path(name))
        subprocess.run([sys.executable, "-m", "compileall", "-q", earlier / "autotile", _ROOT / "autotile"], check=True)
        for job in jobs(earlier, options.files):
            turns = [timed(folder, job) for _ in range(options.rounds) for folder in (earlier, _ROOT)]
            if all(turns):
                then, now = (min(filter(None, turns[side::2])) for side in (0, 1))
                times = (f"{1e3 * seconds:,.0f}" for seconds in (then.wall, now.wall, then.cpu, now.cpu))
                rows.append([job.name, *times, f"{then.wall / now.wall:.2f}", f"{now.cycles / then.cycles:.2f}"])
                if job.target is None:
                    gains.append(then.wall / now.wall)
                elif then.wall < job.target * now.wall:
                    missed.append(f"{job.name}: the target is {job.target}")
    headings = ["kernel", ">ms then", ">ms now", ">CPU then", ">CPU now", ">speed-up", ">modelled cycles, now / then"]
    print("\n".join(table(headings, rows)))
    print(f"{len(gains)} shipped kernels: {(gain := statistics.geometric_mean(gains)):.2f} times as fast")
    missed += [f"shipped kernels: the target is {SHIPPED}"] * (gain < SHIPPED)
    if options.targets and missed:
        raise SystemExit("\n".join(missed))


if __name__ == "__main__":
    main()
