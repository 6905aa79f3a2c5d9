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

from autotile.lower.instances import Instances, Place
from autotile.lower.tile_program import Compute, Rotate, Select, TileProgram, Transfer
from autotile.lower.trace import Window, band_runs, runs_at, trace
from autotile.verify.arrays import Fault, numpy_type
from autotile.verify.unit import JUNK, Traffic, Unit


class Simulator:
    def __init__(self, program: TileProgram, ddr: Mapping[str, Any]) -> None:
        """`ddr` has each tensor as a flat array. An index from data that is out of range is clamped."""
        self.program, self.ddr = program, ddr
        self.memories = {name: np.empty(memory.bytes, np.uint8) for name, memory in program.target.memory.items()}
        self.instances = Instances()
        self.bytes: Traffic = Counter()
        self._cores = [_Core(self, number) for number in range(len(program.bands))]

    def run(self) -> None:
        for number, outer in band_runs(self.program):
            self.run_band(number, outer, {})

    def run_band(self, number: int, outer: Sequence[int], window: Window) -> None:
        """Cores run last to first: if the order mattered, it would show."""
        band = self.program.bands[number]
        self._cores[number].stored.clear()
        if runs_at(band, outer):
            for core in reversed(range(band.cores)):
                self._cores[number].run([*outer, core], window)


class _Core(Unit):
    def __init__(self, simulator: Simulator, number: int) -> None:
        program = simulator.program
        super().__init__(program.kernel, program.bands[number], simulator.ddr, simulator.instances, simulator.bytes)
        self.memories, self.number = simulator.memories, number
        read = {load.tensor for loop in self.band.loops if loop.ragged for load in loop.ragged.reads}
        self.bounds = {name: self.ddr[name].reshape(self.kernel.tensors[name].shape) for name in read & self.ddr.keys()}
        self.turn: dict[str, int] = {}
        self._copies: dict[tuple[str, int, int], Any] = {}
        self._used = {storage.memory for storage in self.band.buffers.values()}
        # NumPy cannot view half a byte, so i4 buffers lie in a memory of their own, at twice their addresses.
        narrow = {storage.memory for storage in self.band.buffers.values() if storage.dtype.bits == 4}
        self.nibbles = {name: np.empty(2 * len(self.memories[name]), np.uint8) for name in narrow}

    def run(self, values: list[int], window: Window) -> None:
        steps = list(trace(self.band, values, window, self.bounds))
        if not steps or (window and not any(instruction.performs for instruction, _ in steps)):
            return
        for memory in self._used:
            self.memories[memory][:] = JUNK
        for nibbles in self.nibbles.values():
            nibbles[:] = JUNK >> 4
        self.turn = dict.fromkeys(self.band.buffers, -1)
        # For each prefetch, the tile of its next run, unless its source is replaced before then.
        ahead: dict[int, Place] = {}
        upcoming: dict[int, tuple[Transfer, Place]] = {}
        for at in range(len(steps) - 1, -1, -1):
            instruction, place = steps[at]
            if isinstance(instruction, Transfer) and instruction.prefetch:
                if instruction.step in upcoming:
                    ahead[at] = upcoming[instruction.step][1]
                upcoming[instruction.step] = instruction, place
            elif isinstance(instruction, Rotate | Select):
                upcoming = {s: u for s, u in upcoming.items() if u[0].in_ddr or u[0].far != instruction.buffers[0]}

        fetched: set[int] = set()
        pending: list[Compute] = []
        for at, (instruction, place) in enumerate(steps):
            try:
                if isinstance(instruction, Compute):
                    pending.append(instruction)
                    following = steps[at + 1][0] if at + 1 < len(steps) else None
                    if not self.band.recurrence:
                        self.compute(pending.pop(), place)
                    elif not isinstance(following, Compute):
                        self.interleave(pending, place)
                        pending = []
                elif isinstance(instruction, Rotate):
                    self._rotate(instruction, place)
                elif isinstance(instruction, Select):
                    self._select(instruction.buffers[0], instruction.slot.const, place)
                elif isinstance(instruction, Transfer):
                    if instruction.step not in fetched:
                        self.transfer(instruction, place)
                    fetched.discard(instruction.step)
                    if at in ahead:
                        name = instruction.buffers[0]
                        self.transfer(instruction, ahead[at], self._copy(name, self.turn[name] + 1))
                        fetched.add(instruction.step)
            except Fault as fault:
                where = (
                    f"band {self.number}, core {values[-1]}, step {instruction.step}, buffer {instruction.buffers[0]}"
                )
                raise Fault(f"{where}: {fault}") from None

    def _copy(self, name: str, turn: int, slot: int = 0) -> Any:
        """One tile of one copy of a buffer, in the memory's bytes."""
        storage = self.band.buffers[name]
        key = (name, turn % storage.copies, slot)
        if key not in self._copies:
            start, memory = storage.offset + key[1] * storage.bytes, self.memories[storage.memory]
            if not 0 <= start <= len(memory) - storage.bytes:
                raise Fault(f"copy {key[1]} at bytes [{start}, {start + storage.bytes}) lies outside {storage.memory}")
            if not 0 <= slot < storage.packed:
                raise Fault(f"it packs {storage.packed} tiles, and tile {slot} is asked for")
            size = storage.bytes // storage.packed
            if storage.dtype.bits == 4:
                start, size, memory = 2 * start, 2 * size, self.nibbles[storage.memory]
            self._copies[key] = memory[start + slot * size :][:size].view(numpy_type(storage.dtype))
        return self._copies[key]

    def _rotate(self, rotate: Rotate, place: Place) -> None:
        name = rotate.buffers[0]
        self.turn[name] += 1
        self._select(name, 0, place)
        if rotate.clear is not None:
            self.arrays[name].data[...] = rotate.clear

    def _select(self, name: str, slot: int, place: Place) -> None:
        self.bind(name, self._copy(name, self.turn[name], slot), place)
