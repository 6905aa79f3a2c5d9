"""Emitted C compiles without a warning, is clean under the sanitizers, and gives its source's results."""

import copy
import ctypes
import os
import subprocess
from functools import partial

import numpy as np
import pytest

import autotile
from autotile.check.execution import execute
from autotile.check.verification import BUDGET
from autotile.codegen.c import runtime
from autotile.codegen.c.kernel import CKernel
from autotile.codegen.c.trial import Compiler, c_checks
from autotile.codegen.trial import Emitted
from autotile.frontends.source import shipped_kernels
from tests.checks import lowered, needs_c, with_its_types
from tests.interpreter import run_python
from tests.planned_share import first_planned
from tests.random_nests import random_nest
from tests.serving_nests import NESTS
from tests.unrolled import planned_nest, planned_product, small_sizes

pytestmark = needs_c
CASES = int(os.environ.get("AUTOTILE_FUZZ", "9"))


def assert_right(program, budget=BUDGET):
    checks = c_checks(program, budget)
    assert [check for check in checks if check.faults or not check.ran] == []
    return checks[-1].note


def library(source, folder):
    (folder / "kernel.c").write_text(source)
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "kernel.c", "-lm", "-o", "kernel.so"], cwd=folder, check=True)
    return ctypes.CDLL(folder / "kernel.so")


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["ascend910b", "ascend910", "ascend950"])
@pytest.mark.parametrize("name", shipped_kernels())
def test_shipped_kernels(name, target):
    assert "all tiles" in assert_right(lowered(name, with_its_types(name, target), small_sizes(name))[0], 10 * BUDGET)


@pytest.mark.parametrize("seed", range(CASES))
def test_random_nests_agree_with_python(seed, target_file, tmp_path):
    text, arrays = random_nest(seed)
    expected = copy.deepcopy(arrays)
    run_python(text, expected)
    program, _ = lowered(text, target_file('base = "scratchpad"\nmemory.SRAM = { bytes = 400, copies = 2 }'))
    given = {name: array.astype(int) for name, array in arrays.items()}
    for name, found in execute(program, given, partial(Emitted, Compiler(tmp_path).run, program.program)).items():
        assert np.array_equal(found, expected[name]), text


