"""A tiled kernel computes what Python computes from its text, and moves the bytes that its plan says."""

import contextlib
import copy
import os
import random

import numpy as np
import pytest

from autotile import Error, Infeasible
from autotile.api import planning
from autotile.frontends.nest import read_nest
from autotile.ir.pins import Pins
from autotile.polyhedral import legality
from autotile.solve.plans import best_plans
from tests.checks import check
from tests.interpreter import TiledRun, run_kernel, run_python
from tests.random_nests import random_nest

SEEDS = range(int(os.environ.get("AUTOTILE_FUZZ", 250)))

# Cuts are free here and the memory is tiny, so that every way of running a band gets chosen.
TARGET = """
base = "scratchpad"
barrier = {barrier}
memory.SRAM = {{ bytes = {size}, copies = 2 }}
vector.cores = 4
"""


def agrees(text, arrays, target, **pins):
    kernel = read_nest(text, "nest", {})
    expected = copy.deepcopy(arrays)
    run_python(text, expected)
    found = planning(
        kernel, target, {}, Pins.parse(pins.get("fix"), pins.get("order"), None, None), "cycles", "scip", 1
    )
    plan = check(best_plans(found, 1)[0])
    for prefetch in (False, True):
        result = copy.deepcopy(arrays)
        run = TiledRun(found, result, prefetch)
        for name in arrays:
            assert np.array_equal(result[name], expected[name]), f"{name} differs in\n{text}"
    if "[Idx[" not in text:
        assert plan.ddr_bytes == run.bits // 8 if plan.ddr_exact else plan.ddr_bytes >= run.bits // 8, text
    return plan


@pytest.mark.parametrize("seed", SEEDS)
def test_random_nest(seed, write):
    text, arrays = random_nest(seed)
    expected, result = copy.deepcopy(arrays), copy.deepcopy(arrays)
    kernel = read_nest(text, "nest", {})
    run_python(text, expected)
    run_kernel(kernel, result)
    assert all(np.array_equal(result[name], expected[name]) for name in arrays), text

    rng = random.Random(seed)
    target = write(TARGET.format(barrier=rng.choice([0, 10**6]), size=rng.choice([160, 400, 65536])), "small.toml")
    plan = agrees(text, arrays, target)
    loops = sorted({loop for band in plan.bands for loop in band.tiles})
    fix = {
        f"{number}.{loop}": rng.randint(1, 3)
        for number, band in enumerate(plan.bands)
        for loop in band.tiles
        if rng.random() < 0.6
    }
    for pins in ({"fix": fix}, {"order": rng.sample(loops, len(loops))}):
        with contextlib.suppress(Error):  # a pin may be illegal, or name a band that is no longer cut off
            agrees(text, arrays, write(TARGET.format(barrier=10**6, size=65536), "large.toml"), **pins)


NESTS = {
    "skewed": """
def f(A: i32[13, 13]):
    for i in range(12):
        for j in range(1, 13):
            A[i, j] = A[i + 1, j - 1] + 1""",
    "jacobi": """
def f(A: i32[20], B: i32[20]):
    for t in range(6):
        for i in range(1, 19):
            B[i] = A[i - 1] + A[i] + A[i + 1]
        for j in range(1, 19):
            A[j] = B[j] % 17""",
    "seidel": """
def f(A: i32[9, 9]):
    for t in range(4):
        for i in range(1, 8):
            for j in range(1, 8):
                A[i, j] = (A[i - 1, j + 1] + A[i, j - 1] + A[i + 1, j - 1] + A[i, j + 1]) % 19""",
    "lu": """
def f(A: i32[9, 9]):
    for k in range(9):
        for i in range(k + 1, 9):
            for j in range(k + 1, 9):
                A[i, j] = (A[i, j] - A[i, k] * A[k, j]) % 23""",
    "trisolv": """
def f(L: i32[9, 9], X: i32[9]):
    for i in range(9):
        for j in range(i):
            X[i] -= L[i, j] * X[j]
        X[i] = X[i] % 29""",
    "scan": """
def f(X: i32[7, 12], Y: i32[7, 12]):
    for i in range(7):
        s: i32 = 0
        for j in range(12):
            s += X[i, j]
            Y[i, j] = s""",
    "rows_and_columns": """
def f(X: i32[7, 12], R: i32[7], C: i32[12]):
    for i in range(7):
        for j in range(12):
            R[i] += X[i, j]
            C[j] += X[i, j]""",
    "scaled_in_place": """
def f(X: i32[7, 12], S: i32[1]):
    S[0] = S[0] * 2
    for i in range(7):
        for j in range(12):
            X[i, j] = X[i, j] * S[0]""",
    "histogram": """
def f(Idx: i32[20], H: i32[6]):
    for i in range(20):
        H[Idx[i]] += 1""",
    "gather_scatter": """
def f(Idx: i32[9], X: i32[6, 7], Y: i32[6, 7]):
    for i in range(9):
        for j in range(7):
            Y[Idx[i], j] = X[Idx[8 - i], j] + i""",
}


