"""Writes small sums of products as nests, and runs them in the simulator and in Python."""

import ast
import itertools
import math
import random
import textwrap

import numpy as np

from autotile.check.arrays import numpy_type
from autotile.frontends.source import load_kernel
from tests.checks import simulate

CHIPS = ["ascend910", "ascend910b"]
EXTENTS = {"m": 19, "n": 21, "k": 35, "b": 3, "g": 2, "p": 5, "q": 4, "l": 3}
EXTENTS |= {"h": 7, "w": 5, "o": 17, "c": 9, "r": 3, "s": 3}


def nest(tensors, body):
    """`over m n:` stands for a loop over each, of the extents above."""
    lines, deeper = [f"def f({tensors}):"], []
    for line in textwrap.dedent(body).strip().split("\n"):
        indent, text = len(line) - len(line.lstrip()), line.strip()
        deeper = [own for own in deeper if own < indent]
        if not text.startswith("over "):
            lines.append(" " * (1 + indent + len(deeper)) + text)
            continue
        for loop in text.removesuffix(":").split()[1:]:
            lines.append(" " * (1 + indent + len(deeper)) + f"for {loop} in range({EXTENTS[loop]}):")
            deeper.append(indent)
    return "\n".join(lines) + "\n"


def summed(tensors, kept, reduced, update, start="0", result="acc", dtype="f32"):
    update = textwrap.indent(update, " " * 2)
    element = f"Y[{', '.join(kept)}]"
    body = (
        f"over {' '.join(kept)}:\n acc: {dtype} = {start}\n over {' '.join(reduced)}:\n{update}\n {element} = {result}"
    )
    return nest(f"{tensors}, Y: {dtype}{[EXTENTS[loop] for loop in kept]}", body)


def matmul(tensors, update, **options):
    return summed(tensors, "mn", "k", update, **options)


def conv(tensors, update, **options):
    return summed(tensors, "bhwo", "rsc", update, **options)


def inputs(kernel, seed=0):
    """Small integers, on which sums are exact in any order and in any type. Those of 8 bits can wrap round."""
    rng = np.random.default_rng(seed)
    return {
        name: rng.integers(*{"i8": (-128, 128), "i32": (0, 4)}.get(t.dtype.name, (-3, 4)), t.shape).astype(
            numpy_type(t.dtype)
        )
        for name, t in kernel.tensors.items()
        if t.role != "temporary"
    }


def in_python(text, arrays):
    """Python runs the nest's own text on NumPy's scalars."""

    class Untyped(ast.NodeTransformer):
        def visit_AnnAssign(self, node):
            if node.value:
                return ast.Assign([node.target], ast.Call(node.annotation, [node.value], []))
            shape, dtype = ast.unparse(node.annotation.slice), node.annotation.value.id
            return ast.parse(f"{node.target.id} = zeros(({shape}), {dtype})").body[0]

        def visit_arg(self, node):
            return ast.arg(node.arg)

    names = {"f16": np.float16, "f32": np.float32, "i8": np.int8, "i32": np.int32}
    names |= {"zeros": np.zeros, "exp": np.exp, "tanh": np.tanh, "inf": math.inf}
    exec(compile(ast.fix_missing_locations(Untyped().visit(ast.parse(text))), "<nest>", "exec"), names)
    arrays = {name: array.copy() for name, array in arrays.items()}
    with np.errstate(over="ignore"):
        names["f"](**arrays)
    return arrays


def on_cube(plan):
    return sum(sum(own.startswith("cube") for own in band.stages) or "L0C" in band.peak for band in plan.bands)


def agrees(text, target, write, **options):
    path = write(text)
    arrays = inputs(load_kernel(path, {}))
    plan, found = simulate(path, arrays, target, **options)
    expected = in_python(text, arrays)
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], rtol=2e-3, atol=2e-3)
    return plan


def random_product(seed):
    """Loops in any order, with conditions, scalars, and other statements that touch the product's tensors."""
    pick = random.Random(seed).choice

    def operand(name, first, second):
        row = pick([first] * 4 + [f"{first} + b", f"2 * {first} + b", f"17 - {first}", f"{first} // 2"])
        load = f"{name}[{pick(['0', 'b'])}, {', '.join(pick([(row, second), (second, row)]))}]"
        return pick([load, load, f"abs({load})", f"({load} if {first} > {second} else 0)", f"({load} + U[{second}])"])

    lines, known = [], ""
    order = pick(list(itertools.permutations("mnk")))
    for depth, loop in enumerate(pick([("b", *order), ("b", *order), (*order, "b")])):
        size = {"b": 2, "k": 16}.get(loop, 9)
        bounds = [f"{size}"] * 5 + [f"1, {size + 1}", *(f"{outer} + 1" for outer in known.replace("b", ""))]
        lines.append(" " * depth + f"for {loop} in range({size if loop == 'b' else pick(bounds)}):")
        known += loop
        x, y, z = pick(known), pick(known), "b" if "b" in known else "0"
        others = [f"A[{z}, {x}, {y}] = U[{x}]", f"B[1, {x}, {y}] = U[{y}]", f"U[{x}] = V[{y}]", f"V[{x}] = U[{y}]"]
        lines += pick([[]] * 5 + [[" " * (depth + 1) + pick([*others, f"Y[{z}, {x}, {y}] = 1"])]])
    a, b = operand("A", "m", "k"), operand("B", "n", "k")
    body = pick([[], [], [f"x: f16 = {a}"], [f"x: f16 = {a}", "if k > 4:", " x = V[m]"]])
    update = f"Y[{pick('b0')}, m, n] += {'x' if body else a} * {b}{pick(['', '', '', ' * V[n]', ' * U[k]', ' * 2'])}"
    test = pick([None] * 4 + ["k <= m", "n < m", "(k + n) % 2 == 0", "k > 3 * b", "m != 4", "k < 3 or k > n"])
    body += [f"if {test}:", f" {update}"] if test else [update]
    tensors = "A: f16[2, 36, 36], B: f16[2, 36, 36], U: f16[18], V: f16[18], Y: f32[2, 18, 18]"
    return "\n ".join([f"def f({tensors}):", *lines, *(" " * 4 + line for line in body)]) + "\n"
