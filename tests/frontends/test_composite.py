"""AKG's composite descriptions, against NumPy."""

import json

import numpy as np
import pytest

import autotile
from autotile import InputError
from tests.checks import simulate
from tests.composites import composite, const, op, tensor, to_nz

RNG = np.random.default_rng(0)


def run(description, target="ascend910", **inputs):
    """The outputs in the simulator, flat."""
    return {name: array.ravel() for name, array in simulate(description, inputs, target)[1].items()}


def close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(found, expected, tolerance, tolerance)


X, Y = RNG.uniform(0.5, 2, (2, 3, 4)), RNG.uniform(0.5, 2, (3, 1))
INDEX = np.array([2, 0, 1, 2, 2])
CASES = [
    ("Add", "xy", {}, X + Y),
    ("RealDiv", "yx", {}, Y / X),
    ("Pow", "xy", {}, X**Y),
    ("Minimum", "xy", {}, np.minimum(X, Y)),
    ("Greater", "xy", {}, X > Y),
    ("AddN", "xxxxx", {}, 5 * X),
    ("Neg", "x", {}, -X),
    ("Abs", "x", {}, X),
    ("Log", "x", {}, np.log(X)),
    ("Sqrt", "x", {}, np.sqrt(X)),
    ("Tanh", "x", {}, np.tanh(X)),
    ("Sin", "x", {}, np.sin(X)),
    ("Cos", "x", {}, np.cos(X)),
    ("Expm1", "x", {}, np.expm1(X)),
    ("Sign", "x", {}, np.sign(X)),
    ("Maximum", "xy", {}, np.maximum(X, Y)),
    ("FloorDiv", "xy", {}, X // Y),
    ("Mod", [const(-3), "x"], {}, np.fmod(-3, X)),
    ("FloorMod", [const(-3), "x"], {}, np.mod(-3, X)),
    ("GreaterEqual", "xy", {}, X >= Y),
    ("Less", "xy", {}, X < Y),
    ("LessEqual", "xy", {}, X <= Y),
    ("Equal", ["i", const(2, "int32")], {}, INDEX == 2),
    ("NotEqual", ["i", const(2, "int32")], {}, INDEX != 2),
    ("LogicalAnd", "ii", {}, INDEX != 0),
    ("LogicalOr", "ii", {}, INDEX != 0),
    ("LogicalNot", "i", {}, INDEX == 0),
    ("IsNan", "x", {}, np.isnan(X)),
    ("IsInf", [const(np.inf)], {}, np.ones(1)),
    ("IsFinite", "x", {}, np.isfinite(X)),
    ("Select", ["i", const(4), const(9)], {}, np.where(INDEX, 4, 9)),
    ("SelectGT", ["x", "y", const(1), "x"], {}, np.where(X > Y, 1, X)),
    ("ZerosLike", "x", {}, 0 * X),
    ("ExpandDims", "x", {"axis": 1}, X[:, None]),
    ("EquivFormat", "x", {}, X),
    ("ReduceProd", "x", {"axis": [1]}, X.prod(1)),
    ("ElemAny", [const(True, "bool")], {}, np.ones(1)),
    ("Rsqrt", "x", {}, X**-0.5),
    ("Reciprocal", "x", {}, 1 / X),
    ("Sub", [const(0), "x"], {}, -X),
    ("SelectLT", ["x", "y", const(1), "x"], {}, np.where(X < Y, 1, X)),
    ("ReduceSum", "x", {"axis": [0, -1]}, X.sum((0, 2))),
    ("ReduceMax", "x", {"axis": 1}, X.max(1, keepdims=True)),
    ("ReduceSum", "x", {"axis": []}, X.sum().reshape(1)),
    ("ReduceMin", ["x", const([0, 1], "int64")], {}, X.min((0, 1))),
    ("Reshape", "x", {"shape": [-1, 6]}, X.reshape(4, 6)),
    ("Reshape", ["x", const(187666230105952, "int64") | {"shape": [0]}], {}, X.reshape(6, 4)),
    ("BroadcastTo", "y", {}, np.broadcast_to(Y, (2, 3, 4))),
    ("BroadcastTo", [const(2.5)], {}, np.full(7, 2.5)),
    ("Tile", "y", {}, np.tile(Y, (2, 2, 3))),
    ("Transpose", "x", {"perm": [2, 0, 1]}, X.transpose(2, 0, 1)),
    ("PadAkg", "y", {"head": [1, 0], "tail": [0, 2], "pad_val": 7}, np.pad(Y, ((1, 0), (0, 2)), constant_values=7)),
    ("UnPadAkg", "x", {"tail": [0, 1, 2]}, X[:, :2, :2]),
    ("Concat", "xxx", {"axis": -2}, np.concatenate([X, X, X], 1)),
    ("StridedSlice", ["x", *(const(v, "int64") for v in ([0, 2, 1], [2, 0, 4], [1, -1, 2]))], {}, X[:, 2:0:-1, 1::2]),
    ("Gather", "xi", {"axis": 1}, X.take(INDEX, 1)),
    ("OneHot", ["i", const(5), const(-1)], {"axis": -1}, np.where(INDEX[:, None] == np.arange(3), 5, -1)),
    ("TransData", "y", {"src_format": "NCHW", "dst_format": "FRACTAL_NZ"}, to_nz(np.pad(Y, ((0, 13), (0, 15))))),
    ("BatchMatMul", "xx", {"transpose_b": True}, X @ X.transpose(0, 2, 1)),
]


@pytest.mark.parametrize(("name", "operands", "attributes", "expected"), CASES, ids=[case[0] for case in CASES])
def test_operator(name, operands, attributes, expected):
    inputs = {"x": tensor("x", X.shape), "y": tensor("y", Y.shape), "i": tensor("i", [5], "int32")}
    operands = [inputs[operand] if isinstance(operand, str) else operand for operand in operands]
    description = composite(list(inputs.values()), [op(name, operands, tensor("z", expected.shape), **attributes)])
    close(run(description, x=X, y=Y, i=INDEX)["z"], expected.ravel())


def test_complex_numbers_and_truncation():
    x, z, square = tensor("x", X.shape), tensor("z", X.shape, "complex64"), tensor("square", X.shape, "complex64")
    parts = [tensor("re", X.shape), tensor("im", X.shape), tensor("whole", X.shape, "int32")]
    ops = [op("Complex", [x, const(1)], z), op("Mul", [z, z], square), op("CReal", [square], parts[0])]
    ops += [op("CImag", [square], parts[1]), op("Cast", [parts[0]], parts[2])]
    found = run(composite([x], ops, parts), "scratchpad", x=X)
    close([found["re"], found["im"], found["whole"]], np.reshape([X * X - 1, 2 * X, np.trunc(X * X - 1)], (3, -1)))


def test_conv2d():
    x, w = RNG.normal(size=(1, 7, 6, 2)), RNG.normal(size=(3, 2, 2, 2))
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3), (1, 2))[:, ::2, :, :, :, ::2]
    expected = np.einsum("nhwcrs,orsc->nhwo", windows, w)
    inputs = [tensor("x", x.shape), tensor("w", w.shape)]
    conv = op("Conv2D", inputs, tensor("z", expected.shape), stride=[1, 1, 2, 1], dilation=[1, 1, 1, 2])
    close(run(composite(inputs, [conv]), x=x, w=w)["z"], expected.ravel())


