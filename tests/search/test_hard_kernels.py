"""Kernels that would take isl for ever, or the search a gigabyte, get a right plan or a clear error."""

import itertools
import random
import tracemalloc

import numpy as np
import pytest

import autotile
from autotile.api import planning as api
from autotile.check.verification import check_rules
from autotile.errors import OutOfMemory, TooHard
from autotile.frontends.nest.reader import read_nest
from autotile.ir import emptiness
from autotile.ir import isl as limits
from autotile.ir.affine import constant, iterator
from autotile.options.keywords import space_of
from autotile.polyhedral import recurrence
from autotile.polyhedral.band import Band, Loop
from autotile.polyhedral.footprint import Footprints
from autotile.recent import Recent
from autotile.report.bounds import bounds
from autotile.search import candidates, groups, joins
from benchmarks.hard_kernels import CONVOLUTION
from tests.checks import simulate, verified
from tests.interpreter import run_python

HEADS = "i // 64 % 197 * 768 + i // 12608 * 64 + i % 64"
REVERSED_BITS = " + ".join(f"i // {1 << k} % 2 * {128 >> k}" for k in range(8))
FIVE = "i % 3 * 1540 + i // 3 % 4 * 385 + i // 12 % 5 * 77 + i // 60 % 7 * 11 + i // 420"
SWEEPS = """
def f(u: i32[12, 12], v: i32[12, 12], p: i32[12, 12]):
    for t in range(3):
        for i in range(1, 11):
            p[i, 0] = 1
            for j in range(1, 11):
                p[i, j] = (u[j, i - 1] + u[j, i + 1] - p[i, j - 1]) % 7
            v[11, i] = 1
            for j in range(10, 0, -1):
                v[j, i] = (p[i, j] * v[j + 1, i] + 1) % 7
        for i in range(1, 11):
            p[i, 0] = 2
            for j in range(1, 11):
                p[i, j] = (v[i - 1, j] + v[i + 1, j] - p[i, j - 1]) % 7
            u[i, 11] = 1
            for j in range(10, 0, -1):
                u[i, j] = (p[i, j] * u[i, j + 1] + 1) % 7
"""
SKEWED = """
def f(A: i32[13, 13]):
    for i in range(12):
        for j in range(1, 13):
            A[i, j] = A[i + 1, j - 1] + 1
"""


def flat(size, *statements, start=0):
    loops = "".join(f"    for i in range({start}, {size}):\n        {statement}\n" for statement in statements)
    return read_nest(f"def f(X: i32[{size}], Y: i32[{size}]):\n{loops}", "nest", {})


@pytest.mark.parametrize(
    ("size", "index", "target"),
    [(4620, FIVE, "ascend910b"), (4620, FIVE, "scratchpad"), (256, REVERSED_BITS, "ascend910")],
)
def test_a_flat_permutation_is_planned_with_a_note(size, index, target):
    # From 0, the loop could be split into one for each digit.
    kernel, x = flat(size, f"Y[i] = X[{index}]", start=1), np.arange(size) * 3
    plan, outputs = simulate(kernel, {"X": x, "Y": 0 * x}, target)
    assert np.array_equal(outputs["Y"], x[eval(index, {"i": np.arange(size)})])
    assert "the part of X" in plan.notes[0]
    assert bounds(api.planning(kernel, target, None, space_of(), "cycles", "auto", 1)).compulsory == 8 * (size - 1)


@pytest.mark.parametrize(("size", "index"), [(4620, FIVE), (151296, HEADS)])
def test_a_flat_permutation_of_whole_digits_becomes_loops(size, index):
    x = np.arange(size) * 3
    plan, outputs = simulate(flat(size, f"Y[i] = X[{index}]"), {"X": x, "Y": 0 * x})
    assert np.array_equal(outputs["Y"], x[eval(index, {"i": np.arange(size)})])
    assert "split_loops" in plan.mapping.rewrites and not plan.notes


@pytest.mark.parametrize(("size", "index"), [(151296, HEADS), (100003, "(i * 7919 + 13) % 100003")])
def test_a_footprint_that_runs_out_of_steps_is_gathered(size, index):
    _, plan = verified(flat(size, f"Y[i] = X[{index}]", start=1), "ascend910b", budget=0)
    assert "moved one by one" in plan.notes[0]


def test_a_permutation_is_written_and_then_read():
    x, y = np.arange(4620), np.zeros(4620, int)
    kernel = flat(4620, f"Y[{FIVE}] = X[i] * 2", "X[i] = Y[i] + 1")
    _, outputs = simulate(kernel, {"X": x, "Y": y}, "ascend910b")
    y[eval(FIVE, {"i": x})] = x * 2
    assert np.array_equal(outputs["Y"], y) and np.array_equal(outputs["X"], y + 1)


def test_regions_say_where_they_are_not_exact():
    _, written = autotile.regions(flat(4620, f"Y[{FIVE}] = X[i]"))
    assert (written["offset"], written["shape"], written["transfer"]["load_first"]) == ([0], [4620], True)
    assert "isl's limits" in written["notes"][0]


