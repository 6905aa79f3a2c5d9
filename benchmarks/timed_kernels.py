"""Turns a row of published timings into the kernel, the chip and the pins that were timed."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import autotile
from autotile import te
from benchmarks.composites import composite, op, tensor
from benchmarks.scores import Row, matrix_tiles

DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
# The model leaves out the launch. Runs by CATLASS's tuner carry more fixed cost than profiled ones.
LAUNCH_US, TUNER_LAUNCH_US = 2.3, 9.0
TUNER_GROUPS = ("basic", "opt", "grouped")

# A kernel that only loads computes nothing, so it cannot be written. Its stand-in reads the same tiles into a thin
# result, on a chip where all but the loads is free.
ONLY_LOADS = """
memory.UB.handoff = 0
vector.start = 0
vector.cycles = { unary = [0, 0], binary = [0, 0], row_max = [0, 0] }
cube.start = 0
cube.types.f16.macs = 1e9
path."L1->L0A" = { start = 0, rate = 1e9 }
path."L1->L0B" = { start = 0, rate = 1e9 }
path."L0C->DDR" = { start = 0, rate = 1e9 }
path."UB->DDR" = { start = 0, latency = 0, row = 0, rate = 1e9, off_grid_bytes = 0, off_block_bytes = 0 }
path."DDR->UB".latency = 0  # no load waits for a buffer
"""


class Job(NamedTuple):
    kernel: object
    pins: dict[str, Any]  # what the row states
    structure: dict[str, Any]  # what else is known of the timed kernel
    chip: str = ""


def modelled_us(row: Row, folder: Path, whole_structure: bool = True) -> float:
    """Of the row's tiling, or of the best plan if the row states none."""
    cores = int(row["cores"] or 20)
    device = row["device"] if row["device"] != "A2" else "910B1" if cores in (24, 48) else "910B3"
    job = {"add": _add, "load-gm-ub": _load_to_ub, "load-gm-l1-nd2nz": _load_to_l1}.get(row["kernel"], _gemm)(row)
    (path := folder / "device.toml").write_text(f'base = "ascend{device.lower()}"\n{job.chip}')
    target = autotile.load_target(path)
    pins = job.pins | (job.structure if whole_structure else {})
    plan = autotile.tile(job.kernel, target, cores=cores, **pins)
    launch = TUNER_LAUNCH_US if row["group"].startswith(TUNER_GROUPS) else LAUNCH_US
    return float(plan.cycles / target.clock_mhz + launch)


def _gemm(row: Row) -> Job:
    batch, dtype = [int(row["batch"])] * (row["batch"] != "1"), DTYPES[row["dtype"]]
    m, n, k = (int(row[size]) for size in "MNK")
    left, right = row["layout"][0], row["layout"][1]
    a = tensor("a", [*batch, *((k, m) if left == "C" else (m, k))], dtype, left == "Z")
    b = tensor("b", [*batch, *((n, k) if right == "C" else (k, n))], dtype, right == "Z")
    c = tensor("c", [*batch, m, n], dtype, False)
    kernel = composite([a, b], [op("MatMul", [a, b], c, transpose_a=left == "C", transpose_b=right == "C")])
    if not row["l1_k"]:
        return Job(kernel, {}, {})
    fix = matrix_tiles(row)
    if batch:
        fix["d0"] = (1,)
    if depth := re.search(r"l1_kb=(\d+)", row["notes"]):  # a plan has one depth for both matrices
        fix["k"] = (min(int(depth[1]), fix["k"][0]), fix["k"][1])
    # Rows that state no buffering are of a template that copies one block to L1 and then works on it.
    copies = {"*": 2, "L1": int(row["buffers"] or 1)}
    pins = {"fix": fix, "copies": copies, "split": {"k": 1}, "bypass": "none"}
    return Job(kernel, pins, {"copies": copies | {"L0C": 1}, "hoist": 0})


def _sizes(text: str) -> list[int]:
    return [int(size) for size in text.split("x")]


def _add(row: Row) -> Job:
    shape = (math.prod(_sizes(row["shape"])),)
    x, y = (te.placeholder(shape, DTYPES[row["dtype"]], name) for name in "xy")
    total = te.compute(shape, lambda i: x[i] + y[i], "z")
    return Job(total, {"fix": {"i": int(row["tile"])}, "copies": int(row["buffers"])}, {"in_place": False})


def _load_to_ub(row: Row) -> Job:
    (rows, columns), tile = _sizes(row["shape"]), _sizes(row["tile"])
    x, j = te.placeholder((rows, columns), DTYPES[row["dtype"]], "x"), te.reduce_axis((0, columns), "j")
    tops = te.compute((rows,), lambda i: te.max(x[i, j], axis=j), "tops")  # a sum would need buffers in f32
    fix = dict(zip("ij", tile, strict=True))
    return Job(tops, {"fix": fix, "copies": {"x_local_UB": 1}, "split": "none", "hoist": 0}, {}, ONLY_LOADS)


def _load_to_l1(row: Row) -> Job:
    (rows, columns), (height, width), dtype = _sizes(row["shape"]), _sizes(row["tile"]), DTYPES[row["dtype"]]
    x, j = te.placeholder((rows, columns), dtype, "x"), te.reduce_axis((0, columns), "k")
    w = te.placeholder((16, columns), dtype, "w")
    thin = te.compute((rows, 16), lambda m, n: te.sum(x[m, j] * w[n, j], axis=j), "thin")
    fix = {"m": (height, height), "k": (width, width)}
    return Job(thin, {"fix": fix, "split": "none", "bypass": "none", "hoist": {"x": 0}}, {}, ONLY_LOADS)
