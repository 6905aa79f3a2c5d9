"""MLIR's own tools: what they print, what a function computes, and the buffer that hoisting packs."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from autotile.check.arrays import numpy_type
from autotile.frontends.source import load_kernel
from tests.checks import simulate

TOOL = shutil.which("mlir-opt-22")
needs_mlir = pytest.mark.skipif(not TOOL, reason="mlir-opt-22 is not installed; Debian's mlir-22-tools has it")

_OP = "!transform.any_op"
APPLY = "-transform-interpreter -test-transform-dialect-erase-schedule -canonicalize -cse"
_LOWER = (
    "-convert-elementwise-to-linalg -one-shot-bufferize=bufferize-function-boundaries -convert-linalg-to-loops "
    "-expand-strided-metadata -lower-affine -arith-expand -convert-scf-to-cf "
    "-convert-to-llvm -reconcile-unrealized-casts"
)
KERNELS = {path.stem: path.read_text() for path in sorted(Path(__file__).with_name("mlir").glob("*.mlir"))}
RETURNED = {"shared_start": ["result0", "C", "one"]}
SIZES = {
    "counters": {"n": 7},
    "gemm": {"n": 7},
    "bounds": {"n": 11},
    "dense": {"X_0": 23},
    "buffers": {"A_0": 13, "A_1": 10, "B_0": 17},
}


def _output(command, text):
    run = subprocess.run(command, input=text, text=True, capture_output=True, check=False, timeout=60)
    assert run.returncode == 0, f"{run.stderr}\n{text}"
    return run.stdout


def mlir_opt(text, flags=""):
    return _output([TOOL, *flags.split()], text)


def run_mlir(text, arguments):
    """What the first function leaves in its memrefs, and then what it returns, as flat arrays."""
    text = mlir_opt(text, "-mlir-print-local-scope")
    name, given, returned = re.search(r"func.func (@\w+)\((.*?)\)(?: -> \(?(.*?)\)?)? \{", text).groups()
    given, returned = re.findall(r": ([^,]+)", given), returned.split(", ") if returned else []
    lines = [line for k, pair in enumerate(zip(given, arguments, strict=True)) for line in _argument(k, *pair)]
    call = f"func.call {name}({', '.join(f'%a{k}' for k in range(len(given)))}) : ({', '.join(given)})"
    lines.append(f"%r:{len(returned)} = " * bool(returned) + f"{call} -> ({', '.join(returned)})")
    shown = [(f"%a{k}", kind) for k, kind in enumerate(given) if "memref" in kind]
    shown += [(f"%r#{k}", kind) for k, kind in enumerate(returned)]
    lines += [line for k, pair in enumerate(shown) for line in _printing(k, *pair)]
    main = "func.func private @printMemrefI64(tensor<*xi64>)\nfunc.func @main() {\n" + "\n".join(lines) + "\nreturn }"
    folder = Path(TOOL).resolve().parents[1] / "lib"
    libraries = ",".join(str(next(folder.glob(f"libmlir_{each}runner_utils.so*"))) for each in ("", "c_"))
    runner = [TOOL.replace("-opt-", "-runner-"), "-entry-point-result=void", f"-shared-libs={libraries}"]
    printed = _output(runner, mlir_opt(f"{text.rstrip()[:-1]}{main} }}", _LOWER)).split("data =")[1:]
    bits = [np.array(re.findall(r"-?\d+", part.partition("Unranked")[0]), np.int64) for part in printed]
    return [b.view(np.float64) if _element(kind)[0] == "f" else b for b, (_, kind) in zip(bits, shown, strict=True)]


def assert_runs_as(text, source, sizes, returned=None):
    """MLIR computes from this text what the simulator computes from the plan of the source."""
    kernel, rng = load_kernel(source, sizes), np.random.default_rng(0)
    names = re.findall(r"%(\w+):", re.search(r"func.func @.*", source)[0])
    tensors = {name: kernel.tensors[name] for name in names if name not in sizes}
    arrays = {name: rng.integers(-5, 6, t.shape).astype(numpy_type(t.dtype)) for name, t in tensors.items()}
    found = run_mlir(text, [(sizes | arrays)[name] for name in names])
    outputs = simulate(kernel, arrays, "scratchpad")[1]
    order = [name for name, t in tensors.items() if t.shape] if "memref" in source else returned or outputs
    for ours, theirs in zip(map((arrays | outputs).get, order), found, strict=True):
        np.testing.assert_allclose(ours.ravel(), theirs, rtol=1e-6 * (ours.dtype.kind == "f"))


def _element(kind):
    return re.search(r"(\b|x)(index|[fi]\d+)>?$", kind)[2]


def _argument(k, kind, array):
    if "<" not in kind:
        return [f"%a{k} = arith.constant {array} : {kind}"]
    fixed = "x".join(map(str, [*array.shape, _element(kind)]))
    lines = [f"%c{k} = arith.constant dense<{array.tolist()}> : tensor<{fixed}>"]
    if "tensor" in kind:
        return [*lines, f"%a{k} = tensor.cast %c{k} : tensor<{fixed}> to {kind}"]
    copy = (
        f"bufferization.materialize_in_destination %c{k} in writable %m{k} : (tensor<{fixed}>, memref<{fixed}>) -> ()"
    )
    cast = f"%a{k} = memref.cast %m{k} : memref<{fixed}> to {kind}"
    return [*lines, f"%m{k} = memref.alloc() : memref<{fixed}>", copy, cast]


def _printing(k, value, kind):
    """Floats are printed as the bits of an f64, which lose nothing."""
    element = _element(kind)
    tensor = kind.replace("memref", "tensor") if "<" in kind else f"tensor<{kind}>"
    made = {"m": f"bufferization.to_tensor {value} restrict : {kind} to", "t": f"tensor.cast {value} : {kind} to"}
    steps = {"f": [("extf", "f64"), ("bitcast", "i64")], "i": [("extsi", "i64")]}[element[0]][element[1:] == "64" :]
    lines = [f"%t{k}_0 = {made.get(kind[0], f'tensor.from_elements {value} :')} {tensor}"]
    for n, (cast, wider) in enumerate(steps):
        before, tensor = tensor, re.sub(r"[fi]\d+>", f"{wider}>", tensor)
        lines.append(f"%t{k}_{n + 1} = arith.{cast} %t{k}_{n} : {before} to {tensor}")
    lines.append(f"%u{k} = tensor.cast %t{k}_{len(steps)} : {tensor} to tensor<*xi64>")
    return [*lines, f"func.call @printMemrefI64(%u{k}) : (tensor<*xi64>) -> ()"]


def hoist_pad(op, shapes, levels, order, operand, count, transposed=False):
    """The packed shape of one operand, and how many loops enclose it. None if MLIR refuses.

    `shapes` are those of the three operands, with "?" for an unknown size. Each level has a tile for each of the
    operation's loops, 0 for none.
    """
    a, b, c = (f"tensor<{'x'.join(map(str, [*shape, 'f32']))}>" for shape in shapes)
    steps = [f'%t0 = transform.structured.match ops{{["{op}"]}} in %root : ({_OP}) -> {_OP}']
    for n, tiles in enumerate(tiles for tiles in levels if any(tiles)):
        loops = sum(map(bool, tiles))
        steps.append(
            f"%t{n + 1}, %loops{n}:{loops} = transform.structured.tile_using_for %t{n} tile_sizes {tiles} "
            f"interchange = {order} : ({_OP}) -> ({', '.join([_OP] * (loops + 1))})"
        )
    tiled, steps = f"%t{len(steps) - 1}", "\n".join(steps)
    transpose = ", transpose by [1, 0]" * transposed
    text = f"""
