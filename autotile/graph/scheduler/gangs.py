"""Finds a graph's tiling: strands of work that read the same loaded data run together, in gangs.

A strand is held together by the buffers that it computes: one result tile of a product, or one row of attention.
A gang shares what it streams, and the next gang keeps as much as it can of what this one held. On a grid of result
tiles that gives bands, swept back and forth.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from heapq import nlargest
from itertools import accumulate, islice

from autotile.graph.scheduler.orders import Skeleton
from autotile.ir.graphs import Partition

_LOOK = 32  # how many users of a panel, or panels of a gang, a choice looks at


class Strands:
    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton
        problem = skeleton.problem
        joined = Partition[int]()
        first: dict[int, int] = {}
        for k in skeleton.anchors:
            for b in skeleton.touches[k]:
                if not skeleton.loaded[b]:
                    joined.join(k, first.setdefault(b, k))
        self.of = {k: joined.find(k) for k in skeleton.anchors}

        # Strands that wait for one another, through DDR or at a barrier, are in different phases.
        phases: dict[int, int] = {}
        self.phase: dict[int, int] = {}
        readers = defaultdict(set)
        for k, strand in self.of.items():
            phases[k] = max([phases[p] + (self.of[p] != strand) for p in skeleton.before[k]], default=0)
            self.phase[strand] = max(self.phase.get(strand, 0), phases[k])
            for b in filter(skeleton.loaded.__getitem__, skeleton.touches[k]):
                readers[b].add(strand)
        self.shared = {b for b, strands in readers.items() if len(strands) > 1}

        # A panel is all the loaded data that the same strands read.
        panels: Counter[frozenset[int]] = Counter()
        for b in sorted(self.shared):
            panels[frozenset(readers[b])] += problem.buffers[b].size
        self.sizes = list(panels.values())
        self.fans = [count for count, _ in Counter(map(len, panels)).most_common(2)]  # how many strands read a panel
        self.panels: dict[int, list[int]] = {strand: [] for strand in self.phase}
        for panel, strands in enumerate(panels):
            for strand in strands:
                self.panels[strand].append(panel)

    def gangs(self, size: int) -> list[list[int]]:
        by_phase = defaultdict(list)
        for strand, phase in self.phase.items():
            by_phase[phase].append(strand)
        return [gang for phase in sorted(by_phase) for gang in self._gangs(by_phase[phase], size)]

    def _gangs(self, strands: Sequence[int], size: int) -> Iterable[list[int]]:
        left = dict.fromkeys(reversed(strands))
        users: dict[int, dict[int, None]] = defaultdict(dict)
        for strand in strands:
            for panel in self.panels[strand]:
                users[panel][strand] = None
        held: dict[int, int] = {}
        seen: Counter[int] = Counter()  # how many strands were done when each panel was last read

        def rank(strand: int, taken: dict[int, int]) -> tuple[int, int, int, int]:
            """Prefer least to load, then most shared with the gang, most future use, and panels read most recently."""
            new = common = use = recent = 0
            for panel in self.panels[strand]:
                if panel in taken:
                    common += self.sizes[panel] * taken[panel]
                elif panel not in held:
                    new, use = new + self.sizes[panel], use + self.sizes[panel] * len(users[panel])
                    recent += seen[panel]
            return new, -common, -use, -recent

        def grown(strand: int | None) -> tuple[float, list[int], dict[int, int]]:
            gang: list[int] = []
            taken: dict[int, int] = {}
            while strand is not None:
                gang.append(strand)
                taken |= {panel: taken.get(panel, 0) + 1 for panel in self.panels[strand]}
                if len(gang) == size:
                    break
                sought = {*nlargest(4, taken, key=taken.__getitem__), *self.panels[strand][:_LOOK]}
                near = {s: 0 for p in sorted(sought) for s in islice(users[p], _LOOK + len(gang)) if s not in gang}
                others = near or [s for s in islice(reversed(left), size) if s not in gang]
                strand = min(others, key=lambda s: rank(s, taken), default=None)
            return sum(self.sizes[panel] for panel in taken if panel not in held) / len(gang), gang, taken

        while left:
            seeds = [min(islice(users[p], _LOOK), key=lambda s: rank(s, {})) for p in islice(held, _LOOK) if users[p]]
            options = map(grown, list(dict.fromkeys(seeds))[:8] or [next(reversed(left))])
            _, gang, held = min(options, key=lambda option: option[0])
            for strand in gang:
                del left[strand]
                for panel in self.panels[strand]:
                    del users[panel][strand]
                    seen[panel] = len(strands) - len(left)
            yield gang

    def sequences(self, order: Iterable[int]) -> dict[int, list[int]]:
        """Each strand's anchors, in the given order."""
        sequences = defaultdict(list)
        for k in order:
            if k in self.of:
                sequences[self.of[k]].append(k)
        return sequences

    def turns(self, sequence: Sequence[int], share: float) -> list[float]:
        """For each anchor, how far along the strand its turn begins.

        A turn begins at a read of shared data, but only at the `share` of them at which the strand holds least.
        """
        skeleton, buffers = self.skeleton, self.skeleton.problem.buffers
        spans: dict[int, list[int]] = {}
        for at, k in enumerate(sequence):
            for b in skeleton.touches[k]:
                if not skeleton.loaded[b]:
                    spans.setdefault(b, [at, at])[1] = at
        change = [0] * (len(sequence) + 1)
        for b, (first, last) in spans.items():
            change[first + 1] += buffers[b].size
            change[last + 1] -= buffers[b].size
        held = list(accumulate(change))
        cuts = [at for at, k in enumerate(sequence) if not self.shared.isdisjoint(skeleton.touches[k])]
        cuts = cuts or list(range(len(sequence)))
        most = sorted(held[at] for at in cuts)[int(share * (len(cuts) - 1))]
        starts = {at for at in cuts if held[at] <= most}
        return list(accumulate((at / len(sequence) if at in starts else 0 for at in range(len(sequence))), max))

    def woven(self, order: Iterable[int], gangs: Iterable[Sequence[int]], width: int, share: float) -> list[int]:
        """The anchors gang by gang, with `width` strands at a time taking turns."""
        sequences, anchors = self.sequences(order), []
        for gang in gangs:
            for first in range(0, len(gang), width):
                group = [sequences[strand] for strand in gang[first : first + width]]
                if len(group) == 1:
                    anchors += group[0]
                    continue
                turns = (turn for sequence in group for turn in zip(self.turns(sequence, share), sequence, strict=True))
                anchors += (k for _, k in sorted(turns, key=lambda turn: turn[0]))
        return anchors
