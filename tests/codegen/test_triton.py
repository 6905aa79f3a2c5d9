"""Emitted Triton gives its source's results in the interpreter, and Huawei's compiler builds it as planned."""

import copy
import os
import re
from functools import partial

import numpy as np
import pytest

import autotile
from autotile.backends.triton.ranges import module_for_ranges
from autotile.check.execution import execute
from autotile.check.lowered import Lowered
from autotile.codegen.trial import Emitted, results_check
from autotile.codegen.triton import trial
from autotile.codegen.triton.module import Module
from autotile.dynamic.ranges import Ranges
from autotile.ir.space import Space
from benchmarks.random_kernels import FAMILIES, random_kernel
from benchmarks.shipped import without_narrow_floats
from benchmarks.triton_fit import compile_fault, largest_blocks, planned
from tests.checks import lowered, needs_triton
from tests.dynamic.test_uneven_keys import TWO_SWEEPS, UNEQUAL, WINDOW_SUM
from tests.indexed_nests import INDEXED
from tests.interpreter import run_python
from tests.manual import ROOT, examples
from tests.random_nests import random_nest
from tests.serving_nests import NESTS
from tests.unrolled import small_sizes

pytestmark = needs_triton
SHIPPED = without_narrow_floats()
CASES = int(os.environ.get("AUTOTILE_FUZZ", len(FAMILIES)))
CHIP = autotile.load_target("ascend910b")


def machine(variant):
    return lambda nest, ddr: trial.interpret(Module(variant._replace(nest=nest)), nest, ddr)


def assert_right(kernel, **options):
    planning, _, variant, _ = planned(kernel, CHIP, **options)
    check = results_check("", machine(variant), Lowered(planning.source, CHIP, variant.nest, variant.nest), 1e9)
    assert check.ran and not check.faults and "all tiles" in check.note, check


@pytest.mark.sampled
@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_kernels_are_right_with_tails(name):
    assert_right(name, sizes=small_sizes(name))


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["ascend910b", "ascend950"])
@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_kernels_compile_as_planned(name, target):
    assert compile_fault(name, autotile.load_target(target)) is None


@pytest.mark.parametrize(
    "body",
    [
        "if not done:\n    Out[r, p] = A[r, p] + 16777217\n    if Out[r, p] < 0: done = True",
        "if Id[r] != -100: Out[r, Id[r]] = p",
        "Out[r, p] = A[r, p] > 0 and f32(Id[r]) >= 0",
    ],
    ids=["a stored value that is compared", "an ignored index", "a test of a scalar"],
)
def test_conditions_on_data(body):
    head = "def f(A: i32[60, 5], Id: i32[60], Out: i32[60, 5]):\n for r in range(60):\n  done: bool = False\n"
    assert_right(f"{head}  for p in range(5):\n   {body}", fix={"r": 1} if "f32" in body else {})


@pytest.mark.parametrize("seed", range(CASES))
@pytest.mark.sampled
def test_random_kernels_compile_as_planned_and_are_right(seed):
    assert compile_fault(random_kernel(seed)[1], CHIP) is None
    assert_right(random_kernel(seed, small=True)[1])


