"""Subscripts that add up two loops, in triangles and in sums into overlapping places."""

import random

import numpy as np
import pytest

import autotile
from autotile.frontends.source import load_kernel
from autotile.program.respelling import respelled
from benchmarks.spelled_kernels import nest, with_sizes
from tests.spelled import assert_agrees_with_python_when_respelled, contents

TRIANGLE = "L: f16[N, N], V: f16[N, D], Y: f32[N, D]"


def triangle(keys, key, **sizes):
    body = "i:N d:D", "Y[i, d] = 0", (keys, f"Y[i, d] += L[i, {key}] * V[{key}, d]")
    return with_sizes(sizes, nest(TRIANGLE, "assert finite(V)", body))


@pytest.mark.parametrize(
    ("counted", "bounded"),
    [(("j:N-i", "i + j"), "j:i,N"), (("j:min(200,N-i)", "i + j"), "j:i,min(N,i+200)")],
)
def test_a_triangle_may_be_counted_from_its_diagonal(counted, bounded):
    plan = autotile.tile(triangle(*counted, N=1000, D=128))
    assert plan.cycles == autotile.tile(triangle(bounded, "j", N=1000, D=128)).cycles >= plan.floor
    small = assert_agrees_with_python_when_respelled(triangle(*counted, N=37, D=5), "ascend910b")
    assert "offsets_in_bounds" in small.mapping.rewrites


def transposed(**sizes):
    tensors = "X: f16[T, U, C], W: f16[R, Q, C, O], Y: f32[S * T + R, U + Q, O]"
    term = "Y[S * t + r + 1, u + q, o] += X[t, u, c] * W[r, q, c, o]"
    return with_sizes(sizes, nest(tensors, ("t:T u:U r:R q:Q o:O c:C", term)))


@pytest.mark.parametrize("seed", range(6))
def test_a_gathered_sum_agrees_with_python(seed):
    draw = random.Random(seed)
    stride = draw.randint(1, 3)
    sizes = {"S": stride, "R": stride + draw.randint(1, 2), "T": 7, "U": 4, "Q": draw.randint(1, 3), "C": 3, "O": 2}
    text = transposed(**sizes)
    arrays = contents(load_kernel(text, {}))
    arrays["W"][0, 0, 0, 0] = np.inf
    plan = assert_agrees_with_python_when_respelled(text, draw.choice(["ascend910b", "ascend910"]), arrays)
    assert "gathered_sums" in plan.mapping.rewrites


def test_a_product_is_gathered_only_if_its_weights_are_finite():
    text = transposed(S=2, R=4, T=9, U=5, Q=2, C=3, O=2)
    promised = text.replace("\n for", "\n assert finite(W)\n for", 1)
    assert not respelled(load_kernel(text, {}), ["gathered_sums"]).rewrites
    assert respelled(load_kernel(promised, {}), ["gathered_sums"]).kernel.assumed_finite == {"W"}
    for both_padded in ({"R": 5}, {"S": 1, "T": 2}):
        assert not respelled(load_kernel(promised, both_padded), ["gathered_sums"]).rewrites


def test_overlapping_results_need_no_barrier_for_each_tap():
    assert not any(band.outer for band in autotile.tile(transposed(S=2, R=4, T=500, U=1, Q=1, C=96, O=80)).bands)


def test_a_skewed_band_keeps_a_value_for_each_tap():
    text, chip = (
        transposed(S=1, R=1, T=20, U=4, Q=2, C=1, O=1),
        {"base": "ascend910", "barrier": 300_000, "core_start": 0},
    )
    assert "u + q" in autotile.tile(text, chip).bands[0].schedule
    assert autotile.verify(text, chip).ok


def test_a_ring_with_gaps_is_counted_as_an_upper_bound():
    assert autotile.verify(transposed(S=2, R=2, T=7, U=1, Q=2, C=17, O=2), mixed=True, fix={"r": 1, "q": 1}).ok
