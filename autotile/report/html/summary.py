"""The parts of a report that need only the Plan. The page and the notebook share them."""

from __future__ import annotations

from itertools import cycle

from autotile.ir.plan import Band, Plan
from autotile.report.html.markup import Html, bar, card, figure, folded, heading, join, row, size, table, tag
from autotile.report.html.style import BLUE, FILLS

_FEW = 8  # names. More are folded or counted


def tensor_colours(plan: Plan) -> dict[str, str]:
    """A tensor has one colour in every band."""
    names = (name for band in plan.bands_as_run for name in (*band.flows, *(buffer.tensor for buffer in band.buffers)))
    return dict(zip(dict.fromkeys(names), cycle(FILLS)))


def headline(plan: Plan, *more: Html, clock_mhz: float | None = None) -> Html:
    sizes = " ".join(f"{name}={value}" for name, value in plan.sizes.items())
    time = f"{plan.cycles / clock_mhz:,.1f} µs without the launch" if clock_mhz else "not measured"
    traffic = f"{plan.ddr_bytes:,} B" + f", {size(plan.workspace_bytes)} of workspace" * bool(plan.workspace_bytes)
    least = f"{plan.lower_bound:,} {'B' if plan.goal == 'traffic' else 'modelled cycles'}"
    proof = "proved, within the model" if plan.status == "optimal" else f"lower bound: {least}"
    status = (plan.status, proof) if plan.lower_bound else ("as given", "autotile verify checks it")
    figures = [
        figure("Modelled cycles", plan.cycles, time),
        figure("To and from DDR", "at most " * (not plan.ddr_exact) + size(plan.ddr_bytes), traffic),
        figure(f"Goal: {plan.goal}", *status),
    ]
    if peaks := [(peak / plan.capacity[name], name) for band in plan.bands_as_run for name, peak in band.peak.items()]:
        share, name = max(peaks)
        figures.append(figure("Fullest memory", f"{name} {share:.0%}", f"of {size(plan.capacity[name])}"))
    return join(heading(1, plan.kernel, f"on {plan.target}" + f" · {sizes}" * bool(sizes)), row(*figures, *more))


def band_heading(title: str, band: Band, anchor: str = "") -> Html:
    inside = f", for each {', '.join(band.outer)}" * bool(band.outer)
    about = f"{_statements(band)}{inside} · {band.cycles:,} modelled cycles"
    return heading(2, title, about, anchor)


def overview(plan: Plan, linked: bool) -> Html:
    """Where the time goes, if there are several bands."""
    if len(plan.bands_as_run) < 2:
        return Html()
    rows = (
        [
            tag("a", title, href=f"#band{index}") if linked else title,
            bar((band.cycles / max(plan.cycles, 1), BLUE)),
            band.cycles,
            "  ".join(f"{name}={','.join(map(str, band.tiles[name]))}" for name in band.order),
            _statements(band),
        ]
        for index, (title, band) in enumerate(zip(plan.titles(), plan.bands_as_run, strict=True))
    )
    headings = ["band", "share of the time", ">modelled cycles", "tiles", "statements"]
    return row(card("Bands", table(headings, rows, "at-loads"), about="they run in order, and exchange data in DDR"))


def flows(band: Band, colours: dict[str, str]) -> Html:
    """Tensors that go the same way share a line, if there are many."""
    lines: dict[object, list[str]] = {}
    for name, flow in band.flows.items():
        lines.setdefault(tuple(flow) if len(band.flows) > _FEW else name, []).append(name)

    def tensors(names: list[str]) -> Html:
        chips = [join(tag("bdi", n, kind="at-chip", style=f"background:{colours[n]}"), " ") for n in names]
        rest = chips[_FEW:]
        return join(*chips[:_FEW], folded(f"{len(rest):,} more", *rest) if rest else "")

    def way(memories: list[str]) -> Html:
        chips = (join(" → " * bool(n), tag("bdi", own, kind="at-chip")) for n, own in enumerate(memories))
        return tag("span", *chips, style="white-space:nowrap")

    rows = ([tensors(names), way(band.flows[names[0]])] for names in lines.values())
    return card("Flows", table(["tensor", "memories, in order"], rows))


def _statements(band: Band) -> str:
    names = band.statements
    return " ".join(names) if len(names) <= _FEW else f"{' '.join(names[:6])} and {len(names) - 6:,} more"
