"""Targets on which a unit reads the memory that stages its data."""

import collections

import numpy as np
import pytest

import autotile
from autotile import InputError
from tests.checks import simulate, verified

PRODUCT = {"M": 70, "N": 50, "K": 90}
ATTENTION = {"sizes": {"H": 1, "S": 75, "D": 24}, "mixed": True, "fix": {"j": 32}}


def target(roles, paths=(), vector_cores=0):
    """A letter names the memory of each role: staging, left, right, accumulator and vector."""
    staging, left, right, accumulator, vector = roles
    hops = {
        ("DDR", staging),
        ("DDR", vector),
        (vector, "DDR"),
        (staging, left),
        (staging, right),
        (accumulator, vector),
    }
    lines = [f'memory.{name} = {{ bytes = "256 KiB", align = 32, copies = 2 }}' for name in sorted(set(roles))]
    for a, b in [*sorted(hop for hop in hops if hop[0] != hop[1]), *paths]:
        lines.append(f'path."{a}->{b}" = {{ pipe = "from {a}", rate = 64, start = 10 }}')
    return "\n".join(lines) + (f"""
        clock_mhz = 1000
        [vector]
        cores = 1
        pipe = "V"
        memory = "{vector}"
        repeat_bytes = 256
        cycles = {{ unary = [1, 1], binary = [1, 1] }}
        [cube]
        cores = 1
        vector_cores = {vector_cores}
        pipe = "Cube"
        levels = ["outer", "inner"]
        staging = "{staging}"
        left = "{left}"
        right = "{right}"
        accumulator = "{accumulator}"
        start = 10
        max_tile = 4096
        reference_tile = [128, 128]
        types.f16 = {{ granule = [16, 16, 16], macs = 4096, accumulator = "f32" }}
    """)  # fmt: skip


def assert_nothing_is_held_twice(plan, but=()):
    for band in plan.bands:
        places = collections.Counter((b.tensor, b.memory) for b in band.buffers if b.tensor not in but)
        assert max(places.values()) == 1, places


ROLES = ["SSSSS", "SLRCS", "SSSCV", "SLRVV", "SLLSV", "SVVCV"]


@pytest.mark.parametrize("roles", ROLES)
def test_a_product_and_its_epilogue(write, roles):
    rng = np.random.default_rng(2)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((70, 90), (90, 50)))
    path = write(target(roles), "chip.toml")
    plan, results = simulate("matmul_cast", {"A": a, "B": b}, path, sizes=PRODUCT, fix={"m": 32, "k": (64, 32)})
    (result,) = (value for name, value in results.items() if name not in "AB")
    assert (result == a.astype(np.float32) @ b.astype(np.float32)).all()
    assert len(plan.bands) == 1
    assert_nothing_is_held_twice(plan)


@pytest.mark.parametrize("roles", ROLES)
def test_attention_with_tails(write, roles):
    plan = verified("flash_attention", write(target(roles), "chip.toml"), **ATTENTION)[1]
    assert_nothing_is_held_twice(plan, but=["acc"])  # each tile's sum, and the running one
    if roles[4] in roles[:2]:
        assert not any(band.rings for band in plan.bands)
        assert "DDR" not in plan.bands[-1].flows["p_operand"]


@pytest.mark.parametrize("paths", [[], [("S", "S")]])
def test_only_a_gathered_matrix_is_copied_within_a_memory(write, paths):
    path = write(target("SSSSS", paths), "chip.toml")
    assert_nothing_is_held_twice(verified("matmul_bias_gelu", path, sizes=PRODUCT)[1])
    plan = verified("conv2d", path, sizes={"N": 2, "H": 6, "W": 7, "C": 20, "O": 24})[1]
    assert [b.tensor for b in plan.bands[0].buffers].count("X") == 2


def test_units_take_turns_at_one_copy_of_a_buffer_that_both_use(write):
    path = write(target("SSSSS").replace("rate = 64", "rate = 100000"), "chip.toml")
    sizes, pins = {"M": 512, "N": 512, "K": 64}, {"fix": {"m": 64, "n": 64, "k": 64}, "mixed": False}
    one, two = (autotile.tile("matmul_cast", path, sizes=sizes, copies={"acc_local_S": n}, **pins) for n in (1, 2))
    # Both units work 64 cycles on each of 64 tiles, and the cube takes 10 more to start.
    assert one.cycles - two.cycles == pytest.approx(64 * 64, rel=0.01)


@pytest.mark.parametrize("roles", ["SSSSS", "SLRCS"])
def test_commands(cli, write, tmp_path, roles):
    common = ("flash_attention", "-t", write(target(roles), "chip.toml"))
    plan = cli("tile", *common, "-D", "H=1", "-D", "S=75", "-D", "D=24", "--mixed", "on", "--format", "json").out
    common += ("--plan", write(plan, "plan.json"))
    assert "p_operand" in cli("explain", *common, "--html", tmp_path / "plan.html").out
    assert '"matmul"' in cli("emit", *common, "--format", "graph").out
    assert cli("verify", *common, "--scheduled").status == 0


def test_two_vector_cores_cannot_share_one_memory_with_the_cube(write):
    with pytest.raises(InputError, match="each has a S of its own"):
        autotile.tile("matmul", write(target("SLRCS", vector_cores=2), "chip.toml"))
