"""What the commands share: options, their values, and the way out."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autotile.errors import InputError
from autotile.files import write_bytes
from autotile.frontends.source import given_promises, promised
from autotile.ir.kernel import Promises

Command = Callable[[str, str], argparse.ArgumentParser]  # adds a command, from its name and its line of help


def kernel_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "kernel",
        metavar="KERNEL",
        help="a loop nest (FILE or FILE:function), an AKG composite file, - for standard input, or a shipped kernel",
    )
    add(
        "-D",
        dest="sizes",
        action="append",
        metavar="NAME=N",
        help="set one of the kernel's sizes; may be repeated. T=0..65536 is known only at launch; "
        "T=1,16,2048 asks the command tile for one tiling of all",
    )
    output_option(parser)


def promise_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "promises", "Of the tensors' contents, as `assert` states them in a nest."
    ).add_argument
    add("--distinct", action="append", metavar="TENSOR", help="no two iterations reach one element through its indices")
    add("--finite", action="append", metavar="TENSOR", help="it holds no inf or NaN")


def stated_promises(options: argparse.Namespace) -> Promises:
    return given_promises(names(options.distinct), names(options.finite))


def given_kernel(options: argparse.Namespace) -> object:
    return promised(options.kernel, stated_promises(options))


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"autotile: {note}", file=sys.stderr)


def output_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="write here, not to standard output")


def given_sizes(options: argparse.Namespace) -> dict[str, int]:
    for entry in (entry for entry in options.sizes or () if ".." in entry):
        cause = "a range is for tile, explain, verify, and emit as tiling-c or tiling-py; give one size here"
        raise InputError(cause, f"-D {entry}")
    for entry in (entry for entry in options.sizes or () if re.search(r"=\s*\d+(,\d+)+\s*$", entry)):
        cause = "write it as NAME=N, in whole numbers; a list is for sweep, and for tile, whose `pins` serve here"
        raise InputError(cause, f"-D {entry}")
    return counts("-D", options.sizes, "NAME=N")


def listed_sizes(options: argparse.Namespace) -> dict[str, tuple[int, ...]]:
    refuse_thousands(options)
    return settings("-D", options.sizes, "NAME=N or NAME=N,N")


def refuse_thousands(options: argparse.Namespace) -> None:
    """Where a comma makes a list, 4,096 must not be read as 4 and 96."""
    for entry in (entry for entry in options.sizes or () if re.search(r"\d,0\d\d", entry)):
        raise InputError("a comma makes a list of sizes; write thousands without one", f"-D {entry}")


def has_range(options: argparse.Namespace) -> bool:
    return any(".." in entry for entry in options.sizes or ())


def sizes_and_ranges(options: argparse.Namespace) -> dict[str, int | tuple[int, ...]]:
    found = settings("-D", options.sizes, "NAME=N or NAME=LEAST..MOST", separator="..")
    return {name: values if len(values) > 1 else values[0] for name, values in found.items()}


def counts(flag: str, entries: list[str] | None, form: str, bare: str = "") -> dict[str, int]:
    return {name: n for name, (n,) in settings(flag, entries, form, bare).items()}


def names(entries: list[str] | None) -> str | None:
    return (entries and ",".join(entries)) or None


def settings(
    flag: str, entries: list[str] | None, form: str, bare: str = "", separator: str = ","
) -> dict[str, tuple[int, ...]]:
    """Entries such as `NAME=1,2`. One without a name gets the name `bare`, if there is one."""
    settings: dict[str, tuple[int, ...]] = {}
    given: dict[str, str] = {}
    for entry in entries or ():
        name, _, text = entry.rpartition("=")
        name = name.strip() or bare
        if "=" in name:
            raise InputError(f"repeat {flag} for each name", f"{flag} {entry}")
        try:
            values = tuple(map(int, text.split(separator)))
        except ValueError:
            values = ()
        if not name or not values or (len(values) > 1 and separator not in form):
            raise InputError(f"write it as {form}, in whole numbers", f"{flag} {entry}")
        if settings.setdefault(name, values) != values:
            raise InputError(f"it contradicts {flag} {given[name]}", f"{flag} {entry}")
        given[name] = entry
    return settings


def require_writable(paths: dict[str, str | None]) -> None:
    """Of files by option. Better to learn of a wrong path before the search than after it."""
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
    data = f"{text}\n".encode(errors="backslashreplace")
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
    """On a terminal. It gives a function that takes the share that is done."""
    if not shown or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = *Progress.get_default_columns(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(before, total=None)
        yield lambda share: bar.update(task, description=doing, total=1, completed=share)
