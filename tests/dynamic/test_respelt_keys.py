"""Keys that need a rewrite: they give the source's results, and cost what the planner's plans do."""

import numpy as np
import pytest

import autotile
from autotile.check.execution import execute
from autotile.pipeline import lower
from benchmarks.spelled_kernels import FAMILIES, with_sizes
from tests.rewrite.test_extrema import TOP_K, as_python, inputs, source

SCATTER = """
def f(X: f32[T, 256], At: i32[T], Y: f32[5000, 256]):
    for t in range(T):
        for c in range(256):
            Y[At[t], c] += X[t, c]
"""


def assert_near_the_optimum(function, kernel, **sizes):
    plan = function.plan(**sizes)
    assert plan.cycles <= 1.15 * autotile.tile(kernel, sizes=sizes).cycles
    return plan


@pytest.mark.parametrize(
    ("body", "changes"),
    [
        ("if", {}),
        ("if", {"loop": "V // 2, V"}),  # index 0 is the first at one size only
        ("if", {"start": "V - 197"}),
        ("last of equals", {"loop": "V - 1, -1, -1", "index": "V", "start": "5"}),
    ],
)
def test_an_argmax_over_a_range(body, changes):
    text = source(body, **changes)
    function = autotile.tiling_function(text, sizes={"V": (2, 20_000)})
    assert_near_the_optimum(function, text, V=9001)
    found = execute(lower(*function.planned(V=200)), inputs())
    for name, expected in as_python(text, inputs()).items():
        np.testing.assert_array_equal(found[name], expected, name)


def test_an_argmax_whose_positions_would_not_be_affine_stays_in_order():
    text = """
def f(X: f32[6, W], Row: i32[1]):
    best: f32 = -inf
    for h in range(6):
        for w in range(W):
            if X[h, w] > best:
                best = X[h, w]
                Row[0] = h
"""
    x = np.random.default_rng(0).random((6, 50), np.float32)
    function = autotile.tiling_function(text, sizes={"W": (1, 4096)})
    assert execute(lower(*function.planned(W=50)), {"X": x})["Row"] == x.argmax() // 50


def test_top_k_over_a_range():
    text = TOP_K.format("s[I[t, k]] = -inf")
    assert_near_the_optimum(autotile.tiling_function(text, sizes={"T": (2, 4096)}), text, T=1000)


def test_a_scatter_that_adds_is_atomic_unless_nothing_may_be_split():
    function = autotile.tiling_function(SCATTER, sizes={"T": (1, 4096)})
    plan = assert_near_the_optimum(function, SCATTER, T=4096)
    assert function.cycles(T=4096) == pytest.approx(plan.cycles, rel=0.02)  # no band clears Y
    in_order = autotile.tiling_function(SCATTER, sizes={"T": (1, 4096)}, split="none")
    assert not in_order.plan(T=4096).mapping.rewrites and plan.mapping.rewrites == ("atomic_scatters",)
    assert "T=4096" in in_order.notes[0] and not any("T=4096" in note for note in function.notes)  # little left to gain


def test_a_side_of_several_loops_has_a_plan_whichever_is_longest():
    function = autotile.tiling_function("conv2d", sizes={"N": (1, 64)})
    assert_near_the_optimum(function, "conv2d", N=3)


def test_a_prefix_sum_is_cut_into_blocks_from_the_length_of_one_on():
    function = autotile.tiling_function("cumsum", sizes={"T": 3, "V": (1, 20_000)})
    assert function.plan(V=20_000).cycles <= 1.15 * autotile.tile("cumsum", sizes={"T": 3, "V": 20_000}).cycles
    least = {"scans_by_32": 33, "scans_by_128": 129, "scans_by_128_by_64": 8193}
    for band in (key["bands"][0] for key in function.keys):
        for size in (least[name] for name in band["rewrites"] if name in least):
            assert [band["serves"].subs("V", each) for each in (size - 1, size)] == [0, 1]
    for size in (2048, 5001):
        x = np.random.default_rng(0).random((3, size), np.float32)
        planning, plan = function.planned(V=size)
        assert plan.mapping.rewrites[0] in least
        np.testing.assert_allclose(execute(lower(planning, plan), {"P": x})["Y"], x.cumsum(axis=1), rtol=1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize("family", FAMILIES)
def test_each_way_to_write_a_kernel_gets_a_function_as_good_as_its_plans(family):
    sizes, texts = family(lambda choices: choices[1])
    name = next(iter(sizes))
    for text in (with_sizes(sizes, text) for way, text in texts.items() if way not in ("strides", "digits")):
        function = autotile.tiling_function(text, sizes={name: (2, sizes[name])})  # those two multiply it by a loop
        assert_near_the_optimum(function, text, **{name: sizes[name]})


def test_pinned_tiles_keep_the_kernel_as_it_is_written():
    function = autotile.tiling_function("cumsum", sizes={"V": (1, 20_000)}, fix={"t": 1})
    assert not any(band["rewrites"] for key in function.keys for band in key["bands"])


def test_a_pin_on_a_loop_that_short_scans_lack_says_where_to_start_the_range():
    with pytest.raises(autotile.Error, match="only sizes from V=33 on"):
        autotile.tiling_function("cumsum", sizes={"V": (1, 20_000)}, order="t,v_outer")
