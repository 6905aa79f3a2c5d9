"""The variables that say how many copies each buffer has, and what the buffers then take of each memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from operator import itemgetter

from autotile.model.algebra import ONE, Poly, Single, Terms, product, total
from autotile.program.program import Buffer, Move, Point, Program, Shape, TileLoop

_MAX_VARIABLES, _MAX_IN_ALL = 4, 10  # of one memory, and of a band

# A shape; the variable that must say one copy; and the variable that must say several, for a result to go elsewhere.
_Claim = tuple[Shape, tuple[TileLoop, ...], int | None, int | None]


class Copies:
    """Each flexible buffer has a variable. Where a memory has many, those of one shape and direction share one.

    In a mixed band a memory has two: for the buffers inside the reduction, and for the rest.
    """

    def __init__(self, program: Program, terms: Terms) -> None:
        self.program, self.terms = program, terms
        stored = {step.buffers[0] for step in program.steps if isinstance(step, Move) and step.stores}
        stepping = {name for step in program.steps if step.slot == len(program.band.stepped) for name in step.buffers}
        flexible: dict[str, list[Buffer]] = defaultdict(list)
        for buffer in (buffer for buffer in program.buffers if buffer.flexible):
            flexible[buffer.memory].append(buffer)
        many = sum(min(len(in_memory), _MAX_VARIABLES) for in_memory in flexible.values()) > _MAX_IN_ALL
        self.variable: dict[str, int] = {}
        self.most: dict[int, int] = {}  # by variable
        self.memory: dict[int, str] = {}
        for in_memory in flexible.values():
            first = 2 * len(program.band.loops) + len(self.most)
            kinds: dict[object, int] = {}
            for buffer in sorted(in_memory, key=lambda buffer: -len(buffer.dims)):
                alike = many or len(in_memory) > _MAX_VARIABLES
                kind: object = (buffer.dims, buffer.name in stored) if alike else buffer.name
                if program.stages:
                    kind = buffer.name in stepping
                self.variable[buffer.name] = first + kinds.setdefault(kind, min(len(kinds), _MAX_VARIABLES - 1))
                self.most[self.variable[buffer.name]] = buffer.copies
                self.memory[self.variable[buffer.name]] = buffer.memory

    def at(self, point: Point) -> list[int]:
        return [point[self.variable[b.name]][0] if b.flexible else b.copies for b in self.program.buffers]

    def single(self, buffer: Buffer, wanted: bool = True) -> Poly:
        """1 if whether it has one copy equals `wanted`, else 0."""
        if buffer.flexible:
            return self.terms(Single(self.variable[buffer.name], wanted))
        return ONE if (buffer.copies == 1) == wanted else Poly()

    def bits(self, buffer: Buffer) -> Poly:
        """Of all its copies."""
        copies = ONE + self.single(buffer, False) * (buffer.copies - 1)
        return self._elements(buffer.dims, buffer.packed) * copies * buffer.dtype.bits

    def _elements(self, dims: Shape, packed: tuple[TileLoop, ...]) -> Poly:
        return self.terms.elements(dims) * product([self.terms(self.program.trips(pair)) for pair in packed])

    def peaks(self, memory: str, in_scratch: bool = False) -> list[Poly]:
        """In bits, for each set of buffers that are live together and that no other set contains."""
        program = self.program
        held = tuple((n, b) for n, b in enumerate(program.buffers) if b.memory == memory and b.in_scratch == in_scratch)
        variables = (self.variable.get(buffer.name) for _, buffer in held)
        packed = (program.trips(pair) for _, buffer in held for pair in buffer.packed)
        return self.terms.kept((held, program.in_place, *variables, *packed), lambda: list(self._peaks(held)))

    def _peaks(self, held: Iterable[tuple[int, Buffer]]) -> Iterator[Poly]:
        buffers = self.program.buffers
        in_place = {overwrite.operand: overwrite for overwrite in self.program.in_place}
        lasting: Counter[_Claim] = Counter()  # bits an element, if each buffer has as many copies as it may
        events: list[tuple[int, int, _Claim]] = []
        for number, buffer in held:
            claim: _Claim = (buffer.dims, buffer.packed, self.variable.get(buffer.name), None)
            bits, erase = buffer.dtype.bits, buffer.erase
            if buffer.copies > 1:
                lasting[claim] += bits * buffer.copies
                if not buffer.flexible:
                    continue
            if overwrite := in_place.get(number):
                erase = overwrite.step
                if result := self.variable.get(buffers[overwrite.result].name):
                    events += [(erase, bits, (*claim[:3], result)), (erase + 1, -bits, (*claim[:3], result))]
            events += [(buffer.alloc, bits, claim), (erase, -bits, claim)]

        live: dict[_Claim, int] = defaultdict(int)
        peaks: list[dict[_Claim, int]] = []
        rising = False
        for _, bits, claim in sorted(events, key=itemgetter(0, 1)):
            if rising and bits < 0 and not any(_within(live, peak) for peak in peaks):
                peaks = [peak for peak in peaks if not _within(peak, live)] + [{c: n for c, n in live.items() if n}]
            rising = bits > 0
            live[claim] += bits
        for peak in peaks or [{}] * bool(lasting):
            yield total([self._claimed(claim, peak.get(claim, 0), lasting[claim]) for claim in {**peak, **lasting}])

    def _claimed(self, claim: _Claim, single: int, several: int) -> Poly:
        """Written so that a variable which is still open gives the bound of one copy, and not of none."""
        dims, packed, variable, result = claim
        if result is not None:
            bits = (
                self.terms(Single(result, False)) * (ONE if variable is None else self.terms(Single(variable))) * single
            )
        elif variable is None:
            bits = ONE * (single + several)
        else:
            bits = self.terms(Single(variable, False)) * (several - single) + single
        return self._elements(dims, packed) * bits


def _within(claims: dict[_Claim, int], others: dict[_Claim, int]) -> bool:
    return all(bits <= others.get(claim, 0) for claim, bits in claims.items())
