"""Kernels as graphs, and a scheduler that takes any order which a graph allows."""

import random
from collections import defaultdict

import numpy as np

from autotile import Infeasible, InputError
from autotile.api import planning as api
from autotile.frontends.nest.reader import read_nest
from autotile.frontends.source import load_kernel
from autotile.graph.readers.source import load_graph
from autotile.graph.schedule import Issued, Schedule, Stay
from autotile.graph.simulator import scheduled_run
from autotile.options.keywords import space_of
from autotile.pipeline import lower
from autotile.search.plans import best_plans
from tests.random_nests import random_nest

ROOMY = 1 << 21
SMALL = {  # where sizes depend on each other, or the rule below would be slow or leave the cube idle
    "matmul_mx": {"M": 37, "N": 55, "K": 160},
    "top_k": {"T": 9, "E": 40, "K": 3},
    "paged_attention": {"B": 3, "H": 20, "D": 32, "PAGES": 9, "PAGE": 32, "MOST": 3},
    "decode": {"B": 2, "H": 20, "P": 70, "DK": 48, "DV": 32},
    "flash_attention": {"B": 1, "H": 2, "S": 70, "D": 32},
    "kv_cache": {"B": 2, "S": 5, "L": 7},
    "rope_slice": {"T": 37, "W": 55, "R": 16},
    "w4a8": {"M": 100, "N": 320, "K": 512},
}


def small_sizes(name):
    if name in SMALL:
        return SMALL[name]
    sizes = load_kernel(name, {}).sizes
    return {size: 3 + 2 * (k % 3) if len(sizes) > 3 else 37 + 18 * k for k, size in enumerate(sizes)}


class Planned:
    def __init__(self, kernel, target=None, sizes=None, goal="cycles", **pins):
        self.planning = api.planning(kernel, target, sizes, space_of(**pins), goal, "auto", 1)
        self.target, self.plan = target, best_plans(self.planning, 1)[0]
        self.lowered = lower(self.planning, self.plan)
        self.program = self.lowered.program

    def groups(self, capacities=None, fixed_order=False):
        unrolling = api.unrolling(self.planning, self.plan, capacities, fixed_order)
        return [unrolling.unrolled(group) for group in range(unrolling.groups)]

    def least_capacities(self):
        """For the memories that can spill, what the largest operation needs above the reserved ranges."""
        target, least = self.lowered.target, defaultdict(int)
        for graph in (group.graph for group in self.groups()):
            tensors = {tensor.name: tensor for tensor in graph.tensors}
            for op in graph.ops:
                needs = defaultdict(int)
                for name in {tensors[name].buffer for name in op.inputs + op.outputs}:
                    needs[tensors[name].memory] += tensors[name].bytes
                least.update({memory: max(least[memory], need) for memory, need in needs.items()})
        spillable = least.keys() & {target.vector.memory, "L1"}
        return {name: least[name] + target.memory[name].free[-1].start for name in spillable}

    def faults(self, groups):
        """Of the simulator alone."""
        with np.errstate(all="ignore"):
            return list(scheduled_run(self.lowered, groups).faults())

    def faults_in_any_order(self, seed=0):
        rng, groups = random.Random(seed), self.groups(dict.fromkeys(self.lowered.target.memory, ROOMY))
        return self.faults([(group, any_schedule(load_graph(group.graph), rng)) for group in groups])


def predecessors(graph):
    buffer = {tensor.name: tensor.buffer for tensor in graph.tensors}
    writers, readers = defaultdict(set), defaultdict(set)
    for op in graph.ops:
        for names, users in ((op.outputs, writers), (op.inputs, readers)):
            for name in names:
                users[name].add(op.name)
    found = {}
    for op in graph.ops:
        replaced = [name for name in op.inputs if buffer[name] in map(buffer.get, op.outputs)]
        found[op.name] = set(op.after).union(*map(writers.get, writers.keys() & op.inputs), *map(readers.get, replaced))
        found[op.name].discard(op.name)
    return found


