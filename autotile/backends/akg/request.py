"""The planner, held to what a `dim` string can say."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct, structs

from autotile.ir.kernel import Kernel
from autotile.ir.pins import Pins, TilePin
from autotile.ir.plan import Plan
from autotile.ir.space import PLAIN, Rules, Space
from autotile.model.model import Goal
from autotile.program.rewriting import STAGE_ALL
from autotile.report.diagnosis import explaining_failure
from autotile.search.planner import Planning, plan_kernel
from autotile.search.plans import best_plans
from autotile.search.solvers import Solver
from autotile.targets.schema import Memory, Target

# AKG has no mixed bands, keeps a scatter in order, and stages an operand only where that plainly gains.
_RULES = Rules(
    Pins(mixed=False),
    without_rewrites=(STAGE_ALL,),
    as_written=True,
    launches_bands=True,
    scatters_in_order=True,
)
_PLAIN_RULES = structs.replace(_RULES, defaults=structs.replace(PLAIN, cut=(), mixed=False))


def tile_pins(tiles: Mapping[str, Sequence[int]]) -> tuple[TilePin, ...]:
    return tuple(TilePin(loop, None, loop, None, tuple(sizes)) for loop, sizes in tiles.items())


class Request(Struct, frozen=True):
    target: Target
    space: Space = Space()  # the user's
    solver: Solver = "auto"
    goal: Goal = "cycles"
    rules: Rules = _RULES

    @property
    def pins(self) -> Pins:
        return self.space.pins

    @property
    def ruled(self) -> Space:
        return structs.replace(self.space, rules=self.rules)

    @property
    def memory(self) -> Memory:
        return self.target.memory[self.target.vector.memory]

    @property
    def capacity(self) -> int:
        return sum(map(len, self.memory.free))

    def planning(self, kernel: Kernel, count: int = 1) -> Planning:
        """Plan the kernel. AKG builds no band to transpose an operand, so the path from staging may transpose any."""
        target = self.target.transposing_any_type([self.target.cube.staging] if self.target.cube else [])
        with explaining_failure():
            return plan_kernel(kernel, target, self.ruled, self.solver, count, self.goal)

    def plans(self, kernel: Kernel, count: int = 1) -> list[Plan]:
        return best_plans(self.planning(kernel, count), count)

    def pinning(self, **pins: object) -> Request:
        return structs.replace(self, space=self.space.pinning(**pins))

    def plain(self) -> Request:
        """Return the request with no hoisting, split reduction, bypass, dense rows or cut but those that are pinned."""
        return structs.replace(self, rules=_PLAIN_RULES)

    def ranked(self, tilings: Iterable[Tiling]) -> list[Tiling]:
        """Return the tilings best first, with each set of attributes once."""

        def cost(tiling: Tiling) -> tuple[float, float]:
            if tiling.cycles is None:
                return math.inf, math.inf
            return sum(plan.ddr_bytes for plan in tiling.plans if plan) * (self.goal == "traffic"), tiling.cycles

        return sorted({str(tiling.attributes): tiling for tiling in tilings}.values(), key=cost)


class Tiling(Struct, frozen=True):
    """What to give AKG, and what that is meant to do."""

    attributes: dict[str, Any]  # for `akg.composite.build`
    bands: list[list[tuple[int, int]]]  # each loop of AKG's, as its extent and its outermost tile
    plans: list[Plan | None]  # that price it. None for a band of AKG's that the planner cannot run
    warnings: tuple[str, ...] = ()

    @property
    def cycles(self) -> int | None:
        return sum(plan.cycles for plan in self.plans if plan) if all(self.plans) else None
