"""On the 910 and 310P a store writes whole 32 B blocks, so no two cores may share one."""

import itertools
import os
import random

import numpy as np
import pytest
from msgspec import structs

from autotile import Infeasible, tile, tiling_function
from autotile.api.planning import planning
from autotile.check.execution import execute
from autotile.check.verification import check_rules, verify
from autotile.frontends.nest.reader import read_nest
from autotile.options.keywords import space_of
from autotile.pipeline import lower
from autotile.search.plans import best_plans
from autotile.targets.reader import load_target
from tests.checks import lowered, replay, simulate, verified
from tests.interpreter import run_python

CASES = int(os.environ.get("AUTOTILE_FUZZ", 60))
SUMS = {"R": 64, "C": 4096}


@pytest.mark.parametrize("target", ["ascend910", "ascend310p", "ascend310"])
def test_each_core_stores_a_block_of_sums(target):
    band = verified("reduce_sum", target, sizes=SUMS)[1].bands[0]
    assert band.tiles["r"][0] * 4 >= 32 and band.cores > 1


def test_a_chip_with_padded_copies_deals_single_rows():
    assert verified("reduce_sum", "ascend910b", sizes=SUMS)[1].bands[0].tiles["r"][0] < 8


def test_short_pinned_tiles_go_to_a_core_in_runs():
    band = verified("reduce_sum", "ascend910", sizes=SUMS, fix={"r": 2}, split="none")[1].bands[0]
    assert band.tiles["r"] == [2] and 1 < band.split["r"] <= 8


def test_pins_that_leave_no_way_are_refused_by_the_rule():
    with pytest.raises(Infeasible, match="whole blocks"):
        lowered("reduce_sum", "ascend910", sizes=SUMS, fix={"r": 2}, split={"r": 32, "c": 1})


def test_the_checker_names_the_rule_and_the_simulator_loses_results():
    good, plan = lowered("reduce_sum", "ascend910", sizes=SUMS, split="none")
    (band,) = plan.bands
    edited = structs.replace(band, tiles=band.tiles | {"r": [2]}, split={"r": 32}, cores=32)
    rebuilt, plan = replay(good.source, good.target, structs.replace(plan, bands=[edited]))
    program = lower(rebuilt, plan)
    failed = {check.name: check.faults[0] for check in verify(program, plan) if check.faults}
    assert failed.keys() == {"whole blocks", "results"} and "elements [0, 2) of Y" in failed["whole blocks"]
    assert np.isnan(execute(program, {"X": np.ones((64, 4096), np.float16)})["Y"]).any()


def test_the_last_core_may_overwrite_the_padding():
    """17 results end one element into the tensor's third block."""
    band = verified("reduce_sum", "ascend910", sizes={"R": 17, "C": 4096}, fix={"r": 8}, split={"r": 3})[1].bands[0]
    assert band.cores >= 3


