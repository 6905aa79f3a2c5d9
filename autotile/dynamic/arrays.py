"""What the launch search would find for many seeds at many sizes, worked out in NumPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autotile.dynamic.launch import ROUNDS
from autotile.dynamic.seeds import Recipe, Seed
from autotile.ir.formula import Formula, Number, Operations, nodes
from autotile.search.matrices import Floats

_CHUNK = 1 << 14  # so that the arrays stay in the cache

# Doubles are exact for tiles and sizes, divide several times faster than integers, and need no cap.
_OPERATIONS: Operations = {
    "add": np.add,
    "mul": np.multiply,
    "div": lambda a, b: np.floor(a / b),
    "ceil": lambda a, b: np.ceil(a / b),
    "mod": lambda a, b: a - np.floor(a / b) * b,
    "min": np.minimum,
    "max": np.maximum,
    "at_most": lambda a, b: np.less_equal(a, b).astype(float),
    "equal": lambda a, b: np.equal(a, b).astype(float),
    "where": lambda condition, a, b: np.where(condition != 0, a, b),
    "gcd": lambda a, b: np.gcd(np.asarray(a, np.int64), np.asarray(b, np.int64)).astype(float),
}


class _Routine:
    """Evaluates formulas on arrays, and frees each array after its last use."""

    def __init__(self, results: Sequence[Number]) -> None:
        self.results = results
        order = [node for node in nodes(results) if node.args]
        last: dict[Number, Formula] = {
            arg: node for node in order for arg in node.args if isinstance(arg, Formula) and arg.args
        }
        kept = set(results)
        self.steps = [(n, _OPERATIONS[n.op], {a for a in n.args if last.get(a) is n} - kept) for n in order]
        self.constants = {arg: float(arg) for node in order for arg in node.args if isinstance(arg, int)}

    def __call__(self, given: Mapping[Formula, Any], count: int) -> list[Any]:
        known: dict[Any, Any] = dict(given)
        known |= self.constants
        for node, operation, dead in self.steps:
            known[node] = operation(*[known[arg] for arg in node.args])
            for arg in dead:
                del known[arg]
        return [np.broadcast_to(known.get(result, result), count) for result in self.results]


class Pricer:
    def __init__(self, recipe: Recipe) -> None:
        band, (progress, squeezed) = recipe.band, recipe.squeeze
        self.recipe, self.squeezed = recipe, list(squeezed)
        self.propose = _Routine(list(recipe.proposal.values()))
        self.check, self.price = _Routine([band.fits]), _Routine([band.cost])
        self.squeeze = _Routine([progress, *squeezed.values()])

    def __call__(self, seeds: Sequence[Seed], sizes: Floats) -> Floats:
        """Return the cost of each seed at each row of sizes, with all cores and memory. It is infinite if none fits."""
        table, shape = np.array(seeds, float).reshape(len(seeds), -1), (len(seeds), len(sizes))
        which, where = np.indices(shape).reshape(2, -1)
        return self.paired(table, which, sizes, where).reshape(shape)

    def paired(self, seeds: Floats, which: Any, sizes: Floats, where: Any) -> Floats:
        """Return the cost of `seeds[which[n]]` at `sizes[where[n]]`, for each n."""
        band, fields, costs = self.recipe.band, self.recipe.fields.values(), np.full(len(which), np.inf)
        ones = [band.launch.ranges.names.index(name) for name in band.form.ones]
        places = np.flatnonzero((sizes[:, ones] == 1).all(axis=1)[where])
        for start in range(0, len(places), _CHUNK):
            at = places[start : start + _CHUNK]
            state = {field: column[which[at]] for field, column in zip(fields, seeds.T, strict=True)}
            state |= {size: column[where[at]] for size, column in zip(band.launch.inputs, sizes.T, strict=False)}
            self._search(state, at, costs)
        return costs

    def _search(self, state: dict[Formula, Any], at: Any, costs: Floats) -> None:
        launch = self.recipe.band.launch
        full = {limit: float(limit.high) for limit in (launch.cores, launch.ub_bytes)}

        def kept(which: Any) -> dict[Formula, Any]:
            return {variable: values[which] for variable, values in state.items()}

        for _ in range(ROUNDS):
            state |= zip(self.recipe.proposal, self.propose(state | full, len(at)), strict=True)
            fits = self.check(state | full, len(at))[0] != 0
            costs[at[fits]] = self.price(kept(fits) | full, int(fits.sum()))[0]
            state, at = kept(~fits), at[~fits]
            progress, *fields = self.squeeze(state | full, len(at))
            state |= zip(self.squeezed, fields, strict=True)
            state, at = kept(progress != 0), at[progress != 0]
            if not len(at):
                return
