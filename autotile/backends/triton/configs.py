"""Triton on Ascend: configurations for its autotuner."""

from __future__ import annotations

import copy
import keyword
import math
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Self

from msgspec import structs

from autotile.backends.framework import Answer, Choice, Framework, Split, cycles, job_grid, safe, splits
from autotile.backends.triton.blocks import gathered_buffers, row_multiples
from autotile.backends.triton.memory import Terms, copies, is_staging, needs
from autotile.errors import Infeasible, InputError, unknown
from autotile.ir.formula import ceil_div
from autotile.ir.kernel import Kernel
from autotile.ir.pins import EVERY_BUFFER, NONE, Pins
from autotile.ir.space import Cap
from autotile.program.band_builder import BandBuilder
from autotile.program.program import Program
from autotile.search.pinning import given_tiles
from autotile.targets.schema import Target

_MULTIBUFFER = "multibuffer"
MOST_PROGRAMS = 65_535
_WORTH_A_NOTE = 1.1
_ROOM = 4  # times the vector unit's memory, which the planner's own buffers may take


class Triton(Framework):
    name = "Triton"
    top = 5
    can_hoist = can_split = equal_levels = True
    most_programs: int | None = MOST_PROGRAMS

    def __init__(self, blocks: Mapping[str, str]) -> None:
        """`blocks` has the names of constants, by loop."""
        self.blocks = blocks
        self.pins = Pins()

    def knowing(self, pins: Pins) -> Self:
        other = copy.copy(self)
        other.pins = pins
        return other

    def settings(self, pins: Pins, target: Target) -> list[Pins]:
        options = [{EVERY_BUFFER: 2}, {EVERY_BUFFER: 1}]
        if pins.copies and pins.copies not in options:
            raise InputError(f"Triton has one switch, {_MULTIBUFFER}, so it takes only --copies 1 or --copies 2")
        (plain,) = super().settings(pins, target)
        return [structs.replace(plain, copies=option) for option in options if pins.copies in ({}, option)]

    def check(self, programs: Mapping[int, Program], pins: Pins) -> None:
        known = [loop.name for program in programs.values() for loop in program.band.loops]
        if strange := self.blocks.keys() - known:
            raise unknown("loop", min(strange), known, "--block")
        for index, program in programs.items():
            _check_grid(program, index, pins)
            given, taken = given_tiles(program, index, pins), {_MULTIBUFFER: "the compiler's option"}
            for k, loop in enumerate(program.band.loops):
                free = not loop.whole and loop.extent > 1 and (k, 0) not in given and k in (program.matrix or (k,))
                if free and self.blocks.get(loop.name) == NONE:
                    raise InputError(f"with no constant for {loop.name}, its tile must be pinned with --fix", "--block")
            for k, name in self._names(program).items():
                tiled = program.band.loops[k].name
                if keyword.iskeyword(name) or name in taken:
                    other = taken.get(name, "a keyword")
                    raise InputError(f"{name} would be both {other} and the tile of {tiled}; rename it with --block")
                taken[name] = f"the tile of {tiled}"

    def multiples(self, program: Program, target: Target) -> dict[int, int]:
        sides, rows = super().multiples(program, target), row_multiples(program, self.single_loops(program))
        return {k: math.lcm(sides.get(k, 1), rows.get(k, 1)) for k in sides | rows}

    def caps(self, kernel: Kernel, program: Program, target: Target) -> Iterator[Cap]:
        for memory, terms in self.needs(kernel, program, target):
            room = target.memory[memory].bytes // (_ROOM if memory == target.vector.memory else 1)
            yield Cap(f"under Triton's compiler, {memory}", terms, room, memory if is_staging(target, memory) else None)

    def needs(self, kernel: Kernel, program: Program, target: Target) -> Iterator[tuple[str, Terms]]:
        multiples, tails = self.multiples(program, target), set[int]()
        for k, loop in enumerate(program.band.loops):
            pinned = [pin.sizes[0] for pin in self.pins.fix if pin.loop == loop.name and pin.band is None]
            step = multiples.get(k, 1) if loop.whole or loop.name in self.pins.divide else next(iter(pinned), None)
            even = step and loop.extent % step == 0
            tails |= {k} if loop.ragged or kernel.any_size or not even else set()
        return needs(program, target, self.single_loops(program), tails, kernel.any_size)

    def copies(self, builder: BandBuilder, asked: Mapping[str, int], target: Target) -> Mapping[str, int]:
        gathered = () if builder.suits_cube else gathered_buffers(builder.program(builder.plain))
        return copies(builder.suits_cube, asked.get(EVERY_BUFFER, 1), target) | dict.fromkeys(gathered, 1)

    def within_reach(self, target: Target) -> Target:
        """The compiler lays out the vector unit's memory in its own way, so the caps take the place of its size."""
        memory = target.memory[name := target.vector.memory]
        roomy = structs.replace(memory, bytes=_ROOM * memory.bytes)
        return structs.replace(target, memory=target.memory | {name: roomy})

    def side_multiple(self, bits: int) -> int:
        return 1

    def shown(self, choice: Choice) -> object:
        return tuple(choice.constants[k][0] for k in self._names(choice.program))

    def band_text(self, choices: Sequence[Choice], answer: Answer, suffix: str) -> Iterator[str]:
        best = choices[0]
        if not best.program.matrix and any(choice.pins.copies[EVERY_BUFFER] > 1 for choice in choices):
            cores = best.solutions[0].model.cores
            yield f"# Only a loop is double-buffered: launch {cores} programs, and let each loop over its blocks."
        yield f"configs{suffix} = ["
        if best.unlimited and best.figure > best.unlimited * _WORTH_A_NOTE:
            loop = max((best.program.band.loops[k] for k, _ in best.program.jobs), key=attrgetter("extent"))
            ratio, cores = best.figure / best.unlimited, best.solutions[0].model.cores
            yield f"    # The limit of {MOST_PROGRAMS:,} programs costs {ratio:.2f}x here."
            yield f"    # For programs that each loop over several blocks, give --split {safe(loop.name)}={cores}."
        said: list[str] = []
        for choice in choices:
            comments = list(self.split_text(choice, answer, _programs_for_parts))
            if self.loops_over_jobs(choice):
                cores = choice.solutions[0].model.cores
                comments += [
                    f"# No blocks that fit keep within the limit of {MOST_PROGRAMS:,} programs.",
                    f"# Launch {cores} programs, and let each loop over range(tl.program_id(0), blocks, {cores}).",
                ]
            if comments != said:
                yield from (f"    {line}" for line in comments or ["# With a program for each block:"])
                said = comments
            fields: dict[str, int] = {name: choice.constants[k][0] for k, name in self._names(choice.program).items()}
            fields[_MULTIBUFFER] = choice.pins.copies[EVERY_BUFFER] > 1
            yield f"    triton.Config({fields!r}),  # {cycles(choice)}{self._grid_text(choice)}"
        yield "]"

    def _grid_text(self, choice: Choice) -> str:
        """Return a remark on the size of the grid, or nothing if each block simply has a program."""
        grids = " / ".join(f"{job_grid(solution):,}" for solution in choice.solutions)
        if self.loops_over_jobs(choice):
            return f", {grids} blocks"
        each = list(map(splits, choice.solutions))
        blocks = " / ".join(f"{math.prod(split.tiles for split in found):,}" for found in each)
        length = "one block" if blocks == "1" else f"up to {blocks} blocks"
        return f", {grids} programs of {length}" if any(each) else ""

    def _names(self, program: Program) -> dict[int, str]:
        """Return the constants' names by loop. A loop around a product has one only if the user names it."""
        loops = program.band.loops
        names = {k: f"BLOCK_{loops[k].name.upper()}" for k in program.matrix or range(len(loops))}
        names |= {k: self.blocks[loop.name] for k, loop in enumerate(loops) if loop.name in self.blocks}
        return {k: name for k, name in names.items() if name != NONE}


