"""The planner, held to what a `dim` string can say."""

from __future__ import annotations

from typing import Any

from msgspec import Struct, structs

from autotile.ir.kernel import Kernel
from autotile.ir.pins import EVERY_BUFFER, Pins
from autotile.ir.plan import Plan
from autotile.solve.planner import Planning, plan_kernel
from autotile.solve.plans import best_plans
from autotile.solve.search import Solver
from autotile.targets.schema import Memory, Target


class Request(Struct, frozen=True):
    target: Target
    pins: Pins = Pins()
    solver: Solver = "scip"

    @property
    def memory(self) -> Memory:
        return self.target.memory[self.target.vector.memory]

    @property
    def capacity(self) -> int:
        return sum(map(len, self.memory.free))

    def planning(self, kernel: Kernel, count: int = 1) -> Planning:
        return plan_kernel(kernel, self.target, self.pins, self.solver, count)

    def plans(self, kernel: Kernel, count: int = 1) -> list[Plan]:
        return best_plans(self.planning(kernel, count), count)

    def pinning(self, **pins: Any) -> Request:
        known = {name: pin for name, pin in pins.items() if name in Pins.__struct_fields__}
        return structs.replace(self, pins=structs.replace(self.pins, **known))

    def plain(self) -> Request:
        """With no hoisting, split reduction, bypass, dense rows or cut but those that the user pinned."""
        return self.pinning(hoist={EVERY_BUFFER: 0}, split_reductions=False, bypass=(), dense=False, cut=())


class Tiling(Struct, frozen=True):
    """What to give AKG, and what that is meant to do."""

    attributes: dict[str, Any]  # for `akg.composite.build`
    bands: list[list[tuple[int, int]]]  # each loop of AKG's, as its extent and its outermost tile
    cycles: int | None  # modelled. None where the model cannot run AKG's band
    warnings: tuple[str, ...] = ()
