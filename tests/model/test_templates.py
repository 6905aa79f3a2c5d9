"""A model that was built for other sizes is the one that the program itself gives."""

import random

import pytest

import autotile
from autotile.frontends.source import load_kernel
from autotile.ir.space import Space
from autotile.model import model as models
from autotile.model import templates
from autotile.model.algebra import Terms, Values
from autotile.model.cost import lanes
from autotile.model.limits import limits
from autotile.model.measures import measures
from autotile.recent import Recent
from autotile.search.parts import Parts
from autotile.search.stagings import analyse
from autotile.targets.reader import load_target

RANGED = {
    "matmul": "MNK",
    "softmax": "RC",
    "reduce_sum": "RC",
    "conv2d": "NHW",
    "stencil": "HW",
    "grouped": "MN",
    "flash_attention": "S",
    "causal_attention": "S",
}
# On both sides of what the model minds: one element, a block, the grid, the longest pitch and the cache.
LENGTHS = [3, 16, 100, 256, 1000, 4096, 70_000]


def models_of(name, sizes, chip):
    plain = Parts(analyse(load_kernel(name, sizes), chip), chip, space := Space().with_defaults(), "cycles")
    parts = (grouping[band] for grouping in (plain, plain.mixing()) for band in grouping.bands)
    return [model for part in parts for model in part.models(space, 0)[::3]]


def some_point(model, draw):
    """Any that keeps the pins. It need not fit."""
    count, settled = len(model.loops), model.terms.settled
    point = [
        sorted((draw.randint(1, loop.extent) for _ in pins), reverse=True)
        for loop, pins in zip(model.loops, model.structure.tiles, strict=True)
    ]
    point += [[draw.randint(1, 3)] for _ in range(count + len(model.copies.most))]
    return tuple(settled.get(variable, tuple(values)) for variable, values in enumerate(point))


def at(point, terms, cost, rules):
    values = Values(terms, point)
    polys = [poly for lane in (*cost.lanes, cost.common) for poly in (lane.per_wave, lane.fixed, *lane.conditions)]
    used = [(rule.name, rule.bound, value) for rule in rules if (value := rule.poly.exact(values))]
    return [poly.exact(values) for poly in (*polys, cost.jobs)], used


@pytest.mark.parametrize("target", ["ascend910b", "ascend910"])
@pytest.mark.parametrize("name", RANGED)
def test_a_model_from_an_outline_has_the_values_of_the_programs_own(name, target):
    draw, chip = random.Random(name), load_target(target)
    for _ in range(5):
        for model in models_of(name, {size: draw.choice(LENGTHS) for size in RANGED[name]}, chip):
            given = model.program, measures(model.program, model.target, model.cores, terms := Terms()), model.target
            point = some_point(model, draw)
            expected = at(point, terms, lanes(*given, terms), limits(*given, terms))
            assert at(point, model.terms, model.cost, model.limits) == expected


@pytest.fixture
def built(monkeypatch):
    """The outlines whose cost is built, with an empty cache."""
    monkeypatch.setattr(templates, "_RECENT", Recent(templates._RECENT.most, templates._RECENT.weight))
    programs = []
    monkeypatch.setattr(models, "lanes", lambda *given: programs.append(given[0]) or lanes(*given))
    return programs


@pytest.mark.parametrize(("name", "size"), [("matmul", "M"), ("flash_attention", "H"), ("grouped", "M")])
def test_other_sizes_and_cores_build_no_cost_again(name, size, built):
    for length in (4000, 4100):
        autotile.tile(name, sizes={size: length})
    first = len(built)
    autotile.tile(name, sizes={size: 4050})
    autotile.tile(name, sizes={size: 4075}, cores=19)
    assert len(built) == first > 0


def test_a_target_that_differs_in_one_figure_has_a_model_of_its_own(built):
    slower = {"base": "ascend910b", "overlap_loss": 0.5}
    alone = autotile.tile("matmul", slower)
    usual = autotile.tile("matmul")
    assert autotile.tile("matmul", slower) == alone
    assert usual.cycles < alone.cycles


def test_a_target_may_have_any_text():
    odd = {"base": "ascend910b", "description": "\udce9"}  # as in the name of a file that is not UTF-8
    assert autotile.tile("softmax", odd).cycles == autotile.tile("softmax").cycles


@pytest.mark.parametrize(("tile", "joins"), [(256, False), (64, True)])
def test_a_lane_says_that_parts_are_joined_only_where_they_are(tile, joins):
    text = autotile.explain("reduce_sum", sizes={"C": 256}, order=["c", "r"], fix={"c": tile})
    assert ("joining the parts" in text) == joins
