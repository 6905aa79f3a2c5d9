"""Pads partial tiles to their static shape, with a value that is neutral for the reduction that reads them."""

from __future__ import annotations

from autotile.ir.affine import Affine
from autotile.ir.expr import Expr, Load, Op, identity
from autotile.program.hoisting import loads
from autotile.program.program import Buffer, Operation, Point, Program
from autotile.program.splitting import reduces


def padding(program: Program, point: Point) -> tuple[dict[str, float], dict[int, tuple[int, ...]]]:
    """The value that fills each padded buffer, and by step, the static tile of each loop that an operation covers.

    An operation that no value would leave alone works on the partial tile, as one with a mask does.
    """
    band = program.band
    inputs = {move.buffers[0] for move in loads(program).values() if move.region and not move.region.writes}
    buffers = {buffer.name: buffer for buffer in program.buffers if buffer.name in inputs}
    values: dict[str, float] = {}
    static = {}
    for number, step in enumerate(program.steps if not band.recurrence and not band.mixed else ()):
        action = step.action if isinstance(step, Operation) else None
        if not action or not action.reduction or action.guard or not action.member.statement.rectangular:
            continue
        operands = _factors(action.value) if action.reduction == "add" else [action.value]
        loaded = [each for each in operands if isinstance(each, Load) and each.tensor in buffers]
        neutral = {load.tensor: identity(action.reduction, load.dtype) for load in loaded}
        if len(loaded) < len(operands) or any(values.get(name, value) != value for name, value in neutral.items()):
            continue
        level = max(level for _, level in step.around) if step.around else 0
        granules = tuple(
            point[k][level]
            if reduces(action.member, k) and all(_runs_along(buffers[load.tensor], k, level) for load in loaded)
            else 1
            for k in range(len(band.loops))
        )
        if max(granules, default=1) > 1 and all(isinstance(s, Affine) for load in loaded for s in load.subscripts):
            values |= neutral
            static[number] = granules
    packed = (buffer.name for buffer in program.buffers if program.counts(buffer.packed, point))
    return dict.fromkeys(packed, 0) | values, static


def _factors(value: Expr) -> list[Expr]:
    """Casts aside, since they keep a 0."""
    if isinstance(value, Op) and value.op in ("mul", "cast"):
        return [factor for arg in value.args for factor in _factors(arg)]
    return [value]


def _runs_along(buffer: Buffer, loop: int, level: int) -> bool:
    """Whether one of its dimensions is just that loop's tile."""
    dims = [dim for dim in buffer.dims if loop in dim.span.loops]
    if len(dims) != 1 or dims[0].level != level or dims[0].span.gathered:
        return False
    form, *others = dims[0].span.forms
    return not others and isinstance(form, Affine) and form.plain == loop
