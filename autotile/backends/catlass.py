"""CATLASS: the two shapes of a BlockMmad."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import structs

from autotile.backends.bias import bias_of, in_bias_table
from autotile.backends.framework import Answer, Choice, Framework, cycles, safe
from autotile.errors import InputError
from autotile.ir.kernel import Kernel
from autotile.ir.pins import EVERY_BUFFER, Pins
from autotile.ir.space import Cap
from autotile.program.program import Program
from autotile.targets.schema import Target

_STAGES = 2  # of the plain ping-pong policy, whose accumulator has one


class Catlass(Framework):
    name = "CATLASS"
    comment = "//"
    equal_levels = True

    def settings(self, pins: Pins, target: Target) -> list[Pins]:
        if not target.cube:
            raise InputError(f"CATLASS's shapes are for a cube, and {target.name} has none")
        if key := min(pins.copies.keys() - {EVERY_BUFFER, *target.memory}, default=None):
            raise InputError(f"CATLASS has stages for each memory, and {key} is not one", f"--copies {key}")
        return [structs.replace(plain, copies={EVERY_BUFFER: _STAGES}) for plain in super().settings(pins, target)]

    def check(self, programs: Mapping[int, Program], pins: Pins) -> None:
        if not any(map(self.has_constants, programs.values())):
            raise InputError("CATLASS's shapes are for a matrix product, and this kernel has none on the cube")

    def has_constants(self, program: Program) -> bool:
        return program.matrix is not None

    def why_not(self, program: Program, target: Target) -> str | None:
        return "a BlockMmad holds one product" if len(program.zeroed) > 1 else super().why_not(program, target)

    def caps(self, kernel: Kernel, program: Program, target: Target) -> Iterator[Cap]:
        if bias := bias_of(kernel, program, target):
            assert target.cube and program.matrix
            staging, row = target.cube.staging, ((program.matrix[1], 0),)
            room = sum(map(len, target.memory[staging].free))
            yield in_bias_table(bias, program, target)
            yield Cap(f"with the bias {bias.tensor}, {staging}", ((bias.dtype.bits, row),), room, beside=staging)

    def shown(self, choice: Choice) -> object:
        return tuple(levels[:2] for levels in choice.constants)

    def band_text(self, choices: Sequence[Choice], answer: Answer, suffix: str) -> Iterator[str]:
        program, target = choices[0].program, answer.target
        if not program.matrix or not target.cube:
            tiles = _vector_tiles(choices[0], range(len(program.band.loops)))
            yield f"// {cycles(choices[0])} on the vector unit, with {tiles}"
            return
        memories = (target.cube.staging, target.cube.left, target.cube.right, target.cube.accumulator)
        stages = [max(b.copies for b in program.buffers if b.memory == name) for name in memories]
        if stages != [_STAGES] * 3 + [1]:
            listed = ", ".join(f"{safe(name)} {count}" for name, count in zip(memories, stages, strict=True))
            yield f"// For a dispatch policy with the stages {listed}"
        if bias := bias_of(answer.planned, program, target):
            places = f"{safe(target.cube.staging)} and {safe(target.cube.bias or '')}"
            yield f"// With room for the bias {safe(bias.tensor)} in {places}. The cycles add it on the vector unit"
        blocks = []
        for choice in choices:
            blocks.append([", with ".join([f"// {cycles(choice)}", *_vector_stages(choice)])])
            for level, name in enumerate(("L1TileShape", "L0TileShape")):
                shape = ", ".join(str(choice.constants[k][level]) for k in program.matrix)
                blocks[-1].append(f"using {name}{suffix} = GemmShape<{shape}>;")
        yield from self.ranked(blocks)


def _vector_stages(choice: Choice) -> Iterator[str]:
    program = choice.program
    assert program.matrix
    m, n, k = program.matrix
    stages = [stage for stage in program.stages if stage.members]
    if stages and not stages[0].matrix:
        yield f"a prologue of {_vector_tiles(choice, [side for side in (m, k, n) if side in stages[0].loops])}"
    if len(program.levels) > 2 and not (stages and stages[-1].matrix):
        yield f"an epilogue of {_vector_tiles(choice, (m, n))}"


def _vector_tiles(choice: Choice, loops: Iterable[int]) -> str:
    program = choice.program
    return ", ".join(f"{safe(program.band.loops[k].name)} = {choice.constants[k][-1]}" for k in loops) or "no loop"
