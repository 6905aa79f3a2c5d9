"""Has Huawei's compiler confirm choices of blocks, and looks further where it refuses them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autotile.blocking.reasons import named
from autotile.blocking.search import Config, Option, Search
from autotile.codegen.triton.trial import compiler_verdicts
from autotile.errors import CheckFailed
from autotile.frontends.triton.excerpt import KERNEL, excerpt, spelled_type
from autotile.frontends.triton.launch import Launch
from autotile.frontends.triton.trace import Tensor
from autotile.ir.dtypes import DType, bool_

_ROUNDS = 8
_BEYOND = 1.5  # blocks up to this far over the estimated room are worth a try, where none is within it
_BACK_OFF = 0.9  # of the room that refused blocks were estimated to need


def faults(launch: Launch, options: Sequence[Option | Config], chip: str) -> list[str | None]:
    """Return why the compiler refuses each, or None where it compiles with its buffering."""
    calls = []
    for option in options:
        values = launch.values(option.blocks)
        arguments = [_sent(values[parameter.arg]) for parameter in launch.kernel.parameters]
        calls.append({"name": KERNEL, "arguments": arguments, "multibuffer": option.multibuffer})
    verdicts = compiler_verdicts(excerpt(launch.kernel), chip, calls)
    lost = "it fits only without double buffering"
    return [lost if verdict.get("fell_back") else verdict.get("error") for verdict in verdicts]


def _sent(value: Any) -> Any:
    if isinstance(value, Tensor):
        return {"pointer": "bool" if value.dtype == bool_ else spelled_type(value.dtype)}
    return {"type": spelled_type(value)} if isinstance(value, DType) else value


def confirmed(search: Search, count: int, chip: str) -> tuple[list[Option], list[str]]:
    """Return the best choices that the compiler builds, and a sentence for each that it refused."""
    verdicts: dict[str, str | None] = {}
    passed: list[Option] = []
    room = [1.0, 1.0] if search.best(1) else [_BEYOND, _BEYOND]
    for last in (False,) * _ROUNDS + (True,):
        wanted = search.smallest(count) if last else search.best(count, room)
        if new := [option for option in wanted if _text(option) not in verdicts]:
            verdicts |= zip(map(_text, new), faults(search.meaning.launch, new, chip), strict=True)
        passed += [option for option in new if not verdicts[_text(option)]]
        refused = [option for option in wanted if verdicts[_text(option)]]
        if passed and (len(passed) >= count or not refused):
            break
        for option in refused:
            room[option.multibuffer] = min(room[option.multibuffer], option.use * _BACK_OFF)
    refusals = [f"The compiler refuses {blocks}: {fault}." for blocks, fault in verdicts.items() if fault]
    if refusals and not passed:
        raise CheckFailed(f"none of {len(refusals)} choices of blocks compiles. {refusals[-1]}")
    return sorted(passed, key=lambda option: option.cycles)[:count], refusals


def _text(option: Option) -> str:
    return named(option.blocks | {"multibuffer": option.multibuffer})
