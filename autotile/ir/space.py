"""The Space: which mappings a search may return. The user, the kernel and the back end each narrow it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated

from msgspec import Meta, Struct, structs

from autotile.errors import InputError
from autotile.ir.pins import EVERY_BUFFER, Pins, integer

# One tile's loads, work and stores in a plain nest of loops, which is all that most back ends can write.
PLAIN = Pins(hoist={EVERY_BUFFER: 0}, split_reductions=False, bypass=(), dense=False)


class Scratch(Struct, frozen=True, forbid_unknown_fields=True):
    """So many bytes of a memory, times the tiles of these loops."""

    memory: str
    bytes: Annotated[int, Meta(ge=1, le=1 << 32)]
    loops: Annotated[tuple[str, ...], Meta(max_length=16)]

    def __str__(self) -> str:
        return "*".join([str(self.bytes), *self.loops])


class Needs(Struct, frozen=True):
    """What a hand-written kernel needs beside its tiles. These are facts, and no plan can do without them."""

    scratch: tuple[Scratch, ...] = ()
    queues: tuple[str, ...] = ()  # if given, the buffers of all other tensors lie within the scratch


class Allowed(Struct, frozen=True):
    """The values, in rising order, that some tiles may take. A value beyond the extent means the whole loop."""

    band: int | None  # None for any, as with the loop and the level
    loop: str | None
    level: int | None
    values: Sequence[int]
    in_words: str = ""  # such as "a multiple of 16", for a refusal


class Cap(Struct, frozen=True):
    """A sum of terms must fit in `bytes`. Each is so many bits, times the constants of some tiles."""

    name: str  # what needs them, for a refusal
    terms: tuple[tuple[int, tuple[tuple[int, int], ...]], ...]  # a tile is a loop of the band, and a level
    bytes: int
    beside: str | None = None  # a memory whose buffers count too


class Rules(Struct, frozen=True):
    """What a back end can express. `search/constants.py` adds those for tiles that are constants in a source."""

    defaults: Pins = Pins()  # what it decides wherever the user has not
    without_rewrites: tuple[str, ...] = ()  # those that it cannot carry out
    as_written: bool = False  # it keeps the source's loops, so it neither respells them nor leaves out tiles
    deals_runs: bool = False  # even so, it may give fewer cores a run of tiles each
    launches_bands: bool = False  # each band is a launch of its own, and so waits for all before it
    scatters_in_order: bool = False  # even if their indices are promised to be distinct
    allowed: tuple[Allowed, ...] = ()
    equal_levels: bool = False  # a product's m and n have the same tiles at both of the cube's levels


class Space(Struct, frozen=True):
    pins: Pins = Pins()
    needs: Needs = Needs()
    rules: Rules = Rules()

    def with_defaults(self) -> Space:
        """Return the space with the back end's defaults as pins, wherever the user has left a decision open."""
        return structs.replace(self, pins=self.pins.over(self.rules.defaults))

    def in_band(self, band: int | None) -> Space:
        return structs.replace(self, pins=self.pins.in_band(band))

    def pinning(self, **pins: object) -> Space:
        """Return the space with these pins replaced."""
        return structs.replace(self, pins=structs.replace(self.pins, **pins))

    def ruling(self, **rules: object) -> Space:
        """Return the space with these rules replaced."""
        return structs.replace(self, rules=structs.replace(self.rules, **rules))


def scratch_terms(given: Mapping[str, int | str] | None) -> tuple[Scratch, ...]:
    """Parse a sum of products for each memory, such as `10240*s + 4*m*n + 512`."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"scratch is {given!r}, not a mapping such as {{'UB': '10240*s'}}")
    terms = []
    for memory, value in sorted((given or {}).items(), key=str):
        text = value if isinstance(value, str) else str(integer(value, f"the scratch of {memory}"))
        for term in text.split("+"):
            factors = [factor.strip() for factor in term.split("*")]
            loops = tuple(factor for factor in factors if factor.isidentifier())
            counts = [int(factor) for factor in factors if re.fullmatch(r"[0-9]{1,12}", factor)]
            if len(loops) + len(counts) < len(factors) or len(factors) > 16 or math.prod(counts) > 1 << 32:
                cause = "write bytes, up to 2^32, times loops, as in 10240*s or 4*m*n + 512"
                raise InputError(f"the scratch of {memory} is {text!r}; {cause}")
            if 0 not in counts:
                terms.append(Scratch(str(memory).strip(), math.prod(counts), loops))
    return tuple(terms)


def scratch_text(terms: Sequence[Scratch]) -> dict[str, str]:
    return {term.memory: " + ".join(str(other) for other in terms if other.memory == term.memory) for term in terms}