@pytest.mark.parametrize("seed", range(CASES // 2))
@pytest.mark.parametrize("draw", [planned_nest, planned_product])
def test_random_kernels_under_random_pins(draw, seed, target_file):
    assert not any(check.faults for check in c_checks(first_planned(draw, seed, target_file).lowered, BUDGET))


@pytest.mark.sampled
@pytest.mark.parametrize("name", list(NESTS)[:: 1 if os.environ.get("AUTOTILE_ALL") else 3])
def test_ragged_mixed_and_online_kernels(name):
    assert_right(lowered(NESTS[name])[0])


@pytest.mark.parametrize(
    ("name", "options"),
    [("matmul_bias_gelu", {"sizes": {"M": 200, "N": 300, "K": 700}, "mixed": True}), ("reduce_sum", {"cores": 7})],
)
def test_a_large_kernel_runs_on_sample_tiles(name, options):
    assert "sample of tiles" in assert_right(lowered(name, **options)[0], budget=0)


def test_a_caller_follows_the_documented_convention(tmp_path):
    text = """
def scaled(X: i4[6, 10], G: f16[10], s: f32, Y: f32[10, 6]):
    t: f32[6, 10]
    for r in range(6):
        for c in range(10):
            t[r, c] = X[r, c] * f32(G[c]) * s
    for r in range(6):
        for c in range(10):
            Y[c, r] = t[5 - r, c] + t[r, 9 - c]"""
    source = autotile.emit(text, "scratchpad", format="c", cut="S1")
    assert "void scaled(const uint8_t *X, const uint16_t *G, float s, float *Y, void *workspace)" in source
    x, g, y = np.arange(60).reshape(6, 10) % 16 - 8, np.arange(10, dtype="f2") / 4, np.zeros((10, 6), "f4")
    pairs = (x.ravel()[::2] & 15 | (x.ravel()[1::2] & 15) << 4).astype("u1")
    workspace = ctypes.create_string_buffer(int(source.partition("#define SCALED_WORKSPACE_BYTES ")[2].split()[0]))
    library(source, tmp_path).scaled(pairs.ctypes, g.ctypes, ctypes.c_float(3), y.ctypes, workspace)
    t = x * g * 3
    assert np.array_equal(y, (t[::-1] + t[:, ::-1]).T)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_16_bit_floats_convert_as_numpy_does(dtype, tmp_path):
    import ml_dtypes

    text = f"""
def f(H: {dtype}[65536], X: f32[262144], Wide: f32[65536], Narrow: {dtype}[262144]):
    for i in range(65536):
        Wide[i] = H[i]
    for i in range(262144):
        Narrow[i] = X[i]"""
    kind = np.dtype(ml_dtypes.bfloat16 if dtype == "bf16" else np.float16)
    every = np.arange(65536, dtype="u2").view(kind)
    with np.errstate(all="ignore"):
        exact = every.astype("f4")
        ties = (exact.astype("f8") / 2 + np.roll(exact, 1).astype("f8") / 2).astype("f4")
        x = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        wide, narrow = np.zeros(65536, "f4"), np.zeros(262144, kind)
        library(autotile.emit(text, "scratchpad", format="c"), tmp_path).f(
            *(a.ctypes for a in (every, x, wide, narrow))
        )
        assert np.array_equal(wide, exact, equal_nan=True)
        assert np.array_equal(narrow.astype("f4"), x.astype(kind).astype("f4"), equal_nan=True)


@pytest.mark.parametrize(
    ("kernel", "tensors", "loops"),
    [
        ("main", ("int", "transfer", "M_PI"), ("core", "double")),
        ("exp", ("smaller", "SRAM", "workspace"), ("result", "I")),
        ("größe", ("größe_", "_X", "__y"), ("é", "get_f32")),
        ("abs", ("I_SRAM", "COPY_F32", "int64_t"), ("i", "i_start")),
    ],
)
def test_names_that_mean_something_in_c(kernel, tensors, loops):
    (a, b, c), (i, j) = tensors, loops
    text = f"""
def {kernel}({a}: f32[9, 7], {b}: f32[7], {c}: f32[9]):
    for {i} in range(9):
        for {j} in range(7):
            {c}[{i}] += {a}[{i}, {j}] * {b}[{j}]"""
    assert_right(lowered(text, "scratchpad", fix={i: 4, j: 3})[0])


def test_a_targets_name_cannot_end_a_comment():
    assert_right(lowered("softmax", {"base": "scratchpad", "name": "*/ #error ??/\n"}, {"R": 3, "C": 5})[0])


@pytest.mark.parametrize(
    ("old", "new", "check", "cause"),
    [
        ("expf(", "expm1f(", "C results", "Y["),
        ("memmove((char *)to + 2 * to_at,", "memmove((char *)to + 2 * to_at + 2,", "C results", "Sanitizer"),
        ("#include <math.h>", "#include <math.h>\nstatic int unused;", "C compiles", "unused"),
    ],
)
def test_wrong_c_fails_verify(old, new, check, cause, monkeypatch):
    source = CKernel.source
    monkeypatch.setattr(CKernel, "source", lambda kernel: source(kernel).replace(old, new))
    (fault, *_) = autotile.verify("softmax", sizes={"R": 8, "C": 64}, backend="c").faults
    assert fault.startswith(check) and cause in fault


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", "is not installed"), ('"', "cannot be read")])
def test_a_missing_compiler_is_bad_input(compiler, cause, cli, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    result = cli("verify", "softmax", "-D", "R=2", "--backend", "c")
    assert result.status == 2 and cause in result.err


def test_every_helper_is_defined_after_those_that_it_calls(tmp_path):
    headers = "".join(f"#include <{name}.h>\n" for name in ("math", "stdint", "string"))
    (tmp_path / "all.c").write_text(headers + "\n".join(runtime.DEFINITIONS.values()))
    subprocess.run(["cc", "-std=c99", "-Werror", "-fsyntax-only", "all.c"], cwd=tmp_path, check=True)
