"""Shapes as formulas in a nest's unknown sizes.

The nest is lowered at stand-in sizes, which are large and all different. isl then says what each extent stands for.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from functools import reduce

import islpy as isl

from autotile.errors import InputError
from autotile.frontends.open_nest import FIRST_SYMBOL, OpenBuilder
from autotile.ir.affine import Affine, constant, extremum, iterator
from autotile.ir.formula import ceil_div
from autotile.ir.isl import PARAM, SET, Isl, affine_of, set_text
from autotile.ir.kernel import Access, Kernel, Statement, relation_text
from autotile.program.program import Dim, Point, Program, TileLoop
from autotile.report.regions import expression

_LARGE = 1 << 20
_SMALL = 16  # a formula has no cases for sizes below this


class Symbols:
    """A formula is an Affine of `names`: the unknown sizes, then any term of them that is not affine."""

    def __init__(self, builder: OpenBuilder, kernel: Kernel, largest_tile: int) -> None:
        self.builder, self.isl = builder, builder.isl
        self.names = list(builder.symbols)
        self.domains = {(s.position, s.nest): self.isl.set(s.domain) for s in kernel.statements if self.names}
        self.meanings: dict[str, str] = {}  # of the stand-in extents
        self.kernel = kernel
        if self.names and builder.read_again:
            values = self._stand_ins(kernel, max(_LARGE, 2 * largest_tile))
            self.kernel = builder.read_again(values)
            self.usual = self._at_least([min(value, _SMALL) for value in values.values()])
        self.ranges = {  # of the source's loops, at the stand-ins
            values: (self.domains[s.position, s.nest], k)
            for s in (self.kernel.statements if self.names else ())
            for k, values in enumerate(s.ranges)
        }

    def _at_least(self, values: Sequence[int]) -> isl.Set:
        limits = (f"{name} >= {value}" for name, value in zip(self.isl.parameters, values, strict=True))
        return self.isl.set(f"{{ : {' and '.join(limits)} }}")

    def _stand_ins(self, kernel: Kernel, large: int) -> dict[str, int]:
        """Return large sizes that keep accesses in bounds. Those that limit each other grow in turn, so none is 1."""
        sizes = self._at_least([0] * len(self.names))
        allowed = reduce(
            isl.Set.subtract, (wrong for *_, wrong in out_of_bounds(kernel, self.builder, self.isl)), sizes
        )
        if allowed.is_empty():
            raise InputError(f"no values of {', '.join(self.names)} keep every access in bounds")
        lengths = [isl.PwAff.param_on_domain_id(sizes, sizes.get_dim_id(PARAM, k)) for k in range(len(self.names))]
        lengths += [loop_range(points, k)[1] for points in self.domains.values() for k in range(points.dim(SET))]
        lengths = list({str(length): length for length in lengths}.values())
        for least in (1, 2, _SMALL, large):
            for number, length in enumerate(lengths):
                most = length.intersect_params(allowed).max_val()
                wanted = least + (1 + 1009 * number**2) * (least == large)
                if not most.is_nan() and not most.is_neginfty():
                    wanted = wanted if most.is_infty() else min(wanted, most.to_python())
                    allowed = length.add_constant_val(_val(length, -wanted)).nonneg_set().intersect(allowed).coalesce()
        return dict(zip(self.names, least_sizes(allowed), strict=True))

    def loop(self, program: Program, k: int) -> tuple[Affine, Affine]:
        """The start and the extent of one of a band's loops."""
        loop, values = program.band.loops[k], []
        for member in program.band.members:
            statement, row = member.statement, member.schedule[k]
            if row and (domain := self.domains.get((statement.position, statement.nest))) is not None:
                values.append(domain.apply(self.isl.map(relation_text(len(statement.loops), [row]))))
        if values:
            start, extent = map(self._formula, loop_range(reduce(isl.Set.union, values), 0))
        elif like := self.ranges.get(range(loop.start, loop.start + loop.extent)):  # a statement that a rewrite added
            start, extent = map(self._formula, loop_range(*like))
        else:
            stands_in = self.names and loop.extent**2 > _LARGE
            start, extent = constant(loop.start), self.term("?") if stands_in else constant(loop.extent)
        self.meanings[str(loop.extent)] = str(self.text(extent))
        return start, extent

    def _formula(self, function: isl.PwAff) -> Affine:
        function = function.align_params(self.usual.get_space()).intersect_params(self.usual)
        for k, name in enumerate(self.builder.symbols):
            function = function.set_dim_id(PARAM, k, isl.Id(name, context=self.isl.context))
        (_, value), *others = function.coalesce().get_pieces()
        return self.term(f"({expression(function)})") if others else affine_of(value, PARAM)

    def size(self, tensor: str, dimension: int, known: int) -> Affine | None:
        """Return a dimension as the source declares it, or None for a private temporary or one that a rewrite added."""
        declared = self.builder.dimensions.get(tensor)
        if not declared:
            return constant(known) if tensor in self.builder.tensors or not self.names else None
        renumbered = {FIRST_SYMBOL + k: iterator(k) for k in range(len(self.builder.symbols))}
        return size.substitute(renumbered) if (size := declared[dimension]) else None

    def term(self, text: str) -> Affine:
        self.names += [text] * (text not in self.names)
        return iterator(self.names.index(text))

    def ceildiv(self, value: Affine, divisor: int) -> Affine:
        if not value.terms:
            return constant(ceil_div(value.const, divisor))
        if value // divisor * divisor == value:
            return value // divisor
        return self.term(f"ceildiv({self.text(value)}, {divisor})")

    def text(self, value: Affine) -> int | str:
        return value.text(self.names) if value.terms else value.const

    def reworded(self, message: str) -> str:
        """Return the message with each stand-in replaced by the formula that it stands for."""
        return re.sub(r"(?<=\()\d+(?=\))|\b\d{7,}\b", lambda found: self.meanings.get(found[0], found[0]), message)


