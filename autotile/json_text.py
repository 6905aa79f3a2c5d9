"""JSON that a person can read."""

from __future__ import annotations

import json
from typing import Any


def json_text(value: Any, depth: int = 0) -> str:
    """Whatever fits on a line stays on one."""
    if len(line := json.dumps(value)) < 110 or not isinstance(value, dict | list):
        return line
    pairs = value.items() if isinstance(value, dict) else ((None, item) for item in value)
    items = (f"{json.dumps(name)}: " * (name is not None) + json_text(item, depth + 1) for name, item in pairs)
    return line[0] + ",".join(f"\n{'  ' * (depth + 1)}{item}" for item in items) + f"\n{'  ' * depth}{line[-1]}"


def json_lines(entries: list[Any]) -> str:
    return "[" + ",".join(f"\n  {json.dumps(entry)}" for entry in entries) + "\n]"