def any_schedule(graph, rng):
    """A random order, which leans to the last that is ready. A buffer takes the place of one of its size that left."""
    waiting, successors = predecessors(graph), defaultdict(list)
    for op in graph.ops:
        for name in waiting[op.name]:
            successors[name].append(op)
    ready, order = [op for op in graph.ops if not waiting[op.name]], []
    while ready:
        order.append(ready.pop(rng.choice([-1, rng.randrange(len(ready))])))
        for op in successors[order[-1].name]:
            waiting[op.name].remove(order[-1].name)
            ready += [] if waiting[op.name] else [op]
    assert len(order) == len(graph.ops)

    tensors, uses = {tensor.name: tensor for tensor in graph.tensors}, defaultdict(list)
    for index, op in enumerate(order):
        for name in (name for name in op.inputs + op.outputs if tensors[name].memory != "DDR"):
            uses[tensors[name].buffer].append(index)
    stays, places, tops = [], defaultdict(dict), defaultdict(int)
    for name, (first, *rest) in uses.items():
        memory, size, last = tensors[name].memory, tensors[name].bytes, max([first, *rest])
        offset = next((at for at, end in places[memory, size].items() if end < first), tops[memory])
        places[memory, size][offset], tops[memory] = last, max(tops[memory], offset + -(-size // 8) * 8)
        stays.append(Stay(name, memory, "core", offset, size, first, last + 1, first, last))
    figures = dict.fromkeys(["cycles", "spill_bytes", "peak_bytes", "lower_bound", "spill_write_bytes"], 0)
    return Schedule(
        graph=graph.name, target="", goal="cycles", status="feasible", workspace_bytes=0, **figures,
        pipes=[], memories=[], fused=[], spills=[], tensors=[], buffers=stays,
        ops=[Issued(op.name, "core", op.pipe, at, at + 1) for at, op in enumerate(order)],
    )  # fmt: skip


def planned_nest(seed, target_file):
    """A random nest on a small target, under random pins. None if they do not suit it."""
    rng, text = random.Random(seed), random_nest(seed)[0]
    memory = "memory.UB = { bytes = 8192, reserved = [[64, 100]] }"
    base, memory = rng.choice(
        [("scratchpad", "memory.SRAM = { bytes = 1000, copies = 2 }"), ("ascend910", memory), ("ascend910b", memory)]
    )
    target = f'base = "{base}"\nbarrier = {rng.choice([0, 10**6])}\nvector.cores = {rng.randint(1, 4)}\n{memory}'
    loops = [loop for loop in "ijk" if f"for {loop} " in text]
    pins = {"fix": {loop: rng.randint(1, 4) for loop in loops if rng.random() < 0.7}}
    if loops and rng.random() < 0.3:
        pins |= rng.choice([{"hoist": rng.randint(1, 3)}, {"split": {rng.choice(loops): 2}}, {"goal": "traffic"}])
    return _if_possible(text, target_file(target), pins)


def planned_product(seed, target_file):
    """The same for a product, which may be triangular, gathered from L1, or followed by an epilogue."""
    rng = random.Random(seed)
    left = rng.choice(["A[b, m, k]", "A[b, k, m]", "A[0, m, k + 1]", "A[b, 2 * m, k]", "A[b, m + k, 3]"])
    text = f"""
def f(A: i8[3, 191, 191], B: i8[3, 91, 91], V: i32[70], C: i32[3, 70, 72]):
    for b in range({rng.randint(1, 3)}):
        for m in range({rng.randint(1, 70)}):
            for n in range({rng.choice([rng.randint(1, 70)] * 5 + ["m + 1"])}):
                s: i32 = 0
                for k in range({rng.choice([rng.randint(1, 90)] * 5 + ["m - 40"])}):
                    s += {left} * {rng.choice(["B[b, k, n]", "B[0, n, k]", "B[b // 2, k, n]"])}
                C[b, m, n] = {rng.choice(["s", "s", "s * 2 + V[n]", "max(s, 3) + C[b, m, n]"])}"""
    tiles = {loop: rng.choice([[32], [64], [64, 32], [32, 32]] + [[32, 32, 16]] * (loop == "m")) for loop in "mnk"}
    pins = {"fix": {loop: sizes for loop, sizes in tiles.items() if rng.random() < 0.7}}
    pins |= rng.choice([{}, {}, {"hoist": rng.randint(1, 3)}, {"split": {"k": 2}}, {"bypass": "A"}, {"transpose": "B"}])
    base = rng.choice(["ascend910", "ascend910b", "ascend950"])
    target = f'base = "{base}"\nbarrier = {rng.choice([0, 10**6])}\ncube.cores = {rng.randint(1, 3)}\nvector.cores = 3'
    return _if_possible(text, target_file(target), pins)


def _if_possible(text, target, pins):
    try:
        return Planned(read_nest(text, "nest", {}), target, **pins)
    except (Infeasible, InputError):
        return None