def random_form(rng, divisions):
    form = iterator(0) * rng.randint(-3, 3) + iterator(1) * rng.randint(-3, 3) + rng.randint(-5, 5)
    for _ in range(divisions):
        dividend = rng.choice([form, iterator(0), iterator(0) * 3 + iterator(1)])
        form += (dividend // rng.randint(2, 6)) * rng.randint(-7, 7)
    return form


@pytest.mark.parametrize("seed", range(4))
def test_widths_hold_every_tile_and_are_exact_for_linear_subscripts(seed):
    rng = random.Random(seed)
    for case in range(30):
        whole = case % 2 == 0
        loops = (Loop("i", 2, 6, "parallel", "it is so" if whole else None), Loop("j", 0, 6, "parallel"))
        first = random_form(rng, 0 if case % 3 else 4)
        others = (first + iterator(0) * rng.randint(-2, 2) * whole + constant(rng.randint(-4, 4)) for _ in range(2))
        forms = (first, *others)
        span = Footprints(limits.Isl()).span(Band(loops, (0, 1), (), (), (), ()), 10**6, forms, False)
        for tiles in itertools.product([1, 2, 5], repeat=2):
            starts = np.array([2] if whole else range(40)), np.arange(40)
            a, b, i, j = np.ix_(*starts, *map(np.arange, tiles))
            values = np.stack([form.evaluate([a + i, b + j]) + 0 * (a + b + i + j) for form in forms], axis=-1)
            widest = np.ptp(values, axis=(2, 3, 4)).max() + 1
            assert span.width(tiles) == widest if first.linear else span.width(tiles) >= widest, (forms, tiles)


@pytest.mark.parametrize("target", ["scratchpad", "ascend910b"])
def test_sweeps_in_alternating_directions(target):
    arrays = {name: np.random.default_rng(0).integers(0, 7, (12, 12)) for name in "uvp"}
    plan, outputs = simulate(read_nest(SWEEPS, "nest", {}), arrays, target)
    expected = {name: array.astype(object) for name, array in arrays.items()}
    run_python(SWEEPS, expected)
    assert all(np.array_equal(outputs[name], expected[name]) for name in arrays)
    assert all([*band.outer, *band.order][0] == "t" for band in plan.bands)


def test_a_recurrence_keeps_its_loops_when_the_scheduler_runs_out(monkeypatch):
    kernel = read_nest(SKEWED, "nest", {})
    assert not autotile.tile(kernel, "scratchpad").notes
    monkeypatch.setattr(recurrence, "_MAX_STEPS", 300)
    _, plan = verified(kernel, "scratchpad")
    assert "source's order" in plan.notes[0]


def test_a_statement_that_is_left_with_no_loop_to_tile():
    nest = """
def f(c: f32[200, 200]):
    for i in range(1, 199):
        for j in range(1, 199):
            c[i, j] = c[j + 1, i] + c[7 * j % 200, i - 1]
"""
    (band,) = autotile.tile(read_nest(nest, "nest", {}), "scratchpad").bands
    assert (band.outer, band.tiles) == (["i", "j"], {})


def steps_left(context):
    count = 0
    with pytest.raises(TooHard), context.limited(3000):
        context.set("{ [i, j] : 0 <= j < i < 99 and (i + j) mod 3 = 0 }").lexmax()
        while True:
            limits.isl.Val.zero(context.context)
            count += 1
    return count


def test_steps_do_not_depend_on_what_ran_before():
    before = steps_left(limits.Isl(fresh=True))
    autotile.tile("softmax")
    assert steps_left(limits.Isl(fresh=True)) == before > 0


def test_a_rule_that_runs_out_of_steps_is_not_passed(monkeypatch):
    program, _ = verified("softmax", sizes={"R": 9, "C": 50})
    limited = limits.Isl.limited
    monkeypatch.setattr(limits.Isl, "limited", lambda context: limited(context, 100))
    check = next(check for check in check_rules(program) if check.name == "dependences")
    assert not check.ran and check.note.startswith("could not judge")


def test_running_out_of_steps_anywhere_else_is_a_clear_error(monkeypatch, cli):
    kernel = read_nest(SWEEPS, "nest", {})
    monkeypatch.setattr(limits, "MAX_STEPS", 100)
    monkeypatch.setattr(emptiness, "_AT_SOME", Recent(0, lambda _: 1))  # what it holds took more steps
    with pytest.raises(TooHard, match="steps to analyse"):
        autotile.tile(kernel)
    with pytest.raises(TooHard):
        autotile.Kernel.from_isl(domain="{ S[i] : 0 <= i < 9 }", reads="{ S[i] -> X[i] }", writes="{ S[i] -> Y[i] }")
    result = cli("tile", "softmax")
    assert result.status == 2 and "steps to analyse" in result.err


def test_running_out_of_memory_is_a_clear_error(monkeypatch, cli):
    monkeypatch.setattr(joins, "search", lambda *_: np.empty(1 << 58, np.uint8))
    with pytest.raises(OutOfMemory):
        autotile.tile("softmax")
    result = cli("explain", "softmax")
    assert result.status == 1 and result.err.startswith("autotile: out of memory")


def test_a_convolution_in_three_dimensions_takes_little_memory():
    kernel = read_nest(CONVOLUTION.format(d=16, h=56), "nest", {})
    tracemalloc.start()
    try:
        plan = autotile.tile(kernel, "ascend910b")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert plan.status == "optimal" and peak < 80e6


@pytest.mark.parametrize("goal", ["cycles", "traffic"])
def test_dropping_a_grids_candidates_loses_no_plan(goal, monkeypatch):
    kernel = read_nest(CONVOLUTION.format(d=2, h=6), "nest", {})
    monkeypatch.setattr(candidates, "_MADE", Recent(0, len))
    monkeypatch.setattr(candidates, "MAX_LISTED", candidates.MAX_CANDIDATES)
    listed = autotile.tile(kernel, "ascend910b", goal=goal, top=3)
    monkeypatch.setattr(candidates, "MAX_LISTED", 64)
    monkeypatch.setattr(groups, "MAX_LISTED", 64)
    assert autotile.tile(kernel, "ascend910b", goal=goal, top=3) == listed
