"""How planning grows with extents and statements, and what a cold start costs. Exits 1 if a target is missed."""

from __future__ import annotations

import compileall
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import autotile
from autotile import te
from autotile.report.tables import table
from benchmarks.timing import fastest, usage_of

EXTENTS = {
    "matmul": [dict.fromkeys("MNK", n) for n in (400, 1024, 4096)],
    "batch_matmul_cast": [{"B": 24, "M": 512, "N": 512, "K": 64}],
    "load_cast_store": [{"S0": 64, "S1": 512, "S2": 1000}],
    "softmax": [{"R": 4096, "C": 400}],
    "transpose": [{"M": 4096, "N": 4096}],
    "stencil": [{"H": 2048, "W": 2048}],
    "conv2d": [{"N": 8, "H": 28, "W": 28, "C": 64, "O": 64}],
}

Row = tuple[str, float, float, float]  # what, before, after, the most that after / before may be


def nest_chain(folder: Path, count: int, separate: bool) -> Path:
    """Each statement reads the one before. They share one nest, or have one each."""
    loops = "    for i in range(1024):\n        for j in range(1024):\n"
    names = ["X", *(f"t{k}" for k in range(count - 1)), "Y"]
    text = "def chain(X: f32[1024, 1024], Y: f32[1024, 1024]):\n"
    text += "".join(f"    {name}: f32[1024, 1024]\n" for name in names[1:-1])
    for k in range(count):
        text += (
            loops * (separate or not k) + f"            {names[k + 1]}[i, j] = {names[k]}[i, j] * {k + 2} + X[i, j]\n"
        )
    path = folder / f"chain_{count}_{separate}.nest"
    path.write_text(text)
    return path


def softmax_chain(count: int) -> te.Tensor:
    """Reductions and broadcasts in turn: three statements a stage."""

    def stage(x: te.Tensor) -> te.Tensor:
        k = te.reduce_axis((0, 512))
        total = te.compute((1024,), lambda i: te.sum(x[i, k], axis=k))
        share: te.Tensor = te.compute((1024, 512), lambda i, j: te.exp(x[i, j]) / total[i])
        return share

    x = te.placeholder((1024, 512))
    for _ in range(count // 3):
        x = stage(x)
    return x


def growth(folder: Path) -> Iterator[Row]:
    for kernel, cases in EXTENTS.items():
        for sizes in cases:
            calls = [partial(autotile.tile, kernel, sizes={k: n * f for k, n in sizes.items()}) for f in (1, 10)]
            before, after = fastest(calls, 5)
            yield f"{kernel} {'x'.join(map(str, sizes.values()))}, extents x10", before, after, 3
    chains: dict[str, Callable[[int], object]] = {
        "one nest": partial(nest_chain, folder, separate=False),
        "a nest each": partial(nest_chain, folder, separate=True),
        "reductions": softmax_chain,
    }
    for name, chain in chains.items():
        for count in (30, 300):
            before, after = fastest([partial(autotile.tile, chain(n)) for n in (count, 10 * count)], 3)
            yield f"{count} statements, {name}, x10", before, after, 15


def run(command: list[str], peaks: list[float]) -> None:
    peaks.append(usage_of(command).megabytes)


def cold_starts(peaks: list[float]) -> Iterator[Row]:
    compileall.compile_dir(Path(autotile.__file__).parent, quiet=1)  # as pip has done for the bare import
    bare = partial(run, [sys.executable, "-c", "import islpy, pyscipopt"], [])
    for arguments in ("matmul_cast", "matmul -D M=4096 -D N=4096 -D K=4096", "softmax"):
        command = [sys.executable, "-m", "autotile", "tile", *arguments.split()]
        before, after = fastest([bare, partial(run, command, peaks)], 9)
        yield f"cold `tile {arguments}` over a bare import", before, after, 2


def main() -> None:
    peaks: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        rows = [*cold_starts(peaks), *growth(Path(folder))]  # cold first: a child's peak starts at its parent's
    cells = ([what, f"{a * 1e3:.0f}", f"{b * 1e3:.0f}", f"{b / a:.2f}", str(most)] for what, a, b, most in rows)
    print("\n".join(table(["", ">base ms", ">ms", ">ratio", ">target"], cells)))
    print(f"peak memory of a cold run: {max(peaks):.0f} MB (target 150)")
    sys.exit(max(peaks) >= 150 or any(after > most * before for _, before, after, most in rows))


if __name__ == "__main__":
    main()
