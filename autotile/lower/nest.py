"""The first form of a plan's tile program: its loops and instructions, not yet pipelined or synchronised."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from msgspec import structs

from autotile.ir.affine import constant, iterator
from autotile.ir.builder import unique
from autotile.ir.formula import ceil_div
from autotile.ir.isl import Isl
from autotile.ir.kernel import Kernel, Promises, Tensor
from autotile.ir.plan import Plan
from autotile.ir.size import between, covering
from autotile.ir.tile_program import Band, Barrier, For, If, Node, TileProgram, nodes
from autotile.lower.band_nest import BandNest, point_of
from autotile.lower.conditions import as_mask
from autotile.lower.wavefronts import with_wave_loop
from autotile.program.program import Move, Program
from autotile.targets.schema import Target


def nest(kernel: Kernel, target: Target, programs: Sequence[tuple[Program, Kernel | None]], plan: Plan) -> TileProgram:
    """Tiles, cores, offsets and lifetimes are the plan's, right or wrong: judging them is for the checker.

    A band that clears or joins comes with the small kernel that it runs.
    """
    tensors = dict(kernel.tensors)
    for small in filter(None, (small for _, small in programs)):
        for name, tensor in small.tensors.items():
            if name not in kernel.tensors and tensor.shape >= tensors.get(name, tensor).shape:
                tensors[name] = structs.replace(tensor, role="temporary")
    bands = _Bands(kernel, target, programs, plan, tensors)
    body = list(bands.within(range(len(programs)), []))
    if isinstance(body[-1], Barrier):
        body.pop()

    moved = {s.region.tensor.name for program, _ in programs for s in program.steps if isinstance(s, Move) and s.region}
    parameters = {name: tensor for name, tensor in tensors.items() if tensor.role != "temporary"}
    # With the widest elements first, each temporary starts at a multiple of its own.
    temporaries = sorted((tensors[name] for name in tensors if name in moved - parameters.keys()), key=_widest_first)
    sizes = [ceil_div(math.prod(tensor.shape) * tensor.dtype.bits, 8) for tensor in temporaries]
    rings = max(node.cores * node.ring_bytes for node, _ in nodes(body) if isinstance(node, Band))
    offsets = itertools.accumulate(sizes, initial=rings)
    return TileProgram(
        kernel=structs.replace(kernel, tensors=tensors),
        target=target.name,
        promises=Promises.of(plan.distinct, plan.finite),
        memories={name: memory.bytes for name, memory in target.memory.items()},
        tensors=parameters | {tensor.name: tensor for tensor in temporaries},
        workspace={tensor.name: offset for tensor, offset in zip(temporaries, offsets, strict=False)},
        workspace_bytes=rings + sum(sizes),
        variables=tuple(bands.variables),
        body=tuple(body),
    )


def _widest_first(tensor: Tensor) -> int:
    return -tensor.dtype.bits


class _Bands:
    def __init__(
        self,
        kernel: Kernel,
        target: Target,
        programs: Sequence[tuple[Program, Kernel | None]],
        plan: Plan,
        tensors: dict[str, Tensor],
    ) -> None:
        self.kernel, self.target, self.tensors = kernel, target, tensors
        self.placed, self.isl = plan.bands_as_run, Isl(kernel.sizes.values())
        self.programs = [
            (with_wave_loop(self.isl, program, point_of(program, placed)), small)
            for (program, small), placed in zip(programs, self.placed, strict=True)
        ]
        self.variables: list[str] = []
        self.ranges: dict[str, range] = {}  # of the loops that are open

    def within(self, numbers: Sequence[int], outer: Sequence[str]) -> Iterator[Node]:
        """Yield these bands, in the source's sequential loops that lie inside the loops named in `outer`."""
        depth = len(outer)

        def source_loop(number: int) -> int | None:
            band = self.programs[number][0].band
            if depth >= band.source_depth:  # a loop over wavefronts is its band's alone
                return -1 - number if len(band.outer) > depth else None
            return band.members[0].statement.nest[depth]

        for loop, run in itertools.groupby(numbers, source_loop):
            inside = list(run)
            if loop is None:
                yield from (node for number in inside for node in self._band(number, outer))
                continue
            loops = [self.programs[number][0].band.outer[depth] for number in inside]
            if (name := unique(loops[0].name, set(outer))) not in self.variables:
                self.variables.append(name)
            variable = self.variables.index(name)
            values = self.ranges[name] = covering([between(loop.start, loop.start + loop.extent) for loop in loops])
            body = tuple(self.within(inside, [*outer, name]))
            yield For(variable=variable, start=constant(values.start), stop=constant(values.stop), body=body)

    def _band(self, number: int, outer: Sequence[str]) -> Sequence[Node]:
        """Return the band and its barrier, under a condition if the loops around it run further than it does."""
        program, small = self.programs[number]
        cleared = any(band.role == "clear" for band in self.placed[:number][-1:])
        joined = any(band.role == "join" for band in self.placed[number + 1 : number + 2])
        writer = BandNest(self.kernel, self.target, program, self.placed[number], cleared, joined)
        local = any(band.independent for band in self.placed[number + 1 : number + 2])
        body = (
            structs.replace(writer.written(self.isl, number, outer, self.tensors), kernel=small),
            Barrier(local=local),
        )
        sides = []
        for name, loop in zip(outer, program.band.outer, strict=True):
            value, stop = iterator(self.variables.index(name)), loop.start + loop.extent
            if loop.start > self.ranges[name].start:
                sides.append(value - loop.start)
            if stop < self.ranges[name].stop:
                sides.append(constant(stop - 1) - value)
        condition = as_mask([sides])
        return [If(condition=condition, body=body)] if condition else body
