"""The cycles of each shipped kernel's plan, beside those of its scheduled graph. All are modelled."""

from __future__ import annotations

import argparse
import statistics
from collections import Counter, defaultdict

from msgspec import structs

import autotile
from autotile import api
from autotile.emit.explain import table
from autotile.frontends.source import shipped_kernels
from autotile.ir.pins import Pins
from autotile.lower.tile_program import TileProgram
from autotile.lower.unrolling import Unrolled
from autotile.scheduling import EFFORT
from autotile.solve.plans import best_plans

TOLERANCE = 0.15


def as_planned(program: TileProgram, unrolled: Unrolled) -> int:
    """With no scheduler: each pipe takes its operations as listed, and buffers take the plan's copies in turn."""
    free: Counter[object] = Counter()  # when each pipe is
    done: dict[str, int] = {}  # when each operation and tensor is
    used: dict[str, int] = {}  # when each buffer last was
    turns: Counter[object] = Counter()
    places: dict[object, dict[range, str]] = defaultdict(dict)  # by memory, the last buffer at each range
    target = program.target
    for op in unrolled.graph.ops:
        work = unrolled.work.get(op.name)
        held = [(program.bands[work.band].buffers[name], own) for name, own, _ in work.held if own] if work else []
        start = max([free[op.core, op.pipe], *(done.get(name, 0) for name in (*op.inputs, *op.after))])
        for storage, buffer in (pair for pair in held if pair[1] not in used):
            used[buffer] = 0
            core = op.core or "vector0" if storage.memory == target.vector.memory else None
            size, key = storage.bytes // storage.packed, (core, id(storage))
            offset = storage.offset + turns[key] % (storage.copies * storage.packed) * size
            turns[key] += 1
            known = places[core, storage.memory]
            start = max(
                [start, *(used[old] for r, old in known.items() if r.start < offset + size and offset < r.stop)]
            )
            known[range(offset, offset + size)] = buffer
        free[op.core, op.pipe] = end = start + (op.cycles or 0)
        done.update(dict.fromkeys((op.name, *op.outputs), end))
        used.update({buffer: max(end, used.get(buffer, 0)) for _, buffer in held})
    return max(free.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", help="by default, all that are shipped")
    parser.add_argument("-t", "--target", default=None)
    parser.add_argument("--effort", type=int, default=EFFORT, help="of the scheduler")
    options = parser.parse_args()

    rows, ratios = [], []
    for name in options.kernels or shipped_kernels():
        planning = api.planning(name, options.target, None, Pins(), "cycles", "scip", 1)
        plan = best_plans(planning, 1)[0]
        unrolling = api.unrolling(planning, plan)
        unrolled = unrolling.unrolled(0)
        free = autotile.schedule(unrolled.graph, options.target, effort=options.effort)
        fixed = autotile.schedule(structs.replace(unrolled.graph, fixed_order=True), options.target, effort=1)
        figures = free.cycles, as_planned(unrolling.program, unrolled), fixed.cycles
        ratios.append(free.cycles / plan.cycles)
        shares = (f"{cycles / plan.cycles:.2f}" for cycles in figures)
        rows.append([name, len(unrolled.graph.ops), plan.cycles, free.cycles, *shares])
    print(
        "\n".join(table(["kernel", ">ops", ">analytic", ">scheduled", ">ratio", ">as planned", ">fixed order"], rows))
    )
    within = sum(abs(ratio - 1) <= TOLERANCE for ratio in ratios)
    print(f"{within} of {len(ratios)} within {TOLERANCE:.0%}; geometric mean {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
