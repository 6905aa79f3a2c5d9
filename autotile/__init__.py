"""Polyhedral auto-tiling for NPUs with software-managed memories.

>>> import autotile
>>> plan = autotile.tile("matmul_cast", target="ascend910", fix={"m": 128})
>>> plan.status, plan.bands[0].flows["A"]
('optimal', ['DDR', 'L1', 'L0A'])
"""

from autotile import te
from autotile.api.many_sizes import common_tiles, tiling_function
from autotile.api.planning import pack, packing, regions, tile, unroll
from autotile.errors import Error, Infeasible, InputError
from autotile.frontends.decorated import kernel
from autotile.graph.scheduling import schedule
from autotile.ir.dtypes import bf16, bool_, complex64, f16, f32, f64, i4, i8, i16, i32, i64, u8, u32
from autotile.ir.kernel import Kernel
from autotile.ir.plan import Plan
from autotile.ir.timetable import BufferUsageTimetable

__version__ = "0.1.0"

__all__ = [
    "BufferUsageTimetable",
    "Error",
    "Infeasible",
    "InputError",
    "Kernel",
    "Plan",
    "bf16",
    "bool_",
    "common_tiles",
    "complex64",
    "f16",
    "f32",
    "f64",
    "i4",
    "i8",
    "i16",
    "i32",
    "i64",
    "kernel",
    "pack",
    "packing",
    "regions",
    "schedule",
    "te",
    "tile",
    "tiling_function",
    "u8",
    "u32",
    "unroll",
]  # fmt: skip
