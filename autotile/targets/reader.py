"""Finds and reads target files, following their `base`."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Iterable
from fractions import Fraction
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from autotile.errors import InputError, unknown
from autotile.files import read_text, shipped
from autotile.ir.dtypes import DTYPES
from autotile.ir.expr import COMPARISONS, LOGIC, MATH
from autotile.targets.schema import DDR, Target
from autotile.targets.spelling import respelled

_MAX_BASES = 200
_UNITS = {"": 1, "b": 1, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30}
_REDUCTIONS = ("add", "mul", "max", "min")
_OPERATORS = [
    *(
        "unary",
        "binary",
        "copy",
        "fill",
        "transpose",
        "strided",
        "cast",
        "select",
        "neg",
        "abs",
        "round",
        "isnan",
        "isinf",
    ),
    *("add", "sub", "mul", "div", "floordiv", "mod", "fmod", "pow", "max", "min", "complex", "real", "imag"),
    *("row_add", "row_mul", "row_max", "row_min", *MATH, *COMPARISONS, *LOGIC),
]


def shipped_targets() -> dict[str, Path]:
    return shipped("constraints", ".toml")


def default_target() -> str:
    return shipped("constraints", ".txt")["default"].read_text().strip()


def load_target(name: str | os.PathLike[str] | None) -> Target:
    """A shipped target by name, or a user's file by path."""
    if name is None or str(name).lower() in shipped_targets():
        return _shipped(default_target() if name is None else str(name).lower())
    return _load(_locate(str(name), Path(), None))


def is_shipped(target: Target) -> bool:
    """A user's file may take the name of a shipped target, so the name alone does not tell."""
    return target.name in shipped_targets() and target == _shipped(target.name)


@cache
def _shipped(name: str) -> Target:
    """Reading one takes a tenth of the time of a small plan."""
    return _load(shipped_targets()[name])


def _load(path: Path) -> Target:
    table = {"name": path.stem} | _read(path, ())
    try:
        target = msgspec.convert(table, Target)
    except msgspec.ValidationError as error:
        raise InputError(_located(error, table), str(path)) from None
    try:
        _check(target)
    except InputError as error:
        raise InputError(error.cause, str(path)) from None
    return target


def _locate(name: str, folder: Path, place: str | None) -> Path:
    known = shipped_targets()
    if name.lower() in known:
        return known[name.lower()]
    if os.path.exists(folder / name):
        return folder / name
    if name.lower().endswith((".toml", ".ini")):
        from autotile.targets.platform import installed

        return installed(name) or folder / name
    raise unknown("target", name, known, place)


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    place = str(path)
    if "\0" in place or len(children) > _MAX_BASES:
        raise InputError(f"this is no file's name, or is over the limit of {_MAX_BASES} bases", repr(place))
    if path.resolve() in children:
        raise InputError("the target is its own base", place)
    text = read_text(path)
    if path.suffix.lower() == ".ini" or re.search(r"(?im)^[ \t]*\[(SoCInfo|AICoreSpec)\]", text):
        from autotile.targets.platform import read_platform

        return read_platform(text, place, lambda name: _read(shipped_targets()[name], ()))
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid TOML: {error}", place) from None
    base = {}
    if key := next((key for key in table if key.lower() == "base"), None):
        base = _read(_locate(str(table.pop(key)), path.parent, place), (*children, path.resolve()))
        base.pop("name", None)
    table = respelled(table, base, place)
    memories, inherited = table.get("memory"), base["memory"] if isinstance(base.get("memory"), dict) else {}
    for name, memory in memories.items() if isinstance(memories, dict) else ():
        if isinstance(memory, dict) and isinstance(memory.get("bytes"), str):
            memory["bytes"] = parse_bytes(memory["bytes"], f"{place}: memory.{name}.bytes")
        if isinstance(memory, dict) and "bytes" not in memory and inherited and name not in inherited:
            raise unknown("memory", name, inherited, place)
    return _merge(base, table)


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both else value
    return merged


def parse_bytes(text: str, place: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d{1,9})?)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _UNITS:
        raise InputError(f'{text!r} is not a size; write bytes, or "184 KiB" with B, KiB, MiB or GiB', place)
    return int(Fraction(match[1]) * _UNITS[match[2]])


