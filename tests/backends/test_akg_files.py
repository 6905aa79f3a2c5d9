"""AKG's real kernels and tilings (mindspore-ai/akg), where they are at hand."""

import csv
import json
import runpy

import pytest

import autotile
from autotile.frontends.source import shipped_kernels
from tests.checks import LONG_ROWS, REFUSED, verified
from tests.composites import matmul


def rows(shared, name):
    with (shared / "data" / "akg" / name).open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t" if name.endswith("tsv") else ","))


@pytest.mark.parametrize("target", ["ascend910", "ascend910b"])
@pytest.mark.parametrize("share", range(6))
@pytest.mark.sampled
def test_every_file_gets_an_optimal_plan_that_verifies(shared, target, share):
    faults = runpy.run_path(str(shared / "tools" / "check_plan.py"))["faults"]
    manifest = rows(shared, "MANIFEST.tsv")
    assert sum(row["process"] == "aicore" for row in manifest) == 106
    shipped = (name for name in shipped_kernels() if (name, target) not in REFUSED and name not in LONG_ROWS)
    for kernel in [*(shared / "data" / "akg" / row["file"] for row in manifest), *shipped][share::6]:
        plan = verified(kernel, target, budget=5e6)[1]
        assert (plan.status, list(faults(json.loads(plan.to_json())))) == ("optimal", []), kernel


@pytest.mark.parametrize("share", range(3))
@pytest.mark.sampled
def test_dim_strings_equal_those_that_akg_ships(shared, cli, write, share):
    for row in rows(shared, "tuned-matmul.csv")[share::3]:
        pins = [f"--fix={loop}={row[f'l1_{loop}']},{row[f'l0_{loop}']}" for loop in "mnk"]
        pins += ["--fix=d0=1", "--fix=d1=1"] * (row["batch"] != "1")
        kernel = write(json.dumps(matmul(row | {"bias": "0", "out_dtype": "float16"})))
        result = cli("tile", kernel, "-t", "ascend910", "--copies", 1, "--format", "akg", *pins)
        groups = len(row["dim"].split()) // 4
        assert result.out.split()[: 4 * groups] == row["dim"].split(), (row, result.err)


def test_greedy_mostly_gives_akgs_own_matmul_tiles(shared):
    same = []
    for row in rows(shared, "auto-matmul.csv"):
        tiles = autotile.tile(matmul(row), "ascend910", solver="greedy").bands[0].tiles
        same.append(all(tiles[loop] == [int(row[f"l1_{loop}"]), int(row[f"l0_{loop}"])] for loop in "mnk"))
    assert len(same) == 75 and sum(same) >= 63
