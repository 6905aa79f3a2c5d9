"""Sizes that are parameters, against plain integers and against kernels that are read at fixed sizes."""

import itertools
import operator
import random

import pytest

from autotile.frontends.source import load_kernel
from autotile.ir.affine import iterator
from autotile.ir.isl import Isl
from autotile.ir.size import Symbol, evaluate, least, length, most, pick, readable
from autotile.polyhedral.dependences import Analysis

M, N = Symbol("M", 1, 19).size, Symbol("N", 3, 12).size
POINTS = [{"M": m, "N": n} for m, n in itertools.product(range(1, 20), range(3, 13))]


def drawn(draw, depth):
    """Return a random formula, and a function that works it out on integers."""
    if not depth:
        name, number = draw.choice("MNc"), draw.randint(-5, 9)
        return {"M": M, "N": N, "c": number}[name], lambda sizes: sizes.get(name, number)
    (a, first), (b, second), by = drawn(draw, depth - 1), drawn(draw, depth - 1), draw.choice([-3, 2, 4, 7])
    op = draw.choice(["add", "sub", "mul", "floordiv", "mod", "min", "max"])
    if op in ("min", "max"):
        return pick(op, [a, b]), lambda sizes: {"min": min, "max": max}[op](first(sizes), second(sizes))
    if op in ("floordiv", "mod"):
        b, second = by, lambda sizes: by
    return getattr(operator, op)(a, b), lambda sizes: getattr(operator, op)(first(sizes), second(sizes))


@pytest.mark.parametrize("seed", range(8))
def test_arithmetic_and_bounds_hold_at_every_size(seed):
    draw = random.Random(seed)
    for size, plain in (drawn(draw, 3) for _ in range(25)):
        values = [evaluate(size, sizes) for sizes in POINTS]
        assert values == list(map(plain, POINTS))
        assert least(size) <= min(values)
        assert max(values) <= most(size)


def test_one_value_has_one_spelling():
    assert -(-M // 16) == (M + 15) // 16
    assert M // 2 // 4 == M // 8
    assert (6 * M * N) // (2 * N) == 3 * M
    assert M + N - M - N == 0
    assert (iterator(0) + 4 * M) // 4 == iterator(0) // 4 + M


def test_any_name_survives_isl():
    size = Symbol("länge_2", 4, 90).size
    (values,), full = Isl([size]).box(f"{{ [i0] : 1 <= i0 and 2 * i0 < {size} }}")
    assert (values.start, values.stop, full) == (1, (size + 1) // 2, True)
    assert readable(length(values)) == "floor((länge_2 + 1)/2) - 1"


def test_a_dependence_that_only_some_sizes_have_is_found():
    text = "def f(X: f32[N + 9]):\n for i in range(5):\n  X[i + N] = X[i] + 1"

    def dependences(size):
        return Analysis(load_kernel(text, {"N": size})).dependences([0])

    assert [bool(dependences(size)) for size in (4, 5)] == [True, False]
    assert [bool(dependences(Symbol("N", low, 99).size)) for low in (4, 5)] == [True, False]
