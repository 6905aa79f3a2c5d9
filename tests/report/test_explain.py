"""What `explain` says of a plan: its decisions, its lower bounds, and the tiles next to its own."""

import json
import random
import re

import pytest

from autotile import Error, tile
from autotile.api.planning import planning
from autotile.frontends.nest.reader import read_nest
from autotile.frontends.source import shipped_kernels
from autotile.options.keywords import space_of
from autotile.report.bounds import bounds
from autotile.report.explain import explanation
from autotile.search.plans import best_plans
from tests.checks import replay, with_its_types, without_verdict
from tests.random_nests import random_nest
from tests.search.test_mappings import random_pins

PRODUCT = """
def f(A: {}[M, K], B: {}[K, N], C: {}[M, N]):
    for m in range(M):
        for n in range(N):
            {}
            for k in range(K):
                C[m, n] += A[m, k] * B[k, n]
"""
GEMM = "matmul_cast -D M=4096 -D N=4096 -D K=4096 --fix m=128,128 --fix n=256,256 --fix k=256,64 --hoist 0"


@pytest.fixture
def explain(cli, write):
    """The lines with their spaces collapsed. A stored plan must read the same, but for what was proved of it."""

    def run(arguments, *target):
        kernel, *options = arguments.split()
        path = write(cli("tile", kernel, *target, *options).out)
        fresh, stored = (cli("explain", kernel, *target, *how).out.splitlines() for how in (options, ["--plan", path]))
        assert (fresh[0], without_verdict(fresh)[2:]) == (stored[0], stored[2:])
        return "\n".join(" ".join(line.split()) for line in fresh)

    return run


def planned(kernel, target, sizes=None, goal="cycles", **pins):
    found = planning(kernel, target, sizes, space_of(**pins), goal, "auto", 1)
    return found, best_plans(found, 1)[0]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (
            "matmul -t scratchpad -D M=24 -D N=25 -D K=12 --fix m=5 --fix n=7 --fix k=6 --hoist A=2 --transpose A",
            r"A_local_SRAM f16\[2, 6, 5\] .* hoisted above n, k; packs a tile for each k; transposed",
        ),
        (
            "matmul -t scratchpad -D M=24 -D N=25 -D K=12 --fix m=15,5 --fix n=16,6 --fix k=12 --hoist A=3",
            "hoisted above n@outer, m@SRAM, n@SRAM; packs a tile for each m@SRAM",
        ),
        ("softmax", r"e_local_UB .* in place of e_tmp1_local_UB"),
        ("softmax --in-place off", r"\A(?!(.|\n)*in place of)"),
        ("matmul --bypass A", r"A DDR -> L0A \(bypasses L1\)"),
        ("load_cast_store -D S2=3 --dense on", r"Rows are dense: \w+, \w+ form one row"),
        (
            "matmul -D M=64 -D N=64 --split k=4",
            "k is split in 4 parts, whose partial results for C join by atomic stores",
        ),
        (
            "matmul -t scratchpad --order k,m,n --fix k=64",
            r"k reduced 1,024 64(.|\n)*its tiles' partial results for C join by atomic stores",
        ),
        ("matmul -t scratchpad --goal traffic", r"goal: traffic\n[\d,]+ B to and from DDR: optimal\n[\d,]+ modelled"),
    ],
)
def test_decisions(explain, arguments, said):
    assert re.search(said, explain(arguments))


def test_the_bound_of_an_unfinished_search_for_traffic_is_in_bytes():
    found, plan = planned("matmul", "scratchpad", goal="traffic")
    unfinished = type(plan).from_json(json.dumps(json.loads(plan.to_json()) | {"status": "feasible", "lower_bound": 9}))
    assert (
        explanation(found, unfinished, False).splitlines()[1].endswith("DDR: feasible, and none moves fewer than 9 B")
    )


def test_a_product_that_the_cube_cannot_take(explain, write):
    sizes = "-D M=64 -D N=64 -D K=64"
    assert "and not i32" in explain(f"{write(PRODUCT.format('i32', 'i32', 'i32', ''))} {sizes}")
    assert "loads of one type" in explain(f"{write(PRODUCT.format('f16', 'i8', 'f32', ''))} {sizes} --mixed off")
    strided = PRODUCT.format("f16", "f16", "f32", "").replace("A[m, k]", "A[m // 2, k]")
    assert "Cores: 1 of 24 (cube" in explain(f"{write(strided)} {sizes} --cores 1")


def test_the_roofline(explain):
    assert f"roofline {4096**3 // (24 * 4096):,} cycles" in (text := explain(GEMM)) and "Cube at its peak" in text
    assert f"{3 * 2 * 4096**2:,} B are compulsory" in text
    assert "the compulsory bytes, from DDR or its cache" in explain("load_cast_store")


