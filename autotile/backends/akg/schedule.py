"""AKG's loops for a graph. AKG asks isl's scheduler for them, and so does this, with the same dependences."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import islpy as isl
from msgspec import Struct, structs

from autotile.backends.akg.graph import Axes, Graph, Op
from autotile.errors import InputError
from autotile.ir.isl import IN, Isl

_LONGEST_SUNK = 17  # a last loop of up to this many iterations is taken out of the band
_TINY = 3
_ISL_OPERATIONS = 20_000_000
_BAND: object = isl.schedule_node_type.band  # islpy's stubs say that a node's type is an int


class Loop(Struct, frozen=True):
    extent: int  # shifts included
    parallel: bool  # AKG may deal its tiles to cores
    shifted: bool = False  # it runs once for a reduction and again for the ops after it, so it must stay whole
    tied: bool = False  # isl may put it before the loop above: which, depends on the hashes of AKG's statements


class Nest(Struct, frozen=True):
    """A band of AKG's. A `dim` string has a group for each of its loops."""

    graph: Graph
    loops: tuple[Loop, ...]
    places: dict[str, Axes]  # by an op's result: where in `loops` each loop of the op is. None is inside the tile
    tiled: bool = True

    def tile_of(self, op: Op, tiles: Sequence[int]) -> list[int]:
        """The op's part of one tile of the band."""
        pairs = zip(self.graph.domain(op), self.places[op.result], strict=True)
        return [n if place is None or not self.tiled else min(n, tiles[place]) for n, place in pairs]


class _Statement(Struct):
    ops: list[Op]
    axes: list[int]  # of the ops' domain, in the order of AKG's loops
    extents: list[int]
    small: list[int]  # what isl is told that they are


def nests(graph: Graph) -> list[Nest]:
    """The bands that have loops, in order."""
    statements, dependences = _statements(graph)
    context = Isl(fresh=True).context
    context.set_schedule_maximize_band_depth(0)
    context.set_schedule_whole_component(0)
    context.set_schedule_treat_coalescing(0)
    context.set_schedule_max_coefficient(1)
    context.set_schedule_max_constant_term(sum(sum(statement.small) for statement in statements))
    domains = (f"S{k}[{_names(s, 'i')}] : {_bounds(s, 'i')}" for k, s in enumerate(statements))
    order = isl.UnionMap(f"{{ {'; '.join(dependences)} }}", context)
    constraints = isl.ScheduleConstraints.on_domain(isl.UnionSet(f"{{ {'; '.join(domains)} }}", context))
    context.reset_operations()
    context.set_max_operations(_ISL_OPERATIONS)
    try:
        schedule = constraints.set_validity(order).set_proximity(order).set_coincidence(order).compute_schedule()
    except isl.Error:
        raise InputError("the kernel has too many loop nests to tell how AKG would schedule them") from None
    finally:
        context.reset_operations()
    bands = list(outer_bands(schedule.get_root()))
    found = [_nest(graph, statements, band) for band in bands]
    starts = [bool(band.band_member_get_coincident(0)) for band in bands]
    # Several bands share one core. Those that start with a sequential loop are tiled only if all do.
    for number, nest in enumerate(found) if len(found) > 1 else ():
        loops = tuple(structs.replace(loop, parallel=False) for loop in nest.loops)
        found[number] = structs.replace(nest, loops=loops, tiled=starts[number] or not any(starts))
    return found


def outer_bands(node: isl.ScheduleNode) -> Iterator[isl.ScheduleNode]:
    if node.get_type() == _BAND:
        yield node
    else:
        for k in range(node.n_children()):
            yield from outer_bands(node.child(k))


def _names(statement: _Statement, letter: str) -> str:
    return ", ".join(f"{letter}{axis}" for axis in statement.axes)


def _bounds(statement: _Statement, letter: str) -> str:
    pairs = zip(statement.axes, statement.small, strict=True)
    return " and ".join([f"0 <= {letter}{axis} < {n}" for axis, n in pairs] or ["true"])


def _groups(graph: Graph) -> list[list[Op]]:
    """Return runs of elementwise ops that isl can schedule as one statement, since its time is superlinear."""
    makers = {op.result: op for op in graph.ops}
    depth: dict[str, int] = {}
    groups: dict[str, list[Op]] = {}
    for op in graph.ops:
        steps = {
            x: not (op.elementwise and not makers[x].reduces and graph.shapes[x] == graph.shapes[op.result])
            for x in op.inputs
            if x in makers
        }
        depth[op.result] = max((depth[x] + step for x, step in steps.items()), default=0)
        groups[op.result] = [op]
        for x, step in steps.items():
            if not step and depth[x] == depth[op.result] and groups[x] is not groups[op.result]:
                small, large = sorted((groups[x], groups[op.result]), key=len)
                large += small
                groups |= {member.result: large for member in small}
    return list({id(group): group for group in groups.values()}.values())


