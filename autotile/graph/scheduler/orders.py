"""Orders that come from a graph's structure: depth first, mindful of memory, and safe for the tight memories."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum

from autotile.graph.scheduler.problem import Problem

_CHOICES = 12  # of the steps that are ready, how many of the latest are scored


class Eager(Enum):
    """Which readers of a fresh result run before anything new is begun."""

    STORES = "those that allocate nothing"
    RELEASING = "those that score as a gain"
    ALL = "all, best score first"


class Descent(Enum):
    """Which of a step's predecessors is run first."""

    DEEPEST = "the one with the longest path behind it"
    LIGHTEST = "the one whose result takes least room while the others run"
    CAREFUL = "those that need a tight memory in which another would leave its result"


def weight(fill: float, tight: bool) -> float:
    """What a byte counts for: more in a fuller memory, and in one that cannot be spilled."""
    return (1 + min(fill, 1)) * (2 if tight else 1)


def credit(size: int, readers_left: int) -> float:
    """Return the gain from reading a buffer: its bytes, shared among its remaining readers."""
    return size / readers_left


def cost(size: int, readers: int) -> float:
    """Return the cost of writing a new buffer, which lives longer the more readers it has."""
    return size * (1.25 - 0.25 / max(1, readers))


class Skeleton:
    """The steps that an order arranges (anchors), each with the feeders that are best run just before it.

    A feeder is a load, or a move into a tight memory. The other steps are anchors.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        steps, buffers = problem.steps, problem.buffers
        self.tight = [problem.spaces[buffer.space].tight for buffer in buffers]
        self.loads = [bool(step.writes) and not step.reads for step in steps]
        self.is_feeder = [False] * len(steps)
        for k in reversed(range(len(steps))):
            step, later = steps[k], problem.successors[k]
            stages = any(self.tight[b] for b in step.writes) and not any(self.tight[b] for b in step.reads)
            # At most two deep: a load, and the move that takes its data on.
            fed = [other for other in later if self.is_feeder[other]]
            if later and self.loads[k]:
                self.is_feeder[k] = not any(self.loads[other] for other in fed)
            elif later and stages:
                self.is_feeder[k] = not fed
        self.loaded = [False] * len(buffers)  # whether a buffer is filled by a load and only read from then on
        for k, step in enumerate(steps):
            for b in step.writes:
                self.loaded[b] = self.loads[k] and (problem.users[b][0] == k or self.loaded[b])

        def kind(k: int) -> tuple[int, ...]:
            return steps[k].pipe, *(buffers[b].space for b in steps[k].writes), steps[k].cycles

        self.anchors = [k for k, feeds in enumerate(self.is_feeder) if not feeds]
        self.feeders: dict[int, list[int]] = {}
        self.before: dict[int, list[int]] = {}
        self.after: dict[int, list[int]] = {k: [] for k in self.anchors}
        self.touches: dict[int, list[int]] = {}  # the buffers of an anchor and its feeders
        self.needs: dict[int, int] = {}  # the tight spaces, as bits, that it and its ancestors write
        for k in self.anchors:
            feeders: list[int] = []
            for near in sorted((other for other in steps[k].after if self.is_feeder[other]), key=kind):
                feeders += (*(far for far in steps[near].after if self.is_feeder[far]), near)
            self.feeders[k] = list(dict.fromkeys(feeders))
            self.touches[k] = list({b: 0 for other in (*feeders, k) for b in steps[other].uses})
            before = {p: 0 for other in (k, *feeders) for p in steps[other].after if not self.is_feeder[p]}
            self.before[k] = sorted(before, key=lambda p: (-problem.heads[p], kind(p)))
            self.needs[k] = self.holds(k)
            for other in before:
                self.after[other].append(k)
                self.needs[k] |= self.needs[other]
        self.ends = sorted((k for k in self.anchors if not self.after[k]), key=lambda k: (-problem.heads[k], kind(k)))

    def holds(self, k: int) -> int:
        """The tight spaces, as bits, in which a step leaves a result."""
        problem = self.problem
        kept = (b for b in problem.steps[k].uses if self.tight[b] and problem.users[b][-1] != k)
        return sum({1 << problem.buffers[b].space for b in kept})


class _Ordering:
    def __init__(self, skeleton: Skeleton, eager: Eager | None) -> None:
        self.skeleton, self.problem, self.eager = skeleton, skeleton.problem, eager
        self.order: list[int] = []
        self.done = [False] * len(self.problem.steps)
        self.waiting = {k: len(before) for k, before in skeleton.before.items()}
        self.left = [len(users) for users in self.problem.users]
        self.live: list[dict[int, None]] = [{} for _ in self.problem.spaces]
        self.used = [0] * len(self.problem.spaces)
        self.ready: list[int] = []

    def new(self, k: int) -> list[int]:
        return [b for b in self.skeleton.touches[k] if self.left[b] == len(self.problem.users[b])]

    def crowded(self, k: int) -> int | None:
        """The tight space that has no room for an anchor and its feeders."""
        wanted: dict[int, list[int]] = {}
        for b in self.new(k):
            if self.skeleton.tight[b]:
                wanted.setdefault(self.problem.buffers[b].space, []).append(self.problem.buffers[b].size)
        for s, sizes in wanted.items():
            space = self.problem.spaces[s]
            if self.used[s] + sum(sizes) > space.capacity or len(self.live[s]) + len(sizes) > space.slots:
                return s
        return None

    def score(self, k: int) -> float:
        """How much memory an anchor gives back."""
        total = 0.0
        for b in self.skeleton.touches[k]:
            buffer, users = self.problem.buffers[b], self.problem.users[b]
            space = self.problem.spaces[buffer.space]
            worth = weight(self.used[buffer.space] / max(1, space.capacity), space.tight)
            if self.left[b] < len(users):
                total += worth * credit(buffer.size, self.left[b]) if self.left[b] else 0
            elif users[-1] != k:
                total -= worth * cost(buffer.size, len(users) - 1)
        return total

    def run(self, k: int) -> None:
        buffers, skeleton = self.problem.buffers, self.skeleton
        for step in (*skeleton.feeders[k], k):
            if self.done[step]:
                continue
            self.done[step] = True
            self.order.append(step)
            for b in self.problem.steps[step].uses:
                live = self.live[space := buffers[b].space]
                if b not in live:
                    live[b] = None
                    self.used[space] += buffers[b].size
                self.left[b] -= 1
                if not self.left[b]:
                    del live[b]
                    self.used[space] -= buffers[b].size
        writes = self.problem.steps[k].writes
        for other in reversed(skeleton.after[k]) if self.eager else ():
            self.waiting[other] -= 1
            if not self.waiting[other] and any(b in writes for b in skeleton.touches[other]):
                self.ready.append(other)

    def follow(self) -> None:
        """Run what the results so far have made ready, as eagerly as asked."""
        while self.ready:
            latest = [k for k in self.ready[-_CHOICES:] if not self.done[k] and self.crowded(k) is None]
            del self.ready[-_CHOICES:]
            if self.eager is Eager.STORES:
                latest = [k for k in latest if not self.new(k)]
            if not latest:
                continue
            best = max(reversed(latest), key=self.score) if len(latest) > 1 else latest[0]
            if self.eager is not Eager.RELEASING or not self.new(best) or self.score(best) >= 0:
                self.ready += (k for k in latest if k != best)
                self.run(best)


def ordered(
    skeleton: Skeleton, goals: Iterable[int], eager: Eager | None = None, descent: Descent = Descent.DEEPEST
) -> list[int]:
    """Run the goals in turn, each after what it still needs.

    If a tight memory has no room, the users of what it holds are pulled forward.
    """
    state = _Ordering(skeleton, eager)
    problem, done = skeleton.problem, state.done
    relieved: set[int] = set()  # buffers whose users have been pulled forward
    for goal in goals:
        stack = [goal]
        while stack:
            if done[k := stack[-1]]:
                stack.pop()
            elif before := [other for other in skeleton.before[k] if not done[other]]:
                stack += reversed(_descend(skeleton, k, before, descent) if len(before) > 1 else before)
            else:
                space = state.crowded(k)
                held = () if space is None else state.live[space]
                holder = next((b for b in held if b not in relieved and b not in skeleton.touches[k]), None)
                if holder is None:
                    state.run(k)
                    state.follow()
                else:
                    relieved.add(holder)
                    stack += (user for user in reversed(problem.users[holder]) if not skeleton.is_feeder[user])
    return state.order


def _descend(skeleton: Skeleton, reader: int, before: list[int], descent: Descent) -> list[int]:
    if descent is Descent.DEEPEST:
        return before
    if descent is Descent.LIGHTEST:
        steps, buffers, read = skeleton.problem.steps, skeleton.problem.buffers, set(skeleton.touches[reader])
        return sorted(before, key=lambda k: sum(buffers[b].size for b in steps[k].uses if b in read))
    held = 0
    for k in before:
        held |= skeleton.holds(k)
    return sorted(before, key=lambda k: bool(skeleton.holds(k)) or not skeleton.needs[k] & held)
