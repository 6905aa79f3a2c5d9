"""What a call asks for, and the ways to answer it: with a plan, at a list of sizes, or over ranges."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from autotile import pipeline
from autotile.api.planning import check_stored, stored_plan
from autotile.errors import InputError
from autotile.frontends.sample import read_arrays, with_sample
from autotile.frontends.source import given_promises, load_kernel, promised, takes_ranges, with_macros
from autotile.ir.kernel import Kernel
from autotile.ir.pins import integer
from autotile.ir.plan import Plan
from autotile.ir.promises import check_room
from autotile.ir.space import Space
from autotile.options.keywords import checked, space_of
from autotile.options.table import OPTIONS, SearchOptions
from autotile.pipeline import Planned
from autotile.report.band_names import sizes_text
from autotile.report.notes import notes_for
from autotile.search.planner import Planning
from autotile.targets.reader import TargetSource, load_target
from autotile.targets.schema import Target

if TYPE_CHECKING:
    from autotile.dynamic.function import TilingFunction
    from autotile.dynamic.ranges import Ranges

_MAX_SIZES = 64


class Request:
    def __init__(self, kernel: object, target: TargetSource, options: Mapping[str, Any]) -> None:
        self.options = {name: option.default for name, option in OPTIONS.items()} | checked(options)
        self.goal, self.solver, self.space = self["goal"], self["solver"], space_of(**options)
        given = self["sizes"] or {}
        kernel = with_macros(kernel, {n: v for n, v in given.items() if isinstance(v, str)}, self["include"] or ())
        # As in a C compiler, a macro with no value is 1. As a size it is kept in the plan.
        self.sizes: dict[str, Any] = {
            n: 1 if v == "" else v for n, v in given.items() if not (v and isinstance(v, str))
        }
        self.source = promised(kernel, given_promises(self["distinct"], self["finite"]))
        self.given_target = target

    def __getitem__(self, keyword: str) -> Any:
        return self.options[keyword]

    @cached_property
    def target(self) -> Target:
        return load_target(self.given_target)

    @cached_property
    def arrays(self) -> dict[str, Any]:
        return read_arrays(self["inputs"])

    @property
    def has_range(self) -> bool:
        return any(isinstance(size, tuple | range) for size in self.sizes.values())

    @property
    def has_list(self) -> bool:
        return any(isinstance(size, list) for size in self.sizes.values())

    @property
    def fixed_sizes(self) -> dict[str, int]:
        """The sizes, where each must be one number."""
        if self.has_range:
            formats = "emit --format triton, tiling-c or tiling-py"
            takers = f"tiling_function(), the commands tile, explain and verify, or {formats}"
            raise InputError(f"a range is for a tiling function: {takers}; give one size here")
        if self.has_list:
            cause = "a list of sizes is for common_tiles(), and the commands sweep and tile"
            raise InputError(f"{cause}; give one size here, as NAME=N, or a range where the command takes one")
        return self.sizes

    def refuse(self, keywords: Iterable[str], cause: str) -> None:
        """Raise if one of these options is given. The message is its flag, then the cause."""
        if given := [name for name in keywords if self[name] != OPTIONS[name].default]:
            raise InputError(f"{OPTIONS[given[0]].flag} {cause}")

    def tell(self, notes: Iterable[str]) -> None:
        for note in dict.fromkeys(notes) if self["on_note"] else ():
            self["on_note"](note)

    def kernel(self) -> Kernel:
        return with_sample(load_kernel(self.source, self.fixed_sizes), self.arrays)

    def search(self, top: int = 1) -> Planned:
        """Return the planner's result, with up to `top` plans."""
        result = pipeline.plan(self.kernel(), self.target, self.space, self.goal, self.solver, top)
        self.tell(result.plans[0].notes)
        return result

    def result(self, check: bool = True) -> Planned:
        """Return the plan that was given, or else the best one. With `check`, a given one must keep the rules."""
        if self["plan"] is None:
            return self.search()
        if self.space != Space():
            raise InputError("--plan has made every decision, so it takes no pins")
        result = stored_plan(self.source, self.given_target, self.fixed_sizes, self["plan"], self.arrays)
        if check:
            check_stored(result.lowered())
        self.tell(result.plans[0].notes)
        return result

    def planned(self, check: bool = True) -> tuple[Planning, Plan]:
        result = self.result(check)
        return result.planning, result.plans[0]

    def kernels(self) -> list[Kernel]:
        """Return the kernel at each point of the crossed lists of sizes."""
        lists = [[size] if isinstance(size, int) else size for size in self.sizes.values()]
        if self.solver == "greedy":
            raise InputError("constant tiles take the solver auto, scip or exhaustive")
        if not 1 <= (count := math.prod(map(len, lists))) <= _MAX_SIZES:
            raise InputError(f"one tiling serves 1 to {_MAX_SIZES} sizes; these are {count}")
        kernels = []
        for point in itertools.product(*lists):
            sizes = {name: integer(size, f"the size {name}") for name, size in zip(self.sizes, point, strict=True)}
            kernels.append(with_sample(load_kernel(self.source, sizes), self.arrays))
            check_room(kernels[-1])
        return kernels

    def notes_at_sizes(self, kernels: Sequence[Kernel], space: Space) -> list[str]:
        """Tell and return the notes of the largest kernel that has any."""
        for kernel in sorted(kernels, key=lambda kernel: -sum(kernel.sizes.values())):
            sizes = sizes_text(kernel.sizes)
            found = notes_for(kernel, self.target, space, self.solver, self.goal)
            if notes := [f"{note} That is at {sizes}." if sizes else note for note in found]:
                self.tell(notes)
                return notes
        return []

    def notes_over(self, ranges: Ranges, space: Space) -> list[str]:
        """A promise may be of use only in the middle of a range: a scatter can outgrow its tensor."""
        largest = {name: values[-1] for name, values in ranges.ranges.items()}
        middle = {name: max(math.isqrt(max(values[0], 1) * values[-1]), 1) for name, values in ranges.ranges.items()}
        return self.notes_at_sizes([ranges.read(largest), ranges.read(middle)], space)

    def ranges(self) -> Ranges:
        """Return the kernel over the sizes that are ranges."""
        from autotile.dynamic.ranges import Ranges, size_range

        unsuited = [name for name in OPTIONS if name not in (*SearchOptions.__annotations__, "full", "backend")]
        self.refuse([*unsuited, "inputs"], "is for a plan at fixed sizes, and not for a range")
        if self.has_list:
            raise InputError("a range of sizes does not go with a list")
        if not takes_ranges(self.source):
            raise InputError("a composite file or a built Kernel has fixed sizes, so it cannot have a range for a size")
        if self.goal != "cycles" or self.space.pins.divide:
            option = "--divide" if self.space.pins.divide else f"--goal {self.goal}"
            raise InputError(f"{option} is for fixed sizes: over a range, tiles minimise cycles and need not divide")
        ranges = {name: size_range(name, size) for name, size in self.sizes.items() if not isinstance(size, int)}
        return Ranges(self.source, {name: size for name, size in self.sizes.items() if name not in ranges}, ranges)

    def function(self) -> TilingFunction:
        """Return the tiling function over the sizes that are ranges."""
        from autotile.dynamic.band import Launch, at_launch
        from autotile.dynamic.function import TilingFunction
        from autotile.dynamic.python import RESERVED
        from autotile.dynamic.training import train

        if taken := [name for name in RESERVED if isinstance(self.sizes.get(name), tuple | range)]:
            raise InputError(f"a size cannot be called {taken[0]}, which the tiling function uses itself")
        space, ranges = at_launch(self.space), self.ranges()
        tables = train(Launch.of(ranges, self.target, space), self.solver)
        return TilingFunction(tables, self.notes_over(ranges, space))
