"""Formulas against Python's own integers."""

import math
import random

import pytest
import sympy

from autotile.dynamic.expressions import Expressions
from autotile.ir import formula
from autotile.ir.formula import CAP, Formulas, evaluate, high, low

OPERATIONS = [
    (lambda a, b: a + b,) * 2,
    (lambda a, b: a * b,) * 2,
    (lambda a, b: a // (b + 1),) * 2,
    (lambda a, b: a % (b + 1),) * 2,
    (lambda a, b: formula.ceil_div(a, b + 1), lambda a, b: (a + b) // (b + 1)),
    (lambda a, b: formula.round_up(a, 16), lambda a, b: (a + 15) // 16 * 16),
    (formula.smaller, min),
    (formula.larger, max),
    (lambda a, b: (a <= b) * 1,) * 2,
    (lambda a, b: (a > b) * 1,) * 2,
    (lambda a, b: formula.equal(a, b) * 1, lambda a, b: int(a == b)),
    (lambda a, b: formula.where(a < 9, b, a), lambda a, b: b if a < 9 else a),
    (lambda a, b: formula.gcd(a + 1, b + 1), lambda a, b: math.gcd(a + 1, b + 1)),
]


def random_formulas(seed, count):
    """Variables with their values, and formulas with theirs."""
    draw, table = random.Random(seed), Formulas()
    size = table.variable("size", 1, 40)
    tile = table.variable("tile", 1, size)
    given = {size: (extent := draw.randint(1, 40)), tile: draw.randint(1, extent)}
    given[table.variable("row", 16, 64, 16)] = 16 * draw.randint(1, 4)
    pairs = [*given.items(), *((n, n) for n in (0, 1, 4, 16))]
    for _ in range(count):
        (a, x), (b, y), (symbolic, plain) = draw.choice(pairs), draw.choice(pairs), draw.choice(OPERATIONS)
        if high(made := symbolic(a, b)) < 1 << 28:
            pairs.append((made, plain(x, y)))
    return given, pairs


@pytest.mark.parametrize("seed", range(5))
def test_simplified_formulas_keep_their_values_within_their_bounds(seed):
    for own in range(seed * 60, seed * 60 + 60):
        given, pairs = random_formulas(own, 60)
        assert evaluate([made for made, _ in pairs], given) == [value for _, value in pairs]
        assert all(low(made) <= value <= high(made) for made, value in pairs)
        assert all(value % getattr(made, "multiple", 1) == 0 for made, value in pairs)


@pytest.mark.parametrize("seed", range(8))
def test_sympy_agrees(seed):
    given, pairs = random_formulas(seed, 30)
    of = Expressions(given, {})
    values = {sympy.Symbol(variable.name): sympy.Integer(value) for variable, value in given.items()}
    for made, value in pairs:
        assert of(made).xreplace(values) == value == max(own.xreplace(values) for own in of.sums(made))


def test_only_what_could_pass_64_bits_is_capped():
    size = Formulas().variable("size", 1, 1 << 30)
    assert not (size * size).capped and (size * size * size).capped and high(size * size * size) == CAP
