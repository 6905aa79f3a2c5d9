"""The one planner against the GEMM and vector formulas, written out apart."""

import math

import pytest

import autotile

EXPERTS = {"m": (128, 128), "n": (256, 256), "k": (256, 64)}
PLAIN = {"copies": 2, "hoist": 0, "split": "none"}  # the structure that the formulas describe


def gemm_cycles(M, N, K, m, n, k, m0, n0, k0, e=2, c=4096, out=2, cores=24, mhz=1850):
    tiles = math.ceil(M / m) * math.ceil(N / n)
    waves, q, d = math.ceil(tiles / cores), math.ceil(K / k), math.ceil(m / m0) * math.ceil(n / n0)
    q0 = d * q * math.ceil(k / k0)
    copies = [
        (rows, rows * width * e, 2 if 512 % (width * e) and width * e % 512 else 1) for rows, width in ((m, k), (k, n))
    ]
    t0 = math.ceil(M / 128) * math.ceil(N / 256)
    phi = min(1, max(cores / t0, (M + N) / (t0 * (min(M, 128) + min(N, 256)))))
    step = sum(20 + u * (3 * rows + size / 400) for rows, size, u in copies)
    miss = phi * q * sum(u * size for _, size, u in copies) / 80
    mte1 = q0 * (4 + m0 * k0 * e / 256 + n0 * k0 * e / 128)
    cube, fix = q0 * (21 + m0 * n0 * k0 / c), d * (164 + 4 * m0 * n0 / 118)
    l2 = tiles * q * sum(u * (size + 128 * rows) for rows, size, u in copies) / (4.5e6 / mhz)
    inputs, result, ddr = e * (M * K + K * N), out * M * N, 1.25e6 / mhz
    hbm = (inputs + result * uncached(inputs + result)) / ddr
    tails = sum(tile < extent and extent % tile > 0 for tile, extent in ((m, M), (n, N), (k, K)))
    body = max(waves * (q * step + miss), l2, hbm, waves * (max(mte1, cube) + fix))
    body += 33 * min(tiles, cores) + 0.01 * tails * (inputs + result) / ddr
    return body + 0.04 * waves * (q * step + mte1 + cube + fix) + step + (cube / q + fix) / d


def uncached(working_set):
    return max(1 - round(0.45 * (192 << 20)) / working_set, 0)


@pytest.mark.parametrize(
    "case",
    [
        (8192, 8192, 8192, 128, 256, 256, 128, 256, 64),
        (1024, 256, 6144, 64, 64, 128, 64, 64, 128),
        (1000, 1009, 997, 96, 176, 208, 96, 176, 80),
        (256, 512, 256, 128, 256, 256, 64, 48, 96),
        (20, 6144, 16384, 32, 256, 256, 32, 256, 64),
        (4096, 4096, 64, 16, 512, 64, 16, 256, 64),
    ],
)
def test_gemm(case):
    fix = {loop: (case[3 + place], case[6 + place]) for place, loop in enumerate("mnk")}
    plan = autotile.tile("matmul_cast", sizes=dict(zip("MNK", case, strict=False)), fix=fix, **PLAIN)
    assert plan.cycles == math.ceil(gemm_cycles(*case))


def test_int8_gemm():
    plan = autotile.tile("matmul_int8", fix={"m": (128, 128), "n": (256, 256), "k": (512, 128)}, **PLAIN)
    assert plan.cycles == math.ceil(gemm_cycles(2048, 2048, 2048, 128, 256, 512, 128, 256, 128, e=1, c=8192, out=4))


@pytest.mark.parametrize(("tile", "cores"), [(16384, 48), (4096, 48), (4096, 1)])
def test_vector_add(tile, cores, write):
    nest = write("def add(X: f16[N], Y: f16[N], Z: f16[N]):\n for i in range(N):\n  Z[i] = X[i] + Y[i]\n")
    size, tiles = 2 * tile, 8192 * 8192 // tile
    waves, vector = math.ceil(tiles / cores), 30 + 2 * size / 256
    loads, store = 200 + 2 * (20 + 3 + size / 51), 130 + 20 + 3 + size / 79  # the second load's latency is hidden
    moved = tiles * 3 * (size + 16)
    body = max(waves * loads, waves * vector, moved / (1.91e6 / 1850), moved * uncached(6 * 8192**2) / (1.25e6 / 1850))
    rest = (0.04 * waves + 1) * (loads + vector + store) + 33 * cores
    options = {"sizes": {"N": 8192 * 8192}, "fix": {"i": tile}, "cores": cores}
    assert autotile.tile(nest, **options).cycles == math.ceil(body + rest)
    assert autotile.tile(nest, copies=1, **options).cycles == pytest.approx(
        body + waves * (vector + 90) + rest, rel=0.25
    )
    assert autotile.tile(nest, copies=1, **options).cycles > body + rest


@pytest.mark.parametrize("name", ["matmul", "matmul_cast"])
def test_the_experts_tiling_is_within_two_percent(name):
    sizes = dict.fromkeys("MNK", 4096)
    assert autotile.tile(name, sizes=sizes, fix=EXPERTS).cycles <= 1.02 * autotile.tile(name, sizes=sizes).cycles


@pytest.mark.parametrize("memory", ["L1", "L0A", "L0B"])
def test_a_single_copy_makes_pipes_take_turns(memory):
    options = {"sizes": dict.fromkeys("MNK", 4096), "fix": EXPERTS}
    assert autotile.tile("matmul", copies={memory: 1}, **options).cycles > autotile.tile("matmul", **options).cycles


def test_gemm_traffic_counts_tails():
    plan = autotile.tile("matmul", sizes={"M": 100, "N": 70, "K": 50}, fix={"m": 32, "n": 48})
    assert (plan.ddr_bytes, plan.ddr_exact) == (2 * (100 * 50 * 2 + 50 * 70 * 4) + 4 * 100 * 70, True)
