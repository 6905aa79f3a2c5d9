"""Unrolls a tile program into the tile graph of one core group. docs/unrolling.md says what is in it."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from autotile.errors import InputError, refusal, unknown
from autotile.graph.records import MAX_OPS, Graph, Link, Op, pipe_name
from autotile.graph.unroll.core_graph import BandFacts, CoreGraph, Names, Prices, Work
from autotile.ir.pins import integer, positive
from autotile.ir.ragged import Contents
from autotile.ir.spread import costed_bounds
from autotile.lower.tile_program import BandProgram, Compute, Instruction, Outer, TileProgram, Transfer
from autotile.lower.trace import band_runs, estimate, representatives, runs_at, trace
from autotile.targets.reader import is_shipped, load_target, shipped_targets
from autotile.targets.schema import DDR, Target

BARRIER = "barrier"
_BARRIER_PIPE = "SCALAR"
_MAX_BYTES = 1 << 40


class Unrolled(Struct, frozen=True):
    graph: Graph
    work: dict[str, Work]  # by operation. Barriers have none
    bounds: Contents = {}  # the contents that its ragged loops follow


class Unrolling:
    """`prices` are by band. The graphs state `capacities` in place of the target's."""

    def __init__(
        self,
        program: TileProgram,
        prices: Sequence[Prices],
        capacities: Mapping[str, int] | None = None,
        fixed_order: bool = False,
    ) -> None:
        self.program, self.target = program, program.target
        self.facts = [BandFacts(program, number, own) for number, own in enumerate(prices)]
        self.bounds = costed_bounds(program.kernel)
        # A schedule places buffers anew across all bands, so what any band reserves is reserved throughout.
        machine = self.target.reserving({op for band in program.bands for op in band.operators()})
        self.empty = replace(_machine(machine, capacities or {}), target=_target_name(self.target))
        self.empty = replace(self.empty, name=program.kernel.name, fixed_order=fixed_order)
        self.groups = max((-(-band.cores // self._width(band)) for band in program.bands), default=1)

    def _width(self, band: BandProgram) -> int:
        """How many of the band's cores are in one group."""
        return 1 if band.sides else self.empty.vector_cores

    def _cores(self, band: BandProgram, group: int) -> range:
        width = self._width(band)
        return range(group * width, min(group * width + width, band.cores))

    def graph(self, group: int) -> Graph:
        names = Names()
        ops = tuple(op for op, _ in self._operations(group, names))
        return replace(self.empty, tensors=tuple(names.tensors.values()), ops=ops)

    def unrolled(self, group: int) -> Unrolled:
        names = Names()
        found = list(self._operations(group, names))
        graph = replace(self.empty, tensors=tuple(names.tensors.values()), ops=tuple(op for op, _ in found))
        return Unrolled(graph, {op.name: work for op, work in found if work}, self.bounds)

    def _operations(self, group: int, names: Names) -> Iterator[tuple[Op, Work | None]]:
        if not 0 <= integer(group, "the core") < self.groups:
            used = f"cores 0 to {self.groups - 1}" if self.groups > 1 else "only core 0"
            raise InputError(f"the core is {group}, and the plan uses {used}")
        if (expected := self._estimate(self.program.body, (), group) - 1) > MAX_OPS:
            raise self._too_many(expected)
        for count, operation in enumerate(self._runs(group, names), 1):
            if count > MAX_OPS:
                raise self._too_many(count)
            yield operation

    def _too_many(self, count: int) -> Exception:
        cause = f"its graph has {count:,} operations or more, and the limit is {MAX_OPS:,}; take smaller sizes"
        return refusal("too_many_ops", cause, self.program.kernel.name)

    def _estimate(self, body: Sequence[Outer | int], outer: tuple[int, ...], group: int) -> int:
        """With a barrier for each run."""
        total = 0
        for node in body:
            if isinstance(node, Outer):
                for value, times in representatives(node.values):
                    total += times * self._estimate(node.body, (*outer, value), group) if total <= MAX_OPS else 0
            elif runs_at(band := self.program.bands[node], outer):
                total += 1 + sum(self._share(self.facts[node], [*outer, k]) for k in self._cores(band, group))
        return total

    def _share(self, facts: BandFacts, values: list[int]) -> int:
        """The operations of one core in one run."""
        band = facts.band

        def count(body: list[Instruction]) -> int:
            transfers, computes = (sum(isinstance(own, kind) for own in body) for kind in (Transfer, Compute))
            if band.recurrence:
                return transfers + min(computes, 1)
            return transfers + computes + sum(len(facts.sides(own)) for own in body if facts.is_fill(own))

        if not band.ragged:
            return estimate(band.body, values, count, MAX_OPS)
        # Its loops state whole hulls and every core's jobs, so only a walk tells.
        counted = Transfer if band.recurrence else Transfer | Compute
        steps = (own for own, _ in trace(band, values, {}, self.bounds) if isinstance(own, counted))
        return sum(1 for _ in itertools.islice(steps, MAX_OPS + 1))

    def _runs(self, group: int, names: Names) -> Iterator[tuple[Op, Work | None]]:
        """A barrier follows the operations that nothing else does, and precedes those that follow nothing."""
        last: dict[str, None] = {}
        barrier: tuple[str, ...] = ()
        for run, (number, outer) in enumerate(band_runs(self.program)):
            if run:
                barrier, cycles = (names.fresh(BARRIER),), math.ceil(self.target.barrier)
                yield Op(barrier[0], BARRIER, _BARRIER_PIPE, (), (), cycles, after=tuple(last)), None
                last = dict.fromkeys(barrier)
            producers: dict[str, str] = {}
            for op, work in self._run(number, outer, group, run, names):
                earlier = [*op.after, *(producers[name] for name in op.inputs if name in producers)]
                for name in earlier or barrier:
                    last.pop(name, None)
                last[op.name] = None
                producers.update(dict.fromkeys(op.outputs, op.name))
                yield op if earlier or not barrier else replace(op, after=barrier), work

    def _run(
        self, number: int, outer: tuple[int, ...], group: int, run: int, names: Names
    ) -> Iterator[tuple[Op, Work]]:
        """The vector cores' operations alternate, so that the listed order keeps both at work."""
        facts, cores = self.facts[number], []
        for k, core in enumerate(self._cores(facts.band, group)):
            pins = [None if self.empty.coupled else f"vector{k + side}" for side in range(facts.vector_cores)]
            found = CoreGraph(facts, names, run, pins).operations([*outer, core], self.bounds)
            found = itertools.islice(found, MAX_OPS + 1)
            cores.append(_prefetched(_side_by_side(found) if len(pins) > 1 else found))
        return _alternating(cores)


def _alternating(cores: Sequence[Sequence[tuple[Op, Work]]]) -> Iterator[tuple[Op, Work]]:
    """An operation of each core in turn. A core misses its turn while it waits for another."""
    queues = [deque(own) for own in cores]
    unlisted = {op.name for own in cores for op, _ in own} if len(cores) > 1 else set()
    while any(queues):
        for queue in queues:
            if queue and unlisted.isdisjoint(queue[0][0].after):
                unlisted.discard(queue[0][0].name)
                yield queue.popleft()


def _side_by_side(operations: Iterable[tuple[Op, Work]]) -> Iterator[tuple[Op, Work]]:
    """In a mixed band, the pieces of a stage run at once on the vector cores."""
    for _, stage in itertools.groupby(operations, lambda own: own[1].instructions[0].vector_core is None):
        sides: dict[object, list[tuple[Op, Work]]] = {}
        for op, work in stage:
            sides.setdefault(work.instructions[0].vector_core, []).append((op, work))
        yield from _alternating(list(sides.values()))


def _prefetched(operations: Iterable[tuple[Op, Work]]) -> list[tuple[Op, Work]]:
    """Each prefetch is listed an iteration ahead, as the tile program issues it, if all that it follows is by then."""
    slots: list[list[tuple[Op, Work]]] = []  # each is a run of operations on one pipe, then those that moved up
    made: dict[str, int] = {}  # the slot of each operation and tensor
    previous: dict[object, int] = {}  # and of each step's last run on each vector core
    pipe = None
    for op, work in operations:
        slots += [[]] if op.pipe != pipe else []
        pipe, slot, own = op.pipe, len(slots) - 1, work.instructions[0]
        ahead = slot
        if isinstance(own, Transfer) and own.prefetch:
            step = own.step, own.vector_core
            ahead, previous[step] = previous.get(step, slot), slot
        ready = all(made.get(name, -1) < ahead for name in (*op.inputs, *op.after))
        slots[ahead if ready else slot].append((op, work))
        made.update(dict.fromkeys((op.name, *op.outputs), slot))
    return [operation for own in slots for operation in own]


def _machine(target: Target, capacities: Mapping[str, int]) -> Graph:
    """A graph of no operations that states all that it can of the target."""
    if not isinstance(capacities, Mapping):
        raise InputError(f"capacities is {capacities!r}, not a mapping such as {{'UB': 65536}}")
    sizes = {name: memory.bytes for name, memory in target.memory.items()}
    for name, size in capacities.items():
        if name not in sizes:
            raise unknown("memory", name, sizes)
        sizes[name] = positive(size, f"the capacity of {name}")
        if sizes[name] > _MAX_BYTES:
            raise InputError(f"the capacity of {name} is over 2^40 bytes")
    reserved = {
        name: tuple((low, min(high, sizes[name])) for low, high in memory.reserved if low < sizes[name])
        for name, memory in target.memory.items()
        if memory.reserved
    }
    paths = {}
    for name, path in target.path.items():
        if DDR in (ends := name.split("->")):
            cores = target.cube.cores if target.cube and target.vector.memory not in ends else target.vector.cores
            share = float(target.bus_rate(path.bus) / cores) if path.bus else math.inf
            paths[name] = Link(pipe_name(path.pipe), min(path.rate, max(float(f"{share:.4g}"), 1e-6)), path.start)
    cube = target.cube
    apart = cube and target.vector.memory not in (cube.staging, cube.left, cube.right, cube.accumulator)
    beside = cube.vector_cores if cube and apart else 0
    return Graph(
        (), (), capacities=sizes,
        alignment={name: memory.start_align for name, memory in target.memory.items()}, reserved=reserved, paths=paths,
        vector_cores=max(beside, 1), coupled=not beside,
    )  # fmt: skip


def _target_name(target: Target) -> str | None:
    """A user's target is named only if the default cannot stand in for it, so that `schedule` asks for its file."""

    def roles(own: Target) -> set[tuple[str, str | None]]:
        cube = ("left", "right", "accumulator") if own.cube else ()
        return {("vector", own.vector.memory), *((role, getattr(own.cube, role)) for role in cube)}

    if is_shipped(target):
        return target.name
    if roles(target) <= roles(load_target(None)):
        return None
    return f"{target.name}.toml" if target.name in shipped_targets() else target.name
