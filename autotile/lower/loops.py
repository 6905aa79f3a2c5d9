"""The tile loops of a band and their split over cores, with bounds from isl's AST builder."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterable
from functools import reduce

import islpy as isl
from msgspec import Struct

from autotile.ir.affine import ZERO, Affine, constant, extremum, iterator
from autotile.ir.expr import Expr, apply
from autotile.ir.formula import ceil_div
from autotile.ir.isl import IN, PARAM, SET, Isl, inequalities, set_text, space
from autotile.ir.size import Size, Symbol, scalar
from autotile.polyhedral.strips import Strip
from autotile.program.program import PART, PIECE, Point, Program, TileLoop

_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "minus": "neg", "min": "min", "max": "max"}
_OPERATORS |= dict.fromkeys(["div", "fdiv_q", "pdiv_q"], "floordiv") | dict.fromkeys(["pdiv_r", "zdiv_r"], "mod")
_OPERATORS |= {"and_": "and", "and_then": "and", "or_": "or", "or_else": "or"}
_OPERATORS |= {name: name for name in ("eq", "le", "lt", "ge", "gt")}


class Header(Struct, frozen=True):
    """The tiles of one loop at one level. It runs only if `condition` holds."""

    loop: int
    level: int
    start: Affine
    stop: Affine
    condition: Expr | None


class TileLoops:
    """A nest of tile loops. Only a loop with several iterations is one. Jobs are dealt to the cores in runs.

    Only some tiles of a ragged loop or a strip have work, so there jobs and parts take turns instead.
    """

    def __init__(self, context: Isl, program: Program, point: Point, cores: int) -> None:
        self.isl, self.band, self.tiling = context, program.band, point
        band, self.strip, self.takes_turns = self.band, program.strip, program.takes_turns
        self.trips = [scalar(program.tiles(k).value(point)) for k in range(len(band.loops))]
        # Where each part is one tile, the loop over the tiles is dealt itself. But each part of a ragged reduction
        # must run, and leave a result, even if it finds no tile.
        counts = program.counts(program.jobs, point)
        tiled = [k for k, loop in enumerate(band.loops) if not (loop.ragged and loop.kind == "reduced")]
        self.jobs = {(k, 0 if k in tiled and n == self.trips[k] else level): n for (k, level), n in counts.items()}
        used = {pair for step in program.steps for pair in step.around} - self.jobs.keys()
        several = {(k, 0): 1 for k, _ in self.jobs if k not in tiled} | program.counts(used, point)
        self.counts = {pair: several[pair] for pair in program.nested(used) if pair in several} | self.jobs
        # Below these levels an epilogue, or each stage of a mixed band, has loops of its own.
        shared = 0 if program.stages else 1 if program.matrix else len(program.levels)
        self.levels = [pair for pair in self.counts if pair not in self.jobs and pair[1] <= shared]
        self.levels = [*self.jobs, *self.levels]
        # An edited plan may tile a loop that must stay whole. It keeps its place, for the checker to see.
        if band.recurrence or any(band.loops[k].whole and not level for k, level in self.levels):
            self.levels.sort(key=lambda pair: (pair[1] > 0, band.order.index(pair[0])))
        if self.takes_turns:  # a core's turn is settled before any of the job runs
            self.levels.sort(key=lambda pair: pair not in self.jobs)
        total = math.prod(self.jobs.values())
        self.run = ceil_div(total, cores)
        self.cores: int = min(cores, total) if self.takes_turns else ceil_div(total, self.run)
        self.first = len(band.outer) + 1  # the variable of the outermost tile loop

    def branch(self, depth: int, loops: Iterable[TileLoop]) -> TileLoops:
        """Another nest, which shares the outermost loops with this one."""
        other = copy.copy(self)
        other.levels = [*self.levels[:depth], *loops]
        return other

    def depth(self, around: Collection[TileLoop]) -> int:
        """How many tile loops enclose a step."""
        return max((n for n, pair in enumerate(self.levels, 1) if pair in around or pair in self.jobs), default=0)

    def iteration(self, pair: TileLoop) -> Affine:
        """Return the number of a tile loop's iteration, counted from 0 also within a part."""
        return self.variable(*pair) - (self.first_tile(pair[0]) if self._in_part(*pair) else ZERO)

    def _in_part(self, loop: int, level: int) -> bool:
        """Whether this tile loop takes one part's run of tiles."""
        return not level and (loop, PART) in self.jobs and not self.band.loops[loop].ragged

    def job(self, loop: int) -> Affine:
        """The number of the part, or the tile, of a loop that the current job has."""
        return sum((self.variable(*pair) for pair in self.jobs if pair[0] == loop), ZERO)

    def first_tile(self, loop: int, ahead: int = 0) -> Affine:
        """Return the first tile of the current part, or of the next. Parts differ in length by one tile at most."""
        parts = self.jobs[loop, PART]
        return ((self.variable(loop, PART) + ahead) * self.trips[loop] + parts - 1) // parts

    def variable(self, loop: int, level: int) -> Affine:
        return iterator(self.first + self.levels.index((loop, level)))

    def number(self, loop: int, level: int) -> Affine:
        """Return the number of the current tile within that of the level above."""
        if level or not self.band.loops[loop].ragged or (loop, PART) not in self.jobs:
            return self.variable(loop, level)
        return self.variable(loop, 0) * self.jobs[loop, PART] + self.variable(loop, PART)

    def headers(self, start: int = 0) -> list[Header]:
        """Return the loops from that depth in. Their variables are the outer loops, the core, then these loops."""
        band, count = self.band, self.first + len(self.levels)
        known = [f"{o.start} <= i{k} < {o.start + o.extent}" for k, o in enumerate(band.outer)]
        known.append(f"0 <= i{self.first - 1} < {self.cores}")
        bounds = [f"{self.variable(*pair).text()} >= 0" for pair in self.levels]
        for k, level in self.levels:
            variable = self.variable(k, level)
            if level == PART:
                bounds.append(f"{variable.text()} < {self.jobs[k, PART]}")
                continue
            for above in range(PART, 1 if band.mixed and level == PIECE else level):
                inner = (
                    self.number(k, n) * self.tiling[k][n] for n in range(above + 1, level + 1) if (k, n) in self.levels
                )
                bounds.append(
                    f"{sum(inner, ZERO).text()} < {band.loops[k].extent if above == PART else self.tiling[k][above]}"
                )
            if self._in_part(k, level) and not isinstance(self.trips[k], Size):
                ahead = variable * self.jobs[k, PART] - self.variable(k, PART) * self.trips[k]
                bounds.append(f"0 <= {ahead.text()} < {self.trips[k]}")
        if not self.takes_turns and self.cores > 1:
            flat = reduce(lambda sum_, pair: sum_ * self.jobs[pair] + self.variable(*pair), self.jobs, ZERO)
            bounds.append(f"0 <= {(flat - iterator(self.first - 1) * self.run).text()} < {self.run}")
        if in_fronts := len(band.outer) > band.source_depth:
            numbers = (self.variable(k, 0) for k, _ in self.jobs if band.loops[k].kind == "sequential")
            bounds.append(f"{sum(numbers, ZERO).text()} = i{band.source_depth}")
        everything = self.isl.set(set_text(count, known + bounds))
        # Where a shifted tile lies in a triangle is known only from the data, and a strip has bounds of its own.
        working = everything if self.takes_turns and not in_fronts else everything.intersect(self._occupied(count))

        headers = []
        context = self.isl.set(set_text(self.first, known))
        for place, (loop, level) in enumerate(self.levels):
            last = self.first + place
            reached = working.project_out(SET, last + 1, count - last - 1)
            hull = isl.Set.from_basic_set(reached.remove_divs().simple_hull())
            domain = everything.project_out(SET, last + 1, count - last - 1).remove_divs().intersect(hull)
            if place >= start and self.strip and (loop, level) == (self.strip.loops[1], 0):
                headers.append(Header(loop, level, *self._in_strip(self.strip), None))
            elif place >= start and self._in_part(loop, level) and isinstance(self.trips[loop], Size):
                headers.append(
                    Header(loop, level, self.first_tile(loop), self.first_tile(loop, 1), None)
                )  # no affine bounds
            elif place >= start:
                headers.append(Header(loop, level, *self._bounds(domain, context, last)))
            context = domain
        return headers

    def _in_strip(self, strip: Strip) -> tuple[Affine, Affine]:
        outer, inner = strip.loops
        row = self.variable(outer, 0) if (outer, 0) in self.levels else ZERO
        return strip.bounds(row, self.tiling[outer][0], self.tiling[inner][0])

    def _occupied(self, count: int) -> isl.Set:
        """The tiles that hold an instance. Those of a triangular or skewed band are not all of them."""
        band = self.band
        occupied = self.isl.set(set_text(count, ["0 = 1"]))
        for member in {(m.statement.domain, m.schedule): m for m in band.members}.values():
            names = [f"p{k}" for k in range(len(member.statement.loops))]
            inside = [f"p{k} = i{k}" for k in range(band.source_depth)]
            for k, row in enumerate(member.schedule):
                if row and (k, 0) in self.levels:
                    start = self.number(k, 0) * self.tiling[k][0] + band.loops[k].start
                    inside.append(f"{start.text()} <= {row.text(names)} < {(start + self.tiling[k][0]).text()}")
            relation = f"{{ {space(len(names), 'p')} -> {space(count)} : {' and '.join(inside) or 'true'} }}"
            occupied = occupied.union(self.isl.set(member.statement.domain).apply(self.isl.map(relation)))
        return occupied

    def _bounds(self, domain: isl.Set, context: isl.Set, variable: int) -> tuple[Affine, Affine, Expr | None]:
        """Return the bounds of the last variable of a `domain`, where those before it lie in `context`."""
        if domain.n_basic_set() > 1:  # an extent is the larger of two sizes
            cases = [_from_constraints(isl.Set.from_basic_set(case), variable) for case in domain.get_basic_sets()]
            starts, stops, _ = zip(*cases, strict=True)
            return extremum("min", starts), extremum("max", stops), None

        def as_parameters(points: isl.Set) -> isl.Set:
            for k in range(variable):
                points = points.set_dim_name(SET, k, f"v{k}")
            return points.move_dims(PARAM, 0, SET, 0, variable)

        schedule = as_parameters(domain).identity().set_tuple_name(IN, "T")
        builder = isl.AstBuild.from_context(as_parameters(context).params())
        node = builder.node_from_schedule_map(isl.UnionMap.from_map(schedule))
        if "?" in node.to_C_str():  # a bound in cases is not affine
            return _from_constraints(domain, variable)
        condition = None
        while _kind(node) == "if_":
            test = _expression(node.if_get_cond())
            condition, node = apply("and", condition, test) if condition else test, node.if_get_then_node()
        if _kind(node) == "user":
            start = _affine(node.user_get_expr().get_op_arg(1))
            return start, start + 1, condition
        start = _affine(node.for_get_init())
        if node.for_is_degenerate():
            return start, start + 1, condition
        if _affine(node.for_get_inc()) != constant(1):
            return _from_constraints(domain, variable)
        limit = node.for_get_cond()
        return start, _affine(limit.get_op_arg(1)) + int(_operator(limit) == "le"), condition


