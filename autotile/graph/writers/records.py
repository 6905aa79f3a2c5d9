"""A tile graph as JSON, in the format of docs/reference/graph-format.md."""

from __future__ import annotations

import json

import msgspec

from autotile.graph.records import FORMAT, ContestGraph, Graph


def graph_json(graph: Graph) -> str:
    """Return the graph as JSON, with one tensor or operation per line. It reads back as an equal graph."""
    head = {"format": FORMAT, "name": graph.name} | msgspec.to_builtins(graph)
    if isinstance(graph, ContestGraph):
        head["nodes"] = graph.nodes  # it marks the contest's rules, even if empty
    lists = {key: head.pop(key) for key in ("tensors", "ops")}
    lines = [f'"{key}": {json.dumps(value)}' for key, value in head.items()]
    for key, rows in lists.items():
        lines.append(f'"{key}": [' + ",".join(f"\n  {json.dumps(row)}" for row in rows) + "]")
    return "{" + ",\n ".join(lines) + "}\n"
