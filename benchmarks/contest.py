"""The contest's graphs against the best known figures, as given and with shuffled ids. Exits 1 if one is missed.

python -m benchmarks.contest FOLDER [--scorer SCRIPT] [--effort N]
"""

from __future__ import annotations

import argparse
import gzip
import json
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import autotile
from autotile.graph.readers.source import load_graph
from autotile.graph.schedule import Schedule
from autotile.graph.scheduling import EFFORT
from autotile.graph.writers.contest import contest_files
from autotile.report.tables import table
from benchmarks.timing import fastest

GOALS = ("traffic", "cycles", "memory")
MOST_SHUFFLED = 1.15
MOST_EFFORT = 60
# By goal. docs/figures.md gives the sources.
PUBLISHED = {
    "Matmul_Case0": (28800, 160005, 9216),
    "Matmul_Case1": (430208, 1669574, 34816),
    "FlashAttention_Case0": (3584, 36344, 7178),
    "FlashAttention_Case1": (32512, 152364, 14362),
    "Conv_Case0": (57408, 515634, 39010),
}
PROTOTYPE = {
    "Matmul_Case0": (12416, 98332, 9216),
    "Matmul_Case1": (230400, 1073249, 34816),
    "FlashAttention_Case0": (3588, 44327, 6286),
    "FlashAttention_Case1": (32812, 197204, 12446),
    "Conv_Case0": (44928, 436520, 6912),
}


def shuffled(data: dict[str, Any], seed: int) -> dict[str, Any]:
    """The same graph with other node and buffer ids, and every list in another order."""
    rng = random.Random(seed)
    buffers = sorted({node["BufId"] for node in data["Nodes"] if "BufId" in node})
    node_ids = rng.sample(range(len(data["Nodes"])), len(data["Nodes"]))
    buffer_ids = dict(zip(buffers, rng.sample(buffers, len(buffers)), strict=True))
    nodes = [node | {"Id": node_ids[node["Id"]]} for node in data["Nodes"]]
    for node in nodes:
        if "BufId" in node:
            node["BufId"] = buffer_ids[node["BufId"]]
        else:
            node["Bufs"] = sorted(buffer_ids[b] for b in node["Bufs"])
    edges = sorted([node_ids[a], node_ids[b]] for a, b in data["Edges"])
    return {"Nodes": sorted(nodes, key=lambda node: node["Id"]), "Edges": edges}


def figure(data: dict[str, Any], result: Schedule, scorer: Path | None) -> int:
    """The goal's figure: by the scorer if there is one, and otherwise as the schedule's checker has confirmed it."""
    if scorer is None:
        return {"traffic": result.spill_bytes, "cycles": result.cycles, "memory": result.peak_bytes}[result.goal]
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (contest_files(load_graph(data), result) | {"graph.json": json.dumps(data)}).items():
            Path(folder, name).write_text(text)
        files = [f"graph_{part}.txt" for part in ("schedule", "memory", "spill")]
        arguments = [files[0], "--l0-limit", "1"] if result.goal == "memory" else files
        command = [sys.executable, str(scorer.resolve()), "graph.json", *arguments]
        score = json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout)
    if not score["valid"]:
        raise SystemExit(f"the scorer refuses a schedule: {score['error']}")
    return int(score["peak_residency" if result.goal == "memory" else result.goal])


def measured(data: dict[str, Any], goal: str, effort: int) -> tuple[Schedule, float]:
    results = []
    (seconds,) = fastest([lambda: results.append(autotile.schedule(data, goal=goal, effort=effort))], 1)
    return results[0], seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds Matmul_Case0.json.gz and the others")
    parser.add_argument("--scorer", type=Path, help="a script that takes GRAPH SCHEDULE [MEMORY SPILL]")
    parser.add_argument("--effort", type=int, default=EFFORT)
    options = parser.parse_args()
    autotile.schedule(next(options.folder.glob("*.json.gz")), effort=2)  # compiles
    rows, missed = [], False
    for name in PUBLISHED:
        data = json.loads(gzip.decompress((options.folder / f"{name}.json.gz").read_bytes()))
        mixed = shuffled(data, 0)
        for goal, published, prototype in zip(GOALS, PUBLISHED[name], PROTOTYPE[name], strict=True):
            quick, base = min(map(partial(measured, data, goal), (1, 1)), key=lambda run: run[1])
            result, seconds = measured(data, goal, options.effort)
            low, ours = (figure(data, each, options.scorer) for each in (quick, result))
            other = figure(mixed, measured(mixed, goal, options.effort)[0], options.scorer)
            best = min(published, prototype)
            missed |= ours > best or other > MOST_SHUFFLED * best or seconds > MOST_EFFORT * base
            figures = published, prototype, low, ours, other, result.lower_bound
            rows.append([name, goal, *map(str, figures), f"{seconds:.0f}", f"{seconds / base:.0f}"])
    heads = ["", "", ">published", ">prototype", ">effort 1", ">default", ">shuffled", ">bound", ">s", ">x effort 1"]
    print("\n".join(table(heads, rows)))
    return missed


if __name__ == "__main__":
    raise SystemExit(main())
