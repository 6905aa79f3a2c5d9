"""What the user's pins cost: the plan without them all, and without each one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec import structs

from autotile.errors import Error
from autotile.ir.pins import EVERY_BUFFER, NONE, Pins
from autotile.ir.plan import Band, Plan
from autotile.ir.space import Space
from autotile.options.table import OPTIONS
from autotile.report.tables import table
from autotile.search.planner import Planning, plan_kernel
from autotile.search.plans import best_plans
from autotile.search.reuse import reusing
from autotile.search.solvers import Solver


@reusing()
def second_opinion(planning: Planning, plan: Plan, space: Space, solver: Solver) -> list[str]:
    """Return lines that say what the pins cost, or none if nothing is pinned. The kernel's needs are not pins."""

    def best_with(pins: Pins) -> Plan | None:
        try:
            looser = structs.replace(space, pins=pins)
            return best_plans(plan_kernel(planning.source, planning.target, looser, solver, 1, planning.goal), 1)[0]
        except Error:  # the other pins may name a band or a buffer that only this one brings about
            return None

    free = Pins(cut=space.pins.cut if space.needs.queues else None)
    if space.pins == free or not (best := best_with(free)):
        return []
    changes = ((text, best if rest == free else best_with(rest)) for text, rest in _each_freed(space.pins, free))
    return _verdict(plan, best, [(text, freed) for text, freed in changes if freed])


def _each_freed(pins: Pins, free: Pins) -> Iterator[tuple[str, Pins]]:
    """Yield each pin as the command line has it, with the other pins."""
    for field, value in structs.asdict(pins).items():
        if value == getattr(free, field):
            continue
        for text, rest in _entries(field, value):
            yield text, structs.replace(pins, **{field: getattr(free, field) if rest is None else rest})


def _entries(field: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the flags that give a field this value, each with what is left of the value without it, if anything."""
    if field == "split_reductions":
        yield f"{OPTIONS['split'].flag} {NONE}", None
        return
    flag = OPTIONS[field].flag
    if field == "fix":
        for pin in value:
            yield f"{flag} {pin.key}={','.join(map(str, pin.sizes))}", tuple(other for other in value if other != pin)
    elif isinstance(value, dict):
        for key, count in value.items():
            text = f"{flag} {count}" if key == EVERY_BUFFER else f"{flag} {key}={count}"
            yield text, {other: value[other] for other in value if other != key}
    elif isinstance(value, tuple):
        yield f"{flag} {','.join(value) or NONE}", None
    elif isinstance(value, bool):
        yield f"{flag}" if f"{flag}".startswith("--no-") else f"{flag} {'on' if value else 'off'}", None
    else:
        yield f"{flag} {value}", None


def _verdict(plan: Plan, best: Plan, changes: list[tuple[str, Plan]]) -> list[str]:
    """`changes` has each pin as the command line spells it, with the best plan without it."""
    unit = "modelled cycles" if plan.goal == "cycles" else "B of traffic"

    def figure(other: Plan) -> int:
        return other.cycles if plan.goal == "cycles" else other.ddr_bytes

    if figure(best) >= figure(plan):
        return ["", f"The pins cost nothing: without them the best plan takes {figure(best):,} {unit}."]
    lines = ["", f"The pins cost {figure(plan) / (figure(best) or 1):.2f}x the optimum of {figure(best):,} {unit}."]
    lines.append(f"  The optimum has {_differences(plan, best)}.")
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
