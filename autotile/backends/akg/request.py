"""The planner, held to what a `dim` string can say."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from msgspec import Struct, structs

from autotile.ir.kernel import Kernel, Promises
from autotile.ir.pins import EVERY_BUFFER, Pins
from autotile.ir.plan import Plan
from autotile.model.model import Goal
from autotile.search.planner import Planning, plan_kernel
from autotile.search.plans import best_plans
from autotile.search.solvers import Solver
from autotile.search.stagings import analyse
from autotile.targets.schema import Memory, Target


class Request(Struct, frozen=True):
    target: Target
    pins: Pins = Pins()
    solver: Solver = "auto"
    goal: Goal = "cycles"

    @property
    def memory(self) -> Memory:
        return self.target.memory[self.target.vector.memory]

    @property
    def capacity(self) -> int:
        return sum(map(len, self.memory.free))

    def planning(self, kernel: Kernel, count: int = 1) -> Planning:
        """AKG has no mixed bands, keeps a scatter in order, and builds no band to transpose an operand."""
        kernel = structs.replace(kernel, promises=Promises(finite=kernel.promises.finite))
        pins = structs.replace(self.pins, mixed=False)
        target = self.target.transposing_any_type([self.target.cube.staging] if self.target.cube else [])
        return plan_kernel(kernel, target, pins, self.solver, count, self.goal, analyse(kernel, target))

    def plans(self, kernel: Kernel, count: int = 1) -> list[Plan]:
        return best_plans(self.planning(kernel, count), count)

    def pinning(self, **pins: Any) -> Request:
        return structs.replace(self, pins=structs.replace(self.pins, **pins))

    def plain(self) -> Request:
        """With no hoisting, split reduction, bypass, dense rows or cut but those that the user pinned."""
        pins = self.pins
        return self.pinning(
            hoist={EVERY_BUFFER: 0} | pins.hoist,
            split_reductions=False,
            bypass=pins.bypass or (),
            dense=bool(pins.dense),
            cut=pins.cut or (),
        )

    def ranked(self, tilings: Iterable[Tiling]) -> list[Tiling]:
        """Best first, with each set of attributes once."""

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
