"""The compiled walk and search, as Python calls them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotile.graph.scheduler import annealing, walk
from autotile.graph.scheduler.annealing import Objective, Scratch
from autotile.graph.scheduler.problem import Event, Problem
from autotile.graph.scheduler.tables import EVENT, NEVER, Policy, State, Table, copy_of, initial_state, tables_of

_LOOKS = 25  # segments that can be looked at in the time of a step
_NO_LOG = np.zeros(0, EVENT)


class Candidate(NamedTuple):
    """All that decides a walk."""

    order: Table
    policy: Policy
    uses: Table
    homes: Table  # for each buffer, the address that it takes if that is free, or -1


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

    def candidate(self, order: Sequence[int], policy: Policy) -> Candidate:
        return Candidate(np.array(order, np.int64), policy, *self._plain)

    def _begin(self, candidate: Candidate) -> State:
        self.tables.uses[:] = candidate.uses
        self.tables.buffers["home"], self.tables.buffers["beyond"] = candidate.homes, NEVER
        state = copy_of(self._start)
        walk.link(self.tables, state, candidate.order, 0, len(candidate.order))
        return state

    def _walk(self, candidate: Candidate, log: Table = _NO_LOG) -> tuple[bool, State]:
        state = self._begin(candidate)
        fits = walk.walk(self.tables, state, candidate.order, 0, len(candidate.order), candidate.policy, log)
        self.work = len(candidate.order) + int(state.tally[0]["looked"]) // _LOOKS
        return fits, state

    def figures(self, candidate: Candidate) -> tuple[float, float]:
        """Return the candidate's cycles and traffic, both infinite if a buffer finds no room."""
        fits, state = self._walk(candidate)
        return state.tally[["makespan", "traffic"]].item() if fits else (math.inf, math.inf)

    def events(self, candidate: Candidate) -> list[Event]:
        log = np.zeros(self._walk(candidate)[1].tally[0]["events"], EVENT)
        self._walk(candidate, log)
        return list(log.tolist())

    def crowded(self, candidate: Candidate) -> list[int]:
        """Return the spaces that spill, or all spaces if a buffer finds no room."""
        fits, state = self._walk(candidate)
        return [s for s in range(len(self.problem.spaces)) if not fits or state.rooms[s]["evictions"]]

    def stuck(self, candidate: Candidate) -> tuple[int, int]:
        """The step at which a candidate fails, and the buffer that finds no room."""
        tally = self._walk(candidate)[1].tally[0]
        return int(tally["stuck"]), int(tally["homeless"])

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
