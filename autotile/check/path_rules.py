"""What must hold of a band's transfers: each takes a path that the target has, and asks no more than it can do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from autotile.check.instructions import buffer_of, of_kind, path_of
from autotile.check.scopes import Scope, scoped_instructions
from autotile.ir.affine import Affine
from autotile.ir.expr import Expr, Load, iterators, loads
from autotile.ir.isl import Isl, space
from autotile.ir.kernel import Tensor
from autotile.ir.strides import row_major_strides
from autotile.ir.tile_program import Axis, Band, Buffer, Copy, Matmul
from autotile.targets.schema import DDR, Target


def paths(band: Band, target: Target) -> Iterator[str]:
    """The cube wants k innermost in both matrices, so a transfer that finds one otherwise must transpose it."""
    products = of_kind(band, Matmul)
    for copy in of_kind(band, Copy):
        ends = path_of(band, copy)
        buffer, way = band.buffers[buffer_of(band, copy)], "->".join(ends)
        if (path := target.between(*ends)) is None:
            yield f"step {copy.step} moves {buffer.tensor} by {way}, and the target has no such path"
        elif not path.can_transpose(buffer.dtype.name) and _transposes(band, copy, products, target):
            yield f"step {copy.step} transposes {buffer.tensor} by {way}, which cannot transpose {buffer.dtype}"


def _transposes(band: Band, copy: Copy, products: Sequence[Matmul], target: Target) -> bool:
    if not target.cube or not products or not (written := band.buffers.get(copy.write.tensor)):
        return False
    if path_of(band, copy) == (DDR, target.cube.staging):
        return written.transposed
    for product in products:
        if any(view.buffer == written.name for view in product.views[1:3]):
            source, read = band.buffers.get(copy.value.tensor), copy.value
            if not source:  # the buffer lies as its tensor does
                source, read = written, next(load for load in loads(product.value) if load.tensor == written.name)
            if not _k_runs_along_rows(source, read.subscripts, product):
                return True
    return False


def _k_runs_along_rows(source: Buffer, subscripts: Sequence[Expr], product: Matmul) -> bool:
    """Whether k steps through the rows of what a transfer reads, and no other loop of the product steps more finely."""
    *_, (k,) = product.sides
    others = {loop for side in product.sides[:2] for loop in side if len(side) == 1}
    dims = list(zip(subscripts, source.sizes, strict=True))
    for index, size in dims if source.transposed else reversed(dims):
        if k in iterators(index):
            steps = dict(index.terms) if isinstance(index, Affine) else {}
            return all(abs(steps[loop]) >= abs(steps.get(k, 1)) for loop in others if loop in steps)
        if size > 1 or others & iterators(index):
            return False
    return False


def pitch(band: Band, target: Target, tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """No transfer strides further through a row-major tensor than its path can."""
    paths = {id(copy): target.between(*path_of(band, copy)) for copy in of_kind(band, Copy)}
    limits = {key: path.max_pitch for key, path in paths.items() if path and path.max_pitch}
    for copy, scope in scoped_instructions(band) if limits else ():
        if not isinstance(copy, Copy) or not (limit := limits.get(id(copy))):
            continue
        near, far = (copy.write, copy.value) if copy.write.tensor in band.buffers else (copy.value, copy.write)
        if (tensor := tensors.get(far.tensor)) and not tensor.fractal:
            steps = _steps(far, row_major_strides(tensor.shape)), _steps(near, band.buffers[near.tensor].strides)
            if (widest := _widest_stride(copy, scope, *steps, limit)) > limit:
                yield (
                    f"step {copy.step} moves rows of {tensor.name} that lie {widest} elements apart in one transfer, "
                    f"and {'->'.join(path_of(band, copy))} reaches {limit}"
                )


def _steps(load: Load, strides: Sequence[int]) -> dict[int, int]:
    """By variable, how many elements a step of it moves on. One that takes a transfer for each value is left out."""
    steps: dict[int, int] = {}
    irregular: set[int] = set()
    for index, stride in zip(load.subscripts, strides, strict=True):
        if isinstance(index, Affine) and index.linear:
            steps |= {k: steps.get(k, 0) + factor * stride for k, factor in index.terms if isinstance(k, int)}
        else:
            irregular |= iterators(index)
    return {k: step for k, step in steps.items() if k not in irregular}


def _widest_stride(copy: Copy, scope: Scope, far: Mapping[int, int], near: Mapping[int, int], limit: int) -> int:
    """Return the longest stride in DDR, once contiguous axes are merged. It may be 0 if none is above `limit`."""
    axes = [axis for axis in copy.axes if axis.variable in far and axis.variable not in copy.apart]
    if all(abs(far[axis.variable]) <= limit for axis in axes):
        return 0
    widest, following = 0, (1, 1)
    for axis in sorted(axes, key=lambda axis: abs(far[axis.variable])):
        steps = abs(far[axis.variable]), abs(near.get(axis.variable, 0))
        if (length := _longest(axis, scope)) > 1:
            widest = widest if steps == following else steps[0]
            following = steps[0] * length, steps[1] * length
    return widest


def _longest(axis: Axis, scope: Scope) -> int:
    """The most values that an axis has in any tile. If its ends are not affine, it counts as having two."""
    if (length := scope.affine(axis.stop - axis.start)) is None:
        return 2
    context = Isl()
    lengths = context.set(scope.text()).apply(context.map(f"{{ {space(scope.count)} -> [{length.text()}] }}"))
    return 0 if lengths.is_empty() else context.ranges(lengths)[0][-1]
