"""The shipped kernels that a benchmark can plan."""

from __future__ import annotations

from autotile.frontends.source import load_kernel, shipped_kernels
from autotile.ir.dtypes import MINIFLOATS


def without_narrow_floats() -> list[str]:
    """Return their names. Only the 950 has fp8, and Triton's compiler takes it on no chip."""
    kernels = {name: load_kernel(name, {}) for name in shipped_kernels()}
    return [name for name, k in kernels.items() if not any(t.dtype in MINIFLOATS for t in k.tensors.values())]
