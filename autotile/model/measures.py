"""All that the model works out from a program's sizes. The rest of the model does no arithmetic on them."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from msgspec import Struct

from autotile.ir.formula import Formula, Number
from autotile.model.algebra import Given, Terms
from autotile.model.block_stores import Cut, store_cuts
from autotile.model.transfers import Spacing, spacing
from autotile.model.volumes import bits_once, miss_share, uncached_share
from autotile.program.program import Move, Program
from autotile.targets.schema import Target


class Passage(Struct, frozen=True, gc=False):
    """Of one move."""

    bits: Number  # of moving once all that it moves to or from DDR
    spacing: Spacing
    cuts: tuple[Cut, ...]


class Cores(NamedTuple):
    most: Number
    several: Number  # 1 if that is more than one, else 0
    single: Number  # the opposite


class Measures(Struct, frozen=True):
    passages: dict[int, Passage]  # by the number of the step
    missing: Given  # the share of reads that miss the cache
    uncached: Given  # the share of the tensors that the cache does not hold
    cores: Cores
    may_store_plainly: bool  # whether a reduction that is dealt in parts does so, when it turns out to have one


def measures(program: Program, target: Target, cores: Number, terms: Terms) -> Measures:
    """The structures of a band share their regions, so most of this is kept with their `terms`."""
    cuts, passages = {move.label: tuple(cuts) for move, cuts in store_cuts(program)}, {}
    for number, move in enumerate(program.steps):
        if isinstance(move, Move):
            bits = terms.kept((id(move.region), move.stores), partial(bits_once, program, move)) if move.region else 0
            passages[number] = Passage(bits, spacing(move), cuts.get(move.label, ()))
    missing = miss_share(program, target, cores, terms)
    uncached = uncached_share(program, target, sum(passage.bits for passage in passages.values()))
    at_launch = isinstance(cores, Formula) and bool(program.fills)
    return Measures(passages, missing, uncached, Cores(cores, (cores > 1) * 1, (cores <= 1) * 1), at_launch)
