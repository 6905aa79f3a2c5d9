"""Contents that use all the bits of their types. Sixteenths and small integers survive any cast, even a wrong one."""

from __future__ import annotations

from typing import Any

import numpy as np

from autotile.ir.dtypes import DType, Kind


def with_all_digits(values: Any, dtype: DType, generator: np.random.Generator) -> Any:
    """Floats, each made larger by up to a sixteenth. Other types stay as they are."""
    if dtype.kind < Kind.FLOAT:
        return values
    real = np.float64 if dtype.name == "f64" else np.float32
    return (values * (1 + generator.random(np.shape(values), real) / 16)).astype(values.dtype)


def with_nans(values: Any) -> Any:
    """A copy, with NaN for its first and last elements."""
    values = np.array(values)
    values.flat[[0, -1] if values.size else []] = np.nan
    return values


def enlarged(values: Any, dtype: DType, generator: np.random.Generator) -> Any:
    """Integers of the same signs, from all over their type's range."""
    signed = dtype.name.startswith("i")
    sizes = generator.integers(1, 1 << min(dtype.bits - signed, 62), np.shape(values), f"i{min(dtype.bits // 4, 8)}")
    return np.where(values.astype(np.int8) < 0, -sizes, sizes).astype(values.dtype)
