"""Functions, bits, narrow floats and conditions on data, against Python and ml_dtypes."""

import math

import ml_dtypes
import numpy as np
import pytest

import autotile
from autotile import InputError
from tests.checks import emitted_alike

MINI = {"f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2", "f4e2m1": "float4_e2m1fn", "e8m0": "float8_e8m0fnu"}


def elementwise(parameters, line, count=64):
    return f"N = {count}\ndef f({parameters}):\n for i in range(N):\n  {line}\n"


FUNCTIONS = {"sigmoid": lambda x: 1 / (1 + math.exp(-x))}
FUNCTIONS |= {name: getattr(math, name) for name in ("log1p", "expm1", "exp2", "log2", "floor", "ceil")}


def test_functions():
    x = np.concatenate([np.geomspace(1e-9, 30, 60), [1, 2, 8, 0.5]]).astype(np.float32)
    lines = "; ".join(f"Y[{k}, i] = {name}(X[i])" for k, name in enumerate(FUNCTIONS))
    text = elementwise(f"X: f32[N], Y: f32[{len(FUNCTIONS)}, N]", lines)
    found = autotile.run(text, inputs={"X": x})["Y"]
    np.testing.assert_allclose(
        found, [[function(each) for each in x.tolist()] for function in FUNCTIONS.values()], 1e-6
    )
    emitted_alike(text)


BITS = [
    "(a >> 4) & 15",
    "(a >> (i % 32)) & 1",
    "a ^ b | ~a & 77",
    "(b << (i % 5)) - (a >> b)",
    "1 << (b & 31) & 0x7FFFFFFF",
    "(i ^ 5) + (i | 9) + (i & -4) + (i >> 2) + (i << 3) + ~i",
    "(a > 0) ^ (b > 30) | (i > 60)",
]


@pytest.mark.parametrize("target", ["ascend910b", "ascend950", "ascend910"])
def test_bits_are_pythons(target):
    a, b = np.random.default_rng(0).integers(-(2**31), 2**31, 64), np.arange(64)
    lines = "; ".join(f"Y[{k}, i] = {value}" for k, value in enumerate(BITS))
    text = elementwise(f"A: i32[N], B: u8[N], Y: i32[{len(BITS)}, N]", f"a: i32 = A[i]; b: u8 = B[i]; {lines}")
    expected = [[eval(value, {"a": int(a[i]), "b": int(b[i]), "i": i}) for i in range(64)] for value in BITS]
    np.testing.assert_array_equal(
        autotile.run(text, target, inputs={"A": a, "B": b})["Y"], np.array(expected).astype("i4")
    )
    emitted_alike(text, target, triton=target == "ascend910b")


def test_a_subscript_may_flip_a_bit():
    x = np.arange(64, dtype=np.float32)
    found = autotile.run(elementwise("X: f32[N], Y: f32[N]", "Y[i] = X[i ^ 1]"), inputs={"X": x})["Y"]
    np.testing.assert_array_equal(found, x[np.arange(64) ^ 1])


def test_a_packed_mask_stays_on_the_vector_unit():
    line = "L[i] = L[i] if (Mask[i // 32] >> (i % 32)) & 1 else float('-inf')"
    plan = autotile.tile(elementwise("L: f32[N], Mask: i32[N // 32]", line, 1 << 20))
    assert not any("scalar unit" in note for note in plan.notes)


