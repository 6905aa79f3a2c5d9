"""Each term of the model, alone: what it adds to a plan's cycles, and which tiles it favours."""

import math

import pytest

import autotile

COPY = "R, C = 64, 64\ndef f(X: f32[R, C], Y: f32[R, C]):\n for r in range(R):\n  for c in range(C):\n   Y[r, c] = {}\n"
SCALE = COPY.format("X[r, c] * 2")
COLUMN_SUM = """
R, C = 1024, 4096
def f(X: f32[R, C], Y: f32[C]):
    for c in range(C):
        Y[c] = 0
        for r in range(R):
            Y[c] += X[r, c]
"""
TOTAL = "N = 65536\ndef f(X: f32[N], Y: f32[1]):\n Y[0] = inf\n for i in range(N):\n  Y[0] = min(Y[0], X[i])\n"


def chip(base="ascend910b", **keys):
    return {"base": base, **keys}


def cycles(kernel, target="ascend910b", **options):
    return autotile.tile(kernel, target, **options).cycles


def test_each_trip_of_a_loop_waits_for_its_load():
    options = {"sizes": {"R": 100, "C": 32}, "fix": {"r": 1, "c": 32}, "cores": 1}
    slower = chip(overlap_loss=0, path={"DDR->UB": {"latency": 1200}})
    assert cycles(SCALE, slower, **options) - cycles(SCALE, chip(overlap_loss=0), **options) == 1000 * (100 + 1)


@pytest.mark.parametrize(("rows", "cores"), [(1, 48), (4, 16), (64, 1)])
def test_each_core_with_a_job_costs_its_start(rows, cores):
    pins = {"fix": {"r": rows, "c": 64}, "split": {"r": 64 // rows}}
    assert cycles(SCALE, **pins) - cycles(SCALE, chip(core_start=0), **pins) == 33 * cores


def test_a_short_band_starts_no_more_cores_than_pay():
    fix = {"r": 1, "c": 64}
    assert cycles(SCALE, fix=fix) <= 1.01 * min(cycles(SCALE, fix=fix, cores=cores) for cores in range(1, 49))


def test_a_small_problem_takes_few_cores():
    assert autotile.tile(SCALE, sizes={"R": 16, "C": 16}).bands[0].cores == 1
    assert 4 <= autotile.tile(TOTAL).bands[0].cores <= 16


def test_rows_cost_more_the_further_they_are_off_the_grid():
    """On a 910B4, these widths ran in 10.0, 13.3, 22.2 and 35.1 us (mindspore-ai/akg@6ec75bdf)."""
    times = [cycles(COLUMN_SUM, fix={"c": width}, split="none") for width in (128, 64, 32, 103)]
    assert times == sorted(times)
    assert times[-1] > 2 * times[0]
    assert autotile.tile(COLUMN_SUM).bands[0].tiles["c"][0] % 128 == 0


@pytest.mark.parametrize("target", ["ascend910b", "ascend950"])
def test_a_working_set_within_the_cache_moves_faster(target):
    small, large = ({"R": rows, "C": 4096} for rows in (1000, 100_000))
    uncached = chip(target, cache={"share": 0})
    assert cycles(SCALE, target, sizes=small) < 0.8 * cycles(SCALE, uncached, sizes=small)
    assert cycles(SCALE, target, sizes=large) == pytest.approx(cycles(SCALE, uncached, sizes=large), rel=0.04)


def test_weights_come_from_ddr_however_small():
    sizes, target = {"M": 16, "N": 4096, "K": 4096}, autotile.load_target("ascend910b")
    assert cycles("matmul", sizes=sizes) > 2 * 4096 * 4096 / target.bus_rate("DDR")


@pytest.mark.parametrize(
    ("body", "cold"),
    [
        (["Y[r] += X[r, c] * G[c]"], True),
        (["t: f32 = X[r, c] * G[c]", "Y[r] += t"], True),
        (["Y[r] += (X[r, c] - G[r]) * (X[r, c] - G[r])"], False),
        (["t: f32 = X[r, c] - G[r]", "Y[r] += t * t"], False),
        (["Y[r] += X[r, c] * G[r]"], False),
        (["Y[r] += X[r, c] + G[c]"], False),
    ],
)
def test_only_a_weighted_sum_has_cold_inputs_however_it_is_spelled(body, cold):
    head = "def f(X: f32[2048, 2048], G: f32[2048], Y: f32[2048]):\n for r in range(2048):\n  for c in range(2048):"
    from_ddr = 4 * 2048 * 2048 / autotile.load_target("ascend950").bus_rate("DDR")
    assert (cycles("\n   ".join([head, *body]), "ascend950") > from_ddr) == cold


@pytest.mark.parametrize("target", ["ascend910b", "ascend950"])
def test_a_transposition_takes_no_rows_of_one_block(target):
    tiles = autotile.tile("transpose", target, sizes={"M": 2064, "N": 1000}).bands[0].tiles
    assert min(tiles["i"][0], tiles["j"][0]) > 16


def test_rings_stay_off_the_bus_of_the_vector_cores():
    assert cycles("w4a8", mixed=True) < cycles("w4a8", chip(cache={"bus": "vector"}), mixed=True)


def test_parts_wait_for_a_join_and_not_for_a_launch():
    options = {"split": {"i": 8}, "fix": {"i": 8192}}
    assert cycles(TOTAL, chip(join=1500), **options) - cycles(TOTAL, **options) == 1000
    assert cycles(TOTAL, chip(barrier=10**6), **options) == cycles(TOTAL, **options)


@pytest.mark.parametrize(("function", "start", "repeat"), [("erf", 470, 39), ("tanh", 154, 10)])
def test_a_function_has_its_own_start(function, start, repeat):
    options = {"sizes": {"R": 1, "C": 4096}, "fix": {"c": 4096}}
    target = chip(overlap_loss=0, path={name: {"rate": 1e6} for name in ("DDR->UB", "UB->DDR")})
    dear, plain = (COPY.format(f"{name}(X[r, c])") for name in (function, "abs"))
    assert cycles(dear, target, **options) - cycles(plain, target, **options) >= start - 30 + (repeat - 1) * 64


def test_instructions_in_progress_at_once_share_their_cycles():
    kernel, options = COPY.format("erf(X[r, c])"), {"sizes": {"R": 4096, "C": 4096}, "cores": 1}
    one, two = (cycles(kernel, chip("ascend950", vector={"issue": issue}), **options) for issue in (1, 2))
    assert one / two == pytest.approx(2, rel=0.05)


def test_a_partial_tile_must_win_by_a_margin():
    sizes, target = {"R": 1000, "C": 1024}, autotile.load_target("ascend910b")
    margins = [
        cycles(SCALE, sizes=sizes, fix=fix) - cycles(SCALE, chip(tail_loss=0), sizes=sizes, fix=fix)
        for fix in ({"r": 8, "c": 1024}, {"r": 7, "c": 1024})
    ]
    assert margins == [0, pytest.approx(math.ceil(0.01 * 8 * 1000 * 1024 / target.bus_rate("DDR")), abs=1)]
