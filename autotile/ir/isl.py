"""One isl context with its parsed sets and maps.

Kernels hold isl's text rather than its objects, so they compare, hash and cross threads freely.
Each call into autotile makes its own `Isl`, as a rule in the context of its thread.

A few integer divisions can keep isl busy for ever, so every question (query) has a limit of steps. A question starts
when a set or a map is requested, or at `next_question`, and covers all calls into isl until the next one. Steps are
isl's allocations and pivots. They are counted and not timed, so that every machine gives the same answer.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, reduce
from typing import Any, TypeVar

import islpy as isl
import numpy as np

from autotile.errors import Error, OutOfMemory, TooHard
from autotile.ir.affine import Affine, Floor, constant, iterator
from autotile.ir.size import Symbol, between, evaluate, pick, readable, symbols_in

MAX_STEPS = 1_000_000  # for one question
# Eliminating divisions from subscripts makes isl's numbers grow, so each step is slower than the last. Common
# subscripts take under 12,000 steps. One with more than _MAX_DIVISIONS would not finish, and is not tried.
_MAX_DIVISION_STEPS, _MAX_DIVISIONS = 15_000, 2
_MOST_MAPS = 512  # that a thread keeps between kernels
SET, IN, OUT, PARAM, DIV = (getattr(isl.dim_type, n) for n in ("set", "in_", "out", "param", "div"))

_BOUNDS = re.compile(r"\((?:i\d+ >= (-?\d+) and|(-?\d+) <=) i\d+ < (-?\d+)\)")
_Answer = TypeVar("_Answer")
_Parsed = TypeVar("_Parsed", isl.Set, isl.Map)


def space(count: int, letter: str = "i") -> str:
    return f"[{', '.join(f'{letter}{k}' for k in range(count))}]"


def set_text(count: int, constraints: Iterable[str]) -> str:
    """The set of [i0, i1, ...] that meet all the constraints."""
    return f"{{ {space(count)} : {' and '.join(f'({c})' for c in constraints) or 'true'} }}"


def box_constraints(ranges: Iterable[range]) -> list[str]:
    return [f"{r.start} <= i{k} < {r.stop}" for k, r in enumerate(ranges)]


def box_text(ranges: Sequence[range]) -> str:
    """The set of [i0, i1, ...] in which each iterator runs over its range."""
    return set_text(len(ranges), box_constraints(ranges))


@lru_cache(maxsize=256)
def plain_box(text: str) -> tuple[range, ...] | None:
    """Return the ranges of a set that is written as one for each iterator, none of them empty. Most domains are."""
    bounds = _BOUNDS.findall(text)
    ranges = tuple(range(int(start or first), int(stop)) for start, first, stop in bounds)
    as_loops = (f"i{k} >= {r.start} and i{k} < {r.stop}" for k, r in enumerate(ranges))
    written = text == set_text(len(ranges), as_loops) or text == box_text(ranges)
    return ranges if written and all(r.start < r.stop for r in ranges) else None


def _symbols(item: isl.Aff | isl.Set) -> dict[int, Symbol]:
    """Return the parameters that are sizes, by their places."""
    named = ((k, Symbol.named(item.get_dim_name(PARAM, k))) for k in range(item.dim(PARAM)))
    return {k: symbol for k, symbol in named if symbol}


def _within_ranges(context: isl.Context, symbols: Iterable[Symbol]) -> isl.Set:
    limits = {str(s): [f"{s} {sign} {end}" for sign, end in ((">=", s.low), ("<=", s.high)) if end] for s in symbols}
    text = " and ".join(limit for pair in limits.values() for limit in pair)
    return isl.Set.read_from_str(context, f"[{', '.join(limits)}] -> {{ : {text} }}")


def _size_of(function: isl.PwAff, op: str) -> Any:
    """Return a function of the sizes as one. If no formula is exact, take the `op`, "min" or "max", of its cases."""
    function = function.coalesce()
    pieces = [isl.PwAff.from_aff(piece) for _, piece in function.get_pieces()]
    values = [affine_of(piece, IN).const for _, piece in function.get_pieces()]
    for piece, value in zip(pieces, values, strict=True):
        if function.ne_set(piece).is_empty():
            return value
    other = "max" if op == "min" else "min"
    return pick(other if function.ne_set(reduce(getattr(isl.PwAff, other), pieces)).is_empty() else op, values)


def affine_of(aff: isl.Aff, kind: isl.dim_type) -> Affine:
    """Convert an integer-valued isl expression to an Affine. `kind` says if it is over inputs or parameters."""
    denominator = aff.get_denominator_val()
    total = constant(aff.get_constant_val().mul(denominator).to_python())
    symbols, variables = _symbols(aff), range(aff.dim(kind))
    for k, symbol in symbols.items():
        total += symbol.size * aff.get_coefficient_val(PARAM, k).mul(denominator).to_python()
    for place, k in enumerate(k for k in variables if kind != PARAM or k not in symbols):
        total += iterator(place) * aff.get_coefficient_val(kind, k).mul(denominator).to_python()
    for k in range(aff.dim(DIV)):
        if coefficient := aff.get_coefficient_val(DIV, k).mul(denominator).to_python():
            total += affine_of(aff.get_div(k), kind) * coefficient
    return total // denominator.to_python()


def inequalities(points: isl.Set, kind: isl.dim_type) -> list[tuple[Affine, ...]]:
    """Return the set as a union of conjunctions, each a tuple of expressions that are all at least 0."""
    next_question(points.get_ctx())
    if symbols := _symbols(points):
        points = points.gist_params(_within_ranges(points.get_ctx(), symbols.values()))
    parts = []
    for part in points.compute_divs().get_basic_sets():
        sides = [(affine_of(c.get_aff(), kind), c.is_equality()) for c in part.get_constraints()]
        parts.append((*(side for side, _ in sides), *(side * -1 for side, equal in sides if equal)))
    return parts


def contains(points: isl.Set, values: Sequence[Any]) -> Any:
    """Return a mask of the points that lie in the set. `values` has one array of coordinates per dimension.

    Any parameter is at its largest.
    """
    sizes = {symbol.name: symbol.ends[1] for symbol in _symbols(points).values()}
    inside = np.zeros(len(values[0]), bool)
    for part in inequalities(points, IN):
        inside |= reduce(
            np.logical_and,
            (Affine(side.terms, evaluate(side.const, sizes)).evaluate(values) >= 0 for side in part),
            np.True_,
        )
    return inside


def next_question(context: isl.Context) -> None:
    """Count steps from 0 again. Raises isl's error if the last question ran out, even if that went unnoticed."""
    isl.Val.zero(context)  # one more step
    context.reset_operations()


