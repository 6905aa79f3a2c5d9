"""The C reader, against the machine's C compiler."""

import ctypes
import random
import re
import subprocess

import numpy as np
import pytest

import autotile
from autotile import InputError
from autotile.check.arrays import numpy_type
from autotile.frontends.source import load_kernel
from tests.checks import emitted_alike, needs_c, simulate, without_lines

HEADERS = "#include <math.h>\n#include <stdint.h>\n#include <stdlib.h>\n"
KERNELS = {
    "division rounds towards zero": """
        void f(int A[12], int Q[12], int R[12], int S[12]) {
          for (int i = 0; i < 12; i++) { Q[i] = A[i] / 4; R[i] = A[i] % -3; S[(i - 7) / 2 + 3] += (i - 5) % 3; }
        }""",
    "narrow and unsigned types": """
        void f(int8_t A[12], uint8_t B[12], uint8_t C[12], int D[12], float F[12]) {
          for (unsigned i = 0; i < 12; ++i) {
            C[i] = (A[i] * B[i] + 200) >> 1;
            D[i] = (A[i] < 3u) + 2 * (i - 4 < 5) + (char)(40 * i);
            F[i] = i / 5 + A[i] / 2.0f + (int)(F[i] * 0.3);
          }
        }""",
    "loops of every spelling": """
        enum { N = 14 };
        void f(double A[N][N], double B[N]) {
          int i, j;
          for (i = N - 1; i >= 1; i--)
            for (j = 0; j + 2 <= i && 9 > j; j += 2) B[i] -= A[i][j] * B[j];
          for (size_t k = 3; k != N; k = k + 1) A[k][k] = k % 2 ? B[k - 1] : -B[k];
        }""",
    "a condition that its branch changes": """
        void f(float A[12], float B[12]) {
          for (int i = 0; i < 12; i++)
            if (A[i] > 0) { A[i] = -A[i]; B[i] = A[i] + 1; } else if (i > 0 && A[i - 1] < -2) B[i] = B[i - 1] = 7;
        }""",
    "scalars, scopes and a scratch row": """
        static inline float twice(float x) { return 2 * x; }
        void f(float A[6][9], float B[6][9], float T[1]) {
          float total = 0;
          for (int i = 0; i < 6; i++) {
            float row[9], s = 0;
            for (int j = 0; j < 9; j++) { row[j] = twice(A[i][j]); s += row[j]; }
            for (int j = 0; j < 9; j++) { float s = row[8 - j]; B[i][j] = s; }
            total = total / 2 + s;
          }
          *T = total;
        }""",
    "flat pointers": """
        #define M 5
        #define K 7
        void f(const float *restrict A, const float *B, float *C) {
          for (int m = 0; m < M; m++)
            for (int n = 0; n < 6; n++)
              for (int k = 0; k < K; k++) C[m * 6 + n] += A[m * K + k] * B[k * 6 + n];
        }""",
    "fmax passes over NaN": """
        void f(float A[5][8], float B[5], float C[5][8]) {
          for (int i = 0; i < 5; i++) {
            B[i] = -INFINITY;
            for (int j = 0; j < 8; j++) { B[i] = fmaxf(B[i], sqrtf(A[i][j])); C[i][j] = fminf(sqrtf(A[i][j]), 2); }
          }
        }""",
    "fmax that starts as NaN": """
        void f(float A[5][8], float B[5], float C[5]) {
          for (int i = 0; i < 5; i++) {
            B[i] = NAN;
            C[i] = sqrtf(A[i][0]);
            for (int j = 0; j < 8; j++) { B[i] = fmaxf(B[i], A[i][j]); C[i] = fminf(A[i][j], C[i]); }
          }
        }""",
    "tables, enums and limits": """
        enum { R, G, B };
        static const short taps[][3] = {{1, 2, 1}, {-4}};
        void f(short X[8][3], int Y[8]) {
          int start[8] = {5, 0, X[0][B]};
          for (int i = 0; i < 8; i++) {
            if (i == 3) continue;
            Y[i] = start[i] + taps[i % 2][R] * X[i][G] + taps[i % 2][B] + INT16_MAX;
            if (X[i][R] < 0) { Y[i] = -Y[i]; continue; }
        #if __STDC_VERSION__ >= 199901L && UINT16_MAX > 255
            Y[i] *= 2;
        #endif
          }
        }""",
    "what the pragmas see": """
        static const float gain = 2;
        void f(float A[8], float B[8]) {
          float sum = 5;
        #pragma scop
          for (int i = 0; i < 8; i++) { sum += A[i] * gain; B[i] = sum; }
        #pragma endscop
          { const float gain = 100; (void)(gain * sum); }
        }""",
    "a filter's state": """
        void f(float X[8], float Y[8]) {
          float z = 0;
          for (int i = 0; i < 8; i++) { float out = X[i] + z; z = 0.5f * out; Y[i] = out; }
        }""",
    "a function that reads what its branch writes": """
        float G[8];
        static int positive(int i) { return G[i] >= 0; }
        void f(float A[8]) {
          for (int i = 0; i < 8; i++) { G[i] = A[i]; if (positive(i)) { G[i] = -1; A[i] = 77; } }
        }""",
    "indices from data": """
        void f(uint8_t X[20], int H[8], long T[8], long Y[20]) {
          for (int i = 0; i < 20; i++) { H[X[i] & 7]++; Y[i] = T[X[i] % 8] << 33; }
        }""",
}
TYPES = ["int8_t", "uint8_t", "short", "uint16_t", "int", "unsigned", "long", "uint64_t"]