def random_stores(rng):
    """A nest of distinct writes, and the shapes of its tensors."""
    rows, columns = rng.choice([1, 3, 9, 20]), rng.choice([1, 2, 3, 7, 9, 17, 33])
    subscripts = [
        (["i, j"], (rows, columns)),
        (["j, i"], (columns, rows)),
        (["i, j + 2"], (rows, columns + 5)),
        (["i, 2 * j"], (rows, 2 * columns)),
        (["i, 2 * j", "i, 2 * j + 1"], (rows, 2 * columns)),
        (["i, j", f"i, j + {columns + 17}"], (rows, 2 * columns + 17)),
        (["i, j", f"i + {rows}, j"], (2 * rows, columns)),
        (["i, 2 * j", "i + 1, 2 * j + 1"], (rows + 1, 2 * columns)),
        ([f"i, {columns - 1} - j"], (rows, columns)),
        ([f"i * {columns} + j"], (rows * columns,)),
        ([f"i * {columns + 1} + j"], (rows * (columns + 1),)),
        ([f"i + j * {rows}"], (rows * columns,)),
        (["i + j, j"], (rows + columns, columns)),
        (["i, j // 4, j % 4"], (rows, columns // 4 + 1, 4)),
        (["i, j % 4, j // 4"], (rows, 4, columns // 4 + 1)),
        (["i, j, 1"], (rows, columns, 3)),
        (["P[i], j"], (rows, columns)),
        (["j, P[i]"], (columns, rows)),
    ]
    writes, shape = rng.choice(subscripts)
    inner = rng.choice([f"{columns}"] * 5 + [f"min(i + 1, {columns})", "ragged(L[i])"])
    test = rng.choice(["True"] * 5 + ["X[i, j] > 1", "(i + j) % 2 == 0"])
    dtype = rng.choice(["i32", "i32", "i16", "i8"])
    lines = [f"def f(X: {dtype}[{rows}, {columns}], P: i32[{rows}], L: i32[{rows}], Y: {dtype}{list(shape)}):"]
    lines += [f" for i in range({rows}):", f"  for j in range({inner}):"]
    lines += [
        f"   Y[{write}] = X[i, j]" if test == "True" else f"   if {test}: Y[{write}] = X[i, j]" for write in writes
    ]
    values = np.random.default_rng(rng.randrange(1 << 30))
    arrays = {"X": values.integers(0, 6, (rows, columns)), "Y": values.integers(10, 99, shape)}
    return "\n".join(lines) + "\n", arrays | {"P": values.permutation(rows), "L": values.integers(0, columns + 1, rows)}


def test_random_stores_under_random_tiles_agree_with_python():
    several = 0
    for seed in range(CASES):
        rng = random.Random(seed)
        text, arrays = random_stores(rng)
        fix = {loop: rng.choice([1, 2, 3, 4, 8, 16]) for loop in "ij" if rng.random() < 0.8}
        try:
            plan, found = simulate(read_nest(text, "nest", {}), arrays, "ascend910", fix=fix)
        except Infeasible as error:
            assert "whole blocks" not in str(error), (seed, text)
            continue
        run_python(text, arrays)
        assert np.array_equal(found["Y"], arrays["Y"]), (seed, text)
        several += any(band.cores > 1 for band in plan.bands)
    assert several >= CASES // 3


@pytest.mark.parametrize(("rows", "columns"), [(7, 3), (5, 9), (3, 17), (20, 1)])
def test_the_checker_agrees_with_brute_force(rows, columns):
    """Over all tiles of a copy, dealt one to a core."""
    text = f"def f(X: f32[{rows}, {columns}], Y: f32[{rows}, {columns}]):\n for i in range({rows}):\n"
    source = read_nest(text + f"  for j in range({columns}):\n   Y[i, j] = X[i, j]\n", "nest", {})
    target, verdicts = load_target("ascend910"), set()
    whole = best_plans(
        planning(source, target, None, space_of(fix={"i": rows, "j": columns}, dense=False), "cycles", "auto", 1), 1
    )[0]
    for height, width in itertools.product((1, 2, 3, rows), (1, 4, 8, columns)):
        counts = {"i": -(-rows // height), "j": -(-columns // width)}
        if counts["i"] * counts["j"] > 32:
            continue
        owners = [(i // height, j // width) for i in range(rows) for j in range(columns)]
        owners += owners[-1:] * (-len(owners) % 8)
        safe = all(len(list(run)) >= 8 for _, run in itertools.groupby(owners))
        edited = structs.replace(whole.bands[0], tiles={"i": [height], "j": [width]}, split=counts, cores=32)
        rebuilt, plan = replay(source, target, structs.replace(whole, bands=[edited]))
        failed = {check.name for check in verify(lower(rebuilt, plan), plan) if check.faults}
        assert (
            ("whole blocks" not in failed)
            == safe
            == (not any(rebuilt.bands[0].model.broken(rebuilt.solutions[0].point)))
        )
        verdicts.add(safe)
    assert verdicts == {True, False}


@pytest.mark.parametrize("target", ["ascend910", "ascend310p"])
def test_a_tiling_function_keeps_whole_blocks_and_room_for_parts(target, write):
    source = """
R, C = 8, 65536
def amax(X: f32[R, C], Y: f32[R]):
    for r in range(R):
        Y[r] = -inf
        for c in range(C):
            Y[r] = max(Y[r], X[r, c])
"""
    function = tiling_function(write(source), target, sizes={"R": range(1, 65)})
    joined = 0
    for rows in (1, 3, 9, 17, 64):
        planning, plan = function.planned(R=rows)
        program = lower(planning, plan)
        assert [check.faults for check in check_rules(program) if check.faults] == []
        for parts in (band.extents["part"] for band in plan.bands if band.role == "join"):
            joined += 1
            assert function(R=rows).workspace_bytes >= parts * rows * 4
    assert joined or target == "ascend310p"


def test_the_greedy_baseline_keeps_its_tiles_and_its_cores(write):
    nest = write("""
    def f(X: f32[1666, 1665, 3], Y: f32[1666, 3]):
        for r in range(1666):
            for c in range(3):
                Y[r, c] = 0
                for k in range(1665):
                    Y[r, c] += X[r, k, c]
    """)
    greedy, best = (tile(nest, "ascend910", solver=solver) for solver in ("greedy", "auto"))
    assert greedy.bands[0].cores > 16 and best.cycles <= greedy.cycles < 3 * best.cycles


def test_a_statement_that_a_recurrence_spreads_over_a_loop_that_it_lacks(write):
    nest = write("""
    def f(B: f16[16, 9], U: f16[16], V: f16[16], Y: f16[16, 9, 16]):
        for n in range(9):
            U[n] = V[n]
            for k in range(16):
                for b in range(16):
                    Y[k, n, b] = B[k, n] + U[k]
    """)
    verified(nest, "ascend910")
