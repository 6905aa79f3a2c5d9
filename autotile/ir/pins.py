"""The decisions that a user makes for the solver."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct, structs

from autotile.errors import InputError
from autotile.ir.kernel import Kernel

EVERY_BUFFER = "*"
NONE = "none"
_MOST = 1 << 62

Names = str | Sequence[str] | None
Counts = int | Mapping[str, int] | None


class TilePin(Struct, frozen=True):
    """`band.loop@level = sizes`. Without a level, the sizes run from the outermost one in."""

    key: str
    band: int | None
    loop: str
    level: str | None
    sizes: tuple[int, ...]


class Allowed(Struct, frozen=True):
    """The values, in rising order, that some tiles may take. One beyond the extent means the whole loop."""

    band: int | None  # None for any, as with the loop and the level
    loop: str | None
    level: int | None
    values: Sequence[int]


class Cap(Struct, frozen=True):
    """So many bits, times the constants of these tiles, must fit in `bytes`."""

    name: str  # what needs them, for a refusal
    bits: int
    tiles: tuple[tuple[int, int], ...]  # each a loop of the band, and a level
    bytes: int
    beside: str | None = None  # a memory whose buffers count too


class Rules(Protocol):
    """What a framework asks of any band that the planner tries. `program` is that band's Program."""

    def expresses(self, program: Any) -> bool: ...

    def allowed(self, program: Any) -> Sequence[Allowed]: ...

    def caps(self, kernel: Kernel, program: Any) -> tuple[Cap, ...]: ...

    def most_jobs(self, band: int) -> int | None: ...


class Scratch(Struct, frozen=True):
    """So many bytes of a memory, times the tiles of these loops."""

    memory: str
    bytes: int
    loops: tuple[str, ...]

    def __str__(self) -> str:
        return "*".join([str(self.bytes), *self.loops])


class Pins(Struct, frozen=True):
    """What is None or left out is the solver's to choose."""

    fix: tuple[TilePin, ...] = ()
    order: tuple[str, ...] = ()
    copies: dict[str, int] = {}  # by buffer, by memory, or EVERY_BUFFER
    cores: int | None = None
    hoist: dict[str, int] = {}  # by tensor, or EVERY_BUFFER
    split: dict[str, int] = {}  # by LOOP or BAND.LOOP
    split_reductions: bool = True
    bypass: tuple[str, ...] | None = None
    in_place: bool = True
    dense: bool | None = None
    cut: tuple[str, ...] | None = None  # the statements that start a band
    divide: tuple[str, ...] = ()
    transpose: tuple[str, ...] = ()
    scratch: tuple[Scratch, ...] = ()
    reuse: bool = True  # whether a buffer may take the bytes of a dead one
    mixed: bool | None = None
    queues: tuple[str, ...] = ()  # if given, the buffers of all other tensors lie within the scratch
    allowed: tuple[Allowed, ...] = ()
    equal_levels: bool = False  # a product's m and n have the same tiles at both levels
    rules: Rules | None = None  # tiles are then constants in a source, and one beyond its extent takes all its space
    nested: bool = False  # with `rules`: on the cube, an inner tile divides the outer one

    @staticmethod
    def parse(
        fix: Mapping[str, int | Sequence[int]] | None = None,
        order: Names = None,
        copies: Counts = None,
        cores: int | None = None,
        *,
        hoist: Counts = None,
        split: Mapping[str, int] | str | None = None,
        bypass: Names = None,
        in_place: bool | None = None,
        dense: bool | None = None,
        cut: Names = None,
        divide: Names = None,
        transpose: Names = None,
        scratch: Mapping[str, int | str] | None = None,
        reuse: bool | None = None,
        mixed: bool | None = None,
        queues: Names = None,
    ) -> Pins:
        if not isinstance(fix, Mapping | None):
            raise InputError(f"fix is {fix!r}, not a mapping such as {{'m': 128}}")
        if not isinstance(split, Mapping | None) and split != NONE:
            raise InputError(f"split is {split!r}, not {NONE!r} or a mapping such as {{'k': 4}}")
        for name, switch in (("in_place", in_place), ("dense", dense), ("reuse", reuse), ("mixed", mixed)):
            if not isinstance(switch, bool | None):
                raise InputError(f"{name} is {switch!r}, not True or False")
        loops = names_in(order, "order")
        if len(set(loops)) < len(loops):
            raise InputError(f"the order {','.join(loops)} names a loop twice")
        if queues and not scratch:
            raise InputError("queues need a scratch, in which all other buffers lie")
        pins = [_tile_pin(str(key), value) for key, value in (fix or {}).items()]
        hoists = _counts(hoist, lambda count: integer(count, "a hoist"))
        if negative := [count for count in hoists.values() if count < 0]:
            raise InputError(f"a hoist must be at least 0, not {negative[0]}")
        parts = split if isinstance(split, Mapping) else {}
        return Pins(
            tuple(sorted(pins, key=lambda pin: (pin.band is not None, pin.key))),
            loops,
            _counts(copies, lambda count: positive(count, "a number of copies")),
            None if cores is None else positive(cores, "the number of cores"),
            hoists,
            _counts({key: n for key, n in parts.items() if key != NONE}, lambda n: positive(n, "a number of parts")),
            split != NONE and NONE not in parts,
            _names_or_none(bypass, "bypass"),
            in_place is not False,
            dense,
            _names_or_none(NONE if queues and cut is None else cut, "cut"),  # queues describe one kernel
            names_in(divide, "divide"),
            names_in(transpose, "transpose"),
            scratch_terms(scratch),
            reuse is not False,
            mixed,
            tuple(sorted(names_in(queues, "queues"))),
        )

    @property
    def band_keys(self) -> list[str]:
        """The names in `order`, `copies`, `hoist`, `bypass` and `transpose` that are for one band, as `1.A` is."""
        names = (*self.order, *self.copies, *self.hoist, *(self.bypass or ()), *self.transpose)
        return [name for name in names if band_number(name) is not None]

    def only(self, band: int | None) -> Pins:
        """Of those five, the ones that name this band, or no band. They lose their numbers."""

        def own(names: Iterable[str]) -> dict[str, str]:
            return {key if band is None else key.partition(".")[2]: key for key in names if band_number(key) == band}

        skipping = own(self.bypass or ())
        given = skipping or (band is None and self.bypass == ())
        return Pins(
            order=tuple(own(self.order)),
            copies={name: self.copies[key] for name, key in own(self.copies).items()},
            hoist={name: self.hoist[key] for name, key in own(self.hoist).items()},
            bypass=tuple(name for name in skipping if name != NONE) if given else None,
            transpose=tuple(own(self.transpose)),
        )

    def in_band(self, band: int | None) -> Pins:
        """Those that hold there. One for that band alone overrides one for every band."""
        if not self.band_keys:
            return self
        every, own = self.only(None), self.only(band)
        return structs.replace(
            self,
            order=own.order or every.order,
            copies=own.copies if EVERY_BUFFER in own.copies else every.copies | own.copies,
            hoist=own.hoist if EVERY_BUFFER in own.hoist else every.hoist | own.hoist,
            bypass=every.bypass if own.bypass is None else own.bypass,
            transpose=tuple(dict.fromkeys(every.transpose + own.transpose)),
        )

    def parts(self, band: int, loop: str) -> int | None:
        return self.split.get(f"{band}.{loop}", self.split.get(loop))

    def divides(self, band: int, loop: str) -> bool:
        return loop in self.divide or f"{band}.{loop}" in self.divide


