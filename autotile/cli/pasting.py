"""The formats of `tile` that give constants for a kernel in another framework."""

from __future__ import annotations

import argparse

from autotile.api import many_sizes
from autotile.cli.common import given_kernel, listed_sizes, print_notes
from autotile.cli.options import given_pins
from autotile.errors import InputError
from autotile.ir.pins import positive
from autotile.targets.reader import load_target

FORMATS = ("catlass", "pypto", "triton")


def pasting_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("constants to paste", f"With --format {', '.join(FORMATS)}.").add_argument
    add("--powers-of-two", action="store_true", help="take no other constants")
    add(
        "--block",
        action="append",
        metavar="LOOP=NAME",
        help="for triton, the constant that holds a loop's tile (default: BLOCK_<LOOP>); none leaves it out",
    )


def refuse_stray_options(options: argparse.Namespace) -> None:
    if options.block and options.format != "triton":
        raise InputError("--block goes with --format triton")
    if options.powers_of_two and options.format not in FORMATS:
        raise InputError(f"--powers-of-two goes with --format {', '.join(FORMATS)}")


def constants_to_paste(options: argparse.Namespace) -> str:
    from autotile.backends.catlass import Catlass
    from autotile.backends.choices import best_constants
    from autotile.backends.pypto import PyPto
    from autotile.backends.triton import Triton

    framework = {"catlass": Catlass(), "pypto": PyPto(), "triton": Triton(_blocks(options.block or []))}[options.format]
    if options.solver == "greedy":
        raise InputError(f"--format {options.format} takes the solver scip or exhaustive")
    kernels = many_sizes.kernel_at_sizes(
        given_kernel(options), listed_sizes(options), options.goal, options.solver, options.inputs
    )
    if len(kernels) > 1 and options.top is not None:
        raise InputError("a list of sizes has one tiling, and takes no --top")
    top = framework.top if options.top is None else positive(options.top, "--top")
    target, pins = load_target(options.target), given_pins(options)
    found = best_constants(framework, kernels, target, pins, options.solver, options.goal, top, options.powers_of_two)
    print_notes(many_sizes.notes_at_sizes(kernels, target, pins, options.solver, options.goal))
    return "\n".join(framework.text(found))


def _blocks(entries: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for entry in (own for listed in entries for own in listed.split(",")):
        loop, _, name = (part.strip() for part in entry.partition("="))
        if not loop or not name.isidentifier():
            raise InputError("write it as LOOP=NAME, as in m=BLOCK_SIZE_M", f"--block {entry}")
        if names.setdefault(loop, name) != name:
            raise InputError(f"it contradicts --block {loop}={names[loop]}", f"--block {entry}")
    return names
