"""Matches the keys of a target file to the schema's, and its names to its base's, in any letter case."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from autotile.errors import InputError, unknown
from autotile.targets.schema import Cache, Cube, CubeType, Memory, Path, Scalar, Target, Vector

_SECTIONS: dict[str, type[Struct]] = {"cache": Cache, "cube": Cube, "vector": Vector, "scalar": Scalar}
_NAMED: dict[str, type[Struct] | None] = {"memory": Memory, "path": Path, "types": CubeType}
_NAMED |= dict.fromkeys(("bus_gbps", "cycles", "starts", "scratch", "atomics", "reserved"))


def respelled(table: dict[str, Any], base: dict[str, Any], place: str) -> dict[str, Any]:
    paths = table["path"].values() if isinstance(table.get("path"), dict) else ()
    buses = [path.get("bus") for path in paths if isinstance(path, dict)]  # these may differ in letter case alone

    def matched(given: dict[str, Any], known: Iterable[str], within: str) -> dict[str, Any]:
        spellings, found = {name.lower(): name for name in known}, {}
        for key, value in given.items():
            exact = key in known or (within == "bus_gbps." and key in buses)
            name = key if exact else spellings.get(key.lower().replace(" ", ""), key)
            if name in found:
                raise InputError(f"{within}{name} is given twice, in different letter case", place)
            found[name] = value
        return found

    def section(given: Any, kind: type[Struct] | None, inherited: Any, within: str) -> Any:
        if not isinstance(given, dict) or kind is None:
            return given
        found = matched(given, kind.__struct_fields__, within)
        for key, value in found.items():
            in_base = inherited.get(key) if isinstance(inherited, dict) else None
            if key not in kind.__struct_fields__:
                known = [within + name for name in (*kind.__struct_fields__, *(["base"] if kind is Target else []))]
                raise unknown("key", within + key, known, place)
            if key in _NAMED and isinstance(value, dict):  # the items of `vector.types` are lists, and stay so
                named = matched(value, in_base if isinstance(in_base, dict) else (), f"{within}{key}.")
                found[key] = {n: section(item, _NAMED[key], None, f"{within}{key}.{n}.") for n, item in named.items()}
            else:
                found[key] = section(value, _SECTIONS.get(key), in_base, f"{within}{key}.")
        return found

    return dict(section(table, Target, base, ""))
