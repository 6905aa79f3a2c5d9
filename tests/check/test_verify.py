"""The checker can fail: for each rule, a good plan or program is corrupted. And `run`, as users call it."""

import json

import numpy as np
import pytest
from msgspec import structs

from autotile import InputError
from autotile.check.verification import verify
from autotile.frontends.source import load_kernel, shipped_kernels
from autotile.ir.affine import iterator
from autotile.ir.tile_program import Axis, Compute, Copy, For, Let, Map
from autotile.polyhedral import legality
from tests.checks import LONG_ROWS, lowered, simulate, verified, with_its_types, without_verdict
from tests.composites import composite, op, tensor, to_nz
from tests.corruptions import buffer, corrupted, nodes

SOFTMAX = {"sizes": {"R": 24, "C": 100}, "fix": {"r": 4}, "cores": 2, "in_place": False}
MATMUL = {"sizes": {"M": 40, "N": 64, "K": 72}, "fix": {"m": 32, "n": 32, "k": (32, 16)}, "cores": 2}
SCAN = "def f(A: i32[16, 16]):\n for i in range(1, 16):\n  for j in range(1, 16):\n   A[i, j] = A[i - 1, j - 1] + 1\n"


def failures(kernel, options, corrupt, budget=np.inf):
    program, plan = lowered(kernel, **options)
    first = next(band.number for band in program.nest.bands if not band.role)
    program = corrupted(program, lambda band: corrupt(band) if band.number == first else band)
    return {check.name: check.faults[0] for check in verify(program, plan, budget) if check.faults}


@pytest.mark.parametrize("target", ["ascend910", "ascend910b", "scratchpad"])
@pytest.mark.parametrize("name", shipped_kernels())
@pytest.mark.sampled
def test_shipped_kernels_verify_at_full_size(name, target):
    checks = verify(*lowered(name, with_its_types(name, target)), budget=0)
    doubts = [("rewrites", "inconclusive")] if name in LONG_ROWS and target != "scratchpad" else []
    assert [(check.name, check.verdict) for check in checks if check.verdict != "ok"] == doubts


@pytest.mark.parametrize("target", ["ascend910", "ascend910b", "scratchpad"])
@pytest.mark.parametrize("name", shipped_kernels())
@pytest.mark.sampled
def test_shipped_kernels_move_the_bytes_that_their_plans_say(name, target):
    sizes, target = load_kernel(name, {}).sizes, with_its_types(name, target)
    small = {size: 5 + 2 * k if len(sizes) > 3 else 37 + 18 * k for k, size in enumerate(sizes)}
    small |= {"rope_slice": {"W": 100, "R": 64}, "matmul_mx": {"K": 96}, "top_k": {"K": 3}}.get(name, {})
    # Under a condition, or where data decides, the count is an upper bound.
    bounded = name in ("resnet_conv", "kv_cache", "grouped", "swiglu_quant", "decode")
    exact = verified(name, target, np.inf, sizes=small)[1].ddr_exact
    assert exact != bounded or (
        not exact and name.endswith(("_attention", "_backward", "top_k", "argmax"))
    )  # by their plans


@pytest.mark.parametrize("budget", [0, np.inf], ids=["sampled", "whole"])
def test_an_offset(budget):
    found = failures("softmax", SOFTMAX, buffer("total_local_UB", offset=lambda b: b["e_local_UB"].offset + 32), budget)
    assert "element 8 of e_local_UB and element 0 of total_local_UB" in found["overlap"]
    assert "step 10, buffer Y_local_UB: Y[0, " in found["results"]


def test_a_prefetch_shows_an_overlap_with_the_next_copy():
    second = buffer("Y_tmp0_local_UB", offset=lambda b: b["X_local_UB"].offset + b["X_local_UB"].bytes)
    assert {"overlap", "results"} <= failures("softmax", SOFTMAX, second).keys()


