"""Which blocks leave a kernel's result as it is, and what that asks of each."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

from autotile.blocking.boxes import at, extents
from autotile.blocking.coverage import SAMPLES, Coverage, Covered, TooManyTiles
from autotile.blocking.hazards import hazards
from autotile.errors import InputError
from autotile.frontends.triton.launch import Launch
from autotile.frontends.triton.symbols import atoms

_MOST_TRACES = 24  # ways in which branches on the blocks can go, and attempts that fail
_USUAL = 64  # a block at which to look at a kernel first


class Role(NamedTuple):
    """What a block may be: anything; only some values; a divisor of `extent`; `extent` or more; or as given."""

    kind: Literal["free", "tied", "divides", "covers", "kept"]
    extent: int = 0
    cause: str = ""

    def __str__(self) -> str:
        return {
            "free": "is free",
            "tied": "takes only some values",
            "divides": f"must divide {self.extent:,}",
            "covers": f"must cover {self.extent:,}",
            "kept": f"is kept at {self.extent:,}",
        }[self.kind] + (f": {self.cause}" if self.cause else "")


class Meaning:
    """Compares blocks with a `reference`: the author's values, or else each block's whole extent."""

    def __init__(self, launch: Launch, varied: Collection[str] = ()) -> None:
        """The `varied` blocks may change the result, since the host allows for them."""
        self.launch, self.varied = launch, frozenset(varied)
        self.variants: list[Coverage] = []
        self._attempts = 0
        self._references: dict[tuple[int, ...], Covered | None] = {}
        self.reference: dict[str, int] = {}
        self._traced(first := dict.fromkeys(launch.blocks, _USUAL) | launch.authors)
        with suppress(InputError):  # a branch on a block may hide its extent
            self._traced(dict.fromkeys(launch.blocks, 1))
        self._extents = {
            name: {each: v.trace for v in self.variants for each in extents(v.trace, v.boxes, name)}
            for name in launch.blocks
        }
        self.reference = first
        for _ in range(2):  # one block may be the extent of another
            self.reference = {name: launch.authors.get(name) or self._whole(name) for name in launch.blocks}
        self.traced = self.variant(self.reference) or self._traced(self.reference)
        for variant in self.variants:
            self._keep_hazards(variant)
        self.roles = {name: self._role(name) for name in launch.blocks}

    def _traced(self, blocks: Mapping[str, int]) -> Coverage:
        if not (found := self._known(blocks)):
            self._attempts += 1
            self.variants.append(found := Coverage(self.launch.trace(blocks)))
            if self.reference:
                self._keep_hazards(found)
        return found

    def _keep_hazards(self, variant: Coverage) -> None:
        point = at(variant.trace, self.reference, SAMPLES[0])
        for name, cause in hazards(variant.trace, point, lambda n: max(self.extents(n, SAMPLES[0]), default=1 << 40)):
            variant.trace.kept.setdefault(name, cause)

    def _known(self, blocks: Mapping[str, int]) -> Coverage | None:
        for variant in self.variants:
            point = at(variant.trace, blocks, 0)
            if all(bool(point(guard)) == holds for guard, holds in variant.trace.guards.items()):
                return variant
        return None

    def variant(self, blocks: Mapping[str, int]) -> Coverage | None:
        """Return the kernel as it runs at these blocks, or None if it does not."""
        with suppress(InputError):
            return self._traced(blocks) if self._attempts < _MOST_TRACES else self._known(blocks)
        return None

    def extents(self, name: str, sample: int, only: bool | None = None) -> list[int]:
        """Return the lengths that the block cuts: all, or `only` those that are masked, or those that are not."""
        wanted = ((each.length, trace) for each, trace in self._extents[name].items() if only in (None, each.masked))
        found = (int(at(trace, self.reference, sample)(length)) for length, trace in wanted)
        return sorted({length for length in found if 0 < length < 1 << 62})

    def _whole(self, name: str) -> int:
        if masked := self.extents(name, SAMPLES[0], only=True):
            return max(masked)
        if whole := math.gcd(*self.extents(name, SAMPLES[0])):
            return whole
        raise self._needs_value(name, "no mask or loop shows what it must cover")

    def _needs_value(self, name: str, cause: str) -> InputError:
        advice = f"give its value with --arg {name}=N"
        return InputError(f"{name} cannot be chosen: {cause}; {advice}", self.launch.kernel.place())

    def _covered(self, blocks: Mapping[str, int]) -> Covered | None:
        with suppress(TooManyTiles):
            return variant.at(blocks) if (variant := self.variant(blocks)) else None
        return None

    def covered_by_reference(self, blocks: Mapping[str, int]) -> Covered | None:
        reference = {name: blocks[name] if name in self.varied else value for name, value in self.reference.items()}
        if (key := tuple(reference.values())) not in self._references:
            self._references[key] = self._covered(reference)
        return self._references[key]

    def is_kept_by(self, blocks: Mapping[str, int]) -> bool:
        """Whether the kernel gives the reference's result at these blocks, but for the rounding of sums."""
        changed = {name for name, value in blocks.items() if value != self.reference[name]} - self.varied
        if not changed:
            return self.variant(blocks) is not None
        if not (variant := self.variant(blocks)) or changed & {*variant.trace.kept, *self.traced.trace.kept}:
            return False
        ours, theirs = self._covered(blocks), self.covered_by_reference(blocks)
        if not ours or not theirs or ours.tensors != theirs.tensors:
            return False
        return not changed & {*variant.trace.exact, *self.traced.trace.exact} & (ours.partial | theirs.partial)

    def _role(self, name: str) -> Role:
        """A few values tell the kind. Each set of blocks that is offered is still checked by itself."""
        trace, value = self.traced.trace, self.reference[name]
        if name in self.varied:
            return Role("free", cause="as --vary says")
        if name in trace.kept:
            return self._kept(name, trace.kept[name])

        def holds(other: int) -> bool:
            return other != value and other > 0 and self.is_kept_by(self.reference | {name: other})

        lengths = self.extents(name, SAMPLES[0]) or [value]
        loops = self.extents(name, SAMPLES[0], only=False) or lengths
        shortest, longest, cause = loops[0], lengths[-1], trace.exact.get(name, "")
        odd = next(n for n in range(max(shortest // 3, 3) | 1, 1 << 62, 2) if all(length % n for length in lengths))
        if odd < longest and holds(odd) and holds(odd // 4 | 1 if odd > 16 else odd):
            return Role("free")
        if any(holds(n * value) for n in (3, 5) if n * value < longest and longest % (n * value)):
            return Role("tied")
        common = math.gcd(*loops)
        halves = (common // factor for factor in (2, 3, 5, 7) if common % factor == 0)
        if any(holds(n) or n == value for n in halves):
            return Role("divides", common, cause)
        if any(atoms(each.length, "data") for each in self._extents[name]):
            return self._kept(name, "what it must cover is read from a tensor")
        if holds(most := max(longest, value) + 16) or (longest == value and cause):
            enough = longest if longest == value or holds(longest) else most
            least = _least(lambda n: n == value or holds(n), enough)
            return Role("covers", least, cause) if least > 1 else Role("free")
        if name not in self.launch.authors and self._extents[name]:
            return Role("divides", value, cause)
        return self._kept(name, cause or "other values change which elements are read or written")

    def _kept(self, name: str, cause: str) -> Role:
        if name not in self.launch.authors:
            raise self._needs_value(name, cause)
        return Role("kept", self.reference[name], cause)


def _least(holds: Callable[[int], bool], enough: int) -> int:
    """Return the least value from which on a condition holds. Mostly that is `enough` itself."""
    if enough == 1 or not holds(enough - 1):
        return enough
    return bisect_left(range(enough - 1), True, lo=1, key=holds)