def assert_as_compiled(text, folder, least=-9, most=9):
    (folder / "f.c").write_text(HEADERS + text)
    flags = ["-w", "-fwrapv", "-fsigned-char", "-ffp-contract=off", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "f.c", "-o", "f.so", "-lm"], cwd=folder, check=True, timeout=60)
    kernel, rng = load_kernel(folder / "f.c", {}), np.random.default_rng(0)
    tensors = {name: tensor for name, tensor in kernel.tensors.items() if tensor.role != "temporary"}
    arrays = {name: rng.integers(least, most, t.shape).astype(numpy_type(t.dtype)) for name, t in tensors.items()}
    found = simulate(kernel, arrays, "scratchpad")[1]
    ctypes.CDLL(str(folder / "f.so")).f(*(array.ctypes for array in arrays.values()))
    for name in found.keys() & set(re.findall(r"\w+", re.search(r"void f\(.*", text)[0])):
        np.testing.assert_array_equal(found[name], arrays[name], f"{name} in {text}")


@needs_c
@pytest.mark.parametrize("name", KERNELS)
def test_values_are_those_of_the_compiler(name, tmp_path):
    assert_as_compiled(KERNELS[name], tmp_path)


def random_expression(rng, depth):
    if not depth:
        return rng.choice(["A[i]", "B[i]", "i", "(i - 5)", "3", "-7", "200", "5u", "70000L", "0xFFFFFFFF"])
    a, b = (random_expression(rng, rng.randrange(depth)) for _ in "ab")
    binary = [f"({a} {op} {b})" for op in ("+", "-", "*", "&", "|", "^", "<", ">=", "==", "&&", "||")]
    by_constants = [f"({a} {op})" for op in ("/ 3", "% 5", "/ -2", "% 4u", ">> 2", "<< 3")]
    unary = [f"({op} {a})" for op in ("-", "~", "!", f"({rng.choice(TYPES)})", f"({rng.choice(TYPES)})")]
    return rng.choice([*binary, *by_constants, *unary, f"({a} / ({b} & 6 | 1))", f"({a} ? {b} : i)"])


@needs_c
@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(40))
def test_random_integer_arithmetic(seed, tmp_path):
    rng = random.Random(seed)
    a, b, y, counter = (rng.choice(TYPES) for _ in range(4))
    lines = "".join(f"Y[{k}][i] {rng.choice('==+-*^').strip('=')}= {random_expression(rng, 3)};\n" for k in range(6))
    body = f"for ({counter} i = 0; i < 12; i++) {{\nY[6][i] = A[i] + B[i];\n{lines}}}"
    assert_as_compiled(f"void f({a} A[12], {b} B[12], {y} Y[7][12]) {{\n{body}\n}}", tmp_path, -(2**62), 2**62)


GEMM = """\
#include <stdio.h>
#include "sizes.h"
#ifndef REAL
#define REAL float
#endif
static void gemm(int rows, REAL A[rows][K], REAL B[K][N], float C[rows][N]) {
  int m, n, k;
  printf("not part of the kernel");
#pragma scop
  for (m = 0; m < rows; m++)
    for (n = 0; n < N; n++) {
      C[m][n] = 0;
      for (k = 0; k < K; k++) C[m][n] += A[m][k] * B[k][n];
    }
#pragma endscop
}
int main(void) { int rows = 96; gemm(rows, 0, 0, 0); while (1); }
"""


