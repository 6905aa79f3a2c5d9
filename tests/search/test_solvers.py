"""SCIP against the exhaustive search, and both against brute force in exact arithmetic."""

import itertools
import json
import math
import os
import subprocess
import sys

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import autotile
from autotile.api.planning import planning
from autotile.options.keywords import space_of
from autotile.search import ilp as scip
from autotile.search import solvers as search
from tests.checks import check
from tests.composites import matmul
from tests.planned_share import Tally

tally = Tally()
CUBE_KERNELS = {
    "matmul": "MNK",
    "matmul_cast": "MNK",
    "matmul_int8": "MNK",
    "matmul_bias_gelu": "MNK",
    "batch_matmul_cast": "BMNK",
}
VECTOR_KERNELS = {
    "load_cast_store": ("S0", "S1", "S2"),
    "softmax": "RC",
    "layer_norm": "TD",
    "reduce_sum": "RC",
    "transpose": "MN",
    "stencil": "HW",
    "swiglu": "TD",
    "max_pool": "NHWC",
}


@st.composite
def problems(draw, kernels, most):
    name = draw(st.sampled_from(sorted(kernels)))
    scale = most if len(kernels[name]) < 4 else math.isqrt(most) * 3
    sizes = {size: draw(st.integers(3, 8 if size == "B" else scale)) for size in kernels[name]}
    base = draw(st.sampled_from(["ascend910b", "ascend910", "ascend310p", "scratchpad"]))
    lines, reserved = [f'base = "{base}"', f"vector.cores = {draw(st.integers(1, 50))}"], {}
    if base != "scratchpad":
        lines += [f"cube.cores = {draw(st.integers(1, 33))}", f'path."DDR->L1".rate = {draw(st.integers(20, 500))}']
    for memory in ["SRAM"] if base == "scratchpad" else ["UB", "L1", "L0A", "L0B", "L0C"]:
        size = draw(st.integers(8, 200)) * 1024
        lines += [f"memory.{memory}.bytes = {size}"]
        if draw(st.integers(0, 5)) == 0:
            start = draw(st.integers(0, size - 1000))
            reserved[memory] = [[start, start + 1000]]
            lines += [f"memory.{memory}.reserved = {reserved[memory]}"]
    lines += [f"barrier = {draw(st.sampled_from([0, 100, 4000]))}"]
    options = {"sizes": sizes, "copies": draw(st.sampled_from([None, None, None, 1, 2]))}
    options["goal"] = draw(st.sampled_from(["cycles", "cycles", "traffic"]))
    if name == "matmul" and base != "scratchpad" and draw(st.booleans()):  # in blocks, so that L1 may be skipped
        row = {size: -(-value // 16) * 16 for size, value in options.pop("sizes").items()}
        name = matmul(
            row | dict.fromkeys(["transpose_a", "transpose_b", "bias"], "0") | {"batch": "1", "out_dtype": "float32"}
        )
    return name, "\n".join(lines), options, reserved


def figure(plan):
    return plan.ddr_bytes if plan.goal == "traffic" else plan.cycles


@settings(max_examples=120)
@given(st.one_of(problems(CUBE_KERNELS, 200), problems(VECTOR_KERNELS, 1000)), st.sampled_from([1, 1, 4]))
def test_the_solver_equals_the_exhaustive_search(target_file, problem, top):
    name, target, options, reserved = problem
    plans = autotile.tile(name, target_file(target), top=top, **options)
    assert plans == autotile.tile(name, target_file(target), top=top, solver="exhaustive", **options)
    assert check(plans[0], reserved).status == "optimal"
    greedy = check(autotile.tile(name, target_file(target), solver="greedy", **options), reserved)
    assert greedy.lower_bound <= figure(plans[0]) <= figure(greedy)


@settings(max_examples=40)
@given(st.one_of(problems(CUBE_KERNELS, 60), problems(VECTOR_KERNELS, 30)))
def test_scip_needs_no_presolve_to_be_right(target_file, problem):
    name, target, options, _ = problem
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "BOX_BUDGET", 0)
        plan = autotile.tile(name, target_file(target), **options)
    assert plan == autotile.tile(name, target_file(target), solver="exhaustive", **options)


@settings(max_examples=30)
@given(st.one_of(problems({"matmul_cast": "MNK", "matmul_int8": "MNK"}, 50), problems(VECTOR_KERNELS, 12)))
def test_no_point_outside_the_candidates_is_better(target_file, problem):
    """In the winning structure: every tile, number of parts and of copies, in exact arithmetic."""
    name, target, options, _ = problem
    if "scratchpad" in target and "matmul" in name:
        options["sizes"] = {size: value // 6 + 1 for size, value in options["sizes"].items()}
    pins = space_of(copies=options["copies"])
    best = planning(name, target_file(target), options["sizes"], pins, options["goal"], "auto", 1).bands[0].solutions[0]
    model, program, tiles, parts = best.model, best.model.program, [], []
    for loop, pinned in enumerate(model.structure.tiles):
        step = program.granules[loop] if program.matrix else 1
        sizes = range(step, program.whole_tile(loop) + 1, step)
        levels = itertools.product(*([pin] if pin else sizes for pin in pinned))
        tiles.append(
            [
                t
                for t in levels
                if all(b <= a if pin != 0 else b == a for a, b, pin in zip(t, t[1:], pinned[1:], strict=False))
            ]
        )
        parts.append([(count,) for count in model.structure.parts.get(loop, [1])[: model.loops[loop].extent]])
    copies = [[(1,), (most,)] for most in model.copies.most.values()]
    assume(math.prod(map(len, [*tiles, *parts, *copies])) < 12_000)
    cost = model.ddr_bytes if options["goal"] == "traffic" else model.cycles
    for point in itertools.product(*tiles, *parts, *copies):
        assert not (cost(point) < best.figure and model.place(point) is not None), point


@tally.at_least(0.7)
@settings(max_examples=60)
@given(st.one_of(problems(CUBE_KERNELS, 700), problems(VECTOR_KERNELS, 2000)), st.randoms(use_true_random=False))
def test_no_pin_gains_much_on_the_optimum(target_file, problem, rng):
    """A pin can ask for a structure that the search leaves out. None of those should be worth having."""
    name, target, options, _ = problem
    options["copies"] = None
    best = autotile.tile(name, target_file(target), **options)
    band = best.bands[0]
    loops, tensors = list(band.tiles), [tensor for tensor, flow in band.flows.items() if flow[0] == "DDR"]
    pins = [
        {"order": rng.sample(loops, len(loops))},
        {"hoist": {rng.choice(tensors): rng.randint(0, 2)}},
        {"split": {rng.choice(loops): rng.randint(1, 4)}},
        {"copies": {rng.choice(band.buffers).name: 1}},
        {"bypass": rng.choice(["none", *tensors])},
        {"in_place": False, "dense": rng.random() < 0.5},
        {"cut": rng.choice(["none", *band.statements])},
    ]
    try:
        pinned = autotile.tile(name, target_file(target), **options | rng.choice(pins))
    except autotile.Infeasible:
        return tally.refused()
    tally.planned()
    assert figure(pinned) >= figure(best) * 0.99


@pytest.mark.parametrize("first", [16, 32, 48])  # the first sample has 256
@pytest.mark.sampled
def test_rows_that_suit_the_grid_are_candidates(first):
    """For K = 900, four trips need only 240, but rows of 256 move twice as fast."""
    sizes = {"M": 2048, "N": 2048, "K": 900}
    best = autotile.tile("matmul", sizes=sizes)
    assert all(best.cycles <= autotile.tile("matmul", sizes=sizes, fix={"k": k}).cycles for k in range(first, 913, 48))


def test_plans_are_the_same_bytes_under_any_hash_seed():
    script = (
        "import autotile\n"
        "for name in 'matmul_bias_gelu matmul_int8 layer_norm conv2d max_pool'.split():\n"
        "    for target in ('ascend910', 'ascend910b'):\n"
        "        print([plan.to_json() for plan in autotile.tile(name, target, top=3)])\n"
    )
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, stdout=subprocess.PIPE
        )
        for seed in ("0", "1", "4242")
    ]
    outputs = {run.communicate()[0] for run in runs}
    assert len(outputs) == 1 and outputs.pop().count(b'"format"') == 30


