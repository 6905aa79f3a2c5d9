"""What is known of a structure before it is built, and what one search leaves for the next, change no answer."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from autotile.frontends.source import load_kernel
from autotile.ir.pins import Pins
from autotile.ir.space import Space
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
