"""The kernel language: what it reads, and what it refuses."""

import pytest

import autotile
from autotile import InputError, f16, f32
from autotile.frontends.nest.reader import read_nest
from autotile.frontends.source import shipped_kernels
from tests.checks import without_lines

SOFTMAX = shipped_kernels()["softmax"].read_text()


def read(body, parameters="X: f32[8], Y: f32[8]", **sizes):
    return read_nest(f"def f({parameters}):\n for i in range(8):\n  {body}\n", "f.nest", sizes)


@pytest.mark.parametrize(
    ("body", "place", "cause"),
    [
        ("Y[i] = X[i * i]", "3:12", "i * i is not affine"),
        ("Y[i] = X[i + 1]", "3:10", "out of bounds: at i = 7 it is [8]"),
        ("Y[i - 1] = X[i]", "3:3", "out of bounds: at i = 0 it is [-1]"),
        ("Y[i] = X[i / 2]", "3:12", "not an integer"),
        ("Y[i] = X[i, 0]", "3:10", "takes 1 subscript, not 2"),
        ("Y[i] = X[0:2]", "3:12", "not part of the kernel language"),
        ("Y[i] = Z[i]", "3:10", "unknown tensor 'Z'"),
        ("Y[i] = expp(X[i])", "3:10", "did you mean 'exp'"),
        ("Y[i] = X[i] + N", "3:17", "-D N="),
        ("Y[i] = X[i // 0]", "3:12", "division by zero"),
        ("Y[i] = 9 ** 9 ** 9", "3:10", "over the limit"),
        ("t = X[i]", "3:3", "t is not declared"),
        ("t: f32; Y[i] = t", "3:11", "read before anything is written"),
        ("t: f33 = 0", "3:6", "unknown type 'f33'"),
        ("i = 3", "3:3", "not an element"),
        ("while X[i]: pass", "3:3", "holds only"),
        ("import os", "3:3", "holds only"),
        ("for j in [1, 2]: Y[i] = 0", "3:3", "range"),
        ("for j in range(i * i): Y[i] = 0", "3:18", "affine"),
        ("for j in range(0, 8, 0): Y[i] = 0", "3:3", "step"),
        ("for i in range(2): Y[i] = 0", "3:3", "already defined"),
        ("for j in range(2 ** 41): Y[i] = 0", "3:28", "2^40"),
        ("if i * i > 3: Y[i] = 0", "3:6", "not affine"),
        ("Y[i] = (X[i]", "3:10", "never closed"),
        ("Y[i] = X[i]; é: f32 = ü", "3:25", "ü is not defined"),
        ("Y[i] = " + " + ".join(["X[i]"] * 300), "3:10", "nested over the limit of 200"),
    ],
)
def test_refusals_name_the_place_and_the_cause(body, place, cause):
    with pytest.raises(InputError) as refusal:
        read(body)
    assert str(refusal.value).startswith(f"f.nest:{place}: ") and cause in str(refusal.value)


def test_limits_on_loops_and_statements():
    loops = "".join(f"{' ' * (k + 1)}for i{k} in range(2):\n" for k in range(17))
    with pytest.raises(InputError, match="limit of 16"):
        read_nest(f"def f(Y: f32):\n{loops}{' ' * 18}Y += 1\n", "f", {})
    with pytest.raises(InputError, match="limit of 10,000 statements"):
        read("Y[i] = 1\n  " * 10_001)


def test_the_file_is_never_executed(write, tmp_path):
    with pytest.raises(InputError, match="only sizes and functions"):
        autotile.tile(write(f"open({str(tmp_path / 'made')!r}, 'w')\n{SOFTMAX}"))
    assert not (tmp_path / "made").exists()


