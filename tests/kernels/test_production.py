"""The six production kernels and dense attention, against NumPy and under their authors' tilings."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import autotile
from benchmarks.production import CASES
from tests.checks import check, simulate, verified

generator = np.random.default_rng(0)


def bf16(values):
    return np.asarray(values, np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)


def normal(*shape):
    return bf16(generator.normal(size=shape))


def integers(limit, *shape):
    return generator.integers(-limit, limit, shape).astype(np.int32)


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def test_kv_cache_skips_negative_slots():
    slots = np.stack([generator.permutation(24)[:20] for _ in range(2)])
    slots[:, ::3] = -1
    x, gain, cos, sin = normal(2, 20, 640), normal(512), normal(2, 20, 128), normal(2, 20, 128)
    caches = {"VC": normal(2, 24, 512), "KC": normal(2, 24, 128)}
    arrays = {"X": x, "G": gain, "Cos": cos, "Sin": sin, "Slot": slots, "eps": np.float32(1e-5), **caches}
    plan, found = simulate("kv_cache", arrays, "ascend950", sizes={"B": 2, "S": 20, "L": 24})
    assert len(plan.bands) == 1 and plan.bands[0].split["s"] > 1 and plan.distinct == ["Slot"]

    head, real, imaginary = x[..., :512], x[..., 512::2], x[..., 513::2]
    expected = {
        "V": head / np.sqrt((head**2).mean(-1, keepdims=True) + 1e-5) * gain,
        "K": np.concatenate([real, imaginary], -1) * cos + np.concatenate([-imaginary, real], -1) * sin,
    }
    b, s = np.nonzero(slots >= 0)
    for name in "VK":
        expected[f"{name}C"] = caches[f"{name}C"].copy()
        expected[f"{name}C"][b, slots[b, s]] = expected[name][b, s]
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-2, atol=1e-6)


@pytest.mark.parametrize(("width", "rotated"), [(576, 64), (128, 128)])
def test_rope_slice(width, rotated):
    x, cos, sin = normal(50, width), normal(50, rotated), normal(50, rotated)
    _, found = simulate("rope_slice", {"X": x, "Cos": cos, "Sin": sin}, sizes={"T": 50, "W": width, "R": rotated})
    tail = x[:, -rotated:]
    x[:, -rotated:] = tail * cos + np.stack([-tail[:, 1::2], tail[:, ::2]], -1).reshape(tail.shape) * sin
    np.testing.assert_allclose(found["X"], x, rtol=1e-2, atol=1e-6)


def test_w4a8():
    a, w = integers(128, 150, 600), integers(8, 600, 300)
    arrays, sizes = {"A": a, "W": w, "scale": np.float32(0.01)}, {"M": 150, "N": 300, "K": 600}
    plan, found = simulate("w4a8", arrays, sizes=sizes, **CASES["w4a8"].pins)
    assert plan.bands[0].stages == ["vector: S1_operand", "cube: S1", "vector: S2"]
    np.testing.assert_array_equal(found["C"], ((a @ w).astype(np.float32) * np.float32(0.01)).astype(np.float16))


@pytest.mark.parametrize("offsets", [[0, 0, 140, 140, 200], [3, 50, 51, 190, 190], [0, 0, 0, 0, 0]])
def test_grouped_with_empty_groups(offsets):
    a, w, channel, token = integers(20, 200, 70), integers(20, 4, 70, 50), normal(4, 50), normal(200)
    expected = normal(200, 50).astype(np.float16)
    arrays = {"A": a, "W": w, "Off": np.array(offsets), "Ws": channel, "As": token, "D": expected.copy()}
    plan, found = simulate("grouped", arrays, sizes={"G": 4, "M": 200, "N": 50, "K": 70}, mixed=True)
    assert plan.bands[0].ragged == ["m"] and plan.bands[0].flows["acc"] == ["L0C", "DDR", "UB"]
    for g, rows in enumerate(map(slice, offsets, offsets[1:])):
        expected[rows] = (a[rows] @ w[g]).astype(np.float32) * channel[g] * token[rows, None]
    np.testing.assert_array_equal(found["D"], expected)


def test_swiglu_quant_with_an_idle_expert():
    counts, x, token = [20, 0, 37], integers(20, 3, 40, 96), np.abs(normal(3, 40)) / 20
    arrays = {"X": x, "Xs": token, "Count": np.array(counts)}
    sides = []
    for weights, scales in (("Wg", "Gs"), ("Wu", "Us")):
        arrays |= {weights: integers(20, 3, 80, 96), scales: normal(3, 80) / 20}
        sides.append(x @ arrays[weights].transpose(0, 2, 1) * token[..., None] * arrays[scales][:, None])
    _, found = simulate("swiglu_quant", arrays, sizes={"E": 3, "T": 40, "K": 96, "N": 80}, mixed=True)
    gate = np.minimum(sides[0], 10)
    hidden = gate / (1 + np.exp(-gate)) * np.clip(sides[1], -10, 10)
    top, live = np.maximum(np.abs(hidden).max(-1), 1e-4), np.arange(40) < np.array(counts)[:, None]
    np.testing.assert_allclose(found["Qs"], top / 127 * live, rtol=1e-5)
    assert np.abs(found["Q"] - hidden * 127 / top[..., None] * live[..., None]).max() < 0.501


@pytest.mark.parametrize("pins", [{"mixed": True, "cut": "none", "fix": {"j": 32}}, CASES["decode"].pins])
def test_decode_with_an_empty_sequence(pins):
    offsets, places = [0, 70, 70, 75, 128], generator.permutation(128)
    q, keys, values = normal(4, 32, 576), normal(128, 576), normal(128, 512)
    arrays = {"Q": q, "KC": keys, "VC": values, "Off": np.array(offsets), "Loc": places, "scale": np.float32(0.1)}
    plan, found = simulate("decode", arrays, sizes={"B": 4}, **pins)
    assert any("vector: rescale and add" in band.stages for band in plan.bands)
    assert np.isnan(found["O"][1]).all()  # 0 / 0, as the source has it
    for b in (0, 2, 3):
        own = places[offsets[b] : offsets[b + 1]]
        np.testing.assert_allclose(found["O"][b], softmax(q[b] @ keys[own].T * 0.1) @ values[own], atol=2e-2)


@pytest.mark.parametrize(
    ("target", "pins"),
    [("ascend910b", {}), ("ascend910b", {"split": {"j": 3}}), ("ascend950", {}), ("ascend910", {"split": {"j": 2}})],
)
def test_attention_along_its_keys(target, pins):
    q, k, v = (normal(1, 2, 150, 64).astype(np.float16) for _ in range(3))
    k[:, :, 100:] *= 4  # so that late tiles raise the maximum
    fix = {"i": 64, "i@UB": 16, "j": 32}
    _, found = simulate("flash_attention", {"Q": q, "K": k, "V": v}, target, sizes={"H": 2, "S": 150}, mixed=True,
                        fix={f"0.{key}": tile for key, tile in fix.items()}, **pins)  # fmt: skip
    expected = softmax(q.astype(float) @ k.astype(float).swapaxes(2, 3) / 8) @ v
    np.testing.assert_allclose(found["O"], expected, atol=4e-3)


@pytest.mark.parametrize("target", ["ascend910b", "ascend950"])
def test_prefill_is_one_band(target):
    fused, apart = (check(autotile.tile("flash_attention", target, mixed=mixed)) for mixed in (None, False))
    assert len(fused.bands) == 1 and fused.bands[0].tiles["j"][0] < 4096 and fused.cycles < apart.cycles
    assert fused.ddr_bytes - fused.ring_bytes < apart.ddr_bytes / 4
    assert fused.workspace_bytes < apart.workspace_bytes / 100
    assert bool(fused.ring_bytes) == (target == "ascend910b")


@pytest.mark.parametrize("name", CASES)
def test_each_authors_tiling_is_accepted(name):
    kernel, pins, given = CASES[name]
    plan = check(autotile.tile(kernel, **given, **pins))
    assert f"| {plan.cycles:,} |" in (Path(__file__).parents[2] / "docs" / "figures.md").read_text()
    for key, tiles in pins["fix"].items():
        number, _, loop = key.partition("@")[0].rpartition(".")
        band = plan.bands[int(number)] if number else max(plan.bands, key=lambda own: len(own.levels))
        wanted = list(tiles) if isinstance(tiles, tuple) else [tiles]
        assert band.tiles[loop]["@" in key :][: len(wanted)] == wanted


def test_the_rings_of_w4a8_are_as_its_source_has_them():
    plan = autotile.tile("w4a8", **CASES["w4a8"].pins)
    (band,) = plan.bands
    weights, sums = band.rings
    assert (weights.tensor, weights.copies, weights.bytes * weights.copies) == ("W_operand", 2, 262_144)
    assert plan.workspace_bytes == band.cores * (262_144 + 2 * 128 * 256 * 4) and sums.offset == 262_144


def test_kv_cache_takes_8_rows_and_refuses_16():
    kernel, pins, given = CASES["kv_cache"]
    assert verified(kernel, **given, **pins)[1].bands[0].peak == {"UB": 130_048}
    with pytest.raises(autotile.Infeasible, match="UB needs 257024 B and has 253952 B"):
        autotile.tile(kernel, **given, **pins | {"fix": {"b": 1, "s": 16}})
    with pytest.raises(autotile.Infeasible, match=r"the scratch of UB needs \d+ B and has 8192 B"):
        autotile.tile(kernel, **given, **pins | {"scratch": {"UB": "1024*s"}})
