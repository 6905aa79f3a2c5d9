"""Split reductions join by the atomics that a chip has, into a cleared output, or through the workspace."""

import json

import numpy as np
import pytest
from msgspec import structs

import autotile
from autotile.frontends.nest.reader import read_nest
from autotile.ir.tile_program import Copy
from autotile.targets.reader import load_target
from tests.checks import lowered, simulate, verified
from tests.corruptions import broken_rules, corrupted, nodes
from tests.interpreter import run_python

UPDATES = {"add": ("0", "Y[r] += X[r, c]"), "mul": ("1", "Y[r] *= X[r, c]"), "max": ("-9", "Y[r] = max(Y[r], X[r, c])")}


def reduction(op, dtype, rows=3, columns=70, fresh=True):
    start, update = UPDATES[op]
    head = f"def f(X: {dtype}[{rows}, {columns}], Y: {dtype}[{rows}]):\n for r in range({rows}):\n"
    return head + (f"  Y[r] = {start}\n" if fresh else "") + f"  for c in range({columns}):\n   {update}\n"


def roles(plan):
    return [band.role for band in plan.bands_as_run]


@pytest.mark.parametrize("fresh", [True, False], ids=["from a fill", "onto its contents"])
@pytest.mark.parametrize(
    ("target", "op", "dtype", "atomic"),
    [
        ("ascend910", "add", "f32", True),
        ("ascend910", "add", "i32", False),
        ("ascend910", "max", "f16", False),
        ("ascend310p", "add", "i32", False),
        ("ascend310p", "max", "f32", False),
        ("ascend910b", "add", "i32", True),
        ("ascend910b", "max", "f16", True),
        ("ascend910b", "mul", "f32", False),
        ("ascend910b", "add", "i64", False),
        ("ascend950", "max", "i8", True),
        ("ascend950", "mul", "i32", False),
    ],
)
def test_each_reduction_joins_as_its_chip_can(target, op, dtype, atomic, fresh):
    text, rng = reduction(op, dtype, fresh=fresh), np.random.default_rng(0)
    arrays = {"X": rng.choice([1, -1] if op == "mul" else [-20, -3, 1, 5], (3, 70)), "Y": np.array([2, -7, 90])}
    plan, found = simulate(read_nest(text, "nest", {}), arrays, target, split={"c": 3}, fix={"c": 16})
    assert roles(plan) == ([None, "join"] if not atomic else ["clear", None] if fresh else [None])
    assert (plan.workspace_bytes > 0) != atomic
    verified(read_nest(text, "nest", {}), target, budget=0, split={"c": 3}, fix={"c": 8})
    run_python(text, arrays)
    assert np.array_equal(found["Y"], arrays["Y"])


def test_the_search_splits_a_long_maximum_with_no_atomic_for_it():
    plan = verified(read_nest(reduction("max", "f16", 1, 1 << 22), "nest", {}), "ascend910")[1]
    assert roles(plan) == [None, "join"] and plan.bands[0].cores > 16 and plan.status == "optimal"


@pytest.mark.parametrize("target", ["ascend910", "ascend910b"])
def test_no_pinned_number_of_parts_beats_the_search(target):
    sizes = {"M": 32, "N": 64, "K": 65536}
    best = autotile.tile("matmul_int8", target, sizes=sizes)
    pinned = [autotile.tile("matmul_int8", target, sizes=sizes, split={"k": n}).cycles for n in (1, 2, 4, 8, 16, 22)]
    assert best.cycles <= min(pinned) and roles(best)[-2:] == (
        [None, "join"] if target == "ascend910" else ["clear", None]
    )


@pytest.mark.parametrize("target", ["ascend910", "ascend910b"])
def test_split_k(target):
    rng = np.random.default_rng(1)
    a, b = rng.integers(-9, 9, (20, 200)), rng.integers(-9, 9, (200, 33))
    arrays = {"A": a, "B": b, "C": np.full((20, 33), 77)}
    _, found = simulate("matmul_int8", arrays, target, sizes={"M": 20, "N": 33, "K": 200}, split={"k": 3})
    assert np.array_equal(found["C"], a @ b)


RAGGED = """
def f(X: i32[40, 9], Off: i32[5], Y: i32[4, 9]):
    for g in range(4):
        for d in range(9):
            {}
            for j in range(ragged(Off[g]), ragged(Off[g + 1])):
                Y[g, d] += X[j, d]
"""


@pytest.mark.parametrize("fill", ["Y[g, d] = 0", "pass"])
@pytest.mark.parametrize(("tile", "parts"), [(4, 3), (10, 4), (20, 2)])
def test_a_part_with_no_rows_still_leaves_its_result(fill, tile, parts):
    text = RAGGED.format(fill).replace("            pass\n", "")
    arrays = {"X": np.arange(360).reshape(40, 9), "Off": np.array([0, 1, 1, 30, 39]), "Y": np.ones((4, 9), int)}
    plan, found = simulate(read_nest(text, "nest", {}), arrays, "ascend910", fix={"j": tile}, split={"j": parts})
    run_python(text, arrays)
    assert roles(plan) == [None, "join"] and np.array_equal(found["Y"], arrays["Y"])


