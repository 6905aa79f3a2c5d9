"""Plans from before sums were widened keep their tiles, and the statements that they lack find a place."""

import json

import pytest

from autotile.api import planning as api
from tests.samples import STORED


@pytest.mark.parametrize(
    ("name", "bands"),
    [
        ("half-product", [["S0", "S1", "S1_store"]]),
        ("half-total", [["S0_clear"], ["S0", "S1"], ["S1_store"]]),  # a split sum is rounded after all its parts
        ("half-scatter", [["S0_zero"], ["S0"], ["S0_add"]]),
    ],
)
def test_a_16_bit_sum_keeps_its_tiles_and_verifies(name, bands, cli):
    kernel, path = STORED / f"{name}.nest", STORED / f"{name}.json"
    (stored,) = json.loads(path.read_text())["bands"]
    plan = api.stored_plan(kernel, None, None, path).plans[0]
    assert [band.statements for band in plan.bands_as_run] == bands
    (kept,) = (band for band in plan.bands if stored["statements"][0] in band.statements)
    assert kept.tiles == stored["tiles"]
    assert cli("verify", kernel, "--plan", path).status == 0


def test_a_type_that_is_now_refused_fails_by_the_rule(cli):
    result = cli("verify", STORED / "bf16-columns.nest", "--plan", STORED / "bf16-columns.json")
    assert result.status == 1 and "the plan fails: types" in result.err


def test_a_plan_that_fills_selects_bytes_fails_by_that_rule(cli):
    result = cli("verify", STORED / "masked.nest", "--plan", STORED / "masked.json")
    assert result.status == 1 and "the plan fails: reserved bytes" in result.err


def test_a_buffer_that_now_carries_a_recurrence_loses_its_second_copy(cli):
    arguments = ["-t", STORED / "one-memory.toml", "--plan", STORED / "scan.json"]
    assert cli("verify", STORED / "scan.nest", *arguments).status == 0


def test_a_statement_of_the_source_must_still_be_listed(cli, write):
    plan = json.loads((STORED / "half-product.json").read_text())
    plan["bands"][0]["statements"].remove("S0")
    result = cli("verify", STORED / "half-product.nest", "--plan", write(json.dumps(plan), "plan.json"))
    assert (result.status, "lists the statement S0 0 times" in result.err) == (2, True)
