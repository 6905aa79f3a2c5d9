"""Which sums may start before a running maximum is finished."""

import numpy as np
import pytest

from autotile.check.execution import execute
from tests.checks import lowered
from tests.interpreter import run_python

NEST = """
def f(X: f32[2, 256], Keep: f32[2, 256], Y: f32[2]):
    for r in range(2):
        top: f32 = -inf
        for j in range(256):
            {}
        Y[r] = 0
        for j in range(256):
            {}
"""
TOP, SUM = "top = running_max(top, X[r, j])", "Y[r] += exp(X[r, j] - top)"
KEPT, LATE = "Keep[r, j] > 0", "j >= 64 + r"


def masked(test, value="X[r, j]"):
    return f"({value} if {test} else -inf)"


@pytest.mark.parametrize(
    ("maximum", "total", "online"),
    [
        (TOP, SUM + " * Keep[r, j]", True),
        (f"if {KEPT}: {TOP}", f"if {KEPT}: {SUM}", True),
        (f"top = running_max(top, {masked(LATE)})", f"{SUM} if j > 63 + r else 0", True),
        (f"top = running_max(top, {masked(KEPT)})", f"{SUM} if {KEPT} and j < 200 else 0", True),
        (f"top = running_max(top, {masked(LATE)})", f"Y[r] += exp({masked(LATE)} - top)", True),
        ("x: f32 = X[r, j] * 2; top = running_max(top, x)", "y: f32 = 2 * X[r, j] - top; Y[r] += exp(y)", False),
        ("x: f32 = X[r, j] * 2; top = running_max(top, x)", "y: f32 = 2 * X[r, j]; Y[r] += exp(y - top)", True),
        # The first tile's weights would overflow, and a mask of 0 would make them NaN.
        (f"if {KEPT}: {TOP}", SUM + " * Keep[r, j]", False),
        (f"top = running_max(top, {masked(KEPT)})", SUM + " * Keep[r, j]", False),
        (f"if {LATE}: {TOP}", SUM, False),
        (f"top = running_max(top, {masked(LATE)})", SUM, False),
        (f"top = running_max(top, {masked(LATE)})", f"{SUM} if j >= 64 else 0", False),
        ("top = running_max(top, X[r, j] - 200 * (1 - Keep[r, j]))", SUM, False),
    ],
)
def test_a_sum_starts_early_only_if_the_maximum_takes_in_its_values(maximum, total, online, write):
    path = write(text := NEST.format(maximum, total))
    program, _ = lowered(path, fix={"j": 64}, split="none")
    assert any(member.reads_early for band in program.nest.bands for member in band.members) == online
    keep = np.broadcast_to(np.arange(256) >= 64, (2, 256))
    arrays = {"X": np.random.default_rng(0).normal(size=(2, 256)), "Keep": keep * 1.0, "Y": np.zeros(2)}
    expected = {name: array.astype(object) for name, array in arrays.items()}
    run_python(text, expected)
    np.testing.assert_allclose(execute(program, arrays)["Y"], expected["Y"].astype(float), rtol=1e-4)
