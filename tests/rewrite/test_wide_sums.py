"""Sums into f16 and bf16, in the simulator and in the reference, against Python running the source."""

import os

import numpy as np
import pytest

import autotile
from autotile import te
from autotile.check.arrays import Array, numpy_type
from autotile.check.execution import execute
from autotile.check.reference import Reference
from autotile.frontends.nest.reader import read_nest
from autotile.ir.isl import Isl
from autotile.rewrite.wide_sums import with_wide_sums
from tests.checks import lowered, verified
from tests.random_nests import random_nest
from tests.typed_python import convert

R, C = 4, 200


class Sum(float):
    """What an element reads as. Adding to it goes on from the exact sum behind it."""

    def __new__(cls, exact, name):
        self = super().__new__(cls, convert(exact, name))
        self.exact, self.name = exact, name
        return self

    def __iadd__(self, term):
        return Sum(self.exact + term, self.name)

    def __isub__(self, term):
        return Sum(self.exact - term, self.name)


class Halves(dict):
    def __init__(self, name, contents=()):
        super().__init__()
        self.name = name
        for index, value in np.ndenumerate(contents):
            self[index if len(index) > 1 else index[0]] = float(value)

    def __setitem__(self, index, value):
        super().__setitem__(index, value if isinstance(value, Sum) else Sum(convert(value, self.name), self.name))


NESTS = {
    "output": "for r in range(R):\n Y[r] = 0\n for c in range(C):\n  Y[r] += X[r, c]",
    "onto contents": "for r in range(R):\n for c in range(C):\n  Y[r] += X[r, c]",
    "reduced loop outside": "for c in range(C):\n for r in range(1, R):\n  Y[r] -= X[r, c]",
    "two nests": "for r in range(R):\n Y[r] = 0.1\nfor c in range(C):\n for r in range(R):\n  Y[r] += X[r, c]\n"
    "for r in range(R):\n for c in range(C):\n  Y[r] += X[r, c] * X[r, c]",
    "filled in part": "for r in range(2):\n Y[r] = 0\nfor r in range(R):\n for c in range(C):\n  Y[r] += X[r, c]",
    "temporary": "for r in range(R):\n S[r] = 0\n for c in range(C):\n  S[r] += X[r, c]\n Z[r, 0] = S[r]",
    "read as it runs": "for r in range(R):\n for c in range(C):\n  Y[r] += X[r, c]\n  Z[r, c] = Y[r]",
    "read after": "for r in range(R):\n Y[r] = 1\n for c in range(C):\n  Y[r] += X[r, c]\n Z[r, 0] = Y[r]\n Y[r] *= 3",
    "scaled between": "for t in range(3):\n for r in range(R):\n  Y[r] *= 0.75\n"
    "  for c in range(C):\n   Y[r] += X[r, c]",
    "set again": "for t in range(R):\n Y[0] = 0\n for c in range(C):\n  Y[0] += X[t, c]\n Z[t, 0] = Y[0]",
    "ragged": "for r in range(R):\n Y[r] = 0\n for c in range(ragged(Off[r]), ragged(Off[r + 1])):\n  Y[r] += X[0, c]",
    "ragged rows": "for r in range(ragged(Idx[0])):\n Y[r] = 0\n for c in range(C):\n  Y[r] += X[r, c]",
    "ragged rows onto contents": "for c in range(C):\n for r in range(ragged(Idx[0])):\n  Y[r] += X[r, c]",
    "guarded": "for r in range(R):\n if Idx[r] > 0:\n  Y[r] = 0\n  for c in range(C):\n   Y[r] += X[r, c]",
    "guarded fill": "for r in range(R):\n if Idx[r] > 0:\n  Y[r] = 0\n for c in range(C):\n  Y[r] += X[r, c]",
    "scatter": "for c in range(C):\n Y[Idx[c]] += X[0, c]",
    "filled scatter": "for r in range(R):\n Y[r] = 0\nfor c in range(C):\n Y[Idx[c]] += X[0, c]",
    "overlapping": "for r in range(3):\n for s in range(2):\n  for c in range(C):\n   Y[r + s] += X[r, c]",
    "recurrence": "for r in range(1, R):\n for c in range(C):\n  Y[r] += X[r, c] if Y[r - 1] > 100 else 1",
    "one term": "for r in range(R):\n Y[r] += X[r, 0] * 2049.5",
    "two sums": "for r in range(R):\n S[r] = 0\n for c in range(C):\n  S[r] += X[r, c]\n"
    " for c in range(9):\n  Y[r] += S[r]",
}


