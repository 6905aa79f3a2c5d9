"""autotile under the rules that the peers are given."""

from __future__ import annotations

from pathlib import Path

import autotile
from benchmarks.peers.problems import BUFFER, CUBE, Answer, Problem
from benchmarks.peers.worker import Clock, PeerError


def search(folder: Path, problem: Problem, clock: Clock) -> Answer:
    base, memories = ("ascend910b", CUBE) if problem.cube else ("scratchpad", {"SRAM": BUFFER})
    target = folder / "machine.toml"
    target.write_text("\n".join([f'base = "{base}"', *(f"memory.{m}.bytes = {size}" for m, size in memories.items())]))
    sizes = {"M": problem.m, "N": problem.n, "K": problem.k}
    with clock:
        plan = autotile.tile("matmul", target, sizes=sizes, goal="traffic", cores=1, copies=1, bypass="none")
    if not plan.ddr_exact:
        raise PeerError("its plan only bounds the traffic")
    band = plan.bands[0]
    tiles = (f"{loop}={','.join(map(str, band.tiles[loop]))}" for loop in band.order)
    hoisted = (f"{buffer.name} hoisted {buffer.hoist}" for buffer in band.buffers if buffer.hoist)
    return Answer(plan.ddr_bytes, " ".join([*tiles, *hoisted, f"({plan.status})"]))
