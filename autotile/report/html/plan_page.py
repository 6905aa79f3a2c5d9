"""The page of a plan: what `explain` says, with charts."""

from __future__ import annotations

from collections.abc import Sequence

from autotile.ir.plan import Band, Plan
from autotile.report import explain
from autotile.report.html.addresses import band_addresses
from autotile.report.html.costs import MOST_CURVES, cost_chart
from autotile.report.html.landscape import Landscape
from autotile.report.html.markup import Html, bar, card, folded, legend, page, row, table, tag
from autotile.report.html.style import BLUE, BLUSH, FILLS, GREY, INK, RED, RULE, SAND
from autotile.report.html.summary import band_heading, flows, headline, overview, tensor_colours
from autotile.search.planner import Planning
from autotile.search.pool import Solution

_MOST_OTHERS = 3  # bars, besides those of the pipes and of what binds
MOST_CHARTED = 8  # bands. Charts are slow to draw, so cheaper bands than these have only their tables


def plan_page(planning: Planning, plan: Plan, verdict: Sequence[str] = ()) -> str:
    """`verdict` has the lines that say what the pins cost."""
    colours = tensor_colours(plan)
    bands = plan.bands_as_run
    charted = sorted(range(len(bands)), key=lambda n: -bands[n].cycles)[:MOST_CHARTED]
    cost_of_pins = tag("pre", "\n".join(verdict).strip())
    return page(
        f"{plan.kernel} on {plan.target}",
        headline(plan),
        row(card("Under your pins", cost_of_pins, about="the figures above hold for them")) if verdict else "",
        overview(plan, linked=True),
        *(_band(planning, plan, index, colours, index in charted) for index in range(len(bands))),
        tag("h2", "What no plan can beat"),
        row(card("Lower bounds", table(*explain.distances(planning, plan)))),
        tag("p", "Made by autotile. Cycles are modelled, not measured."),
    )


def _band(planning: Planning, plan: Plan, index: int, colours: dict[str, str], charted: bool) -> Html:
    band, solution = plan.bands_as_run[index], planning.solutions[index]
    notes = (tag("p", note) for say in (explain.band_notes, explain.loop_notes) for note in say(solution, band))
    tiles = card("Tiles", table(*explain.loops(solution, band)), *notes, about="loops outermost first")
    parts = [
        band_heading(plan.titles()[index], plan, band, f"band{index}"),
        row(tiles, flows(band, colours), _loads(solution, band)),
    ]
    if charted:
        parts.append(_costs(f"cost{index}", Landscape(solution, band, planning.goal)))
    else:
        parts.append(tag("p", f"Only the {MOST_CHARTED} bands that take longest have charts."))
    if charted and band.buffers:
        chart = band_addresses(f"addresses{index}", band, planning.target, colours)
        keys = {b.tensor if b.tensor in colours else "temporaries": colours.get(b.tensor, SAND) for b in band.buffers}
        key = legend(keys) if len(set(keys.values())) == len(keys) else ""  # or a colour would have two meanings
        parts.append(row(card("Addresses over time", chart, key, about="of one core; point at a buffer for its range")))
    tables: dict[str, explain.Grid] = {
        "Buffers": explain.buffers(solution, band),
        "Timetable": explain.timetable(solution, band),
        "Every resource": (["resource", ">cycles"], (use[:2] for use in explain.resources(solution)[0])),
        "One step up in each tile": explain.margins(solution, band),
    }
    parts += [folded(title, row(card(title, body))) for title, grid in tables.items() if (body := table(*grid))]
    return tag("section", *parts)


def _loads(solution: Solution, band: Band) -> Html:
    """What is added starts where the busiest ends, so the bars show how the band's cycles come about."""
    busy, added = explain.resources(solution)
    whole, pipes = max(band.cycles, 1), {step.pipe for step in solution.model.program.steps}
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
    more = f"Only {MOST_CURVES} of its {len(land.loops)} loops are drawn." if len(land.loops) > MOST_CURVES else ""
    return row(card(title, chart, legend(keys, more), about="with every other decision as in the plan"))
