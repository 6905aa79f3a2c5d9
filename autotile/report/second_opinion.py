"""What the user's pins cost: the plan without them all, and without each one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import structs

from autotile.errors import Error
from autotile.ir.pins import EVERY_BUFFER, NONE, Pins
from autotile.ir.space import Space
from autotile.options.table import OPTIONS
from autotile.search.planner import Planning, plan_kernel
from autotile.search.solvers import Solver


class Opinion(NamedTuple):
    optimum: Planning
    changes: list[tuple[str, Planning]]  # a pin as the command line has it, and the plan without it


def second_opinion(planned: Planning, space: Space, solver: Solver) -> Opinion | None:
    """Return None if nothing is pinned. The kernel's needs are no choice, so they stay."""

    def without(looser: Pins) -> Planning | None:
        try:
            return plan_kernel(
                planned.source, planned.target, structs.replace(space, pins=looser), solver, 1, planned.goal
            )
        except Error:  # the other pins may name a band or a buffer that only this one brings about
            return None

    pins, free = space.pins, Pins(cut=space.pins.cut if space.needs.queues else None)
    if pins == free or not (optimum := without(free)):
        return None
    changes = ((text, optimum if looser == free else without(looser)) for text, looser in _each_freed(pins, free))
    return Opinion(optimum, [(text, found) for text, found in changes if found])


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
