"""The decisions that a user makes for the solver."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from autotile.errors import InputError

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


class Pins(Struct, frozen=True):
    """Each default leaves the decision to the solver. A pin that holds names also needs a line in `NAMED`."""

    fix: tuple[TilePin, ...] = ()
    order: tuple[str, ...] = ()
    copies: dict[str, int] = {}  # by buffer, by memory, or EVERY_BUFFER
    cores: int | None = None
    hoist: dict[str, int] = {}  # by tensor, by buffer, or EVERY_BUFFER
    split: dict[str, int] = {}  # by loop
    split_reductions: bool = True
    bypass: tuple[str, ...] | None = None
    in_place: bool = True
    dense: bool | None = None
    cut: tuple[str, ...] | None = None  # the statements that start a band
    divide: tuple[str, ...] = ()
    transpose: tuple[str, ...] = ()
    reuse: bool = True  # whether a buffer may take the bytes of a dead one
    mixed: bool | None = None
    skip_tiles: bool = True  # whether those outside a triangle or a window may be left out

    @property
    def names(self) -> list[str]:
        """Every name in the `NAMED` pins."""
        return [name for field in NAMED for name in getattr(self, field) or ()]

    @property
    def band_keys(self) -> list[str]:
        """The names that are for one band, as `1.A` is."""
        return [name for name in self.names if band_number(name) is not None]

    def only(self, band: int | None) -> Pins:
        """Return the pins that name this band, without their numbers. With None, return those that name no band."""
        kept: dict[str, object] = {}
        for field in NAMED:
            given = getattr(self, field)
            keys = [key for key in given or () if band_number(key) == band]
            names = keys if band is None else [key.partition(".")[2] for key in keys]
            if isinstance(given, dict):
                kept[field] = {name: given[key] for name, key in zip(names, keys, strict=True)}
            elif keys or (band is None and given == ()):
                kept[field] = tuple(name for name in names if name != NONE or getattr(_FREE, field) is not None)
            else:
                kept[field] = getattr(_FREE, field)
        return structs.replace(self if band is None else _FREE, **kept)

    def in_band(self, band: int | None) -> Pins:
        """Return the pins that hold in a band. One for that band alone overrides one for every band."""
        return self.only(band).over(self.only(None)) if self.band_keys else self

    def over(self, base: Pins) -> Pins:
        """Return these pins, with those of `base` wherever these leave a decision open."""
        merged = []
        for field, top, below, free in zip(
            self.__struct_fields__, *map(structs.astuple, (self, base, _FREE)), strict=True
        ):
            if top == free:
                merged.append(below)
            elif isinstance(top, dict) and EVERY_BUFFER not in top:
                merged.append(below | top)
            elif free == () and field != "order":  # a set of names, to which both add
                merged.append(tuple(dict.fromkeys(below + top)))
            else:
                merged.append(top)
        return Pins(*merged)

    def parts(self, band: int, loop: str) -> int | None:
        return self.split.get(f"{band}.{loop}", self.split.get(loop))

    def divides(self, band: int, loop: str) -> bool:
        return loop in self.divide or f"{band}.{loop}" in self.divide


_FREE = Pins()

# What the names in each pin stand for. These may name a band, as in `1.A`, and must each meet something in the plan.
NAMED = {
    "order": "loop",
    "split": "loop",
    "divide": "loop",
    "copies": "memory or buffer",
    "hoist": "tensor or buffer",
    "bypass": "tensor",
    "transpose": "tensor",
}


def band_number(key: str) -> int | None:
    found = re.match(r"([0-9]{1,9})\.", key)
    return int(found[1]) if found else None


def names_in(given: object, what: str) -> tuple[str, ...]:
    if not isinstance(given, str | Sequence | None):
        raise InputError(f"{what} is {given!r}, not a list of names")
    return tuple(str(name).strip() for name in (given.split(",") if isinstance(given, str) else given or ()))


def integer(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{what} must be an integer, not {value!r}")
    if abs(int(value)) > _MOST:
        raise InputError(f"{what} is over the limit of 2^62")
    return int(value)


def positive(value: object, what: str) -> int:
    if (number := integer(value, what)) < 1:
        raise InputError(f"{what} must be at least 1, not {value}")
    return number
