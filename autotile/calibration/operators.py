"""The loop nest of an operator in a profile. msprof records no attributes, so only shapes can settle its meaning."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

_TYPES = {"FLOAT": "f32", "FLOAT32": "f32", "FLOAT16": "f16", "BF16": "bf16", "BFLOAT16": "bf16", "BOOL": "bool"}
_TYPES |= {"INT8": "i8", "UINT8": "u8", "INT16": "i16", "INT32": "i32", "INT64": "i64"}
_PLAIN_FORMATS = ("", "ND", "NCHW", "NHWC", "NCL", "NCDHW")
_SWISH = "f32({0}) / (1 + exp(-f32({0})))"
_ELEMENTWISE = {
    **dict.fromkeys(("cast", "tensormove"), "{0}"),
    "add": "{0} + {1}",
    "addv2": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "realdiv": "{0} / {1}",
    "div": "{0} / {1}",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
    "abs": "abs({0})",
    "neg": "-{0}",
    "square": "{0} * {0}",
    "relu": "max({0}, 0)",
    "reciprocal": "1 / {0}",
    **{name: f"{name}({{0}})" for name in ("exp", "log", "sqrt", "rsqrt", "tanh")},
    "sigmoid": "1 / (1 + exp(-f32({0})))",
    "swish": _SWISH,
    "silu": _SWISH,
    "fastgelu": "f32({0}) / (1 + exp(-1.702 * f32({0})))",
}
_REDUCTIONS = {"reducesum": ("0", "s + {}"), "reducemax": ("-inf", "max(s, {})"), "reducemin": ("inf", "min(s, {})")}


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    def declared(self, name: str, shape: Sequence[int]) -> str:
        return f"{name}: {self.dtype}[{', '.join(map(str, shape))}]" if shape else f"{name}: {self.dtype}"


def operands(shapes: str, dtypes: str, formats: str) -> list[Operand] | None:
    """Return the operands that three cells describe, or None if one has a type or a layout that no nest here has."""
    cells = (cell.strip("\"' ").upper().split(";") for cell in (shapes, dtypes, formats))
    found = []
    for shape, dtype, layout in itertools.zip_longest(*cells, fillvalue=""):
        if (name := dtype.strip().removeprefix("DT_")) == "UNDEFINED":  # an optional one that was not given
            continue
        plain = layout.strip().removeprefix("FORMAT_") in _PLAIN_FORMATS
        if name not in _TYPES or not plain or not re.fullmatch(r"( *[1-9]\d{0,12} *(,|$)){0,8}", shape):
            return None
        found.append(Operand(tuple(map(int, re.findall(r"\d+", shape))), _TYPES[name]))
    return found


def nest_of(operator: str, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> str | None:
    name = re.sub(r"(?<=[a-z]{4})(v\d|(?<=sum|max|min)d)$", "", operator.strip().lower())
    if name in _ELEMENTWISE:
        return _elementwise(_ELEMENTWISE[name], inputs, outputs[0])
    if name in ("matmul", "batchmatmul") and len(inputs) > 1:
        return _product(inputs[0], inputs[1], outputs[0])
    if name in _REDUCTIONS:
        return _reduction(*_REDUCTIONS[name], inputs[0], outputs[0])
    if name in ("rmsnorm", "layernorm") and len(inputs) > 1 and inputs[0].shape == outputs[0].shape:
        return _normalisation(name == "layernorm", inputs[0], inputs[1])
    return None


def _nest(tensors: Sequence[str], loops: dict[str, int], *body: str) -> str:
    heads = [f"{' ' * depth}for {name} in range({extent}):" for depth, (name, extent) in enumerate(loops.items(), 1)]
    lines = [f"def operator({', '.join(tensors)}):", *heads, *(" " * (len(loops) + 1) + line for line in body)]
    return "\n".join(lines) + "\n"


def _elementwise(formula: str, inputs: Sequence[Operand], output: Operand) -> str | None:
    rank = len(output.shape)
    if len(inputs) != 1 + ("{1}" in formula) or any(len(each.shape) > rank for each in inputs):
        return None
    axes = list(zip(output.shape, *((1,) * (rank - len(each.shape)) + each.shape for each in inputs), strict=True))
    if any(size not in (1, whole) for whole, *sizes in axes for size in sizes):
        return None
    # Neighbouring axes that the same inputs have are one loop.
    runs = itertools.groupby((axis for axis in axes if axis[0] > 1), lambda axis: [size > 1 for size in axis[1:]])
    merged = [(has, math.prod(axis[0] for axis in run)) for has, run in runs] or [([False] * len(inputs), 1)]
    loops, tensors, elements = {f"i{k}": extent for k, (_, extent) in enumerate(merged)}, [], []
    for place, operand in enumerate(inputs):
        indices = [name for name, (has, _) in zip(loops, merged, strict=True) if has[place]]
        tensors.append(operand.declared(f"X{place}", [loops[name] for name in indices]))
        elements.append(f"X{place}[{', '.join(indices)}]" if indices else f"X{place}")
    tensors.append(output.declared("Y", list(loops.values())))
    return _nest(tensors, loops, f"Y[{', '.join(loops)}] = {formula.format(*elements)}")


def _product(left: Operand, right: Operand, output: Operand) -> str | None:
    """Where an operand is square, it is taken as not transposed."""
    if min(len(left.shape), len(right.shape), len(output.shape)) < 2:
        return None
    *batch, m, n = output.shape
    loops = {"b": math.prod(batch), "m": m, "n": n, "k": left.shape[-1] if left.shape[-2] == m else left.shape[-2]}
    tensors, elements = [], []
    for name, operand, ways in (("A", left, ("mk", "km")), ("B", right, ("kn", "nk"))):
        fitting = (
            axes
            for axes in (f"{outer}{way}" for outer in ("", "b") for way in ways)
            if tuple(loops[axis] for axis in axes[-2:]) == operand.shape[-2:]
            and math.prod(loops[axis] for axis in axes) == math.prod(operand.shape)
        )
        if not (axes := next(fitting, None)):
            return None
        tensors.append(operand.declared(name, [loops[axis] for axis in axes]))
        elements.append(f"{name}[{', '.join(axes)}]")
    start = f"s: {'i32' if left.dtype == 'i8' else 'f32'} = 0"
    body = start, f"for k in range({loops.pop('k')}):", f" s += {' * '.join(elements)}", "C[b, m, n] = s"
    return _nest([*tensors, output.declared("C", list(loops.values()))], loops, *body)


def _reduction(start: str, update: str, source: Operand, output: Operand) -> str | None:
    """The reduced axes must be the first or the last, and the shapes must tell which."""
    whole, kept = ([size for size in each.shape if size > 1] for each in (source, output))
    first, last = whole[: len(kept)] == kept, whole[len(whole) - len(kept) :] == kept
    if len(kept) >= len(whole) or (first == last and kept):
        return None
    results, terms = math.prod(kept), math.prod(whole) // math.prod(kept)
    tensors = [source.declared("X", [results, terms] if first else [terms, results]), output.declared("Y", [results])]
    step = update.format("X[i, j]" if first else "X[j, i]")
    return _nest(tensors, {"i": results}, f"s: f32 = {start}", f"for j in range({terms}):", f" s = {step}", "Y[i] = s")


def _normalisation(centred: bool, source: Operand, scale: Operand) -> str | None:
    if source.shape[-len(scale.shape) :] != scale.shape:
        return None
    columns = math.prod(scale.shape)
    shape, each = [math.prod(source.shape) // columns, columns], f"for c in range({columns}):"
    tensors = [source.declared("X", shape), scale.declared("G", [columns]), source.declared("Y", shape)]
    mean = ["mean: f32 = 0", each, f" mean += f32(X[r, c]) / {columns}"] if centred else []
    x = "(f32(X[r, c]) - mean)" if centred else "f32(X[r, c])"
    body = ["s: f32 = 0", each, f" x: f32 = {x}", " s += x * x", each, f" Y[r, c] = {x} * rsqrt(s / {columns}) * G[c]"]
    return _nest(tensors, {"r": shape[0]}, *mean, *body)
