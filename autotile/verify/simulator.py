"""Runs a tile program on the memories and addresses that it names.

Each memory is a byte array of its real size, which a core finds full of junk. Data enters it only through
the program's descriptors and is computed only there. A prefetch lands in the next copy before the current
one is consumed.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from autotile.ir.affine import constant
from autotile.ir.expr import Expr, iterators
from autotile.lower.descriptors import Descriptor, Layout
from autotile.lower.instances import Coordinates, Instances, Place
from autotile.lower.tile_program import (
    BandProgram,
    Compute,
    For,
    Instruction,
    Outer,
    Rotate,
    Select,
    TileProgram,
    Transfer,
)
from autotile.lower.transfers import Transfers, origin_of
from autotile.polyhedral.band import Member
from autotile.verify.arrays import OPERATORS, Array, Evaluation, Fault, numpy_type, strided

JUNK = 0xFF  # NaN in every floating type, so that it spreads

Window = Mapping[int, range]  # by loop, the outermost tiles to run; all, for one that is left out


class Simulator:
    def __init__(self, program: TileProgram, ddr: Mapping[str, Any]) -> None:
        """`ddr` has each tensor as a flat array. An index from data that is out of range is clamped."""
        self.program, self.ddr = program, ddr
        self.memories = {name: np.empty(memory.bytes, np.uint8) for name, memory in program.target.memory.items()}
        self.instances = Instances()
        self.bytes: Counter[tuple[str, str]] = Counter()  # by path
        self._cores = [_Core(self, number, band) for number, band in enumerate(program.bands)]

    def run(self) -> None:
        self._outer(self.program.body, ())

    def _outer(self, body: Sequence[Outer | int], outer: tuple[int, ...]) -> None:
        for node in body:
            if isinstance(node, int):
                self.run_band(node, outer, {})
            else:
                for value in node.values:
                    self._outer(node.body, (*outer, value))

    def run_band(self, number: int, outer: Sequence[int], window: Window) -> None:
        """Cores run last to first: if the order mattered, it would show."""
        band = self.program.bands[number]
        self._cores[number].stored.clear()
        if all(0 <= value - loop.start < loop.extent for value, loop in zip(outer, band.outer, strict=True)):
            for core in reversed(range(band.cores)):
                self._cores[number].run([*outer, core], window)


class _Core:
    def __init__(self, simulator: Simulator, number: int, band: BandProgram) -> None:
        self.simulator, self.number, self.band = simulator, number, band
        self.instances = simulator.instances
        self.arrays: dict[str, Array] = {}
        self.flat: dict[str, Any] = {}
        self.turn: dict[str, int] = {}
        self.stored: set[object] = set()  # results that a part of their reduction has reached
        self._copies: dict[tuple[str, int, int], tuple[Any, Any]] = {}
        self._transfers: dict[int, Transfers] = {}
        self._used = {storage.memory for storage in band.buffers.values()}

    def run(self, values: list[int], window: Window) -> None:
        trace = list(self._trace(self.band.body, values, window))
        if window and not any(instruction.performs for instruction, _ in trace):
            return
        for memory in self._used:
            self.simulator.memories[memory][:] = JUNK
        self.turn = dict.fromkeys(self.band.buffers, -1)
        # For each prefetch, the tile of its next run, unless its source is replaced before then.
        ahead: dict[int, Place] = {}
        upcoming: dict[int, tuple[Transfer, Place]] = {}
        for at in range(len(trace) - 1, -1, -1):
            instruction, place = trace[at]
            if isinstance(instruction, Transfer) and instruction.prefetch:
                if instruction.step in upcoming:
                    ahead[at] = upcoming[instruction.step][1]
                upcoming[instruction.step] = instruction, place
            elif isinstance(instruction, Rotate | Select):
                upcoming = {s: u for s, u in upcoming.items() if u[0].in_ddr or u[0].far != instruction.buffers[0]}

        fetched: set[int] = set()
        pending: list[Compute] = []
        for at, (instruction, place) in enumerate(trace):
            try:
                if isinstance(instruction, Compute):
                    pending.append(instruction)
                    following = trace[at + 1][0] if at + 1 < len(trace) else None
                    if not self.band.recurrence:
                        self._compute(pending.pop(), place)
                    elif not isinstance(following, Compute):
                        self._interleave(pending, place)
                        pending = []
                elif isinstance(instruction, Rotate):
                    self._rotate(instruction, place)
                elif isinstance(instruction, Select):
                    self._select(instruction.buffers[0], instruction.slot.const, place)
                elif isinstance(instruction, Transfer):
                    if instruction.step not in fetched:
                        self._transfer(instruction, place, 0)
                    fetched.discard(instruction.step)
                    if at in ahead:
                        self._transfer(instruction, ahead[at], 1)
                        fetched.add(instruction.step)
            except Fault as fault:
                where = (
                    f"band {self.number}, core {values[-1]}, step {instruction.step}, buffer {instruction.buffers[0]}"
                )
                raise Fault(f"{where}: {fault}") from None

    def _trace(
        self, body: Sequence[For | Instruction], values: list[int], window: Window
    ) -> Iterator[tuple[Instruction, Place]]:
        places: dict[int, Place] = {}
        outer = [range(value, value + 1) for value in values[: len(self.band.outer)]]
        for node in body:
            condition = node.condition if isinstance(node, For | Transfer) else None
            if condition and not Evaluation({}, points=dict(enumerate(values))).value(condition):
                continue
            if isinstance(node, Instruction):
                if id(node.tile) not in places:
                    tile = [range(int(start.evaluate(values)), int(stop.evaluate(values))) for start, stop in node.tile]
                    places[id(node.tile)] = tile + outer
                if all(place := places[id(node.tile)]):
                    select = isinstance(node, Select) and replace(node, slot=constant(int(node.slot.evaluate(values))))
                    yield select or node, place
            else:
                start, stop = int(node.start.evaluate(values)), int(node.stop.evaluate(values))
                wanted = window.get(-1 if node.level else node.loop, range(start, stop))
                for value in range(max(start, wanted.start), min(stop, wanted.stop)):
                    yield from self._trace(node.body, [*values, value], window)

    def _copy(self, name: str, turn: int, slot: int = 0) -> tuple[Any, Any]:
        """One tile of one copy of a buffer, in the memory's bytes: flat, and in its shape."""
        storage = self.band.buffers[name]
        key = (name, turn % storage.copies, slot)
        if key not in self._copies:
            start, memory = storage.offset + key[1] * storage.bytes, self.simulator.memories[storage.memory]
            if not 0 <= start <= len(memory) - storage.bytes:
                raise Fault(f"copy {key[1]} at bytes [{start}, {start + storage.bytes}) lies outside {storage.memory}")
            if not 0 <= slot < storage.packed:
                raise Fault(f"it packs {storage.packed} tiles, and tile {slot} is asked for")
            size = storage.bytes // storage.packed
            flat = memory[start + slot * size :][:size].view(numpy_type(storage.dtype))
            order: Literal["F", "C"] = "F" if storage.transposed else "C"
            self._copies[key] = flat, flat[: math.prod(storage.shape)].reshape(storage.shape, order=order)
        return self._copies[key]

    def _rotate(self, rotate: Rotate, place: Place) -> None:
        name = rotate.buffers[0]
        self.turn[name] += 1
        self._select(name, 0, place)
        if rotate.clear is not None:
            self.arrays[name].data[...] = rotate.clear

    def _select(self, name: str, slot: int, place: Place) -> None:
        self.flat[name], data = self._copy(name, self.turn[name], slot)
        self.arrays[name] = Array(data, origin_of(self.band.buffers[name], place))

    def _read(self, value: Expr, points: Coordinates) -> Any:
        return Evaluation(self.arrays, points=points).value(value)

    def _transfer(self, transfer: Transfer, place: Place, lead: int) -> None:
        """`lead` is 1 for a prefetch, which fills the copy that comes next."""
        storage = self.band.buffers[transfer.buffers[0]]
        tensor = self.simulator.program.kernel.tensors[transfer.far] if transfer.in_ddr else None
        if transfer.step not in self._transfers:
            layout = (
                Layout.of(tensor.shape, tensor.fractal) if tensor else Layout(self.band.buffers[transfer.far].strides)
            )
            self._transfers[transfer.step] = Transfers(transfer, storage, layout, self.instances, self._read)
        near = self._copy(storage.name, self.turn[storage.name] + 1)[0] if lead else self.flat[storage.name]
        origin = origin_of(storage, place) if lead else self.arrays[storage.name].origin
        far = self.simulator.ddr[transfer.far] if tensor else self.flat[transfer.far]
        far_origin = [0] * len(tensor.shape) if tensor else self.arrays[transfer.far].origin
        if transfer.pad is not None:
            near[:] = transfer.pad
        combines = False
        if transfer.combines:
            result = (transfer.step, *(place[k].start for index in transfer.routes[0].far for k in iterators(index)))
            combines = not transfer.first_stores or result in self.stored
            self.stored.add(result)
        moved = 0
        for descriptor in self._transfers[transfer.step].descriptors(place, origin, far_origin):
            ends = _elements(near, descriptor, 0, storage.name), _elements(far, descriptor, 1, transfer.far)
            source, destination = ends if transfer.outward else ends[::-1]
            destination[...] = OPERATORS[transfer.combines or ""](destination, source) if combines else source
            moved += descriptor.elements * (2 if combines else 1)
        self.simulator.bytes[transfer.memories] += moved * (far if tensor or transfer.outward else near).itemsize

    def _compute(self, compute: Compute, place: Place) -> None:
        action = compute.action
        axes = [k for k, row in enumerate(action.member.schedule) if row]
        points = None
        if compute.granules:
            rounded = zip(place, itertools.chain(compute.granules, itertools.repeat(1)), strict=False)
            place = [range(values.start, values.stop + -len(values) % granule) for values, granule in rounded]
            if not self.instances.fills(action.member, [values[:1] for values in place]):
                return
        elif not self.instances.fills(action.member, place):
            points = self.instances.listed(action.member, place)
        evaluation = Evaluation(self.arrays, place, axes, points)
        evaluation.assign(action.write, action.value, action.reduction, action.guard)

    def _interleave(self, computes: Sequence[Compute], place: Place) -> None:
        """In the order of the source. Instances that differ only in loops that carry nothing run together."""
        members: dict[int, Member] = {c.action.member.index: c.action.member for c in computes}
        carrying = {m.statement.nest[k] for m in members.values() for k in m.carrying}
        first: dict[int, int] = {}
        groups = []
        for index, member in sorted(members.items()):
            points = self.instances.listed(member, place)
            count, nest = len(points[-1]), member.statement.nest
            times = np.full((count, 2 * len(nest) + 1), index)
            for k, loop in enumerate(nest):
                times[:, 2 * k] = first.setdefault(loop, index)
                times[:, 2 * k + 1] = member.iterators[k].evaluate(points) if loop in carrying else 0
            order = np.lexsort(times.T[::-1])
            starts = np.flatnonzero(np.diff(times[order], axis=0).any(axis=1)) + 1
            for chosen in np.split(order, starts) if count else ():
                own = {k: values[chosen] if np.ndim(values) else values for k, values in points.items()}
                groups.append((times[chosen[0]].tolist(), index, own))
        actions = {index: [c.action for c in computes if c.action.member.index == index] for index in members}
        for _, index, points in sorted(groups, key=lambda group: group[0]):
            for action in actions[index]:
                evaluation = Evaluation(self.arrays, points=points)
                evaluation.assign(action.write, action.value, action.reduction, action.guard)


def _elements(flat: Any, descriptor: Descriptor, end: int, name: str) -> Any:
    """What a descriptor touches at its near (0) or far (1) end, in place."""
    start = descriptor.far if end else descriptor.near
    counts = [level.repeats for level in descriptor.levels] + [descriptor.burst]
    strides = [level[1 + end] for level in descriptor.levels] + [1]
    try:
        return strided(flat, start * flat.itemsize, counts, [stride * flat.itemsize for stride in strides])
    except (ValueError, TypeError):
        raise Fault(f"the transfer from element {start} on reaches outside the {len(flat)} of {name}") from None
