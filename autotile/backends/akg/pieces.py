"""The pieces that AKG schedules one by one: the whole kernel, or the parts of a stitched one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

from autotile.backends.akg.folding import folded, kept_seams
from autotile.backends.akg.graph import Graph, Op
from autotile.backends.akg.reshapes import without_reshapes
from autotile.ir.kernel import BLOCK

Axis = tuple[str, int]
_FILL_UNIT = 8  # elements, whatever their type
_BROADCASTING = {"BroadcastTo", "TensorAdd", "Add", "Sub", "Mul", "RealDiv", "Minimum", "Maximum"}


def cut(graph: Graph, stitches: Collection[str]) -> list[Graph]:
    """Return the graph cut after each op whose result the description's `buffer_stitch` names."""
    runs: list[list[Op]] = [[]]
    for op in graph.ops:
        runs[-1].append(op)
        runs += [[]] * (op.result in stitches)
    return [graph.keeping(run) for run in runs if run]


def pieces(graph: Graph, stitches: Collection[str]) -> list[Graph]:
    """Return the pieces as AKG's scheduler gets them when no `peeling` is given."""
    parts = [without_reshapes(part) for part in cut(graph, stitches)]
    if len(parts) > 1:  # they share tensors, so axes are merged only if all are merged alike
        seams = [kept_seams(part) for part in parts]
        alike = {(len(p.shapes[x]), kept[x]) for p, kept in zip(parts, seams, strict=True) if kept for x in kept}
        if not all(seams) or len(alike) > 1:
            return [rewritten(part) for part in parts]
    return [rewritten(folded(part)) for part in parts]


class Peeler:
    """AKG's `peeling` splits axes of a stitched kernel into equal parts, and runs all pieces on one part at a time."""

    def __init__(self, graph: Graph, stitches: Collection[str]) -> None:
        self.graph, self.stitches = without_reshapes(graph), stitches
        ops = self.graph.ops
        self.widest = next((op for op in reversed(ops) if op.reduces), ops[-1])  # its loops number the axes
        self.shape = self.graph.domain(self.widest)
        self.axes: dict[int, set[Axis]] = {}  # those that can be split, and where each runs through the tensors
        if not all(op.elementwise or op.reduces for op in ops):
            return
        links: dict[Axis, set[Axis]] = defaultdict(set)
        for op in ops:
            for name in (*op.inputs, op.result):
                for axis, loop in enumerate(self.graph.subscripts(op, name) or ()):
                    if loop is not None:  # "/" marks an op's loop apart from its result's axis
                        links[name, axis].add((f"/{op.result}", loop))
                        links[f"/{op.result}", loop].add((name, axis))
        reduced = {(f"/{op.result}", axis) for op in ops if op.reduces for axis in op.axes}
        for loop in (k for k, n in enumerate(self.shape) if n > 1):
            found: set[Axis] = set()
            new = {(f"/{self.widest.result}", loop)}
            while new:
                found |= new
                new = {other for axis in new for other in links[axis]} - found
            if not found & reduced and len({name for name, _ in found}) == len(found):
                self.axes[loop] = {axis for axis in found if axis[0] in self.graph.shapes}

    def part(self, parts: Mapping[int, int]) -> Graph:
        """The whole graph on one part. `parts` says into how many each axis is split."""
        graph = self.graph.emptied()
        graph.ops = self.graph.ops
        for loop, count in parts.items():
            for name, axis in self.axes[loop]:
                graph.shapes[name] = tuple(n // count if k == axis else n for k, n in enumerate(graph.shapes[name]))
        return graph

    def pieces(self, parts: Mapping[int, int]) -> list[Graph]:
        return [rewritten(piece) for piece in cut(self.part(parts), self.stitches)]


def handed_over(parts: list[Graph]) -> list[int]:
    """The bytes of each tensor that one piece leaves to another."""
    read = {name for part in parts for op in part.ops for name in op.inputs if name not in part.outputs}
    return [math.prod(part.shapes[x]) * part.bits(x) // 8 for part in parts for x in part.outputs if x in read]


def rewritten(graph: Graph) -> Graph:
    """Return the graph with the ops that AKG adds for the vector unit's sake, where they change its loops."""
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
