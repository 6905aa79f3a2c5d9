"""Finds a good candidate: the best of the first orders, with a policy tuned for it, improved by sweeps."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from autotile.graph.records import MAX_OPS
from autotile.graph.schedule import Goal
from autotile.graph.scheduler import budget as costs
from autotile.graph.scheduler.annealing import Objective
from autotile.graph.scheduler.budget import Budget
from autotile.graph.scheduler.orders import Descent, Skeleton, ordered
from autotile.graph.scheduler.placing import homes
from autotile.graph.scheduler.problem import Problem
from autotile.graph.scheduler.seeds import FREE_ORDERS, first_orders, listed_orders
from autotile.graph.scheduler.tables import Policy
from autotile.graph.scheduler.walker import Candidate, Walker

DRAINED = 1 << 48  # added to a peak that needs an accumulator spilled, so that any order without that is preferred
_LEADERS = 3
_SWEEPS = 20
_GOOD = 0.004  # the share of the figure that a good sweep gains
# A sweep's window in steps, its heat, and how much of a reload's time it expects to cost.
_KINDS = [(64, 0.1, 1.0), (MAX_OPS, 0.5, 0.0), (192, 0.2, 1.0), (32, 0.1, 0.3), (512, 0.3, 0.3), (96, 0.1, 3.0)]
_SLIGHT = 1e-3  # the weight of what only breaks ties

Key = tuple[float, ...]  # the goal's figure, then those that break ties


class Judged(NamedTuple):
    key: Key
    candidate: Candidate

    @property
    def fits(self) -> bool:
        return self.key[0] < math.inf


def _key(judged: Judged) -> Key:
    return judged.key


def _distinct(found: Iterable[Judged]) -> list[Judged]:
    """Return one candidate for each key, the last of those that tie, best first."""
    return sorted({judged.key: judged for judged in found}.values(), key=_key)


class LocalSearch:
    def __init__(self, problem: Problem, goal: Goal) -> None:
        self.problem, self.goal, self.size = problem, goal, len(problem.steps)
        self.skeleton = Skeleton(problem)
        self.walker = Walker(problem, self.skeleton.is_feeder)
        self._random = random.Random(0)
        # Weights and heat are given in the graph's own units: its mean step, buffer and reload.
        self._tick = tick = max(1.0, sum(step.cycles for step in problem.steps) / max(1, self.size))
        self._tile = tile = max(1.0, sum(buffer.size for buffer in problem.buffers) / max(1, len(problem.buffers)))
        reloads = [buffer.reload for buffer in problem.buffers]
        self._reload_rate = sum(copy.cycles for copy in reloads) / max(1, sum(copy.bytes for copy in reloads))
        self._scale = 100 * tile  # of live bytes
        tidy = {"horizon": 100.0, "flush": tick / 10, "fit": tick / 10, "small": tick, "large": tick / 10}
        thrifty = Policy(wait=1.0, age=tick, spill_cycle=0.0, spill_byte=1e4 * tick / tile, **tidy)
        hasty = thrifty._replace(spill_cycle=2.0, spill_byte=_SLIGHT * tick / tile)
        compact = thrifty._replace(wait=_SLIGHT, age=_SLIGHT * tick)
        self.policy, self._other_policy = hasty if goal == "cycles" else compact, thrifty

    def judged(self, candidate: Candidate) -> Judged:
        cycles, traffic = self.walker.figures(candidate)
        if self.goal == "memory" and cycles < math.inf:
            overflow, peak, area = self.walker.residency(candidate, self._scale)
            return Judged((peak + (DRAINED if overflow else 0), area, traffic, cycles), candidate)
        return Judged((cycles, traffic) if self.goal == "cycles" else (traffic, cycles), candidate)

    def of_order(self, order: Sequence[int]) -> Judged:
        return self.judged(self.walker.candidate(order, self.policy))

    def start(self, budget: Budget) -> tuple[Judged, list[Judged]]:
        """Return the lowest effort's result, and the best starts within the budget, best first. They may not fit."""
        orders = first_orders(self.skeleton, self.goal == "memory", budget.part(0.3))
        free = [self._either_policy(order) for order in islice(orders, FREE_ORDERS)]
        quick = self.defragmented(min(free, key=_key))
        ranked = _distinct([*map(self._either_policy, orders), *free])[:_LEADERS]
        if not ranked[0].fits:
            attempts = map(self.defragmented, self._repairs([seed.candidate for seed in free], budget))
            return quick, [next((attempt for attempt in attempts if attempt.fits), quick)]
        ranked = [seed for seed in ranked if seed.fits]
        tuned = [self._tuned(seed, budget.part(0.04)) for seed in ranked if self.goal != "memory"]
        return quick, _distinct([*tuned, ranked[0], quick])[: _LEADERS + 1]

    def _either_policy(self, order: Sequence[int]) -> Judged:
        first = self.of_order(order)
        return min(first, self.judged(first.candidate._replace(policy=self._other_policy)), key=_key)

    def _repairs(self, seeds: list[Candidate], budget: Budget) -> Iterator[Judged]:
        """Yield further attempts at an order that the tight memories can hold."""
        best = min(seeds, key=lambda seed: self.walker.residency(seed, self._scale).overflow)
        yield self.judged(best)
        if self.problem.graph.fixed_order:
            return
        yield self.of_order(ordered(self.skeleton, self.skeleton.ends, None, Descent.CAREFUL))
        for width in (32, 128, 32, 512):
            best = self.walker.swept(best, Objective(0.0, 0.0, scale=self._scale), width, 200, 0.0)
            budget.spend(300 * self.size)
            yield self.judged(best)
        yield from map(self.of_order, listed_orders(self.skeleton))
        for width in cycle((64, 256, 1024)):
            if budget.left <= 0:
                return
            best = self.walker.swept(best, Objective(0.0, 0.0, scale=self._scale), width, 1000, self._tile)
            budget.spend(1500 * self.size)
            yield self.judged(best)

    def _tuned(self, best: Judged, budget: Budget) -> Judged:
        """Scale some of the policy's weights up or down at random, and keep what helps."""
        draw = self._random.random
        while budget.left > 0:
            policy = Policy(*(w * 2 ** int(draw() * 7) / 8 if draw() < 0.4 else w for w in best.candidate.policy))
            best = min(best, self.judged(best.candidate._replace(policy=policy)), key=_key)
            budget.spend(self.walker.work + costs.CALL)
        return best

    def improved(self, leaders: list[Judged], bound: int, budget: Budget) -> Judged:
        """Sweep each leader once, then improve the best. Kinds of sweep take turns, and one that gains is repeated."""
        allowance, kinds, first = budget.left // _SWEEPS, cycle(_KINDS), leaders[0]
        if allowance <= self.size or (first.key[0] <= bound and self.goal != "traffic"):
            return first
        kind = next(kinds)
        best = min((self._swept(leader, kind, bound, allowance, budget) for leader in leaders if leader.fits), key=_key)
        before = first.key[0]
        for _ in range(_SWEEPS - len(leaders)):
            if best.key[0] <= bound and self.goal != "traffic":
                break
            if best.key[0] > (1 - _GOOD) * before:
                kind = next(kinds)
            before, best = best.key[0], self._swept(best, kind, bound, allowance, budget)
        return self.defragmented(best)

    def _swept(self, best: Judged, kind: tuple[int, float, float], bound: int, steps: int, budget: Budget) -> Judged:
        width, heat, debt = kind
        tick, tile = self._tick, self._tile
        if self.goal == "cycles":
            objective, unit = Objective(1.0, _SLIGHT * tick / tile, debt * self._reload_rate), tick
        elif self.goal == "traffic":  # once the bound is reached, only cycles are left to gain
            objective, unit = Objective(_SLIGHT * tile / tick, 1.0, 1.0), tile * (1 if best.key[0] > bound else _SLIGHT)
        else:
            self._scale = max(1.0, float(best.key[0] % DRAINED))
            objective, unit = Objective(0.0, 1.0, scale=self._scale), 0.25
        best = self.judged(best.candidate)
        work = self.size // 2 if self.goal == "memory" else self.walker.work
        trials = steps // (1 + work * (1 if width >= self.size else 3))  # windows overlap: each step is in three
        if trials > 1:
            swept = self.walker.swept(best.candidate, objective, min(width, self.size), trials, heat * unit)
            best = min(self.judged(swept), best, key=_key)
        budget.spend(steps)
        return best

    def defragmented(self, best: Judged) -> Judged:
        """If the walk spilled or failed only through fragmentation, retry with addresses from the static allocator."""
        if crowded := self.walker.crowded(best.candidate):
            addresses = np.array(homes(self.problem, best.candidate.order.tolist(), crowded), np.int64)
            if (addresses >= 0).any():
                return min(best, self.judged(best.candidate._replace(homes=addresses)), key=_key)
        return best
