"""The tiles, cycles and offsets of known kernels, a line each. `python -m tests.pinned.answers` writes them anew.

Do that only for a change that is meant to move plans, and read the difference.
"""

import csv
import json
from pathlib import Path

import autotile
from autotile.frontends.source import shipped_kernels

HERE = Path(__file__).parent
TARGETS = ("ascend910", "ascend910b", "ascend950")


def answer(kernel, target):
    try:
        plan = autotile.tile(kernel, target)
    except autotile.Error as error:
        return type(error).__name__
    bands = [{"tiles": band.tiles, "offsets": [b.offset for b in band.on_chip]} for band in plan.bands_as_run]
    return {"cycles": plan.cycles, "bands": bands}


def pinned(name):
    return json.loads((HERE / f"{name}.json").read_text())


def akg_files(folder):
    with open(folder / "MANIFEST.tsv", newline="") as manifest:
        return {row["file"]: folder / row["file"] for row in csv.DictReader(manifest, delimiter="\t")}


def pin(name, kernels):
    found = ((f"{key} {target}", answer(kernel, target)) for key, kernel in kernels.items() for target in TARGETS)
    lines = (f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in found)
    (HERE / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    pin("shipped", {name: name for name in shipped_kernels()})
    pin("akg", akg_files(HERE.parents[2] / "shared" / "data" / "akg"))
