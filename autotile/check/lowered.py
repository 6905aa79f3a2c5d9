"""What the checker is given."""

from __future__ import annotations

from msgspec import Struct

from autotile.ir.kernel import Kernel
from autotile.ir.tile_program import TileProgram
from autotile.targets.schema import Target


class Lowered(Struct, frozen=True):
    source: Kernel  # as it was read
    target: Target
    nest: TileProgram  # before it was pipelined and synchronised
    program: TileProgram
