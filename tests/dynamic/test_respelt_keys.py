"""Keys that need a rewrite: they give the source's results, and cost what the planner's plans do."""

import numpy as np
import pytest

import autotile
from autotile.check.execution import execute
from autotile.pipeline import lower
from tests.rewrite.test_extrema import TOP_K, as_python, inputs, source

SCATTER = """
def f(X: f32[T, 256], At: i32[T], Y: f32[5000, 256]):
    for t in range(T):
        for c in range(256):
            Y[At[t], c] += X[t, c]
"""


def assert_near_the_optimum(function, kernel, **sizes):
    plan = function.plan(**sizes)
    assert plan.cycles <= 1.15 * autotile.tile(kernel, sizes=sizes).cycles
    return plan


@pytest.mark.parametrize(
    ("body", "changes"),
    [
        ("if", {}),
        ("if", {"loop": "V // 2, V"}),  # index 0 is the first at one size only
        ("if", {"start": "V - 197"}),
        ("last of equals", {"loop": "V - 1, -1, -1", "index": "V", "start": "5"}),
    ],
)
def test_an_argmax_over_a_range(body, changes):
    text = source(body, **changes)
    function = autotile.tiling_function(text, sizes={"V": (2, 20_000)})
    assert_near_the_optimum(function, text, V=9001)
    found = execute(lower(*function.planned(V=200)), inputs())
    for name, expected in as_python(text, inputs()).items():
        np.testing.assert_array_equal(found[name], expected, name)


def test_an_argmax_whose_positions_would_not_be_affine_stays_in_order():
    text = """
def f(X: f32[6, W], Row: i32[1]):
    best: f32 = -inf
    for h in range(6):
        for w in range(W):
            if X[h, w] > best:
                best = X[h, w]
                Row[0] = h
"""
    x = np.random.default_rng(0).random((6, 50), np.float32)
    function = autotile.tiling_function(text, sizes={"W": (1, 4096)})
    assert execute(lower(*function.planned(W=50)), {"X": x})["Row"] == x.argmax() // 50


def test_top_k_over_a_range():
    text = TOP_K.format("s[I[t, k]] = -inf")
    assert_near_the_optimum(autotile.tiling_function(text, sizes={"T": (2, 4096)}), text, T=1000)


def test_a_scatter_that_adds_is_atomic_unless_nothing_may_be_split():
    function = autotile.tiling_function(SCATTER, sizes={"T": (1, 4096)})
    plan = assert_near_the_optimum(function, SCATTER, T=4096)
    assert function.cycles(T=4096) == pytest.approx(plan.cycles, rel=0.02)  # no band clears Y
    in_order = autotile.tiling_function(SCATTER, sizes={"T": (1, 4096)}, split="none")
    assert not in_order.plan(T=4096).mapping.rewrites and plan.mapping.rewrites == ("atomic_scatters",)
    assert "T=4096" in in_order.notes[0] and not any("T=4096" in note for note in function.notes)  # little left to gain


def test_a_side_of_several_loops_has_a_plan_whichever_is_longest():
    function = autotile.tiling_function("conv2d", sizes={"N": (1, 64)})
    assert_near_the_optimum(function, "conv2d", N=3)
