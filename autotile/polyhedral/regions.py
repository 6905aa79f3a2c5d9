"""The parts of each tensor that a tile of a band works on. Each becomes one buffer in each memory it visits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from autotile.ir.affine import Affine, iterator
from autotile.ir.expr import Expr, Load, iterators, loads, substitute
from autotile.ir.graphs import Partition
from autotile.ir.kernel import Tensor
from autotile.ir.promises import slot
from autotile.polyhedral.band import Band, Member
from autotile.polyhedral.contraction import contraction
from autotile.polyhedral.dependences import Analysis, Reference
from autotile.polyhedral.footprint import Footprints, Span
from autotile.polyhedral.halos import HALO, Form, join_neighbours, join_windows
from autotile.polyhedral.repetition import covered_reads

Box = tuple[Span, ...]


class Region(Struct, frozen=True, gc=False):
    tensor: Tensor
    references: tuple[Reference, ...]
    box: Box
    load: Box | None  # what each tile needs from DDR
    store: Box | None  # the box around a tile's results; only the elements that it wrote are stored
    writes: tuple[tuple[Expr, ...], ...]
    depth: int  # how many stepped loops enclose its transfers
    carried: bool  # a tile reads what an earlier one stored, so it cannot be fetched ahead
    combines: str | None = None  # the reduction by which its store joins DDR atomically. It then starts afresh


def regions(
    analysis: Analysis, footprints: Footprints, band: Band, single: Collection[int] = (), apart: bool = False
) -> list[Region]:
    """Return the band's regions in the order of first use.

    The loops in `single` have tiles of 1. With `apart`, distant references share no region even if values pass.
    """
    forms: dict[Reference, Form] = {}
    moved: dict[object, tuple[Expr, ...]] = {}
    for member in band.members:
        for number, access in enumerate(member.statement.accesses):
            key = (access.subscripts, member.iterators)
            if key not in moved:
                moved[key] = tuple(substitute(index, member.iterators) for index in access.subscripts)
            forms[Reference(member.index, number)] = (access.tensor, moved[key])

    written = {member.statement.write.tensor for member in band.members}
    shared, parted = Partition[Form](), separable(band) if apart else set()
    forms |= _in_fewest_forms(band, {reference: form for reference, form in forms.items() if form[0] in parted})
    spread = join_windows(band, [form for form in dict.fromkeys(forms.values()) if form[0] not in written], shared)
    # A value passes through one buffer. An anti dependence needs none: its read is loaded first.
    for dependence in band.dependences:
        if dependence.kind != "anti" and forms[dependence.source][0] not in parted:
            shared.join(forms[dependence.source], forms[dependence.sink])
    join_neighbours(dict.fromkeys(forms.values()), shared)
    groups: dict[Form, list[Reference]] = defaultdict(list)
    for reference, form in forms.items():
        groups[shared.find(form)].append(reference)

    crossing = {id(d) for d in band.carried}
    covered = covered_reads(analysis, [d for d in band.dependences if id(d) not in crossing])
    carried = {d.sink for d in band.carried if d.kind == "flow"}
    revisited = {d.sink for d in band.carried if d.kind != "anti"}
    fed = {d.sink for d in band.dependences if d.kind == "flow"}
    from_ddr = {
        r for r in forms if analysis.access(r).reads and (r not in covered or r in carried or forms[r][0] in parted)
    }
    loaded = {forms[reference][0] for reference in from_ddr}
    multiplies = any(contraction(member.statement) for member in band.members)  # a cube's transfers move boxes
    boxes: dict[object, Box] = {}

    def box(tensor: Tensor, references: list[Reference], may_gather: bool) -> Box:
        subscripts = tuple(dict.fromkeys(s for r in references for s in spread.get(forms[r], [forms[r][1]])))
        key = (tensor.shape, subscripts, may_gather)
        if key not in boxes:
            indices = (tuple(dict.fromkeys(column)) for column in zip(*subscripts, strict=True))
            dimensions = zip(tensor.shape, indices, strict=True)
            spans = [footprints.span(band, *dimension, may_gather) for dimension in dimensions]
            boxes[key] = _with_followers(spans)
            for span in (span for span in spans if not span.exact):
                analysis.isl.notes[_inexact_note(tensor, span)] = None
        return boxes[key]

    def leaves(name: str) -> bool:
        """Return whether a tensor must be stored. An online sum's maximum is stored with it, to join split parts."""
        maxima = (online for online in band.online if band.member[online.maximum].statement.write.tensor == name)
        if any(leaves(band.member[index].statement.write.tensor) for online in maxima for index, _ in online.sums):
            return True
        read_later = name in loaded or not analysis.readers[name] <= band.member.keys()
        return read_later or analysis.kernel.tensors[name].role == "output"

    found = []
    for (name, _), references in groups.items():
        tensor = analysis.kernel.tensors[name]
        reads = [r for r in references if r in from_ddr]
        writes = [r for r in references if analysis.access(r).writes]
        statement = analysis.statements[references[0].statement]
        combines = statement.reduction if writes and statement.atomic is not None else None
        reads, escapes = [] if combines else reads, writes and leaves(name)
        may_gather = _may_gather(band, {forms[r] for r in references}, references, fed, written, single)
        may_gather &= name not in parted
        may_gather &= not multiplies or not all(analysis.access(r).exact for r in references)
        whole = box(tensor, references, may_gather)
        indexing = {loop for span in whole for loop in span.loops}
        depth = max((place + 1 for place, loop in enumerate(band.stepped) if loop in indexing), default=0)
        carries = bool(reads) and not revisited.isdisjoint(references)
        if band.stepwise and name in written and not (carries and sum(other == name for other, _ in groups) == 1):
            depth = max(depth, 1)  # only a state in one buffer stays on chip from step to step
        if any(span.gathered for span in whole):
            depth = band.depth(band.member[references[0].statement].slot)  # where its index is computed
        elif escapes and not combines:
            # Where data decides what is written, all that may be is stored, so it is loaded first.
            reads += [r for r in writes if not analysis.access(r).exact and r not in from_ddr]
        found.append(
            Region(
                tensor,
                tuple(references),
                whole,
                box(tensor, reads, may_gather) if reads else None,
                box(tensor, writes, may_gather) if escapes else None,
                tuple(dict.fromkeys(forms[r][1] for r in writes)),
                depth,
                bool(reads) and not revisited.isdisjoint(references),
                combines,
            )
        )
    return found


