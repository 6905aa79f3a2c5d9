"""AccelForge's mapper with ragged tiles. Runs in AccelForge's own environment."""

from __future__ import annotations

from typing import Any

import accelforge
from accelforge.frontend import arch

from benchmarks.peers.problems import BUFFER, CUBE, GRANULE, OPERAND_BYTES, RESULT_BYTES, Answer, Problem
from benchmarks.peers.worker import Clock, serve


def _memory(name: str, size: float, energy_per_byte: int = 0, **tensors: str) -> Any:
    actions = [{"name": action, "energy": energy_per_byte / 8, "throughput": "inf"} for action in ("read", "write")]
    return arch.Memory(name=name, size=size * 8, tensors=tensors, actions=actions, area=0, leak_power=0)


def _machine(cube: bool) -> Any:
    """Only DDR takes energy, one unit a byte, so the least energy is the least traffic."""
    chip = [_memory("SRAM", BUFFER, keep="All")]
    if cube:
        chip = [
            _memory("L1", CUBE["L1"], keep="A | B"),
            _memory("L0C", CUBE["L0C"], keep="C", no_refetch_from_above="C"),  # C stays until K ends
            _memory("L0A", CUBE["L0A"], keep="A"),
            _memory("L0B", CUBE["L0B"], keep="B"),
        ]
    unit = arch.Compute(name="MAC", actions=[{"name": "compute", "energy": 0, "throughput": 1}], area=0, leak_power=0)
    return arch.Arch(nodes=[_memory("DDR", float("inf"), 1, keep="All"), *chip, unit])


def _workload(problem: Problem) -> Any:
    """On the cube a value is a whole block, which is how every tile comes to be in granules."""
    side = GRANULE if problem.cube else 1
    operand, result = (8 * size * side**2 for size in (OPERAND_BYTES, RESULT_BYTES))
    accesses = [{"name": "A", "projection": ["m", "k"]}, {"name": "B", "projection": ["k", "n"]}]
    return accelforge.Workload(
        iteration_space_shape={loop: f"0 <= {loop} < {getattr(problem, loop) // side}" for loop in "mnk"},
        bits_per_value={"A": operand, "B": operand, "C": result},
        einsums=[
            {"name": "gemm", "tensor_accesses": [*accesses, {"name": "C", "projection": ["m", "n"], "output": True}]}
        ],
    )


def search(problem: Problem, clock: Clock) -> Answer:
    spec = accelforge.Spec(arch=_machine(problem.cube), workload=_workload(problem))
    spec.mapper.explore_imperfect_temporal_loops = True
    # On the cube, lets one tensor's L0 tile lie outside another's L1 tile, as hoisting does.
    spec.mapper.force_memory_hierarchy_order = not problem.cube
    with clock:
        best = spec.map_workload_to_arch(print_progress=False)
    nodes = [node.compact_str() for node in best.mapping().nodes]
    ddr_bytes, mapping = round(best.energy()), " ".join(node for node in nodes if "reserves" not in node)
    return Answer(ddr_bytes, mapping, rounding=ddr_bytes >> 23)  # it counts in float32


if __name__ == "__main__":
    accelforge.set_n_parallel_jobs(1)  # keeps all its work on this process's clock
    serve(search)
