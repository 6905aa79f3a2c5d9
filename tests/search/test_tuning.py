"""Scratch, the verdict on pins, one tiling for many sizes, and i4."""

import itertools
import json
import re

import numpy as np
import pytest

import autotile
from autotile.api.planning import planning
from autotile.ir.pins import Pins
from autotile.ir.space import Allowed, Rules, Space
from autotile.search.plans import best_plans
from tests.checks import simulate, verified

DOUBLE = "def f(X: f32[T, 64], Y: f32[T, 64]):\n for t in range(T):\n  for d in range(64):\n   Y[t, d] = X[t, d] * 2"


def test_scratch_grows_with_a_tile_and_is_stored_with_the_plan(cli, write):
    nest, scratch = write(DOUBLE), ["--scratch", "UB=10240*t + 3*t*d", "--scratch", "UB=100"]
    command = ["tile", nest, "-D", "T=999", "--fix", "d=64", "--copies", 2, *scratch]
    fitting, refused = cli(*command, "--fix", "t=17"), cli(*command, "--fix", "t=18")
    row = 4 * 256 + 10240 + 192
    assert json.loads(fitting.out)["bands"][0]["peak"] == {"UB": 17 * row + 128}
    assert refused.status == 1 and f"UB needs {18 * row + 128} B" in refused.err and "--fix t=17" in refused.err
    assert cli("verify", nest, "--plan", write(fitting.out)).status == 0
    assert cli("verify", nest, "--plan", write(fitting.out.replace('"t": [17]', '"t": [18]'))).status == 1


def test_the_solver_and_a_tiling_function_leave_room_for_scratch(write):
    options = {"sizes": {"M": 100, "N": 300, "K": 99}, "scratch": {"L0C": "1024*m", "L1": "64*m*k"}}
    plan = verified("matmul", **options)[1]
    assert plan.bands == autotile.tile("matmul", solver="exhaustive", **options).bands
    function = autotile.tiling_function(write(DOUBLE), sizes={"T": (1, 9999)}, scratch={"UB": "50000*t"})
    band = function.plan(T=9999).bands[0]
    assert band.tiles["t"][0] <= 3 and band.buffers[-1].bytes >= 50000 * band.tiles["t"][0]


@pytest.mark.parametrize(
    ("scratch", "cause"),
    [("UB", "MEMORY=BYTES"), ("UB=4-r", "write bytes"), ("Ub=4", "'UB'"), ("UB=4*x", "loop 'x'"), ("L1=4", "no band")],
)
def test_wrong_scratch_is_refused(scratch, cause, cli):
    result = cli("tile", "softmax", "--scratch", scratch)
    assert result.status == 2 and cause in result.err


def test_a_ring_takes_no_scratch(cli):
    result = cli("tile", "grouped", "--scratch", "DDR=100")
    assert result.status == 2 and "unknown memory 'DDR'" in result.err


def test_a_numbered_pin_may_suit_only_a_cut_band():
    first, second = autotile.tile("decode", fix={"0.j": 1, "1.j": 32}).bands[:2]
    assert (first.tiles["j"], second.tiles["j"][0]) == ([1], 32)


@pytest.mark.parametrize(("pin", "cause"), [("k@UB=64", "k has no UB tile"), ("m=128,n=256", "repeat --fix")])
def test_a_wrong_pin_gets_its_own_cause(pin, cause, cli):
    assert cause in cli("tile", "grouped", "--fix", pin).err


def test_with_no_reuse_the_peak_is_the_sum():
    shared, apart = (verified("softmax", sizes={"R": 9}, fix={"r": 2}, reuse=own)[1].bands[0] for own in (True, False))
    assert shared.peak["UB"] < apart.peak["UB"] == sum(own.bytes * own.copies for own in apart.buffers)


def test_explain_says_what_the_pins_cost_and_which_to_free(cli):
    pins = {"m": 32, "n": 256}
    text = cli("explain", "matmul", "--fix", "m=32", "--fix", "n=256").out
    pinned, best = autotile.tile("matmul", fix=pins).cycles, autotile.tile("matmul").cycles
    freed = {loop: autotile.tile("matmul", fix={k: v for k, v in pins.items() if k != loop}).cycles for loop in pins}
    loop = min(freed, key=freed.get)
    assert f"The pins cost {pinned / best:.2f}x the optimum of {best:,}" in text
    assert re.search(rf"free --fix {loop}={pins[loop]}\.\n(.|\n)*--fix {loop}=\d+ +{freed[loop]:,}", text)
    assert "The pins cost nothing" in cli("explain", "matmul", "--cores", 24).out
    assert "The pins" not in cli("explain", "matmul").out


def test_one_tiling_for_many_sizes_equals_brute_force(write, cli):
    nest, counts = write(DOUBLE), (3, 20, 150)
    found = json.loads(cli("tile", nest, "-D", "T=3,20,150", "--cores", 4, "--fix", "d=64").out)

    def cycles(count, **fix):
        return autotile.tile(nest, sizes={"T": count}, cores=4, fix={"d": 64} | fix).cycles

    optima = {count: cycles(count) for count in counts}
    costs = {t: sum(cycles(count, t=t) / optima[count] for count in counts) for t in range(1, 41)}
    (tile,) = found["bands"][0]["tiles"]["t"]
    assert found["status"] == "optimal" and costs[tile] == min(costs.values()) == pytest.approx(found["cost"])
    assert [(own["cycles"], own["optimum"]) for own in found["regrets"]] == [
        (cycles(n, t=tile), optima[n]) for n in counts
    ]