def separable(band: Band) -> set[str]:
    """Return the tensors that a recurrence writes, whose subscripts are linear and differ by more than constants."""
    found = set()
    for name in {member.statement.write.tensor for member in band.members if band.recurrence and not band.ragged}:
        accesses = (a for member in band.users[name] for a in member.statement.accesses if a.tensor == name)
        linear = all(index.linear for form in band.forms[name] for index in form if isinstance(index, Affine))
        kinds = {tuple(getattr(index, "terms", ()) for index in form) for form in band.forms[name]}
        if linear and len(kinds) > 1 and all(access.exact for access in accesses):
            found.add(name)
    return found


def _in_fewest_forms(band: Band, forms: Mapping[Reference, Form]) -> dict[Reference, Form]:
    """Spell each reference as a deeper statement's, where the two agree. LU's `A[j, j]` is its `A[k, j]` at k = j."""
    found: dict[Reference, Form] = {}
    for reference in sorted(forms, key=lambda r: -len(band.member[r.statement].statement.loops)):
        member, (name, subscripts) = band.member[reference.statement], forms[reference]
        rows = [row.substitute(member.iterators) if row else iterator(k) for k, row in enumerate(member.schedule)]
        places = [*rows, *map(iterator, range(len(rows), len(rows) + len(band.outer)))]
        for other in (form[1] for form in dict.fromkeys(found.values()) if form[0] == name):
            pairs = [
                (a, b)
                for a, b in zip(subscripts, other, strict=True)
                if isinstance(a, Affine) and isinstance(b, Affine)
            ]
            gaps = [a - b.substitute(places) for a, b in pairs]
            if all(not gap.terms and abs(gap.const) <= HALO for gap in gaps):
                subscripts = tuple(b + gap for (_, b), gap in zip(pairs, gaps, strict=True))
                break
        found[reference] = name, subscripts
    return found