def test_capacity_and_alignment():
    assert (
        "element 8 of e_local_UB lies outside"
        in failures("softmax", SOFTMAX, buffer("e_local_UB", offset=196576))["capacity"]
    )
    assert failures("softmax", SOFTMAX, buffer("e_local_UB", offset=100004)).keys() == {"alignment"}


def test_a_lifetime():
    assert "needed at step 7" in failures("softmax", SOFTMAX, buffer("e_local_UB", erase=7))["lifetimes"]
    sums = {"sizes": {"R": 4, "C": 4096}, "fix": {"c": 512}}
    assert "X_local_UB is live during [1" in failures("reduce_sum", sums, buffer("X_local_UB", alloc=1))["lifetimes"]


def test_a_buffer_too_small():
    found = failures("softmax", SOFTMAX, buffer("e_local_UB", shape=(3, 112)))
    assert "buffer e_local_UB: a tile reaches element 3 of dimension 0" in found["bounds"] and "results" in found


def test_a_view_that_starts_too_late():
    def shifted(compute):
        written, *read = compute.views
        return {"views": (structs.replace(written, origin=tuple(start + 1 for start in written.origin)), *read)}

    found = failures("softmax", SOFTMAX, nodes(Map, shifted))
    assert "a tile reaches element -1 of dimension 0" in found["bounds"] and "results" in found


def test_a_load_that_leaves_its_tensor():
    def wider(copy):
        *rows, columns = copy.axes
        return {"axes": (*rows, structs.replace(columns, stop=columns.stop + 1))} if copy.value.tensor == "X" else {}

    found = failures("softmax", SOFTMAX, nodes(Copy, wider))
    assert "tensor X: a tile reaches element 100 of dimension 1, which has 100" in found["bounds"]
    assert "an index into X is 100" in found["results"]


def test_a_buffer_too_small_for_a_subscript_that_wraps(write):
    nest = write("def f(X: f32[64], Y: f32[512]):\n for i in range(512):\n  Y[i] = X[(3 * i) % 64] + 1")
    found = failures(nest, {"fix": {"i": 8}}, buffer("X_local_UB", shape=(8,)))
    assert "buffer X_local_UB: a tile reaches element" in found["bounds"]


@pytest.mark.parametrize("kernel", ["matmul", "softmax"])
@pytest.mark.parametrize(("change", "fault"), [(-1, "never runs"), (1, "runs twice")])
def test_a_tail(kernel, change, fault):
    def stretch(compute):
        (start, stop), *others = compute.tile
        axes = tuple(structs.replace(a, stop=a.stop + change) if a.variable == 0 else a for a in compute.axes)
        return {"tile": ((start, stop + change), *others), "axes": axes}

    found = failures(kernel, MATMUL if kernel == "matmul" else SOFTMAX, nodes(Compute, stretch))
    assert fault in found["every iteration once"] and "results" in found


def test_a_lost_mask(write):
    nest = write("def f(X: f32[16, 16]):\n for i in range(16):\n  for j in range(i):\n   X[i, j] = X[i, j] + 1")
    found = failures(nest, {"fix": {"i": 8, "j": 8}}, nodes(Compute, lambda _: {"mask": None}))
    assert "] runs, and the source has no such iteration" in found["every iteration once"]


def test_a_missing_last_tile():
    found = failures("matmul", MATMUL, nodes(For, lambda f: {"stop": f.stop - (f.tiles == (2, 0))}))
    assert "S1[m=0, n=0, k=64] never runs" in found["every iteration once"] and {"results", "traffic"} <= found.keys()


def test_a_stride():
    found = failures("softmax", SOFTMAX, buffer("X_local_UB", strides=(96, 1)))
    assert "X_local_UB has the strides (96, 1)" in found["alignment"] and "overlap" in found["results"]


