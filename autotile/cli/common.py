"""What the commands share: the ways out, to files and to the terminal."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autotile.errors import InputError
from autotile.files import write_bytes

Command = Callable[[str, str], argparse.ArgumentParser]  # adds a command, from its name and its line of help


def print_note(note: str) -> None:
    print(f"autotile: {note}", file=sys.stderr)


def output_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="write here, not to standard output")


def require_writable(paths: dict[str, str | None]) -> None:
    """Refuse, before any search, a file that cannot be written or that two flags name. `paths` is by flag."""
    taken: dict[str, str] = {}
    for flag, path in paths.items():
        if path is None or (flag, path) == ("-o", "-"):
            continue
        if path in ("", "-"):
            raise InputError(f"{flag} takes the name of a file")
        if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
            cause = "it is a folder" if os.path.isdir(path) else "no such folder"
            raise InputError(f"cannot write it: {cause}", path)
        device = os.path.exists(path) and not os.path.isfile(path)
        if not device and (other := taken.setdefault(os.path.realpath(path), flag)) != flag:
            raise InputError(f"{other} and {flag} name the same file", path)


def write_result(text: str, output: str | None) -> None:
    data = (text.removesuffix("\n") + "\n").encode(errors="backslashreplace")
    if output not in (None, "-"):
        write_bytes(Path(output or ""), data)
    else:
        with suppress(BrokenPipeError):
            write_standard_output(data)


def write_standard_output(data: bytes) -> None:
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python flushes again as it exits
        if isinstance(error, BrokenPipeError):
            raise
        raise InputError(f"cannot write it: {error.strerror}", "standard output") from None


@contextmanager
def progress_bar(doing: str, before: str = "starting", shown: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share that is done. The bar shows only on a terminal."""
    if not shown or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = *Progress.get_default_columns(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(before, total=None)
        yield lambda share: bar.update(task, description=doing, total=1, completed=share)
