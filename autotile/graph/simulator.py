"""Checks the schedules of a kernel's graphs by running them: in their order, at their addresses, with their spills.

Memories and workspaces start full of junk, and a range turns to junk again when its buffer leaves it. Core groups
take turns band by band, since they meet at every barrier.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from autotile.check.arrays import Fault, numpy_type
from autotile.check.executor import JUNK, Executor, Traffic, core_order
from autotile.check.lowered import Lowered
from autotile.check.verification import Check, checked, compared
from autotile.check.whole_run import WholeRun
from autotile.graph.checker import check_schedule
from autotile.graph.machine import Machine
from autotile.graph.records import TYPES
from autotile.graph.schedule import Issued, Schedule, Stay
from autotile.graph.unroll.band_facts import Recurrence
from autotile.graph.unroll.unrolling import BARRIER, Unrolled
from autotile.ir.dtypes import DType
from autotile.ir.tile_program import Band, Instruction
from autotile.ir.trace import band_runs, follow
from autotile.targets.schema import DDR

Scheduled = Sequence[tuple[Unrolled, Schedule]]  # by core group


class ScheduleSimulator:
    def __init__(self, lowered: Lowered, ddr: Mapping[str, Any], groups: Scheduled) -> None:
        self.bytes: Traffic = Counter()
        self.program, self.executor = lowered.program, Executor(lowered, ddr, self.bytes)
        self.groups = [_Group(number, *group, self.executor) for number, group in enumerate(groups)]

    def run(self) -> None:
        for band, _ in band_runs(self.program):
            for group in reversed(self.groups) if core_order(band)[0] else self.groups:
                group.run_band(band)
            self.executor.finish()


class _Group:
    def __init__(self, number: int, unrolled: Unrolled, schedule: Schedule, executor: Executor) -> None:
        self.number, self.work, self.schedule, self.executor = number, unrolled.work, schedule, executor
        self.capacities = unrolled.graph.capacities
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

    def run_band(self, band: Band) -> None:
        for op in self.remaining:
            if op.name in self.barriers:
                return
            try:
                self._run(op, band)
            except Fault as fault:
                raise Fault(f"core {self.number}, operation {op.name}: {fault}") from None

    def _run(self, op: Issued, band: Band) -> None:
        if op.role is None:
            self._execute(op.name, band)
        elif op.role == "reload" and op.workspace is None:
            self._execute(op.of, band)
        elif op.role == "reload" and op.name in self.work:  # a move whose accumulator has left
            self._execute(op.name, band, op)
        elif op.role == "save" and (op.of or op.name in self.work):  # a move whose destination cannot be saved
            self._execute(op.of or op.name, band, op)
        elif op.role == "deleted" or op.buffer not in self.tensors:
            raise Fault("a kernel's graph has no buffer that is spilled in this way")
        else:
            tensor = self.tensors[op.buffer]
            data = self._elements(op.buffer, tensor.type)
            image = self._image(op, len(data), TYPES[op.dtype] if op.dtype else tensor.type)
            source, destination = (data, image) if op.role == "save" else (image, data)
            destination[:] = source
            path = (tensor.memory, DDR) if op.role == "save" else (DDR, tensor.memory)
            self.executor.traffic[path] += image.nbytes >> (tensor.type.bits < 8)

    def _execute(self, name: str | None, band: Band, spill: Issued | None = None) -> None:
        """The image of the buffer of a `spill` stands for that buffer."""
        work = self.work.get(name or "")
        if not work or work.band != band.number:
            raise Fault("it is not among the operations of the band that is running")
        node, values, tiles = work.instruction, list(work.values), {}
        for local, held in work.held.items():
            buffer = band.buffers[local]
            size = buffer.bytes // buffer.packed
            if held is None:  # nothing has written it
                tiles[local] = _junk(size, buffer.dtype.bits < 8).view(numpy_type(buffer.dtype))
            elif spill and held == spill.buffer:  # a move's image has the type of its destination
                dtype = band.buffers[node.views[0].buffer].dtype
                tiles[local] = self._image(spill, size * 8 // buffer.dtype.bits, dtype)
            else:
                tiles[local] = self._elements(held, buffer.dtype)
        if work.clear is not None:
            tiles[node.views[0].buffer][:] = work.clear
        for step in follow(node.body, values) if isinstance(node, Recurrence) else [node]:
            if isinstance(step, Instruction):
                self.executor.execute(band, step, values, tiles)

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


def scheduled_run(lowered: Lowered, groups: Scheduled) -> WholeRun:
    """A run of the schedules, with the ragged bounds that their graphs were unrolled for."""
    return WholeRun(lowered, lambda ddr: ScheduleSimulator(lowered, ddr, groups), groups[0][0].bounds)


def verify_schedules(lowered: Lowered, groups: Scheduled) -> list[Check]:
    """Check the schedules of all the core groups, by rule and in the simulator."""
    graphs, schedules = [unrolled.graph for unrolled, _ in groups], [schedule for _, schedule in groups]
    faults = (
        f"core {number}: {fault}"
        for number, (graph, schedule) in enumerate(zip(graphs, schedules, strict=True))
        for fault in check_schedule(graph, Machine.of(graph, lowered.target, schedule.goal), schedule)
    )
    note = f"{len(graphs)} {'graphs' if len(graphs) > 1 else 'graph'} of {sum(len(g.ops) for g in graphs):,} operations"
    note += f", spills {sum(len(s.spills) for s in schedules):,} ({sum(s.spill_bytes for s in schedules):,} B)"
    results = compared("scheduled results", scheduled_run(lowered, groups), lowered.source, lambda: "all tiles")
    return [checked("schedule rules", faults, note), results]
