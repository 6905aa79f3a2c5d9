"""Runs kernels one element at a time: from their text, and from the Kernel."""

import ast
import itertools
import math
import operator

import islpy as isl
import numpy as np

from autotile.ir.affine import Affine
from autotile.ir.dtypes import Kind
from autotile.ir.expr import COMPARISONS, Const, Load

OPS = {name: getattr(np, name) for name in ("exp", "log", "sqrt", "tanh", "sin", "cos", "abs", "isnan", "isinf")}
OPS |= {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "mod", *COMPARISONS)}
OPS |= {"div": np.divide, "pow": np.power, "max": max, "min": min, "erf": math.erf, "not": operator.not_}
OPS |= {"rsqrt": lambda x: 1 / np.sqrt(x), "and": lambda a, b: a and b, "or": lambda a, b: a or b, "complex": complex}
CASTS = {Kind.BOOL: bool, Kind.INT: int, Kind.FLOAT: float, Kind.COMPLEX: complex}


def run_python(text, arrays):
    """Python itself executes the nest's text, which shares nothing with autotile's reader."""

    class Allocate(ast.NodeTransformer):
        def visit_AnnAssign(self, node):
            if node.value:
                return ast.Assign([node.target], node.value)
            return ast.parse(f"{node.target.id} = empty(({ast.unparse(node.annotation.slice)}), object)").body[0]

        def visit_arg(self, node):
            return ast.arg(node.arg)

    tree = ast.fix_missing_locations(Allocate().visit(ast.parse(text)))
    names = {"empty": np.empty, "i32": int, "i8": int, "f32": float, "f16": float, "bf16": float, "inf": math.inf}
    names |= {"ragged": int, "running_max": max, "exp": np.exp, "tanh": np.tanh, "sqrt": np.sqrt, "rsqrt": OPS["rsqrt"]}
    names |= {"finite": lambda array: np.isfinite(array.astype(float)).all()}
    exec(compile(tree, "<nest>", "exec"), names)
    function = names[tree.body[-1].name]
    function(*(arrays[argument.arg] for argument in tree.body[-1].args.args))


def evaluate(value, point, read):
    if isinstance(value, Affine):
        return int(value.evaluate(point))
    if isinstance(value, Const):
        return value.value
    if isinstance(value, Load):
        return read(value, tuple(evaluate(index, point, read) for index in value.subscripts))
    if value.op == "select":
        return evaluate(value.args[1 if evaluate(value.args[0], point, read) else 2], point, read)
    args = [evaluate(arg, point, read) for arg in value.args]
    return CASTS[value.dtype.kind](*args) if value.op == "cast" else OPS[value.op](*args)


def execute(statement, point, read, write):
    if statement.guard is None or evaluate(statement.guard, point, read):
        element = statement.write.element
        index = tuple(evaluate(subscript, point, read) for subscript in element.subscripts)
        value = evaluate(statement.value, point, read)
        write(element, index, OPS[statement.reduction](read(element, index), value) if statement.reduction else value)


def points(statement):
    if statement.rectangular:
        return list(itertools.product(*statement.ranges))
    found = []
    isl.Set(statement.domain).foreach_point(
        lambda p: found.append(
            tuple(p.get_coordinate_val(isl.dim_type.set, k).to_python() for k in range(len(statement.loops)))
        )
    )
    return sorted(found)


def source_order(kernel):
    """Every instance, as (statement index, point), in the order of the source."""
    first = {}
    for index, statement in enumerate(kernel.statements):
        for loop in statement.nest:
            first.setdefault(loop, index)

    def time(instance):
        index, point = instance
        nest = kernel.statements[index].nest
        return [*itertools.chain(*zip((first[loop] for loop in nest), point, strict=True)), index]

    return sorted(((i, p) for i, s in enumerate(kernel.statements) for p in points(s)), key=time)


def with_temporaries(kernel, arrays):
    """None stands for junk: arithmetic on it fails."""
    return {name: np.full(tensor.shape, None) for name, tensor in kernel.tensors.items()} | arrays


def run_kernel(kernel, arrays):
    memory = with_temporaries(kernel, arrays)
    for index, point in source_order(kernel):
        execute(
            kernel.statements[index],
            point,
            lambda load, at: memory[load.tensor][at],
            lambda load, at, value: memory[load.tensor].__setitem__(at, value),
        )
