"""Triton on Ascend: configurations for its autotuner."""

from __future__ import annotations

import keyword
from collections.abc import Iterator, Mapping, Sequence

from msgspec import structs

from autotile.errors import InputError, unknown
from autotile.frameworks.framework import Choice, Framework, cycles
from autotile.ir.pins import EVERY_BUFFER, NONE, Pins
from autotile.memory.program import Program
from autotile.solve.pinning import given_tiles
from autotile.targets.schema import Target

_MULTIBUFFER = "multibuffer"


class Triton(Framework):
    name = "Triton"
    top = 5
    own_loops = True

    def __init__(self, blocks: Mapping[str, str]) -> None:
        """`blocks` has the names of constants, by loop."""
        self.blocks = blocks

    def variants(self, pins: Pins, target: Target) -> list[Pins]:
        options = [{EVERY_BUFFER: 2}, {EVERY_BUFFER: 1}]
        if pins.copies and pins.copies not in options:
            raise InputError(f"Triton has one switch, {_MULTIBUFFER}, so it takes only --copies 1 or --copies 2")
        plain = structs.replace(self.plain(pins), equal_levels=True)
        return [structs.replace(plain, copies=own) for own in options if pins.copies in ({}, own)]

    def check(self, programs: Sequence[Program], target: Target, pins: Pins) -> None:
        super().check(programs, target, pins)
        known = [loop.name for program in programs for loop in program.band.loops]
        for name in sorted(self.blocks.keys() - known):
            raise unknown("loop", name, known, "--block")
        for index, program in enumerate(programs):
            given, taken = given_tiles(program, index, pins), {_MULTIBUFFER: "the compiler's option"}
            for k, loop in enumerate(program.band.loops):
                free = not loop.whole and loop.extent > 1 and (k, 0) not in given and k in (program.matrix or (k,))
                if free and self.blocks.get(loop.name) == NONE:
                    raise InputError(f"with no constant for {loop.name}, its tile must be pinned with --fix", "--block")
            for k, name in self._names(program).items():
                own = program.band.loops[k].name
                if keyword.iskeyword(name) or name in taken:
                    other = taken.get(name, "a keyword")
                    raise InputError(f"{name} would be both {other} and the tile of {own}; rename it with --block")
                taken[name] = f"the tile of {own}"

    def side_multiple(self, bits: int) -> int:
        return 1

    def shown(self, choice: Choice) -> object:
        return tuple(choice.constants[k][0] for k in self._names(choice.program))

    def band_text(self, choices: Sequence[Choice], target: Target, suffix: str) -> Iterator[str]:
        yield f"configs{suffix} = ["
        for choice in choices:
            fields: dict[str, int] = {name: choice.constants[k][0] for k, name in self._names(choice.program).items()}
            fields[_MULTIBUFFER] = choice.pins.copies[EVERY_BUFFER] > 1
            yield f"    triton.Config({fields!r}),  # {cycles(choice)}"
        yield "]"

    def _names(self, program: Program) -> dict[int, str]:
        """A loop around a product goes one value at a time, and has a constant only if the user names one."""
        loops = program.band.loops
        own = {k: f"BLOCK_{loops[k].name.upper()}" for k in program.matrix or range(len(loops))}
        own |= {k: self.blocks[loop.name] for k, loop in enumerate(loops) if loop.name in self.blocks}
        return {k: name for k, name in own.items() if name != NONE}
