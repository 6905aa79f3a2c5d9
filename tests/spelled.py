"""Writes nests briefly, and holds their plans to Python."""

import numpy as np

import autotile
from autotile import pipeline
from autotile.check.execution import execute
from autotile.check.verification import verify
from autotile.frontends.source import given_promises, load_kernel, promised
from autotile.options.keywords import space_of
from autotile.program.respelling import RESPELLINGS
from autotile.search.planner import plan_kernel
from autotile.search.plans import best_plans
from autotile.search.stagings import EAGER, analyse
from tests.interpreter import run_python


def contents(kernel, seed=0):
    random = np.random.default_rng(seed)
    tensors = {name: tensor for name, tensor in kernel.tensors.items() if tensor.role != "temporary"}
    numbers = {name: random.integers(0, 9, tensor.shape) for name, tensor in tensors.items()}
    return {name: x.astype("i4") if tensors[name].dtype.name == "i32" else x / 8 - 0.5 for name, x in numbers.items()}


def run_respelled(text, target, arrays, finite=None, **pins):
    """The plan of the kernel after every rewrite that applies, whatever it costs, verified; and what it computes."""
    kernel, chip = load_kernel(promised(text, given_promises(None, finite)), {}), autotile.load_target(target)
    analysis = analyse(kernel, chip, EAGER.union(RESPELLINGS))
    planning = plan_kernel(kernel, chip, space_of(**pins), "auto", analysis=analysis)
    plan = best_plans(planning, 1)[0]
    lowered = pipeline.lower(planning, plan)
    assert [check for check in verify(lowered, plan) if check.faults] == []
    return plan, execute(lowered, {name: array.copy() for name, array in arrays.items()})


def assert_agrees_with_python_when_respelled(text, target, arrays=None, **options):
    expected = arrays or contents(load_kernel(text, {}))
    plan, found = run_respelled(text, target, expected, **options)
    with np.errstate(all="ignore"):
        run_python(text, expected)
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], rtol=5e-3, atol=5e-3)
    return plan
