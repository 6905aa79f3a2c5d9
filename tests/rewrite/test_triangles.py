"""Tiles beyond a triangle or a strip are neither run nor costed, and the results stay the source's."""

import functools
import itertools
import json
import os
import random
from collections import Counter

import numpy as np
import pytest
from msgspec import structs

import autotile
from autotile.check.verification import check_loops
from autotile.frontends.source import load_kernel
from autotile.ir.affine import constant
from autotile.ir.tile_program import For, Instruction, Matmul
from autotile.ir.trace import follow, scalar, start_values
from autotile.lower.accesses import each_band
from autotile.polyhedral.strips import Line, Strip
from tests import triangular_nests as nests
from tests.checks import lowered, needs_c, needs_triton
from tests.spelled import assert_agrees_with_python_when_respelled, contents
from tests.triangular_nests import DENSE, SHAPES, attention

LONG = {"H": 32, "S": 4096, "D": 128, "W": 512}


@functools.cache
def dense(style):
    return autotile.tile(nests.attention(DENSE, style, **LONG)).cycles


@pytest.mark.parametrize("style", ["bounds", "select", "in place", "overwrite", "else", "after the sum"])
@pytest.mark.parametrize(("shape", "share"), [("causal", 0.62), ("window", 0.3)])
@pytest.mark.sampled
def test_masked_attention_costs_its_share_of_dense(shape, share, style):
    plan = autotile.tile(nests.attention(SHAPES[shape], style, **LONG), finite="V")
    assert plan.floor <= plan.cycles <= share * dense("bounds" if style == "bounds" else "overwrite")
    assert [band.strip for band in plan.bands] == [["i", "j"]] and plan.finite == ["V"]


def test_without_a_promise_whole_tiles_still_go_to_the_cube():
    plan = autotile.tile(nests.attention(SHAPES["window"], "bounds", **LONG))
    assert plan.cycles <= 0.6 * dense("bounds") and not plan.finite
    assert "--finite V" in plan.notes[0]


