"""Gathers the names of `autotile.__all__`, which the package loads when one is first used."""

# ruff: noqa: F401
# mypy: implicit-reexport

from autotile.api.analysis import pack, packing, regions
from autotile.api.calibrating import calibrate
from autotile.api.checking import Verification, run, verify
from autotile.api.emitting import emit
from autotile.api.plans import common_tiles, explain, tile, tile_program, tiling_function, unroll
from autotile.errors import CheckFailed, Error, Infeasible, InputError
from autotile.frontends.decorated import kernel
from autotile.graph.scheduling import schedule
from autotile.ir.dtypes import bf16, bool_, complex64, f16, f32, f64, i4, i8, i16, i32, i64, u8, u32
from autotile.ir.kernel import Kernel
from autotile.ir.plan import Plan
from autotile.ir.timetable import BufferUsageTimetable
from autotile.targets.reader import load_target
from autotile.targets.schema import Target
