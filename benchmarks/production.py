"""Six production kernels and dense attention: their authors' tilings beside the optimum, and the time to plan them.

    python -m benchmarks.production

Cycles are modelled. docs/figures.md names the sources of the tilings.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any, NamedTuple

import autotile
from autotile.report.tables import table
from benchmarks.timing import fastest

MOST_TIME = 20  # times that of a plain matmul
_ROUNDS = 5


class Case(NamedTuple):
    kernel: str
    pins: dict[str, Any]  # the author's tiling
    given: dict[str, Any] = {}  # noqa: RUF012 - what holds for the optimum too


_CATLASS = {"mixed": True, "hoist": 0, "split": "none"}
_TRITON = {"copies": 2, "mixed": True, "hoist": 0}
CASES = {
    "kv_cache": Case(
        "kv_cache",
        {
            "fix": {"b": 1, "s": 8},
            "copies": {"*": 2, "G_local_UB": 1},
            "scratch": {"UB": "10240*s + 2048"},
            "queues": "X,Cos,Sin,V,G",
            "reuse": False,
        },
        {"target": "ascend950"},
    ),
    "rope_slice": Case("rope_slice", {"fix": {"t": 1, "p": 32}, "copies": 1}),
    "w4a8": Case("w4a8", {"fix": {"m": (128, 128), "n": (256, 256), "k": (512, 128, 96)}, "copies": 2, **_CATLASS}),
    "grouped": Case(
        "grouped",
        {"fix": {"m": (128, 128, 32), "n": (256, 256, 256), "k": (256, 64)}, "copies": {"*": 2, "L0B": 4}, **_CATLASS},
    ),
    "swiglu_quant": Case(
        "swiglu_quant",
        {
            "fix": {"t": 16, "0.n": 256, "1.n": 256, "k": 512, "2.n": 128, "3.n": 512, "4.n": 512},
            "cut": "S2,S5,S0,S9",
            "divide": "n,k",
            "copies": 2,
            "hoist": 0,
            "split": "none",
            "mixed": False,
        },
    ),
    "decode": Case("decode", {"fix": {"h": 16, "j": 16, "d@L0": 512}, "split": {"j": 4}, "cut": "S9", **_TRITON}),
    "flash_attention": Case("flash_attention", {"fix": {"i": 128, "j": 128}, **_TRITON}, {"cores": 20}),
    "flash_attention, S=1024": Case(
        "flash_attention", {"fix": {"i": 64, "j": 128}, **_TRITON}, {"cores": 20, "sizes": {"S": 1024}}
    ),
}


def main() -> int:
    rows, slowest = [], 0.0
    for name, (kernel, pins, given) in CASES.items():
        theirs, ours = autotile.tile(kernel, **given, **pins), autotile.tile(kernel, **given)
        seconds, plain = fastest([partial(autotile.tile, kernel, **given), partial(autotile.tile, "matmul")], _ROUNDS)
        ratio = seconds / plain
        slowest = max(slowest, ratio)
        rows.append([name, theirs.cycles, ours.cycles, f"{theirs.cycles / ours.cycles:.2f}", f"{ratio:.1f}"])
    print("\n".join(table(["kernel", ">author's", ">optimum", ">ratio", ">time over matmul's"], rows)))

    rows = []
    for target in ("ascend910b", "ascend950"):
        for label, mixed in (("one band", None), ("--mixed off", False)):
            plan = autotile.tile("flash_attention", target, mixed=mixed)
            figures = (plan.cycles, plan.ddr_bytes, plan.ddr_bytes - plan.ring_bytes, plan.workspace_bytes)
            rows.append([target, label, len(plan.bands), *figures])
    print("\n".join(table(["target", "plan", ">bands", ">cycles", ">DDR bytes", ">not in rings", ">workspace"], rows)))
    return int(slowest > MOST_TIME)


if __name__ == "__main__":
    sys.exit(main())
