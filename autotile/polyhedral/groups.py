"""The groups of statements between which a band may end, and the orders in which they may run."""

from __future__ import annotations

from collections.abc import Collection, Sequence, Set
from typing import NamedTuple

from autotile.ir.expr import Load, Op, iterators
from autotile.ir.kernel import Statement
from autotile.ir.size import length
from autotile.polyhedral.fusion import Fusion

_SHORT_ROW = 32  # elements: a row of that many fills a block in any type


class Group(NamedTuple):
    number: int
    statements: list[int]
    cyclic: bool  # a recurrence, which shares no band
    pinned: bool  # a band must begin with it
    nest: object  # its outermost loop
    needs: frozenset[int] = frozenset()  # the groups that it depends on, by number


def groups_of(fusion: Fusion, indices: Sequence[int], depth: int, bands: Collection[Set[int]]) -> list[Group]:
    """Return them in fusion's order. A chain of elementwise steps stays together, unless `bands` part it."""
    statements = fusion.analysis.statements
    homes: dict[int, list[int]] = {index: [] for index in indices}
    for number, members in enumerate(bands):
        for index in members:
            homes[index].append(number)

    def loops(piece: Sequence[int]) -> object:
        last = statements[piece[-1]]
        return not last.reduction and (last.loops, last.ranges, homes[piece[-1]], _pads_rows(last))

    found: list[Group] = []
    used: set[str] = set()  # the tensors of the last
    for piece, cyclic in fusion.units(indices, depth):
        pinned = any(statements[index].name in fusion.starts for index in piece)
        last = found[-1] if found and not (cyclic or pinned or found[-1].cyclic) else None
        tensors = {name for index in piece for name in statements[index].tensors}
        if last and homes[piece[0]] == homes[last.statements[-1]] and _only_converts(fusion, piece, last, depth):
            last.statements.extend(piece)
            used = set()
        elif last and loops(piece) and loops(piece) == loops(last.statements) and not used.isdisjoint(tensors):
            last.statements.extend(piece)
            used |= tensors
        else:
            used = tensors
            found.append(Group(len(found), list(piece), cyclic, pinned, statements[piece[-1]].nest[depth:][:1]))
    owner = {index: group.number for group in found for index in group.statements}
    sources = ({owner[source] for index in g.statements for source in fusion.sources(index, depth)} for g in found)
    return [g._replace(needs=frozenset(needs - {g.number})) for g, needs in zip(found, sources, strict=True)]


def _only_converts(fusion: Fusion, piece: Sequence[int], product: Group, depth: int) -> bool:
    """Whether it narrows a product's result, which nothing else reads. Only a split sum gains by a cut there."""
    analysis, total = fusion.analysis, product.statements[-1]
    name, statement = analysis.statements[total].write.tensor, analysis.statements[piece[0]]
    match statement.value:
        case Op("cast", (Load(tensor, _, wide),), narrow) if tensor == name and narrow.bits <= wide.bits:
            private = analysis.kernel.tensors[name].role == "temporary" and analysis.readers[name] == {total, *piece}
            return private and not statement.reduction and fusion.unit.keeps_whole(total, depth)
    return False


def _pads_rows(statement: Statement) -> bool:
    """Whether it broadcasts over short rows. Its band must then pad each row to a block, which the others need not."""
    depth = len(statement.ranges)
    short = depth > 1 and length(statement.ranges[-1]) < _SHORT_ROW
    return short and any(0 < len(iterators(access.element)) < depth for access in statement.accesses)


def latest_first(groups: Sequence[Group]) -> list[Group]:
    """Return another legal order: each loop nest goes ahead of the one before it, unless it depends on that."""
    nests: list[list[Group]] = []
    for group in groups:
        if nests and nests[-1][-1].nest == group.nest:
            nests[-1].append(group)
        else:
            nests.append([group])
    order: list[Group] = []
    while nests:
        first = nests.pop(0)
        numbers = {group.number for group in first}
        order += nests.pop(0) if nests and all(numbers.isdisjoint(group.needs) for group in nests[0]) else []
        order += first
    return order
