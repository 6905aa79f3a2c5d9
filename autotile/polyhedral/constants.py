"""Finds where an affine mask makes a value constant: `-inf` in scores, and so 0 in weights and their products."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import islpy as isl

from autotile.ir.conversions import unwidened
from autotile.ir.dtypes import Kind
from autotile.ir.expr import EXPONENTIALS, Const, Expr, Load, Op, constraint, loads
from autotile.ir.isl import set_text
from autotile.ir.kernel import relation_text
from autotile.ir.size import least, most
from autotile.polyhedral.contraction import one_to_one, writes_once
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.finiteness import Finiteness
from autotile.polyhedral.scalars import Scalars

_MAX_CHAIN = 8  # of temporaries that are computed from one another


class Region(NamedTuple):
    points: isl.Set  # instances of a statement
    promises: frozenset[str] = frozenset()  # the tensors that must be finite


Regions = dict[float, Region]  # where a value is 0, -inf or inf


class Constants:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.isl, self.statements = analysis, analysis.isl, analysis.statements
        self.scalars = Scalars(analysis.kernel, analysis.isl)
        self.finiteness = Finiteness(self.scalars)
        self._found: dict[tuple[Expr, int], Regions] = {}

    def of(self, value: Expr, index: int, chain: int = 0) -> Regions:
        """Return where a value of statement `index` is surely 0, -inf or inf."""
        if (value, index) not in self._found:
            found: Regions = {}
            for number, (points, promises) in self._cases(value, index, chain):
                if not (points := points.intersect(self.isl.set(self.statements[index].domain))).is_empty():
                    known = found.get(number, Region(points))
                    found[number] = Region(known.points.union(points).coalesce(), known.promises | promises)
            self._found[value, index] = found
        return self._found[value, index]

    def is_weight(self, value: Expr, index: int, chain: int = 0) -> bool:
        """Whether the value is an exponential that a running maximum shifts."""
        match value:
            case Op("cast", (inner,), dtype) if dtype.kind is Kind.FLOAT:
                return self.is_weight(inner, index, chain)
            case Load(tensor) if chain < _MAX_CHAIN and self.analysis.kernel.tensors[tensor].role == "temporary":
                writers = {w: self.statements[w] for w in self.scalars.writers[tensor]}
                return all(not s.reduction and self.is_weight(s.value, w, chain + 1) for w, s in writers.items())
        return isinstance(value, Op) and value.op in EXPONENTIALS and any(map(self._is_maximum, loads(value)))

    def _is_maximum(self, value: Expr) -> bool:
        load = unwidened(value)
        return isinstance(load, Load) and any(self.statements[w].running for w in self.scalars.writers[load.tensor])

    def _cases(self, value: Expr, index: int, chain: int) -> Iterator[tuple[float, Region]]:
        depth = len(self.statements[index].loops)
        match value:
            case Const(number) if number in (0, -math.inf, math.inf):
                yield number, Region(self.isl.set(set_text(depth, [])))
            case Load() if chain < _MAX_CHAIN:
                yield from self._stored(value, index, chain + 1)
            case Op("select", (test, first, second)) if text := constraint(test):
                for arm, holds in ((first, text), (second, f"not ({text})")):
                    for number, (points, promises) in self.of(arm, index, chain).items():
                        yield number, Region(points.intersect(self.isl.set(set_text(depth, [holds]))), promises)
            case Op("cast" | "neg" | "exp" | "exp2" | "add" | "sub" | "mul" | "div", args):
                for place, arg in enumerate(args):
                    for number, (points, promises) in self.of(arg, index, chain).items():
                        if found := self._through(value, place, number, index):
                            yield found[0], Region(points, promises | found[1])

    def _through(self, node: Op, place: int, number: float, index: int) -> tuple[float, frozenset[str]] | None:
        """Return an operation's result where one operand is this number, with the promises that it takes."""
        other, nothing = node.args[place - 1], frozenset[str]()
        low, high = (least(other.value), most(other.value)) if isinstance(other, Const) else (0, 0)
        factor = low if low * high > 0 and math.isfinite(high - low) else 0  # only its sign counts
        match node.op:
            case "cast" if not number or node.dtype.kind is Kind.FLOAT:
                return number, nothing
            case "neg":
                return -number, nothing
            case "exp" | "exp2" if number < 0:
                return 0, nothing
            case "mul" | "div" if factor and (node.op == "mul" or not place):
                return number * math.copysign(1, factor), nothing
            case "sub" if number < 0 and not place and self._is_maximum(other):
                return number, nothing  # an online softmax holds its maximum finite
            case "add" | "sub" | "mul" if (number == 0) == (node.op == "mul"):
                proof = self.finiteness.proof([other], index)
                return None if proof is None else (-number if node.op == "sub" and place else number, proof)
        return None

    def _stored(self, load: Load, index: int, chain: int) -> Iterator[tuple[float, Region]]:
        """A temporary holds what its last writer left, if all its writes come before this read."""
        writers = self.scalars.writers[load.tensor]
        if self.analysis.kernel.tensors[load.tensor].role != "temporary" or not load.is_affine:
            return
        if not writers or writers[-1] >= index or not all(one_to_one(self.statements[w]) for w in writers):
            return
        found = []
        for place, w in enumerate(writers):
            writer = self.statements[w]
            once = writes_once(writer) and not (writer.reduction or writer.guard or writer.ragged)
            for number, (points, promises) in self.of(writer.value, w, chain).items() if once else ():
                elements = points.apply(self._touched(w, writer.write.element))
                for later in writers[place + 1 :]:
                    elements = elements.subtract(self._touched(later, self.statements[later].write.element).range())
                found.append((number, Region(elements.apply(self._touched(index, load).reverse()), promises)))
        if found and self._in_order(load.tensor, [*writers, index]):
            yield from found

    def _touched(self, index: int, element: Load) -> isl.Map:
        statement = self.statements[index]
        return self.isl.accesses(statement.domain, relation_text(len(statement.loops), element.subscripts))

    def _in_order(self, tensor: str, indices: list[int]) -> bool:
        """Whether these statements reach each element of the tensor in the order of the text."""
        dependences = self.analysis.dependences(indices)
        backward = (d for d in dependences if d.source.statement > d.sink.statement)
        return all(self.analysis.access(d.sink).tensor != tensor for d in backward)
