"""Which sums of products reach the cube, and that each then computes what NumPy or Python does."""

import itertools
import math
import os
import re
from pathlib import Path

import numpy as np
import pytest

import autotile
from autotile.check.verification import check_rules
from autotile.frontends.source import load_kernel, shipped_kernels
from autotile.program.cube_match import cube_product
from autotile.rewrite.operands import stage_operands
from autotile.targets.reader import load_target
from tests.checks import lowered, simulate
from tests.products import CHIPS, EXTENTS, agrees, conv, inputs, matmul, nest, on_cube, random_product, summed


@pytest.fixture(params=CHIPS)
def chip(request, write):
    """With bands that start at no cost, so that even these small products are worth staging."""
    return write(f'base = "{request.param}"\nbarrier = 0\n', f"{request.param}.toml")


EINSUMS = [
    *(f"{a},{b}->{c}" for a, b, c in itertools.product(("mk", "km"), ("kn", "nk"), ("mn", "nm"))),
    *("bmk,bkn->bmn", "bkm,bnk->bnm", "mbk,nbk->mbn", "mkb,knb->mnb", "bgmk,bgnk->bgmn"),  # batches
    *("bmk,kn->bmn", "mk,bkn->bmn", "bgmk,bnk->bgmn", "bmk,gkn->bgmn"),  # that one side lacks
    *("pqk,kn->pqn", "mk,kpq->mpq", "mlk,lkn->mn", "mlk,kln->mn", "pkq,kn->qnp", "bmlk,qlkn->bmqn", "pml,lqn->pqmn"),
]


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("spec", EINSUMS)
@pytest.mark.sampled
def test_einsums(spec, target, write):
    a, b, kept = re.split(",|->", spec)
    tensors = f"A: f16{[EXTENTS[loop] for loop in a]}, B: f16{[EXTENTS[loop] for loop in b]}"
    update = f"acc += A[{', '.join(a)}] * B[{', '.join(b)}]"
    path = write(summed(tensors, kept, [loop for loop in a if loop not in kept], update))
    arrays = inputs(load_kernel(path, {}))
    plan, found = simulate(path, arrays, target)
    assert on_cube(plan) == len(plan.bands) == 1
    assert np.array_equal(found["Y"], np.einsum(spec, arrays["A"], arrays["B"], dtype=np.float32))


