"""Lowers composite descriptions with AKG, and reads its logs. It runs in AKG's Python 3.9, as a script.

A line of JSON comes in for each job, and one goes out. Each job has a process of its own, since AKG aborts on some.
"""

from __future__ import annotations

import importlib
import json
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_SECONDS = 120
_POLL = 0.02


def _build(job: dict[str, Any]) -> None:
    """In the child, whose folder takes the logs."""
    output = os.open("output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    signal.alarm(_SECONDS)
    if not job["stored"]:  # AKG looks up stitched kernels whatever `use_repo` says
        Path("none.json").write_text("{}")
        os.environ["MS_GRAPH_KERNEL_TILING"] = "none.json"
    description = {**job["description"], "op": "kernel"}
    try:
        importlib.import_module("akg.composite").build(
            json.dumps(description), {**job["attributes"], "dump_poly_dir": "poly"}, use_repo=False
        )
    except Exception as error:
        os.write(output, f"\n{error}\n".encode())


def _stored_peeling(description: dict[str, Any]) -> str:
    module = importlib.import_module("akg.composite.build_module")
    keys = [*module.generate_trait(description), "peeling"]
    return str(module.get_attr_from_dict(keys, module._get_repository("repository.json", description), ""))


def _piece(logs: Path) -> dict[str, Any]:
    scop = (logs / "scop.log").read_text()
    groups = re.findall(r"index=(\d+) axis=(\S+) c1_tiling_size=(\d+) c0_tiling_size=(\d+)", scop)
    # Where no loop is parallel, AKG runs the pass a second time, and logs the groups twice.
    passes = "".join(log.read_text() for log in logs.glob("*_transf*.log"))
    return {
        "groups": [[int(band), axis, int(outer), int(inner)] for band, axis, outer, inner in dict.fromkeys(groups)],
        "schedule": re.sub(r'"\s*\n\s*"', " ", max(logs.glob("*_AnalyzeSchedule.cc")).read_text()),
        "milliseconds": sum(map(float, re.findall(r"TileOuterBand spent (\S+) ms", passes))),
        "searched": (logs / "tiling.log").exists(),
    }


def _tiled(folder: Path) -> bool:
    return any(folder.glob("*/*_AutoPoly.cc"))


def lower(job: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not (child := os.fork()):
            try:
                os.chdir(folder)
                _build(job)
            finally:
                os._exit(0)
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if job["tiles_only"] and _tiled(folder):
                os.kill(child, signal.SIGKILL)
            time.sleep(_POLL)
        allocated = [path.read_text() for path in folder.glob("*/*_StorageRewriteCCE.cc")]
        lines = (folder / "output").read_text(errors="replace").strip().splitlines() or ["no message"]
        # Without the vendor's compiler, a kernel that AKG has lowered to the end fails at reading the binary.
        lowered = _tiled(folder) if job["tiles_only"] else bool(allocated) and "inputfile.is_open()" in lines[-1]
        late = os.WIFSIGNALED(ended[1]) and os.WTERMSIG(ended[1]) == signal.SIGALRM
        cores = [int(n) for text in allocated for n in re.findall(r"thread_extent = (\d+)", text)]
        stitched = job["stored"] and lowered and "buffer_stitch" in job["description"]
        return {
            "error": "" if lowered else f"not done in {_SECONDS} s" if late else lines[-1],
            "pieces": [_piece(log.parent) for log in sorted(folder.glob("*/poly/scop.log"))] if lowered else [],
            "cores": max(cores, default=1) if allocated else None,
            "peeling": _stored_peeling(job["description"]) if stitched else "",
        }


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    importlib.import_module("akg.composite")
    for line in sys.stdin:
        print(json.dumps(lower(json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
