"""A plan passes the checker, and in the simulator computes what Python computes from the nest's text."""

import copy
import os

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from autotile import Infeasible, InputError
from autotile.api.planning import planning
from autotile.frontends.nest.reader import read_nest
from autotile.options.keywords import space_of
from autotile.polyhedral import legality
from tests.checks import simulate
from tests.interpreter import run_kernel, run_python
from tests.planned_share import Tally
from tests.random_nests import random_nest

CASES = int(os.environ.get("AUTOTILE_FUZZ", 200 if os.environ.get("AUTOTILE_ALL") else 30))
tally = Tally()

# Cuts may be free here and the memory tiny, so that every way of running a band gets chosen.
TARGET = """
base = "scratchpad"
barrier = {barrier}
memory.SRAM = {{ bytes = {size}, copies = 2 }}
vector.cores = 4
"""


def agrees(text, arrays, target, **pins):
    expected = copy.deepcopy(arrays)
    run_python(text, expected)
    plan, outputs = simulate(read_nest(text, "nest", {}), {n: a.astype(int) for n, a in arrays.items()}, target, **pins)
    for name, found in outputs.items():
        assert np.array_equal(found, expected[name]), f"{name} differs in\n{text}"
    return plan


@pytest.mark.parametrize("seed", range(60))
def test_the_reader_agrees_with_python(seed):
    text, arrays = random_nest(seed)
    expected = copy.deepcopy(arrays)
    run_python(text, expected)
    run_kernel(read_nest(text, "nest", {}), arrays)
    assert all(np.array_equal(arrays[name], expected[name]) for name in arrays), text


TARGETS = st.one_of(
    st.builds(TARGET.format, barrier=st.sampled_from([0, 10**6]), size=st.sampled_from([400, 1000, 65536])),
    st.builds(
        'base = "{}"\nbarrier = {}\nvector.cores = {}\nmemory.UB.bytes = {}\nmemory.UB.reserved = [[64, 100]]'.format,
        st.sampled_from(["ascend910", "ascend910b"]),
        st.sampled_from([0, 10**6]),
        st.integers(1, 5),
        st.sampled_from([4096, 16384]),
    ),
)


@tally.at_least(0.4)
@settings(max_examples=CASES)
@example(9343, 'base = "ascend910b"\nbarrier = 0\nmemory.UB.bytes = 4096', {"i": 2, "k": 2, "j": 3}, None, 3)
@example(10354, TARGET.format(barrier=0, size=1000), {}, None, None)
@given(
    st.integers(0, 10**6),
    TARGETS,
    st.dictionaries(st.sampled_from("ijk"), st.integers(1, 4)),
    st.none() | st.permutations("ijk"),
    st.sampled_from([None, 1, 3]),
)
def test_random_nest(target_file, seed, target, fix, order, copies):
    text, arrays = random_nest(seed)
    loops = {loop for band in agrees(text, arrays, target_file(target)).bands for loop in band.tiles}
    pins = {"fix": {k: v for k, v in fix.items() if k in loops}, "order": [k for k in order or () if k in loops]}
    try:
        agrees(text, arrays, target_file(target), copies=copies, **pins)
    except Infeasible:
        assert pins["fix"] or pins["order"] or copies == 3
        tally.refused()
    except InputError as error:
        assert "unknown loop" in str(error)  # under the other pins, the loop got another name
        tally.refused()
    else:
        tally.planned()


@settings(max_examples=CASES // 5)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 70), st.integers(1, 90)),
    st.sampled_from(["A[b, m, k]", "A[b, k, m]", "A[0, m, k + 1]"]),
    st.sampled_from(["B[b, k, n]", "B[0, n, k]", "B[b // 2, k, n]"]),
    st.sampled_from(["s", "s * 2 + V[n]", "max(s, 3) + C[b, m, n]"]),
    st.sampled_from(["ascend910", "ascend910b"]),
    st.dictionaries(st.sampled_from(["m", "n", "k", "m@L0", "k@L0"]), st.sampled_from([32, 64]), max_size=2),
    st.integers(1, 5),
)
def test_random_product(target_file, sizes, left, right, result, base, fix, cores):
    b, m, n, k = sizes
    text = f"""
def f(A: i8[3, 91, 91], B: i8[3, 91, 91], V: i32[70], C: i32[3, 70, 72]):
    for b in range({b}):
        for m in range({m}):
            for n in range({n}):
                s: i32 = 0
                for k in range({k}):
                    s += {left} * {right}
                C[b, m, n] = {result}"""
    arrays = {name: array.astype(int) for name, array in inputs(text).items()}
    grid = dict(zip("bmnk", np.ix_(*map(np.arange, sizes)), strict=True)) | arrays
    grid["s"] = np.broadcast_to(eval(f"{left} * {right}", grid), sizes).sum(3, keepdims=True)
    expected = arrays["C"].copy()
    expected[:b, :m, :n] = eval(result, grid | {"max": np.maximum})[..., 0]
    target = target_file(f'base = "{base}"\ncube.cores = {cores}\nmemory.L1.bytes = 65536\nmemory.L0A.bytes = 8192')
    fix = {key: tile for key, tile in fix.items() if key[0] == key or key[0] not in fix}
    plan, outputs = simulate(read_nest(text, "nest", {}), arrays, target, fix=fix)
    assert (plan.bands[0].levels[:2] == ["L1", "L0"] or 1 in (m, n, k)) and np.array_equal(outputs["C"], expected)


