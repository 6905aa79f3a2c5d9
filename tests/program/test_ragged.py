"""Ragged bounds and scatters: their language, their samples, their cost, and the promises that `run` checks."""

import json
from pathlib import Path

import numpy as np
import pytest

import autotile
from autotile.check.execution import execute
from autotile.check.simulator import Simulator
from autotile.check.tensors import allocate
from autotile.check.verification import BUDGET
from autotile.check.whole_run import WholeRun
from autotile.frontends.nest.reader import read_nest
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.ragged import lengths
from tests.checks import lowered
from tests.indexed_nests import INDEXED
from tests.serving_nests import RAGGED

SIZES = {"G": 4, "M": 600, "N": 96, "K": 64}
GROUPED = ["grouped", *(f"-D{name}={size}" for name, size in SIZES.items())]
STORED = Path(__file__).parents[1] / "stored"
BOUNDS = """
def f(X: f32[50], P: i32[6], Q: {type}[6], Y: f32[5]):
    for g in range(5):
        Y[g] = 0
        for j in range({bounds}):
            Y[g] += X[j]
"""

NO_ATOMICS = 'base = "ascend910b"\natomics.add = []'


@pytest.mark.parametrize(
    ("loop", "body", "cause"),
    [
        ("range(Off[g])", "Y[m] = 1", "write ragged(Off[g])"),
        ("range(ragged(Off[g]), Off[g + 1])", "Y[m] = 1", "write ragged(Off[g + 1])"),
        ("range(ragged(Y[g]))", "Y[m] = 1", "an element of an integer input"),
        ("range(ragged(g))", "Y[m] = 1", "an element of an integer input"),
        ("range(ragged(Off[g]) / 2)", "Y[m] = 1", "is not an integer"),
        ("range(ragged(Off[Off[g]]))", "Y[m] = 1", "itself read from data"),
        ("range(ragged(Off[g + 2]))", "Y[m] = 1", "Off[g + 2] is out of bounds"),
        ("range(0, ragged(Off[g]), 2)", "Y[m] = 1", "the step of a ragged loop is 1"),
        ("range(ragged(Off[g]))", "Y[g] += 1", "nothing limits the ragged loop m"),
        ("range(ragged(Off[g]))", "Y[m] = Y[m - 64]", "no value of the ragged loop m"),
        ("range(ragged(Off[g]))", "Y[min(m, 5)] += 1", "nothing limits the ragged loop m"),
        ("range(ragged(Off[g]))", "Off[m] = 1", "must be an input"),
        ("range(8)", "Y[m] = 1 + running_max(Y[g], 2)", "x = running_max(x, v)"),
    ],
)
def test_refusals(loop, body, cause, cli, write):
    nest = f"def f(Off: i32[5], Y: f32[64]):\n    for g in range(4):\n        for m in {loop}:\n            {body}\n"
    result = cli("tile", write(nest, "f.nest"))
    assert result.status == 2 and cause in result.err and "f.nest:" in result.err


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"Off": [0, 9, 5, 600, 600]}, "at g = 1, m runs from 9 to 5 by Off[g] and Off[g + 1]; offsets must not fall"),
        (
            {"Off": [0, 9, 9, 9, 601]},
            "at g = 3, m runs from 9 to 601 by Off[g] and Off[g + 1]; it must stay in [0, 600)",
        ),
        ({"Off": [-1, 9, 9, 9, 9]}, "at g = 0, m runs from -1 to 9"),
        ({"Off": [9, 9, 9, 9]}, "the array Off has shape [4], not [5]"),
        ({"Off": [0.0] * 5}, "the array Off holds float64"),
        ({"As": [1]}, "the array Off is missing"),
        ({"off": [0] * 5}, "unknown tensor 'off'"),
    ],
)
def test_bad_offsets_are_refused_by_name(arrays, cause, cli, tmp_path):
    np.savez(tmp_path / "in.npz", **arrays)
    for command in ("tile", "run"):
        result = cli(command, *GROUPED, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out")
        assert result.status == 2 and cause in result.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("offsets", [None, [0, 0, 1, 400, 599], [10, 20, 30, 40, 50]])
@pytest.mark.parametrize("mixed", [True, False])
def test_the_figures_are_those_of_the_sample(offsets, mixed):
    pins = {"fix": {"m": 64, "n": 48}, "cores": 3, "hoist": 0, "mixed": mixed}
    program, plan = lowered("grouped", sizes=SIZES, inputs=offsets and {"Off": np.array(offsets)}, **pins)
    offsets = offsets or [0, 150, 300, 450, 600]
    jobs = 2 * sum(-(-length // 64) for length in np.diff(offsets))
    assert plan.bands[0].tiles_per_core == -(-jobs // 3)
    ddr = {name: allocate(tensor) for name, tensor in program.nest.kernel.tensors.items()}
    ddr["Off"][:] = offsets
    simulator = Simulator(program, ddr)
    simulator.run()
    moved = sum(count for path, count in simulator.bytes.items() if "DDR" in path)
    assert moved <= plan.ddr_bytes <= 1.35 * moved  # an empty group is charged for its scales


@pytest.mark.parametrize("type", ["i32", "u8"])
@pytest.mark.parametrize(
    ("bounds", "length"),
    [
        ("ragged(Q[g])", 50),
        ("ragged(Q[g]), 50", 50),
        ("ragged(Q[g]), ragged(Q[g + 1])", 10),
        ("ragged(P[g]), ragged(P[g]) + ragged(Q[g])", 10),
        ("ragged(Q[g]), ragged(Q[g]) + 4", 4),
        ("2 * ragged(Q[g]), 2 * ragged(Q[g + 1])", 10),
        ("(ragged(P[g]) + 3) // 4", 50),
        ("50 - ragged(P[g]), 50 - ragged(P[g + 1])", 10),
        ("min(ragged(Q[0]), 30)", 30),
    ],
)
def test_the_even_spread(bounds, length, type):
    kernel = read_nest(BOUNDS.format(bounds=bounds, type=type), "nest", {})
    statement = kernel.statements[-1]
    ((found, _),) = lengths(Analysis(kernel), statement, *statement.ragged).counts
    assert found == length


def test_short_groups_get_short_tiles_and_a_stored_plan_keeps_its_sample(cli, tmp_path):
    np.savez(tmp_path / "in.npz", Off=np.arange(9) * 12)
    assert cli("tile", "grouped", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "plan.json").status == 0
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert plan["bands"][0]["tiles"]["m"][0] == 16 and plan["sample"] == {"Off": list(range(0, 97, 12))}
    text = cli("explain", "grouped", "--plan", tmp_path / "plan.json").out
    assert f"{plan['cycles']:,} modelled cycles" in text and "is costed for 12." in text


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("grouped", {"G": 3, "M": 100, "N": 40, "K": 70}), ("decode", {"B": 2, "H": 16, "P": 70, "DK": 32, "DV": 32})],
)
def test_the_solver_agrees_with_exhaustive_search(name, sizes):
    inputs = {"Off": np.array([0, 50, 50, 100] if name == "grouped" else [0, 9, 70])}
    best, oracle = (autotile.tile(name, sizes=sizes, inputs=inputs, solver=own) for own in ("auto", "exhaustive"))
    assert best == oracle and best.status == "optimal"


@pytest.mark.parametrize("name", [name for name in RAGGED if name != "overlapping ranges"])
def test_tiles_follow_the_data(name, write):
    plan = autotile.tile(write(RAGGED[name]), sizes={"G": 8, "M": 1024})
    assert any(band.ragged for band in plan.bands)


def test_groups_that_run_in_order_are_costed_for_their_own_lengths(write):
    path, pins = write(RAGGED["a scan that reads the row before"]), {"fix": {"m": 16, "n": 32}, "sizes": {"M": 960}}
    even, skewed = (
        autotile.tile(path, inputs={"Off": np.array(offsets)}, **pins)
        for offsets in ([0, 320, 640, 960], [0, 0, 16, 960])
    )
    assert skewed.cycles == even.cycles  # 60 tiles, one after another
    with pytest.raises(autotile.Infeasible, match="g must be ordered outside m"):
        autotile.tile(path, order="m,g,n")


def test_a_ragged_recurrence_that_cannot_fit_runs_under_conditions(cli, write):
    guarded = "if Loc[m] >= 0: Y[Loc[m], n] +="  # whose rows cannot move one at a time
    path = write(RAGGED["experts' results added to their tokens"].replace("Y[Loc[m], n] +=", guarded))
    chip = write(NO_ATOMICS, "chip.toml")
    assert "Tiles cannot follow its ragged bounds" not in cli("explain", path, "-D", "M=1024", "-t", chip).out
    assert "Tiles cannot follow its ragged bounds" in cli("explain", path, "-D", "M=65536", "-t", chip).out


@pytest.mark.parametrize("rows", [8, 5000])
def test_a_scatter_that_adds_holds_its_tensor_or_moves_a_row_at_a_time(rows, cli, write, tmp_path):
    path = write(f"""
        def combine(X: f32[60, 20], Tok: i32[60], Y: f32[{rows}, 20]):
            for m in range(60):
                for n in range(20):
                    Y[Tok[m], n] += X[m, n]
    """)
    (band,) = autotile.tile(path, chip := write(NO_ATOMICS, "chip.toml")).bands
    assert not band.outer and band.single == (["m"] if rows > 8 else [])
    values, tokens = np.arange(1200.0).reshape(60, 20), np.arange(60) // 3 % 7
    np.savez(tmp_path / "in.npz", X=values, Tok=tokens, Y=np.zeros((rows, 20)))
    cli("tile", path, "-t", chip, "-o", tmp_path / "plan.json")
    files = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz", "--plan", tmp_path / "plan.json"]
    assert cli("run", path, "-t", chip, *files).status == 0
    np.add.at(expected := np.zeros((rows, 20)), tokens, values)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["Y"], expected)


def test_a_group_is_one_tile(cli):
    result = cli("tile", *GROUPED, "--fix", "g=2")
    assert result.status == 1 and "a ragged bound depends on it" in result.err


def test_the_number_of_groups_takes_no_range(cli):
    assert "needs a fixed number of groups" in cli("tile", "grouped", "-D", "G=1..64").err


def test_repeated_slots_keep_their_order_or_are_refused(cli, tmp_path):
    nest, rows = STORED / "scatter.nest", np.arange(40 * 64).reshape(40, 64) % 1000
    np.savez(tmp_path / "in.npz", X=rows, Slot=np.arange(40) % 7)
    files = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"]
    for stored in ([], ["--plan", STORED / "scatter.json"]):  # which lists no tensor as `distinct`
        assert cli("run", nest, *files, *stored).status == 0
        np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["Cache"][:7], rows[[35, 36, 37, 38, 39, 33, 34]])
    cli("tile", nest, "--distinct", "Slot", "-o", tmp_path / "plan.json")
    result = cli("run", nest, *files, "--plan", tmp_path / "plan.json")
    assert result.status == 2 and "Slot holds the index 0 twice" in result.err
    assert "the index 0 twice" in cli("verify", nest, *files[:2], "--plan", tmp_path / "plan.json").err