AB, F = "A: f16[19, 35], B: f16[35, 21]", "F: f16[17, 3, 3, 9]"
PRODUCT, TAP = "acc += A[m, k] * B[k, n]", "F[o, r, s, c]"
DIRECT = {
    "bias before": matmul(f"{AB}, Bias: f32[21]", PRODUCT, start="Bias[n]"),
    "bias after": matmul(f"{AB}, Bias: f32[21]", PRODUCT, result="acc + Bias[n]"),
    "residual and activation": matmul(f"{AB}, R: f16[19, 21]", PRODUCT, result="tanh(max(acc, 0) + R[m, n])"),
    "scaled and subtracted": matmul(AB, "acc -= 0.5 * A[m, k] * B[k, n]"),
    "onto its output": nest(f"{AB}, Y: f32[19, 21]", "over k m n:\n Y[m, n] += A[m, k] * B[k, n]"),
    "with itself": matmul("A: f16[21, 35]", "acc += A[m, k] * A[n, k]"),
    "offsets": matmul("A: f16[22, 40], B: f16[36, 30]", "acc += A[m + 3, k + 5] * B[k + 1, n + 2]"),
    "flattened": matmul("A: f16[665], B: f16[735]", "acc += A[35 * m + k] * B[21 * k + n]"),
    "every other row": matmul("A: f16[38, 35], B: f16[35, 21]", "acc += A[2 * m, k] * B[k, n]"),
    "heads in one axis": summed(
        "A: f16[19, 105], B: f16[21, 105]", "bmn", "k", "acc += A[m, 35 * b + k] * B[n, 35 * b + k]"
    ),
    "shared heads": summed("A: f16[4, 19, 35], B: f16[2, 35, 21]", "qmn", "k", "acc += A[q, m, k] * B[q // 2, k, n]"),
    "convolution": conv(f"X: f16[3, 9, 7, 9], {F}", f"acc += X[b, h + r, w + s, c] * {TAP}"),
    "strided": conv(f"X: f16[3, 15, 11, 9], {F}", f"acc += X[b, 2 * h + r, 2 * w + s, c] * {TAP}"),
    "dilated": conv(f"X: f16[3, 11, 9, 9], {F}", f"acc += X[b, h + 2 * r, w + 2 * s, c] * {TAP}"),
    "flipped": conv(f"X: f16[3, 9, 7, 9], {F}", f"acc += X[b, h + 2 - r, w + 2 - s, c] * {TAP}"),
    "1 x 1": summed("X: f16[3, 14, 10, 9], F: f16[17, 9]", "bhwo", "c", "acc += X[b, 2 * h, 2 * w, c] * F[o, c]"),
    "NCHW": summed(
        "X: f16[3, 9, 9, 7], F: f16[17, 9, 3, 3]", "bohw", "crs", "acc += X[b, c, h + r, w + s] * F[o, c, r, s]"
    ),
    "grouped": summed(
        "X: f16[9, 7, 18], F: f16[2, 17, 3, 3, 9]",
        "hwgo",
        "rsc",
        "acc += X[h + r, w + s, 9 * g + c] * F[g, o, r, s, c]",
    ),
    "gradient of a filter": summed(
        "X: f16[9, 7, 9], D: f16[7, 5, 17]", "orsc", "hw", "acc += X[h + r, w + s, c] * D[h, w, o]"
    ),
}


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("name", DIRECT)
@pytest.mark.sampled
def test_plain_operands(name, target, write):
    assert on_cube(agrees(DIRECT[name], target, write)) == 1


IMAGE, PIXEL = f"X: f16[3, 7, 5, 9], {F}", "X[b, h + r - 1, w + s - 1, c]"
INSIDE = "0 <= h + r - 1 < 7 and 0 <= w + s - 1 < 5"
PADDED = {
    "by a choice": conv(IMAGE, f"acc += ({PIXEL} if {INSIDE} else 0) * {TAP}"),
    "by a choice, widened": conv(IMAGE, f"acc += (f32({PIXEL}) if {INSIDE} else 0) * {TAP}"),
    "by a choice of the product": conv(IMAGE, f"acc += {PIXEL} * {TAP} if {INSIDE} else 0"),
    "by an if": conv(IMAGE, f"if {INSIDE}:\n acc += {PIXEL} * {TAP}"),
    "by a scalar": conv(IMAGE, f"x: f16 = 0\nif {INSIDE}:\n x = {PIXEL}\nacc += x * {TAP}"),
    "by named indices": conv(
        IMAGE,
        f"y: i32 = h + r - 1\nx: i32 = w + s\nif 0 <= y < 7 and 0 <= x - 1 < 5:\n acc += X[b, y, x - 1, c] * {TAP}",
    ),
    "by the edge": conv(IMAGE, f"acc += X[b, min(max(h + r - 1, 0), 6), min(max(w + s - 1, 0), 4), c] * {TAP}"),
    "by loop bounds": conv(IMAGE, f"acc += {PIXEL} * {TAP}")
    .replace("r in range(3)", "r in range(max(1 - h, 0), min(8 - h, 3))")
    .replace("s in range(3)", "s in range(max(1 - w, 0), min(6 - w, 3))"),
}


@pytest.mark.parametrize("name", PADDED)
@pytest.mark.sampled
def test_padding_makes_an_image_and_not_its_windows(name, chip, write):
    assert on_cube(agrees(PADDED[name], chip, write)) == 1
    if name != "by the edge":
        assert lowered(write(PADDED[name]), chip)[0].nest.kernel.tensors["X_operand"].shape == (3, 9, 7, 9)


