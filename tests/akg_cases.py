"""Small composite descriptions, one for each of AKG's rules, with the extents of the bands that it makes."""

from tests.composites import composite, const, matmul, op, tensor


def chain(shape, *steps, dtype="float32"):
    """A step is an op, the shape of its result, its attributes, and other operands."""
    inputs, ops = [tensor("x", shape, dtype)], []
    value = inputs[0]
    for name, result, attributes, *others in steps:
        inputs += [other for other in others if "value" not in other and other not in inputs]
        ops.append(op(name, [value, *others], value := tensor(f"t{len(ops)}", result, dtype), **attributes))
    return composite(inputs, ops)


def after(first, shape):
    """A product of a whole tensor with the result of a small op."""
    x, small = tensor("x", shape), first["output_desc"][0]
    return composite([x, *first["input_desc"][0]], [first, op("Mul", [x, small], tensor("y", shape))])


def scaled_rows():
    return after(op("Neg", [tensor("row", [1024])], tensor("scale", [1024])), [8192, 1024])


def product(m, n, k, bias=False):
    row = {"batch": "1", "M": m, "N": n, "K": k, "transpose_a": "0", "transpose_b": "0", "out_dtype": "float16"}
    return matmul(row | {"bias": str(int(bias))})


def layer_norm():
    whole, column = [1536, 1024], [1536, 1]
    x, centred, square = (tensor(name, whole) for name in ("x", "centred", "square"))
    total, mean, spread = (tensor(name, column) for name in ("total", "mean", "spread"))
    ops = [op("ReduceSum", [x], total, axis=[1], keep_dims=True), op("Mul", [total, const(1 / 1024)], mean)]
    ops += [op("Sub", [x, mean], centred), op("Mul", [centred, centred], square)]
    ops += [op("ReduceSum", [square], spread, axis=[1], keep_dims=True)]
    return composite([x], ops, [mean, spread]) | {"buffer_stitch": {"stitch_op": [["total"]]}}


def summed(axis, keep):
    return {"axis": axis, "keep_dims": keep}


CUBE = [128, 64, 128]
CASES = {
    "axes that move together merge": (chain(CUBE, ("Neg", CUBE, {})), [[1 << 20]]),
    "a broadcast keeps its seams": (chain(CUBE, ("Add", CUBE, {}, tensor("row", [128]))), [[8192, 128]]),
    "an axis of 1 vanishes": (chain([64, 1, 512], ("Add", [64, 1, 512], {}, tensor("b", [64, 1, 1]))), [[64, 512]]),
    "a short last loop is sunk": (chain([5806, 3], ("Mul", [5806, 3], {}, tensor("b", [5806, 1]))), [[5806]]),
    "an op on a row brings its loop first": (scaled_rows(), [[1024, 8192]]),
    "an op on a column keeps a short loop": (
        after(op("Neg", [tensor("b", [5806, 1])], tensor("c", [5806, 1])), [5806, 3]),
        [[5806, 3]],
    ),
    "a scalar of shape [1] merges": (after(op("Neg", [tensor("s", [1])], tensor("c", [1])), [512, 1024]), [[1 << 19]]),
    "a scalar of shape [] stops merging": (
        after(op("Neg", [tensor("s", [1])], tensor("c", [])), [512, 1024]),
        [[512, 1024]],
    ),
    "kept loops come before reduced ones": (
        chain([100, 4096], ("ReduceSum", [4096], summed([0], False))),
        [[4096, 100]],
    ),
    "a full reduction stops merging": (chain(CUBE, ("ReduceSum", [1], summed([0, 1, 2], False))), [CUBE]),
    "but only in its own operand": (
        chain(CUBE, ("ReduceSum", [128], summed([1, 2], False)), ("ReduceSum", [1], summed([0], False))),
        [[128, 8192]],
    ),
    "ops after a reduction are shifted": (
        chain(CUBE, ("ReduceSum", [128, 64, 1], summed([2], True)), ("Sub", CUBE, {}, tensor("x", CUBE))),
        [[8192, 255]],
    ),
    "a reshape moves to the input": (
        chain(
            [96, 64, 1024],
            ("Neg", [96, 64, 1024], {}),
            ("Reshape", [6144, 1024], {"shape": [6144, 1024]}),
            ("Add", [6144, 1024], {}, tensor("row", [1024])),
        ),
        [[6144, 1024]],
    ),
    "a lone reshape runs flat": (
        chain([16000, 39], ("Reshape", [16000, 39, 1], {"shape": [16000, 39, 1]})),
        [[624000]],
    ),
    "a transpose leaves the order open": (
        chain([64, 64, 128], ("Neg", [64, 64, 128], {}), ("Transpose", [64, 64, 128], {"perm": [1, 0, 2]})),
        [[64, 64, 128]],
    ),
    "zeroing fills whole blocks": (
        composite([], [op("BroadcastTo", [const(0.0)], tensor("y", [5806]), shape=[5806])]),
        [[5808]],
    ),
    "scalars have no loops": (chain([1], ("Neg", [1], {})), []),
    "stitched pieces are bands of their own": (layer_norm(), [[1536, 1024], [1536, 1024]]),
}
