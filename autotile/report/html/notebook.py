"""A plan as Jupyter shows it: tables and bars, from the Plan alone."""

from __future__ import annotations

from autotile.ir.plan import Band, Plan
from autotile.report.html.markup import Html, bar, card, folded, fragment, join, row, size, table, tag
from autotile.report.html.style import BLUE
from autotile.report.html.summary import band_heading, flows, headline, overview, tensor_colours

_OPEN = 3  # with more bands than this, each starts folded


def plan_html(plan: Plan) -> str:
    colours = tensor_colours(plan)
    titles = plan.titles()
    bands = [
        join(band_heading(t, plan, band), _band(plan, band, colours))
        for t, band in zip(titles, plan.bands_as_run, strict=True)
    ]
    if len(bands) > _OPEN:
        bands = list(map(folded, titles, bands))
    return str(fragment(headline(plan), overview(plan, linked=False), *bands))


def _band(plan: Plan, band: Band, colours: dict[str, str]) -> Html:
    tiles = table(
        ["loop", ">extent", *(f">{level} tile" for level in band.levels), ">core parts"],
        ([name, band.extents[name], *band.tiles[name], band.split.get(name, 1)] for name in band.order),
    )
    cores = tag("p", f"Cores: {band.cores}. Jobs a core: up to {band.tiles_per_core:,}.")
    memories = table(
        ["memory", "full", ">peak", ">capacity"],
        (
            [n, bar((peak / plan.capacity[n], BLUE)), size(peak), size(plan.capacity[n])]
            for n, peak in band.peak.items()
        ),
        "at-loads",
    )
    buffers = table(
        ["buffer", "shape", ">bytes", ">copies", ">offset", ">alloc", ">erase"],
        ([b.name, f"{b.dtype}{b.shape}", b.bytes, b.copies, b.offset, b.alloc, b.erase] for b in band.buffers),
    )
    cards = row(card("Tiles", tiles, cores), flows(band, colours), card("Memories", memories))
    return join(cards, folded("Buffers", row(card("Buffers", buffers))))
