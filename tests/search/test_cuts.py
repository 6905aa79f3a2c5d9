"""Bands come from a shortest path, wait only for what they depend on, and step through recurrences on each core."""

import itertools
import json
import random

import pytest
from msgspec import structs

import autotile
from autotile.check.hazards import SyncRules
from autotile.ir.tile_program import Barrier
from benchmarks.spelled_kernels import nest, recurrent_layer, with_sizes
from tests.checks import lowered, needs_c, needs_triton, verified
from tests.spelled import assert_agrees_with_python_when_respelled


def perceptron(rows, width):
    def layer(k):
        product = f"s{k}: f32 = 0", (f"k:{width}", f"s{k} += T{k}[m, k] * W[{k}, k, n]")
        return f"m:{rows} n:{width}", *product, f"T{k + 1}[m, n] = max(s{k}, 0)"

    shape = f"f16[{rows}, {width}]"
    tensors = f"T0: {shape}, W: f16[3, {width}, {width}], T3: {shape}"
    return nest(tensors, f"T1: {shape}", f"T2: {shape}", *map(layer, range(3)))


@pytest.mark.parametrize(("rows", "width", "target"), [(8, 512, "ascend950"), (512, 384, "ascend910b")])
def test_no_choice_of_two_cuts_beats_the_path(rows, width, target):
    text = perceptron(rows, width)
    best = autotile.tile(text, target)
    assert best.status == "optimal"
    for cut in itertools.combinations(["S2", "S3", "S5", "S6"], 2):
        assert best.cycles <= autotile.tile(text, target, cut=cut).cycles


def test_the_order_of_independent_nests_does_not_matter():
    tensors = "X: f32[1024, 768], U: f32[1024], V: f32[768], Y: f32[1024, 768]"
    rows = "r:1024", "U[r] = 0", ("c:768", "U[r] += X[r, c]")
    columns = "c:768", "V[c] = 0", ("r:1024", "V[c] += X[r, c]")
    last = "r:1024 c:768", "Y[r, c] = X[r, c] - U[r] - V[c]"
    one, other = (autotile.tile(nest(tensors, *sums, last)).cycles for sums in ((rows, columns), (columns, rows)))
    assert one == pytest.approx(other, rel=0.01)


TENSORS = "X: f16[512, 512], Y: f16[512, 512], U: f32[300, 4096], V: f32[300]"
EXPONENTIALS, SUMS = ("r:512 c:512", "Y[r, c] = exp(X[r, c])"), ("p:300", "V[p] = 0", ("q:4096", "V[p] += U[p, q]"))
INDEPENDENT = nest(TENSORS, EXPONENTIALS, SUMS)
DEPENDENT = nest(TENSORS, EXPONENTIALS, ("p:300", "V[p] = Y[0, p]", ("q:4096", "V[p] += U[p, q]")))


def test_an_independent_band_waits_for_no_other_core():
    program, plan = verified(INDEPENDENT, cut="S1")
    alone = [autotile.tile(nest(TENSORS, block)).cycles for block in (EXPONENTIALS, SUMS)]
    assert [band.independent for band in plan.bands] == [False, True] and plan.cycles == sum(alone)
    assert [node for node in program.program.body if isinstance(node, Barrier)] == [Barrier(local=True)]
    stored = json.loads(plan.to_json())
    for given in (stored, stored | {"mapping": None}):
        assert f"\n{plan.cycles:,} modelled cycles" in autotile.explain(INDEPENDENT, plan=given)


def test_a_band_that_shares_a_tensor_waits_and_the_checker_insists():
    program, plan = lowered(DEPENDENT, cut="S1")
    assert not any(band.independent for band in plan.bands)
    body = tuple(Barrier(local=True) if isinstance(node, Barrier) else node for node in program.program.body)
    faults = SyncRules(structs.replace(program.program, body=body), program.target).hazards()
    assert list(faults) == ["no barrier separates band 1 from band 0"]


def streams(first, second, columns):
    tensors = f"X: f16[M, {columns}], Y: f16[M, {columns}], U: f16[N, {columns}], V: f16[N, {columns}]"
    nests = (f"r:M c:{columns}", "Y[r, c] = exp(X[r, c])"), (f"p:N q:{columns}", "V[p, q] = U[p, q] * 3")
    return with_sizes({"M": first, "N": second}, nest(tensors, *nests))


def test_loops_of_unequal_length_share_a_band():
    assert autotile.tile(streams(4096, 4080, 16)).cycles <= autotile.tile(streams(4096, 4096, 16)).cycles


