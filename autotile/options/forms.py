"""The forms that an option's value takes: how a command line spells it, and how a keyword is checked."""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from autotile.errors import InputError, unknown
from autotile.ir.pins import EVERY_BUFFER, NONE, TilePin, integer, names_in, positive
from autotile.ir.plan import Plan
from autotile.ir.space import scratch_terms

_REPEATED = {"action": "append"}


class Form(NamedTuple):
    """A flag goes through `argument`, `read` and `check`. A keyword goes through `check` alone."""

    argument: Mapping[str, Any] | None = None  # for argparse's `add_argument`. None: there is no flag
    read: Callable[[Any, str], Any] = lambda given, flag: given  # returns the keyword's value
    check: Callable[[Any, str], Any] = lambda value, name: value  # returns what the planner takes


def _of_type(kind: Any, value: Any, name: str, wanted: str) -> Any:
    if not isinstance(value, kind):
        raise InputError(f"{name} is {reprlib.repr(value)}, not {wanted}")
    return value


def _at_least(least: int, value: object, what: str) -> int:
    if (number := integer(value, what)) < least:
        raise InputError(f"{what} must be at least {least}, not {number}")
    return number


def _settings(entries: Sequence[str], flag: str, spelling: str, bare: str = "") -> dict[str, Any]:
    """Return the values of entries such as `M=4`, `M=4,8` (a list) and `M=4..8` (a tuple), by name.

    Only the separators that `spelling` shows are taken. An entry without a name gets the name `bare`.
    """
    values: dict[str, object] = {}
    first: dict[str, str] = {}
    for entry in entries:
        name, _, text = entry.rpartition("=")
        name, separator = name.strip() or bare, ".." if ".." in text else ","
        if "=" in name:
            raise InputError(f"repeat {flag} for each name", f"{flag} {entry}")
        try:
            numbers = [int(part) for part in text.split(separator)]
        except ValueError:
            numbers = []
        if not name or not numbers or (len(numbers) > 1 and separator not in spelling):
            raise InputError(f"write it as {spelling}, in whole numbers", f"{flag} {entry}")
        value = numbers[0] if len(numbers) == 1 else numbers if separator == "," else tuple(numbers)
        if values.setdefault(name, value) != value:
            raise InputError(f"it contradicts {flag} {first[name]}", f"{flag} {entry}")
        first.setdefault(name, entry)
    return values


def _instance(kind: Any, wanted: str) -> Form:
    return Form({}, check=lambda value, name: _of_type(kind, value, name, wanted))


def choice(values: Sequence[str]) -> Form:
    def check(value: object, name: str) -> object:
        if value not in values:
            raise unknown(name, value, values)
        return value

    return Form({"choices": values}, check=check)


def number(what: str) -> Form:
    return Form({"type": int}, check=lambda value, _: positive(value, what))


def counts(what: str, spelling: str, least: int = 1) -> Form:
    """Numbers by name. A bare number stands for every buffer."""

    def check(value: Any, _: str) -> dict[str, int]:
        given = value if isinstance(value, Mapping) else {EVERY_BUFFER: value}
        return {str(key).strip(): _at_least(least, given[key], what) for key in sorted(given, key=str)}

    return Form(_REPEATED, lambda entries, flag: _settings(entries, flag, spelling, EVERY_BUFFER), check)


def _switch(value: object, name: str) -> object:
    return _of_type(bool, value, name, "True or False")


def _order(value: object, name: str) -> tuple[str, ...]:
    loops = names_in(value, name)
    if len(set(loops)) < len(loops):
        raise InputError(f"the {name} {','.join(loops)} names a loop twice")
    return loops


def _names_or_none(value: object, name: str) -> tuple[str, ...]:
    names = set(names_in(value, name))
    others = tuple(sorted(names - {NONE}))
    if others and NONE in names:
        raise InputError(f"{name} is given both {NONE!r} and {others[0]!r}")
    return others


def _tile_pin(key: str, value: object) -> TilePin:
    match = re.fullmatch(r"(?:(\d{1,9})\.)?(\w+)(?:@(\w+))?", key.strip())
    if not match:
        raise InputError(f"the pin {key!r} is not written as LOOP, BAND.LOOP or LOOP@LEVEL")
    sizes = tuple(positive(n, f"a tile of {key}") for n in (value if isinstance(value, list | tuple) else [value]))
    if not sizes or (match[3] and len(sizes) > 1):
        raise InputError(f"the pin {key} takes one tile{'' if match[3] else ' or more'}, not {len(sizes)}")
    return TilePin(key, int(match[1]) if match[1] else None, match[2], match[3], sizes)


def _tiles(value: object, name: str) -> tuple[TilePin, ...]:
    given = _of_type(Mapping, value, name, "a mapping such as {'m': 128}")
    pins = (_tile_pin(str(key), tiles) for key, tiles in given.items())
    return tuple(sorted(pins, key=lambda pin: (pin.band is not None, pin.key)))


def _read_parts(entries: Sequence[str], flag: str) -> dict[str, int]:
    return _settings([f"{NONE}=1" if entry == NONE else entry for entry in entries], flag, f"LOOP=N or {NONE}")


def _parts(value: object, name: str) -> Any:
    given = {NONE: 1} if value == NONE else _of_type(Mapping, value, name, f"{NONE!r} or a mapping such as {{'k': 4}}")
    return counts("a number of parts", "").check(given, name)


