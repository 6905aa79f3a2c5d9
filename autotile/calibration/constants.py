"""The constants of a target that timings can tell, and how to scale them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct, structs

from autotile.targets.schema import DDR, Target

Key = tuple[str, ...]  # the way to a number in a target, as in ("path", "DDR->UB", "rate")

_RATES = ("rate", "miss_rate", "macs", "issue")
_OF_DDR_PATHS = ("rate", "miss_rate", "start", "latency", "row", "bus_row", "off_grid_bytes", "off_block_bytes")


def fittable(target: Target) -> Iterator[Key]:
    """Yield the keys of the costs that the target has. Sizes, counts and the clock are facts, and stay."""
    keys: list[Key] = [("bus_gbps", bus) for bus in target.bus_gbps]
    keys += [("cache", "share")] if target.cache else []
    keys += [("barrier",), ("core_start",), ("overlap_loss",), ("vector", "issue"), ("vector", "start")]
    keys += [("path", name, field) for name in target.path if DDR in name.split("->") for field in _OF_DDR_PATHS]
    keys += [("path", name, "rate") for name in target.path if DDR not in name.split("->")]
    keys += [("memory", name, "handoff") for name in target.memory]
    keys += [("cube", "types", name, "macs") for name in (target.cube.types if target.cube else ())]
    return (key for key in keys if value_of(target, key))


def is_rate(key: Key) -> bool:
    """Whether time falls as it grows, in inverse proportion."""
    return key[0] == "bus_gbps" or key[-1] in _RATES


def doubt(key: Key) -> float:
    """The deviation of a constant's logarithm before any row is seen. A path within a core has a known width."""
    return 0.2 if key[0] == "path" and DDR not in key[1].split("->") else 0.7


def value_of(table: Any, key: Key) -> Any:
    for name in key:
        table = table[name] if isinstance(table, dict) else getattr(table, name)
    return table


def scaled(target: Target, factors: Mapping[Key, float]) -> Target:
    """Return the target with these constants multiplied, each to three digits."""
    for key, factor in factors.items():
        old = value_of(target, key)
        new = float(f"{min(old * factor, 1) if key[-1] == 'share' else old * factor:.3g}")
        target = _replaced(target, key, round(new) if key[-1].endswith("_bytes") else new)
    return target


def _replaced(table: Any, key: Key, value: object) -> Any:
    inner = _replaced(value_of(table, key[:1]), key[1:], value) if key[1:] else value
    return structs.replace(table, **{key[0]: inner}) if isinstance(table, Struct) else table | {key[0]: inner}


def spelled(key: Iterable[str]) -> str:
    """Return the key as TOML writes it."""
    return ".".join(name if name.isascii() and name.isidentifier() else json.dumps(name) for name in key)
