"""Decides if the tiles of a loop can run independently when some statements of the band lie outside that loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from autotile.ir.expr import Const, identity
from autotile.ir.kernel import Statement
from autotile.polyhedral.band import Online
from autotile.polyhedral.contraction import written_box
from autotile.polyhedral.dependences import Analysis, Conflict, Dependence, Reference, cover

Uses = Mapping[int, Mapping[int, int]]  # per statement, from each band loop of several iterations to its iterator


def covered_reads(analysis: Analysis, dependences: Sequence[Dependence]) -> set[Reference]:
    """Return the reads whose elements are all written first, through these dependences. A guard only reads fewer."""

    def ragged(reference: Reference) -> set[object]:
        return {bound.limits for bound in analysis.statements[reference.statement].ragged}

    feeding: dict[Reference, list[Conflict]] = defaultdict(list)
    for d in dependences:
        known = analysis.access(d.sink).element.is_affine
        if d.kind == "flow" and known and analysis.access(d.source).exact and ragged(d.source) <= ragged(d.sink):
            feeding[d.sink].append(d.conflict)
    return {sink for sink, conflicts in feeding.items() if cover(conflicts)}


def unrepeatable(
    analysis: Analysis,
    uses: Uses,
    dependences: Sequence[Dependence],
    loops: Collection[int],
    fills: Collection[int] = (),
) -> Iterator[tuple[int, str]]:
    """Yield each loop, with a reason, for which a statement outside it cannot safely run again in every tile."""
    statements = analysis.statements
    covered = covered_reads(analysis, dependences)
    live_in, written_along = set(), defaultdict[str, set[int]](set)
    for index, used in uses.items():
        written_along[statements[index].write.tensor].update(used)
        for number, access in enumerate(statements[index].accesses):
            if access.reads and (index, number) not in covered:
                live_in.add(access.tensor)
    for index, used in uses.items():
        statement = statements[index]
        for loop in (k for k in loops if k not in used and index not in fills):
            changes = any(loop in written_along[access.tensor] for access in statement.accesses)
            if changes or statement.write.tensor in live_in:
                yield loop, f"{statement.name} cannot run again for each of its tiles"


def unsplittable(
    analysis: Analysis, uses: Uses, dependences: Sequence[Dependence], loop: int, online: Sequence[Online] = ()
) -> str | None:
    """Return why a reduced loop cannot be split into parts that combine their results in DDR, or None if it can."""
    statements, fills = analysis.statements, set()
    for index, used in uses.items():
        reduction = statements[index]
        if used.get(loop) not in reduction.reduced:
            continue
        tensor = reduction.write.tensor
        if not reduction.rectangular or not reduction.write.exact:
            return f"{reduction.name} does not update the same elements in every part"
        early = {reader for found in online if found.maximum == index for reader in found.readers}
        if not early and analysis.kernel.tensors[tensor].role != "output" and analysis.readers[tensor] <= uses.keys():
            return f"the band itself needs the finished {tensor}"
        others = [i for i in uses if i != index and i not in early and tensor in statements[i].tensors]
        if others and others[0] < index and loop not in uses[others[0]] and _restarts(statements[others[0]], reduction):
            fills.add(others.pop(0))
        if others or tensor in reduction.inputs:
            return f"{statements[(others or [index])[0]].name} uses {tensor} in the same band"
    return next((reason for _, reason in unrepeatable(analysis, uses, dependences, [loop], fills)), None)


def _restarts(fill: Statement, reduction: Statement) -> bool:
    """Return whether every part of the split reduction may begin with this fill."""
    value = fill.value
    plain = fill.rectangular and fill.write.exact and not fill.reduction and written_box(fill) == written_box(reduction)
    if not plain or not isinstance(value, Const) or not reduction.reduction:
        return False
    return reduction.reduction in ("max", "min") or value.value == identity(reduction.reduction, value.dtype)
