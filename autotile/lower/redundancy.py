"""Drops the flags that the others make redundant.

A dataflow analysis follows what each pipe may not yet know to be finished, over every number of iterations that a loop
can have. It tries many sets of flags at once: each fact has one bit for each trial.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from autotile.ir.affine import Affine
from autotile.ir.tile_program import For, If, Instruction, Pipe
from autotile.lower.accesses import trips_of
from autotile.lower.flags import Flag, Task, on_side, pipe_on

Unfinished = dict[object, int]  # for each pipe and each flag that is set, the facts that it does not vouch for
# Where the analysis is: the vector core whose turn it is with its loop, the counters' values, and the iterations.
Context = tuple[int, Task | None, tuple[tuple[int | None, int], ...], tuple[object, ...]]

_SHORT = 2  # a loop with a constant number of turns up to this is followed exactly


def necessary(root: Task, flags: Sequence[Flag], sides: int) -> list[Flag]:
    """Return flags that order all that these do, and of which none can be left out."""
    flags = list(flags)
    while spare := [flags[n] for n in _Trials(root, flags, sides, [[flag] for flag in flags]).passed()]:
        # Those that wait for an earlier iteration, and for the only copy, hold the pipes back most.
        spare.sort(key=lambda flag: (not flag.primed, flag.copies if flag.primed else -flag.copies, flag.depth))
        trials = [spare[: n + 1] for n in range(len(spare))]
        dropped = set(trials[_Trials(root, flags, sides, trials).passed()[-1] if spare[1:] else 0])
        flags = [flag for flag in flags if flag not in dropped]
    return flags


class _Trials:
    def __init__(self, root: Task, flags: Sequence[Flag], sides: int, trials: Sequence[Collection[Flag]]) -> None:
        """Each trial leaves out some of the flags."""
        self.count, self.every = len(trials), (1 << len(trials)) - 1
        self.without: dict[Flag, int] = defaultdict(int)
        for number, trial in enumerate(trials):
            for flag in trial:
                self.without[flag] |= 1 << number
        self.waits: dict[Task | None, list[Flag]] = defaultdict(list)
        self.signals: dict[Task | None, list[Flag]] = defaultdict(list)
        for flag in flags:
            self.waits[flag.before].append(flag)
            self.signals[flag.after].append(flag)
        self.facts: dict[object, dict[tuple[Any, ...], int]] = defaultdict(dict)  # by place, each use's lowest bit
        self.lowest = 0  # the lowest bits of all facts
        self.met: dict[tuple[object, tuple[Any, ...]], int] = defaultdict(int)  # what was unfinished at each use
        self.heads: dict[object, Unfinished] = {}
        self.steps: dict[object, list[tuple[Any, ...]]] = {}
        state: Unfinished = {access.pipe: 0 for access in root.accesses}
        for flag in (flag for flag in flags if flag.primed):
            state |= {self._event(flag, side, copy): 0 for side in range(sides) for copy in range(flag.copies)}
        if flags:
            self._run(root.tasks, (0, None, (), ()), state)

    def passed(self) -> list[int]:
        """Return the trials in which no use of a place meets an unfinished one that conflicts with it."""
        failed = 0
        for (place, (_, writes, piece)), unfinished in self.met.items():
            for (_, wrote, other), bit in self.facts[place].items():
                side_by_side = piece and other and piece[0] is other[0] and piece != other
                if (writes or wrote) and not side_by_side:
                    failed |= unfinished >> bit
        return [number for number in range(self.count) if not failed >> number & 1]

    def _fact(self, place: object, use: tuple[Any, ...]) -> int:
        if use not in self.facts[place]:
            self.facts[place][use] = self.lowest.bit_length() - 1 + self.count if self.lowest else 0
            self.lowest |= 1 << self.facts[place][use]
        return self.facts[place][use]

    def _event(self, flag: Flag, side: int, copy: int) -> object:
        return flag.after and flag, pipe_on(flag.source, side), pipe_on(flag.to, side), copy

    def _run(self, tasks: Iterable[Task], context: Context, state: Unfinished) -> Unfinished:
        side, loop, counters, path = context
        values, state = {counter: turn for counter, turn in counters if counter is not None}, dict(state)

        def copy(turn: Affine, copies: int) -> int:
            return int(turn.evaluate(values)) % copies if copies > 1 else 0

        def signal(flag: Flag) -> None:
            event, source = self._event(flag, side, copy(flag.turns[0], flag.copies)), pipe_on(flag.source, side)
            state[event] = state[source]
            self.met[event, (source, False, None)] |= state[source] & (self.every ^ self.without[flag]) * self.lowest

        def start(pipe: Pipe, facts: int) -> None:
            for holder in state:
                if holder != pipe:
                    state[holder] |= facts

        for task in tasks:
            for flag in (flag for flag in self.waits[task] if flag.in_prologue in (None, path[-1:] == ("prologue",))):
                if not flag.after:
                    signal(flag)
                event, to = self._event(flag, side, copy(flag.turns[1], flag.copies)), pipe_on(flag.to, side)
                state[to] &= state.pop(event) | self.without[flag] * self.lowest
                # Clearing the flag is a write that its next signal must follow.
                start(to, (self.every ^ self.without[flag]) << self._fact(event, (to, True, None)))
            if isinstance(task.node, Instruction) and task.accesses:
                pipe, facts = pipe_on(task.node.pipe, side), 0
                for access in task.accesses:
                    place = access.place, on_side(access.vector_core, side), copy(access.turn, access.copies)
                    use = pipe, access.writes, (loop, side) if loop and pipe.vector_core else None
                    self.met[place, use] |= state[pipe]
                    facts |= self.every << self._fact(place, use)
                start(pipe, facts)
            elif task.accesses:
                state = dict(self._repeat(task, context, state))
            for flag in self.signals[task]:
                signal(flag)
        return state

    def _repeat(self, task: Task, context: Context, entry: Unfinished) -> Unfinished:
        """Return the state after a loop or a condition, whichever copy its first iteration starts on."""
        assert isinstance(task.node, For | If)
        constant = trips_of(task.node) if isinstance(task.node, For) else None
        trips = 1 if isinstance(task.node, If) else constant if constant and constant <= _SHORT * task.sides else None
        early, rest = ([inner for inner in task.tasks if inner.ahead == ahead] for ahead in (True, False))

        def inside(n: int, turn: int, phase: str) -> Context:
            side, loop = (n % task.sides, task) if task.sides > 1 else context[:2]
            return side, loop, (*context[2], (task.counter, turn)), (*context[3], n, phase)

        gate = [task.gate] if task.gate else []
        primed = (self._run(early, inside(0, turn, "prologue"), entry) for turn in range(task.period))
        todo = [(0, turn, self._run(gate, context, state)) for turn, state in enumerate(primed)]
        while todo:
            n, turn, state = todo.pop()
            if not self._join((task, context, n, turn), state):
                continue
            state = self.heads[task, context, n, turn]
            turn = (turn + (n % task.sides == 0)) % task.period
            if task.apart:
                places = ((name, None, 0) for name in task.apart)
                done = sum(self.every << bit for place in places for bit in self.facts[place].values())
                state = {holder: facts & ~done for holder, facts in state.items()}
            if not trips or n + 1 == trips:
                self._join((task, context), last := self._run(rest, inside(n, turn, "last"), state))
            if not trips or n + 1 < trips:
                after = self._run(task.tasks, inside(n, turn, "steady"), state) if early or trips else last
                todo.append((n + 1 if trips else (n + 1) % task.sides, turn, after))
        if not constant:
            self._join((task, context), self._run(gate, context, entry))
        return self.heads[task, context]

    def _join(self, key: object, state: Unfinished) -> bool:
        """Add a way to reach a point, and return whether that changed what is known there."""
        known = self.heads.get(key)
        self.heads[key] = {holder: facts | known[holder] for holder, facts in state.items()} if known else state
        return self.heads[key] != known
