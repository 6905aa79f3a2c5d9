"""A schedule as the contest's three files: the order of the nodes, first addresses, and spills."""

from __future__ import annotations

from autotile.errors import InputError
from autotile.graph.records import ContestGraph, Graph
from autotile.graph.schedule import Schedule


def require_contest(graph: Graph) -> ContestGraph:
    if not isinstance(graph, ContestGraph):
        cause = "--format contest lists node ids, so it needs a graph of Nodes and Edges"
        raise InputError(f"{cause}; {graph.name!r} has tensors and ops")
    return graph


def contest_files(graph: Graph, schedule: Schedule) -> dict[str, str]:
    """The text of each file, by its name."""
    graph = require_contest(graph)
    used = {op.name: tuple(dict.fromkeys(op.inputs + op.outputs)) for op in graph.ops}
    last = {buffer: issued.name for issued in schedule.ops for buffer in used.get(issued.name, ())}
    addresses: dict[str, list[int]] = {buffer: [] for buffer in graph.nodes}
    for stay in sorted(schedule.buffers, key=lambda stay: stay.first):
        addresses[stay.name].append(stay.offset)
    next_id = 1 + max([-1, *map(int, used), *map(max, graph.nodes.values())])

    order: list[int] = []
    spills: list[str] = []
    stays: dict[str, int] = {}  # how many each buffer has begun
    returns: dict[str, int] = {}  # the SPILL_IN of each buffer that is out
    for issued in schedule.ops:
        if issued.role == "save" and issued.buffer is not None:
            order.append(next_id)
            returns[issued.buffer] = next_id + 1
            next_id += 2
            spills.append(f"{issued.buffer}:{addresses[issued.buffer][stays[issued.buffer]]}")
            stays[issued.buffer] += 1
        elif issued.role == "reload" and issued.buffer is not None:
            order.append(returns.pop(issued.buffer))
        else:
            # An ALLOC or FREE with edges of its own is an operation, and must not be listed twice.
            node, buffers = int(issued.name), used[issued.name]
            fresh = [buffer for buffer in buffers if buffer not in stays]
            stays.update(dict.fromkeys(fresh, 1))
            allocs = [graph.nodes[buffer][0] for buffer in fresh]
            frees = [graph.nodes[buffer][1] for buffer in buffers if last[buffer] == issued.name]
            order += dict.fromkeys([*allocs, node, *frees])

    lines = {
        "schedule": list(map(str, order)),
        "memory": [f"{buffer}:{offsets[0]}" for buffer, offsets in addresses.items()],
        "spill": spills,
    }
    stem = graph.name.replace("/", "_").replace("\\", "_").replace("\0", "_")  # the files stay in their folder
    return {f"{stem}_{part}.txt": "".join(f"{line}\n" for line in rows) for part, rows in lines.items()}
