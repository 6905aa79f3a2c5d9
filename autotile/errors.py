"""The errors that autotile raises."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from msgspec import Struct


class Position(Struct, frozen=True):
    """A place in a user's file. Lines and columns count from 1."""

    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class Error(Exception):
    """The base of every error that autotile raises."""

    reason: str | None = None  # why a tile graph is refused, in one word


class InputError(Error):
    """A kernel, target or option is wrong. The message gives the place and the cause."""

    def __init__(self, cause: str, place: Position | str | None = None) -> None:
        super().__init__(f"{place}: {cause}" if place else cause)
        self.cause = cause
        self.place = place

    def placed(self, place: Position | str | None) -> InputError:
        """Return the error with this place, unless it has one."""
        return self if self.place else type(self)(self.cause, place)


class TooHard(InputError):
    """isl ran out of the steps that one question may take, and there is no simpler way."""


class OutOfMemory(Error, MemoryError):
    """The system refused the process more memory."""


class Infeasible(Error):
    """No tiling fits the target under the given pins."""


class NoRoom(Infeasible):
    """`pack` found no placement within the capacity. `offsets` is the lowest that it found, unless pins overlap."""

    def __init__(
        self, message: str, proved: bool = False, height: int | None = None, offsets: list[int] | None = None
    ) -> None:
        super().__init__(message)
        self.proved = proved
        self.height = height
        self.offsets = offsets


class CheckFailed(Error):
    """A plan breaks a rule, or computes something else than its kernel."""


def refusal(reason: str, cause: str, place: Position | str | None = None) -> Error:
    """Return the error that refuses a tile graph: `Infeasible` if more memory would fix it, else `InputError`."""
    text = f"{reason}: {cause}"
    sound = reason in ("tensor_too_large", "operands_too_large", "unspillable")
    error = Infeasible(f"{place}: {text}" if place else text) if sound else InputError(text, place)
    error.reason = reason
    return error


def unknown(what: str, name: object, known: Iterable[str], place: Position | str | None = None) -> InputError:
    """The error for a name that is not among the known ones, with the nearest of them."""
    from difflib import get_close_matches

    names = list(dict.fromkeys(known))
    close = get_close_matches(str(name), names, n=1) or [n for n in names if n.lower() == str(name).lower()]
    if close:
        hint = f"did you mean {close[0]!r}?"
    elif names:
        hint = "known: " + ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    else:
        hint = "there are none"
    return InputError(f"unknown {what} {name!r}; {hint}", place)


def check_known(what: str, given: Iterable[str], known: Collection[str], place: Position | str | None = None) -> None:
    """Raise `unknown` for the first of the given names that is not a known one."""
    for name in given:
        if name not in known:
            raise unknown(what, name, known, place)
