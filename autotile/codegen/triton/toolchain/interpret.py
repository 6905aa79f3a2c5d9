"""Calls a module's launcher in Triton's interpreter, on tensors that are files.

The interpreter is mended first. It computes on the bits of bf16 as if they were integers, in products and atomics too.
It checks no address, widens sums of integers, spreads a comparison of two floats as a float, and lacks `~` for masks
and `%` for floats.
"""

from __future__ import annotations

import json
import os
import runpy
import sys
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

_BF16 = np.dtype(ml_dtypes.bfloat16)
_COMBINED = {
    "ADD": np.add,
    "FADD": np.add,
    "MAX": np.maximum,
    "UMAX": np.maximum,
    "MIN": np.minimum,
    "UMIN": np.minimum,
}
_extents: list[tuple[int, int]] = []  # the addresses of each tensor


class Tensor:
    """What the interpreter asks of a tensor."""

    device = "cpu"

    def __init__(self, file: str, dtype: str, shape: list[int]) -> None:
        self.bytes = np.memmap(file, np.uint8, "r+") if os.path.getsize(file) else np.empty(0, np.uint8)
        self.dtype, self.shape, self.data = np.dtype(dtype), tuple(shape), self
        _extents.append((self.data_ptr(), self.data_ptr() + len(self.bytes)))

    def data_ptr(self) -> int:
        return int(self.bytes.ctypes.data)

    def cpu(self) -> Tensor:
        return self

    def to(self, device: str) -> Tensor:
        return self

    def copy_(self, other: Tensor) -> None:
        """The kernel has written in place."""


def _check(pointers: Any, mask: Any) -> None:
    if (used := pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]).size:
        low, high = int(used.min()), int(used.max())
        if not any(start <= low and high < stop for start, stop in _extents):
            raise IndexError("a load or a store reaches outside its tensor")


def mend() -> None:
    numpy_type, load, store = interpreter._get_np_dtype, interpreter._interpreter.load, interpreter._interpreter.store
    reduce, atomic = ReduceOps.apply_impl, InterpreterBuilder.create_atomic_rmw

    def held_as(dtype: Any) -> Any:
        return _BF16 if dtype.scalar == tl.bfloat16 else numpy_type(dtype)

    def masked_load(_: Any, pointers: Any, mask: Any, other: Any, *hints: Any) -> Any:
        """What is masked off, and has no `other`, is junk on a chip."""
        _check(pointers, mask)
        dtype, bits = held_as(pointers.get_element_ty()), f"u{held_as(pointers.get_element_ty()).itemsize}"
        rest = np.full(pointers.data.shape, -1).astype(bits) if other is None else other.data.view(bits)
        return TensorHandle(load(pointers.data, mask.data, rest, np.dtype(bits)).view(dtype), pointers.get_element_ty())

    def masked_store(_: Any, pointers: Any, value: Any, mask: Any, *hints: Any) -> None:
        _check(pointers, mask)
        store(pointers.data, np.ascontiguousarray(value.data).view(f"u{value.data.itemsize}"), mask.data)

    def combined(builder: Any, op: Any, pointers: Any, value: Any, mask: Any, *order: Any) -> Any:
        if op.name not in _COMBINED:
            return atomic(builder, op, pointers, value, mask, *order)
        old = masked_load(builder, pointers, mask, None)
        masked_store(builder, pointers, TensorHandle(_COMBINED[op.name](old.data, value.data), value.dtype), mask)
        return old

    def dot(_: Any, left: Any, right: Any, start: Any, *precision: Any) -> Any:
        exact = np.float64 if start.data.dtype.kind == "i" else np.float32
        product = left.data.astype(exact) @ right.data.astype(exact)
        return TensorHandle(product.astype(start.data.dtype) + start.data, start.dtype.scalar)

    def reduced(operation: Any, inputs: Any) -> Any:
        """Triton for Ascend has its own maximum, which the interpreter would call for each element."""
        if "_elementwise_max" in operation.combine_fn.__name__:
            return operation.min_max(inputs[0], np.max)
        if "_elementwise_min" in operation.combine_fn.__name__:
            return operation.min_max(inputs[0], np.min)
        result = reduce(operation, inputs)
        result.handle.data = result.handle.data.astype(inputs[0].handle.data.dtype)  # NumPy widens a sum of integers
        return result

    interpreter._get_np_dtype, ReduceOps.apply_impl = held_as, reduced
    for name, method in {
        "create_masked_load": masked_load,
        "create_masked_store": masked_store,
        "create_atomic_rmw": combined,
        "create_dot": dot,
        "cast_impl": lambda _, value, dtype: TensorHandle(value.data.astype(held_as(dtype)), dtype.scalar),
        "get_bf16": lambda _, value: TensorHandle(np.array([value], _BF16), tl.bfloat16),
        "create_splat": lambda _, value, shape: TensorHandle(np.full(shape, value.data.flat[0]), value.dtype.scalar),
        "get_int1_ty": lambda _: tl.int1,
        "get_all_ones_value": lambda _, dtype: TensorHandle(~np.zeros(1, held_as(dtype)), dtype.scalar),
        "create_mod": InterpreterBuilder.create_frem,
    }.items():
        setattr(InterpreterBuilder, name, method)


if __name__ == "__main__":
    asked = json.load(sys.stdin)
    mend()
    tensors = [Tensor(**tensor) if isinstance(tensor, dict) else tensor for tensor in asked["tensors"]]
    workspace = {name: Tensor(**tensor) for name, tensor in asked["workspace"].items()}
    with np.errstate(all="ignore"):
        runpy.run_path(sys.argv[1])[asked["launcher"]](*tensors, workspace=workspace)
