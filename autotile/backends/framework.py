"""What a framework says of itself, the answer that it writes out, and the rules that all share."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from msgspec import structs

from autotile.errors import InputError
from autotile.ir.expr import Const
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.pins import Pins
from autotile.ir.space import PLAIN, Cap
from autotile.program.band_builder import BandBuilder
from autotile.program.program import Point, Program
from autotile.program.splitting import combined_loops, joining_of, reduces, split_reductions
from autotile.search.pool import Solution
from autotile.targets.schema import Target

BLOCK_BITS = 256  # CATLASS, PyPTO and Triton all align to 32 B
_RESULTS = {"add": "sums", "mul": "products", "max": "maxima", "min": "minima"}


class Split(NamedTuple):
    """A loop that a plan deals in parts, for a kernel's author to write out."""

    loop: int
    name: str
    parts: int
    tiles: int  # in the longest part. They are consecutive
    length: int  # of that part, in iterations
    joins: bool  # the loop is a reduction


class Choice(NamedTuple):
    """One band's constants."""

    program: Program
    constants: Point  # by loop and level
    pins: Pins  # the user's, with the framework's defaults
    solutions: tuple[Solution, ...]  # at each size
    unlimited: int = 0  # the least figure of the band's choices with too many jobs for a grid, if it had any

    @property
    def figure(self) -> int:
        """The goal's figure, summed over the sizes."""
        return sum(solution.figure for solution in self.solutions)


class Answer(NamedTuple):
    kernels: Sequence[Kernel]  # at each size
    target: Target
    planned: Kernel  # as it was rewritten
    programs: list[Program]  # of each band
    choices: list[list[Choice]]  # for each band, best first. None if the framework cannot express it


class Framework(ABC):
    name: str
    comment = "#"
    top = 1
    can_hoist = False
    can_split = False
    respells = False  # whether autotile writes the loops, and so may change them
    equal_levels = False  # as in `Rules`
    nested = False
    unpacked = False
    most_programs: int | None = None  # in one launch

    @abstractmethod
    def band_text(self, choices: Sequence[Choice], answer: Answer, suffix: str) -> Iterator[str]:
        """Yield the lines for one band. `suffix` tells its names from those of the other bands."""

    @abstractmethod
    def check(self, programs: Mapping[int, Program], pins: Pins) -> None:
        """Refuses options that do not suit the bands to be printed, which are given by number."""

    def why_not(self, program: Program, target: Target) -> str | None:
        """Return why the framework cannot express a band, or None if it can."""
        band = program.band
        if reason := why_not_as_blocks(program):
            return reason
        for member in (step.performs for step in program.steps if step.performs and program.matrix):
            sums = [loop.name for k, loop in enumerate(band.loops) if loop.extent > 1 and reduces(member, k)]
            if len(sums) > 1:
                return f"it sums over {', '.join(sums)}, and a matrix product over one loop"
        return None

    def has_constants(self, program: Program) -> bool:
        """Whether a band that the framework can express has any constants to print."""
        return True

    def caps(self, kernel: Kernel, program: Program, target: Target) -> Iterator[Cap]:
        """Its limits on a band's constants, beyond those of the target's memories."""
        return iter(())

    def knowing(self, pins: Pins) -> Self:
        """Return the framework with any rules that depend on the user's pins."""
        return self

    def copies(self, builder: BandBuilder, asked: Mapping[str, int], target: Target) -> Mapping[str, int]:
        """Return the copies that a band really gets under a setting, in the form of `Pins.copies`."""
        return asked

    def loops_over_jobs(self, choice: Choice) -> bool:
        """Whether, at some size, there are more jobs than a grid has programs."""
        return self.most_programs is not None and max(map(job_grid, choice.solutions)) > self.most_programs

    def single_loops(self, program: Program) -> set[int]:
        """Return the loops whose tiles are 1. By default those are the loops around a product."""
        sides = program.multiplied if program.stages else program.matrix
        return set(range(len(program.band.loops))).difference(sides) if sides else set()

    def divided(self, program: Program) -> dict[int, int]:
        """Return, for some loops, a length that their tiles must divide."""
        return {}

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
        """Return what each side of a product must be a multiple of, besides the cube's granule."""
        return BLOCK_BITS // bits

    def shown(self, choice: Choice) -> object:
        """Return the part of a choice that is printed. Choices that agree in it count as one."""
        return choice.constants

    def settings(self, pins: Pins, target: Target) -> list[Pins]:
        """Return its defaults, for each setting that it can write out. Refuse the pins that no constant can carry."""
        unwanted = {
            "--bypass": (pins.bypass, "every operand passes through the cube's staging memory"),
            "--dense on": (pins.dense, "rows are padded"),
        }
        if not self.can_hoist:
            unwanted["--hoist"] = (any(pins.hoist.values()), "each tile loads its own operands")
        if not self.can_split:
            unwanted["--split"] = (max(pins.split.values(), default=1) > 1, "no tile shape gives a number of parts")
        for flag, (given, cause) in unwanted.items():
            if given:
                raise InputError(f"{self.name} cannot take {flag}: {cause}")
        return [structs.replace(PLAIN, split_reductions=self.can_split)]

    def text(self, answer: Answer) -> Iterator[str]:
        first, several = answer.kernels[0], len(answer.programs) > 1
        sizes = {name: [kernel.sizes[name] for kernel in answer.kernels] for name in first.sizes}
        shown = {name: values if len(set(values)) > 1 else values[:1] for name, values in sizes.items()}
        listed = (f"{safe(name)} = {' / '.join(map(str, values))}" for name, values in shown.items())
        yield ", ".join([f"{self.comment} {safe(first.name)} on {safe(answer.target.name)}", *listed])
        yield from (f"{self.comment} {text}" for text in first.promises.sentences(safe))
        for index, (program, choices) in enumerate(zip(answer.programs, answer.choices, strict=True)):
            if several:
                yield from ["", f"{self.comment} Band {index}, of {statements(program)}"]
            if not choices:
                cause = self.why_not(program, answer.target)
                yield f"{self.comment} Left out, since {self.name} cannot express it: {prose(cause or '')}"
                continue
            if outer := ", ".join(safe(loop.name) for loop in program.band.outer):
                yield f"{self.comment} It runs once for each {outer}, in order; the cycles count every run"
            yield from self.band_text(choices, answer, str(index) if several else "")

    def split_text(
        self, choice: Choice, answer: Answer, words: Callable[[Program, Sequence[Split]], str]
    ) -> Iterator[str]:
        """Comments on the loops that it deals in parts, in the framework's `words`, and on how those join."""
        kernels = answer.kernels
        varying = [name for name, size in kernels[0].sizes.items() if any(k.sizes[name] != size for k in kernels)]
        sentences: dict[str, str] = {}
        joins: list[str] = []
        for kernel, solution in zip(kernels, choice.solutions, strict=True):
            program, found = solution.model.program, splits(solution)
            if found:
                where = ", ".join(f"{safe(name)} = {kernel.sizes[name]}" for name in varying)
                sentences[where] = words(program, found)
            if any(split.joins for split in found):
                joins.append(how_parts_join(program))
        if len(sentences) == len(kernels) and len(set(sentences.values())) == 1:
            sentences = {"": next(iter(sentences.values()))}
        for where, sentence in sentences.items():
            yield f"{self.comment} At {where}: {prose(sentence)}" if where else f"{self.comment} {prose(sentence)}"
        yield from (f"{self.comment} {prose(sentence)}" for sentence in dict.fromkeys(joins))

    def within_reach(self, target: Target) -> Target:
        """Return the target without the features that the framework has no way to use."""
        return target

    def ranked(self, blocks: Sequence[Sequence[str]]) -> Iterator[str]:
        """Yield the first block as code, and the others commented out."""
        yield from blocks[0]
        for line in (line for block in blocks[1:] for line in block):
            yield line if line.startswith(self.comment) else f"{self.comment}   {line}"


