"""The kernel: tensors, and statements with isl domains and access maps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Literal

from msgspec import Struct

from autotile.errors import Position
from autotile.ir.affine import Affine
from autotile.ir.dtypes import DType
from autotile.ir.expr import Expr, Load, iterators, show
from autotile.ir.isl import space
from autotile.ir.ragged import Ragged, with_groups

Role = Literal["input", "output", "temporary"]

BLOCK = 16  # the side of a block of the FRACTAL_NZ format


class Tensor(Struct, frozen=True):
    """Row-major, unless `fractal`: then its last two axes are stored in blocks (FRACTAL_NZ)."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    role: Role
    fractal: bool = False
    declared: tuple[int, ...] | None = None  # the shape that the user declared, if `shape` is a reshaped view of it


class Access(Struct, frozen=True):
    """One reference to a tensor. The accumulator of a reduction both reads and writes."""

    element: Load
    domain: str  # the statement's domain, narrowed by any affine condition around the reference
    reads: bool
    writes: bool
    exact: bool  # False where data decides which element is touched, or whether any is

    @property
    def tensor(self) -> str:
        return self.element.tensor

    @property
    def subscripts(self) -> tuple[Expr, ...]:
        return self.element.subscripts


class Statement(Struct, frozen=True, dict=True, cache_hash=True):
    """`write = value`, or for a reduction `write = reduction(write, value)`, at each point of `domain`."""

    name: str
    loops: tuple[str, ...]
    nest: tuple[int, ...]  # one id per enclosing loop: statements share a loop where the ids agree
    domain: str  # an isl set of [i0, i1, ...]
    ranges: tuple[range, ...]  # its bounding box
    rectangular: bool
    value: Expr
    reduction: str | None  # add, mul, max or min
    guard: Expr | None  # a condition read from data
    accesses: tuple[Access, ...]  # the write comes last
    position: Position | None
    ragged: tuple[Ragged, ...] = ()
    running: bool = False  # a running extremum: the sums that it weights, or that find its place, need not wait for it
    distinct: Load | None = None  # the index that it scatters through, if that is promised not to repeat
    support: str | None = None  # an isl set: the instances of a reduction whose terms may differ from its identity
    unordered: bool = False  # a reduction inside a recurrence takes its terms all at once, and not one by one
    atomic: frozenset[int] | None = None  # each tile's share joins DDR atomically, so these reduced loops are parallel
    paged: bool = False  # a product whose operands are read through a table of pages, straight into the cube's memory

    @property
    def write(self) -> Access:
        return self.accesses[-1]

    @cached_property
    def inputs(self) -> list[str]:
        """The tensor of each access but the write."""
        return [access.tensor for access in self.accesses[:-1]]

    @cached_property
    def tensors(self) -> list[str]:
        """Each tensor that it reads or writes, once."""
        return list(dict.fromkeys(access.tensor for access in self.accesses))

    @cached_property
    def reduced(self) -> frozenset[int]:
        """The loops that it reduces over, if it is a reduction."""
        return frozenset(range(len(self.loops))) - self.indexing if self.reduction else frozenset()

    @cached_property
    def indexing(self) -> frozenset[int]:
        """The loops that decide which element is written, including the group loop of a loop between offsets."""
        between_offsets = (bound for bound in self.ragged if bound.consecutive is not None)
        return with_groups(iterators(self.write.element), between_offsets)

    @property
    def may_be_empty(self) -> bool:
        """Whether it reduces over a ragged loop, so that data may leave a result with no term."""
        return any(bound.loop not in self.indexing for bound in self.ragged)

    def describe(self, access: Access) -> str:
        text = show(access.element, self.loops)
        return f"{text} (line {self.position.line})" if self.position else f"{text} in {self.name}"


