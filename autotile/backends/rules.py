"""A framework's rules in the form that the planner takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from msgspec import Struct, structs

from autotile.backends.framework import Framework
from autotile.errors import InputError
from autotile.ir.kernel import Kernel
from autotile.ir.pins import Pins
from autotile.ir.space import Allowed, Space
from autotile.program.band_builder import BandBuilder
from autotile.program.program import Program
from autotile.search.constants import BandRules, ConstantRules
from autotile.search.pinning import given_tiles
from autotile.targets.schema import Target

_MOST_BITS = 42


class FrameworkRules(Struct, frozen=True):
    framework: Framework
    target: Target
    powers: bool  # constants are powers of two

    def spaces(self, space: Space) -> list[Space]:
        """Return the user's space under these rules, once for each setting that the framework can write out."""
        framework = self.framework
        rules = ConstantRules(
            as_written=not framework.respells,
            launches_bands=True,
            equal_levels=framework.equal_levels,
            nested=framework.nested,
            unpacked=framework.unpacked,
            of_band=structs.replace(self, framework=framework.knowing(space.pins)).of_band,
            copies=self.copies,
        )
        settings = framework.settings(space.pins, self.target)
        return [structs.replace(space, rules=structs.replace(rules, defaults=defaults)) for defaults in settings]

    def expresses(self, program: Program) -> bool:
        return self.framework.why_not(program, self.target) is None

    def of_band(self, kernel: Kernel, program: Program) -> BandRules | None:
        if not self.expresses(program):
            return None
        return BandRules(tuple(self._allowed(program)), tuple(self.framework.caps(kernel, program, self.target)))

    def copies(self, builder: BandBuilder, asked: Mapping[str, int]) -> Mapping[str, int]:
        return self.framework.copies(builder, asked, self.target)

    def check_pins(self, program: Program, band: int, pins: Pins) -> None:
        """Refuse a tile that is not among the allowed ones."""
        given = [(pin.loop, size) for pin, size in given_tiles(program, band, pins).values()]
        for rule in self._allowed(program):
            if not rule.values:
                raise InputError(f"no tile of {rule.loop} is {rule.in_words}")
            if wrong := [size for loop, size in given if loop == rule.loop and size not in rule.values]:
                cause = f"cannot take the tile {wrong[0]} of {rule.loop}: it must be {rule.in_words}"
                raise InputError(f"{self.framework.name} {cause}")

    def _allowed(self, program: Program) -> Iterator[Allowed]:
        """Yield a rule for each loop that cannot take every tile."""
        multiples, single = self.framework.multiples(program, self.target), self.framework.single_loops(program)
        for k, name in enumerate(program.band.names):
            step = multiples.get(k, 1)
            if k in single:
                cause = "it is not a side of the product" if program.matrix else "its blocks would not be evenly spaced"
                yield Allowed(None, name, None, (1,), f"1, as {cause}")
            elif self.powers:
                powers = tuple(1 << bits for bits in range(_MOST_BITS) if (1 << bits) % step == 0)
                in_words = f"a power of two and a multiple of {step}" if step > 1 else "a power of two"
                yield Allowed(None, name, None, powers, in_words)
            elif step > 1:
                yield Allowed(None, name, None, range(step, 1 << _MOST_BITS, step), f"a multiple of {step}")
        for k, length in self.framework.divided(program).items():
            divisors = tuple(tile for tile in range(1, length + 1) if length % tile == 0)
            yield Allowed(None, program.band.names[k], None, divisors, f"a divisor of {length}")
