"""Scatters that add share their work, though indices repeat; and promised slots are read and written back."""

import numpy as np
import pytest

import autotile
from autotile import InputError
from autotile.rewrite.scatters import SCATTERS
from tests.checks import emitted_alike, simulate

ROWS = """
T, V, D = 600, 5000, 40
def f(G: {dtype}[T, D], Id: i32[T], W: {dtype}[V, D]):
    for t in range(T):
        for d in range(D):
            {line}
"""
BINS = "T, E = {}, {}\ndef f(Id: i32[T], W: i32[E]):\n for t in range(T):\n  W[Id[t]] += 1"
DRAW = np.random.default_rng(0)
G, ID, W = DRAW.integers(-9, 9, (600, 40)), DRAW.integers(0, 30, 600) ** 2, DRAW.integers(-9, 9, (5000, 40))


@pytest.mark.parametrize(
    ("line", "dtype", "target", "ufunc"),
    [
        ("W[Id[t], d] += G[t, d]", "f32", "ascend910b", np.add),
        ("W[Id[t], d] += G[t, d]", "f32", "ascend910", np.add),
        ("W[Id[t], d] = max(W[Id[t], d], G[t, d])", "i32", "ascend950", np.maximum),
        ("if Id[t] > 3: W[Id[t], d] += G[t, d]", "f32", "ascend910b", np.add),
    ],
)
def test_atomic_rows(line, dtype, target, ufunc):
    text, kept, expected = ROWS.format(line=line, dtype=dtype), (3 if "if" in line else -1) < ID, W.copy()
    plan, found = simulate(text, {"G": G, "Id": ID, "W": W}, target)
    ufunc.at(expected, ID[kept], G[kept])
    np.testing.assert_array_equal(found["W"], expected)
    assert "atomic_scatters" in plan.mapping.rewrites and plan.bands[0].split["t"] > 1
    emitted_alike(text, target, {"G": G, "Id": ID, "W": W}, triton=target == "ascend910b")


def test_a_chip_without_the_atomic_does_not_use_it():
    plan = autotile.tile(ROWS.format(line="W[Id[t], d] += G[t, d]", dtype="i32"), "ascend910")
    assert "atomic_scatters" not in plan.mapping.rewrites


@pytest.mark.parametrize("kernel", ["embedding_backward", "attention_backward"])
def test_split_none_leaves_no_atomic_store(kernel):
    sizes = {"D": 64} | ({"H": 2, "S": 256} if "attention" in kernel else {})
    free, pinned = (autotile.tile_program(kernel, sizes=sizes, split=split).to_json() for split in (None, "none"))
    assert '"combine"' in free and '"combine"' not in pinned


def test_a_sum_in_16_bits_is_still_rounded_once():
    text = ROWS.format(line="W[Id[t], d] += G[t, d]", dtype="f16").replace("5000", "900")
    arrays = {"G": np.full((600, 40), 0.25), "Id": np.full(600, 7), "W": np.full((900, 40), 1024.0)}
    assert simulate(text, arrays)[1]["W"][7].tolist() == [1174] * 40


@pytest.mark.parametrize(
    ("count", "bins", "target", "way"),
    [
        (4000, 16, "ascend910b", "compared"),
        (4000, 9000, "ascend910b", "atomic"),
        (80_001, 2100, "ascend910", "private"),
    ],
)
def test_the_cost_picks_the_way(count, bins, target, way):
    ids = DRAW.integers(0, bins, count)
    plan, found = simulate(BINS.format(count, bins), {"Id": ids, "W": np.ones(bins, int)}, target)
    assert set(plan.mapping.rewrites) & SCATTERS.keys() == {f"{way}_scatters"}
    np.testing.assert_array_equal(found["W"], np.bincount(ids, minlength=bins) + 1)
    emitted_alike(BINS.format(count, bins), target, triton=target == "ascend910b")


