"""AKG's loops and limits, on small descriptions. The expected loops are those in the log of MindSpore 1.8.1's AKG."""

import json

import msgspec
import pytest

from autotile.backends.akg.graph import read_graph
from autotile.backends.akg.pieces import pieces
from autotile.backends.akg.planner import stitches, tilings
from autotile.backends.akg.request import Request
from autotile.backends.akg.schedule import nests
from autotile.backends.akg.storage import cores_used, tile_bytes
from autotile.frontends.composite.graph import Composite
from autotile.targets.reader import load_target
from tests.akg_cases import CASES, layer_norm, product, scaled_rows
from tests.composites import composite, const, op, tensor

UB = 256 * 1024


def bands(description):
    read = msgspec.convert(description, Composite)
    return [nest for piece in pieces(read_graph(read), stitches(read)) for nest in nests(piece)]


@pytest.fixture
def akg(cli, write):
    def run(description, *options):
        result = cli("tile", write(json.dumps(description)), "-t", "ascend910", "--format", "akg", *options)
        result.tiles = [[int(n) for n in line.split()[2::4]] for line in result.out.splitlines() if line[0] != "{"]
        return result

    return run


@pytest.mark.parametrize("name", CASES)
def test_loops_are_akgs(name, akg):
    description, extents = CASES[name]
    assert [[loop.extent for loop in nest.loops] for nest in bands(description)] == extents
    (tiles,) = akg(description).tiles
    assert len(tiles) == max(map(len, extents), default=1)
    assert all(tile_bytes(nest, tiles, 32) <= UB for nest in bands(description))


@pytest.mark.parametrize("target", ["ascend310", "ascend910b", "scratchpad"])
@pytest.mark.parametrize("description", [scaled_rows(), layer_norm(), product(256, 256, 256)])
def test_any_target(akg, description, target):
    assert akg(description, "-t", target, "--format", "akg-attrs").status == 0


def test_a_shifted_loop_stays_whole(akg):
    description = CASES["ops after a reduction are shifted"][0]
    assert akg(description).tiles[0][1] == 255
    refused = akg(description, "--fix", "d2=64")
    assert refused.status == 1 and "d2 cannot be tiled by 64: AKG runs a reduction" in refused.err


def test_loops_of_open_order_share_a_tile(akg):
    description = CASES["a transpose leaves the order open"][0]
    (tiles,) = akg(description).tiles
    assert [loop.tied for loop in bands(description)[0].loops] == [False, True, False]
    assert tiles[0] == tiles[1]


@pytest.mark.parametrize(
    ("name", "tiles", "cores"),
    [  # from AKG's generated code
        ("axes that move together merge", [1024], 32),
        ("axes that move together merge", [2**20 - 3], 1),  # the last tile writes less than a block
        ("an op on a row brings its loop first", [1024, 16], 1),
        ("an op on a row brings its loop first", [32, 512], 32),
        ("a short last loop is sunk", [184], 1),
        ("a short last loop is sunk", [2903], 2),  # with no partial tile, rows lie end to end
    ],
)
def test_cores(name, tiles, cores):
    assert cores_used(bands(CASES[name][0])[0], tiles, 32, 32) == cores


def test_akgs_scratch_makes_tiles_smaller(akg, cli, write):
    x, y = tensor("x", [1 << 24]), tensor("y", [1 << 24])
    description = composite([x], [op("Pow", [x, const(1.5)], y)])
    ((tile,),) = akg(description).tiles
    assert 8 * 4 * tile <= UB
    pinned = akg(description, "--fix", "d0=16384")
    assert (pinned.status, pinned.tiles) == (0, [[16384]]) and "AKG may run out of memory" in pinned.err


@pytest.mark.parametrize(
    ("pins", "tile"),
    [("d0=2", 2 * 64 * 128), ("d0=1 d1=4", 4 * 128), ("d2=64", 64), ("d0=2 d1=3 d2=32", 2 * 3 * 32), ("0.d1=8", 1024)],
)
def test_pins_of_merged_loops_multiply(akg, pins, tile):
    options = [f"--fix={pin}" for pin in pins.split()]
    assert akg(CASES["axes that move together merge"][0], *options).tiles == [[tile]]


