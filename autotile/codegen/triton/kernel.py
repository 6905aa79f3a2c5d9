"""One band as a `@triton.jit` function. Each program takes every so-many-th job, and runs the nest inside it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from autotile.codegen.triton.buffers import Around, Buffers
from autotile.codegen.triton.expressions import Expressions
from autotile.codegen.triton.indices import LARGE, Indices, maximands
from autotile.codegen.triton.instructions import Instructions
from autotile.codegen.triton.statements import Assign, Names, Statement, everything, names_in, tidied
from autotile.codegen.triton.values import Value
from autotile.codegen.triton.variants import Variant
from autotile.ir.affine import ZERO, Affine, constant
from autotile.ir.dtypes import i32
from autotile.ir.expr import Load
from autotile.ir.formula import ceil_div
from autotile.ir.intervals import ends
from autotile.ir.size import scalar
from autotile.ir.tile_program import PART, Band, Body, For, If, Instruction, Let, Map, Matmul, Node


class Function(NamedTuple):
    tensors: list[str]  # that it takes, in order
    sizes: list[str]  # then these
    outer: list[str]  # and the values of these loops around it
    parameters: list[str]  # its names for all those
    constants: dict[str, int]
    body: list[Statement]
    doubled: frozenset[str]  # the memories in which a loop fills a buffer that has a second copy


class BandWriter:
    def __init__(self, variant: Variant, band: Band, taken: Sequence[str]) -> None:
        """`taken` has the module's names, and those of the sizes."""
        program, launch, sizes = variant.nest, variant.launches[band.number], variant.sizes
        self.band, self.launch, self.names = band, launch, Names(taken)
        self._looped: dict[str, bool] = {}  # by buffer, whether it is first written inside a loop
        self.pointers = {}
        for name, tensor in program.kernel.tensors.items():  # a tensor's values take its name in lower case
            clashes = name == name.lower() and (tensor.shape or tensor.role != "input")
            self.pointers[name] = self.names.fresh(f"{name}_ptr" if clashes else name)
        self.indices = Indices(band, launch.blocks, self.names, sizes)
        self.buffers = Buffers(band, launch.blocks)
        self.expressions = Expressions(program, self.buffers, self.indices, self.pointers.__getitem__)
        self.instructions = Instructions(self.expressions)

    def function(self) -> Function:
        for size, values in self.indices.sizes.ranges.items():
            if values[-1] >= LARGE:
                self.indices.add(Assign(name := self.indices.sizes.names[size], f"tl.cast({name}, tl.int64)"))
        self._body(self.band.body, ())
        body = tidied(self.indices.frames[0].body)
        used = {name for statement in everything(body) for name in names_in(statement.text)}
        tensors = [name for name, pointer in self.pointers.items() if pointer in used]
        sizes = [name for name in self.indices.sizes.names.values() if name in used]
        loops = enumerate(self.band.outer, len(self.band.loops))
        outer = {loop.name: name for k, loop in loops if (name := self.indices.variable(k)) in used}
        constants = {name: self.launch.blocks[k] for k, name in self.indices.constants.items() if name in used}
        parameters = [*map(self.pointers.__getitem__, tensors), *sizes, *outer.values()]
        return Function(tensors, sizes, list(outer), parameters, constants, body, frozenset(self._doubled(used)))

    def _doubled(self, used: set[str]) -> Iterator[str]:
        """Yield the memory of each buffer with two copies that a loop loads a block into, or multiplies into."""
        streamed = {tensor for name, tensor in self.expressions.streamed.items() if name in used}
        loaded = (name for name in self.buffers.loaded if self.band.buffers[name].tensor in streamed)
        products = (node.write.tensor for node, _ in self.band.instructions() if isinstance(node, Matmul))
        for name in (*loaded, *filter(self._looped.get, products)):
            if self.launch.multibuffer and self.band.buffers[name].copies > 1:
                yield self.band.buffers[name].memory

    def _body(self, body: Body, around: Around, dealt: Mapping[int, str] | None = None) -> None:
        """`dealt` has the job loops whose variables a loop over jobs has set, by id."""
        for node in _without_branches_on_copies(body):
            if isinstance(node, Let):
                self._let(node)
            elif isinstance(node, Instruction):
                self._looped.setdefault(node.views[0].buffer, any(frame.loops for frame in self.indices.frames))
                self.instructions.write(self.buffers.instructions[id(node)])
            elif isinstance(node, For | If):
                self.instructions.before_branch(around, node)
                self._branch(node, around, dealt)
        self.instructions.stores.flush()

    def _let(self, node: Let) -> None:
        value, indices = node.value, self.indices
        if isinstance(value, Affine):
            self._set(node.variable, indices.scalar(value), (value, value + 1), value)
        else:  # a ragged bound, or the end of a subscript's range
            self._set(node.variable, f"{self.expressions.value(value).text}.to(tl.int32)", None, None)
            if node.widest is not None and indices.natural.issuperset(indices.whole):
                indices.natural.add(node.variable)

    def _set(self, variable: int, text: str | None, bounds: tuple[Affine, Affine] | None, value: Affine | None) -> None:
        indices = self.indices
        if text:
            indices.add(Assign(indices.variable(variable), text, temporary=bounds is not None))
        indices.frames[-1].variables[variable] = value
        indices.natural.discard(variable)
        if bounds:
            indices.natural |= {variable} if indices.is_natural(bounds[0]) else set()
            low, high = ends(bounds[0], indices.ranges)[0], ends(bounds[1], indices.ranges)[1]
            # A recurrence's own loops may run past their statements, which conditions then skip.
            indices.ranges[variable] = (low, high) if self.band.recurrence else indices.whole.get(variable, (low, high))

    def _branch(self, node: For | If, around: Around, dealt: Mapping[int, str] | None) -> None:
        indices, inner = self.indices, (*around, node)
        if dealt is None and self._starts_jobs(node):
            return self._deal(node, around)
        if isinstance(node, If):
            with indices.inside(None, self.expressions.value(node.condition).text):
                return self._body(node.body, inner, dealt)
        if id(node) in (dealt or ()):
            variable, tests = indices.variable(node.variable), []
            tests += [f"({variable} >= {indices.scalar(node.start)})"] if node.start != ZERO else []
            tests += [f"({variable} < {self._stop(node)})"] if self._stop(node) != (dealt or {})[id(node)] else []
            with ExitStack() as stack:
                if tests:
                    stack.enter_context(indices.inside(None, " and ".join(tests)))
                return self._body(node.body, inner, dealt)
        if node.stop == node.start + 1 and node.variable not in self.launch.blocks:
            self._set(node.variable, indices.scalar(node.start), (node.start, node.stop), node.start)
            return self._body(node.body, inner, dealt)
        with indices.inside(indices.variable(node.variable), f"range({self._range(node, around)})"):
            self._set(node.variable, None, (node.start, node.stop), None)
            self._body(node.body, inner, dealt)

    def _range(self, loop: For, around: Around) -> str:
        """Return the arguments of a loop's `range`. Those for a part's tiles hold for any number of tiles."""
        k = loop.tiles[0] if loop.tiles and loop.tiles[1] == 0 else None
        part = next((outer for outer in around if isinstance(outer, For) and outer.tiles == (k, PART)), None)
        plain = not self.band.ragged and all(member.statement.rectangular for member in self.band.members)
        narrowed = len(maximands(loop.start) + self.indices.minimands(loop.stop)) > 2 and not self.indices.sizes.ranges
        if part and k is not None and plain and not narrowed:
            name, wide = f"{self.band.loops[k].name}_tiles", self.indices.sizes.most(self._most(loop)) >= LARGE >> 8
            count = Value(f"tl.cast({self._count(loop)}, tl.int64)" if wide else self._count(loop), i32)
            tiles = self.indices.once(name, 0, name, lambda: count).text
            number, parts = self.indices.variable(part.variable), self._most(part)
            return ", ".join(f"tl.cdiv({each} * {tiles}, {parts})" for each in (number, f"({number} + 1)"))
        return self._stop(loop) if loop.start == ZERO else f"{self.indices.scalar(loop.start)}, {self._stop(loop)}"

    def _starts_jobs(self, node: For | If) -> bool:
        """Whether the loop over jobs begins here. Every program goes through the groups that decide their count."""
        jobs = _job_loops([node])
        counted = [loop for loop in jobs if self.band.ragged and loop.stop.terms]
        return bool(jobs) and (not counted or node is counted[0])

    def _deal(self, first: For | If, around: Around) -> None:
        """Write the job loops from here in as one loop."""
        indices, loops = self.indices, _job_loops([first])
        by_data = isinstance(first, For) and self.band.ragged and bool(first.stop.terms)
        counts = {id(loop): self._stop(loop) if by_data and loop is first else self._count(loop) for loop in loops}
        total = _product(counts.values())
        job = indices.variable(loops[0].variable) if len(loops) == 1 else self.names.fresh("job")
        start = "tl.program_id(0)"
        if by_data and any(isinstance(outer, For) for outer in around):
            indices.frames[0].body.append(Assign(start := self.names.fresh("first_job"), "tl.program_id(0)"))
        tiled = (self.band.loops[loop.tiles[0]] for loop in loops if loop.tiles and loop.tiles[1] != PART)
        fixed = not by_data and not any(indices.sizes.form(loop.extent) for loop in tiled)
        with ExitStack() as stack:
            if fixed and math.prod(map(self._most, loops)) == self.launch.programs:
                indices.add(Assign(job, start, temporary=True))
            else:
                stack.enter_context(indices.inside(job, f"range({start}, {total}, tl.num_programs(0))"))
            for place, loop in enumerate(loops):
                later = _product(list(counts.values())[place + 1 :])
                text = f"{job} // ({later})" if later else job
                text = f"{text} % {counts[id(loop)]}" if place else text
                self._set(loop.variable, text if len(loops) > 1 else None, (ZERO, constant(self._most(loop))), None)
            self._branch(first, around, counts)
        if start != "tl.program_id(0)":
            indices.add(Assign(start, f"floor_mod({start} - tl.maximum({total}, 0), tl.num_programs(0))"))

    def _most(self, loop: For) -> int:
        assert loop.tiles
        tiled = self.band.loops[loop.tiles[0]]
        return (tiled.parts or 1) if loop.tiles[1] == PART else scalar(ceil_div(tiled.extent, tiled.tiles[0]))

    def _count(self, loop: For) -> str:
        """Return the number of a loop's tiles or parts."""
        assert loop.tiles
        k, extent = loop.tiles[0], self.band.loops[loop.tiles[0]].extent
        if loop.tiles[1] == PART:
            return str(self._most(loop))
        size = self.indices.number(extent)
        return f"tl.cdiv({size}, {self.indices.constants[k]})" if k in self.launch.blocks else size

    def _stop(self, loop: For) -> str:
        whole = loop.tiles and loop.tiles[1] <= 0 and loop.stop == constant(self._most(loop))
        return self._count(loop) if whole else self.indices.scalar(loop.stop)


def _without_branches_on_copies(body: Body) -> Iterator[Node]:
    """Huawei's compiler fails on an `if` that may leave a product as it is, so such a mask goes over every tile."""
    for before, node in zip((None, *body), body, strict=False):
        copied = isinstance(before, Map) and isinstance(before.value, Load)
        yield from node.body if copied and isinstance(node, If) and node.optional else [node]


def _product(counts: Iterable[str]) -> str:
    """`tl.cdiv` of two constants gives a Python int, which Triton takes only on the right of an operator."""
    return " * ".join(sorted(counts, key=lambda count: bool(re.match(r"tl\.cdiv\(\d", count))))


def _job_loops(body: Sequence[Node]) -> list[For]:
    """Return the job loops in a body, outermost first. They all lie around every instruction."""
    for node in (node for node in body if isinstance(node, For | If)):
        if found := [*([node] if isinstance(node, For) and node.job else []), *_job_loops(node.body)]:
            return found
    return []
