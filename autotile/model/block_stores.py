"""Keeps each core's share of a result at least a block long, on a chip whose stores write whole blocks.

A store of less than a block takes the rest of the block along. That is harmless only within elements that no other
core writes. So wherever jobs cut a tensor, the pieces of the innermost loop that is cut must be long enough.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from autotile.ir.affine import Affine
from autotile.ir.expr import Expr, iterators, substitute
from autotile.ir.formula import Formula, Number, equal, larger, low, round_up
from autotile.ir.kernel import BLOCK
from autotile.model.algebra import ONE, Poly, Several, Terms, total
from autotile.program.program import PART, Move, Program, Trips


class Cut(Struct, frozen=True, gc=False):
    """Where the jobs of one loop part a tensor. Sizes are in bits."""

    loop: int
    block: int
    step: Number = 0  # from one iteration to the next. 0: nothing is known, so the loop must go to one job
    room: Number = 0  # from its first element up to the next that an outer loop gives to another job
    grid: int = 1  # in iterations. A job that starts off it has less than a block

    def may_be_short(self, granule: int) -> bool:
        """With tiles that are multiples of this."""
        stride = granule * self.step
        return bool(stride < self.block or 0 < self.room % stride < self.block or granule % self.grid)


class Short(Struct, frozen=True):
    """1 if a loop has several parts and one of them is less than a block, else 0."""

    cut: Cut
    tiles: Trips
    parts: Trips

    @property
    def variables(self) -> tuple[int, ...]:
        return self.parts.variables

    def value(self, point: Any) -> Any:
        cut, tile, tiles, parts = self.cut, point[self.cut.loop][0], self.tiles.value(point), self.parts.value(point)
        fewest = tiles // parts  # the last part has so many tiles, and no other has fewer
        last = larger(tiles - fewest, 0) * tile * cut.step
        long = (fewest * tile * cut.step >= cut.block) * (cut.room >= last + cut.block) * equal(tile % cut.grid, 0)
        return (parts > 1) * (1 - long)


def short_share(program: Program, terms: Terms, cuts: Sequence[Cut], of_tile: bool = False) -> Poly:
    """Above 0 if a job's share of a store may be less than a block; or with `of_tile`, a tile's."""
    found, uncut = [], ONE  # whether each job has the whole of all the loops so far
    for cut in cuts:
        tiles = program.tiles(cut.loop)
        parts = program.trips((cut.loop, PART)) if cut.loop in program.shared and not of_tile else tiles
        if cut.step == 0:
            found.append(Poly() if of_tile else terms(Several(parts)))
        elif program.band.loops[cut.loop].ragged:  # its parts take turns, tile by tile
            found.append(uncut * terms(Short(cut, tiles, tiles)) * terms(Several(parts)))
        else:
            found.append(uncut * terms(Short(cut, tiles, parts)))
        uncut *= terms(Several(parts, False))
    return total(found)


def store_cuts(program: Program) -> Iterator[tuple[Move, list[Cut]]]:
    """For each store, from the innermost loop outwards. An atomic one pads its blocks with what changes nothing."""
    stores = [s for s in program.steps if isinstance(s, Move) and s.region and s.stores and s.path.block > 1]
    for move in (move for move in stores if not move.combines and program.band.members):
        if cuts := _Store(program, move).cuts():
            yield move, cuts


class _Store:
    def __init__(self, program: Program, move: Move) -> None:
        assert move.region and move.region.store is not None
        self.band, self.tensor, self.block = program.band, move.region.tensor, 8 * move.path.block
        self.sizes = [span.size for span in move.region.store]
        self.dealt = {k for k, _ in program.jobs if self.band.loops[k].extent != 1 and not self.band.loops[k].whole}
        self.writers = [m for m in self.band.members if m.statement.write.tensor == self.tensor.name]
        self.mine = move.region.writes
        # Those of every store to the tensor, in the band's iterators.
        self.all = [tuple(substitute(i, m.iterators) for i in m.statement.write.subscripts) for m in self.writers]

    def cuts(self) -> list[Cut]:
        return [*(Cut(k, self.block) for k in sorted(self._following())), *self._by_subscripts()]

    def _following(self) -> set[int]:
        """The dealt loops that a writer lacks, and on which its place follows from its own, as in a skewed band."""
        rows = ((m, k, m.schedule[k]) for m in self.writers for k in self.dealt)
        return {k for m, k, row in rows if row and row.terms and not any(k in form.iterators for form in m.iterators)}

    def _by_subscripts(self) -> list[Cut]:
        if self.tensor.fractal:
            return self._of_blocks()
        found: list[Cut] = []
        stride: Any = self.tensor.dtype.bits
        for dim in reversed(range(len(self.sizes))):
            if low(stride) >= self.block:
                break
            room = stride * self.sizes[dim]
            if all(size == 1 for size in self.sizes[:dim]):
                room = round_up(room, self.block)
            shared = self._shares_rows(dim)
            digits = None if shared else self._digits(dim, stride, room)
            if digits is None and (run := self._run(dim, stride)) is not None:
                return run
            if shared:
                return [Cut(k, self.block) for k in sorted(self.dealt)]
            found += [Cut(k, self.block) for k in sorted(self._cutting(dim))] if digits is None else digits
            stride *= self.sizes[dim]
        return found

    def _loops(self, indices: Sequence[Expr]) -> set[int]:
        count = len(self.band.loops)
        return {k for index in indices for k in iterators(index) if k < count and self.band.loops[k].extent != 1}

    def _cutting(self, dim: int) -> set[int]:
        """The dealt loops that decide where along this dimension a job stores."""
        loops = self._loops([write[dim] for write in self.all])
        groups = {g for k in loops if (ragged := self.band.loops[k].ragged) for g in ragged.groups}
        return (loops | (groups - self._loops(self.all[0][:dim]))) & self.dealt

    def _shares_rows(self, dim: int) -> bool:
        """Whether jobs may meet in a row that starts at this dimension, though none of its own loops parts them."""
        inner = self._loops([index for write in self.all for index in write[dim:]])
        boxes = all(member.statement.rectangular for member in self.writers)
        for indices in ({write[place] for write in self.all} for place in range(dim)):
            loops = self._loops(list(indices))
            plain = all(isinstance(index, Affine) and index.linear for index in indices) and len(loops) == 1
            apart = plain or (boxes and (not loops & inner or loops <= inner))
            if loops & self.dealt and (len(indices) > 1 or not apart):
                return True
        return False

    def _digits(self, dim: int, stride: Any, room: Any) -> list[Cut] | None:
        """The cuts, if the loops number this dimension as digits do. Gaps then belong to the job before them."""
        cutting, indices = self._cutting(dim), [write[dim] for write in self.all]
        if not cutting:
            return []
        if not self.band.recurrence and not all(member.statement.rectangular for member in self.writers):
            return None  # a triangle's edge may leave any job a short piece of a row
        forms = [index for index in indices if isinstance(index, Affine) and index.linear]
        if len(forms) < len(indices) or any(form.terms != forms[0].terms for form in forms):
            return None
        loops, steps = (*self.band.loops, *self.band.outer), {k: dict(forms[0].terms)[k] for k in forms[0].iterators}
        order = sorted(self._loops(forms), key=lambda k: abs(steps[k]))
        if not order or any((ragged := loops[k].ragged) and ragged.start for k in order):
            return None
        reach: Any = max(form.const for form in forms) - min(form.const for form in forms)
        for k in order:
            if isinstance(reach, Formula) or abs(steps[k]) <= reach:
                return None
            reach += abs(steps[k]) * (loops[k].extent - 1)
        ends = [(abs(steps[k]) * (loops[k].extent - 1) + 1) * stride for k in order]
        # The last job has the rest of the row too, unless the subscript falls, or moves with an outer loop.
        if all(k < len(self.band.loops) and step > 0 for k, step in steps.items()):
            first = min(form.const for form in forms) + sum(step * loops[k].start for k, step in steps.items())
            ends[-1] = room - first * stride
        cuts = (Cut(k, self.block, abs(steps[k]) * stride, end) for k, end in zip(order, ends, strict=True))
        return [cut for cut in cuts if cut.loop in cutting and low(cut.step) < self.block]

    def _run(self, dim: int, stride: Any) -> list[Cut] | None:
        """The cut of the last dimension, if this store leaves no gap along it, whatever others do."""
        (index, *others), loops = {write[dim] for write in self.mine}, self.band.loops
        dense = all(member.statement.rectangular and not member.statement.guard for member in self.writers)
        if others or not dense or stride != self.tensor.dtype.bits or not isinstance(index, Affine) or not index.linear:
            return None
        elsewhere = self._loops([index for write in self.mine for index in write[:dim]])
        for k in sorted(self._loops([index]) - elsewhere):
            if abs(dict(index.terms)[k]) == 1 and not loops[k].ragged and low(loops[k].extent * stride) >= self.block:
                return [Cut(k, self.block, stride, loops[k].extent * stride)] if k in self.dealt else []
        return None

    def _of_blocks(self) -> list[Cut]:
        """In FRACTAL_NZ, the rows of one column of blocks adjoin."""
        forms = [index for index in self.all[0][-2:] if isinstance(index, Affine) and index.plain is not None]
        if len(set(self.all)) > 1 or len(forms) < 2 or forms[1].const % BLOCK:
            return [Cut(k, self.block) for k in sorted(self.dealt)]
        rows, columns = (form.plain or 0 for form in forms)
        step = BLOCK * self.tensor.dtype.bits
        across = Cut(columns, self.block, self.block, self.block << 41, BLOCK)
        down = Cut(rows, self.block, step, self.band.loops[rows].extent * step)
        return [cut for cut in (down, across) if cut.loop in self.dealt]
