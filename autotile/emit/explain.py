"""A plan for a person: tiles, flows, the timetable, and what binds."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from autotile.ir.plan import Band, Plan
from autotile.polyhedral import notation
from autotile.polyhedral.contraction import looks_like_product
from autotile.solve.algebra import Values
from autotile.solve.planner import Planning
from autotile.solve.pool import Solution


def explanation(planning: Planning, plan: Plan, with_isl: bool) -> str:
    sizes = " ".join(f"{name}={size}" for name, size in plan.sizes.items())
    proof = "optimal" if plan.status == "optimal" else f"feasible, and none takes fewer than {plan.lower_bound:,}"
    proof = proof if plan.lower_bound else "as given; `autotile verify` checks it"
    microseconds = plan.cycles / planning.target.clock_mhz
    lines = [
        f"{plan.kernel} on {plan.target}{f', {sizes}' if sizes else ''}",
        f"{plan.cycles:,} modelled cycles ({microseconds:,.1f} us without the launch): {proof}",
        f"{'' if plan.ddr_exact else 'At most '}{plan.ddr_bytes:,} B to and from DDR"
        + (f", {plan.workspace_bytes:,} B of workspace" if plan.workspace_bytes else ""),
    ]
    for index, (solved, band) in enumerate(zip(planning.bands, plan.bands, strict=True)):
        inside = f", for each {', '.join(band.outer)}" if band.outer else ""
        lines += ["", f"Band {index}: {' '.join(band.statements)}{inside}"]
        lines += [f"  {line}".rstrip() for line in _band(solved.solutions[0], band, plan)]
    if with_isl:
        lines += _isl(planning, plan)
    return "\n".join(lines)


def _band(solution: Solution, band: Band, plan: Plan) -> Iterator[str]:
    model, program = solution.model, solution.model.program
    unit = "cube" if program.matrix else "vector"
    yield f"Cores: {band.cores} of {program.cores} ({unit}). Tiles a core: up to {band.tiles_per_core:,}."
    if model.target.cube and not program.matrix:
        for name in (m.statement.name for m in program.band.members if looks_like_product(m.statement)):
            yield (
                f"{name} is a sum of products that the cube cannot take. It needs two plain operands of one type "
                f"({', '.join(model.target.cube.types)}), rectangular bounds, and m, n and k loops of unit stride."
            )
    if band.outer:
        yield f"A dependence cycle runs through {', '.join(band.outer)}. A scratch array belongs inside its loop."
    loops = {loop.name: loop for loop in model.loops}
    yield from table(
        ["loop", "kind", ">extent", *(f">{level} tile" for level in band.levels), ">core parts"],
        ([n, loops[n].kind, loops[n].extent, *band.tiles[n], band.split.get(n, 1)] for n in band.order),
    )
    yield from (f"{loop.name} stays whole because {loop.whole}." for loop in model.loops if loop.whole)
    yield from table(["tensor", "flow"], ([tensor, " -> ".join(flow)] for tensor, flow in band.flows.items()))
    yield from table(
        ["buffer", "shape", ">bytes", ">copies", ">offset"],
        ([b.name, f"{b.dtype}{b.shape}", b.bytes, b.copies, b.offset] for b in band.buffers),
    )
    events: dict[int, list[str]] = defaultdict(list)
    for step, kind, name in band.timetable.events:
        events[step].append(f"{kind} {name}")
    steps = [(step.pipe, step.label) for step in program.steps] + [("", "")]
    yield from table(
        [">step", "timetable", "pipe", "does"],
        ([number, "\n".join(events[number]), pipe, label] for number, (pipe, label) in enumerate(steps)),
    )
    yield from table(
        ["memory", ">peak", ">capacity", ">full"],
        ([name, peak, plan.capacity[name], f"{peak / plan.capacity[name]:.0%}"] for name, peak in band.peak.items()),
    )
    *lanes, common = model.lane_cycles(solution.point)
    values = Values(model.terms, solution.point)
    ranked = sorted(zip(model.cost.lanes, lanes, strict=True), key=lambda item: (-item[1], item[0].name))
    ranked = [(lane, cycles) for lane, cycles in ranked if any(when.scaled(values) for when in lane.conditions)]
    rows = [[lane.name, round(cycles * model.runs), "binds" * (cycles == max(lanes))] for lane, cycles in ranked]
    rows.append([f"+ {model.cost.common.name}", round(common * model.runs), ""])
    rows += [["+ waiting for all cores", round(model.barrier), ""]] if model.barrier else []
    yield from table(["resource", ">cycles", ""], [*rows, ["= band", band.cycles, ""]])


def _isl(planning: Planning, plan: Plan) -> Iterator[str]:
    analysis = planning.analysis
    sections: dict[str, Iterable[str]] = {
        "Domains": notation.domains(analysis),
        "Accesses: reads": notation.accesses(analysis, writes=False),
        "Accesses: writes": notation.accesses(analysis, writes=True),
        "Dependences": (f"{kind} on {tensor}: {pairs}" for kind, tensor, pairs in notation.dependences(analysis)),
        "Schedule": (f"band {index}: {band.schedule}" for index, band in enumerate(plan.bands)),
    }
    for title, entries in sections.items():
        yield from ("", title, *([f"  {entry}" for entry in entries] or ["  none"]))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """A blank line, then aligned columns. A heading that starts with > is set flush right."""
    from rich.console import Console
    from rich.table import Table

    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        grid.add_column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left")
    for row in rows:
        grid.add_row(*(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row))
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, markup=False, emoji=False, force_jupyter=False).print(grid)
    return ["", *(line.rstrip() for line in text.getvalue().splitlines())] if grid.rows else []
