"""One band's instructions in C: loops over a tile's elements, and calls of `transfer`."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autotile.codegen.c.lines import Block, Line
from autotile.codegen.c.names import Names
from autotile.codegen.c.runtime import value_type
from autotile.codegen.c.values import Values, converted, grouped, literal, operation
from autotile.ir.affine import ZERO, Affine, constant, iterator
from autotile.ir.dtypes import DType, Kind, f64
from autotile.ir.expr import Expr, Load, Op, iterators, loads, substitute
from autotile.ir.kernel import BLOCK
from autotile.ir.strides import row_major_strides
from autotile.ir.tile_program import Axis, Band, Copy, Elementwise, Fill, Instruction, Reduce, TileProgram, View


class Movement(NamedTuple):
    """What a transfer does to each element."""

    source: DType
    destination: DType
    combine: str | None

    @property
    def name(self) -> str:
        types = "_TO_".join(dtype.name for dtype in dict.fromkeys([self.source, self.destination]))
        return f"{self.combine or 'copy'}_{types}".upper()


class Address(NamedTuple):
    """An element's place: `base`, and an index that is `linear` plus `others`, which depend on `irregular`."""

    base: str
    linear: Affine
    others: list[str]
    irregular: frozenset[int]


def by_value(program: TileProgram, name: str) -> bool:
    return program.tensors[name].role == "input" and not program.tensors[name].shape


