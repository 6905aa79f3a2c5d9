"""What the commands share: flags from the table of options, and the ways out, to files and to the terminal."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from autotile.errors import InputError
from autotile.files import write_bytes
from autotile.options.table import ConstantOptions, GraphOptions, PinOptions, PromiseOptions, entries

Command = Callable[[str, str], argparse.ArgumentParser]  # adds a command, from its name and its line of help
_GROUPS = {
    "promises": PromiseOptions,
    "pins": PinOptions,
    "the tile graph": GraphOptions,
    "constants to paste": ConstantOptions,
}


def print_note(note: str) -> None:
    print(f"autotile: {note}", file=sys.stderr)


def output_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="write here, not to standard output")


def target_option(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "-t", "--target", help=f"a shipped target, a TOML file or a CANN .ini file (default: {default})"
    )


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


def kernel_options(parser: argparse.ArgumentParser, options: type, default_target: str | None = None) -> None:
    """Add KERNEL, -o and the flags of a class of the table. A command with no default target has no -t."""
    kinds = "a nest, C or MLIR (FILE[:function]), a .pt2 or AKG composite file, - for standard input, or a shipped one"
    parser.add_argument("kernel", metavar="KERNEL", help=kinds)
    if default_target:
        target_option(parser, default_target)
    output_option(parser)
    add_flags(parser, options)


def add_flags(parser: argparse.ArgumentParser, options: type) -> None:
    flags = {name: option for name, option in entries(options).items() if option.form.argument is not None}
    parser.set_defaults(flags=flags)
    groups: dict[str, Any] = {}
    for title, members in _GROUPS.items():
        if flags.keys() & members.__annotations__:
            groups |= dict.fromkeys(members.__annotations__, parser.add_argument_group(title, members.__doc__))
    for name, option in flags.items():
        settings = {"dest": name, "default": None, "help": option.help, **(option.form.argument or {})}
        if option.metavar:
            settings["metavar"] = option.metavar
        groups.get(name, parser).add_argument(option.flag, **settings)


def keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the flags that were given, as the Python functions take them."""
    given = {name: option for name, option in arguments.flags.items() if getattr(arguments, name) is not None}
    return {name: option.form.read(getattr(arguments, name), option.flag) for name, option in given.items()}