def _programs_for_parts(program: Program, found: Sequence[Split]) -> str:
    listed = " and ".join(f"{split.name} in {split.parts:,} part{'s' if split.parts > 1 else ''}" for split in found)
    others = [program.band.loops[k] for k, _ in program.jobs if all(k != split.loop for split in found)]
    tiled = ", ".join(loop.name for loop in others if loop.extent > 1 and not loop.whole)
    grid = f"each part and each block of {tiled}" if tiled else "each part"
    names = " and ".join(split.name for split in found)
    return f"Split {listed}, with a program for {grid}. It loops over its part's consecutive blocks of {names}."


def _check_grid(program: Program, index: int, pins: Pins) -> None:
    """Refuses pins that alone make too many programs."""
    given, counts = given_tiles(program, index, pins), {}
    for k, _ in program.jobs:
        loop = program.band.loops[k]
        if parts := pins.parts(index, loop.name):
            counts[loop.name] = parts
        elif (k, 0) in given and k not in program.shared:
            counts[loop.name] = int(ceil_div(loop.extent, given[k, 0][1]))
    if (programs := math.prod(counts.values())) > MOST_PROGRAMS:
        longest = max(counts, key=counts.__getitem__)
        raise Infeasible(
            f"the pins of {', '.join(counts)} make at least {programs:,} programs, and a grid has at most "
            f"{MOST_PROGRAMS:,}; pin larger blocks, or let each program loop over several, as with "
            f"--split {longest}={min(program.cores, counts[longest])}"
        )
