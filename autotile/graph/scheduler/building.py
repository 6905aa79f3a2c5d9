"""From a graph to its problem: the checks on sizes, how each buffer spills, and the pipes of each core."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from autotile.errors import check_known, refusal
from autotile.graph.machine import Machine
from autotile.graph.records import ContestGraph, Graph, Op, Tensor
from autotile.graph.schedule import Fused
from autotile.graph.scheduler.dependences import Dependences
from autotile.graph.scheduler.problem import Buffer, Copy, Effect, Exit, Problem, Space, Step
from autotile.targets.schema import DDR


def check_sizes(graph: Graph, machine: Machine) -> None:
    """Refuse a graph whose tensors, or one operation's operands, cannot fit in any order."""
    tensors = {tensor.name: tensor for tensor in graph.tensors}
    check_known("memory", (tensor.memory for tensor in graph.tensors), [DDR, *machine.memory])
    free = {name: memory.free for name, memory in machine.memory.items()}
    largest = {name: max(map(len, ranges), default=0) for name, ranges in free.items()}
    total = {name: sum(map(len, ranges)) for name, ranges in free.items()}
    for tensor in graph.tensors:
        if tensor.memory != DDR and tensor.bytes > (room := largest[tensor.memory]):
            cause = f"{tensor.name} needs {tensor.bytes} bytes, and {tensor.memory} has room for {room}"
            raise refusal("tensor_too_large", cause)
    for op in graph.ops:
        operands: dict[str, dict[str, int]] = {}
        for name in op.inputs + op.outputs:
            if (buffer := tensors[tensors[name].buffer]).memory != DDR:
                operands.setdefault(buffer.memory, {})[buffer.name] = _aligned(buffer, machine)
        for memory, sizes in operands.items():
            if (need := sum(sizes.values())) > total[memory]:
                cause = f"{need} bytes of {memory} at once, for {', '.join(sizes)}, and there are {total[memory]}"
                raise refusal("operands_too_large", f"{op.name} needs {cause}")
            if len(sizes) > machine.slots.get(memory, len(sizes)):
                cause = f"{', '.join(sizes)} in {memory} at once, and it holds {machine.slots[memory]} at a time"
                raise refusal("operands_too_large", f"{op.name} needs {cause}")


def _aligned(tensor: Tensor, machine: Machine) -> int:
    return tensor.bytes + -tensor.bytes % machine.memory[tensor.memory].align


