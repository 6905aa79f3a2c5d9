"""Tiling functions against the checker, the simulator, NumPy, the ILP, and their own C."""

import functools
import json
import math
import os
import random
import shutil
import statistics
import subprocess
import sys

import numpy as np
import pytest
import sympy

import autotile
from autotile import te
from autotile.api.function_trials import trials
from autotile.check.execution import execute
from autotile.check.verification import check_rules, verify
from autotile.dynamic.full_tiles import full_tiles
from autotile.dynamic.launch import KEEP
from autotile.dynamic.pricing import Pricer
from autotile.pipeline import lower
from benchmarks.compiled import in_c, in_python
from tests.checks import check

needs_c = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
MOST = (1 << 32) - 1
CASES = {
    "scale_tokens": {"T": (0, 70000)},
    "softmax": {"R": 300, "C": (1, 200_000)},  # long rows need a key of three bands
    "layer_norm": {"T": (0, MOST), "D": 1000},
    "load_cast_store": {"S0": 8, "S1": 1000, "S2": (1, 65536)},
    "matmul": {"M": (0, 1 << 20), "N": 300, "K": 1100},
}


@functools.cache
def function_of(kernel):
    return autotile.tiling_function(kernel, sizes=CASES[kernel])


def log_uniform(function, count):
    draw = random.Random(1)
    for _ in range(count):
        yield {n: int(math.exp(draw.uniform(0, math.log(own[-1])))) for n, own in function.ranges.items()}


def checked(function, simulate=False, **arguments):
    """The plan of an answer. Its tiles and buffers must be the answer's own, and not those of a repair."""
    answer, (planning, plan) = function(**arguments), function.planned(**arguments)
    program = lower(planning, check(plan))
    checks = verify(program, plan) if simulate else check_rules(program)
    assert all(own.ran and not own.faults for own in checks), (arguments, checks)
    assert (answer.block_dim, answer.workspace_bytes) == (max(b.cores for b in plan.bands), plan.workspace_bytes)
    for given, band in zip(answer.bands, plan.bands, strict=True):
        assert (given.tiles, given.split, given.tiles_per_core) == (band.tiles, band.split, band.tiles_per_core)
        assert all(
            (math.ceil(n / given.tiles[k][0]) - 1) * given.tiles[k][0] + given.tails[k] == n
            for k, n in band.extents.items()
        )
        for ours, theirs in zip(given.buffers, band.buffers, strict=True):
            assert (ours.offset, ours.copies) == (theirs.offset, theirs.copies) and ours.bytes >= theirs.bytes
        assert [(r.name, r.offset, r.bytes) for r in given.rings] == [(r.name, r.offset, r.bytes) for r in band.rings]
    return plan, program


def beside(plan):
    """The cycles of the bands that clear or join, which a tiling function only estimates."""
    return sum(band.cycles for band in plan.bands_as_run if band.role)


@pytest.mark.parametrize("kernel", CASES)
@pytest.mark.sampled
def test_answers_pass_the_checker_come_near_the_ilp_and_are_the_same_in_c(kernel, tmp_path):
    function, ratios = function_of(kernel), []
    ((name, own),) = function.ranges.items()
    for sizes in [*log_uniform(function, 24 if os.environ.get("AUTOTILE_ALL") else 10), {name: 1}, {name: own[-1]}]:
        plan, _ = checked(function, simulate=100 < sizes[name] < 500, **sizes)
        assert abs(function.cycles(**sizes) - plan.cycles) <= max(0.02 * plan.cycles, 50) + beside(plan) / 4
        ratios.append(plan.cycles / autotile.tile(kernel, sizes=CASES[kernel] | sizes).cycles)
    assert function.key_count <= 8 and statistics.median(ratios) <= 1.02 and max(ratios) <= 1.15

    draw = random.Random(2)
    for sizes in log_uniform(function, 12):
        cores, room = (
            draw.randint(1, 48),
            draw.choice([function.least_ub_bytes, draw.randint(function.least_ub_bytes, 196608)]),
        )
        plan, _ = checked(function, **sizes, cores=cores, ub_bytes=room)
        ends = (b.offset + b.bytes * b.copies for band in plan.bands for b in band.buffers if b.memory == "UB")
        assert max(band.cores for band in plan.bands) <= cores and max(ends, default=0) <= room

    if shutil.which("cc"):
        sizes = [sizes[name] for sizes in log_uniform(function, 600)] + [-1, 0, 1, own[-1], own[-1] + 1, (1 << 63) - 1]
        calls = [(size, 0, 0) for size in sizes] + [(5, -1, 0), (5, 0, -1), (5, 1 << 62, 1 << 62)]
        calls += [(size, draw.randint(1, 50), 1 << draw.randint(0, 18)) for size in sizes]
        assert in_c(function, calls, tmp_path) == in_python(function, calls)


