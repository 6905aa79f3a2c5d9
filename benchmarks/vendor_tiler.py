"""The tiles that Huawei's compiler picks by itself for untiled linalg, priced by autotile's model against its own.

It needs `make triton`. All cycles are modelled, and the model is the one that autotile minimises.
"""

from __future__ import annotations

import itertools
import re
import subprocess
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import autotile
from autotile.backends.triton.planning import Emitted, plan_for_triton
from autotile.codegen.triton.trial import require_toolchain
from autotile.frontends.source import load_kernel
from autotile.ir.space import Space
from autotile.report.tables import table

SHAPES = [(4096, 1024), (512, 4096), (32768, 256), (100, 2048)]
_FLAGS = "--target=Ascend910B1 --enable-hfusion-compile=true --block-dim=48 --enable-auto-multi-buffer=true"


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def type(self) -> str:
        return f"tensor<{'x'.join(map(str, self.shape))}x{self.dtype}>"


class Linalg:
    """A function of whole tensors, each a matrix or one of its rows or columns."""

    def __init__(self, rows: int, columns: int) -> None:
        self.shape, self.lines, self.parameters = (rows, columns), list[str](), list[Value]()

    def _made(self, text: str, shape: tuple[int, ...], dtype: str) -> Value:
        value = Value(f"%v{len(self.lines)}", shape, dtype)
        self.lines.append(f"{value.name} = {text.replace('TYPE', value.type)}")
        return value

    def _op(self, head: str, operands: list[Value], shape: tuple[int, ...], dtype: str, tail: str = "-> TYPE") -> Value:
        out = self._made("tensor.empty() : TYPE", shape, dtype)
        ins = f"{', '.join(each.name for each in operands)} : {', '.join(each.type for each in operands)}"
        return self._made(f"{head} ins({ins}) outs({out.name} : TYPE) {tail}", shape, dtype)

    def parameter(self, dtype: str, row: bool = False) -> Value:
        self.parameters.append(value := Value(f"%p{len(self.parameters)}", self.shape[row:], dtype))
        return self.spread(value, 0) if row else value

    def spread(self, value: Value, axis: int) -> Value:
        return self._op("linalg.broadcast", [value], self.shape, value.dtype, f"dimensions = [{axis}]")

    def cast(self, value: Value, dtype: str) -> Value:
        return self._op("hfusion.cast {round_mode = #hfusion.round_mode<rint>}", [value], value.shape, dtype)

    def unary(self, op: str, value: Value) -> Value:
        dialect = "linalg" if op == "exp" else "hfusion"
        return self._op(f"{dialect}.elemwise_unary {{fun = #{dialect}.unary_fn<{op}>}}", [value], *value[1:])

    def binary(self, op: str, left: Value, right: Value | float) -> Value:
        right = right if isinstance(right, Value) else self.filled(f"{right:e}", left)
        return self._op(f"linalg.elemwise_binary {{fun = #linalg.binary_fn<{op}>}}", [left, right], *left[1:])

    def filled(self, number: str, like: Value) -> Value:
        scalar = self._made(f"arith.constant {number} : {like.dtype}", (), like.dtype).name
        out = self._made("tensor.empty() : TYPE", *like[1:]).name
        return self._made(f"linalg.fill ins({scalar} : {like.dtype}) outs({out} : TYPE) -> TYPE", *like[1:])

    def of_rows(self, op: str, start: str, value: Value) -> Value:
        out = self.filled(start, Value("", self.shape[:1], value.dtype))
        text = f"linalg.reduce {{ arith.{op} }} ins({value.name} : {value.type}) outs({out.name} : TYPE)"
        return self._made(f"{text} dimensions = [1]", *out[1:])

    def text(self, result: Value) -> str:
        parameters = ", ".join(f"{each.name}: {each.type}" for each in self.parameters)
        kind = "attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>}"
        body = "\n".join([*self.lines, f"return {result.name} : {result.type}"])
        return f"func.func @kernel({parameters}) -> {result.type} {kind} {{\n{body}\n}}\n"


