"""Reads a kernel from isl's union sets and maps. `Kernel.from_isl` documents the arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import TypeVar

import islpy as isl

from autotile.errors import InputError, check_known, unknown
from autotile.frontends.arithmetic import Arithmetic, Types
from autotile.ir.affine import Affine, constant, iterator
from autotile.ir.builder import KernelBuilder, unique
from autotile.ir.dtypes import dtype_named
from autotile.ir.expr import Expr, Load
from autotile.ir.isl import IN, OUT, PARAM, SET, Isl, affine_of, next_question, within_limits
from autotile.ir.kernel import Kernel, Role, Tensor, relation_text
from autotile.ir.pins import integer

_Union = TypeVar("_Union", isl.UnionSet, isl.UnionMap)
_Reference = tuple[str, tuple[Affine, ...]]


@within_limits()
def read_isl(
    name: str,
    domain: str,
    reads: str,
    writes: str,
    schedule: str | None,
    dtypes: Mapping[str, str] | str,
    shapes: Mapping[str, Sequence[int]],
    sizes: Mapping[str, int],
    reductions: Sequence[str],
    temporaries: Sequence[str],
) -> Kernel:
    reductions, temporaries = ([names] if isinstance(names, str) else names for names in (reductions, temporaries))
    builder = KernelBuilder()
    reader = _Reader(builder.isl, sizes)
    domains = reader.domains(domain)
    read, written = reader.references(reads, "reads", domains), reader.references(writes, "writes", domains)
    running = [statement for statement, points in domains.items() if not points.is_empty()]
    for statement in running:
        if len(written[statement]) != 1:
            raise InputError(f"{statement} needs one write, and has {len(written[statement])}", "writes")
    outputs = {references[0][0] for references in written.values() if references}
    paths = reader.paths(schedule, domains) if schedule else {s: (k,) for k, s in enumerate(domains)}
    check_known("size", sizes, reader.parameters)
    check_known("statement", reductions, domains)
    check_known("tensor", [*shapes, *temporaries, *(() if isinstance(dtypes, str) else dtypes)], reader.shapes)

    for tensor, accessed in sorted(reader.shapes.items()):
        if not isinstance(dtypes, str) and tensor not in dtypes:
            raise InputError(f"{tensor} has no type", "dtypes")
        dtype = dtype_named(dtypes if isinstance(dtypes, str) else dtypes[tensor])
        role: Role = "temporary" if tensor in temporaries else "output" if tensor in outputs else "input"
        shape = tuple(integer(size, f"a size of {tensor}") for size in shapes.get(tensor, accessed))
        builder.declare(Tensor(tensor, dtype, shape, role))

    loop_ids: dict[tuple[int, ...], int] = {}
    for statement in sorted(running, key=paths.__getitem__):
        points, path = domains[statement], paths[statement]
        loops: list[str] = []
        for k in range(points.dim(SET)):
            loops.append(unique(points.get_dim_name(SET, k) or f"i{k}", set(loops)))
        nest = [loop_ids.setdefault((k, *path[: k + 1]), len(loop_ids)) for k in range(len(loops))]
        write, *loads = (
            Load(tensor, subscripts, builder.tensors[tensor].dtype)
            for tensor, subscripts in written[statement] + read[statement]
        )
        reduces = statement in reductions
        operands: list[Expr] = [load for load in loads if not (reduces and load == write)]
        domain = _anonymous(points)
        combine = partial(Arithmetic(builder, len(loops), domain, Types()).apply, "mul" if reduces else "add")
        value = reduce(combine, operands or [constant(int(reduces))])
        reduction = "add" if reduces else None
        builder.add(loops, nest, domain, write, value, reduction=reduction, name=statement)
    return builder.kernel(name, {p: int(sizes[p]) for p in sorted(reader.parameters)})


def _anonymous(points: isl.Set) -> str:
    points = points.reset_tuple_id()
    for k in range(points.dim(SET)):
        points = points.set_dim_name(SET, k, f"i{k}")
    return str(points)


class _Reader:
    def __init__(self, context: Isl, sizes: Mapping[str, int]) -> None:
        self.isl = context
        self.sizes = sizes
        self.parameters: list[str] = []
        self.shapes: dict[str, list[int]] = {}

    def parse(self, kind: type[_Union], text: str, place: str) -> _Union:
        """Return the parsed union, with its parameters fixed at their sizes and then projected out."""
        next_question(self.isl.context)
        try:
            parsed = kind.read_from_str(self.isl.context, str(text))
        except isl.Error:
            next_question(self.isl.context)  # raises if the real cause was running out of steps
            raise InputError(f"isl cannot read this as a {kind.__name__}: {text}", place) from None
        names = [parsed.get_space().get_dim_name(PARAM, k) or "" for k in range(parsed.dim(PARAM))]
        for name in names:
            if name not in self.sizes:
                raise InputError(f"the parameter {name} has no value; pass sizes={{{name!r}: ...}}", place)
        self.parameters += [name for name in names if name not in self.parameters]
        values = " and ".join(f"{name} = {integer(self.sizes[name], f'the size {name}')}" for name in names)
        fixed = self.isl.set(f"[{', '.join(names)}] -> {{ : {values} }}")
        return parsed.intersect_params(fixed).project_out_all_params()

    def domains(self, text: str) -> dict[str, isl.Set]:
        """Return each statement's domain, in the order of the text, which isl's hash table does not keep."""
        found: list[isl.Set] = []
        self.parse(isl.UnionSet, text, "domain").foreach_set(found.append)
        # isl drops a statement that has no instances at these sizes, and the maps still name it.
        spaces: list[isl.Set] = []
        isl.UnionSet.read_from_str(self.isl.context, str(text)).foreach_set(spaces.append)
        present = {points.get_tuple_name() for points in found}
        found += [
            isl.Set.empty(s.project_out_all_params().get_space()) for s in spaces if s.get_tuple_name() not in present
        ]
        named = {}
        for points in found:
            name = points.get_tuple_name()
            if not name or name in named:
                raise InputError("each statement needs a name of its own, as in { S[i] : ... }", "domain")
            if not points.is_bounded():
                raise InputError(f"{name} is unbounded", "domain")
            named[name] = points
        order = dict.fromkeys(re.findall(r"([\w']+)\s*\[", str(text)))
        return {name: named[name] for name in order if name in named}

    def maps(self, text: str, place: str, domains: dict[str, isl.Set]) -> list[tuple[str, isl.Map]]:
        found: list[isl.Map] = []
        self.parse(isl.UnionMap, text, place).foreach_map(found.append)
        named = [(relation.get_tuple_name(IN) or "", relation) for relation in found]
        for name, relation in named:
            if name not in domains:
                raise unknown("statement", name, domains, place)
            if relation.dim(IN) != domains[name].dim(SET):
                raise InputError(f"{name} has {domains[name].dim(SET)} loops, not {relation.dim(IN)}", place)
        return sorted(named, key=lambda item: str(item[1]))

    def references(self, text: str, place: str, domains: dict[str, isl.Set]) -> dict[str, list[_Reference]]:
        references: dict[str, list[_Reference]] = {name: [] for name in domains}
        for name, relation in self.maps(text, place, domains):
            tensor = relation.get_tuple_name(OUT)
            if not tensor:
                raise InputError(f"an access of {name} names no tensor", place)
            if domains[name].is_empty():
                self.shapes.setdefault(tensor, [0] * relation.dim(OUT))
                continue
            for piece in relation.get_basic_maps():
                subscripts = self.function(isl.Map.from_basic_map(piece), domains[name], place)
                accessed = self.isl.map(relation_text(relation.dim(IN), subscripts))
                ranges = self.isl.ranges(self.isl.set(_anonymous(domains[name])).apply(accessed))
                shape = self.shapes.setdefault(tensor, [1] * len(ranges))
                if len(shape) != len(ranges):
                    raise InputError(f"{tensor} has both {len(shape)} and {len(ranges)} dimensions", place)
                shape[:] = [max(size, r.stop) for size, r in zip(shape, ranges, strict=True)]
                references[name].append((tensor, subscripts))
        return references

    @staticmethod
    def function(relation: isl.Map, domain: isl.Set, place: str) -> tuple[Affine, ...]:
        if relation.is_single_valued() and domain.is_subset(relation.domain()):
            pieces: list[isl.MultiAff] = []
            isl.PwMultiAff.from_map(relation).foreach_piece(lambda _, outputs: pieces.append(outputs))
            if len(pieces) == 1:
                return tuple(affine_of(pieces[0].get_at(k), IN) for k in range(relation.dim(OUT)))
        raise InputError(
            f"{relation} is not one affine function on the whole domain; write one map for each reference", place
        )

    def paths(self, text: str, domains: dict[str, isl.Set]) -> dict[str, tuple[int, ...]]:
        """For each statement, the constant before each of its loops and after the last."""
        paths = {}
        for name, relation in self.maps(text, "schedule", domains):
            if domains[name].is_empty():
                continue
            path: list[int] = [0]
            fresh = True
            for row in self.function(relation, domains[name], "schedule"):
                if row == iterator(len(path) - 1):
                    path, fresh = [*path, 0], True
                elif not row.terms and fresh:
                    path[-1], fresh = row.const, False
                elif row != constant(0):
                    path = []
                    break
            if len(path) != relation.dim(IN) + 1:
                raise InputError(
                    f"{name} is not in 2d+1 form with its loops in their order, such as S[i, j] -> [0, i, 1, j, 0]",
                    "schedule",
                )
            paths[name] = tuple(path)
        for name, points in domains.items():
            if name not in paths and not points.is_empty():
                raise InputError(f"{name} has no place in the schedule", "schedule")
        return paths
