"""The roofline of a kernel on a target: cycles that no mapping can beat, worked out from the source alone.

It counts the bytes that must cross DDR and the work that must be done, each at its unit's peak on all cores.
Whatever is in doubt is left out: dead statements, casts and copies, guarded work, and accesses through indices
from data, which may repeat. Ragged loops run as long as the kernel's sample says.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import TypeGuard

import islpy as isl
from msgspec import Struct, structs

from autotile.ir.affine import Affine
from autotile.ir.builder import KernelBuilder
from autotile.ir.conversions import holds, unwidened
from autotile.ir.dtypes import DTYPES, DType, Kind
from autotile.ir.emptiness import Difference, is_empty
from autotile.ir.expr import Expr, Load, Op, constraint, iterators, loads, walk
from autotile.ir.intervals import Intervals
from autotile.ir.isl import Isl, box_text
from autotile.ir.kernel import Access, Kernel, Statement, relation_text
from autotile.model.floors import ddr_rates, moving_cycles, touched, vector_cores
from autotile.polyhedral.counting import count_points
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.masks import density
from autotile.polyhedral.ragged import lengths
from autotile.polyhedral.scalars import Scalars
from autotile.polyhedral.terms import may_skip_terms, terms_of
from autotile.polyhedral.traffic import distinct_elements
from autotile.program.respelling import VIEWS, respelled
from autotile.rewrite.operands import may_gain
from autotile.rewrite.scaled_sums import exact_factors
from autotile.rewrite.triangles import without_masked_work
from autotile.targets.schema import DDR, Target, Vector, exact

# These add no work, and let the cube take a sum that does not look like a product as it is written.
_SHOWING_PRODUCTS = ("split_loops", VIEWS, "vectors_as_rows", "privatise_scratch", "offsets_in_bounds", "part_products")
_SAMPLING_ERROR = Fraction(1, 8)  # of `density`: at least four standard errors
_MOST_COUNTED = 4  # accesses to one tensor. The pieces of their union multiply

_Use = tuple[Statement, Access]


class Roofline(Struct, frozen=True):
    read_bytes: Fraction  # to read each input once
    written_bytes: Fraction  # to write each output once
    roofs: dict[str, int]  # cycles, of DDR and of each pipe that computes

    @property
    def floor(self) -> int:
        """The cycles that no mapping can beat."""
        return max(self.roofs.values())


def roofline(kernel: Kernel, target: Target) -> Roofline:
    """Return the roofline of a kernel as it was read, whichever rewrites its plan has."""
    showing = [*_SHOWING_PRODUCTS, *["scaled_terms"] * bool(target.cube.scaled)] if target.cube else []
    needed = without_masked_work(respelled(kernel, showing).kernel)
    analysis, statements = Analysis(needed), []
    cycles: dict[str, Fraction] = defaultdict(Fraction)
    for statement, factors in _live_statements(analysis):
        statements.append(statement)
        if statement.guard or not (runs := _instances(analysis, statement)):
            continue
        in_steps = not statement.reduction and needed.tensors[statement.write.tensor].role == "output"
        if target.cube and (macs := _macs_a_cycle(statement, factors, target)):
            cycles[target.cube.pipe] += runs / macs
        elif work := _vector_cycles(statement, target.vector, bool(factors), in_steps):
            cycles[target.vector.pipe] += runs * work / vector_cores(target)
    inputs, updated, written = _compulsory_bytes(analysis, statements)
    cycles[DDR] = moving_cycles(inputs, updated + written, ddr_rates(target, needed))
    return Roofline(inputs + updated, written, {name: math.floor(count) for name, count in cycles.items()})


def _live_statements(analysis: Analysis) -> Iterator[tuple[Statement, list[Expr]]]:
    """Yield the statements whose results reach an output, last first.

    A sum of products that a rewrite may restate comes with its factors, and as that rewrite sees it: with its
    scalars inlined, over only the terms that count. Every other statement has no factors.
    """
    kernel, scalars = analysis.kernel, Scalars(analysis.kernel, analysis.isl)
    live = {name for name, tensor in kernel.tensors.items() if tensor.role != "temporary"}
    for index, statement in reversed(list(enumerate(kernel.statements))):
        if statement.write.tensor not in live:
            continue
        terms = terms_of(scalars, index) if may_gain(statement) or may_skip_terms(statement) else None
        factors = [each for factor in (terms.factors if terms else ()) for each in exact_factors(factor)]
        factors = factors if may_skip_terms(statement) or _is_product(factors) else []
        if terms and factors:
            value = scalars.expanded(statement.value, index)
            if (value, terms.counted) != (statement.value, statement.domain):
                builder = KernelBuilder()
                builder.checks_bounds = False
                where = (statement.loops, statement.nest, terms.counted)
                builder.add(*where, statement.write.element, value, reduction="add", ragged=statement.ragged)
                if not builder.statements:
                    continue
                statement = builder.statements[0]
        live.update(access.tensor for access in statement.accesses)
        yield statement, factors


def _is_product(factors: Sequence[Expr]) -> bool:
    """Whether two factors each have a loop that the other lacks, as those of a matrix product do."""
    return any(a - b and b - a for a, b in itertools.combinations(map(iterators, factors), 2))


def _share(analysis: Analysis, domain: str, box: Sequence[range]) -> Fraction:
    """Return a share of the box that the domain fills at least."""
    if (count := count_points(analysis.isl.set(domain))) is not None:
        return Fraction(count, math.prod(map(len, box)))
    return max(Fraction(density(analysis.isl.set(domain), box)) - _SAMPLING_ERROR, Fraction())


def _instances(analysis: Analysis, statement: Statement) -> Fraction:
    """Return how often a statement runs at least."""
    count = Fraction(math.prod(map(len, statement.ranges)))
    if not statement.ragged:
        return count if statement.rectangular else count * _share(analysis, statement.domain, statement.ranges)
    if len(statement.ragged) > 1 or not statement.rectangular:
        return Fraction()
    sample = lengths(analysis, statement, statement.ragged[0])
    return count * sample.total / (sample.groups * len(statement.ranges[statement.ragged[0].loop]))


def _macs_a_cycle(statement: Statement, factors: Sequence[Expr], target: Target) -> Fraction | None:
    """Return the chip's best rate for a sum of these factors, or None if the cube cannot take it in any type."""
    if not target.cube or not may_gain(statement) or not _is_product(factors):
        return None
    loaded = [f for f in map(unwidened, factors) if isinstance(f, Load) and iterators(f) - statement.indexing]
    operands = [load.dtype for load in loaded if not _is_scale(load, loaded, statement)]
    types = (*target.cube.types.items(), *target.cube.scaled.items())
    rates = [rule.macs for name, rule in types if all(holds(DTYPES[name], dtype) for dtype in operands)]
    if not rates or not (on_vector := _vector_cycles(statement, target.vector, only_terms=True)):
        return None
    return max(exact(max(rates)) * target.cube.cores, vector_cores(target) / on_vector)


