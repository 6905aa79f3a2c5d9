"""Writes composite descriptions for tests."""

import numpy as np

from benchmarks.composites import composite, matmul, op, tensor

__all__ = ["composite", "const", "matmul", "op", "tensor", "to_nz"]


def to_nz(x):
    *batch, rows, columns = x.shape
    return np.moveaxis(x.reshape(*batch, rows // 16, 16, columns // 16, 16), -2, -4)


def const(value, dtype="float32"):
    return tensor("constant", [1], dtype) | {"value": value}
