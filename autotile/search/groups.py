"""Groups of variables with their candidates, and the values of the model's terms on those."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autotile.model.algebra import Monomial, Term, Terms, Values, mask_of, terms_of
from autotile.program.program import Point
from autotile.search.branching import Cut, Ints, Urgencies, arranged
from autotile.search.matrices import Floats

Products = Sequence[Monomial]

MAX_LISTED = 1 << 12  # a group of several loops that has more is a grid, until the hopeless ones are dropped
_AT_ONCE = 1 << 11  # combinations that are bounded together. More leave the cache


class Group:
    """Variables that are chosen together, since some term depends on them all."""

    def __init__(self, columns: dict[int, Ints], cuts: Sequence[Cut] = ()) -> None:
        """In the form that terms take: `columns[variable][level]` has a value for each candidate."""
        self.columns, self.cuts = columns, cuts
        self._count = len(next(iter(columns.values()))[0])
        self._terms: dict[Term, Floats] = {}
        self._products: dict[Terms, _Products] = {}

    def __len__(self) -> int:
        return self._count

    @property
    def held(self) -> int:
        """The candidates that it stores."""
        return self._count

    def anew(self) -> Group:
        """Return the same candidates, with no values kept."""
        return Group(self.columns, self.cuts)

    def values(self, term: Term) -> Floats:
        """For each candidate."""
        if (found := self._terms.get(term)) is None:
            found = self._terms[term] = np.empty(self._count)
            found[:] = term.value(self.columns)
        return found

    def table(self, terms: Terms, products: Products) -> Floats:
        """By product and candidate. A small group keeps its products for the next structure."""
        if self._count > MAX_LISTED:
            table = np.ones((len(products), self._count))
            for row, monomial in zip(table, products, strict=True):
                for number in terms_of(monomial):
                    row *= self.values(terms.terms[number])
            return table
        if terms not in self._products:
            self._products = {terms: _Products(terms, self, np.ones(self._count))}
        return np.array(list(map(self._products[terms].__getitem__, products)))

    def least(self, terms: Terms, products: Products) -> Floats:
        """Of each product."""
        least: Floats = self.table(terms, products).min(axis=1)
        return least

    def keeping(self, kept: Any) -> Group:
        return Group({variable: column[:, kept] for variable, column in self.columns.items()})

    def arranged(self, first: Urgencies) -> Group:
        """Return the same candidates, ready to be searched."""
        order, cuts = arranged(self.columns, first)
        return Group(self.keeping(order).columns, cuts)


class _Products(Values):
    """For each candidate of a group."""

    def __init__(self, terms: Terms, group: Group | Grid, ones: Floats) -> None:
        super().__init__(terms, weakref.proxy(group))
        self[0] = ones

    def of(self, term: Term) -> Any:
        return self.point.values(term)


class Grid:
    """A group that has every combination of its loops' candidates, and does not list them.

    Each loop has an axis, so a term is evaluated only along those of its own loops. The first loop's is the
    innermost, since NumPy is slow to run along short rows.
    """

    def __init__(self, axes: Sequence[Group], first: Urgencies) -> None:
        self.axes, self.first, self.shape = axes, first, tuple(map(len, axes))
        self.held = sum(self.shape)
        self.columns = {
            variable: column.reshape(len(column), -1, *[1] * place)
            for place, axis in enumerate(axes)
            for variable, column in axis.columns.items()
        }
        self._terms: dict[Term, Floats] = {}

    def __len__(self) -> int:
        return math.prod(self.shape)

    def anew(self) -> Grid:
        return Grid(self.axes, self.first)

    def values(self, term: Term) -> Floats:
        if (found := self._terms.get(term)) is None:
            found = self._terms[term] = np.array(term.value(self.columns), float, ndmin=len(self.shape))
        return found

    def listed(self, chosen: Sequence[Ints]) -> Group:
        """Those combinations, ready to be searched."""
        choices = zip(self.axes, chosen, strict=True)
        columns = {v: column[:, choice] for axis, choice in choices for v, column in axis.columns.items()}
        return Group(columns).arranged(self.first)


class GridBounds:
    """Lower bounds on some products over a grid, once its first few loops are chosen.

    The terms of the same loops are bounded together. So a tile meets its trip count in one factor, whose least is far
    above the product of theirs.
    """

    def __init__(self, grid: Grid, terms: Terms, products: Products) -> None:
        self.shape, values = grid.shape, _Products(terms, grid, np.ones([1] * len(grid.shape)))
        masks = defaultdict[tuple[int, ...], int](int)
        for number, term in terms.among(products).items():
            masks[grid.values(term).shape] |= mask_of(number)
        # For each set of loops: which factor each product has, and by loop, the factors at the least of later ones.
        self._factors: list[tuple[Ints, list[Floats]]] = []
        for shape in sorted(masks, key=math.prod):
            factors, index = shares(products, masks[shape])
            least = [np.empty((len(factors), *shape))]
            for row, factor in zip(least[0], factors, strict=True):
                row[...] = values[factor]
            for _ in shape:
                least.append(least[-1].min(axis=1))
            self._factors.append((index, least[::-1]))
        self.least = math.prod((least[0].take(index) for index, least in self._factors), start=np.ones(len(products)))

    def hopeful(self, test: Callable[[Floats], Any]) -> list[Ints]:
        """Return each loop's candidate in the combinations that pass the test of a table of lower bounds.

        The loops are chosen one by one, with the later ones at their least, so most combinations are never made.
        """
        chosen = np.zeros((0, 1), np.int64)
        for count in self.shape:
            step, kept = _AT_ONCE // count + 1, [np.zeros((len(chosen) + 1, 0), np.int64)]
            for some in (chosen[:, start : start + step] for start in range(0, chosen.shape[1], step)):
                picks, earlier = test(self._table(some, count)).reshape(count, -1).nonzero()
                kept.append(np.vstack([some[:, earlier], picks]))
            chosen = np.hstack(kept)
        return list(chosen)

    def _table(self, chosen: Ints, count: int) -> Floats:
        """By product, for each of the next loop's candidates after each of these beginnings."""
        table = np.ones((len(self.least), 1, 1))
        for index, least in self._factors:
            factors = least[len(chosen) + 1]
            places = np.ravel_multi_index(tuple(chosen[::-1]), factors.shape[2:], "clip") if len(chosen) else [0]
            factors = factors.reshape(*factors.shape[:2], -1)
            table = table * (factors.take(places, axis=2) if factors.shape[2] > 1 else factors).take(index, axis=0)
        return np.broadcast_to(table, (len(table), count, chosen.shape[1])).reshape(len(table), -1)


def shares(monomials: Products, mask: int) -> tuple[list[Monomial], Ints]:
    """Return the distinct products of some terms that the monomials have, and which of those each has."""
    kinds: dict[Monomial, int] = {}
    index = np.array([kinds.setdefault(monomial & mask, len(kinds)) for monomial in monomials])
    return list(kinds), index


def point_of(groups: Sequence[Group], choice: Sequence[int]) -> Point:
    chosen = {
        variable: tuple(column[:, candidate].tolist())
        for group, candidate in zip(groups, choice, strict=True)
        for variable, column in group.columns.items()
    }
    return tuple(chosen.get(variable, (1,)) for variable in range(max(chosen, default=-1) + 1))
