"""A state that each step overwrites is planned like one that keeps every step's value."""

import pytest

import autotile
from benchmarks.spelled_kernels import nest, with_sizes
from tests.spelled import assert_agrees_with_python_when_respelled

TENSORS = "X: f16[T, B, N], W: f16[N, N], Y: f16[T + 1, B, N], H: f16[B, N]"


def step(state):
    return "n:N", "z[n] = 0", ("k:N", f"z[n] += {state} * W[n, k]")


NEW = "f16(tanh(z[n] / 4 + X[t, b, n]))"
KEPT = nest(TENSORS, "z: f32[N]", ("t:T b:B", step("Y[t, b, k]"), ("n:N", f"Y[t + 1, b, n] = {NEW}")))
STATES = {
    "a parameter": (("t:T b:B", step("H[b, k]"), ("n:N", f"H[b, n] = {NEW}")),),
    "gated": (("b:B t:1,T", step("H[b, k]"), ("n:N", f"H[b, n] = {NEW} - H[b, n] / 2", "Y[t, b, n] = H[b, n]")),),
    "one row of scratch": (
        "h: f16[N]",
        (
            "b:B",
            ("n:N", "h[n] = H[b, n]"),
            ("t:T", step("h[k]"), ("n:N", f"h[n] = {NEW}")),
            ("n:N", "Y[0, b, n] = h[n]"),
        ),
    ),
}
NEAR_MISSES = {
    "overwritten too soon": (("t:T b:B", (*step("H[b, k]"), f"H[b, n] = {NEW}")),),
    "partly overwritten": (("t:T b:B", step("H[b, k]"), ("n:N-1", f"H[b, n] = {NEW}")),),
    "another row's state": (("t:T b:B", step("H[B - 1 - b, k]"), ("n:N", f"H[b, n] = {NEW}")),),
    "a state that the rows hand on": (
        "h: f16[N]",
        ("n:N", "h[n] = H[0, n]"),
        ("b:B", ("t:T", step("h[k]"), ("n:N", f"h[n] = {NEW}")), ("n:N", "Y[0, b, n] = h[n]")),
    ),
}


def kernel(blocks, **sizes):
    return with_sizes(sizes, nest(TENSORS, "z: f32[N]", *blocks))


@pytest.mark.parametrize("name", STATES)
def test_it_needs_no_barrier_for_each_step(name):
    sizes = {"T": 40, "B": 400, "N": 96}
    plan = autotile.tile(kernel(STATES[name], **sizes))
    assert not any(band.outer for band in plan.bands)
    assert plan.cycles < 1.5 * autotile.tile(with_sizes(sizes, KEPT)).cycles


@pytest.mark.parametrize("target", ["ascend910b", "ascend950"])
@pytest.mark.parametrize("name", STATES | NEAR_MISSES)
def test_it_agrees_with_python(name, target):
    plan = assert_agrees_with_python_when_respelled(kernel((STATES | NEAR_MISSES)[name], T=4, B=5, N=18), target)
    assert name in STATES or "states_by_step" not in plan.mapping.rewrites
    assert name != "a parameter" or "states_by_step" in plan.mapping.rewrites


def test_linear_attention_keeps_its_state_on_chip_with_the_heads_outside():
    tensors = "Q: f16[G, T, C, D], K: f16[G, T, C, D], O: f32[G, T, C, D]"
    read = "c:C b:D", "O[g, t, c, b] = 0", ("a:D", "O[g, t, c, b] += Q[g, t, c, a] * f16(S[a, b])")
    update = "a:D b:D c:C", "S[a, b] += K[g, t, c, a] * Q[g, t, c, b]"
    text = nest(tensors, "S: f32[D, D]", ("g:G", ("a:D b:D", "S[a, b] = 0"), ("t:T", read, update)))
    plan = autotile.tile(with_sizes({"G": 24, "T": 9, "C": 48, "D": 64}, text), mixed=True)
    assert not any(band.outer for band in plan.bands) and plan.bands[-1].cores == 24
    assert_agrees_with_python_when_respelled(with_sizes({"G": 2, "T": 3, "C": 5, "D": 18}, text), "ascend910b")
