"""PyPTO: the calls that set the tile shapes of the operations after them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from msgspec import structs

from autotile.backends.bias import bias_of, in_bias_table
from autotile.backends.framework import BLOCK_BITS, Answer, Choice, Framework, Split, cycles, safe
from autotile.errors import InputError
from autotile.ir.affine import Affine
from autotile.ir.kernel import Kernel
from autotile.ir.pins import Pins
from autotile.ir.space import Cap
from autotile.polyhedral.footprint import Span
from autotile.program.program import Buffer, Program
from autotile.program.splitting import reduces
from autotile.rewrite.vector_types import accumulating_type
from autotile.targets.schema import Target

_MAX_RANK = 4
_SIDE_MULTIPLE = 16  # in elements, even of a type that fills 32 B with fewer
_REDUCED_BYTES = 64 * 1024  # of the tile that sum, amax, amin or prod takes
_OPERANDS = ("f16", "bf16", "f32", "i8")  # of matmul


class PyPto(Framework):
    name = "PyPTO"
    can_split = nested = True

    def check(self, programs: Mapping[int, Program], pins: Pins) -> None:
        for index, program in programs.items():
            for loop in program.band.loops:
                if loop.kind == "parallel" and not loop.spilled and (pins.parts(index, loop.name) or 1) > 1:
                    raise InputError(f"PyPTO cannot take --split {loop.name}: it deals a parallel loop's tiles itself")

    def why_not(self, program: Program, target: Target) -> str | None:
        if cause := super().why_not(program, target):
            return cause
        for buffer in program.buffers:
            if target.cube and buffer.memory == target.cube.left and buffer.dtype.name not in _OPERANDS:
                return f"its matmul takes no {buffer.dtype} operands, only {', '.join(_OPERANDS)}; widen them first"
        if sum(bool(stage.matrix) for stage in program.stages) > 1 or _has_prologue(program, target):
            return "its shapes describe one product and what follows it"
        if not _vector_buffers(program, target):
            return None
        if not (shaped := _shaped(program, target)):
            names = ", ".join(program.band.loops[k].name for k in sorted(_tiled(program)))
            return f"a vector tile shape follows a tensor's axes, and none has one for each of {names}"
        if len(shaped.box) > _MAX_RANK:
            return f"{shaped.tensor} has {len(shaped.box)} axes, and a tile shape at most {_MAX_RANK}"
        return None

    def caps(self, kernel: Kernel, program: Program, target: Target) -> Iterator[Cap]:
        if bias := bias_of(kernel, program, target):
            yield in_bias_table(bias, program, target)
        if (bits := _reduced_bits(program, target)) and (shaped := _shaped(program, target)):
            axes = _axes(shaped)
            tiles = tuple((k, len(program.levels) - 1) for k, _ in axes if k is not None)
            bits *= math.prod(factor for _, factor in axes)
            yield Cap("a reduction's tile, of at most 64 KB,", ((bits, tiles),), _REDUCED_BYTES)

    def side_multiple(self, bits: int) -> int:
        return math.lcm(_SIDE_MULTIPLE, super().side_multiple(bits))

    def multiples(self, program: Program, target: Target) -> dict[int, int]:
        found = super().multiples(program, target)
        if (shaped := _shaped(program, target)) and shaped.box:
            # One shape serves every operation, so its last axis must suit the narrowest type.
            for k in shaped.box[-1].loops:
                rows = (b for b in program.buffers if b.tensor and b.memory == shaped.memory and b.box)
                bits = min(b.dtype.bits for b in rows if k in b.box[-1].loops)
                found[k] = math.lcm(found.get(k, 1), BLOCK_BITS // bits)
        return found

    def within_reach(self, target: Target) -> Target:
        """Return the target with no atomic but addition, since PyPTO has only `atomic_add`."""
        return structs.replace(target, atomics={"add": target.atomics.get("add", ())}) if target.atomics else target

    def band_text(self, choices: Sequence[Choice], answer: Answer, suffix: str) -> Iterator[str]:
        blocks: list[list[str]] = []
        said: list[str] = []
        for choice in choices:
            lines = list(self.split_text(choice, answer, _slices))
            blocks.append([*(lines if lines != said else ()), *_calls(choice, answer.target)])
            said = lines
        return self.ranked(blocks)


def _slices(program: Program, found: Sequence[Split]) -> str:
    listed = " and ".join(f"{split.name} in {split.parts:,} parts of up to {split.length:,}" for split in found)
    return f"Split {listed}: slice the operands, and run the operations on each slice with these shapes."


def _calls(choice: Choice, target: Target) -> Iterator[str]:
    program, constants = choice.program, choice.constants
    yield f"# {cycles(choice)}"
    if program.matrix:
        m, n, k = (f"[{constants[loop][1]}, {constants[loop][0]}]" for loop in program.matrix)
        yield f"pypto.set_cube_tile_shapes({m}, {k}, {n})"
    if shaped := _shaped(program, target):
        shape = [factor if loop is None else factor * constants[loop][-1] for loop, factor in _axes(shaped)]
        axes = f"the axes of {safe(shaped.tensor)}"
        if all(region.tensor.name != shaped.tensor for region in program.regions):  # an intermediate result
            axes = ", ".join(safe(program.band.loops[k].name) for span in shaped.box for k in span.loops)
        yield f"pypto.set_vec_tile_shapes({', '.join(map(str, shape))})  # along {axes}"


def _axes(shaped: Buffer) -> list[tuple[int | None, int]]:
    """Each axis of the vector shape is a factor, times a loop's constant if it has a loop."""
    axes: list[tuple[int | None, int]] = [
        (span.loops[0], _stride(span)) if span.loops else (None, 1) for span in shaped.box
    ]
    if not axes or axes[-1][0] is None:
        axes[-1:] = [(None, BLOCK_BITS // shaped.dtype.bits)]
    return axes


def _reduced_bits(program: Program, target: Target) -> int:
    """Return the bits of the widest element that the vector unit reduces, or 0."""
    loops, bits = range(len(program.band.loops)), [0]
    on_cube = (step for step in program.steps if target.cube and step.pipe == target.cube.pipe)
    products = {step.performs.index for step in on_cube if step.performs}
    for member in program.band.members:
        if member.index not in products and member.statement.reduction and any(reduces(member, k) for k in loops):
            total = accumulating_type(member.statement.reduction, member.statement.write.element.dtype, target.vector)
            bits += [member.statement.value.dtype.bits, total.bits]
    return max(bits)


def _has_prologue(program: Program, target: Target) -> bool:
    """Whether the vector unit works before the product, other than to start a sum from its bias."""
    if not program.stages or program.stages[0].matrix:
        return False
    operands = {b.tensor for b in program.buffers if target.cube and b.memory == target.cube.staging}
    first = (member.statement for member in program.stages[0].members)
    return any(statement.write.tensor in operands or statement.reduction for statement in first)


def _stride(span: Span) -> int:
    """Return the elements that one step of the span's loop passes. A shape counts elements, not iterations."""
    form = span.forms[0]
    return abs(dict(form.terms)[span.loops[0]]) if isinstance(form, Affine) and form.linear and not span.gathered else 1


def _vector_buffers(program: Program, target: Target) -> list[Buffer]:
    """Return the vector unit's buffers, or none if the band needs no vector shape."""
    if program.matrix and len(program.levels) < 3:
        return []
    return [buffer for buffer in program.buffers if buffer.memory == target.vector.memory and buffer.tensor]


def _tiled(program: Program) -> set[int]:
    """The loops that the vector shape must give."""
    loops = enumerate(program.band.loops)
    long = {k for k, loop in loops if loop.extent > 1 and not (program.matrix and loop.kind == "reduced")}
    return long - program.band.groups


def _shaped(program: Program, target: Target) -> Buffer | None:
    """The buffer whose axes the vector tile shape follows, if the band has one: each of its loops is one axis."""
    plain = (b for b in _vector_buffers(program, target) if all(len(span.loops) < 2 for span in b.box))
    tiled = _tiled(program)
    covering = [b for b in plain if tiled <= {k for span in b.box for k in span.loops}]
    # The kernel's own tensors come first: a private scalar's axes are only the loops around it.
    named = {region.tensor.name for region in program.regions if region.tensor.role != "temporary"}
    return max(covering, key=lambda b: (len(b.box) <= _MAX_RANK, b.tensor in named, len(b.box)), default=None)
