"""The cycles of each shipped kernel's plan, beside those of its scheduled graph. All are modelled."""

from __future__ import annotations

import argparse
import heapq
import statistics
import sys
from collections import Counter, defaultdict

from msgspec import structs

import autotile
from autotile.api import planning as api
from autotile.frontends.source import shipped_kernels
from autotile.graph.scheduling import EFFORT
from autotile.graph.unroll.unrolling import Unrolled
from autotile.lower.tile_program import TileProgram
from autotile.options.keywords import space_of
from autotile.report.explain import table
from autotile.search.plans import best_plans
from autotile.targets.schema import DDR

TOLERANCE = 0.15
SMALLER = {
    "flash_attention": "flash_attention:H=6,S=1024",
    "grouped": "grouped:M=2048,N=1024,K=1024",
    "swiglu_quant": "swiglu_quant:E=12,K=1024,N=1024",
}
MIXED = [
    "matmul_bias_gelu:M=512,N=1024,K=512",
    "matmul_bias_gelu",
    "w4a8:M=128,N=1024,K=1024",
    "w4a8",
    "grouped:M=512,N=512,K=512",
    "grouped:M=2048,N=1024,K=1024",
    "decode",
    "decode:P=8192",
    "flash_attention:H=2,S=512",
    "flash_attention:H=6,S=1024",
    "flash_attention:H=3,S=4096",
]


def _waits(program: TileProgram, unrolled: Unrolled) -> dict[str, set[str]]:
    """What each operation follows, if buffers take the plan's copies in turn."""
    writers: dict[str, str] = {}  # of each tensor
    users: dict[str, list[str]] = {}  # of each buffer
    turns: Counter[object] = Counter()
    places: dict[object, dict[range, str]] = defaultdict(dict)  # by memory, the last buffer at each range
    replaced: dict[str, list[str]] = {}  # the buffers whose place each took
    waits = {}
    for op in unrolled.graph.ops:
        waits[op.name] = {*op.after, *(writers[name] for name in op.inputs if name in writers)}
        writers.update(dict.fromkeys(op.outputs, op.name))
        work = unrolled.work.get(op.name)
        held = [(program.bands[work.band].buffers[name], own) for name, own, _ in work.held if own] if work else []
        for storage, buffer in (pair for pair in held if pair[0].memory != DDR):
            if buffer not in users:
                assert work
                side = work.instructions[0].vector_core
                core = op.core or f"vector{side.const if side else 0}"
                memory = storage.memory, core if storage.memory == program.target.vector.memory else None
                size, key = storage.bytes // storage.packed, (memory, id(storage))
                offset = storage.offset + turns[key] % (storage.copies * storage.packed) * size
                turns[key] += 1
                known = places[memory]
                replaced[buffer] = [old for r, old in known.items() if r.start < offset + size and offset < r.stop]
                known[range(offset, offset + size)] = buffer
            waits[op.name].update(user for old in replaced[buffer] for user in users[old])
            users.setdefault(buffer, []).append(op.name)
        waits[op.name].discard(op.name)
    return waits


def as_planned(program: TileProgram, unrolled: Unrolled) -> int:
    """With no scheduler: each pipe takes its operations as listed, and buffers take the plan's copies in turn."""
    waits = _waits(program, unrolled)
    free: Counter[object] = Counter()  # when each pipe is
    done: dict[str, int] = {}
    for op in unrolled.graph.ops:
        start = max([free[op.core, op.pipe], *(done[name] for name in waits[op.name])])
        free[op.core, op.pipe] = done[op.name] = start + (op.cycles or 0)
    return max(free.values())


def when_ready(program: TileProgram, unrolled: Unrolled) -> int:
    """The same, but an idle pipe takes the first of its operations that is ready. A stage may then run ahead."""
    ops, waits = unrolled.graph.ops, _waits(program, unrolled)
    followers = defaultdict(list)
    ready: dict[object, list[int]] = defaultdict(list)  # a heap for each pipe
    for k, op in enumerate(ops):
        for name in waits[op.name]:
            followers[name].append(k)
        ready[op.core, op.pipe] += [] if waits[op.name] else [k]
    running: dict[object, tuple[int, int]] = {}  # by pipe, the end and the operation
    now = 0
    while running or any(ready.values()):
        for pipe in (pipe for pipe, own in ready.items() if own and pipe not in running):
            running[pipe] = now + (ops[k := heapq.heappop(ready[pipe])].cycles or 0), k
        now, k = running.pop(min(running, key=running.__getitem__))
        for other in followers[ops[k].name]:
            waits[ops[other].name].remove(ops[k].name)
            if not waits[ops[other].name]:
                heapq.heappush(ready[ops[other].core, ops[other].pipe], other)
    return now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", help="each as NAME or NAME:SIZE=N,SIZE=N. By default, all that ship")
    parser.add_argument("-t", "--target", default=None)
    parser.add_argument("--effort", type=int, default=EFFORT, help="of the scheduler")
    parser.add_argument("--mixed", action="store_true", help="pin mixed bands. By default, the kernels that have one")
    options = parser.parse_args()

    rows, ratios = [], []
    for case in options.kernels or (MIXED if options.mixed else [SMALLER.get(n, n) for n in shipped_kernels()]):
        name, _, settings = case.partition(":")
        sizes = {size: int(value) for size, value in (own.split("=") for own in settings.split(",") if own)}
        try:
            planning = api.planning(
                name, options.target, sizes, space_of(mixed=options.mixed or None), "cycles", "auto", 1
            )
            plan = best_plans(planning, 1)[0]
        except autotile.Error as error:
            print(f"{case}: {error}", file=sys.stderr)
            continue
        unrolling = api.unrolling(planning, plan)
        program, unrolled = unrolling.program, unrolling.unrolled(0)
        free = autotile.schedule(unrolled.graph, options.target, effort=options.effort)
        fixed = autotile.schedule(structs.replace(unrolled.graph, fixed_order=True), options.target, effort=1)
        figures = free.cycles, as_planned(program, unrolled), when_ready(program, unrolled), fixed.cycles
        ratios.append(free.cycles / plan.cycles)
        shares = (f"{cycles / plan.cycles:.2f}" for cycles in figures)
        rows.append([case, len(unrolled.graph.ops), plan.cycles, free.cycles, *shares])
    header = ["kernel", ">ops", ">analytic", ">scheduled", ">ratio", ">as planned", ">when ready", ">fixed order"]
    print("\n".join(table(header, rows)))
    within = sum(abs(ratio - 1) <= TOLERANCE for ratio in ratios)
    print(f"{within} of {len(ratios)} within {TOLERANCE:.0%}; geometric mean {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
