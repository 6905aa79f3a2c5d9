"""Checks the arrays that a user gives for the bounds of ragged loops."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from autotile.errors import InputError
from autotile.ir.expr import show
from autotile.ir.kernel import Kernel, Statement, Tensor
from autotile.ir.ragged import Ragged
from autotile.ir.spread import bounding, group_points


def checked_bounds(kernel: Kernel, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arrays that ragged bounds read. Raise if a range takes a subscript out of bounds or offsets fall."""
    loops = {(bound, s.domain): (s, bound) for s in kernel.statements for bound in s.ragged}.values()
    names = bounding(kernel.statements)
    if missing := [name for name in names if name not in arrays]:
        raise InputError(f"the array {missing[0]} is missing")
    data = {name: integer_array(kernel.tensors[name], arrays[name]) for name in names}
    for statement, ragged in loops:
        _check_range(statement, ragged, data)
    return data


def _check_range(statement: Statement, ragged: Ragged, data: Mapping[str, Any]) -> None:
    point, hull = group_points(statement, ragged), ragged.hull
    start, stop = np.broadcast_arrays(*np.atleast_1d(*ragged.bounds(data, point)))
    outside = (stop > start) & ((start < hull.start) | (stop > hull.stop))
    falling = (stop < start) & (ragged.consecutive is not None)
    for wrong, cause in ((falling, "offsets must not fall"), (outside, f"it must stay in [{hull.start}, {hull.stop})")):
        if wrong.any():
            at = wrong.argmax()
            where = "".join(f"at {statement.loops[k]} = {values[at]}, " for k, values in point.items())
            reads = " and ".join(show(load, statement.loops) for load in ragged.reads)
            name = statement.loops[ragged.loop]
            raise InputError(f"{where}{name} runs from {start[at]} to {stop[at]} by {reads}; {cause}")


def integer_array(tensor: Tensor, given: Any) -> Any:
    """Return the given values as an int64 array of the tensor's shape. Raise if their type or shape is wrong."""
    try:
        array = np.asarray(given)
    except ValueError:
        raise InputError(f"the array {tensor.name} is not rectangular") from None
    if array.dtype.kind not in "iub":
        raise InputError(f"the array {tensor.name} holds {array.dtype}, not {tensor.dtype}")
    if array.shape != (shape := tensor.declared or tensor.shape) and not array.size == 1 == np.prod(shape):
        raise InputError(f"the array {tensor.name} has shape {list(array.shape)}, not {list(shape)}")
    return array.astype(np.int64).reshape(tensor.shape)
