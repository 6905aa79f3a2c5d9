"""One set of contents, on which the reference can run as often as it is asked to."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import structs

from autotile.check.arrays import Array, numpy_type
from autotile.check.executor import JUNK
from autotile.check.reference import Reference
from autotile.check.rounding import nudged
from autotile.check.tensors import Box, allocate, whole_box, window
from autotile.ir.kernel import Tensor


def part(array: Array, box: Sequence[range]) -> Any:
    """A view of these elements."""
    ends = zip(box, array.origin, strict=True)
    return array.data[(*(slice(values.start - start, values.stop - start) for values, start in ends), ...)]


def fill_with_junk(values: Any) -> None:
    values.reshape(-1).view(np.uint8)[:] = JUNK


class Trial:
    def __init__(
        self,
        reference: Reference,
        tensors: Mapping[str, Tensor],
        domains: Mapping[str, str] | None = None,
        held: Mapping[str, Box] | None = None,
    ) -> None:
        """With `domains` only those instances run, and with `held` only those boxes of the tensors exist."""
        self.reference, self.tensors, self.domains = reference, tensors, domains
        self.held = held or {name: whole_box(tensor) for name, tensor in tensors.items()}
        self.pieces: list[tuple[str, Box, Any]] = []  # a tensor, a box, its values. All else is zero

    def fill(self, name: str, box: Box, values: Any) -> None:
        self.pieces.append((name, box, np.asarray(values, numpy_type(self.tensors[name].dtype), order="C")))

    def ddr(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """The contents, as the simulator of a program with these tensors takes them."""
        ddr = {name: allocate(tensor) for name, tensor in tensors.items()}
        for name, box, values in self.pieces:
            array, index = window(ddr[name], self.tensors[name], box)
            array[index] = values
        return ddr

    def arrays(self) -> dict[str, Array]:
        """The contents, as the reference takes them."""
        arrays, written = {}, {statement.write.tensor for statement in self.reference.statements}
        for name, box in self.held.items():
            shape = tuple(map(len, box))
            zeros = allocate(structs.replace(self.tensors[name], shape=shape))[: math.prod(shape)]
            arrays[name] = Array(zeros.reshape(shape), [values.start for values in box])
        counts = Counter(name for name, _, _ in self.pieces)
        for name, box, values in self.pieces:
            if box == self.held[name] and counts[name] == 1 and name not in written:  # no copy is needed
                arrays[name] = Array(values, arrays[name].origin)
            else:
                part(arrays[name], box)[...] = values
        return arrays

    def run(self, arrays: Mapping[str, Array]) -> None:
        if self.domains != {}:  # the reference would take that for all
            self.reference.run(arrays, self.domains)

    def rounded_otherwise(self, seed: int) -> dict[str, Array] | None:
        """What the reference leaves if its sums are nudged. None if it has none."""
        statements, tables = nudged(self.reference.statements, seed)
        if not tables or self.domains == {}:
            return None
        arrays = self.arrays()
        Reference(statements, self.reference.isl).run(arrays | tables, self.domains)
        return arrays
