"""A tiling function as its caller sees it."""

from __future__ import annotations

from collections import abc
from functools import cached_property
from typing import Any

from msgspec import structs

from autotile.dynamic.band import CYCLE, SymbolicBand
from autotile.dynamic.c import CSource
from autotile.dynamic.python import python_source
from autotile.dynamic.training import Tables
from autotile.errors import Infeasible, InputError, unknown
from autotile.ir import plan as plans
from autotile.ir.kernel import Kernel
from autotile.ir.mapping import BandMapping, Mapping
from autotile.program.build import build
from autotile.program.program import Program
from autotile.search.placing import place
from autotile.search.planner import Planning
from autotile.search.plans import best_plans

_READ_OTHERWISE = "at these sizes the planner reads the kernel in another way, so no plan expresses the answer"


class TilingFunction:
    """Call it with the sizes, and optionally `cores` and `ub_bytes`. It runs the very text that `tiling-py` emits.

    Attributes:
        ranges: the values that each size may take.
        key_count: how many variants of the kernel it chooses among.
        least_ub_bytes: with so many bytes of UB, every size is proved to have a tiling.
        notes: sentences on what would make the kernel faster.
    """

    def __init__(self, tables: Tables, notes: abc.Sequence[str] = ()) -> None:
        self.notes = list(notes)
        self._tables, self.title = tables, tables.launch.title
        self.ranges, self.least_ub_bytes = dict(tables.launch.ranges.ranges), tables.least_ub_bytes
        self.key_count = len(tables.keys)
        self.python_source = python_source(tables)
        self._module: dict[str, Any] = {"__name__": __name__}
        exec(compile(self.python_source, "<tiling function>", "exec"), self._module)

    def __repr__(self) -> str:
        return f"<tiling function of {self.title}>"

    def __call__(self, /, *, cores: int | None = None, ub_bytes: int | None = None, **sizes: int) -> Any:
        return self._run("_tiling", cores, ub_bytes, sizes)

    def _run(self, name: str, cores: int | None, ub_bytes: int | None, sizes: dict[str, int]) -> Any:
        if (size := min(sizes.keys() ^ self.ranges.keys(), default=None)) is not None:
            raise unknown("size", size, self.ranges) if size in sizes else InputError(f"the size {size} is missing")
        module, tables = self._module, self._module["_TABLES"]
        try:
            return module[name](tables, module["_inputs"](tables, [sizes[n] for n in self.ranges], cores, ub_bytes))
        except ValueError as error:
            raise (Infeasible if isinstance(error, module["NoTiling"]) else InputError)(str(error)) from None

    def cycles(self, /, *, cores: int | None = None, ub_bytes: int | None = None, **sizes: int) -> int:
        """The modelled cycles of the answer, as the search reckons them. It estimates a band that clears or joins."""
        if not self(cores=cores, ub_bytes=ub_bytes, **sizes).bands:
            return 0
        key, states = self._run("_search", cores, ub_bytes, sizes)
        prices = (self._module[f"_price{number}"] for number in self._tables.keys[key])
        return sum(-(-price(x) // CYCLE) for price, x in zip(prices, states, strict=True))

    def plan(self, /, *, cores: int | None = None, ub_bytes: int | None = None, **sizes: int) -> plans.Plan:
        """The answer as a plan, for `verify --plan`, `run` and `explain`."""
        return self.planned(cores=cores, ub_bytes=ub_bytes, **sizes)[1]

    def kernel(self, sizes: abc.Mapping[str, int]) -> Kernel:
        """The source at these sizes, in the types that serve all the ranges."""
        return self._tables.launch.ranges.read({name: int(size) for name, size in sizes.items()})

    def planned(
        self, /, *, cores: int | None = None, ub_bytes: int | None = None, **sizes: int
    ) -> tuple[Planning, plans.Plan]:
        launch, answer = self._tables.launch, self(cores=cores, ub_bytes=ub_bytes, **sizes)
        if not answer.bands:
            raise InputError("at these sizes nothing runs, so there is no plan")
        kernel, most = self.kernel(sizes), min(cores or launch.cores.high, launch.cores.high)
        bands = [self._tables.recipes[number].band for number in self._tables.keys[answer.key]]
        mappings = tuple(_filled_in(band, given, most) for band, given in zip(bands, answer.bands, strict=True))
        addresses = {
            frozenset(given.statements): {buffer.name: plans.Buffer(**buffer) for buffer in given.buffers}
            for given in answer.bands
        }
        try:
            mapping = Mapping(rewrites=bands[0].reading.rewrites, bands=mappings)
            planning = place(build(kernel, launch.target, mapping), "cycles", addresses)
        except InputError:
            raise InputError(_READ_OTHERWISE) from None
        plan, programs = best_plans(planning, 1)[0], (band.model.program for band in planning.bands)
        if list(map(_outline, programs)) != [_outline(band.program) for band in bands]:
            raise InputError(_READ_OTHERWISE)
        for given, band in zip(answer.bands, plan.numbered_bands, strict=True):
            room = {buffer.name: buffer.bytes for buffer in given.buffers}
            if band.extents != given.extents or any(buffer.bytes > room[buffer.name] for buffer in band.buffers):
                raise InputError(_READ_OTHERWISE)
        return planning, plan

    @cached_property
    def keys(self) -> list[dict[str, Any]]:
        """The symbolic plan of each key, with SymPy expressions. docs/guides/run-time-shapes.md has the fields."""
        from autotile.dynamic.symbolic_plan import symbolic_keys

        return symbolic_keys(self._tables)

    def to_json(self) -> str:
        """Return `keys` as JSON, with each expression as text."""
        from autotile.dynamic.report import plans_json

        return plans_json(self._tables, self.notes)

    def explain(self) -> str:
        """Return `keys` as text for a person."""
        from autotile.dynamic.report import explanation

        return explanation(self._tables, self.notes)

    @cached_property
    def c_header(self) -> str:
        return CSource(self._tables).header()

    def c_source(self, header: str | None = None) -> str:
        """Return the C file. It includes `header` if that is given, and otherwise holds the text of `c_header`."""
        return CSource(self._tables).source(header)


def _outline(program: Program) -> object:
    """An answer's lifetimes count these steps, and its tiles are whole granules along these loops."""
    alone = (k for k, merged in zip(program.matrix or (), (*program.layout.merged, False), strict=False) if not merged)
    return [step.pipe for step in program.steps], program.band.named(alone)


def _filled_in(band: SymbolicBand, answer: Any, cores: int) -> BandMapping:
    """Return the band's mapping with the numbers of an answer."""
    mapping = band.form.mapping
    always = {loop.name for loop in band.loops if loop.kind == "parallel" or not band.plain_when_whole}
    # At a fixed size, a loop of one iteration is no dimension of any buffer.
    row = tuple(name for name in mapping.layout.dense_row if answer.extents[name] > 1)
    cube, skips = bool(band.program.matrix), bool(band.program.strip)
    return structs.replace(
        mapping,
        layout=structs.replace(mapping.layout, cube=cube, skips=skips, dense_row=row if len(row) > 1 else ()),
        tiles={name: tuple(tiles) for name, tiles in answer.tiles.items()},
        parts={name: answer.split.get(name, 1) for name in mapping.parts if name in always or name in answer.split},
        copies={buffer.name: buffer.copies for buffer in answer.buffers},
        cores=cores,
    )
