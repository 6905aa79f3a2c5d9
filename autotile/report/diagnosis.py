"""Says why nothing fits, and what would."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction

from msgspec import structs

from autotile.errors import Infeasible
from autotile.ir.pins import TilePin
from autotile.ir.timetable import BufferUsageTimetable
from autotile.model.limits import Limit
from autotile.model.model import Model
from autotile.program.addresses import crowded_memory
from autotile.program.lifetimes import with_copies
from autotile.program.program import Point
from autotile.search.constants import allowed_in
from autotile.search.failures import BadTiles, NothingFits
from autotile.search.fitting import least_points
from autotile.search.parts import Parts

_MAX_LISTED = 12


@contextmanager
def explaining_failure() -> Iterator[None]:
    """Add the cause and advice to a failure of the search inside."""
    try:
        yield
    except Infeasible as error:
        raise explained(error) from None


def explained(error: Infeasible) -> Infeasible:
    """Return the error with its cause in numbers, and with the nearest tiles that fit."""
    if not isinstance(error, BadTiles) or not (parts := error.parts):
        return error
    cause = diagnose(error.model, bool(parts.pins.fix), error.index) if isinstance(error, NothingFits) else error
    return Infeasible(f"{cause}\n  {advice(parts)}")


def diagnose(model: Model, has_pins: bool, index: int | None) -> str:
    """Return why even the smallest tiles do not fit. `index` is the band's number, if the kernel has others."""
    several = index is not None
    options = least_points(model)
    point = next((p for p in options if all(limit.kind != "partial sums" for limit, _ in model.broken(p))), options[0])
    names = [member.statement.name for member in model.program.band.members]
    band = f" in band {index} ({' '.join(names) if len(names) < 5 else f'{names[0]} to {names[-1]}'})" * several
    levels = model.program.levels_used(point)
    smallest = zip(model.loops, point, strict=False)
    tiles = " ".join(f"{loop.name}={','.join(map(str, sizes[:levels]))}" for loop, sizes in smallest)
    headline, *details = _cause(model, point)
    lines = [f"nothing fits{band}: {headline}"]
    lines.append(f"  at the smallest tiles{' that the pins allow' * has_pins}: {tiles or 'there is no loop'}")
    lines += details
    lines += [f"  {loop.name} stays whole because {loop.whole}" for loop in model.loops if loop.whole]
    if point != options[0]:
        lines.append("  the reduction stays whole because another loop's two tiles differ")
    if several and has_pins:
        lines.append("  a pin holds in every band that has its loop; BAND.LOOP pins one band, as in --fix 0.m=128")
    return "\n".join(lines)


def breach(model: Model, limit: Limit, value: Fraction) -> str:
    """What is wrong where a limit has this value."""
    if limit.kind == "partial sums":
        outer, inner = model.program.levels[:2]
        return (
            f"while the reduction is split in {outer}, every other loop needs equal {outer} and {inner} tiles, "
            "since partial sums stay in the accumulator"
        )
    if limit.kind == "instruction":
        return f"{math.ceil(value)} {limit.name}, and an instruction takes {limit.bound}"
    if limit.kind == "whole blocks":
        return f"stores write whole blocks, and in {limit.name} a core would overwrite results of another"
    if limit.kind == "scratch":
        return f"the scratch of {limit.name} is too small for the buffers within it"
    if limit.kind == "structure":
        return "a pinned hoist needs several tiles of a loop within each part, and the other pins leave one"
    return f"{limit.name} needs {math.ceil(value)} B and has {limit.bound} B"


