"""What the nodes of a band read and write, and on which pipes. The pipeline and the waits both follow from this."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct, structs

from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.dtypes import DType
from autotile.ir.expr import loads
from autotile.ir.tile_program import Band, Elementwise, For, If, Instruction, Node, Pipe, TileProgram, nodes

T = TypeVar("T")


class Access(NamedTuple):
    """Two accesses touch the same bytes if they agree in `place`, `vector_core` and `turn % copies`."""

    pipe: Pipe
    name: str  # of the buffer or the tensor
    writes: bool
    place: str | tuple[str, int]  # that name, or for a buffer with one copy, its memory and a segment of that
    vector_core: Affine | None = None
    turn: Affine = ZERO
    copies: int = 1


class Accesses:
    def __init__(self, band: Band) -> None:
        self.band = band
        edges: dict[str, set[int]] = defaultdict(set)
        for buffer in band.buffers.values():
            edges[buffer.memory] |= {buffer.offset, buffer.offset + buffer.bytes}
        self._edges = {memory: sorted(found) for memory, found in edges.items()}

    def of(self, node: Node) -> list[Access]:
        """Return the accesses of all instructions in the node."""
        return [access for instruction in instructions([node]) for access in self._direct(instruction)]

    def _direct(self, node: Instruction) -> Iterator[Access]:
        written, read = node.views[0].buffer if node.views else "", []
        if isinstance(node, Elementwise):
            values = filter(None, (node.value, node.guard, *node.write.subscripts))
            written, read = node.write.tensor, [load.tensor for value in values for load in loads(value)]
        for name in dict.fromkeys([written, *read, *(view.buffer for view in node.views)]):
            buffer, view = self.band.buffers.get(name), node.view(name)
            writes = name == written or name not in read
            if not buffer or not view:
                yield Access(node.pipe, name, writes, name)
            elif buffer.copies > 1:
                yield Access(node.pipe, name, writes, name, view.vector_core, view.turn, buffer.copies)
            else:
                edges = self._edges[buffer.memory]
                for start in edges[
                    bisect_left(edges, buffer.offset) : bisect_left(edges, buffer.offset + buffer.bytes)
                ]:
                    yield Access(node.pipe, name, writes, (buffer.memory, start), view.vector_core)


def instructions(body: Iterable[Node]) -> Iterator[Instruction]:
    return (node for node, _ in nodes(tuple(body)) if isinstance(node, Instruction))


def contested(accesses: Iterable[Access]) -> set[object]:
    """Return the places that some pipe writes and that another pipe uses."""
    pipes, written = defaultdict(set), set()
    for access in accesses:
        pipes[access.place].add(access.pipe)
        if access.writes:
            written.add(access.place)
    return {place for place in written if len(pipes[place]) > 1}


def vector_core_of(loop: For) -> Affine | None:
    """Return the vector core that takes each iteration, if they take turns at this loop."""
    inside = list(instructions(loop.body))
    cores = [*(node.pipe.vector_core for node in inside), *(view.vector_core for node in inside for view in node.views)]
    return next((core for core in cores if core and loop.variable in core.iterators), None)


def trips_of(loop: For) -> int | None:
    """Return the number of iterations, if that is a constant."""
    length = loop.stop - loop.start
    return None if length.terms else length.const


def mapped(record: T, change: Callable[[Affine], Affine]) -> T:
    """Return a record, or a tuple of them, with `change` applied to every Affine in it."""

    def visit(part: Any) -> Any:
        if isinstance(part, Affine):
            return change(part)
        if isinstance(part, tuple):
            return tuple(map(visit, part))
        if isinstance(part, Struct) and not isinstance(part, DType):
            return type(part)(**{name: visit(getattr(part, name)) for name in part.__struct_fields__})
        return part

    changed: T = visit(record)
    return changed


def substituted(record: T, values: Mapping[int, Affine]) -> T:
    """Return the record with these values in place of their variables."""

    def change(value: Affine) -> Affine:
        if value.iterators.isdisjoint(values):
            return value
        return value.substitute({k: values.get(k) or iterator(k) for k in value.iterators})

    return mapped(record, change)


def each_band(program: TileProgram, change: Callable[[Band], Band]) -> TileProgram:
    """Return the program with `change` applied to each of its bands."""

    def visit(node: Node) -> Node:
        if isinstance(node, For | If):
            return structs.replace(node, body=tuple(map(visit, node.body)))
        return change(node) if isinstance(node, Band) else node

    return structs.replace(program, body=tuple(map(visit, program.body)))