NESTS = {
    "skewed": """
def f(A: i32[13, 13]):
    for i in range(12):
        for j in range(1, 13):
            A[i, j] = A[i + 1, j - 1] + 1""",
    "jacobi": """
def f(A: i32[20], B: i32[20]):
    for t in range(6):
        for i in range(1, 19):
            B[i] = A[i - 1] + A[i] + A[i + 1]
        for j in range(1, 19):
            A[j] = B[j] % 17""",
    "seidel": """
def f(A: i32[9, 9]):
    for t in range(4):
        for i in range(1, 8):
            for j in range(1, 8):
                A[i, j] = (A[i - 1, j + 1] + A[i, j - 1] + A[i + 1, j - 1] + A[i, j + 1]) % 19""",
    "lu": """
def f(A: i32[9, 9]):
    for k in range(9):
        for i in range(k + 1, 9):
            for j in range(k + 1, 9):
                A[i, j] = (A[i, j] - A[i, k] * A[k, j]) % 23""",
    "trisolv": """
def f(L: i32[9, 9], X: i32[9]):
    for i in range(9):
        for j in range(i):
            X[i] -= L[i, j] * X[j]
        X[i] = X[i] % 29""",
    "scan": """
def f(X: i32[7, 12], Y: i32[7, 12]):
    for i in range(7):
        s: i32 = 0
        for j in range(12):
            s += X[i, j]
            Y[i, j] = s""",
    "rows_and_columns": """
def f(X: i32[7, 12], R: i32[7], C: i32[12]):
    for i in range(7):
        for j in range(12):
            R[i] += X[i, j]
            C[j] += X[i, j]""",
    "scaled_in_place": """
def f(X: i32[7, 12], S: i32[1]):
    S[0] = S[0] * 2
    for i in range(7):
        for j in range(12):
            X[i, j] = X[i, j] * S[0]""",
    "early_store": """
def f(A: i32[60], B: i32[60]):
    for i in range(1, 30):
        A[i] = B[i - 1] * 2 % 11
        B[i] = A[i] + A[i + 20]""",
    "computed_index": """
def f(Idx: i32[5], X: i32[300], Y: i32[5, 40], S: i32[5]):
    for i in range(5):
        S[i] = 0
        for k in range(40):
            S[i] += X[Idx[i] + 1] * Y[i, k]""",
    "changing_index": """
def f(Idx: i32[9, 2], X: i32[300], Y: i32[9]):
    for i in range(9):
        j: i32 = Idx[i, 0]
        a: i32 = X[j]
        j = Idx[i, 1]
        Y[i] = a + 7 * X[j]""",
    "guarded_scatter": """
def f(Idx: i32[9], X: i32[9, 7], Y: i32[6, 7]):
    for i in range(9):
        for j in range(7):
            if Idx[i] > 1:
                Y[Idx[i] - 2, j] = X[i, j]""",
    "stepped_triangle": """
def f(A: i32[20, 20], B: i32[20, 20]):
    for i in range(20):
        for j in range(i, 20, 2):
            B[i, j] = A[i, j]""",
    "far_batches": """
def f(A: i8[201, 4, 5], B: i8[5, 3], C: i32[201, 4, 3]):
    for b in range(2):
        for m in range(4):
            for n in range(3):
                s: i32 = 0
                for k in range(5):
                    s += A[200 * b, m, k] * B[k, n]
                C[200 * b, m, n] = s""",
    "negative_start": """
def f(X: i32[20], Y: i32[20]):
    for i in range(-9, 9):
        Y[i + 9] = (X[i + 10] + 1) * 2""",
    "one_row_transposed": """
def f(A: i8[2, 40, 91], B: i8[28, 40], C: i32[2, 1, 28]):
    for b in range(2):
        for m in range(1):
            for n in range(28):
                C[b, m, n] = 0
                for k in range(40):
                    C[b, m, n] += A[b, k, m] * B[n, k]""",
    "ring": """
def f(X: i32[2100], Y: i32[2100]):
    for i in range(2000, 2200):
        Y[(i + 7) % 2100] = X[(i + 1) % 2100]""",
    "two_accumulators": """
def f(A: i8[2, 16, 32], B: i8[2, 32, 16], C: i32[2, 16, 16], D: i32[16, 16]):
    for m in range(16):
        for n in range(16):
            D[m, n] = 0
            for b in range(2):
                C[b, m, n] = 0
                for k in range(32):
                    C[b, m, n] += A[b, m, k] * B[b, k, n]
                    D[m, n] -= 3 * A[b, m, k] * B[b, k, n]""",
    "histogram": """
def f(Idx: i32[20], H: i32[6]):
    for i in range(20):
        H[Idx[i]] += 1""",
    "gather_scatter": """
def f(Idx: i32[9], X: i32[6, 7], Y: i32[6, 7]):
    for i in range(9):
        for j in range(7):
            Y[Idx[i], j] = X[Idx[8 - i], j] + i""",
}