def test_sizes_follow_their_overrides():
    text = "D = 8\nH = 2 * D\neps = 1e-5\ndef f(Y: f32[T, H]):\n for t in range(T):\n  Y[t, 0] = eps\n"
    assert read_nest(text, "f", {"T": 3, "D": 5}).sizes == {"D": 5, "H": 10, "T": 3}
    with pytest.raises(InputError, match="unknown size 'd'; did you mean 'D'"):
        read_nest(text, "f", {"T": 3, "d": 5})
    with pytest.raises(InputError, match="no statement that runs at T = 0"):
        read_nest(text, "f", {"T": 0})
    with pytest.raises(InputError, match="dimension of -1"):
        read_nest(text, "f", {"T": -1})


@pytest.mark.parametrize(
    ("body", "reduction"),
    [
        ("Y[0] += X[i]", "add"),
        ("Y[0] -= X[i]", "add"),
        ("Y[0] = X[i] + Y[0]", "add"),
        ("Y[0] *= X[i]", "mul"),
        ("Y[0] = min(Y[0], X[i])", "min"),
        ("Y[0] /= X[i]", None),
        ("Y[0] = X[i] - Y[0]", None),
    ],
)
def test_reductions(body, reduction):
    assert read(body).statements[0].reduction == reduction


def test_rounding_after_each_step_is_no_reduction():
    assert read("Y[0] += X[i]", "X: f32[8], Y: i32[8]").statements[0].reduction is None


def test_a_product_is_formed_in_the_accumulators_type():
    value = read("Y[0] += X[i] * X[i]", "X: int8[8], Y: int32[8]").statements[0].value
    assert (value.op, value.dtype.name, [arg.op for arg in value.args]) == ("mul", "i32", ["cast", "cast"])


def test_an_arm_need_only_be_in_bounds_where_it_is_chosen():
    assert not autotile.tile(read("Y[i] = X[i - 1] if i > 0 else 0")).ddr_exact


def test_a_subscript_from_data_is_inexact():
    accesses = read("Y[i] = X[Idx[i]]", "X: f32[8], Idx: i32[8], Y: f32[8]").statements[0].accesses
    assert {access.tensor: access.exact for access in accesses} == {"Idx": True, "X": False, "Y": True}


@pytest.mark.parametrize(
    "data",
    [
        SOFTMAX.replace("\n", "\r\n").encode("utf-8-sig"),
        SOFTMAX.encode("utf-16"),
        SOFTMAX.replace("    ", "\t").encode(),
        "".join(f"    {line}\n" for line in SOFTMAX.splitlines()).encode(),
        ("# 注释\nfrom autotile import *\n" + SOFTMAX.replace("def", "@kernel\ndef")).encode(),
    ],
)
def test_files_as_people_save_them(data, write):
    assert without_lines(autotile.tile(write(data))) == without_lines(autotile.tile("softmax"))


def test_a_function_is_chosen_by_name(write):
    path = write(SOFTMAX + SOFTMAX.replace("def softmax", "def other"))
    assert autotile.tile(f"{path}:other").kernel == "other"
    with pytest.raises(InputError, match="FILE:function: softmax, other"):
        autotile.tile(path)


def test_a_decorated_function_is_the_same_kernel():
    M, N, K = 1024, 1024, 1024

    @autotile.kernel
    def matmul(A: f16[M, K], B: autotile.f16[K, N], C: "f32[M, N]"):
        for m in range(M):
            for n in range(N):
                C[m, n] = 0
                for k in range(K):
                    C[m, n] += A[m, k] * B[k, n]

    plans = [without_lines(autotile.tile(source, sizes={"N": 300})) for source in (matmul, "matmul")]
    assert plans[0] == plans[1]


def test_a_decorated_function_is_refused_at_its_own_line():
    @autotile.kernel
    def shifted(X: f32[8]):
        for i in range(8):
            X[i + 1] = 0

    with pytest.raises(InputError) as refusal:
        autotile.tile(shifted)
    with open(__file__, encoding="utf-8") as source:
        assert source.readlines()[refusal.value.place.line - 1][refusal.value.place.column - 1 :] == "X[i + 1] = 0\n"
