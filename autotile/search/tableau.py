"""The model as matrices, for evaluating and bounding many points at once.

Every quantity is a row of coefficients times a column of monomials, and a monomial is a product with one
factor from each group. With each group at a candidate the result is a value; with each factor at its least
over a run of candidates it is a lower bound. Floating point only ever prunes, with a margin: answers are rechecked.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np
from msgspec import Struct, structs

from autotile.model.algebra import ONE, Monomial, Term, mask_of
from autotile.model.model import Goal, Model
from autotile.search.branching import Ints
from autotile.search.candidates import Candidates
from autotile.search.fitting import cases
from autotile.search.groups import Grid, GridBounds, Group, shares
from autotile.search.matrices import Floats, multiplied

MARGIN = 1 + 1e-12

_Share = tuple[list[Monomial], Ints]  # the products of one group's terms, and which each monomial has


class Factor(Struct, frozen=True):
    """What one group gives to each monomial, for each of its candidates: `table[index]`."""

    table: Floats
    index: Ints

    def at(self, candidates: Any) -> Floats:
        values: Floats = self.table.take(candidates, axis=1).take(self.index, axis=0)
        return values

    def everywhere(self) -> Floats:
        return self.table.take(self.index, axis=0)

    def least(self, starts: Ints | None = None) -> Factor:
        """Over the runs of candidates that begin at `starts`, or over all."""
        if starts is None:
            return Factor(self.table.min(axis=1, keepdims=True), self.index)
        whole = len(starts) == self.table.shape[1]
        return self if whole else Factor(np.minimum.reduceat(self.table, starts, axis=1), self.index)


class Tableau(Struct, frozen=True):
    """The groups that leave a choice come first, each with its factor."""

    model: Model
    goal: Goal
    # Rows: for each lane its fixed cycles, then its cycles per wave, then those times jobs / cores;
    # then the number of jobs; then each limit, scaled so that it holds up to 1.
    rows: Floats
    lanes: int
    groups: tuple[Group, ...]
    factors: tuple[Factor, ...]

    @property
    def sizes(self) -> list[int]:
        return [factor.table.shape[1] for factor in self.factors]

    @property
    def core_start(self) -> int:
        """What each core with a job adds to the figure."""
        return self.model.core_start if self.goal == "cycles" else 0

    def parts(self) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the rows of the lanes' fixed cycles, those of their cycles per wave, the jobs' and the limits'."""
        n = self.lanes
        return self.rows[:n], self.rows[n : 2 * n], self.rows[3 * n, :], self.rows[3 * n + 1 :]

    def least(self) -> float:
        """A lower bound on every point."""
        return float(self.figures(math.prod([f.least().at([0]) for f in self.factors], start=self.ones()))[0])

    def ones(self) -> Floats:
        return np.ones((self.rows.shape[1], 1))

    def figures(self, monomials: Floats) -> Floats:
        """Of the goal, for each column. Infinite where a limit breaks."""
        return self.combined(multiplied(self.rows, monomials))

    def across(self, heads: Floats, last: Floats) -> Floats:
        """Return the figure of each column of `heads` times each column of `last`, flat, with `last` fastest."""
        values = multiplied((self.rows[:, None, :] * heads.T).reshape(-1, len(last)), last)
        return self.combined(values.reshape(len(self.rows), -1))

    def combined(self, values: Floats) -> Floats:
        """From the value of each row."""
        n = self.lanes
        waves = np.ceil(values[3 * n] / (self.model.cores * MARGIN))
        figures: Floats = (values[:n] + np.maximum(waves * values[n : 2 * n], values[2 * n : 3 * n])).max(axis=0)
        if self.core_start:
            figures += self.core_start * np.minimum(np.ceil(values[3 * n] / MARGIN), self.model.cores)
        if len(values) > 3 * n + 1:
            figures[values[3 * n + 1 :].max(axis=0) > MARGIN] = np.inf
        return figures

    def keeping(self, place: int, kept: Any) -> Tableau:
        groups, factors = list(self.groups), list(self.factors)
        groups[place] = groups[place].keeping(kept)
        factors[place] = Factor(factors[place].table[:, kept], factors[place].index)
        return structs.replace(self, groups=tuple(groups), factors=tuple(factors))


def tableaux(
    model: Model,
    space: Candidates,
    goal: Goal,
    most_bytes: int | None = None,
    limit: Callable[[], float] = lambda: math.inf,
) -> Iterator[Tableau]:
    """Yield one for each side of the GEMM rule: bounds that mix the two are weak.

    Points over the `limit` may be left out. It is asked for each, since a search of the first may lower it.
    """
    rows, lanes, monomials = _rows(model, goal, most_bytes)
    used, blank, parts = model.terms.among(monomials), Tableau(model, goal, rows, lanes, (), ()), None
    for pinned in cases(model):
        if all(map(len, groups := space.groups(model, pinned, used))):
            parts = parts or _shares(used, monomials, groups)
            if (listed := _listed(blank, parts, groups, limit())) is not None:
                yield _tableau(model, goal, rows, lanes, parts, listed)


