"""Tensor expressions as TVM's users write them, and the composite operators of its converters, against NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import autotile
from autotile import InputError, te
from tests.checks import simulate

DRAW = np.random.default_rng(0)
X = DRAW.integers(-8, 9, (6, 40)).astype(np.float32)


def test_an_argument_list_gives_the_order_of_the_parameters():
    n = te.size_var("n")
    a, b, unused = (te.placeholder((n, 40), "float", name=name) for name in "ABU")
    c = te.compute((n * 40,), lambda i: a[te.indexdiv(i, 40), te.indexmod(i, 40)] - b[i // 40, 0], "C", attrs={"x": 1})
    assert a.dtype == c.dtype == "float32"
    assert list(autotile.tile_program([b, unused, c, a], sizes={"n": 6}).tensors) == ["B", "U", "C", "A"]
    found = autotile.run([b, unused, c, a], sizes={"n": 6}, inputs={"A": X, "B": -X})
    np.testing.assert_array_equal(found["C"], (X + X[:, :1]).ravel())


def test_tuples_starts_and_conditions():
    x, k = te.placeholder((6, 40), name="X"), te.reduce_axis((0, 40), "k")
    up, down = te.compute(x.shape, lambda i, j: (te.ceil(x[i, j] / 3), te.floor(x[i, j] / 3)), name="R")
    total = te.compute((6,), lambda i: te.sum(up[i, k], axis=k, init=x[i, 0]), name="S")
    top = te.compute((6,), lambda i: te.max(down[i, k], axis=k, where=k < i, init=te.min_value("float32")), name="M")
    found = simulate([total, top], {"X": X})[1]
    np.testing.assert_array_equal(found["S"], np.ceil(X / 3).sum(1) + X[:, 0])
    np.testing.assert_array_equal(
        found["M"], [np.finfo("f4").min, *(np.floor(X / 3)[i, :i].max() for i in range(1, 6))]
    )


def test_reducers():
    x, k = te.placeholder((6, 40), "int", name="X"), te.reduce_axis((0, 40), "k")
    product = te.comm_reducer(lambda a, b: a * b, lambda dtype: te.const(1, dtype))
    parity = te.comm_reducer(lambda a, b: a ^ b, lambda dtype: te.const(0, dtype))
    two_best = te.comm_reducer(
        lambda a, b: (te.max(a[0], b[0]), te.max(te.min(a[0], b[0]), a[1], b[1])),
        lambda *types: tuple(map(te.min_value, types)),
    )
    swapping = te.comm_reducer(lambda a, b: (a[1] + b[0], a[0] + b[1]), lambda *_: (0, 0))
    outputs = [
        te.compute((6,), lambda i: product(x[i, k] | 1, axis=k, where=k < 5), name="P"),
        te.compute((6,), lambda i: parity(x[i, k] << 2, axis=k), name="Q"),
        te.compute((6,), lambda i: two_best((x[i, k], te.min_value("int32")), axis=k), name="T")[1],
        te.compute((6,), lambda i: swapping((x[i, k], 0 * x[i, k]), axis=k), name="W")[0],
    ]
    given = X.astype(np.int32)
    found = simulate(outputs, {"X": given})[1]
    np.testing.assert_array_equal(found["P"], (given | 1)[:, :5].prod(1))
    np.testing.assert_array_equal(found["Q"], np.bitwise_xor.reduce(given << 2, 1))
    np.testing.assert_array_equal(found["T_v1"], np.sort(given, 1)[:, -2])
    np.testing.assert_array_equal(found["W_v0"], given[:, 1::2].sum(1))


def test_a_compute_gives_all_the_results_of_a_reducer():
    x, k = te.placeholder((6, 40)), te.reduce_axis((0, 40))
    both = te.comm_reducer(lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda *_: (0, 0))
    with pytest.raises(InputError, match="all the results of one reducer"):
        te.compute((6,), lambda i: both((x[i, k], x[i, k]), axis=k)[1])


def composite(inputs, *ops):
    """An op is its name, operands, results as {name: shape} and attributes. The last has the outputs."""
    shapes = {name: list(array.shape) for name, array in inputs.items()}
    shapes |= {name: shape for _, _, results, _ in ops for name, shape in results.items()}

    def described(names):
        return [{"tensor_name": name, "shape": shapes[name], "data_type": "float16"} for name in names]

    return {
        "input_desc": [[each] for each in described(inputs)],
        "op_desc": [
            {"name": name, "input_desc": [described(operands)], "output_desc": described(results), "attr": attributes}
            for name, operands, results, attributes in ops
        ],
        "output_desc": described(ops[-1][2]),
    }


IMAGE = DRAW.integers(-3, 4, (2, 9, 9, 16)).astype(np.float16)


def windows(pads, fill, size, stride):
    padded = np.pad(IMAGE.astype(float), [(0, 0), *pads, (0, 0)], constant_values=fill)
    return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]


@pytest.mark.parametrize(
    ("attributes", "pads"), [({"pad_list": [1, 2, 0, 1]}, [(1, 2), (0, 1)]), ({"pad": [0, 0, 2, 2]}, [(0, 2), (0, 2)])]
)
def test_a_padded_convolution_with_relu_and_clip(attributes, pads):
    inputs = {"x": IMAGE, "w": DRAW.integers(-1, 2, (16, 3, 3, 16)).astype(np.float16)}
    expected = np.einsum("nhwcrs,orsc->nhwo", windows(pads, 0, 3, 2), inputs["w"]).clip(0, 6)
    shape = list(expected.shape)
    description = composite(
        inputs,
        ("Conv2D", "xw", {"c": shape}, attributes | {"stride": [1, 1, 2, 2]}),
        ("Relu", "c", {"r": shape}, None),
        ("Clip", "r", {"y": shape}, {"min_value": -1, "max_value": "6"}),
    )
    np.testing.assert_array_equal(simulate(description, inputs)[1]["y"], expected)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"pool_type": "max", "pad": [1, 1, 1, 1]}, windows([(1, 1)] * 2, -np.inf, 3, 2).max((4, 5))),
        ({"pool_type": "avg", "pad": [1, 0, 1, 0]}, windows([(1, 1), (0, 0)], 0, 3, 2).mean((4, 5))),
        (
            {"pool_type": "max", "kernel_size": [2, 2], "round_mode": 1},
            windows([(0, 1)] * 2, -np.inf, 2, 2).max((4, 5)),
        ),
        ({"pool_type": "avg", "global": True}, IMAGE.mean((1, 2), float, keepdims=True)),
    ],
)
def test_pooling(attributes, expected):
    attributes = {"data_layout": "NHWC", "kernel_size": [3, 3], "strides": [2, 2]} | attributes
    description = composite({"x": IMAGE}, ("Pool2D", "x", {"y": list(expected.shape)}, attributes))
    np.testing.assert_allclose(simulate(description, {"x": IMAGE})[1]["y"], expected, 1e-3)


def test_a_split():
    description = composite({"x": IMAGE}, ("Split", "x", {"a": [2, 9, 3, 16], "b": [2, 9, 6, 16]}, {"axis": -2}))
    found = simulate(description, {"x": IMAGE})[1]
    np.testing.assert_array_equal(np.concatenate([found["a"], found["b"]], 2), IMAGE)
    assert autotile.emit(description, "ascend910", format="akg")
    description["op_desc"][0]["attr"] = {"axis": 1}
    with pytest.raises(InputError, match=r"op_desc\[0\] \(Split\): the results do not add up"):
        autotile.tile(description)
