"""Makes a band of statements that lie on a dependence cycle, skewed by isl's scheduler where it must be.

Tiles run in order and each runs its instances as the source does, so a loop may be tiled exactly when
no dependence goes backwards along it. That is checked here for every loop, whoever proposed it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import islpy as isl

from autotile.errors import TooHard
from autotile.ir.affine import Affine, iterator
from autotile.ir.builder import unique
from autotile.ir.isl import IN, OUT, SET, affine_of, next_question, set_text
from autotile.ir.kernel import Statement, relation_text
from autotile.ir.size import covering, length
from autotile.polyhedral.band import Band, Loop, Member, outer_loops, reordered
from autotile.polyhedral.dependences import Analysis, Conflict, Dependence, common_depth
from autotile.polyhedral.ragged import following_data

# isl's scheduler is superlinear. Beyond these, the source's own loops are used.
_MAX_STATEMENTS = 32
_MAX_STEPS = 300_000
_MAX_COEFFICIENT = 8
_BAND = 1 << 10  # while inverting a schedule, the band's loops are numbered from here
_BAND_NODE: object = isl.schedule_node_type.band

_Rows = dict[int, list[Affine]]


def recurrent_band(analysis: Analysis, indices: Sequence[int], depth: int, pinned_order: Sequence[str]) -> Band:
    statements = [analysis.statements[index] for index in indices]
    dependences = analysis.dependences(indices, depth, relax=False)
    shared = min(common_depth(statements[0], statement) for statement in statements)
    source_rows = {index: [iterator(k) for k in range(depth, shared)] for index in indices}
    band = _band(analysis, source_rows, depth, dependences, pinned_order)
    assert band  # the source's loops can always be inverted
    if any(statement.ragged for statement in statements):
        return following_data(analysis, band, shared - depth)
    # Conditions make every write uncertain. isl can take a minute over the dependences that follow.
    if not any(loop.whole for loop in band.loops) or analysis.kernel.guarded:
        return band
    try:
        with analysis.isl.limited(_MAX_STEPS):
            rows = _isl_rows(analysis, indices, depth, dependences)
            skewed = _band(analysis, rows, depth, dependences, pinned_order) if rows else None
    except TooHard:
        cause = f"The search for a skew of the recurrence from {statements[0].name} on is over isl's limits"
        analysis.isl.notes[f"{cause}, so its loops stay in the source's order."] = None
        return band
    if not skewed or _tiled(skewed) <= _tiled(band):
        return band
    # A skew that takes a loop from the cores is not worth it, unless an order names its loops.
    names, new = ({loop.name for loop in each.loops} for each in (band, skewed))
    return skewed if _parallel(skewed) >= _parallel(band) or new in (names, set(pinned_order)) else band


def _parallel(band: Band) -> int:
    return sum(loop.kind == "parallel" and loop.extent > 1 for loop in band.loops)


def _tiled(band: Band) -> int:
    return sum(not loop.whole and loop.extent > 1 for loop in band.loops)


def _isl_rows(
    analysis: Analysis, indices: Sequence[int], depth: int, dependences: Sequence[Dependence]
) -> _Rows | None:
    """The outermost permutable band that isl finds."""
    if len(indices) > _MAX_STATEMENTS:
        raise TooHard(f"a recurrence is over the limit of {_MAX_STATEMENTS} statements")
    context = analysis.isl.context
    spaces = {
        index: analysis.isl.set(analysis.statements[index].domain)
        .project_out(SET, 0, depth)
        .set_tuple_name(f"S{index}")
        for index in indices
    }
    domain, order = isl.UnionSet.read_from_str(context, "{}"), isl.UnionMap.read_from_str(context, "{}")
    for points in spaces.values():
        domain = domain.union(isl.UnionSet.from_set(points))
    for d in dependences:
        pairs = d.conflict.pairs.project_out(IN, 0, depth).project_out(OUT, 0, depth)
        pairs = pairs.set_tuple_name(IN, f"S{d.source.statement}").set_tuple_name(OUT, f"S{d.sink.statement}")
        next_question(context)
        order = order.union(isl.UnionMap.from_map(_without_sizes(pairs)))
    context.set_schedule_maximize_band_depth(1)
    context.set_schedule_whole_component(1)
    context.set_schedule_treat_coalescing(1)
    context.set_schedule_max_coefficient(_MAX_COEFFICIENT)
    context.set_schedule_max_constant_term(-1)
    try:
        constraints = isl.ScheduleConstraints.on_domain(domain).set_validity(order.coalesce())
        node = constraints.compute_schedule().get_root().child(0)
    except isl.Error:
        next_question(context)  # raises if the real cause was running out of steps
        return None
    if node.get_type() != _BAND_NODE:
        return None

    partial = node.band_get_partial_schedule()
    rows: _Rows = {index: [] for index in indices}
    for member in range(node.band_n_member()):
        found: dict[str, list[tuple[isl.Set, isl.Aff]]] = {}
        functions = partial.get_at(member).get_pw_aff_list()
        for function in map(functions.get_at, range(len(functions))):
            found[function.domain().get_tuple_name() or ""] = function.get_pieces()
        for index in indices:
            pieces = found.get(f"S{index}", [])
            if len(pieces) != 1 or not (row := affine_of(pieces[0][1], IN)).linear:
                return None
            rows[index].append(row.substitute([iterator(depth + k) for k in range(spaces[index].dim(SET))]))
    return rows


def _without_sizes(pairs: isl.Map) -> isl.Map:
    """Return a superset of the pairs: those that there would be if the loops had no bounds.

    With bounds, a row such as `20 t + i` is legal, and only the limit on coefficients rules it out. To prove that
    takes the scheduler's integer program few steps, but on numbers of thousands of digits, and so minutes.
    """
    widened = isl.Map.empty(pairs.get_space())
    for part in pairs.remove_divs().get_basic_maps():
        kept = isl.BasicMap.universe(part.get_space())
        for constraint in part.get_constraints():
            offset = constraint.get_constant_val().to_python()
            signs = (constraint.get_coefficient_val(side, k).sgn() for side in (IN, OUT) for k in range(part.dim(side)))
            is_end = abs(offset) > _MAX_COEFFICIENT or (offset > 0 and all(sign <= 0 for sign in signs))
            if constraint.is_equality() or not is_end:
                kept = kept.add_constraint(constraint)
        widened = widened.union(isl.Map.from_basic_map(kept))
    return widened


def _invert(statement: Statement, rows: Sequence[Affine], depth: int) -> tuple[list[Affine], dict[int, int]] | None:
    """Solve each row for its innermost unsolved iterator. Return the iterators and each one's row, or None."""
    solved = {k: iterator(k) for k in (*range(len(statement.loops)), *range(_BAND, _BAND + len(rows)))}
    pivots: dict[int, int] = {}
    for loop, row in enumerate(rows):
        row = row.substitute(solved)
        free = [(k, c) for k, c in row.terms if isinstance(k, int) and depth <= k < _BAND]
        if not free:
            continue
        k, c = next(((k, c) for k, c in reversed(free) if abs(c) == 1), (0, 0))
        if not c:
            return None
        known = {j: iterator(j) for j in solved} | {k: (iterator(_BAND + loop) - (row - iterator(k) * c)) * c}
        solved = {j: value.substitute(known) for j, value in solved.items()}
        pivots[k] = loop
    return [solved[k] for k in range(len(statement.loops))], pivots


