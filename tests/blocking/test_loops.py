"""Loops over one row: those whose block must be kept, beside the like ones in which it is free."""

import pytest

import autotile
from autotile.api.blocks import launch_of
from tests.blocking.interpreting import agree, results
from tests.checks import needs_triton

LOOP = """\
import triton
import triton.language as tl

@triton.jit
def row(X, Y, n, B: tl.constexpr):
    a, c, lanes, peaks, place = -float("inf"), 0.0, tl.zeros([B], tl.float32), tl.full([B], -1e9, tl.float32), 0
    {}
    for tile in range(tl.cdiv(n, B)):
        start = ({}) * B
        i = start + tl.arange(0, B)
        x = tl.load(X + i, mask=i < n, other=0)
        {}
    {}
"""
BACKWARDS = "tl.cdiv(n, B) - 1 - tile"
ONLINE = "new = tl.maximum(a, tl.max(9 * x)); c = c{} + tl.sum(tl.exp(9 * x - new)); a = new"
SCAN = "tl.store(Y + i, tl.cumsum(x, 0{}) + c, mask=i < n); c {}"
BY_LANE = "new = tl.maximum(peaks, 9 * x); lanes = lanes * tl.exp(peaks - new) + tl.exp(9 * x - new); peaks = new"


def loop(body, result=None, order="tile", before="pass"):
    return LOOP.format(before, order, body, f"tl.store(Y, {result})" if result else "pass")


KEPT = {
    "a shift in place": loop("tl.store(X + i, tl.load(X + i - 1, mask=(i < n) & (i > 0), other=0), mask=i < n)"),
    "a scale that is overwritten": loop("tl.store(X + i, x / tl.load(X), mask=i < n)"),
    "a reversal in place": loop("tl.store(X + i, tl.load(X + n - 1 - i, mask=i < n), mask=i < n)"),
    "stores that overlap": loop("tl.store(Y + i, x, mask=i < n); tl.store(Y + i + 1, -x, mask=i < n)"),
    "a function of each lane's sum": loop("lanes += x", "tl.sum(tl.abs(lanes))"),
    "a sum of each lane's maximum": loop("lanes = tl.maximum(lanes, x)", "tl.sum(lanes)"),
    "a maximum of each lane's sum": loop("lanes += tl.abs(x)", "tl.max(lanes)"),
    "lanes that start from 1": loop("lanes += x", "tl.sum(lanes)", before="lanes += 1"),
    "a carry that is not summed": loop(SCAN.format("", "= tl.sum(x)")),
    "a carry of something else": loop(SCAN.format("", "+= tl.sum(x * x)")),
    "a scan against the loop": loop(SCAN.format("", "+= tl.sum(x)"), order=BACKWARDS),
    "a loop against the scan": loop(SCAN.format(", reverse=True", "+= tl.sum(x)")),
    "weights against each tile's maximum": loop("c += tl.sum(tl.exp(9 * x - tl.max(9 * x)))", "c"),
    "the same, atomically": loop("tl.atomic_add(Y, tl.sum(tl.exp(9 * x - tl.max(9 * x))))"),
    "weights that are not rescaled": loop(ONLINE.format(""), "c"),
    "the first of a tile, and the last tile": loop(
        "v = tl.max(tl.floor(x)); j = tl.min(tl.where(tl.floor(x) == v, i, n)); "
        "place = tl.where(v >= a, j, place); a = tl.maximum(a, v)",
        "place",
    ),
    "a minimum of maxima": loop("c = tl.minimum(c, tl.max(x - 2))", "c * 100"),
    "an alternating sum": loop("c = tl.sum(x) - c", "c"),
    "truncated sums": loop("place += tl.sum(x).to(tl.int32)", "place"),
    "a decay for each tile": loop("c = c * 0.5 + tl.sum(x)", "c"),
}
CHOSEN = {
    "an update in place": loop("tl.store(X + i, x * 2, mask=i < n)"),
    "two halves in place": loop(
        "y = tl.load(X + n + i, mask=i < n); tl.store(X + i, x + y, mask=i < n); tl.store(X + n + i, x, mask=i < n)"
    ),
    "a mean by lanes": loop("lanes += x", "tl.sum(lanes / n)"),
    "a maximum by lanes": loop("lanes = tl.maximum(lanes, tl.abs(x))", "tl.max(lanes)"),
    "a scan": loop(SCAN.format("", "+= tl.sum(x)")),
    "a scan backwards": loop(SCAN.format(", reverse=True", "+= tl.sum(x)"), order=BACKWARDS),
    "an online sum": loop(ONLINE.format(" * tl.exp(a - new)"), "c"),
    "the same by lanes": loop(BY_LANE, "tl.sum(lanes * tl.exp(peaks - tl.max(peaks)))"),
    "a maximum by a select": loop("v = tl.max(tl.abs(x)); a = tl.where(v > a, v, a)", "a"),
    "a count": loop("place += tl.sum((x > 0).to(tl.int32))", "place"),
}
OPTIONS = {"arg": {"X": "f32[1280]", "Y": "f32[1280]", "n": 640, "B": 64}, "choose": "B", "grid": 1}


@pytest.mark.parametrize("name", KEPT | CHOSEN)
def test_the_role(name, write):
    assert autotile.blocks(write((KEPT | CHOSEN)[name]), **OPTIONS).roles["B"].startswith("is kept") == (name in KEPT)


@needs_triton
@pytest.mark.sampled
@pytest.mark.parametrize("name", KEPT | CHOSEN)
def test_the_interpreter_agrees(name, write):
    first, *others = results(launch_of(write((KEPT | CHOSEN)[name]), OPTIONS), [{"B": b} for b in (64, 640, 8)], None)
    assert all(agree(other, first) for other in others) == (name in CHOSEN)