def keeps_atomics_apart(band: Band) -> bool:
    """Whether nothing else in the band touches what is stored atomically, of which a tile sees only its share."""
    statements = [member.statement for member in band.members]
    joined = {(s.write.tensor, s.reduction) for s in statements if s.atomic is not None}
    return all(
        s.atomic is not None and (s.write.tensor, s.reduction) == pair and pair[0] not in s.inputs
        for pair in joined
        for s in statements
        if pair[0] in s.tensors
    )


def _inexact_note(tensor: Tensor, span: Span) -> str:
    way = "its elements are moved one by one" if span.gathered else "its buffer is a box that may be too large"
    cause = f"To find the part of {tensor.name} that a tile touches is over isl's limits"
    return f"{cause}, so {way}. A loop for each dimension, in place of // and %, would help."


def _with_followers(spans: Sequence[Span]) -> Box:
    """Mark the dimensions that share the slots of a gathered one, as `j % 16` does in `K[Table[j // 16], j % 16]`."""
    indexed = [span for span in spans if span.gathered and not isinstance(span.forms[0], Affine)]
    if not indexed:
        return tuple(spans)
    leader = max(indexed, key=lambda span: len(span.loops))
    place = spans.index(leader)
    return tuple(
        Span(span.size, span.forms, (), (), gathered=True, leader=place)
        if dim != place and span.loops and set(span.loops) <= set(leader.loops)
        else span
        for dim, span in enumerate(spans)
    )


def scattering_loops(band: Band, found: Sequence[Region]) -> frozenset[int]:
    """Return the loops that index a recurrence's scatters which, as indices may repeat, buffer a whole dimension."""
    spans = (span for region in found if region.writes and band.recurrence for span in region.box if not span.gathered)
    loops = {k for span in spans for form in span.forms if isinstance(form, Load) for k in iterators(form)}
    inner = frozenset(k for k in loops if k < len(band.loops))
    return frozenset() if any(band.loops[k].whole for k in inner) else inner


def _is_steady(member: Member, guard: Expr, written: set[str]) -> bool:
    """Whether a guard has one value all through the steps of a recurrence, so that a store after them can test it."""
    return member.carrying.isdisjoint(iterators(guard)) and all(load.tensor not in written for load in loads(guard))


def _may_gather(
    band: Band,
    forms: set[Form],
    references: list[Reference],
    fed: set[Reference],
    written: set[str],
    single: Collection[int],
) -> bool:
    """Return whether each index can have a separate slot in the buffer, and a separate transfer."""
    (_, subscripts), *others = forms
    indices = [index for index in subscripts if not isinstance(index, Affine)]
    members = [band.member[reference.statement] for reference in references]
    slots = {slot(m.statement, m.statement.accesses[r.access]) for m, r in zip(members, references, strict=True)}
    distinct = len(slots) == 1 and None not in slots and all(set(indices) <= set(other) for _, other in others)
    if (others and not distinct) or len({member.slot for member in members}) > 1:
        return False
    if (
        not distinct
        and not fed.isdisjoint(references)
        and (not indices or any(k < len(band.loops) and k not in single for i in indices for k in iterators(i)))
    ):
        return False  # two equal indices must meet in one place
    changing = any(load.tensor in written for index in indices for load in loads(index))
    if band.recurrence:  # all its transfers happen before any of its operations, or after all
        plain = all(isinstance(index, Load) and index.is_affine for index in indices)
        guards = [(member, member.statement.guard) for member in members if member.statement.guard]
        steady = distinct and all(_is_steady(member, guard, written) for member, guard in guards)
        return plain and not changing and (steady or not guards)
    return not changing or len({reference.statement for reference in references}) == 1
