"""How far the pins are from the optimum, for a person."""

from __future__ import annotations

from autotile.ir.plan import Band, Plan
from autotile.report.explain import table
from autotile.report.second_opinion import Opinion
from autotile.search.plans import best_plans


def verdict(plan: Plan, opinion: Opinion) -> list[str]:
    unit = "modelled cycles" if plan.goal == "cycles" else "B of traffic"

    def figure(own: Plan) -> int:
        return own.cycles if plan.goal == "cycles" else own.ddr_bytes

    best = best_plans(opinion.optimum, 1)[0]
    if figure(best) >= figure(plan):
        return ["", f"The pins cost nothing: without them the best plan takes {figure(best):,} {unit}."]
    lines = ["", f"The pins cost {figure(plan) / (figure(best) or 1):.2f}x the optimum of {figure(best):,} {unit}."]
    lines.append(f"  The optimum has {_differences(plan, best)}.")
    changes = sorted(((text, best_plans(own, 1)[0]) for text, own in opinion.changes), key=lambda own: figure(own[1]))
    gains = [(text, own) for text, own in changes if figure(own) < figure(plan)]
    if not gains:
        return [*lines, "  No one change gains: several pins must change together."]
    lines.append(f"  The one change that gains most is to free {gains[0][0]}.")
    rows = (
        [text, figure(own), f"{1 - figure(own) / figure(plan):.1%}", _differences(plan, own)] for text, own in gains
    )
    return lines + [f"  {line}".rstrip() for line in table(["without", f">{unit}", ">gain", "then"], rows)]


def _decisions(band: Band) -> dict[str, str]:
    found = {loop: f"{loop}={','.join(map(str, tiles))}" for loop, tiles in band.tiles.items()}
    found |= {"--order": f"order {','.join(band.order)}", "--cores": f"{band.cores} cores"}
    for own in band.buffers:
        found[f"{own.name} copies"] = f"{own.name} x{own.copies}" * (own.copies > 1) or f"one {own.name}"
        found[f"{own.name} hoist"] = f"{own.name} hoisted by {own.hoist}"
    return found


def _differences(plan: Plan, other: Plan) -> str:
    ours, theirs = plan.numbered_bands, other.numbered_bands
    if [band.statements for band in ours] != [band.statements for band in theirs]:
        return "the bands " + " | ".join(" ".join(band.statements) for band in theirs)
    found = []
    for index, (old, new) in enumerate(zip(map(_decisions, ours), map(_decisions, theirs), strict=True)):
        changed = [text for key, text in new.items() if old.get(key, text) != text]
        found += [f"band {index}: " * (len(ours) > 1) + ", ".join(changed)] * bool(changed)
    return "; ".join(found) or "another layout or split"