class Instructions:
    def __init__(self, program: TileProgram, band: Band, names: Names, movements: dict[Movement, str]) -> None:
        """`movements` gathers the kinds of transfer that the kernel makes."""
        self.program, self.band, self.names, self.movements = program, band, names, movements
        self.values = Values(self.variable, self._read)
        self._views: dict[str, View] = {}
        self._fixed: list[Affine] = list(map(iterator, range(len(band.variables))))

    def variable(self, number: int) -> str:
        return self.names.of("variable", self.band.variables[number])

    def written(self, node: Instruction) -> Iterator[Line]:
        self._views = {view.buffer: view for view in node.views}
        if isinstance(node, Fill):
            yield self._fill(node.views[0], node.value)
            return
        assert isinstance(node, Elementwise)
        # An axis with one value needs no loop.
        single = {axis.variable: axis.start for axis in node.axes if axis.stop == axis.start + 1}
        self._fixed = [single.get(k, iterator(k)) for k in range(len(self.band.variables))]
        axes = [axis for axis in node.axes if axis.variable not in single]
        if isinstance(node, Copy):
            if node.pad is not None and not self._covers(node):
                yield self._fill(node.views[0], node.pad)
            yield self._transfers(node, axes)
        elif isinstance(node, Reduce):
            yield self._reduction(node, axes)
        else:
            yield self._nest(axes, node, self._set(node.write, self._text(node.value, stored=True)))

    def _text(self, value: Expr, stored: bool = False) -> str:
        return self.values.text(substitute(value, self._fixed), stored)

    def _nest(self, axes: Sequence[Axis], node: Elementwise | None, *body: Line) -> Line:
        """Return the body in loops over the axes, under the node's conditions."""
        heads = [self.loop(axis.variable, axis.start, axis.stop) for axis in axes]
        if tests := [self._text(test) for test in ((node.mask, node.guard) if node else ()) if test]:
            heads.append(f"if ({tests[0] if len(tests) == 1 else ' && '.join(map(grouped, tests))})")
        for head in reversed(heads or ([""] if len(body) > 1 else [])):
            body = (Block(head, body),)
        return body[0]

    def loop(self, variable: int, start: Affine, stop: Affine) -> str:
        name = self.variable(variable)
        return f"for (int64_t {name} = {self.values.affine(start)}; {name} < {self.values.affine(stop)}; {name}++)"

    def _reduction(self, node: Reduce, axes: Sequence[Axis]) -> Line:
        """A tile's terms are summed in a wider type and rounded once, as a unit's adder tree nearly does."""
        dtype, kept = node.write.dtype, iterators(node.write)
        folded = [axis for axis in axes if axis.variable not in kept]
        old, term = self._text(node.write), self._text(node.value)
        if not folded or node.mask or node.guard or len(loads(node.write)) > 1:
            update = Op(node.reduction, (node.write, node.value), dtype)
            return self._nest(axes, node, self._set(node.write, operation(update, [old, term], stored=True)))
        wide, result = f64 if dtype.kind is Kind.FLOAT else dtype, self.names.of("local", "result")
        so_far = Load(result, (), wide)
        step = f"{result} = {operation(Op(node.reduction, (so_far, so_far), wide), [result, term])};"
        body = (
            f"{value_type(wide)} {result} = {old};",
            self._nest(folded, None, step),
            self._set(node.write, converted(result, wide, dtype, stored=True)),
        )
        return self._nest([axis for axis in axes if axis.variable in kept], None, *body)

    def _transfers(self, copy: Copy, axes: Sequence[Axis]) -> Line:
        """One call moves rows of adjacent elements. Any further axis is a loop around it."""
        ends = [self._address(substitute(end, self._fixed)) for end in (copy.write, copy.value)]
        irregular = {*copy.apart, *(k for test in (copy.mask, copy.guard) if test for k in iterators(test))}
        irregular.update(*(end.irregular for end in ends))
        steps = {axis: [dict(end.linear.terms).get(axis.variable, 0) for end in ends] for axis in axes}
        regular = [axis for axis in axes if axis.variable not in irregular and steps[axis][0]]
        columns = next((axis for axis in regular if steps[axis] == [1, 1]), None)
        rows = min((axis for axis in regular if axis is not columns), key=lambda a: abs(steps[a][0]), default=None)
        corner = {axis.variable: axis.start for axis in (rows, columns) if axis}
        start = [corner.get(k, iterator(k)) for k in range(len(self._fixed))]
        places = [
            f"{end.base}, {self._index(end._replace(linear=end.linear.substitute(start)))}, {pitch}"
            for end, pitch in zip(ends, steps[rows] if rows else (0, 0), strict=True)
        ]
        counts = [self._length(axis) if axis else "1" for axis in (rows, columns)]
        kind = self._movement(copy, copy.combine)
        if copy.first:
            kind = f"{grouped(self._text(copy.first))} ? {self._movement(copy, None)} : {kind}"
        call = f"transfer({', '.join([kind, *places, *counts])});"
        return self._nest([axis for axis in axes if axis.variable not in corner], copy, call)

    def _length(self, axis: Axis) -> str:
        length = axis.stop - axis.start
        tiles = (self.values.sizes[k] for k in sorted(axis.start.iterators & self.values.sizes.keys()))
        return next((name for size, name in tiles if length == constant(size)), self.values.affine(length))

    def _movement(self, copy: Copy, combine: str | None) -> str:
        movement = Movement(copy.value.dtype, copy.write.dtype, combine)
        return self.movements.setdefault(movement, self.names.of("movement", movement.name))

    def _covers(self, copy: Copy) -> bool:
        """Whether it surely writes all of its view, and so leaves nothing to pad."""
        lengths = [axis.stop - axis.start for axis in copy.axes if axis.variable in iterators(copy.write)]
        plain = all(isinstance(index, Affine) and index.linear for index in copy.write.subscripts)
        if copy.mask or copy.guard or not plain or any(length.terms for length in lengths):
            return False
        return math.prod(length.const for length in lengths) == math.prod(self.band.buffers[copy.write.tensor].shape)

    def _fill(self, view: View, value: float) -> str:
        buffer, (base, first) = self.band.buffers[view.buffer], self._tile(view)
        count = math.prod(buffer.shape)
        return f"fill_{buffer.dtype}({base}, {self.values.affine(first)}, {count}, {literal(value, buffer.dtype)});"

    def _tile(self, view: View) -> tuple[str, Affine]:
        """Return the pointer to the view's copy of its buffer, and the first element of its tile there."""
        buffer = self.band.buffers[view.buffer]
        indices = [view.vector_core] if view.vector_core and self.band.vector_cores > 1 else []
        if buffer.copies > 1:
            indices.append(view.turn % buffer.copies)
        base = self.names.of("buffer", buffer.name) + "".join(f"[{self.values.affine(index)}]" for index in indices)
        return base, view.slot * (buffer.bytes // buffer.packed * 8 // buffer.dtype.bits)

    def _address(self, load: Load) -> Address:
        view = self._views.get(load.tensor) or View(buffer=load.tensor, origin=(ZERO,) * len(load.subscripts))
        fractal = False
        if buffer := self.band.buffers.get(load.tensor):
            (base, linear), strides = self._tile(view), buffer.strides
        else:
            tensor, name = self.program.tensors[load.tensor], self.names.of("tensor", load.tensor)
            base, linear = f"&{name}" if by_value(self.program, load.tensor) else name, ZERO
            strides, fractal = row_major_strides(tensor.shape), tensor.fractal
        others, irregular, clamped = [], set[int](), dict(view.clamped)
        for dim, (index, origin) in enumerate(zip(load.subscripts, view.origin, strict=True)):
            blocked = fractal and dim == len(strides) - 1
            stride = BLOCK if fractal and dim == len(strides) - 2 else strides[dim]
            if isinstance(index, Affine) and dim not in clamped and not blocked:
                linear += (index - origin) * stride
                continue
            text = self.values.text(index - origin if isinstance(index, Affine) else index)
            if origin != ZERO and not isinstance(index, Affine):
                text = f"sub_i64({text}, {self.values.affine(origin)})"
            text = f"clamp({text}, {clamped[dim]})" if dim in clamped else grouped(text)
            if blocked:
                rows = self.program.tensors[load.tensor].shape[-2]
                text = f"{text} / {BLOCK} * {rows * BLOCK} + {text} % {BLOCK}"
            others.append(text if stride == 1 else f"{stride} * {text}")
            irregular |= iterators(index)
        irregular.update(*(Affine((term,)).iterators for term in linear.terms if not isinstance(term[0], int)))
        return Address(base, linear, others, frozenset(irregular))

    def _index(self, address: Address) -> str:
        linear = [self._differences(address.linear)] if address.linear != ZERO or not address.others else []
        return " + ".join([*address.others, *linear]).replace("+ -", "- ")

    def _differences(self, form: Affine) -> str:
        """Return an index with each loop beside its tile's start, as in `64 * (m - m_start) + (k - k_start)`."""
        parts, terms = [], dict(form.terms)
        for atom, times in sorted(form.terms, key=lambda term: -term[1]):
            if isinstance(atom, int) and times > 0 and (start := next((a for a in terms if terms[a] == -times), None)):
                difference = self.values.affine(Affine.of([(atom, 1), (start, -1)]))
                parts.append(f"({difference})" if times == 1 else f"{times} * ({difference})")
                del terms[atom], terms[start]
        rest = Affine.of(terms.items(), form.const)
        if len(parts) == 1 and rest == ZERO:
            return parts[0].removeprefix("(").removesuffix(")") if parts[0][0] == "(" else parts[0]
        return " + ".join([*parts, self.values.affine(rest)] if rest != ZERO or not parts else parts)

    def _read(self, load: Load) -> str:
        address = self._address(load)
        return f"get_{load.dtype}({address.base}, {self._index(address)})"

    def _set(self, write: Load, value: str) -> str:
        address = self._address(substitute(write, self._fixed))
        return f"set_{write.dtype}({address.base}, {self._index(address)}, {value});"


def transfer_function(movements: dict[Movement, str]) -> str:
    """Return `transfer`, with a case for each kind that the kernel uses."""
    cases = []
    for (source, destination, combine), name in movements.items():
        if source == destination and not combine and source.bits >= 8:
            size = source.bits // 8
            move = f"memmove((char *)to + {size} * to_at, (const char *)from + {size} * from_at, {size} * columns);"
        else:
            value = converted(f"get_{source}(from, from_at + k)", source, destination, stored=not combine)
            if combine:
                end = Load("", (), destination)
                value = operation(
                    Op(combine, (end, end), destination), [f"get_{destination}(to, to_at + k)", value], True
                )
            move = f"for (int64_t k = 0; k < columns; k++) {{\n    set_{destination}(to, to_at + k, {value});\n}}"
        cases.append(f"case {name}:\n" + textwrap.indent(f"{move}\nbreak;", "    "))
    return f"""\
enum movement {{ {", ".join(movements.values())} }};

/* Every transfer goes through here, so a DMA call can take its place. It moves `rows` rows of `columns` adjacent
   elements, or nothing if either is not positive. Places and pitches count elements. */
static void transfer(enum movement kind, void *to, int64_t to_at, int64_t to_pitch,
                     const void *from, int64_t from_at, int64_t from_pitch, int64_t rows, int64_t columns) {{
    for (; rows > 0 && columns > 0; rows--, to_at += to_pitch, from_at += from_pitch) {{
        switch (kind) {{
{textwrap.indent(chr(10).join(cases), " " * 8)}
        }}
    }}
}}"""
