"""JSON Schemas of plans and tile graphs, generated from their types. schemas/ holds a copy of each."""

from __future__ import annotations

import json
from typing import Any

import msgspec

from autotile.graph import records as graph
from autotile.graph.readers.records import IGNORED
from autotile.ir import plan


def plan_schema() -> dict[str, Any]:
    schema = _document(plan.Plan, "autotile plan", "docs/plan-format.md")
    schema["properties"]["format"] = {"const": plan.FORMAT}
    return schema


def graph_schema() -> dict[str, Any]:
    """With the keys that the reader takes and does not keep."""
    schema = _document(graph.ContestGraph, "autotile tile graph", "docs/graph-format.md")
    schema["properties"] |= {key: {} for key in IGNORED} | {"format": {"const": graph.FORMAT}}
    tensor = schema["$defs"]["Tensor"]["properties"]
    tensor |= {"dtype": {"enum": sorted(graph.TYPES)}, "requested_memory": {"type": ["string", "null"]}}
    tensor["shape"]["items"]["minimum"] = 0
    return schema


def schema_json(name: str) -> str:
    return json.dumps({"plan": plan_schema, "graph": graph_schema}[name](), indent=2)


def _document(kind: type, title: str, page: str) -> dict[str, Any]:
    parts: dict[str, dict[str, Any]] = msgspec.json.schema(kind)["$defs"]
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    about = {"title": title, "description": f"{page} gives the meaning of each field."}
    return head | parts.pop(kind.__name__) | about | {"$defs": parts}