class Builder:
    """Makes the problem of a graph for each choice of vector cores."""

    def __init__(self, graph: Graph, machine: Machine, dependences: Dependences, gated: bool) -> None:
        """With `gated`, an allocation waits for all earlier releases, so residency never exceeds the order's peak."""
        self.graph, self.machine, self.dependences, self.gated = graph, machine, dependences, gated
        self.contest = isinstance(graph, ContestGraph)
        self.tensors = {tensor.name: tensor for tensor in graph.tensors}
        self.order = sorted(dependences.real) if graph.fixed_order else list(dependences.real)
        on_chip = {tensor.name: tensor.buffer for tensor in graph.tensors if tensor.memory != DDR}
        used = {on_chip.get(name) for k in self.order for name in graph.ops[k].inputs + graph.ops[k].outputs}
        self.buffers = [tensor for tensor in graph.tensors if tensor.name in used]
        index = {tensor.name: b for b, tensor in enumerate(self.buffers)}

        def buffers(names: Sequence[str]) -> tuple[int, ...]:
            return tuple(dict.fromkeys([index[on_chip[name]] for name in names if name in on_chip]))

        self.reads = {k: buffers(graph.ops[k].inputs) for k in self.order}
        self.writes = {k: buffers(graph.ops[k].outputs) for k in self.order}
        self.writers: list[list[int]] = [[] for _ in self.buffers]
        self.readers: list[list[int]] = [[] for _ in self.buffers]
        self._stores: dict[str, set[int]] = {}
        for k in self.order:
            for b in self.writes[k]:
                self.writers[b].append(k)
            for b in self.reads[k]:
                self.readers[b].append(k)
            for name in graph.ops[k].outputs:
                if name not in on_chip:
                    self._stores.setdefault(self.tensors[name].buffer, set()).add(k)
        self.cycles = {k: self._cycles(graph.ops[k]) for k in self.order}

    def host(self, k: int) -> int | None:
        """The buffer on whose core an operation runs."""
        return next(iter(self.reads[k] + self.writes[k]), None)

    def on_vector(self, b: int | None) -> bool:
        return b is None or self.buffers[b].memory == self.machine.vector_memory

    def build(self, chosen: Mapping[int, str], homes: Mapping[int, str], pairs: Mapping[int, int] = {}) -> Problem:
        """Return the problem. `chosen` and `homes` give the core of operations and buffers, if not the default.

        `pairs` maps the first move of each pair to fuse to the second.
        """
        graph, machine = self.graph, self.machine
        first = (machine.cube_core, machine.vector_cores[0])
        owners = [homes.get(b, first[self.on_vector(b)]) for b in range(len(self.buffers))]
        cores = {k: chosen.get(k, first[self.on_vector(self.host(k))]) for k in self.order}
        # Numbered by name, so that nothing depends on the order of the file.
        places = sorted({(core, tensor.memory) for core, tensor in zip(owners, self.buffers, strict=True)})
        names = {(cores[k], graph.ops[k].pipe or "") for k in self.order}
        for core, memory in places:
            names |= {(core, link.pipe) for link in (machine.link(DDR, memory), machine.link(memory, DDR)) if link}
        pipes = {name: p for p, name in enumerate(sorted(names))}

        def copy(core: str, source: str, destination: str, size: int) -> Copy | None:
            link = machine.link(source, destination)
            return Copy(pipes[core, link.pipe], link.cycles(size), size) if link else None

        def instead(k: int) -> Copy | None:
            op, reads, writes = graph.ops[k], self.reads[k], self.writes[k]
            moves = op.kind == "move" and len(reads) == len(writes) == len(op.outputs) == 1 and reads != writes
            if not moves or self.contest or self.buffers[reads[0]].memory != machine.accumulator:
                return None
            output = self.tensors[op.outputs[0]]
            if machine.is_tight(output.memory):
                return None
            return copy(owners[writes[0]], DDR, output.memory, output.bytes)

        buffers = []
        for b, (core, tensor) in enumerate(zip(owners, self.buffers, strict=True)):
            memory, load = tensor.memory, self.load_of(b)
            save, reload = copy(core, memory, DDR, tensor.bytes), copy(core, DDR, memory, tensor.bytes)
            way, refill = Exit.COPY, None
            if load is not None and not self.contest:
                refill = Copy(pipes[cores[load], graph.ops[load].pipe or ""], self.cycles[load], tensor.bytes)
            if memory == machine.accumulator and not self.contest:
                way, loads = Exit.DRAIN, list(filter(None, map(instead, self.readers[b])))
                reload = Copy(0, sum(c.cycles for c in loads), sum(c.bytes for c in loads)) if loads else None
            elif load is not None and self.contest:
                save = save and Copy(save.pipe)
            elif refill and self.writers[b] == [load]:
                save, reload = Copy(), refill
            elif not save and self.writers[b] and all(map(self._source_link, self.writers[b])):
                way, k = Exit.SOURCES, self.writers[b][0]
                save = copy(cores[k], self.buffers[self.reads[k][0]].memory, DDR, tensor.bytes)
            if memory in machine.unspillable or not save or not reload:
                way = Exit.NEVER
            space = places.index((core, memory))
            save, reload = save or Copy(), reload or Copy()
            buffers.append(Buffer(tensor, space, _aligned(tensor, machine), way, save, reload, refill or reload))

        steps: list[Step] = []
        number: dict[int, int] = {}
        partner = {second: first for first, second in pairs.items()} | dict(pairs)
        for k in self.order:
            if k in number:
                continue
            ops = (k,) if k not in partner else (k, partner[k]) if k in pairs else (partner[k], k)
            number |= dict.fromkeys(ops, len(steps))
            writes = self.writes[k] if len(ops) == 1 else self.writes[ops[0]] + self.writes[ops[1]]
            # The contest does not tell reads from writes: every use precedes a save, and a save serves one reload.
            uses = dict.fromkeys(self.reads[k], Effect.SPOILS if self.contest else Effect.KEEPS)
            for b in writes:
                uses[b] = Effect.MAKES if not self.contest and self.load_of(b) == k else Effect.SPOILS
            steps.append(
                Step(
                    ops,
                    pipes[cores[k], graph.ops[k].pipe or ""],
                    self.cycles[k] if len(ops) == 1 else self._fused_cycles(*ops),
                    tuple(sorted({number[other] for other in self.dependences.real[k]})),
                    self.reads[k],
                    writes,
                    dict(sorted(uses.items(), key=lambda use: (-buffers[use[0]].size, buffers[use[0]].space))),
                    instead(k) if len(ops) == 1 else None,
                )
            )
        spaces = [self._space(core, memory, 1 + s) for s, (core, memory) in enumerate(places)]
        fused = [self._fused(a, b) for a, b in pairs.items()]
        return Problem(graph, machine, self.tensors, list(pipes), spaces, buffers, steps, fused)

    def _space(self, core: str, memory: str, private_gate: int) -> Space:
        tight, free = self.machine.is_tight(memory), self.machine.memory[memory].free
        slots = self.machine.slots.get(memory)
        gate = 0 if self.gated and not tight else private_gate if self.gated or slots is not None else None
        most = len(self.buffers) if slots is None else slots
        return Space(core, memory, free, sum(map(len, free)), most, tight, gate)

    def load_of(self, b: int) -> int | None:
        """The load that fills a buffer and can be repeated, because its source is not written after it."""
        if self.contest:
            return next((k for k in self.writers[b] + self.readers[b] if self.graph.ops[k].kind == "copy_in"), None)
        if not self.writers[b] or (op := self.graph.ops[k := self.writers[b][0]]).kind != "copy_in" or self.reads[k]:
            return None
        buffer = self.buffers[b]
        whole = any(self.tensors[o].buffer == buffer.name and self.tensors[o].bytes == buffer.bytes for o in op.outputs)
        stores = (self._stores.get(self.tensors[name].buffer, set()) for name in op.inputs)
        return k if whole and all(store <= self.dependences.real[k] for store in stores) else None

    def _source_link(self, k: int) -> bool:
        """Whether an operation moves one buffer's data that could go to DDR just as well."""
        if self.graph.ops[k].kind != "move" or len(self.reads[k]) != 1 or len(self.graph.ops[k].outputs) != 1:
            return False
        machine, memory = self.machine, self.buffers[self.reads[k][0]].memory
        return memory in (machine.vector_memory, machine.accumulator) and machine.link(memory, DDR) is not None

    def _cycles(self, op: Op) -> int:
        """Return the cycles that the graph gives, or else a rough estimate from the target."""
        if op.cycles is not None:
            return op.cycles
        inputs, outputs = ([self.tensors[name] for name in names] for names in (op.inputs, op.outputs))
        if not outputs:
            return 1
        target, elements = self.machine.target, max(math.prod(t.shape) for t in inputs + outputs)
        if inputs and (link := self.machine.link(inputs[0].memory, outputs[0].memory)):
            return max(1, link.cycles(min(inputs[0].bytes, outputs[0].bytes)))
        if op.kind == "matmul" and inputs and target.cube and (rule := target.cube.types.get(inputs[0].type.name)):
            depth = math.prod(inputs[0].shape[-1:])
            return max(1, math.ceil(target.cube.start + math.prod(outputs[0].shape) * depth / rule.macs))
        each = target.vector.per_element(op.kind, outputs[0].type.bits, len(inputs) > 1)
        return max(1, math.ceil(target.vector.start + each * elements))

    def _fused_cycles(self, first: int, second: int) -> int:
        """Return the cycles of a fused pair: the accumulator is read no faster, but only one instruction starts."""
        link = self.machine.link(self.machine.accumulator or "", self.machine.vector_memory)
        both = self.cycles[first], self.cycles[second]
        return max(*both, sum(both) - int(link.start if link else 0))

    def _fused(self, first: int, second: int) -> Fused:
        a, b = self.graph.ops[first], self.graph.ops[second]
        return Fused(a.name, b.name, "N" if (a.src_offset or (0, 0))[0] == (b.src_offset or (0, 0))[0] else "M")
