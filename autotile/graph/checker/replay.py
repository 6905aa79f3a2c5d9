"""Checks that spills must pass under any rules: their paths, their times, and their images in the workspace."""

from __future__ import annotations

from autotile.graph.checker.index import Index, Occupants
from autotile.graph.records import Op
from autotile.graph.schedule import Issued, Stay
from autotile.targets.schema import DDR


class Image:
    """A buffer in the workspace: its first `version` writes, and those of the operations in `pieces`."""

    def __init__(self) -> None:
        self.version = 0
        self.pieces: dict[str, int] = {}  # by operation, the cycle at which the save of its piece ends
        self.saved = self.busy = 0  # when that version has been saved, and when all copies end
        self.lost_to: str | None = None


class Replay:
    """Walks the operations in their listed order."""

    def __init__(self, index: Index) -> None:
        self.index, self.machine = index, index.machine
        self.breaches: list[str] = []
        self.images: dict[tuple[str, int | None, str | None], Image] = {}
        self.workspace: Occupants[Image] = Occupants()
        self.height = 0

    def run(self) -> list[str]:
        for at, issued in enumerate(self.index.schedule.ops):
            self.step(at, issued)
        self.finish()
        return self.breaches

    def step(self, at: int, issued: Issued) -> None:
        raise NotImplementedError

    def fail(self, rule: str, issued: Issued, what: str) -> None:
        self.breaches.append(f"{rule}: {issued.name} {what}")

    def resident(self, at: int, issued: Issued, buffer: str) -> Stay | None:
        stay = self.index.stay(buffer, at)
        if stay is None or issued.start < stay.alloc or issued.end > stay.erase:
            self.fail("residency", issued, f"needs {buffer} from {issued.start} to {issued.end}, which is not resident")
        return stay

    def transfer(self, issued: Issued, buffer: str, size: int, load: Op | None = None, free: bool = False) -> None:
        """Check the core, pipe, bytes and time of a copy between `buffer` and DDR, which may repeat a `load`."""
        memory = self.index.tensor[buffer].memory
        ends = (memory, DDR) if issued.role == "save" else (DDR, memory)
        link = self.machine.link(*ends)
        if link is None:
            self.fail("spill", issued, f"needs a path from {ends[0]} to {ends[1]}, which the machine lacks")
            return
        cycles = 0 if free else link.cycles(size) if load is None or load.cycles is None else load.cycles
        if issued.pipe != link.pipe and (load is None or issued.pipe != load.pipe):
            self.fail("pipe", issued, f"is on {issued.pipe}, not on {link.pipe}")
        if self.index.core(buffer) not in (None, issued.core):
            self.fail("core", issued, f"is on {issued.core}, not with {buffer} on {self.index.core(buffer)}")
        if issued.bytes != size:
            self.fail("spill", issued, f"moves {size} bytes, not {issued.bytes}")
        if issued.end - issued.start != cycles:
            self.fail("cycles", issued, f"takes {issued.end - issued.start}, not {cycles}")

    def spillable(self, issued: Issued, buffer: str) -> None:
        if self.index.tensor[buffer].memory in self.machine.unspillable:
            self.fail("unspillable", issued, f"spills {buffer} from {self.index.tensor[buffer].memory}")

    def store(
        self, issued: Issued, buffer: str, size: int, dtype: str | None = None, piece: str | None = None
    ) -> Image:
        """Record a save of a whole buffer, or of the `piece` that one operation moves, and return its image."""
        image = self.images.get((buffer, issued.workspace, dtype))
        if image is None or image.lost_to is not None:
            image = self.images[buffer, issued.workspace, dtype] = Image()
            if issued.workspace is None or issued.workspace < 0:
                self.fail("workspace", issued, "has no place in the workspace")
            else:
                self.height = max(self.height, issued.workspace + size)
                for other in self.workspace.take(issued.workspace, issued.workspace + size, image):
                    other.lost_to = other.lost_to or issued.name
                    image.saved = max(image.saved, other.busy)
                if image.saved > issued.start:
                    self.fail("workspace", issued, "overwrites an image that is still being copied")
        if piece is None:
            image.saved = max(image.saved, issued.end)
        else:
            image.pieces[piece] = issued.end  # only reloads that need the piece wait for it
        image.busy = max(image.busy, issued.end)
        return image

    def fetch(self, issued: Issued, buffer: str, dtype: str | None = None) -> Image | None:
        """The image that a reload reads."""
        image = self.images.get((buffer, issued.workspace, dtype))
        if image is None:
            self.fail("data", issued, f"reloads {buffer} from {issued.workspace}, where it was not saved in that type")
        elif image.lost_to is not None:
            self.fail("workspace", issued, f"reloads an image of {buffer} that {image.lost_to} has overwritten")
        elif image.saved > issued.start:
            self.fail("data", issued, f"starts at {issued.start}, before {buffer} has been saved at {image.saved}")
        else:
            image.busy = max(image.busy, issued.end)
            return image
        return None

    def finish(self) -> None:
        stated = self.index.schedule.workspace_bytes
        if stated != self.height:
            self.breaches.append(f"totals: workspace_bytes is {stated}, but the images end at {self.height}")
