"""`emit --format mps`, judged by SCIP and HiGHS, which get nothing but the file."""

import re
from pathlib import Path

import pytest

import autotile
from autotile.search import mps
from benchmarks.ilp import highs_answer, scip_answer
from tests.random_nests import random_nest

SECONDS = 600  # only so that a broken file cannot hang the tests
SMALL = {"M": 256, "N": 256, "K": 256}
DEEP = {"M": 16, "N": 16, "K": 16384}
ADD = "def {name}(X: f32[6000], Y: f32[6000], Z: f32[6000]):\n for {i} in range(6000):\n  Z[{i}] = X[{i}] + Y[{i}]\n"


@pytest.fixture
def solved(write):
    """Solves a file's text, and checks the optimum against a plan."""

    def solve(text, plan, solver=highs_answer):
        answer = solver(Path(write(text, "model.mps")), SECONDS)
        figure = plan.cycles if plan.goal == "cycles" else plan.ddr_bytes
        assert answer.optimal and answer.objective == pytest.approx(figure, rel=0.005)
        return answer.values

    return solve


def held(text, column, value):
    """The file with one column's bounds replaced by a value."""
    text, count = re.subn(rf"(?m)^ (LO|UP) BOUND {re.escape(column)} .*$", rf" \1 BOUND {column} {value}", text)
    assert count == 2
    return text


@pytest.mark.parametrize("solver", [scip_answer, highs_answer])
@pytest.mark.parametrize("name", ["matmul", "softmax"])
def test_each_solver_reaches_the_plans_cycles(name, solver, solved):
    plan = autotile.tile(name)
    values = solved(autotile.emit(name, format="mps"), plan, solver)
    band = plan.bands[0]
    tiles = {loop: [round(values[f"band0.tile.{loop}.{level}"]) for level in band.levels] for loop in band.tiles}
    assert autotile.tile(name, fix=tiles).cycles == pytest.approx(plan.cycles, rel=0.005)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        pytest.param("decode", None, {}, id="mixed and joined"),
        pytest.param("softmax", None, {"sizes": {"R": 64, "C": 512}, "cut": "S2"}, id="several bands"),
        pytest.param("matmul", None, {"sizes": DEEP}, id="split and cleared"),
        pytest.param("matmul_cast", None, {"sizes": DEEP}, id="split and joined"),
        pytest.param("grouped", None, {"sizes": {"G": 4, "M": 128, "N": 64, "K": 128}}, id="ragged"),
        pytest.param("matmul", "scratchpad", {"goal": "traffic"}, id="traffic"),
        pytest.param("matmul", "ascend910", {"sizes": SMALL, "fix": {"m": 32}, "cores": 5, "copies": 1}, id="pins"),
        pytest.param("matmul", None, {"sizes": dict.fromkeys("MNK", 1)}, id="no choice"),
        *(pytest.param(random_nest(seed)[0], None, {}, id=f"nest {seed}") for seed in range(7)),
    ],
)
def test_the_optimum_is_the_plans_figure(name, target, options, solved):
    plan = autotile.tile(name, target, **options)
    values = solved(autotile.emit(name, target, format="mps", **options), plan)
    for number, band in enumerate(plan.bands):
        assert all(f"band{number}.tile.{loop}.{band.levels[0]}" in values for loop in band.tiles)


@pytest.mark.parametrize("rows", [1, 2, 8])
def test_the_file_prices_other_tiles_than_the_plans(rows, solved):
    text = held(autotile.emit("softmax", format="mps"), "band0.tile.r.UB", rows)
    solved(text, autotile.tile("softmax", fix={"r": rows}, cut="none"))


@pytest.mark.parametrize(
    ("name", "options"), [("softmax", {"fix": {"r": 1}, "copies": 1}), ("matmul_cast", {"sizes": DEEP})]
)
def test_a_stored_plan_keeps_its_tiles(name, options, solved):
    plan = autotile.tile(name, **options)
    solved(autotile.emit(name, format="mps", plan=plan), plan)


def test_a_greedy_plans_structure_has_all_its_choices(solved):
    solved(autotile.emit("softmax", format="mps", solver="greedy", cut=()), autotile.tile("softmax"))


def test_tiles_whose_buffers_find_no_offsets_are_ruled_out(write, solved):
    """The bytes add up in the two free ranges, and each buffer fits one, but not all three at once."""
    target = write('base = "scratchpad"\nmemory.SRAM = { bytes = 12100, reserved = [[6000, 6100]] }')
    nest, pins = ADD.format(name="f", i="i"), {"in_place": False, "copies": 1}
    values = solved(autotile.emit(nest, target, format="mps", **pins), autotile.tile(nest, target, **pins))
    assert values["band0.tile.i.SRAM"] <= 750.5


def test_a_large_group_keeps_its_best_candidate(monkeypatch, solved):
    monkeypatch.setattr(mps, "MAX_CANDIDATES", 3)
    values = solved(autotile.emit("matmul", format="mps"), autotile.tile("matmul"))
    assert {name.rpartition(".")[2] for name in values if ".group" in name} == {"0", "1", "2"}


@pytest.mark.parametrize("solver", [scip_answer, highs_answer])
@pytest.mark.parametrize("name", ["ENDATA", "行" * 200], ids=["keyword", "long"])
def test_names_stay_text(name, solver, solved):
    nest, target = ADD.format(name=name, i=f"{name}_"), {"base": "ascend910b", "name": "a {b} $c\nENDATA\n* 'MARKER'"}
    text = autotile.emit(nest, target, format="mps")
    assert text.isascii() and text.splitlines().count("ENDATA") == 1
    solved(text, autotile.tile(nest, target), solver)


def test_the_command_writes_the_same_file(cli, tmp_path):
    assert cli("emit", "softmax", "--format", "mps", "-o", tmp_path / "a.mps").status == 0
    assert (tmp_path / "a.mps").read_text() == autotile.emit("softmax", format="mps") + "\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-D R=1..9", "give one size"),
        ("-D R=1,9", "give one size"),
        ("--top 2", "--top goes with"),
        (f"-D R={2**40} -D C={2**40}", "MPS holds up to"),
    ],
)
def test_what_has_no_file_is_refused(options, cause, cli):
    result = cli("emit", "softmax", "--format", "mps", *options.split())
    assert (result.status, result.out) == (2, "") and cause in result.err
