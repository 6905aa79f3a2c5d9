"""Closes a proof in SCIP, on the program that `milp` formulates.

That program is a relaxation. So each integer point that SCIP reaches goes to the pool for an exact verdict, and is
then cut off. The proof is complete when the program is infeasible: no point is left that could enter the pool.
"""

from __future__ import annotations

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from pyscipopt.scip import PY_SCIP_EVENTTYPE, PY_SCIP_PARAMSETTING, PY_SCIP_RESULT, Conshdlr, Eventhdlr, Model, quicksum

from autotile.search.exhaustive import enumerate_all
from autotile.search.milp import Milp, Row
from autotile.search.pool import Pool
from autotile.search.tableau import Tableau

_SLACK = 1e-6  # the LP's tolerance, given away so that it never cuts off a tie
_REACH = 64  # with no incumbent, the program is accurate up to so many times its lower bound
_MAX_ENUMERATED = 10**8


def solve_ilp(tableau: Tableau, pool: Pool, nodes: int) -> tuple[float, int]:
    """Return a lower bound on the points not offered, infinite if all that matter were, and the nodes used."""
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
        return max(scip.getDualbound() - 10 * _SLACK, 0) * search.unit, used
    finally:
        scip.free()


@contextmanager
def _interruptible(search: _Search) -> Iterator[None]:
    """Defer Ctrl-C. SCIP's handler prints and is shared by all threads, and Python's would raise into C frames."""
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
    """Runs Python code at each node, since Python handles signals only then."""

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
    """The SCIP model, and the constraint handler that takes its integer points."""

    def __init__(self, tableau: Tableau, pool: Pool) -> None:
        self.tableau, self.pool = tableau, pool
        self.failure: BaseException | None = None
        self.visits = self.budget = 0
        self.limit = math.inf
        bounded = self._allowed() < 1e300
        self.unit = max(self._allowed() if bounded else tableau.least(), 1)
        self.milp = Milp(tableau, self.unit, 1.01 if bounded else _REACH)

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
        self.variables = {
            name: scip.addVar(vtype="B" if integer else "C", lb=lower, ub=upper, obj=float(name == "figure"))
            for name, (lower, upper, integer) in self.milp.columns.items()
        }
        self.binaries = [[self.variables[name] for name in group] for group in self.milp.binaries]
        for name in self.milp.wave_binaries:  # a cost jumps with the waves, so they tighten the LP most
            scip.chgVarBranchPriority(self.variables[name], 1)
        for row in self.milp.rows.values():
            self._add(row)
        self._tighten()
        scip.includeConshdlr(self, "exact", "the exact model", enfopriority=-1, chckpriority=-1, needscons=False)
        scip.includeEventhdlr(_Watch(self), "watch", "stops at an interrupt")

    def _allowed(self) -> float:
        return self.pool.limit(self.tableau.model, self.tableau.goal)

    def _add(self, row: Row) -> None:
        total = quicksum(float(c) * self.variables[name] for name, c in row.coefficients.items())
        self.scip.addCons(total == row.bound if row.sense == "==" else total <= row.bound)

    def _tighten(self) -> None:
        if self._allowed() < min(self.limit, 1e300):
            self.limit = self._allowed()
            self._add(Row({"figure": 1}, "<=", self.limit / self.unit + _SLACK))

    def _visit(self) -> dict[str, Any]:
        scip = self.scip
        try:
            point = [int(np.argmax([scip.getSolVal(None, x) for x in group])) for group in self.binaries]
            here = np.prod([f[:, [c]] for f, c in zip(self.milp.factors, point, strict=True)], axis=0)
            self.pool.offer_all(self.tableau, self.tableau.figures(here), [np.array([c]) for c in point])
            self._tighten()
            self._add(self.milp.excluding(point))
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
        binaries = (self.scip.getTransformedVar(x) for group in self.binaries for x in group)
        fixed = all(x.getLbLocal() == x.getUbLocal() for x in binaries)
        return self._visit() if fixed else {"result": PY_SCIP_RESULT.INFEASIBLE}

    def conscheck(self, *_: Any) -> dict[str, Any]:
        return {"result": PY_SCIP_RESULT.INFEASIBLE}

    def conslock(self, _: Any, kind: int, up: int, down: int) -> None:
        for variable in self.variables.values():
            self.scip.addVarLocksType(variable, kind, up + down, up + down)