def test_a_pin_of_whole_rows_leaves_their_number_free(akg):
    x, y = tensor("x", [4096, 100]), tensor("y", [4096, 100])
    ((tile,),) = akg(composite([x], [op("Neg", [x], y)]), "--fix", "d1=100").tiles
    assert tile % 100 == 0 and tile > 100


def test_a_pin_follows_its_loop(akg):
    assert akg(scaled_rows(), "--fix", "d0=24", "--fix", "d1=256").tiles == [[256, 24]]
    assert 8192 % akg(scaled_rows(), "--divide", "d0").tiles[0][1] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--fix d7=4", "unknown loop 'd7'"),
        ("--fix 1.d0=4", "names band 1"),
        ("--copies nowhere=1", "unknown memory or buffer"),
        ("--hoist 1", "cannot say --hoist"),
    ],
)
def test_bad_pins(akg, options, message):
    result = akg(scaled_rows(), *options.split())
    assert (result.status, result.out) == (2, "") and message in result.err


@pytest.mark.parametrize("description", [scaled_rows(), product(1024, 1024, 1024)])
def test_top_gives_a_line_each(akg, description):
    lines = akg(description, "--top", 3).out.splitlines()
    assert len(set(lines)) == 3 and lines[0] == akg(description).out.strip()


@pytest.mark.parametrize("target", ["ascend910", "ascend910b"])
@pytest.mark.parametrize("bias", [False, True])
def test_a_matmul_is_one_band_that_akg_can_build(target, bias):
    (tiling,) = tilings(product(6144, 960, 4096, bias), {}, Request(load_target(target)))
    numbers = [int(n) for n in tiling.attributes["dim"].split()]
    (n, m, _, _, k), (n0, m0, *_) = numbers[2::4], numbers[3::4]
    assert set(numbers[::4]) == {0} and 60 % n == 384 % m == n % n0 == m % m0 == 0
    assert k == 256 or (n, m) == (n0, m0)
    assert 256 * n0 * m0 * (14 if bias else 2) <= UB


def test_a_stitched_kernel_is_peeled(akg):
    alone = akg(layer_norm())
    assert alone.status == 0 and len(alone.tiles[0]) == 2 and "--format akg-attrs" in alone.err
    attributes = json.loads(akg(layer_norm(), "--format", "akg-attrs").out)
    axis, parts = map(int, attributes["peeling"].split())
    rows = 1536 // parts
    assert (axis, rows * parts) == (0, 1536) and rows >= 8  # a block of the means, or AKG would use one core
    assert attributes["sub_attr_1"] == attributes["sub_attr_2"] == {"dim": f"0 0 {rows} {rows} 0 1 1024 1024"}
    assert json.loads(akg(layer_norm(), "--format", "akg-attrs", "--fix", "d0=4").out)["peeling"] == "0 384"
    assert akg(layer_norm(), "--format", "akg-attrs", "--fix", "d0=5").status == 1


def test_attributes_of_other_kernels_are_the_string(akg):
    assert json.loads(akg(scaled_rows(), "--format", "akg-attrs").out) == {"dim": akg(scaled_rows()).out.strip()}


def test_a_bad_stitch_hint_is_bad_input(akg):
    assert akg(layer_norm() | {"buffer_stitch": {"stitch_op": 3}}).status == 2


def test_a_graph_on_which_isl_once_never_ended(akg):
    big, one = [512, 24, 256], [1, 1, 1]
    x, row, column = tensor("x", big), tensor("row", [24, 256]), tensor("column", [512, 1, 256])
    a, b, c, d, e = (tensor(name, big) for name in "abcde")
    total, scaled = tensor("total", one), tensor("scaled", column["shape"])
    ops = [op("Neg", [x], a), op("Add", [row, a], b), op("ReduceSum", [b], total, axis=[0, 1, 2])]
    ops += [op("Abs", [total], tensor("size", one)), op("Add", [a, tensor("size", one)], c)]
    ops += [op("Mul", [column, const(2)], scaled), op("BroadcastTo", [scaled], d), op("Add", [c, d], e)]
    result = akg(composite([x, row, column], ops))
    assert result.status == 0 and "unlikely to build" in result.err


def test_a_pinned_order_gives_the_string_of_our_own_loops(akg):
    result = akg(scaled_rows(), "--order", "d1,d0")
    assert result.status == 0 and result.out.startswith("0 0 ") and "autotile's loops" in result.err