def test_two_scatters_between_a_fill_and_a_reader():
    text = """
def f(X: f32[3, 500, 32], A: i32[500], B: i32[500], Y: f32[3, 3000, 32]):
    for b in range(3):
        s: f32[3000, 32]
        for n in range(3000):
            for d in range(32):
                s[n, d] = 0
        for e in range(500):
            for d in range(32):
                s[A[e], d] += X[b, e, d]
                s[B[e], d] -= 2 * X[b, e, d]
        for n in range(3000):
            for d in range(32):
                Y[b, n, d] = s[n, d] + 1
"""
    x, (a, b), expected = DRAW.integers(0, 9, (3, 500, 32)), DRAW.integers(0, 20, (2, 500)), np.ones((3, 3000, 32))
    np.add.at(expected, (slice(None), a), x)
    np.add.at(expected, (slice(None), b), -2 * x)
    plan, found = simulate(text, {"X": x, "A": a, "B": b})
    assert "atomic_scatters" in plan.mapping.rewrites
    np.testing.assert_array_equal(found["Y"], expected)


def test_a_scatter_whose_sums_are_read_on_the_way_stays_in_order():
    text = ROWS.format(line="W[Id[t], d] += 1; G[t, d] = W[Id[t], d]", dtype="f32").replace("5000", "900")
    plan, found = simulate(text, {"Id": ID, "W": np.zeros((900, 40))})
    assert not set(plan.mapping.rewrites) & SCATTERS.keys()
    assert found["G"][:, 0].tolist() == [int((ID[: t + 1] == ID[t]).sum()) for t in range(600)]


SLOTS = """
B, N, D = 20, 64, 48
def f(X: f32[B, D], Slot: i32[B], S: f32[N, 3, D], Y: f32[B, D]):
    assert distinct(Slot)
    for b in range(B):
        if {}:
            for d in range(D):
                Y[b, d] = S[Slot[b], 0, d] + 2 * S[Slot[b], 2, d]
                for w in range(2):
                    S[Slot[b], w, d] = S[Slot[b], w + 1, d]
                S[Slot[b], 2, d] = X[b, d]
                S[Slot[b], 0, d] += S[Slot[b], 2, d]
"""


@pytest.mark.parametrize("guard", ["True", "Slot[b] >= 0"])
def test_slots_that_are_read_and_written_back(guard):
    x, slots, state = DRAW.integers(0, 9, (20, 48)), DRAW.permutation(64)[:20], DRAW.integers(0, 9, (64, 3, 48))
    slots[::6] = -1 if "Slot" in guard else slots[::6]
    arrays = {"X": x, "Slot": slots, "S": state}
    plan, found = simulate(SLOTS.format(guard), arrays, fix={"b": 4})
    used, expected = slots >= 0, state.copy()
    expected[slots[used]] = np.stack([state[slots, 1] + x, state[slots, 2], x], 1)[used]
    np.testing.assert_array_equal(found["S"], expected)
    np.testing.assert_array_equal(found["Y"][used], (state[slots, 0] + 2 * state[slots, 2])[used])
    assert plan.distinct == ["Slot"] and all(band.split["b"] == 5 for band in plan.bands)
    emitted_alike(SLOTS.format(guard), inputs=arrays)
    slots[2] = slots[1]
    with pytest.raises(InputError, match=r"holds the index .* twice"):
        autotile.run(SLOTS.format(guard), inputs=arrays)


@pytest.mark.parametrize(("index", "owner"), [("Id[t] // 512", lambda i: i // 512), ("Id[Id[t] % 8]", None)])
def test_an_index_that_is_derived_from_a_promised_one_may_repeat(index, owner):
    line = f"assert distinct(Id); W[Id[t], d] = G[t, d]; Z[{index}, d] += W[Id[t], d]"
    text, ids = ROWS.format(line=line, dtype="f32").replace("):", ", Z: f32[V, D]):", 1), DRAW.permutation(5000)[:600]
    np.add.at(expected := np.zeros((5000, 40)), owner(ids) if owner else ids[ids % 8], G)
    np.testing.assert_array_equal(autotile.run(text, inputs={"G": G, "Id": ids})["Z"], expected)