@pytest.mark.parametrize("target", ["ascend910", "ascend910b", "scratchpad"])
@pytest.mark.parametrize("name", shipped_kernels())
@pytest.mark.sampled
def test_no_plan_beats_the_bounds(name, target):
    for goal in ("cycles", "traffic"):
        found, plan = planned(name, with_its_types(name, target), goal=goal)
        least = bounds(found)
        assert 0 < least.compulsory <= least.traffic <= plan.ddr_bytes and max(least.roofs.values()) <= plan.cycles


@pytest.mark.parametrize("name", ["max_pool", "softmax", "stencil", "transpose"])
def test_compulsory_bytes_are_reached_where_everything_fits(target_file, name):
    target = target_file('base = "scratchpad"\nmemory.SRAM.bytes = "1024 MiB"')
    found, plan = planned(name, target, goal="traffic")
    assert 0.99 * plan.ddr_bytes <= bounds(found).traffic <= plan.ddr_bytes


@pytest.mark.parametrize("seed", range(40))
def test_the_io_bound_of_a_product_is_below_the_least_traffic(target_file, seed):
    rng = random.Random(seed)
    types = rng.choice([("f16", "f16", "f32"), ("i8", "i8", "i32"), ("i8", "i32", "i32"), ("f32", "f32", "f32")])
    sizes = {name: rng.choice([rng.randint(1, 30), rng.randint(100, 900), rng.randint(100, 900)]) for name in "MNK"}
    kernel = read_nest(PRODUCT.format(*types, rng.choice(["", "C[m, n] = 0"])), "nest", sizes)
    memory = f"memory.SRAM.bytes = {rng.choice([64, 500, 4096, 30000])}\nvector.cores = {rng.choice([1, 1, 8])}"
    found, plan = planned(kernel, target_file(f'base = "scratchpad"\n{memory}'), goal="traffic")
    assert bounds(found).traffic <= plan.ddr_bytes


def test_the_io_bound_of_a_large_product_is_nearly_reached():
    found, plan = planned("matmul", "scratchpad", dict.fromkeys("MNK", 8192), "traffic")
    least = bounds(found)
    assert least.traffic == 2 * 8192**3 * 4 // 256  # 2 MNK sqrt(2 x 2 x 4 B / 64 KiB)
    assert least.traffic <= plan.ddr_bytes < 1.06 * least.traffic


def test_one_step_up(explain):
    text = explain(GEMM)
    assert f"m 128,128 -> 144,144 overflows L0C by {16 * 256 * 4:,} B" in text
    assert "n 256,256 -> 272,272 overflows L0B by 4,096 B, L0C by 8,192 B" in text
    assert "k 256,64 -> 256,80 overflows L0B by 16,384 B" in text


def test_a_step_beyond_an_instruction(explain, write):
    target = write('base = "ascend910b"\nmemory.UB.bytes = "8 MiB"', "roomy.toml")
    text = explain("load_cast_store -D S0=1 -D S1=9000 -D S2=5 --dense off --fix z1=4095", "-t", target)
    assert re.search("z1 4095 -> 4096 4096 rows in the transfer .*, and an instruction takes 4095", text)


def test_a_step_that_fits_costs_what_its_own_plan_does(explain):
    pins = {"sizes": {"M": 100, "N": 90, "K": 80}, "order": "m,n,k", "hoist": {"A": 2, "B": 0}}
    text = explain(
        "matmul -t scratchpad -D M=100 -D N=90 -D K=80 --fix m=9 --fix n=8 --fix k=7 --hoist A=2 --hoist B=0"
    )
    tiles = {"m": 9, "n": 8, "k": 7}
    for loop, size in tiles.items():
        plan = tile("matmul", "scratchpad", fix=tiles | {loop: size + 1}, **pins)
        assert re.search(rf"{loop} {size} -> {size + 1} fits: {plan.cycles:,} cycles \S+ {plan.ddr_bytes:,} B", text)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sampled
def test_random_nests_keep_their_bounds_and_read_the_same_when_stored(target_file, seed):
    rng, (text, _) = random.Random(seed), random_nest(seed)
    base, levels = rng.choice([("scratchpad", 2), ("ascend910b", 1)])
    loops = [loop for loop in "ijk" if f"for {loop} " in text] or ["i"]
    pins = random_pins(rng, loops, list("ABCUV"), lambda _: sorted(rng.choices(range(1, 6), k=levels), reverse=True))
    source, target = read_nest(text, "nest", {}), target_file(f'base = "{base}"\nvector.cores = {rng.randint(1, 4)}')
    try:
        found, plan = planned(source, target, **pins)
    except Error:
        found, plan = planned(source, target)
    least = bounds(found)
    assert least.traffic <= plan.ddr_bytes and max(least.roofs.values()) <= plan.cycles
    fresh, stored = (explanation(*own, False) for own in ((found, plan), replay(source, found.target, plan)))
    assert fresh.splitlines()[2:] == stored.splitlines()[2:]
