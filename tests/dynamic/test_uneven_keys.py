"""Keys whose tiles are not a box of independent jobs: triangles, windows, and recurrences in wavefronts."""

import itertools
import random
import shutil

import numpy as np
import pytest
import sympy

import autotile
from autotile.check.execution import execute
from autotile.dynamic.arrays import compiled
from autotile.ir.formula import Formulas, evaluate
from autotile.ir.isl import Isl
from autotile.ir.size import Symbol
from autotile.ir.size import evaluate as at_sizes
from autotile.pipeline import lower
from autotile.polyhedral.occupancy import Polytope
from autotile.polyhedral.strips import Line
from benchmarks.compiled import in_c, in_python
from tests.dynamic.test_respelt_keys import assert_near_the_optimum

WINDOW_SUM = """
def f(X: f32[S, S], Y: f32[S]):
    for i in range(S):
        Y[i] = 0
        for j in range(max(i - W + 1, 0), i + 1):
            Y[i] += X[i, j]
"""
UPPER_LEFT = """
def f(X: f32[S, S], Y: f32[S, S]):
    for i in range(S):
        for j in range(S - i):
            Y[i, j] = 2 * X[i, j]
"""
LOWER_PRODUCT = """
def f(L: f16[320, 320], V: f16[320, D], Y: f32[320, D]):
    for i in range(320):
        for d in range(D):
            Y[i, d] = 0
            for j in range(i + 1):
                Y[i, d] += L[i, j] * V[j, d]
"""
EDIT_DISTANCE = """
def f(A: i32[N], B: i32[300], D: i32[N + 1, 301]):
    for i in range(1, N + 1):
        for j in range(1, 301):
            D[i, j] = min(min(D[i - 1, j], D[i, j - 1]) + 1, D[i - 1, j - 1] + (A[i - 1] != B[j - 1]))
"""
TWO_SWEEPS = """
def f(A: f32[400], B: f32[400], Rate: f32[T]):
    for t in range(T):
        for i in range(1, 399):
            B[i] = (A[i - 1] + A[i + 1]) * Rate[t]
        for i in range(1, 399):
            A[i] = (B[i - 1] + B[i + 1]) / 2
"""
UNEQUAL = """
def f(A: f32[N + 100, 8], B: f32[N + 100, 8]):
    for t in range(1, 8):
        for i in range(N):
            A[i, t] = B[i, t - 1] + 1
        for i in range(100):
            B[i, t] = A[i, t] / 2
"""
RANDOM = np.random.default_rng(0)


def results(function, arrays, **sizes):
    return execute(lower(*function.planned(**sizes)), {name: array.copy() for name, array in arrays.items()})


def assert_the_same_in_c(function, folder):
    draw = random.Random(0)
    calls = [(*map(draw.choice, function.ranges.values()), draw.randint(0, 48), 0) for _ in range(100)]
    assert not shutil.which("cc") or in_c(function, calls, folder) == in_python(function, calls)


