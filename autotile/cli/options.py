"""The options of the commands that plan a kernel, and their values."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import get_args

from autotile.cli.common import counts, kernel_options, names, promise_options, settings
from autotile.errors import InputError
from autotile.ir.pins import EVERY_BUFFER, NONE, Pins
from autotile.model.model import Goal
from autotile.search.solvers import Solver
from autotile.targets.reader import default_target

_SWITCH = {"on": True, "off": False}


def plan_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plan", type=Path, metavar="FILE", help="take this stored or edited plan, and search for none"
    )


def graph_options(parser: argparse.ArgumentParser, when: str) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("the tile graph", when)
    group.add_argument(
        "--capacity",
        action="append",
        metavar="MEMORY=BYTES",
        help="schedule for a memory of this size, as in UB=65536; the plan stays as it is",
    )
    group.add_argument("--fixed-order", action="store_true", help="keep the tile program's order of operations")
    return group


def given_capacities(options: argparse.Namespace) -> dict[str, int]:
    return counts("--capacity", options.capacity, "MEMORY=BYTES")


def planning_options(parser: argparse.ArgumentParser) -> None:
    kernel_options(parser)
    add = parser.add_argument
    add("-t", "--target", help=f"a shipped target, a TOML file or a CANN .ini file (default: {default_target()})")
    add(
        "--inputs", type=Path, metavar="I.npz", help="arrays by tensor name; ragged loops are costed for their contents"
    )
    goal_option(parser)
    add(
        "--solver",
        choices=get_args(Solver),
        default="auto",
        help="auto (the default); exhaustive is the oracle, greedy is AKG's search",
    )
    promise_options(parser)
    pin_options(parser)


def goal_option(parser: argparse.ArgumentParser) -> None:
    text = "minimise modelled cycles (the default), or bytes to and from DDR"
    parser.add_argument("--goal", choices=get_args(Goal), default="cycles", help=text)


def pin_options(parser: argparse.ArgumentParser) -> None:
    pin = parser.add_argument_group("pins", "Whatever is pinned stays, and the rest is optimised.").add_argument
    pin(
        "--fix",
        action="append",
        metavar="LOOP=TILE",
        help="m=128; k=256,64 from the outermost level in; k@L0=64 for one level; 1.m=32 for band 1 alone",
    )
    pin("--order", metavar="LOOPS", help="the tile loops, outermost first, as in n,m,k")
    pin(
        "--copies",
        action="append",
        metavar="N",
        help="1 for every transferred buffer but accumulators; L0B=4 for a memory's; A_local_L1=1 for one",
    )
    pin("--cores", type=int, metavar="N", help="use at most this many cores")
    pin(
        "--hoist", action="append", metavar="TENSOR=N", help="load above N tile loops, into a packed buffer; 0 for none"
    )
    pin("--split", action="append", metavar="LOOP=N", help="deal a loop to cores in N parts; none splits no reduction")
    pin("--bypass", action="append", metavar="TENSOR", help="the operands that skip L1, or none")
    pin("--in-place", choices=_SWITCH, help="whether a result may take the place of an operand")
    pin("--dense", choices=_SWITCH, help="whether short contiguous rows are stored without padding")
    pin("--cut", action="append", metavar="STATEMENT", help="begin a band here, as in S2; none cuts only where it must")
    pin("--divide", action="append", metavar="LOOP", help="only tiles that divide the extent")
    pin("--transpose", action="append", metavar="TENSOR", help="store its tiles with their dimensions reversed")
    pin(
        "--scratch",
        action="append",
        metavar="MEMORY=BYTES",
        help="private space, which may grow with tiles: 'UB=10240*s'",
    )
    pin("--queues", action="append", metavar="TENSORS", help="only these have buffers outside the scratch, as in X,Y")
    pin("--mixed", choices=_SWITCH, help="whether cube and vector cores work at once, in one band, wherever they can")
    pin("--no-reuse", action="store_true", help="give every buffer bytes of its own")


def given_pins(options: argparse.Namespace) -> Pins:
    splits = [f"{NONE}=1" if entry == NONE else entry for entry in options.split or ()]
    return Pins.parse(
        settings("--fix", options.fix, "LOOP=TILE or LOOP=TILE,TILE"),
        options.order,
        counts("--copies", options.copies, "N or NAME=N", EVERY_BUFFER),
        options.cores,
        hoist=counts("--hoist", options.hoist, "N or TENSOR=N", EVERY_BUFFER),
        split=counts("--split", splits, f"LOOP=N or {NONE}"),
        bypass=names(options.bypass),
        in_place=_SWITCH.get(options.in_place),
        dense=_SWITCH.get(options.dense),
        cut=names(options.cut),
        divide=names(options.divide),
        transpose=names(options.transpose),
        scratch=_scratch(options.scratch or []),
        reuse=not options.no_reuse,
        mixed=_SWITCH.get(options.mixed),
        queues=names(options.queues),
    )


def _scratch(entries: list[str]) -> dict[str, str]:
    """Those of one memory add up."""
    terms: dict[str, list[str]] = {}
    for entry in entries:
        memory, equals, text = entry.partition("=")
        if not equals:
            raise InputError("write it as MEMORY=BYTES, as in 'UB=10240*s'", f"--scratch {entry}")
        terms.setdefault(memory.strip(), []).append(text)
    return {memory: " + ".join(own) for memory, own in terms.items()}
