"""What a framework says of itself, the answer that it writes out, and the rules that all share."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from autotile.errors import InputError
from autotile.ir.kernel import Kernel
from autotile.ir.pins import EVERY_BUFFER, Pins
from autotile.memory.program import Point, Program
from autotile.memory.splitting import reduces
from autotile.targets.schema import Target

BLOCK_BITS = 256  # all three align to 32 B


class Choice(NamedTuple):
    """One band's constants."""

    program: Program
    constants: Point  # by loop and level
    pins: Pins
    cycles: tuple[int, ...]  # at each size


class Answer(NamedTuple):
    kernels: Sequence[Kernel]  # at each size
    target: Target
    bands: list[list[Choice]]  # best first


class Framework(ABC):
    name: str
    comment = "#"
    top = 1
    own_loops = False  # whether the kernel's author writes the tile loops, and so can hoist and split

    @abstractmethod
    def variants(self, pins: Pins, target: Target) -> list[Pins]:
        """The user's pins and its own, for each setting that it can write out."""

    @abstractmethod
    def band_text(self, choices: Sequence[Choice], target: Target, suffix: str) -> Iterator[str]:
        """`suffix` tells one band's names from another's."""

    def check(self, programs: Sequence[Program], target: Target, pins: Pins) -> None:
        """Refuses bands that it cannot express."""
        for program in programs:
            band, where = program.band, f"{self.name} cannot express the band of {statements(program)}"
            if any(row and len(row.terms) > 1 for member in band.members for row in member.schedule):
                raise InputError(f"{where}: its loops are skewed")
            if not program.matrix and len(program.levels) > 1:
                raise InputError(f"{where}: it has several levels of tiles off the cube")
            for member in (step.performs for step in program.steps if step.performs and program.matrix):
                sums = [loop.name for k, loop in enumerate(band.loops) if loop.extent > 1 and reduces(member, k)]
                if len(sums) > 1:
                    raise InputError(f"{where}: it sums over {', '.join(sums)}, and a matrix product over one loop")

    def multiples(self, program: Program, target: Target) -> dict[int, int]:
        """By loop, what its constants must be multiples of."""
        if not program.matrix or not target.cube:
            return {}
        dtype = next(buffer.dtype for buffer in program.buffers if buffer.memory == target.cube.left)
        m, k, n = target.cube.types[dtype.name].granule
        sides = {loop: program.granules[loop] for loop in program.multiplied if program.stages}
        sides = sides or dict(zip(program.matrix, (m, n, k), strict=True))
        return {loop: math.lcm(granule, self.side_multiple(dtype.bits)) for loop, granule in sides.items()}

    def side_multiple(self, bits: int) -> int:
        """Of each side of a product, besides the cube's granule."""
        return BLOCK_BITS // bits

    def shown(self, choice: Choice) -> object:
        """Choices that agree in this are written alike."""
        return choice.constants

    def plain(self, pins: Pins) -> Pins:
        """Without the decisions that no constant can carry."""
        unwanted = {
            "--bypass": (pins.bypass, "every operand passes through the cube's staging memory"),
            "--dense on": (pins.dense, "rows are padded"),
        }
        if not self.own_loops:
            unwanted["--hoist"] = (any(pins.hoist.values()), "each tile loads its own operands")
            unwanted["--split"] = (max(pins.split.values(), default=1) > 1, "no tile shape gives a number of parts")
        for flag, cause in ((flag, cause) for flag, (given, cause) in unwanted.items() if given):
            raise InputError(f"{self.name} cannot take {flag}: {cause}")
        hoist = {EVERY_BUFFER: 0} | pins.hoist
        return structs.replace(pins, hoist=hoist, split_reductions=False, bypass=(), dense=False, static=True)

    def text(self, answer: Answer) -> Iterator[str]:
        first, several = answer.kernels[0], len(answer.bands) > 1
        sizes = {name: [kernel.sizes[name] for kernel in answer.kernels] for name in first.sizes}
        listed = (
            f"{safe(name)} = {' / '.join(map(str, own if len(set(own)) > 1 else own[:1]))}"
            for name, own in sizes.items()
        )
        yield ", ".join([f"{self.comment} {safe(first.name)} on {safe(answer.target.name)}", *listed])
        for index, choices in enumerate(answer.bands):
            if several:
                yield from ["", f"{self.comment} Band {index}, of {statements(choices[0].program)}"]
            yield from self.band_text(choices, answer.target, str(index) * several)

    def ranked(self, blocks: Sequence[Sequence[str]]) -> Iterator[str]:
        """The best is code, and the others are commented out."""
        yield from blocks[0]
        for line in (line for block in blocks[1:] for line in block):
            yield line if line.startswith(self.comment) else f"{self.comment}   {line}"


def safe(name: str) -> str:
    """For a comment, which it must not end, continue, or turn into a declaration of encoding."""
    return re.sub(r"[^\w .+-]", "_", name)


def statements(program: Program) -> str:
    names = [safe(member.statement.name) for member in program.band.members]
    return " ".join(names) if len(names) < 9 else f"{names[0]} to {names[-1]}"


def cycles(choice: Choice) -> str:
    return " / ".join(f"{own:,}" for own in choice.cycles) + " modelled cycles"
