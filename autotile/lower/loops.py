"""The tile loops of a band and their split over cores, with bounds from isl's AST builder."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import islpy as isl

from autotile.ir.affine import ZERO, Affine, constant, extremum, iterator
from autotile.ir.expr import Expr, apply
from autotile.ir.isl import IN, PARAM, SET, Isl, inequalities, set_text, space
from autotile.lower.tile_program import For, Tile
from autotile.memory.program import Program, Tiling, ceil_div

_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "minus": "neg", "min": "min", "max": "max"}
_OPERATORS |= dict.fromkeys(["div", "fdiv_q", "pdiv_q"], "floordiv") | dict.fromkeys(["pdiv_r", "zdiv_r"], "mod")
_OPERATORS |= {"and_": "and", "and_then": "and", "or_": "or", "or_else": "or"}
_OPERATORS |= {name: name for name in ("eq", "le", "lt", "ge", "gt")}


class TileLoops:
    """Only a loop with several tiles becomes a loop. The tiles of the parallel ones are dealt to cores in runs."""

    def __init__(self, context: Isl, program: Program, tiling: Tiling, cores: int) -> None:
        self.isl, self.band, self.tiling = context, program.band, tiling
        band = self.band
        self.trips = [ceil_div(loop.extent, tiles[0]) for loop, tiles in zip(band.loops, tiling, strict=True)]
        outer = [(k, 0) for k in band.order if self.trips[k] > 1]
        inner = [(k, 1) for k in band.order if min(tiling[k][0], band.loops[k].extent) > tiling[k][-1]]
        # The cube's accumulator is drained once for each inner tile of the parallel loops.
        self.levels = sorted(
            outer + inner,
            key=lambda pair: (pair[0] in band.stepped or (pair[1] and band.loops[pair[0]].kind == "reduced"), pair[1]),
        )
        self.dealt = [k for k, _ in outer if band.loops[k].kind == "parallel"]
        total = math.prod(self.trips[k] for k in self.dealt)
        self.run = ceil_div(total, cores)
        self.cores: int = ceil_div(total, self.run)
        self.first = len(band.outer) + 1  # the variable of the outermost tile loop

    def depth(self, repeats: Sequence[tuple[int, int]]) -> int:
        """How many tile loops enclose a step."""
        around = {*repeats, *((k, 0) for k in self.dealt)}
        return max((place for place, pair in enumerate(self.levels, 1) if pair in around), default=0)

    def tile(self, depth: int, level: int) -> Tile:
        """The part of each loop that a step works on."""
        bounds = []
        for k, loop in enumerate(self.band.loops):
            start, stop = constant(loop.start), constant(loop.start + loop.extent)
            exact = loop.extent
            for own, size in enumerate(self.tiling[k][: level + 1]):
                if (k, own) in self.levels[:depth]:
                    start += self._variable(k, own) * size
                    stop = start + size if exact and exact % size == 0 else extremum("min", [start + size, stop])
                    exact = size if exact and exact % size == 0 else 0
            bounds.append((start, stop))
        return tuple(bounds)

    def _variable(self, loop: int, level: int) -> Affine:
        return iterator(self.first + self.levels.index((loop, level)))

    def headers(self) -> list[For]:
        """The loops with empty bodies, outermost first."""
        band, count = self.band, self.first + len(self.levels)
        known = [f"{o.start} <= i{k} < {o.start + o.extent}" for k, o in enumerate(band.outer)]
        known.append(f"0 <= i{self.first - 1} < {self.cores}")
        bounds = [f"{self._variable(*pair).text()} >= 0" for pair in self.levels]
        for own, (start, _) in zip(band.loops, self.tile(len(self.levels), 1), strict=True):
            bounds.append(f"{start.text()} < {own.start + own.extent}")
        for k in (k for k, level in self.levels if level):
            bounds.append(f"{(self._variable(k, 1) * self.tiling[k][1]).text()} < {self.tiling[k][0]}")
        flat = reduce(lambda sum_, k: sum_ * self.trips[k] + self._variable(k, 0), self.dealt, ZERO)
        bounds.append(f"0 <= {(flat - iterator(self.first - 1) * self.run).text()} < {self.run}")
        everything = self.isl.set(set_text(count, known + bounds))
        working = everything.intersect(self._occupied(count))

        headers = []
        context = self.isl.set(set_text(self.first, known))
        for place, (loop, level) in enumerate(self.levels):
            variable = self.first + place
            reached = working.project_out(SET, variable + 1, count - variable - 1)
            hull = isl.Set.from_basic_set(reached.remove_divs().simple_hull())
            domain = everything.project_out(SET, variable + 1, count - variable - 1).remove_divs().intersect(hull)
            start, stop, condition = self._bounds(domain, context, variable)
            name = band.loops[loop].name + ("_inner" if level else "_tile")
            headers.append(For(variable, name, loop, level, start, stop, condition, ()))
            context = domain
        return headers

    def _occupied(self, count: int) -> isl.Set:
        """The tiles that hold an instance. Those of a triangular or skewed band are not all of them."""
        band = self.band
        starts = [start for start, _ in self.tile(len(self.levels), 0)]
        occupied = self.isl.set(set_text(count, ["0 = 1"]))
        for member in {(m.statement.domain, m.schedule): m for m in band.members}.values():
            names = [f"p{k}" for k in range(len(member.statement.loops))]
            inside = [f"p{k} = i{k}" for k in range(len(band.outer))]
            for row, start, tiles in zip(member.schedule, starts, self.tiling, strict=True):
                inside += [f"{start.text()} <= {row.text(names)} < {(start + tiles[0]).text()}"] if row else []
            relation = f"{{ {space(len(names), 'p')} -> {space(count)} : {' and '.join(inside) or 'true'} }}"
            occupied = occupied.union(self.isl.set(member.statement.domain).apply(self.isl.map(relation)))
        return occupied

    def _bounds(self, domain: isl.Set, context: isl.Set, variable: int) -> tuple[Affine, Affine, Expr | None]:
        """Of the last variable of the convex `domain`, given that those before it lie in `context`."""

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
        return iterator(int(expression.get_id().get_name()[1:]))
    op = _operator(expression)
    first, *rest = (_expression(expression.get_op_arg(k)) for k in range(expression.get_op_n_arg()))
    return reduce(lambda a, b: apply(op, a, b), rest, first) if rest else apply(op, first)
