"""A timeline as a Schedule: the names, the views, the workspace and the statistics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from msgspec.structs import replace

from autotile.graph.records import VIEWS
from autotile.graph.schedule import Goal, Issued, MemoryUse, PipeUse, Region, Schedule, Spill, Stay
from autotile.graph.scheduler.dependences import Dependences
from autotile.graph.scheduler.problem import Problem
from autotile.graph.scheduler.timeline import Timeline
from autotile.targets.schema import DDR

_IMAGE_ALIGN = 32


def peak_bytes(timeline: Timeline) -> int:
    problem, live, peak = timeline.problem, 0, 0
    left = [len(users) for users in problem.users]
    sizes = [0 if problem.spaces[buffer.space].tight else buffer.tensor.bytes for buffer in problem.buffers]
    for j in timeline.order:
        if (k := timeline.jobs[j].step) is not None:
            uses = problem.steps[k].uses
            live += sum(sizes[b] for b in uses if left[b] == len(problem.users[b]))
            peak = max(peak, live)
            for b in uses:
                left[b] -= 1
                live -= 0 if left[b] else sizes[b]
    return peak


def report(timeline: Timeline, dependences: Dependences, goal: Goal, lower_bound: int) -> Schedule:
    problem, jobs = timeline.problem, timeline.jobs
    images, workspace = _workspace(timeline)
    ops, places = _listing(timeline, dependences, images)
    stays = []
    for residence in timeline.residences:
        if not residence.void:
            buffer = problem.buffers[residence.buffer]
            users = [place for j in jobs[residence.closed].after for place in places.get(j, ())]
            first, space = min(users), problem.spaces[buffer.space]
            span = ops[first].start, timeline.starts[residence.closed], first, max(users)
            stays.append(
                Stay(buffer.tensor.name, space.memory, space.core, residence.address, buffer.tensor.bytes, *span)
            )
    stays.sort(key=lambda stay: stay.first)
    spills = []
    for eviction in timeline.evictions:
        buffer = problem.buffers[eviction.buffer]
        space = problem.spaces[buffer.space]
        moved = (sum(jobs[j].bytes for j in part) for part in (eviction.saves, eviction.reloads))
        sizes = buffer.tensor.bytes, eviction.request, eviction.fill
        spills.append(Spill(buffer.tensor.name, space.memory, space.core, *sizes, *moved))
    busy: Counter[int] = Counter()
    for job in jobs:
        if job.pipe is not None:
            busy[job.pipe] += job.cycles
    figures = {"cycles": timeline.cycles, "traffic": timeline.traffic, "memory": peak_bytes(timeline)}
    return Schedule(
        graph=problem.graph.name,
        target=problem.machine.target.name,
        goal=goal,
        status="optimal" if figures[goal] == lower_bound else "feasible",
        cycles=timeline.cycles,
        spill_bytes=timeline.traffic,
        peak_bytes=figures["memory"],
        lower_bound=lower_bound,
        spill_write_bytes=sum(spill.written for spill in spills),
        workspace_bytes=workspace,
        pipes=[PipeUse(*problem.pipes[p], busy[p], _share(busy[p], timeline.cycles)) for p in sorted(busy)],
        memories=list(_memories(problem, stays, timeline.cycles)),
        fused=problem.fused,
        spills=spills,
        ops=ops,
        buffers=stays,
        tensors=_regions(problem, ops, stays),
    )


def _share(part: int, whole: int) -> float:
    return round(part / whole, 4) if whole else 0.0


def _workspace(timeline: Timeline) -> tuple[dict[tuple[int, str], int], int]:
    """Return each image's offset and the workspace's size. Images never share, so that no spill waits for another."""
    offsets: dict[tuple[int, str], int] = {}
    top = 0
    for job in timeline.jobs:
        free = timeline.problem.forgetful and not job.bytes
        if job.role == "save" and not free and job.image and job.image not in offsets:
            tensor = timeline.problem.buffers[job.image[0]].tensor
            offsets[job.image] = top + -top % _IMAGE_ALIGN
            top = offsets[job.image] + replace(tensor, dtype=job.image[1] or tensor.dtype).bytes
    return offsets, top


def _listing(
    timeline: Timeline, dependences: Dependences, images: dict[tuple[int, str], int]
) -> tuple[list[Issued], dict[int, range]]:
    """Every operation, and the places of each job among them. A view comes just before its first reader."""
    problem, graph = timeline.problem, timeline.problem.graph
    ops: list[Issued] = []
    places: dict[int, range] = {}
    views = {k for k, op in enumerate(graph.ops) if op.kind in VIEWS}
    owners = {buffer.tensor.name: problem.spaces[buffer.space].core for buffer in problem.buffers}
    names = {op.name for op in graph.ops}
    made: Counter[str] = Counter()

    def list_views(wanted: list[int], time: int) -> None:
        stack = wanted[::-1]
        while stack:
            if (k := stack[-1]) in views and (earlier := views.intersection(dependences.direct[k])):
                stack += sorted(earlier, reverse=True)
            elif stack.pop() in views:
                views.remove(k)
                buffers = (problem.tensors[name].buffer for name in graph.ops[k].inputs + graph.ops[k].outputs)
                core = owners.get(next(buffers, ""), problem.machine.vector_cores[0])
                ops.append(Issued(graph.ops[k].name, core, None, time, time))

    def new_name(stem: str) -> str:
        while True:
            made[stem] += 1
            if (name := f"{stem}#{made[stem]}") not in names:
                return name

    for j in timeline.order:
        job, start = timeline.jobs[j], timeline.starts[j]
        numbers = () if job.step is None else problem.steps[job.step].ops
        reads_as = numbers if job.of is None else problem.steps[job.of].ops
        for k in reads_as if views else ():
            list_views(dependences.direct[k], start)
        core, pipe = problem.pipes[problem.steps[job.step or 0].pipe if job.pipe is None else job.pipe]
        places[j] = range(len(ops), len(ops) + (len(numbers) or 1))
        if job.buffer is None:
            ops += (Issued(graph.ops[k].name, core, pipe, start, start + job.cycles) for k in numbers)
            continue
        buffer = problem.buffers[job.buffer].tensor.name
        ops.append(
            Issued(
                graph.ops[numbers[0]].name if numbers else new_name(f"{job.role} {buffer}"),
                core,
                None if job.pipe is None else pipe,
                start,
                start + job.cycles,
                job.role,
                buffer,
                job.bytes,
                images.get(job.image) if job.image else None,
                None if job.of is None else problem.op(job.of).name,
                job.image[1] or None if job.image and job.role == "save" else None,
            )
        )
    list_views(sorted(views), timeline.cycles)
    return ops, places


def _memories(problem: Problem, stays: list[Stay], cycles: int) -> Iterator[MemoryUse]:
    for space in problem.spaces:
        here = [stay for stay in stays if (stay.core, stay.memory) == (space.core, space.memory)]
        changes = [((s.alloc, s.first, 0), s.bytes) for s in here] + [((s.erase, s.last, 1), -s.bytes) for s in here]
        peak = max(accumulate(change for _, change in sorted(changes)), default=0)
        capacity = problem.machine.memory[space.memory].bytes
        held = sum(stay.bytes * (stay.erase - stay.alloc) for stay in here)
        yield MemoryUse(
            space.core, space.memory, capacity, peak, _share(peak, capacity), _share(held, capacity * cycles)
        )


def _regions(problem: Problem, ops: list[Issued], stays: list[Stay]) -> list[Region]:
    by_buffer: dict[str, list[Stay]] = {}
    for stay in stays:
        by_buffer.setdefault(stay.name, []).append(stay)
    place = {op.name: at for at, op in enumerate(ops)}
    written: dict[str, int] = {}
    for op in problem.graph.ops:
        for name in op.outputs:
            written[name] = min(written.get(name, len(ops)), place[op.name])
    regions = []
    for tensor in problem.graph.tensors:
        if tensor.memory != DDR and (homes := by_buffer.get(tensor.buffer)):
            buffer = problem.tensors[tensor.buffer]
            within = tensor.first_element(buffer) * buffer.type.bits // 8
            stay = next((stay for stay in homes if stay.last >= written.get(tensor.name, 0)), homes[-1])
            regions.append(Region(tensor.name, buffer.name, within, stay.offset + within))
    return regions