@pytest.fixture
def gemm(tmp_path, write):
    (tmp_path / "include").mkdir()
    write("#ifdef SMALL\n#define K 16\n#else\n#define K 256\n#endif\n#define N 128\n", "include/sizes.h")
    return write(GEMM, "gemm.c"), str(tmp_path / "include")


def test_a_product_is_planned_as_its_nest(gemm):
    plan = autotile.tile(gemm[0], include=[gemm[1]], sizes={"REAL": "_Float16"})
    nest = autotile.tile("matmul", sizes={"M": 96, "N": 128, "K": 256})
    assert without_lines(plan).bands == without_lines(nest).bands and plan.bands[0].lines == [12, 13]


def test_macros_and_sizes_on_the_command_line(gemm, cli):
    result = cli("emit", gemm[0], "-I", gemm[1], "-DSMALL", "-D", "rows=40", "-D", "N=32", "--format", "json")
    assert autotile.Plan.from_json(result.out).bands[0].extents == {"m": 40, "n": 32, "k": 16}
    assert "gemm.c:2:1: the header sizes.h is not found; name its folder with -I" in cli("tile", gemm[0]).err
    assert "unknown size or macro 'SMAL'" in cli("tile", gemm[0], "-I", gemm[1], "-DSMAL").err


def test_a_size_is_a_macro_or_a_variable_as_the_file_has_it():
    text = """#define N 16
    #define MIN(a, b) ((a) < (b) ? (a) : (b))
    #if N > 99
    #define STEP 2
    #else
    #define STEP 8
    #endif
    typedef int count;
    void f(count rows, float A[rows][N]) { // an unsigned N
      for (count r = 0; r < rows; r++) { int end = MIN(r + STEP, N); for (int i = r; i < end; i++) A[r][i] *= 2; }
    }"""
    kernel = load_kernel(text, {"N": 100, "rows": 3})
    assert (kernel.tensors["A"].shape, kernel.sizes) == ((3, 100), {"N": 100, "STEP": 2, "rows": 3})
    with pytest.raises(InputError, match="unknown size or macro 'end'"):
        load_kernel(text, {"rows": 3, "end": 5})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "int g = 2; int h() { return g; }\nvoid f(int g, int *A) { for (int i = 0; i < 8; i++) A[i] = h(); }",
            "hides another",
        ),
        (
            "void f(int n, int *A) { n /= 2;\n#pragma scop\nA[n] = 1;\n#pragma endscop\n} int main() { f(8, 0); }",
            "pass -D n=",
        ),
    ],
)
def test_a_value_that_the_loops_cannot_see_is_not_guessed(text, cause):
    with pytest.raises(InputError, match=cause):
        load_kernel(text, {})


def test_fmax_from_a_constant_is_a_reduction():
    assert [s.reduction for s in load_kernel(KERNELS["fmax passes over NaN"], {}).statements] == [None, "max", None]


def test_emitted_c_agrees():
    emitted_alike(KERNELS["scalars, scopes and a scratch row"], "scratchpad", triton=False)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("while (A[0] > 0) A[0]--;", "only `for`, `if`"),
        ("for (int i = 0; i < 8; i++) if (A[i] < 0) break;", "not `break"),
        ("for (int i = 1; i < 8; i *= 2) A[i] = 0;", "a constant step"),
        ("for (int i = 0; i < 8; i++) A[i++] = 0;", "only its `for` changes"),
        ("for (int i = 0; i <= 8; i++) A[i] = 0;", "out of bounds"),
        ("for (unsigned i = 7; i >= 0; i--) A[i] = 0;", "wraps around"),
        ("for (int i = 0; i < n; i++) A[i] = 0;", "pass -D n="),
        ("float *p = A; p[0] = 1;", "it is a pointer"),
        ("for (int i = -2; i < 4u; i++) A[i + 2] = 0;", "compared as an unsigned"),
        ("A[0] = A[(int)A[1] & 7] = 1;", "may change its own subscript"),
        ("A[0] = rand();", "unknown function 'rand'"),
        ("A[0] = 1 +;", "this is not C99"),
    ],
)
def test_refusals_name_their_line(body, cause):
    with pytest.raises(InputError, match=rf"<source>:[12]:\d+: .*{re.escape(cause)}"):
        load_kernel(f"void f(int n, float A[8]) {{\n  {body}\n}}", {})