@pytest.mark.parametrize("slope", [-3, 0, 2])
def test_the_formula_for_a_line_of_tiles_gives_the_plain_sum(slope):
    variable, draw = Formulas().variable, random.Random(slope)
    unknowns = [variable(name, least, 60) for name, least in zip("abcde", (1, -60, 1, 1, 0), strict=True)]
    tile, offset, divisor, count, top = unknowns
    formula = Line(tile * slope, offset, divisor).summed(count, top)
    cases = [[draw.randint(each.low, each.high) for each in unknowns] for _ in range(300)]
    expected = [sum(min(max((slope * a * x + b) // c, 0), top) for x in range(n)) for a, b, c, n, top in cases]
    assert [evaluate([formula], dict(zip(unknowns, case, strict=True)))[0] for case in cases] == expected
    assert compiled([formula], unknowns, np.float64)(len(cases), *np.array(cases, float).T)[0].tolist() == expected


def test_a_window_of_any_width_leaves_out_its_empty_tiles(tmp_path):
    function = autotile.tiling_function(WINDOW_SUM, sizes={"S": (1, 8192), "W": (1, 1024)})
    plan = assert_near_the_optimum(function, WINDOW_SUM, S=8000, W=300)
    answer = function(S=8000, W=300)
    assert answer.strip == ["i", "j"] and "j >= i - W + 1, j <= i" in function.c_header
    assert function.cycles(S=8000, W=300) == pytest.approx(plan.cycles, rel=0.02)
    x = RANDOM.random((700, 700), np.float32)
    expected = (np.tril(x) - np.tril(x, -90)).sum(axis=1)
    np.testing.assert_allclose(results(function, {"X": x}, S=700, W=90)["Y"], expected, rtol=1e-4)
    assert_the_same_in_c(function, tmp_path)


def test_the_jobs_of_a_triangle_are_its_tiles_with_work():
    function = autotile.tiling_function(UPPER_LEFT, sizes={"S": (1, 8192)})
    answer = function(S=5000)
    (rows,), (columns,) = answer.tiles.values()
    corners = itertools.product(range(0, 5000, rows), range(0, 5000, columns))
    band = function.keys[answer.key]["bands"][0]
    jobs = band["jobs"].subs(reversed(band["where"].items()))
    given = dict(zip(sympy.symbols("S t_i t_j"), (5000, rows, columns), strict=True))
    assert jobs.subs(given) == sum(i + j < 5000 for i, j in corners) and band["edges"] == ["j <= -i + S - 1"]


@pytest.mark.parametrize("pins", [{"skip_tiles": False}, {"fix": {"i": 64}}])
def test_a_kernel_that_runs_every_tile_says_so(pins):
    function = autotile.tiling_function(UPPER_LEFT, sizes={"S": (1, 8192)}, **pins)
    assert not function(S=5000).strip and not function.plan(S=5000).bands[0].strip


def test_skipping_tiles_can_be_ruled_out_at_a_fixed_size():
    plans = (autotile.tile(UPPER_LEFT, sizes={"S": 5000}, skip_tiles=allowed) for allowed in (True, False))
    assert [plan.bands[0].strip for plan in plans] == [["i", "j"], []]


@pytest.mark.parametrize("size", [30, 200])
def test_the_formula_for_a_polytope_comes_near_its_count(size):
    n = Symbol("N", 1, 1000).size
    points = Isl([n]).set(f"{{ [i0, i1, i2] : 0 <= i2 <= i1 <= i0 < {n} }}")
    variable = Formulas().variable("N", 1, 1000)
    formula = Polytope.of(points).formula(lambda value: at_sizes(value, {"N": variable}))
    assert evaluate([formula], {variable: size})[0] == pytest.approx(size * (size + 1) * (size + 2) / 6, rel=0.1)


def test_a_recurrence_goes_to_the_cores_in_wavefronts(tmp_path):
    function = autotile.tiling_function(EDIT_DISTANCE, sizes={"N": (1, 2000)})
    plan = assert_near_the_optimum(function, EDIT_DISTANCE, N=1500)
    assert function(N=1500).wavefronts == ["i", "j"] and function(N=1500).block_dim == plan.bands[0].cores > 1
    assert function.cycles(N=1500) == pytest.approx(plan.cycles, rel=0.02)
    a, b = RANDOM.integers(0, 3, 60, np.int32), RANDOM.integers(0, 3, 300, np.int32)
    table = np.add.outer(np.arange(61), np.arange(301)).astype(np.int32)
    found = results(function, {"A": a, "B": b, "D": table}, N=60)["D"]
    for i, j in itertools.product(range(1, 61), range(1, 301)):
        table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + (a[i - 1] != b[j - 1]))
    np.testing.assert_array_equal(found, table)
    assert_the_same_in_c(function, tmp_path)


def test_a_loop_that_has_one_step_at_some_size_is_not_cut_in_two_at_all():
    function = autotile.tiling_function(TWO_SWEEPS, sizes={"T": (1, 50)})
    a, b, rates = (RANDOM.random(size, np.float32) for size in (400, 400, 9))
    found = results(function, {"A": a, "B": b, "Rate": rates}, T=9)
    for rate in rates:
        b[1:-1] = (a[:-2] + a[2:]) * rate
        a[1:-1] = (b[:-2] + b[2:]) / 2
    np.testing.assert_allclose(found["A"], a, rtol=1e-5)


def test_a_band_covers_whichever_of_its_loops_is_longer():
    function = autotile.tiling_function(UNEQUAL, sizes={"N": (1, 3000)}, cut="none")
    assert [function(N=size).extents["i"] for size in (7, 2000)] == [100, 2000]


def test_where_stores_are_whole_blocks_a_triangle_still_has_a_key_that_always_fits():
    function = autotile.tiling_function(LOWER_PRODUCT, "ascend910", sizes={"D": (1, 20)})
    assert all(autotile.verify(LOWER_PRODUCT, "ascend910", plan=function.plan(D=size)).ok for size in (3, 20))


def test_a_dependence_that_only_small_sizes_have_keeps_the_statements_in_one_band():
    text = """
def f(A: f32[N + 1, N + 1], B: f32[N], V: f32[N]):
    for i in range(N):
        B[i] = A[N - i, 0]
        A[i + 1, i] = V[i]
"""
    function = autotile.tiling_function(text, sizes={"N": (1, 3000)})
    assert [band.statements for band in function(N=2000).bands] == [["S0", "S1"]]
