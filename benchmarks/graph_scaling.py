"""How the scheduler's lowest effort grows with ten times the operations. Exits 1 if a target is missed."""

from __future__ import annotations

import gc
import random
import tracemalloc
from collections.abc import Callable
from functools import partial

import autotile
from autotile.graph.machine import Machine
from autotile.graph.records import Graph, Op, Tensor
from autotile.graph.scheduler.building import Builder
from autotile.graph.scheduler.dependences import dependences
from autotile.graph.scheduler.orders import Eager, Skeleton, ordered
from autotile.report.tables import table
from autotile.targets.reader import load_target
from benchmarks.timing import fastest

MOST_GROWTH = 15
MOST_FOR_SCORING = 1.2
_PIPES = {"copy_in": "MTE2", "copy_out": "MTE3", "move": "MTE1", "matmul": "CUBE"}


class Maker:
    def __init__(self) -> None:
        self.tensors = [Tensor("input", "DDR", (64, 64), "f32")]
        self.ops: list[Op] = []

    def add(self, kind: str, memory: str, *inputs: str, rows: int = 64, onto: str | None = None) -> str:
        name = f"t{len(self.tensors)}"
        self.tensors.append(Tensor(name, memory, (rows, 64), "f32", onto))
        self.ops.append(Op(name, kind, _PIPES.get(kind, "VECTOR"), inputs or ("input",), (name,)))
        return name

    def graph(self, vector_cores: int = 1) -> Graph:
        return Graph(tuple(self.tensors), tuple(self.ops), vector_cores=vector_cores)


def product(scale: int) -> Graph:
    make, depth = Maker(), 12
    rows, columns = (8, 10) if scale == 1 else (25, 32)
    left, right = ([[make.add("copy_in", "L1") for _ in range(depth)] for _ in range(n)] for n in (rows, columns))
    for row in left:
        for column in right:
            sums: list[str] = []
            for a, b in zip(row, column, strict=True):
                operands = make.add("move", "L0A", a), make.add("move", "L0B", b)
                sums.append(make.add("matmul", "L0C", *operands, *sums[-1:], onto=sums[0] if sums else None))
            make.add("copy_out", "DDR", sums[-1])
    return make.graph()


def chain(scale: int, length: int = 3000) -> Graph:
    make = Maker()
    tile = make.add("copy_in", "UB")
    for _ in range(length * scale):
        tile = make.add("exp", "UB", tile)
    return make.graph()


def star(scale: int) -> Graph:
    make = Maker()
    hub = make.add("exp", "UB", make.add("copy_in", "UB"))
    for _ in range(1500 * scale):
        make.add("copy_out", "DDR", make.add("exp", "UB", hub))
    return make.graph()


def branches(scale: int) -> Graph:
    make = Maker()
    for _ in range(1000 * scale):
        make.add("copy_out", "DDR", make.add("exp", "UB", make.add("copy_in", "UB")))
    return make.graph(vector_cores=2)


def tangle(scale: int) -> Graph:
    """Tiles of many sizes, each made of two from anywhere before it: most are spilled."""
    make, rng = Maker(), random.Random(0)
    tiles = [make.add("copy_in", "UB") for _ in range(8)]
    for _ in range(3000 * scale):
        tiles.append(make.add("add", "UB", *rng.sample(tiles, 2), rows=rng.randint(1, 64)))
    return make.graph()


def peak_memory(call: Callable[[], object]) -> int:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def scoring_cost() -> float:
    """The memory-aware order of a chain of 200, over the plain one."""
    graph = chain(1, 200)
    problem = Builder(graph, Machine.of(graph, load_target(None), "cycles"), dependences(graph), False).build({}, {})

    def order(eager: Eager | None) -> None:
        skeleton = Skeleton(problem)
        ordered(skeleton, skeleton.ends, eager)

    plain, scored = fastest([partial(order, None), partial(order, Eager.ALL)], 30)
    return scored / plain


def main() -> int:
    gc.disable()  # as the command does
    autotile.schedule(chain(1), effort=1)  # compiles
    rows, worst = [], 0.0
    for family in (product, chain, star, branches, tangle):
        graphs = family(1), family(10)
        calls = [partial(autotile.schedule, graph, effort=1) for graph in graphs]
        (short, long), (small, large) = fastest(calls, 3), map(peak_memory, calls)
        worst = max(worst, long / short, large / small)
        sizes = (str(len(graph.ops)) for graph in graphs)
        rows.append(
            [family.__name__, *sizes, f"{short:.2f}", f"{long:.2f}", f"{long / short:.1f}", f"{large / small:.1f}"]
        )
    print("\n".join(table(["", ">operations", ">x10", ">s", ">s", ">time ratio", ">memory ratio"], rows)))
    print(f"a memory-aware order of a chain takes {(scoring := scoring_cost()):.2f} times as long as a plain one")
    return worst > MOST_GROWTH or scoring > MOST_FOR_SCORING


if __name__ == "__main__":
    raise SystemExit(main())
