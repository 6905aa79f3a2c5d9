"""The decisions that a user makes for the solver."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from autotile.errors import InputError

EVERY_BUFFER = "*"
_MOST = 1 << 62


class TilePin(Struct, frozen=True):
    """`band.loop@level = sizes`. Without a level, the sizes run from the outermost one in."""

    key: str
    band: int | None
    loop: str
    level: str | None
    sizes: tuple[int, ...]


class Pins(Struct, frozen=True):
    fix: tuple[TilePin, ...] = ()
    order: tuple[str, ...] = ()
    copies: dict[str, int] = {}  # by buffer, by memory, or EVERY_BUFFER
    cores: int | None = None

    @staticmethod
    def parse(
        fix: Mapping[str, int | Sequence[int]] | None,
        order: str | Sequence[str] | None,
        copies: int | Mapping[str, int] | None,
        cores: int | None,
    ) -> Pins:
        if not isinstance(fix, Mapping | None):
            raise InputError(f"fix is {fix!r}, not a mapping such as {{'m': 128}}")
        if not isinstance(order, str | Sequence | None):
            raise InputError(f"order is {order!r}, not a list of loops")
        loops = tuple(str(name).strip() for name in (order.split(",") if isinstance(order, str) else order or ()))
        if len(set(loops)) < len(loops):
            raise InputError(f"the order {','.join(loops)} names a loop twice")
        counts = copies if isinstance(copies, Mapping) else {} if copies is None else {EVERY_BUFFER: copies}
        pins = [_tile_pin(str(key), value) for key, value in (fix or {}).items()]
        return Pins(
            tuple(sorted(pins, key=lambda pin: (pin.band is not None, pin.key))),
            loops,
            {key: positive(counts[key], "a number of copies") for key in sorted(counts, key=str)},
            None if cores is None else positive(cores, "the number of cores"),
        )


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
