"""The Mapping: every decision of a plan, by name. With the kernel and the target, it gives the plan again."""

from __future__ import annotations

from collections import abc
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from autotile.ir.space import Scratch

MAX_LEVELS = 8  # of tiles in a vector band


class Layout(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The decisions that change which buffers a band has, or their shapes."""

    cube: bool = True  # whether a product goes to the cube if it can
    levels: Annotated[int, Meta(ge=1, le=MAX_LEVELS)] = 1  # of tiles, in a vector band
    held: Annotated[int, Meta(ge=0)] = 0  # the level at which reductions keep their results
    dense_row: tuple[str, ...] = ()  # loops that form one unpadded row together. All but the first stay whole
    folded: bool = False  # a reduction over short rows and other loops takes the other loops first
    merged: tuple[bool, bool] = (False, False)  # whether all the M loops form one side of the matrix; the N loops
    rowwise: bool = False  # a scatter that adds moves one row at a time, instead of holding the whole dimension
    skips: bool = False  # tiles beyond a triangle or a strip are left out, and the cores take turns at the jobs
    apart: bool = False  # distant references of a recurrence have buffers of their own, and each write updates them
    wavefronts: bool = False  # the cores take turns at those tiles of a recurrence that depend on none of the others
    bypass: tuple[str, ...] = ()  # operands that skip the cube's staging memory
    transposed: tuple[str, ...] = ()  # tensors whose tiles are stored with their dimensions reversed


USUAL_LAYOUT = Layout()


class BandMapping(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The decisions for statements that are tiled together.

    A plan gives each a value. The search and a tiling function leave the numbers open: they have no `tiles`, their
    `parts` are None, and `copies` holds only the user's pins.
    """

    statements: tuple[str, ...]  # in the order in which a tile runs them
    order: tuple[str, ...]  # the tile loops, outermost first
    outer: Annotated[int, Meta(ge=0)] = 0  # how many of the source's loops run sequentially around the band
    mixed: bool = False  # the cube and the vector unit both work in it, stage by stage
    independent: bool = False  # it shares nothing with the bands since the last barrier, and does not wait for them
    layout: Layout = USUAL_LAYOUT
    tiles: abc.Mapping[str, tuple[int, ...]] = {}  # by loop, outermost level first
    parts: abc.Mapping[str, int | None] = {}  # by loop. A parallel loop that is not listed is dealt tile by tile
    hoists: abc.Mapping[str, tuple[str, int]] = {}  # by buffer: the outermost loop, and its level, that the load leaves
    copies: abc.Mapping[str, int] = {}  # by buffer. In a plan, a buffer that is not listed has one
    in_place: tuple[str, ...] | None = None  # the buffers that a result may overwrite as it reads them. None: any
    reuse: bool = True  # whether a buffer may take the bytes of a dead one
    scratch: tuple[Scratch, ...] = ()  # as in `Needs`
    queues: tuple[str, ...] = ()
    cores: Annotated[int, Meta(ge=1)] | None = None  # the most that it may use. None: all
    beside: tuple[BandMapping, ...] = ()  # the bands that clear or join the results of a split reduction

    def __hash__(self) -> int:
        fields = msgspec.structs.astuple(self)
        return hash(tuple(frozenset(field.items()) if isinstance(field, dict) else field for field in fields))


class Mapping(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, kw_only=True):
    """The decisions for a whole kernel."""

    rewrites: tuple[str, ...] = ()  # the optional ones that changed the kernel; see `program/rewriting.py`
    off_cube: tuple[str, ...] = ()  # sums of products that no rewrite prepares for the cube
    bands: tuple[BandMapping, ...]  # in the order in which they run