@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
def test_fractal_matmul_with_bias_and_epilogue(flip_a, flip_b):
    a, b, bias, extra = (RNG.normal(size=shape) for shape in ((16, 32), (32, 48), 48, (16, 48)))
    stored = {"a": a.T if flip_a else a, "b": b.T if flip_b else b, "extra": extra}
    inputs = {name: tensor(name, x.shape, "float16", True) for name, x in stored.items()}
    product, result = (tensor(name, (16, 48), "float16", True) for name in ("product", "z"))
    row = tensor("bias", [48], "float16")
    ops = [
        op("MatMul", [inputs["a"], inputs["b"], row], product, transpose_a=flip_a, transpose_b=flip_b),
        op("Add", [product, inputs["extra"]], result),
    ]
    description = composite([*inputs.values(), row], ops)
    found = run(description, bias=bias, **{name: to_nz(x) for name, x in stored.items()})
    close(found["z"], to_nz(a @ b + bias + extra).ravel(), 2e-2)
    (band,) = autotile.tile(description, "ascend910").bands
    assert band.extents == {"m": 16, "n": 48, "k": 32}


def test_fractal_softmax_stays_one_band():
    x, mask = RNG.normal(size=(2, 32, 48)), RNG.normal(size=(2, 1, 48))
    nz = {name: tensor(name, x.shape, nz=True) for name in ("x", "masked", "z")}
    row, sums, column = tensor("mask", mask.shape), tensor("sums", [2, 1, 2, 16, 1]), tensor("column", [2, 32, 1])
    ops = [
        op("Add", [nz["x"], row], nz["masked"]),
        op("ReduceSum", [nz["masked"]], sums, axis=[1, 4], keep_dims=True),
        op("Reshape", [sums], column),
        op("RealDiv", [nz["masked"], column], nz["z"]),
    ]
    description = composite([nz["x"], row], ops)
    expected = (x + mask) / (x + mask).sum(-1, keepdims=True)
    close(run(description, x=to_nz(x), mask=mask)["z"], to_nz(expected).ravel())
    (band,) = autotile.tile(description).bands
    assert band.extents == {"d0": 2, "d1": 3, "d2": 2, "d3": 16, "d4": 16}


