"""Tensor expressions and isl strings give the same kernels as nests."""

import re

import islpy as isl
import numpy as np
import pytest

import autotile
from autotile import InputError, Kernel, te
from autotile.frontends.source import load_kernel
from autotile.polyhedral.dependences import Analysis
from tests.checks import simulate, without_lines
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


@pytest.mark.parametrize(
    "reads",
    [
        "{ S[i] -> X[i - 1]; S[i] -> X[i + 1] }",
        "{ S[i] -> X[o] : i - 1 <= o <= i + 1 }",
        "{ [S[i] -> r[]] -> X[i-1:i+1] }",
    ],
)
def test_isl_stencil_has_one_buffer_with_a_halo(reads):
    kernel = Kernel.from_isl("{ S[i] : 1 <= i < 99 }", reads, "{ S[i] -> Y[i] }")
    assert [b.shape for b in autotile.tile(kernel, "scratchpad", fix={"i": 10}).bands[0].buffers] == [[12], [10]]


def pairs(relation, domain):
    """Each instance, as its name and point, with each name and point that the relation gives it."""
    found = []
    isl.UnionMap(relation).intersect_domain(isl.UnionSet(domain)).wrap().foreach_point(found.append)
    tuples = (re.findall(r"(\w*)\[([-\d, ]+)\]", str(point)) for point in found)
    return [[(name, tuple(map(int, at.split(",")))) for name, at in pair] for pair in tuples]


SQUARE = "{ S[i, j] : 1 <= i < 7 and 1 <= j < 9; T[i] : 0 <= i < 7 }"
ACCESSES = {
    "clipped": ("S[i, j] -> A[a, b] : i - 1 <= a <= i + 1 and j - 1 <= b <= j + 1 and b < 9", "S[i, j] -> A[i, j]"),
    "long rows": ("S[i, j] -> A[i, b] : 0 <= b <= 20j", "S[i, j] -> A[i - 1, j]"),
    "strided": ("S[i, j] -> A[floor(i / 2), b] : b mod 3 = 0 and j <= b < j + 7", "S[i, j] -> A[i, j]"),
    "cases": ("S[i, j] -> A[i, j - 1] : i > j; S[i, j] -> A[j, i] : i <= j", "S[i, j] -> A[i, j] : j != 3"),
    "two writes": ("S[i, j] -> A[i, j]; S[i, j] -> B[j]", "S[i, j] -> A[i, j]; S[i, j] -> B[b] : j <= b <= j + 1"),
    "a whole row written": ("S[i, j] -> A[i - 1, j + 5]", "S[i, j] -> A[i, b] : j <= b < 150"),
}
TREE = """
domain: "%s"
child:
  schedule: "[{ S[i, j] -> [(i)]; T[i] -> [(i)] }]"
  child:
    sequence:
    - filter: "{ T[i] }"
    - filter: "{ S[i, j] }"
      child: { schedule: "[{ S[i, j] -> [(%s)] }, { S[i, j] -> [(j)] }]", permutable: 1 }
"""
SCHEDULES = {
    "in turn": "{ S[i, j] -> [0, i, j]; T[i] -> [1, i, 0] }",
    "interchanged": "{ S[i, j] -> [j, i, 0]; T[i] -> [4, i, 1] }",
    "skewed and reversed": "{ S[i, j] -> [i + j, -j]; T[i] -> [2i, 0] }",
    "a tree": TREE % (SQUARE, "0"),
    "a tiled tree": TREE % (SQUARE, "j - (j mod 4)"),
}


@pytest.mark.parametrize("order", SCHEDULES)
@pytest.mark.parametrize("case", ACCESSES)
def test_isl_relations_against_their_points(case, order):
    reads, writes = (f"{{ {text}; T[i] -> A[i, 2] }}" for text in ACCESSES[case])
    reads, schedule = reads.replace("T[i] -> A[i, 2]", "T[i] -> A[6 - i, 3]"), SCHEDULES[order]
    kernel = Kernel.from_isl(SQUARE, reads, writes, schedule=schedule, dtypes="i64")
    rng = np.random.default_rng(0)
    arrays = {name: rng.integers(0, 9, t.shape) for name, t in kernel.tensors.items() if t.role != "temporary"}
    found = simulate(kernel, arrays, "scratchpad")[1]

    times = str(isl.Schedule.read_from_str(isl.DEFAULT_CONTEXT, schedule).get_map()) if "tree" in order else schedule
    read, written = pairs(reads, SQUARE), pairs(writes, SQUARE)
    for instance, _ in sorted(pairs(times, SQUARE), key=lambda pair: pair[1][1]):
        total = np.sum([arrays[tensor][at] for each, (tensor, at) in read if each == instance], dtype=np.int64)
        for tensor, at in (element for each, element in written if each == instance):
            arrays[tensor][at] = total
    for name, values in found.items():
        np.testing.assert_array_equal(values, arrays[name])


def test_a_read_that_an_instance_does_not_make_leaves_its_product_alone():
    reads = "{ S[i, k] -> W[k]; S[i, k] -> A[i - k] : i >= k; S[i, k] -> A[k - i] : i < k }"
    kernel = Kernel.from_isl("{ S[i, k] : 0 <= i < 6 and 0 <= k < 3 }", reads, "{ S[i, k] -> B[i] }", reductions="S")
    A, W = np.arange(6.0), np.array([1.0, 2, 4])
    expected = np.convolve(np.pad(A, (2, 0), "reflect"), W, "valid")
    np.testing.assert_array_equal(simulate(kernel, {"A": A, "W": W}, "scratchpad")[1]["B"], expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"domain": "{ S0[m, n] : m * n < 4 }"}, "domain: isl cannot read"),
        ({"domain": "{ S0[m, n] : m >= 0 }"}, "unbounded"),
        ({"sizes": {"M": 4, "N": 4}}, "K has no value"),
        ({"reads": "{ S1[m, n, k] -> A[m, j] : j >= k }"}, "no bound on the elements of A"),
        ({"writes": "{ S0[m, n] -> C[m, n] }"}, "S1 needs a write"),
        ({"shapes": {"A": (8, 8)}}, "out of bounds"),
        ({"reductions": ["S2"]}, "unknown statement"),
        ({"schedule": "{ S0[m, n] -> [n, m] }"}, "S1 has no place"),
        ({"schedule": "{ S0[m, n] -> [t] : t > 0; S1[m, n, k] -> [0] }"}, "S0 is not one affine function"),
        ({"schedule": "{ domain: 5 }"}, "`domain:` is no key of a schedule tree with its value"),
        ({"schedule": '{ domain: "{ S[i] }", child: { schedule: "[{" } }'}, "cannot read this as a schedule tree"),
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
