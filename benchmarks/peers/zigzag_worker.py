"""ZigZag's LOMA search. Runs in ZigZag's own environment."""

from __future__ import annotations

import json
import logging
import sys
from functools import partial
from pathlib import Path
from typing import Any

from zigzag.api import get_hardware_performance_zigzag
from zigzag.mapping.data_movement import DataMoveAttr

from benchmarks.peers.problems import BUFFER, CUBE, GRANULE, OPERAND_BYTES, RESULT_BYTES, Answer, Problem
from benchmarks.peers.worker import Clock, serve

ARRAY = {"D1": "M", "D2": "N", "D3": "K"}
OPERANDS = {"A": "I1", "B": "I2", "C": "O"}
PORT_BYTES = 1024  # a narrow port would shrink the array
DDR_BYTES = 2**36
FORBIDDEN = 2**30  # per byte, so that any mapping that avoids it is cheaper


def _memory(size: int, tensors: str, read: int = 0, write: int = 0) -> dict[str, Any]:
    """`read` and `write` are energies per byte. ZigZag charges them by the port's full width."""
    operands = [OPERANDS[tensor] for tensor in tensors]
    moves = [f"{operand}, {way}" for operand in operands for way in ("fh", "tl")] + ["O, fl", "O, th"] * (
        "C" in tensors
    )
    widths = {"bandwidth_min": 8, "bandwidth_max": 8 * PORT_BYTES}
    return {
        "size": 8 * size,
        "operands": operands,
        "r_cost": read * PORT_BYTES,
        "w_cost": write * PORT_BYTES,
        "area": 0,
        "latency": 1,
        "ports": [{"name": "rw_port_1", "type": "read_write", **widths, "allocation": moves}],
        "served_dimensions": list(ARRAY),
    }


def _memories(cube: bool) -> dict[str, Any]:
    """Innermost first. Only DDR takes energy, one unit a byte, so the least energy is the least traffic."""
    if not cube:
        return {"SRAM": _memory(BUFFER, "ABC"), "DDR": _memory(DDR_BYTES, "ABC", 1, 1)}
    held = {"L0A": "A", "L0B": "B", "L0C": "C", "L1": "AB"}
    chip = {name: _memory(CUBE[name], tensors) for name, tensors in held.items()}
    # ZigZag has no rule that keeps C on chip until K ends, so reading a partial sum back is priced out.
    return chip | {"DDR": _memory(DDR_BYTES, "AB", 1, 1), "DDR_C": _memory(DDR_BYTES, "C", FORBIDDEN, 1)}


def search(lpf_limit: int, problem: Problem, clock: Clock) -> Answer:
    side = GRANULE if problem.cube else 1
    array = {"dimensions": list(ARRAY), "sizes": [side] * len(ARRAY), "unit_energy": 0, "unit_area": 1}
    machine = {"name": "npu", "operational_array": array, "memories": _memories(problem.cube)}
    unrolling = {
        "name": "default",
        "spatial_mapping": {axis: [f"{loop}, {side}"] for axis, loop in ARRAY.items()},
        "memory_operand_links": {"I": OPERANDS["A"], "W": OPERANDS["B"], "O": OPERANDS["C"]},
    }
    operand, result = 8 * OPERAND_BYTES, 8 * RESULT_BYTES
    layer = {
        "id": 0,
        "operator_type": "Gemm",
        "equation": "O[m][n]+=I[m][k]*W[k][n]",
        "loop_dims": ["M", "N", "K"],
        "loop_sizes": [problem.m, problem.n, problem.k],
        "operand_precision": {"I": operand, "W": operand, "O": result, "O_final": result},
        "operand_source": {"I": 0, "W": 0},
    }
    Path("machine.yaml").write_text(json.dumps(machine))  # JSON is YAML
    Path("unrolling.yaml").write_text(json.dumps([unrolling]))
    with clock:
        _, _, found = get_hardware_performance_zigzag(
            [layer],
            "machine.yaml",
            "unrolling.yaml",
            opt="energy",
            lpf_limit=lpf_limit,
            dump_folder="dump",
            loma_show_progress_bar=False,
        )
    best = found[0][1][0][0]
    # Its energy is rounded to the words of a port, so the bytes come from its counts of elements at the last level.
    moved = {
        str(name): levels[-1].get_attribute(DataMoveAttr.DATA_ELEM_MOVE_COUNT).data.values()
        for name, levels in best.mapping.unit_mem_data_movement.items()
    }
    if problem.cube and sum(moved["O"]) > problem.m * problem.n:
        raise ValueError("every mapping that it tried spills partial sums")
    ddr_bytes = OPERAND_BYTES * sum([*moved["I"], *moved["W"]]) + RESULT_BYTES * sum(moved["O"])
    return Answer(round(ddr_bytes), str(best.temporal_mapping.mapping_dic_origin))


if __name__ == "__main__":
    logging.disable(logging.INFO)
    serve(partial(search, int(sys.argv[1])))
