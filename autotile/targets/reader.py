"""Reads targets from names, files and dicts, following their `base`."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from autotile.errors import InputError, check_known, unknown
from autotile.files import read_text, shipped
from autotile.ir.dtypes import DTYPES
from autotile.ir.expr import BITWISE, COMPARISONS, LOGIC, MATH, ROUNDINGS, SHIFTS
from autotile.targets.instructions import SHIFT, SHIFT_EACH
from autotile.targets.schema import DDR, Target
from autotile.targets.spelling import respelled

TargetSource = Target | Mapping[str, Any] | str | os.PathLike[str] | None

_MAX_BASES = 200
_UNITS = {"": 1, "b": 1, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30}
_REDUCTIONS = ("add", "mul", "max", "min")
_OPERATORS = [
    *("unary", "binary", "copy", "fill", "transpose", "strided"),
    *("cast", "select", "neg", "abs", "isnan", "isinf", *ROUNDINGS, *BITWISE, *SHIFTS),
    *("add", "sub", "mul", "div", "floordiv", "mod", "fmod", "pow", "max", "min", "complex", "real", "imag"),
    *("row_add", "row_mul", "row_max", "row_min", *MATH, *COMPARISONS, *LOGIC),
]


def shipped_targets() -> dict[str, Path]:
    return shipped("constraints", ".toml")


def default_target() -> str:
    return shipped("constraints", ".txt")["default"].read_text().strip()


def load_target(target: TargetSource = None) -> Target:
    """Return a target, checked. Its fields, such as `clock_mhz` and `memory`, are the keys of a target file.

    Args:
        target: a shipped target's name; the path of a TOML file or of a CANN platform file; a dict with the keys
            of a TOML file, as in `{"base": "ascend910b", "memory": {"UB": {"bytes": "128 KiB"}}}`; or a target.
            None is the default target.
    """
    if isinstance(target, Target):
        return _built(_plain(target), "the target")
    if isinstance(target, Mapping):
        return _built({"name": "custom"} | _extended(_plain(target), Path(), "the target", ()), "the target")
    name = default_target() if target is None else str(target)
    if name.lower() in shipped_targets():
        return msgspec.convert(_shipped(name.lower()), Target)
    path = _locate(name, Path(), None)
    return _built({"name": path.stem} | _read(path, ()), str(path))


def is_read_for(file: Path, target: str) -> bool:
    """Whether a target that loads is this file, or has it among its bases."""
    try:
        _read(_locate(target, Path(), None), (file.resolve(),))
    except InputError:
        return True
    return False


def is_shipped(target: Target) -> bool:
    """A user's file may take the name of a shipped target, so the name alone does not tell."""
    return target.name in shipped_targets() and target == load_target(target.name)


@cache
def _shipped(name: str) -> dict[str, Any]:
    """Reading one takes a tenth of the time of a small plan. The table is cached, since a caller may edit a Target."""
    return _plain(_built({"name": name} | _read(shipped_targets()[name], ()), name))


def _plain(given: Target | Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy that has only the types of a TOML table."""

    def simpler(value: Any) -> object:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if not isinstance(value, Mapping) and not hasattr(value, "tolist"):  # as NumPy's numbers have
            raise TypeError(f"no key takes a {type(value).__name__}")
        return dict(value) if isinstance(value, Mapping) else value.tolist()

    try:
        return dict(msgspec.to_builtins(given, str_keys=True, enc_hook=simpler))
    except (TypeError, RecursionError) as error:
        raise InputError(str(error), "the target") from None


def _built(table: dict[str, Any], place: str) -> Target:
    try:
        _check(target := msgspec.convert(table, Target))
    except msgspec.ValidationError as error:
        raise InputError(_located(error, table), place) from None
    except InputError as error:
        raise InputError(error.cause, place) from None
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
    return _extended(table, path.parent, place, (*children, path.resolve()))


def _extended(table: dict[str, Any], folder: Path, place: str, children: tuple[Path, ...]) -> dict[str, Any]:
    """Return the table over that of its base, which is looked for in `folder`. `children` are the files on the way."""
    base = {}
    if key := next((key for key in table if key.lower() == "base"), None):
        base = _read(_locate(str(table.pop(key)), folder, place), children)
        base.pop("name", None)
    table = respelled(table, base, place)
    memories, inherited = table.get("memory"), base["memory"] if isinstance(base.get("memory"), dict) else {}
    for name, memory in memories.items() if isinstance(memories, dict) else ():
        if isinstance(memory, dict) and isinstance(memory.get("bytes"), str):
            memory["bytes"] = parse_bytes(memory["bytes"], f"{place}: memory.{name}.bytes")
        if isinstance(memory, dict) and "bytes" not in memory and inherited and name not in inherited:
            raise unknown("memory", name, inherited, place)
    if isinstance(cache := table.get("cache"), dict) and isinstance(cache.get("bytes"), str):
        cache["bytes"] = parse_bytes(cache["bytes"], f"{place}: cache.bytes")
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
    check_known("type", names, [dtype.name for dtype in DTYPES.values()])


def _check_chip_rules(target: Target) -> None:
    vector, atomics = target.vector, target.atomics or {}
    operators = [*_OPERATORS, "compare", "gather", "scatter", "other", SHIFT, SHIFT_EACH]
    check_known("operator", [*(vector.types or ()), *vector.reserved], operators)
    check_known("reduction", atomics, _REDUCTIONS)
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
        _check_types(name for key, rule in (cube.types | cube.scaled).items() for name in (key, rule.accumulator))
        if cube.bias in (vector.memory, cube.staging, cube.left, cube.right, cube.accumulator):
            raise InputError(f"cube.bias is {cube.bias}, which has another use")
    check_known("memory", used, target.memory)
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
        check_known("memory", key.split("->"), [DDR, *target.memory])
        if path.bus is not None and path.bus not in target.bus_gbps:
            raise unknown("bus", path.bus, target.bus_gbps)
        _check_types(path.transposes or ())
    if target.cache and target.cache.bus:
        check_known("bus", [target.cache.bus], target.bus_gbps)
    check_known("operator", [*vector.cycles, *vector.starts, *vector.scratch], _OPERATORS)
    _check_chip_rules(target)
    for key in ("unary", "binary"):
        if key not in vector.cycles:
            raise InputError(f"vector.cycles has no {key!r}")