SQUARE = "A: f16[19, 19], B: f16[19, 21], Y: f32[19, 21]"
STAGED = {
    "narrowed": matmul("A: f32[19, 35], B: f16[35, 21]", "acc += f16(A[m, k]) * B[k, n]"),
    "both narrowed": matmul("A: f32[35, 19], B: f32[21, 35]", "acc += f16(A[k, m]) * f16(B[n, k])"),
    "integer weights": matmul("A: f16[19, 35], B: i8[35, 21]", "acc += A[m, k] * f32(B[k, n])"),
    "computed": matmul(AB, "acc += max(A[m, k] - 1, 0) * B[k, n]"),
    "scaled by a channel": matmul(f"{AB}, S: f32[21]", "acc -= abs(A[m, k]) * B[k, n] * S[n]"),
    "weights scaled in groups": matmul(
        "A: f16[19, 35], B: i8[35, 21], S: f16[5, 21]", "x: f16 = B[k, n] * S[k // 8, n]\nacc += f32(A[m, k]) * x"
    ),
    "a named product": matmul(AB, "x: f16 = A[m, k]\ny: f32 = x * B[k, n]\nacc += y"),
    "a scalar that is also summed": nest(
        f"{AB}, Y: f32[19, 21], Z: f32[19]",
        "over m k:\n x: f32 = A[m, k] + 1\n Z[m] += x\n over n:\n  Y[m, n] += f16(x) * B[k, n]",
    ),
    "gathered": matmul(f"{AB}, I: i32[35]", "acc += A[m, k] * B[I[k], n]"),
    "wrapping round": matmul(
        "A: i8[19, 35], B: i8[35, 21], Z: i8[19]", "acc += i32(i8(A[m, k] - Z[m])) * B[k, n]", dtype="i32"
    ),
    "lower triangle": nest(SQUARE, "over m n:\n for k in range(m + 1):\n  Y[m, n] += A[m, k] * B[k, n]"),
    "strict upper triangle": nest(
        SQUARE, "over m:\n for k in range(m + 1, 19):\n  over n:\n   Y[m, n] += A[m, k] * B[k, n]"
    ),
    "two triangles": matmul(AB, f"if k >= m and k <= n + 14:\n {PRODUCT}"),
    "triangular result": nest(
        "A: f16[19, 35], Y: f32[19, 19]", "over m:\n for n in range(m + 1):\n  over k:\n   Y[m, n] += A[m, k] * A[n, k]"
    ),
    "a length for each batch": summed(
        "A: f16[3, 19, 35], B: f16[3, 35, 21]", "bmn", "k", "if k < 15 + 10 * b:\n acc += A[b, m, k] * B[b, k, n]"
    ),
    "stride 2, dilation 3, padded": summed(
        "X: f16[3, 37, 9], F: f16[17, 5, 9]",
        "bmo",
        "pc",
        "if 0 <= 2 * m + 3 * p - 6 < 37:\n acc += X[b, 2 * m + 3 * p - 6, c] * F[o, p, c]",
    ),
    "transposed convolution": summed(
        "X: f16[3, 11, 9], F: f16[17, 3, 9]",
        "bmo",
        "rc",
        "if (m + r) % 2 == 0:\n acc += X[b, (m + r) // 2, c] * F[o, r, c]",
    ),
}

# What the zeros of a skipped term multiply. The holes of a transposed convolution are no border.
FINITE = {"lower triangle": ["B"], "strict upper triangle": ["B"], "two triangles": ["A", "B"]}
FINITE |= {"transposed convolution": ["F"]}


@pytest.mark.parametrize("name", STAGED)
@pytest.mark.sampled
def test_staged_operands(name, chip, write):
    finite = FINITE.get(name, [])
    plan = agrees(STAGED[name], chip, write, finite=finite)
    assert on_cube(plan) == 1 and plan.finite == finite


