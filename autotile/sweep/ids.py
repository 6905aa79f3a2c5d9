"""The ids by which a sweep knows its rows, also those that an earlier release stored."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

import msgspec

from autotile.targets.reader import is_shipped, load_target
from autotile.targets.schema import Target

_RELEASED = Path(__file__).with_name("targets_0.1.0.json")  # the shipped targets, as that version stated them
_SINCE = ("soc_version", "cache")  # what a platform file gives besides, since then


def digest(*parts: object) -> str:
    """Return a short hash. It starts with a letter, so that a spreadsheet does not read it as a number."""
    return "p" + hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:11]


def target_digests(target: Target) -> list[str]:
    """Return the target's digest, and those that it had in 0.1.0 if it extends any of the shipped ones."""
    if is_shipped(target):
        return [digest(target.name)]
    stated, released = _stated(target), json.loads(_RELEASED.read_text("utf-8"))
    rebased = (_rebased(stated, _stated(load_target(name)), old) for name, old in released.items())
    earlier = ({key: value for key, value in table.items() if key not in _SINCE} for table in rebased)
    return list(dict.fromkeys(map(digest, [stated, *earlier])))


def _stated(value: object) -> Any:
    """Return a record as plain data, without the fields that have their defaults."""
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.fields(value)
        value = {f.name: part for f in fields if (part := getattr(value, f.name)) not in (f.default, {})}
    return {key: _stated(part) for key, part in value.items()} if isinstance(value, dict) else value


def _rebased(stated: Any, base: Any, old: Any) -> Any:
    """Return `stated` with what it shares with `base` taken from `old`. None stands for a missing key."""
    if stated == base:
        return old
    if not all(isinstance(each, dict) for each in (stated, base, old)):
        return stated
    merged = {key: _rebased(stated.get(key), base.get(key), old.get(key)) for key in {*stated, *base, *old}}
    return {key: value for key, value in merged.items() if value is not None}
