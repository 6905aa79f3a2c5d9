"""PyPTO: the calls that set the tile shapes of the operations after them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from msgspec import structs

from autotile.errors import InputError
from autotile.frameworks.framework import BLOCK_BITS, Choice, Framework, cycles, safe, statements
from autotile.ir.affine import Affine
from autotile.ir.pins import Pins
from autotile.memory.program import Buffer, Program
from autotile.polyhedral.footprint import Span
from autotile.targets.schema import Target

_MAX_RANK = 4
_SIDE_MULTIPLE = 16  # in elements, even of a type that fills 32 B with fewer


class PyPto(Framework):
    name = "PyPTO"

    def variants(self, pins: Pins, target: Target) -> list[Pins]:
        return [structs.replace(self.plain(pins), nested=True)]

    def check(self, programs: Sequence[Program], target: Target, pins: Pins) -> None:
        super().check(programs, target, pins)
        for program in programs:
            if [bool(stage.matrix) for stage in program.stages] not in ([], [True, False]):
                cause = "its shapes describe one product and what follows it"
                raise InputError(f"PyPTO cannot express the mixed band of {statements(program)}: {cause}")
            _shaped(program, target)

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

    def band_text(self, choices: Sequence[Choice], target: Target, suffix: str) -> Iterator[str]:
        return self.ranked([list(_calls(choice, target)) for choice in choices])


def _calls(choice: Choice, target: Target) -> Iterator[str]:
    program, constants = choice.program, choice.constants
    yield f"# {cycles(choice)}"
    if program.matrix:
        m, n, k = (f"[{constants[loop][1]}, {constants[loop][0]}]" for loop in program.matrix)
        yield f"pypto.set_cube_tile_shapes({m}, {k}, {n})"
    if shaped := _shaped(program, target):
        shape = [constants[span.loops[0]][-1] * _stride(span) if span.loops else 1 for span in shaped.box] or [1]
        if not shaped.box or not shaped.box[-1].loops:
            shape[-1] = BLOCK_BITS // shaped.dtype.bits
        axes = f"the axes of {safe(shaped.tensor)}"
        if all(region.tensor.name != shaped.tensor for region in program.regions):  # an intermediate result
            axes = ", ".join(safe(program.band.loops[k].name) for span in shaped.box for k in span.loops)
        yield f"pypto.set_vec_tile_shapes({', '.join(map(str, shape))})  # along {axes}"


def _stride(span: Span) -> int:
    """A shape counts elements, where a loop may count pairs."""
    form = span.forms[0]
    return abs(dict(form.terms)[span.loops[0]]) if isinstance(form, Affine) and form.linear and not span.gathered else 1


def _shaped(program: Program, target: Target) -> Buffer | None:
    """The buffer whose axes the vector tile shape follows, if the band has one: each of its loops is one axis."""
    buffers = [b for b in program.buffers if b.memory == target.vector.memory and b.tensor]
    if not buffers or (program.matrix and len(program.levels) < 3):
        return None
    loops = program.band.loops
    tiled = {k for k, loop in enumerate(loops) if loop.extent > 1 and not (program.matrix and loop.kind == "reduced")}
    tiled -= program.band.groups
    plain = (b for b in buffers if all(len(span.loops) < 2 for span in b.box))
    covering = [b for b in plain if tiled <= {k for span in b.box for k in span.loops}]
    where = f"PyPTO cannot express the band of {statements(program)}"
    if not covering:
        names = ", ".join(loops[k].name for k in sorted(tiled))
        raise InputError(f"{where}: a vector tile shape follows a tensor's axes, and none has one for each of {names}")
    # The kernel's own tensors come first: a private scalar's axes are only the loops around it.
    own = {region.tensor.name for region in program.regions if region.tensor.role != "temporary"}
    shaped = max(covering, key=lambda b: (len(b.box) <= _MAX_RANK, b.tensor in own, len(b.box)))
    if len(shaped.box) > _MAX_RANK:
        raise InputError(f"{where}: {shaped.tensor} has {len(shaped.box)} axes, and a tile shape at most {_MAX_RANK}")
    return shaped