def safe(name: str) -> str:
    """Return a name that cannot end or continue a comment, or turn it into a declaration of encoding."""
    return re.sub(r"[^\w .+-]", "_", name)


def prose(sentence: str) -> str:
    """Return a sentence with names in it, made safe for a comment as `safe` does."""
    return re.sub(r"coding(?=:)", "coding ", re.sub(r"[^\w .,;:'+-]", "_", sentence))


def statements(program: Program) -> str:
    names = [safe(member.statement.name) for member in program.band.members]
    return " ".join(names) if len(names) < 9 else f"{names[0]} to {names[-1]}"


def cycles(choice: Choice) -> str:
    return " / ".join(f"{solution.cycles:,}" for solution in choice.solutions) + " modelled cycles"


def splits(solution: Solution) -> list[Split]:
    program, point, found = solution.model.program, solution.point, []
    combined = combined_loops(program)
    for k, level in program.jobs:
        loop, parts = program.band.loops[k], int(program.trips((k, level)).value(point))
        if k in program.shared or (k in combined and parts > 1):
            tiles = int(program.trips((k, 0)).value(point)) if k in program.shared else 1
            found.append(Split(k, loop.name, parts, tiles, min(tiles * point[k][0], loop.extent), k in combined))
    return found


def job_grid(solution: Solution) -> int:
    """Return how many programs give each job one. A ragged loop counts in full, as the grid is set beforehand."""
    program = solution.model.program
    return math.prod(program.counts(program.jobs, solution.point).values())


def how_parts_join(program: Program) -> str:
    """Return a sentence on how the partial results of a split reduction are joined."""
    results = {name: member.statement.reduction or "" for name, member in split_reductions(program).items()}
    listed = " and ".join(f"{_RESULTS[reduction]} of {tensor}" for tensor, reduction in results.items())
    if joining_of(program) == "join":
        rescaled = ", each sum rescaled to the greatest maximum" if program.band.online else ""
        return f"The partial {listed} go to a workspace, a slice for each part. A second kernel joins them{rescaled}."
    if program.cleared and not program.fills:
        return f"The partial {listed} join by atomic stores onto what the output holds."
    fills = (member.statement for member in program.band.members if not member.statement.reduction)
    starts = " and ".join(_start(fill) for fill in fills if fill.write.tensor in results)
    return f"The partial {listed} join by atomic stores, so first fill {starts}."


def _start(fill: Statement) -> str:
    assert isinstance(fill.value, Const)  # or the reduction could not be split
    return f"{fill.write.tensor} with {fill.value.value:g}"


def why_not_as_blocks(program: Program) -> str | None:
    """Return why a band's tiles are not plain blocks of its loops, or None if they are."""
    band = program.band
    if any(row and len(row.terms) > 1 for member in band.members for row in member.schedule):
        return "its loops are skewed"
    if not program.matrix and len(program.levels) > 1:
        return "it has several levels of tiles off the cube"
    return None
