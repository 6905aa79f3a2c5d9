"""Without a promise a plan gives its source's results, for any contents. With one it says so, and `run` checks it."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

import autotile
from autotile import f32, i32, te
from autotile.check.execution import execute
from autotile.check.tensors import RandomContents
from autotile.frontends.source import load_kernel
from autotile.report import notes
from tests.checks import lowered, verified
from tests.products import CHIPS, conv, in_python, inputs, matmul, nest, on_cube, random_product, summed

STORED = Path(__file__).parents[1] / "stored"
SCATTER = """
T, P = 64, 256
def put(X: f32[T, 128], Idx: i32[T], Y: f32[P, 128]):
    pass
    for t in range(T):
        for d in range(128):
            Y[Idx[t], d] = X[t, d]
"""
CAUSAL = """
S = 64
def causal(P: f16[S, S], V: f16[S, 96], O: f32[S, 96]):
    pass
    for m in range(S):
        for n in range(96):
            O[m, n] = 0
            for k in range(m + 1):
                O[m, n] += P[m, k] * V[k, n]
"""


def stating(text, statement):
    return text.replace("pass", statement)


@pytest.fixture
def chip(write):
    """With bands that start at no cost, so that even small products are worth staging."""
    return write('base = "ascend910b"\nbarrier = 0\n', "chip.toml")


def results(path, target, arrays, **options):
    program, plan = lowered(path, target, **options)
    return plan, execute(program, arrays)


def poisoned(arrays, names, seed=0):
    """With an inf in one element of each."""
    rng, arrays = np.random.default_rng(seed), {name: array.copy() for name, array in arrays.items()}
    for name in names:
        arrays[name].flat[rng.integers(arrays[name].size)] = np.inf
    return arrays


def assert_as_in_python(text, arrays, found):
    """Sums may be regrouped, which can turn an inf into a NaN. Neither may reach a result that Python keeps finite."""
    with np.errstate(invalid="ignore"):
        expected = in_python(text, arrays)
    for name in found:
        finite = np.isfinite(expected[name])
        np.testing.assert_array_equal(np.isfinite(found[name]), finite)
        np.testing.assert_allclose(found[name][finite], expected[name][finite], rtol=2e-3, atol=2e-3)


def test_a_scatter_keeps_its_order_whatever_the_inputs_hold(write):
    path, rows = write(SCATTER), np.arange(64 * 128, dtype="f4").reshape(64, 128)
    plan, found = results(path, None, {"X": rows, "Idx": np.arange(64) % 5}, inputs={"Idx": np.arange(64)})
    assert not plan.distinct and "t" not in plan.bands[0].split
    np.testing.assert_array_equal(found["Y"][:5], rows[[60, 61, 62, 63, 59]])


def test_every_way_to_state_a_promise_gives_one_plan(cli, write):
    @autotile.kernel
    def put(X: f32[64, 128], Idx: i32[64], Y: f32[256, 128]):
        assert distinct(Idx), "each token has a row of its own"  # noqa: F821
        for t in range(64):
            for d in range(128):
                Y[Idx[t], d] = X[t, d]

    plan = autotile.tile(write(stating(SCATTER, "assert distinct(Idx) and finite(X)")))
    assert (plan.distinct, plan.finite, plan.notes) == (["Idx"], [], []) and plan.bands[0].split["t"] > 1
    (band,) = plan.bands
    others = [
        autotile.tile(write(SCATTER), distinct=["Idx"]),
        autotile.tile(load_kernel(write(SCATTER), {}), distinct="Idx"),
        autotile.Plan.from_json(cli("tile", "-", "--distinct", "Idx", stdin=SCATTER).out),
        autotile.tile(put),
    ]
    for other in others:  # their statements lie on other lines
        assert other.bands == [structs.replace(band, lines=other.bands[0].lines)]
        assert structs.replace(other, bands=plan.bands, sizes=plan.sizes) == plan


def test_tensor_expressions_take_promises():
    P, V = te.placeholder((256, 256), "float16", name="P"), te.placeholder((256, 256), "float16", name="V")
    k = te.reduce_axis((0, 256), name="k")
    out = te.compute((256, 256), lambda m, n: te.sum(te.if_then_else(k <= m, P[m, k] * V[k, n], 0), axis=k), name="O")
    plan = autotile.tile(out, finite="V")
    assert on_cube(plan) and plan.finite == ["V"] and plan.cycles < autotile.tile(out).cycles


@pytest.mark.parametrize(
    ("statement", "place", "cause"),
    [
        ("assert distinct(Idy)", "3:21", "unknown tensor 'Idy'; did you mean 'Idx'?"),
        ("assert finite(T)", "3:19", "unknown tensor 'T'"),
        ("assert distinct(X)", "3:21", "it holds f32, and only integer indices can be distinct"),
        ("assert finite(Y)", "3:19", "it is an output"),
        ("Idx[0] = 0; assert distinct(Idx)", "3:33", "it is an output"),
        ("J: i32[2]; assert distinct(J)", "3:32", "it is a temporary"),
        ("assert finte(X)", "3:12", "unknown promise 'finte'; did you mean 'finite'?"),
        ("assert T > 0", "3:12", "an assert states a promise"),
        ("assert finite()", "3:12", "an assert states a promise"),
        ("assert not finite(X)", "3:12", "an assert states a promise"),
        ("assert finite(X[0])", "3:12", "takes the name of a whole tensor"),
        ("if Idx[0] > 0: assert finite(X)", "3:20", "cannot stand under an `if`"),
    ],
)
def test_a_wrong_promise_is_refused_at_its_place(statement, place, cause, cli, write):
    result = cli("tile", write(stating(SCATTER, statement)))
    assert result.status == 2 and f":{place}: " in result.err and cause in result.err


def test_a_wrong_option_is_refused(cli, write):
    for command in ("tile", "verify", "packing", "sweep"):
        result = cli(command, write(SCATTER), "--finite", "Z")
        assert result.status == 2 and "unknown tensor 'Z'" in result.err
    with pytest.raises(autotile.InputError, match="not a list of names"):
        autotile.tile(write(SCATTER), distinct=True)


AB, PRODUCT = "A: f16[19, 35], B: f16[35, 21]", "acc += A[m, k] * B[k, n]"
TOEPLITZ = "acc += A[m - k] * B[k, n]"
# Each has the tensors that must be finite for it to reach the cube.
MASKED = {
    "if": (matmul(AB, f"if k <= m + 9:\n {PRODUCT}"), ["B"]),
    "bounds": (matmul(AB, PRODUCT).replace("range(35)", "range(n, 35)"), ["A"]),
    "select": (matmul(AB, f"{PRODUCT} if k > m else 0"), ["B"]),
    "both operands": (matmul(AB, f"if m <= k <= n + 14:\n {PRODUCT}"), ["A", "B"]),
    "a select that the source multiplies": (matmul(AB, "acc += (A[m, k] if k > m else 0) * B[k, n]"), []),
    "triangular result": (matmul(AB, f"if n <= m:\n {PRODUCT}"), []),
    "every other term": (matmul(AB, f"if k % 2 == 0:\n {PRODUCT}"), []),
    "causal Toeplitz": (matmul("A: f16[64], B: f16[35, 21]", f"if k <= m:\n {TOEPLITZ}"), ["B"]),
    "banded Toeplitz": (matmul("A: f16[7], B: f16[35, 21]", f"if 0 <= m - k < 7:\n {TOEPLITZ}"), ["B"]),
    "no overflow": (matmul(AB, "if k <= m:\n acc += A[m, k] * max(-B[k, n], 0)"), ["B"]),
    "integer weights": (matmul("A: f16[19, 35], B: i8[35, 21]", "if k <= m:\n acc += A[m, k] * f16(B[k, n])"), []),
}


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.sampled
def test_a_skipped_term_needs_a_promise_to_become_a_product(name, chip, write):
    text, needed = MASKED[name]
    arrays = inputs(load_kernel(path := write(text), {}))
    floats = {name for name in "AB" if arrays[name].dtype.kind == "f"}
    for promised in {(), tuple(needed)}:
        program, plan = lowered(path, chip, finite=promised)
        assert plan.finite == list(promised) and on_cube(plan) == (plan.finite == needed)
        for seed in range(3):
            given = poisoned(arrays, sorted(floats.difference(promised)), seed)
            assert_as_in_python(text, given, execute(program, given))


@pytest.mark.parametrize("seed", range(100, 100 + int(os.environ.get("AUTOTILE_FUZZ", 15))))
@pytest.mark.sampled
def test_random_products_keep_an_inf_where_it_belongs(seed, write):
    text, chip = random_product(seed), write(f'base = "{CHIPS[seed % 2]}"\nbarrier = 0\n', "chip.toml")
    program, _ = lowered(path := write(text), chip)
    arrays = inputs(load_kernel(path, {}))
    for name in "AB":
        given = arrays | {name: np.where(np.random.default_rng(seed).random((2, 36, 36)) < 0.02, np.nan, arrays[name])}
        given[name] = given[name].astype(np.float16)
        assert_as_in_python(text, given, execute(program, given))


NARROWED = matmul("A: f16[19, 35], B: f32[35, 21]", "x: f16 = f16(B[k, n])\npass\nif k <= m:\n acc += A[m, k] * x")
WHOLE = nest(
    "A: f16[19, 35], B: f32[35, 21], Y: f32[19, 21]",
    "W: f16[35, 21]\npass\nover k n:\n W[k, n] = f16(B[k, n])\n"
    "over m n k:\n if k <= m:\n  Y[m, n] += A[m, k] * W[k, n]",
)


@pytest.mark.parametrize(("text", "name"), [(NARROWED, "x"), (NARROWED, "B_operand"), (WHOLE, "W")])
def test_an_operand_that_can_overflow_needs_a_promise_of_its_own(text, name, chip, write):
    arrays = inputs(load_kernel(path := write(text), {}))
    large = arrays | {"B": np.where(np.arange(35)[:, None] == 18, np.float32(1e6), arrays["B"])}
    plan, found = results(path, chip, large, finite="B")
    assert not on_cube(plan) and np.isfinite(found["Y"][:18]).all()
    program, plan = lowered(write(stating(text, f"assert finite({name})")), chip)
    assert on_cube(plan) and plan.finite == [name]
    assert_as_in_python(text, arrays, execute(program, arrays))
    with pytest.raises(autotile.InputError, match=rf"relies on finite\({name}\), and {name}\[.*\] is inf"):
        execute(program, large)


def test_a_copy_of_a_finite_tensor_is_finite(chip, write):
    assert autotile.tile(write(WHOLE.replace("B: f32", "B: f16")), chip, finite="B").finite == ["B"]


def test_a_temporary_is_checked_before_it_is_overwritten(chip, write):
    text = stating(WHOLE, "assert finite(W)") + " for k in range(35):\n  W[k, 0] = 1\n  Y[0, 1] += W[k, 0]\n"
    arrays = inputs(load_kernel(path := write(text), {}))
    arrays["B"][3, 0] = 1e6
    with pytest.raises(autotile.InputError, match="W holds an inf or a NaN on the way"):
        results(path, chip, arrays)


def test_an_empty_ragged_sum_is_not_scaled(chip, write):
    body = "over b m n:\n for k in range(ragged(Len[b])):\n  Y[b, m, n] += A[k, m] * B[k, n] * S[b]"
    path = write(nest("A: f16[35, 19], B: f16[35, 21], S: f32[3], Len: i32[3], Y: f32[3, 19, 21]", body))
    arrays = inputs(load_kernel(path, {})) | {"Len": np.array([20, 0, 35]), "S": np.array([2, np.inf, 1], "f4")}
    arrays["A"][30] = np.nan
    plan, found = results(path, chip, arrays)
    assert not plan.finite
    np.testing.assert_array_equal(found["Y"][1], arrays["Y"][1])
    np.testing.assert_array_equal(found["Y"][0], arrays["Y"][0] + 2 * arrays["A"][:20].T @ arrays["B"][:20])
    plan = autotile.tile(path, chip, finite="S")
    assert on_cube(plan) and plan.finite == ["S"]


IMAGE, TAP = "X: f16[3, 7, 5, 9], F: f16[17, 3, 3, 9]", "X[b, h + r - 1, w + s - 1, c] * F[o, r, s, c]"
INSIDE = "0 <= h + r - 1 < 7 and 0 <= w + s - 1 < 5"
BORDERS = {
    "select": conv(IMAGE, f"acc += {TAP} if {INSIDE} else 0"),
    "if": conv(IMAGE, f"if {INSIDE}:\n acc += {TAP}"),
    "bounds": conv(IMAGE, f"acc += {TAP}")
    .replace("r in range(3)", "r in range(max(1 - h, 0), min(8 - h, 3))")
    .replace("s in range(3)", "s in range(max(1 - w, 0), min(6 - w, 3))"),
}


@pytest.mark.parametrize("cube", [True, False], ids=["cube", "vector"])
@pytest.mark.parametrize("name", BORDERS)
@pytest.mark.sampled
def test_a_border_is_zero_padding_on_either_unit(name, cube, chip, write):
    arrays = inputs(load_kernel(path := write(BORDERS[name]), {}))
    arrays["X"] = np.abs(arrays["X"]) + 1
    arrays["F"][4, 0, 2, 1] = np.inf
    plan, found = results(path, chip if cube else "scratchpad", arrays)
    assert on_cube(plan) == cube and not plan.finite
    padded = np.pad(arrays["X"].astype(float), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    expected = np.einsum("nhwcrs,orsc->nhwo", windows, arrays["F"].astype(float))
    assert np.isnan(expected[:, 0, :, 4]).all()
    np.testing.assert_array_equal(found["Y"], expected)


@pytest.mark.parametrize(
    "text",
    [
        summed("X: f16[19, 9], F: f16[17, 4, 9]", "mo", "qc", "if m >= q:\n acc += X[m - q, c] * F[o, q, c]"),
        summed(
            "X: f16[19, 5, 9], F: f16[17, 7, 9]",
            "mwo",
            "hc",
            "if 0 <= w + h - 3 < 5:\n acc += X[m, w + h - 3, c] * F[o, h, c]",
        ),
        conv("X: f16[3, 35, 9], F: f16[17, 3, 3, 9]", f"if {INSIDE}:\n acc += {TAP}").replace(
            "X[b, h + r - 1, w + s - 1, c]", "X[b, 5 * (h + r - 1) + w + s - 1, c]"
        ),
        summed(
            "X: f16[3, 7, 5, 9], D: f16[3, 7, 5, 17]",
            "orsc",
            "bhw",
            f"if {INSIDE}:\n acc += X[b, h + r - 1, w + s - 1, c] * D[b, h, w, o]",
        ),
    ],
    ids=["on one side", "a window wider than its image", "flattened", "gradient of a filter"],
)
def test_other_padded_convolutions_need_no_promise(text, chip, write):
    plan = autotile.tile(write(text), chip)
    assert on_cube(plan) and not plan.finite and not plan.notes


def test_a_border_does_not_read_weights_that_are_computed_later(write):
    text = nest(
        "X: f32[19], G: f32[4], Y: f32[19]",
        "W: f32[4]\nover m:\n if m < 4:\n  W[m] = G[m]\n over q:\n  if q <= m:\n   Y[m] += X[m - q] * W[q]",
    )
    arrays = inputs(load_kernel(path := write(text), {}))
    program, _ = verified(path)
    assert_as_in_python(text, arrays, execute(program, arrays))


def test_run_checks_only_the_indices_that_are_used(write):
    text = SCATTER.replace("Y: f32", "Valid: bool[T], Y: f32").replace("Y[Idx", "if Valid[t]: Y[Idx")
    program, _ = verified(write(text), distinct="Idx")
    valid, rows = np.arange(64) < 40, np.ones((64, 128), "f4")
    arrays = {"X": rows, "Idx": np.arange(64) * valid, "Valid": valid}
    assert execute(program, arrays)["Y"].sum() == 40 * 128
    with pytest.raises(autotile.InputError, match=re.escape("Idx holds the index 0 twice, at [0] and [40]")):
        execute(program, arrays | {"Valid": np.arange(64) < 41})


@pytest.mark.parametrize("count", [2, 5, 200])
def test_random_indices_repeat_unless_they_are_promised_not_to(count, write):
    for statement, differ in (("pass", False), ("assert distinct(Idx)", True)):
        kernel = load_kernel(write(stating(SCATTER, statement)), {"T": count})
        values = RandomContents(kernel)(kernel.tensors["Idx"], [range(count)])
        assert (len(set(values)) == count) == differ and 0 <= values.min() <= values.max() < 256


def test_more_tokens_than_slots_can_be_distinct_if_some_are_negative():
    _, plan = verified("kv_cache", sizes={"B": 1, "S": 7, "L": 3})
    assert plan.distinct == ["Slot"]


@pytest.mark.parametrize(("text", "promise"), [(SCATTER, {"distinct": "Idx"}), (CAUSAL, {"finite": "V"})])
def test_a_note_names_a_missing_promise_and_its_cost(text, promise, cli, write):
    ((kind, name),), path = promise.items(), write(text)
    plain, better = autotile.tile(path), autotile.tile(path, **promise)
    (note,) = plain.notes
    assert f"`assert {kind}({name})`" in note and f"{better.cycles:,} modelled cycles, not {plain.cycles:,}" in note
    assert plain.cycles > 1.1 * better.cycles and not better.notes
    assert note in cli("explain", path).out
    sizes = "T=32,64" if kind == "distinct" else "S=48,64"
    for command in (["tile"], ["tile", "--format", "triton", "--top", 1], ["tile", "-D", sizes], ["sweep", "-j", 1]):
        assert f"--{kind} {name}" in cli(*command, path).err
    assert not cli("tile", path, f"--{kind}", name).err


def test_a_promise_that_saves_little_gets_no_note(write):
    path = write(SCATTER)
    plain, better = (autotile.tile(path, cores=1, sizes={"T": 2}, distinct=name) for name in (None, "Idx"))
    assert plain.cycles <= 1.1 * better.cycles and not plain.notes


def test_a_kernel_that_lacks_no_promise_is_planned_once(monkeypatch):
    monkeypatch.delattr(notes, "_on_promises")
    monkeypatch.delattr(notes, "analyse")
    for name, sizes in (("kv_cache", {}), ("grouped", {}), ("resnet_conv", {"N": 1, "H": 14, "W": 14})):
        assert not autotile.tile(name, sizes=sizes).notes


def test_emitted_code_states_the_promises(cli, write):
    path, sentence = write(SCATTER), "The kernel promises distinct(Idx)"
    function = autotile.tiling_function(path, sizes={"T": (99, 100)}, distinct="Idx")
    assert all(sentence in text for text in (function.python_source, function.c_header, function.explain()))
    assert json.loads(function.to_json())["distinct"] == function.plan(T=100).distinct == ["Idx"]
    assert autotile.common_tiles(path, sizes={"T": [8, 64]}, distinct="Idx")["distinct"] == ["Idx"]
    assert f"# {sentence}" in cli("tile", path, "--format", "triton", "--distinct", "Idx").out
    assert "promises finite(V)" in cli("tile", write(CAUSAL), "-D", "S=512", "--format", "akg", "--finite", "V").err


def test_a_sweep_gives_each_kernel_the_promises_that_are_about_it(cli, write, tmp_path):
    command = ["sweep", write(SCATTER), write(CAUSAL), "-j", 1, "-o", tmp_path / "rows.jsonl"]
    assert cli(*command, "--distinct", "Idx", "--finite", "V").status == 0
    cycles = [json.loads(line)["cycles"] for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert cycles == [autotile.tile(command[1], distinct="Idx").cycles, autotile.tile(command[2], finite="V").cycles]
    assert "not from the same" in cli(*command).err


def test_a_sweep_with_no_promises_resumes_rows_from_before_there_were_any(cli, write):
    row = {"kernel": "kv_cache", "status": "optimal", "point": "p328386d880c"}  # as 0.1.0 numbered it
    assert "1 were in" in cli("sweep", "kv_cache", "-o", write(json.dumps(row) + "\n", "rows.jsonl")).err


def test_a_stored_plan_carries_its_promises(cli, write, tmp_path):
    path, plan = write(CAUSAL), tmp_path / "plan.json"
    cli("tile", path, "--finite", "V", "-o", plan)
    assert cli("verify", path, "--plan", plan).status == 0
    np.savez(tmp_path / "in.npz", P=np.ones((64, 64)), V=np.full((64, 96), np.nan))
    result = cli("run", path, "--plan", plan, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert result.status == 2 and "relies on finite(V), and V[0, 0] is nan" in result.err
    fields = json.loads(plan.read_text())
    plan.write_text(json.dumps(fields | {"finite": []}))
    assert cli("verify", path, "--plan", plan).status != 0
    assert cli("verify", path, "--plan", plan, "--finite", "V").status == 0


@pytest.mark.parametrize(
    ("kernel", "plan", "promise"),
    [("causal.nest", "causal.json", "V_operand to hold no inf"), ("scatter.nest", "scatter-distinct.json", "in Slot")],
)
def test_a_plan_of_the_first_revision_promises_what_it_assumed(kernel, plan, promise, cli):
    assert cli("verify", STORED / kernel, "--plan", STORED / plan).status == 0
    assert promise in cli("explain", STORED / kernel, "--plan", STORED / plan).out
