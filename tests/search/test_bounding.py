"""What is known of a structure before it is built, and what one search leaves for the next, change no answer."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import autotile
from autotile.frontends.source import load_kernel
from autotile.ir import emptiness
from autotile.ir.pins import Pins
from autotile.ir.space import Space
from autotile.model import templates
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

# Whether it has a dependence depends on its sizes.
HALVES = """
def halves(X: f32[N + FROM, 64]):
    for i in range(N):
        for j in range(64):
            X[i + FROM, j] = X[i, j] * 2
"""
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


CACHES = [(candidates, "_MADE"), (templates, "_RECENT"), (emptiness, "_AT_SOME"), (emptiness, "_AT_ALL")]


@pytest.mark.parametrize("share", [1 / 40, 1])
def test_what_is_kept_from_other_sizes_and_threads_changes_no_plan(share, monkeypatch):
    calls = [("matmul", {"M": m, "K": k}) for m, k in itertools.product((24, 700), (64, 9000))]
    calls += [(name, {"R": r, "C": 1000}) for name in ("softmax", "reduce_sum") for r in (3, 700)]
    calls += [("conv2d", CASES["conv2d"] | {"N": n}) for n in (1, 2)]
    calls += [(HALVES, {"N": n, "FROM": n + gap}) for n, gap in itertools.product((40, 300, 900), (-1, 0, 9))]
    made, arranged = [], candidates._of_loops
    monkeypatch.setattr(candidates, "_of_loops", lambda *given: made.append(given) or arranged(*given))
    usual = [getattr(*place) for place in CACHES]

    def planned(call):
        return autotile.tile(call[0], sizes=call[1])

    def emptied(share):
        caches = [Recent(int(cache.most * share), cache.weight) for cache in usual]
        for place, cache in zip(CACHES, caches, strict=True):
            monkeypatch.setattr(*place, cache)
        return caches

    emptied(0)
    alone, afresh = list(map(planned, calls)), len(made)
    caches = emptied(share)
    order = random.Random(share).sample(range(len(calls)), len(calls))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(planned, (calls[n] for n in order))) == [alone[n] for n in order]
    assert all(0 <= cache.room < cache.most for cache in caches)
    assert share < 1 or len(made) - afresh < afresh
