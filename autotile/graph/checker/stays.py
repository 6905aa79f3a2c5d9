"""Buffers lie inside their memories, and never on top of each other."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, pairwise

from autotile.graph.checker.index import Index, Occupants
from autotile.graph.records import VIEWS
from autotile.graph.schedule import Stay


def check_stays(index: Index) -> Iterator[str]:
    machine, count = index.machine, len(index.schedule.ops)
    for name, stays in index.stays.items():
        if name not in index.size:
            yield f"stay: {name} is no buffer on chip"
            continue
        memory, size = index.tensor[name].memory, index.size[name]
        if memory not in machine.memory:
            yield f"stay: {name} is in {memory}, which the machine lacks"
        cores = machine.vector_cores if memory == machine.vector_memory else (machine.cube_core,)
        for stay in stays:
            if (stay.memory, stay.bytes) != (memory, size):
                yield f"stay: {name} is given {stay.bytes} bytes of {stay.memory}, not {size} of {memory}"
            if stay.core not in cores:
                yield f"core: {name} is on {stay.core}, which has no {memory}"
            elif stay.core != stays[0].core:
                yield f"core: {name} moves from {stays[0].core} to {stay.core}"
            if not (0 <= stay.alloc <= stay.erase and 0 <= stay.first <= stay.last < count):
                yield f"stay: {name} has cycles {stay.alloc} to {stay.erase}, operations {stay.first} to {stay.last}"
        for earlier, later in pairwise(stays):
            if earlier.last >= later.first:
                yield f"stay: {name} is in two places at operation {later.first}"


def by_memory(index: Index) -> dict[tuple[str, str], list[Stay]]:
    """The stays in each core's memories, in the order that they begin."""
    groups: dict[tuple[str, str], list[Stay]] = {}
    for stay in sorted(index.schedule.buffers, key=lambda stay: stay.first):
        groups.setdefault((stay.core, stay.memory), []).append(stay)
    return groups


def most_resident(stays: list[Stay], weigh: bool) -> int:
    """Return the peak residency: in bytes with `weigh`, else in buffers. Positions order events within a cycle."""
    events = [(stay.alloc, stay.first, 0, stay.bytes if weigh else 1) for stay in stays]
    events += [(stay.erase, stay.last, 1, -stay.bytes if weigh else -1) for stay in stays]
    return max(accumulate((change for *_, change in sorted(events)), initial=0))


def check_addresses(index: Index) -> Iterator[str]:
    machine = index.machine
    for (core, name), stays in by_memory(index).items():
        memory = machine.memory[name]
        occupants: Occupants[Stay] = Occupants()
        for stay in stays:
            low, high = stay.offset, stay.offset + stay.bytes
            if low < 0 or high > memory.bytes:
                yield f"address: {stay.name} at [{low}, {high}) is outside the {memory.bytes} bytes of {name}"
            elif any(max(low, start) < min(high, end) for start, end in memory.reserved):
                yield f"address: {stay.name} at [{low}, {high}) touches a reserved range of {name}"
            if low % memory.align:
                yield f"address: {stay.name} at {low} is not aligned to {memory.align}"
            for other in occupants.take(low, high, stay):
                if other.erase > stay.alloc or other.last >= stay.first:
                    yield f"overlap: {stay.name} takes [{low}, {high}) of {name} at {stay.alloc}, under {other.name}"
        if name in machine.slots and (most := most_resident(stays, False)) > machine.slots[name]:
            yield f"slots: {name} of {core} holds {most} buffers at once, over its {machine.slots[name]}"


def check_regions(index: Index) -> Iterator[str]:
    listed = set()
    for region in index.schedule.tensors:
        name, tensor = region.name, index.tensor.get(region.name)
        if tensor is None or tensor.buffer not in index.size or name in listed:
            yield f"region: {name} is no tensor on chip, or is listed twice"
            continue
        listed.add(name)
        within = index.within(tensor)
        if (region.buffer, region.within) != (tensor.buffer, within):
            yield f"region: {name} starts {within} bytes into {tensor.buffer}, not {region.within} into {region.buffer}"
            continue
        stays = index.stays.get(tensor.buffer, [])
        if len(stays) > 1:
            writers = [index.position[op.name] for op in index.producers.get(name, ()) if op.kind not in VIEWS]
            written = index.stay(tensor.buffer, min(writers)) if writers else None
            stays = [written] if written else stays
        if stays and all(stay.offset + within != region.address for stay in stays):
            yield f"region: {name} is said to be at {region.address}, where its buffer does not put it"
    for name, ops in index.producers.items():
        if name not in listed and index.buffer[name] in index.stays and any(op.kind not in VIEWS for op in ops):
            yield f"region: {name} is not listed"