def _ran_out(context: isl.Context) -> bool:
    try:
        isl.Val.zero(context)
    except isl.Error:
        return True
    return False


def _divisions(form: Affine) -> frozenset[Floor]:
    floors = frozenset(atom for atom, _ in form.terms if isinstance(atom, Floor))
    return floors.union(*(_divisions(floor.dividend) for floor in floors))


def divides(subscripts: Iterable[object]) -> bool:
    """Return whether any subscript has a division, which gives questions about it the lower limit of steps."""
    return any(isinstance(form, Affine) and _divisions(form) for form in subscripts)


def too_hard(steps: int = MAX_STEPS) -> TooHard:
    cause = f"its bounds, conditions and subscripts take over the limit of {steps:,} steps to analyse"
    return TooHard(f"{cause}; use fewer of %, // and !=")


@contextmanager
def within_limits() -> Iterator[None]:
    """Turn running out of isl steps or of memory into an autotile error. Wrap a whole command or API call in it."""
    try:
        yield
    except isl.Error as error:
        _THREAD.maps.clear()  # isl simplifies in place, and may have stopped halfway
        # isl's parser reports running out as a syntax error.
        if "maximal number of operations" not in str(error) and "read_from_str" not in str(error):
            raise
        raise TooHard(f"the kernel is too intricate: {too_hard()}") from error
    except MemoryError:
        raise OutOfMemory("out of memory: the system refused this process any more") from None
    except Error as error:
        error.args = tuple(map(readable, error.args))  # a message may quote a size that is a parameter
        raise


class _Thread(threading.local):
    """islpy never frees a context that has been used, so a thread keeps one."""

    def __init__(self) -> None:
        self.context = isl.Context()
        self.maps: dict[str, isl.Map] = {}  # few of them name a size, so one kernel's serve the next


_THREAD = _Thread()


