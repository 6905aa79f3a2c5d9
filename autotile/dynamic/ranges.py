"""A kernel whose sizes are ranges. It is read and analysed with those sizes as parameters."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

from msgspec import structs

from autotile.errors import Infeasible, InputError, Position
from autotile.frontends.arithmetic import Types
from autotile.frontends.open_builder import OpenBuilder
from autotile.frontends.source import load_kernel
from autotile.ir.builder import NothingRuns, OutOfBounds
from autotile.ir.formula import Formulas, larger, smaller
from autotile.ir.isl import Isl
from autotile.ir.kernel import Kernel
from autotile.ir.pins import integer
from autotile.ir.size import FUNCTIONS, Size, Symbol, evaluate, length, symbols_in

MAX_SIZE = (1 << 32) - 1
MAX_RANGES = 6

_ON_FORMULAS = FUNCTIONS | {
    "min": lambda *args: reduce(smaller, args),
    "max": lambda *args: reduce(larger, args),
}


class Ranges:
    def __init__(self, source: object, sizes: Mapping[str, int], ranges: Mapping[str, range]) -> None:
        _check_limits(ranges)
        self.zeros: tuple[str, ...] = ()  # the sizes that are 0. Each such case is planned apart
        self.least: dict[str, int] = {}  # of the sizes that were `raised`
        self.running = {name: range(max(values.start, 1), values.stop) for name, values in ranges.items()}
        builder, self._types = OpenBuilder(counting=True), Types()
        load_kernel(source, {**sizes, **self._symbols}, builder)
        assert builder.read_again
        if name := next(iter(builder.unknown), None):
            raise InputError(f"{name} is not defined; if it is a size, give it a value or a range with -D {name}=...")
        self._read_again: Callable[..., Kernel] = builder.read_again
        self.kernel = self.with_ones(())
        self.names = [name for name in self.kernel.sizes if name in ranges]  # as the file defines them
        self.ranges = {name: ranges[name] for name in self.names}
        self.formulas = Formulas()
        variable = self.formulas.variable
        self.sizes = {name: variable(name, self.running[name][0], ranges[name][-1]) for name in self.names}

    @property
    def _symbols(self) -> dict[str, Any]:
        return {name: Symbol(name, values[0], values[-1]).size for name, values in self.running.items()}

    def read(self, sizes: Mapping[str, int], builder: OpenBuilder | None = None) -> Kernel:
        """Return the kernel at these sizes, in the types that serve all the ranges."""
        return structs.replace(self._read_again(sizes, builder, self._types), any_size=True)

    def with_ones(self, ones: Sequence[str]) -> Kernel:
        """Return the kernel with its sizes as parameters, except for those in `ones`, which are 1."""
        sizes = self._symbols | dict.fromkeys(self.zeros, 0) | dict.fromkeys(ones, 1)
        kernel = self.read(sizes, OpenBuilder(counting=True))
        check_extents(kernel)
        return kernel

    def formula(self, size: Any, more: Mapping[str, Any] | None = None) -> Any:
        """Return an extent or a dimension of that kernel, in the sizes that a launch is given and any `more`."""
        raised = {name: larger(self.sizes[name], least) for name, least in self.least.items()}
        return evaluate(size, {**self.sizes, **raised, **(more or {})}, _ON_FORMULAS)

    def raised(self, names: Iterable[str]) -> Ranges:
        """Return the ranges with these sizes starting just above the next power of two."""
        other = copy.copy(self)
        for name in sorted(names):
            values = self.running.get(name, range(0))
            if not (values := range((1 << (values.start - 1).bit_length()) + 1, values.stop)):
                raise Infeasible(f"{name} is too small for this spelling")
            other.least, other.running = other.least | {name: values.start}, other.running | {name: values}
        return other

    def zero_cases(self) -> Iterator[Ranges]:
        """Yield these ranges with some sizes at 0, for each such choice under which a statement still runs."""
        names = [name for name in self.names if 0 in self.ranges[name]]
        for zeros in (case for count in range(len(names)) for case in itertools.combinations(names, count + 1)):
            case = copy.copy(self)
            case.zeros, case.running = zeros, self.running | dict.fromkeys(zeros, range(1))
            try:
                case.kernel = case.with_ones(())
            except NothingRuns:
                continue
            except OutOfBounds as error:
                at = ", ".join(f"{name}=0" for name in zeros)
                raise InputError(f"where {at}, {error.cause}; start the range at 1", error.place) from None
            yield case


def check_extents(kernel: Kernel) -> None:
    """Refuse a kernel unless one nest of tile loops serves all its sizes."""
    context = Isl(kernel.sizes.values())
    for statement in kernel.statements:
        if not (idle := context.set("{ : }").subtract(context.set(statement.domain).params())).is_empty():
            cause = f"this statement does not run at {context.example(idle)}; start the range above that"
            raise InputError(cause, statement.position)
        for loop, values in zip(statement.loops, statement.ranges, strict=True):
            _check_length(length(values), f"the extent of {loop}", statement.position)
        for bound in statement.ragged:  # it is costed group by group, so their number must be known
            shapes = (size for load in bound.reads for size in kernel.tensors[load.tensor].shape)
            if symbols_in([*shapes, *(length(statement.ranges[k]) for k in bound.groups)]):
                cause = f"the ragged loop {statement.loops[bound.loop]} needs a fixed number of groups"
                raise InputError(f"{cause}; give the most, and leave the spare ones empty", statement.position)
    for name in dict.fromkeys(name for statement in kernel.statements for name in statement.tensors):
        for size in kernel.tensors[name].shape:
            _check_length(size, f"a dimension of {name}")


def too_small(kernel: Kernel) -> set[str]:
    """Return the sizes in those extents that are not yet plain and positive where the ranges start."""
    extents = (length(values) for statement in kernel.statements for values in statement.ranges)
    return {symbol.name for symbol in symbols_in(filter(_fault, extents))}


def _check_length(size: object, what: str, place: Position | None = None) -> None:
    if fault := _fault(size):
        raise InputError(f"{what} {fault}", place)


def _fault(size: object) -> str | None:
    """Return why a size cannot be the length of a loop or of a dimension."""
    if not isinstance(size, Size):
        return None
    if any(call.op != "floordiv" for call in size.calls) or any(c < 0 for names, c in size.trend.items() if names):
        return "must be one expression that grows with the sizes, with no min or max"
    lowest = {symbol.name: symbol.low for symbol in sorted(size.symbols, key=str)}
    where = ", ".join(f"{name}={value}" for name, value in lowest.items())
    return f"is below 1 at {where}; start the range above that" if evaluate(size, lowest) < 1 else None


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