def test_a_reshape_splits_axes_and_keeps_the_kernel_fused():
    x, y, flat, z = tensor("x", X.shape), tensor("y", X.shape), tensor("flat", [6, 4]), tensor("z", [6])
    ops = [op("Exp", [x], y), op("Reshape", [y], flat), op("ReduceSum", [flat], z, axis=[1])]
    description = composite([x], ops)
    close(run(description, x=X)["z"], np.exp(X).sum(2).ravel())
    assert [band.extents for band in autotile.tile(description).bands] == [{"d0": 2, "d1": 3, "d2": 4}]


def test_assignment_happens_in_list_order():
    x, old, double, fake, z = (tensor(name, X.shape) for name in ("x", "old", "double", "fake", "z"))
    ops = [
        op("Reshape", [x], old),
        op("Mul", [x, const(2)], double),
        op("InplaceAssign", [x, double, double], fake, fake_output=True),
        op("Add", [old, x], z),
    ]
    found = run(composite([x], ops, [fake, z]), x=X)
    assert found.keys() == {"x", "z"}
    close([found["x"], found["z"]], [2 * X.ravel(), 3 * X.ravel()])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (op("Addd", [], tensor("z", [4])), r"op_desc\[0\] \(Addd\): unknown op 'Addd'; did you mean"),
        (op("Custom", [], tensor("z", [4])), "Custom"),
        (op("Neg", [tensor("w", [4])], tensor("z", [4])), "w is neither an input nor"),
        (op("Neg", [tensor("x", [4])], tensor("z", [5])), "does not broadcast"),
        (op("Neg", [tensor("x", [4])], tensor("z", [-1])), "must be positive"),
        (op("Neg", [tensor("x", [4])], tensor("z", [4], "float8")), "unknown type"),
        (op("Add", [tensor("x", [4])], tensor("z", [4])), "takes 2 operands, not 1"),
        (op("ReduceSum", [tensor("x", [4])], tensor("z", [1]), axis=[3]), "there are 1 axes"),
        ({"name": "Neg", "output_desc": [{"tensor_name": "z"}]}, r"missing required field `shape`.*op_desc\[0\]"),
    ],
)
def test_refusals(bad, cause):
    with pytest.raises(InputError, match=cause):
        autotile.tile(composite([tensor("x", [4])], [bad], [tensor("z", [4])]))


def test_a_cut_off_file_is_refused_at_its_place(write):
    text = json.dumps(composite([], [op("BroadcastTo", [const(0)], tensor("z", [4]))]), indent=1)
    assert autotile.tile(write(text.encode("utf-8-sig"))).ddr_bytes == 16
    with pytest.raises(InputError, match=r":\d+:\d+: not valid JSON"):
        autotile.tile(write(text[:-20]))