class Isl:
    def __init__(self, sizes: Iterable[int] = (), fresh: bool = False) -> None:
        """The symbols in `sizes` are parameters of every set, each within its range.

        A context recycles allocations, so step counts are independent of earlier work only in a `fresh` one.
        """
        self.fresh = fresh
        self.context = isl.Context() if fresh else _THREAD.context
        self.context.reset_operations()
        self.context.set_max_operations(MAX_STEPS)
        self.symbols: list[Symbol] = []
        self.answers: dict[object, Any] = {}  # a cache in which callers keep the answers to costly questions
        self.notes: dict[str, None] = {}  # messages for the user, in order, on fallbacks that a limit forced
        self._sets: dict[str, isl.Set] = {}
        self._maps: dict[str, isl.Map] = {} if fresh else _THREAD.maps
        if len(self._maps) > _MOST_MAPS:
            self._maps.clear()
        self._boxes: dict[str, tuple[tuple[range, ...], bool] | None] = {}
        self.admit(sizes)

    def admit(self, sizes: Iterable[int]) -> None:
        """Let any text use the symbols of these sizes without declaring them."""
        if new := symbols_in(sizes).difference(self.symbols):
            self.symbols += sorted(new, key=str)
            self._sets.clear()

    @contextmanager
    def limited(self, steps: int = MAX_STEPS) -> Iterator[None]:
        """Raises `TooHard` if a question inside takes more steps. The context can be used again after that."""
        next_question(self.context)
        outer = self.context.get_max_operations()
        self.context.set_max_operations(steps)
        try:
            yield
            next_question(self.context)
        except (isl.Error, TypeError):  # islpy raises the second if the steps run out while a number is printed
            if not _ran_out(self.context):
                raise
            self._sets.clear()  # isl simplifies in place, and may have stopped halfway
            self._maps.clear()
            raise too_hard(steps) from None
        finally:
            self.context.reset_operations()
            self.context.set_max_operations(outer)

    def attempt(self, question: Callable[[], _Answer], subscripts: Iterable[object]) -> _Answer | None:
        """Return the answer to a question about these subscripts, or None if it is too hard for isl."""
        divisions = max((len(_divisions(form)) for form in subscripts if isinstance(form, Affine)), default=0)
        if divisions <= _MAX_DIVISIONS:
            with suppress(TooHard), self.limited(_MAX_DIVISION_STEPS if divisions else MAX_STEPS):
                return question()
        return None

    def set(self, text: str) -> isl.Set:
        return self._parsed(isl.Set, self._sets, text)

    def map(self, text: str) -> isl.Map:
        return self._parsed(isl.Map, self._maps, text)

    def accesses(self, domain: str, relation: str) -> isl.Map:
        """Return an access map, within the instances that run."""
        return self.map(relation).intersect_domain(self.set(domain))

    def _parsed(self, kind: type[_Parsed], known: dict[str, _Parsed], text: str) -> _Parsed:
        next_question(self.context)
        if self.symbols:
            brace: int = text.index("{")
            names = dict.fromkeys([*re.findall(r"\w+", text[:brace]), *map(str, self.symbols)])
            text = f"[{', '.join(names)}] -> {text[brace:]}"
        if text not in known:
            known[text] = kind.read_from_str(self.context, text)
            if self.symbols and kind is isl.Set:
                known[text] = known[text].intersect_params(_within_ranges(self.context, self.symbols))
        return known[text]

    def box(self, text: str) -> tuple[tuple[range, ...], bool] | None:
        """The ranges that bound a set, and whether it fills them. None if it is empty."""
        if (ranges := plain_box(text)) is not None:
            return ranges, True
        if text not in self._boxes:
            points = self.set(text)
            if points.is_empty():
                self._boxes[text] = None
            else:
                ranges = self.ranges(points)
                self._boxes[text] = ranges, self.set(box_text(ranges)).is_subset(points)
        return self._boxes[text]

    def example(self, points: isl.Set) -> str:
        """Return the least sizes at which a set has points, as in `M=1, N=5`."""
        sizes = points.params().align_params(self.set("{ : }").get_space())
        point = sizes.from_params().move_dims(SET, 0, PARAM, 0, sizes.dim(PARAM)).lexmin().sample_point()
        return ", ".join(f"{s.name}={point.get_coordinate_val(SET, k)}" for k, s in enumerate(self.symbols))

    @staticmethod
    def ranges(points: isl.Set) -> tuple[range, ...]:
        """Return the bounding box of a set, which must be bounded and not empty."""
        next_question(points.get_ctx())
        if _symbols(points):
            ends = ((points.dim_min(k), points.dim_max(k)) for k in range(points.dim(SET)))
            return tuple(between(_size_of(low, "min"), _size_of(high, "max") + 1) for low, high in ends)
        return tuple(
            range(points.dim_min_val(k).to_python(), points.dim_max_val(k).to_python() + 1)
            for k in range(points.dim(SET))
        )