def _from_constraints(domain: isl.Set, variable: int) -> tuple[Affine, Affine, Expr | None]:
    """The same bounds without isl's simplifications."""
    (sides,) = inequalities(domain, IN)
    rests = [(c := dict(side.terms).get(variable, 0), side - iterator(variable) * c) for side in sides]
    start = extremum("max", [(rest // c) * -1 for c, rest in rests if c > 0])
    stop = extremum("min", [rest // -c + 1 for c, rest in rests if c < 0])
    tests = [apply("ge", rest, ZERO) for c, rest in rests if not c]
    return start, stop, reduce(lambda a, b: apply("and", a, b), tests) if tests else None


def _kind(item: isl.AstNode | isl.AstExpr) -> str:
    return (isl.ast_node_type if isinstance(item, isl.AstNode) else isl.ast_expr_type)(item.get_type()).name


def _operator(expression: isl.AstExpr) -> str:
    return _OPERATORS[isl.ast_expr_op_type(expression.get_op_type()).name]


def _affine(expression: isl.AstExpr) -> Affine:
    value = _expression(expression)
    assert isinstance(value, Affine)
    return value


def _expression(expression: isl.AstExpr) -> Expr:
    if _kind(expression) == "int":
        return constant(expression.get_val().to_python())
    if _kind(expression) == "id":
        symbol = Symbol.named(name := expression.get_id().get_name())
        return constant(symbol.size) if symbol else iterator(int(name[1:]))
    op = _operator(expression)
    first, *rest = (_expression(expression.get_op_arg(k)) for k in range(expression.get_op_n_arg()))
    return reduce(lambda a, b: apply(op, a, b), rest, first) if rest else apply(op, first)
