"""Long prefix sums run in blocks, and give NumPy's values."""

import numpy as np
import pytest

import autotile
from tests.checks import emitted_alike, simulate

HEAD = "T, V = 2, {size}\ndef f(X: {dtype}[T, V], Y: {dtype}[T, V]):\n for t in range(T):\n"
TOTAL = "  run: {dtype} = 0\n  for v in range(V):\n"
SPELLINGS = {
    "inclusive": (TOTAL + "   run += X[t, v]\n   Y[t, v] = run", lambda x: x.cumsum(1)),
    "exclusive": (TOTAL + "   Y[t, v] = run\n   run += X[t, v]", lambda x: x.cumsum(1) - x),
    "reversed": (
        TOTAL.replace("(V)", "(V - 1, -1, -1)") + "   run += X[t, v]\n   Y[t, v] = run",
        lambda x: x[:, ::-1].cumsum(1)[:, ::-1],
    ),
    "a maximum": (
        TOTAL + "   run = max(run, X[t, v] * v)\n   Y[t, v] = run",
        lambda x: np.maximum.accumulate(np.maximum(x * np.arange(x.shape[1]), 0), 1),
    ),
    "a total that is used": (
        TOTAL + "   run += X[t, v]\n   Y[t, v] = run\n  for v in range(V):\n   Y[t, v] -= run",
        lambda x: x.cumsum(1) - x.sum(1, keepdims=True),
    ),
    "from the last": ("  Y[t, 0] = X[t, 0]\n  for v in range(1, V):\n   Y[t, v] = Y[t, v - 1] + X[t, v]", None),
    "a select": ("  for v in range(V):\n   Y[t, v] = (Y[t, v - 1] if v > 0 else 0) + X[t, v]", None),
    "a branch": (
        "  for v in range(V):\n   if v == 0: Y[t, v] = X[t, v]\n   else: Y[t, v] = Y[t, v - 1] + X[t, v]",
        None,
    ),
    "in place": (
        "  for v in range(V):\n   Y[t, v] = X[t, v]\n  for v in range(1, V):\n   Y[t, v] += Y[t, v - 1]",
        None,
    ),
}


def source(name, size=4096, dtype="f32"):
    return (HEAD + SPELLINGS[name][0]).format(size=size, dtype=dtype)


def small_integers(size, dtype=np.float32):
    return np.random.default_rng(0).integers(-3, 4, (2, size)).astype(dtype)


@pytest.mark.parametrize(("name", "size"), list(zip(SPELLINGS, [2048, 2001] * 5, strict=False)))
def test_each_spelling(name, size):
    x = small_integers(size)
    plan, found = simulate(source(name, size), {"X": x})
    assert "blocked_scans" in plan.mapping.rewrites
    np.testing.assert_array_equal(found["Y"], (SPELLINGS[name][1] or SPELLINGS["inclusive"][1])(x))


@pytest.mark.parametrize(("dtype", "target"), [("f16", "ascend910b"), ("i32", "ascend950"), ("f32", "ascend910")])
def test_other_types_and_chips(dtype, target):
    x = small_integers(4096, {"f16": np.float16, "i32": np.int32, "f32": np.float32}[dtype]) + 3
    plan, found = simulate(source("inclusive", dtype=dtype), {"X": x}, target)
    assert "blocked_scans" in plan.mapping.rewrites
    np.testing.assert_array_equal(found["Y"], x.cumsum(1, float).astype(x.dtype))  # f16 is rounded once


def test_it_is_emitted():
    emitted_alike(source("inclusive", 1024), inputs={"X": small_integers(1024)})


def test_a_term_that_the_loop_changes_stays_in_order():
    text = source("inclusive").replace("run += X[t, v]", "run += X[t, v] * Y[t, max(v - 1, 0)]")
    assert "blocked_scans" not in autotile.tile(text).mapping.rewrites


def test_a_pin_on_the_loop_keeps_it():
    assert autotile.tile(source("inclusive"), fix={"v": 512}).bands[-1].tiles["v"] == [512]


def test_a_product_stays_zero_although_a_block_would_overflow():
    text = source("inclusive").replace("= 0", "= 1").replace("+=", "*=")
    assert not simulate(text, {"X": np.tile(np.minimum(np.arange(4096), 1) * 3.0, (2, 1))})[1]["Y"].any()


def test_an_inner_loop_that_overwrites_the_element_is_no_scan_of_its_own():
    text = """
def f(X: f32[2, 1024], Y: f32[1024], Z: f32[2, 1024]):
    for v in range(1, 1024):
        for q in range(2):
            Y[v] = Y[v - 1] + X[q, v]
            Z[q, v] = Y[v]
"""
    x = small_integers(1024)
    x[:, 0] = 0
    np.testing.assert_array_equal(simulate(text, {"X": x, "Y": np.zeros(1024)})[1]["Z"], x[1].cumsum() - x[1] + x)