def _listed(
    blank: Tableau, parts: Sequence[_Share], groups: Sequence[Group | Grid], limit: float
) -> list[Group] | None:
    """With each grid cut down to the candidates that may fit and stay within the limit. None if none may."""
    if len(listed := [group for group in groups if isinstance(group, Group)]) == len(groups):
        return listed
    terms = blank.model.terms
    grids, least = {}, []
    for place, (group, (products, index)) in enumerate(zip(groups, parts, strict=True)):
        if isinstance(group, Grid):
            grids[place] = GridBounds(group, terms, products)
        least.append((group.least(terms, products) if isinstance(group, Group) else grids[place].least).take(index))
    listed = []
    for place, (group, (products, index)) in enumerate(zip(groups, parts, strict=True)):
        if isinstance(group, Group):
            listed.append(group)
            continue
        others = math.prod(least[:place] + least[place + 1 :])
        rows = multiplied(blank.rows * others, np.eye(len(products))[index])  # by row and product
        kept = grids[place].hopeful(partial(_hopeful, blank, rows, limit))
        if not len(kept[0]):
            return None
        listed.append(group.listed(kept))
    return listed


def _hopeful(blank: Tableau, rows: Floats, limit: float, table: Floats) -> Any:
    bounds = blank.combined(multiplied(rows, table))
    return np.isfinite(bounds) & (bounds <= limit)


def _rows(model: Model, goal: Goal, most_bytes: int | None) -> tuple[Floats, int, list[Monomial]]:
    """Return the rows of a tableau, the number of lanes among them, and the monomial of each column."""
    limits = [(limit.poly, limit.bound) for limit in model.limits]
    limits += [(model.traffic, most_bytes)] if most_bytes is not None else []
    if goal == "traffic":
        jobs, fixed, waved = ONE, [model.traffic], []
    else:
        jobs, lanes = model.cost.jobs, [*model.cost.lanes, model.cost.common]
        fixed, waved = [lane.fixed for lane in lanes], [lane.per_wave for lane in lanes]
    ((of_jobs, times),) = jobs.parts.items()
    times_jobs = {m: m + of_jobs for poly in waved for m in poly.parts}
    others = chain(*(poly.parts for poly in (*fixed, jobs, *(poly for poly, _ in limits))))
    monomials = list(dict.fromkeys([0, *times_jobs, *times_jobs.values(), *others]))
    columns = {monomial: column for column, monomial in enumerate(monomials)}

    polys = [ONE, jobs, *(poly for poly, _ in limits), *fixed, *waved]
    matrix = np.zeros((len(polys), len(columns)))
    places = [start + columns[m] for start, poly in zip(count(0, len(columns)), polys) for m in poly.parts]
    matrix.put(places, [c / poly.denominator for poly in polys for c in poly.parts.values()])
    row = dict(zip(polys, matrix, strict=True)).__getitem__

    # The waves are not known yet. With the imaginary unit in their place, their coefficients stay apart.
    costs = row(model.traffic)[None] if goal == "traffic" else model.band_cycles(1j, row, np.array)
    costs = costs[_undominated(np.concatenate([costs.real, costs.imag], axis=1))]
    spread = np.zeros(costs.shape)
    spread[:, [columns[m] for m in times_jobs.values()]] = costs.imag[:, [columns[m] for m in times_jobs]] * (
        times / jobs.denominator / model.cores
    )
    scaled = matrix[1 : 2 + len(limits)] / np.array([1, *(bound or 0.01 for _, bound in limits)])[:, None]
    return np.concatenate([costs.real, costs.imag, spread, scaled]), len(costs), monomials


def _shares(terms: Mapping[int, Term], monomials: Sequence[Monomial], groups: Sequence[Group | Grid]) -> list[_Share]:
    home = {variable: place for place, group in enumerate(groups) for variable in group.columns}
    masks = [0] * len(groups)
    for number, term in terms.items():
        masks[home[term.variables[0]]] |= mask_of(number)
    return [shares(monomials, mask) for mask in masks]


def _tableau(
    model: Model, goal: Goal, rows: Floats, lanes: int, parts: Sequence[_Share], groups: Sequence[Group]
) -> Tableau:
    varying, most, settled = [], np.ones(rows.shape[1]), np.ones(rows.shape[1])
    for group, (products, index) in zip(groups, parts, strict=True):
        table = group.table(model.terms, products)
        if len(group) > 1:
            varying.append(Factor(table, index))
            most *= table.max(axis=1).take(index)
        else:
            settled *= table.take(index)
    rows, groups = rows * settled, sorted(groups, key=lambda group: len(group) == 1)

    # Without the monomials that are 0 throughout, and the limits that nothing can break.
    needed = rows @ most > 1
    needed[: 3 * lanes + 1] = True
    live = rows[needed].any(axis=0) & (most > 0)
    kept = tuple(Factor(factor.table, factor.index[live]) for factor in varying)
    return Tableau(model, goal, rows[needed][:, live], lanes, tuple(groups), kept)


def _undominated(rows: Floats) -> Any:
    """The rows that no other row is at least as large as everywhere. Of equal rows, the first."""
    covered = (rows[:, None] <= rows[None]).all(axis=2)
    return ~(covered & (~covered.T | np.tri(len(rows), k=-1, dtype=bool))).any(axis=1)