def _is_scale(load: Load, factors: Sequence[Load], statement: Statement) -> bool:
    """Whether it has one value for a group of terms, and so may be applied to their sum."""

    def stepped(factor: Load) -> set[int]:
        forms = (index for index in factor.subscripts if isinstance(index, Affine))
        return {k for form in forms for k, _ in form.terms if isinstance(k, int)} - statement.indexing

    return sum(stepped(load) < stepped(other) for other in factors) >= 2


def _vector_cycles(statement: Statement, unit: Vector, only_terms: bool, in_steps: bool = False) -> Fraction:
    """Return one core's cycles for an instance. An operator's price is shared among the loops that it lacks.

    With `in_steps`, a loop that the written element lacks too is one over time, and shares nothing.
    """
    cycles, ranges = Fraction(), statement.ranges
    if reduction := statement.reduction:
        cycles = min(_price(unit, op, statement.write.element.dtype, True) for op in (reduction, f"row_{reduction}"))
    if only_terms:
        return cycles
    read = {access.element for access in statement.accesses}
    shared = statement.indexing if in_steps else set(range(len(ranges)))
    addresses = {node for load in loads(statement.value) for node in walk(load)}
    for node in walk(statement.value):
        if isinstance(node, Op) and node.op != "cast" and node not in addresses and not _is_mask(node):
            binary = sum(isinstance(arg, Op) or arg in read for arg in node.args) > 1
            lacking = shared - iterators(node)
            cycles += _price(unit, node.op, node.dtype, binary) / math.prod(len(ranges[k]) for k in lacking)
    return cycles


def _is_mask(node: Op) -> bool:
    """Whether it is a condition on loops alone, or chooses by one. Most tiles can do without."""
    return constraint(node.args[0] if node.op == "select" else node) is not None


