"""Turns formulas into functions of NumPy arrays. They work in floats, which divide faster and need no cap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotile.ir.formula import Formula, Number, floor_sum, high, low, nodes

Ints = NDArray[np.int64]
Routine = Callable[..., list[Any]]

_SPELLINGS = {
    "add": "{0} + {1}",
    "mul": "{0} * {1}",
    "div": "floor({0} / {1})",
    "ceil": "ceil({0} / {1})",
    "mod": "{0} - floor({0} / {1}) * {1}",  # NumPy's own takes far longer
    "min": "minimum({0}, {1})",
    "max": "maximum({0}, {1})",
    "at_most": "({0} <= {1}).astype(real)",
    "equal": "({0} == {1}).astype(real)",
    "where": "where({0} != 0, {1}, {2})",
    "gcd": "gcd({0}.astype(int64), {1}.astype(int64)).astype(real)",
    "floor_sum": "asarray(floor_sum(*map(int64, ({0}, {1}, {2}, {3}))), real)",
}


def compiled(results: Sequence[Number], inputs: Sequence[Formula], real: type[np.floating[Any]]) -> Routine:
    """Return a function from a length and an array for each input to one for each result. Any node may be an input."""
    names: dict[Number, str] = {node: f"x{place}" for place, node in enumerate(inputs)}
    head, needed, order = f"def routine(length, {', '.join(names.values())}):", dict.fromkeys(results), []
    for node in reversed(nodes(results)):
        if node in needed and node not in names:
            order.append((node, [arg for arg in node.args if arg not in needed]))  # with what it is the last to use
            needed |= dict.fromkeys(node.args)
    constants: dict[Number, str] = {value: f"c{n}" for n, value in enumerate(needed) if not isinstance(value, Formula)}
    names |= constants
    lines, free = [head], list[str]()
    for node, last in reversed(order):
        text = _spelling(node).format(*(names[arg] for arg in node.args))
        free += dict.fromkeys(names[arg] for arg in last if names[arg][0] == "v")  # so that few arrays live at a time
        names[node] = free.pop() if free else f"v{len(lines)}"
        lines.append(f"{names[node]} = {text}")
    texts = (f"full(length, {names[result]})" if result in constants else names[result] for result in results)
    lines.append(f"return [{', '.join(texts)}]")
    scope: dict[str, Any] = vars(np) | {"real": real, "floor_sum": floor_sum}
    scope |= {name: np.array(value, real) for value, name in constants.items()}
    exec("\n    ".join(lines), scope)
    routine: Routine = scope["routine"]
    return routine


def _spelling(node: Formula) -> str:
    if node.op == "where" and 0 in node.args[1:] and low(node.args[0]) >= 0 and high(node.args[0]) <= 1:
        return "{0} * {1}" if node.args[2] == 0 else "{2} - {0} * {2}"  # arithmetic is faster than a choice
    return _SPELLINGS[node.op]


def inputs_of(results: Sequence[Number], unknowns: Sequence[Formula]) -> tuple[list[Formula], list[Formula]]:
    """Return the unknowns that the results use, and their largest parts that depend on no unknown."""
    varying, used = set(unknowns), dict.fromkeys(results)
    for node in nodes(results):
        if not varying.isdisjoint(node.args):
            varying.add(node)
            used |= dict.fromkeys(node.args)
    given = [node for node in used if isinstance(node, Formula) and node not in varying]
    return [unknown for unknown in unknowns if unknown in used], given
