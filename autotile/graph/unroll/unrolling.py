"""Unrolls a tile program into the tile graph of one core group."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from autotile.check.chip_rules import vector_operators
from autotile.check.lowered import Lowered
from autotile.errors import InputError, refusal, unknown
from autotile.graph.records import MAX_OPS, Graph, Link, Op, pipe_name
from autotile.graph.unroll.band_facts import BandFacts, Prices, operations_of
from autotile.graph.unroll.core_graph import BandRun, CoreGraph, Names, Work
from autotile.ir.pins import integer, positive
from autotile.ir.ragged import Contents
from autotile.ir.spread import costed_bounds
from autotile.ir.tile_program import Band, Barrier, Body, For, If, Let, Node
from autotile.ir.trace import band_runs, follow, scalar, start_values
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
        lowered: Lowered,
        prices: Sequence[Prices],
        capacities: Mapping[str, int] | None = None,
        fixed_order: bool = False,
    ) -> None:
        self.lowered, self.program, self.target = lowered, lowered.program, lowered.target
        bands = self.program.bands
        self.facts = [BandFacts(lowered, band, prices[band.number]) for band in bands]
        self.bounds = costed_bounds(self.program.kernel)
        # A schedule places buffers anew across all bands, so what any band reserves is reserved throughout.
        machine = _machine(self.target.reserving(set().union(*map(vector_operators, bands))), capacities or {})
        name, target = self.program.kernel.name, _target_name(self.target)
        self.empty = replace(machine, name=name, target=target, fixed_order=fixed_order)
        self.groups = max((-(-band.cores // self._width(band)) for band in bands), default=1)

    def _width(self, band: Band) -> int:
        """How many of the band's cores are in one group."""
        return 1 if self.facts[band.number].has_cube else self.empty.vector_cores

    def _cores(self, band: Band, group: int) -> range:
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
        if (expected := self._foreseen(group)) > MAX_OPS:
            raise self._too_many(expected)
        for count, operation in enumerate(self._runs(group, names), 1):
            if count > MAX_OPS:
                raise self._too_many(count)
            yield operation

    def _too_many(self, count: int) -> Exception:
        cause = f"its graph has {count:,} operations or more, and the limit is {MAX_OPS:,}; take smaller sizes"
        return refusal("too_many_ops", cause, self.program.kernel.name)

    def _foreseen(self, group: int) -> int:
        """The number of operations, without unrolling. It counts the nest, whose loops have no prologue or drain."""
        nest = self.lowered.nest
        bodies = [operations_of(band) for band in nest.bands]

        def in_run(band: Node, around: list[int]) -> int:
            if not isinstance(band, Band):
                return 0
            outer = [around[nest.variables.index(loop.name)] for loop in band.outer]
            return 1 + sum(in_core(band, start_values(band, outer, core)) for core in self._cores(band, group))

        def in_core(band: Band, values: list[int]) -> int:
            body, counts = bodies[band.number], self.facts[band.number].is_operation
            if not band.takes_turns:
                return _estimate(body, values, counts, MAX_OPS)
            # Only a walk tells which tiles have work, and to which core.
            found = (node for node in follow(body, values, self.bounds) if counts(node, values))
            return sum(1 for _ in itertools.islice(found, MAX_OPS + 1))

        return _estimate(nest.body, [0] * len(nest.variables), in_run, MAX_OPS) - 1  # no barrier ends the last run

    def _runs(self, group: int, names: Names) -> Iterator[tuple[Op, Work | None]]:
        """A barrier follows the operations that nothing else does, and precedes those that follow nothing."""
        last: dict[str, None] = {}
        barrier: tuple[str, ...] = ()
        pairs = itertools.pairwise(self.program.body)
        independent = {b.number for a, b in pairs if isinstance(a, Barrier) and a.local and isinstance(b, Band)}
        for run, (band, outer) in enumerate(band_runs(self.program)):
            if run:
                barrier = (names.fresh(BARRIER),)
                cycles = 1 if band.number in independent else math.ceil(self.target.barrier)
                yield Op(barrier[0], BARRIER, _BARRIER_PIPE, (), (), cycles, after=tuple(last)), None
                last = dict.fromkeys(barrier)
            producers: dict[str, str] = {}
            for op, work in self._run(BandRun(self.facts[band.number], names, run), outer, group):
                earlier = [*op.after, *(producers[name] for name in op.inputs if name in producers)]
                for name in earlier or barrier:
                    last.pop(name, None)
                last[op.name] = None
                producers.update(dict.fromkeys(op.outputs, op.name))
                yield op if earlier or not barrier else replace(op, after=barrier), work

    def _run(self, run: BandRun, outer: tuple[int, ...], group: int) -> Iterator[tuple[Op, Work]]:
        """Pipes and cores run at once, so their operations are merged by the cycle in which each starts."""
        band, timed = run.facts.band, list[tuple[int, Op, Work]]()
        for k, core in enumerate(self._cores(band, group)):
            pins = [None if self.empty.coupled else f"vector{k + side}" for side in range(max(band.vector_cores, 1))]
            found = CoreGraph(run, pins).operations(start_values(band, outer, core), self.bounds)
            timed += itertools.islice(found, MAX_OPS + 1)
        return ((op, work) for _, op, work in sorted(timed, key=itemgetter(0)))


def _estimate(body: Body, values: list[int], count: Callable[[Node, list[int]], int], limit: int) -> int:
    """The sum of `count` over the nodes that run, where the middle iteration of a loop stands for all but its ends.

    That is exact unless the work varies among those iterations. It gives up above `limit`.
    """
    total = 0
    for node in body:
        if isinstance(node, Let):
            values[node.variable] = scalar(node.value, values)
        elif isinstance(node, If):
            total += _estimate(node.body, values, count, limit) if scalar(node.condition, values) else 0
        elif isinstance(node, For):
            steps = range(scalar(node.start, values), scalar(node.stop, values))
            inner = [(steps[len(steps) // 2], len(steps) - 2)] if len(steps) > 2 else []
            for values[node.variable], times in (*inner, *((end, 1) for end in {*steps[:1], *steps[-1:]})):
                total += times * _estimate(node.body, values, count, limit // times) if total <= limit else 0
        else:
            total += count(node, values)
    return total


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

    def roles(chip: Target) -> set[tuple[str, str | None]]:
        cube = ("left", "right", "accumulator") if chip.cube else ()
        return {("vector", chip.vector.memory), *((role, getattr(chip.cube, role)) for role in cube)}

    if is_shipped(target):
        return target.name
    if roles(target) <= roles(load_target(None)):
        return None
    return f"{target.name}.toml" if target.name in shipped_targets() else target.name
