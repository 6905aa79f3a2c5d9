"""`--solver scip` against the other solvers."""

import pytest

import autotile
from autotile.api.planning import planning
from autotile.options.keywords import space_of
from autotile.search import solvers
from tests.random_nests import random_nest

SHIPPED = ["softmax", "layer_norm", "reduce_sum", "transpose", "swiglu_quant"]
SHIPPED += ["matmul", "matmul_int8", "w4a8", "decode", "conv2d"]


@pytest.mark.sampled
@pytest.mark.parametrize("goal", ["cycles", "traffic"])
@pytest.mark.parametrize("name", SHIPPED)
def test_scip_gives_the_plan_of_auto(name, goal):
    assert autotile.tile(name, goal=goal, solver="scip") == autotile.tile(name, goal=goal)


@pytest.mark.parametrize("target", ["ascend910", "scratchpad"])
@pytest.mark.parametrize("options", [{"top": 3}, {"goal": "traffic"}, {"fix": {"m": 32}}, {"split": {"k": 2}}])
def test_scip_gives_the_plans_of_the_exhaustive_search(target, options):
    options = options | {"sizes": {"M": 70, "N": 90, "K": 200}}
    expected = autotile.tile("matmul", target, solver="exhaustive", **options)
    assert autotile.tile("matmul", target, solver="scip", **options) == expected


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(24))
def test_scip_agrees_on_random_nests(seed):
    nest, target = random_nest(seed)[0], ["ascend910b", "scratchpad"][seed // 4 % 2]
    assert autotile.tile(nest, target, solver="scip") == autotile.tile(nest, target, solver="exhaustive")


@pytest.mark.parametrize("name", ["softmax", "matmul"])
def test_only_scip_closes_the_proof_in_scip(name, monkeypatch):
    def nodes(solver):
        result = planning(name, None, {}, space_of(), "cycles", solver, 1)
        assert result.lower_bound == result.figure
        return sum(band.nodes for band in result.bands)

    assert nodes("auto") == 0 < nodes("scip")
    monkeypatch.setattr(solvers, "BOX_BUDGET", 0)  # so that branch and bound can prove nothing
    assert nodes("scip") > 0


def test_branch_and_bound_takes_over_when_the_nodes_are_spent(monkeypatch):
    monkeypatch.setattr(solvers, "NODE_BUDGET", 1)
    assert autotile.tile("matmul", solver="scip") == autotile.tile("matmul")
