"""Questions that several rules ask of a band's instructions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

from autotile.ir.tile_program import Band, Copy, For, If, Instruction, Member
from autotile.targets.schema import DDR

_Kind = TypeVar("_Kind", bound=Instruction)


def of_kind(band: Band, kind: type[_Kind]) -> list[_Kind]:
    return [node for node, _ in band.instructions() if isinstance(node, kind)]


def stores(band: Band) -> Iterator[tuple[Copy, tuple[For | If, ...]]]:
    """The transfers into tensors in DDR, each with the loops and conditions around it."""
    for node, around in band.instructions():
        if isinstance(node, Copy) and node.write.tensor not in band.buffers:
            yield node, around


def stored_tensor(store: Copy) -> str:
    """The tensor whose results it stores, whole or in parts."""
    return store.partial[0] if store.partial else store.write.tensor


def joined_by(store: Copy) -> str | None:
    """If it stores partial results, the reduction that joins them."""
    return store.partial[1] if store.partial else store.combine


def path_of(band: Band, copy: Copy) -> tuple[str, str]:
    """The memories that a transfer reads and writes."""
    source, destination = band.buffers.get(copy.value.tensor), band.buffers.get(copy.write.tensor)
    return source.memory if source else DDR, destination.memory if destination else DDR


def buffer_of(band: Band, instruction: Instruction) -> str:
    """The buffer by which messages name an instruction: the one that it writes, or else the one that it stores."""
    return next(view.buffer for view in instruction.views if view.buffer in band.buffers)


def tiled_loops(around: Sequence[For | If]) -> list[int]:
    """The band's loop for each For that steps through tiles or parts."""
    return [node.tiles[0] for node in around if isinstance(node, For) and node.tiles]


def member_named(band: Band, statement: str) -> Member:
    return next(member for member in band.members if member.statement.name == statement)
