"""Every decision beyond the tiles: pinned and chosen, checked, run, and read back from the plan."""

import contextlib
import random

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from autotile import Infeasible, InputError
from autotile.check.verification import check_rules
from autotile.frontends.nest.reader import read_nest
from autotile.pipeline import lower
from tests.checks import replay, simulate, verified
from tests.planned_share import Tally
from tests.polyhedral.test_legality import CASES, TARGETS, agrees, inputs
from tests.random_nests import random_nest

tally = Tally()


def random_pins(rng, loops, tensors, tiles):
    options = {
        "fix": lambda: {loop: tiles(loop) for loop in loops if rng.random() < 0.6},
        "order": lambda: rng.sample(loops, len(loops)),
        "hoist": lambda: rng.choice([rng.randint(0, 3), {rng.choice(tensors): rng.randint(1, 4)}]),
        "split": lambda: {rng.choice(loops): rng.randint(1, 3)},
        "copies": lambda: rng.randint(1, 3),
        "transpose": lambda: rng.choice(tensors),
        "divide": lambda: rng.choice(loops),
        "goal": lambda: "traffic",
        "in_place": lambda: False,
    }
    often = {"fix": 0.8, "hoist": 0.5, "split": 0.4, "order": 0.4}
    return {name: draw() for name, draw in options.items() if rng.random() < often.get(name, 0.15)}


def loosened(rng, pins):
    """Drops one more of the pins at each turn, but never the last. Few cases plan under all that are drawn."""
    yield
    for name in rng.sample(sorted(pins), len(pins))[:-1]:
        del pins[name]
        yield


def reads_back(program, plan, source):
    planning, again = replay(source, program.target, plan)
    assert [(b.tiles, b.split, b.buffers) for b in again.bands] == [(b.tiles, b.split, b.buffers) for b in plan.bands]
    assert again.ddr_bytes == plan.ddr_bytes
    assert not any(check.faults for check in check_rules(lower(planning, again)))


@tally.at_least(0.4)
@settings(max_examples=CASES // 2)
@given(st.integers(0, 10**6), TARGETS)
def test_random_nest_under_random_pins(target_file, seed, target):
    text, arrays = random_nest(seed)
    rng = random.Random(seed)
    levels = 1 if "ascend" in target else rng.choice([1, 2, 3])
    pins = random_pins(
        rng,
        [loop for loop in "ijk" if f"for {loop} " in text] or ["i"],
        list("ABCUV"),
        lambda _: sorted((rng.randint(1, 5) for _ in range(rng.randint(1, levels))), reverse=True),
    )
    for _ in loosened(rng, pins):
        try:
            agrees(text, arrays, target_file(target), **pins)
            break
        except Infeasible:
            pass
        except InputError as error:
            assert any(cause in str(error) for cause in ("unknown loop", "must divide", "the levels are")), error
    else:
        return tally.refused()
    tally.planned()
    source = read_nest(text, "nest", {})
    reads_back(*verified(source, target_file(target), budget=0, **pins), source)


PRODUCT = """
def f(A: i8[3, 191, 191], B: i8[3, 91, 91], V: i32[70], C: i32[3, 70, 72]):
    for b in range({}):
        for m in range({}):
            for n in range({}):
                {}
                for k in range({}):
                    {} += {} * {}
                {}"""


@tally.at_least(0.4)
@settings(max_examples=CASES // 2)
@example(1304, "ascend910")
@example(1158, "ascend910")
@given(st.integers(0, 10**6), st.sampled_from(["ascend910", "ascend910b", "scratchpad"]))
def test_random_product_under_random_pins(target_file, seed, base):
    rng = random.Random(seed)
    cube = base != "scratchpad"
    sizes = b, m, n, k = rng.randint(1, 3), *(rng.randint(1, most if cube else 9) for most in (70, 70, 90))
    left = rng.choice(["A[b, m, k]", "A[b, k, m]", "A[0, m, k + 1]", "A[b, 2 * m, k]", "A[b, m + k, 3]"])
    right = rng.choice(["B[b, k, n]", "B[0, n, k]", "B[b // 2, k, n]", "B[0, k, n]"])
    result = rng.choice(["s", "s * 2 + V[n]", "max(s, 3) + C[b, m, n]", "", "+"])
    start, total, end = ("s: i32 = 0", "s", f"C[b, m, n] = {result}")
    if result in ("", "+"):
        start, total, end = "C[b, m, n] = 0" * (not result), "C[b, m, n]", ""
    text = PRODUCT.format(b, m, n, start, k, total, left, right, end)
    arrays = {name: array.astype(int) for name, array in inputs(text).items()}
    grid = dict(zip("bmnk", np.ix_(*map(np.arange, sizes)), strict=True)) | arrays
    grid["s"] = np.broadcast_to(eval(f"{left} * {right}", grid), sizes).sum(3, keepdims=True)
    expected = arrays["C"].copy()
    expected[:b, :m, :n] = eval({"": "s", "+": "s + C[b, m, n]"}.get(result, result), grid | {"max": np.maximum})[
        ..., 0
    ]

    def tiles(loop):
        if not cube:
            return sorted((rng.randint(1, 6) for _ in range(rng.randint(1, 2))), reverse=True)
        return rng.choice(
            [[1], [2], [2, 2]] if loop == "b" else [[32], [64], [64, 32], [32, 32]] + [[32, 32, 16]] * (loop == "m")
        )

    pins = random_pins(rng, list("bmnk"), list("AB"), tiles)
    if cube and rng.random() < 0.3:
        pins["bypass"] = rng.choice(["A", "B", "A,B"])
    lines = f"cube.cores = {rng.randint(1, 5)}\nmemory.L1.bytes = 65536\nmemory.L0A.bytes = 8192" if cube else ""
    target, source = target_file(f'base = "{base}"\nbarrier = 0\n{lines}'), read_nest(text, "nest", {})
    for _ in loosened(rng, pins):
        with contextlib.suppress(Infeasible, InputError):
            _, outputs = simulate(source, arrays, target, **pins)
            break
    else:
        return tally.refused()
    tally.planned()
    assert np.array_equal(outputs["C"], expected)
    reads_back(*verified(source, target, budget=0, **pins), source)
