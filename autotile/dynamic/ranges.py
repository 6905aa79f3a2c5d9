"""A nest whose sizes are ranges. It is analysed once, at large stand-in sizes, and isl proves that this serves all."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce

import islpy as isl
from msgspec import structs

from autotile.errors import InputError, Position, unknown
from autotile.frontends.arithmetic import Types
from autotile.frontends.open_nest import FIRST_SYMBOL, OpenBuilder
from autotile.frontends.source import load_kernel
from autotile.ir.affine import Affine
from autotile.ir.expr import show
from autotile.ir.formula import Formulas, Number
from autotile.ir.isl import PARAM, Isl, affine_of
from autotile.ir.kernel import Access, Kernel, Statement, relation_text
from autotile.ir.pins import integer
from autotile.report.symbolic import least_sizes, loop_range, out_of_bounds

MAX_SIZE = (1 << 32) - 1
MAX_RANGES = 6
_STAND_IN = 1 << 26


class Ranges:
    def __init__(self, source: object, sizes: Mapping[str, int], ranges: Mapping[str, range]) -> None:
        _check_limits(ranges)
        self.builder = OpenBuilder(list(ranges), counting=True)
        self.open = load_kernel(source, sizes, self.builder)
        if not (read_again := self.builder.read_again):
            raise InputError("only a loop nest or tensor expressions can have a range for a size")
        self._read_again: Callable[..., Kernel] = read_again
        if strange := set(ranges).difference(self.builder.symbols):
            raise unknown("size", min(strange), [*self.builder.symbols, *self.open.sizes])
        if name := next((name for name in self.builder.symbols if name not in ranges), None):
            raise InputError(f"{name} is not defined; if it is a size, give it a value or a range with -D {name}=...")
        self.isl = Isl()
        self.isl.parameters = self.builder.isl.parameters
        self.zeros: tuple[str, ...] = ()  # the sizes that are 0. Each such case is planned apart
        self.running = {name: range(max(values.start, 1), values.stop) for name, values in ranges.items()}
        self.allowed = self._where({name: (values[0], values[-1]) for name, values in self.running.items()})
        self._check_bounds()
        self._check_groups()
        self.lengths = list(dict.fromkeys(self._lengths()))

        # One kernel serves all sizes, so each operation has the widest type that any end of the ranges needs.
        self.types = Types()
        corners = itertools.product(*((values[0], values[-1]) for values in self.running.values()))
        for corner in dict.fromkeys([*corners, tuple(values[0] for values in ranges.values())]):
            with suppress(InputError):  # any fault shows again where that size is planned
                self.read(dict(zip(ranges, corner, strict=True)))
        self.types.fixed = True

        base = max(_STAND_IN, 2 * max(values.stop for values in ranges.values()))
        self.stand_ins = {name: base + 1 + 2018 * n**3 for n, name in enumerate(self.builder.symbols)}
        self.names = [name for name in self.at_stand_ins(()).sizes if name in ranges]  # as the file defines them
        self.ranges = {name: ranges[name] for name in self.names}
        self.formulas = Formulas()
        variable = self.formulas.variable
        self.sizes = {name: variable(name, self.running[name][0], ranges[name][-1]) for name in self.names}

    def read(self, sizes: Mapping[str, int], builder: OpenBuilder | None = None) -> Kernel:
        return structs.replace(self._read_again(sizes, builder, self.types), any_size=True)

    def zero_cases(self) -> Iterator[Ranges]:
        """Yield these ranges with some sizes at 0, for each such choice under which a statement still runs."""
        names = [name for name in self.names if 0 in self.ranges[name]]
        for zeros in (case for count in range(len(names)) for case in itertools.combinations(names, count + 1)):
            case = copy.copy(self)
            case.zeros, case.stand_ins = zeros, self.stand_ins | dict.fromkeys(zeros, 0)
            case.running = self.running | dict.fromkeys(zeros, range(1))
            case.allowed = self._where({name: (values[0], values[-1]) for name, values in case.running.items()})
            running = [s for s in self.open.statements if not self.isl.set(s.domain).params().is_disjoint(case.allowed)]
            if running:
                case.open = structs.replace(self.open, statements=tuple(running))
                case._check_bounds()
                case.lengths = list(dict.fromkeys(case._lengths()))
                yield case

    def at_stand_ins(self, ones: Sequence[str]) -> Kernel:
        """Return the kernel at the stand-in sizes, except that those named in `ones` are 1."""
        values = self.stand_ins | dict.fromkeys(ones, 1)
        self._check_dependences(values, ones)
        builder = OpenBuilder(counting=True)
        builder.checks_bounds = False  # a stand-in may exceed a dimension that holds every size of its range
        return self.read(values, builder)

    def meanings(self, ones: Sequence[str]) -> dict[int, Number]:
        """The formula that each extent or dimension stands in for."""
        symbols = self.builder.symbols
        values = [1 if name in ones else self.stand_ins[name] for name in symbols]
        sizes = [1 if name in ones else 0 if name in self.zeros else self.sizes[name] for name in symbols]
        found: dict[int, Number] = {}
        for length in self.lengths:
            formula = length.evaluate(sizes)
            if found.setdefault(length.evaluate(values), formula) != formula:
                text = length.text(symbols)
                raise InputError(f"the extent {text} cannot be told from another; rename or simplify it")
        return found

    def reworded(self, message: str) -> str:
        """Return the message with each stand-in replaced by the expression that it stands for."""
        symbols = self.builder.symbols
        values = [self.stand_ins[name] for name in symbols]
        texts = {str(length.evaluate(values)): length.text(symbols) for length in self.lengths}
        return re.sub(r"\b\d{7,}\b", lambda found: texts.get(found[0], found[0]), message)

    def _where(self, bounds: Mapping[str, tuple[int, int | None]]) -> isl.Set:
        pairs = zip(self.isl.parameters, (bounds[name] for name in self.builder.symbols), strict=True)
        limits = (f"{low} <= {parameter}" + f" <= {high}" * (high is not None) for parameter, (low, high) in pairs)
        return self.isl.set(f"{{ : {' and '.join(limits)} }}")

    def _example(self, sizes: isl.Set) -> str:
        values = least_sizes(sizes.intersect(self.allowed).align_params(self.allowed.get_space()))
        return ", ".join(f"{name}={value}" for name, value in zip(self.builder.symbols, values, strict=True))

    def _show(self, statement: Statement, access: Access) -> str:
        names = [*statement.loops, *[""] * (FIRST_SYMBOL - len(statement.loops)), *self.builder.symbols]
        return show(access.element, names)

    def _check_bounds(self) -> None:
        for statement, access, outside in out_of_bounds(self.open, self.builder, self.isl):
            if not outside.is_disjoint(self.allowed):
                cause = f"{self._show(statement, access)} is out of bounds at {self._example(outside)}"
                raise InputError(cause + ("; start the range at 1" if self.zeros else ""), statement.position)

    def _check_groups(self) -> None:
        """A ragged loop is costed group by group, so their number must be known."""
        for statement in self.open.statements:
            points = self.isl.set(statement.domain)
            for bound in statement.ragged:
                groups = (k for k in bound.groups if k < FIRST_SYMBOL)
                lengths = (self._rising(loop_range(points, k)[1], "the number of groups") for k in groups)
                if any(load.tensor in self.builder.dimensions for load in bound.reads) or any(n.terms for n in lengths):
                    cause = f"the ragged loop {statement.loops[bound.loop]} needs a fixed number of groups"
                    raise InputError(f"{cause}; give the most, and leave the spare ones empty", statement.position)

    def _lengths(self) -> Iterator[Affine]:
        """Yield the extent of every loop and dimension, in terms of the symbols."""
        for statement in {statement.domain: statement for statement in reversed(self.open.statements)}.values():
            points = self.isl.set(statement.domain).align_params(self.allowed.get_space())
            if not (idle := self.allowed.subtract(points.params())).is_empty():
                cause = f"this statement does not run at {self._example(idle)}; start the range above that"
                raise InputError(cause, statement.position)
            for k, loop in enumerate(statement.loops):
                yield self._rising(loop_range(points, k)[1], f"the extent of {loop}", statement.position)
        used = {access.tensor for statement in self.open.statements for access in statement.accesses}
        for name in (name for name in self.open.tensors if name in used or not self.zeros):
            for size in filter(None, self.builder.shape(name)):
                text = f"[{', '.join(self.isl.parameters)}] -> {{ [({size.text()})] }}"
                yield self._rising(isl.PwAff(text, self.isl.context), f"a dimension of {name}") if size.terms else size

    def _rising(self, length: isl.PwAff, what: str, place: Position | None = None) -> Affine:
        """Return the length as one expression. Raise unless it is at least 1, and never falls as the sizes grow."""
        starts = {name: (values[0], 0 if name in self.zeros else None) for name, values in self.running.items()}
        onwards = self._where(starts)
        length = length.align_params(onwards.get_space()).intersect_params(onwards)
        for _, piece in length.coalesce().get_pieces():
            value = affine_of(piece, PARAM)
            if onwards.is_subset(isl.PwAff.from_aff(piece).eq_set(length)) and _grows(value):
                if value.evaluate([self.running[name][0] for name in self.builder.symbols]) >= 1:
                    return value
                where = self._example(self.allowed)
                raise InputError(f"{what} is below 1 at {where}; start the range above that", place)
        raise InputError(f"{what} must be one expression that grows with the sizes, with no min or max", place)

    def _check_dependences(self, values: Mapping[str, int], ones: Sequence[str]) -> None:
        """Raise if some size has a conflict that the stand-ins lack, or a read that only they cover with a write."""
        far = self._where({name: (value, value) for name, value in values.items()})
        near = self.allowed.intersect(self._where({name: (0, 1 if name in ones else None) for name in values}))
        uses: dict[str, dict[object, tuple[int, Statement, Access]]] = {}
        for number, statement in enumerate(self.open.statements):
            for access in statement.accesses:
                key = (access.domain, access.subscripts, access.writes)
                uses.setdefault(access.tensor, {}).setdefault(key, (number, statement, access))
        for accesses in uses.values():
            for (first, writer, write), (second, user, use) in itertools.product(accesses.values(), repeat=2):
                if not write.writes:
                    continue
                meeting = self._relation(user, use).apply_range(self._relation(writer, write).reverse())
                there = _at(meeting, far)
                lost = there.domain().intersect(self.isl.set(use.domain)).subtract(meeting.domain()).params()
                new = meeting.subtract(there).params()
                changes = reduce(isl.Set.union, [lost] * (use.reads and first < second), new).intersect(near)
                if not changes.is_empty():
                    raise InputError(
                        f"{self._show(user, use)} depends on the write {self._show(writer, write)} in another way at "
                        f"{self._example(changes)} than at large sizes, so no one schedule serves the range",
                        user.position,
                    )

    def _relation(self, statement: Statement, access: Access) -> isl.Map:
        relation = self.isl.map(relation_text(len(statement.loops), access.subscripts))
        return relation.intersect_domain(self.isl.set(access.domain))


def _at(relation: isl.Map, sizes: isl.Set) -> isl.Map:
    fixed = relation.intersect_params(sizes)
    return fixed.project_out(PARAM, 0, fixed.dim(PARAM))


def _grows(value: Affine) -> bool:
    """Whether the value rises or stays with each size. It is tested at large sizes, to hide a quotient's steps."""
    count = max(value.iterators, default=0) + 1
    origin = value.evaluate([0] * count)
    return all(value.evaluate([_STAND_IN * (k == axis) for k in range(count)]) >= origin for axis in range(count))


def size_range(name: str, given: range | Sequence[int]) -> range:
    """Return the sizes that a range or a pair stands for. A pair includes both its ends."""
    if isinstance(given, range) and given.step == 1:
        return given
    if isinstance(given, range) or len(given) != 2:
        raise InputError(f"the range of {name} is {given!r}, not (least, most) or a range of step 1")
    return range(integer(given[0], f"the least {name}"), integer(given[1], f"the greatest {name}") + 1)


def _check_limits(ranges: Mapping[str, range]) -> None:
    if not ranges:
        raise InputError("a tiling function needs a size that is a range, as in -D T=0..65536")
    if len(ranges) > MAX_RANGES:
        raise InputError(f"{len(ranges)} sizes are ranges, and the limit is {MAX_RANGES}")
    for name, values in ranges.items():
        if not 0 <= values.start < values.stop or not 1 < values.stop <= MAX_SIZE + 1:
            cause = "must ascend from 0 or more, and end between 1 and 2^32 - 1"
            raise InputError(f"the range {values.start}..{values.stop - 1} of {name} {cause}")
