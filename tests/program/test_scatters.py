"""Stores whose place data decides, against plain Python."""

import numpy as np
import pytest

from autotile.check.whole_run import WholeRun
from tests.checks import lowered, simulate

TARGETS = ["ascend910b", "ascend910", "scratchpad"]


@pytest.mark.parametrize("promise", [{}, {"distinct": "J"}])
@pytest.mark.parametrize(("index", "rows", "width"), [("u8", 16, 64), ("u8", 200, 512), ("i16", 1024, 128)])
def test_a_narrow_index_does_not_wrap_in_its_address(write, index, rows, width, promise):
    nest = write(f"""
    def f(X: f32[4, {width}], J: {index}[4], Y: f32[{rows}, {width}]):
        for t in range(4):
            for d in range({width}):
                Y[J[t], d] = X[t, d]
    """)
    x, j = np.arange(1.0, 4 * width + 1).reshape(4, width), np.array([rows - 1, 0, rows // 2, 5])
    expected = np.zeros((rows, width))
    expected[j] = x
    assert np.array_equal(simulate(nest, {"X": x, "J": j}, **promise)[1]["Y"], expected)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("index", ["i32", "i64"])
@pytest.mark.parametrize("shift", [0, 1])
def test_a_gather_inside_an_ordered_scatter(write, target, index, shift):
    nest = write(f"""
    def f(X: f32[{8 + shift}], E: {index}[16, 2], Y: f32[8]):
        for e in range(16):
            Y[E[e, 0]] += X[E[e, 1]{" + 1" * shift}]
    """)
    x, edges = 2.0 ** np.arange(8 + shift), np.random.default_rng(0).integers(0, 8, (16, 2))
    expected = np.zeros(8)
    np.add.at(expected, edges[:, 0], x[edges[:, 1] + shift])
    assert np.array_equal(simulate(nest, {"X": x, "E": edges}, target)[1]["Y"], expected)


@pytest.mark.parametrize("target", TARGETS)
def test_the_gaps_of_a_scatter_keep_what_others_write(write, target):
    nest = write("""
    def f(X: f32[8, 8], J: i32[4], Y: f32[8, 8]):
        for i in range(4):
            Y[0, 2 * i + 1] = X[0, i]
            Y[1, 2 * i] += X[1, i]
            Y[J[i], 2 * i] += X[2, i]
    """)
    x, j, y = np.arange(1.0, 65).reshape(8, 8), np.array([3, 1, 7, 0]), np.full((8, 8), 100.0)
    found = simulate(nest, {"X": x, "J": j, "Y": y.copy()}, target)[1]["Y"]
    for i in range(4):
        y[0, 2 * i + 1] = x[0, i]
        y[1, 2 * i] += x[1, i]
        y[j[i], 2 * i] += x[2, i]
    assert np.array_equal(found, y)


def test_cores_that_interleave_columns_store_only_their_own(write):
    """The simulator runs one core after another, so only the bytes show that none stores another's."""
    nest = write("""
    def f(X: f32[16, 4, 64], J: i32[16], Y: f32[8, 256]):
        for t in range(16):
            for h in range(4):
                for d in range(64):
                    Y[J[t], 64 * h + d] = 2 * Y[J[t], 64 * h + d] + X[t, h, d]
    """)
    program, plan = lowered(nest, fix={"t": 16, "h": 2, "d": 16})
    run = WholeRun(program)
    assert plan.bands[0].cores == 8 and not list(run.faults())
    assert run.bytes["UB", "DDR"] == 8 * 256 * 4
