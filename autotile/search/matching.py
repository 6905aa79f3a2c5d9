"""Matches pins to bands: which of them meet something in a band, and whether each did somewhere in the plan."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from autotile.errors import Error, Infeasible, InputError, unknown
from autotile.ir.kernel import Kernel
from autotile.ir.pins import EVERY_BUFFER, NAMED, NONE, Pins, TilePin, band_number
from autotile.ir.space import Needs, Space
from autotile.program.hoisting import indexing, loads, unhoistable
from autotile.program.program import Program
from autotile.targets.schema import Target

Pin = TilePin | str  # a tile pin, or one name of another pin
_MIXED = "--mixed"


def names_band(pin: Pin) -> bool:
    return (pin.band if isinstance(pin, TilePin) else band_number(pin)) is not None


def band_pins(pins: Pins) -> set[Pin]:
    """Return the pins that name their band."""
    return {*filter(names_band, pins.fix), *pins.band_keys}


def applies(pin: TilePin, program: Program, index: int) -> bool:
    """Whether the band takes the whole of this pin."""
    if pin.band not in (None, index):
        return False
    if any(loop.name == pin.loop for loop in program.band.outer):
        return set(pin.sizes) == {1}
    deep_enough = pin.level in program.levels if pin.level else len(pin.sizes) <= len(program.levels)
    return deep_enough and pin.loop in program.band.names


def pins_met(pins: Pins, program: Program, index: int) -> frozenset[Pin]:
    """Return the pins that find something to pin in this band. A cut must not lose any."""
    names = {*program.band.names, *(buffer.name for buffer in program.buffers)}
    names |= {move.region.tensor.name for move in loads(program).values() if move.region}
    memories = (buffer.memory for buffer in program.buffers)
    names |= {f"{index}.{name}" for name in (*names, *memories, EVERY_BUFFER, NONE)}
    mixed = [_MIXED] if pins.mixed and program.stages else []
    tiles = (pin for pin in pins.fix if applies(pin, program, index))
    return frozenset([*tiles, *names.intersection(pins.names), *mixed])


def check_cuts(pins: Pins, kernel: Kernel) -> None:
    _check_known("statement", pins.cut or (), [statement.name for statement in kernel.statements])


def check_all_met(space: Space, programs: Sequence[Program], kernel: Kernel, target: Target) -> None:
    """Raise if a pin or a need names something that these bands lack, or has no effect on them."""
    pins = space.pins
    for key in pins.band_keys:
        index = _existing_band(key, band_number(key) or 0, programs)
        try:
            _check_met(pins.only(index), programs[index : index + 1], kernel, target)
        except Error as error:
            raise type(error)(f"in band {index}, {error}") from None
    for pin in pins.fix:
        _check_tile_pin(pin, programs)
    _check_needs(space.needs, programs, kernel, target)
    _check_met(pins.in_band(None), programs, kernel, target)


def _existing_band(key: str, index: int, programs: Sequence[Program]) -> int:
    if index >= len(programs):
        raise InputError(f"the pin {key} names band {index}, and the last is {len(programs) - 1}")
    return index


def _loops(programs: Iterable[Program]) -> list[str]:
    return [loop.name for program in programs for loop in (*program.band.outer, *program.band.loops)]


def _check_tile_pin(pin: TilePin, programs: Sequence[Program]) -> None:
    if any(applies(pin, program, index) for index, program in enumerate(programs)):
        return
    named = programs if pin.band is None else [programs[_existing_band(pin.key, pin.band, programs)]]
    _check_known("loop", [pin.loop], _loops(named))
    levels = max((program.levels for program in named if pin.loop in _loops([program])), key=len)
    if pin.level and pin.level not in levels:
        raise unknown("level", pin.level, levels)
    if len(pin.sizes) > len(levels):
        raise InputError(f"the pin {pin.key} gives {len(pin.sizes)} tiles, and the levels are {', '.join(levels)}")
    raise Infeasible(f"{pin.loop} cannot be tiled: a dependence cycle lies inside it, so it runs around the bands")


def _check_needs(needs: Needs, programs: Sequence[Program], kernel: Kernel, target: Target) -> None:
    _check_known("tensor", needs.queues, kernel.tensors)
    for term in needs.scratch:
        _check_known("memory", [term.memory], target.tiled_memory)
        _check_known("loop", term.loops, _loops(programs))
        if not any(term in program.scratch for program in programs):
            loops_too = f" and has the loops of the scratch {term}" if term.loops else ""
            raise InputError(f"no band uses {term.memory}{loops_too}")


def _check_met(pins: Pins, programs: Sequence[Program], kernel: Kernel, target: Target) -> None:
    buffers = [buffer.name for program in programs for buffer in program.buffers]
    known = {
        "loop": _loops(programs),
        "tensor": list(kernel.tensors),
        "tensor or buffer": [*kernel.tensors, *buffers],
        "memory or buffer": [*target.tiled_memory, *buffers],
    }
    for field, kind in NAMED.items():
        wildcards = [EVERY_BUFFER] if "buffer" in kind else []
        what = "tensor" if kind == "tensor or buffer" else kind
        _check_known(what, set(getattr(pins, field) or ()).difference(wildcards), known[kind])
    if cause := next(_without_effect(pins, programs), None):
        raise Infeasible(cause)


def _check_known(what: str, names: Iterable[str], known: Collection[str]) -> None:
    if strange := set(names).difference(known):
        raise unknown(what, min(strange), known)


def _without_effect(pins: Pins, programs: Sequence[Program]) -> Iterator[str]:
    """Yield a reason for each pin that names something real, and yet changed nothing."""
    for name, parts in pins.split.items():
        if parts > 1 and not any(name in program.band.names for program in programs):
            yield f"{name} cannot be split: a dependence cycle lies inside it, so it runs around the bands"
    moves = [move for program in programs for move in loads(program).values()]
    for name in (name for name, count in pins.hoist.items() if count and name != EVERY_BUFFER):
        named = [move for move in moves if move.region and name in (move.region.tensor.name, move.buffers[0])]
        if not any(move.hoisted for move in named):
            reasons = (reason for program in programs if (reason := unhoistable(program, name)))
            otherwise = "no tile loop lies around its transfer" if named else "it is never loaded"
            yield f"{name} cannot be hoisted: {next(reasons, otherwise)}"
    on_cube = [move for p in programs if p.matrix for move in loads(p).values() if p.matrix[2] in indexing(move)]
    for name in pins.bypass or ():
        if not any(name in program.layout.bypass for program in programs):
            operands = dict.fromkeys(move.region.tensor.name for move in on_cube if move.region)
            if name in operands:
                yield f"{name} has no memory to skip: the cube reads it where it is staged"
            else:
                yield f"{name} has no memory to skip: the cube's operands are {', '.join(operands) or 'none'}"
    for name in pins.transpose:
        if not any(buffer.transposed and buffer.tensor == name for program in programs for buffer in program.buffers):
            yield f"{name} cannot be transposed: only a tile that is loaded and never written can be"
    if pins.dense and not any(program.dense for program in programs):
        yield "no rows can be dense: that takes short rows, whole and contiguous in every operand, and none broadcast"