def test_indices_of_a_narrow_type_cannot_all_be_distinct(write):
    nest = "def f(I: u8[{0}], X: f32[{0}], Y: f32[512]):\n    for t in range({0}):\n        Y[I[t]] = X[t]\n"
    assert autotile.tile(write(nest.format(256)), distinct="I").distinct == ["I"]
    with pytest.raises(autotile.InputError, match="its 257 indices can reach only 256 places"):
        autotile.tile(write(nest.format(257)), distinct="I")


def test_a_paged_scatter_runs_on_many_cores(write):
    nest = """
        def page(X: f16[100, 64], Slot: i32[100], Cache: f16[8, 16, 64]):
            assert distinct(Slot)
            for t in range(100):
                for d in range(64):
                    Cache[Slot[t] // 16, Slot[t] % 16, d] = X[t, d]
    """
    program, plan = lowered(write(nest))
    slots, rows = np.random.default_rng(0).permutation(128)[:100], np.arange(6400).reshape(100, 64) % 1000
    (band,) = plan.bands
    assert band.split["t"] > 1 and band.buffers[-1].shape == [*band.tiles["t"], 1, *band.tiles["d"]]
    np.testing.assert_array_equal(execute(program, {"X": rows, "Slot": slots})["Cache"].reshape(128, 64)[slots], rows)


