"""A graph of tile operations, as docs/reference/graph-format.md describes it."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from autotile.files import bare
from autotile.ir.dtypes import DTYPES, DType, f16, f32

FORMAT = 1
MAX_OPS = 2_000_000
VIEWS = ("view", "reshape", "assemble")  # kinds that only rename data, and take no pipe, time or memory
TYPES = DTYPES | {"fp16": f16, "fp32": f32}


class Part(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Known(Part, frozen=True):
    """A run-time extent whose value is known."""

    symbol: str
    value: int


class Tensor(Part, frozen=True):
    """A buffer, or with `alias_of` a region of one. `offset` is in elements, by axis of the buffer."""

    name: str
    memory: str
    shape: tuple[int, ...]
    dtype: str
    alias_of: str | None = None
    offset: tuple[int, ...] = ()
    valid_shape: tuple[int | str | Known, ...] | None = None

    @property
    def buffer(self) -> str:
        return self.name if self.alias_of is None else self.alias_of

    @property
    def type(self) -> DType:
        return TYPES[self.dtype]

    @property
    def bytes(self) -> int:
        return -(-math.prod(self.shape) * self.type.bits // 8)

    def first_element(self, buffer: Tensor) -> int:
        """Return the element of its buffer at which it starts."""
        shape = buffer.shape if len(self.offset) == len(buffer.shape) else self.shape
        return sum(offset * math.prod(shape[axis + 1 :]) for axis, offset in enumerate(self.offset))


class Op(Part, frozen=True):
    name: str
    kind: str
    pipe: str | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    cycles: int | None = None
    core: str | None = None
    src_offset: tuple[int | str, ...] | None = None
    after: tuple[str, ...] = ()  # operations that it follows, although no tensor says so


class Link(Part, frozen=True):
    """A path between a memory and DDR, as spills use it."""

    pipe: str
    rate: float
    start: float = 0

    def cycles(self, size: int) -> int:
        return math.ceil(self.start + size / self.rate)


class Graph(Part, frozen=True):
    """A tile graph. Whatever it does not state about its machine comes from a target."""

    tensors: tuple[Tensor, ...]
    ops: tuple[Op, ...]
    name: str = "graph"
    target: str | None = None
    capacities: dict[str, int] = {}
    slots: dict[str, int] = {}
    alignment: dict[str, int] = {}
    reserved: dict[str, tuple[tuple[int, int], ...]] = {}
    paths: dict[str, Link] = {}
    vector_cores: int = 1
    coupled: bool = False  # cube and vector units share one core, and so its pipes
    fixed_order: bool = False


class ContestGraph(Graph, frozen=True):
    """A graph under the rules of the contest.

    Operations are named by node id and buffers by BufId. `after` alone orders the operations. An operation's
    outputs are the buffers that it may be the first to use. A buffer that a `copy_in` uses is never saved; any other
    buffer is written out at every spill.
    """

    nodes: dict[str, tuple[int, int]] = {}  # by buffer, the ids of its ALLOC and FREE


def pipe_name(name: str) -> str:
    """Return a pipe's name as graphs spell it: in upper case, and FIXP for a target's FIXPIPE."""
    return bare(name).upper().replace("FIXPIPE", "FIXP")


def graph_json(graph: Graph) -> str:
    """Return the graph as JSON, with one tensor or operation per line. It reads back as an equal graph."""
    fields = {"format": FORMAT, "name": graph.name} | msgspec.to_builtins(graph)
    if isinstance(graph, ContestGraph):
        fields["nodes"] = graph.nodes  # it marks the contest's rules, even if empty
    lists = {key: list(fields.pop(key)) for key in ("tensors", "ops")}
    return json_rows(fields | lists)


def json_rows(fields: Mapping[str, Any]) -> str:
    """Return a JSON object with a line for each field, and for each row of a list."""
    lines = []
    for key, value in fields.items():
        rows = isinstance(value, list) and ",\n  ".join(map(json.dumps, value))
        lines.append(f'"{key}": [\n  {rows}]' if rows else f'"{key}": {json.dumps(value)}')
    return "{" + ",\n ".join(lines) + "}\n"