class Formulas:
    """What `Program.shape` gives at a point, if the loops that stay whole there do so at every size."""

    def __init__(self, symbols: Symbols, program: Program, point: Point, extents: Sequence[Affine]) -> None:
        self.symbols, self.program, self.point, self.extents = symbols, program, point, extents
        statements = [member.statement for member in program.band.members]
        self.unguarded = all(s.rectangular and a.domain == s.domain for s in statements for a in s.accesses)

    def _tile(self, k: int, level: int) -> Affine:
        whole = level < 0 or (self.extents[k].terms and self.point[k][level] == self.program.whole_tile(k))
        return self.extents[k] if whole else constant(self.point[k][level])

    def trips(self, pair: TileLoop) -> int | str:
        k, level = pair
        return self.symbols.text(self.symbols.ceildiv(self._tile(k, level - 1), self.point[k][level]))

    def width(self, dim: Dim, size: Affine | None) -> int | str:
        """`size` is that of the tensor's dimension."""
        symbols, span = self.symbols, dim.span
        tiles = [
            symbols.ceildiv(self._tile(k, dim.level), g) * g for k, g in zip(span.loops, dim.granules, strict=True)
        ]
        if not any(tile.terms for tile in tiles) and (span.pieces or span.gathered or span.size == 1):
            return int(dim.width(self.point))
        if span.gathered:
            factors = [str(symbols.text(tile)) for tile in tiles]
            width = tiles[0] if len(tiles) == 1 else symbols.term(f"({')*('.join(factors)})")
        elif not span.pieces:
            width = size or symbols.term("?")
        else:
            at = [self.point[k][dim.level] for k in span.loops]
            holding = (piece for piece in span.pieces if all(side.evaluate(at) >= 0 for side in piece.conditions))
            widest = next(holding, span.pieces[-1]).value
            width, granule = widest.substitute(tiles), math.lcm(*dim.granules)
            # Only a granule, a quotient or a guarded access can reach beyond a tensor that holds every access.
            plain = self.unguarded and all(isinstance(form, Affine) and form.linear for form in span.forms)
            if size and (granule > 1 or not plain):
                width = extremum("min", [width, symbols.ceildiv(size, granule) * granule])
        return symbols.text(symbols.ceildiv(width, dim.pad) * dim.pad)


def out_of_bounds(kernel: Kernel, builder: OpenBuilder, context: Isl) -> Iterator[tuple[Statement, Access, isl.Set]]:
    """Yield each access, with the sizes at which it leaves its tensor."""
    for statement in kernel.statements:
        for access in statement.accesses:
            pairs = zip(access.subscripts, builder.shape(access.tensor), strict=False)
            limits = [f"0 <= {i.text()} < {size.text()}" for i, size in pairs if size and isinstance(i, Affine)]
            inside = context.set(set_text(len(statement.loops), limits))
            yield statement, access, context.set(access.domain).subtract(inside).params()


def least_sizes(sizes: isl.Set) -> list[int]:
    """Return the lexicographically first values of a set of parameters."""
    count = sizes.dim(PARAM)
    point = sizes.from_params().move_dims(SET, 0, PARAM, 0, count).lexmin().sample_point()
    return [point.get_coordinate_val(SET, k).to_python() for k in range(count)]


def loop_range(points: isl.Set, k: int) -> tuple[isl.PwAff, isl.PwAff]:
    """Return the start and the extent of a dimension."""
    low = points.dim_min(k)
    return low, points.dim_max(k).sub(low).add_constant_val(_val(low, 1))


def _val(function: isl.PwAff, number: int) -> isl.Val:
    return isl.Val(str(number), function.get_ctx())