def _band(
    analysis: Analysis, rows: _Rows, depth: int, dependences: Sequence[Dependence], pinned_order: Sequence[str]
) -> Band | None:
    statements = {index: analysis.statements[index] for index in rows}
    inverses = {i: inverse for i, s in statements.items() if (inverse := _invert(s, rows[i], depth))}
    if len(inverses) < len(rows):
        return None
    maps = {i: analysis.isl.map(relation_text(len(s.loops), rows[i])) for i, s in statements.items()}
    distances: dict[object, isl.Set] = {}
    answers: dict[object, bool] = {}

    def goes(d: Dependence, row: int, sign: str, within: frozenset[int] = frozenset()) -> bool:
        """Whether some distance along the row is < 0 or > 0, between instances that agree in the loops `within`."""
        source, sink = d.source.statement, d.sink.statement
        key = (d.conflict, within, *rows[source], *rows[sink])
        if (key, row, sign) not in answers:
            side = analysis.isl.set(set_text(len(rows[source]), [f"i{row} {sign} 0"]))
            if key not in distances:
                pairs = reduce(lambda kept, k: kept.equate(IN, k, OUT, k), within, d.conflict.pairs)
                distances[key] = pairs.apply_domain(maps[source]).apply_range(maps[sink]).deltas()
            answers[key, row, sign] = not distances[key].intersect(side).is_empty()
        return answers[key, row, sign]

    def crosses(d: Dependence, row: int) -> bool:
        return goes(d, row, ">") or goes(d, row, "<")

    outer = outer_loops(list(statements.values()), depth)
    taken = {loop.name for loop in outer}
    loops: list[Loop] = []
    boxes = [analysis.isl.ranges(analysis.isl.set(s.domain).apply(maps[i])) for i, s in statements.items()]
    for row, spans in enumerate(zip(*boxes, strict=True)):
        names = (s.loops[k] for i, s in statements.items() for k, r in inverses[i][1].items() if r == row)
        name = unique(next(names, "t"), taken)
        taken.add(name)
        # The groups of a ragged loop have tiles of 1 and lie outside it, so they settle what crosses between them.
        ragged = (bound for s in statements.values() for bound in s.ragged if bound.loop == depth + row)
        groups = frozenset(k for bound in ragged for k in bound.groups)
        backward = next((d for d in dependences if goes(d, row, "<", groups)), None)
        # Skewed tiles share the rows of their bounding boxes, so they stay on one core.
        unskewed = all(schedule[row].plain is not None for schedule in rows.values())
        parallel = unskewed and not any(crosses(d, row) for d in dependences)
        whole = f"of {analysis.describe(backward)}" if backward else None
        values = covering(spans)
        loops.append(Loop(name, values.start, length(values), "parallel" if parallel else "sequential", whole))
    tiled = [row for row, loop in enumerate(loops) if not loop.whole]

    inner: dict[tuple[int, range], int] = {}
    for index, statement in statements.items():
        pivots = inverses[index][1]
        for k in (k for k in range(depth, len(statement.loops)) if k not in pivots):
            values = statement.ranges[k]
            pivots[k] = inner.setdefault((statement.nest[k], values), len(loops))
            if pivots[k] == len(loops):
                name = unique(statement.loops[k], taken)
                taken.add(name)
                whole = f"it lies inside a cycle through {analysis.describe(dependences[-1])}"
                loops.append(Loop(name, values.start, length(values), "sequential", whole))

    carrying = _carrying_loops(analysis, dependences, depth)
    members = []
    for index, statement in statements.items():
        solved, pivots = inverses[index]
        places = {k: iterator(len(loops) + k) for k in range(depth)} | {k: iterator(r) for k, r in pivots.items()}
        places |= {_BAND + row: iterator(row) for row in range(len(rows[index]))}
        schedule = {r: iterator(k) for k, r in pivots.items()} | dict(enumerate(rows[index]))
        serial = [k for k, loop in enumerate(statement.nest) if loop in carrying]
        members.append(
            Member(
                index,
                statement,
                tuple(value.substitute(places) for value in solved),
                tuple(map(schedule.get, range(len(loops)))),
                serial=frozenset(pivots[k] for k in serial),
                carrying=frozenset(serial),
            )
        )
    order = reordered(range(len(loops)), [loop.name for loop in loops], pinned_order)
    carried = tuple(d for d in dependences if any(crosses(d, row) for row in tiled))
    return Band(tuple(loops), order, (), outer, tuple(members), tuple(dependences), carried, recurrence=True)


def _carrying_loops(analysis: Analysis, dependences: Sequence[Dependence], depth: int) -> set[int]:
    """The ids of the source loops that carry a dependence."""
    found: set[int] = set()
    levels: dict[Conflict, set[int]] = {}
    for d in dependences:
        source, sink = analysis.statements[d.source.statement], analysis.statements[d.sink.statement]
        if d.conflict not in levels:
            next_question(analysis.isl.context)
            levels[d.conflict], pairs = set(), d.conflict.pairs
            for k in range(depth, common_depth(source, sink)):
                same = pairs.equate(IN, k, OUT, k)
                if not pairs.is_subset(same):
                    levels[d.conflict].add(k)
                pairs = same
        commutes = source is sink and source.unordered and d.source == d.sink
        found.update(source.nest[k] for k in levels[d.conflict] if not (commutes and k in source.reduced))
    return found
