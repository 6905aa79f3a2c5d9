"""What `verify` makes of results: drift, rounding that the source amplifies, and runs that cannot judge."""

import numpy as np
import pytest

from autotile.check import samples
from autotile.check.verification import verify
from autotile.ir.expr import Op, cast, literal
from autotile.ir.tile_program import Compute
from autotile.program import rewriting
from tests.checks import lowered
from tests.corruptions import corrupted, nodes

# With more columns than rows, those past the rank are rounding errors, scaled up to length 1.
GRAM_SCHMIDT = """
def f(A: f64[6, 9], R: f64[9, 9], Q: f64[6, 9]):
    for k in range(9):
        norm: f64 = 0
        for i in range(6):
            norm += A[i, k] * A[i, k]
        R[k, k] = sqrt(norm)
        for i in range(6):
            Q[i, k] = A[i, k] / R[k, k]
        for j in range(k + 1, 9):
            R[k, j] = 0
            for i in range(6):
                R[k, j] += Q[i, k] * A[i, j]
            for i in range(6):
                A[i, j] = A[i, j] - Q[i, k] * R[k, j]
"""
# Y is the rounding error of a sum, and Z is steady.
CANCELLING = """
def f(X: f32[16, 4096], Y: f32[16], Z: f32[16]):
    for i in range(16):
        up: f32 = 0
        down: f32 = 0
        for j in range(4096):
            up += exp(X[i, j])
            down += exp(X[i, 4095 - j])
        Y[i] = up - down
        Z[i] = up * 3
"""


def results(program, plan, budget=np.inf):
    return next(check for check in verify(program, plan, budget) if check.name == "results")


def scaled(program, tensor, factor):
    """The program, with what it computes into this tensor off by a factor."""

    def change(band):
        def scale(compute):
            value = Op("mul", (compute.value, cast(literal(factor), compute.value.dtype)), compute.value.dtype)
            return {"value": value} if band.buffers[compute.write.tensor].tensor == tensor else {}

        return nodes(Compute, scale)(band)

    return corrupted(program, change)


@pytest.mark.parametrize("budget", [0, np.inf], ids=["sampled", "whole"])
def test_rounding_that_the_source_amplifies_is_named_and_passes(budget, write):
    check = results(*lowered(write(CANCELLING), fix={"j": 64}, split="none"), budget)
    assert check.verdict == ("noisy" if budget else "ok") and ("amplifies rounding" in check.note) == bool(budget)


@pytest.mark.parametrize(("tensor", "factor"), [("Z", 1.002), ("Y", 1e6)])
def test_noise_excuses_neither_other_elements_nor_larger_errors(tensor, factor, write):
    program, plan = lowered(write(CANCELLING), fix={"j": 64}, split="none")
    (fault,) = results(scaled(program, tensor, factor), plan).faults
    assert f"{tensor}[" in fault


def test_a_chaotic_recurrence(write):
    program, plan = lowered(write(GRAM_SCHMIDT), "scratchpad", fix={"i": 2})
    assert results(program, plan).verdict == "noisy"
    assert results(scaled(program, "Q", 1 + 1e-7), plan).faults


SQUARES = """
def f(X: bf16[30000, C], Y: bf16[C]):
    for c in range(C):
        Y[c] = 0
        for r in range(30000):
            Y[c] += X[r, c] * X[r, c]
"""


@pytest.fixture
def drifting(write, monkeypatch):
    """A plan that is made with no rewrite, and so rounds its sum to bf16 after every tile."""
    monkeypatch.setattr(rewriting, "with_wide_sums", lambda kernel: kernel)
    monkeypatch.setattr(rewriting, "with_vector_types", lambda kernel, *_: kernel)
    return lowered(write(SQUARES), sizes={"C": 32}, fix={"r": 300, "c": 16}, split="none")


@pytest.mark.parametrize("budget", [0, np.inf], ids=["sampled", "whole"])
def test_a_sum_that_is_kept_in_16_bits_drifts(budget, drifting):
    assert "Y[" in results(*drifting, budget).faults[0]


def test_a_sample_too_short_for_drift_is_inconclusive(drifting, monkeypatch):
    monkeypatch.setattr(samples, "_DRIFT_WORK", 1e5)
    check = results(*drifting, 0)
    assert check.verdict == "inconclusive" and "sums Y in 16 bits" in check.note


@pytest.mark.parametrize("size", [8, 1 << 32], ids=["whole", "sampled"])
@pytest.mark.parametrize("body", ["Y[i] = exp(X[i] + 99)", "Y[i] = max(X[i] - 5, 0)", "if X[i] > 5: Y[i] = X[i]"])
def test_results_that_could_show_no_fault_are_inconclusive(body, size, write, cli):
    result = cli("verify", write(f"def f(X: f16[N], Y: f16[N]):\n for i in range(N):\n  {body}"), "-D", f"N={size}")
    (row,) = (line.split() for line in result.out.splitlines() if line.startswith("results"))
    assert result.status == 0 and row[1] == "inconclusive" and "not all of the plan could be checked" in result.err


def test_one_output_does_not_vouch_for_another(write):
    nest = "def f(X: f32[8], Y: f32[8], Z: f32[8]):\n for i in range(8):\n  Y[i] = X[i]\n  Z[i] = max(X[i] - 5, 0)"
    check = results(*lowered(write(nest)))
    assert check.verdict == "inconclusive" and "every result of Z" in check.note


def test_a_kernel_that_only_clears_is_judged(write):
    assert results(*lowered(write("def f(Y: f32[64]):\n for i in range(64):\n  Y[i] = 0"))).verdict == "ok"


def test_a_range_of_sizes_shows_what_is_inconclusive(write, cli):
    nest = write("def f(X: f32[N], Y: f32[N]):\n for i in range(N):\n  Y[i] = max(X[i] - 5, 0)")
    result = cli("verify", nest, "-D", "N=100..200")
    assert result.status == 0 and "inconclusive" in result.out and " ok " not in result.out
