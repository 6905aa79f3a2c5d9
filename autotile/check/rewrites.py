"""Holds the kernel as it was planned to its source, at any size, knowing nothing of the rewrites between them.

Both run in the reference on the same contents: whole if they are small, and otherwise on the slices behind some
boxes of each output. A first run, of the kernels as they are, shows lost precision. One with f32 for every narrower
float shows an error that a narrow type's tolerance would hide, such as one lost term. One on large integers shows
a cast to a type that cannot hold them. One with NaNs shows a skipped term that has become a product with zero.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import islpy as isl
import numpy as np
from msgspec import structs

from autotile.check.arrays import Fault, numpy_type
from autotile.check.differences import TOLERANCE, Judge, Result, reads_data, tolerance
from autotile.check.order_rules import coordinates
from autotile.check.reference import Reference
from autotile.check.slices import Slice, Slicer, hull, image, read_by
from autotile.check.tensors import Box, RandomContents, parameters, whole_box
from autotile.check.trial import Trial, fill_with_junk, part
from autotile.ir.affine import Affine
from autotile.ir.dtypes import DType, Kind, f32
from autotile.ir.expr import Const, Expr, Load, Op, loads, rewrite, walk
from autotile.ir.isl import Isl
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.spread import bounding

_WORK = 6e7  # for all the boxes together, in elementwise operations
_FIRST_WORK = 4e8  # beyond that, while no box of an output could have shown a fault
_BOX_WORK = 1e7  # a box that takes more is made smaller, down to one element
_BYTES = 1.6e8  # that the slices of one box may hold
_SIDES = (32, 8, 2, 1)  # of a box, in the last two dimensions
_REACH = 1024  # elements that are held of a dimension which data indexes, unless indices go further


class _Run(NamedTuple):
    label: str
    start: Mapping[str, Any]  # the parameters' contents
    wide: bool  # with f32 for every narrower float
    judge: Judge


class Rewrites:
    def __init__(self, source: Kernel, planned: Kernel, budget: float) -> None:
        """Within `budget`, in elementwise operations, the outputs are compared whole."""
        self.kernels, self.budget = (source, planned), budget
        self.isl, self.judge, self.contents = Isl(), Judge(), RandomContents(source)
        self.slicers = [Slicer(kernel, self.isl, max(self.contents.reach, _REACH)) for kernel in self.kernels]
        self.parameters = parameters(source)
        self.outputs = [name for name in self.parameters if self._rewritten(name)]
        self.integers = _plain_integers(source)
        self.unpromised = _may_hold_nans(self.slicers[0])
        self.tolerance, self.generator = tolerance(source), np.random.default_rng(0)
        self.boxes = 0  # how many were compared; 0 if the outputs were compared whole
        self._references: dict[tuple[int, bool], Reference] = {}

    def faults(self) -> Iterator[str]:
        if not self.outputs:
            return
        for name in self.outputs:
            if writers := self.slicers[0].writers[name]:
                self.judge.expect(name, reads_data(writers))
        everything = {name: whole_box(self.parameters[name]) for name in self.outputs}
        slices = [Slice(list(k.statements), {n: whole_box(t) for n, t in k.tensors.items()}) for k in self.kernels]
        if self._work(slices) <= self.budget:
            yield from self._compare(everything, slices)
            return
        for name in self.outputs:
            yield from self._sampled(name)

    def _rewritten(self, name: str) -> bool:
        """Whether anything that the tensor depends on has changed. Marks do not change what the reference computes."""

        def meaning(slicer: Slicer) -> list[object]:
            tensors = slicer.kernel.tensors
            return [
                (s.nest, s.domain, s.ragged, s.guard, s.reduction, s.value, s.write.element, tensors[s.write.tensor])
                for s in slicer.behind(name)
            ]

        return meaning(self.slicers[0]) != meaning(self.slicers[1])

    def _sampled(self, name: str) -> Iterator[str]:
        """Compare boxes of an output until its share of the work is spent, and on until one could show a fault."""
        left, seen = _WORK / len(self.outputs), set[Box]()
        for sizes in self._candidates(name):
            room = left if self.judge.has_judged(name) else left + _FIRST_WORK
            if room <= 0:
                break
            for box in sizes:
                if box in seen:
                    break
                slices = [slicer.slice({name: box}) for slicer in self.slicers]
                work = self._work(slices) if self._bytes(slices) <= _BYTES else math.inf
                if work <= (_BOX_WORK if box is not sizes[-1] else room):
                    seen.add(box)
                    left, self.boxes = left - work, self.boxes + 1
                    if faults := list(self._compare({name: box}, slices)):
                        yield from faults
                        return
                    break
        if not seen:
            self.judge.excuse(name, f"even one element of {name} depends on too much to run")

    def _candidates(self, name: str) -> Iterator[list[Box]]:
        """Yield each box in shrinking sizes, then a line along each dimension, which crosses any diagonal or border."""
        shape = self.parameters[name].shape
        writers = [(slicer, statement) for slicer in self.slicers for statement in slicer.writers[name]]
        # Where data chooses the element, a box has all that it can choose.
        chosen = {k for _, s in writers for k, index in enumerate(s.write.subscripts) if not isinstance(index, Affine)}
        points = self._points(name)

        def around(point: Sequence[int], sides: Sequence[int]) -> Box:
            box = []
            for k, (at, side, size) in enumerate(zip(point, sides, shape, strict=True)):
                start = max(min(at - side // 2, size - side), 0)
                reachable = range(min(self.slicers[0].reach, size))
                box.append(reachable if k in chosen else range(size)[start : start + side])
            return tuple(box)

        for point in points:
            yield [around(point, ([min(side, 2)] * len(shape) + [side] * 2)[2:]) for side in _SIDES]
        for k in reversed(range(len(shape))):
            yield [around(points[0], [size if dim == k else 1 for dim, size in enumerate(shape)])]

    def _points(self, name: str) -> list[tuple[int, ...]]:
        """The middle and corners of what is written, the ends of each statement's part, and where those differ."""
        writers = (slicer.writers[name] for slicer in self.slicers)
        parts = [[image(self.isl, self.isl.set(s.domain), s.write.element) for s in side] for side in writers]
        regions = [reduce(isl.Set.union, found) for found in parts if found]
        box = self.isl.ranges(regions[0])
        first, last = (tuple(values[end] for values in box) for end in (0, -1))
        points = [tuple(values[len(values) // 2] for values in box), last, first]
        differences = [regions[0].subtract(regions[-1]), regions[-1].subtract(regions[0])]
        for region in (region for region in (*differences, *parts[0], *parts[-1]) if not region.is_empty()):
            points += [tuple(coordinates(region)), tuple(coordinates(region.lexmax()))]
        for k in range(len(box)):
            points += [(*first[:k], last[k], *first[k + 1 :]), (*last[:k], first[k], *last[k + 1 :])]
        return list(dict.fromkeys(points))

    def _reference(self, side: int, wide: bool) -> Reference:
        if (side, wide) not in self._references:
            statements = self.kernels[side].statements
            self._references[side, wide] = Reference([*map(_in_f32, statements)] if wide else statements, self.isl)
        return self._references[side, wide]

    def _work(self, slices: Sequence[Slice]) -> float:
        """Return the work of running both slices once. The loops that run in order are those of the whole kernel."""
        total = 0.0
        for side, found in enumerate(slices):
            reference = copy.copy(self._reference(side, False))
            reference.statements = found.statements
            total += reference.work() + found.elements
        return total

    def _bytes(self, slices: Sequence[Slice]) -> int:
        return sum(
            math.prod(map(len, box)) * numpy_type(kernel.tensors[name].dtype).itemsize
            for kernel, found in zip(self.kernels, slices, strict=True)
            for name, box in found.held.items()
        )

    def _compare(self, wanted: Mapping[str, Box], slices: Sequence[Slice]) -> Iterator[str]:
        shared: dict[str, Box] = {}
        for name, box in itertools.chain.from_iterable(found.held.items() for found in slices):
            if name in self.parameters:
                shared[name] = hull(shared.get(name), box)
        start = {}
        for name, box in shared.items():
            tensor = self.parameters[name]
            start[name] = _with_all_digits(self.contents(tensor, box), tensor.dtype, self.generator)
        runs = [_Run("as planned", start, False, self.judge)]
        if self.tolerance > TOLERANCE["f32"]:
            runs.append(_Run("as planned, with both in f32", start, True, Judge()))
        if numbers := [name for name in shared if name in self.integers]:
            large = {name: _enlarged(start[name], self.parameters[name].dtype, self.generator) for name in numbers}
            runs.append(_Run("as planned, on large integers", start | large, False, Judge()))
        if floats := [name for name in shared if name in self.unpromised]:
            spoilt = {name: _with_nans(start[name]) for name in floats}
            runs.append(_Run("as planned, with some NaNs", start | spoilt, False, Judge()))
        for run in runs:
            if faults := list(self._run(run, wanted, slices, shared)):
                yield from faults
                return

    def _run(
        self, run: _Run, wanted: Mapping[str, Box], slices: Sequence[Slice], shared: Mapping[str, Box]
    ) -> Iterator[str]:
        source, planned = (self._trial(side, run, slices[side], shared) for side in (0, 1))
        expected, found = source.arrays(), planned.arrays()
        before = {name: part(expected[name], box).copy() for name, box in wanted.items()}
        for name in found.keys() - shared.keys():  # so that a lost fill shows
            fill_with_junk(found[name].data)
        try:
            planned.run(found)
        except Fault as fault:
            yield f"{run.label}: {fault}"
            return
        source.run(expected)
        results = [
            Result(source.tensors[n], box, before[n], part(found[n], box), part(expected[n], box), n, run.label)
            for n, box in wanted.items()
        ]
        yield from run.judge.faults(results, source, TOLERANCE["f32"] if run.wide else self.tolerance)

    def _trial(self, side: int, run: _Run, found: Slice, shared: Mapping[str, Box]) -> Trial:
        held = {**found.held, **shared}
        tensors = {name: self.kernels[side].tensors[name] for name in held}
        if run.wide:
            tensors = {name: structs.replace(tensor, dtype=_wide(tensor.dtype)) for name, tensor in tensors.items()}
        trial = Trial(self._reference(side, run.wide), tensors, found.domains, held)
        for name, values in run.start.items():
            trial.fill(name, shared[name], values)
        return trial


def _plain_integers(kernel: Kernel) -> set[str]:
    """The integer tensors that may hold any value, since no subscript or bound depends on them."""
    elements = (load for s in kernel.statements for load in (*read_by(s), s.write.element))
    indices = {load.tensor for element in elements for index in element.subscripts for load in loads(index)}
    indices |= bounding(kernel.statements).keys()
    for statement in reversed(kernel.statements):
        if statement.write.tensor in indices:
            indices |= {load.tensor for load in loads(statement.value)}
    return {name for name, tensor in kernel.tensors.items() if tensor.dtype.kind is Kind.INT} - indices


def _may_hold_nans(slicer: Slicer) -> set[str]:
    """The float tensors on which no promise of finiteness rests."""
    kernel = slicer.kernel
    nodes = (node for statement in kernel.statements for node in walk(statement.value))
    # A convolution's border is zero padding, which a NaN in the weights does reach, though the reference skips it.
    windows = any(isinstance(node, Affine) and len(node.iterators) > 1 for node in nodes)
    if windows or not kernel.tensors.keys() >= set(kernel.promises.finite):  # the others name staged operands
        return set()
    behind = (statement for name in kernel.promises.finite for statement in slicer.behind(name))
    finite = {load.tensor for statement in behind for load in read_by(statement)}.union(kernel.promises.finite)
    return {name for name, tensor in kernel.tensors.items() if tensor.dtype.kind is Kind.FLOAT} - finite


def _wide(dtype: DType) -> DType:
    return f32 if dtype.kind is Kind.FLOAT and 0 < dtype.bits < 32 else dtype


def _in_f32(statement: Statement) -> Statement:
    """Return the statement with f32 for each narrower float. A constant keeps the value that its type gave it."""

    def widen(node: Expr) -> Expr:
        if not isinstance(node, Const | Load | Op) or _wide(node.dtype) == node.dtype:
            return node
        if isinstance(node, Const):
            return Const(float(np.asarray(node.value).astype(numpy_type(node.dtype))), f32)
        return structs.replace(node, dtype=f32)

    return structs.replace(
        statement,
        value=rewrite(statement.value, widen),
        guard=statement.guard and rewrite(statement.guard, widen),
        accesses=tuple(structs.replace(a, element=rewrite(a.element, widen)) for a in statement.accesses),
    )


def _with_all_digits(values: Any, dtype: DType, generator: np.random.Generator) -> Any:
    """Return the floats, each made larger by up to a sixteenth. Other types stay as they are.

    Random contents are sixteenths and small integers, which would survive any cast, even a wrong one.
    """
    if dtype.kind < Kind.FLOAT:
        return values
    real = np.float64 if dtype.name == "f64" else np.float32
    return (values * (1 + generator.random(np.shape(values), real) / 16)).astype(values.dtype)


def _with_nans(values: Any) -> Any:
    """Return a copy with NaN for its first and last elements."""
    values = np.array(values)
    values.flat[[0, -1] if values.size else []] = np.nan
    return values


def _enlarged(values: Any, dtype: DType, generator: np.random.Generator) -> Any:
    """Return integers of the same signs, drawn from the whole range of their type."""
    signed = dtype.name.startswith("i")
    sizes = generator.integers(1, 1 << min(dtype.bits - signed, 62), np.shape(values), f"i{min(dtype.bits // 4, 8)}")
    return np.where(values.astype(np.int8) < 0, -sizes, sizes).astype(values.dtype)
