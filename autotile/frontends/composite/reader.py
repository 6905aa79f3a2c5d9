"""Reads AKG's composite (graph-kernel) descriptions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import structs

from autotile.errors import InputError, check_known, unknown
from autotile.frontends.composite.axis_splitting import split_axes
from autotile.frontends.composite.graph import Application, Composite, Graph, OpDesc
from autotile.frontends.composite.ops import OPERATORS
from autotile.frontends.te import expressions as te
from autotile.frontends.te.reader import Lowering, Stage, assemble, needed
from autotile.ir.affine import iterator
from autotile.ir.builder import MAX_STATEMENTS
from autotile.ir.expr import MAX_DEPTH, substitute
from autotile.ir.kernel import Kernel

_ASSIGNS = ("Assign", "InplaceAssign")


def read_composite(description: Any, file: str, sizes: Mapping[str, int]) -> Kernel:
    check_known("size", sorted(sizes), (), file)
    try:
        composite = msgspec.convert(description, Composite, strict=False)
    except (msgspec.ValidationError, ValueError) as error:
        raise InputError(f"not an AKG composite description: {error}", file) from None
    try:
        return _kernel(composite)
    except InputError as error:
        raise InputError(str(error), file) from None
    except RecursionError:
        raise InputError(f"an expression is nested over the limit of {MAX_DEPTH}", file) from None


def _kernel(composite: Composite) -> Kernel:
    ops = composite.op_desc
    if len(ops) > MAX_STATEMENTS:
        raise InputError(f"the kernel is over the limit of {MAX_STATEMENTS:,} statements")
    targets = {op.operands[0].tensor_name for op in ops if op.name in _ASSIGNS and op.operands}
    results = {tensor.tensor_name for tensor in composite.output_desc}
    products = (op for op in ops if op.name.endswith("MatMul"))
    graph = Graph(logical=any(tensor.fractal for op in products for tensor in (*op.operands, *op.output_desc)))
    for tensor in (tensor for group in composite.input_desc or () for tensor in group):
        graph.placeholder(tensor)

    outputs: list[te.Tensor] = []
    for number, op in enumerate(ops):
        try:
            outputs += [tensor for part in op.parts() for tensor in _run(part, graph, results, targets)]
        except InputError as error:
            raise InputError(error.cause, f"op_desc[{number}] ({op.name})") from None
    for desc in composite.output_desc:
        if desc.tensor_name not in graph.values:
            raise InputError(f"no op computes the output {desc.tensor_name}")
        graph.value(desc)  # refuses a shape that contradicts the op's

    live = set(needed(outputs))
    lowering = Lowering({})
    stages = lowering.lower([t for t in graph.tensors if t in live or t.body is None], outputs)
    stages = [_in_axis_order(stage) for stage in stages]
    split_axes(stages, lowering.tensors, frozen=_is_matmul)
    stages = [s if _is_matmul(s) else structs.replace(s, loops=_numbered(s)) for s in stages]
    shapes = {name: value.shape for name, value in graph.values.items()}
    tensors = [structs.replace(tensor, declared=shapes.get(tensor.name)) for tensor in lowering.tensors.values()]
    return assemble(composite.op, tensors, stages, {})


def _run(op: OpDesc, graph: Graph, results: set[str], targets: set[str]) -> list[te.Tensor]:
    """Add an op to the graph, and return the tensors that it leaves in DDR."""
    application = Application(op, graph, [graph.value(tensor) for tensor in op.operands])
    name = application.result.tensor_name
    if name in graph.values:
        raise InputError(f"{name} is assigned twice")
    stored = []
    if op.name in _ASSIGNS:
        target, new, *alias = application.take(2 if op.name == "Assign" else 3)
        stored.append(graph.assign(op.operands[0].tensor_name, target, new))
        value = (alias or [new])[0].reshaped(application.shape).as_view()
    elif op.name in OPERATORS:
        value = OPERATORS[op.name](application)
    elif op.name == "Custom":
        raise InputError("a Custom op carries a program of its own, which autotile does not read")
    else:
        raise unknown("op", op.name, [*OPERATORS, *_ASSIGNS, "Split"])

    wanted = name in results and not application.flag("fake_output")
    # A view of a tensor that is overwritten later must keep the old contents.
    stale = any(tensor.tensor_name in targets for tensor in op.operands[len(stored) :])
    if value.tensor is None and (wanted or stale):
        value = application.compute(value.at)
    graph.values[name] = value
    return stored + ([value.tensor] if wanted and value.tensor else [])


def _is_matmul(stage: Stage) -> bool:
    return "m" in stage.loops


def _numbered(stage: Stage) -> tuple[str, ...]:
    return tuple(f"d{k}" for k in range(len(stage.loops)))


def _in_axis_order(stage: Stage) -> Stage:
    """Return the stage with a reduction's loops in the order of its operand's axes: d0, d1, ..."""
    if stage.reduction is None or _is_matmul(stage):
        return stage
    order = sorted(range(len(stage.loops)), key=lambda k: int(stage.loops[k][1:]))
    indices = [iterator(order.index(k)) for k in range(len(order))]
    return structs.replace(
        stage,
        loops=tuple(stage.loops[k] for k in order),
        extents=tuple(stage.extents[k] for k in order),
        write=substitute(stage.write, indices),
        value=substitute(stage.value, indices),
    )
