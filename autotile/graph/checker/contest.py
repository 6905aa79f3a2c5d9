"""Residency and spills under the rules of the contest."""

from __future__ import annotations

from autotile.graph.checker.index import Index
from autotile.graph.checker.replay import Replay
from autotile.graph.schedule import Issued, Stay


class ContestReplay(Replay):
    """The contest does not tell reads from writes: a save follows all earlier users, and each save has one reload."""

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self.backed = {buffer for op in index.graph.ops if op.kind == "copy_in" for buffer in index.operands[op.name]}
        self.holder: dict[str, Stay | None] = {}  # None while it is out
        self.ready: dict[str, int] = {}
        self.touched: dict[str, int] = {}

    def step(self, at: int, issued: Issued) -> None:
        if issued.buffer is None or issued.role is None:
            for buffer in self.index.operands[issued.name]:
                self.use(at, issued, buffer)
            return
        buffer, size = issued.buffer, self.index.size[issued.buffer]
        backed = buffer in self.backed
        self.spillable(issued, buffer)
        if issued.role == "save":
            self.transfer(issued, buffer, 0 if backed else size, free=backed)
            if buffer not in self.touched or issued.start < self.touched[buffer]:
                self.fail("data", issued, f"saves {buffer} before its users have ended")
            self.use(at, issued, buffer)
            if not backed:
                self.store(issued, buffer, size)
            self.holder[buffer] = None
            return
        self.transfer(issued, buffer, size)
        if buffer not in self.holder or self.holder[buffer] is not None or issued.start < self.touched[buffer]:
            self.fail("data", issued, f"reloads {buffer} before a save of it has ended")
        elif not backed:
            self.fetch(issued, buffer)
        self.holder[buffer] = stay = self.resident(at, issued, buffer)
        if stay is not None and stay.first != at:
            self.fail("spill", issued, f"does not begin a stay of {buffer}")
        self.ready[buffer] = self.touched[buffer] = issued.end

    def use(self, at: int, issued: Issued, buffer: str) -> None:
        stay = self.resident(at, issued, buffer)
        if self.holder.setdefault(buffer, stay) is not stay or issued.start < self.ready.get(buffer, 0):
            self.fail("data", issued, f"uses {buffer} before it has been reloaded")
        if issued.end >= self.touched.get(buffer, 0):
            self.touched[buffer] = issued.end

    def finish(self) -> None:
        super().finish()
        self.breaches += [f"spill: {name} is never reloaded" for name, stay in self.holder.items() if stay is None]