def _located(error: msgspec.ValidationError, table: dict[str, Any]) -> str:
    """msgspec's message with the key of the table at fault, which it prints as `[...]`."""
    message = str(error).replace("`$.", "`")
    if match := re.search(r"`(memory|path)\[\.\.\.\]", message):
        section = match[1]
        for key, value in table[section].items():
            try:
                msgspec.convert(table | {section: {key: value}}, Target)
            except msgspec.ValidationError as alone:
                if str(alone) == str(error):
                    return message.replace("[...]", f".{key}", 1)
    return message


def _check_types(names: Iterable[str]) -> None:
    for name in names:
        if name not in DTYPES or DTYPES[name].name != name:
            raise unknown("type", name, (t.name for t in DTYPES.values()))


def _check_chip_rules(target: Target) -> None:
    vector, atomics = target.vector, target.atomics or {}
    operators = [*_OPERATORS, "compare", "gather", "scatter", "other"]
    for key in (*(vector.types or ()), *vector.reserved):
        if key not in operators:
            raise unknown("operator", key, operators)
    for key in atomics:
        if key not in _REDUCTIONS:
            raise unknown("reduction", key, _REDUCTIONS)
    for names in (*(vector.types or {}).values(), *atomics.values(), vector.scalar.types if vector.scalar else ()):
        _check_types(names)
    for key, (low, high) in vector.reserved.items():
        if low >= high:
            raise InputError(f"vector.reserved.{key} is [{low}, {high}]; it needs start < end")


def _check(target: Target) -> None:
    cube, vector = target.cube, target.vector
    used = [vector.memory]
    routes: list[tuple[str, ...]] = [(DDR, vector.memory, DDR)]
    if cube:
        used += [cube.staging, cube.left, cube.right, cube.accumulator, *([cube.bias] if cube.bias else [])]
        routes += [(DDR, cube.staging, cube.left), (cube.staging, cube.right), target.drain()]
        _check_types(name for key, rule in cube.types.items() for name in (key, rule.accumulator))
        if cube.bias in (vector.memory, cube.staging, cube.left, cube.right, cube.accumulator):
            raise InputError(f"cube.bias is {cube.bias}, which has another use")
    for name in used:
        if name not in target.memory:
            raise unknown("memory", name, target.memory)
    for name, memory in target.memory.items():
        if name not in used:
            raise InputError(f"no unit uses the memory {name}; they use {', '.join(dict.fromkeys(used))}")
        for key, align in (("align", memory.align), ("address_align", memory.address_align)):
            if align & (align - 1):
                raise InputError(f"memory.{name}.{key} is {align}, not a power of two")
        for low, high in memory.reserved:
            if not low < high <= memory.bytes:
                raise InputError(f"memory.{name}.reserved has [{low}, {high}]; it needs start < end <= {memory.bytes}")
    if cube and cube.vector_cores > 1 and vector.memory in (cube.staging, cube.left, cube.right, cube.accumulator):
        raise InputError(
            f"cube.vector_cores is {cube.vector_cores}, so each has a {vector.memory} of its own, "
            "which the cube cannot share; set it to 0"
        )
    for source, destination in (hop for route in routes for hop in pairwise(route)):
        if not target.between(source, destination):
            raise InputError(f'there is no [path."{source}->{destination}"]')
    for key, path in target.path.items():
        if key.count("->") != 1:
            raise InputError(f'the path {key!r} is not written as "FROM->TO"')
        for end in key.split("->"):
            if end != DDR and end not in target.memory:
                raise unknown("memory", end, [DDR, *target.memory])
        if path.bus is not None and path.bus not in target.bus_gbps:
            raise unknown("bus", path.bus, target.bus_gbps)
        _check_types(path.transposes or ())
    for key in (*vector.cycles, *vector.scratch):
        if key not in _OPERATORS:
            raise unknown("operator", key, _OPERATORS)
    _check_chip_rules(target)
    for key in ("unary", "binary"):
        if key not in vector.cycles:
            raise InputError(f"vector.cycles has no {key!r}")