@pytest.mark.parametrize("seed", [12, 16, 48])
@pytest.mark.sampled
def test_the_largest_block_is_near_the_compilers(seed):
    ours, theirs = largest_blocks(random_kernel(seed)[1], 1 + seed // 15 % 2, CHIP)
    assert 0.8 * theirs <= ours <= theirs


@pytest.mark.parametrize("seed", [16, 17, 22, 39, 90, *range(100, 100 + CASES // 5), 150])
@pytest.mark.sampled
def test_random_nests_agree_with_python(seed):
    text, arrays = random_nest(seed)
    expected = copy.deepcopy(arrays)
    run_python(text, expected)
    try:
        planning, _, variant, _ = planned(text, CHIP)
    except autotile.InputError as error:
        assert seed >= 100 and "Triton cannot express" in str(error)
        return
    program = Lowered(planning.source, CHIP, variant.nest, variant.nest)
    given = {name: array.astype(int) for name, array in arrays.items()}
    for name, found in execute(program, given, partial(Emitted, machine(variant), variant.nest)).items():
        assert np.array_equal(found, expected[name]), text


@pytest.mark.sampled
@pytest.mark.parametrize("name", list(NESTS | INDEXED)[:: 1 if os.environ.get("AUTOTILE_ALL") else 2])
def test_ragged_mixed_online_and_indexed_kernels(name):
    assert_right((NESTS | INDEXED)[name])


SCATTER = """
def f(X: f32[90, 70], I: i32[90], Y: f32[70, 70]):
    for t in range(90):
        for d in range(70):
            Y[I[t], d] += X[t, d]"""
SCAN = """
def f(X: f32[20, 70], Y: f32[20, 70]):
    for r in range(20):
        s: f32 = 0
        for c in range(70):
            s += X[r, c]
            Y[r, c] = s"""


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (SCATTER, {}),
        (SCAN, {}),
        ("reduce_sum", {"sizes": {"R": 3, "C": 1001}, "fix": {"c": 64}, "split": {"c": 5}}),
        ("matmul_cast", {"sizes": {"M": 20, "N": 40, "K": 300}, "fix": {"k": 32}, "split": {"k": 3}}),
        ("scale_tokens", {"sizes": {"T": 301, "D": 100}, "fix": {"t": 7}, "hoist": {"G": 1}, "split": {"t": 4}}),
    ],
    ids=["scatter", "scan", "atomic parts", "joined parts", "hoist"],
)
def test_scatters_recurrences_splits_and_hoists(kernel, options):
    assert_right(kernel, **options)


TYPES = ["bool", "i8", "u8", "i16", "i32", "u32", "i64", "f16", "bf16", "f32"]
OPERATIONS = """a + b; a - b; a * b; a / (abs(b) + 1); a // (abs(b) + 1); a % (abs(b) + 1); -a; min(a, b); max(a, b)
a ** 2; round(a); a and b; a if not b else 0; a if a < b and not a == 0 or b >= 3 else b"""


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["ascend910b", "ascend950"])
@pytest.mark.parametrize("dtype", TYPES)
def test_every_operation_and_cast_of_every_type(dtype, target):
    results = [(dtype, value) for value in re.split("; |\n", OPERATIONS)] + [(other, "a") for other in TYPES]
    outputs = ", ".join(f"Y{n}: {result}[300]" for n, (result, _) in enumerate(results))
    body = "; ".join(f"Y{n}[i] = " + re.sub(r"\b([ab])\b", r"\1[i]", value) for n, (_, value) in enumerate(results))
    kernel = f"def f(a: {dtype}[300], b: {dtype}[300], {outputs}):\n for i in range(300):\n  {body}"
    assert not autotile.verify(kernel, target, backend="triton").faults


def test_powers_at_the_edges_are_numpys():
    edges = np.array([-np.inf, -3, -1, -0.5, 0, 0.5, 1, 2, np.inf, np.nan], "f4")
    x, y = (each.ravel() for each in np.meshgrid(edges, edges))
    kernel = "def f(X: f32[100], Y: f32[100], Z: f32[100]):\n for i in range(100):\n  Z[i] = X[i] ** Y[i]"
    planning, _, variant, _ = planned(kernel, CHIP)
    program = Lowered(planning.source, CHIP, variant.nest, variant.nest)
    found = execute(program, {"X": x, "Y": y}, partial(Emitted, machine(variant), variant.nest))["Z"]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, x**y, rtol=1e-5)


def test_an_atomic_product_leaves_room_for_what_the_compiler_adds():
    assert compile_fault("matmul_int8", CHIP, sizes={"M": 256, "N": 4096, "K": 4096}, copies=1, split={"k": 2}) is None


FIXED, RANGED = {"M": 3001, "N": 4000}, {"M": (1, 3000), "N": (1, 4000)}


