"""Follows a tile program's loops and conditions: which bands run, and what one core then meets."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autotile.ir.affine import Affine
from autotile.ir.dtypes import Kind, wrapped
from autotile.ir.expr import COMPARISONS, Const, Expr, Load
from autotile.ir.ragged import Contents
from autotile.ir.spread import bounding
from autotile.ir.tile_program import Band, For, If, Instruction, Let, Node, TileProgram

Window = Mapping[int, range]  # by loop, the outermost tiles to run; all, for one that is left out

_OPERATORS: dict[str, Any] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "mod", *COMPARISONS)},
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "cast": int,
    "select": lambda test, chosen, other: chosen if test else other,
}


def band_runs(program: TileProgram) -> Iterator[tuple[Band, tuple[int, ...]]]:
    """Each run of a band, in order, with the values of the loops around it."""
    values = [0] * len(program.variables)
    for node in follow(program.body, values):
        if isinstance(node, Band):
            yield node, tuple(values[program.variables.index(loop.name)] for loop in node.outer)


def start_values(band: Band, outer: Sequence[int], core: int) -> list[int]:
    """A value for each of the band's variables, as one core finds them."""
    return [*(0 for _ in band.loops), *outer, core, *(0 for _ in band.variables[band.core + 1 :])]


def ragged_bounds(program: TileProgram, ddr: Mapping[str, Any]) -> Contents:
    """Return those of the flat tensors that ragged bounds read, each in its shape."""
    read = bounding(program.kernel.statements).keys() & ddr.keys()
    return {name: ddr[name].reshape(program.tensors[name].shape) for name in read}


def working_cores(band: Band, outer: Sequence[int], data: Contents, window: Window) -> list[int]:
    """Return the cores on which some statement takes effect within a window of tiles."""
    runs = (follow(band.body, start_values(band, outer, core), data, window) for core in range(band.cores))
    return [core for core, run in enumerate(runs) if any(isinstance(n, Instruction) and n.performs for n in run)]


def follow(
    body: Sequence[Node], values: list[int], data: Contents | None = None, window: Window | None = None
) -> Iterator[Node]:
    """The nodes that run, other than For, If and Let. `values` are changed in place, and hold while each is yielded."""
    for node in body:
        if isinstance(node, Let):
            values[node.variable] = scalar(node.value, values, data)
        elif isinstance(node, If):
            if scalar(node.condition, values, data):
                yield from follow(node.body, values, data, window)
        elif isinstance(node, For):
            start, stop = scalar(node.start, values), scalar(node.stop, values)
            if window and node.tiles and node.tiles[1] == 0 and (wanted := window.get(node.tiles[0])) is not None:
                start, stop = max(start, wanted.start), min(stop, wanted.stop)
            for values[node.variable] in range(start, stop):
                yield from follow(node.body, values, data, window)
        else:
            yield node


def scalar(value: Expr, values: Sequence[int], data: Contents | None = None) -> int:
    """An integer or a condition, at these values of the variables. `data` has the tensors that ragged bounds read."""
    if isinstance(value, Affine):
        return int(value.evaluate(values))
    if isinstance(value, Const):
        return int(value.value)
    if isinstance(value, Load):
        assert data is not None
        return int(data[value.tensor][tuple(scalar(index, values, data) for index in value.subscripts)])
    exact = int(_OPERATORS[value.op](*(scalar(arg, values, data) for arg in value.args)))
    if value.dtype.kind is Kind.BOOL:
        return int(bool(exact))
    return int(wrapped(exact, value.dtype)) if value.dtype.bits else exact
