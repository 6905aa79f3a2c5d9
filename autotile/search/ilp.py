"""The ILP: one binary for each candidate of each group, and tangent cuts for the cost and the limits.

The logarithm of a monomial is linear in the binaries, so a sum of monomials is convex in them and its
tangents bound it from below. Each integer point that SCIP reaches goes to the pool for an exact verdict and
is then cut off, with new tangents there. The search ends when no point is left that could enter the pool.
"""

from __future__ import annotations

import math
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from pyscipopt.scip import PY_SCIP_EVENTTYPE, PY_SCIP_PARAMSETTING, PY_SCIP_RESULT, Conshdlr, Eventhdlr, Model, quicksum

from autotile.search.candidates import Floats
from autotile.search.exhaustive import enumerate_all
from autotile.search.pool import Pool
from autotile.search.tableau import Tableau

_WAVES = 24  # wave counts that get a binary; above them, jobs / cores is close enough for a bound
_SLACK = 1e-6  # the LP's own tolerance, given away so that it never cuts off a tie
_MAX_SCALED = 100  # a tangent further out than this is numerically useless
_NEGLIGIBLE = 1e-7
_MAX_ENUMERATED = 10**8


def solve_ilp(tableau: Tableau, pool: Pool, nodes: int) -> tuple[float, int]:
    """A lower bound on the points that were not offered (infinite if all that matter were), and the nodes used."""
    if math.prod(tableau.sizes) == 1:
        return _without_lp(tableau, pool), 0
    search = _Search(tableau, pool)
    scip = search.scip
    scip.setLongintParam("limits/nodes", max(nodes, 1))
    search.budget = nodes
    try:
        try:
            with _interruptible(search):
                scip.optimize()
        except Exception:  # PySCIPOpt raises no narrower type when the LP fails
            return _without_lp(tableau, pool), search.visits
        if search.failure:
            raise search.failure
        used = scip.getNNodes() + search.visits
        if scip.getStatus() == "infeasible":
            return math.inf, used
        return max(scip.getDualbound() - 10 * _SLACK, 0) * search.scale, used
    finally:
        scip.free()


