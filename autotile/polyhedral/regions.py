"""The parts of each tensor that a tile of a band works on. Each becomes one buffer in each memory it visits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from autotile.ir.affine import Affine
from autotile.ir.expr import Expr, substitute
from autotile.ir.kernel import Tensor
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis, Reference
from autotile.polyhedral.footprint import Footprints, Span
from autotile.polyhedral.graphs import Partition
from autotile.polyhedral.legality import covered_reads

# References this close share a buffer. Further apart, the gap would cost more than the overlap saves.
HALO = 16

Box = tuple[Span, ...]
_Form = tuple[str, tuple[Expr, ...]]  # a tensor, and subscripts in the band's iterators


class Region(Struct, frozen=True):
    tensor: Tensor
    references: tuple[Reference, ...]
    box: Box
    load: Box | None  # what each tile needs from DDR
    store: Box | None  # what bounds its results; only the elements that it wrote are stored
    writes: tuple[tuple[Expr, ...], ...]
    depth: int  # how many stepped loops enclose its transfers
    carried: bool  # a tile reads what an earlier one stored, so it cannot be fetched ahead


def regions(analysis: Analysis, footprints: Footprints, band: Band) -> list[Region]:
    """In the order of first use."""
    forms: dict[Reference, _Form] = {}
    moved: dict[object, tuple[Expr, ...]] = {}
    for member in band.members:
        for number, access in enumerate(member.statement.accesses):
            key = (access.subscripts, member.iterators)
            if key not in moved:
                moved[key] = tuple(substitute(index, member.iterators) for index in access.subscripts)
            forms[Reference(member.index, number)] = (access.tensor, moved[key])

    # A value passes through one buffer. An anti dependence needs none: its read is loaded first.
    shared = Partition[_Form]()
    for dependence in band.dependences:
        if dependence.kind != "anti":
            shared.join(forms[dependence.source], forms[dependence.sink])
    _join_neighbours(dict.fromkeys(forms.values()), shared)
    groups: dict[_Form, list[Reference]] = defaultdict(list)
    for reference, form in forms.items():
        groups[shared.find(form)].append(reference)

    crossing = {id(d) for d in band.carried}
    covered = covered_reads(analysis, [d for d in band.dependences if id(d) not in crossing])
    carried = {d.sink for d in band.carried if d.kind == "flow"}
    fed = {d.sink for d in band.dependences if d.kind == "flow"}
    loads = {r for r in forms if analysis.access(r).reads and (r not in covered or r in carried)}
    loaded = {forms[reference][0] for reference in loads}
    boxes: dict[object, Box] = {}

    def box(tensor: Tensor, references: list[Reference], may_gather: bool) -> Box:
        subscripts = tuple(dict.fromkeys(forms[reference][1] for reference in references))
        key = (tensor.shape, subscripts, may_gather)
        if key not in boxes:
            boxes[key] = tuple(
                footprints.span(band, size, tuple(dict.fromkeys(s[dim] for s in subscripts)), may_gather)
                for dim, size in enumerate(tensor.shape)
            )
        return boxes[key]

    found = []
    for (name, _), references in groups.items():
        tensor = analysis.kernel.tensors[name]
        reads = [r for r in references if r in loads]
        writes = [r for r in references if analysis.access(r).writes]
        escapes = writes and (
            tensor.role == "output" or name in loaded or not analysis.readers[name] <= band.member.keys()
        )
        may_gather = fed.isdisjoint(references)
        whole = box(tensor, references, may_gather)
        indexing = {loop for span in whole for loop in span.loops}
        found.append(
            Region(
                tensor,
                tuple(references),
                whole,
                box(tensor, reads, may_gather) if reads else None,
                box(tensor, writes, may_gather) if escapes else None,
                tuple(dict.fromkeys(forms[r][1] for r in writes)),
                max((place + 1 for place, loop in enumerate(band.stepped) if loop in indexing), default=0),
                not carried.isdisjoint(references),
            )
        )
    return found


def _join_neighbours(forms: Iterable[_Form], shared: Partition[_Form]) -> None:
    """Join references that differ by a small constant, as those of a stencil do."""
    families: dict[object, list[tuple[list[int], _Form]]] = defaultdict(list)
    for form in forms:
        affine = [index for index in form[1] if isinstance(index, Affine)]
        if len(affine) == len(form[1]):
            families[form[0], tuple(index.terms for index in affine)].append(([i.const for i in affine], form))
    for family in families.values():
        subscripts = family[0][1][1]
        # A fixed row gains nothing from the rows that lie between it and another.
        reach = [HALO if getattr(s, "terms", ()) or k == len(subscripts) - 1 else 1 for k, s in enumerate(subscripts)]
        family.sort(key=lambda item: item[0])
        for place, (offsets, form) in enumerate(family):
            for others, other in family[max(place - HALO, 0) : place]:
                if all(abs(a - b) <= most for a, b, most in zip(offsets, others, reach, strict=True)):
                    shared.join(other, form)
