"""Checks what the planned kernel declares (tensors, marks, accesses), since the other rules rely on it."""

from __future__ import annotations

from collections.abc import Iterator

from autotile.check.slices import read_by
from autotile.check.tensors import parameters
from autotile.errors import InputError
from autotile.ir.builder import KernelBuilder
from autotile.ir.expr import loads, show
from autotile.ir.kernel import Kernel, Statement


def parameter_faults(source: Kernel, planned: Kernel) -> Iterator[str]:
    """Yield how the planned kernel's parameters differ from the source's. If they do, the two cannot be compared."""
    ours, theirs = parameters(source), parameters(planned)
    for name in ours | theirs:
        if name not in ours or name not in theirs:
            yield f"{name} is a parameter only {'in the source' if name in ours else 'as planned'}"
        elif ours[name] != theirs[name]:
            field = next(f for f in ours[name].__struct_fields__ if getattr(ours[name], f) != getattr(theirs[name], f))
            found, wanted = getattr(theirs[name], field), getattr(ours[name], field)
            yield f"as planned, `{field}` of {name} is {found}, not {wanted}"


def statement_faults(source: Kernel, planned: Kernel) -> Iterator[str]:
    builder, unchanged = KernelBuilder(), {statement.name: statement for statement in source.statements}
    builder.tensors = planned.tensors
    same_tensors = all(planned.tensors.get(name) == tensor for name, tensor in source.tensors.items())
    if len({statement.name for statement in planned.statements}) < len(planned.statements):
        yield "as planned, two statements have one name"
    for name in sorted(planned.assumed_finite.difference(source.promises.finite)):
        yield f"as planned, it takes {name} to be finite, which the source does not promise"
    for statement in planned.statements:
        if not same_tensors or statement != unchanged.get(statement.name):
            faults = (*_marks(statement, source, planned), *_accesses(statement, builder))
            yield from (f"as planned, {statement.name} {fault}" for fault in faults)


def _marks(statement: Statement, source: Kernel, planned: Kernel) -> Iterator[str]:
    """Yield the marks that the source does not justify. Each of them lets the rules overlook a dependence."""
    if (
        statement.running
        and not _is_looked_for(statement, planned)
        and not any(
            s.reduction == "max" and (s.name == statement.name or s.write.tensor == statement.write.tensor)
            for s in source.statements
        )
    ):
        yield "is a running maximum, and in the source it is no maximum"
    if statement.distinct and not _promised_distinct(statement, source):
        yield f"takes {show(statement.distinct, statement.loops)} to be distinct, which the source does not promise"
    offsets = {x.tensor for s in source.statements for r in s.ragged if r.consecutive is not None for x in r.reads}
    for bound in statement.ragged:
        if bound.consecutive is not None and not {load.tensor for load in bound.reads} <= offsets:
            yield f"takes the bounds of {statement.loops[bound.loop]} for offsets, and in the source they are not"


def _is_looked_for(extremum: Statement, planned: Kernel) -> bool:
    """Whether it is the first half of an argmax. The rewrite that made it is held to the source's results."""
    readers = (statement for statement in planned.statements if extremum.write.tensor in statement.inputs)
    return extremum.reduction in ("max", "min") and any(reader.reduction in ("max", "min") for reader in readers)


def _promised_distinct(statement: Statement, source: Kernel) -> bool:
    assert statement.distinct
    indices = [load for access in statement.accesses for index in access.subscripts for load in loads(index)]
    return statement.distinct in indices and statement.distinct.tensor in source.promises.distinct


def _accesses(statement: Statement, builder: KernelBuilder) -> Iterator[str]:
    """Yield how a statement's box and accesses differ from those that its domain and its value give."""
    for load in (*read_by(statement), statement.write.element):
        if (tensor := builder.tensors.get(load.tensor)) is None or tensor.dtype != load.dtype:
            yield f"takes {load.tensor} for a tensor of {load.dtype}, and there is none"
            return
    where, write = (statement.loops, statement.nest, statement.domain), statement.write.element
    builder.statements.clear()
    try:
        builder.add(*where, write, statement.value, reduction=statement.reduction, guard=statement.guard)
    except InputError as error:
        yield f"is not valid: {error.cause}"
        return
    for anew in builder.statements:  # none, if its domain is empty
        if statement.ranges != anew.ranges or (statement.rectangular and not anew.rectangular):
            yield "has another box than its domain has"
        for access in anew.accesses:
            missed = builder.isl.set(access.domain)
            for listed in statement.accesses:
                covers = listed.reads >= access.reads and listed.writes >= access.writes
                overclaims = listed.exact and listed.writes and not access.exact
                if listed.element == access.element and covers and not overclaims:
                    missed = missed.subtract(builder.isl.set(listed.domain))
            if not missed.is_empty():
                yield f"touches {show(access.element, statement.loops)} in a way that its accesses do not list"
