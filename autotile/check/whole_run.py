"""Runs every tile in the simulator, and the source in the reference, and compares what they leave in DDR."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from autotile.check.arrays import Fault
from autotile.check.differences import Judge, Result, reads_data, same_bits, tolerance
from autotile.check.executor import Traffic
from autotile.check.instructions import buffer_of, stored_tensor, stores
from autotile.check.lowered import Lowered
from autotile.check.reference import Reference
from autotile.check.rounding import STRICTER, narrow_sums, steady_contents
from autotile.check.simulator import Simulator
from autotile.check.tensors import Contents, RandomContents, elements, parameters, whole_box
from autotile.check.trial import Trial, fill_with_junk
from autotile.ir.isl import Isl
from autotile.ir.kernel import Statement
from autotile.ir.tile_program import PART, Band, For

_STEP_WORK = 15_000  # what one simulated step costs, in elementwise operations
_LISTED_WORK = 100  # and one instance of a recurrence


class Machine(Protocol):
    """Runs a program on the tensors that it was made with, and counts the bytes on each path."""

    bytes: Traffic

    def run(self) -> None: ...


class WholeRun:
    def __init__(
        self,
        lowered: Lowered,
        machine: Callable[[dict[str, Any]], Machine] | None = None,
        given: Mapping[str, Any] | None = None,
    ) -> None:
        """The simulator runs it, unless another `machine` does. Tensors that are not `given` are random."""
        self.source, self.nest, self.given = lowered.source, lowered.nest, given or {}
        self.machine = machine or partial(Simulator, lowered)
        self.reference = Reference(self.source.statements, Isl())
        self.parameters, self.judge = parameters(self.source), Judge()
        self.bytes: Mapping[tuple[str, str], int] = {}  # that moved on each path

    def work(self) -> float:
        """Return the rough cost of both runs, in elementwise operations."""
        elements = sum(math.prod(tensor.shape) for tensor in self.source.tensors.values())
        bands = (band_work(band) * math.prod(loop.extent for loop in band.outer) for band in self.nest.bands)
        return 2 * self.reference.work() + elements + sum(bands)

    def faults(self) -> Iterator[str]:
        writers: dict[str, list[Statement]] = defaultdict(list)
        for statement in self.source.statements:
            writers[statement.write.tensor].append(statement)
        for name, statements in writers.items():
            if name in self.parameters:
                self.judge.expect(name, reads_data(statements))
        random = RandomContents(self.source)
        faults = list(self._run(random, self.judge, tolerance(self.source)))
        yield from faults
        if not faults and any(map(narrow_sums, self.nest.bands)):
            for contents in steady_contents(random):
                drifts = self._run(contents, Judge(), tolerance(self.source) * STRICTER)
                yield from (f"on equal terms, {fault}" for fault in drifts)

    def _run(self, contents: Contents, judge: Judge, allowed: float) -> Iterator[str]:
        trial = Trial(self.reference, self.source.tensors)
        for name, tensor in self.parameters.items():
            box = whole_box(tensor)
            trial.fill(name, box, self.given[name] if name in self.given else contents(tensor, box))
        ddr = trial.ddr(self.nest.tensors)
        for name in ddr.keys() - self.parameters.keys():
            fill_with_junk(ddr[name])
        simulator = self.machine(ddr)
        try:
            simulator.run()
        except Fault as fault:
            yield str(fault)
            return
        self.bytes = self.bytes or simulator.bytes
        expected, results, bands = trial.arrays(), [], self.nest.bands
        trial.run(expected)
        for name, box, before in trial.pieces:
            tensor = self.parameters[name]
            found, wanted = elements(ddr[name], tensor, box), expected[name].data
            if tensor.role != "input" or not same_bits(found, wanted):
                results.append(Result(tensor, box, before, found, wanted, name, stored_by(bands, name)))
        yield from judge.faults(results, trial, allowed)


def band_work(band: Band, single: Collection[int] = ()) -> float:
    """Return the rough cost of simulating a band once. The loops in `single` have only one outermost tile."""
    extents = [loop.tiles[0] if k in single else _random_extent(band, k) for k, loop in enumerate(band.loops)]
    listed = (itertools.compress(extents, member.schedule) for member in band.members if band.recurrence)
    total = _LISTED_WORK * sum(map(math.prod, listed))
    sizes = [[extent, *loop.tiles] for extent, loop in zip(extents, band.loops, strict=True)]
    for _, around in band.instructions():
        levels = (node.tiles for node in around if isinstance(node, For) and node.tiles)
        trips = (-(-sizes[k][level] // sizes[k][level + 1]) for k, level in levels if level != PART)
        total += _STEP_WORK * math.prod(trips)
    return total


def stored_by(bands: Sequence[Band], tensor: str) -> str:
    """Names the last step of these bands that stores a tensor."""
    found = [(band, store) for band in bands for store, _ in stores(band) if stored_tensor(store) == tensor]
    if not found:
        return "no step stores it"
    band, store = found[-1]
    return f"band {band.number}, step {store.step}, buffer {buffer_of(band, store)}"


def _random_extent(band: Band, k: int) -> int:
    """Return a loop's mean extent on random offsets, which share out all the rows whatever the plan's sample was."""
    loop = band.loops[k]
    g = loop.ragged.consecutive if loop.ragged else None
    return loop.extent if g is None else -(-loop.extent // (*band.loops, *band.outer)[g].extent)
