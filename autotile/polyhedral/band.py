"""The band: statements that are tiled together, and the loops that they share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Literal

from msgspec import Struct

from autotile.ir.affine import Affine
from autotile.ir.expr import Expr, Load, substitute
from autotile.ir.formula import larger
from autotile.ir.kernel import Statement
from autotile.ir.ragged import Ragged
from autotile.ir.size import covering, length
from autotile.polyhedral.dependences import Dependence

# How statements form a band: plainly, with both units at work, over loops of unequal length, with its reduced loops
# the other way round, or as a recurrence.
Way = Literal["plain", "mixed", "stretched", "turned", "cyclic"]


class Lengths(Struct, frozen=True, cache_hash=True):
    """The lengths at which a ragged loop is costed, in rising order, each with the number of groups that have it."""

    counts: tuple[tuple[int, int], ...]
    groups: int  # those that `counts` lacks are empty
    longest: int  # at least 1

    @staticmethod
    def of(counts: Iterable[tuple[int, int]], groups: int) -> Lengths:
        counts = tuple(counts)
        return Lengths(counts, groups, larger(counts[-1][0], 1))

    @property
    def busy(self) -> int:
        """The groups that are not empty."""
        return sum(count for length, count in self.counts if length != 0)

    @property
    def total(self) -> int:
        return sum(length * count for length, count in self.counts)


class Loop(Struct, frozen=True, cache_hash=True):
    """Tiles of a parallel loop may go to different cores. Those of the other kinds run in order on one."""

    name: str
    start: int
    extent: int
    kind: Literal["parallel", "reduced", "sequential", "wave"]
    whole: str | None = None  # why the loop cannot be tiled
    spilled: bool = False  # a reduction outside a parallel loop. Its tiles are parallel too, and combine in DDR
    ragged: Ragged | None = None  # in the band's iterators. The extent is then the most that it can have
    lengths: Lengths | None = None

    @property
    def mean_extent(self) -> int | Fraction:
        return Fraction(self.lengths.total, self.lengths.groups) if self.lengths else self.extent


class Member(Struct, frozen=True, gc=False):
    """A statement's place in a band. The band's loops are iterators 0 to n - 1; its outer loops follow."""

    index: int
    statement: Statement
    iterators: tuple[Affine, ...]  # the statement's iterators, in the band's
    schedule: tuple[Affine | None, ...]  # the band's loops, in the statement's; None for one that it lacks
    slot: int = 0
    serial: frozenset[int] = frozenset()  # loops along which its instances must run one by one
    carrying: frozenset[int] = frozenset()  # the same, as the statement's own iterators


class Online(Struct, frozen=True):
    """A running maximum, and the sums that are rescaled after each tile of `loop`. Statements are given by index."""

    loop: int
    maximum: int
    start: int  # the fill of the maximum
    scale: float | None  # the weights are exp(scale (v - maximum)). None: only terms where v is the maximum count
    sums: tuple[tuple[int, int], ...]  # each with its fill
    readers: frozenset[int]  # of the maximum so far


class Band(Struct, frozen=True, dict=True):
    """A nest of tile loops. Each tile runs its members one after another, or in a recurrence, as in the source.

    The tiled reduced loops, `stepped`, are innermost. With D of them, a member in slot d < D runs before
    the d-th starts, one in slot D inside them all, and one in slot 2D - d after the d-th ends. A member
    that lacks a parallel loop runs again in each of its tiles, and only the first stores the result.
    """

    loops: tuple[Loop, ...]
    order: tuple[int, ...]
    stepped: tuple[int, ...]
    outer: tuple[Loop, ...]
    members: tuple[Member, ...]
    dependences: tuple[Dependence, ...]
    carried: tuple[Dependence, ...] = ()  # those that cross from one tile to another
    recurrence: bool = False
    online: tuple[Online, ...] = ()
    mixed: bool = False  # the cube and the vector unit both work in it, stage by stage
    stretched: bool = False  # some members end before its outermost loop does
    stepwise: frozenset[int] = frozenset()  # the sequential loop of a mixed band, whose tiles are 1

    @property
    def way(self) -> Way:
        return "cyclic" if self.recurrence else "mixed" if self.mixed else "stretched" if self.stretched else "plain"

    @property
    def source_depth(self) -> int:
        """How many of the outer loops are the source's. One over wavefronts comes after those."""
        return sum(loop.kind != "wave" for loop in self.outer)

    @cached_property
    def member(self) -> dict[int, Member]:
        """By the statement's index in the kernel."""
        return {member.index: member for member in self.members}

    @cached_property
    def ragged(self) -> tuple[Ragged, ...]:
        return tuple(loop.ragged for loop in self.loops if loop.ragged)

    @cached_property
    def groups(self) -> frozenset[int]:
        """The loops that ragged bounds depend on. Their tiles are 1."""
        return frozenset(k for bound in self.ragged for k in bound.groups)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(loop.name for loop in self.loops)

    @cached_property
    def extents(self) -> tuple[int, ...]:
        return tuple(loop.extent for loop in self.loops)

    @cached_property
    def users(self) -> dict[str, list[Member]]:
        """By tensor."""
        found = defaultdict(list)
        for member in self.members:
            for tensor in member.statement.tensors:
                found[tensor].append(member)
        return found

    @cached_property
    def forms(self) -> dict[str, set[tuple[Expr, ...]]]:
        """The `subscripts` by which the members use each tensor."""
        found = defaultdict(set)
        for member in self.members:
            for access in member.statement.accesses:
                found[access.tensor].add(self.subscripts(access.element, member))
        return found

    def subscripts(self, load: Load, member: Member) -> tuple[Expr, ...]:
        """In the band's loops, with loops of one iteration written as the constants they are."""
        places = member.iterators
        if fixed := self._fixed:
            places = tuple(fixed.get(index.plain, index) for index in places)
        return tuple([substitute(index, places) for index in load.subscripts])

    @cached_property
    def _fixed(self) -> dict[int | None, Affine]:
        return {k: Affine((), loop.start) for k, loop in enumerate(self.loops) if loop.extent == 1}

    def named(self, loops: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.names[k] for k in loops)

    def numbered(self, loops: Iterable[str]) -> tuple[int, ...]:
        return tuple(map(self.names.index, loops))

    def depth(self, slot: int) -> int:
        """How many stepped loops enclose a slot."""
        return min(slot, 2 * len(self.stepped) - slot)

    def enclosing(self, depth: int) -> tuple[int, ...]:
        """The tile loops around that depth."""
        return tuple(k for k in self.order if k not in self.stepped[depth:])


def outer_loops(statements: Sequence[Statement], depth: int) -> tuple[Loop, ...]:
    loops = []
    for k in range(depth):
        values = covering([s.ranges[k] for s in statements])
        loops.append(Loop(statements[0].loops[k], values.start, length(values), "sequential"))
    return tuple(loops)


def reordered(order: Sequence[int], names: Sequence[str], pinned: Sequence[str]) -> tuple[int, ...]:
    """Return the order with the pinned loops rearranged among their places. The other loops keep theirs."""
    wanted = iter([names.index(name) for name in pinned if name in names])
    return tuple(next(wanted) if names[k] in pinned else k for k in order)
