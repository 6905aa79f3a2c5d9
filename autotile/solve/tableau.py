"""The model as matrices, for evaluating and bounding many tilings at once.

Every quantity is a row of coefficients times a column of monomials, and a monomial is a product with one
factor from each group. With the other groups at a point the result is a value; with each of their factors
at its least it is a lower bound. Floating point only ever prunes, with a margin: answers are rechecked.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from autotile.solve.algebra import Monomial
from autotile.solve.model import Model
from autotile.solve.space import Group, Ints

Floats = NDArray[np.float64]

MARGIN = 1 + 1e-11


class Tableau(Struct, frozen=True):
    # Rows: for each lane its fixed cycles, then its cycles per wave, then those times tiles / cores;
    # then the number of tiles; then each limit, scaled so that it holds up to 1.
    rows: Floats
    lanes: int
    cores: int
    groups: tuple[Group, ...]
    factors: tuple[Floats, ...]  # for each group, by monomial and candidate

    @staticmethod
    def of(model: Model, groups: Sequence[Group]) -> Tableau:
        cost, count = model.cost, len(model.cost.lanes)
        polys = [lane.fixed for lane in (*cost.lanes, cost.common)]
        polys += [lane.per_wave for lane in (*cost.lanes, cost.common)]
        ((tiles, scale),) = cost.tiles.parts.items()
        columns: dict[Monomial, int] = {(): 0}
        entries: list[tuple[int, int, float]] = []

        def enter(row: int, monomial: Monomial, c: Fraction, factor: float) -> None:
            entries.append((row, columns.setdefault(monomial, len(columns)), c.numerator / c.denominator * factor))

        for row, poly in enumerate(polys):
            for monomial, c in poly.parts.items():
                enter(row, monomial, c, model.runs)
                if row > count:
                    enter(
                        row + count + 1,
                        tuple(sorted(monomial + tiles)),
                        c,
                        model.runs * int(scale) / model.cores,
                    )
        enter(count, (), model.barrier, 1)
        enter(3 * count + 3, tiles, scale, 1)
        for row, limit in enumerate(model.limits, 3 * count + 4):
            for monomial, c in limit.poly.parts.items():
                enter(row, monomial, c, 1 / (limit.bound or 0.01))
        matrix = np.zeros((3 * count + 4 + len(model.limits), len(columns)))
        for row, column, value in entries:
            matrix[row, column] += value
        blocks = matrix[: 3 * count + 3].reshape(3, count + 1, -1)
        lanes = blocks[:, :-1] + blocks[:, -1:]
        lanes = lanes[:, _undominated(np.concatenate(list(lanes), axis=1))]
        rows = np.concatenate([*lanes, matrix[3 * count + 3 :]])

        users: list[list[int]] = [[] for _ in model.terms.terms]
        for monomial, column in columns.items():
            for number in monomial:
                users[number].append(column)
        factors = []
        for group in groups:
            factor, own = np.ones((len(columns), len(group))), group.columns()
            for term, places in zip(model.terms.terms, users, strict=True):
                if term.loops[0] in own:
                    values = np.asarray(term.value(own), float)
                    for column in places:
                        factor[column] *= values
            factors.append(factor)
        return Tableau(rows, lanes.shape[1], model.cores, tuple(groups), tuple(factors))

    @property
    def limits(self) -> Floats:
        return self.rows[3 * self.lanes + 1 :]

    def weights(self, point: Sequence[int] | None, skip: Sequence[int] = ()) -> Floats:
        """The product of the factors of all groups but `skip`: at a point, or each at its least."""
        weights = np.ones(self.rows.shape[1])
        for place, factor in enumerate(self.factors):
            if place not in skip:
                weights *= factor.min(axis=1) if point is None else factor[:, point[place]]
        return weights

    def cycles(self, weights: Floats, first: Floats | None = None, second: Floats | None = None) -> Floats:
        """For each candidate of the `first` factors with each of the `second`. Infinite where a limit breaks."""
        rows = self.rows * weights
        if first is None:
            values = rows.sum(axis=1, keepdims=True)
        elif second is None:
            values = rows @ first
        else:
            values = (rows[:, None, :] * first.T).reshape(-1, len(weights)) @ second
            values = values.reshape(len(rows), first.shape[1], -1)
        n = self.lanes
        waves = np.ceil(values[3 * n] / (self.cores * MARGIN))
        cycles: Floats = (values[:n] + np.maximum(waves * values[n : 2 * n], values[2 * n : 3 * n])).max(axis=0)
        if len(values) > 3 * n + 1:
            cycles[values[3 * n + 1 :].max(axis=0) > MARGIN] = np.inf
        return cycles

    def keeping(self, place: int, kept: NDArray[np.bool_] | Ints) -> Tableau:
        groups, factors = list(self.groups), list(self.factors)
        groups[place] = Group(groups[place].loops, groups[place].tiles[kept])
        factors[place] = factors[place][:, kept]
        return structs.replace(self, groups=tuple(groups), factors=tuple(factors))

    def joining(self, a: int, b: int, first: Ints, second: Ints) -> Tableau:
        """With groups a < b as one, whose candidates are the given pairs."""
        groups, factors = list(self.groups), list(self.factors)
        groups[a] = groups[a].joined(groups.pop(b), first, second)
        factors[a] = factors[a][:, first] * factors.pop(b)[:, second]
        return structs.replace(self, groups=tuple(groups), factors=tuple(factors))

    def compacted(self) -> Tableau:
        """Without the monomials that are 0 throughout and the limits that nothing left can break."""
        most = np.prod([factor.max(axis=1) for factor in self.factors], axis=0) if self.factors else 1.0
        rows = self.rows * most
        needed = rows.sum(axis=1) > 1
        needed[: 3 * self.lanes + 1] = True
        live = rows[needed].any(axis=0)
        return structs.replace(self, rows=self.rows[needed][:, live], factors=tuple(f[live] for f in self.factors))


def _undominated(rows: Floats) -> list[int]:
    """The rows that no other row is at least as large as everywhere. Of equal rows, the first."""
    covered = np.asarray((rows[:, None] <= rows[None]).all(axis=2))
    return [
        i for i in range(len(rows)) if not any(covered[i, j] and (j < i or not covered[j, i]) for j in range(len(rows)))
    ]
