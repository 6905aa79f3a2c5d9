"""Runs the schedules of a kernel's graphs: in their order, at their addresses, with their spills.

Memories and workspaces start full of junk, and a range turns to junk again when its buffer leaves it. Core groups
take turns band by band, since they meet at every barrier.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from autotile.check.arrays import Fault, numpy_type
from autotile.check.unit import JUNK, Traffic, Unit
from autotile.graph.records import TYPES
from autotile.graph.schedule import Issued, Schedule, Stay
from autotile.graph.unroll.unrolling import BARRIER, Unrolled
from autotile.ir.dtypes import DType
from autotile.lower.instances import Instances
from autotile.lower.tile_program import Compute, TileProgram, Transfer
from autotile.lower.trace import band_runs
from autotile.targets.schema import DDR

Scheduled = Sequence[tuple[Unrolled, Schedule]]  # by core group


class ScheduleSimulator:
    def __init__(self, program: TileProgram, ddr: Mapping[str, Any], groups: Scheduled) -> None:
        self.program = program
        self.bytes: Traffic = Counter()
        instances = Instances()
        self.units = [Unit(program.kernel, band, ddr, instances, self.bytes) for band in program.bands]
        self.groups = [_Group(program, number, *own, self.bytes) for number, own in enumerate(groups)]

    def run(self) -> None:
        for number, _ in band_runs(self.program):
            for group in reversed(self.groups):
                self.units[number].core = group.number
                group.run_band(self.units[number])
            self.units[number].finish()


class _Group:
    def __init__(
        self, program: TileProgram, number: int, unrolled: Unrolled, schedule: Schedule, traffic: Traffic
    ) -> None:
        self.number, self.work, self.schedule, self.traffic = number, unrolled.work, schedule, traffic
        self.bands, self.capacities = program.bands, unrolled.graph.capacities
        self.tensors = {tensor.name: tensor for tensor in unrolled.graph.tensors}
        self.barriers = {op.name for op in unrolled.graph.ops if op.kind == BARRIER}
        self.memories: dict[tuple[str, str, bool], Any] = {}  # by core, name, and whether it is for i4
        self.resident: dict[str, Stay] = {}
        self.remaining = self._issue()

    def _issue(self) -> Iterator[Issued]:
        """Each operation, while the buffers of its moment are resident."""
        coming, going = defaultdict(list), defaultdict(list)
        for stay in self.schedule.buffers:
            coming[stay.first].append(stay)
            going[stay.last].append(stay)
        for index, op in enumerate(self.schedule.ops):
            self.resident |= {stay.name: stay for stay in coming[index]}
            yield op
            for stay in going[index]:
                narrow = stay.name in self.tensors and self.tensors[stay.name].type.bits < 8
                self._range(stay, narrow)[:] = JUNK >> 4 * narrow
                if self.resident.get(stay.name) is stay:
                    del self.resident[stay.name]

    def run_band(self, unit: Unit) -> None:
        for op in self.remaining:
            if op.name in self.barriers:
                return
            try:
                self._run(op, unit)
            except Fault as fault:
                raise Fault(f"core {self.number}, operation {op.name}: {fault}") from None

    def _run(self, op: Issued, unit: Unit) -> None:
        if op.role is None:
            self._execute(op.name, unit)
        elif op.role == "reload" and op.workspace is None:
            self._execute(op.of, unit)
        elif op.role == "reload" and op.name in self.work:  # a move whose accumulator has left
            self._execute(op.name, unit, op)
        elif op.role == "save" and (op.of or op.name in self.work):  # a move whose destination cannot be saved
            self._execute(op.of or op.name, unit, op)
        elif op.role == "deleted" or op.buffer not in self.tensors:
            raise Fault("a kernel's graph has no buffer that is spilled in this way")
        else:
            tensor = self.tensors[op.buffer]
            own = self._elements(op.buffer, tensor.type)
            image = self._image(op, len(own), TYPES[op.dtype] if op.dtype else tensor.type)
            source, destination = (own, image) if op.role == "save" else (image, own)
            destination[:] = source
            path = (tensor.memory, DDR) if op.role == "save" else (DDR, tensor.memory)
            self.traffic[path] += image.nbytes >> (tensor.type.bits < 8)

    def _execute(self, name: str | None, unit: Unit, spill: Issued | None = None) -> None:
        """The image of the buffer of a `spill` stands for that buffer."""
        work = self.work.get(name or "")
        if not work or self.bands[work.band] is not unit.band:
            raise Fault("it is not among the operations of the band that is running")
        unit.arrays.clear()  # so that nothing is found where an earlier operation left it
        unit.flat.clear()
        first = work.instructions[0]
        for own, buffer, place in work.held:
            storage = unit.band.buffers[own]
            size = storage.bytes // storage.packed
            if buffer is None:  # nothing has written it
                flat = _junk(size, storage.dtype.bits < 8).view(numpy_type(storage.dtype))
            elif spill and buffer == spill.buffer:
                outward = isinstance(first, Transfer) and first.outward
                destination = unit.band.buffers[first.buffers[outward]]
                flat = self._image(spill, size * 8 // storage.dtype.bits, destination.dtype)
            else:
                flat = self._elements(buffer, storage.dtype)
            unit.bind(own, flat, place)
        if work.clear is not None:
            unit.arrays[first.buffers[0]].data[...] = work.clear
        if isinstance(first, Transfer):
            unit.transfer(first, work.place)
        elif isinstance(first, Compute) and unit.band.recurrence:
            unit.interleave([own for own in work.instructions if isinstance(own, Compute)], work.place)
        elif isinstance(first, Compute):
            unit.compute(first, work.place)

    def _bytes(self, core: str, memory: str, size: int, used: range, narrow: bool) -> Any:
        """NumPy cannot view half a byte, so i4 buffers lie apart, at twice their addresses."""
        if (key := (core, memory, narrow)) not in self.memories:
            self.memories[key] = _junk(size, narrow)
        return self.memories[key][used.start << narrow : used.stop << narrow]

    def _range(self, stay: Stay, narrow: bool) -> Any:
        capacity, end = self.capacities.get(stay.memory, 0), stay.offset + stay.bytes
        if not 0 <= stay.offset <= end <= capacity:
            raise Fault(f"{stay.name} at bytes [{stay.offset}, {end}) lies outside {stay.memory}")
        return self._bytes(stay.core, stay.memory, capacity, range(stay.offset, end), narrow)

    def _elements(self, buffer: str, dtype: DType) -> Any:
        tensor, stay, narrow = self.tensors[buffer], self.resident.get(buffer), dtype.bits < 8
        if tensor.memory == DDR:  # the slot of a ring
            return self._bytes(buffer, DDR, tensor.bytes, range(tensor.bytes), narrow).view(numpy_type(dtype))
        if not stay or stay.memory != tensor.memory or stay.bytes < tensor.bytes:
            raise Fault(f"{buffer} is not in {tensor.memory}")
        return self._range(stay, narrow)[: tensor.bytes << narrow].view(numpy_type(dtype))

    def _image(self, op: Issued, elements: int, dtype: DType) -> Any:
        size, room = elements * dtype.bits // 8, self.schedule.workspace_bytes
        if op.workspace is None or not 0 <= op.workspace <= room - size:
            raise Fault(f"the image of {op.buffer} lies outside the workspace of {room:,} B")
        used = range(op.workspace, op.workspace + size)
        return self._bytes("", DDR, room, used, dtype.bits < 8).view(numpy_type(dtype))


def _junk(size: int, narrow: bool) -> Any:
    return np.full(size << narrow, JUNK >> 4 * narrow, np.uint8)
