"""What must hold of a band's transfers: each takes a path that the target has, and asks no more than it can do."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from autotile.ir.affine import Affine
from autotile.ir.descriptors import Layout
from autotile.ir.expr import Expr, Load, iterators, walk
from autotile.ir.kernel import Tensor
from autotile.lower.instances import Instances
from autotile.lower.tile_program import BandProgram, Compute, Storage, Transfer
from autotile.lower.transfers import Transfers, origin_of
from autotile.targets.schema import DDR, Target

_DESCRIPTORS = 64  # of each transfer. All its descriptors have the same strides


def _transfers(band: BandProgram) -> list[Transfer]:
    return [instruction for instruction, _ in band.instructions() if isinstance(instruction, Transfer)]


def paths(band: BandProgram, target: Target) -> Iterator[str]:
    """The cube wants k innermost in both matrices, so a transfer that finds one otherwise must transpose it."""
    products = [i for i, _ in band.instructions() if isinstance(i, Compute) and i.on_cube]
    for transfer in _transfers(band):
        near, way = band.buffers[transfer.buffers[0]], "->".join(transfer.memories)
        path = target.between(*transfer.memories)
        if path is None:
            yield f"step {transfer.step} moves {near.tensor} by {way}, and the target has no such path"
            continue
        if not path.can_transpose(near.dtype.name) and _transposes(band, transfer, products, target):
            yield f"step {transfer.step} transposes {near.tensor} by {way}, which cannot transpose {near.dtype}"


def _transposes(band: BandProgram, transfer: Transfer, products: Sequence[Compute], target: Target) -> bool:
    near = band.buffers[transfer.buffers[0]]
    if not target.cube or not products or transfer.outward:
        return False
    if near.memory == target.cube.staging and transfer.memories[0] == DDR:
        return near.transposed
    for product in (product for product in products if near.name in product.buffers[1:]):
        if transfer.in_ddr:
            reads = (node for node in walk(product.action.value) if isinstance(node, Load))
            source, subscripts = near, next(load.subscripts for load in reads if load.tensor == near.name)
        else:
            source, subscripts = band.buffers[transfer.far], transfer.routes[0].far
        if not _k_runs_along_rows(source, subscripts, product):
            return True
    return False


def _k_runs_along_rows(source: Storage, subscripts: Sequence[Expr], product: Compute) -> bool:
    """Whether k steps through the rows of what a transfer reads, and no other loop of the product steps more finely."""
    *_, (k,) = product.sides
    others = {loop for side in product.sides[:2] for loop in side if len(side) == 1}
    dims = list(zip(subscripts, source.box, strict=True))
    for index, span in dims if source.transposed else reversed(dims):
        if k in iterators(index):
            steps = dict(index.terms) if isinstance(index, Affine) else {}
            return all(abs(steps[loop]) >= abs(steps.get(k, 1)) for loop in others if loop in steps)
        if span.size > 1 or others & iterators(index):
            return False
    return False


def pitch(band: BandProgram, target: Target, tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """No descriptor of a whole tile strides further through a row-major tensor than its path can."""
    place = [
        *(
            range(loop.start, loop.start + min(t[0], loop.extent))
            for loop, t in zip(band.loops, band.tiles, strict=True)
        ),
        *(range(loop.start, loop.start + 1) for loop in band.outer),
    ]
    for transfer in _transfers(band):
        path = target.between(*transfer.memories)
        if not path or not path.max_pitch or not transfer.in_ddr or (tensor := tensors[transfer.far]).fractal:
            continue
        near = band.buffers[transfer.buffers[0]]
        moves = Transfers(transfer, near, Layout.of(tensor.shape), Instances(), lambda *_: 0)
        descriptors = moves.descriptors(place, origin_of(near, place), [0] * len(tensor.shape))
        strides = (
            level.far for descriptor in itertools.islice(descriptors, _DESCRIPTORS) for level in descriptor.levels
        )
        if (widest := max(strides, default=0)) > path.max_pitch:
            yield (
                f"step {transfer.step} moves rows of {tensor.name} that lie {widest} elements apart in one transfer, "
                f"and {'->'.join(transfer.memories)} reaches {path.max_pitch}"
            )
