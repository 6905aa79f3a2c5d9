"""The points of a sweep in their fixed order: by kernel, shape, size, target and solver."""

from __future__ import annotations

import itertools
import math
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import NamedTuple, Unpack

import msgspec
from msgspec import structs

from autotile.errors import Error, InputError, unknown
from autotile.frontends.open_builder import OpenBuilder
from autotile.frontends.source import KernelText, given_promises, kernel_text, load_kernel
from autotile.ir.kernel import Promises
from autotile.ir.promises import all_finite
from autotile.ir.space import Space
from autotile.options.keywords import checked, space_of
from autotile.options.table import SweepOptions
from autotile.search.solvers import Solver
from autotile.sweep.ids import digest, target_digests
from autotile.sweep.points import Point
from autotile.sweep.sizes import Shape, Values, read_shapes
from autotile.targets.reader import load_target

_SUFFIXES = (".nest", ".py", ".c", ".mlir", ".pt2", ".info", ".json")


class _Kernel(NamedTuple):
    name: str
    sizes: list[str] | None  # None if it cannot be read without them
    promises: Promises  # those that are about its tensors


class Grid:
    def __init__(
        self,
        kernels: Sequence[str],
        sizes: Mapping[str, Values],
        shapes: Path | None,
        targets: Sequence[str | None],
        solvers: Sequence[Solver],
        **options: Unpack[SweepOptions],
    ) -> None:
        self.lists, self.solvers, self.space = sizes, solvers, space_of(**options)
        self.goal = checked(options).get("goal", "cycles")
        promises = given_promises(options.get("distinct"), options.get("finite"))
        self.targets = list(map(load_target, targets))
        self._digests = list(map(target_digests, self.targets))
        names = [target.name for target in self.targets]
        self.target_names = [n if names.count(n) == 1 else str(given) for n, given in zip(names, targets, strict=True)]
        self._include = checked(options).get("include") or ()
        self._stdin = kernel_text("-") if "-" in kernels else None
        self._tensors: dict[str, None] = {}  # of all the kernels
        read = bool(sizes or shapes or promises)
        given = _expanded(kernels)
        self.kernels = [self._read(name, promises) if read else _Kernel(name, [], promises) for name in given]
        used = reduce(operator.or_, (kernel.promises for kernel in self.kernels))
        if unused := (promises - used).pairs():
            kind, name = unused[0]
            raise unknown("tensor", name, self._tensors, f"--{kind}")

        known = list(dict.fromkeys(name for kernel in self.kernels for name in kernel.sizes or ()))
        readable = [kernel.sizes is not None for kernel in self.kernels]
        if all(readable) and (strange := [name for name in sizes if name not in known]):
            raise unknown("size", strange[0], known)
        if shapes and not any(readable):
            load_kernel(self._text(self.kernels[0].name), {}, OpenBuilder())  # raises its fault
        self.columns, self.shapes, self.warnings = read_shapes(shapes, known) if shapes else ([], [Shape({})], [])
        if twice := [name for name in self.columns if name in sizes]:
            raise InputError(f"{twice[0]} is given both here and by -D", str(shapes))
        self.size_names = [*self.columns, *sizes]
        self.count = sum(math.prod(self._radices(kernel)) for kernel in self.kernels)

    def _text(self, name: str) -> KernelText:
        text = self._stdin if self._stdin and name == "-" else kernel_text(name)
        return structs.replace(text, include=self._include)

    def _read(self, name: str, promises: Promises) -> _Kernel:
        builder = OpenBuilder()
        try:
            kernel = load_kernel(text := self._text(name), {}, builder)
        except Error:
            return _Kernel(name, None, promises)
        self._tensors |= dict.fromkeys(kernel.tensors)
        known = Promises.of(kernel.tensors, all_finite(kernel))
        sizes = None if text.language == "c" else list(kernel.sizes)  # any macro may be one
        return _Kernel(name, sizes, promises - (promises - known))

    def _radices(self, kernel: _Kernel) -> list[int]:
        """Return how many values each axis of the grid has. A kernel is swept only over the sizes that it has."""
        swept = self.size_names if kernel.sizes is None else kernel.sizes
        shapes = len(self.shapes) if any(name in swept for name in self.columns) else 1
        lists = (values.length if name in swept else 1 for name, values in self.lists.items())
        return [shapes, *lists, len(self.targets), len(self.solvers)]

    def points(self, start: int = 0) -> Iterator[Point]:
        for kernel in self.kernels:
            count = math.prod(self._radices(kernel))
            yield from self._points_of(kernel, range(start, count)) if start < count else ()
            start = max(start - count, 0)

    def _points_of(self, kernel: _Kernel, places: range) -> Iterator[Point]:
        try:
            source, fault = self._text(kernel.name), None
        except Error as error:
            source, fault = None, str(error)
        # Only what the user chose goes into a point's id, so that a later release knows the rows too.
        pins, free = (msgspec.to_builtins(s.pins) | msgspec.to_builtins(s.needs) for s in (self.space, Space()))
        pinned = {name: value for name, value in pins.items() if value != free[name]}
        pinned |= {"promises": str(kernel.promises)} if kernel.promises else {}
        common = digest(kernel.name, source and not source.shipped and source.text, self.goal, pinned)
        swept, radices = self.size_names if kernel.sizes is None else kernel.sizes, self._radices(kernel)
        for place in places:
            digits = []
            for radix in reversed(radices):
                place, digit = divmod(place, radix)
                digits.append(digit)
            solver, target, *listed, row = digits
            shape = self.shapes[row] if any(name in swept for name in self.columns) else Shape({})
            given = shape.sizes | {n: self.lists[n].at(k) for n, k in zip(self.lists, reversed(listed), strict=True)}
            sizes = {name: size for name, size in given.items() if name in swept}
            # Rows that were stored when the default solver was called scip serve for auto.
            names = ["auto", "scip"] if self.solvers[solver] == "auto" else [self.solvers[solver]]
            yield Point(
                [digest(common, sizes, chip, name) for chip in self._digests[target] for name in names],
                kernel.name,
                source,
                sizes,
                self.target_names[target],
                self.targets[target],
                self.solvers[solver],
                self.goal,
                self.space,
                kernel.promises,
                fault or shape.fault,
            )


def _expanded(kernels: Sequence[str]) -> list[str]:
    """A folder stands for the kernel files under it."""

    def files(name: str) -> list[str]:
        if not os.path.isdir(name):
            return [name]
        paths = (path for path in Path(name).rglob("*") if path.suffix.lower() in _SUFFIXES and path.is_file())
        seen = sorted(str(path) for path in paths if not any(p.startswith(".") for p in path.relative_to(name).parts))
        if not seen:
            raise InputError(f"this folder has no file that ends in {', '.join(_SUFFIXES)}", name)
        return seen

    return list(dict.fromkeys(itertools.chain.from_iterable(map(files, kernels))))
