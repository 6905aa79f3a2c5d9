"""The search for one problem: local search, a lower bound, and for a small one the exact searches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from autotile.errors import Error, refusal
from autotile.graph.schedule import Goal
from autotile.graph.scheduler import budget as costs
from autotile.graph.scheduler.bounds import least_cycles, least_peak, least_traffic
from autotile.graph.scheduler.budget import Budget
from autotile.graph.scheduler.exact import least_peak_order, least_traffic_events
from autotile.graph.scheduler.exact_cycles import shortest_events
from autotile.graph.scheduler.local_search import DRAINED, Judged, Key, LocalSearch
from autotile.graph.scheduler.placing import addressed
from autotile.graph.scheduler.problem import Event, Exit, Happening, Problem
from autotile.graph.scheduler.report import peak_bytes
from autotile.graph.scheduler.timeline import Timeline

EXACT = 40  # the most steps that are searched exactly
_LEAST_NODES = 2000


class Result(NamedTuple):
    key: Key
    bound: int
    timeline: Timeline


class Search:
    def __init__(self, problem: Problem, goal: Goal) -> None:
        self.problem, self.goal = problem, goal
        self.local = LocalSearch(problem, goal)
        self.found: list[Result] = []

    def run(self, budget: Budget) -> Result:
        """Return the best result. Raise `Infeasible` if no order is found that the unspillable memories can hold."""
        small = len(self.problem.steps) <= EXACT
        allowance = budget.part(0.05 if small else 1)
        quick, leaders = self.local.start(allowance)
        first = leaders[0]
        bound, proved = self._bound(first.candidate.order.tolist()), False
        if first.fits:
            self._offer(best := self.local.improved(leaders, bound, allowance))
            if best is not quick:
                self._offer(quick)  # once issued out of order, the quick result is sometimes the faster
        if small and not any(result.key[0] == bound and not result.timeline.traffic for result in self.found):
            nodes = max(budget.left // costs.EXACT_NODE, _LEAST_NODES)
            exact = self._exact_bound(nodes)
            bound, proved = max(bound, exact or 0), exact is None
            budget.spend(max(0, budget.left))
        if not self.found:
            raise self._refusal(first, proved)
        return min(self.found, key=lambda result: result.key)._replace(bound=bound)

    def _bound(self, order: Sequence[int]) -> int:
        if self.goal == "cycles":
            return least_cycles(self.problem)
        return (least_peak if self.goal == "memory" else least_traffic)(self.problem, order)

    def _offer(self, found: Judged | list[Event] | None) -> None:
        if isinstance(found, Judged):
            found = self.local.walker.events(found.candidate) if found.fits else None
        if found is None:
            return
        timeline = Timeline(self.problem, found)
        key: Key = (timeline.cycles, timeline.traffic) if self.goal == "cycles" else (timeline.traffic, timeline.cycles)
        if self.goal == "memory":
            key = peak_bytes(timeline) + (DRAINED if timeline.drains else 0), *key
        self.found.append(Result(key, 0, timeline))

    def _offer_exact(self, events: list[Event] | None, timed: bool | None = None) -> None:
        """Offer a walk of the events' order. Unless `timed` is None, offer the events themselves too."""
        if events is not None:
            order = [k for kind, k, _, _ in events if kind == Happening.RUN]
            self._offer(self.local.defragmented(self.local.of_order(order)))
            self._offer(None if timed is None else addressed(self.problem, events, timed))

    def _exact_bound(self, nodes: int) -> int | None:
        """Offer what the exact searches find, and return their bound, or None if they prove that nothing fits."""
        problem = self.problem
        least = min((result.timeline.traffic for result in self.found), default=math.inf)
        bound, events = least_traffic_events(problem, least, nodes)
        self._offer_exact(events, timed=False)
        if self.found and self.goal == "memory":
            for drain in (False, True):
                peaks = (result.key[0] % DRAINED for result in self.found if drain or not result.timeline.drains)
                bound, events = least_peak_order(problem, min(peaks, default=math.inf), nodes, drain)
                self._offer_exact(events)
                if not all(result.timeline.drains for result in self.found):
                    break
            return bound
        if self.found and self.goal == "cycles":
            cycles, traffic = min(result.key for result in self.found)
            bound, events = shortest_events(problem, (cycles, traffic), nodes)
            self._offer_exact(events, timed=True)
        # The searches never save a buffer's sources, so they prove nothing where that might help.
        return 0 if any(b.exit is Exit.SOURCES and problem.contested[b.space] for b in problem.buffers) else bound

    def _refusal(self, failed: Judged, proved: bool) -> Error:
        problem = self.problem
        step, b = self.local.walker.stuck(failed.candidate)
        buffer = problem.buffers[b]
        space = problem.spaces[buffer.space]
        verdict = "no order fits" if proved else "no order was found that fits"
        if problem.graph.fixed_order:
            verdict = "the fixed order does not fit"
        room = f"{space.capacity} bytes"
        room += f", {space.slots} at a time" if space.memory in problem.machine.slots else ""
        need = f"{problem.op(step).name} needs {buffer.size} bytes of {space.memory} ({room}) for {buffer.tensor.name}"
        return refusal("unspillable", f"{verdict}: {need}, and nothing there can be spilled")
