"""The page of a schedule. Its size does not grow with the graph: a large one gets pictures and a close-up."""

from __future__ import annotations

from autotile.graph.schedule import Issued, Schedule
from autotile.report.html.boxes import MOST_SHAPES
from autotile.report.html.markup import Html, bar, card, figure, heading, legend, page, row, size, table, tag
from autotile.report.html.style import BLUE, FILLS, RED
from autotile.report.html.timeline import MOST_ROWS, SPILLS, Window, address_chart, busiest, pipe_chart, shown

_CLOSE_UP = 200  # operations


def schedule_page(schedule: Schedule) -> str:
    timed = shown(schedule)
    crowded = len(timed) > MOST_SHAPES
    hint = "a paler stretch is partly idle" if crowded else "point at an operation for its name and times"
    timeline, addresses = _charts("all", schedule, (0, max(schedule.cycles, 1)), hint)
    parts = [timeline, row(_pipes(schedule), _memories(schedule)), addresses]
    if crowded:
        start, end = _middle(timed)
        parts.append(heading(2, "Close-up", f"cycles {start:,} to {end:,}, halfway through the operations"))
        parts += _charts("close", schedule, (start, end), "point at an operation for its name and times")
    return page(
        f"{schedule.graph} on {schedule.target}",
        heading(1, schedule.graph, f"on {schedule.target} · {len(schedule.ops):,} operations"),
        _figures(schedule),
        *parts,
        tag("p", "Made by autotile. Cycles are modelled, not measured. For every operation, open --trace in Perfetto."),
    )


def _middle(timed: list[Issued]) -> Window:
    first = (len(timed) - _CLOSE_UP) // 2
    start = timed[first].start
    return start, max(timed[first + _CLOSE_UP].start, start + 1)


def _figures(schedule: Schedule) -> Html:
    reached = {"cycles": schedule.cycles, "traffic": schedule.spill_bytes, "memory": schedule.peak_bytes}[schedule.goal]
    bound = schedule.lower_bound
    gap = f"at most {reached / bound - 1:.1%} above the best" if bound else "no better bound is known"
    unit = "modelled cycles" if schedule.goal == "cycles" else "B"
    spills = f"spills: {len(schedule.spills):,}, workspace: {size(schedule.workspace_bytes)}"
    return row(
        figure("Modelled cycles", schedule.cycles, "not measured"),
        figure("Lower bound", bound, unit),
        figure(f"Goal: {schedule.goal}", schedule.status, "it meets the bound" if reached == bound else gap),
        figure("Spill traffic", size(schedule.spill_bytes), spills),
        figure("Peak if nothing were spilled", size(schedule.peak_bytes), f"{schedule.peak_bytes:,} B"),
    )


def _charts(name: str, schedule: Schedule, window: Window, hint: str) -> tuple[Html, Html]:
    roles = {op.role for op in shown(schedule)}
    keys = legend({f"{role} of a spill": colour for role, colour in SPILLS.items() if role in roles})
    pipes = pipe_chart(f"{name}-pipes", schedule, window)
    timeline = row(card("Timeline", pipes, keys, about=hint))
    if not (chart := address_chart(f"{name}-addresses", schedule, window)):
        return timeline, Html()
    spilled = legend({"a buffer that is spilled at some time": FILLS[1]}, "Other colours only tell buffers apart.")
    return timeline, row(card("Addresses over time", chart, spilled if schedule.spills else ""))


def _pipes(schedule: Schedule) -> Html:
    most = max((use.busy for use in schedule.pipes), default=0)
    rows = []
    for use in busiest(schedule):
        name, top = f"{use.core} {use.pipe}", 0 < use.busy == most
        title = tag("span", name, " (busiest)", kind="at-binds") if top else name
        rows.append([title, bar((use.share, RED if top else BLUE)), use.busy, f"{use.share:.0%}"])
    about = f"the {MOST_ROWS} busiest of {len(schedule.pipes):,}" if len(schedule.pipes) > MOST_ROWS else ""
    loads = table(["pipe", "share of the time", ">cycles", ">busy"], rows, "at-loads")
    return card("Load per pipe", loads, about=about)


def _memories(schedule: Schedule) -> Html:
    rows = []
    for use in schedule.memories:
        filled = bar((use.mean_share, BLUE), (use.peak_share - use.mean_share, FILLS[0]))
        shares = f"{use.mean_share:.0%}", f"{use.peak_share:.0%}"
        rows.append([f"{use.core} {use.memory}", filled, *shares, size(use.capacity)])
    return card("Memories", table(["memory", "mean and peak", ">mean", ">peak", ">capacity"], rows, "at-loads"))
