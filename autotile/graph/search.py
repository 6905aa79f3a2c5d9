"""The search for one problem: orders from its structure, a policy for addresses, local search, and exact searches."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from autotile.errors import Error, refusal
from autotile.graph.annealing import Objective
from autotile.graph.bounds import least_cycles, least_peak, least_traffic
from autotile.graph.exact import least_peak_order, least_traffic_events
from autotile.graph.exact_cycles import shortest_events
from autotile.graph.gangs import Strands
from autotile.graph.orders import Descent, Eager, Skeleton, ordered
from autotile.graph.placing import addressed, homes
from autotile.graph.problem import Exit, Happening, Problem
from autotile.graph.report import peak_bytes
from autotile.graph.tables import Policy
from autotile.graph.timeline import Timeline
from autotile.graph.walker import Candidate, Walker
from autotile.ir.graph import MAX_OPS
from autotile.ir.schedule import Goal

EXACT = 40  # the most steps that are searched exactly
_ORDER_COST = 30  # making an order takes about as long as walking it so many times
_EXACT_COST = 60  # and a node of an exact search as long as walking so many steps
_CALL_COST = 300
_SWEEPS = 20
_WIDEST = 128
_DRAINED = 1 << 60  # a lower peak is no reason to spill an accumulator
# How many strands a gang has, how many of them take turns, and at what share of their reads of shared data.
_WEAVES = [(2, 2, 0.3), (3, 1, 1), (2, 2, 1), (3, 3, 1), (2, 1, 1), (1, 1, 1), (3, 3, 0.3), (4, 1, 1), (4, 2, 1)]
_WEAVES += [(4, 4, 0.3), (4, 4, 1), (6, 1, 1), (6, 2, 1), (8, 1, 1), (8, 2, 1), (8, 8, 1)]

# A sweep's window in steps, its heat, and how much of a reload's time it expects to cost.
_KINDS = [(64, 0.1, 1.0), (MAX_OPS, 0.5, 0.0), (192, 0.2, 1.0), (32, 0.1, 0.3), (512, 0.3, 0.3), (96, 0.1, 3.0)]

Key = tuple[float, ...]


class Budget:
    """Counts steps walked, never seconds, so that a search gives the same result on every machine."""

    def __init__(self, steps: int, on_spend: Callable[[int], None] = lambda _: None) -> None:
        self.left, self.on_spend = steps, on_spend

    def spend(self, steps: int) -> None:
        self.left -= steps
        self.on_spend(steps)

    def part(self, share: float) -> Budget:
        return Budget(int(self.left * share), self.spend)


class Result(NamedTuple):
    key: Key  # the goal's figure, then those that break ties
    bound: int
    timeline: Timeline


class Search:
    def __init__(self, problem: Problem, goal: Goal) -> None:
        self.problem, self.goal, self.size = problem, goal, len(problem.steps)
        self.skeleton = Skeleton(problem)
        self.walker = Walker(problem, self.skeleton.is_feeder)
        self.random = random.Random(0)
        # The scales of time and of bytes that weights and temperatures are given in.
        self.tick = max(1.0, sum(step.cycles for step in problem.steps) / max(1, self.size))
        self.tile = max(1.0, sum(buffer.size for buffer in problem.buffers) / max(1, len(problem.buffers)))
        self.scale = self.tile
        reloads = [buffer.reload for buffer in problem.buffers]
        self.spill_rate = sum(copy.cycles for copy in reloads) / max(1, sum(copy.bytes for copy in reloads))
        tidy = [self.tick * weight for weight in (0.1, 0.1, 1.0, 0.1)]
        self.policy = Policy(1e-3, 1e-3 * self.tick, 0.0, 1e4 * self.tick / self.tile, 100.0, *tidy)
        if goal == "cycles":
            self.policy = Policy(1.0, self.tick, 2.0, 1e-3 * self.tick / self.tile, 100.0, *tidy)

    def key(self, candidate: Candidate) -> Key:
        cycles, traffic = self.walker.figures(candidate)
        if self.goal == "memory" and cycles < math.inf:
            overflow, peak, area = self.walker.residency(candidate, self.scale)
            return peak + _DRAINED * bool(overflow), area, traffic, cycles
        return (cycles, traffic) if self.goal == "cycles" else (traffic, cycles)

    def key_of(self, timeline: Timeline) -> Key:
        if self.goal == "cycles":
            return timeline.cycles, timeline.traffic
        if self.goal == "traffic":
            return timeline.traffic, timeline.cycles
        return peak_bytes(timeline) + _DRAINED * timeline.drains, timeline.traffic, timeline.cycles

    def run(self, budget: Budget) -> Result:
        """Raises `Infeasible` if no order is found that the unspillable memories can hold."""
        small = self.size <= EXACT
        best = self._heuristic(budget.part(0.05 if small else 1))
        timeline = best and Timeline(self.problem, self.walker.events(best))
        bound = self.bound(best.order.tolist() if best else range(self.size))
        stuck, proved = self.walker.stuck, self.problem.graph.fixed_order
        if small and not (timeline and self.key_of(timeline)[0] == bound and not timeline.traffic):
            timeline, exact = self._exactly(timeline, max(budget.left // _EXACT_COST, 2000))
            bound, proved = max(bound, exact or 0), exact is None
        if timeline is None:
            raise self._refusal(stuck, proved)
        return Result(self.key_of(timeline), bound, timeline)

    def first_key(self) -> Key:
        """How the lowest effort does."""
        best = self._heuristic(Budget(0))
        return (math.inf,) if best is None else self.key(best)

    def bound(self, order: Sequence[int]) -> int:
        if self.goal == "cycles":
            return least_cycles(self.problem)
        return (least_peak if self.goal == "memory" else least_traffic)(self.problem, order)

    def _orders(self, budget: Budget) -> Iterator[tuple[list[int], bool]]:
        """Each with whether it is among the few that the lowest effort tries."""
        skeleton = self.skeleton
        if self.problem.graph.fixed_order:
            yield list(range(self.size)), True
            return
        bases = [
            ordered(skeleton, skeleton.ends, Eager.ALL),
            ordered(skeleton, skeleton.ends, Eager.STORES, Descent.LIGHTEST),
        ]
        yield from ((base, True) for base in bases)
        strands = Strands(skeleton)
        gangs: dict[int, list[list[int]]] = {}

        def woven(base: list[int], size: int, width: int, share: float) -> list[int]:
            gangs[size] = gangs.get(size) or strands.gangs(size)
            return ordered(skeleton, strands.woven(base, gangs[size], width, share))

        whole = [(fan, 1, 1) for fan in strands.fans if fan <= _WIDEST]  # each panel is done with before the next
        weaves = [*whole, *_WEAVES] if self.goal == "memory" else [*_WEAVES, *whole]
        weaves = [weave for weave in weaves if weave[0] <= len(strands.phase) > 1]
        yield from ((woven(bases[0], *weave), True) for weave in weaves[:2])
        for descent in Descent:
            for eager in Eager:
                if budget.left > 0:
                    bases.append(ordered(skeleton, skeleton.ends, eager, descent))
                    yield bases[-1], False
        for base in {tuple(map(tuple, sorted(strands.sequences(base).values()))): base for base in bases}.values():
            yield from ((woven(base, *weave), False) for weave in weaves if budget.left > 0)

    def _heuristic(self, budget: Budget) -> Candidate | None:
        seeds: dict[bytes, tuple[Key, Candidate]] = {}
        allowance = budget.part(0.3)
        for order, free in self._orders(allowance):
            candidate = self.walker.candidate(order, self.policy)
            if self.goal == "memory" and not seeds:
                self.scale = max(1, self.walker.residency(candidate, 1).peak)
            seeds[candidate.order.tobytes()] = self.key(candidate), candidate
            allowance.spend(0 if free else _ORDER_COST * self.size)
        ranked = sorted(seeds.values(), key=lambda seed: seed[0])
        if ranked[0][0][0] == math.inf and not (ranked := self._rescued([seed for _, seed in ranked], budget)):
            return None
        bound = self.bound(ranked[0][1].order.tolist()) if budget.left > 0 else 0
        if self.goal != "memory":
            leaders = [seed for seed in ranked[:3] if seed[0][0] < math.inf]
            ranked = [self._tuned(*seed, budget.part(0.04)) for seed in leaders]
        key, best = self._defragmented(*min(ranked, key=lambda seed: seed[0]))
        key, best = self._annealed(key, best, bound, budget)
        return self._defragmented(key, best)[1]

    def _tuned(self, key: Key, best: Candidate, budget: Budget) -> tuple[Key, Candidate]:
        """Scale the policy's weights up and down at random."""
        while budget.left > 0:
            factors = (2 ** int(self.random.random() * 7) / 8 if self.random.random() < 0.4 else 1 for _ in best.policy)
            policy = Policy(*(weight * factor for weight, factor in zip(best.policy, factors, strict=True)))
            if (tried := self.key(candidate := best._replace(policy=policy))) < key:
                key, best = tried, candidate
            budget.spend(self.walker.work + _CALL_COST)
        return key, best

    def _annealed(self, key: Key, best: Candidate, bound: int, budget: Budget) -> tuple[Key, Candidate]:
        """Sweeps of several kinds take turns, and one that gains goes again."""
        allowance, kinds = budget.left // _SWEEPS, cycle(_KINDS)
        width, heat, debt = next(kinds)
        for _ in range(_SWEEPS):
            done = key[0] <= bound
            if done and self.goal != "traffic":
                break
            if self.goal == "memory":
                self.scale = max(1.0, key[0] % _DRAINED)
                goal, unit = Objective(0.0, 1.0, scale=float(self.scale)), 0.25
            elif self.goal == "cycles":
                goal, unit = Objective(1.0, 1e-3 * self.tick / self.tile, debt * self.spill_rate), self.tick
            else:
                goal, unit = Objective(1e-3 * self.tile / self.tick, 1.0, 1.0), self.tile * (1e-3 if done else 1)
            key = self.key(best)
            work = self.size // 2 if self.goal == "memory" else self.walker.work
            # A step lies in two windows, and in the stretch after a third.
            trials = allowance // (1 + work * (1 if width >= self.size else 3))
            candidate = (
                self.walker.swept(best, goal, min(width, self.size), trials, heat * unit) if trials > 1 else best
            )
            if (tried := self.key(candidate))[0] >= key[0]:
                width, heat, debt = next(kinds)
            if tried <= key:
                key, best = tried, candidate
            budget.spend(allowance)
        return key, best

    def _defragmented(self, key: Key, best: Candidate) -> tuple[Key, Candidate]:
        """Where the bytes suffice and the walk still spilled or failed, place with hindsight."""
        if self.walker.figures(best).traffic:
            candidate = best._replace(homes=np.array(homes(self.problem, best.order.tolist()), np.int64))
            if (tried := self.key(candidate)) < key:
                return tried, candidate
        return key, best

    def _rescued(self, seeds: list[Candidate], budget: Budget) -> list[tuple[Key, Candidate]]:
        """Try harder for an order that the tight memories can hold. The listed order comes last."""

        def attempts() -> Iterator[Candidate]:
            best = min(seeds, key=lambda seed: self.walker.residency(seed, self.scale).overflow)
            yield best
            if self.problem.graph.fixed_order:
                return
            careful = ordered(self.skeleton, self.skeleton.ends, None, Descent.CAREFUL)
            yield self.walker.candidate(careful, self.policy)
            for width in (32, 128, 32, 512):
                best = self.walker.swept(best, Objective(0.0, 0.0, scale=self.scale), width, 200, 0.0)
                budget.spend(600 * self.size)
                yield best
            listed = sorted(range(self.size), key=lambda k: self.problem.steps[k].ops)
            yield self.walker.candidate(
                ordered(self.skeleton, (k for k in listed if k in self.skeleton.before)), self.policy
            )
            place = {k: at for at, k in enumerate(listed)}
            if all(place[p] < place[k] for k, step in enumerate(self.problem.steps) for p in step.after):
                yield self.walker.candidate(listed, self.policy)

        for candidate in attempts():
            if (found := self._defragmented(self.key(candidate), candidate))[0][0] < math.inf:
                return [found]
        return []

    def _exactly(self, best: Timeline | None, nodes: int) -> tuple[Timeline | None, int | None]:
        """The better of `best` and what the exact searches find, and their bound: None if nothing can fit."""
        problem, found = self.problem, [best] if best else []
        # Saving the sources of a buffer is outside the searches' model: they leave it be, and prove nothing.
        modelled = not any(b.exit is Exit.SOURCES and problem.contested[b.space] for b in problem.buffers)

        def offer(events: list[tuple[int, int, int, int]] | None, timed: bool | None) -> None:
            if events is None:
                return
            candidate = self.walker.candidate([k for kind, k, _, _ in events if kind == Happening.RUN], self.policy)
            key, candidate = self._defragmented(self.key(candidate), candidate)
            if key[0] < math.inf:
                found.append(Timeline(problem, self.walker.events(candidate)))
            if timed is not None and (placed := addressed(problem, events, timed)):
                found.append(Timeline(problem, placed))

        def least(figure: Callable[[Timeline], int]) -> float:
            return min(map(figure, found), default=math.inf)

        bound, events = least_traffic_events(problem, least(lambda timeline: timeline.traffic), nodes)
        offer(events, False)
        if self.goal == "memory" and found:
            for drain in (False, True):
                below = min((peak_bytes(t) for t in found if drain or not t.drains), default=math.inf)
                bound, events = least_peak_order(problem, below, nodes, drain)
                offer(events, None)
                if modelled := drain or not all(timeline.drains for timeline in found):
                    break
        elif self.goal == "cycles" and found:
            bound, events = shortest_events(problem, min((t.cycles, t.traffic) for t in found), nodes)
            offer(events, True)
        return min(found, key=self.key_of, default=None), bound if modelled else 0

    def _refusal(self, stuck: tuple[int, int], proved: bool) -> Error:
        problem = self.problem
        op, buffer = problem.op(stuck[0]), problem.buffers[stuck[1]]
        space = problem.spaces[buffer.space]
        order = "the fixed order does not fit" if problem.graph.fixed_order else "no order fits"
        order = order if proved or problem.graph.fixed_order else "no order was found that fits"
        room = f"{space.capacity} bytes" + f", {space.slots} at a time" * (space.memory in problem.machine.slots)
        return refusal(
            "unspillable",
            f"{order}: {op.name} needs {buffer.size} bytes of {space.memory} ({room}) for {buffer.tensor.name}, "
            "and what lies there cannot be spilled",
        )