@pytest.mark.parametrize("value", [1, None])
def test_a_padding_value(value):
    found = failures("matmul", MATMUL, nodes(Copy, lambda copy: {"pad": value} if copy.pad == 0 else {}))
    assert found.keys() == {"GEMM rules", "results"} and "A_local_L1_local_L0A" in found["GEMM rules"]


def test_a_loop_order(write):
    def backwards(band):
        tile = band.variables.index("i_tile")
        flipped = [iterator(k) * -1 + 3 if k == tile else iterator(k) for k in range(len(band.variables))]
        return nodes(Let, lambda let: {"value": let.value.substitute(flipped)})(band)

    found = failures(write(SCAN), {"fix": {"i": 4, "j": 4}}, backwards)
    assert {"dependences", "results"} <= found.keys() and "every iteration once" not in found
    assert "S0[i=5, j=2] runs before S0[i=4, j=1], and A[i, j] (line 4) and A[i - 1, j - 1]" in found["dependences"]


def test_the_order_inside_a_tile_of_a_recurrence(write):
    def at_once(loop):
        """The loop that carries the dependence becomes one more axis of the operations in it."""
        if loop.tiles:
            return {}
        axis = Axis(variable=loop.variable, start=loop.start, stop=loop.stop)
        body = tuple(structs.replace(compute, axes=(axis, *compute.axes)) for compute in loop.body)
        return {"stop": loop.start + 1, "body": body}

    found = failures(write(SCAN), {"fix": {"i": 4, "j": 4}}, nodes(For, at_once))
    assert found.keys() == {"dependences", "results"}
    assert "S0[i=2, j=2] runs before S0[i=1, j=1]" in found["dependences"]


def test_a_race(write):
    def by_core(band):
        core = iterator(band.core)
        loops = nodes(For, lambda loop: {"start": core, "stop": core + 1} if loop.tiles == (0, 0) else {})
        return structs.replace(loops(band), cores=4)

    assert "run on different cores" in failures(write(SCAN), {"fix": {"i": 4, "j": 4}}, by_core)["cores do not race"]


@pytest.fixture
def edited(cli, write):
    def run(arguments, edit, command="verify", *more):
        plan = json.loads(cli("tile", *arguments.split()).out)
        edit(plan["bands"])
        return cli(command, arguments.split()[0], "--plan", write(json.dumps(plan)), *more)

    return run


@pytest.mark.parametrize("name", shipped_kernels())
@pytest.mark.sampled
def test_a_stored_plan_is_rebuilt_as_it_was(name, cli, write):
    path = write(cli("tile", name, "-t", with_its_types(name, "ascend910"), "--cores", 7).out)
    stored, fresh = (
        cli("explain", name, "--program", *how).out.splitlines()
        for how in (["--plan", path], ["-t", "ascend910", "--cores", 7])
    )
    assert stored[2:] == without_verdict(fresh)[2:] and "as given" in stored[1]


@pytest.mark.parametrize("cores", [[], ["--cores", 20]])
def test_a_stored_plan_that_leaves_cores_idle_keeps_its_cycles(cli, write, cores):
    pins = ["-D", "M=1408", "-D", "N=256", "--fix", "m=128", "--fix", "n=256", "--split", "m=11", "--split", "none"]
    path = write(cli("tile", "matmul", *pins, *cores).out)
    stored, fresh = (cli("explain", "matmul", *how).out.splitlines() for how in (["--plan", path], [*pins, *cores]))
    assert stored[1].split()[0] == fresh[1].split()[0] and stored[2:] == without_verdict(fresh)[2:]


def test_smaller_tiles_chosen_by_hand_pass(edited):
    result = edited("matmul -D M=200 -D N=96 -D K=80", lambda bands: bands[0]["tiles"].update(m=[16, 16], k=[32, 16]))
    assert result.status == 0 and "all tiles" in result.out and "FAILED" not in result.out


