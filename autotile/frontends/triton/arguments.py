"""Reads the value of a kernel's argument: a tensor's type and shape, a number, a string, None or a type."""

from __future__ import annotations

import ast
import math
import numbers
import re
from contextlib import suppress
from typing import Any

from autotile.errors import InputError
from autotile.files import bare
from autotile.frontends.triton.language import TYPES
from autotile.frontends.triton.trace import Tensor
from autotile.ir.dtypes import DTYPES, DType, dtype_named

_TENSOR = re.compile(r"([\w.]+)\s*\[([^\]]*)\]")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_SPELLINGS = {"fp16": "f16", "fp32": "f32", "fp64": "f64", "half": "f16", "int1": "bool", "float": "f32"}
_LIMIT = 1 << 63


def argument(name: str, given: object) -> Any:
    """`given` is the value itself, a tensor of any library, or text as on the command line."""
    if isinstance(given, str):
        given = _read(name, bare(given))
    if isinstance(given, Tensor | DType | str | bool | None):
        return given
    if isinstance(given, numbers.Integral):
        if not -_LIMIT <= int(given) < _LIMIT:
            raise InputError("it does not fit in 64 bits", f"--arg {name}")
        return int(given)
    if isinstance(given, numbers.Real):
        return float(given)
    if isinstance(given, tuple | list):
        return tuple(argument(name, each) for each in given)
    if hasattr(given, "dtype") and hasattr(given, "shape"):
        return Tensor(name, type_of(given.dtype), math.prod(given.shape))
    with suppress(InputError):
        return type_of(given)
    raise InputError(f"a {type(given).__name__} is no tensor, number, string or type", f"--arg {name}")


def type_of(given: object) -> DType:
    """Return the type for its name in Triton, NumPy, PyTorch or autotile."""
    text = str(getattr(given, "name", given)).removeprefix("tl.").lower()
    dtype = TYPES.get(text) or DTYPES.get(_SPELLINGS.get(text, text)) or dtype_named(given)
    if dtype not in TYPES.values() or dtype.bits < 8:
        raise InputError(f"Triton has no type {dtype}")
    return dtype


def _read(name: str, text: str) -> Any:
    try:
        if match := _TENSOR.fullmatch(text):
            sizes = [size.strip() for size in match[2].split(",") if size.strip()]
            if not all(size.isascii() and size.replace("_", "").isdigit() and len(size) < 19 for size in sizes):
                raise InputError("a shape is whole numbers, as in f16[4096,7168]")
            return Tensor(name, type_of(match[1]), math.prod(int(size.replace("_", "")) for size in sizes))
        if text.startswith(("tl.", "torch.")):
            return type_of(text)
    except InputError as error:
        raise InputError(error.cause, f"--arg {name}={text}") from None
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"-?\d{1,3}(,\d{3})+", text):
        raise InputError("write thousands without a comma", f"--arg {name}={text}")
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(text)
    with suppress(ValueError):
        return float(text)  # inf and nan
    if text and not text.isidentifier():
        raise InputError("write a number, None, a quoted string, or a tensor as in f16[64,128]", f"--arg {name}={text}")
    return text