@pytest.mark.parametrize("nest", NESTS)
def test_a_sum_is_rounded_once(nest, write):
    half, target = [("bf16", "ascend910b"), ("f16", "scratchpad"), ("f16", "ascend910b")][len(nest) % 3]
    draw = np.random.default_rng(0)
    arrays = {"X": draw.integers(1, 64, (R, C)) / 8, "Y": draw.integers(0, 99, R) / 1, "Z": np.zeros((R, C))}
    arrays |= {"Off": np.array([0, 90, 90, 170, C]), "Idx": np.array([3, 0, 1, 0, *draw.integers(0, R, C - 4)])}
    body = "".join(f" {line}\n" for line in NESTS[nest].splitlines())
    head = f"def kernel(X: f32[R, C], Off: i32[R + 1], Idx: i32[C], Y: {half}[R], Z: f32[R, C]):\n S: {half}[R]\n"
    program, _ = lowered(write(f"R, C = {R}, {C}\n{head}{body}"), target)

    python = arrays | {"Y": Halves(half, arrays["Y"]), "S": Halves(half), "Z": np.zeros((R, C))}
    exec(NESTS[nest], python | {"R": R, "C": C, "ragged": int})
    expected = {"Y": [python["Y"][r] for r in range(R)], "Z": python["Z"]}

    source = program.source
    plain = {n: np.array(arrays.get(n, np.zeros(t.shape)), numpy_type(t.dtype)) for n, t in source.tensors.items()}
    Reference(source.statements, Isl()).run({name: Array(data, [0] * data.ndim) for name, data in plain.items()})
    for name, found in execute(program, arrays).items():
        np.testing.assert_array_equal(found, expected[name])
        np.testing.assert_array_equal(plain[name].astype(float), expected[name])


@pytest.mark.parametrize("update", ["s += X[c]", "s = s + X[c]", "s = s - -X[c]", "s = X[c] + s + 2 * X[c] - X[c] * 2"])
def test_every_spelling_of_a_sum_is_wide(update, write):
    text = f"def f(X: f16[5000], Y: f32[1]):\n s: f16 = 0\n for c in range(5000):\n  {update}\n Y[0] = s\n"
    program, _ = verified(write(text), fix={"c": 33}, target="scratchpad")
    assert execute(program, {"X": np.ones(5000)})["Y"] == 5000


def test_a_sum_needs_no_loop(write):
    program, _ = verified(write("def f(X: f16[2], Y: f16[1]):\n Y[0] += X[0] * X[1]\n"))
    assert execute(program, {"X": np.array([3.0, 4.0]), "Y": np.ones(1)})["Y"] == 13


def test_the_rewrite_of_random_nests_agrees_with_the_reference():
    """All values are integers, so a sum in f32 is exact in any order, and one in bf16 is not."""
    rewritten, count = 0, int(os.environ.get("AUTOTILE_FUZZ", "30"))
    for seed in range(count):
        text, arrays = random_nest(seed)
        source = read_nest(text.replace("i32", "bf16").replace("% 101", "% 251"), "nest", {})
        wide = with_wide_sums(source)
        rewritten += wide.tensors != source.tensors
        results = []
        for kernel in (source, wide):
            plain = {name: np.zeros(t.shape, numpy_type(t.dtype)) for name, t in kernel.tensors.items()}
            for name, values in arrays.items():
                plain[name][...] = values.astype(float) * 47
            Reference(kernel.statements, Isl()).run({n: Array(data, [0] * data.ndim) for n, data in plain.items()})
            results.append({name: plain[name].astype(float).tolist() for name in arrays})
        assert results[0] == results[1], text
    assert rewritten > count // 3


def test_te_sums_are_wide():
    x, k = te.placeholder((3000, 16), "bfloat16", name="X"), te.reduce_axis((0, 3000), name="k")
    program, _ = verified(te.compute((16,), lambda j: te.sum(x[k, j], axis=k), name="Y"), fix={"k": 8})
    assert (execute(program, {"X": np.ones((3000, 16))})["Y"] == convert(3000, "bf16")).all()


PRODUCT = """
def f(A: f16[512, 1024], B: f16[1024, 256], C: f16[512, 256]):
    for m in range(512):
        for n in range(256):
            {start}
            for k in range(1024):
                {total} += {scale}A[m, k] * B[k, n]
            {end}
"""


def test_a_product_into_f16_costs_what_one_with_its_own_accumulator_does(write):
    direct = autotile.tile(write(PRODUCT.format(start="C[m, n] = 0", total="C[m, n]", scale="", end="")))
    apart = autotile.tile(write(PRODUCT.format(start="acc: f32 = 0", total="acc", scale="", end="C[m, n] = acc")))
    half = autotile.tile(write(PRODUCT.format(start="acc: f16 = 0", total="acc", scale="", end="C[m, n] = acc")))
    (band,) = direct.bands
    assert half.cycles == apart.cycles
    assert direct.cycles == apart.cycles and {buffer.memory for buffer in band.buffers} == {"L1", "L0A", "L0B", "L0C"}


@pytest.mark.parametrize("scale", [1, 0.5])
def test_a_product_onto_contents_stays_on_the_cube(scale, write):
    text = PRODUCT.format(start="", total="C[m, n]", scale="" if scale == 1 else f"{scale} * ", end="")
    program, plan = verified(write(text))
    assert [name for band in plan.bands for name in band.statements] == ["S0_zero", "S0", "S0_add"]
    assert any(buffer.memory == "L0C" for buffer in plan.bands[0].buffers)
    a, b, c = (np.random.default_rng(0).integers(0, 9, shape) / 1 for shape in ((512, 1024), (1024, 256), (512, 256)))
    np.testing.assert_array_equal(execute(program, {"A": a, "B": b, "C": c})["C"], np.float16(c + scale * (a @ b)))