def test_attention_gets_mixed_bands_with_their_rings(tmp_path):
    fixed = {"H": 4, "D": 32}
    function = autotile.tiling_function("flash_attention", sizes=fixed | {"S": (1, 4096)})
    for size in (70, 1000, 4096):
        plan, _ = checked(function, simulate=size < 100, S=size)
        assert (
            plan.bands[0].stages
            and plan.cycles <= 1.15 * autotile.tile("flash_attention", sizes=fixed | {"S": size}).cycles
        )
    calls = [(size, 0, 0) for size in range(1, 4096, 97)]
    assert not shutil.which("cc") or in_c(function, calls, tmp_path) == in_python(function, calls)


def test_a_ragged_loop_takes_a_range_for_its_rows():
    fixed = {"N": 256, "K": 128}
    function = autotile.tiling_function("grouped", sizes=fixed | {"M": (0, 8192)})
    for size in (1, 13, 300, 8192):  # with one row, most groups are empty
        planning, plan = function.planned(M=size)
        checks = verify(lower(planning, plan), plan)
        assert not any(own.faults for own in checks) and function(M=size).ragged == ["m"]
        assert (function(M=size).block_dim, function(M=size).tiles) == (plan.bands[0].cores, plan.bands[0].tiles)
        assert plan.cycles <= 1.15 * autotile.tile("grouped", sizes=fixed | {"M": size}).cycles


def test_tensor_expressions_take_ranges_and_their_temporaries_get_places(tmp_path):
    n = te.var("n")
    X, k = te.placeholder((n, 200), "float16", name="X"), te.reduce_axis((0, n), name="k")
    half = te.compute((n, 200), lambda i, j: te.exp(X[i, j]), name="half")
    total = te.compute((200,), lambda j: te.sum(half[k, j].astype("float32"), axis=k), name="total")
    Y = te.compute((n, 200), lambda i, j: half[i, j].astype("float32") * n / total[j], name="Y")
    function = autotile.tiling_function([X, Y], sizes={"n": (0, 100_000)}, split="none", cut="S1,S3")
    for size in (1, 333, 100_000):
        _, lowered = checked(function, simulate=size < 1000, n=size)
        places = {name: (place.offset, place.bytes) for name, place in function(n=size).workspace.items()}
        assert places == {"total": (0, 800), "half": (800, 400 * size)}
        assert {name: offset for name, (offset, _) in places.items()} == lowered.program.workspace
    calls = [(size, 0, 0) for size in (0, 1, 77, 99_999)]
    assert not shutil.which("cc") or in_c(function, calls, tmp_path) == in_python(function, calls)