@pytest.mark.parametrize(
    ("tensors", "statement", "sizes"),
    [
        ("X: f32[M, N], Y: f32[N, 5]", "Y[i, 0] += X[j, i]", FIXED),
        ("X: f32[M, N], Y: f32[N, N]", "Y[i, i] += X[j, i]", FIXED),
        ("X: f32[M, N], Y: f32[M, 2 * N]", "Y[j, 2 * i] = tanh(X[j, i])", FIXED),
        ("X: f32[M, N], S: f32[N, N], Y: f32[M, N]", "Y[j, i] = X[j, i] * S[i, i]", RANGED),
        ("X: f32[M, N], Y: f32[M, N]", "Y[j, i] = tanh(X[j, i])", {"M": (1, 3_000_000), "N": (1, 3)}),
        ("X: f32[N], Y: f32[N]", "Y[i] += X[i] * 0.5", {"M": 300_007, "N": 6400}),
        ("X: f32[N], Y: f32[N]", "Y[i] = max(Y[i], X[i])", {"M": 300_000, "N": 6400}),
        ("X: f32[N], Y: f32[M, N]", "Y[j, i] = X[i] * 0.5", {"M": 30_000, "N": 30_000}),
        ("X: f32[M, 3 * N], Y: f32[M, N]", "Y[j, i] = X[j, 3 * i + 1] * 0.5", {"M": 50, "N": 120_000}),
        ("X: f32[M, N], Y: f32[M + N]", "Y[j + i] += X[j, i]", {"M": 100, "N": 2000}),
        ("X: f32[N, M], Y: f32[N]", "Y[i] = max(Y[i], X[i, M - 1 - j])", {"M": 30_001, "N": 4}),
    ],
)
@pytest.mark.sampled
def test_strides_gathers_and_spread_terms_compile_as_planned(tensors, statement, sizes):
    text = f"def f({tensors}):\n for j in range(M):\n  for i in range(N):\n   {statement}"
    if any(isinstance(size, tuple) for size in sizes.values()):
        assert autotile.verify(text, sizes=sizes, backend="triton").ok
    else:
        assert compile_fault(text, CHIP, sizes=sizes) is None


def test_bf16_products_and_casts_are_numpys():
    import ml_dtypes

    text = """
def f(A: bf16[33, 48], B: bf16[48, 20], C: bf16[33, 20]):
    for m in range(33):
        for n in range(20):
            s: f32 = 0
            for k in range(48):
                s += A[m, k] * B[k, n]
            C[m, n] = s / 7"""
    planning, _, variant, _ = planned(text, CHIP)
    a, b = (np.random.default_rng(0).integers(-9, 9, shape).astype("f4") for shape in ((33, 48), (48, 20)))
    program = Lowered(planning.source, CHIP, variant.nest, variant.nest)
    found = execute(program, {"A": a, "B": b}, partial(Emitted, machine(variant), variant.nest))["C"]
    assert np.array_equal(found, (a @ b / np.float32(7)).astype(ml_dtypes.bfloat16).astype("f4"))


def test_sizes_in_values_bounds_and_sums_are_read_at_launch():
    text = """
def f(X: f32[R, C], Y: f32[R], Z: i32[R]):
    for r in range(R):
        Y[r] = 0
        for c in range(C):
            Y[r] += X[r, c] / sqrt(C) if r < R - 1 else X[r, c]
        Z[r] = R - r + (Z[r] + 3) * min(C, 5) + (R * C if r < min(R, 5) else 0)"""
    ranges = Ranges(text, {}, {"R": range(1, 301), "C": range(70001)})
    module = module_for_ranges(ranges, CHIP, Space(), "auto")
    for rows, columns in ((1, 1), (7, 0), (300, 3), (33, 257), (2, 69999)):
        x, program = (
            np.random.default_rng(0).random((rows, columns), "f4"),
            lowered(text, CHIP, {"R": rows, "C": columns})[0],
        )
        found = execute(
            program,
            {"X": x, "Z": np.zeros(rows, "i4")},
            partial(Emitted, partial(trial.interpret, module), program.nest),
        )
        scale = np.where(np.arange(rows) < rows - 1, max(columns, 1) ** -0.5, 1)
        np.testing.assert_allclose(found["Y"], x.sum(1) * scale, rtol=1e-4)
        first = rows * columns * (np.arange(rows) < 5)
        assert np.array_equal(found["Z"], rows - np.arange(rows) + 3 * min(columns, 5) + first)


