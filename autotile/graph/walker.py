"""The compiled walk and search, as Python calls them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotile.graph import annealing, walk
from autotile.graph.annealing import Objective, Scratch
from autotile.graph.problem import Problem
from autotile.graph.tables import EVENT, NEVER, Policy, State, Table, copy_of, initial_state, tables_of

_LOOKS = 25  # segments that can be looked at in the time of a step
_NO_LOG = np.zeros(0, EVENT)


class Candidate(NamedTuple):
    """All that decides a walk."""

    order: Table
    policy: Policy
    uses: Table
    homes: Table  # for each buffer, the address that it takes if that is free, or -1


class Figures(NamedTuple):
    cycles: float
    traffic: float


class Residency(NamedTuple):
    overflow: int  # of the tight memories, in buffers
    peak: int
    area: float


class Walker:
    def __init__(self, problem: Problem, feeders: Sequence[bool]) -> None:
        self.problem = problem
        self.tables = tables_of(problem, feeders)
        self._start = initial_state(problem, self.tables)
        self._plain = self.tables.uses.copy(), self.tables.buffers["home"].copy()
        steps = len(problem.steps)
        self._scratch = Scratch(
            copy_of(self._start), np.zeros(len(problem.buffers), np.int64), np.zeros(steps, np.int64),
            np.zeros(steps, np.int64), self.tables.uses.copy(), _NO_LOG, np.ones(1, np.int64),
        )  # fmt: skip
        self.work = steps  # of the last walk, in steps
        self.stuck = (0, 0)  # the step and the buffer at which the last failed walk found no room

    def candidate(self, order: Sequence[int], policy: Policy) -> Candidate:
        return Candidate(np.array(order, np.int64), policy, *self._plain)

    def _begin(self, candidate: Candidate) -> State:
        self.tables.uses[:] = candidate.uses
        self.tables.buffers["home"], self.tables.buffers["beyond"] = candidate.homes, NEVER
        state = copy_of(self._start)
        walk.link(self.tables, state, candidate.order, 0, len(candidate.order))
        return state

    def _walk(self, candidate: Candidate, log: Table) -> Table | None:
        state = self._begin(candidate)
        fits = walk.walk(self.tables, state, candidate.order, 0, len(candidate.order), candidate.policy, log)
        self.work = len(candidate.order) + int(state.tally[0]["looked"]) // _LOOKS
        if fits:
            return state.tally[0]
        self.stuck = int(state.tally[0]["issued"]), int(state.tally[0]["failed"])
        return None

    def figures(self, candidate: Candidate) -> Figures:
        """Infinite if a buffer finds no room."""
        tally = self._walk(candidate, _NO_LOG)
        return Figures(math.inf, math.inf) if tally is None else Figures(int(tally["makespan"]), int(tally["traffic"]))

    def events(self, candidate: Candidate) -> list[tuple[int, int, int, int]]:
        tally = self._walk(candidate, _NO_LOG)
        assert tally is not None
        log = np.zeros(tally["events"], EVENT)
        self._walk(candidate, log)
        return list(log.tolist())

    def residency(self, candidate: Candidate, scale: float) -> Residency:
        state = self._begin(candidate)
        walk.count(self.tables, state, candidate.order, 0, len(candidate.order), float(scale))
        return Residency(*state.tally[["overflow", "peak", "area"]].item())

    def swept(self, candidate: Candidate, goal: Objective, width: int, trials: int, heat: float) -> Candidate:
        state, order = self._begin(candidate), candidate.order.copy()
        policy = candidate.policy
        if annealing.sweep(self.tables, state, order, self._scratch, policy, goal, width, trials, float(heat)):
            return candidate._replace(order=order, uses=self.tables.uses.copy())
        return candidate