def test_a_block_table_moves_one_row_for_each_index(write):
    plan = autotile.tile(write(INDEXED["rows through a block table"]), fix={"m": 16, "n": 32})
    assert plan.ddr_bytes == 2 * 32 * 32 * 4 + 8 * 8


def test_what_a_tile_has_written_is_not_loaded(write):
    assert autotile.tile(write(INDEXED["a sum under a guard"]), cut="none").bands[0].flows["acc"] == ["UB"]
    flows = autotile.tile("kv_cache").bands[0].flows
    assert flows["V"] == flows["K"] == ["UB", "DDR"]


def test_idle_experts_cost_nothing():
    busy = autotile.tile("grouped", sizes={"G": 2, "M": 32}, inputs={"Off": np.array([0, 16, 32])})
    sparse = autotile.tile("grouped", sizes={"G": 64, "M": 32}, inputs={"Off": np.array([0, 16, *[32] * 63])})
    assert sparse.cycles == pytest.approx(busy.cycles, rel=0.01)


def test_verify_samples_a_large_kernel_whatever_it_was_costed_for():
    program, _ = lowered("grouped", inputs={"Off": np.zeros(9, int)})
    assert WholeRun(program).work() > BUDGET


@pytest.mark.parametrize(("kernel", "size"), [("grouped", "M"), ("swiglu_quant", "T"), ("w4a8", "M")])
def test_one_row_costs_no_more_than_sixteen(kernel, size):
    one, more = (autotile.tile(kernel, sizes={size: rows}) for rows in (1, 16))
    assert one.cycles <= more.cycles and one.bands[0].levels[0] == "L1"


def test_a_length_is_cut_to_what_its_statement_can_reach():
    kernel = read_nest(RAGGED["a strict triangle in each group"], "k.nest", {"G": 1, "M": 2})
    statement = kernel.statements[1]
    assert [lengths(Analysis(kernel), statement, own).longest for own in statement.ragged] == [1, 1]


def test_a_stored_plan_loses_a_load_that_it_need_not_make(cli):
    nest, plan = STORED / "reloaded.nest", STORED / "reloaded.json"
    assert autotile.tile(nest).bands[0].flows["acc"] == ["UB"]
    assert cli("verify", nest, "--plan", plan).status == 0
    assert "acc     UB\n" in cli("explain", nest, "--plan", plan).out