def _read_scratch(entries: Sequence[str], flag: str) -> dict[str, str]:
    """The entries for one memory add up."""
    terms: dict[str, list[str]] = {}
    for entry in entries:
        memory, equals, text = entry.partition("=")
        if not equals:
            raise InputError("write it as MEMORY=BYTES, as in 'UB=10240*s'", f"{flag} {entry}")
        terms.setdefault(memory.strip(), []).append(text)
    return {memory: " + ".join(texts) for memory, texts in terms.items()}


def refuse_thousands(entries: Sequence[str]) -> None:
    """Where a comma makes a list, 4,096 must not be read as 4 and 96."""
    if wrong := [entry for entry in entries if re.search(r"\d,0\d\d", entry)]:
        raise InputError("a comma makes a list of sizes; write thousands without one", f"-D {wrong[0]}")


def _read_sizes(entries: Sequence[str], flag: str) -> dict[str, Any]:
    """A name alone, or one that is set to a word, a fraction or an expression, is a macro for C."""
    matches = (re.fullmatch(r"([A-Za-z_]\w*)(?:=([A-Za-z_(].*|-?[0-9]*\.[0-9]+[^.,]*))?", entry) for entry in entries)
    macros = {found[0]: (found[1], found[2] or "") for found in matches if found}
    refuse_thousands(sizes := [entry for entry in entries if entry not in macros])
    return _settings(sizes, flag, "NAME=N, NAME=N,N or NAME=LEAST..MOST") | dict(macros.values())


def _sizes(value: object, name: str) -> dict[str, Any]:
    """The items of lists and ranges are checked where they are used."""
    return {
        str(key): size if isinstance(size, list | tuple | range | str) else integer(size, f"the size {key}")
        for key, size in _of_type(Mapping, value, name, "a mapping such as {'M': 512}").items()
    }


def _folders(value: object, name: str) -> tuple[str, ...]:
    given = value if isinstance(value, list | tuple) else [value]
    return tuple(os.fspath(_of_type(str | os.PathLike, each, name, "a folder, or a list of them")) for each in given)


def _read_blocks(entries: Sequence[str], flag: str) -> dict[str, str]:
    names: dict[str, str] = {}
    for entry in ",".join(entries).split(","):
        loop, _, name = (part.strip() for part in entry.partition("="))
        if names.setdefault(loop, name) != name:
            raise InputError(f"it contradicts {flag} {loop}={names[loop]}", f"{flag} {entry}")
    return names


def _blocks(value: object, name: str) -> dict[str, str]:
    given = _of_type(Mapping, value, name, "a mapping such as {'m': 'BLOCK_SIZE_M'}")
    for loop, constant in given.items():
        if not loop or not isinstance(constant, str) or not constant.isidentifier():
            raise InputError("write it as LOOP=NAME, as in m=BLOCK_SIZE_M", f"--block {loop}={constant}")
    return dict(given)


def _read_assignments(entries: Sequence[str], flag: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for entry in entries:
        name, equals, text = (part.strip() for part in entry.partition("="))
        if not equals or not name.isidentifier():
            raise InputError("write it as NAME=VALUE", f"{flag} {entry}")
        if values.setdefault(name, text) != text:
            raise InputError(f"it contradicts {flag} {name}={values[name]}", f"{flag} {entry}")
    return values


FLAG = Form({"action": "store_true"}, check=lambda value, _: bool(value))
NEGATIVE_FLAG = Form({"action": "store_false"}, check=_switch)
SWITCH = Form({"choices": ("on", "off")}, lambda word, _: word == "on", _switch)
INTEGER = Form({"type": int}, check=lambda value, name: integer(value, f"the {name}"))
FILE = _instance(str | os.PathLike, "a path")
PLAN = _instance(Plan | dict | str | os.PathLike, "a Plan or a path")
ARRAYS = _instance(Mapping | str | os.PathLike, "a path or a mapping of arrays")
CALLBACK = _instance(Callable, "a function")._replace(argument=None)
NAMES = Form(_REPEATED, lambda entries, _: ",".join(entries) or None, names_in)
SORTED_NAMES = NAMES._replace(check=lambda value, name: tuple(sorted(names_in(value, name))))
NAMES_OR_NONE = NAMES._replace(check=_names_or_none)
ORDER = Form({}, check=_order)
TILES = Form(_REPEATED, lambda entries, flag: _settings(entries, flag, "LOOP=TILE or LOOP=TILE,TILE"), _tiles)
PARTS = Form(_REPEATED, _read_parts, _parts)
SCRATCH = Form(_REPEATED, _read_scratch, lambda value, _: scratch_terms(value))
CAPACITIES = Form(_REPEATED, lambda entries, flag: _settings(entries, flag, "MEMORY=BYTES"))
SIZES = Form(_REPEATED, _read_sizes, _sizes)
FOLDERS = Form(_REPEATED, check=_folders)
BLOCKS = Form(_REPEATED, _read_blocks, _blocks)
ASSIGNMENTS = Form(_REPEATED, _read_assignments, lambda value, name: _of_type(Mapping, value, name, "a mapping"))
FORMULAS = Form(_REPEATED, check=lambda value, _: value if isinstance(value, list | tuple) else [value])