def _price(unit: Vector, op: str, dtype: DType, binary: bool) -> Fraction:
    """Return the least cycles for an element. A float may be widened, and an integer operator replaced by others."""
    if dtype.kind >= Kind.FLOAT:
        least = min(unit.per_element(op, bits, binary) for bits in {dtype.bits, max(dtype.bits, 32)})
    else:
        least = min(unit.per_element(other, bits) for other in unit.cycles for bits in (min(dtype.bits, 8), 32))
    return min(least, exact(unit.scalar.cycles)) if unit.scalar else least


def _compulsory_bytes(analysis: Analysis, statements: Collection[Statement]) -> tuple[Fraction, Fraction, Fraction]:
    """Return the bytes that these statements must read of inputs, those of outputs, and those that they must write."""
    tensors = analysis.kernel.tensors
    uses: dict[str, list[_Use]] = defaultdict(list)
    for statement in statements:
        for access in statement.accesses:
            if tensors[access.tensor].role != "temporary":
                uses[access.tensor].append((statement, access))
    read_bits, written_bits = {True: 0, False: 0}, 0
    for name, found in uses.items():
        writes = [(s, a) for s, a in found if a.writes]
        written_bits += _elements(analysis, writes) * tensors[name].dtype.bits
        # What an output held before is surely needed if each write to it is an update.
        if all(any(a.reads and (a.element, a.domain) == (w.element, w.domain) for a in s.accesses) for s, w in writes):
            count = _elements(analysis, [(s, a) for s, a in found if a.reads])
            read_bits[tensors[name].role == "input"] += count * tensors[name].dtype.bits
    return Fraction(read_bits[True], 8), Fraction(read_bits[False], 8), Fraction(written_bits, 8)


def _elements(analysis: Analysis, uses: Sequence[_Use]) -> int:
    """Return how many elements of one tensor are touched at least. It is exact for boxes, triangles and bands."""
    context = analysis.isl
    certain = list({(a.domain, a.subscripts, s.ragged): (s, a) for s, a in uses if a.exact}.values())
    count = max((touched(analysis, *use) for use in certain), default=0)
    fixed = [(s, a) for s, a in certain if not s.ragged]
    if not fixed or count == math.prod(analysis.kernel.tensors[fixed[0][1].tensor].shape):
        return count
    if count and len(fixed) == 1 and one_loop_each(fixed[0][1].subscripts):
        return count

    def size_of(some: Sequence[_Use]) -> int:
        texts = [text for s, a in some for text in (a.domain, relation_text(len(s.loops), a.subscripts))]
        ranges = _plain_hull(some) or context.ranges(_touched_by_any(context, *texts))
        if is_empty(context, _untouched, box_text(ranges), *texts):
            return math.prod(map(len, ranges))
        return (len(some) <= _MOST_COUNTED and count_points(_touched_by_any(context, *texts))) or 0

    for some in [fixed, fixed[:1], fixed[1:2]] if len(fixed) > 1 else [fixed]:
        size = context.attempt(partial(size_of, some), (index for _, a in some for index in a.subscripts))
        if size and some is fixed:
            return max(count, size)
        count = max(count, max(distinct_elements(*use) for use in some[:2]) if size is None else size)
    if count:
        return count
    statement, access = fixed[0]
    in_box = touched(analysis, structs.replace(statement, domain=access.domain, rectangular=True), access)
    return math.floor(in_box * _share(analysis, access.domain, statement.ranges))


def _plain_hull(uses: Sequence[_Use]) -> list[range] | None:
    """Return the box around what some accesses touch, if each is linear and runs over a box."""
    if not all(s.rectangular and a.domain == s.domain and all(map(_is_linear, a.subscripts)) for s, a in uses):
        return None
    ends = [list(map(Intervals(s.ranges).of, a.subscripts)) for s, a in uses]
    return [range(min(e.low for e in dim), max(e.high for e in dim) + 1) for dim in zip(*ends, strict=True)]


def _is_linear(index: Expr) -> TypeGuard[Affine]:
    return isinstance(index, Affine) and index.linear


def _touched_by_any(context: Isl, *texts: str) -> isl.Set:
    """From the domain and the map of each access."""
    parts = (context.set(texts[k]).apply(context.map(texts[k + 1])) for k in range(0, len(texts), 2))
    return reduce(isl.Set.union, parts)


def _untouched(context: Isl, box: str, *texts: str) -> Difference:
    return Difference(context.set(box), _touched_by_any(context, *texts))


def one_loop_each(subscripts: Sequence[Expr]) -> bool:
    """Whether each subscript is linear in one loop at most, so that other values of the loops name other elements."""
    return all(_is_linear(index) and len(index.terms) < 2 for index in subscripts)
