"""Counts of points, against isl's own enumeration."""

import random

import islpy as isl
import pytest

import autotile
from autotile.polyhedral.counting import count_points


@pytest.mark.parametrize("seed", range(60))
def test_random_polytopes(seed):
    rng = random.Random(seed)

    def bound():
        terms = (f"{rng.randint(-3, 3)} * {name}" for name in rng.sample("ijk", rng.randint(1, 3)))
        return f"{' + '.join(terms)} {rng.choice(['>=', '>=', '<=', '='])} {rng.randint(-4, 9)}"

    pieces = " or ".join(f"({bound()} and {bound()})" for _ in range(rng.randint(1, 2)))
    points = isl.Set(f"{{ [i, j, k] : -2 <= i < 9 and 0 <= j < 14 and 1 <= k < 7 and ({pieces}) }}")
    assert count_points(points) == (0 if points.is_empty() else points.count_val().to_python())


def test_a_set_with_divisions_is_not_counted():
    assert count_points(isl.Set("{ [i, j] : 0 <= j <= i < 9 and (i + j) % 3 = 0 }")) is None


def test_a_triangles_bytes_are_compulsory():
    text = """
def solve(L: f32[500, 500], x: f32[500], b: f32[500]):
    for i in range(500):
        x[i] = b[i]
        for j in range(i):
            x[i] -= L[i, j] * x[j]
        x[i] = x[i] / L[i, i]
"""
    assert f" {4 * (500 * 501 // 2 + 1000):,} B " in autotile.explain(text, "scratchpad")