def test_floor_sums_equal_plain_sums():
    draw = random.Random(0)
    cases = [[draw.randint(*ends) for ends in ((-40, 40), (-300, 300), (1, 30), (1, 50), (0, 20))] for _ in range(500)]
    expected = [sum(min(max((a * x + b) // c, 0), most) for x in range(n)) for a, b, c, n, most in cases]
    *line, count, top = np.array(cases).T
    assert Line(*line).summed(count, top).tolist() == expected


@pytest.mark.parametrize(
    ("first", "last"),
    [((0, 0), (1, 0)), ((1, -9), (1, 4)), ((0, 0), (1, 0, 3)), ((2, -1, 3), (0, 44)), ((0, 0), (-1, 44))],
)
def test_a_strip_counts_the_tiles_that_hold_its_points(first, last):
    strip = Strip((0, 1), (45, 45), Line(*first), Line(*last))
    points = {(x, y) for x in range(48) for y in range(45) if strip.first.at(x) // 1 <= y <= strip.last.at(x)}
    for outer, inner in itertools.product((1, 3, 16), (1, 5, 15)):
        inside = Counter((x // outer, y // inner) for x, y in points if x // outer * outer < 45)
        assert strip.tiles(outer, inner) == len(inside)
        for (row, column), count in inside.items():
            start, stop = strip.bounds(constant(row), outer, inner)
            test = strip.is_partial((constant(row), constant(column)), outer, inner)
            assert start.const <= column < stop.const
            assert count == outer * inner or scalar(test, [])
        assert strip.partial(outer, inner) >= sum(count < outer * inner for count in inside.values())


@pytest.mark.parametrize("shape", ["causal", "window", "upper"])
def test_the_cores_share_the_tiles_evenly(shape):
    text = nests.attention(SHAPES[shape], "bounds", H=8, S=2048, D=64, W=256)
    (band,) = lowered(text, finite="V", fix={"h": 1, "i": 64, "j": 128})[0].nest.bands
    runs = [list(follow(band.body, start_values(band, (), core))) for core in range(band.cores)]
    loads = [sum(isinstance(node, Matmul) for node in run) for run in runs]
    assert band.cores == 24 and max(loads) <= 1.12 * np.mean(loads)


def test_only_partial_tiles_are_masked():
    text = nests.attention(SHAPES["causal"], "select", H=1, S=512, D=64, W=1)
    (band,) = lowered(text, finite="V", cores=1, mixed=True, cut=(), fix={"i": (64, 64, 64), "j": 64})[0].nest.bands
    run = [node for node in follow(band.body, start_values(band, (), 0)) if isinstance(node, Instruction)]
    operators = Counter(getattr(getattr(node, "value", None), "op", None) for node in run)
    assert operators["select"] == 8 and sum(node.performs == "S4" for node in run) == 36


def test_the_checker_misses_no_tile_with_work():
    text = nests.attention(SHAPES["causal"], "select", H=1, S=256, D=16, W=1)
    program, _ = lowered(text, finite="V", mixed=True, fix={"i": 32, "j": 32})

    def shortened(node):
        if not hasattr(node, "body"):
            return node
        node = structs.replace(node, body=tuple(map(shortened, node.body)))
        in_strip = isinstance(node, For) and node.tiles and node.tiles[1] == 0 and node.stop.terms
        return structs.replace(node, stop=node.stop - 1) if in_strip else node

    assert not any(check.faults for check in check_loops(program))
    checks = check_loops(structs.replace(program, nest=each_band(program.nest, shortened)))
    assert any("never runs" in fault for check in checks for fault in check.faults)


@pytest.mark.parametrize("seed", range(int(os.environ.get("AUTOTILE_FUZZ", 14))))
@pytest.mark.sampled
def test_infinities_and_nans_reach_only_the_rows_that_they_do_in_python(seed):
    draw = random.Random(seed)
    family = [nests.triangular_operand, nests.attention, nests.triangular_operand, nests.triangular_result][seed % 4]
    shape, style = SHAPES[draw.choice(list(SHAPES))], draw.choice(["bounds", "select", "overwrite"])
    style = draw.choice([style, "in place", "else", "after the sum"]) if family is nests.attention else style
    text = family(shape, style, H=1, S=draw.randint(33, 50), D=4, W=draw.randint(3, 20))
    arrays, finite = contents(load_kernel(text, {}), seed), draw.choice([None, None, "V"])
    for value in () if finite else (np.inf, -np.inf, np.nan, np.inf):
        arrays["V"].flat[draw.randrange(arrays["V"].size)] = value
    base = draw.choice(["ascend910b", "ascend950", "ascend910"])
    target = {"base": base, "barrier": 0, "cube": {"cores": 2}, "vector": {"cores": 2 if base == "ascend910" else 4}}
    assert_agrees_with_python_when_respelled(text, target, arrays, finite=finite, fix={"i": 16, "j": 16})


def test_a_triangle_of_short_stores_stays_within_each_cores_blocks():
    text = nests.triangular_result(SHAPES["causal"], "select", S=63, D=4, W=1)
    target = {"base": "ascend910", "cube": {"cores": 3}, "vector": {"cores": 3}}
    assert autotile.verify(text, target, fix={"i": 16, "j": 16}).ok


@pytest.mark.parametrize("family", [nests.triangular_operand, nests.triangular_result, nests.row_sums])
def test_a_plan_with_a_strip_gains_and_opens_again(family):
    sizes, finite = {"S": 4096, "D": 2048, "W": 1}, None if family is nests.row_sums else "V"
    text = family(SHAPES["causal"], "bounds", **sizes)
    plan = autotile.tile(text, finite=finite)
    assert any(band.strip for band in plan.bands)
    assert plan.cycles < 0.8 * autotile.tile(family(DENSE, "bounds", **sizes)).cycles
    stored = json.loads(plan.to_json())
    for given in (stored, stored | {"mapping": None}):
        assert f"\n{plan.cycles:,} modelled cycles" in autotile.explain(text, plan=given, finite=finite)


@pytest.mark.parametrize("backend", [pytest.param("c", marks=needs_c), pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize(("shape", "style"), [("causal", "select"), ("window", "bounds")])
@pytest.mark.sampled
def test_back_ends_run_a_strip(shape, style, backend):
    text = nests.attention(SHAPES[shape], style, H=2, S=300, D=64, W=70)
    assert autotile.verify(text, backend=backend, finite="V", fix={"i": 64, "j": 64}, mixed=True).ok


@needs_triton
def test_a_triangular_result_fits_under_tritons_compiler():
    assert autotile.verify(nests.triangular_result(SHAPES["causal"], "bounds", S=2048, D=1024), backend="triton").ok


def test_an_added_mask_is_a_select_only_if_the_scores_are_finite():
    added, chosen = (attention(SHAPES["causal"], style, H=8, S=1024, D=64) for style in ("added", "select"))
    plan = autotile.tile(added, finite="V")
    assert not any(band.strip for band in plan.bands) and "--finite K --finite Q" in plan.notes[0]
    assert autotile.tile(added, finite="Q,K,V").cycles == autotile.tile(chosen, finite="V").cycles
    small = attention(SHAPES["window"], "added", H=1, S=40, D=4, W=7)
    assert assert_agrees_with_python_when_respelled(small, "ascend910b", finite="Q,K,V").finite
