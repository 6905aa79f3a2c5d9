"""Kernels of the kinds that are hard for isl or for the search, against a cold `autotile tile softmax`.

Each command runs in a process of its own. The target is 30 times that softmax's CPU time, and 300 MB.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from autotile.report.tables import table
from benchmarks.timing import usage_of

MOST_RATIO, MOST_MB = 30, 300
ROUNDS = 3


def _sweep(into: str, source: str, at: str, beside: str) -> str:
    """Thomas's algorithm along j. `at` places a row and a column in the tensors."""
    here, following, first, last = (at.format(i="i", j=j) for j in ("j", "j + 1", 0, "N - 1"))
    return f"""
        for i in range(1, N - 1):
            {into}[{first}] = 1
            P[i, 0] = 0
            Q[i, 0] = {into}[{first}]
            for j in range(1, N - 1):
                P[i, j] = 1 / (P[i, j - 1] + 3)
                Q[i, j] = ({source}[{beside}] + {source}[{here}] - Q[i, j - 1]) / (P[i, j - 1] + 3)
            {into}[{last}] = 1
            for j in range(N - 2, 0, -1):
                {into}[{here}] = P[i, j] * {into}[{following}] + Q[i, j]"""


CONVOLUTION = """
def f(X: f16[2, 64, {d} + 2, {h} + 2, {h} + 2], W: f16[128, 64, 3, 3, 3], Y: f32[2, 128, {d}, {h}, {h}]):
    for n in range(2):
        for f in range(128):
            for d in range({d}):
                for h in range({h}):
                    for w in range({h}):
                        Y[n, f, d, h, w] = 0
                        for c in range(64):
                            for q in range(3):
                                for r in range(3):
                                    for s in range(3):
                                        Y[n, f, d, h, w] += X[n, c, d + q, h + r, w + s] * W[f, c, q, r, s]
"""
KERNELS = {
    "flat permutation": """
B, C, S = 8, 37, 3136
def channels_last(X: f16[B * C * S], Y: f16[B * S * C]):
    for i in range(B * S * C):
        Y[i] = X[i // (S * C) * (C * S) + i % C * S + i // C % S]
""",
    "alternating sweeps": f"""
N = 32
def adi(U: f32[N, N], V: f32[N, N], P: f32[N, N], Q: f32[N, N]):
    for t in range(10):{_sweep("V", "U", "{j}, {i}", "j, i - 1")}{_sweep("U", "V", "{i}, {j}", "i - 1, j")}
""",
    "3-D convolution": CONVOLUTION.format(d=16, h=56),
}


def cold(*arguments: str) -> tuple[float, float]:
    """The least CPU seconds of a few runs, and the most MB."""
    runs = [usage_of([sys.executable, "-m", "autotile", *arguments]) for _ in range(ROUNDS)]
    return min(run.cpu_seconds for run in runs), max(run.megabytes for run in runs)


def main() -> None:
    base, _ = cold("tile", "softmax")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, text in KERNELS.items():
            (path := Path(folder) / "kernel.nest").write_text(text)
            rows += [(name, command, *cold(command, str(path))) for command in ("tile", "explain", "verify")]
    cells = ([name, command, f"{seconds / base:.1f}", f"{peak:.0f}"] for name, command, seconds, peak in rows)
    print("\n".join(table(["kernel", "command", ">ratio", ">MB"], cells)))
    print(f"a cold `tile softmax`: {base * 1e3:.0f} ms of CPU (targets: {MOST_RATIO} times that, and {MOST_MB} MB)")
    sys.exit(any(seconds > MOST_RATIO * base or peak > MOST_MB for *_, seconds, peak in rows))


if __name__ == "__main__":
    main()
