"""Ranks the blocks that keep a kernel's result, fit the memories and keep within the grid's limit."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from autotile.backends.triton.configs import MOST_PROGRAMS
from autotile.blocking.body import Body, in_loop
from autotile.blocking.boxes import at
from autotile.blocking.candidates import combinations
from autotile.blocking.coverage import SAMPLES, Coverage
from autotile.blocking.memory import Memories, fullest
from autotile.blocking.roles import Meaning
from autotile.blocking.steps import Priced
from autotile.frontends.triton.launch import Launch
from autotile.targets.schema import Target

# The vector unit's use is an estimate, so blocks must gain 1% for all of its room, and more for its last quarter.
_FOR_ROOM, _SAFE_USE, _FOR_RISK = 0.01, 0.75, 0.3
_FOR_ONE_COPY = 1.03  # where the bus binds, the model sees nothing in a second copy, and a chip may
_DISTINCT = 1.2  # a further choice differs by this factor in some block
_MOST_FAILURES = 64  # blocks in a row that change the result, before only powers of two are tried


class Config(Struct, frozen=True):
    blocks: dict[str, int]
    multibuffer: bool
    cycles: int  # modelled


class Option(NamedTuple):
    """A configuration with the room that it needs."""

    blocks: dict[str, int]
    multibuffer: bool
    cycles: int
    use: float  # the share of its size that the fullest memory needs


class Form:
    """The kernel as it runs where the branches on its blocks go one way."""

    def __init__(self, variant: Coverage, target: Target, touched: Mapping[tuple[str, bool], int]) -> None:
        self.trace, self.target, self.body = variant.trace, target, Body(variant.trace)
        # Only a loop is double-buffered. Without that, cube and vector cores would take turns.
        self.settings = (False, True) if any(tile.access and in_loop(tile) for tile in self.body.tiles) else (False,)
        self.memories = {each: Memories(self.body, target, each) for each in self.settings}
        self.priced = {each: Priced(self.body, target, each, touched) for each in self.settings}
        self._read = sum(count for (_, writes), count in touched.items() if not writes)

    def programs(self, blocks: Mapping[str, Any]) -> Any:
        point = at(self.trace, blocks, 0)
        return math.prod(point(loop.trips) * 1.0 for loop in self.trace.grid)

    def miss_share(self, blocks: Mapping[str, Any]) -> Fraction:
        """Return the share of a product's reads that are first reads, at the target's reference tile."""
        if not (cube := self.target.cube) or not self.body.products:
            return Fraction(1)
        reads = np.min(self.priced[False].work(blocks)) * sum(1 / side for side in cube.reference_tile)
        return Fraction(min(self._read / max(reads, 1), 1)).limit_denominator(1 << 10)


def allows(launch: Launch, blocks: Mapping[str, int], multibuffer: bool, target: Target) -> bool:
    """Whether blocks that were chosen for other arguments will do for these."""
    meaning = Meaning(launch)
    if not (variant := meaning.variant(blocks)) or not meaning.is_kept_by(blocks):
        return False
    point = at(variant.trace, blocks, 0)
    programs = math.prod(point(loop.trips) for loop in variant.trace.grid)
    fits = Memories(Body(variant.trace), target, multibuffer).use(point) <= 1
    return bool(fits and 1 <= programs <= MOST_PROGRAMS and all(map(point, variant.trace.required)))


class Search:
    def __init__(self, meaning: Meaning, target: Target, powers_of_two: bool = False) -> None:
        self.meaning, self.target, self.names = meaning, target, list(meaning.launch.blocks)
        self._forms: dict[Coverage, Form] = {}
        self._kept: dict[tuple[int, ...], bool] = {}
        self.over_the_grid = 0  # the fewest programs of any blocks that were left out for having too many
        body = self.form(meaning.traced).body
        cores = target.cube.cores if target.cube and body.products else target.vector.cores
        blocks = combinations(meaning, body, cores, powers_of_two)
        rows, left = list[Any](), np.ones(len(blocks[self.names[0]]), bool)
        for place in range(len(left))[::-1]:
            if left[place] and (variant := meaning.variant({n: int(column[place]) for n, column in blocks.items()})):
                point, taken = at(variant.trace, blocks, 0), left.copy()
                for guard, holds in variant.trace.guards.items():
                    taken &= (point(guard) != 0) == holds
                left &= ~taken
                rows += self._rows(self.form(variant), {name: column[taken] for name, column in blocks.items()})
            if not left.any():
                break
        table = np.unique(np.hstack(rows), axis=1) if rows else np.zeros((len(self.names) + 4, 0))
        self._table = table[1:, np.argsort(table[0], kind="stable")]  # the blocks, multibuffer, cycles and use

    def form(self, variant: Coverage) -> Form:
        if variant not in self._forms:
            self._forms[variant] = Form(variant, self.target, self._touched)
        return self._forms[variant]

    @cached_property
    def _touched(self) -> dict[tuple[str, bool], int]:
        covered = self.meaning.covered_by_reference(self.meaning.reference)
        sizes = {access.tensor.name: access.tensor.elements for access in self.meaning.traced.trace.accesses}
        found = sorted(covered.tensors.items() if covered else (), key=lambda item: SAMPLES.index(item[0][2]))
        return {(name, writes): min(c.elements, sizes.get(name) or c.elements) for (name, writes, _), c in found}

    def _rows(self, form: Form, blocks: dict[str, Any]) -> Iterator[Any]:
        point, count = at(form.trace, blocks, 0), len(blocks[self.names[0]])
        allowed, programs = np.ones(count, bool), np.broadcast_to(form.programs(blocks), count)
        for condition in form.trace.required:
            allowed &= point(condition) != 0
        if np.any(over := allowed & (programs > MOST_PROGRAMS)):
            self.over_the_grid = int(min(programs[over].min(), self.over_the_grid or math.inf))
        allowed &= (programs >= 1) & (programs <= MOST_PROGRAMS)
        if not allowed.any():
            return
        blocks = {name: column[allowed] for name, column in blocks.items()}
        point, share, ones = at(form.trace, blocks, 0), form.miss_share(blocks), np.ones(allowed.sum())
        for multibuffer in form.settings:
            cycles = ones * form.priced[multibuffer].cycles(blocks, share)
            shares = form.memories[multibuffer].shares(point)
            estimated = shares[self.target.vector.memory]
            rank = cycles * (1 + _FOR_ROOM * estimated + _FOR_RISK * np.maximum(estimated - _SAFE_USE, 0))
            rank *= 1 if multibuffer else _FOR_ONE_COPY
            yield np.vstack([rank, *blocks.values(), ones * multibuffer, cycles, ones * fullest(shares)])

    def _option(self, column: Any) -> Option:
        *values, multibuffer, cycles, use = column.tolist()
        return Option(dict(zip(self.names, map(int, values), strict=True)), bool(multibuffer), int(cycles), use)

    def _valid(self, table: Any) -> Iterator[Option]:
        """Yield those that keep the result, in the table's order."""
        failures = 0
        for option in map(self._option, table.T):
            if (key := tuple(option.blocks.values())) not in self._kept:
                plain = all(n & (n - 1) == 0 or n == self.meaning.reference[k] for k, n in option.blocks.items())
                if failures > _MOST_FAILURES * (1 + 3 * plain) and option.blocks != self.meaning.reference:
                    continue
                self._kept[key] = self.meaning.is_kept_by(option.blocks)
            if self._kept[key]:
                yield option
            failures = 0 if self._kept[key] else failures + 1

    def best(self, count: int, room: Sequence[float] = (1, 1)) -> list[Option]:
        """Return the best choices that differ. `room` is the most use without `multibuffer`, and with it."""
        table = self._table[:, self._table[-1] <= np.where(self._table[-3], room[1], room[0])]
        found: list[Option] = []
        while len(found) < count and (chosen := next(self._valid(table), None)):
            found.append(chosen)
            factors = table[:-3] / np.array(list(chosen.blocks.values()))[:, None]
            differs = (np.maximum(factors, 1 / factors) >= _DISTINCT).any(axis=0)
            table = table[:, differs & (table[-2] >= chosen.cycles)]
        return found

    def smallest(self, count: int) -> list[Option]:
        """Return the choices that need least room, whether they fit or not."""
        ranked = self._valid(self._table[:, np.argsort(self._table[-1], kind="stable")])
        return list(islice(ranked, count))

    def nearest(self, blocks: Mapping[str, int], multibuffer: bool) -> Option | None:
        """Return the choice that fits and differs least from these blocks."""
        table = self._table[:, (self._table[-1] <= 1) & (self._table[-3] >= multibuffer)]
        distances = np.abs(np.log(table[:-3] / np.array([blocks[name] for name in self.names])[:, None])).sum(axis=0)
        return next(self._valid(table[:, np.argsort(distances, kind="stable")]), None)

    def priced(self, blocks: Mapping[str, int], multibuffer: bool) -> Option | None:
        """Return these blocks as a choice, if they are among the candidates."""
        wanted = np.array([*(blocks[name] for name in self.names), multibuffer])[:, None]
        return next(map(self._option, self._table[:, (self._table[:-2] == wanted).all(axis=0)].T), None)
