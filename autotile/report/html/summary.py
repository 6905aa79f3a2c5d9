"""Reports that need only the Plan: what a notebook shows, and the parts that the plan's page shares with it."""

from __future__ import annotations

from itertools import cycle

from autotile.ir.plan import Band, Plan
from autotile.report.band_names import FEW, lines_and_writes, listed, sizes_text
from autotile.report.html.markup import Html, bar, card, figure, folded, fragment, heading, join, row, size, table, tag
from autotile.report.html.style import BLUE, FILLS

_OPEN = 3  # with more bands than this, each starts folded


def tensor_colours(plan: Plan) -> dict[str, str]:
    """Return a colour for each tensor, the same in every band. Temporaries within a statement have none."""
    names = (name for band in plan.bands_as_run for name in band.flows)
    return dict(zip(dict.fromkeys(names), cycle(FILLS)))


def headline(plan: Plan) -> Html:
    """Return the title, the main figures and the notes. A plan file from an earlier release has no time or floor."""
    sizes = sizes_text(plan.sizes)
    time = "not measured" if plan.time_us is None else f"{plan.time_us:,.1f} µs with the launch"
    traffic = f"with {size(plan.workspace_bytes)} of workspace" if plan.workspace_bytes else f"{plan.ddr_bytes:,} B"
    least = f"{plan.lower_bound:,} {'B' if plan.goal == 'traffic' else 'modelled cycles'}"
    proof = "proved, within the model" if plan.status == "optimal" else f"lower bound: {least}"
    status = (plan.status, proof) if plan.lower_bound else ("as given", "autotile verify checks it")
    figures = [
        figure("Modelled cycles", plan.cycles, time),
        figure("To and from DDR", ("" if plan.ddr_exact else "at most ") + size(plan.ddr_bytes), traffic),
        figure(f"Goal: {plan.goal}", *status),
    ]
    if peaks := [(peak / plan.capacity[name], name) for band in plan.bands_as_run for name, peak in band.peak.items()]:
        share, name = max(peaks)
        figures.append(figure("Fullest memory", f"{name} {share:.0%}", f"of {size(plan.capacity[name])}"))
    if plan.floor:
        ratio = f"{plan.cycles / plan.floor:,.2f}x"
        figures.insert(1, figure("Against the floor", ratio, f"no plan beats {plan.floor:,} cycles"))
    notes = row(card("Notes", *(tag("p", note, kind="at-note") for note in plan.notes))) if plan.notes else ""
    about = f"on {plan.target} · {sizes}" if sizes else f"on {plan.target}"
    return join(heading(1, plan.kernel, about), row(*figures), notes)


def band_heading(title: str, plan: Plan, band: Band, anchor: str = "") -> Html:
    inside = f", for each {', '.join(band.outer)}" if band.outer else ""
    about = f"{listed(band.statements, ' ')}{inside} · {band.cycles:,} modelled cycles"
    return heading(2, f"{title}: {lines_and_writes(plan, band)}", about, anchor)


def overview(plan: Plan, linked: bool) -> Html:
    """Return the table of where the time goes, or nothing if there is one band."""
    if len(plan.bands_as_run) < 2:
        return Html()
    rows = (
        [
            tag("a", title, href=f"#band{index}") if linked else title,
            bar((band.cycles / max(plan.cycles, 1), BLUE)),
            band.cycles,
            "  ".join(f"{name}={','.join(map(str, band.tiles[name]))}" for name in band.order),
            lines_and_writes(plan, band),
        ]
        for index, (title, band) in enumerate(zip(plan.titles(), plan.bands_as_run, strict=True))
    )
    headings = ["band", "share of the time", ">modelled cycles", "tiles", "source"]
    return row(card("Bands", table(headings, rows, "at-loads"), about="they run in order, and exchange data in DDR"))


def flows(band: Band, colours: dict[str, str]) -> Html:
    """Tensors that go the same way share a line, if there are many."""
    lines: dict[object, list[str]] = {}
    for name, flow in band.flows.items():
        lines.setdefault(tuple(flow) if len(band.flows) > FEW else name, []).append(name)

    def tensors(names: list[str]) -> Html:
        chips = [join(tag("bdi", n, kind="at-chip", style=f"background:{colours[n]}"), " ") for n in names]
        rest = chips[FEW:]
        return join(*chips[:FEW], folded(f"{len(rest):,} more", *rest) if rest else "")

    def way(memories: list[str]) -> Html:
        chips = (join(" → " if n else "", tag("bdi", memory, kind="at-chip")) for n, memory in enumerate(memories))
        return tag("span", *chips, style="white-space:nowrap")

    rows = ([tensors(names), way(band.flows[names[0]])] for names in lines.values())
    return card("Flows", table(["tensor", "memories, in order"], rows))


def plan_html(plan: Plan) -> str:
    """Return the plan as Jupyter shows it: tables and bars."""
    colours, titles = tensor_colours(plan), plan.titles()
    pairs = zip(titles, plan.bands_as_run, strict=True)
    bands = [join(band_heading(title, plan, band), _band(plan, band, colours)) for title, band in pairs]
    if len(bands) > _OPEN:
        bands = list(map(folded, titles, bands))
    return str(fragment(headline(plan), overview(plan, linked=False), *bands))


def _band(plan: Plan, band: Band, colours: dict[str, str]) -> Html:
    tiles = table(
        ["loop", ">extent", *(f">{level} tile" for level in band.levels), ">core parts"],
        ([name, band.extents[name], *band.tiles[name], band.split.get(name, 1)] for name in band.order),
    )
    cores = tag("p", f"Cores: {band.cores}. Jobs a core: up to {band.tiles_per_core:,}.")
    peaks = ((name, peak, plan.capacity[name]) for name, peak in band.peak.items())
    filled = ([name, bar((peak / room, BLUE)), size(peak), size(room)] for name, peak, room in peaks)
    memories = table(["memory", "full", ">peak", ">capacity"], filled, "at-loads")
    buffers = table(
        ["buffer", "shape", ">bytes", ">copies", ">offset", ">alloc", ">erase"],
        ([b.name, f"{b.dtype}{b.shape}", b.bytes, b.copies, b.offset, b.alloc, b.erase] for b in band.buffers),
    )
    cards = row(card("Tiles", tiles, cores), flows(band, colours), card("Memories", memories))
    return join(cards, folded("Buffers", row(card("Buffers", buffers))))
