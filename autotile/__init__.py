"""Polyhedral auto-tiling for NPUs with software-managed memories.

>>> import autotile
>>> plan = autotile.tile("matmul_cast", target="ascend910", fix={"m": 128})
>>> plan.status, plan.bands[0].flows["A"]
('optimal', ['DDR', 'L1', 'L0A'])
"""

# ruff: noqa: F403, F405

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "BufferUsageTimetable", "CheckFailed", "Error", "Infeasible", "InputError", "Kernel", "Plan", "Target",
    "Verification", "bf16", "blocks", "bool_", "calibrate", "choose_blocks", "common_tiles", "complex64", "e8m0",
    "emit", "explain", "f4e2m1", "f8e4m3", "f8e5m2", "f16", "f32", "f64", "i4", "i8", "i16", "i32", "i64", "kernel",
    "load_target", "pack", "packing", "regions", "run", "schedule", "te", "tile", "tile_program", "tiling_function",
    "u8", "u16", "u32", "u64", "unroll", "verify",
]  # fmt: skip

if TYPE_CHECKING:
    from autotile import te
    from autotile.api.public import *
else:

    def __getattr__(name):
        """The names are loaded at the first use of one, so that `import autotile` takes no time."""
        if name not in __all__:
            raise AttributeError(f"module 'autotile' has no attribute {name!r}")
        return import_module("autotile.te") if name == "te" else getattr(import_module("autotile.api.public"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
