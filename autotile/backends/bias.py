"""Finds the bias of a matrix product: a row along n that starts its sum, or is added to it."""

from __future__ import annotations

from collections.abc import Iterator

from autotile.ir.expr import Expr, Load, Op, iterators, walk
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.space import Cap
from autotile.program.program import Program
from autotile.targets.schema import Target

_TABLE_BITS = 32  # a bias of any type is widened on its way into the bias table

_Sides = tuple[list[int], list[int]]  # of a tensor, the axes along m, and those along n


def bias_of(kernel: Kernel, program: Program, target: Target) -> Load | None:
    """Return the bias of the band's product, whichever band adds it. None if the cube has no table for it."""
    if not program.matrix or not target.cube or not target.cube.bias:
        return None
    sums: dict[str, _Sides] = {}
    for fill in program.zeroed.values():
        write = fill.statement.write.element
        m, n = (row.iterators if (row := fill.schedule[k]) else () for k in program.matrix[:2])
        sums[write.tensor] = _sides(write, set(m), set(n))
    # A sum keeps its axes in whatever it is copied or added to.
    for statement in kernel.statements:
        write = statement.write.element
        for term in _terms(statement.value):
            if term.tensor in sums and iterators(term) <= iterators(write):
                sums.setdefault(write.tensor, _sides(write, *_loops(term, sums[term.tensor])))
    return next((bias for statement in kernel.statements for bias in _rows(statement, sums)), None)


def in_bias_table(bias: Load, program: Program, target: Target) -> Cap:
    assert program.matrix and target.cube and target.cube.bias
    name, n = target.cube.bias, program.matrix[1]
    return Cap(f"with the bias {bias.tensor}, {name}", ((_TABLE_BITS, ((n, 1),)),), target.memory[name].bytes)


def _rows(statement: Statement, sums: dict[str, _Sides]) -> Iterator[Load]:
    """The loads along n, and not along m, that the statement adds to one of the sums."""
    additions = [[statement.write.element, *_terms(statement.value)]]
    additions += [list(_terms(node)) for node in walk(statement.value) if isinstance(node, Op) and node.op == "add"]
    for terms in additions:
        for total in (term for term in terms if term.tensor in sums):
            m, n = _loops(total, sums[total.tensor])
            others = (term for term in terms if term.tensor not in sums)
            yield from (term for term in others if iterators(term) & n and not iterators(term) & m)


def _terms(value: Expr) -> Iterator[Load]:
    """The loads that a value adds up, with at most a cast."""
    if isinstance(value, Load):
        yield value
    elif isinstance(value, Op) and value.op in ("add", "cast"):
        for operand in value.args:
            yield from _terms(operand)


def _sides(load: Load, m: set[int], n: set[int]) -> _Sides:
    rows, columns = ([axis for axis, index in enumerate(load.subscripts) if iterators(index) & side] for side in (m, n))
    return rows, columns


def _loops(load: Load, sides: _Sides) -> tuple[set[int], set[int]]:
    m, n = ({k for axis in axes for k in iterators(load.subscripts[axis])} for axes in sides)
    return m, n
