"""A graph and its schedule, by name."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import Generic, TypeVar

from autotile.graph.machine import Machine
from autotile.graph.records import VIEWS, ContestGraph, Graph, Op, Tensor
from autotile.graph.schedule import Issued, Schedule, Stay
from autotile.targets.schema import DDR

Box = tuple[tuple[int, int], ...]  # [low, high) along each axis of a buffer
T = TypeVar("T")

_FIRST = attrgetter("first")


class Index:
    def __init__(self, graph: Graph, machine: Machine, schedule: Schedule) -> None:
        self.graph, self.machine, self.schedule = graph, machine, schedule
        self.contest = isinstance(graph, ContestGraph)
        self.tensor = {tensor.name: tensor for tensor in graph.tensors}
        self.buffer = {tensor.name: tensor.buffer for tensor in graph.tensors}
        self.size = {t.name: t.bytes for t in graph.tensors if t.alias_of is None and t.memory != DDR}
        self.op = {op.name: op for op in graph.ops}
        self.position = {issued.name: at for at, issued in enumerate(schedule.ops)}
        self.stays: dict[str, list[Stay]] = {}
        for stay in sorted(schedule.buffers, key=_FIRST):
            self.stays.setdefault(stay.name, []).append(stay)
        self.operands = {op.name: self.on_chip(op.inputs + op.outputs) for op in graph.ops if op.kind not in VIEWS}
        self.readers: dict[str, list[Op]] = {}
        self.producers: dict[str, list[Op]] = {}
        for op in () if self.contest else graph.ops:
            for name in dict.fromkeys(op.inputs):
                self.readers.setdefault(name, []).append(op)
            for name in op.outputs:
                self.producers.setdefault(name, []).append(op)

    def on_chip(self, tensors: tuple[str, ...]) -> list[str]:
        return [buffer for name in tensors if (buffer := self.buffer[name]) in self.size]

    def issued(self, name: str) -> Issued:
        return self.schedule.ops[self.position[name]]

    def stay(self, buffer: str, at: int) -> Stay | None:
        """Where a buffer is for the operation at a position."""
        stays = self.stays.get(buffer)
        if not stays:
            return None
        stay = stays[0] if len(stays) == 1 else stays[bisect_right(stays, at, key=_FIRST) - 1]
        return stay if stay.first <= at <= stay.last else None

    def core(self, buffer: str) -> str | None:
        return self.stays[buffer][0].core if buffer in self.stays else None

    def start(self, tensor: Tensor) -> int:
        """The element of its buffer at which a tensor starts."""
        start = 0
        for at, size in zip(tensor.offset, self.tensor[tensor.buffer].shape, strict=False):
            start = start * size + at
        return start

    def within(self, tensor: Tensor) -> int:
        return self.start(tensor) * self.tensor[tensor.buffer].type.bits // 8 if tensor.offset else 0

    def box(self, name: str) -> Box:
        """A tensor's place in its buffer. For a reshaped one, the least box around its run of bytes."""
        tensor = self.tensor[name]
        whole = self.tensor[tensor.buffer]
        if len(tensor.shape) == len(whole.shape) and tensor.type.bits == whole.type.bits:
            offset = tensor.offset or (0,) * len(whole.shape)
            box = tuple((at, at + extent) for at, extent in zip(offset, tensor.shape, strict=True))
            if all(high <= size for (_, high), size in zip(box, whole.shape, strict=True)):
                return box or ((0, 1),)
        if not tensor.bytes:
            return ((0, 0),) * max(1, len(whole.shape))
        first = self.start(tensor)
        last = first + -(-8 * tensor.bytes // whole.type.bits) - 1
        axes = []
        for size in reversed(whole.shape):
            axes.append((first % size, last % size + 1) if first // size == last // size else (0, size))
            first, last = first // size, last // size
        return tuple(reversed(axes)) or ((0, 1),)


def common(a: Box, b: Box) -> Box | None:
    box = tuple((max(p, r), min(q, s)) for (p, q), (r, s) in zip(a, b, strict=True))
    return box if all(low < high for low, high in box) else None


class Occupants(Generic[T]):
    """What each address of a memory held last."""

    def __init__(self) -> None:
        self._starts = [0]
        self._owners: list[T | None] = [None]

    def take(self, low: int, high: int, owner: T) -> list[T]:
        """Gives [low, high) to `owner`, and returns those that it displaces."""
        if not 0 <= low < high:
            return []
        starts, owners = self._starts, self._owners
        first, end = bisect_right(starts, low) - 1, bisect_left(starts, high)
        displaced = [other for other in owners[first:end] if other is not None]
        if end == len(starts) or starts[end] != high:
            starts.insert(end, high)
            owners.insert(end, owners[end - 1])
        first += starts[first] < low
        starts[first:end], owners[first:end] = [low], [owner]
        return displaced