def band_number(key: str) -> int | None:
    found = re.match(r"([0-9]{1,9})\.", key)
    return int(found[1]) if found else None


def scratch_terms(given: Mapping[str, int | str] | None) -> tuple[Scratch, ...]:
    """By memory, a sum of products such as `10240*s + 4*m*n + 512`."""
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
            terms += [Scratch(str(memory).strip(), math.prod(counts), loops)] * (0 not in counts)
    return tuple(terms)


def scratch_text(terms: Sequence[Scratch]) -> dict[str, str]:
    return {term.memory: " + ".join(str(own) for own in terms if own.memory == term.memory) for term in terms}


def names_in(given: object, what: str) -> tuple[str, ...]:
    if not isinstance(given, str | Sequence | None):
        raise InputError(f"{what} is {given!r}, not a list of names")
    return tuple(str(name).strip() for name in (given.split(",") if isinstance(given, str) else given or ()))


def _names_or_none(given: object, what: str) -> tuple[str, ...] | None:
    names = tuple(sorted(set(names_in(given, what))))
    if NONE in names and len(names) > 1:
        raise InputError(f"{what} is given both {NONE!r} and {next(name for name in names if name != NONE)!r}")
    return None if given is None else tuple(name for name in names if name != NONE)


def _counts(given: Counts, checked: Callable[[object], int]) -> dict[str, int]:
    counts = given if isinstance(given, Mapping) else {} if given is None else {EVERY_BUFFER: given}
    return {str(key).strip(): checked(counts[key]) for key in sorted(counts, key=str)}


def integer(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{what} must be an integer, not {value!r}")
    if abs(int(value)) > _MOST:
        raise InputError(f"{what} is over the limit of 2^40")
    return int(value)


def positive(value: object, what: str) -> int:
    if (number := integer(value, what)) < 1:
        raise InputError(f"{what} must be at least 1, not {value}")
    return number


def _tile_pin(key: str, value: object) -> TilePin:
    match = re.fullmatch(r"(?:(\d{1,9})\.)?(\w+)(?:@(\w+))?", key.strip())
    if not match:
        raise InputError(f"the pin {key!r} is not written as LOOP, BAND.LOOP or LOOP@LEVEL")
    sizes = tuple(positive(n, f"a tile of {key}") for n in (value if isinstance(value, list | tuple) else [value]))
    if not sizes or (match[3] and len(sizes) > 1):
        raise InputError(f"the pin {key} takes one tile{'' if match[3] else ' or more'}, not {len(sizes)}")
    return TilePin(key, int(match[1]) if match[1] else None, match[2], match[3], sizes)
