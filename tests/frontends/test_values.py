"""Kernels give the values that the same Python would, and `te` and AKG's operators those of TVM and AKG."""

import numpy as np
import pytest

import autotile
from autotile import InputError, te
from autotile.check.execution import execute
from autotile.frontends.nest.reader import read_nest
from autotile.ir.expr import Op, walk
from tests.checks import lowered, simulate
from tests.composites import composite, const, op, tensor


def nest(given, result, body, count=4):
    return f"def f(X: {given}[{count}], T: f32[1024], Y: {result}[{count}]):\n for i in range({count}):\n  {body}\n"


@pytest.mark.parametrize(
    ("given", "x", "result", "body", "expected"),
    [
        ("f32", [-2, 0, 3, 1], "f32", "Y[i] = (X[i] > 0) - (X[i] < 0)", [-1, 0, 1, 1]),
        ("f32", [0, 1, 2, 3], "i32", "Y[i] = (X[i] > 0) + (X[i] > 1) + (X[i] > 2)", [0, 1, 2, 3]),
        ("u8", [200] * 4, "f32", "Y[i] = T[X[i] * 4 + i]", [800, 801, 802, 803]),
        ("u8", [1, 2, 3, 255], "u8", "Y[i] = X[i] if X[i] < 256 else 0", [1, 2, 3, 255]),
        ("u8", [0, 1, 2, 255], "u8", "Y[i] = (X[i] + X[i]) // 2", [0, 1, 2, 255]),
        ("u8", [0, 1, 2, 255], "f32", "Y[i] -= X[i]", [0, -1, -2, -255]),
        ("u32", [0, 1, 9, 4], "i32", "Y[i] = i < X[i] - 1", [0, 0, 1, 0]),
        ("u32", [0, 1, 2, 3], "u32", "Y[i] = (X[i] * 2654435761) // 2", [0, 1327217880, 506952113, 1834169993]),
        ("i32", [-1, 5, 300, 0], "u8", "Y[i] = max(Y[i], X[i])", [0, 5, 44, 0]),
        (
            "i32",
            [0, 1, 2, 3],
            "i64",
            "Y[i] = (i * 100000) * (i * 100000) + X[i]",
            [k * k * 10**10 + k for k in range(4)],
        ),
        ("i32", [70000] * 4, "i32", "Y[i] = X[i] * 70000 > 2 ** 32", [1] * 4),
        ("i32", [0, 1, 2, 3], "f32", "Y[i] = 2 ** -i", [1, 0.5, 0.25, 0.125]),
        ("i32", [0, -1, 2, -3], "f32", "Y[i] = 2 ** X[i]", [1, 0.5, 4, 0.125]),
        ("u8", [0, 39, 1, 2], "i64", "Y[i] = 3 ** X[i]", [1, 3**39, 3, 9]),
        ("u8", [0, 100, 1, 2], "f32", "Y[i] = 2 ** X[i]", [1, 2.0**100, 2, 4]),
        ("i32", [131072, 1, 2, 4], "f16", "Y[i] = X[i] * f16(0.25)", [32768, 0.25, 0.5, 1]),
        ("f16", [1, 2, 4, 8], "f32", "Y[i] = X[i] / 131072", [2**-17, 2**-16, 2**-15, 2**-14]),
        ("f16", [1, 2, 4, 8], "f32", "Y[i] = X[i] * 2.0 ** -30", [2**-30, 2**-29, 2**-28, 2**-27]),
        ("f16", [1, 1, 1, 1], "f32", "Y[i] = X[i] * (i * 40000)", [0, 40000, 80000, 120000]),
        ("f16", [1, 2, 4, 0], "f16", "Y[i] = X[i] / 1024\n  Y[i] *= 131072", [128, 256, 512, 0]),
        ("i8", [0, 2, -3, 0], "i8", "Y[i] = X[i] or 7", [7, 2, -3, 7]),
    ],
)
def test_a_statement_means_what_it_does_in_python(given, x, result, body, expected, write):
    program, _ = lowered(write(nest(given, result, body)))
    assert execute(program, {"X": np.array(x), "T": np.arange(1024)})["Y"].tolist() == expected