def scale_tokens(f: Linalg) -> Value:
    return f.binary("mul", f.parameter("f16"), f.parameter("f16", row=True))


def softmax(f: Linalg) -> Value:
    x = f.parameter("f16")
    e = f.unary("exp", f.cast(f.binary("sub", x, f.spread(f.of_rows("maximumf", "0xFC00", x), 1)), "f32"))
    return f.cast(f.binary("div", e, f.spread(f.of_rows("addf", "0.0", e), 1)), "f16")


def _normalised(f: Linalg, x: Value) -> Value:
    mean = f.binary("div", f.of_rows("addf", "0.0", f.binary("mul", x, x)), f.shape[1])
    return f.binary("mul", x, f.spread(f.unary("rsqrt", f.binary("add", mean, 1e-5)), 1))


def rms_norm(f: Linalg) -> Value:
    return f.binary("mul", f.cast(_normalised(f, f.cast(f.parameter("f16"), "f32")), "f16"), f.parameter("f16", True))


def layer_norm(f: Linalg) -> Value:
    x = f.cast(f.parameter("f16"), "f32")
    centred = f.binary("sub", x, f.spread(f.binary("div", f.of_rows("addf", "0.0", x), f.shape[1]), 1))
    scaled = f.binary("mul", _normalised(f, centred), f.parameter("f32", row=True))
    return f.cast(f.binary("add", scaled, f.parameter("f32", row=True)), "f16")


def vendor_tile(function: Linalg, result: Value, binaries: Path) -> list[int]:
    """Return the shape of the blocks in which the compiled kernel loads its first parameter."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.mlir").write_text(function.text(result))
        command = [str(binaries / "bishengir-compile"), "k.mlir", *_FLAGS.split(), "--save-temps=.", "-o", "k"]
        subprocess.run(command, cwd=folder, capture_output=True)
        text = Path(folder, "module.hivm.opt.mlir").read_text()

    def most(size: str) -> str:
        """A size that varies is the least of what is left and the tile."""
        bounds = re.findall(rf"{size} = affine.min (#map\d*)", text)
        return str(re.findall(rf"{bounds[0]} = .*, (\d+)\)>", text)[0]) if bounds else size

    return [int(most(size)) for size in re.findall(r"subview %arg0\[.*?\] \[(.*?)\]", text)[0].split(", ")]


def main() -> None:
    find = "import ascendnpuir; print(ascendnpuir.__path__[0])"
    binaries = Path(subprocess.check_output([require_toolchain(), "-c", find], text=True).strip(), "bin")
    target, rows, ratios = autotile.load_target("ascend910b"), [], []
    for kernel, shape in itertools.product((scale_tokens, softmax, rms_norm, layer_norm), SHAPES):
        function, name = Linalg(*shape), kernel.__name__
        theirs = vendor_tile(function, kernel(function), binaries)
        sizes = dict(zip(load_kernel(name, {}).sizes, shape, strict=True))
        ours = plan_for_triton(load_kernel(name, sizes), target, Space(), "auto", "cycles").plan
        # Its tiles fit its own buffers, so ours are given room. It loads every operand for every tile.
        fix = dict(zip(map(str.lower, sizes), theirs, strict=True))
        priced = autotile.tile(name, Emitted().within_reach(target), sizes=sizes, fix=fix, copies=2, hoist=0)
        ratios.append(priced.cycles / ours.cycles)
        tiles = (theirs, [levels[0] for levels in ours.bands[0].tiles.values()])
        rows.append([name, *(" x ".join(map(str, each)) for each in (shape, *tiles)), f"{ratios[-1]:.2f}"])
    print("\n".join(table(["kernel", "shape", "its tile", "ours", ">its cycles / ours"], rows)))
    print(f"geometric mean {geometric_mean(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
