"""Replays a schedule without values: every operand is resident, and holds all that was written to it."""

from __future__ import annotations

import math
from collections import defaultdict

from autotile.graph.checker.index import Index, common
from autotile.graph.checker.replay import Replay
from autotile.graph.records import TYPES, VIEWS, Op
from autotile.graph.schedule import Issued, Stay


class _Contents:
    """A buffer's history. Its version is the number of writes so far."""

    def __init__(self) -> None:
        self.writes: list[tuple[str, str]] = []  # operation and tensor
        self.written = 0  # the cycle at which the last of them ends
        self.holder: Stay | None = None  # the stay that holds all of them
        self.ready = 0  # when its reload ends
        self.copies: list[tuple[Issued, str]] = []  # spills in flight that read a tensor of it, unknown to the graph


class DataReplay(Replay):
    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self.contents: defaultdict[str, _Contents] = defaultdict(_Contents)
        self.seen: dict[tuple[str, str], int] = {}  # by operation and buffer, the version that it read
        self.sources: list[tuple[Issued, Op, int]] = []  # saves of an operation's input, and the version they read

    def step(self, at: int, issued: Issued) -> None:
        op, buffer = self.index.op.get(issued.name), issued.buffer or ""
        if op is not None and issued.role is None:
            if op.kind not in VIEWS:
                for name in op.inputs:
                    self.seen[op.name, self.index.buffer[name]] = self.read(at, issued, name)
                self.write(at, issued, op)
        elif op is not None and issued.role == "deleted":
            behind = [producer for name in op.inputs for producer in self.index.producers.get(name, ())]
            if len(behind) != 1 or self.index.issued(behind[0].name).role != "save" or self.filler(behind[0]) is not op:
                self.fail("spill", issued, "is deleted, but no save stands for it")
        elif issued.role == "save":
            self.spillable(issued, buffer)
            if op is None and issued.of is None:
                self.save(at, issued, buffer)
            else:
                self.save_source(at, issued, buffer, op or self.index.op[issued.of or ""])
        elif op is None:
            self.spillable(issued, buffer)
            self.reload(at, issued, buffer)
        else:
            self.reload_window(at, issued, buffer, op)

    def read(self, at: int, issued: Issued, name: str) -> int:
        buffer = self.index.buffer[name]
        contents = self.contents[buffer]
        if buffer in self.index.size:
            stay = self.resident(at, issued, buffer)
            if stay is not None and (stay is not contents.holder or issued.start < contents.ready):
                self.fail("data", issued, f"reads {name} where its contents have not arrived")
        return len(contents.writes)

    def write(self, at: int, issued: Issued, op: Op) -> None:
        for name in op.outputs:
            buffer = self.index.buffer[name]
            contents = self.contents[buffer]
            if buffer in self.index.size:
                stay = self.resident(at, issued, buffer)
                restored = stay is contents.holder and issued.start >= contents.ready
                if stay is not None and contents.writes and not restored:
                    self.fail("data", issued, f"writes {name} before the rest of {buffer} is back")
                contents.holder = stay
            if contents.copies:
                contents.copies = [(copy, read) for copy, read in contents.copies if copy.end > issued.start]
                for copy, read in contents.copies:
                    if common(self.index.box(name), self.index.box(read)):
                        self.fail("data", issued, f"overwrites {read} while {copy.name} copies it")
            contents.writes.append((op.name, name))
            if issued.end > contents.written:
                contents.written = issued.end

    def changed(self, name: str, version: int, other: int | None = None) -> bool:
        """Whether a tensor was overwritten between two versions of its buffer."""
        box, writes = self.index.box(name), self.contents[self.index.buffer[name]].writes
        return any(common(box, self.index.box(written)) for _, written in writes[version:other])

    def save(self, at: int, issued: Issued, buffer: str) -> None:
        tensor, size, dtype = self.index.tensor[buffer], self.index.size[buffer], None
        if tensor.memory == self.machine.accumulator:
            if issued.dtype not in TYPES:
                self.fail("spill", issued, f"saves the accumulator {buffer} without a type")
                return
            saved = TYPES[issued.dtype]
            size, dtype = -(-math.prod(tensor.shape) * saved.bits // 8), saved.name
        self.transfer(issued, buffer, size)
        version = self.read(at, issued, buffer)
        if issued.start < self.contents[buffer].written:
            self.fail("data", issued, f"saves {buffer} while it is being written")
        self.store(issued, buffer, size, dtype).version = version

    def filler(self, op: Op) -> Op | None:
        """Return the move that `op` stands for in a save: itself, or the only reader of a conversion. Else None."""
        if len(op.inputs) != 1 or len(op.outputs) != 1:
            return None
        readers = self.index.readers.get(op.outputs[0], [])
        move = readers[0] if op.kind == "convert" and len(readers) == 1 else op
        return move if move.kind == "move" and len(move.inputs) == len(move.outputs) == 1 else None

    def save_source(self, at: int, issued: Issued, buffer: str, of: Op) -> None:
        """Check a save of part of a buffer that has no path to DDR, which copies the part's source instead."""
        index, move = self.index, self.filler(of)
        sources = (self.machine.vector_memory, self.machine.accumulator)
        if move is None or index.buffer[move.outputs[0]] != buffer or index.tensor[of.inputs[0]].memory not in sources:
            self.fail("spill", issued, f"saves the input of {of.name}, which is no source of {buffer}")
            return
        name, piece = of.inputs[0], move.outputs[0]
        source = self.contents[index.buffer[name]]
        self.transfer(issued, index.buffer[name], index.tensor[piece].bytes)
        version = self.read(at, issued, name)
        self.store(issued, buffer, index.size[buffer], piece=move.name)
        if issued.name != of.name:
            source.copies.append((issued, name))
            self.sources.append((issued, of, version))
            if any(index.issued(writer.name).end > issued.start for writer in index.producers.get(name, ())):
                self.fail("data", issued, f"saves {name} before it has been written")
            return
        if move is not of and index.issued(move.name).role != "deleted":
            self.fail("spill", issued, f"no longer writes {of.outputs[0]}, but {move.name} is not deleted")
        self.seen[of.name, index.buffer[name]] = version
        self.contents[buffer].writes.append((move.name, piece))
        self.contents[buffer].holder = None

    def current(self, issued: Issued, buffer: str, dtype: str | None = None) -> None:
        image, writes = self.fetch(issued, buffer, dtype), self.contents[buffer].writes
        if image is not None:
            while image.version < len(writes) and writes[image.version][0] in image.pieces:
                image.saved = max(image.saved, image.pieces[writes[image.version][0]])
                image.version += 1
            if image.saved > issued.start:
                self.fail("data", issued, f"starts at {issued.start}, before its last piece is saved at {image.saved}")
            if image.version < len(writes):
                self.fail("data", issued, f"reloads {buffer} without what {writes[image.version][0]} wrote")

    def reload(self, at: int, issued: Issued, buffer: str) -> None:
        index, contents = self.index, self.contents[buffer]
        if index.tensor[buffer].memory == self.machine.accumulator:
            self.fail("spill", issued, f"reloads {buffer}, but an accumulator never comes back")
        load = index.op.get(issued.of or "") if issued.workspace is None else None
        self.transfer(issued, buffer, index.size[buffer], load)
        if issued.workspace is not None:
            self.current(issued, buffer)
        elif load is None or load.kind != "copy_in" or index.on_chip(load.inputs):
            self.fail("data", issued, "has neither an image nor a load to repeat")
        else:
            self.repeat(issued, buffer, load)
        stay = self.resident(at, issued, buffer)
        if stay is not None and stay is contents.holder:
            self.fail("spill", issued, f"reloads {buffer}, which has not left")
        contents.holder, contents.ready = stay, issued.end

    def repeat(self, issued: Issued, buffer: str, load: Op) -> None:
        writes = self.contents[buffer].writes
        if not writes or writes[-1][0] != load.name:
            self.fail("data", issued, f"repeats {load.name}, which is not the last to have written {buffer}")
            return
        if writes[0][0] != load.name and self.index.tensor[writes[-1][1]].bytes < self.index.size[buffer]:
            self.fail("data", issued, f"repeats {load.name}, which brings back only a part of {buffer}")
        for name in load.inputs:
            if self.changed(name, self.seen.get((load.name, self.index.buffer[name]), 0)):
                self.fail("data", issued, f"repeats {load.name}, but {name} has been overwritten since")
            self.contents[self.index.buffer[name]].copies.append((issued, name))

    def reload_window(self, at: int, issued: Issued, buffer: str, op: Op) -> None:
        """Check a move out of a spilled accumulator that has been replaced by a load from its image."""
        index = self.index
        outputs = index.on_chip(op.outputs)
        drains = op.kind == "move" and [index.buffer[name] for name in op.inputs] == [buffer]
        if not drains or not len(op.outputs) == len(outputs) == 1:
            self.fail("spill", issued, f"is no move out of {buffer}, so a load cannot replace it")
        elif index.tensor[buffer].memory != self.machine.accumulator:
            self.fail("spill", issued, f"is replaced by a load, but {buffer} is no accumulator")
        else:
            output = index.tensor[op.outputs[0]]
            self.transfer(issued, outputs[0], output.bytes)
            self.current(issued, buffer, output.type.name)
            self.seen[op.name, buffer] = len(self.contents[buffer].writes)
        self.write(at, issued, op)

    def finish(self) -> None:
        super().finish()
        for issued, of, version in self.sources:
            name = of.inputs[0]
            if self.changed(name, *sorted((version, self.seen.get((of.name, self.index.buffer[name]), 0)))):
                self.fail("data", issued, f"saves another {name} than {of.name} read")
