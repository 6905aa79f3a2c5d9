"""Where a transfer's far end lies in DDR: in its tensor, or for partial results, in one slice of the workspace."""

from __future__ import annotations

import math
from collections.abc import Iterable

from autotile.ir.descriptors import Descriptor, Layout
from autotile.ir.kernel import Kernel
from autotile.lower.tile_program import Transfer


def layout_in_ddr(kernel: Kernel, transfer: Transfer) -> Layout:
    tensor = kernel.tensors[transfer.far]
    shape = kernel.tensors[transfer.workspace].shape[1:] if transfer.workspace and tensor.shape else tensor.shape
    return Layout.of(shape, tensor.fractal)


def in_slice(kernel: Kernel, transfer: Transfer, descriptors: Iterable[Descriptor]) -> list[Descriptor]:
    """Moved to the slice of the part that the transfer stores, if it stores one."""
    if not transfer.workspace or not transfer.part:
        return list(descriptors)
    start = transfer.part.const * math.prod(kernel.tensors[transfer.workspace].shape[1:])
    return [descriptor._replace(far=descriptor.far + start) for descriptor in descriptors]