@pytest.mark.parametrize(
    "text",
    [
        matmul("A: f32[19, 35], B: f16[35, 21]", PRODUCT),
        matmul(f"{AB}, G: f16[35]", "acc += (A[m, k] * G[k]) * B[k, n]"),
    ],
    ids=["mixed", "three factors"],
)
def test_an_operand_is_widened_and_never_narrowed(text, chip, write):
    assert on_cube(agrees(text, chip, write)) == ("f32" in load_target(chip).cube.types)


def test_an_operand_from_the_previous_step_is_staged_in_each_step(chip, write):
    body = """
        over b m n:
            acc: f32 = 0
            for k in range(21):
                acc += f16(H[b, m, k]) * B[k, n]
            H[b + 1, m, n] = min(max(acc, -2), 2)
        """
    plan = agrees(nest("H: f32[4, 19, 21], B: f16[21, 21]", body), chip, write)
    assert [band.outer for band in plan.bands if "S1_operand" in band.statements] == [["b"]]
    assert on_cube(plan) == 1


def test_four_bit_weights(write):
    text = matmul("A: i8[19, 35], B: i4[35, 21]", "acc += A[m, k] * i8(B[k, n])", dtype="i32")
    program, plan = lowered(write(text), write('base = "ascend910b"\nbarrier = 0\n', "chip.toml"))
    assert on_cube(plan) == 1 and program.nest.kernel.tensors["B_operand"].dtype.name == "i8"
    assert not any(check.faults for check in check_rules(program))


def test_two_products_share_an_operand(chip, write):
    body = "over m k n:\n Y[m, n] += abs(A[m, k]) * B[k, n]\n Z[m, n] += abs(A[m, k]) * C[k, n]"
    plan = agrees(nest(f"{AB}, C: f16[35, 21], Y: f32[19, 21], Z: f32[19, 21]", body), chip, write)
    assert on_cube(plan) and sum("operand" in name for band in plan.bands for name in band.statements) == 1


def test_what_the_source_never_reads_stays_out_of_the_sums(chip, write):
    path = write(STAGED["a length for each batch"])
    arrays = inputs(load_kernel(path, {}))
    arrays["A"][0, :, 15:] = arrays["B"][0, 15:] = np.nan
    assert np.isfinite(simulate(path, arrays, chip)[1]["Y"]).all()


