"""Where the statements of one kernel go, and its integers: tile starts, blocks of indices, and bounds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from autotile.codegen.text import remainders, signed_sum
from autotile.codegen.triton.sizes import FIRST_SIZE, Sizes
from autotile.codegen.triton.statements import Assign, Block, Names, Statement
from autotile.codegen.triton.values import Value, along
from autotile.ir.affine import Affine, Atom, Extremum, Floor, constant
from autotile.ir.dtypes import bool_, i32
from autotile.ir.size import least
from autotile.ir.tile_program import Band, For, Tile, nodes

LARGE = 1 << 30  # elements, from which on offsets have 64 bits. Those of a partial tile reach past the end


class BlockAxis(NamedTuple):
    """The consecutive indices of one dimension of a block."""

    loop: int
    start: Affine
    length: str
    stops: tuple[Affine, ...]  # those of its indices that reach one of these lie beyond the tile
    values: tuple[Affine, Affine]  # [start, stop) of all tiles
    even: bool = False  # its start is
    suffix: str = ""


@dataclass
class Frame:
    """The body of the kernel, a loop or a condition, while it is written."""

    loops: bool = False
    body: list[Statement] = field(default_factory=list)
    variables: dict[int, Affine | None] = field(default_factory=dict)  # that it sets, with any affine value
    known: dict[Hashable, Value] = field(default_factory=dict)


class Indices:
    def __init__(self, band: Band, blocks: Mapping[int, int], names: Names, sizes: Sizes) -> None:
        self.band, self.blocks, self.names, self.sizes = band, blocks, names, sizes
        self.constants = {k: names.fresh(f"BLOCK_{band.loops[k].name.upper()}") for k in blocks}
        self.frames = [Frame(variables=dict.fromkeys(range(len(band.loops), band.core)))]
        loops = (node for node, _ in nodes(band.body) if isinstance(node, For))
        # By variable, the loop whose tiles it counts.
        self.tile_numbers = {loop.variable: loop.tiles[0] for loop in loops if loop.tiles and loop.tiles[1] == 0}
        self.whole: dict[int, tuple[Affine, Affine]] = {
            k: (constant(loop.start), constant(loop.start + loop.extent))
            for k, loop in enumerate((*band.loops, *band.outer))
        }
        self.ranges = dict(self.whole)  # and those of the variables that are set so far, where they are known
        self.natural = {k for k, (start, _) in self.whole.items() if least(start.const) >= 0}

    @contextmanager
    def inside(self, variable: str | None, text: str) -> Iterator[Frame]:
        """Write the body of a loop or a condition. Until it ends, what outer frames gain comes before it."""
        self.frames.append(frame := Frame(loops=variable is not None))
        yield frame
        self.frames.pop()
        self.add(Block(variable, text, frame.body))

    def add(self, statement: Statement) -> None:
        self.frames[-1].body.append(statement)

    def once(self, key: Hashable, depth: int, name: str, make: Callable[[], Value], temporary: bool = False) -> Value:
        """Return a value under a name, which is assigned in the frame at that depth unless it already has been."""
        for frame in self.frames:
            if key in frame.known:
                return frame.known[key]
        inner, self.frames = self.frames[depth + 1 :], self.frames[: depth + 1]
        value, name = make(), ", ".join(map(self.names.fresh, name.split(", ")))
        self.add(Assign(name, value.text, temporary))
        named = self.frames[-1].known[key] = value._replace(text=name)
        self.frames += inner
        return named

    def depth(self, *forms: Affine) -> int:
        """Return the outermost frame in which all their variables are set."""
        used = {k for form in forms for k in form.iterators}
        return max((n for n, frame in enumerate(self.frames) if used & frame.variables.keys()), default=0)

    def variable(self, number: int) -> str:
        if number >= FIRST_SIZE:
            return list(self.sizes.names.values())[number - FIRST_SIZE]
        name = self.band.variables[number]
        if (k := self.tile_numbers.get(number)) is not None and k not in self.blocks:
            loop = self.band.loops[k]  # its tiles are its values, unless they count from elsewhere
            name = name if loop.start or loop.ragged else loop.name
        return self.names.of(("variable", number), name)

    def number(self, value: int) -> str:
        return self.sizes.formula(value) or str(value)

    def scalar(self, form: Affine, blocks: Mapping[int, str] | None = None) -> str:
        """Return the text of a form. `blocks` has that of any variable which stands for a block of indices."""
        found, rest = remainders(form)
        terms = [self._term(atom, times, blocks or {}) for atom, times in rest.terms]
        terms += [(times, self._divided(atom, "%", blocks or {})) for atom, times in found]
        sign = -1 if rest.const < 0 else 1
        if formula := self.sizes.formula(sign * rest.const):
            return f"({signed_sum([*terms, (sign, formula)], 0)})"
        return f"({signed_sum(terms, rest.const)})"

    def _term(self, atom: Atom, times: int, blocks: Mapping[int, str]) -> tuple[int, str]:
        if isinstance(atom, Floor):
            text = self._divided(atom, "//", blocks)
        elif isinstance(atom, Extremum):
            parts = [self.scalar(arg, blocks) for arg in atom.args]
            text = reduce(lambda a, b: f"tl.{atom.op}imum({a}, {b})", parts)
        else:
            text, loop = blocks.get(atom) or self.variable(atom), self.tile_numbers.get(atom, -1)
            if loop >= 0 and times > 1 and self.sizes.most(self.band.loops[loop].extent) >= LARGE:
                text = f"tl.cast({text}, tl.int64)"
            if times == self.blocks.get(loop):
                return 1, f"{text} * {self.constants[loop]}"
        formula = self.sizes.formula(abs(times))
        return (1 if times > 0 else -1, f"{text} * {formula}") if formula else (times, text)

    def _divided(self, atom: Floor, operator: str, blocks: Mapping[int, str]) -> str:
        dividend = self.scalar(atom.dividend, blocks)
        if self.is_natural(atom.dividend):
            return f"({dividend} {operator} {atom.divisor})"
        return f"{'floor_div' if operator == '//' else 'floor_mod'}({dividend}, {atom.divisor})"

    def is_natural(self, form: Affine) -> bool:
        def natural(atom: Atom) -> bool:
            if isinstance(atom, Extremum):
                return (any if atom.op == "max" else all)(map(self.is_natural, atom.args))
            return self.is_natural(atom.dividend) if isinstance(atom, Floor) else atom in self.natural

        return least(form.const) >= 0 and all(times > 0 and natural(atom) for atom, times in form.terms)

    def is_even(self, form: Affine) -> bool:
        held = (self._held(atom) if isinstance(atom, int) else None for atom, times in form.terms if times % 2)
        return form.const % 2 == 0 and all(value and self.is_even(value) for value in held)

    def _held(self, variable: int) -> Affine | None:
        return next((frame.variables[variable] for frame in reversed(self.frames) if variable in frame.variables), None)

    def axis(self, loop: int, tile: Tile) -> BlockAxis:
        start, stop = tile[loop]
        stops = tuple(end for end in self.minimands(stop) if not self._covers(end - start, loop))
        return BlockAxis(loop, start, self.constants[loop], stops, self.whole[loop], self.is_even(start))

    def _covers(self, length: Affine, loop: int) -> bool:
        return not length.terms and least(length.const) >= self.blocks[loop]

    def minimands(self, form: Affine) -> list[Affine]:
        """Return the values of which this is the least, looking through a variable that holds it."""
        if (k := form.plain) is not None and not form.const:
            held = self._held(k)
            form = held if held and _arguments(held, "min") != [held] else form
        return _arguments(form, "min")

    def indices(self, axis: BlockAxis) -> Value:
        def make() -> Value:
            first = f"{self.scalar(axis.start)} + " if axis.start.terms or axis.start.const else ""
            return Value(f"{first}tl.arange(0, {axis.length})", i32, (axis.loop,))

        name = self.band.variables[axis.loop] + axis.suffix
        return self.once(axis[:3], self.depth(axis.start), name, make)

    def bounds(
        self, axis: BlockAxis, starts: Sequence[Affine], stops: Sequence[Affine], axes: Sequence[int]
    ) -> list[str]:
        """Return the comparisons that hold an axis's indices within these, for a block with these axes."""
        tests = [*((">=", start) for start in starts), *(("<", stop) for stop in dict.fromkeys(stops))]
        return [f"({along(self.indices(axis), axes)} {test} {self.scalar(bound)})" for test, bound in tests]

    def within(self, axis: BlockAxis, starts: Sequence[Affine], stops: Sequence[Affine]) -> list[Value]:
        return [Value(test, bool_, (axis.loop,)) for test in self.bounds(axis, starts, stops, (axis.loop,))]


def _arguments(form: Affine, op: str) -> list[Affine]:
    match form.terms:
        case ((Extremum() as atom, 1),) if atom.op == op:
            return [inner + form.const for arg in atom.args for inner in _arguments(arg, op)]
    return [form]


def maximands(form: Affine) -> list[Affine]:
    return _arguments(form, "max")