def test_unsigned_types():
    x = np.array([0, 1, 2**63, 2**64 - 1] * 16, np.uint64)
    h = np.array([0, 65535] * 32, np.uint16)
    lines = "Y[i] = (X[i] * 0x9E3779B97F4A7C15 ^ X[i] >> 33) // 3; Z[i] = (X[i] > 5) + H[i] + H[i]; F[i] = X[i]"
    text = elementwise("X: u64[N], H: u16[N], Y: u64[N], Z: i32[N], F: f32[N]", lines)
    found = autotile.run(text, "scratchpad", inputs={"X": x, "H": h})
    assert found["Y"].tolist() == [((n * 0x9E3779B97F4A7C15) % 2**64 ^ n >> 33) // 3 for n in x.tolist()]
    assert found["Z"].tolist() == [(n > 5) + 2 * m for n, m in zip(x.tolist(), h.tolist(), strict=True)]
    np.testing.assert_array_equal(found["F"], x.astype(np.float32))
    emitted_alike(text, "scratchpad", {"X": x, "H": h}, triton=False)


@pytest.mark.parametrize("name", MINI)
def test_narrow_floats_convert_as_in_ml_dtypes(name):
    dtype = np.dtype(getattr(ml_dtypes, MINI[name]))
    codes = np.arange(16 if name == "f4e2m1" else 256, dtype=np.uint8).view(dtype).astype(np.float32)
    values = np.sort(codes[np.isfinite(codes)])
    halves = values[1:] / 2 + values[:-1] / 2
    x = np.concatenate([values, halves, np.nextafter(halves, 0), np.nextafter(halves, np.inf), [0, 464, 465, 61440]])
    x = np.append(x, [np.inf, -np.inf, np.nan, 3e38, -1, 1e-40]).astype(np.float32)
    text = elementwise(f"X: f32[N], Q: {MINI[name]}[N], Y: f32[N]", "Q[i] = X[i]; Y[i] = Q[i] * 1", len(x))
    found = autotile.run(text, "ascend950", inputs={"X": x})
    np.testing.assert_array_equal(found["Q"], x.astype(dtype).astype(np.float32))
    np.testing.assert_array_equal(found["Y"], found["Q"])
    emitted_alike(text, "ascend950", {"X": x}, triton=False)


@pytest.mark.parametrize(
    ("parameters", "line", "cause"),
    [
        ("X: float8_e4m3[N], Y: f32[N]", "Y[i] = X[i]", "did you mean 'float8_e4m3fn'"),
        ("X: f8e4m3[N], Y: f32[N]", "Y[i] = X[i]", "no instruction for f8e4m3"),
        ("X: f32[N], Y: f32[N]", "Y[i] = X[i] & 1", "not floats"),
        ("X: i32[N], Y: i32[N]", "Y[i] = X[i] >> -1", "at least 0"),
        ("X: u64[N], Y: i32[N]", "Y[i] = X[i] < Y[i]", "may be negative"),
        ("X: f32[N], Y: f32[N]", "Y[i] = float('big')", "not a number"),
        ("X: f32[N], M: i32[N], Y: f32[N]", "Y[i] = X[i + 1] if i < M[i] else 0", "out of bounds"),
    ],
)
def test_refusals(parameters, line, cause):
    with pytest.raises(InputError, match=cause):
        autotile.tile(elementwise(parameters, line))


@pytest.mark.parametrize(("name", "value"), [("f8e4m3", 500), ("f4e2m1", 8), ("f4e2m1", np.nan), ("e8m0", 0)])
def test_an_input_that_a_narrow_float_cannot_hold(name, value):
    with pytest.raises(InputError, match="cannot hold"):
        text = elementwise(f"X: {name}[N], Y: f32[N]", "Y[i] = X[i]")
        autotile.run(text, "ascend950", inputs={"X": np.full(64, value, np.float32)})


WINDOW = """
def f(X: f32[40, 8], Off: i32[5], Y: f32[40, 8]):
    for b in range(4):
        first: i32 = Off[b]
        for t in range(ragged(Off[b]), ragged(Off[b + 1])):
            for d in range(8):
                Y[t, d] = 0
                for w in range(3):
                    {}
"""


@pytest.mark.parametrize(
    ("line", "step"),
    [
        ("if t - w >= Off[b]: Y[t, d] += X[t - w, d]", -1),
        ("if t - first >= w: Y[t, d] += X[t - w, d]", -1),
        ("Y[t, d] += 0 if Off[b] > t - w else X[t - w, d]", -1),
        ("if t - w >= Off[b] and t - w >= i32(u32(-9 - Off[0])) + 9: Y[t, d] += X[t - w, d]", -1),
        ("if t - w >= Off[b] and X[t - w, d] > -Y[t, d] - 1: Y[t, d] += X[t - w, d]; Y[t, d] += 0", -1),
        ("if t + w < Off[b + 1]: Y[t, d] += X[t + w, d]", 1),
    ],
)
def test_a_guard_on_an_offset_keeps_an_access_in_bounds(line, step):
    x, offsets = np.random.default_rng(0).integers(0, 9, (40, 8)).astype(np.float32), [0, 1, 1, 17, 40]
    groups = np.searchsorted(offsets, np.arange(40), "right")
    expected = [
        sum(x[u] for u in (t, t + step, t + 2 * step) if 0 <= u < 40 and groups[u] == groups[t]) for t in range(40)
    ]
    found = autotile.run(WINDOW.format(line), inputs={"X": x, "Off": np.array(offsets)})
    np.testing.assert_array_equal(found["Y"], expected)


def test_a_branch_may_change_what_its_condition_reads():
    text = """
def f(X: f32[64], Y: f32[64]):
    for i in range(64):
        if i < 63 and X[i] > Y[i + 1]:
            X[i] = -X[i]
            Y[i] = 1
        else:
            Y[i] = X[i]
"""
    x = np.random.default_rng(0).integers(-3, 4, 64).astype(np.float32)
    taken = (np.arange(64) < 63) & (x > 0)
    found = autotile.run(text, inputs={"X": x})
    np.testing.assert_array_equal(found["X"], np.where(taken, -x, x))
    np.testing.assert_array_equal(found["Y"], np.where(taken, 1, x))
