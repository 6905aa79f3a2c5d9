"""JSON Schemas of plans, tile programs and graphs, generated from their types. schemas/ holds a copy of each."""

from __future__ import annotations

import json
from typing import Any

import msgspec

from autotile.codegen import program_json
from autotile.graph import records as graph
from autotile.graph.readers.records import IGNORED
from autotile.ir import plan, tile_program


def plan_schema() -> dict[str, Any]:
    schema = _document(plan.Plan, "autotile plan", "docs/reference/plan-format.md")
    schema["properties"]["format"] = {"const": plan.FORMAT}
    return schema


def program_schema() -> dict[str, Any]:
    schema = _document(program_json.Program, "autotile tile program", "docs/reference/tile-program.md")
    schema["properties"]["format"] = {"const": tile_program.FORMAT}
    unions: dict[str, Any] = {}

    def by_kind(part: dict[str, Any]) -> dict[str, Any]:
        """A validator tries every branch of an anyOf in full, which takes time exponential in the depth of a nest."""
        if "discriminator" not in part:
            return part
        kinds = part["discriminator"]["mapping"]
        name = "Node" if "band" in kinds else "Value"
        cases = [{"if": {"properties": {"kind": {"const": k}}}, "then": {"$ref": ref}} for k, ref in kinds.items()]
        kind = {"kind": {"enum": [*kinds]}}
        unions[name] = {"type": "object", "required": ["kind"], "properties": kind, "allOf": cases}
        return {"$ref": f"#/$defs/{name}"}

    tagged: dict[str, Any] = json.loads(json.dumps(schema), object_hook=by_kind)
    return tagged | {"$defs": tagged["$defs"] | unions}


def graph_schema() -> dict[str, Any]:
    """Return the schema of a tile graph, including the keys that the reader accepts and ignores."""
    schema = _document(graph.ContestGraph, "autotile tile graph", "docs/reference/graph-format.md")
    schema["properties"] |= {key: {} for key in IGNORED} | {"format": {"const": graph.FORMAT}}
    tensor = schema["$defs"]["Tensor"]["properties"]
    tensor |= {"dtype": {"enum": sorted(graph.TYPES)}, "requested_memory": {"type": ["string", "null"]}}
    tensor["shape"]["items"]["minimum"] = 0
    return schema


def schema_json(name: str) -> str:
    return json.dumps({"plan": plan_schema, "program": program_schema, "graph": graph_schema}[name](), indent=2)


def _document(kind: type, title: str, page: str) -> dict[str, Any]:
    parts: dict[str, dict[str, Any]] = msgspec.json.schema(kind)["$defs"]
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    about = {"title": title, "description": f"{page} gives the meaning of each field."}
    return head | parts.pop(kind.__name__) | about | {"$defs": parts}
