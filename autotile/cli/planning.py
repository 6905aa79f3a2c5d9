"""The commands that plan a kernel: tile, explain, verify, run and emit."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from autotile.api.checking import run, verify
from autotile.api.emitting import FORMATS, emit
from autotile.api.plans import explain
from autotile.api.request import Request
from autotile.cli.common import Command, kernel_options, keywords, print_note, require_writable, write_result
from autotile.errors import CheckFailed, InputError
from autotile.files import read_text, write_bytes, write_together
from autotile.options.table import EmitOptions, ExplainOptions, PlanOptions, TileOptions, VerifyOptions
from autotile.targets.reader import default_target

_Result = TypeVar("_Result")


def add_commands(command: Command) -> None:
    def add(name: str, text: str, options: type, action: Callable[..., str | None]) -> Callable[..., object]:
        parser = command(name, text)
        parser.set_defaults(run=action)
        kernel_options(parser, options, default_target())
        return parser.add_argument

    add("tile", "print the best plan for a kernel", TileOptions, _tile)(
        "--format",
        choices=["json", "akg", "akg-attrs", "catlass", "pypto", "triton", "triton-config"],
        default="json",
        help="the plan; AKG's dim string, or all its attributes as JSON; or constants to paste into a kernel",
    )
    add("explain", "show the best plan to a person: tiles, flows, the timetable, what binds", ExplainOptions, _explain)
    add("verify", "check the plan by rule, and run it against the untiled kernel", VerifyOptions, _verify)
    add("run", "execute the plan in the simulator", PlanOptions, _run)(
        "--outputs", metavar="O.npz", help="where the outputs go; -o does the same"
    )
    add("emit", "write the planned kernel in another form", EmitOptions, _emit)(
        "--format",
        choices=FORMATS,
        required=True,
        metavar="FORMAT",
        help="; ".join(f"{name}: {entry.help}" for name, entry in FORMATS.items()),
    )


def _call(function: Callable[..., _Result], arguments: argparse.Namespace, **more: Any) -> _Result:
    return function(arguments.kernel, arguments.target, **keywords(arguments), **more, on_note=print_note)


def _tile(arguments: argparse.Namespace) -> str:
    return _call(emit, arguments, format="triton-config" if arguments.format == "triton" else arguments.format)


def _explain(arguments: argparse.Namespace) -> str:
    require_writable({"--html": arguments.html, "-o": arguments.output})
    return _call(explain, arguments)


def _verify(arguments: argparse.Namespace) -> None:
    result = _call(verify, arguments)
    write_result(str(result), arguments.output)
    if not result.ok:
        raise CheckFailed(f"the plan fails: {result.faults[0]}")


def _run(arguments: argparse.Namespace) -> None:
    from autotile.check.execution import archive_bytes

    if not (outputs := arguments.outputs or arguments.output):
        raise InputError("run needs --outputs FILE, and --inputs FILE for the arrays that the kernel reads")
    write_bytes(Path(outputs), archive_bytes(_call(run, arguments)))


def _emit(arguments: argparse.Namespace) -> str | None:
    source = Path(arguments.output or "")
    if arguments.format != "tiling-c" or source.suffix.lower() not in (".c", ".cc", ".cpp"):
        return _call(emit, arguments, format=arguments.format)

    from autotile.dynamic.c import MARK

    header = source.with_suffix(".h")
    if not re.fullmatch(r"[^\x00-\x1f\"'\\?\ud800-\udfff]+", header.name):
        raise InputError("C cannot include a header of this name; choose a plainer one", str(header))
    if header.exists() and not (header.is_file() and read_text(header).startswith(MARK)):
        raise InputError("the header would replace this, which autotile did not write; choose another -o", str(header))
    function = Request(arguments.kernel, arguments.target, keywords(arguments) | {"on_note": print_note}).function()
    write_together({source: function.c_source(header.name).encode(), header: function.c_header.encode()})
    return None
