"""Ways to damage a program's signals and waits, and a run of its pipes that shares nothing with the checker."""

import itertools
import random
from collections import defaultdict, deque

from msgspec import structs

from autotile.check.hazards import SyncRules
from autotile.ir.expr import loads
from autotile.ir.spread import costed_bounds
from autotile.ir.tile_program import Band, Elementwise, For, If, Instruction, Signal, Wait, nodes
from autotile.ir.trace import band_runs, follow, start_values


def faults(program, target):
    rules = SyncRules(program, target)
    return [*rules.deadlocks(), *rules.hazards()]


def edited(program, change):
    """Return the program with each node replaced by the nodes that `change` gives for it."""

    def body(parent):
        changed = (new for node in parent.body for new in change(node))
        return tuple(rebuilt(node) if isinstance(node, For | If | Band) else node for node in changed)

    def rebuilt(parent):
        return structs.replace(parent, body=body(parent))

    return rebuilt(program)


def _flags(node):
    """Return all that a signal or a wait can name."""
    parts = node.source.vector_core, node.to.vector_core, node.event
    variables = sorted({k for part in parts if part for k in part.iterators})
    points = (
        dict(zip(variables, values, strict=True)) for values in itertools.product(range(12), repeat=len(variables))
    )
    return {(node.source.name, node.to.name, *(part and part.evaluate(point) for part in parts)) for point in points}


def without_a_wait(program):
    """Yield a band without one wait: alone, with one signal of its flag, and with all that name that flag."""
    for band in program.bands:
        found = [(node, _flags(node)) for node, _ in nodes(band.body) if isinstance(node, Signal | Wait)]
        removals = set()
        for wait, flags in ((node, flags) for node, flags in found if isinstance(node, Wait)):
            related = [node for node, others in found if flags & others]
            removals |= {(id(wait),), tuple(map(id, related))}
            removals |= {(id(wait), id(node)) for node in related if isinstance(node, Signal)}
        for gone in sorted(removals):
            alone = structs.replace(program, body=(band,))
            yield edited(alone, lambda node, gone=gone: [] if id(node) in gone else [node])


def _queues(band, values, bounds):
    """Return what each pipe is given. An instruction is its number, and the bytes that it reads and writes."""
    queues = defaultdict(deque)

    def at(value):
        return value and value.evaluate(values)

    for number, node in enumerate(follow(band.body, values, bounds)):
        if isinstance(node, Instruction):
            read = set()
            if isinstance(node, Elementwise):
                parts = filter(None, (node.value, node.guard, *node.write.subscripts))
                read = {load.tensor for part in parts for load in loads(part)} - {node.write.tensor}
            spans = []
            for view in (view for view in node.views if view.buffer in band.buffers):
                buffer = band.buffers[view.buffer]
                start = buffer.offset + at(view.turn) % buffer.copies * buffer.bytes
                piece = node.step if node.pipe.vector_core and not view.vector_core else None
                memory = buffer.memory, at(view.vector_core)
                spans.append((memory, start, start + buffer.bytes, view.buffer not in read, piece))
            queues[node.pipe.name, at(node.pipe.vector_core)].append((number, spans))
        else:
            ends = [(pipe.name, at(pipe.vector_core)) for pipe in (node.source, node.to)]
            queues[ends[isinstance(node, Wait)]].append((type(node), (*ends, at(node.event))))
    return queues


def _race(queues, pick):
    """Run the pipes, favouring some at random. Return what went wrong, if anything did."""
    flags, done = set(), defaultdict(dict)
    speed = {pipe: pick.choice([1, 30, 1000]) for pipe in queues}
    while ready := [p for p, queue in queues.items() if queue and (queue[0][0] is not Wait or queue[0][1] in flags)]:
        kind, what = queues[pick.choices(ready, [speed[pipe] for pipe in ready])[0]].popleft()
        if kind is Signal and what in flags:
            return f"{what} is set twice"
        if kind in (Signal, Wait):
            flags ^= {what}
            continue
        for memory, start, stop, writes, piece in what:
            for (low, high, wrote, other), number in done[memory].items():
                if (
                    number > kind
                    and low < stop
                    and start < high
                    and (writes or wrote)
                    and (not piece or piece != other)
                ):
                    return f"instruction {number} overtakes {kind}"
            done[memory][start, stop, writes, piece] = max(kind, done[memory].get((start, stop, writes, piece), 0))
    return "a wait hangs" if any(queues.values()) else "a flag is left set" if flags else None


def races(program, tries=4):
    """Yield what goes wrong when the first and last core of each band run their pipes in random legal orders."""
    pick, bounds = random.Random(0), costed_bounds(program.kernel)
    for band, outer in itertools.islice(band_runs(program), 8):
        for core in {0, band.cores - 1}:
            queues = _queues(band, start_values(band, outer, core), bounds)
            runs = (_race({pipe: deque(queue) for pipe, queue in queues.items()}, pick) for _ in range(tries))
            yield from filter(None, runs)
