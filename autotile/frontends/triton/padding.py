"""What a tile holds in the lanes that lie beyond the data, and whether a reduction would notice them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# A number; None for any finite number; or a value that a loop carries, which stands for what it held there before.
Pad = Any
JUNK = math.nan
_ENDLESS = 1e4  # authors write -1e9 or the like for minus infinity

_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "neg": np.negative,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "pow": np.power,
    "truncate": lambda x: x if x in (0, 1) else np.nan,
    **{name: getattr(np, name) for name in ("abs", "exp", "exp2", "sqrt", "tanh", "floor", "ceil", "round", "isnan")},
}
IDENTITIES = {"add": 0, "mul": 1, "max": -math.inf, "min": math.inf, "and": 1, "or": 0}


def as_filler(pad: Pad) -> Pad:
    """Return what an author means by a value that fills the lanes which a mask leaves out."""
    return math.copysign(math.inf, pad) if isinstance(pad, float) and abs(pad) >= _ENDLESS else pad


def padded(op: str, pads: Sequence[Pad]) -> Pad:
    """Return the pad of an elementwise operation's result."""
    if op == "select":
        test, a, b = pads
        return as_filler(a if test else b) if isinstance(test, float) else a if a == b else None
    numbers = [pad for pad in pads if isinstance(pad, float)]
    if len(numbers) == len(pads) and op in _FOLDS:
        with np.errstate(all="ignore"):
            return float(_FOLDS[op](*map(np.float64, pads)))
    if any(map(math.isnan, numbers)):
        return JUNK
    if len(pads) != 2:
        return None
    a, b = pads
    if op in IDENTITIES and numbers == [IDENTITIES[op]]:
        return b if isinstance(a, float) else a
    if (op in ("mul", "and", "bitand") and numbers == [0]) or (op == "div" and a == 0):
        return 0.0
    if op == "sub" and (b == 0 or (a is b and a is not None)):
        return a if b == 0 else 0.0
    if op in ("add", "sub") and numbers and math.isinf(numbers[0]):
        return -b if op == "sub" and isinstance(b, float) else numbers[0]
    return None
