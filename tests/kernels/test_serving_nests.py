"""Ragged, mixed and online nests under random sizes, targets, pins and contents, against Python running their text."""

import os
import random

import numpy as np
import pytest

import autotile
from autotile.api.planning import stored_plan
from autotile.check.execution import execute
from autotile.frontends.source import load_kernel
from autotile.pipeline import lower
from tests.checks import verified
from tests.indexed_nests import INDEXED
from tests.interpreter import run_python
from tests.serving_nests import NESTS, contents

EVERY = NESTS | INDEXED
ROUNDS = max(int(os.environ.get("AUTOTILE_FUZZ", "0")) // 100, 4 if os.environ.get("AUTOTILE_ALL") else 1)
TARGETS = ["ascend910b", "ascend950", "ascend910b", "ascend910", "scratchpad"]


def random_pins(draw, loops):
    pins = {"fix": {name: draw.choice([16, 32, 32]) for name in loops if name in "mnkj" and draw.random() < 0.7}}
    extras = [
        {"mixed": True},
        {"mixed": True},
        {"cut": "none"},
        {"split": {draw.choice(loops): 2}},
        {"order": draw.sample(loops, len(loops))},
        {"copies": draw.choice([1, 2, 3])},
        {"cores": draw.choice([1, 2, 3])},
        {"hoist": 1},
        {"goal": "traffic"},
        {"fix": pins["fix"] | {"m": 32, "m@UB": 16}},
    ]
    for extra in draw.sample(extras, draw.randrange(4)):
        pins |= extra
    return pins


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("name", EVERY)
@pytest.mark.sampled
def test_results_equal_pythons(name, seed, write):
    draw, path = random.Random(f"{name} {seed}"), write(EVERY[name])
    sizes = {"G": draw.randint(1, 3), "M": draw.randint(33, 70), "N": draw.randint(17, 36), "K": draw.randint(16, 36)}
    sizes["M"] = 1 if seed % 4 == 3 and "M - 16" not in EVERY[name] else sizes["M"]
    kernel = load_kernel(path, sizes)
    arrays = contents(kernel, np.random.default_rng(draw.randrange(1000)))
    # With no barrier, even these small products are staged for the cube.
    target = write(f'base = "{draw.choice(TARGETS)}"\nbarrier = 0', "chip.toml")
    loops = sorted({loop for statement in kernel.statements for loop in statement.loops})
    for pins in [*(random_pins(draw, loops) for _ in range(6)), {}]:
        try:
            program, plan = verified(path, target, sizes=sizes, inputs=draw.choice([None, arrays]), **pins)
            break
        except autotile.Error:
            assert pins

    expected = {name: array.astype(object) for name, array in arrays.items()}
    run_python(EVERY[name].replace("3, 32, 32, 32", ", ".join(map(str, sizes.values()))), expected)
    for name, found in execute(program, arrays).items():
        np.testing.assert_allclose(found, expected[name].astype(float), rtol=3e-3, atol=3e-3, err_msg=f"{name} {pins}")

    planned, (again,), _ = stored_plan(path, target, None, plan)
    assert (again.bands, again.ddr_bytes, again.workspace_bytes) == (plan.bands, plan.ddr_bytes, plan.workspace_bytes)
    assert [band.buffers for band in lower(planned, again).nest.bands] == [band.buffers for band in program.nest.bands]