def _statements(graph: Graph) -> tuple[list[_Statement], list[str]]:
    statements: list[_Statement] = []
    dependences: dict[str, None] = {}
    numbers: dict[str, int] = {}
    # isl's integer programs may not end on large extents. Its choice hangs on their order, and on which are tiny.
    large = sorted({n for op in graph.ops for n in graph.domain(op) if n > _TINY})
    small = {n: _TINY + rank for rank, n in enumerate(large, 1)}

    def add(ops: list[Op], axes: list[int], domain: Sequence[int]) -> int:
        extents = [domain[axis] for axis in axes]
        statements.append(_Statement(ops, axes, extents, [small.get(n, n) for n in extents]))
        return len(statements) - 1

    def depend(first: int, second: int, conditions: Sequence[str]) -> None:
        a, b = statements[first], statements[second]
        terms = " and ".join([_bounds(a, "i"), _bounds(b, "j"), *conditions])
        dependences[f"S{first}[{_names(a, 'i')}] -> S{second}[{_names(b, 'j')}] : {terms}"] = None

    for ops in _groups(graph):
        op, domain = ops[0], graph.domain(ops[0])
        reduced = [axis for axis in op.axes if op.reduces and domain[axis] > 1]
        kept = [axis for axis, n in enumerate(domain) if n > 1 and axis not in reduced]
        start = add([], kept, domain) if op.reduces else None
        number = add(ops, kept + reduced, domain)
        numbers |= {op.result: number for op in ops}
        if start is not None:
            same = [f"j{axis} = i{axis}" for axis in kept]
            depend(start, number, [*same, *(f"j{axis} = 0" for axis in reduced)])
            # AKG drops the order among the updates if several loops are reduced, or if they add atomically.
            if len(reduced) == 1 and not (op.atomic and op.result in graph.outputs):
                depend(number, number, [*same, f"j{reduced[0]} = i{reduced[0]} + 1"])
    makers = {op.result: op for op in graph.ops}
    for op in graph.ops:
        for name in op.inputs:
            if name in makers and numbers[name] != numbers[op.result]:
                depend(numbers[name], numbers[op.result], _same_element(graph, makers[name], op, small))
    return statements, list(dependences)


def _same_element(graph: Graph, writer: Op, reader: Op, small: Mapping[int, int]) -> list[str]:
    """Return the constraints between the last write of an element, at i, and a read of it, at j."""
    domain, shape = graph.domain(writer), graph.shapes[writer.result]
    written, read = graph.subscripts(writer, writer.result) or (), graph.subscripts(reader, writer.result)
    reduced = ((k, n) for k, n in enumerate(domain) if writer.reduces and k in writer.axes and n > 1)
    last = [f"i{k} = {small.get(n, n) - 1}" for k, n in reduced]
    if read is not None:
        return last + [f"i{i} = j{j}" for i, j in zip(written, read, strict=True) if i is not None]
    if reader.name != "Reshape":
        return last
    reshaped = graph.domain(reader)
    spans = {(math.prod(reshaped[k + 1 :]), n): k for k, n in enumerate(reshaped)}
    kept = ((i, spans.get((math.prod(shape[k + 1 :]), shape[k]))) for k, i in enumerate(written))
    return last + [f"i{i} = j{j}" for i, j in kept if i is not None and j is not None]


def _nest(graph: Graph, statements: list[_Statement], band: isl.ScheduleNode) -> Nest:
    count = band.band_n_member()
    rows = [(statements[number], row) for number, row in _rows(band).items()]
    coincident = [bool(band.band_member_get_coincident(place)) for place in range(count)]
    reduced = {
        place
        for s, row in rows
        for place, (k, _) in enumerate(row)
        if k is not None and any(op.reduces and s.axes[k] in op.axes for op in s.ops)
    }

    def open_order(p: int, q: int) -> bool:
        """Statements nest the two loops in opposite orders, or each loop has statements that lack the other."""
        pairs = [(row[p][0], row[q][0]) for _, row in rows]
        opposite = len({a < b for a, b in pairs if a is not None and b is not None}) > 1
        apart = len({a is None for a, b in pairs if (a is None) != (b is None)}) > 1
        return (opposite and coincident[p] == coincident[q]) or (apart and not reduced & {p, q})

    loops = []
    for place in range(count):
        uses = ((s, *row[place]) for s, row in rows)
        spans = [(s.extents[k], s.small[k], shift) for s, k, shift in uses if k is not None]
        longest, small, _ = max(spans, default=(1, 2, 0))
        extent = max((n + -(-shift // (small - 1)) * (longest - 1) for n, _, shift in spans), default=1)
        parallel = all(coincident[: place + 1]) and place not in reduced
        tied = any(itertools.starmap(open_order, itertools.product(range(place), range(place, count))))
        loops.append(Loop(extent, parallel, len({shift for *_, shift in spans}) > 1, tied))
    last = ((s.extents, row[-1]) for s, row in rows if s.extents)
    if count > 1 and all(member == (len(n) - 1, 0) and n[-1] <= _LONGEST_SUNK for n, member in last):
        loops.pop()

    places: dict[str, Axes] = {}
    for s, row in rows:
        found = {s.axes[k]: place for place, (k, _) in enumerate(row[: len(loops)]) if k is not None}
        places |= {op.result: tuple(map(found.get, range(len(graph.domain(op))))) for op in s.ops}
    return Nest(graph.keeping([op for op in graph.ops if op.result in places]), tuple(loops), places)


def _rows(band: isl.ScheduleNode) -> dict[int, list[tuple[int | None, int]]]:
    """By statement and place in the band: which of the statement's loops runs there, and its shift."""
    members = band.band_get_partial_schedule()
    rows: dict[int, list[tuple[int | None, int]]] = {}
    for place in range(band.band_n_member()):
        parts = members.get_at(place).get_pw_aff_list()
        for part in map(parts.get_at, range(parts.n_pw_aff())):
            aff = part.get_pieces()[0][1]
            loop = next((k for k in range(aff.dim(IN)) if not aff.get_coefficient_val(IN, k).is_zero()), None)
            number = int(part.domain().get_tuple_name()[1:])
            rows.setdefault(number, []).append((loop, aff.get_constant_val().to_python()))
    return rows
