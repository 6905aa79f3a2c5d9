"""The orders that a search starts from, the most promising first."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from autotile.graph.scheduler import budget as costs
from autotile.graph.scheduler.budget import Budget
from autotile.graph.scheduler.gangs import Strands
from autotile.graph.scheduler.orders import Descent, Eager, Skeleton, ordered

# How many strands a gang has, how many of them take turns, and at what share of their reads of shared data.
_WEAVES = [(2, 2, 0.3), (3, 1, 1), (2, 2, 1), (3, 3, 1), (2, 1, 1), (1, 1, 1), (3, 3, 0.3), (4, 1, 1), (4, 2, 1)]
_WEAVES += [(4, 4, 0.3), (4, 4, 1), (6, 1, 1), (6, 2, 1), (8, 1, 1), (8, 2, 1), (8, 8, 1)]
_WIDEST = 128
FREE_ORDERS = 5  # the most that the lowest effort tries


def first_orders(skeleton: Skeleton, hold_least: bool, budget: Budget) -> Iterator[list[int]]:
    """Yield starting orders. With `hold_least`, gangs that finish each panel before the next come first."""
    size = len(skeleton.problem.steps)
    if skeleton.problem.graph.fixed_order:
        yield list(range(size))
        return
    free = [(Eager.ALL, Descent.DEEPEST), (Eager.STORES, Descent.LIGHTEST)]
    bases = [ordered(skeleton, skeleton.ends, *way) for way in free]
    yield from bases
    layers = _layers(skeleton)
    deepest = max(layers.values(), default=0)

    def layered(depth: int) -> list[int]:
        """Return an order of `depth` layers at a time, for graphs where depth first holds part of every layer."""
        lasts = (k for k in bases[0] if k in layers and all(layers[o] > layers[k] for o in skeleton.after[k]))
        return ordered(skeleton, sorted(lasts, key=lambda k: layers[k] // depth), Eager.STORES)

    if deepest:
        yield layered(1)
    strands = Strands(skeleton)
    gangs = cache(strands.gangs)
    whole = [(fan, 1, 1.0) for fan in strands.fans if fan <= _WIDEST]
    weaves = [*whole, *_WEAVES] if hold_least else [*_WEAVES, *whole]
    weaves = [weave for weave in dict.fromkeys(weaves) if weave[0] <= len(strands.phase) > 1]

    def woven(base: list[int], members: int, width: int, share: float) -> list[int]:
        return ordered(skeleton, strands.woven(base, gangs(members), width, share))

    def affordable() -> bool:
        if enough := budget.left > 0:
            budget.spend(costs.ORDER * size)
        return enough

    unpaid = 2
    yield from (woven(bases[0], *weave) for weave in weaves[:unpaid])
    yield from (layered(depth) for depth in (2, 3, 4) if depth <= deepest and affordable())
    for way in ((eager, descent) for descent in Descent for eager in Eager):
        if way not in free and affordable():
            bases.append(ordered(skeleton, skeleton.ends, *way))
            yield bases[-1]
    distinct: dict[object, list[int]] = {}
    for base in bases if budget.left > 0 else ():
        distinct.setdefault(frozenset(map(tuple, strands.sequences(base).values())), base)
    for base in distinct.values():
        untried = weaves[unpaid:] if base is bases[0] else weaves
        yield from (woven(base, *weave) for weave in untried if affordable())


def _layers(skeleton: Skeleton) -> dict[int, int]:
    """For each anchor, the most results with several readers that lie on a path to it."""
    layers: dict[int, int] = {}
    fans_out = {k for k, readers in skeleton.after.items() if len(readers) > 1 and not skeleton.holds(k)}
    for k in skeleton.anchors:
        layers[k] = max([layers[p] + (p in fans_out) for p in skeleton.before[k]], default=0)
    return layers


def listed_orders(skeleton: Skeleton) -> Iterator[list[int]]:
    """The file's own order, for when the structure gives none that the tight memories can hold."""
    steps = skeleton.problem.steps
    listed = sorted(range(len(steps)), key=lambda k: steps[k].ops)
    yield ordered(skeleton, (k for k in listed if not skeleton.is_feeder[k]))
    place = {k: at for at, k in enumerate(listed)}
    if all(place[p] < place[k] for k, step in enumerate(steps) for p in step.after):
        yield listed
