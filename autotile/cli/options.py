"""Turns the table of options into flags, and the flags that were given into keywords."""

from __future__ import annotations

import argparse
from typing import Any

from autotile.cli.common import output_option
from autotile.options.table import ConstantOptions, GraphOptions, PinOptions, PromiseOptions, entries

_GROUPS = {
    "promises": PromiseOptions,
    "pins": PinOptions,
    "the tile graph": GraphOptions,
    "constants to paste": ConstantOptions,
}


def kernel_options(parser: argparse.ArgumentParser, options: type, default_target: str | None = None) -> None:
    """Add KERNEL, -o and the flags of a class of the table. A command with no default target has no -t."""
    kinds = "a loop nest (FILE or FILE:function), an AKG composite file, - for standard input, or a shipped kernel"
    parser.add_argument("kernel", metavar="KERNEL", help=kinds)
    if default_target:
        text = f"a shipped target, a TOML file or a CANN .ini file (default: {default_target})"
        parser.add_argument("-t", "--target", help=text)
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
