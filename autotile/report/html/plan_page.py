"""The page of a plan: what `explain` says, with charts."""

from __future__ import annotations

from collections.abc import Sequence

from autotile.ir.plan import Band, Plan
from autotile.report import explain
from autotile.report.html.addresses import band_addresses
from autotile.report.html.costs import MOST_CURVES, cost_chart
from autotile.report.html.landscape import Landscape
from autotile.report.html.markup import Html, bar, card, figure, folded, legend, page, row, table, tag
from autotile.report.html.style import BLUE, BLUSH, FILLS, GREY, INK, RED, RULE
from autotile.report.html.summary import band_heading, flows, headline, overview, tensor_colours
from autotile.search.planner import Planning
from autotile.search.pool import Solution

_MOST_OTHERS = 3  # bars, besides those of the pipes and of what binds
MOST_CHARTED = 8  # bands. Charts are slow to draw, so cheaper bands than these have only their tables


def plan_page(planning: Planning, plan: Plan, verdict: Sequence[str] = ()) -> str:
    """`verdict` has the lines that say what the pins cost."""
    headings, found = explain.distances(planning, plan)
    bounds = list(found)
    _, roof, ratio, _ = bounds[0]
    roofline = [figure("Against the roofline", ratio, f"at least {roof}")] if ratio else []
    colours = tensor_colours(plan)
    bands = plan.bands_as_run
    charted = sorted(range(len(bands)), key=lambda n: -bands[n].cycles)[:MOST_CHARTED]
    return page(
        f"{plan.kernel} on {plan.target}",
        headline(plan, *roofline, clock_mhz=planning.target.clock_mhz),
        *[row(card("Under your pins", tag("pre", "\n".join(verdict).strip()), about="the figures above hold for them"))]
        * bool(verdict),
        *(tag("p", note) for note in plan.notes),
        overview(plan, linked=True),
        *(
            _band(planning, index, title, band, solution, colours, index in charted)
            for index, (title, band, solution) in enumerate(zip(plan.titles(), bands, planning.solutions, strict=True))
        ),
        tag("h2", "What no plan can beat"),
        row(card("Lower bounds", table(headings, bounds))),
        tag("p", "Made by autotile. Cycles are modelled, not measured."),
    )


def _band(
    planning: Planning, index: int, title: str, band: Band, solution: Solution, colours: dict[str, str], charted: bool
) -> Html:
    notes = (tag("p", note) for say in (explain.band_notes, explain.loop_notes) for note in say(solution, band))
    tiles = card("Tiles", table(*explain.loops(solution, band)), *notes, about="loops outermost first")
    parts = [
        band_heading(title, band, f"band{index}"),
        row(tiles, flows(band, colours), _loads(solution, band)),
    ]
    if charted:
        parts.append(_costs(f"cost{index}", Landscape(solution, band, planning.goal, solution.model.first)))
    else:
        parts.append(tag("p", f"Only the {MOST_CHARTED} bands that take longest have charts."))
    if charted and band.buffers:
        chart = band_addresses(f"addresses{index}", band, planning.target, colours)
        tensors = {buffer.tensor or "scratch": colours[buffer.tensor] for buffer in band.buffers}
        keys = legend(tensors) if len(tensors) <= len(FILLS) else ""  # beyond that, colours repeat
        parts.append(
            row(card("Addresses over time", chart, keys, about="of one core; point at a buffer for its range"))
        )
    tables: dict[str, explain.Grid] = {
        "Buffers": explain.buffers(solution, band),
        "Timetable": explain.timetable(solution, band),
        "Every resource": (["resource", ">cycles"], (own[:2] for own in explain.resources(solution)[0])),
        "One step up in each tile": explain.margins(solution, band, solution.model.first),
    }
    parts += [folded(title, row(card(title, own))) for title, grid in tables.items() if (own := table(*grid))]
    return tag("section", *parts)


def _loads(solution: Solution, band: Band) -> Html:
    """What is added starts where the busiest ends, so the bars show how the band's cycles come about."""
    busy, added = explain.resources(solution)
    whole, pipes = max(band.cycles, 1), solution.model.cost.pipes
    slack = [name for name, _, binds in busy if not binds and name not in pipes][_MOST_OTHERS:]
    rows: list[list[object]] = [
        [tag("span", name, " (binds)", kind="at-binds"), bar((cycles / whole, RED)), cycles]
        if binds
        else [name, bar((cycles / whole, BLUE if name in pipes else FILLS[0])), cycles]
        for name, cycles, binds in busy
        if name not in slack
    ]
    reached = max((cycles for _, cycles, _ in busy), default=0)
    for name, cycles in added:
        rows.append([f"+ {name}", bar((reached / whole, "none"), (cycles / whole, GREY)), cycles])
        reached += cycles
    loads = table(["resource", "share of the band's time", ">cycles"], rows, "at-loads")
    return card("Load per pipe", loads, about="with buses and turns in pale blue", broad=True)


def _costs(name: str, land: Landscape) -> Html:
    title = "Cost over tile sizes"
    if not land.loops:
        return row(card(title, tag("p", "No loop of this band has a choice of tiles.")))
    chart, keys = cost_chart(name, land), {"this plan": INK}
    if any(sample.full for sample in land.tried):
        keys |= {"the capacity wall": RED, "overflows a memory": BLUSH}
    if any(sample.refused and not sample.full for sample in land.tried):
        keys["breaks another rule of the target"] = RULE
    more = f"Only {MOST_CURVES} of its {len(land.loops)} loops are drawn." * (len(land.loops) > MOST_CURVES)
    return row(card(title, chart, legend(keys, more), about="with every other decision as in the plan"))
