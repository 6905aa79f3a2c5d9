"""The memories as Huawei's compiler fills them for a kernel in Triton, as caps on the blocks.

It has no use for the planner's buffers. The rules here were read from its memory plans, and docs/internals/triton.md
lists them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from autotile.backends.triton.blocks import block_loops, spaced_blocks
from autotile.backends.triton.ledger import ROW_BITS, Axes
from autotile.backends.triton.liveness import Liveness
from autotile.ir.expr import Load, iterators
from autotile.ir.pins import EVERY_BUFFER
from autotile.program.program import Move, Program
from autotile.targets.schema import Target

SPARE_BYTES = 1024  # for scalars, and the rounding of small buffers

Terms = tuple[tuple[int, tuple[tuple[int, int], ...]], ...]  # as in `Cap`


def copies(on_cube: bool, count: int, target: Target) -> dict[str, int]:
    """Return the copies in each memory, where `count` is 2 with `multibuffer` and 1 without."""
    found = {EVERY_BUFFER: count}
    if on_cube:
        found[target.vector.memory] = 1
    if target.cube:
        found[target.cube.accumulator] = count if has_registers(target) else 1
    return found


def is_staging(target: Target, memory: str) -> bool:
    return target.cube is not None and memory == target.cube.staging


def has_registers(target: Target) -> bool:
    """Whether the chip is a 950. Its vector unit computes in registers, and another compiler plans its memories."""
    return (target.soc_version or "").startswith("Ascend950")


def needs(
    program: Program, target: Target, single: set[int], tails: set[int], any_size: bool
) -> Iterator[tuple[str, Terms]]:
    """Yield a memory and what it holds, whenever it may be fullest. The loops in `tails` may end in a partial block.

    In the memory that stages the cube's operands, that is what it holds beside them.
    """
    loops = block_loops(program) - single
    lasting = Counter({Axes(): 8 * SPARE_BYTES})
    for _, element in spaced_blocks(program, single) if program.matrix else ():  # they pass through the vector unit
        lasting[iterators(element) & loops] += ROW_BITS + 2 * element.dtype.bits
    if target.cube and not program.stages and _stores_atomically(program):  # by way of the vector unit, too
        for result in (step.action.write for step in program.products if step.action):
            lasting[axes := iterators(result) & loops] += result.dtype.bits
            if not has_registers(target):  # and it takes room twice beside the operands, which nothing uses
                yield target.cube.staging, ((2 * result.dtype.bits, _first_level(axes)),)
    for term in (term for term in program.scratch if term.memory == target.vector.memory):
        lasting[Axes(program.band.numbered(term.loops))] += 8 * term.bytes
    # A loop of one iteration is no axis of ours, but a constant that is pinned for it widens every block.
    ones = Axes(k for k, loop in enumerate(program.band.loops) if loop.extent == 1).difference(loops, single)
    for need in Liveness(program, target, loops, tails, has_registers(target), any_size).peaks() or [Counter()]:
        terms = ((bits, _first_level(axes and axes | ones)) for axes, bits in (need + lasting).items())
        yield target.vector.memory, tuple(terms)
    if program.stages and target.cube:  # whose results are whole blocks, whatever the inner tiles
        memory = target.cube.accumulator
        count = max(buffer.copies for buffer in program.buffers if buffer.memory == memory)
        results: dict[object, list[Load]] = defaultdict(list)
        for step in program.products:
            results[step.stage if count == 1 else None] += [step.action.write] if step.action else []
        for together in results.values():
            yield memory, tuple((count * each.dtype.bits, _first_level(iterators(each) & loops)) for each in together)


def _stores_atomically(program: Program) -> bool:
    return any(isinstance(step, Move) and step.combines for step in program.steps)


def _first_level(axes: Axes) -> tuple[tuple[int, int], ...]:
    return tuple((k, 0) for k in sorted(axes))
