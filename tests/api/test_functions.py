"""The Python functions give what the commands do, for every way of giving a kernel, a target and a plan."""

import copy
import json
import re
import subprocess
import sys
from pathlib import Path
from types import MappingProxyType

import msgspec
import numpy as np
import pytest

import autotile
from autotile import InputError
from autotile.api.emitting import FORMATS
from tests.samples import COMPOSITE

ROWS = """
    R = 40
    def rows(X: f32[R, 24], scale: f32, Y: f32[R]):
        for r in range(R):
            Y[r] = 0
            for c in range(24):
                Y[r] += scale * X[r, c]
"""
SCATTER = """
    T = 512
    def put(X: f32[T, 8], At: i32[T], Y: f32[512, 8]):
        for t in range(T):
            for c in range(8):
                Y[At[t], c] = X[t, c]
"""
SMALL = {"base": "scratchpad", "memory": {"SRAM": {"bytes": "1 KiB"}}}
X = np.random.default_rng(0).random((40, 24), np.float32)


def test_run_gives_what_numpy_does_and_leaves_the_inputs_alone():
    inputs = {"X": X.copy(), "scale": 3, "Y": np.ones(40, np.float32)}
    outputs = autotile.run(ROWS, SMALL, inputs=inputs, fix={"r": 3})
    assert list(outputs) == ["Y"] and np.allclose(outputs["Y"], 3 * X.sum(1))
    assert (inputs["X"] == X).all() and (inputs["Y"] == 1).all()
    assert np.allclose(autotile.run(ROWS, inputs={"X": X.tolist(), "scale": 0.5})["Y"], X.sum(1) / 2)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (None, "is missing"),
        ({"X": [[1], [1, 2]], "scale": 1}, "cannot read the array X"),
        ({"X": X, "scale": "two"}, "the array scale holds"),
        ({"X": X.T, "scale": 1}, r"has shape \[24, 40\]"),
        ([X], "not a path or a mapping"),
    ],
)
def test_run_refuses_bad_arrays(inputs, cause):
    with pytest.raises(InputError, match=cause):
        autotile.run(ROWS, inputs=inputs)


def test_verify_reports_a_broken_plan_and_the_others_refuse_it(cli, write):
    good = autotile.verify(ROWS, full=True)
    assert good.ok is True and good and {"capacity", "results"} <= {check.name for check in good.checks}
    assert cli("verify", write(ROWS), "--full").out == f"{good}\n"
    fields = json.loads(autotile.tile(ROWS).to_json())
    fields["bands"][0]["buffers"][0]["offset"] = 1 << 30
    bad = autotile.verify(ROWS, plan=fields)
    assert bad.ok is False and not bad and bad.faults[0].startswith("capacity") and bad.faults[0] in str(bad)
    for function in (autotile.run, autotile.tile_program, autotile.unroll):
        with pytest.raises(autotile.CheckFailed, match="capacity"):
            function(ROWS, plan=fields)


def test_verify_over_a_range():
    result = autotile.verify(ROWS, sizes={"R": (1, 3)})
    assert result.ok and {"at R=1, results", "at R=3, results"} <= {check.name for check in result.checks}


def test_a_plan_may_be_given_in_any_form(write):
    plan = autotile.tile(ROWS, "ascend910", sizes={"R": 33}, fix={"r": 5})
    for given in (plan, plan.to_json(), json.loads(plan.to_json()), write(plan.to_json())):
        again = autotile.Plan.from_json(autotile.emit(ROWS, format="json", plan=given))
        assert (again.target, again.sizes, again.bands) == ("ascend910", {"R": 33}, plan.bands)


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        ("tile --top 2", {"format": "json", "top": 2}),
        ("tile -D R=8,64", {"format": "json", "sizes": {"R": [8, 64]}}),
        ("tile --format akg --fix r=4", {"format": "akg", "fix": {"r": 4}}),
        ("tile --format triton --block r=ROWS", {"format": "triton-config", "block": {"r": "ROWS"}}),
        ("emit --format graph --capacity UB=4096", {"format": "graph", "capacities": {"UB": 4096}}),
        ("emit --format tiling-py -D R=1..3", {"format": "tiling-py", "sizes": {"R": range(1, 4)}}),
        ("explain --isl --program --no-reuse", {"isl": True, "program": True, "reuse": False}),
    ],
)
def test_a_function_returns_what_its_command_prints(arguments, keywords, cli, write):
    command, *flags = arguments.split()
    path = write(ROWS)
    text = (autotile.explain if command == "explain" else autotile.emit)(path, **keywords)
    assert cli(command, path, *flags).out == text.removesuffix("\n") + "\n"


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "catlass"])  # which takes only products
def test_notes_go_to_standard_error_in_every_format_and_python_prints_none(name, cli, write, capsys):
    notes, (flag, size) = [], ("T=511..512", (511, 512)) if name.startswith("tiling") else ("T=512", 512)
    try:
        autotile.emit(SCATTER, format=name, sizes={"T": size}, on_note=notes.append)
    except InputError as error:  # the format cannot express a scatter
        notes.append(str(error))
    assert capsys.readouterr() == ("", "")
    assert notes or name.startswith("akg")  # AKG keeps a scatter in order, so a promise would not help
    assert cli("emit", "-", "--format", name, "-D", flag, stdin=SCATTER).err.splitlines() == [
        f"autotile: {note}" for note in notes
    ]


