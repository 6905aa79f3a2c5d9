"""The core group that a tile graph runs on: what the graph states, and its target for the rest."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from autotile.graph.records import ContestGraph, Graph, Link, pipe_name
from autotile.targets.schema import DDR, Memory, Target

CUBE, COUPLED = "cube", "core"


class Machine(Struct, frozen=True):
    target: Target
    memory: dict[str, Memory]
    slots: dict[str, int]
    links: dict[str, Link]
    cube_core: str
    vector_cores: tuple[str, ...]
    vector_memory: str  # each vector core has its own; the cube core has all the others
    accumulator: str | None
    unspillable: frozenset[str]

    @classmethod
    def of(cls, graph: Graph, target: Target, goal: str) -> Machine:
        cube = target.cube
        memory = target.memory | {name: Memory(size) for name, size in graph.capacities.items()}
        for name, given in memory.items():
            align = graph.alignment.get(name, given.start_align)  # a graph has addresses, and no rows
            reserved = graph.reserved.get(name, given.reserved)
            memory[name] = replace(given, align=align, address_align=1, reserved=reserved)
        links = {name: Link(path.pipe, path.rate, path.start) for name, path in target.path.items()} | graph.paths
        links = {name: replace(link, pipe=pipe_name(link.pipe)) for name, link in links.items()}
        # A memory that also stages data or serves the vector unit spills as those do.
        general = {target.vector.memory, *([cube.staging] if cube else [])}
        operands = {cube.left, cube.right} - general if cube else set()
        accumulator = cube.accumulator if cube and cube.accumulator not in general | operands else None
        unspillable = operands | {name for name in memory if name != accumulator and f"{DDR}->{name}" not in links}
        slots = ({cube.bias: 1} if cube and cube.bias else {}) | graph.slots
        if isinstance(graph, ContestGraph) and goal == "memory":
            # The contest's first question: no capacities, and one buffer at a time in each memory of the cube.
            slots |= {name: 1 for name in memory if name in operands or name == accumulator}
            for name in memory.keys() - slots:
                memory[name] = Memory(max(1, sum(tensor.bytes for tensor in graph.tensors if tensor.memory == name)))
            unspillable = set(slots)
        vector_cores = (COUPLED,) if graph.coupled else tuple(f"vector{k}" for k in range(graph.vector_cores))
        return cls(
            target, memory, slots, links, COUPLED if graph.coupled else CUBE, vector_cores,
            target.vector.memory, accumulator, frozenset(unspillable),
        )  # fmt: skip

    def link(self, source: str, destination: str) -> Link | None:
        return self.links.get(f"{source}->{destination}")

    def is_tight(self, memory: str) -> bool:
        """Whether the order has to keep within this memory, since what leaves it cannot come back."""
        return memory in self.unspillable or memory == self.accumulator
