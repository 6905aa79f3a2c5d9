"""Reads a kernel from isl's union sets and maps. `Kernel.from_isl` documents the arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

import islpy as isl

from autotile.errors import InputError, check_known, unknown
from autotile.frontends.isl.schedule import Nests
from autotile.frontends.isl.statements import Access, Statement
from autotile.ir.affine import constant
from autotile.ir.builder import KernelBuilder
from autotile.ir.dtypes import dtype_named
from autotile.ir.isl import IN, OUT, PARAM, SET, Isl, next_question, within_limits
from autotile.ir.kernel import Kernel, Role, Tensor, relation_text
from autotile.ir.pins import integer

_Union = TypeVar("_Union", isl.UnionSet, isl.UnionMap)
# isl's reader of schedule trees crashes on some other words.
_IN_TREE = re.compile(
    r"""\#.* | (child|sequence|set)\s*: | permutable\s*:\s*[01] | coincident\s*:\s*\[[01,\s]*\]
    | (domain|filter|schedule|mark|context|guard|options)\s*:\s*"[^"]*" | leaf | [][{},-]""",
    re.VERBOSE,
)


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
    running = {statement: points.reset_tuple_id() for statement, points in domains.items() if not points.is_empty()}
    read, written = reader.accesses(reads, "reads", domains), reader.accesses(writes, "writes", domains)
    given = reader.times(schedule, domains) if schedule else {}
    check_known("size", sizes, reader.parameters)
    check_known("statement", reductions, domains)
    check_known("tensor", [*shapes, *temporaries, *(() if isinstance(dtypes, str) else dtypes)], reader.shapes)

    outputs = {tensor for statement in running for tensor, _ in written[statement]}
    for tensor, accessed in sorted(reader.shapes.items()):
        if not isinstance(dtypes, str) and tensor not in dtypes:
            raise InputError(f"{tensor} has no type", "dtypes")
        dtype = dtype_named(dtypes if isinstance(dtypes, str) else dtypes[tensor])
        role: Role = "temporary" if tensor in temporaries else "output" if tensor in outputs else "input"
        shape = tuple(integer(size, f"a size of {tensor}") for size in shapes.get(tensor, accessed))
        builder.declare(Tensor(tensor, dtype, shape, role))

    in_turn = {s: builder.isl.map(relation_text(p.dim(SET), [constant(k)])) for k, (s, p) in enumerate(running.items())}
    nests = Nests(builder.isl, running, given if schedule else in_turn)
    for placed in nests.placed():
        statement = Statement(builder, placed, running[placed.name], nests.loop_ids, domains)
        statement.add(read[placed.name], written[placed.name], placed.name in reductions)
    return builder.kernel(name, {p: int(sizes[p]) for p in sorted(reader.parameters)})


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
        found = [each.domain_factor_domain() if each.domain_is_wrapping() else each for each in found]  # pet's tags
        named = [(relation.get_tuple_name(IN) or "", relation) for relation in found]
        for name, relation in named:
            if name not in domains:
                raise unknown("statement", name, domains, place)
            if relation.dim(IN) != domains[name].dim(SET):
                raise InputError(f"{name} has {domains[name].dim(SET)} loops, not {relation.dim(IN)}", place)
        return sorted(named, key=lambda item: str(item[1]))

    def accesses(self, text: str, place: str, domains: dict[str, isl.Set]) -> dict[str, list[Access]]:
        """Return each statement's, and widen the shapes to hold them."""
        found: dict[str, list[Access]] = {name: [] for name in domains}
        for name, relation in self.maps(text, place, domains):
            if not (tensor := relation.get_tuple_name(OUT)):
                raise InputError(f"an access of {name} names no tensor", place)
            shape = self.shapes.setdefault(tensor, [0] * relation.dim(OUT))
            if len(shape) != relation.dim(OUT):
                raise InputError(f"{tensor} has both {len(shape)} and {relation.dim(OUT)} dimensions", place)
            if not (elements := domains[name].apply(relation)).is_bounded():
                raise InputError(f"{name} has no bound on the elements of {tensor} that it touches", place)
            if not elements.is_empty():
                shape[:] = [max(size, 1, r.stop) for size, r in zip(shape, self.isl.ranges(elements), strict=True)]
                found[name].append((tensor, _unnamed(relation)))
        return found

    def times(self, schedule: object, domains: dict[str, isl.Set]) -> dict[str, isl.Map]:
        """Return each statement's part of a schedule, which is a union map or a tree."""
        if re.search(r"\bdomain\s*:", text := str(schedule)):
            if stray := _IN_TREE.sub(" ", text).split():
                raise InputError(f"`{stray[0]}` is no key of a schedule tree with its value in quotes", "schedule")
            try:
                text = str(isl.Schedule.read_from_str(self.isl.context, text).get_map())
            except isl.Error:
                next_question(self.isl.context)
                raise InputError(f"isl cannot read this as a schedule tree: {text}", "schedule") from None
        return {name: _unnamed(relation) for name, relation in self.maps(text, "schedule", domains)}


def _unnamed(relation: isl.Map) -> isl.Map:
    return relation.reset_tuple_id(IN).reset_tuple_id(OUT).flatten()
