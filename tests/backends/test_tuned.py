"""The matmul tilings that AKG ships (mindspore-ai/akg), where they are at hand."""

import pytest

from benchmarks.scores import matrix_tiles, read_rows
from benchmarks.tuned import MAX_OVER_OPTIMUM, MIN_WINS, faults, over_optimum, pinned, rated, wins


@pytest.fixture(scope="module")
def plans(shared):
    return [(row, pinned(row)) for row in read_rows(shared / "data" / "akg" / "tuned-matmul.csv")]


@pytest.fixture(scope="module")
def ratings(shared, plans):
    return rated(plans, read_rows(shared / "data" / "akg" / "auto-matmul.csv"))


@pytest.mark.parametrize("share", range(3))
@pytest.mark.sampled
def test_every_row_is_planned_as_given_and_keeps_the_rules(plans, share):
    assert len(plans) == 131
    for row, plan in plans:
        (band,) = plan.bands
        assert {loop: tuple(band.tiles[loop][:2]) for loop in "mnk"} == matrix_tiles(row), row
        assert [name for name in "ab" if "L1" not in band.flows[name]] == {"1": ["b"], "2": ["a"]}.get(
            row["bypass"], []
        )
    for row, plan in plans[share::3]:
        assert faults(row, plan, simulate=False) == [], row


def test_a_row_of_each_kind_computes_the_product(plans):
    kinds = {(row["bypass"], row["bias"], row["batch"] == "1"): (row, plan) for row, plan in plans}
    for row, plan in kinds.values():
        assert faults(row, plan, simulate=True) == [], row


def test_they_are_rated_above_akgs_automatic_choice(ratings):
    assert wins(ratings) >= MIN_WINS


def test_none_beats_the_optimum(ratings):
    assert all(rating.optimum <= min(rating.tuned, rating.automatic) for rating in ratings)


def test_the_median_one_is_near_the_optimum(ratings):
    assert over_optimum(ratings) <= MAX_OVER_OPTIMUM
