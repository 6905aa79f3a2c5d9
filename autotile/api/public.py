"""Gathers the names of `autotile.__all__`, which the package loads when one is first used."""

# ruff: noqa: F401
# mypy: implicit-reexport

from autotile.api.analysis import pack, packing, regions
from autotile.api.blocks import blocks, choose_blocks
from autotile.api.calibrating import calibrate
from autotile.api.checking import Verification, run, verify
from autotile.api.emitting import emit
from autotile.api.plans import common_tiles, explain, tile, tile_program, tiling_function, unroll
from autotile.errors import CheckFailed, Error, Infeasible, InputError
from autotile.frontends.nest.decorated import kernel
from autotile.graph.scheduling import schedule
from autotile.ir.dtypes import (
    bf16,
    bool_,
    complex64,
    e8m0,
    f4e2m1,
    f8e4m3,
    f8e5m2,
    f16,
    f32,
    f64,
    i4,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)
from autotile.ir.kernel import Kernel
from autotile.ir.plan import Plan
from autotile.ir.timetable import BufferUsageTimetable
from autotile.targets.reader import load_target
from autotile.targets.schema import Target
