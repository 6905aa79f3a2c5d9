"""Gives our strings to AKG. AUTOTILE_AKG_PYTHON names a Python that has it, as benchmarks.peers installs one."""

import os
from pathlib import Path

import pytest

from autotile.backends.akg.planner import tilings
from autotile.backends.akg.request import Request
from autotile.targets.reader import load_target
from benchmarks.peers.akg import Record, Trial, as_meant, lines, misses
from benchmarks.peers.akg_process import AkgMissing, running
from tests.akg_cases import CASES

HEADER = {"process": "aicore", "composite": True, "composite_graph": "1", "id": 0, "platform": "AKG"}


@pytest.fixture(scope="module")
def akg():
    if not (python := os.environ.get("AUTOTILE_AKG_PYTHON")):
        pytest.skip("AUTOTILE_AKG_PYTHON does not name a Python with AKG")
    with running(Path(python)) as process:
        yield process


def complete(value):
    """With the fields that autotile ignores and AKG wants."""
    if isinstance(value, list):
        return [complete(item) for item in value]
    if not isinstance(value, dict):
        return value
    extra = {"name": "x"} if "tensor_name" in value else HEADER if "op_desc" in value else {}
    return {key: complete(item) for key, item in value.items()} | extra


@pytest.mark.parametrize("name", CASES)
def test_akg_builds_the_tiles_that_we_mean(akg, name):
    description = complete(CASES[name][0])
    for peel in (False, True)[: 1 + ("buffer_stitch" in description)]:
        (tiling,) = tilings(description, {}, Request(load_target("ascend910")), peel=peel)
        lowered = akg.lower(description, tiling.attributes)
        assert as_meant(tiling, lowered), (lowered.error, lowered.bands(), tiling.bands)


def test_akg_refuses_a_tile_that_overflows(akg):
    lowered = akg.lower(complete(CASES["axes that move together merge"][0]), {"dim": "0 0 100000 100000"})
    assert "local.UB" in lowered.cause()


def test_a_python_without_akg_is_reported(tmp_path):
    with pytest.raises(AkgMissing), running(tmp_path / "python"):
        pass


def test_the_report_names_what_falls_short():
    good, bad = Trial({}, "", True, 100), Trial({}, "out of UB", False, 100)
    records = [
        Record("a", "file", 30, 100, True, "", 10, 400, "", good, None),
        Record("b", "file", 30, 100, False, "", 10, None, "rows stay in L1", bad, None),
        Record("c", "file", 30, 100, True, "too new", None, None, "", bad, None),
    ]
    text = "\n".join(lines(records))
    for part in ("ratio 3.00", "mean 4.00", "b: rows stay in L1", "allocates 1 of 2", "b: out of UB", "1: too new"):
        assert part in text
    assert len(list(misses(records))) == 3
