import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

import autotile
from autotile.graph.readers.source import load_graph
from autotile.graph.records import graph_json
from tests.samples import CONTEST, STORED, TEXTS

ROOT = Path(__file__).parents[2]


def published(kind):
    return (ROOT / "schemas" / f"{kind}.schema.json").read_text()


def validator(kind):
    return Draft202012Validator(json.loads(published(kind)))


@pytest.mark.parametrize("kind", ["plan", "program", "graph"])
def test_the_published_schema_is_current(kind, cli):
    assert cli("schema", kind).out == published(kind), f"run autotile schema {kind} -o schemas/{kind}.schema.json"
    Draft202012Validator.check_schema(json.loads(published(kind)))


@pytest.mark.parametrize("path", sorted(STORED.glob("*.json")), ids=lambda path: path.name)
def test_stored_files_are_valid(path):
    data = json.loads(path.read_text())
    validator("plan" if "bands" in data else "graph").validate(data)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [("softmax", {"cores": 2}), ("matmul_cast", {"sizes": {"M": 64, "N": 64, "K": 64}, "goal": "traffic"})],
)
def test_new_plans_and_their_graphs_are_valid(kernel, options):
    plan = autotile.tile(kernel, **options)
    validator("plan").validate(json.loads(plan.to_json()))
    validator("graph").validate(json.loads(graph_json(autotile.unroll(kernel, plan=plan))))


def test_other_graphs_are_valid_and_may_name_their_schema():
    validator("graph").validate(json.loads(graph_json(load_graph(CONTEST))))
    example = json.loads(
        re.findall("```json\n(.*?)```", (ROOT / "docs/reference/graph-format.md").read_text("utf-8"), re.S)[0]
    )
    named = example | {"$schema": "graph.schema.json", "about": "anything"}
    validator("graph").validate(named)
    assert load_graph(named) == load_graph(example)


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("plan", '"format": 1', '"format": 2'),
        ("plan", '"optimal"', '"best"'),
        ("plan", '"offset"', '"address"'),
        ("plan", '"m": [2]', '"m": 2'),
        ("graph", '"format": 1', '"format": 2'),
        ("graph", '"ops"', '"operations"'),
        ("graph", '"alias_of"', '"alias"'),
        ("graph", '"f16"', '"f17"'),
        ("graph", "[32, 16]", '["M", 16]'),
        ("graph", "[32, 16]", "[-32, 16]"),
    ],
)
def test_the_schema_and_the_reader_both_refuse(kind, old, new):
    broken = TEXTS[f"{kind}.json"].replace(old, new)
    assert not validator(kind).is_valid(json.loads(broken))
    with pytest.raises(autotile.InputError):
        autotile.Plan.from_json(broken) if kind == "plan" else load_graph(json.loads(broken))