@pytest.mark.parametrize(
    ("given", "result", "body", "types"),
    [
        ("i8", "i8", "Y[i] = X[i] * X[i] + 300", {"i8"}),
        ("u8", "u8", "Y[i] = max(X[i], 3) // 2", {"u8"}),
        ("i32", "i32", "Y[i] = X[i] - 1 if i < X[i] + 1 else 0", {"i32", "bool"}),
        ("f16", "f16", "Y[i] = max(X[i] * 0.1, -inf)", {"f16"}),
        ("i32", "i32", "for j in range(i + 1):\n   Y[i] = X[i] ** (i - j)", {"i32"}),
    ],
)
def test_arithmetic_is_no_wider_than_it_need_be(given, result, body, types):
    (statement,) = read_nest(nest(given, result, body), "f", {}).statements
    assert {node.dtype.name for node in walk(statement.value) if isinstance(node, Op)} == types


def test_a_subscript_has_64_bits_where_its_dimension_needs_them():
    text = "def f(X: i32[4], T: i8[N], Y: i8[4]):\n for i in range(4):\n  Y[i] = T[X[i] * 4096 + i]\n"
    for size, name in ((1 << 31, "i32"), (1 << 33, "i64")):
        (index,) = read_nest(text, "f", {"N": size}).statements[0].value.subscripts
        assert {node.dtype.name for node in walk(index) if isinstance(node, Op)} == {name}


def test_an_integer_over_64_bits_is_refused():
    with pytest.raises(InputError, match=r"f:3:3: \d+\*i needs over 64 bits"):
        read_nest(nest("i32", "f32", "Y[i] = i * 2 ** 70"), "f", {})
    with pytest.raises(InputError, match=r"f:3:10: the integer \d+ needs over 64 bits"):
        read_nest(nest("i32", "i32", "Y[i] = X[i] + 2 ** 70"), "f", {})


@pytest.mark.parametrize(("dtype", "value"), [("f16", 1e6), ("f16", 70000), ("bf16", -1e39), ("f32", 1e39), ("u8", -1)])
def test_run_refuses_what_a_tensor_cannot_hold(dtype, value, write):
    program, _ = lowered(write(nest(dtype, "f32", "Y[i] = X[i]")))
    with pytest.raises(InputError, match=rf"{dtype} cannot hold: X\[2\] is"):
        execute(program, {"X": np.array([0, 1, value, 3])})


def test_run_rounds_floats_and_starts_a_missing_output_at_zero(write):
    program, _ = lowered(write(nest("f16", "f32", "Y[i] += X[i]")))
    x = np.array([0.1, -np.inf, 1e-30, 65504])
    assert execute(program, {"X": x})["Y"].tolist() == np.float16(x).tolist()
    with pytest.raises(InputError, match="the array X is missing"):
        execute(program, {"Y": x})


EMPTY = """
def f(X: f16[4, C], Off: i32[5], Sum: f16[4], Top: f32[4], Copy: f16[4, C], Padded: f16[C + 2]):
    for r in range(4):
        Sum[r] = 0
        Top[r] = -inf
        for c in range(C):
            Sum[r] += X[r, c] * (1 / C)
            Copy[r, c] = X[r, (c + 1) % C]
        for c in range(ragged(Off[r]), ragged(Off[r + 1])):
            Top[r] = max(Top[r], X[r, c])
    for p in range(C + 2):
        Padded[p] = X[0, p - 1] if 0 < p <= C else 9
"""


def test_at_a_size_of_0_reductions_give_their_identity_and_the_rest_runs(write):
    arrays = {"X": np.zeros((4, 0)), "Sum": np.ones(4)}
    _, found = simulate(write(EMPTY), arrays, sizes={"C": 0})
    expected = {"Sum": [0] * 4, "Top": [-np.inf] * 4, "Copy": [[]] * 4, "Padded": [9, 9]}
    assert {name: values.tolist() for name, values in found.items()} == expected


def test_a_size_of_0_in_the_other_front_ends():
    size = te.var("K")
    x, k = te.placeholder((4, size), "int8", name="X"), te.reduce_axis((0, size), name="k")
    _, found = simulate(te.compute((4,), lambda r: te.max(x[r, k], axis=k), name="Y"), {}, sizes={"K": 0})
    assert found["Y"].tolist() == [-128] * 4
    kernel = autotile.Kernel.from_isl(
        domain="[K] -> { S0[r] : 0 <= r < 4; S1[r, k] : 0 <= r < 4 and 0 <= k < K }",
        reads="{ S1[r, k] -> X[r, k] }",
        writes="{ S0[r] -> Y[r]; S1[r, k] -> Y[r] }",
        schedule="{ S0[r] -> [0, r, 0, 0]; S1[r, k] -> [0, r, 1, k] }",
        sizes={"K": 0},
        dtypes={"X": "f16", "Y": "f32"},
        reductions=["S1"],
    )
    assert simulate(kernel, {"Y": np.ones(4)})[1]["Y"].tolist() == [0] * 4


