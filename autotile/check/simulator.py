"""Runs a tile program as it is written, on the memories and addresses that it names.

Each memory is a byte array of its real size, which a core finds full of junk. Data enters it only through the
program's transfers, and is computed only there. Instructions run in order, so signals and waits have no effect.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autotile.check.arrays import Fault, numpy_type
from autotile.check.executor import JUNK, Executor, Traffic, core_order
from autotile.check.instructions import buffer_of
from autotile.check.lowered import Lowered
from autotile.ir.tile_program import Band, Buffer, Instruction, View
from autotile.ir.trace import Window, band_runs, follow, ragged_bounds, start_values, working_cores
from autotile.targets.schema import DDR


class Simulator:
    def __init__(self, lowered: Lowered, ddr: Mapping[str, Any]) -> None:
        """`ddr` has each tensor as a flat array."""
        self.program, self.target = lowered.program, lowered.target
        self.bytes: Traffic = Counter()
        self.executor = Executor(lowered, ddr, self.bytes)
        # By name, vector core, and whether it is for i4. NumPy cannot view half a byte, so those buffers lie apart,
        # at twice their addresses.
        self.memories: dict[tuple[str, int, bool], Any] = {}
        self._rings = max((band.ring_bytes for band in self.program.bands), default=0)
        self._tiles: dict[tuple[int, str, int, int, int], Any] = {}
        self._junk: set[tuple[str, int, bool]] = set()  # the memories that the current core has been given
        self._bounds = ragged_bounds(self.program, ddr)

    def run(self) -> None:
        for band, outer in band_runs(self.program):
            self.run_band(band, outer)

    def run_band(self, band: Band, outer: Sequence[int], window: Window | None = None) -> None:
        """With a window, only those tiles run, and only on the cores that have work in them."""
        working = working_cores(band, outer, self._bounds, window) if window else range(band.cores)
        for core in (core for core in core_order(band) if core in working):
            self._junk.clear()
            values = start_values(band, outer, core)
            for node in follow(band.body, values, self._bounds, window):
                if isinstance(node, Instruction):
                    self._execute(band, node, values)
        self.executor.finish()

    def _execute(self, band: Band, instruction: Instruction, values: Sequence[int]) -> None:
        try:
            views = (view for view in instruction.views if view.buffer in band.buffers)
            tiles = {view.buffer: self._tile(band, view, values) for view in views}
            self.executor.execute(band, instruction, values, tiles)
        except Fault as fault:
            where = f"band {band.number}, core {values[band.core]}, step {instruction.step}"
            raise Fault(f"{where}, buffer {buffer_of(band, instruction)}: {fault}") from None

    def _tile(self, band: Band, view: View, values: Sequence[int]) -> Any:
        """The elements of a view, in the bytes of its memory."""
        buffer, slot = band.buffers[view.buffer], view.slot.evaluate(values)
        copy = view.turn.evaluate(values) % buffer.copies if buffer.copies > 1 else 0
        vector_core = view.vector_core.evaluate(values) if view.vector_core else 0
        narrow = buffer.dtype.bits == 4
        memory = self._memory(buffer, vector_core, narrow)
        if (key := (band.number, buffer.name, vector_core, copy, slot)) not in self._tiles:
            start = buffer.offset + copy * buffer.bytes
            if not 0 <= start <= (len(memory) >> narrow) - buffer.bytes:
                raise Fault(f"copy {copy} at bytes [{start}, {start + buffer.bytes}) lies outside {buffer.memory}")
            if not 0 <= slot < buffer.packed:
                raise Fault(f"{buffer.name} packs {buffer.packed} tiles, and tile {slot} is asked for")
            size = buffer.bytes // buffer.packed << narrow
            self._tiles[key] = memory[(start << narrow) + slot * size :][:size].view(numpy_type(buffer.dtype))
        return self._tiles[key]

    def _memory(self, buffer: Buffer, vector_core: int, narrow: bool) -> Any:
        """The cores take turns at one array for each memory. It turns to junk when the next one first uses it."""
        if (key := (buffer.memory, vector_core, narrow)) not in self._junk:
            if key not in self.memories:
                size = self._rings if buffer.memory == DDR else self.target.memory[buffer.memory].bytes
                self.memories[key] = np.empty(size << narrow, np.uint8)
            self.memories[key][:] = JUNK >> 4 if narrow else JUNK
            self._junk.add(key)
        return self.memories[key]
