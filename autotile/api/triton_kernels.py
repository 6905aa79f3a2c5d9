"""Kernels in Triton: the module that a request asks for, and its checks."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from autotile import pipeline
from autotile.api.request import Request
from autotile.backends.triton.planning import TritonPlan, expected_peaks, for_triton, overflows, plan_for_triton
from autotile.backends.triton.ranges import module_for_ranges
from autotile.check.lowered import Lowered
from autotile.check.verification import Check, check_loops, check_rewrites, compared
from autotile.check.whole_run import WholeRun
from autotile.codegen.trial import Emitted, results_check
from autotile.codegen.triton.module import Module
from autotile.codegen.triton.trial import Verdict, chip_of, interpret, require_toolchain, verdicts
from autotile.codegen.triton.variants import Variant, variants
from autotile.dynamic.ranges import Ranges
from autotile.ir.space import Space
from autotile.ir.tile_program import TileProgram
from autotile.report.band_names import sizes_text

_WITH_TAILS = 67  # a size, or a step past a threshold, that no block divides
_PATIENCE = 10  # times the budget, for a module over ranges, which cannot be run on sample tiles


def triton_source(request: Request) -> str:
    if not request.target.soc_version and request["plan"] is None:
        request.tell(
            [f"{request.target.name} has no soc_version, so Triton may not know it. The rules are the 910B's."]
        )
    module = _over_ranges(request, request.ranges()) if request.has_range else Module(_planned(request).variant)
    return module.source()


def _planned(request: Request) -> TritonPlan:
    if request["plan"] is not None:
        planned = for_triton(*request.planned())
        request.tell(f"{cause}. Without --plan, the blocks are chosen to fit." for cause in overflows(planned))
        return planned
    kernel = request.kernel()
    planned = plan_for_triton(kernel, request.target, request.space, request.solver, request.goal)
    request.tell(planned.notes)
    request.notes_at_sizes([kernel], request.space)
    return planned


def _over_ranges(request: Request, ranges: Ranges) -> Module:
    module = module_for_ranges(ranges, request.target, request.space, request.solver)
    request.notes_over(ranges, request.space)
    return module


def triton_checks(request: Request, budget: float) -> tuple[str, list[Check]]:
    """Return a title and the checks. The compiler places buffers and waits itself, so no rule judges ours."""
    require_toolchain()
    request.refuse(["scheduled"], "does not go with --backend triton, whose compiler orders the operations")
    return (_checks_over_ranges if request.has_range else _checks_of_plan)(request, budget)


def _checks_of_plan(request: Request, budget: float) -> tuple[str, list[Check]]:
    planning, plan, variant, _ = planned = _planned(request)
    found = verdicts(Module(variant), chip_of(planning.target))

    def run(nest: TileProgram, ddr: Mapping[str, Any]) -> None:
        interpret(Module(variant._replace(nest=nest)), nest, ddr)

    flat = Lowered(planning.source, planning.target, variant.nest, variant.nest)
    return f"{plan.kernel} on {plan.target}", [
        *check_loops(pipeline.lower(planning, plan)),
        check_rewrites(planning.source, variant.nest.kernel, budget),
        *(_compiled(verdict, expected_peaks(planned, verdict.call.band.number)) for verdict in found),
        results_check("Triton results", run, flat, budget),
    ]


def _checks_over_ranges(request: Request, budget: float) -> tuple[str, list[Check]]:
    chip, ranges = chip_of(request.target), request.ranges()
    module = _over_ranges(request, ranges)
    checks = [_compiled(verdict, {}) for verdict in verdicts(module, chip)]
    for variant in variants(module.tree):
        trials = (_trial(request, ranges, module, variant, step, budget) for step in (0, _WITH_TAILS))
        checks += {check.name: check for check in trials}.values()
    return f"{module.program.kernel.name} on {request.target.name}", checks


def _compiled(verdict: Verdict, ours: Mapping[str, int]) -> Check:
    call, parts = verdict.call, []
    for memory, peak in verdict.peaks.items():
        planned = f" (planned {ours[memory]:,})" if memory in ours else ""
        parts.append(f"{memory} {peak:,} B{planned}{', double-buffered' if memory in verdict.doubled else ''}")
    blocks = ", ".join(f"{name}={value}" for name, value in call.function.constants.items())
    note = "; ".join(parts) if ours else f"{blocks}: {'; '.join(parts)}"
    return Check(f"{call.name} compiles", (verdict.fault,) if verdict.fault else (), note)


def _trial(request: Request, ranges: Ranges, module: Module, variant: Variant, step: int, budget: float) -> Check:
    """Run the module at a variant's least sizes plus `step`. If they are too large, run it alone at smaller ones."""
    cell = variant.sizes.ranges
    wider = {name: range(min(ranges.running[name].start, values.start), values.stop) for name, values in cell.items()}
    for among in (cell, wider):
        sizes = {name: min(values.start + step, values[-1]) for name, values in among.items()}
        lowered = pipeline.plan(ranges.read(sizes), request.target, Space()).lowered()  # only for its tensors
        run = partial(interpret, module if among == cell else Module(variant, wider))
        whole = WholeRun(lowered, partial(Emitted, run, lowered.nest))
        if whole.work() <= _PATIENCE * budget:
            extent = "all tiles" if among == cell else "the variant for larger sizes"
            return compared(f"Triton results at {sizes_text(sizes)}", whole, lowered.source, partial(str, extent))
    return Check("Triton results", (), "too large to run at any size of the ranges; give --full", ran=False)
