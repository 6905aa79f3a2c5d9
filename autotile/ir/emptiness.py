"""Whether a set is empty, asked of isl once for all sizes.

Dependences and bounds come down to that. A question is a function that makes the set from some of isl's texts. When it
has come with a few different constants in those, isl finds all the constants for which the set has points. That is
exact, and any later size only tests a few inequalities.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import islpy as isl

from autotile.errors import TooHard
from autotile.ir.affine import Affine
from autotile.ir.isl import PARAM, Isl, inequalities
from autotile.recent import Recent


class Difference(NamedTuple):
    """What one set or map has, and another lacks. To see whether that is empty, isl need not work it out."""

    part: Any
    whole: Any

    def is_empty(self) -> bool:
        return bool(self.part.is_subset(self.whole))

    def params(self) -> Any:
        return self.part.subtract(self.whole).params()


Question = Callable[..., isl.Set | isl.Map | Difference]
_Cases = list[tuple[Affine, ...]]  # the set has points where all of one case's sides are at least 0

_CONSTANT = re.compile(r"\b(?!1\b)([1-9]\d*)\b(?!\s*\*)")  # not a coefficient. 0 and 1 are seldom sizes
_NOT_LINEAR = re.compile(r"floor|ceil|mod|exists|[%/]|\*\s*[-(\d]|\d\s*\(")
_ONE_BY_ONE = 4  # to answer at so many sizes takes about as long as for all
_STEPS_FOR_ALL, _MAX_CASES = 20_000, 64  # beyond these, to ask at each size is quicker

_AT_SOME = Recent[dict[tuple[int, ...], bool]](most=1 << 9, weight=lambda _: 1)  # answers, by the constants
_AT_ALL = Recent[_Cases | None](most=1 << 12, weight=lambda cases: 8 + sum(map(len, cases or ())))


def is_empty(context: Isl, question: Question, *given: Hashable) -> bool:
    """Return whether `question(context, *given)` is empty. Each string that it is given must be a set or a map."""

    def directly() -> bool:
        return question(context, *given).is_empty()

    # In a fresh context, the steps that a hard question takes must not depend on what other kernels have asked.
    if context.fresh or context.symbols or not (found := _with_parameters(given)):
        return directly()
    form, constants = found
    answers = _AT_SOME.get((question, form), dict)
    if constants not in answers and len(answers) < _ONE_BY_ONE:
        answers[constants] = directly()
    if constants in answers:
        return answers[constants]
    if (cases := _AT_ALL.get((question, form), partial(_cases, context, question, form))) is None:
        return directly()
    return not any(all(side.evaluate(constants) >= 0 for side in sides) for sides in cases)


@lru_cache(maxsize=64)
def _with_parameters(given: tuple[Hashable, ...]) -> tuple[tuple[Hashable, ...], tuple[int, ...]] | None:
    """Return the texts with a parameter for each distinct constant, and those constants. None if any is not linear."""
    if any(isinstance(text, str) and (text[0] != "{" or _NOT_LINEAR.search(text)) for text in given):
        return None
    names: dict[str, str] = {}
    rename = partial(_CONSTANT.sub, lambda constant: names.setdefault(constant[0], f"_p{len(names)}"))
    renamed = [rename(each) if isinstance(each, str) else each for each in given]
    declared = f"[{', '.join(names.values())}] -> "
    return tuple(declared + each if isinstance(each, str) else each for each in renamed), tuple(map(int, names))


def _cases(context: Isl, question: Question, form: tuple[Hashable, ...]) -> _Cases | None:
    try:
        with context.limited(_STEPS_FOR_ALL):
            cases = inequalities(question(context, *form).params().coalesce(), PARAM)
    except TooHard:
        return None
    return cases if len(cases) <= _MAX_CASES else None
