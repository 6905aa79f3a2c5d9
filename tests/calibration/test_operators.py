"""The nest that stands for a profiled operator computes what NumPy does."""

import numpy as np
import pytest

import autotile
from autotile.calibration.operators import Operand, nest_of, operands


def normalised(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True))


@pytest.mark.parametrize(
    ("operator", "shapes", "function"),
    [
        ("Add", [(4, 5, 6), (4, 5, 6)], np.add),
        ("Mul", [(4, 5, 6), (5, 1)], np.multiply),
        ("RealDiv", [(4, 1, 6), (5, 1)], np.divide),
        ("AddV2", [(7,), (1,)], np.add),
        ("Swish", [(3, 40)], lambda x: x / (1 + np.exp(-x))),
        ("MatMulV2", [(20, 30), (30, 40)], np.matmul),
        ("MatMul", [(20, 30), (40, 30)], lambda a, b: a @ b.T),
        ("MatMulV3", [(30, 20), (30, 40)], lambda a, b: a.T @ b),
        ("BatchMatMulV2", [(2, 3, 20, 30), (30, 40)], np.matmul),
        ("BatchMatMul", [(3, 20, 30), (3, 30, 40)], np.matmul),
        ("ReduceSumD", [(4, 5, 6)], lambda x: x.sum((0, 1))),
        ("ReduceMax", [(4, 5, 6)], lambda x: x.max(2, keepdims=True)),
        ("RmsNorm", [(4, 5, 6), (6,)], lambda x, g: normalised(x) * g),
        ("LayerNormV3", [(4, 6), (6,)], lambda x, g: normalised(x - x.mean(-1, keepdims=True)) * g),
    ],
)
def test_the_nest_computes_the_operator(operator, shapes, function):
    arrays = [np.random.default_rng(0).uniform(1, 2, shape).astype("f4") for shape in shapes]
    expected = function(*arrays)
    nest = nest_of(operator, [Operand(shape, "f32") for shape in shapes], [Operand(expected.shape, "f32")])
    tensors = [tensor for tensor in autotile.tile_program(nest).tensors.values() if tensor.role == "input"]
    inputs = {tensor.name: array.reshape(tensor.shape) for tensor, array in zip(tensors, arrays, strict=True)}
    (result,) = autotile.run(nest, inputs=inputs).values()
    np.testing.assert_allclose(result.ravel(), expected.ravel(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("operator", "inputs", "output"),
    [
        ("ReduceSum", [(8, 8)], (8,)),
        ("ReduceSum", [(4, 5, 6)], (4, 6)),
        ("MatMul", [(4, 5), (6, 7)], (4, 7)),
        ("Add", [(4,)], (4,)),
        ("TransData", [(4,)], (4,)),
    ],
)
def test_shapes_that_do_not_settle_the_operator_match_nothing(operator, inputs, output):
    assert nest_of(operator, [Operand(shape, "f32") for shape in inputs], [Operand(output, "f32")]) is None


def test_cells_of_a_profile():
    found = operands('"2,3;3;"', "DT_BF16;FLOAT;DT_UNDEFINED", "FORMAT_ND;ND;NULL")
    assert found == [Operand((2, 3), "bf16"), Operand((3,), "f32")]
    assert operands("2,3,16,16", "FLOAT16", "FRACTAL_NZ") is None
    assert operands("1]): import os", "FLOAT16", "ND") is None
