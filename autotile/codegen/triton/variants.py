"""What a module is made from: one plan, or several and the sizes at which each is taken."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autotile.codegen.triton.sizes import Sizes
from autotile.ir.tile_program import TileProgram


class Launch(NamedTuple):
    programs: int
    blocks: dict[int, int]  # by loop. One that goes a value at a time has none
    multibuffer: bool


class Variant(NamedTuple):
    """One plan, as the nest of one core with one level of tiles."""

    nest: TileProgram
    launches: Sequence[Launch]  # by band
    sizes: Sizes = Sizes()  # its ranges are those for which it is taken


class Choice(NamedTuple):
    """The launcher takes `low` if the size is at most `threshold`, and else `high`."""

    size: str
    threshold: int
    low: Tree
    high: Tree


Tree = Variant | Choice | None  # None where nothing runs


def variants(tree: Tree) -> list[Variant]:
    """Return them from the smallest sizes to the largest."""
    if isinstance(tree, Choice):
        return [*variants(tree.low), *variants(tree.high)]
    return [tree] if tree else []


def variant_at(tree: Tree, sizes: Mapping[str, int]) -> Variant | None:
    while isinstance(tree, Choice):
        tree = tree.low if sizes[tree.size] <= tree.threshold else tree.high
    return tree
