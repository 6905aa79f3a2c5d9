"""Graphs and schedules in a few lines, so that the checker is tested without the scheduler."""

import re
from collections import Counter

from autotile.graph.machine import Machine
from autotile.graph.readers.source import load_graph
from autotile.graph.records import VIEWS
from autotile.graph.schedule import Issued, MemoryUse, PipeUse, Region, Schedule, Spill, Stay
from autotile.targets.reader import load_target

SPILL = 7  # cycles: the paths here are so fast that only their start counts


def graph_of(tensors, ops, changes=(), **keys):
    """Tensors are `name:MEMORY:RxC` or `name=buffer:RxC@R,C`, and others are 4x8 in DDR. An operation is a line of
    `name kind PIPE inputs > outputs`, and takes 10 cycles. `changes` are more keys, by name."""
    rows, listed, changes = {}, [], dict(changes)
    for name, mark, home, high, wide, at in re.findall(r"(\w+)([:=])(\w+):(\d+)x(\d+)@?([\d,]*)", tensors):
        rows[name] = {"name": name, "memory": home, "shape": [int(high), int(wide)], "dtype": "fp32"}
        if mark == "=":
            offset = [int(own) for own in at.split(",") if own]
            rows[name] |= {"memory": rows[home]["memory"], "alias_of": home, "offset": offset}
    for line in ops.strip().splitlines():
        (name, kind, pipe, *inputs), outputs = (side.split() for side in line.split(">"))
        timing = {"pipe": None} if kind in VIEWS else {"pipe": pipe, "cycles": 10}
        listed.append({"name": name, "kind": kind, "inputs": inputs, "outputs": outputs, **timing})
        for own in inputs + outputs:
            rows.setdefault(own, {"name": own, "memory": "DDR", "shape": [4, 8], "dtype": "fp32"})
    pipes = {"DDR->UB": "MTE2", "DDR->L1": "MTE2", "DDR->L0A": "MTE2", "UB->DDR": "MTE3", "L0C->DDR": "FIXP"}
    paths = {name: {"pipe": pipe, "rate": 2**30, "start": SPILL - 1} for name, pipe in pipes.items()}
    parts = {"tensors": rows.values(), "ops": listed}
    parts = {key: [row | changes.get(row["name"], {}) for row in own] for key, own in parts.items()}
    return load_graph({"target": "ascend950", "paths": paths, **parts, **keys})


def machine_of(graph, goal="cycles"):
    return Machine.of(graph, load_target(graph.target), goal)


def schedule_of(graph, order, stays, changes=(), fused=()):
    """The operations one after another. A stay is `buffer@offset:first-last`, with `/core` if that is not the usual.

    `changes` are the fields of Issued that differ, by name; `cycles` is its length. The totals are filled in.
    """
    machine, changes = machine_of(graph), dict(changes)
    tensors, known = {own.name: own for own in graph.tensors}, {op.name: op for op in graph.ops}
    found = re.findall(r"(\w+)@(-?\d+):(\w+)-(\w+)/?(\w*)", stays)
    usual = {"UB": machine.vector_cores[0], "DDR": None}
    cores = {own.name: usual.get(own.memory, machine.cube_core) for own in graph.tensors}
    cores |= {name: core for name, *_, core in found if core}

    ops, now = [], 0
    for name in order.split():
        op, fields = known.get(name), dict(changes.get(name, {}))
        owners = [cores[tensors[own].buffer] for own in op.inputs + op.outputs] if op else [cores[fields["buffer"]]]
        length = fields.pop("cycles", {None: (op and op.cycles) or 0, "deleted": 0}.get(fields.get("role"), SPILL))
        start = fields.pop("start", now)
        pipe = {"save": "MTE3", "reload": "MTE2", None: op and op.pipe}.get(fields.get("role"))
        core = next(filter(None, owners), usual["UB"])
        ops.append(Issued(**{"name": name, "core": core, "pipe": pipe, "start": start, "end": start + length} | fields))
        now = max(now, start + length)

    at = {own.name: k for k, own in enumerate(ops)}
    buffers = []
    for name, offset, first, last, _ in found:
        own, during = tensors[name], ops[at[first] : at[last] + 1]
        times = during[0].start, max(issued.end for issued in during)
        buffers.append(Stay(name, own.memory, cores[name], int(offset), own.bytes, *times, at[first], at[last]))
    return _summed(graph, machine, ops, buffers, list(fused))


def _summed(graph, machine, ops, buffers, fused):
    tensors, known = {own.name: own for own in graph.tensors}, {op.name: op for op in graph.ops}
    cycles = max((own.end for own in ops), default=0)
    busy, moved, uses, written = Counter(), Counter(), {}, {}
    for k, own in enumerate(ops):
        if own.pipe and own.name not in [pair.second for pair in fused]:
            busy[own.core, own.pipe] += own.end - own.start
        moved[own.buffer, own.role] += own.bytes
        op = known.get(own.name)
        for name in op.inputs + op.outputs if op and op.kind not in VIEWS else ():
            uses.setdefault(tensors[name].buffer, []).append(k)
            written.setdefault(name, k)
    loose = [name for name in uses if tensors[name].memory in ("UB", "L1")]
    live = [sum(tensors[name].bytes for name in loose if uses[name][0] <= k <= uses[name][-1]) for k in range(len(ops))]

    memories = []
    for core, name in sorted({(stay.core, stay.memory) for stay in buffers}):
        stays, size = [own for own in buffers if (own.core, own.memory) == (core, name)], machine.memory[name].bytes
        peak = max(sum(own.bytes for own in stays if own.alloc <= stay.alloc < own.erase) for stay in stays)
        area = sum(own.bytes * (own.erase - own.alloc) for own in stays)
        memories.append(MemoryUse(core, name, size, peak, peak / size, area / size / cycles))

    regions, spills = [], []
    for own in graph.tensors:
        if stays := [stay for stay in buffers if stay.name == own.buffer]:
            home = next((stay for stay in stays if stay.first <= written.get(own.name, -1) <= stay.last), stays[0])
            within = 4 * (own.offset[0] * tensors[own.buffer].shape[1] + own.offset[1]) if own.offset else 0
            regions.append(Region(own.name, own.buffer, within, home.offset + within))
            if any(traffic := (moved[own.name, "save"], moved[own.name, "reload"])):
                spills.append(Spill(own.name, own.memory, home.core, own.bytes, 0, 0, *traffic))
    saves = [own for own in ops if own.role == "save" and own.workspace is not None]
    ends = [own.workspace + (own.bytes if own.dtype else tensors[own.buffer].bytes) for own in saves]
    return Schedule(
        graph=graph.name, target=machine.target.name, goal="cycles", status="feasible" if cycles else "optimal",
        cycles=cycles, spill_bytes=sum(moved.values()), peak_bytes=max(live, default=0), lower_bound=0,
        spill_write_bytes=sum(own.bytes for own in ops if own.role == "save"),
        workspace_bytes=max(ends, default=0),
        pipes=[PipeUse(*row, own, own / cycles) for row, own in busy.items()],
        memories=memories, fused=fused, spills=spills, ops=ops, buffers=buffers, tensors=regions,
    )  # fmt: skip
