"""The allocator's exact half: depth-first search over a skyline, restarted in other orders when it is stuck.

At the lowest level that is open it takes the section with the fewest ways forward, and a block that covers it.
Either the block goes there or it does not, so a run that ends within its allowance has covered every case.
"""

from __future__ import annotations

import random
from collections.abc import Generator, Sequence
from hashlib import blake2b
from itertools import count

import numpy as np

from autotile.alloc.blocks import Budget, Group
from autotile.alloc.skyline import FAR, Ints, Skyline

_MAX_TENANCIES = 4_000_000  # (block, section) pairs, each of which the skyline stores
_MAX_REMEMBERED = 2_000_000  # offsets of solved parts
_DEAD_ENDS = 30  # in the shortest run
# What each adds to a block's priority, beside its rank in the order, which is in [0, 1).
_FIT, _BLAME, _RARE, _NOISE = 0.3, 0.3, 1.0, 0.2

_Part = tuple[int, int]  # the unplaced blocks in a half-open range of block numbers
_Proof = Generator[_Part, bool | None, bool]  # it yields each part that must be solved, and is told whether it was


def search(group: Group, free: Sequence[range], budget: Budget) -> list[int] | None:
    if not group.loads:  # a block that occupies nothing, and first fit has tried every offset
        budget.refuted = True
        return None
    blocks, tenancies = len(group.blocks), sum(p.end - p.start for shape in group.shapes for p in shape)
    # Placing every block once must be affordable. Parts shrink as they go, so an eighth is a hopeful guess.
    if tenancies > _MAX_TENANCIES or blocks * (1 + _extra_steps(tenancies, blocks) // 8) > budget.left:
        return None
    return _Search(Skyline(group, free), budget).run()


def _extra_steps(tenancies: int, blocks: int) -> int:
    """Return the extra steps that a choice in a large part costs, so that a step takes about as long at any size."""
    return (tenancies + 40 * blocks) // 60_000


def _luby(run: int) -> int:
    """Return the Luby restart sequence 1, 1, 2, 1, 1, 2, 4, ..., with `run` counted from 1."""
    while run & (run + 1):
        run -= (1 << (run.bit_length() - 1)) - 1
    return (run + 1) // 2


class _Search:
    def __init__(self, skyline: Skyline, budget: Budget) -> None:
        self.sky, self.budget = skyline, budget
        self.blame = np.zeros(len(skyline.load))  # how often each section has overflowed of late
        self.priority = np.zeros(len(skyline.size))
        self.dead_ends = 0
        self.refuted: set[bytes] = set()
        self.solved: dict[bytes, Ints] = {}
        self.remembered = 0

    def run(self) -> list[int] | None:
        sky, draws = self.sky, random.Random(0)
        blocks = len(sky.size)
        size, span = sky.size.astype(float), sky.end - sky.start
        load = np.array([sky.load[start:end].max() for start, end in zip(sky.start, sky.end, strict=True)])
        orders = [(size * span, load), (size, span), (span, size)]  # the last key leads
        ranks = [np.argsort(np.lexsort(keys)) / blocks for keys in orders]
        aligns, classes = np.unique(sky.align, return_inverse=True)
        rarity = classes / max(len(aligns) - 1, 1)  # the coarser its alignment, the fewer chances a block gets
        history = np.zeros_like(self.blame)
        for lap in count(1):
            for rank in ranks:
                sums = np.concatenate([[0], history.cumsum()])
                blame = sums[sky.end] - sums[sky.start]
                self.priority = rank + _BLAME * blame / max(blame.max(), 1)
                if lap % 2 == 0:  # it helps about as often as it hurts
                    self.priority += _RARE * rarity
                if lap > 1:
                    self.priority += _NOISE * np.array([draws.random() for _ in range(blocks)])
                before = self.blame.copy()
                if (fits := self._attempt(max(_DEAD_ENDS, blocks // 10) * _luby(lap))) is not None:
                    self.budget.refuted = not fits
                    return [int(offset) for offset in sky.offset] if fits else None
                if self.budget.left <= 0:
                    return None
                sky.undo(0)
                history = (history + self.blame - before) * 0.9
                self.blame *= 0.5
        raise AssertionError("the laps have no end")

    def _attempt(self, allowance: int) -> bool | None:
        """Return whether the blocks fit, or None on giving up. The stack is explicit: it grows by a frame per block."""
        self.dead_ends = 0
        stack, answer = [self._solve((0, len(self.sky.size)))], None
        while stack:
            try:
                part = stack[-1].send(answer)
            except StopIteration as done:
                stack.pop()
                answer = done.value
            else:
                if self.dead_ends > allowance or self.budget.left <= 0:
                    return None
                stack.append(self._solve(part))
                answer = None
        return answer

    def _members(self, part: _Part) -> Ints:
        return (self.sky.least[part[0] : part[1]] < FAR).nonzero()[0] + part[0]

    def _solve(self, part: _Part) -> _Proof:
        """Place a part's blocks. If that cannot be done, the caller undoes what was tried."""
        sky = self.sky
        parts, key = self._survey(part)
        if key is None:
            return (yield from self._solve_each(parts))
        if key in self.refuted:
            return False
        while (choice := self._choose(part)) is not None:
            block, forced = choice
            mark = len(sky.trail)
            sky.put(block)
            if (yield part):
                return True
            if forced:
                break
            sky.undo(mark)
            sky.rule_out(block, self._members(part))
        if not sky.has_hooks:
            self.refuted.add(key)
        return False

    def _solve_each(self, parts: list[_Part]) -> _Proof:
        """Parts that share no section are solved one by one, and a failure never reopens an earlier one."""
        sky = self.sky
        for part in parts:
            if (key := self._key(self._members(part))) in self.solved:
                sky.fix(self._members(part), self.solved[key][self._members(part) - part[0]])
                continue
            if not (yield part):
                return False
            if not sky.has_hooks and self.remembered < _MAX_REMEMBERED:
                self.solved[key] = sky.offset[part[0] : part[1]].copy()
                self.remembered += part[1] - part[0]
        return True

    def _survey(self, part: _Part) -> tuple[list[_Part], bytes | None]:
        """Return a part's independent pieces, most blamed first, and the key of its state if there is only one."""
        sky, members = self.sky, self._members(part)
        if not len(members):
            return [], None
        starts, reach = sky.start[members], np.maximum.accumulate(sky.end[members])
        cuts = ((starts[1:] >= reach[:-1]).nonzero()[0] + 1).tolist()
        if not cuts:
            return [part], self._key(members)
        runs = [(first, last - 1) for first, last in zip([0, *cuts], [*cuts, len(members)], strict=True)]
        runs.sort(key=lambda run: -self.blame[starts[run[0]] : reach[run[1]]].max())
        return [(int(members[first]), int(members[last]) + 1) for first, last in runs], None

    def _key(self, members: Ints) -> bytes:
        """Return a hash of all that the rest of the search depends on, unless placed blocks have hooks."""
        state = members.tobytes() + self.sky.base[members].tobytes() + self.sky.least[members].tobytes()
        return blake2b(state, digest_size=16).digest()

    def _choose(self, part: _Part) -> tuple[int, bool] | None:
        """Return the block to place next and whether that choice is forced, or None at a dead end."""
        sky, members = self.sky, self._members(part)
        start, end = int(sky.start[members[0]]), int(sky.end[members].max())
        chores, sky.chores = divmod(sky.chores, 12)
        tenancies = int(sky.first_tenant[end] - sky.first_tenant[start])
        self.budget.spent += 1 + chores + _extra_steps(tenancies, part[1] - part[0])
        if (lowest := sky.lowest(members)) is None:
            self.dead_ends += 1
            return None
        floors, slack = sky.floors(start, end)
        if slack[worst := int(slack.argmin())] < 0:
            self.blame[start + worst] += 1
            self.dead_ends += 1
            return None

        starts, ends, width = sky.start[lowest] - start, sky.end[lowest] - start, end - start
        # A block that spans the whole part can be moved to the bottom of any placement.
        certain = (ends - starts == width) & sky.solid[lowest] if sky.can_swap else sky.pinned[lowest]
        if certain[first := int(certain.argmax())]:
            return int(lowest[first]), True
        if len(lowest) == 1:
            return int(lowest[0]), False

        ways = (np.bincount(starts, minlength=width + 1) - np.bincount(ends, minlength=width + 1))[:-1].cumsum()
        freedom = (ways + 2 * (slack > 0) + slack * (64 / sky.top)) / (1 + self.blame[start:end])
        section = np.where(ways > 0, freedom, np.inf).argmin()
        covers = (starts <= section) & (ends > section)
        lowest, level = lowest[covers], sky.base[lowest[0]]
        # A block fits well if it reaches the walls of its valley, and better if its top is flush with them.
        walls = np.concatenate([[-1], floors, [-1]])[[starts[covers], ends[covers] + 1]]
        fit = (walls != level).sum(0) + (walls == level + sky.size[lowest]).sum(0)
        return int(lowest[(self.priority[lowest] + _FIT * fit).argmax()]), False
