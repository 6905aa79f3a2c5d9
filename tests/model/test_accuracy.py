"""The cycle model ranks tilings as published timings do, where those are at hand."""

import statistics

import pytest

from benchmarks.accuracy import LIBRARY, scored
from benchmarks.scores import read_rows, regret, spearman


@pytest.fixture(scope="module")
def groups(shared):
    path = shared / "data" / "measured" / "ascend.csv"
    if not path.is_file():
        pytest.skip("the published timings are not beside this checkout")
    return [group for group in scored([row for row in read_rows(path) if row["group"] != LIBRARY]) if not group.flagged]


def test_every_sweep_is_ranked_well(groups):
    assert sum(group.sweep for group in groups) == 11
    assert [group.name for group in groups if group.misses] == []


def test_the_median_error_is_within_a_tenth(groups):
    assert statistics.median(error for group in groups for error in group.errors) <= 0.1


def test_ties_earn_the_model_nothing():
    assert spearman([1, 2, 2, 9], [10, 30, 20, 40]) == pytest.approx(0.9**0.5)
    assert spearman([5, 5], [1, 2]) == 0
    assert regret([5, 5, 7], [100, 120, 110]) == pytest.approx(0.2)
