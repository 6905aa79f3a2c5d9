"""`@autotile.kernel`: a loop nest written as a Python function."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Mapping

from msgspec import Struct

from autotile.errors import InputError
from autotile.frontends.nest.reader import read_nest
from autotile.frontends.open_builder import OpenBuilder
from autotile.ir.kernel import Kernel


class KernelFunction(Struct, frozen=True):
    """The source of a decorated function, and the numbers that were in scope around it."""

    name: str
    file: str
    text: str
    constants: dict[str, float]

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    def read(self, sizes: Mapping[str, int], builder: OpenBuilder | None = None) -> Kernel:
        return read_nest(self.text, self.file, sizes, self.name, self.constants, builder)


def kernel(function: Callable[..., object]) -> KernelFunction:
    """Mark a function as a loop nest. Its source is parsed, and it is never called.

    Numbers in scope where it is defined are the defaults of its sizes.
    """
    try:
        lines, first = inspect.getsourcelines(function)
    except (OSError, TypeError):
        raise InputError(
            f"Python has no source for {getattr(function, '__name__', function)}; define it in a file or a notebook"
        ) from None
    # A size that only the annotations use is not in the closure, so look at the defining frame.
    frame = inspect.currentframe()
    around = function.__globals__ | dict(frame.f_back.f_locals if frame and frame.f_back else {})
    constants: dict[str, float] = {}
    for name, value in (around | dict(inspect.getclosurevars(function).nonlocals)).items():
        if isinstance(value, numbers.Real):
            constants[name] = int(value) if isinstance(value, numbers.Integral) else float(value)
    text = "\n" * (first - 1) + "".join(lines)
    return KernelFunction(function.__name__, function.__code__.co_filename, text, constants)
