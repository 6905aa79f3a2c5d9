"""What planning takes from a user's arrays: the contents of ragged bounds."""

from __future__ import annotations

import math
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import structs

from autotile.errors import InputError, check_known
from autotile.ir.bounds import checked_bounds, integer_array
from autotile.ir.dtypes import Kind
from autotile.ir.kernel import Kernel

Inputs = Mapping[str, Any] | str | os.PathLike[str] | None


def read_arrays(inputs: Inputs) -> dict[str, Any]:
    if isinstance(inputs, Mapping | None):
        return dict(inputs or {})
    if not isinstance(inputs, str | os.PathLike):
        raise InputError(f"inputs is a {type(inputs).__name__}, not a path or a mapping of arrays")
    try:
        archive = np.load(inputs, allow_pickle=False)
        if not isinstance(archive, np.lib.npyio.NpzFile):
            raise InputError("it holds one bare array; save named ones with numpy.savez", str(inputs))
        with archive:
            return dict(archive)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror or error}", str(inputs)) from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError("not an .npz file of numeric arrays", str(inputs)) from None


def with_sample(kernel: Kernel, arrays: Mapping[str, Any]) -> Kernel:
    """Return the kernel with the arrays that its ragged bounds read as its sample. Other arrays may be left out."""
    check_known("tensor", arrays, [name for name, tensor in kernel.tensors.items() if tensor.role != "temporary"])
    sample = {name: array.ravel().tolist() for name, array in checked_bounds(kernel, arrays).items()} if arrays else {}
    return structs.replace(kernel, sample=sample)


def stored_sample(kernel: Kernel, sample: Mapping[str, list[int]]) -> dict[str, Any]:
    """Return a plan's flat sample as arrays, or no arrays if the kernel's sizes no longer match it."""
    shapes = {name: kernel.tensors[name].shape for name in sample if name in kernel.tensors}
    if any(name not in shapes or len(values) != math.prod(shapes[name]) for name, values in sample.items()):
        return {}
    return {name: np.reshape(values, shapes[name]) for name, values in sample.items()}


def integer_inputs(kernel: Kernel, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Return the integer and bool inputs among the arrays (indices, bounds, flags), in the shapes of their tensors."""
    tensors = (kernel.tensors[name] for name in arrays)
    return {
        t.name: integer_array(t, arrays[t.name]) for t in tensors if t.role == "input" and t.dtype.kind < Kind.FLOAT
    }