def inputs(text):
    tensors = read_nest(text, "nest", {}).tensors.values()
    rng = np.random.default_rng(0)
    return {t.name: rng.integers(0, 6, t.shape).astype(object) for t in tensors if t.role != "temporary"}


@pytest.mark.parametrize("name", NESTS)
@pytest.mark.parametrize("size", [96, 400, 65536])
@pytest.mark.parametrize("barrier", [0, 10**6])
def test_classic_nest(name, size, barrier, write):
    agrees(NESTS[name], inputs(NESTS[name]), write(TARGET.format(barrier=barrier, size=size)))


@pytest.mark.parametrize(
    ("name", "fix"), [("skewed", {"i": 4, "j": 4}), ("jacobi", {"t": 2, "i": 4}), ("seidel", {"t": 2, "i": 3, "j": 3})]
)
def test_pins_are_met_by_skewing(name, fix):
    (band,) = agrees(NESTS[name], inputs(NESTS[name]), "scratchpad", fix=fix).bands
    assert {loop: band.tiles[loop] for loop in fix} == {loop: [tile] for loop, tile in fix.items()}
    assert "+" in band.schedule


def test_a_product_onto_old_contents_starts_from_zero():
    text = """
def f(A: i8[20, 40], B: i8[40, 18], C: i32[20, 18]):
    for i in range(20):
        for j in range(18):
            C[i, j] *= 3
        for k in range(40):
            for j in range(18):
                C[i, j] += A[i, k] * B[k, j]"""
    plan = agrees(text, inputs(text), "ascend910b", fix={"i": 16, "k": 32})
    assert [band.flows["C_product"] for band in plan.bands if "A" in band.flows] == [["L0C", "DDR"]]


def test_an_illegal_pin_is_refused_with_its_reason():
    text = "def f(A: i32[8, 8], S: i32[8]):\n for i in range(8):\n  for k in range(8):\n   S[i] += A[i, k]\n"
    kernel = read_nest(text, "nest", {})
    with pytest.raises(Infeasible, match=r"k cannot be tiled by 2: it stays whole .* ordered outside i"):
        planning(kernel, "scratchpad", {}, Pins.parse({"k": 2}, "k,i", None, None), "cycles", "scip", 1)


def test_the_interpreter_catches_an_illegal_tiling(monkeypatch):
    text = """
def f(X: i32[4, 8], Y: i32[4, 8]):
    for i in range(4):
        s: i32 = 0
        for j in range(8):
            s += X[i, j]
        for j in range(8):
            Y[i, j] = X[i, j] - s"""
    agrees(text, inputs(text), "scratchpad", fix={"j": 2})
    monkeypatch.setattr(legality._Nest, "check_dependences", lambda self: None)
    with pytest.raises(AssertionError, match="Y differs"):
        agrees(text, inputs(text), "scratchpad", fix={"j": 2})