class Promises(Struct, frozen=True):
    """What the user guarantees about the contents of tensors, by name. `str` gives the syntax of a nest's `assert`."""

    distinct: tuple[str, ...] = ()  # no two iterations reach one element through these
    finite: tuple[str, ...] = ()  # these hold no inf or NaN

    @staticmethod
    def of(distinct: Iterable[str] = (), finite: Iterable[str] = ()) -> Promises:
        return Promises(tuple(sorted(set(distinct))), tuple(sorted(set(finite))))

    def __bool__(self) -> bool:
        return bool(self.distinct or self.finite)

    def __or__(self, other: Promises) -> Promises:
        return Promises.of(self.distinct + other.distinct, self.finite + other.finite)

    def __sub__(self, other: Promises) -> Promises:
        return Promises.of(set(self.distinct) - set(other.distinct), set(self.finite) - set(other.finite))

    def __str__(self) -> str:
        return " and ".join(f"{kind}({name})" for kind, name in self.pairs())

    def pairs(self) -> list[tuple[str, str]]:
        return [*(("distinct", name) for name in self.distinct), *(("finite", name) for name in self.finite)]

    def each(self) -> list[Promises]:
        return [Promises(**{kind: (name,)}) for kind, name in self.pairs()]

    def meaning(self) -> str:
        """Return the promises in plain words, as a clause of a sentence."""
        clauses = [f"the indices in {name} do not repeat" for name in self.distinct]
        return " and ".join(clauses + [f"{name} holds no inf or NaN" for name in self.finite])

    def sentences(self, spell: Callable[[str], str] = str) -> list[str]:
        """Return one sentence per promise, for comments in emitted code. `spell` makes a name safe in a comment."""
        spelled = Promises.of(map(spell, self.distinct), map(spell, self.finite))
        return [f"The kernel promises {promise}: {promise.meaning()}." for promise in spelled.each()]


class Kernel(Struct, frozen=True):
    """A loop nest. Statements are in the order of the source. A size may be a `Size`, and so may what it decides."""

    name: str
    sizes: dict[str, int]
    tensors: dict[str, Tensor]
    statements: tuple[Statement, ...]
    sample: dict[str, list[int]] = {}  # flat contents of the tensors that ragged bounds read, used for costing
    promises: Promises = Promises()
    assumed_finite: frozenset[str] = frozenset()  # the tensors whose `finite` promise a rewrite has relied on
    guarded: bool = False  # whether its ragged loops were turned into conditions
    any_size: bool = False  # whether it stands for a range of sizes, so that no rewrite may rely on its extents
    modules: dict[str, str] = {}  # by tensor, the PyTorch module that computes it

    @staticmethod
    def from_isl(
        domain: str,
        reads: str,
        writes: str,
        *,
        dtypes: Mapping[str, str] | str = "f32",
        shapes: Mapping[str, Sequence[int]] | None = None,
        sizes: Mapping[str, int] | None = None,
        schedule: str | None = None,
        reductions: Sequence[str] = (),
        temporaries: Sequence[str] = (),
        name: str = "kernel",
    ) -> Kernel:
        """A kernel from an isl union set of statement instances and two union maps of accesses.

        `sizes` binds the parameters. `schedule` gives the order, as a union map or a schedule tree; without it,
        each statement is a nest of its own, in the order of `domain`. Shapes default to what is accessed.
        A statement named in `reductions` adds the product of its reads to the elements that it writes,
        in any order. Any other is costed as the sum of its reads, and one with no reads stores 0.
        """
        from autotile.frontends.isl.reader import read_isl

        return read_isl(
            name, domain, reads, writes, schedule, dtypes, shapes or {}, sizes or {}, reductions, temporaries
        )


def relation_text(depth: int, subscripts: Sequence[Expr]) -> str:
    """The isl map of an access. A subscript read from data may be any element."""
    outputs = [s.text() if isinstance(s, Affine) else f"any{k}" for k, s in enumerate(subscripts)]
    return f"{{ {space(depth)} -> [{', '.join(outputs)}] }}"
