"""Checks of a tile graph that need neither its machine nor its dependences."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TypeVar

from autotile.errors import Position, refusal, unknown
from autotile.graph.machine import COUPLED, CUBE
from autotile.graph.records import MAX_OPS, TYPES, VIEWS, ContestGraph, Graph, Known, Op, Tensor

MOST = 1 << 40
MAX_RANK = 32

Named = TypeVar("Named", Tensor, Op)


def check_count(count: int, place: Position | str | None) -> None:
    if count > MAX_OPS:
        raise refusal("too_many_ops", f"{count:,} operations are over the limit of {MAX_OPS:,}", place)


def check_graph(graph: Graph, place: str | None) -> None:
    check_count(len(graph.ops), place)
    _check_machine(graph, place)
    tensors, ops = _by_name(graph.tensors, "tensors", place), _by_name(graph.ops, "operations", place)
    for tensor in graph.tensors:
        _check_tensor(tensor, tensors, place)
    cores = [COUPLED] if graph.coupled else [CUBE, *(f"vector{k}" for k in range(graph.vector_cores))]
    for op in graph.ops:
        _check_op(op, tensors, ops, place)
        if op.core is not None and op.core not in cores:
            cause = f"operation {op.name!r} is pinned to {op.core!r}, and this graph's cores are {', '.join(cores)}"
            raise refusal("unknown_core", cause, place)
    reshaped = {tensors[op.inputs[0]].buffer for op in graph.ops if op.kind == "reshape"}
    windows = {name for op in graph.ops if op.kind in ("view", "assemble") for name in op.inputs + op.outputs}
    for tensor in graph.tensors:
        if tensor.alias_of is not None:
            boxed = tensor.alias_of not in reshaped and (tensor.name in windows or any(tensor.offset))
            _check_region(tensor, tensors[tensor.alias_of], boxed, place)
    if isinstance(graph, ContestGraph):
        _check_nodes(graph, place)


def _by_name(parts: Iterable[Named], what: str, place: str | None) -> dict[str, Named]:
    found: dict[str, Named] = {}
    for part in parts:
        if part.name in found:
            raise refusal("duplicate", f"two {what} are named {part.name!r}", place)
        found[part.name] = part
    return found


def _check_range(values: Iterable[object], least: float, what: str, name: str, place: str | None) -> None:
    for value in values:
        number = value.value if isinstance(value, Known) else value
        if isinstance(number, int | float) and not least <= number <= MOST:
            shown = f"is {number}" if isinstance(number, float) or abs(number) < 1 << 80 else "is huge"
            raise refusal("bad_number", f"{what} {name!r} {shown}; it must be from {least} to 2^40", place)


def _check_machine(graph: Graph, place: str | None) -> None:
    if graph.vector_cores not in (1, 2):
        raise refusal("bad_number", "vector_cores must be 1 or 2", place)
    if graph.coupled and graph.vector_cores == 2:
        raise refusal("bad_number", "a coupled graph has one core, so vector_cores must be 1", place)
    for what, table in (("capacity", graph.capacities), ("slot count", graph.slots), ("alignment", graph.alignment)):
        for name, value in table.items():
            _check_range([value], 1, f"the {what} of", name, place)
    for name, ranges in graph.reserved.items():
        for low, high in ranges:
            _check_range((low, high), 0, "a reserved address of", name, place)
            if low > high:
                raise refusal("bad_number", f"the reserved range [{low}, {high}] of {name!r} runs backwards", place)
    for name, link in graph.paths.items():
        if name.count("->") != 1 or not all(name.split("->")) or not link.pipe:
            raise refusal("malformed", f"path {name!r} needs a name like DDR->UB, and a pipe", place)
        _check_range([link.rate], 1e-6, "the rate of", name, place)
        _check_range([link.start], 0, "the start of", name, place)


def _check_tensor(tensor: Tensor, tensors: dict[str, Tensor], place: str | None) -> None:
    name = tensor.name
    if tensor.dtype not in TYPES:
        raise refusal("malformed", f"tensor {name!r}: {unknown('dtype', tensor.dtype, TYPES).cause}", place)
    if len(tensor.shape) > MAX_RANK:
        raise refusal("bad_number", f"tensor {name!r} has over {MAX_RANK} axes", place)
    if any(isinstance(extent, str) for extent in tensor.shape):
        raise refusal("dynamic_shape", f"tensor {name!r} has a symbol in its allocated shape", place)
    _check_range(tensor.shape, 0, "an extent of tensor", name, place)
    _check_range(tensor.offset, 0, "an offset of tensor", name, place)
    _check_range([tensor.bytes], 0, "the size in bytes of tensor", name, place)
    if tensor.valid_shape is not None:
        _check_range(tensor.valid_shape, 0, "a valid extent of tensor", name, place)
        if len(tensor.valid_shape) != len(tensor.shape):
            raise refusal("malformed", f"the valid_shape of tensor {name!r} needs {len(tensor.shape)} axes", place)
    if tensor.alias_of is None:
        if any(tensor.offset):
            raise refusal("alias_mismatch", f"tensor {name!r} has an offset, but no alias_of", place)
        return
    buffer = tensors.get(tensor.alias_of)
    if buffer is None:
        raise refusal("dangling", f"tensor {name!r} is an alias of {tensor.alias_of!r}, which is not listed", place)
    if buffer.alias_of is not None:
        cause = f"tensor {name!r} is an alias of {buffer.name!r}, which is no buffer but an alias itself"
        raise refusal("alias_mismatch", cause, place)
    if buffer.memory != tensor.memory:
        cause = f"tensor {name!r} is in {tensor.memory}, but its buffer {buffer.name!r} is in {buffer.memory}"
        raise refusal("alias_mismatch", cause, place)


def _check_region(tensor: Tensor, buffer: Tensor, boxed: bool, place: str | None) -> None:
    """Check that an alias lies inside its buffer: as a box, or as a run of bytes if it is reshaped or retyped."""
    offset = tensor.offset or (0,) * len(buffer.shape)
    if len(offset) != len(buffer.shape):
        cause = f"the offset of tensor {tensor.name!r} needs the {len(buffer.shape)} axes of its buffer {buffer.name!r}"
        raise refusal("alias_mismatch", cause, place)
    alike = len(tensor.shape) == len(buffer.shape) and tensor.type.bits == buffer.type.bits
    if alike and all(at + n <= size for at, n, size in zip(offset, tensor.shape, buffer.shape, strict=True)):
        return
    start = tensor.first_element(buffer)
    inside = all(at < max(size, 1) for at, size in zip(offset, buffer.shape, strict=True))
    fits = inside and start * buffer.type.bits + math.prod(tensor.shape) * tensor.type.bits <= 8 * buffer.bytes
    if not fits or (alike and boxed and tensor.bytes != buffer.bytes):
        region = f"tensor {tensor.name!r}, {list(tensor.shape)} {tensor.dtype} at {list(offset)},"
        whole = f"{buffer.name!r}, {list(buffer.shape)} {buffer.dtype}"
        raise refusal("alias_mismatch", f"{region} reaches outside its buffer {whole}", place)


def _check_op(op: Op, tensors: dict[str, Tensor], ops: dict[str, Op], place: str | None) -> None:
    who = f"operation {op.name!r}"
    for name in op.inputs + op.outputs:
        if name not in tensors:
            raise refusal("dangling", f"{who} names the tensor {name!r}, which is not listed", place)
    for name in op.after:
        if name not in ops:
            raise refusal("dangling", f"{who} is after {name!r}, which is not listed", place)
    _check_range([op.cycles], 0, "the cycle count of operation", op.name, place)
    _check_range(op.src_offset or (), 0, "a src_offset of operation", op.name, place)
    if op.kind == "call":
        raise refusal("unsupported_op", f"{who} is a call; inline it first", place)
    if op.kind not in VIEWS:
        if not op.pipe:
            raise refusal("unsupported_op", f"{who} is of kind {op.kind!r}, which is no view and needs a pipe", place)
        return
    if op.pipe is not None or op.cycles:
        raise refusal("unsupported_op", f"{who} is of kind {op.kind!r}, which takes no pipe and no cycles", place)
    if not op.inputs or not op.outputs:
        raise refusal("unsupported_op", f"{who} is of kind {op.kind!r}, which needs an input and an output", place)
    first = tensors[op.inputs[0]]
    for name in op.inputs + op.outputs:
        if tensors[name].buffer != first.buffer:
            cause = f"{who} moves no data, but {first.name!r} and {name!r} are in different buffers"
            raise refusal("alias_mismatch", cause, place)


def _check_nodes(graph: ContestGraph, place: str | None) -> None:
    """Check that a contest graph has node ids for everything, since the contest's result files are written by id."""
    numbered = all(op.name.isdecimal() and len(op.name) < 16 and op.kind not in VIEWS for op in graph.ops)
    if not numbered or graph.nodes.keys() != {tensor.name for tensor in graph.tensors if tensor.alias_of is None}:
        cause = "nodes marks a contest graph, in which operations are named by id and each buffer has its two nodes"
        raise refusal("malformed", cause, place)
