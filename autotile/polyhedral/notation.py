"""Domains, accesses, dependences and schedules in isl's notation, under the source's names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import islpy as isl

from autotile.ir.affine import constant
from autotile.ir.builder import unique
from autotile.ir.isl import IN, OUT, SET
from autotile.ir.kernel import Statement
from autotile.ir.size import length
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis, Reference

_KEYWORDS = "exists and or implies not infty infinity nan min max rat true false ceild floord mod ceil floor"


def isl_names(names: Sequence[str]) -> list[str]:
    """Return the names changed so that isl's parser can read them back."""
    safe: list[str] = []
    for name in names:
        text = re.sub(r"^(?=\d)|[^A-Za-z0-9_]", "_", name)
        safe.append(unique(f"{text}_" if text.lower() in _KEYWORDS.split() else text, set(safe)))
    return safe


def schedule_text(band: Band) -> str:
    """Each instance's place in the outer loops and then in the band's, which are as in the plan's `tiles`."""
    parts = []
    for member in band.members:
        names = isl_names(member.statement.loops)
        late = band.stepped[band.depth(member.slot) :] if member.slot > len(band.stepped) else ()
        rows = [
            row or constant(loop.start + loop.extent - 1 if k in late else loop.start)
            for k, (row, loop) in enumerate(zip(member.schedule, band.loops, strict=True))
        ]
        places = names[: len(band.outer)] + [row.text(names) for row in rows]
        parts.append(f"{isl_names([member.statement.name])[0]}[{', '.join(names)}] -> [{', '.join(places)}]")
    return f"{{ {'; '.join(parts)} }}"


def _named(relation: isl.Map, side: isl.dim_type, statement: Statement, prime: str = "") -> isl.Map:
    for k, name in enumerate(isl_names(statement.loops)):
        relation = relation.set_dim_name(side, k, name + prime)
    return relation.set_tuple_name(side, isl_names([statement.name])[0])


def domains(analysis: Analysis) -> Iterator[str]:
    for statement in analysis.statements:
        points = analysis.isl.set(statement.domain)
        for k, name in enumerate(isl_names(statement.loops)):
            points = points.set_dim_name(SET, k, name)
        yield str(points.set_tuple_name(isl_names([statement.name])[0]))


def accesses(analysis: Analysis, writes: bool) -> Iterator[str]:
    for index, statement in enumerate(analysis.statements):
        for number, access in enumerate(statement.accesses):
            if access.writes if writes else access.reads:
                relation = analysis.relation(Reference(index, number))
                if all(length(values) > 1 for values in statement.ranges):  # else the gist would lose a loop
                    relation = relation.gist_domain(analysis.isl.set(statement.domain))
                yield str(_named(relation, IN, statement).set_tuple_name(OUT, isl_names([access.tensor])[0]))


def dependences(analysis: Analysis) -> Iterator[tuple[str, str, str]]:
    """Yield the kind, the tensor and the relation of each dependence."""
    for d in analysis.dependences(range(len(analysis.statements))):
        source, sink = (analysis.statements[r.statement] for r in (d.source, d.sink))
        relation = _named(_named(d.conflict.pairs.coalesce(), IN, source), OUT, sink, "'")
        yield d.kind, analysis.access(d.source).tensor, str(relation)
