"""How AKG gets rid of reshapes: the shape on one side spreads through the elementwise ops on the other."""

from __future__ import annotations

import math

from msgspec import structs

from autotile.backends.akg.graph import Graph, Op, Shape

_ROUNDS = 10  # in each direction, as in AKG


def without_reshapes(graph: Graph) -> Graph:
    """Spread the outputs' shapes, then the inputs', to remove reshapes. One that remains stays as a copy."""
    for backward in (True, False):
        for _ in range(_ROUNDS):
            if not any(op.name == "Reshape" for op in graph.ops):
                return graph
            tried = _rebuilt(graph, _spread(graph, backward))
            if _burden(tried, backward) >= _burden(graph, backward):
                break
            graph = tried
    return graph


def _burden(graph: Graph, backward: bool) -> tuple[int, bool, int]:
    """Return what to minimise: how many reshapes, whether one is stuck above a fixed shape, and the axes added."""
    reshapes = [op for op in graph.ops if op.name == "Reshape"]
    stuck: set[str] = set()
    for op in reversed(graph.ops):
        if op.result in stuck or not (op.elementwise or op.name == "Reshape"):
            stuck.update(op.inputs)
    added = sum(len(graph.shapes[op.result]) - len(graph.shapes[op.inputs[0]]) for op in reshapes)
    return len(reshapes), backward and any(op.result in stuck for op in reshapes), added


def _spread(graph: Graph, backward: bool) -> dict[str, Shape]:
    """Return new shapes for the tensors. The first op that asks for a shape decides it."""
    old = graph.shapes
    new: dict[str, Shape] = {}
    for op in () if backward else graph.ops:
        if op.name == "Reshape":
            new[op.result] = new.setdefault(op.inputs[0], old[op.inputs[0]])
        elif op.elementwise:
            changed = (new[x] for x in op.inputs if old[x] == old[op.result] != new.get(x, old[x]))
            if (shape := next(changed, None)) and _operand_shapes(graph, op, shape):
                new[op.result] = shape
    for op in reversed(graph.ops):
        shape = new.get(op.result, old[op.result])
        if op.name == "Reshape":
            new.setdefault(op.inputs[0], shape)
        elif op.elementwise and (operands := _operand_shapes(graph, op, shape)) is not None:
            new |= {x: needed for x, needed in operands.items() if x not in new and needed != old[x]}
        elif not _takes_any_shape(graph, op):
            new |= {x: old[x] for x in op.inputs if x not in new}
    return new


def _takes_any_shape(graph: Graph, op: Op) -> bool:
    return op.reduces and graph.shapes[op.result] == (1,)


def _operand_shapes(graph: Graph, op: Op, shape: Shape) -> dict[str, Shape] | None:
    """Return the operands' shapes for a result of this shape, or None if it merges a broadcast axis with another."""
    result = graph.shapes[op.result]
    shapes = {}
    for name in op.inputs:
        operand = graph.shapes[name]
        if shape == result or math.prod(operand) == 1 < math.prod(shape):
            shapes[name] = operand
            continue
        runs: list[tuple[int, bool]] = []  # of neighbouring axes that the operand has, or lacks
        for n, has in zip(result, ((1,) * len(result) + operand)[-len(result) :], strict=True):
            if n > 1:
                runs.append((n * (runs.pop()[0] if runs and runs[-1][1] == (has > 1) else 1), has > 1))
        axes, left, kept = [], 1, True
        for n in shape:
            if n > 1 and left == 1:
                left, kept = runs.pop(0)
            if left % n:
                return None
            left //= n
            axes.append(n if kept else 1)
        shapes[name] = tuple(axes)
    return shapes


def _rebuilt(graph: Graph, new: dict[str, Shape]) -> Graph:
    """Return the graph with the new shapes, and with a reshape wherever an op cannot follow them."""
    result = graph.emptied()
    result.shapes |= new
    same: dict[str, str] = {}
    made = {op.result for op in graph.ops}
    for op in graph.ops:
        shape = result.shapes[op.result]
        if op.name == "Reshape":
            source = same.get(op.inputs[0], op.inputs[0])
            if result.shapes[source] == shape and (source in made or op.result not in graph.outputs):
                same[op.result] = source
            else:
                result.ops.append(op.reading(same))
            continue
        needs = _operand_shapes(graph, op, shape) if op.elementwise else None
        if _takes_any_shape(graph, op):
            needs = {op.inputs[0]: result.shapes[op.inputs[0]]}
            op = structs.replace(op, axes=tuple(range(len(needs[op.inputs[0]]))))
        if needs is None or op.reduces:
            needs, shape = needs or {x: graph.shapes[x] for x in op.inputs}, graph.shapes[op.result]
        names = {x: same.get(x, x) for x in op.inputs}
        for x, name in names.items():
            if result.shapes[name] != needs[x] and not (op.elementwise and math.prod(needs[x]) == 1):
                names[x] = result.derive("Reshape", name, needs[x])
        if shape == result.shapes[op.result]:
            result.ops.append(op.reading(names))
        else:
            unshaped = result.declare(op.result, shape, graph.types[op.result])
            result.ops += [structs.replace(op.reading(names), result=unshaped), Op("Reshape", (unshaped,), op.result)]
    result.outputs = list(dict.fromkeys(same.get(name, name) for name in graph.outputs))
    return result