@pytest.mark.parametrize(
    ("kernel", "given"),
    [
        ("matmul_bias_gelu", {"M": [1, 300], "N": 128, "K": 128}),
        ("w4a8", {"M": [1, 16, 2048]}),
        ("grouped", {"M": [1, 16, 2048]}),
        ("swiglu_quant", {"E": 4, "T": [1, 64], "K": 256, "N": 256}),
    ],
)
@pytest.mark.sampled
def test_the_pins_of_a_common_tiling_give_its_cycles_at_each_size(kernel, given, cli):
    found = autotile.common_tiles(kernel, sizes=given)
    assert found["bands"][0]["levels"][0] == "L1"
    for own in found["regrets"]:
        sizes = [f"-D{name}={size}" for name, size in own["sizes"].items()]
        assert json.loads(cli("tile", kernel, *sizes, *found["pins"].split()).out)["cycles"] == own["cycles"]
    assert found["lower_bound"] <= found["cost"] and min(own["regret"] for own in found["regrets"]) >= 0


def test_allowed_tiles_give_the_best_of_those_pinned_one_by_one():
    sizes, powers = {"M": 200, "N": 100, "K": 16}, (32, 64, 128)
    space = Space(Pins(cores=2), rules=Rules(allowed=(Allowed(None, None, None, powers),), equal_levels=True))
    plan = best_plans(planning("matmul", None, sizes, space, "cycles", "auto", 1), 1)[0]
    each = (
        autotile.tile("matmul", sizes=sizes, cores=2, fix={"m": (m, m), "n": (n, n)})
        for m, n in itertools.product(powers, powers)
    )
    assert plan.cycles == min(own.cycles for own in each) and plan.bands[0].tiles["m"][0] in powers


@pytest.mark.parametrize("shape", [(3, 33, 51), (200, 300, 520)])
def test_weights_of_four_bits_match_numpy(shape, write):
    nest = """
        def w4a8(A: i8[M, K], W: i4[K, N], C: i32[M, N], V: i4[K, N]):
            for m in range(M):
                for n in range(N):
                    C[m, n] = 0
                    for k in range(K):
                        C[m, n] += A[m, k] * i8(W[k, n])
            for k in range(K):
                for n in range(N):
                    V[k, n] = max(W[k, n], -3)
    """
    (m, n, k), draw = shape, np.random.default_rng(0)
    arrays = {"A": draw.integers(-128, 128, (m, k), np.int8), "W": draw.integers(-8, 8, (k, n), np.int8)}
    outputs = simulate(write(nest), arrays, sizes={"M": m, "N": n, "K": k})[1]
    np.testing.assert_array_equal(outputs["C"], arrays["A"].astype(int) @ arrays["W"])
    np.testing.assert_array_equal(outputs["V"], np.maximum(arrays["W"], -3), strict=True)
    with pytest.raises(autotile.InputError, match="W has values that i4 cannot hold"):
        simulate(write(nest), arrays | {"W": arrays["W"] + 1}, sizes={"M": m, "N": n, "K": k})


TWO_PRODUCTS = """
    def two(A: f16[96, 256], B: f16[256, 128], C: f16[96, 128], D: f16[128, 96]):
        for m in range(96):
            for n in range(128):
                first: f32 = 0
                for k in range(256):
                    first += A[m, k] * B[k, n]
                C[m, n] = f16(first)
        for m in range(128):
            for n in range(96):
                second: f32 = 0
                for k in range(256):
                    second += B[k, m] * A[n, k]
                D[m, n] = f16(second)
"""


@pytest.mark.parametrize("band", [0, 1])
@pytest.mark.parametrize(
    ("pin", "holds"),
    [
        (lambda n: {"order": f"{n}.n,{n}.m"}, lambda band: band.order == ["n", "m", "k"]),
        (lambda n: {"copies": {"*": 2, f"{n}.*": 3}}, lambda band: band.buffers[0].copies == 3),
        (lambda n: {"copies": {f"{n}.L0B": 4}}, lambda band: any(own.copies == 4 for own in band.buffers)),
        (lambda n: {"hoist": {"*": 0, f"{n}.A": 1}}, lambda band: any(own.hoist for own in band.buffers)),
        (lambda n: {"bypass": f"{n}.A"}, lambda band: "L1" not in band.flows["A"]),
        (lambda n: {"transpose": f"{n}.A"}, lambda band: any(own.transposed for own in band.buffers)),
    ],
    ids=["order", "copies", "copies of a memory", "hoist", "bypass", "transpose"],
)
def test_a_pin_for_one_band_leaves_the_other(pin, holds, band, write):
    _, plan = verified(
        write(TWO_PRODUCTS), cut="S3", split="none", fix={"m": 32, "n": 32, "k": 64}, **{"hoist": 0} | pin(band)
    )
    assert [holds(own) for own in plan.bands] == [band == 0, band == 1]


@pytest.mark.parametrize(
    ("pin", "cause"),
    [("--copies=2.L1=1", "names band 2, and the last is 0"), ("--hoist=0.Z=1", "in band 0, unknown tensor 'Z'")],
)
def test_a_pin_for_one_band_must_find_its_place(pin, cause, cli):
    result = cli("tile", "matmul", pin)
    assert result.status == 2 and cause in result.err
