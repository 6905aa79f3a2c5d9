"""Follows which core stores which elements, on a chip whose stores write whole blocks.

A run of at least a block ends with a block that overlaps its own data. A shorter one takes the rest of its block
along, as the core has read it. That loses whatever another core stores there in the same band, so each stretch of
elements needs a block's room between its neighbours. A tensor is allocated in whole blocks.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from autotile.ir.kernel import Tensor


class Overrun(NamedTuple):
    tensor: str
    core: int
    stored: range  # flat elements
    beyond: range  # the rest of the block that starts with them
    block_bytes: int


class StoredBlocks:
    """Collects the stores of one run of one band, and finds those that would overwrite another core's results."""

    def __init__(self) -> None:
        self._bursts: dict[tuple[Tensor, int], list[Any]] = defaultdict(list)  # rows of start, stop and core

    def add(self, tensor: Tensor, core: int, addresses: Any, block_bytes: int) -> None:
        """Records a store of the flat elements in the array `addresses`."""
        ordered = np.sort(addresses, axis=None, kind="stable")
        ends = np.flatnonzero(np.diff(ordered) > 1)
        starts, stops = ordered[np.append(0, ends + 1)], ordered[np.append(ends, -1)] + 1
        self._bursts[tensor, block_bytes].append(np.stack([starts, stops, np.full_like(starts, core)]))

    def overruns(self) -> Iterator[Overrun]:
        for (tensor, block_bytes), found in self._bursts.items():
            block = block_bytes * 8 // tensor.dtype.bits
            bursts = np.concatenate(found, axis=1)
            starts, stops, cores = bursts[:, np.argsort(bursts[0], kind="stable")]
            firsts = np.flatnonzero(np.diff(cores, prepend=-1))  # of the stretches that one core has to itself
            starts, stops, cores = starts[firsts], np.maximum.reduceat(stops, firsts), cores[firsts]
            allocated = -(-math.prod(tensor.shape) // block) * block
            room = np.maximum(np.append(starts[1:], allocated), stops) - np.minimum(np.append(0, stops[:-1]), starts)
            for k in np.flatnonzero(room < block).tolist():
                start, stop = int(starts[k]), int(stops[k])
                yield Overrun(tensor.name, int(cores[k]), range(start, stop), range(stop, start + block), block_bytes)