def test_a_new_token_count_needs_no_solver(cli, tmp_path):
    """vllm-project/vllm-ascend#14324: each new token count compiled a kernel while serving."""
    counts, function = [1, 2, 47, 48, 49, 1000, 70000], function_of("scale_tokens")
    emitted = cli("emit", "scale_tokens", "-D", "T=0..70000", "--format", "tiling-py")
    (tmp_path / "made.py").write_text(emitted.out)
    script = f"import json, made; print(json.dumps([made.tiling(T=T) for T in {counts} * 2]))"
    alone = subprocess.run([sys.executable, "-S", "-c", script], cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(alone.stdout) == [function(T=count) for count in counts * 2]
    for count in counts:
        plan, program = checked(function, T=count)
        assert 1 <= plan.bands[0].cores <= 48
        if count > 1000 and not os.environ.get("AUTOTILE_ALL"):
            continue  # its 70 million elements take ten seconds
        x = np.resize(np.random.default_rng(count).normal(size=100_003).astype(np.float16), (count, 1024))
        g = np.linspace(-2, 2, 1024).astype(np.float16)
        np.testing.assert_array_equal(execute(program, {"X": x, "G": g})["Y"].view(np.uint16), (x * g).view(np.uint16))


def test_size_0_runs_nothing_and_other_sizes_are_refused():
    function = function_of("scale_tokens")
    empty = function(T=0)
    assert (empty.block_dim, empty.tiles, empty.buffers, empty.workspace_bytes) == (1, {}, [], 0)
    for arguments, cause in [
        ({"T": 70001}, "T is 70001, and must be from 0 to 70000"),
        ({"T": -1}, "T is -1"),
        ({"T": 2.0}, "T must be an integer"),
        ({}, "the size T is missing"),
        ({"T": 1, "D": 5}, "unknown size 'D'"),
        ({"T": 1, "cores": 0}, "cores is 0"),
    ]:
        with pytest.raises(autotile.InputError, match=cause):
            function(**arguments)
    with pytest.raises(autotile.Infeasible, match=f"{function.least_ub_bytes} B suffice"):
        function(T=5, ub_bytes=function.least_ub_bytes - 1)
    assert function(T=np.int32(777)) == function(T=777, cores=1000)


ZEROS = """
def sums(X: f16[R, C], Y: f16[R], Z: f32[3]):
    for r in range(R):
        Y[r] = 0
        for c in range(C):
            Y[r] += X[r, c] / C
    for z in range(3):
        Z[z] = 7
"""


def test_sizes_of_0_leave_the_statements_that_do_not_depend_on_them(write, tmp_path):
    function = autotile.tiling_function(write(ZEROS), sizes={"R": (0, 2), "C": (0, 3)}, fix={"c": 16})
    assert function.key_count <= 8
    for rows, columns in [(0, 0), (2, 0), (0, 3), (2, 3)]:
        _, program = checked(function, R=rows, C=columns)
        found = execute(program, {"X": np.full((rows, columns), 3.0), "Y": np.full(rows, 5.0)})
        assert (found["Y"].tolist(), found["Z"].tolist()) == ([columns] * rows, [7] * 3)
    assert function.keys[function(R=2, C=0).key]["bands"][0]["only_for"] == {"C": 0}
    verified = trials(function, lambda planning, plan: verify(lower(planning, plan), plan, 1e6))
    tried = [sizes for sizes, _, checks in verified if all(c.ran and not c.faults for c in checks)]
    assert {"R": 2, "C": 0} in tried and {"R": 0, "C": 0} in tried
    if shutil.which("cc"):
        calls = [(rows, columns, 0, room) for rows in range(3) for columns in range(4) for room in (0, 1, 256)]
        assert in_c(function, calls, tmp_path) == in_python(function, calls)


def test_a_range_that_reads_out_of_bounds_at_0_is_refused(write):
    text = "def first(X: f32[4, C], Y: f32[4]):\n for r in range(4):\n  Y[r] = X[r, 0]\n"
    with pytest.raises(autotile.InputError, match=r"where C=0, X.* is out of bounds.*; start the range at 1"):
        autotile.tiling_function(write(text), sizes={"C": (0, 8)})


@pytest.mark.parametrize(("most", "types"), [(4096, {"f16"}), (100_000, {"f16", "f32"})])
def test_types_are_those_that_the_whole_range_needs(most, types, write):
    text = "def mean(X: f16[N], Y: f16[N]):\n for i in range(N):\n  Y[i] = X[i] / N\n"
    function = autotile.tiling_function(write(text), sizes={"N": (1, most)})
    for size in (8, most):
        plan, program = checked(function, N=size)
        assert {buffer.dtype for buffer in plan.bands[0].buffers} == types
        assert (execute(program, {"X": np.full(size, 1024.0)})["Y"] == np.float16(1024 / size)).all()


def test_every_size_of_a_small_machine_fits(write):
    """Against all the sizes, where the proof rests on bounds."""
    target = write('base = "ascend910b"\n[memory.UB]\nbytes = 2048\nreserved = [[0, 96]]\n', "small.toml")
    function = autotile.tiling_function("softmax", target, sizes={"R": 3, "C": (1, 700)})
    for columns in range(1, 701):
        for band in function(C=columns).bands:
            assert all(96 <= own.offset <= 2048 - own.bytes * own.copies for own in band.buffers)
        if columns % 50 == 1:
            checked(function, simulate=True, C=columns)


def test_fewer_cores_get_larger_tiles(write):
    nest = write("def f(X: f32[37, N], Y: f32[37]):\n for r in range(37):\n  for c in range(N):\n   Y[r] += X[r, c]")
    function = autotile.tiling_function(nest, sizes={"N": (2, 200)})
    for cores in (1, 7, 20):
        assert (
            function.plan(N=40, cores=cores).cycles <= 1.15 * autotile.tile(nest, sizes={"N": 40}, cores=cores).cycles
        )


def test_a_pinned_split_holds_wherever_the_loop_is_long_enough():
    function = autotile.tiling_function("scale_tokens", sizes={"T": (1, 40), "D": 40}, split={"t": 4})
    assert [function(T=rows).split.get("t", 1) for rows in range(1, 41)] == [1, 2, 3] + [4] * 37


def valued(band, expression, values):
    values = {sympy.Symbol(name): sympy.Integer(value) for name, value in values.items()}
    for name, definition in band["where"].items():
        values[name] = definition.xreplace(values)
    return expression.xreplace(values)


@pytest.mark.parametrize("kernel", ["layer_norm", "matmul"])
def test_the_formulas_give_the_figures_of_the_plan(kernel):
    function = function_of(kernel)
    for sizes in (sizes for sizes in log_uniform(function, 6) if min(sizes.values()) > 1):
        answer, plan = function(**sizes), function.plan(**sizes)
        (band,) = function.keys[answer.key]["bands"]
        pairs = [(own["split"], answer.split.get(name, 1)) for name, own in band["loops"].items()]
        pairs += [
            pair for name, own in band["loops"].items() for pair in zip(own["tiles"], answer.tiles[name], strict=True)
        ]
        pairs += [(own["copies"], given.copies) for own, given in zip(band["buffers"], answer.buffers, strict=True)]
        values = {str(own): n for own, n in pairs if own.is_Symbol} | sizes | {"cores": 48, "ub_bytes": 196608}
        for own, given in zip(band["buffers"], plan.bands[0].buffers, strict=True):
            assert [valued(band, own[field], values) for field in ("bytes", "offset")] == [given.bytes, given.offset]
        assert all(valued(band, limit, values) for limit in band["limits"].values())
        assert all(valued(band, band["peak"][name], values) >= peak for name, peak in plan.bands[0].peak.items())
        assert float(valued(band, band["cycles"], values)) == pytest.approx(plan.cycles - beside(plan), rel=0.005)
        assert valued(band, band["block_dim"], values) == plan.bands[0].cores


class TestAutofusesExample:
    """The schedule of its Load-Cast-Store test, with 8,192 B of scratch for the cast."""

    PINS = {"fix": {"z0": 1, "z2": MOST}, "copies": 2, "dense": False}  # noqa: RUF012
    ROWS = (  # S0, S1, S2; P, t, rows in the last tile, UB bytes, tiles, b, block_dim, tiles on the last core
        ((2, 3, 9), (16, 3, 3, 8768, 2, 1, 2, 1)),
        ((8, 1000, 100), (112, 140, 20, 196352, 64, 2, 32, 2)),
        ((64, 512, 1000), (1008, 15, 2, 189632, 2240, 47, 48, 31)),
        ((100, 7, 4096), (4096, 3, 1, 155648, 300, 7, 43, 6)),
        ((4, 4, 15696), (15696, 1, 1, 196544, 16, 1, 16, 1)),
    )

    @pytest.fixture
    def target(self, write):
        return write('base = "ascend910b"\n[vector.scratch]\ncast = 8192\n', "scratch.toml")

    def test_the_formula_gives_every_row(self, target):
        ranges = {"S0": (2, 100), "S1": (3, 1000), "S2": (9, 15696)}
        function = autotile.tiling_function("load_cast_store", target, sizes=ranges, **self.PINS)
        (band,) = function.keys[0]["bands"]
        t, p, s1, s2 = sympy.symbols("t_z1 P_z2 S1 S2")
        assert band["peak"] == {"UB": 12 * t * p + 8192} and band["where"][p] == 16 * sympy.ceiling(s2 / 16)
        queues = [(own["role"], own["depth"], own["copies"], own["strides"][-2:]) for own in band["buffers"]]
        assert queues == [("VECIN", 2, 2, [p, 1]), ("VECOUT", 2, 2, [p, 1]), ("scratch", 0, 1, [1])]
        assert [step["unit"] for step in band["steps"]] == ["MTE2", "Vector", "MTE3"]
        assert "UB: 12*P_z2*t_z1 + 8192 <= ub_bytes" in function.explain()
        jobs, b = band["jobs"], band["tiles_per_core"]
        figures = sympy.Tuple(
            p, t, (s1 - 1) % t + 1, band["peak"]["UB"], jobs, b, band["block_dim"], (jobs - 1) % b + 1
        )
        for sizes, row in self.ROWS:
            values = dict(zip(ranges, sizes, strict=True)) | {"cores": 48, "ub_bytes": 196608}
            values["t_z1"] = valued(band, band["largest"][t], values)
            assert tuple(valued(band, figures, values)) == row

    @pytest.mark.parametrize(("sizes", "row"), ROWS)
    def test_a_function_with_that_tile_gives_the_row_and_a_free_one_is_no_slower(self, sizes, row, target):
        fixed = {"S0": sizes[0], "S1": sizes[1], "S2": (sizes[2] - 1, sizes[2])}
        pins = self.PINS | {"fix": self.PINS["fix"] | {"z1": row[1]}}
        pinned, free = (autotile.tiling_function("load_cast_store", target, sizes=fixed, **own) for own in (pins, {}))
        got = pinned(S2=sizes[2])
        top = max(own.offset + own.bytes * own.copies for own in got.buffers)
        assert (got.buffers[0].shape[-1], got.tiles["z1"][0], got.tails["z1"], top) == row[:4]
        assert (math.prod(got.split.values()), got.tiles_per_core, got.block_dim, got.tiles_on_last_core) == row[4:]
        assert free.plan(S2=sizes[2]).cycles <= pinned.plan(S2=sizes[2]).cycles

    def test_a_row_that_does_not_fit_is_split_unless_it_is_pinned(self, target):
        sizes = {"S0": 4, "S1": 4, "S2": (15000, 15697)}
        with pytest.raises(autotile.Infeasible, match=r"S2=15697.*UB needs 196736 B"):
            autotile.tiling_function("load_cast_store", target, sizes=sizes, **self.PINS)
        checked(autotile.tiling_function("load_cast_store", target, sizes=sizes), simulate=True, S2=15697)

    def test_the_stride_suits_the_narrowest_type(self, target, write):
        source = "def f(X: u8[8, 1000, S], Y: f32[8, 1000, S]):\n for z0 in range(8):\n  for z1 in range(1000):\n"
        nest = write(source + "   for z2 in range(S):\n    Y[z0, z1, z2] = f32(X[z0, z1, z2])")
        (band,) = autotile.tiling_function(nest, target, sizes={"S": (90, 110)}, **self.PINS).keys[0]["bands"]
        figures = sympy.Tuple(band["buffers"][1]["strides"][1], band["largest"][sympy.Symbol("t_z1")])
        assert tuple(valued(band, figures, {"S": 100, "ub_bytes": 196608})) == (128, 147)


@needs_c
def test_emit_writes_c_and_a_header_that_cpp_can_use(cli, write, tmp_path):
    nest = write("def größe(X: f16[int], Y: f16[int]):\n for é in range(int):\n  Y[é] = X[é] * 2", "a.nest")
    target = write('base = "ascend910b"', "*?ü.toml")
    command = ["emit", nest, "-t", target, "-D", "int=1..99", "--format", "tiling-c"]
    assert cli(*command, "-o", tmp_path / "out.c").status == 0 == cli(*command, "-o", tmp_path / "out.c").status
    write(cli(*command).out, "alone.c")
    strict = ["-Wall", "-Wextra", "-Werror", "-c"]
    subprocess.run(["cc", "-std=c99", "-O2", *strict, "out.c", "alone.c"], cwd=tmp_path, check=True)
    if shutil.which("c++"):
        subprocess.run(["c++", "-x", "c++", *strict, "out.c"], cwd=tmp_path, check=True)

    header = write("/* mine */", "mine.h")
    refused = cli(*command, "-o", tmp_path / "mine.c")
    assert refused.status == 2 and f"{header}: the header would replace this" in refused.err
    assert (tmp_path / "mine.h").read_text() == "/* mine */" and not (tmp_path / "mine.c").exists()


@pytest.mark.parametrize("bound", ["min(ragged(Len[g]), 100)", "min(ragged(Len[g]), M)"])
def test_a_ragged_loop_is_priced_at_its_own_length(bound):
    nest = "def f(X: f32[4, M, 64], Len: i32[4], Y: f32[4, M, 64]):\n for g in range(4):\n"
    nest += f"  for m in range({bound}):\n   for d in range(64):\n    Y[g, m, d] = X[g, m, d] * 2"
    function = autotile.tiling_function(nest, sizes={"M": (1, 100_000)})
    assert function.cycles(M=100_000) == pytest.approx(autotile.tile(nest, sizes={"M": 100_000}).cycles, rel=0.05)


def test_a_subscript_must_be_affine_in_a_range():
    source = te.placeholder((n := te.var("n"),), name="X")
    with pytest.raises(autotile.InputError, match="a subscript of X is not affine"):
        autotile.tiling_function(te.compute((n,), lambda i: source[(i + 1) % n]), sizes={"n": (1, 99)})


def test_tile_explain_and_verify_take_a_range(cli):
    tile, explain, checks = (
        cli(own, "softmax", "-D", "R=0..99", "-D", "C=40") for own in ("tile", "explain", "verify")
    )
    (band,) = json.loads(tile.out)["keys"][0]["bands"]
    assert band["loops"]["r"]["extent"] == "R" and sympy.sympify(band["limits"]["UB"]).rhs == sympy.Symbol("ub_bytes")
    assert "VECIN" in explain.out and "<= ub_bytes" in explain.out and "Block split" in explain.out
    assert checks.status == 0 and "R=99" in checks.out and "all tiles" in checks.out


COPY = "def f(X: f32[{}], Y: f32[N]):\n for i in range({}):\n  Y[i] = {}"


@pytest.mark.parametrize(
    ("kernel", "arguments", "cause"),
    [
        ("softmax", "emit --format tiling-c", "needs a size that is a range"),
        ("softmax", "tile -D R=9..3", "must ascend"),
        ("softmax", "tile -D R=1..4294967296", "2^32 - 1"),
        ("softmax", "tile -D R=1..", "NAME=LEAST..MOST"),
        ("softmax", "tile -D R=1..5..9", "not (least, most)"),
        ("softmax", "tile -D Q=1..9", "unknown size 'Q'"),
        ("softmax", "tile -D R=1..9 --top 2", "--top is for a plan at fixed sizes"),
        ("softmax", "tile -D R=1..9 --goal traffic", "tiles minimise cycles"),
        ("softmax", "verify -D R=1..9 --plan p.json", "--plan is for a plan at fixed sizes"),
        ("softmax", "run -D R=1..9 -o out.npz", "give one size here"),
        ("softmax", "emit -D R=1..9 --format graph", "give one size here"),
        (COPY.format(100, "N", "X[i]"), "tile -D N=1..200", "3:10: X[i] is out of bounds at N=101"),
        (COPY.format("N", "N - 2", "X[i]"), "tile -D N=1..200", "does not run at N=1"),
        (COPY.format("N", "min(N, 64)", "X[i]"), "tile -D N=1..200", "with no min or max"),
    ],
)
def test_what_no_function_can_serve_is_refused(kernel, arguments, cause, cli, write):
    command, *options = arguments.split()
    result = cli(command, write(kernel) if "def" in kernel else kernel, *options)
    assert (result.status, result.out) == (2, "") and cause in result.err


def test_short_rows_get_a_key_with_merged_loops_unless_a_pin_names_the_loops(tmp_path):
    ranges = {"S0": (1, 4096), "S1": 7, "S2": (1, 15)}
    function = autotile.tiling_function("load_cast_store", sizes=ranges)
    points = [{"S0": rows, "S2": row} for rows in (1, 22, 1001, 4096) for row in (1, 3, 8, 15)]
    merged = [sizes for sizes in points if list(function(**sizes).tiles) == ["z0_z1_z2"]]
    assert merged
    for sizes in points:
        plan, _ = checked(function, simulate=sizes["S0"] < 100, **sizes)
        assert plan.cycles <= 1.15 * autotile.tile("load_cast_store", sizes=ranges | sizes).cycles
    assert all(function(**sizes).extents == {"z0_z1_z2": 7 * math.prod(sizes.values())} for sizes in merged)
    calls = [(*sizes.values(), 0, 0) for sizes in points]
    assert not shutil.which("cc") or in_c(function, calls, tmp_path) == in_python(function, calls)

    pinned = autotile.tiling_function("load_cast_store", sizes=ranges, order="z0,z1,z2")
    assert all(list(pinned(**sizes).tiles) == ["z0", "z1", "z2"] for sizes in merged)


def test_a_reduction_in_one_part_costs_what_its_plain_plan_does():
    function = function_of("matmul")
    tables = function._tables
    atomic = {key for key, (band, *_) in enumerate(tables.keys) if tables.recipes[band].program.fills}
    sizes = [size for size in range(1, 1 << 16, 499) if (t := function(M=size)).key in atomic and "k" not in t.split]
    assert sizes
    for size in sizes[:: len(sizes) // 4 + 1]:
        plan, _ = checked(function, M=size)
        assert not beside(plan) and function.cycles(M=size) == pytest.approx(plan.cycles, rel=0.002)


def test_groups_of_two_lengths_are_priced_as_the_planner_prices_them():
    function = autotile.tiling_function("grouped", sizes={"M": (1, 16384)})
    for size in (1, 5, 1025, 1026, 14337):  # one row more needs one more tile, in a few of the groups only
        plan = function.plan(M=size)
        assert function.cycles(M=size) == pytest.approx(plan.cycles, rel=0.002, abs=beside(plan) / 4)
        assert plan.cycles <= 1.15 * autotile.tile("grouped", sizes={"M": size}).cycles


@pytest.mark.parametrize("kernel", ["matmul", "softmax"])
def test_training_prices_a_seed_as_a_launch_does(kernel):
    function = function_of(kernel)
    tables, module, compared = function._tables, function._module, 0
    sizes = [list(point.values()) for point in log_uniform(function, 20)]
    for number, recipe in enumerate(tables.recipes):
        seeds = [seed for band, *seed in tables.seeds if band == number and KEEP not in seed][:10]
        which, where = (each.ravel() for each in np.indices((len(seeds), len(sizes))))
        costs = Pricer(recipe).paired(np.array(seeds, float), which, np.array(sizes, float), where, rounds=1)
        propose, _, price, _ = module["_TABLES"]["bands"][number]
        for seed, place, cost in zip(which, where, costs, strict=True):
            x = module["_inputs"](module["_TABLES"], sizes[place], None, None) + seeds[seed]
            x += [0] * module["_TABLES"]["variables"]
            assert cost == (pytest.approx(price(x), rel=0.01) if propose(x) else math.inf)
            compared += math.isfinite(cost)
    assert compared > 50


def test_the_cube_gets_seeds_of_every_shape_that_fills_its_accumulator():
    function = autotile.tiling_function("matmul", sizes={"M": (1, 4096), "N": (1, 4096), "K": 1024}, split="none")
    recipe = function._tables.recipes[0]
    seeds = (dict(zip(recipe.fields, seed, strict=True)) for seed in full_tiles(Pricer(recipe), (4096, 4096)))
    shapes = {(seed["cap", 0, 0], seed["cap", 1, 0]) for seed in seeds}
    assert shapes == {(32 << n, 1024 >> n) for n in range(6)}  # of f32, in the 128 KiB of L0C


ELEMENTWISE = """def k(X: f32[R, C], Y: f32[R, C]):
    for i in range(R):
        for j in range(C):
            Y[i, j] = {}
"""


@pytest.mark.parametrize("value", ["X[i, j] + j * (1 - C % 2)", "X[i, j] + i * (1 - C % 2)"])
def test_loops_stay_apart_if_a_term_uses_them_at_even_sizes_only(value):
    function = autotile.tiling_function(ELEMENTWISE.format(value), sizes={"R": (1, 65536), "C": (1, 15)})
    assert all(list(function(R=1000, C=row).tiles) == ["i", "j"] for row in range(1, 16))


def test_loops_stay_apart_if_one_would_be_too_long():
    kernel, most = ELEMENTWISE.format("X[i, j] * 2"), (1 << 31) - 1
    assert list(autotile.tile(kernel, sizes={"R": most, "C": 1023}).bands[0].tiles) == ["i", "j"]
    assert list(autotile.tiling_function(kernel, sizes={"R": (1, most), "C": 1023})(R=most).tiles) == ["i", "j"]


@pytest.mark.parametrize("start", ["pass", "Y[i] = 0"])
def test_only_a_sum_that_starts_afresh_has_a_plain_store_in_one_part(start):
    source = f"""def k(X: f32[R, C], Y: f32[R]):
    for i in range(R):
        {start}
        for j in range(C):
            Y[i] += X[i, j]
"""
    function = autotile.tiling_function(source, sizes={"R": 1, "C": (1, 1 << 20)}, split={"j": 4})
    assert ("with one part, a plain store of Y" in function.c_header) == (start != "pass")
    assert "j" not in function(C=2).split
    checked(function, simulate=True, C=2)


def test_cache_misses_are_priced_in_a_product_that_no_range_enters():
    nest = """def f(A: f16[512, 32768], B: f16[32768, 512], C: f32[512, 512], X: f32[T], Y: f32[T]):
    for m in range(512):
        for n in range(512):
            C[m, n] = 0
            for k in range(32768):
                C[m, n] += f32(A[m, k]) * f32(B[k, n])
    for t in range(T):
        Y[t] = X[t] * 2"""
    function = autotile.tiling_function(nest, sizes={"T": (1, 4096)})
    assert function.cycles(T=100) == pytest.approx(function.plan(T=100).cycles, rel=0.02)
