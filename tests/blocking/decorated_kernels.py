"""Launches kernels under `choose_blocks`. It runs in the toolchain's Python, given the paths that autotile needs."""

import math
import sys

import numpy as np
import triton
import triton.language as tl

sys.path += sys.argv[1:]
from autotile import choose_blocks

FACTOR = tl.constexpr(2.0)


class Array:
    """What the interpreter asks of a tensor."""

    device = "cpu"

    def __init__(self, array):
        self.array, self.data, self.shape, self.dtype = array, self, array.shape, array.dtype

    def data_ptr(self):
        return self.array.ctypes.data

    def cpu(self):
        return self

    def to(self, device):
        return self

    def copy_(self, other):
        pass


@triton.jit
def doubled(x):
    return x * FACTOR


@choose_blocks("BLOCK", key=["n"])
@triton.heuristics({"EVEN": lambda given: given["n"] % given["BLOCK"] == 0})
@triton.jit
def double(X, Y, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if EVEN:
        tl.store(Y + at, doubled(tl.load(X + at)))
    else:
        tl.store(Y + at, doubled(tl.load(X + at, mask=at < n)), mask=at < n)


@choose_blocks("BLOCK", key=["rows"])
@triton.jit
def row_sums(X, S, rows, n, BLOCK: tl.constexpr):
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.arange(0, BLOCK)
        tl.store(S + row, tl.sum(tl.load(X + row * n + at, mask=at < n, other=0)))


def main():
    grids = (
        lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),),
        lambda meta: (math.ceil(meta["n"] / meta["BLOCK"]),),
    )
    for n, grid in zip((100_003, 98_304), grids, strict=True):
        x, y = np.arange(n + 8, dtype="f4"), np.zeros(n + 8, "f4")
        double[grid](Array(x), Array(y), n)
        assert (y[:n] == 2 * x[:n]).all() and not y[n:].any()
        assert 16 <= triton.cdiv(n, double.best_config.blocks["BLOCK"]) <= 96

    # A row that is not in the key outgrows the block that was chosen first.
    for n, block in ((40, 40), (24, 40), (1000, 1000), (24, 40)):
        x, sums = np.ones((6, n), "f4"), np.zeros(6, "f4")
        row_sums[(2,)](Array(x), Array(sums), 6, n=n)
        assert (sums == n).all() and row_sums.best_config.blocks == {"BLOCK": block}, row_sums.best_config


main()
