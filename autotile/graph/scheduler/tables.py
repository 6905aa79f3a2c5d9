"""A problem, and the state of a walk through it, as the record arrays that compiled code takes."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np

from autotile.graph.scheduler.problem import Copy, Exit, Happening, Problem

Table = Any  # a NumPy array, mostly of records
Function = TypeVar("Function", bound=Callable[..., Any])

# NumPy's integers, because Numba compiles a function anew for each plain constant that it is passed.
UNBORN, AWAY, DRAINED = cast(Table, np.arange(-3, 0))  # where a buffer is when it has no address
ZERO = cast(int, np.int64(0))
FREE, BARRED = -1, -2  # the owner of a segment that no buffer holds
ALLOCATE, EVICT, RUN = np.array(list(Happening))
NEVER = 1 << 62
RECENT = 32  # how many of a pipe's operations are remembered, so that a later one can start between them


@cache
def _edition() -> str:
    sources = (Path(__file__).with_name(f"{name}.py") for name in ("problem", "tables", "addresses", "walk"))
    return f"{zlib.crc32(b''.join(source.read_bytes() for source in sources)):08x}"


def compiled(function: Function, inline: bool = False) -> Function:
    """Compile a function with Numba. No compiled code allocates, so reference counting is turned off."""
    # Numba's cache watches only a function's own file, and would keep the old code of what it calls.
    function.__qualname__ += f"_{_edition()}"
    jit = partial(numba.njit, function, _nrt=False, forceinline=inline, error_model="numpy")
    try:
        return cast(Function, jit(cache=True))
    except RuntimeError:  # no folder can hold the cache
        return cast(Function, jit())


def inlined(function: Function) -> Function:
    """Compile and inline a hot function with few callers, for which passing the tables costs as much as the work."""
    return compiled(function, inline=True)


def _record(integers: str, reals: str = "") -> np.dtype[np.void]:
    return np.dtype([(name, "i8") for name in integers.split()] + [(name, "f8") for name in reals.split()])


# A feeder has `lead` cycles before it delays the pipe that it `feeds`. `end` and `mark` are scratch.
STEP = _record("pipe cycles load_pipe load_cycles twins ends feeds lead edges last_edge uses last_use end mark")
# The search sets `aim`, where a buffer goes at this use, and `worth`, which scales the price of evicting it next.
USE = _record("buffer effect blocks following", "aim worth")
BUFFER = _record(
    "space size exit save_pipe save_cycles save_bytes load_pipe load_cycles load_bytes home small blockers beyond mark"
)
SPACE = _record("capacity top slots tight gate")
EVENT = _record("kind subject value start")

# The state of a walk. A buffer stays while it has `blockers`: uses to come that its image could not serve.
RESIDENT = _record("address dirty ready written touched next blockers", "worth")
SEGMENT = _record("start owner vacated")
ROOM = _record("segments used count evictions gate_time")  # a gate's time is in the row of its number
# In a fixed order `least` is 1, so that a step of no cycles cannot slip in ahead of one with the same start.
PIPE = _record("count floor end least", "weight")
BUSY = _record("start end")
# `regret` is traffic that counts for more the sooner its buffer is needed again. `looked` counts segments.
TALLY = _record("traffic makespan issued overflow peak live events looked stuck homeless", "area regret")


class Policy(NamedTuple):
    """What a walk weighs when it chooses an address, in cycles."""

    wait: float  # each cycle by which the address comes free too late
    age: float  # how recently the address came free: that time, divided by the time at which it is wanted
    spill_cycle: float
    spill_byte: float
    horizon: float  # a victim whose next use is this many steps away costs half
    flush: float  # a buffer in the middle of a hole
    fit: float  # the size of the hole, as a share of the memory
    small: float  # a small buffer's distance from the top, as a share of the memory
    large: float  # a large buffer's distance from the bottom, as a share of the memory


class Tables(NamedTuple):
    steps: Table
    edges: Table
    uses: Table
    buffers: Table
    spaces: Table
    fixed_order: bool
    forgetful: bool  # whether every spill saves again, as under the contest's rules


class State(NamedTuple):
    residents: Table
    segments: Table  # by space, in address order, and ended by one that is barred
    rooms: Table
    pipes: Table
    busy: Table
    tally: Table


def tables_of(problem: Problem, feeders: Sequence[bool]) -> Tables:
    steps, buffers = problem.steps, problem.buffers
    feeds, lead = [step.pipe for step in steps], [0] * len(steps)
    for k in reversed(range(len(steps))):
        if feeders[k]:
            fed = problem.successors[k][0]
            feeds[k], lead[k] = feeds[fed], lead[fed] + steps[k].cycles
    rows, uses = [], list[tuple[float, ...]]()
    edges: list[int] = []
    blockers = [0] * len(buffers)
    for k, step in enumerate(steps):
        load = step.instead or Copy()
        spans = len(edges), len(edges) + len(step.after), len(uses), len(uses) + len(step.uses)
        fed = feeds[k] if feeders[k] else -1
        roles = len(step.ops) > 1, not problem.successors[k], fed, lead[k]
        rows.append((step.pipe, step.cycles, load.pipe, load.cycles, *roles, *spans, 0, 0))
        edges += step.after
        for b, effect in step.uses.items():
            blocks = buffers[b].exit is Exit.DRAIN and step.instead is None
            blockers[b] += blocks
            uses.append((b, effect, blocks, 0, -1, 1))

    weight: list[Counter[int]] = [Counter() for _ in problem.spaces]
    for buffer in buffers:
        weight[buffer.space][buffer.size] += buffer.size
    usual = [max(sizes, key=lambda size: (sizes[size], size)) for sizes in weight]
    buffer_rows = [
        (b.space, b.size, b.exit, *b.save, *b.reload, -1, 2 * b.size < usual[b.space], count, 0, 0)
        for b, count in zip(buffers, blockers, strict=True)
    ]
    space_rows = [
        (s.capacity, s.free[-1].stop if s.free else 0, s.slots, s.tight, -1 if s.gate is None else s.gate)
        for s in problem.spaces
    ]
    arrays = np.array(rows, STEP), np.array(edges, np.int64), np.array(uses, USE), np.array(buffer_rows, BUFFER)
    return Tables(*arrays, np.array(space_rows, SPACE), problem.graph.fixed_order, problem.forgetful)


def initial_state(problem: Problem, tables: Tables) -> State:
    residents = np.zeros(len(problem.buffers), RESIDENT)
    residents["address"], residents["blockers"] = UNBORN, tables.buffers["blockers"]
    ranges = max((len(space.free) for space in problem.spaces), default=0)
    segments = np.zeros((len(problem.spaces), 3 * len(residents) + 4 * ranges + 2 * RECENT + 16), SEGMENT)
    rooms = np.zeros(len(problem.spaces) + 1, ROOM)
    for s, space in enumerate(problem.spaces):
        rows = [(edge, owner, 0) for r in space.free for edge, owner in ((r.start, FREE), (r.stop, BARRED))]
        segments[s, : len(rows)] = rows or segments[s, :0]
        rooms[s]["segments"] = len(rows)
    pipes = np.zeros(len(problem.pipes), PIPE)
    load = np.bincount(tables.steps["pipe"], tables.steps["cycles"], len(pipes)) + 1.0
    pipes["least"] = tables.fixed_order
    pipes["weight"] = load * load / sum((load * load).tolist())
    return State(residents, segments, rooms, pipes, np.zeros((len(pipes), 2 * RECENT), BUSY), np.zeros(1, TALLY))


def copy_of(state: State) -> State:
    return State(*(table.copy() for table in state))
