"""What a target describes. docs/reference/targets.md explains each key; times are in cycles, rates in bytes a cycle."""

from __future__ import annotations

from collections.abc import Collection
from fractions import Fraction
from functools import lru_cache
from typing import Annotated

from msgspec import Meta, Struct, structs

DDR = "DDR"

_MOST = 1 << 40
Count = Annotated[int, Meta(gt=0, le=_MOST)]
Offset = Annotated[int, Meta(ge=0, le=_MOST)]
Rate = Annotated[float, Meta(ge=1e-6, le=_MOST)]
Cycles = Annotated[float, Meta(ge=0, le=_MOST)]
Factor = Annotated[float, Meta(ge=1, le=1000)]


@lru_cache(maxsize=1024)
def exact(figure: float) -> Fraction:
    """A figure as it was written: 0.04 is 1/25, not the nearest binary fraction."""
    return Fraction(repr(figure))


@lru_cache(maxsize=64)
def _per_cycle(gbps: float, mhz: float) -> Fraction:
    return exact(gbps) * 1000 / exact(mhz)


@lru_cache(maxsize=256)
def _per_element(cycles: float, issue: float, bits: int, repeat_bytes: int | None) -> Fraction:
    return exact(cycles) / exact(issue) * (Fraction(bits, 8 * repeat_bytes) if repeat_bytes else 1)


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Memory(Section, frozen=True):
    bytes: Count
    align: Count = 1
    copies: Count = 1
    handoff: Cycles = 0
    reserved: tuple[tuple[Offset, Offset], ...] = ()
    address_align: Count = 1  # of a buffer's start, where that is stricter than the `align` of its rows

    @property
    def start_align(self) -> int:
        """Every buffer, and each of its copies, starts at a multiple of this."""
        return max(self.align, self.address_align)

    @property
    def free(self) -> list[range]:
        """The aligned address ranges that a plan may use."""
        ranges, start, first = [], 0, self.start_align
        for low, high in [*sorted(self.reserved), (self.bytes, self.bytes)]:
            ranges.append(range(-(-start // first) * first, low // self.align * self.align))
            start = max(start, high)
        return [r for r in ranges if r]


class Path(Section, frozen=True):
    pipe: str
    rate: Rate
    start: Cycles = 0
    row: Cycles = 0
    bus: str | None = None
    bus_row: Cycles = 0
    miss_rate: Rate | None = None
    grid: Count = 1
    ragged_row: Factor = 1
    ragged_pitch: Factor = 1
    latency: Cycles = 0  # until the first bytes arrive, beyond `start`
    off_grid_bytes: Offset = 0  # that a row off the grid wastes at most
    off_block_bytes: Offset = 0  # that a row shorter than the grid wastes, if it is not in whole aligned blocks
    least_row_bytes: Offset = 0  # that a row counts for, if it does not adjoin the next
    max_rows: Count | None = None
    max_row_bytes: Count | None = None
    casts: dict[str, tuple[str, ...]] = {}
    transposes: tuple[str, ...] | None = None  # the types that it can transpose on the way to the cube. None: any
    block: Count = 1  # in bytes. A store writes at least so many in a row
    max_pitch: Count | None = None  # in elements. Rows that lie further apart in DDR take a transfer each

    @property
    def waste(self) -> tuple[int, int, int]:
        return self.off_grid_bytes, self.off_block_bytes, self.least_row_bytes

    @property
    def minds_grid(self) -> bool:
        """Whether a tile's row costs more off the grid."""
        return self.ragged_row > 1 or any(self.waste)

    def can_transpose(self, dtype: str) -> bool:
        return self.transposes is None or dtype in self.transposes


@lru_cache(maxsize=256)
def _local_copy(pipe: str, rate: float, start: float) -> Path:
    """Return one shared object for equal arguments, since the model tells paths apart by identity."""
    return Path(pipe, rate, start)


class CubeType(Section, frozen=True):
    granule: tuple[Count, Count, Count]  # m, k, n
    macs: Rate
    accumulator: str


class ScaledType(CubeType, frozen=True):
    group: Count  # the elements along k that share one scale in e8m0


class Cube(Section, frozen=True):
    cores: Count
    pipe: str
    levels: tuple[str, str]
    staging: str
    left: str
    right: str
    accumulator: str
    start: Cycles
    max_tile: Count
    reference_tile: tuple[Count, Count]
    types: dict[str, CubeType]
    bias: str | None = None  # the bias table, which holds one buffer at a time. Only tile graphs use it
    vector_cores: Annotated[int, Meta(ge=0, le=2)] = 0  # beside each cube core. 0: the two units share one core
    cross_events: Count = 11  # event ids for signals from one of these cores to another
    scaled: dict[str, ScaledType] = {}  # the types of operands that it scales itself (MX)

    def rule(self, dtype: str, group: int = 0) -> CubeType | None:
        """Return how it multiplies operands of a type, which have a scale for each `group` if that is given."""
        if not group:
            return self.types.get(dtype)
        return scaled if (scaled := self.scaled.get(dtype)) and scaled.group == group else None


class Cache(Section, frozen=True):
    """The cache in front of DDR, which all cores share."""

    bytes: Count
    share: Annotated[float, Meta(ge=0, le=1)] = 1  # of it, that holds a kernel's working set
    bus: str | None = None  # that carries rings, which never leave the cache


class Scalar(Section, frozen=True):
    """The unit that takes, element by element, what the vector unit cannot."""

    cycles: Cycles  # for an element
    types: tuple[str, ...]


class Vector(Section, frozen=True):
    cores: Count
    pipe: str
    memory: str
    cycles: dict[str, tuple[Cycles, Cycles]]  # per repeat, for types of up to 16 bits and for wider ones
    repeat_bytes: Count | None = None  # None: the unit works element by element and needs no temporaries
    start: Cycles = 0
    starts: dict[str, tuple[Cycles, Cycles]] = {}  # by operator, in place of `start`, for the widths of `cycles`
    issue: Rate = 1  # instructions in progress at once, by which `cycles` are divided
    scratch: dict[str, Count] = {}
    types: dict[str, tuple[str, ...]] | None = None  # by operator. None: every operator takes every type
    scalar: Scalar | None = None
    reserved: dict[str, tuple[Offset, Offset]] = {}  # by operator, a range of the memory that it overwrites

    def per_element(self, op: str, bits: int, binary: bool = False) -> Fraction:
        """The cycles of an operator for one element of so many bits."""
        cycles = self.cycles.get(op, self.cycles["binary" if binary else "unary"])[bits > 16]
        return _per_element(cycles, self.issue, bits, self.repeat_bytes)

    def start_of(self, op: str, bits: int) -> Fraction:
        return exact(self.starts[op][bits > 16] if op in self.starts else self.start)


class Target(Section, frozen=True):
    name: str
    clock_mhz: Rate
    memory: dict[str, Memory]
    path: dict[str, Path]
    vector: Vector
    description: str = ""
    cube: Cube | None = None
    bus_gbps: dict[str, Rate] = {}
    overlap_loss: Cycles = 0
    tail_loss: Cycles = 0
    barrier: Cycles = 0
    join: Cycles | None = None  # the wait between the parts of a reduction and what clears or joins them
    core_start: Cycles = 0
    cache: Cache | None = None
    atomics: dict[str, tuple[str, ...]] | None = None  # by reduction, the types that a store can combine. None: all
    soc_version: str = ""  # the chip's name to Huawei's compiler
    events: Count = 4  # event ids for signals from one pipe of a core to another

    @property
    def tiled_memory(self) -> dict[str, Memory]:
        """The memories that plans put tiles in, which are all but the bias table."""
        return {name: memory for name, memory in self.memory.items() if not self.cube or name != self.cube.bias}

    @property
    def join_cycles(self) -> float:
        return self.barrier if self.join is None else self.join

    @property
    def cached_bytes(self) -> int:
        """The working set that stays in the cache."""
        return round(self.cache.bytes * self.cache.share) if self.cache else 0

    def reserving(self, operators: Collection[str]) -> Target:
        """Return the target with the ranges that these operators overwrite marked as reserved."""
        memory = self.memory[self.vector.memory]
        wanted = (bounds for op, bounds in self.vector.reserved.items() if op in operators)
        ranges = {(low, min(high, memory.bytes)) for low, high in wanted if low < memory.bytes} - set(memory.reserved)
        if not ranges:
            return self
        smaller = structs.replace(memory, reserved=(*memory.reserved, *sorted(ranges)))
        return structs.replace(self, memory=self.memory | {self.vector.memory: smaller})

    def transposing_any_type(self, sources: Collection[str]) -> Target:
        """The target as if the paths out of these memories had no limit on what they transpose."""
        freed = (key for key in self.path if key.partition("->")[0] in sources)
        paths = {key: structs.replace(self.path[key], transposes=None) for key in freed}
        return structs.replace(self, path=self.path | paths)

    def has_atomic(self, reduction: str, dtype: str) -> bool:
        return self.atomics is None or dtype in self.atomics.get(reduction, ())

    def between(self, source: str, destination: str) -> Path | None:
        """Return the path between two memories, if there is one.

        A copy within one memory needs no path: the vector unit makes it, or else the pipe that fills that memory.
        """
        path = self.path.get(f"{source}->{destination}")
        if path or source != destination:
            return path
        if source == self.vector.memory:
            cycles = max(self.vector.per_element("copy", 8), Fraction(1, _MOST))
            return _local_copy(self.vector.pipe, float(1 / cycles), self.vector.start)
        fill = self.path.get(f"{DDR}->{source}")
        return fill and _local_copy(fill.pipe, fill.rate, fill.start)

    def bus_rate(self, bus: str) -> Fraction:
        return _per_cycle(self.bus_gbps[bus], self.clock_mhz)

    def drain(self) -> tuple[str, ...]:
        """The memories that a cube result passes on its way out."""
        assert self.cube
        source = self.cube.accumulator
        return (source, DDR) if self.between(source, DDR) else (source, self.vector.memory, DDR)