@pytest.mark.parametrize("command", ["explain", "verify", "run"])
def test_notes_go_to_standard_error_for_a_stored_plan_too(command, cli, write, tmp_path):
    kernel = write("def wide(X: i64[64], Y: i64[64]):\n for i in range(64):\n  Y[i] = X[i] * X[i]")
    np.savez(tmp_path / "in.npz", X=np.arange(64))
    for stored in ([], ["--plan", write(autotile.tile(kernel).to_json())]):
        result = cli(command, kernel, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out", *stored)
        assert result.status == 0 and "runs on the scalar unit" in result.err


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"format": "tritons"}, "did you mean 'triton'"),
        ({"format": None}, "unknown format"),
        ({"format": "akg", "plan": "plan.json"}, "--plan goes with --format json, "),
        ({"format": "json", "core": 1}, "--core goes with --format graph"),
        ({"format": "json", "top": 2, "plan": "plan.json"}, "takes no --top"),
        ({"format": "tiling-c", "sizes": {"R": [1, 4096]}}, "does not go with a list"),
        ({"format": "graph", "sizes": {"R": [1, 4096]}}, "give one size"),
        ({"format": "c", "sizes": {"R": (1, 4096)}}, "emit --format triton, tiling-c"),
        ({"format": "json", "sizes": {"R": [1, 2.5]}}, "the size R must be an integer"),
    ],
)
def test_options_that_do_not_suit_the_format(keywords, cause):
    with pytest.raises(InputError, match=cause):
        autotile.emit(ROWS, **keywords)


def test_empty_source_text_is_called_empty():
    with pytest.raises(InputError, match="the kernel is empty"):
        autotile.tile("")


def test_a_plan_for_a_dict_target_asks_for_the_keyword():
    target = {"base": "scratchpad", "memory": {"SRAM": {"bytes": 512}}}
    plan = autotile.tile(ROWS, target)
    with pytest.raises(InputError, match="target="):
        autotile.verify(ROWS, plan=plan)
    assert autotile.verify(ROWS, target, plan=plan).ok


def test_the_reference_names_every_field_of_the_tile_program():
    root = Path(__file__).parents[2]
    schema = json.loads((root / "schemas/program.schema.json").read_text())
    fields = {name for record in (schema, *schema["$defs"].values()) for name in record.get("properties", ())}
    assert fields <= set(re.findall(r"`(\w+)`", (root / "docs/reference/tile-program.md").read_text()))


def test_source_text_is_taken_wherever_a_path_is(write):
    path = write(ROWS)
    for function in (autotile.regions, autotile.packing, autotile.unroll, autotile.common_tiles):
        assert function(ROWS) == function(path)
    expected = autotile.tile(ROWS.lstrip("\n"))
    for text in (ROWS.lstrip("\n").replace("\n", "\r\n"), "\ufeff" + ROWS.lstrip("\n")):
        assert autotile.tile(text) == expected == autotile.tile(path)
    assert autotile.tile("def one(Y: f32[1]): Y[0] = 1").kernel == "one"
    assert autotile.tile(json.dumps(COMPOSITE)) == autotile.tile(COMPOSITE)
    with pytest.raises(InputError, match=r"<source>:7:\d+: .*Z"):
        autotile.tile(ROWS.replace("* X", "* Z"))


def test_a_composite_takes_no_range():
    with pytest.raises(InputError, match="a composite file or a built Kernel has fixed sizes"):
        autotile.tiling_function(COMPOSITE, sizes={"n": (1, 4096)})


def test_a_target_from_a_dict_is_that_of_its_file(write):
    given = copy.deepcopy(SMALL)
    target = autotile.load_target(given)
    path = write('base = "scratchpad"\nmemory.SRAM.bytes = 1024', "custom.toml")
    assert given == SMALL and target == autotile.load_target(path) == autotile.load_target(target)
    assert target == autotile.load_target(msgspec.to_builtins(target))
    other = MappingProxyType({"base": path, "clock_mhz": np.int64(500)})
    assert autotile.load_target(other) == msgspec.structs.replace(target, clock_mhz=500)


def test_every_function_takes_a_target_or_a_dict(write):
    path = write('base = "scratchpad"\nmemory.SRAM.bytes = 1024', "custom.toml")
    calls = [autotile.tile, autotile.explain, autotile.verify, autotile.packing, autotile.common_tiles]
    calls.append(lambda kernel, target: autotile.schedule(autotile.unroll(kernel, target), target, effort=1))
    calls.append(lambda kernel, target: autotile.tiling_function(kernel, target, sizes={"R": (1, 2)})(R=2))
    for call in calls:
        assert call(ROWS, SMALL) == call(ROWS, autotile.load_target(path))


def test_editing_a_loaded_target_changes_no_other():
    autotile.load_target("ascend910b").memory.clear()
    assert "UB" in autotile.load_target("ascend910b").memory


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ({}, "missing required field"),
        ({"base": "ascend911"}, "unknown target"),
        ({"base": "ascend910", "clock": 5}, "did you mean 'clock_mhz'"),
        ({"base": "ascend910", "memory": {"UB": {"bytes": object()}}}, "no key takes"),
        ({"base": "ascend910", 1: 2}, "unknown key"),
        (msgspec.structs.replace(autotile.load_target(), clock_mhz=0), "clock_mhz"),
    ],
)
def test_bad_targets(target, cause):
    with pytest.raises(InputError, match=cause):
        autotile.tile(ROWS, target)


def test_importing_loads_nothing_heavy_and_an_early_ctrl_c_is_quiet():
    script = """if 1:
        import sys, autotile, autotile.cli
        assert not {"numpy", "islpy", "msgspec"} & set(sys.modules) and "verify" in dir(autotile)

        class Interrupting:
            def find_spec(self, name, *_):
                if name == "islpy":
                    raise KeyboardInterrupt

        sys.meta_path.insert(0, Interrupting())
        assert autotile.cli.main(["list"]) == 130
        del sys.meta_path[0]
        from autotile import *
        assert tile("softmax").kernel == "softmax" and te.var
    """
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120).stderr == ""
