"""A tableau as a mixed-integer linear program. SCIP's search and the MPS file share this one formulation.

Each candidate of each group has a binary, and exactly one of a group's is set. A monomial that varies with one group
is linear in those. Of any other, the logarithm is linear, and a column lies above tangents of its exponential.
Tangents never overestimate, so the program is a relaxation of the tableau, within the tolerances given here.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from autotile.search.matrices import Floats
from autotile.search.tableau import MARGIN, Tableau

COST_TOLERANCE = 0.002  # the share by which the tangents may underestimate a lane
LIMIT_TOLERANCE = 2e-5  # and a limit. One aligned row of a buffer is more than this share of a memory
MAX_WAVES = 1000  # counts up to here are exact. Above, jobs / cores stands in, which is short by less than 1 in 1000

_MAX_COEFFICIENT = 1000  # larger and smaller ones trouble the LP, so they give way on the safe side
_MIN_COEFFICIENT = 1e-8
_MAX_LISTED = 1 << 16  # values of a monomial

Linear = dict[str, float]  # coefficients, by the name of the column
_Waves = tuple[int, int]  # the fewest and the most
_ONCE = (1, 1)


class Column(NamedTuple):
    lower: float = 0
    upper: float = math.inf
    integer: bool = False


class Row(NamedTuple):
    coefficients: Linear
    sense: Literal["<=", "=="]
    bound: float


class Milp:
    """Minimises the column `figure`, which is the goal's figure in units of `unit`.

    The tolerances hold for figures from `unit` to `reach` times that. Larger ones are underestimated by more.
    """

    def __init__(self, tableau: Tableau, unit: float, reach: float) -> None:
        self.columns = {"figure": Column()}
        self.rows: dict[str, Row] = {}
        self.factors = [factor.everywhere() for factor in tableau.factors]
        self.binaries = [self._one_of(f"group{place}", size) for place, size in enumerate(tableau.sizes)]
        self.wave_binaries: list[str] = []
        fixed, per_wave, jobs, limits = tableau.parts()
        waves = self._waves(jobs, tableau.model.cores) if per_wave.any() else _ONCE
        started = self._started(jobs, tableau.model.cores, tableau.core_start / unit) if tableau.core_start else {}
        lanes: list[Linear] = [{"figure": -1, **started} for _ in fixed]
        points = _tangent_points(np.hstack([fixed, per_wave]), COST_TOLERANCE, reach)
        self._add_monomials("fixed", fixed / unit, lanes, points, _ONCE)
        self._add_monomials("waved", per_wave / unit, lanes, points, waves)
        used: list[Linear] = [{} for _ in limits]
        self._add_monomials("used", limits, used, _tangent_points(limits, LIMIT_TOLERANCE, 1.01), _ONCE)
        for kind, sums, bound in (("lane", lanes, 0), ("limit", used, MARGIN)):
            for number, terms in enumerate(sums):
                self._at_most(f"{kind}{number}", terms, bound)

    def excluding(self, choice: Sequence[int]) -> Row:
        """Return the row that cuts off one point, which is given by each open group's candidate."""
        chosen = {names[candidate]: 1.0 for names, candidate in zip(self.binaries, choice, strict=False)}
        return Row(chosen, "<=", len(chosen) - 1)

    def _one_of(self, name: str, count: int) -> list[str]:
        binaries = [f"{name}.{candidate}" for candidate in range(count)]
        self.columns |= dict.fromkeys(binaries, Column(0, 1, integer=True))
        self.rows[name] = Row(dict.fromkeys(binaries, 1.0), "==", 1)
        return binaries

    def _at_most(self, name: str, terms: Linear, bound: float) -> None:
        """Add the row `terms <= bound`, where the term named "" is a constant."""
        constant = terms.pop("", 0)
        kept = {column: min(c, _MAX_COEFFICIENT) for column, c in terms.items() if not 0 <= c < _MIN_COEFFICIENT}
        self.rows[name] = Row(kept, "<=", bound - constant)

    def _picked(self, values: Sequence[Floats]) -> Linear:
        """Return the sum of each group's value for its chosen candidate."""
        pairs = zip(self.binaries, values, strict=True)
        return {name: c for names, row in pairs for name, c in zip(names, row.tolist(), strict=True) if c}

    def _waves(self, jobs: Floats, cores: int) -> _Waves:
        """Return the fewest and the most waves. If they differ, add the column `log_waves`."""
        monomial = int(jobs.argmax())
        logs = [np.log(factor[monomial]) for factor in self.factors]
        start = math.log(jobs[monomial] / cores) + sum(row.min() for row in logs) - 1e-12
        logs = [row - row.min() for row in logs]
        fewest, most = math.ceil(math.exp(start)), math.ceil(math.exp(start + sum(row.max() for row in logs)))
        if fewest == most:
            return fewest, most
        self.columns["log_waves"] = Column()
        self.rows["spread"] = Row(self._picked(logs) | {"log_waves": -1}, "<=", -start)
        listed = _listed_sums(logs)
        counts = np.arange(fewest, MAX_WAVES + 1) if listed is None else np.ceil(np.exp(start + listed - 1e-9))
        if len(counts := np.unique(np.minimum(counts, min(most, MAX_WAVES)))) > 1:
            binaries = self.wave_binaries = self._one_of("waves", len(counts))
            rooms = np.log(np.append(counts[:-1], most))  # the last count stands for any more
            self.rows["jobs"] = Row(self._picked(logs) | dict(zip(binaries, -rooms, strict=True)), "<=", -start)
            self.rows["whole_waves"] = Row(
                dict(zip(binaries, np.log(counts), strict=True)) | {"log_waves": -1}, "<=", 0
            )
        return fewest, most

    def _started(self, jobs: Floats, cores: int, each: float) -> Linear:
        """Return linear terms for `each` times the lesser of the jobs and the cores. The binary `all_cores` picks."""
        monomial = int(jobs.argmax())
        logs = [np.log(factor[monomial]) for factor in self.factors]
        least = math.log(jobs[monomial]) + sum(row.min() for row in logs)
        logs = [row - row.min() for row in logs]
        spare = least + sum(row.max() for row in logs) - math.log(cores)
        if least >= math.log(cores):
            return {"": each * cores}
        self.columns |= {"started": Column(), "log_started": Column(), "all_cores": Column(0, int(spare > 0), True)}
        self.rows["few_cores"] = Row(
            self._picked(logs) | {"log_started": -1, "all_cores": -max(spare, 0)}, "<=", -least
        )
        self.rows["every_core"] = Row({"all_cores": math.log(cores), "log_started": -1}, "<=", 0)
        for count in np.unique(np.geomspace(1, cores, min(2 * cores, 64)).round()).tolist():
            tangent = {"log_started": count, "started": -1}
            self.rows[f"started.tangent{count:.0f}"] = Row(tangent, "<=", count * (math.log(count) - 1))
        return {"started": each}

    def _add_monomials(self, kind: str, rows: Floats, sums: Sequence[Linear], points: Floats, waves: _Waves) -> None:
        """Add to each sum its row's monomials times the waves, as linear terms that never exceed them."""
        for monomial in np.flatnonzero(rows.any(axis=0)):
            weights, factors = rows[:, monomial], [factor[monomial] for factor in self.factors]
            terms = self._monomial(f"{kind}{monomial}", weights.max(), factors, points, waves)
            for total, weight in zip(sums, (weights / weights.max()).tolist(), strict=True):
                total |= {column: total.get(column, 0) + weight * c for column, c in terms.items() if weight}

    def _monomial(self, name: str, scale: float, factors: Sequence[Floats], points: Floats, waves: _Waves) -> Linear:
        """Return linear terms for `scale` times the factors and the waves. `points` are the logarithms for tangents."""
        largest = [float(factor.max()) for factor in factors]
        top = scale * math.prod(largest)
        if top * waves[1] < _MIN_COEFFICIENT:
            return {}
        shares = [factor / most for factor, most in zip(factors, largest, strict=True)]
        varying = [place for place, share in enumerate(shares) if share.min() < 1]
        if waves[0] == waves[1] and len(varying) < 2:
            terms = self._picked([share * top * waves[0] * (place in varying) for place, share in enumerate(shares)])
            return terms if varying else {"": top * waves[0]}
        # The logarithm of 0 is taken as just low enough for every tangent to fall below 0.
        highest = math.log(top * waves[1])
        first = min(points[0], highest)
        logs = [np.log(np.maximum(share, math.exp(first - 1 - highest))) for share in shares]
        start, waved = math.log(top), {"log_waves": 1.0}
        if waves[0] == waves[1]:
            start, waved = highest, {}
        least = math.log(top * waves[0]) + sum(math.log(share[share > 0].min()) for share in shares)
        points = np.unique(np.clip(points, least, highest))
        if not waved and (listed := _listed_sums(logs)) is not None:
            listed = start + listed[(first <= start + listed) & (start + listed < points[-1])]
            points = np.append(listed, points[-1]) if len(listed) < len(points) else points
        self.columns |= {name: Column(), f"{name}.log": Column(-math.inf)}
        self.rows[f"{name}.sum"] = Row(self._picked(logs) | waved | {f"{name}.log": -1}, "==", -start)
        for number, point in enumerate(np.minimum(points, math.log(_MAX_COEFFICIENT)).tolist()):
            slope = math.exp(point)
            self.rows[f"{name}.tangent{number}"] = Row({f"{name}.log": slope, name: -1}, "<=", slope * (point - 1))
        return {name: 1}


def _tangent_points(rows: Floats, tolerance: float, reach: float) -> Floats:
    """Return the logarithms at which to lay tangents, for rows whose values lie from 1 to `reach`.

    A row sums up to `count` monomials. With even steps of h in asinh(sqrt(count x value)), each is short by
    h^2 (value + 1 / count) / 2 at most, and so the sum by a share of h^2.
    """
    step, count = math.sqrt(tolerance), np.count_nonzero(rows, axis=1).max(initial=1)
    places = np.arange(1, math.asinh(math.sqrt(count * reach)) / step + 1) * step
    points: Floats = np.log(np.sinh(places) ** 2 / count)
    return points


def _listed_sums(values: Sequence[Floats]) -> Floats | None:
    """Return the sums that take one value from each array, in ascending order. None if they are too many."""
    sums = np.zeros(1)
    for distinct in map(np.unique, values):
        if len(sums) * len(distinct) > _MAX_LISTED:
            return None
        sums = np.sort(np.add.outer(sums, distinct), axis=None)
        sums = sums[np.diff(sums, prepend=-math.inf) > 1e-10]
    return sums