@pytest.mark.parametrize(
    ("arguments", "edit", "status", "message"),
    [
        ("softmax -D R=8", lambda b: b[0]["tiles"].update(c=[512]), 1, "top[r] (line 9) and top[r] (line 12)"),
        ("softmax -D R=96", lambda b: b[0]["tiles"].update(r=[48]), 1, "overlap: band 0: at step"),
        ("softmax -D R=96", lambda b: b[0].update(cores=96, tiles={"r": [1], "c": [1024]}), 1, "uses 96 cores"),
        ("softmax -D R=2 -D C=60000", lambda b: b.reverse(), 1, "runs before"),
        ("matmul -D M=64 -D N=64 -D K=64", lambda b: b[0]["tiles"].update(k=[24, 8]), 1, "not whole granules of 16"),
        ("matmul --fix m=128 --fix k=64", lambda b: b[0]["tiles"].update(m=[128, 64]), 1, "two tiles of m differ"),
        (
            "matmul --fix k=64 --hoist 0",
            lambda b: b[0].update(order=["k", "m", "n"]),
            1,
            "inside the reduction along k",
        ),
        ("matmul_cast", lambda b: b[0]["statements"].reverse(), 1, "order of its statements breaks the flow"),
        ("matmul", lambda b: b[0]["split"].update(q=2), 2, "unknown loop 'q'"),
        ("matmul_cast --fix k=64", lambda b: b[0]["split"].update(k=2), 2, "cannot be split over cores"),
        ("matmul --hoist 0", lambda b: b[0]["buffers"][0].update(hoist=3), 2, "hoist of A_local_L1 must be from 0 to"),
        ("matmul", lambda b: b[0]["buffers"][-1].update(hoist=1), 2, "it is not loaded from DDR"),
        ("softmax", lambda b: b[0].update(dense=["r", "c"]), 2, "cannot form a dense row"),
        ("matmul", lambda b: b[0]["tiles"].pop("k"), 2, "the loop k is missing"),
        ("matmul", lambda b: b[0]["tiles"].update(k=[0, 0]), 2, "a tile of k must be from 1"),
        ("matmul", lambda b: b[0]["statements"].pop(), 2, "S1 0 times"),
        ("matmul", lambda b: b[0]["buffers"][0].update(offset="x"), 2, "buffers[0].offset"),
    ],
)
def test_a_plan_edited_wrongly(edited, arguments, edit, status, message):
    result = edited(arguments, edit)
    assert result.status == status and message in result.out + result.err


def test_run_refuses_a_plan_that_breaks_a_rule(edited, tmp_path):
    result = edited("softmax", lambda b: b[0]["buffers"][0].update(offset=0), "run", "--outputs", tmp_path / "o.npz")
    assert result.status == 1 and not (tmp_path / "o.npz").exists()


def test_a_huge_kernel_is_sampled_and_says_so(cli):
    result = cli("verify", "matmul", "-D", "M=1000001", "-D", "N=70000", "-D", "K=90001")
    assert result.status == 0 and "first, interior and tail tiles" in result.out


