"""The least traffic of a GEMM by trying every resident tile. It shares no code with autotile."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from benchmarks.peers.problems import BUFFER, CUBE, GRANULE, OPERAND_BYTES, RESULT_BYTES, Answer, Problem
from benchmarks.peers.worker import Clock

Integers = NDArray[np.int64]
Best = tuple[int, str]


def search(problem: Problem, clock: Clock) -> Answer:
    with clock:
        return Answer(*min((_on_cube if problem.cube else _on_one_buffer)(problem)))


def _on_one_buffer(problem: Problem) -> Iterator[Best]:
    """One tensor's tile stays while the third loop runs, beside a line of the second and an element of the third."""
    m, n, k, _ = problem
    e, r = OPERAND_BYTES, RESULT_BYTES
    a, b, c = e * m * k, e * k * n, r * m * n
    for tile in range(1, m + 1):
        wide = _sizes(n)
        room = r * tile * wide + e * np.minimum(tile, wide) + e
        yield from _least(f"C {tile}x{{}}", wide, a * _trips(n, wide) + b * _trips(m, tile) + c, room <= BUFFER)
    deep = _sizes(k)
    spills = c * (2 * _trips(k, deep) - 1)  # written on every trip of k, and read back on all but the first
    for name, extent, held, streamed in (("A {0}x{{}}", m, a, b), ("B {{}}x{0}", n, b, a)):
        for tile in range(1, extent + 1):
            room = e * tile * deep + np.minimum(e * deep + r, r * tile + e)
            yield from _least(name.format(tile), deep, held + streamed * _trips(extent, tile) + spills, room <= BUFFER)


def _on_cube(problem: Problem) -> Iterator[Best]:
    """In blocks. C never spills, so either its tile stays in L0C, or a panel of an operand, all K deep, stays in L1."""
    m, n, k = (extent // GRANULE for extent in problem[:3])
    e, r = OPERAND_BYTES * GRANULE**2, RESULT_BYTES * GRANULE**2
    a, b, c = e * m * k, e * k * n, r * m * n
    for tile in range(1, m + 1):
        wide = _sizes(n)
        traffic = a * _trips(n, wide) + b * _trips(m, tile) + c
        yield from _least(f"C {tile * GRANULE}x{{}}", wide * GRANULE, traffic, r * tile * wide <= CUBE["L0C"])
    for name, extent, held, streamed in ((f"A {{}}x{problem.k}", m, a, b), (f"B {problem.k}x{{}}", n, b, a)):
        tiles = _sizes(extent)
        # The other operand passes a block at a time if L0C holds a whole line of C. If not, a line of it stays too.
        room = e * (tiles * k + np.where(r * tiles <= CUBE["L0C"], 1, k))
        yield from _least(name, tiles * GRANULE, held + streamed * _trips(extent, tiles) + c, room <= CUBE["L1"])


def _sizes(extent: int) -> Integers:
    return np.arange(1, extent + 1, dtype=np.int64)


def _trips(extent: int, tile: int | Integers) -> Integers:
    return -(-extent // np.asarray(tile, np.int64))


def _least(name: str, tiles: Integers, traffic: Integers, fits: NDArray[np.bool_]) -> Iterator[Best]:
    if fits.any():
        best = traffic[fits].argmin()
        yield int(traffic[fits][best]), name.format(tiles[fits][best])
