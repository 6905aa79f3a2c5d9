"""Tensor expressions and isl strings give the same kernels as nests."""

import islpy as isl
import numpy as np
import pytest

import autotile
from autotile import InputError, Kernel, te
from autotile.frontends.source import load_kernel
from autotile.polyhedral.dependences import Analysis
from tests.checks import without_lines
from tests.interpreter import points, run_kernel, source_order
from tests.random_nests import random_nest

GEMM = {
    "domain": "[M, N, K] -> { S0[m, n] : 0 <= m < M and 0 <= n < N;"
    " S1[m, n, k] : 0 <= m < M and 0 <= n < N and 0 <= k < K }",
    "reads": "{ S1[m, n, k] -> A[m, k]; S1[m, n, k] -> B[k, n]; S1[m, n, k] -> C[m, n] }",
    "writes": "{ S0[m, n] -> C[m, n]; S1[m, n, k] -> C[m, n] }",
    "sizes": dict.fromkeys("MNK", 1024),
    "dtypes": {"A": "f16", "B": "f16", "C": "f32"},
    "reductions": ["S1"],
}


def test_te_matmul():
    M = te.var("M")
    A, B = te.placeholder((M, 1024), "float16", "A"), te.placeholder((1024, 1024), name="B", dtype="float16")
    k = te.reduce_axis((0, 1024), name="k")
    acc = te.compute(
        (M, 1024), lambda m, n: te.sum(A[m, k].astype("float32") * B[k, n].astype("float32"), axis=k), "acc"
    )
    C = te.compute(acc.shape, lambda m, n: acc(m, n).astype("float16"), name="C")
    assert autotile.tile(C, sizes={"M": 1024}).bands == without_lines(autotile.tile("matmul_cast")).bands


def test_te_computes_what_numpy_does():
    X = te.placeholder((3, 7), name="X")
    k = te.reduce_axis((1, 7))
    top = te.compute((3,), lambda i: te.max(X[i, k], axis=k), "top")
    shifted = te.compute((3, 7), lambda *i: te.exp(X(*i) - top[i[0]]))
    Y = te.compute((3, 8), lambda i, j: te.if_then_else(te.all(j > 0, j < 8), te.max(shifted[i, j - 1], 0.5), -1), "Y")
    x = np.random.default_rng(0).normal(size=(3, 7))
    arrays = {"X": x, "top": np.zeros(3), "Y": np.zeros((3, 8))}
    run_kernel(load_kernel([top, Y], {}), arrays)
    expected = np.maximum(np.exp(x - x[:, 1:].max(axis=1, keepdims=True)), 0.5)
    np.testing.assert_allclose(arrays["Y"], np.pad(expected, ((0, 0), (1, 0)), constant_values=-1))
    assert [tensor for tensor, flow in autotile.tile([top, Y]).bands[0].flows.items() if flow[-1] == "DDR"] == [
        "top",
        "Y",
    ]


def test_te_refusals():
    X, k = te.placeholder((8,)), te.reduce_axis((0, 8), "k")
    for build, cause in [
        (lambda: te.compute((9,), lambda i: X[i], "Y"), "computing Y: .* out of bounds"),
        (lambda: te.compute((8,), lambda i: X[k]), "k is not an axis"),
        (lambda: te.compute((8,), lambda i: te.sum(X[k], axis=k) + 1), "whole body"),
        (lambda: te.compute((8,), lambda i: X[i] if i > 0 else 0), "if_then_else"),
        (lambda: te.compute((8, 8), lambda i: X[i]), "2 dimensions"),
        (lambda: te.compute((te.var("n"),), lambda i: X[0]), "n has no value"),
        (lambda: X, "is a placeholder"),
    ]:
        with pytest.raises(InputError, match=cause):
            autotile.tile(build())


@pytest.mark.parametrize("schedule", [None, "{ S0[m, n] -> [m, n, 0, 0]; S1[m, n, k] -> [m, n, 1, k] }"])
def test_isl_matmul(schedule):
    assert (
        autotile.tile(Kernel.from_isl(**GEMM, schedule=schedule)).bands == without_lines(autotile.tile("matmul")).bands
    )


def test_isl_stencil_has_one_buffer_with_a_halo():
    kernel = Kernel.from_isl("{ S[i] : 1 <= i < 99 }", "{ S[i] -> X[i - 1]; S[i] -> X[i + 1] }", "{ S[i] -> Y[i] }")
    assert [b.shape for b in autotile.tile(kernel, "scratchpad", fix={"i": 10}).bands[0].buffers] == [[12], [10]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"domain": "{ S0[m, n] : m * n < 4 }"}, "domain: isl cannot read"),
        ({"domain": "{ S0[m, n] : m >= 0 }"}, "unbounded"),
        ({"sizes": {"M": 4, "N": 4}}, "K has no value"),
        ({"reads": "{ S1[m, n, k] -> A[m, j] : 0 <= j <= k }"}, "not one affine function"),
        ({"writes": "{ S0[m, n] -> C[m, n] }"}, "S1 needs one write"),
        ({"shapes": {"A": (8, 8)}}, "out of bounds"),
        ({"reductions": ["S2"]}, "unknown statement"),
        ({"schedule": "{ S0[m, n] -> [n, m]; S1[m, n, k] -> [m, n, k] }"}, "2d\\+1"),
    ],
)
def test_isl_refusals(change, cause):
    with pytest.raises(InputError, match=cause):
        Kernel.from_isl(**GEMM | change)


@pytest.mark.parametrize("seed", range(40))
def test_dependences_against_brute_force(seed, write):
    """Each one found is a real conflict, and every real conflict follows from them."""
    kernel = load_kernel(write(random_nest(seed)[0]), {})
    order = source_order(kernel)
    number = {instance: place for place, instance in enumerate(order)}
    touches = {}
    for index, statement in enumerate(kernel.statements):
        for point in points(statement):
            for access in statement.accesses:
                element = (access.tensor, *(s.evaluate(point) for s in access.subscripts))
                touches.setdefault(element, []).append((number[index, point], access.writes))
    conflicts = {(a, b) for uses in touches.values() for a, x in uses for b, y in uses if a < b and (x or y)}

    found = set()
    for d in Analysis(kernel).dependences(range(len(kernel.statements)), relax=False):
        depth, pairs = len(kernel.statements[d.source.statement].loops), []
        d.conflict.pairs.wrap().foreach_point(pairs.append)
        for pair in pairs:
            at = [
                pair.get_coordinate_val(isl.dim_type.set, k).to_python()
                for k in range(pair.get_space().dim(isl.dim_type.set))
            ]
            found.add((number[d.source.statement, tuple(at[:depth])], number[d.sink.statement, tuple(at[depth:])]))
    assert found <= conflicts
    before = [0] * len(order)
    for a, b in sorted(found, key=lambda pair: pair[1]):
        before[b] |= before[a] | 1 << a
    assert all(before[b] >> a & 1 for a, b in conflicts)
