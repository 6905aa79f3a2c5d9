"""The floor against figures worked out by hand, and against the plans of every kind of kernel."""

import random

import pytest

import autotile
from autotile.frontends.source import load_kernel, shipped_kernels
from autotile.model.roofline import roofline
from autotile.targets.reader import load_target
from tests.indexed_nests import INDEXED
from tests.pinned.answers import TARGETS, pinned
from tests.products import random_product
from tests.random_nests import random_nest
from tests.serving_nests import NESTS

CUBE_MACS = 24 * 4096  # of the 910B, in f16
PRODUCT = """
def f(A: {0}[512, 1024], B: {0}[1024, 2048], C: {1}[512, 2048]):
    for m in range(512):
        for n in range(2048):
            C[m, n] = 0
            for k in range(1024):
                {2}
"""
MACS = 512 * 1024 * 2048


@pytest.fixture
def of(write):
    return lambda text, target="ascend910b": roofline(load_kernel(write(text), {}), load_target(target))


@pytest.fixture(scope="module")
def ideal(tmp_path_factory):
    """Targets with no costs but those that the floor counts, so that plans come close to it."""
    free = "barrier = 0\noverlap_loss = 0\nvector.start = 0\ncube.start = 0\nvector.cores = 2\ncube.cores = 1\n"
    texts = [
        'base = "scratchpad"\npath."DDR->SRAM" = { start = 0, row = 0 }\npath."SRAM->DDR" = { start = 0, row = 0 }',
        'base = "scratchpad"\nvector.cycles = { unary = [1000, 1000], binary = [2000, 2000] }',
        f'base = "ascend910b"\n{free}bus_gbps.DDR = 0.01',
        f'base = "ascend910b"\n{free}cube.types.f16.macs = 0.01\nvector.cycles.binary = [1e5, 1e5]',
    ]
    paths = [tmp_path_factory.mktemp("targets") / "ideal.toml" for _ in texts]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    return paths


@pytest.mark.parametrize(("operand", "result", "speed"), [("f16", "f32", 1), ("i8", "i32", 2), ("f32", "f32", 1 / 4)])
def test_a_product_takes_the_cube_in_the_fastest_type_that_holds_its_operands(of, operand, result, speed):
    assert of(PRODUCT.format(operand, result, "C[m, n] += A[m, k] * B[k, n]")).roofs["Cube"] == MACS // (
        CUBE_MACS * speed
    )


def test_a_product_is_seen_through_a_scalar(of):
    spelled = of(PRODUCT.format("f16", "f32", "a: f16 = exp(A[m, k]); C[m, n] += a * B[k, n]"))
    assert spelled == of(PRODUCT.format("f16", "f32", "C[m, n] += A[m, k] * B[k, n]"))


def test_a_product_off_the_cube_takes_the_vector_unit(of):
    text = PRODUCT.format("i32", "i32", "C[m, n] += A[m, k] * B[k, n]")
    assert set(of(text).roofs) == {"Vector", "DDR"}
    assert of(text, "scratchpad").floor == MACS


def test_a_triangle_counts_for_no_more_than_its_points(of):
    found = of(PRODUCT.format("f16", "f32", "C[m, n] += A[m, k] * B[k, n] if k <= 2 * m else 0"))
    assert MACS / 4 < found.roofs["Cube"] * CUBE_MACS <= MACS / 2
    assert 512 * 1024 / 2 < found.read_bytes - 2 * 1023 * 2048 <= 512 * 1024


def test_only_what_reaches_an_output_counts(of):
    text = """
    def f(X: f32[4096], Unused: f32[4096], Rows: i32[4096], Table: f32[99999], Y: f32[4096]):
        for i in range(4096):
            dead: f32 = exp(Unused[i])
            t: f32 = X[i] * X[i]
            Y[i] = t + Table[Rows[i]]
    """
    found = of(text, "scratchpad")
    assert (found.read_bytes, found.written_bytes) == (2 * 4 * 4096, 4 * 4096)
    assert found.roofs == {"Core": 2 * 4096, "DDR": 3 * 4 * 4096 // 8}


@pytest.mark.parametrize("name", shipped_kernels())
def test_no_shipped_plan_beats_its_floor(name):
    kernel, answers = load_kernel(name, {}), pinned("shipped")
    for target in TARGETS:
        if isinstance(answer := answers[f"{name} {target}"], dict):
            assert 0 < roofline(kernel, load_target(target)).floor <= answer["cycles"]


def test_no_plan_of_an_awkward_nest_beats_its_floor(write, ideal):
    rng = random.Random(0)
    texts = [*(random_nest(seed)[0] for seed in range(12)), *map(random_product, range(8))]
    texts += rng.sample(sorted((NESTS | INDEXED).values()), 8)
    for text in texts:
        kernel, target = load_kernel(write(text), {}), rng.choice(ideal)
        assert roofline(kernel, load_target(target)).floor <= autotile.tile(kernel, target).cycles, text


def test_the_floor_counts_each_step_in_time():
    nest = "def f(A: f32[4096]):\n for t in range(T):\n  for i in range(4096):\n   A[i] = exp(A[i])"
    few, many = (autotile.tile(nest, "scratchpad", sizes={"T": steps}) for steps in (100, 1000))
    assert 9 * few.floor < many.floor <= many.cycles
