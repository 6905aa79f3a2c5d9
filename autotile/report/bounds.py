"""What no plan of a kernel can beat on a target: the bytes that must cross, and the roofline."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import partial, reduce

import islpy as isl
from msgspec import Struct

from autotile.ir.affine import Affine
from autotile.ir.expr import Load, iterators
from autotile.ir.isl import box_constraints, set_text
from autotile.ir.kernel import Access, Kernel, Statement, relation_text
from autotile.model.floors import Floors, touched
from autotile.polyhedral.contraction import factors_of
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.traffic import distinct_elements
from autotile.search.planner import Planning
from autotile.targets.schema import DDR

_Use = tuple[Statement, Access]


class Bounds(Struct, frozen=True):
    compulsory: int  # bytes, to read each input and write each output once
    traffic: int  # bytes; more than those where a matrix product is too large for the chip
    capacity: int  # of one core, in bytes
    roofs: dict[str, int]  # cycles, of each pipe that computes at its peak on all cores, and of DDR


def bounds(planning: Planning) -> Bounds:
    kernel, target = planning.source, planning.target
    read, written = _compulsory(kernel)
    compulsory = math.ceil(read + written)
    capacity = sum(len(room) for memory in target.tiled_memory.values() for room in memory.free)
    products = (_product_bytes(kernel, statement, capacity) + written for statement in kernel.statements)
    floors = [Floors(planning.analysis, target, band.model.program, "cycles") for band in planning.bands]
    work: dict[str, float] = defaultdict(float)
    for pipe, cycles in (own for floor in floors for own in floor.work.values()):
        work[pipe] += cycles
    work[DDR] = compulsory / max(floor.rate for floor in floors)
    roofs = {name: math.floor(cycles) for name, cycles in work.items()}
    return Bounds(compulsory, max(compulsory, math.floor(max(products))), capacity, roofs)


def _compulsory(kernel: Kernel) -> tuple[Fraction, Fraction]:
    """The bytes that must be read, and those that must be written."""
    reads: dict[str, list[_Use]] = defaultdict(list)
    writes: dict[str, list[_Use]] = defaultdict(list)
    for statement in kernel.statements:
        for access in (own for own in statement.accesses if kernel.tensors[own.tensor].role != "temporary"):
            reads[access.tensor] += [(statement, access)] * access.reads
            writes[access.tensor] += [(statement, access)] * access.writes
    analysis, bits = Analysis(kernel), Counter[bool]()
    for name, own in writes.items():
        # What an output held before is surely needed if each write to it is an update.
        updated = all(
            any(a.reads and (a.element, a.domain) == (w.element, w.domain) for a in s.accesses) for s, w in own
        )
        bits[False] += _elements(analysis, reads[name] * updated) * kernel.tensors[name].dtype.bits
        bits[True] += _elements(analysis, own) * kernel.tensors[name].dtype.bits
    return Fraction(bits[False], 8), Fraction(bits[True], 8)


def _elements(analysis: Analysis, uses: Iterable[_Use]) -> int:
    """At least so many. Counting points is slow in isl, so the count is exact only for a box."""
    context = analysis.isl
    exact = {(a.domain, a.subscripts, s.ragged): (s, a) for s, a in uses if a.exact}.values()
    counts = [touched(analysis, *use) for use in exact]

    def box_size(uses: Sequence[_Use]) -> int:
        parts = (context.set(a.domain).apply(context.map(relation_text(len(s.loops), a.subscripts))) for s, a in uses)
        ranges = context.ranges(points := reduce(isl.Set.union, parts))
        full = context.set(set_text(len(ranges), box_constraints(ranges))).is_subset(points)
        return math.prod(map(len, ranges)) if full else 0

    fixed = [(s, a) for s, a in exact if not s.ragged]
    for some in [fixed, fixed[:1], fixed[1:2]] if len(fixed) > 1 else [fixed] if fixed else []:
        count = context.attempt(partial(box_size, some), (index for _, a in some for index in a.subscripts))
        counts.append(max(distinct_elements(*use) for use in some[:2]) if count is None else count)
    return max(counts, default=0)


def _product_bytes(kernel: Kernel, statement: Statement, capacity: int) -> Fraction:
    """The least that a matrix product moves besides its finished results; 0 for any other statement.

    This is the argument of Hong and Kung with the constant of Smith, Lowery, Langou and van de Geijn, in bytes.
    With elements of a, b and c bytes, any sqrt(capacity^3 / abc) multiplications touch 3 x capacity bytes
    (Loomis and Whitney), of which a core holds a third at most. So F of them bring in 2 F sqrt(abc / capacity),
    however many cores share them. A sum that starts from zero counts as brought in: each one but the first of
    its element stands for a store of a partial sum.
    """
    result, factors = statement.write.element, factors_of(statement.value)
    operands = [own for own in factors if isinstance(own, Load) and kernel.tensors[own.tensor].role == "input"]
    if statement.reduction != "add" or not statement.rectangular or statement.guard or statement.ragged:
        return Fraction()
    if len(factors) != 2 or len({own.tensor for own in operands}) != 2:
        return Fraction()
    matrices, extents = [*operands, result], [len(values) for values in statement.ranges]
    users = Counter(k for matrix in matrices for k in iterators(matrix))
    if not all(_plain(m.subscripts) for m in matrices) or any(users[k] < 2 for k, n in enumerate(extents) if n > 1):
        return Fraction()
    widths = math.prod(Fraction(matrix.dtype.bits, 8) for matrix in matrices)
    brought = math.isqrt(math.floor(4 * math.prod(extents) ** 2 * widths / max(capacity, 1)))
    return brought - Fraction(math.prod(extents[k] for k in iterators(result)) * result.dtype.bits, 8)


def _plain(subscripts: Sequence[object]) -> bool:
    """Whether different values of its loops name different elements."""
    return all(isinstance(index, Affine) and index.linear and len(index.terms) < 2 for index in subscripts)
