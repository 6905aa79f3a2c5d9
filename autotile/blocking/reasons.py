"""Says why blocks do not fit, and which forms in a kernel Huawei's compiler handles badly."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from autotile.backends.triton.configs import MOST_PROGRAMS
from autotile.blocking.body import Body, lengths
from autotile.blocking.boxes import at
from autotile.blocking.memory import Holding
from autotile.blocking.search import Form, Search
from autotile.frontends.triton.symbols import Point, atoms
from autotile.ir.dtypes import bool_, i8, u8
from autotile.report.tables import table

_SHOWN = 8  # tiles


def named(blocks: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in blocks.items())


def of_given_blocks(search: Search) -> Iterator[str]:
    """Yield what becomes of the author's blocks, if all are given."""
    blocks, form = search.meaning.launch.authors, search.form(search.meaning.traced)
    if len(blocks) < len(search.names):
        return
    point, start = at(form.trace, blocks, 0), f"The given {named(blocks)}"
    fitting = [multibuffer for multibuffer in form.settings if form.memories[multibuffer].use(point) <= 1]
    if (programs := form.programs(blocks)) > MOST_PROGRAMS:
        yield f"{start} would need {programs:,.0f} programs, and a grid has at most {MOST_PROGRAMS:,}."
    elif form.settings[-1] in fitting:
        option = search.priced(blocks, form.settings[-1])
        yield f"{start} should fit{f', and model {option.cycles:,} cycles' if option else ''}."
        return
    else:
        fate = "should fit only without double buffering" if fitting else "should overflow"
        first, *rest = overflow(form, blocks, bool(fitting))
        yield from (f"{start} {fate}: {first}", *rest)
    if nearest := search.nearest(blocks, form.settings[-1]) or search.nearest(blocks, False):
        yield f"The nearest that fit: {named(nearest.blocks | {'multibuffer': nearest.multibuffer})}."


def overflow(form: Form, blocks: Mapping[str, int], multibuffer: bool) -> list[str]:
    """Return a sentence on the fullest memory, and a table of what it holds then."""
    point, memories = at(form.trace, blocks, 0), form.memories[multibuffer]
    peaks, sizes = memories.peaks(point), {name: memory.bytes for name, memory in form.target.memory.items()}
    memory = max(peaks, key=lambda name: peaks[name] / sizes[name])
    tile, live = memories.at_peak(memory, point)
    rows = [_row(holding, point) for holding in live[:_SHOWN]]
    if rest := live[_SHOWN:]:
        rows.append([f"{len(rest)} more", "", "", "", round(sum(holding.bytes(point) for holding in rest))])
    where = f"line {tile.place.line}" + f" of {tile.place.file!r}" * (
        tile.place.file != form.trace.tiles[-1].place.file
    )
    sentence = f"{where} needs {round(peaks[memory]):,} B of {memory}, which has {sizes[memory]:,} B."
    return [sentence, *(f"  {line}" for line in table(["live there", "", ">line", ">copies", ">bytes"], rows)[1:])]


def _row(holding: Holding, point: Point) -> list[object]:
    tile, sides = holding.tile, ", ".join(str(point(side)) for side in holding.shape)
    operation = {"load": "a load", "store": "a store", "index": "an index"}.get(tile.op, tile.op.replace("_", " "))
    name = f"scratch for {tile.name or operation}" if holding.scratch else tile.name or operation
    kind = f"[{sides}]" if holding.scratch else f"{tile.dtype.settled()}[{sides}]"
    return [name, kind, str(tile.place.line), holding.copies, round(holding.bytes(point))]


def costly_forms(body: Body) -> Iterator[str]:
    """Yield a sentence for each."""
    for tile in (tile for tile in body.tiles if tile.access):
        assert tile.access
        walk, start = body.walks[tile.access], f"Line {tile.place.line}: "
        kinds = {atom.op for atom in atoms(tile.access.address) if any(atoms(arg, "lane") for arg in atom.args)}
        name, way = tile.access.tensor.name, "element by element" if walk.by_element else "row by row"
        if walk.computed and "data" not in kinds:
            cause = "split by // and %" if "floordiv" in kinds else "wrapped by %" if "mod" in kinds else "clamped"
            cure = "Give each dimension its own block" if "floordiv" in kinds else "Mask it instead"
            yield f"{start}an index of {name} is {cause}, so the compiler moves it {way}, through UB. {cure}."
        elif walk.by_element:
            yield f"{start}{name} is gathered {way} on the scalar unit. Gather whole rows if you can."
        elif walk.spaced and len(walk.strides) > 1:
            yield f"{start}no dimension of {name} has a stride of 1, so each element takes 32 B of UB and a burst."
    for tile in (tile for tile in body.tiles if tile.op == "cast" and tile.dtype in (i8, u8)):
        if len(lengths(tile)) > 1 and tile.operands[0].dtype != bool_:
            cure = 'Cast one row at a time, or with overflow_mode="saturate"'
            yield f"Line {tile.place.line}: a cast of several rows to 8 bits takes 400 B of UB a column. {cure}."
    for tile in (tile for tile in body.tiles if tile.op == "scan" and tile.axes[0] == len(tile.shape) - 1):
        yield f"Line {tile.place.line}: a scan along the last axis is priced as running on the scalar unit."