@contextmanager
def _interruptible(search: _Search) -> Iterator[None]:
    """SCIP's own handler of Ctrl-C prints, and is shared by all threads. Python's would raise into SCIP's C frames."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def caught(*arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            search.failure = error

    signal.signal(signal.SIGINT, caught)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


class _Watch(Eventhdlr):
    """Python handles signals only while its own code runs."""

    def __init__(self, search: _Search) -> None:
        self.search = search

    def eventinit(self) -> None:
        self.search.scip.catchEvent(PY_SCIP_EVENTTYPE.NODEFOCUSED, self)

    def eventexec(self, _: Any) -> None:
        if self.search.failure:
            self.search.scip.interruptSolve()


def _without_lp(tableau: Tableau, pool: Pool) -> float:
    if math.prod(tableau.sizes) > _MAX_ENUMERATED:
        return tableau.least()
    enumerate_all(tableau, pool)
    return math.inf


class _Search(Conshdlr):
    def __init__(self, tableau: Tableau, pool: Pool) -> None:
        self.tableau, self.pool = tableau, pool
        self.failure: BaseException | None = None
        self.visits = self.budget = 0
        self.cores = tableau.model.cores
        self.scale = max(self._allowed() if self._allowed() < 1e300 else tableau.least(), 1)

        scip = self.scip = Model()
        scip.hideOutput()
        # Measured: on problems this small, each of SCIP's aids costs more than it saves.
        for switch in (scip.setPresolve, scip.setHeuristics, scip.setSeparating):
            switch(PY_SCIP_PARAMSETTING.OFF)
        scip.setParams(
            {
                "branching/pscost/priority": 100_000,
                "conflict/enable": False,
                "misc/catchctrlc": False,
                "misc/usesymmetry": 0,
                "misc/allowstrongdualreds": False,
                "misc/allowweakdualreds": False,
                "presolving/maxrestarts": 0,
            }
        )
        self.figure = scip.addVar(obj=1, ub=None)
        self.factors = [factor.everywhere() for factor in tableau.factors]
        self.binaries = [self._one_of(factor.shape[1]) for factor in self.factors]
        self.waves, self.wave_binaries = self._wave_group()
        self.variables = [x for group in (*self.binaries, self.wave_binaries) for x in group]
        self.limit = math.inf
        self._tighten()
        self._tangents([size // 2 for size in tableau.sizes], everything=True)
        scip.includeConshdlr(self, "exact", "the exact model", enfopriority=-1, chckpriority=-1, needscons=False)
        scip.includeEventhdlr(_Watch(self), "watch", "stops at an interrupt")

    def _allowed(self) -> float:
        return self.pool.limit(self.tableau.model, self.tableau.goal)

    def _one_of(self, count: int) -> list[Any]:
        binaries = [self.scip.addVar(vtype="B") for _ in range(count)]
        self.scip.addCons(quicksum(binaries) == 1)
        return binaries

    def _wave_group(self) -> tuple[Floats, list[Any]]:
        """Waves get their own one-hot group, tied to the jobs by log(waves x cores) >= log(jobs)."""
        tableau = self.tableau
        row = tableau.rows[3 * tableau.lanes]
        column = int(row.argmax())
        logs = [np.log(factor[column]) for factor in self.factors]
        base = math.log(row[column] / self.cores) - 1e-9
        fewest, most = (base + sum(float(pick(values)) for values in logs) for pick in (np.min, np.max))
        first = math.ceil(math.exp(fewest))
        waves = np.arange(
            first, min(math.ceil(math.exp(most)), first + _WAVES * (first < 16 * _WAVES)) + 1, dtype=float
        )
        binaries = self._one_of(len(waves))
        if len(waves) > 1:
            room = np.append(np.log(waves[:-1]), most + 1e-6)  # the last stands for any more
            tiles = quicksum(
                c * x
                for values, xs in zip(logs, self.binaries, strict=True)
                for c, x in zip(values.tolist(), xs, strict=True)
            )
            self.scip.addCons(quicksum(c * x for c, x in zip(room.tolist(), binaries, strict=True)) - tiles >= base)
            for x in binaries:
                self.scip.chgVarBranchPriority(x, 1)
        return waves, binaries

    def _tighten(self) -> None:
        if self._allowed() < min(self.limit, 1e300):
            self.limit = self._allowed()
            self.scip.addCons(self.figure <= self.limit / self.scale + _SLACK)

    def _tangents(self, point: Sequence[int], everything: bool = False) -> None:
        """Add cuts that are tight at `point`: for the lane that binds there, and for the limits that it breaks."""
        tableau, n = self.tableau, self.tableau.lanes
        here = np.prod([f[:, c] for f, c in zip(self.factors, point, strict=True)], axis=0)
        values = tableau.rows @ here
        wave = min(math.ceil(values[3 * n] / self.cores - 1e-9), self.waves[-1])
        plain, waved = (self._linearised(point, here, w) for w in (np.ones_like(self.waves), self.waves / wave))
        fixed, per_wave, spread = (tableau.rows[k * n : (k + 1) * n] / self.scale for k in range(3))
        lanes = np.concatenate([fixed @ plain + per_wave * wave @ waved, (fixed + spread) @ plain])
        heights = np.concatenate([values[:n] + wave * values[n : 2 * n], values[:n] + values[2 * n : 3 * n]])
        for lane in np.flatnonzero(heights >= heights.max() * (0.5 if everything else 1)):
            if heights[lane] < _MAX_SCALED * self.scale:
                self._cut(lanes[lane], self.figure)
        for row, value in zip(tableau.limits @ plain, values[3 * n + 1 :], strict=True):
            if (everything or value > 1) and value < _MAX_SCALED:
                self._cut(row, 1)

    def _linearised(self, point: Sequence[int], here: Floats, waves: Floats) -> Floats:
        """For each monomial, coefficients of the binaries and a constant: below it everywhere, equal at `point`."""
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = [
                np.nan_to_num(f / f[:, c : c + 1], nan=1, posinf=1) for f, c in zip(self.factors, point, strict=True)
            ]
            ratios.append(np.broadcast_to(waves, (len(here), len(waves))))
            logs = [np.log(ratio) for ratio in ratios]
        alone = sum((ratio != 1).any(axis=1) * 1 for ratio in ratios) == 1  # linear as it stands
        rises = [log.max(axis=1, keepdims=True) for log in logs]
        # No monomial is negative, so a coefficient need never outweigh all that the other groups can add.
        parts = [
            np.where(np.reshape(alone, (-1, 1)), ratio - 1, np.maximum(log, -1 - sum(rises) + rise))
            for ratio, log, rise in zip(ratios, logs, rises, strict=True)
        ]
        planes: Floats = np.concatenate([*parts, np.ones((len(here), 1))], axis=1) * here[:, None]
        return planes

    def _cut(self, plane: Floats, bound: Any) -> None:
        """`plane <= bound`. Extreme coefficients trouble the LP, so they give way on the safe side."""
        coefficients = np.minimum(plane[:-1], _MAX_SCALED)
        kept = np.abs(coefficients) > _NEGLIGIBLE
        lost = _NEGLIGIBLE * (len(self.binaries) + 1) * bool((coefficients[~kept] < 0).any())
        terms = (c * x for c, x, keep in zip(coefficients.tolist(), self.variables, kept, strict=True) if keep)
        self.scip.addCons(quicksum(terms) - bound <= float(_SLACK + lost - plane[-1]))

    def _visit(self) -> dict[str, Any]:
        scip = self.scip
        try:
            point = [int(np.argmax([scip.getSolVal(None, x) for x in group])) for group in self.binaries]
            here = np.prod([f[:, [c]] for f, c in zip(self.factors, point, strict=True)], axis=0)
            self.pool.offer_all(self.tableau, self.tableau.figures(here), [np.array([c]) for c in point])
            self._tighten()
            self._tangents(point)
            scip.addCons(quicksum(group[c] for group, c in zip(self.binaries, point, strict=True)) <= len(point) - 1)
            self.visits += 1
            if self.visits >= self.budget:
                scip.interruptSolve()
        except BaseException as error:  # it cannot pass through SCIP's C frames
            self.failure = error
            scip.interruptSolve()
        return {"result": PY_SCIP_RESULT.CONSADDED}

    def consenfolp(self, *_: Any) -> dict[str, Any]:
        return self._visit()

    def consenfops(self, *_: Any) -> dict[str, Any]:
        """The LP failed at this node, so SCIP branches without it until the tiles are fixed."""
        fixed = all(x.getLbLocal() == x.getUbLocal() for x in map(self.scip.getTransformedVar, self.variables))
        return self._visit() if fixed else {"result": PY_SCIP_RESULT.INFEASIBLE}

    def conscheck(self, *_: Any) -> dict[str, Any]:
        return {"result": PY_SCIP_RESULT.INFEASIBLE}

    def conslock(self, _: Any, kind: int, up: int, down: int) -> None:
        for variable in (*self.variables, self.figure):
            self.scip.addVarLocksType(variable, kind, up + down, up + down)
