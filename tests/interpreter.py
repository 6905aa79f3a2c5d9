"""Runs kernels one element at a time: as written, and tile by tile through their buffers."""

import ast
import itertools
import math
import operator
from collections import defaultdict

import islpy as isl
import numpy as np

from autotile.ir.affine import Affine
from autotile.ir.dtypes import Kind
from autotile.ir.expr import COMPARISONS, Const, Load

OPS = {name: getattr(np, name) for name in ("exp", "log", "sqrt", "tanh", "sin", "cos", "abs", "isnan", "isinf")}
OPS |= {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "mod", *COMPARISONS)}
OPS |= {"div": np.divide, "pow": np.power, "max": max, "min": min, "erf": math.erf, "not": operator.not_}
OPS |= {"rsqrt": lambda x: 1 / np.sqrt(x), "and": lambda a, b: a and b, "or": lambda a, b: a or b, "complex": complex}
CASTS = {Kind.BOOL: bool, Kind.INT: int, Kind.FLOAT: float, Kind.COMPLEX: complex}


def run_python(text, arrays):
    """Python itself executes the nest's text, which shares nothing with autotile's reader."""

    class Allocate(ast.NodeTransformer):
        def visit_AnnAssign(self, node):
            if node.value:
                return ast.Assign([node.target], node.value)
            return ast.parse(f"{node.target.id} = empty(({ast.unparse(node.annotation.slice)}), object)").body[0]

        def visit_arg(self, node):
            return ast.arg(node.arg)

    tree = ast.fix_missing_locations(Allocate().visit(ast.parse(text)))
    names = {"empty": np.empty, "i32": int}
    exec(compile(tree, "<nest>", "exec"), names)
    function = names[tree.body[-1].name]
    function(*(arrays[argument.arg] for argument in tree.body[-1].args.args))


def evaluate(value, point, read):
    if isinstance(value, Affine):
        return int(value.evaluate(point))
    if isinstance(value, Const):
        return value.value
    if isinstance(value, Load):
        return read(value, tuple(evaluate(index, point, read) for index in value.subscripts))
    if value.op == "select":
        return evaluate(value.args[1 if evaluate(value.args[0], point, read) else 2], point, read)
    args = [evaluate(arg, point, read) for arg in value.args]
    return CASTS[value.dtype.kind](*args) if value.op == "cast" else OPS[value.op](*args)


def execute(statement, point, read, write):
    if statement.guard is None or evaluate(statement.guard, point, read):
        element = statement.write.element
        index = tuple(evaluate(subscript, point, read) for subscript in element.subscripts)
        value = evaluate(statement.value, point, read)
        write(element, index, OPS[statement.reduction](read(element, index), value) if statement.reduction else value)


def points(statement):
    if statement.rectangular:
        return list(itertools.product(*statement.ranges))
    found = []
    isl.Set(statement.domain).foreach_point(
        lambda p: found.append(
            tuple(p.get_coordinate_val(isl.dim_type.set, k).to_python() for k in range(len(statement.loops)))
        )
    )
    return sorted(found)


def source_order(kernel):
    """Every instance, as (statement index, point), in the order of the source."""
    first = {}
    for index, statement in enumerate(kernel.statements):
        for loop in statement.nest:
            first.setdefault(loop, index)

    def time(instance):
        index, point = instance
        nest = kernel.statements[index].nest
        return [*itertools.chain(*zip((first[loop] for loop in nest), point, strict=True)), index]

    return sorted(((i, p) for i, s in enumerate(kernel.statements) for p in points(s)), key=time)


def with_temporaries(kernel, arrays):
    """None stands for junk: arithmetic on it fails."""
    return {name: np.full(tensor.shape, None) for name, tensor in kernel.tensors.items()} | arrays


def run_kernel(kernel, arrays):
    memory = with_temporaries(kernel, arrays)
    for index, point in source_order(kernel):
        execute(
            kernel.statements[index],
            point,
            lambda load, at: memory[load.tensor][at],
            lambda load, at, value: memory[load.tensor].__setitem__(at, value),
        )


