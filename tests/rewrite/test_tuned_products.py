"""Products in fp8, with scales, through pages and in attention's backward pass, against NumPy."""

import numpy as np
import pytest

import autotile
from autotile.ir.tile_program import Matmul
from tests.checks import emitted_alike, simulate

DRAW = np.random.default_rng(0)
PRODUCT = """
M, N, K = 40, 72, {k}
def f(A: {t}[M, K], B: {t}[K, N], As: {s}[M, K // {g}], Bs: {s}[K // {g}, N], C: {c}[M, N]):
    for m in range(M):
        for n in range(N):
            a: {c} = 0
{body}
            C[m, n] = a
"""
PLAIN = "            for k in range(K): a += A[m, k] * B[k, n]"
FLAT = "            for k in range(K): a += A[m, k] * B[k, n] * As[m, k // {g}] * Bs[k // {g}, n]"
NESTED = """            for g in range(K // {g}):
                p: {p} = 0
                for k in range({g}): p += A[m, g * {g} + k] * B[g * {g} + k, n]
                a += p * As[m, g] * Bs[g, n]"""


def product(body, t, s="f32", g=32, k=224, c="f32"):
    body = body.format(g=g, p="i32" if t == "i8" else "f32")
    a, b = (DRAW.integers(0 if t == "u8" else -4, 5, shape) for shape in ((40, k), (k, 72)))
    scales = [2.0 ** DRAW.integers(-2, 3, shape) for shape in ((40, k // g), (k // g, 72))]
    exact = a @ b if "As" not in body else (a * scales[0].repeat(g, 1)) @ (b * scales[1].repeat(g, 0))
    return PRODUCT.format(t=t, s=s, g=g, k=k, c=c, body=body), {"A": a, "B": b, "As": scales[0], "Bs": scales[1]}, exact


def flows(plan):
    return {name: flow for band in plan.bands for name, flow in band.flows.items()}


@pytest.mark.parametrize(
    ("dtype", "target"),
    [("f8e4m3", "ascend950"), ("f8e5m2", "ascend950"), ("u8", "ascend910"), ("u8", "ascend310p"), ("i4", "ascend310p")],
)
@pytest.mark.sampled
def test_the_cube_takes_the_type(dtype, target):
    text, arrays, exact = product(PLAIN, dtype, k=1024, c="f32" if dtype[0] == "f" else "i32")
    plan, found = simulate(text, arrays, target)
    assert flows(plan)["A"] == ["DDR", "L1", "L0A"]
    np.testing.assert_array_equal(found["C"], exact)
    emitted_alike(text, target, arrays, triton=False)


@pytest.mark.parametrize(("body", "dtype"), [(FLAT, "f8e4m3"), (NESTED, "f8e5m2"), (FLAT, "f4e2m1")])
def test_the_cube_applies_mx_scales_itself(body, dtype):
    text, arrays, exact = product(body, dtype, "e8m0", k=736)
    plan, found = simulate(text, arrays, "ascend950", fix={"k": 256})
    assert len(plan.bands) == 1 and not plan.bands[0].stages and flows(plan)["As"] == ["DDR", "L1"]
    assert plan.floor <= plan.cycles
    np.testing.assert_array_equal(found["C"], exact)
    emitted_alike(text, "ascend950", arrays, triton=False, fix={"k": 256})


@pytest.mark.parametrize(
    ("body", "dtype", "target"),
    [(NESTED, "i8", "ascend950"), (FLAT, "i8", "ascend910b"), (FLAT, "f8e4m3", "ascend950")],
)
@pytest.mark.sampled
def test_other_scales_take_one_mixed_band(body, dtype, target):
    text, arrays, exact = product(body, dtype, g=128, k=512)
    plan, found = simulate(text, arrays, target, mixed=True)
    assert len(plan.bands) == 1 and plan.floor <= plan.cycles
    np.testing.assert_array_equal(found["C"], exact)
    emitted_alike(text, target, arrays, triton=dtype == "i8", mixed=True)


@pytest.mark.parametrize("last", ["if g < 2: a += p * As[m, g] * Bs[g, n]", "a += p * As[m, g] * Bs[g, n] * p"])
def test_the_cube_scales_no_sum_that_is_used_in_another_way(last):
    text, arrays, _ = product(NESTED.replace("a += p * As[m, g] * Bs[g, n]", last), "f8e4m3", "e8m0", k=128)
    sums = np.einsum("mgk,gkn->gmn", arrays["A"].reshape(40, 4, 32), arrays["B"].reshape(4, 32, 72))
    scaled = sums * arrays["As"].T[:, :, None] * arrays["Bs"][:, None]
    expected = (scaled[:2] if "if" in last else scaled * sums).sum(0)
    np.testing.assert_allclose(simulate(text, arrays, "ascend950")[1]["C"], expected, 1e-6)


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("target", ["ascend910b", "ascend950"])
def test_attentions_backward_pass_is_one_band(target):
    q, k, v, grad = DRAW.integers(-4, 5, (4, 2, 150, 32)) / 4
    scores = np.einsum("hid,hjd->hij", q, k) / np.sqrt(32)
    log_sum = np.log(np.exp(scores).sum(2))
    p = np.exp(scores - log_sum[..., None])
    delta = (grad * (p @ v)).sum(2)
    ds = p * (grad @ v.swapaxes(1, 2) - delta[..., None]) / np.sqrt(32)
    arrays = {"Q": q, "K": k, "V": v, "dO": grad, "LogSum": log_sum, "Delta": delta, "dK": np.ones_like(k)}
    options = {"sizes": {"H": 2, "S": 150, "D": 32}, "cut": "none", "mixed": True, "fix": {"i": 64, "j": 32}}
    plan, found = simulate("attention_backward", arrays, target, **options)
    assert len(plan.bands) == 1 and "atomic_products" in plan.mapping.rewrites
    close(found["dQ"], ds @ k)
    close(found["dK"] - 1, ds.swapaxes(1, 2) @ q)
    close(found["dV"], p.swapaxes(1, 2) @ grad)
    emitted_alike("attention_backward", target, triton=False, **options)


@pytest.mark.parametrize(("tile", "target"), [(16, "ascend910b"), (48, "ascend950"), (64, "ascend910b")])
def test_pages_go_straight_to_the_cube(tile, target):
    sizes = {"B": 3, "H": 20, "D": 32, "PAGES": 9, "PAGE": 32, "MOST": 4}
    q, (k, v) = DRAW.integers(-4, 5, (3, 20, 32)) / 4, DRAW.integers(-4, 5, (2, 9, 32, 32)) / 4
    table, lengths = np.array([[8, 2, 2, 5], [-1] * 4, [1, 0, -1, -1]]), np.array([128, 0, 41])
    arrays = {"Q": q, "K": k, "V": v, "Table": table, "Len": lengths}
    options = {"sizes": sizes, "fix": {"j": tile}}
    plan, found = simulate("paged_attention", arrays, target, **options)
    assert flows(plan)["K"] == flows(plan)["V"] == ["DDR", "L1", "L0B"]
    for b in (0, 2):
        keys, values = (each[table[b]].reshape(-1, 32)[: lengths[b]] for each in (k, v))
        weights = np.exp(q[b] @ keys.T / np.sqrt(32))
        close(found["O"][b], weights @ values / weights.sum(1, keepdims=True))
    assert ("j_page" in str(autotile.tile_program("paged_attention", target, **options))) == (tile > 32)
    emitted_alike("paged_attention", target, triton=tile == 16, **options)


def test_the_backward_pass_has_first_products_that_run_ahead_of_the_vector_unit():
    (band,) = autotile.tile_program("attention_backward", sizes={"H": 24, "S": 512}, fix={"i": 128, "j": 64}).bands
    ahead = (node for node, around in band.instructions() if any(getattr(a, "phase", "") == "ahead" for a in around))
    assert [node.statement for node in ahead if isinstance(node, Matmul)] == ["S2", "S3"]
