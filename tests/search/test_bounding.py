"""What is known of a structure before it is built, and what one search leaves for the next, change no answer."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import autotile
from autotile.api.planning import stored_plan
from autotile.frontends.source import load_kernel
from autotile.ir.pins import Pins
from autotile.ir.space import Space
from autotile.recent import Recent
from autotile.search import candidates
from autotile.search.bounding import cycles_floor
from autotile.search.parts import Parts
from autotile.search.planner import plan_kernel
from autotile.search.plans import best_plans
from autotile.search.reuse import reusing
from autotile.search.solvers import search
from autotile.search.stagings import analyse
from autotile.targets.reader import load_target

CASES = {
    "matmul": {"M": 200, "N": 72, "K": 9000},
    "matmul_bias_gelu": {"M": 48, "N": 100, "K": 64},
    "conv2d": {"N": 2, "H": 6, "W": 9, "C": 16},
    "layer_norm": {"D": 1000},
    "max_pool": {"H": 12, "W": 12},
    "transpose": {},
    "w4a8": {"M": 20, "N": 64, "K": 256},
}


@pytest.mark.parametrize("target", ["ascend910b", "ascend910"])
@pytest.mark.parametrize("name", CASES)
def test_no_point_of_a_structure_beats_its_floor(name, target):
    chip = load_target(target)
    plain = Parts(analyse(load_kernel(name, CASES[name]), chip), chip, Space(), "cycles")
    shares = [
        cycles_floor(model) / found.solutions[0].cycles
        for parts in (plain, plain.mixing())
        for band in parts.bands
        for model in parts[band].models(Space(), 0)
        if (found := search([model], "exhaustive")).solutions
    ]
    assert 0 < max(shares) <= 1


def test_searches_that_share_an_analysis_give_the_plans_that_they_give_alone():
    kernel, chip = load_kernel("matmul_bias_gelu", {"M": 512}), load_target(None)
    spaces = [Space(pins) for pins in (Pins(), Pins(cores=3), Pins(copies={"*": 1}), Pins(mixed=False), Pins())]

    def plannings(_=None):
        return [plan_kernel(kernel, chip, space, "auto") for space in spaces]

    alone = plannings()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(reusing()(plannings), range(2))
    for shared in (first, second):
        assert [best_plans(each, 1) for each in shared] == [best_plans(each, 1) for each in alone]
        assert shared[0].bands[0].model.cost is shared[-1].bands[0].model.cost
    assert first[0].analysis is not second[0].analysis
    assert alone[0].analysis is not alone[-1].analysis


def test_a_cache_drops_what_was_used_longest_ago_once_it_is_full():
    cache, made = Recent(5, len), []

    def get(key):
        return cache.get(key, lambda: made.append(key) or key.upper())

    keys = ["aa", "bb", "aa", "cc", "aa", "bb", "too long", "too long", "aa"]
    assert [get(key) for key in keys] == [key.upper() for key in keys]
    assert made == ["aa", "bb", "cc", "bb", "too long", "too long"]


@pytest.mark.parametrize("room", [1500, 1 << 16])
def test_candidates_kept_from_other_sizes_and_threads_change_no_plan(room, monkeypatch):
    calls = [("matmul", {"M": m, "K": k}) for m, k in itertools.product((24, 700), (64, 9000))]
    calls += [(name, {"R": r, "C": 1000}) for name in ("softmax", "reduce_sum") for r in (3, 700)]
    calls += [("conv2d", CASES["conv2d"] | {"N": n}) for n in (1, 2)]
    made, arranged = [], candidates._of_loops
    monkeypatch.setattr(candidates, "_of_loops", lambda *given: made.append(given) or arranged(*given))

    def planned(call):
        return autotile.tile(call[0], sizes=call[1])

    monkeypatch.setattr(candidates, "_MADE", Recent(0, len))
    alone, afresh = list(map(planned, calls)), len(made)
    monkeypatch.setattr(candidates, "_MADE", cache := Recent(room, candidates._MADE.weight))
    order = random.Random(room).sample(range(len(calls)), len(calls))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(planned, (calls[n] for n in order))) == [alone[n] for n in order]
    assert 0 <= cache.room < room
    assert room < 1 << 16 or len(made) - afresh < afresh


TWICE = """
def twice(X: f16[600, 600], Y: f16[600, 600], Z: f16[600, 600]):
    for i in range(600):
        for j in range(600):
            Y[i, j] = X[599 - j, i]
    for i in range(600):
        for j in range(600):
            Z[i, j] = Y[599 - j, i]
"""


@pytest.mark.parametrize("barrier", [0, 700, 1000.4])
def test_a_band_that_waits_costs_a_barrier_more_than_its_like_that_does_not(barrier):
    chip = {"base": "ascend910b", "barrier": barrier}
    plan = autotile.tile(TWICE, chip, cut=["S1"])
    first, second = plan.bands
    assert first.tiles == second.tiles and second.cycles == first.cycles + round(barrier)
    assert stored_plan(TWICE, chip, None, plan).plans[0].cycles == plan.cycles == plan.lower_bound
