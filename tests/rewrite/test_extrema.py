"""Argmax, argmin and top-k give what Python's own loop gives, however they are written."""

import math
import textwrap

import numpy as np
import pytest

import autotile
from autotile import te
from tests.checks import emitted_alike, simulate

HEAD = """
T, V = 5, 200
def f(X: {x}[T, V], M: i32[T, V], Len: i32[T], I: {i}[T], B: {x}[T]):
    for t in range(T):
        B[t] = {start}
        I[t] = {index}
        for v in range({loop}):
"""
BODIES = {
    "if": "if X[t, v] > B[t]:\n B[t] = X[t, v]\n I[t] = v",
    "index first": "if B[t] < X[t, v]:\n I[t] = v\n B[t] = X[t, v]",
    "argmin": "if X[t, v] < B[t]:\n B[t] = X[t, v]\n I[t] = v",
    "last of equals": "if X[t, v] >= B[t]:\n B[t] = X[t, v]\n I[t] = v",
    "a bool": "c: bool = X[t, v] > B[t]\nB[t] = X[t, v] if c else B[t]\nI[t] = v if c else I[t]",
    "selects": "I[t] = v if X[t, v] > B[t] else I[t]\nB[t] = X[t, v] if X[t, v] > B[t] else B[t]",
    "max": "I[t] = v if X[t, v] > B[t] else I[t]\nB[t] = max(B[t], X[t, v])",
    "masked": "if M[t, v] > 0 and X[t, v] > B[t]:\n B[t] = X[t, v]\n I[t] = v",
    "nested": "if M[t, v] > 0:\n if X[t, v] >= B[t]:\n  B[t] = X[t, v]\n  I[t] = 2 * v + t",
    "a token": "if X[t, v] > B[t]:\n B[t] = X[t, v]\n I[t] = M[t, v]",
}


def source(body, x="f32", i="i32", start="-inf", index="0", loop="V"):
    start = start.lstrip("-") if body == "argmin" else start
    return HEAD.format(x=x, i=i, start=start, index=index, loop=loop) + textwrap.indent(BODIES[body], " " * 12)


def inputs(dtype=np.float32):
    """Rows with ties, with NaNs, of one infinity alone, and with the best at the very end."""
    draw = np.random.default_rng(0)
    x = draw.integers(-5, 6, (5, 200)).astype(dtype)
    if dtype is not np.int32:
        x[1, ::7], x[2], x[3] = np.nan, -np.inf, np.nan
    x[4, -1], x[4, -2] = 9, -9
    return {"X": x, "M": draw.integers(0, 3, (5, 200)).astype(np.int32), "Len": np.array([200, 77, 3, 0, 200])}


def as_python(text, arrays):
    names = {"inf": math.inf, "ragged": int}
    exec("from __future__ import annotations\n" + text, names)
    found = {"I": np.zeros(5, int), "B": np.zeros(5, arrays["X"].dtype)}
    names["f"](**arrays, **found)
    return found


def assert_right(text, arrays, target=None, **pins):
    plan, found = simulate(text, arrays, target, **pins)
    assert "extrema_as_reductions" in plan.mapping.rewrites
    for name, expected in as_python(text, arrays).items():
        np.testing.assert_array_equal(found[name], expected, name)
    return plan


@pytest.mark.parametrize("body", BODIES)
def test_each_spelling_in_parts(body):
    plan = assert_right(source(body), inputs(), fix={"v": 32}, split={"v": 3})
    assert any(band.role == "join" for band in plan.bands)


@pytest.mark.parametrize(
    ("body", "changes", "target"),
    [
        ("if", {"index": "-1"}, "ascend950"),
        ("if", {"start": "2", "index": "77"}, "ascend910"),
        ("last of equals", {"start": "5", "index": "77"}, "ascend910b"),
        ("if", {"start": "X[t, 0]", "loop": "1, V"}, "ascend910b"),
        ("if", {"loop": "V - 1, -1, -1"}, "ascend310p"),
        ("last of equals", {"loop": "V - 1, -1, -1"}, "ascend910b"),
        ("if", {"loop": "ragged(Len[t])", "index": "-1"}, "ascend910b"),
        ("last of equals", {"loop": "40 * t", "index": "-1"}, "ascend910b"),
        ("argmin", {"x": "f16", "i": "i64"}, "ascend910b"),
        ("max", {"x": "i32", "start": "-100"}, "ascend910b"),
    ],
)
def test_other_starts_loops_and_types(body, changes, target):
    dtype = {"f16": np.float16, "i32": np.int32}.get(changes.get("x"), np.float32)
    assert_right(source(body, **changes), inputs(dtype), target, fix={"v": 64})


def test_it_is_emitted():
    emitted_alike(source("if"), inputs=inputs(), sizes={}, fix={"v": 64})


