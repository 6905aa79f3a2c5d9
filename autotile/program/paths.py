"""What the paths into the cube can do. The cube wants both matrices with k innermost."""

from __future__ import annotations

from autotile.errors import Infeasible
from autotile.polyhedral.contraction import contraction, k_is_innermost
from autotile.program.program import Move, Program
from autotile.targets.schema import DDR, Target


def check_paths(program: Program, target: Target) -> None:
    """Raise Infeasible if an operand takes a path that the target lacks, or needs one to transpose what it cannot."""
    if not program.matrix:
        return
    cube, buffers = target.cube, {buffer.name: buffer for buffer in (*program.buffers, *program.rings)}
    fills = {step.buffers[0]: step for step in program.steps if isinstance(step, Move) and not step.stores}
    for step in program.products:
        assert cube and step.performs
        product = contraction(step.performs.statement, len(program.band.outer))
        assert product
        for name, load in zip(step.buffers[1:3], (product.left, product.right), strict=True):
            move = fills.get(name)
            if not move or (buffers[name].memory == cube.staging and (move.region or move.ring)):
                continue  # the cube reads it where it is staged
            source = None if move.region else buffers[move.buffers[1]]
            shape = move.region.tensor.shape if move.region else [span.size for span in buffers[move.buffers[1]].box]
            ends, order = (source.memory if source else DDR, buffers[name].memory), 1
            if source and source.transposed:
                order = -1
                if not fills[source.name].path.can_transpose(load.dtype.name):
                    raise Infeasible(f"{load.tensor} cannot be transposed: the path into {ends[0]} cannot do that")
            what = f"{load.tensor} cannot " + ("reach the cube" if source else f"skip {cube.staging}")
            if not (path := target.between(*ends)):
                raise Infeasible(f"{what}: there is no path {'->'.join(ends)}")
            straight = k_is_innermost(load.subscripts[::order], shape[::order], product)
            if not straight and not path.can_transpose(load.dtype.name):
                raise Infeasible(
                    f"{what}: the cube wants {step.performs.statement.loops[product.k]} innermost, "
                    f"and {'->'.join(ends)} cannot transpose {load.dtype}"
                )


def skippable(program: Program, target: Target) -> dict[str, str]:
    """The operands that have a staging memory to skip, each with the memory in which the cube reads it."""
    assert target.cube
    read = {name for step in program.products for name in step.buffers[1:3]}
    return {b.tensor: b.memory for b in program.buffers if b.name in read and b.memory != target.cube.staging}