@pytest.mark.parametrize("seed", range(9))
def test_a_stretched_band_agrees_with_python(seed):
    draw = random.Random(seed)
    text = streams(draw.randint(40, 90), draw.randint(30, 90), draw.choice([16, 32]))
    plan = assert_agrees_with_python_when_respelled(text, ["ascend910b", "ascend910", "ascend950"][seed % 3])
    assert len(plan.bands) == 1 or plan.target == "ascend910"
    assert f"\n{plan.cycles:,} modelled" in autotile.explain(text, plan.target, plan=json.loads(plan.to_json()))


STATE = "X: f16[T, B, N], W: f16[N, N], Y: f16[T, B, N], H: f32[B, N]"
RECURRENCES = {
    "through its output": recurrent_layer(min)[1]["batch outside"],
    "a state that is cast": nest(
        STATE,
        (
            "b:B t:T",
            "z: f32[N]",
            ("n:N", "z[n] = 0", ("k:N", "z[n] += f16(H[b, k]) * W[n, k]")),
            ("n:N", "H[b, n] = tanh(z[n] / 4 + X[t, b, n]) + H[b, n] / 2", "Y[t, b, n] = f16(H[b, n])"),
        ),
    ),
    "a state that products add to": nest(
        STATE.replace("H: f32[B, N]", "H: f32[N, N]"),
        (
            "t:T",
            ("b:B n:N", "s: f32 = 0", ("k:N", "s += X[t, b, k] * f16(H[k, n] / 64)"), "Y[t, b, n] = f16(tanh(s))"),
            ("k:N n:N b:B", "H[k, n] += X[t, b, k] * Y[t, b, n]"),
        ),
    ),
}


def steps_on_each_core(plan):
    return [(bool(band.stages), band.outer) for band in plan.bands] == [(True, [])]


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_recurrence_through_a_product_needs_no_barrier(name):
    text = with_sizes({"T": 64, "B": 64, "N": 128}, RECURRENCES[name])
    plan = autotile.tile(text)
    assert steps_on_each_core(plan) and plan.cycles < 0.6 * autotile.tile(text, mixed=False).cycles
    stored = json.loads(plan.to_json())
    for given in (stored, stored | {"mapping": None}):
        assert f"\n{plan.cycles:,} modelled cycles" in autotile.explain(text, plan=given)


@pytest.mark.parametrize("target", ["ascend910b", "ascend950", "ascend910"])
@pytest.mark.parametrize("name", RECURRENCES)
def test_its_steps_agree_with_python(name, target):
    text = with_sizes({"T": 3, "B": 35, "N": 36}, RECURRENCES[name])
    chip = {"base": target, "barrier": 10**6, "vector": {"cores": 1}}
    bands = assert_agrees_with_python_when_respelled(text, chip).bands
    assert any(band.stages for band in bands) and not any(band.outer for band in bands)


@pytest.mark.parametrize("backend", [pytest.param("c", marks=needs_c), pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("name", RECURRENCES)
@pytest.mark.sampled
def test_back_ends_step_through_it(name, backend):
    assert autotile.verify(with_sizes({"T": 6, "B": 64, "N": 128}, RECURRENCES[name]), backend=backend).ok


def test_unrelated_steps_over_the_same_loops_may_be_parted():
    tensors = ", ".join(f"{name}: f32[700, 700]" for name in "ABCE")
    text = nest(tensors, ("i:700 j:700", "C[j, i] = B[i, j] * 2"), ("i:700 j:700", "A[j, i] = E[i, j] + 1"))
    assert autotile.tile(text).cycles <= autotile.tile(text, cut="S1").cycles


def test_a_band_may_end_before_a_broadcast_over_short_rows():
    tensors = "A: i64[N, 3], B: i64[N, 3], G: f32[3], Y: f32[N, 3]"
    steps = "x: f32 = f32(i32(A[r, c] * B[r, c]))", "Y[r, c] = x * G[c]"
    text = with_sizes({"N": 100_000}, nest(tensors, ("r:N c:3", *steps)))
    assert autotile.tile(text).cycles <= autotile.tile(text, cut="S1").cycles


def test_the_floor_sees_a_product_in_a_row_of_scratch():
    tensors = "A: f16[300, 200], B: f16[200, 520], C: f32[300, 520]"
    body = ("n:520", "row[n] = 0"), ("k:200 n:520", "row[n] += A[m, k] * B[k, n]"), ("n:520", "C[m, n] = row[n]")
    plan = autotile.tile(nest(tensors, "row: f32[520]", ("m:300", *body)))
    assert plan.floor <= plan.cycles