func.func @f(%A: {a}, %B: {b}, %C: {c}) -> {c} {{
  %r = {op} ins(%A, %B : {a}, {b}) outs(%C : {c}) -> {c}
  return %r : {c}
}}
module attributes {{transform.with_named_sequence}} {{
  transform.named_sequence @__transform_main(%root: {_OP} {{transform.readonly}}) {{
    {steps}
    %f = transform.structured.match ops{{["func.func"]}} in %root : ({_OP}) -> {_OP}
    transform.apply_patterns to %f {{ transform.apply_patterns.tensor.merge_consecutive_insert_extract_slice }} : {_OP}
    %padded, %pads, %back = transform.structured.pad {tiled} {{
      padding_values = [0.0 : f32, 0.0 : f32, 0.0 : f32], padding_dimensions = {sorted(order)},
      nofold_flags = {[int(n == operand) for n in range(3)]}, copy_back_op = "none"
    }} : ({_OP}) -> ({_OP}, {_OP}, {_OP})
    %pad = transform.get_producer_of_operand %padded[{operand}] : ({_OP}) -> {_OP}
    %done = transform.structured.hoist_pad %pad by {count} loops{transpose} : ({_OP}) -> {_OP}
    transform.yield
  }}
}}"""
    run = subprocess.run(
        [TOOL, *APPLY.split(), "-mlir-print-local-scope"],
        input=text,
        text=True,
        capture_output=True,
        check=False,
        timeout=60,
    )
    if "hoist_pad failed to apply" in run.stderr:
        return None
    assert run.returncode == 0, run.stderr
    return _packed(run.stdout)


def _packed(text):
    """With no packing loop, the pad itself is the buffer."""
    found = re.search(r"^( +)\S+ = tensor.empty\((.*)\) : tensor<(\S+)xf32>", text, re.M)
    found = found or re.search(r"^( +)\S+ = tensor.pad \S+ nofold()[^}]*\} : \S+ to tensor<(\S+)xf32>", text, re.M)
    indent, operands, shape = found.groups()
    divisors = (re.search(rf"{name} = affine.apply .*s0 ceildiv (\d+)", text)[1] for name in operands.split(", "))
    return [f"ceildiv(?, {next(divisors)})" if n == "?" else int(n) for n in shape.split("x")], len(indent) // 2 - 2