def _cause(model: Model, point: Point) -> Iterator[str]:
    """Yield a headline, then lines of detail."""
    program, copies = model.program, model.copies.at(point)
    broken = sorted(model.broken(point), key=lambda pair: pair[0].kind in ("structure", "whole blocks"))
    limit, value = broken[0] if broken else (None, Fraction())
    if limit and limit.kind not in ("capacity", "scratch"):
        yield breach(model, limit, value)
        return
    name = limit.name if limit else crowded_memory(program, point, copies, model.target)
    if name is None:
        yield model.unwritable(point) or "the search found no tiling that it could place"
        return
    memory = model.target.memory[name]
    buffers = zip(with_copies(program, copies)[0], program.sizes(point), strict=True)
    sized = [(buffer, size) for buffer, size in buffers if buffer.memory == name]
    hosted = not (limit and limit.kind == "capacity") and any(buffer.in_scratch for buffer, _ in sized)
    counted = {buffer.name: (buffer, size) for buffer, size in sized if buffer.in_scratch == hosted}
    table = BufferUsageTimetable((b.name, name, size * b.copies, b.alloc, b.erase) for b, size in counted.values())
    need, room = table.peak[name], sum(map(len, memory.free))
    room = sum(size for buffer, size in sized if not buffer.tensor) if hosted else room
    reserved = f" ({memory.bytes} B less {memory.bytes - room} B reserved)" if memory.reserved and not hosted else ""
    unplaced = "" if need > room else ", but not in ranges that hold each buffer whole"
    yield f"{'the scratch of ' * hosted}{name} needs {need} B and has {room} B{reserved}{unplaced}"
    live = [counted[buffer] for buffer in table.live(name, table.peak_step[name])]
    live.sort(key=lambda item: -item[0].copies * item[1])
    yield f"  live in {name} at the peak:"
    for buffer, size in live[:_MAX_LISTED]:
        count = f"{buffer.copies} {'copy' if buffer.copies == 1 else 'copies'}"
        yield f"    {buffer.name} {buffer.dtype}{program.shape(buffer, point)}: {count} of {size} B"
    if len(live) > _MAX_LISTED:
        yield f"    and {len(live) - _MAX_LISTED} more"
    if sum(size for _, size in live) <= room < need:
        yield f"  with one copy of each (--copies {name}=1) these would take {sum(size for _, size in live)} B"


def advice(parts: Parts) -> str:
    pins = parts.pins.fix
    programs = [parts[band].program for band in parts.bands]
    found = [(loop.name, g) for p in programs for loop, g in zip(p.band.loops, p.granules, strict=True)]
    granules = [max((granule for name, granule in found if name == pin.loop), default=1) for pin in pins]

    def fits(tried: Sequence[TilePin]) -> bool:
        return parts.fit(parts.space.pinning(fix=tuple(tried)))

    ruled = (allowed_in(parts.space.rules, parts.analysis.kernel, program) for program in programs)
    known = list(itertools.chain(parts.space.rules.allowed, *ruled))

    def allowed(pin: TilePin, tile: int) -> bool:
        rules = (rule for rule in known if rule.loop in (None, pin.loop) and rule.level is None)
        return all(tile in rule.values for rule in rules if None in (rule.band, pin.band) or rule.band == pin.band)

    if pins and (nearest := nearest_pins(pins, granules, fits)):
        options = []
        for pin in nearest:
            lowered = (next((n for n in range(size, 0, -1) if allowed(pin, n)), size) for size in pin.sizes)
            options.append(f"--fix {pin.key}={','.join(map(str, lowered))}")
        return f"the nearest tiles that fit: {' '.join(options)}"
    if pins and fits(()):
        return "no smaller pins fit either, but the kernel does without them"
    if parts.fit(parts.loosest):
        return "no tiles fit with the other pins, but the kernel does without them"
    return "no tiles are small enough"


def nearest_pins(
    pins: Sequence[TilePin], granules: Sequence[int], fits: Callable[[Sequence[TilePin]], bool]
) -> Sequence[TilePin] | None:
    """Shrink the one tile that gives way least. Failing that, halve the largest until they fit, then regrow."""
    places = [(number, level) for number, pin in enumerate(pins) for level in range(len(pin.sizes))]

    def changed(current: Sequence[TilePin], number: int, level: int, tile: int) -> Sequence[TilePin]:
        tied = len(set(pins[number].sizes)) == 1  # levels that were equal stay so, for the GEMM rule's sake
        sizes = tuple(
            tile if place == level or tied else (min if place > level else max)(size, tile)
            for place, size in enumerate(current[number].sizes)
        )
        return [*current[:number], structs.replace(current[number], sizes=sizes), *current[number + 1 :]]

    def largest(current: Sequence[TilePin], number: int, level: int) -> Sequence[TilePin] | None:
        asked = pins[number].sizes[level]
        if fits(found := changed(current, number, level, asked)):
            return found
        sizes = range(granules[number], asked, granules[number])
        count = bisect.bisect(sizes, False, key=lambda tile: not fits(changed(current, number, level, tile)))
        return changed(current, number, level, sizes[count - 1]) if count else None

    options = [found for place in places if (found := largest(pins, *place))]
    if options:
        return max(options, key=lambda found: math.prod(found[number].sizes[level] for number, level in places))
    current = pins
    while not fits(current):
        blocks = {(number, level): current[number].sizes[level] // granules[number] for number, level in places}
        number, level = max(blocks, key=blocks.__getitem__, default=(-1, 0))
        if blocks.get((number, level), 0) <= 1:
            return None
        current = changed(current, number, level, blocks[number, level] // 2 * granules[number])
    for place in places:
        current = largest(current, *place) or current
    return current
