"""What the user's pins cost: the plan without them all, and without each one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import structs

from autotile.errors import Error
from autotile.ir.pins import EVERY_BUFFER, NONE, Pins
from autotile.search.planner import Planning, plan_kernel
from autotile.search.solvers import Solver


class Opinion(NamedTuple):
    optimum: Planning
    changes: list[tuple[str, Planning]]  # a pin as the command line has it, and the plan without it


def second_opinion(planned: Planning, pins: Pins, solver: Solver) -> Opinion | None:
    """Scratch and queues are what the kernel needs, and no choice, so they stay."""

    def without(looser: Pins) -> Planning | None:
        try:
            return plan_kernel(planned.source, planned.target, looser, solver, 1, planned.goal)
        except Error:  # the other pins may name a band or a buffer that only this one brings about
            return None

    free = Pins(scratch=pins.scratch, queues=pins.queues, cut=pins.cut if pins.queues else None)
    if pins == free or not (optimum := without(free)):
        return None
    changes = ((text, optimum if looser == free else without(looser)) for text, looser in _each_freed(pins, free))
    return Opinion(optimum, [(text, found) for text, found in changes if found])


def _each_freed(pins: Pins, free: Pins) -> Iterator[tuple[str, Pins]]:
    for pin in pins.fix:
        others = tuple(own for own in pins.fix if own is not pin)
        yield f"--fix {pin.key}={','.join(map(str, pin.sizes))}", structs.replace(pins, fix=others)
    for name in ("copies", "hoist", "split"):
        for key, count in (counts := getattr(pins, name)).items():
            rest: Any = {own: value for own, value in counts.items() if own != key}
            yield f"--{name} {f'{key}=' * (key != EVERY_BUFFER)}{count}", structs.replace(pins, **{name: rest})
    texts = {
        "cores": f"--cores {pins.cores}",
        "split_reductions": f"--split {NONE}",
        "in_place": "--in-place off",
        "dense": f"--dense {'on' if pins.dense else 'off'}",
        "mixed": f"--mixed {'on' if pins.mixed else 'off'}",
        "reuse": "--no-reuse",
    }
    for name in ("order", "bypass", "cut", "divide", "transpose"):
        texts[name] = f"--{name} {','.join(getattr(pins, name) or [NONE])}"
    for name, text in texts.items():
        if getattr(pins, name) != (default := getattr(free, name)):
            yield text, structs.replace(pins, **{name: default})