def test_run(cli, tmp_path):
    x = np.random.default_rng(0).normal(size=(50, 77)).astype(np.float16)
    np.savez(tmp_path / "i.npz", X=x)
    result = cli(
        "run", "softmax", "-D", "R=50", "-D", "C=77", "--inputs", tmp_path / "i.npz", "--outputs", tmp_path / "o.npz"
    )
    assert (result.status, result.out) == (0, "")
    with np.load(tmp_path / "o.npz") as outputs:
        assert list(outputs) == ["Y"] and outputs["Y"].dtype == np.float16
        np.testing.assert_allclose(outputs["Y"], np.exp(x, dtype=float) / np.exp(x, dtype=float).sum(1)[:, None], 5e-3)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"X": np.ones(4)}, "the array Idx is missing"),
        ({"X": np.ones(4), "Idx": [0, 1], "y": [1]}, "did you mean 'Y'"),
        ({"X": np.ones(5), "Idx": [0, 1]}, "shape [5], not [4]"),
        ({"X": np.ones(4), "Idx": [0.5, 1]}, "holds float64, not i32"),
        ({"X": np.ones(4), "Idx": [0, 2**40]}, "values that i32 cannot hold"),
        ({"X": np.ones(4), "Idx": [0, 4]}, "an index into X is 4, outside [0, 4); it comes from Idx[1]"),
        ({"X": np.array([None] * 4), "Idx": [0, 1]}, "not an .npz file of numeric arrays"),
    ],
)
def test_run_refuses_wrong_arrays(arrays, cause, cli, write, tmp_path):
    nest = write("def f(X: f32[4], Idx: i32[2], Y: f32[2]):\n for t in range(2):\n  Y[t] = X[Idx[t]]\n")
    np.savez(tmp_path / "i.npz", **arrays)
    result = cli("run", nest, "--inputs", tmp_path / "i.npz", "--outputs", tmp_path / "o.npz")
    assert result.status == 2 and cause in result.err and not (tmp_path / "o.npz").exists()


def test_bf16(write):
    nest = write(shipped_kernels()["matmul_cast"].read_text().replace("f16", "bf16"))
    a, b = np.arange(20 * 40).reshape(20, 40) % 5, np.arange(40 * 30).reshape(40, 30) % 3
    outputs = simulate(nest, {"A": a, "B": b}, sizes={"M": 20, "N": 30, "K": 40})[1]
    assert outputs["C"].dtype == np.float32 and np.array_equal(outputs["C"], a @ b)


@pytest.mark.parametrize("target", ["ascend910", "ascend910b"])
def test_a_composite_takes_and_gives_arrays_in_their_declared_layout(target):
    a, b = np.arange(48 * 32).reshape(48, 32) % 5, np.arange(32 * 64).reshape(32, 64) % 3
    inputs = [tensor("a", a.shape, "float16", True), tensor("b", b.shape, "float16", True)]
    product, result = (tensor(name, (48, 64), "float16", True) for name in "cz")
    description = composite(inputs, [op("MatMul", inputs, product), op("Neg", [product], result)])
    outputs = simulate(description, {"a": to_nz(a), "b": to_nz(b)}, target)[1]
    assert np.array_equal(outputs["z"], to_nz(-a @ b))


@pytest.mark.parametrize("body", ["Y[t] = X[Idx[t]] if Idx[t] >= 0 else 0", "if Idx[t] >= 0: Y[t] = X[Idx[t]]"])
def test_an_index_need_only_be_in_range_where_it_is_used(body, write):
    nest = write(f"def f(X: f32[4], Idx: i32[3], Y: f32[3]):\n for t in range(3):\n  {body}\n")
    assert simulate(nest, {"X": np.arange(4) + 5, "Idx": np.array([3, -1, 0])})[1]["Y"].tolist() == [8, 0, 5]
    with pytest.raises(InputError, match="an index into X is 9"):
        simulate(nest, {"X": np.arange(4), "Idx": np.array([9, -1, 0])})


def test_an_update_in_place_cannot_be_repeated(write, monkeypatch):
    nest = write("def f(X: i32[8, 8], S: i32):\n S *= 2\n for i in range(8):\n  for j in range(8):\n   X[i, j] += S")
    monkeypatch.setattr(legality._Nest, "check_repeats", lambda self: None)
    found = failures(nest, {"fix": {"i": 2}}, lambda band: band)
    assert "S0 updates S again in each tile" in found["every iteration once"]


def test_a_sample_may_name_a_tensor_that_is_never_read(write):
    nest = """
        def f(A: f32[40], B: f32[40], Y: f32[40]):
            for i in range(40):
                Y[i] = A[i] if i < 0 else B[i]
    """
    _, plan = verified(write(nest), budget=0)
    assert "A" not in plan.bands[0].flows