LEFT_ALONE = {
    "plain": matmul(AB, PRODUCT),
    "matrix by vector": summed("A: f32[19, 35], B: f16[35, 2]", "mg", "k", "acc += f16(A[m, k]) * B[k, g]"),
    "dot products": matmul("A: f32[19, 21, 35], B: f16[35, 21]", "acc += f16(A[m, n, k]) * B[k, n]"),
    "outer products": summed("A: f32[19, 2], B: f16[2, 21]", "mn", "g", "acc += f16(A[m, g]) * B[g, n]"),
    "a narrow band": matmul(AB, f"if m <= k < m + 2:\n {PRODUCT}"),
    "a condition on all three loops": matmul(AB, f"if k < m + n:\n {PRODUCT}"),
    "a condition from data": matmul(f"{AB}, I: i32[35]", f"if I[k] > 0:\n {PRODUCT}"),
    "a product that wraps round": matmul("A: i8[19, 35], B: i8[35, 21]", "acc += i32(A[m, k] * B[k, n])", dtype="i32"),
    "wide integers": matmul("A: i16[19, 35], B: i8[35, 21]", PRODUCT, dtype="i32"),
    "a running sum that is read": matmul(
        f"{AB}, Z: f32[19, 21, 35]", "acc += abs(A[m, k]) * B[k, n]\nZ[m, n, k] = acc"
    ),
    "a triangular solve": nest(
        "A: f16[19, 19], X: f16[19, 21]",
        "over m n:\n acc: f32 = 0\n for k in range(m):\n  acc += A[m, k] * X[k, n]\n X[m, n] -= f16(acc)",
    ),
    "an operand that changes under it": matmul(AB, "acc += abs(A[m, k]) * B[k, n]\nA[m, k] += 1"),
    "a result stored as a band": nest(
        "A: f16[29, 35], Y: f32[19, 10]",
        "over m:\n for n in range(m, m + 10):\n  over k:\n   Y[m, n - m] += abs(A[m, k]) * A[n, k]",
    ),
    "a huge temporary": nest(
        "U: f16[9999], B: f16[9999, 21], Y: f32[9999, 21]",
        "for m in range(9999):\n for k in range(9999):\n  over n:\n   Y[m, n] += exp(U[m] - U[k]) * B[k, n]",
    ),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_left_alone(name, write):
    kernel, target = load_kernel(write(LEFT_ALONE[name]), {}), load_target("ascend910b")
    assert stage_operands(kernel, lambda statement: cube_product(statement, target) is not None) is kernel


@pytest.mark.parametrize("target", CHIPS)
def test_a_product_too_small_to_pay_for_a_band_is_left_alone(target, write):
    (band,) = autotile.tile(write(STAGED["narrowed"]), target).bands
    assert band.stages or band.levels == ["UB"]


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.sampled
def test_attention(causal, chip, write):
    text = shipped_kernels()["grouped_query_attention"].read_text()
    path = write(text.replace("range(T)", "range(i + 1)") if causal else text)
    sizes = {"B": 2, "H": 2, "G": 3, "S": 21, "T": 21, "D": 19}
    arrays = inputs(load_kernel(path, sizes))
    plan, found = simulate(path, arrays, chip, sizes=sizes, finite="V" if causal else None)
    q, k, v = (arrays[name].astype(float) for name in "QKV")
    weights = np.exp(np.einsum("bhgid,bhjd->bhgij", q, k) / math.sqrt(19)) * (np.tri(21) if causal else 1)
    expected = np.einsum("bhgij,bhjd->bhgid", weights / weights.sum(-1, keepdims=True), v)
    assert on_cube(plan) == 2
    np.testing.assert_allclose(found["O"], expected, atol=5e-3)


@pytest.mark.parametrize("height", [9, 10])
@pytest.mark.sampled
def test_resnet_layer(height, chip):
    sizes = {"N": 2, "H": height, "W": 7, "C": 11, "O": 19}
    arrays = inputs(load_kernel("resnet_conv", sizes))
    plan, found = simulate("resnet_conv", arrays, chip, sizes=sizes)
    padded = np.pad(arrays["X"].astype(float), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    assert on_cube(plan) == 1
    assert np.array_equal(
        found["Y"], np.maximum(np.einsum("nhwcrs,orsc->nhwo", windows, arrays["F"]) + arrays["Bias"], 0)
    )


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize(("name", "products"), [("grouped_query_attention", 2), ("resnet_conv", 1)])
def test_shipped_layers_are_on_the_cube(name, products, target):
    assert on_cube(autotile.tile(name, target)) == products


def test_a_stored_plan_that_stages_nothing_still_opens(cli):
    stored = Path(__file__).parents[1] / "stored"
    assert on_cube(autotile.tile(str(stored / "unstaged.nest"))) == 1
    result = cli("verify", stored / "unstaged.nest", "--plan", stored / "unstaged.json")
    assert result.status == 0, result.err


@pytest.mark.parametrize("seed", range(int(os.environ.get("AUTOTILE_FUZZ", 24))))
@pytest.mark.sampled
def test_random_products(seed, write):
    chip = write(f'base = "{CHIPS[seed % 2]}"\nbarrier = 0\n', "chip.toml")
    agrees(random_product(seed), chip, write, finite="A_operand,B_operand,U_operand,V_operand")


def test_a_long_batch_of_short_matrices_forms_one_side(write):
    nest = """
        def f(A: f16[256, 7, 96], W: f16[96, 300], C: f32[256, 7, 300]):
            for b in range(256):
                for m in range(7):
                    for n in range(300):
                        C[b, m, n] = 0
                        for k in range(96):
                            C[b, m, n] += A[b, m, k] * W[k, n]
    """
    best = autotile.tile(path := write(nest))
    assert best.bands[0].merged == ["b", "m"] and best.cycles <= autotile.tile(path, fix={"b": 11}).cycles
