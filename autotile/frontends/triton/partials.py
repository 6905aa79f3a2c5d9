"""Values that a tile computes on the way to a result, and what may be done to them before they are finished."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from autotile.frontends.triton.padding import Pad
from autotile.frontends.triton.symbols import Atom, Int, atoms
from autotile.frontends.triton.trace import Tile
from autotile.ir.expr import COMPARISONS, EXPONENTIALS, LOGIC

Part = tuple[str, Atom]  # a block, and a counter that goes from one of its tiles to the next
# What an unfinished value is. A `position` is that of an extremum, a `weight` a term of an online softmax, and a `test`
# a condition on extrema. What a loop has `carried` so far may also be `scaled`.
Kind = Literal["sum", "max", "min", "position", "weight", "test", "carried", "scaled"]
Shift = Literal["tile's", "running"] | None  # the maximum that weights are taken against
# What each lane has taken in from every tile. `weights` are against the lane's maximum, which a `fall` makes up for.
Fold = Literal["sum", "max", "min", "weights", "fall"]

_FOLDS: dict[tuple[str | None, ...], Fold] = {
    **dict.fromkeys([("add", "sum", "sum"), ("sub", "sum", "sum"), ("neg", "sum"), ("div", "sum", None)], "sum"),
    **dict.fromkeys([("mul", "sum", None), ("mul", None, "sum")], "sum"),
    **dict.fromkeys([("mul", "weights", "fall"), ("mul", "fall", "weights")], "sum"),
    **dict.fromkeys([("sub", "max", None), ("exp", "fall"), ("exp2", "fall")], "fall"),
    ("max", "max", "max"): "max",
    ("min", "min", "min"): "min",
}


class Lanes(NamedTuple):
    """One dimension of a tile."""

    origin: Int | None = None  # the element in its first lane, as far as the blocks move that. None: all are alike
    pad: Pad = None
    tail: bool = False  # some lanes may lie beyond the data
    fold: Fold | None = None


class Flow(NamedTuple):
    dims: tuple[Lanes, ...] = ()
    constant: float | None = None
    parts: frozenset[Part] = frozenset()  # over which it is unfinished
    kind: Kind | None = None
    cumulative: bool = False  # it has taken in the tiles before this one
    spoiled: frozenset[tuple[str, str]] = frozenset()  # blocks, each with a cause
    lacks: Int | Literal["carry"] | None = None  # a position within a tile, or a scan of one, needs this added
    positive: bool = False  # or 0
    shift: Shift = None

    @property
    def is_finishable(self) -> bool:
        """Whether going through all tiles finishes it."""
        return self.kind in ("sum", "max", "min", "position", "carried") and self.shift != "tile's"


def fold_after(op: str, operands: Sequence[Lanes]) -> Fold | None:
    """Return None if a reduction of the lanes would no longer give that of the elements."""
    return _FOLDS.get((op, *(lanes.fold for lanes in operands)))


def kind_after(op: str, operands: Sequence[Tile], flows: Sequence[Flow]) -> tuple[Kind | None, Shift]:
    """Return what an operation on unfinished values gives. The kind is None if nothing could finish that."""
    kinds, given = [flow.kind for flow in flows], {flow.kind for flow in flows if flow.kind}
    shift = next((flow.shift for flow in flows if flow.kind == "weight"), None)
    shift = shift or next((flow.shift for flow in flows if flow.shift), None)
    maxima = ("max", "carried", "scaled")
    if op == "sub" and kinds[1] in maxima and kinds[0] in (None, *maxima):
        return "weight", "running" if flows[1].cumulative else "tile's"
    if op in ("add", "sub", "neg"):
        return _added(op, flows), shift
    if op in EXPONENTIALS:
        return "weight" if given == {"weight"} else None, shift
    if op == "mul" and "weight" in given and None not in kinds:
        return "weight" if len(given) == 1 else "sum" if given <= {"weight", "sum", "carried"} else None, shift
    if (op in ("mul", "div") and kinds[1] is None) or (op == "mul" and kinds[0] is None):
        partial, factor = flows if kinds[0] else flows[::-1]
        if partial.kind in ("position", "test") or (partial.kind in ("max", "min") and (factor.constant or 0) < 0):
            return None, None
        return "scaled" if partial.cumulative and partial.kind != "weight" else partial.kind, shift
    if op in ("max", "min") and given <= {op, "carried"}:
        return "max" if op == "max" else "min", None
    if op in (*COMPARISONS, *LOGIC, "isnan", "isinf") and given <= {"max", "min", "carried", "test"}:
        return "test", None
    return _selected(operands, flows) if op == "select" else None, shift


def _added(op: str, flows: Sequence[Flow]) -> Kind | None:
    unfinished = [flow for flow in flows if flow.kind]
    if len({flow.shift for flow in unfinished}) > 1 or any(
        f.kind not in ("sum", "weight", "carried") for f in unfinished
    ):
        return None
    counters, weights = {counter for f in flows for _, counter in f.parts}, all(f.kind == "weight" for f in unfinished)
    for flow in (flow for flow in flows if not flow.kind and flow.constant != 0):  # it must be this tile's own share
        if not any(counters & atoms(lanes.origin or 0) for lanes in flow.dims) or (unfinished[0].shift and not weights):
            return None
    so_far = [flow.cumulative and flow.kind != "weight" for flow in flows]
    return "weight" if weights else None if sum(so_far) > 1 or (op != "add" and so_far[-1]) else "sum"


def _selected(operands: Sequence[Tile], flows: Sequence[Flow]) -> Kind | None:
    test, (condition, new, old) = plain(operands[0]), flows
    if condition.kind == "test" and test.op in ("gt", "ge", "lt", "le") and old.kind == "carried":
        # The tile's extremum takes the lead. Its position does only if it is better, as within a tile.
        first, second = (each.flow or Flow() for each in test.operands)
        wins: Kind = "max" if (test.op[0] == "g") == second.cumulative else "min"
        if first.cumulative == second.cumulative or (first if second.cumulative else second).kind not in (wins, None):
            return None
        return (
            "position" if new.kind == "position" and test.op[1] == "t" else wins if new.kind in (wins, None) else None
        )
    arms = {new.kind, old.kind} - {None}
    replaces = any(a.cumulative and not b.cumulative and b.constant is None for a, b in ((new, old), (old, new)))
    if condition.kind not in (None, "test") or "position" in arms or (replaces and "weight" not in arms):
        return None
    arms -= {"carried"} if len(arms) > 1 else set()
    return arms.pop() if len(arms) == 1 else None


def plain(tile: Tile) -> Tile:
    """Return the tile that it is a view or a cast of."""
    return plain(tile.operands[0]) if tile.op in ("view", "cast") else tile