def test_the_order_of_names_changes_nothing():
    forward = autotile.tile("matmul", sizes={"M": 300, "N": 700}, fix={"m": 64, "k": 128})
    assert forward.to_json() == autotile.tile("matmul", sizes={"N": 700, "M": 300}, fix={"k": 128, "m": 64}).to_json()


def test_a_spent_budget_gives_a_feasible_plan_and_a_true_bound(monkeypatch):
    best = autotile.tile("matmul_int8")
    monkeypatch.setattr(search, "BOX_BUDGET", 100)
    monkeypatch.setattr(search, "NODE_BUDGET", 1)
    plan = check(autotile.tile("matmul_int8"))
    assert plan.status == "feasible"
    assert plan.lower_bound < best.cycles <= plan.cycles


def test_top_plans_ascend_and_differ():
    plans = autotile.tile("matmul_bias_gelu", top=6)
    assert plans[0] == autotile.tile("matmul_bias_gelu")
    assert [plan.cycles for plan in plans] == sorted(plan.cycles for plan in plans)
    assert len({json.dumps([band.tiles for band in check(plan).bands]) for plan in plans}) == 6
    assert {plan.lower_bound for plan in plans} == {plans[0].cycles}


def test_a_failed_placement_is_cut_off_and_the_search_goes_on(write):
    """The bytes add up in the two free ranges, and each buffer fits one, but not all three at once."""
    nest = write("def f(X: f32[6000], Y: f32[6000], Z: f32[6000]):\n for i in range(6000):\n  Z[i] = X[i] + Y[i]\n")
    target = write('base = "scratchpad"\nmemory.SRAM = { bytes = 12100, reserved = [[6000, 6100]] }')
    assert check(autotile.tile(nest, target, in_place=False), {"SRAM": [[6000, 6100]]}).bands[0].tiles["i"] <= [750]
    with pytest.raises(autotile.Infeasible, match=r"needs 12000 B and has 12000 B .* not in ranges"):
        autotile.tile(nest, target, fix={"i": 1000}, in_place=False)