def inputs(text):
    tensors = read_nest(text, "nest", {}).tensors.values()
    rng = np.random.default_rng(0)
    return {t.name: rng.integers(0, 6, t.shape).astype(object) for t in tensors if t.role != "temporary"}


@pytest.mark.parametrize("name", NESTS)
@pytest.mark.parametrize("size", [96, 400, 65536])
@pytest.mark.parametrize("barrier", [0, 10**6])
@pytest.mark.sampled
def test_classic_nest(name, size, barrier, write):
    agrees(NESTS[name], inputs(NESTS[name]), write(TARGET.format(barrier=barrier, size=size)))


@pytest.mark.parametrize("name", NESTS)
@pytest.mark.parametrize("target", ["ascend910", "ascend910b"])
@pytest.mark.sampled
def test_classic_nest_on_a_chip(name, target):
    agrees(NESTS[name], inputs(NESTS[name]), target)


@pytest.mark.parametrize(
    ("name", "fix"), [("skewed", {"i": 4, "j": 4}), ("jacobi", {"t": 2, "i": 4}), ("seidel", {"t": 2, "i": 3, "j": 3})]
)
def test_pins_are_met_by_skewing(name, fix):
    (band,) = agrees(NESTS[name], inputs(NESTS[name]), "scratchpad", fix=fix).bands
    assert {loop: band.tiles[loop] for loop in fix} == {loop: [tile] for loop, tile in fix.items()}
    assert "+" in band.schedule


def test_a_product_onto_old_contents_starts_from_zero():
    text = """
def f(A: i8[20, 40], B: i8[40, 18], C: i32[20, 18]):
    for i in range(20):
        for j in range(18):
            C[i, j] *= 3
        for k in range(40):
            for j in range(18):
                C[i, j] += A[i, k] * B[k, j]"""
    plan = agrees(text, inputs(text), "ascend910b", fix={"i": 16, "k": 32})
    assert [band.flows["C_product"] for band in plan.bands if "A" in band.flows] == [["L0C", "DDR"]]


def test_an_illegal_pin_is_refused_with_its_reason():
    text = (
        "def f(A: i32[8, 8], S: i32[8]):\n for i in range(8):\n  S[i] = 1\n  for k in range(8):\n   S[i] += A[i, k]\n"
    )
    kernel = read_nest(text, "nest", {})
    with pytest.raises(Infeasible, match=r"k cannot be tiled by 2: it stays whole .* ordered outside i"):
        planning(kernel, "scratchpad", {}, space_of(fix={"k": 2}, order="k,i"), "cycles", "auto", 1)


def test_the_checker_catches_an_illegal_tiling(monkeypatch):
    text = """
def f(X: i32[4, 8], Y: i32[4, 8]):
    for i in range(4):
        s: i32 = 0
        for j in range(8):
            s += X[i, j]
        for j in range(8):
            Y[i, j] = X[i, j] - s"""
    agrees(text, inputs(text), "scratchpad", fix={"j": 2})
    monkeypatch.setattr(legality._Nest, "check_dependences", lambda *_: None)
    with pytest.raises(AssertionError, match="runs before"):
        agrees(text, inputs(text), "scratchpad", fix={"j": 2})


def test_an_illegal_pin_names_the_two_accesses(write, cli):
    nest = "def f(A: i32[64, 64]):\n for i in range(1, 64):\n  for j in range(64):\n   A[i, j] = A[i - 1, 63 - j] + 1"
    result = cli("tile", write(nest), "--fix", "i=8", "--fix", "j=8")
    assert result.status == 1 and "from A[i, j] (line 4) to A[i - 1, -j + 63] (line 4)" in result.err
    assert "the nearest tiles that fit: --fix i=1 --fix j=8" in result.err