def test_a_long_row_is_read_once_and_dealt_to_the_cores():
    plan = autotile.tile(source("if"), sizes={"T": 2, "V": 1 << 20})
    assert plan.bands[0].cores > 24 and plan.ddr_bytes < 1.01 * 4 * 2 * (1 << 20)


def test_over_two_loops_and_down_columns():
    text = """
def f(X: f32[6, 9, 16], Row: i32[16], Column: i32[16]):
    best: f32[16]
    for c in range(16):
        best[c] = -inf
    for h in range(6):
        for w in range(9):
            for c in range(16):
                if X[h, w, c] > best[c]:
                    best[c] = X[h, w, c]
                    Row[c] = h
                    Column[c] = w
"""
    x = np.random.default_rng(0).integers(0, 9, (6, 9, 16)).astype(np.float32)
    plan, found = simulate(text.replace("6, 9", "60, 9").replace("(6)", "(60)"), {"X": np.tile(x, (10, 1, 1))})
    assert "extrema_as_reductions" in plan.mapping.rewrites
    np.testing.assert_array_equal(9 * found["Row"] + found["Column"], x.reshape(54, 16).argmax(0))


def test_a_best_value_that_is_read_on_the_way_stays_in_order():
    text = source("if") + "\n            M[t, v] = I[t]"
    assert "extrema_as_reductions" not in autotile.tile(text).mapping.rewrites


TOP_K = """
T, E, K = 6, 64, 4
def f(X: f32[T, E], W: f32[T, K], I: i32[T, K]):
    for t in range(T):
        s: f32[E]
        for e in range(E):
            s[e] = X[t, e]
        for k in range(K):
            W[t, k] = -inf
            I[t, k] = 0
            for e in range(E):
                if s[e] > W[t, k]:
                    W[t, k] = s[e]
                    I[t, k] = e
            {}
"""


@pytest.mark.parametrize("strike", ["s[I[t, k]] = -inf", "for e in range(E): s[e] = -inf if e == I[t, k] else s[e]"])
@pytest.mark.sampled
def test_top_k(strike):
    x = np.random.default_rng(0).integers(0, 20, (6, 64)).astype(np.float32)
    plan, found = simulate(TOP_K.format(strike), {"X": x})
    assert "unordered_reductions" in plan.mapping.rewrites
    np.testing.assert_array_equal(found["I"], np.argsort(-x, 1, kind="stable")[:, :4])
    np.testing.assert_array_equal(found["W"], -np.sort(-x, 1)[:, :4])
    emitted_alike(TOP_K.format(strike), inputs={"X": x})


def test_tvms_argmax():
    def combine(x, y):
        return te.Select(x[1] >= y[1], x[0], y[0]), te.Select(x[1] >= y[1], x[1], y[1])

    argmax = te.comm_reducer(combine, lambda index, value: (te.const(-1, index), te.min_value(value)), name="argmax")
    x, k = te.placeholder((te.size_var("m"), 3000), name="X"), te.reduce_axis((0, 3000), "k")
    index, value = te.compute(x.shape[:1], lambda i: argmax((k.var, x[i, k]), axis=k), name="T")
    given = np.random.default_rng(0).integers(0, 99, (3, 3000)).astype(np.float32)
    plan, found = simulate([x, index, value], {"X": given}, sizes={"m": 3})
    assert "extrema_as_reductions" in plan.mapping.rewrites
    np.testing.assert_array_equal(found["T_v0"], given.argmax(1))
    np.testing.assert_array_equal(found["T_v1"], given.max(1))


@pytest.mark.parametrize("after", ["if t < T - 1: B[t + 1] = B[t]", "I[t] += I[T - 1 - t] if t < 2 else 0"])
def test_a_start_that_other_rows_touch(after):
    assert_right(source("if").replace("= 0\n", "= 0\n    for t in range(T):\n") + "\n        " + after, inputs())


def test_a_comparison_after_the_update_sees_the_new_best():
    body = "ok: bool = M[t, v] > 0\nif ok and X[t, v] > B[t]: B[t] = X[t, v]\nif ok and X[t, v] > B[t]: I[t] = v"
    text = source("if").partition(" " * 12 + "if")[0] + textwrap.indent(body, " " * 12)
    assert not simulate(text, inputs())[1]["I"].any()


@pytest.mark.parametrize(("dtype", "target"), [("u32", "ascend910b"), ("i64", "ascend910")])
def test_a_type_that_the_vector_unit_cannot_convert(dtype, target):
    x = np.abs(inputs(np.int32)["X"])
    found = simulate(source("if", x=dtype, start="0"), {"X": x}, target, fix={"v": 64})[1]
    np.testing.assert_array_equal(found["I"], x.argmax(1))


def test_a_best_value_that_a_later_sum_uses_is_still_found_in_one_pass():
    text = source("if") + "\n        for v in range(V):\n            M[t, v] = 9 * exp(X[t, v] - B[t])"
    assert autotile.tile(text, sizes={"T": 256, "V": 1 << 17}).workspace_bytes < 1 << 16
