"""How far the pins are from the optimum, for a person."""

from __future__ import annotations

from autotile.ir.plan import Band, Plan
from autotile.report.explain import table
from autotile.report.second_opinion import Opinion
from autotile.search.plans import best_plans


def verdict(plan: Plan, opinion: Opinion) -> list[str]:
    unit = "modelled cycles" if plan.goal == "cycles" else "B of traffic"

    def figure(other: Plan) -> int:
        return other.cycles if plan.goal == "cycles" else other.ddr_bytes

    best = best_plans(opinion.optimum, 1)[0]
    if figure(best) >= figure(plan):
        return ["", f"The pins cost nothing: without them the best plan takes {figure(best):,} {unit}."]
    lines = ["", f"The pins cost {figure(plan) / (figure(best) or 1):.2f}x the optimum of {figure(best):,} {unit}."]
    lines.append(f"  The optimum has {_differences(plan, best)}.")
    changes = [(text, best_plans(freed, 1)[0]) for text, freed in opinion.changes]
    gains = sorted((change for change in changes if figure(change[1]) < figure(plan)), key=lambda gain: figure(gain[1]))
    if not gains:
        return [*lines, "  No one change gains: several pins must change together."]
    lines.append(f"  The one change that gains most is to free {gains[0][0]}.")
    rows = (
        [text, figure(new), f"{1 - figure(new) / figure(plan):.1%}", _differences(plan, new)] for text, new in gains
    )
    return lines + [f"  {line}".rstrip() for line in table(["without", f">{unit}", ">gain", "then"], rows)]


def _decisions(band: Band) -> dict[str, str]:
    found = {loop: f"{loop}={','.join(map(str, tiles))}" for loop, tiles in band.tiles.items()}
    found |= {"--order": f"order {','.join(band.order)}", "--cores": f"{band.cores} cores"}
    for buffer in band.buffers:
        name = buffer.name
        found[f"{name} copies"] = f"{name} x{buffer.copies}" if buffer.copies > 1 else f"one {name}"
        found[f"{name} hoist"] = f"{name} hoisted by {buffer.hoist}"
    return found


def _differences(plan: Plan, other: Plan) -> str:
    ours, theirs = plan.numbered_bands, other.numbered_bands
    if [band.statements for band in ours] != [band.statements for band in theirs]:
        return "the bands " + " | ".join(" ".join(band.statements) for band in theirs)
    found = []
    for index, (old, new) in enumerate(zip(map(_decisions, ours), map(_decisions, theirs), strict=True)):
        if changed := ", ".join(text for key, text in new.items() if old.get(key, text) != text):
            found.append(f"band {index}: {changed}" if len(ours) > 1 else changed)
    return "; ".join(found) or "another layout or split"