class TiledRun:
    """Data reaches a tile only through its regions. Parallel loops run backwards, as other cores might.

    With `prefetch`, a buffer that may have two copies is loaded as early as can be: before its band starts.
    """

    def __init__(self, planning, arrays, prefetch):
        self.kernel, self.prefetch = planning.analysis.kernel, prefetch
        self.ddr = with_temporaries(self.kernel, arrays)
        self.bits = 0
        self.instances = source_order(self.kernel)
        self._outer(planning.bands, ())

    def _outer(self, bands, outer):
        def shared_loop(solved):
            band = solved.model.program.band
            return band.members[0].statement.nest[len(outer)] if len(band.outer) > len(outer) else None

        for loop, group in itertools.groupby(bands, shared_loop):
            group = list(group)
            if loop is None:
                for solved in group:
                    self._band(solved.model.program, solved.outcome.solutions[0].tiling, outer)
                continue
            loops = [solved.model.program.band.outer[len(outer)] for solved in group]
            for value in range(min(o.start for o in loops), max(o.start + o.extent for o in loops)):
                self._outer(group, (*outer, value))

    def _band(self, program, tiling, outer):
        self.program, self.band, self.outer = program, program.band, outer
        self.tiles = [levels[0] for levels in tiling]
        self.before = {name: array.copy() for name, array in self.ddr.items()}
        self.region = {
            (index, self.kernel.statements[index].accesses[number].element): region
            for region in program.regions
            for index, number in region.references
        }
        self.work = defaultdict(list)
        for order, (index, point) in enumerate(self.instances):
            if index in self.band.member and point[: len(outer)] == outer:
                rows = zip(self.band.member[index].schedule, self.band.loops, self.tiles, strict=True)
                key = tuple(row and (row.evaluate(point) - loop.start) // tile for row, loop, tile in rows)
                self.work[index, key].append((order, index, point))
        self.local, self.dirty, self.stored = {}, {}, {}
        if self.work:
            loops = self.band.enclosing(0)
            for place in itertools.product(*map(self._trips, loops)):
                self._depth(0, dict(zip(loops, place, strict=True)))

    def _trips(self, k):
        trips = range(-(-self.band.loops[k].extent // self.tiles[k]))
        return trips[::-1] if self.band.loops[k].kind == "parallel" else trips

    def _depth(self, depth, place):
        regions = [region for region in self.program.regions if region.depth == depth]
        for region in regions:
            self.local[id(region)], self.dirty[id(region)] = self._load(region, place), set()
        self._slot(depth, place)
        if depth < len(self.band.stepped):
            loop = self.band.stepped[depth]
            for trip in self._trips(loop):
                self._depth(depth + 1, place | {loop: trip})
            self._slot(2 * len(self.band.stepped) - depth, place)
        for region in regions:
            self._store(region, place)

    def _load(self, region, place):
        if region.load is None:
            return {}
        source = (self.before if self.prefetch and not region.carried else self.ddr)[region.tensor.name]
        axes = []
        for span in region.load:
            if span.gathered or not all(isinstance(form, Affine) for form in span.forms):
                axes.append(range(span.size))
                continue
            used = sorted({k for form in span.forms for k in form.iterators})
            corners = [
                dict(zip(used, at, strict=True)) for at in itertools.product(*(self._values(k, place) for k in used))
            ]
            values = [form.evaluate(corner) for form in span.forms for corner in corners]
            axes.append(range(max(min(values), 0), min(max(values) + 1, span.size)))
        self.bits += math.prod(map(len, axes)) * region.tensor.dtype.bits
        return {at: source[at] for at in itertools.product(*axes)}

    def _values(self, k, place):
        if k >= len(self.band.loops):
            return [self.outer[k - len(self.band.loops)]]
        loop = self.band.loops[k]
        values = range(loop.start, loop.start + loop.extent)
        return values[place[k] * self.tiles[k] :][: self.tiles[k]] if k in place else values

    def _slot(self, slot, place):
        work = []
        for member in (member for member in self.band.members if member.slot == slot):
            work += self.work[member.index, tuple(row and place.get(k, 0) for k, row in enumerate(member.schedule))]
        for _, index, point in sorted(work) if self.band.recurrence else work:

            def read(load, at, index=index):
                return self.local[id(self.region[index, load])][at]

            def write(load, at, value, index=index):
                self.local[id(self.region[index, load])][at] = value
                self.dirty[id(self.region[index, load])].add(at)

            execute(self.kernel.statements[index], point, read, write)

    def _store(self, region, place):
        local = self.local.pop(id(region))
        for dim, span in enumerate(region.box):
            if local and not span.gathered:
                reach = max(at[dim] for at in local) - min(at[dim] for at in local) + 1
                assert reach <= span.width(self.tiles), f"{region.tensor.name} overflows its buffer"
        writers = [self.band.member[i] for i, n in region.references if self.kernel.statements[i].accesses[n].writes]
        parallel = [k for k in place if self.band.loops[k].kind == "parallel"]
        if region.store is None or any(place[k] and not any(w.schedule[k] for w in writers) for k in parallel):
            return
        for at in self.dirty[id(region)]:
            core = [place[k] for k in parallel]
            assert self.stored.setdefault((region.tensor.name, at), core) == core, "two cores store one element"
            self.ddr[region.tensor.name][at] = local[at]
            self.bits += region.tensor.dtype.bits
