"""The function that writes a planned kernel as text, and the table of its formats."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Unpack

from msgspec import structs

from autotile.api.plans import graph_of, tiles_for_sizes
from autotile.api.request import Request
from autotile.errors import InputError, unknown
from autotile.frontends.source import load_source
from autotile.json_text import json_text
from autotile.options.keywords import takes
from autotile.options.table import EmitOptions, SearchOptions
from autotile.targets.reader import TargetSource


@takes(EmitOptions)
def emit(kernel: object, target: TargetSource = None, *, format: str, **options: Unpack[EmitOptions]) -> str:
    """Return the planned kernel as text, in one of the formats below. The other arguments are those of `tile`."""
    if not isinstance(format, str) or format not in FORMATS:
        raise unknown("format", format, FORMATS)
    request = Request(kernel, target, options)
    for name in EmitOptions.__annotations__:
        if name not in (*SearchOptions.__annotations__, *FORMATS[format].options):
            suited = [other for other, entry in FORMATS.items() if name in entry.options]
            request.refuse([name], f"goes with --format {', '.join(suited)}")
    return FORMATS[format].write(request)


def _json(request: Request) -> str:
    if request.has_range:
        return request.function().to_json()
    if request.has_list:
        request.refuse(["top", "plan"], "does not go with a list of sizes, which has one tiling")
        return json_text(tiles_for_sizes(request))
    if request["top"] is None:
        return request.planned()[1].to_json()
    request.refuse(["plan"], "is one plan, so it takes no --top")
    text = ",\n".join(plan.to_json() for plan in request.search(request["top"]).plans)
    return f"[\n{textwrap.indent(text, '  ')}\n]"


def _graph(request: Request) -> str:
    from autotile.graph.records import graph_json

    return graph_json(graph_of(request))


def _c(request: Request) -> str:
    from autotile.codegen.c.kernel import CKernel

    return CKernel(request.result().lowered().program).source()


def _triton(request: Request) -> str:
    from autotile.api.triton_kernels import triton_source

    return triton_source(request)


def _mps(request: Request) -> str:
    from autotile.search.mps import mps_text

    return mps_text(request.planned()[0])


def _mlir(request: Request) -> str:
    from autotile.backends.mlir.script import RULES, check_linalg, transform_script
    from autotile.frontends.mlir.reader import Function

    if not isinstance(function := load_source(request.source, request.fixed_sizes)[1], Function):
        raise InputError("a transform script is for a kernel in MLIR's linalg dialect")
    check_linalg(function)
    if request["plan"] is None:
        request.space = structs.replace(request.space, rules=RULES)
    return transform_script(function, *request.planned())


def _akg(request: Request, attributes: bool) -> str:
    from autotile.backends.akg import planner
    from autotile.backends.akg.request import Request as AkgRequest

    if request["mixed"] or request["inputs"]:
        raise InputError(f"AKG's formats take no {'--inputs' if request['inputs'] else '--mixed on'}")
    wanted = AkgRequest(request.target, request.space, request.solver, request.goal)
    found = planner.tilings(request.source, request.fixed_sizes, wanted, request["top"] or 1, peel=attributes)
    request.tell(warning for tiling in found for warning in tiling.warnings)
    return "\n".join(json.dumps(tiling.attributes) if attributes else tiling.attributes["dim"] for tiling in found)


def _constants(request: Request, name: str) -> str:
    from autotile.backends.catlass import Catlass
    from autotile.backends.choices import best_constants
    from autotile.backends.pypto import PyPto
    from autotile.backends.triton.configs import Triton

    framework = {"catlass": Catlass(), "pypto": PyPto(), "triton": Triton(request["block"] or {})}[name]
    if request.has_range:
        raise InputError("constants are for fixed sizes, or a list of them, and not for a range")
    if len(kernels := request.kernels()) > 1:
        request.refuse(["top"], "does not go with a list of sizes, which has one tiling")
    top, powers = request["top"] or framework.top, request["powers_of_two"]
    found = best_constants(framework, kernels, request.target, request.space, request.solver, request.goal, top, powers)
    request.notes_at_sizes(kernels, request.space)
    return "\n".join(framework.text(found))


class Format(NamedTuple):
    write: Callable[[Request], str]
    options: tuple[str, ...]  # the keywords that it takes, beside those of the search
    help: str


_CONSTANTS = ("top", "powers_of_two")
FORMATS = {
    "json": Format(_json, ("plan", "top"), "the plan; for a list of sizes one tiling, and for a range symbolic plans"),
    "program": Format(
        lambda request: request.result().lowered().program.to_json(),
        ("plan",),
        "the tile program as JSON, for a back end",
    ),
    "c": Format(_c, ("plan",), "the kernel in C99"),
    "triton": Format(_triton, ("plan",), "the kernel in Triton for Ascend, at fixed sizes or over ranges"),
    "mlir": Format(_mlir, ("plan",), "a transform script that tiles, pads and hoists a function of linalg operations"),
    "graph": Format(_graph, ("plan", "core", "capacities", "fixed_order"), "one core's tile graph, for `schedule`"),
    "mps": Format(_mps, ("plan",), "the integer program of the plan's bands, for any solver"),
    "tiling-c": Format(
        lambda request: request.function().c_source(),
        (),
        "a C function that tiles at launch, for ranges of sizes. With -o NAME.c, its header goes to NAME.h",
    ),
    "tiling-py": Format(lambda request: request.function().python_source, (), "that function in Python"),
    "akg": Format(partial(_akg, attributes=False), ("top",), "AKG's dim string"),
    "akg-attrs": Format(partial(_akg, attributes=True), ("top",), "all of AKG's attributes, as JSON"),
    "catlass": Format(partial(_constants, name="catlass"), _CONSTANTS, "constants to paste into CATLASS"),
    "pypto": Format(partial(_constants, name="pypto"), _CONSTANTS, "constants to paste into PyPTO"),
    "triton-config": Format(partial(_constants, name="triton"), (*_CONSTANTS, "block"), "`triton.Config`s to paste"),
}
emit.__doc__ = f"{emit.__doc__}\n\nFormats:" + "".join(
    f"\n    {name}: {entry.help}." for name, entry in FORMATS.items()
)
