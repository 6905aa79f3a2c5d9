"""Asks MLIR's transform dialect to tile, pad and hoist, and reads the packed buffer off what it prints."""

import re
import shutil
import subprocess

import pytest

TOOL = shutil.which("mlir-opt-22")
needs_mlir = pytest.mark.skipif(not TOOL, reason="mlir-opt-22 is not installed; Debian's mlir-22-tools has it")

_OP = "!transform.any_op"
_FLAGS = "-transform-interpreter -test-transform-dialect-erase-schedule -canonicalize -cse -mlir-print-local-scope"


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
    run = subprocess.run([TOOL, *_FLAGS.split()], input=text, text=True, capture_output=True, check=False, timeout=60)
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
