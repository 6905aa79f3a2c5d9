"""What every plan must satisfy: from its JSON alone, and under `verify`."""

import itertools
import json
import math
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

import autotile
from autotile import pipeline
from autotile.api.planning import planning
from autotile.check.execution import execute
from autotile.check.verification import BUDGET, verify
from autotile.codegen.c.trial import Compiler
from autotile.codegen.trial import Emitted
from autotile.codegen.triton.trial import toolchain_python
from autotile.frontends.source import given_promises, promised
from autotile.ir.dtypes import DTYPES
from autotile.options.keywords import space_of
from autotile.search.plans import best_plans
from autotile.targets.reader import shipped_targets

needs_triton = pytest.mark.skipif(not toolchain_python(), reason="the Triton toolchain is absent; run `make triton`")
needs_c = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler is installed")
REFUSED = set(itertools.product(("decode", "kv_cache", "rope_slice"), ("ascend910", "ascend310", "ascend310p")))
REFUSED |= {("matmul_mx", name) for name in shipped_targets() if name not in ("ascend950", "scratchpad")}


LONG_ROWS = ("argmax", "cumsum")  # their sources step through too many elements to be run in order


def lowered(kernel, target=None, sizes=None, goal="cycles", inputs=None, distinct=None, finite=None, **pins):
    kernel = promised(kernel, given_promises(distinct, finite))
    found = planning(kernel, target, sizes, space_of(**pins), goal, "auto", 1, inputs)
    plan = check(best_plans(found, 1)[0])
    return pipeline.lower(found, plan), plan


def replay(kernel, target, plan):
    """The planning and the plan that a stored one is rebuilt as."""
    result = pipeline.plan(kernel, target, plan)
    return result.planning, result.plans[0]


def verified(kernel, target=None, budget=BUDGET, **options):
    program, plan = lowered(kernel, target, **options)
    checks = verify(program, plan, budget)
    failed = [check for check in checks if check.faults or not check.ran]
    assert not failed, failed
    return program, plan


def simulate(kernel, arrays, target=None, **options):
    """The plan, verified, and what it computes from these arrays."""
    program, plan = verified(kernel, target, **options)
    return plan, execute(program, arrays)


def emitted_alike(kernel, target=None, inputs=None, triton=True, **options):
    """Whichever of the C and the Triton can be run here give the source's results. The C also runs on `inputs`."""
    backends = ["c"] * bool(shutil.which("cc")) + ["triton"] * bool(triton and toolchain_python())
    for backend in backends:
        result = autotile.verify(kernel, target, backend=backend, **options)
        assert result.ok, result
    if inputs and "c" in backends:
        program, _ = lowered(kernel, target, **options)
        with tempfile.TemporaryDirectory() as folder:
            found = execute(program, inputs, partial(Emitted, Compiler(Path(folder)).run, program.program))
        for name, expected in execute(program, inputs).items():
            np.testing.assert_array_equal(found[name], expected, name)


def check(plan, reserved=None):
    fields = json.loads(plan.to_json())
    align = 1 if "SRAM" in fields["capacity"] else 32
    assert fields["cycles"] == sum(band["cycles"] for band in fields["bands"])
    figure = fields["ddr_bytes" if fields["goal"] == "traffic" else "cycles"]
    assert figure >= fields["lower_bound"] and (fields["status"] == "optimal") == (fields["lower_bound"] == figure)
    for band in (listed for main in fields["bands"] for listed in (*main.get("clearing", ()), main)):
        assert sorted(band["tiles"]) == sorted(band["extents"]) == sorted(band["order"])
        assert all(t == sorted(t, reverse=True) and len(t) == len(band["levels"]) for t in band["tiles"].values())
        # An empty group is no job.
        assert band["cores"] * band["tiles_per_core"] >= math.prod(band["split"].values()) or {"ragged", "strip"} & set(
            band
        )
        buffers = band["buffers"]
        assert len({b["name"] for b in buffers}) == len(buffers)
        for tensor, flow in band["flows"].items():
            assert set(flow[1:]) - {"DDR"} <= {
                b["memory"] for b in buffers + band.get("in_scratch", []) if b["tensor"] == tensor
            }
        for b in buffers:
            b["end"] = b["offset"] + b["bytes"] * b["copies"]
            assert b["bytes"] * 8 == math.prod(b["shape"]) * DTYPES[b["dtype"]].bits
            row = math.prod(b["shape"][-len(band["dense"]) :]) if "dense" in band else b["shape"][-1]
            assert row * DTYPES[b["dtype"]].bits % (8 * align) == 0 == b["offset"] % align
            assert b["alloc"] < b["erase"] and 0 <= b["offset"] < b["end"] <= fields["capacity"][b["memory"]]
            assert all(b["end"] <= low or high <= b["offset"] for low, high in (reserved or {}).get(b["memory"], ()))
        for a, b in itertools.combinations(buffers, 2):
            if a["memory"] == b["memory"] and a["alloc"] < b["erase"] and b["alloc"] < a["erase"]:
                assert a["end"] <= b["offset"] or b["end"] <= a["offset"], (a, b)
        for memory, peak in band["peak"].items():
            own = [b for b in buffers if b["memory"] == memory]
            live = ([b for b in own if b["alloc"] <= step["alloc"] < b["erase"]] for step in own)
            assert peak == max(sum(b["bytes"] * b["copies"] for b in together) for together in live)
    return plan


def without_lines(plan):
    """The plan, but for the source lines, which differ between two spellings of one kernel."""
    return structs.replace(plan, bands=[structs.replace(band, lines=[]) for band in plan.bands])


def without_verdict(lines):
    """The lines of `explain` but for those about other plans and reasons, which a stored plan cannot give."""
    return re.sub(
        r"\n\nThe pins cost.*(\n+  .*)*|\n(If the indices in|  Stores write whole) .*", "", "\n".join(lines)
    ).splitlines()


def with_its_types(kernel, target):
    """The target, unless it lacks a type that a shipped kernel computes in. Then the test is skipped."""
    if (kernel, target) in REFUSED:
        pytest.skip(f"{target} lacks a type of {kernel}")
    return target