STEPS = """
def f(A: i32[3, 64], Y: i32[4, 9]):
    for t in range(3):
        total: i32[9]
        for r in range(9):
            total[r] = 0
            for c in range(64):
                total[r] += A[t, c] * Y[t, c % 9]
        for r in range(9):
            Y[t + 1, r] = total[r] % 5
"""


@pytest.mark.parametrize("target", ["ascend910", "ascend910b"])
def test_inside_a_sequential_loop(target):
    rng = np.random.default_rng(2)
    arrays = {"A": rng.integers(-2, 3, (3, 64)), "Y": rng.integers(-2, 3, (4, 9))}
    plan, found = simulate(read_nest(STEPS, "nest", {}), arrays, target, split={"c": 2})
    run_python(STEPS, arrays)
    assert all(band.outer == ["t"] for band in plan.bands_as_run if band.role or "c" in band.split)
    assert ("join" in roles(plan)) == (target == "ascend910")
    assert np.array_equal(found["Y"], arrays["Y"])


@pytest.mark.parametrize("target", ["ascend910", "ascend910b"])
def test_a_reduction_ordered_outside_its_rows(target):
    text = reduction("add", "i32", 40)
    arrays = {"X": np.arange(2800).reshape(40, 70), "Y": np.ones(40, int)}
    plan, found = simulate(read_nest(text, "nest", {}), arrays, target, order="c,r", fix={"c": 16, "r": 8})
    assert any(roles(plan)) and np.array_equal(found["Y"], arrays["X"].sum(1))


def test_a_target_that_says_nothing_of_atomics_needs_no_other_band():
    plan = verified(read_nest(reduction("mul", "f32"), "nest", {}), "scratchpad", split={"c": 2})[1]
    assert roles(plan) == [None]


def test_the_checker_wants_an_atomic_that_the_chip_has():
    program, _ = lowered(read_nest(reduction("max", "f16"), "nest", {}), "ascend910b", split={"c": 2})
    chip = structs.replace(program.target, atomics=load_target("ascend910").atomics)
    assert "atomic max of f16" in broken_rules(structs.replace(program, target=chip))["joins"]


def test_the_checker_wants_a_cleared_output():
    program, _ = lowered(read_nest(reduction("add", "f32"), "nest", {}), "ascend910b", split={"c": 2})
    assert (
        "no band before it clears"
        in broken_rules(corrupted(program, lambda band: None if band.role else band))["joins"]
    )


def test_the_checker_wants_every_part_joined():
    kernel = read_nest(reduction("mul", "f32"), "nest", {})
    two, three = (lowered(kernel, "ascend910b", split={"c": parts})[0] for parts in (2, 3))
    assert "no band after it joins" in broken_rules(corrupted(three, lambda band: None if band.role else band))["joins"]
    assert (
        "in 3 parts" in broken_rules(corrupted(three, lambda band: two.nest.bands[1] if band.role else band))["joins"]
    )


def test_the_checker_wants_no_lock():
    sizes = {"H": 16, "P": 256, "DK": 32, "DV": 32}
    program, plan = lowered("decode", "ascend950", sizes=sizes, split={"j": 2})
    verified("decode", "ascend950", budget=0, sizes=sizes, split={"j": 2}, fix={"j": 16})

    def locked(copy):
        if not copy.partial:
            return {}
        tensor, reduction = copy.partial
        write = structs.replace(copy.write, tensor=tensor, subscripts=copy.write.subscripts[1:])
        return {"partial": None, "combine": reduction, "write": write}

    assert "join" in roles(plan)
    assert "lock" in broken_rules(corrupted(program, nodes(Copy, locked)))["joins"]


@pytest.mark.parametrize("target", ["ascend910", "ascend910b"])
def test_a_stored_plan_is_checked_with_its_small_band(cli, write, target):
    kernel = write(reduction("add", "i32"), "f.nest")
    stored = json.loads(cli("tile", kernel, "-t", target, "--split", "c=3").out)
    assert cli("verify", kernel, "--plan", write(json.dumps(stored)), "--scheduled").status == 0
    small = stored["bands"][-1].get("clearing", stored["bands"])[-1]
    small["buffers"][0]["offset"] = 1 << 20
    broken = cli("verify", kernel, "--plan", write(json.dumps(stored)))
    assert broken.status == 1 and "capacity" in broken.err


def test_edited_parts_get_a_join_of_their_own(cli, write):
    kernel = write(reduction("mul", "f32"), "f.nest")
    stored = json.loads(cli("tile", kernel, "--split", "c=2", "--fix", "c=8").out)
    stored["bands"][0] |= {"split": stored["bands"][0]["split"] | {"c": 5}, "cores": 48}
    assert cli("verify", kernel, "--plan", write(json.dumps(stored))).status == 0


def test_pins_and_reports_number_only_the_kernels_own_bands(cli, write):
    report = cli("explain", write(reduction("add", "f32"), "f.nest"), "--split", "0.c=2").out
    assert report.index("Clearing for band 0: S0_clear") < report.index("Band 0: S0 S1")
