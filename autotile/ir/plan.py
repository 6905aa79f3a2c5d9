"""The plan, and its JSON form. docs/reference/plan-format.md describes each field."""

from __future__ import annotations

import io
import json
import zlib
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from autotile.errors import InputError, Position
from autotile.files import parse_json, read_stream
from autotile.ir.mapping import Mapping
from autotile.ir.timetable import BufferUsageTimetable

FORMAT = 1
REVISION = 2  # of the model that lays out buffers. An older plan's buffers are worked out again


class Buffer(Struct, frozen=True, omit_defaults=True):
    name: str
    tensor: str
    memory: str
    dtype: str
    shape: list[int]
    bytes: int
    copies: int
    hoist: int
    alloc: int
    erase: int
    offset: int
    transposed: bool = False


class Band(Struct, frozen=True, omit_defaults=True):
    """Statements that are tiled together."""

    tiles: dict[str, list[int]]
    levels: list[str]
    extents: dict[str, int]
    order: list[str]
    cores: int
    split: dict[str, int]
    tiles_per_core: int
    statements: list[str]
    schedule: str
    outer: list[str]
    flows: dict[str, list[str]]
    buffers: list[Buffer]
    peak: dict[str, int]
    cycles: int
    lines: list[int] = []  # of its statements in the source, if that has lines
    independent: bool = False  # no barrier comes before it
    dense: list[str] = []
    merged: list[str] = []
    single: list[str] = []
    strip: list[str] = []  # two loops: each tile of the first runs only those tiles of the second that have work
    max_cores: int | None = None  # if a pin allowed fewer than the target has
    scratch: dict[str, str] = {}  # by memory, as the pin gave it
    ragged: list[str] = []  # loops whose `extents` are the most that they can have
    stages: list[str] = []  # of a mixed band, in their order
    rings: list[Buffer] = []  # each core's, in the workspace
    in_scratch: list[Buffer] = []  # buffers that lie within the scratch, and so are not in `buffers`
    role: Literal["clear", "join"] | None = None  # if it only serves a reduction that its neighbour splits
    clearing: list[Band] = []  # they run first, to start what its parts add to. Its `cycles` include theirs

    @property
    def on_chip(self) -> list[Buffer]:
        return [*self.buffers, *self.in_scratch]

    @property
    def timetable(self) -> BufferUsageTimetable:
        return BufferUsageTimetable((b.name, b.memory, b.bytes * b.copies, b.alloc, b.erase) for b in self.buffers)


Addresses = dict[frozenset[str], dict[str, Buffer]]  # by a band's statements: its buffers, by name


def addresses_of(bands: Iterable[Band]) -> Addresses:
    return {frozenset(band.statements): {buffer.name: buffer for buffer in band.on_chip} for band in bands}


def with_clearing_inside(bands_as_run: Iterable[Band]) -> list[Band]:
    """Return the bands with each clearing band inside the one it serves, so a split does not renumber them."""
    found: list[Band] = []
    clearing: list[Band] = []
    for band in bands_as_run:
        if band.role == "clear":
            clearing.append(band)
        else:
            cycles = band.cycles + sum(small.cycles for small in clearing)
            found.append(structs.replace(band, clearing=clearing, cycles=cycles))
            clearing = []
    return found


class Plan(Struct, frozen=True, omit_defaults=True):
    """Tiles, buffers and addresses for one kernel on one target. Cycles are modelled, not measured."""

    format: int
    kernel: str
    target: str
    sizes: dict[str, int]
    status: Literal["optimal", "feasible"]
    goal: str
    cycles: int
    lower_bound: int
    ddr_bytes: int
    ddr_exact: bool
    workspace_bytes: int
    capacity: dict[str, int]
    bands: list[Band]
    revision: int = 1
    time_us: float | None = None  # modelled, with the launch. A plan from an earlier release lacks this and `floor`
    floor: int | None = None  # cycles that no mapping can beat
    ring_bytes: int = 0  # those of `ddr_bytes` that pass through rings
    sample: dict[str, list[int]] = {}  # flat contents of the tensors in ragged bounds, if it was costed for some
    distinct: list[str] = []  # the tensors whose indices it needs to be distinct
    finite: list[str] = []  # and those that it needs to hold no inf or NaN
    notes: list[str] = []  # sentences for the user
    mapping: Mapping | None = None  # a plan from an earlier release has none
    checksums: dict[str, str] = {}  # of `mapping` and `bands` as they were written, to tell which was edited

    def to_json(self) -> str:
        """Return the plan as JSON, with a line for each field and for each buffer."""
        return _layout(msgspec.to_builtins(self), "")

    @property
    def numbered_bands(self) -> list[Band]:
        """The bands that pins refer to by number: all but those that only join."""
        return [band for band in self.bands if not band.role]

    @property
    def bands_as_run(self) -> list[Band]:
        """The bands in running order. A clearing band comes before the one it serves, and has its cycles apart."""
        found: list[Band] = []
        for band in self.bands:
            cycles = band.cycles - sum(small.cycles for small in band.clearing)
            found += [*band.clearing, structs.replace(band, clearing=[], cycles=cycles)]
        return found

    def titles(self) -> list[str]:
        """Return a title for each of `bands_as_run`. As in pins, those that only clear or join have no number."""
        titles, count = [], 0
        for band in self.bands_as_run:
            beside = {"clear": f"Clearing for band {count}", "join": f"Joining after band {count - 1}"}
            titles.append(beside[band.role] if band.role else f"Band {count}")
            count += not band.role
        return titles

    def _repr_html_(self) -> str:
        from autotile.report.html.summary import plan_html

        return plan_html(self)

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        try:
            text = text.removeprefix("\ufeff") if isinstance(text, str) else read_stream(io.BytesIO(text), "")
            fields = parse_json(text, "")
        except InputError as error:
            at = f"line {error.place.line}, column {error.place.column}: " if isinstance(error.place, Position) else ""
            raise InputError(f"not a plan: {at}{error.cause}") from None
        if isinstance(fields, dict) and fields.get("format", FORMAT) not in (FORMAT, str(FORMAT)):
            raise InputError(f"the plan has format {fields['format']!r:.40}; this release reads format {FORMAT}")
        try:
            return msgspec.convert(fields, Plan, strict=False)  # other tools write 64 as 64.0 or "64"
        except (ValueError, msgspec.ValidationError) as error:
            raise InputError(f"not a plan: {error}") from None


def checksums(plan: Plan) -> dict[str, str]:
    """Return the checksums of the plan as it now is. They do not depend on its JSON's layout, or on source lines."""
    parts = {"mapping": plan.mapping, "bands": [structs.replace(band, lines=[]) for band in plan.bands_as_run]}
    return {name: f"{zlib.crc32(msgspec.json.encode(part, order='deterministic')):08x}" for name, part in parts.items()}


def _layout(value: Any, indent: str) -> str:
    inner = indent + "  "
    if isinstance(value, dict) and ("bands" in value or "statements" in value):
        lines = [f'{inner}"{key}": {_layout(item, inner)}' for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list | tuple) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _layout(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value)
