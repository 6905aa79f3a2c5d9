"""A framework's rules in the form that the planner asks for, band by band."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec import Struct

from autotile.backends.framework import Framework
from autotile.errors import InputError
from autotile.ir.kernel import Kernel
from autotile.ir.pins import Allowed, Cap, Pins
from autotile.program.program import Program
from autotile.search.pinning import given_tiles
from autotile.targets.schema import Target

_MOST_BITS = 42


class FrameworkRules(Struct, frozen=True):
    """A band that the framework cannot express is not printed, and so has none."""

    framework: Framework
    target: Target
    powers: bool  # constants are powers of two
    limited: frozenset[int] = frozenset()  # the bands whose jobs must each have a program of their own

    def expresses(self, program: Program) -> bool:
        return self.framework.why_not(program, self.target) is None

    def allowed(self, program: Program) -> list[Allowed]:
        return [Allowed(None, program.band.loops[k].name, None, values) for k, values, _ in self._values(program)]

    def caps(self, kernel: Kernel, program: Program) -> tuple[Cap, ...]:
        return tuple(self.framework.caps(kernel, program, self.target)) if self.expresses(program) else ()

    def most_jobs(self, band: int) -> int | None:
        return self.framework.most_programs if band in self.limited else None

    def check_pins(self, program: Program, band: int, pins: Pins) -> None:
        """Refuses a tile that is not among the allowed ones."""
        given = given_tiles(program, band, pins)
        for k, values, rule in self._values(program):
            name = program.band.loops[k].name
            if not values:
                raise InputError(f"no tile of {name} is {rule}")
            if wrong := [size for (loop, _), (_, size) in given.items() if loop == k and size not in values]:
                raise InputError(f"{self.framework.name} cannot take the tile {wrong[0]} of {name}: it must be {rule}")

    def _values(self, program: Program) -> Iterator[tuple[int, Sequence[int], str]]:
        """Each loop that cannot take every tile, with those that it can, and the same in words."""
        if not self.expresses(program):
            return
        multiples = self.framework.multiples(program, self.target)
        for k in range(len(program.band.loops)):
            step = multiples.get(k, 1)
            if program.matrix and k not in (program.multiplied if program.stages else program.matrix):
                yield k, (1,), "1, as it is not a side of the product"
            elif self.powers:
                powers = tuple(1 << bits for bits in range(_MOST_BITS) if (1 << bits) % step == 0)
                yield k, powers, f"a power of two and a multiple of {step}" if step > 1 else "a power of two"
            elif step > 1:
                yield k, range(step, 1 << _MOST_BITS, step), f"a multiple of {step}"
