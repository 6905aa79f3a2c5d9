"""Runs a tile program on the memories and addresses that it names.

Each memory is a byte array of its real size, which a core finds full of junk. Data enters it only through
the program's descriptors and is computed only there. A prefetch lands in the next copy before the current
one is consumed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autotile.check.arrays import Fault, numpy_type
from autotile.check.unit import JUNK, Traffic, Unit
from autotile.ir.spread import bounding
from autotile.lower.instances import Instances, Place
from autotile.lower.tile_program import Compute, Instruction, Rotate, Select, TileProgram, Transfer
from autotile.lower.trace import Window, band_runs, runs_at, trace
from autotile.targets.schema import DDR


class Simulator:
    def __init__(self, program: TileProgram, ddr: Mapping[str, Any]) -> None:
        """`ddr` has each tensor as a flat array. An index from data that is out of range is clamped."""
        self.program, self.ddr = program, ddr
        self.memories: dict[str, Any] = {}  # the bands take turns at each
        self.instances = Instances()
        self.bytes: Traffic = Counter()
        self._cores = [_Core(self, number) for number in range(len(program.bands))]

    def memory(self, name: str, size: int) -> Any:
        if name not in self.memories or len(self.memories[name]) < size:
            self.memories[name] = np.empty(size, np.uint8)
        return self.memories[name][:size]

    def run(self) -> None:
        for number, outer in band_runs(self.program):
            self.run_band(number, outer, {})

    def run_band(self, number: int, outer: Sequence[int], window: Window) -> None:
        """Cores run last to first: if the order mattered, it would show."""
        band = self.program.bands[number]
        if runs_at(band, outer):
            for core in reversed(range(band.cores)):
                self._cores[number].run([*outer, core], window)
            self._cores[number].finish()


class _Core(Unit):
    """With the vector cores beside it, if the band is mixed. Each of those has a memory of its own."""

    def __init__(self, simulator: Simulator, number: int) -> None:
        program = simulator.program
        super().__init__(program.kernel, program.bands[number], simulator.ddr, simulator.instances, simulator.bytes)
        self.number, target, buffers = number, program.target, self.band.buffers.values()
        read = bounding(member.statement for member in self.band.members).keys()
        self.bounds = {name: self.ddr[name].reshape(self.kernel.tensors[name].shape) for name in read & self.ddr.keys()}
        self.private = {own.name for own in buffers if own.memory == target.vector.memory and self.band.mixed}
        self.sides = range(max(target.cube.vector_cores, 1) if target.cube and self.band.mixed else 1)
        self.side = 0
        self.turn: dict[tuple[str, int], int] = {}
        self._bound: list[dict[str, tuple[Any, Place]]] = [{} for _ in self.sides]
        self._copies: dict[tuple[str, int, int, int], Any] = {}
        # By name, vector core, and whether it is for i4: NumPy cannot view half a byte, so those buffers lie apart,
        # at twice their addresses.
        self.memories: dict[tuple[str, int, bool], Any] = {}
        rings = max((own.offset + own.bytes * own.copies for own in buffers if own.memory == DDR), default=0)
        for own in buffers:
            size, narrow = rings if own.memory == DDR else target.memory[own.memory].bytes, own.dtype.bits == 4
            for side in self.sides if own.name in self.private else [0]:
                name = own.memory + f" of vector core {side}" * bool(side) + " in nibbles" * narrow
                self.memories[own.memory, side, narrow] = simulator.memory(name, size << narrow)

    def run(self, values: list[int], window: Window) -> None:
        steps = list(trace(self.band, values, window, self.bounds))
        if not steps or (window and not any(instruction.performs for instruction, _ in steps)):
            return
        for (_, _, narrow), memory in self.memories.items():
            memory[:] = JUNK >> 4 * narrow
        self.turn.clear()
        self.core = values[-1]
        ahead = _prefetches(steps)
        fetched: set[tuple[int, int]] = set()
        pending: list[Compute] = []
        for at, (instruction, place) in enumerate(steps):
            try:
                self._switch(_side(instruction))
                if isinstance(instruction, Compute):
                    pending.append(instruction)
                    following = steps[at + 1][0] if at + 1 < len(steps) else None
                    if not self.band.recurrence:
                        self.compute(pending.pop(), place)
                    elif not isinstance(following, Compute):
                        self.interleave(pending, place)
                        pending = []
                elif isinstance(instruction, Rotate):
                    on_all = instruction.buffers[0] in self.private and not instruction.vector_core
                    for side in self.sides if on_all else [self.side]:
                        self._switch(side)
                        self._rotate(instruction, place)
                elif isinstance(instruction, Select):
                    self._select(instruction.buffers[0], instruction.slot.const, place)
                elif isinstance(instruction, Transfer):
                    if (own := (instruction.step, self.side)) not in fetched:
                        self.transfer(instruction, place)
                    fetched.discard(own)
                    if at in ahead:
                        self.transfer(instruction, ahead[at], self._copy(instruction.buffers[0], 1))
                        fetched.add(own)
            except Fault as fault:
                where = (
                    f"band {self.number}, core {values[-1]}, step {instruction.step}, buffer {instruction.buffers[0]}"
                )
                raise Fault(f"{where}: {fault}") from None

    def _switch(self, side: int) -> None:
        if side != self.side:
            self.side = side
            for name, (flat, place) in self._bound[side].items():
                self.bind(name, flat, place)

    def _copy(self, name: str, ahead: int = 0, slot: int = 0) -> Any:
        """One tile of the current copy of a buffer, or of a later one, in the memory's bytes."""
        storage, side = self.band.buffers[name], self.side * (name in self.private)
        copy, narrow = (self.turn.get((name, side), -1) + ahead) % storage.copies, storage.dtype.bits == 4
        if (key := (name, side, copy, slot)) not in self._copies:
            start, memory = storage.offset + copy * storage.bytes, self.memories[storage.memory, side, narrow]
            if not 0 <= start <= (len(memory) >> narrow) - storage.bytes:
                raise Fault(f"copy {copy} at bytes [{start}, {start + storage.bytes}) lies outside {storage.memory}")
            if not 0 <= slot < storage.packed:
                raise Fault(f"it packs {storage.packed} tiles, and tile {slot} is asked for")
            size = storage.bytes // storage.packed << narrow
            self._copies[key] = memory[(start << narrow) + slot * size :][:size].view(numpy_type(storage.dtype))
        return self._copies[key]

    def _rotate(self, rotate: Rotate, place: Place) -> None:
        name = rotate.buffers[0]
        key = (name, self.side * (name in self.private))
        self.turn[key] = self.turn.get(key, -1) + 1
        self._select(name, 0, place)
        if rotate.clear is not None:
            self.arrays[name].data[...] = rotate.clear

    def _select(self, name: str, slot: int, place: Place) -> None:
        self.bind(name, flat := self._copy(name, 0, slot), place)
        if name in self.private:
            self._bound[self.side][name] = flat, place


def _side(instruction: Instruction) -> int:
    return instruction.vector_core.const if instruction.vector_core else 0


def _prefetches(steps: Sequence[tuple[Instruction, Place]]) -> dict[int, Place]:
    """For each prefetch, the tile of its next run on the same core, unless its source is replaced before then."""
    ahead: dict[int, Place] = {}
    upcoming: dict[tuple[int, int], tuple[Transfer, Place]] = {}
    for at in range(len(steps) - 1, -1, -1):
        instruction, place = steps[at]
        if isinstance(instruction, Transfer) and instruction.prefetch:
            if (key := (instruction.step, _side(instruction))) in upcoming:
                ahead[at] = upcoming[key][1]
            upcoming[key] = instruction, place
        elif isinstance(instruction, Rotate | Select):
            upcoming = {s: u for s, u in upcoming.items() if u[0].in_ddr or u[0].far != instruction.buffers[0]}
    return ahead