A = np.array([127, -128, 100, 5], np.int8)
WIDE = A.astype(np.int32)


@pytest.mark.parametrize(
    ("element", "expected"),
    [
        (lambda a, i: a[i].astype("int32") & 15, WIDE & 15),
        (lambda a, i: 256 | a[i], 256 | WIDE),
        (lambda a, i: ~a[i] & a[3 - i], ~A & A[::-1]),
        (lambda a, i: (a[i] > 0) & ~(a[i] > 100), (A > 0) & (A <= 100)),
        (lambda a, i: a[i] + a[i], A + A),
        (lambda a, i: a[i] + 1, WIDE + 1),
        (lambda a, i: a[i] * i, WIDE * np.arange(4, dtype=np.int32)),
        (lambda a, i: te.max(a[i], 0), np.maximum(A, 0)),
        (lambda a, i: te.min(a[i], -300), np.minimum(WIDE, -300)),
        (lambda a, i: (a[i] > 0) - (a[i] < 0), np.sign(WIDE)),
        (lambda a, i: a[i].astype("float16") * 131072, np.float32(A) * 131072),
        (lambda a, i: te.power(2, -i) * a[3], np.float32([5, 2.5, 1.25, 0.625])),
    ],
)
def test_te_keeps_tvms_types(element, expected):
    a = te.placeholder((4,), "int8", name="A")
    program, _ = lowered(te.compute((4,), lambda i: element(a, i), name="Y"))
    np.testing.assert_array_equal(execute(program, {"A": A})["Y"], expected, strict=True)


def test_a_sum_of_conditions_in_te_counts_them():
    x, k = te.placeholder((2, 300), "float16", name="X"), te.reduce_axis((0, 300))
    count = te.compute((2,), lambda i: te.sum(x[i, k] > 0, axis=k), name="Y")
    assert simulate(count, {"X": np.ones((2, 300))})[1]["Y"].tolist() == [300, 300]


def test_te_refuses_bitwise_operators_on_floats():
    with pytest.raises(InputError, match="integers or conditions"):
        te.placeholder((4,), "float32")[0] & 1


def akg(name, operands, shape, dtype, arrays, **attributes):
    result = tensor("y", shape, dtype)
    inputs = [operand for operand in operands if "value" not in operand]
    return simulate(composite(inputs, [op(name, operands, result, **attributes)], [result]), arrays)[1]["y"].tolist()


@pytest.mark.parametrize("name", ["Div", "RealDiv"])
def test_akg_divides_integers_exactly_towards_zero(name):
    arrays = {"x": np.array([2**31 - 1, -7, 7, -(2**31)]), "z": np.array([3, 2, -2, 3])}
    operands = [tensor(operand, [4], "int32") for operand in arrays]
    assert akg(name, operands, [4], "int32", arrays) == [715827882, -3, -3, -715827882]


def test_akg_gathers_0_for_an_index_out_of_range():
    x, values = tensor("x", [4, 2], "float32"), np.arange(1.0, 9).reshape(4, 2)
    found = akg("Gather", [x, tensor("i", [3], "int32")], [3, 2], "float32", {"x": values, "i": np.array([4, 1, -1])})
    assert found == [[0, 0], [3, 4], [0, 0]]
    for index, expected in ((1, [2, 4, 6, 8]), (2, [0] * 4)):
        assert akg("Gather", [x, const(index, "int32")], [4], "float32", {"x": values}, axis=1) == expected


@pytest.mark.parametrize(("values", "expected"), [([0, 3, 0, -1], 1), ([-2, -3, np.nan, -1], 0), ([0, 0.25, 0, 0], 1)])
def test_akg_elem_any_says_whether_an_element_is_above_0(values, expected):
    assert akg("ElemAny", [tensor("x", [4], "float32")], [1], "float32", {"x": np.array(values)}) == [expected]
