"""The statements that AKG adds for the vector unit's sake, where they change its loops."""

from __future__ import annotations

import math

from autotile.backends.akg.graph import Graph, Op
from autotile.ir.kernel import BLOCK

_FILL_UNIT = 8  # elements, whatever their type
_BROADCASTING = {"BroadcastTo", "TensorAdd", "Add", "Sub", "Mul", "RealDiv", "Minimum", "Maximum"}


def rewritten(graph: Graph) -> Graph:
    result = graph.emptied()
    if all(op.name == "Reshape" for op in graph.ops):  # nothing but copies, which run flat
        result.shapes = {name: (math.prod(shape),) for name, shape in graph.shapes.items()}
    read = {name for op in graph.ops for name in op.inputs}
    for op in graph.ops:
        shape, first = graph.shapes[op.result], op.operands[0]
        if op.name == "BroadcastTo" and not isinstance(first, str) and first.value == 0 and op.result not in read:
            # The zeroing before an atomic add writes whole blocks.
            result.shapes[op.result] = (-(-math.prod(shape) // _FILL_UNIT) * _FILL_UNIT,)
        elif op.name == "ReduceSum" and graph.bits(op.result) == 16:
            wide = result.derive("Cast", op.inputs[0], graph.domain(op), dtype="float32")
            op = Op("Cast", (result.derive("ReduceSum", wide, shape, op.axes),), op.result)
        elif op.name in _BROADCASTING:
            op = _through_transposes(result, op)
        result.ops.append(op)
    return result.pruned()


def _through_transposes(graph: Graph, op: Op) -> Op:
    """A 16-bit column is spread over one block by transposing it, repeating it as a row, and transposing it back."""
    for name in op.inputs:
        *batch, rows, columns = (1, *graph.shapes[name])
        if batch and graph.bits(name) == 16 and (columns, rows % BLOCK, graph.shapes[op.result][-1]) == (1, 0, BLOCK):
            del batch[0]
            swap = (*range(len(batch)), len(batch) + 1, len(batch))
            row = graph.derive("Transpose", name, (*batch, 1, rows), swap)
            repeated = graph.derive("BroadcastTo", row, (*batch, BLOCK, rows))
            block = graph.derive("Transpose", repeated, (*batch, rows, BLOCK), swap)
            return op.reading({name: block})
    return op