def test_a_size_may_count_a_subscript_down():
    text = "def f(X: f32[n], Y: f32[64 * n]):\n for i in range(n):\n  Y[63 * n + i] = X[n - 1 - i]"
    assert autotile.verify(text, sizes={"n": (1, 70)}, backend="triton").ok


@pytest.mark.parametrize(("text", "sizes"), [(TWO_SWEEPS, {"T": (1, 90)}), (UNEQUAL, {"N": (1, 3000)})])
def test_what_holds_at_one_size_is_not_taken_for_all(text, sizes):
    assert autotile.verify(text, sizes=sizes, backend="triton").ok


def test_a_window_over_a_range_leaves_out_its_empty_tiles():
    sizes = {"S": (1, 2000), "W": 90}
    assert autotile.verify(WINDOW_SUM, sizes=sizes, backend="triton").ok
    assert autotile.emit(WINDOW_SUM, sizes=sizes, format="triton") != autotile.emit(
        WINDOW_SUM, sizes=sizes, format="triton", skip_tiles=False
    )


def test_a_job_may_lie_before_its_strip_or_beyond_it():
    text = "def f(X: f32[T, 2000], Y: f32[T + 2000]):\n for t in range(T):\n  for r in range(2000):\n"
    assert autotile.verify(text + "   Y[t + r] += X[t, r]", sizes={"T": (1, 100)}, backend="triton").ok


def test_verify_compiles_and_runs_each_variant():
    result = autotile.verify("matmul_cast", sizes={"M": (0, 40), "N": 48, "K": 64}, backend="triton")
    assert result.ok and not result.doubts
    assert "BLOCK_M=16" in str(result) and "Triton results at M=1 " in str(result)


@pytest.mark.parametrize(
    "names",
    [
        ("tl", "triton", "workspace", "grid", "job"),
        ("größe", "_X", "x", "BLOCK_I", "i"),
        ("f", "X", "x", "os", "range_"),
    ],
)
def test_names_that_mean_something_in_triton(names):
    kernel, a, b, c, i = names
    loops = f" for {i} in range(9):\n  for j in range(7):\n   {c}[{i}] += {a}[{i}, j] * {b}[j]"
    assert_right(f"def {kernel}({a}: f32[9, 7], {b}: f32[7], {c}: f32[9]):\n{loops}")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (r"tl\.exp\(", "tl.exp2(", "Triton results: .*Y\\["),
        (r", r\[:, None\] < 99\)", ")", "Triton results: .*outside its tensor"),
        (r"\(0, BLOCK_R\)", "(0, 3 * BLOCK_R // 2)", "compiles: it fits only without double buffering"),
        (r"\(0, BLOCK_R\)", "(0, 8 * BLOCK_R)", "compiles: UB needs"),
        (
            r"for (\w+) in range\(.*\):",
            r"\1 = tl.program_id(0)\n    if True:",
            "compiles: the plan has two copies in UB",
        ),
    ],
)
def test_wrong_triton_fails_verify(old, new, cause, monkeypatch):
    source = Module.source
    monkeypatch.setattr(Module, "source", lambda module: re.sub(old, new, source(module)))
    result = autotile.verify("softmax", sizes={"R": 99}, fix={"r": 13}, cores=2, copies=2, backend="triton")
    assert any(re.search(cause, fault) for fault in result.faults), result


def test_the_configs_in_the_guide_are_double_buffered_in_its_kernel():
    page = (ROOT / "docs/guides/frameworks.md").read_text("utf-8")
    (kernel,) = (example.text for example in examples(page) if "@triton.jit" in example.text)
    blocks = re.findall(r"'ROWS': (\d+), 'COLS': (\d+), 'multibuffer': True", page)
    calls = [
        {"name": "scale", "arguments": [*[{"pointer": "float16"}] * 3, 2, 2, *map(int, each)], "multibuffer": True}
        for each in blocks
    ]
    found = trial.compiler_verdicts(kernel, CHIP.soc_version, calls)
    assert [(each["doubled"], each["fell_back"]) for each in found] == [(["UB"], False)] * 3