@pytest.mark.parametrize(
    ("name", "sizes", "tiles"),
    [  # AKG's own answers, from its tiling log
        ("matmul_cast", {"M": 1824, "N": 1024, "K": 30528}, {"m": [912, 912], "n": [16, 16], "k": [96, 16]}),
        ("matmul", {"M": 32, "N": 1024, "K": 1024}, {"m": [32, 32], "n": [128, 16], "k": [1024, 512]}),
    ],
)
def test_greedy_follows_akg(name, sizes, tiles):
    assert autotile.tile(name, "ascend910", sizes=sizes, solver="greedy").bands[0].tiles == tiles


@pytest.mark.parametrize("name", ["matmul", "softmax"])
def test_cycles_beyond_floating_point_stay_exact(name):
    sizes = dict.fromkeys(CUBE_KERNELS.get(name) or VECTOR_KERNELS[name], 2**40)
    assert check(autotile.tile(name, sizes=sizes)).status == "optimal"


def test_a_halo_counts_in_whether_a_row_suits_the_grid(write):
    nest = write(
        """
        def f(X: f16[256, 2002], F: f16[256, 3, 256], Y: f32[256, 2000]):
            for o in range(256):
                for w in range(2000):
                    Y[o, w] = 0
                    for r in range(3):
                        for c in range(256):
                            Y[o, w] += F[o, r, c] * X[c, w + r]
        """
    )
    assert autotile.tile(nest).cycles == min(autotile.tile(nest, fix={"w": w}).cycles for w in range(16, 1025, 16))


def test_pinning_the_best_plans_own_tiles_changes_nothing(write):
    nest = write(
        """
        def f(X: f16[1024, 256], V: f16[256, 64], O: f32[1024, 64]):
            p: f16[1024, 256]
            for i in range(1024):
                s: f32 = 0
                for j in range(256):
                    s += X[i, j]
                for j in range(256):
                    p[i, j] = X[i, j] / s
                for d in range(64):
                    O[i, d] = 0
                    for j in range(256):
                        O[i, d] += p[i, j] * V[j, d]
        """
    )
    for mixed, band in ((False, 1), (None, 0)):
        best = autotile.tile(nest, mixed=mixed)
        assert autotile.tile(nest, mixed=mixed, fix={f"{band}.i": best.bands[band].tiles["i"]}) == best


def test_a_failure_of_the_lp_falls_back_on_enumeration(monkeypatch):
    class Failing(scip.Model):
        def optimize(self):
            raise Exception("SCIP: error in LP solver!")

    sizes = dict.fromkeys("MNK", 200)
    best = autotile.tile("matmul_int8", sizes=sizes)
    monkeypatch.setattr(search, "BOX_BUDGET", 0)
    monkeypatch.setattr(scip, "Model", Failing)
    assert autotile.tile("matmul_int8", sizes=sizes) == best
