"""Runs a lowered plan on a user's arrays."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from autotile.check.arrays import NOT_IN_NUMPY, Array, Fault, numpy_type
from autotile.check.lowered import Lowered
from autotile.check.promises import check_promises
from autotile.check.reference import Reference
from autotile.check.simulator import Simulator
from autotile.check.tensors import allocate, elements, parameters, whole_box
from autotile.check.whole_run import Machine
from autotile.errors import InputError, unknown
from autotile.ir.affine import Affine
from autotile.ir.bounds import checked_bounds
from autotile.ir.dtypes import MINIFLOATS, Kind
from autotile.ir.isl import Isl
from autotile.ir.kernel import Kernel, Tensor

_KINDS = {"b": Kind.BOOL, "i": Kind.INT, "u": Kind.INT, "f": Kind.FLOAT, "c": Kind.COMPLEX}


def archive_bytes(arrays: Mapping[str, Any]) -> bytes:
    """Return an .npz file. Unlike numpy.savez, it takes any names, and gives the same bytes each time."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
    return stream.getvalue()


def execute(
    lowered: Lowered, arrays: Mapping[str, Any], machine: Callable[[dict[str, Any]], Machine] | None = None
) -> dict[str, Any]:
    """Return the outputs that the simulator gives, or else another `machine`.

    One that is not in `arrays` starts as zeros. A type that NumPy lacks comes back as float32 or int8.
    """
    tensors, known = lowered.program.kernel.tensors, parameters(lowered.program.kernel)
    if strangers := [name for name in arrays if name not in known]:
        raise unknown("tensor", strangers[0], known)
    read = (access.tensor for statement in lowered.source.statements for access in statement.accesses)
    if missing := [name for name in read if tensors[name].role == "input" and name not in arrays]:
        raise InputError(f"the array {missing[0]} is missing")
    checked_bounds(lowered.source, arrays)

    try:
        ddr = {name: _flat(t, arrays[name]) if name in arrays else allocate(t) for name, t in tensors.items()}
        with np.errstate(all="ignore"):
            _check_indices(lowered.source, ddr)
            check_promises(lowered.source, lowered.program.kernel, ddr)
            (machine(ddr) if machine else Simulator(lowered, ddr)).run()
    except MemoryError:
        raise InputError("the tensors do not fit in this machine's memory") from None
    except Fault as fault:
        raise InputError(str(fault)) from None
    outputs = {name: ddr[name].reshape(t.declared or t.shape) for name, t in tensors.items() if t.role == "output"}
    return {name: a.astype(NOT_IN_NUMPY.get(tensors[name].dtype, a.dtype), copy=False) for name, a in outputs.items()}


def _check_indices(kernel: Kernel, ddr: Mapping[str, Any]) -> None:
    """Raise if an index that is used is out of range. Only the untiled kernel can tell, as tiles gather them all."""
    subscripts = (index for s in kernel.statements for access in s.accesses for index in access.subscripts)
    if not all(isinstance(index, Affine) for index in subscripts):
        arrays = {}
        for name, tensor in kernel.tensors.items():
            values = elements(ddr[name], tensor, whole_box(tensor))
            arrays[name] = Array(values if tensor.role == "input" else values.copy(), [0] * values.ndim)
        Reference(kernel.statements, Isl(), strict=True).run(arrays)


def _flat(tensor: Tensor, array: Any) -> Any:
    shape, dtype = tensor.declared or tensor.shape, numpy_type(tensor.dtype)
    if array.shape != shape and not array.size == 1 == np.prod(shape):
        raise InputError(f"the array {tensor.name} has shape {list(array.shape)}, not {list(shape)}")
    if tensor.dtype in NOT_IN_NUMPY and array.dtype in (dtype, np.dtype(f"V{dtype.itemsize}")):
        array = array.view(dtype)  # numpy.savez keeps such a type as raw bytes
    elif array.dtype.kind not in _KINDS or _KINDS[array.dtype.kind] > tensor.dtype.kind:
        raise InputError(f"the array {tensor.name} holds {array.dtype}, not {tensor.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C", copy=tensor.role == "output")
    if converted.dtype != array.dtype:
        # A float may be rounded, but not to infinity.
        lost = converted != array if tensor.dtype.kind is Kind.INT else np.isfinite(array) & ~np.isfinite(converted)
        if tensor.dtype in MINIFLOATS:  # one with no inf or NaN would turn those into numbers
            found = converted.astype(np.float32)
            lost |= (
                ~(np.abs(array) <= MINIFLOATS[tensor.dtype]) & (found != array) & ~(np.isnan(array) & np.isnan(found))
            )
        if lost.any():
            at = np.unravel_index(lost.argmax(), lost.shape)
            element = f"{tensor.name}[{', '.join(map(str, at))}]" if at else tensor.name
            cause = f"the array {tensor.name} has values that {tensor.dtype} cannot hold"
            raise InputError(f"{cause}: {element} is {array[at]}")
    return converted.reshape(-1)
