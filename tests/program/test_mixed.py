"""Mixed bands and online sums: the solver's choice, the pins, and faults that the checks must find."""

import json

import pytest
from msgspec import structs

import autotile
from autotile.check.verification import verify
from autotile.frontends.source import shipped_kernels
from autotile.ir.tile_program import Compute, Instruction
from tests.checks import lowered, verified
from tests.corruptions import corrupted, nodes

ATTENTION = {"sizes": {"H": 1, "S": 96}, "mixed": True, "fix": {"0.i": 64, "0.i@UB": 16, "0.j": 32}}


def failed(program, plan):
    return {check.name for check in verify(program, plan) if check.faults}


@pytest.mark.parametrize(("sizes", "mixed"), [({"M": 256}, True), ({"M": 8192, "N": 512, "K": 4096}, False)])
def test_the_solver_takes_the_cheaper_way(sizes, mixed):
    """Each tile of rows widens the weights anew, so for many rows a band of their own is better."""
    best, on, off = (autotile.tile("w4a8", sizes=sizes, fix={"m": 128}, mixed=own) for own in (None, True, False))
    assert best.cycles == min(on.cycles, off.cycles) and not any(band.stages for band in off.bands)
    assert any(band.stages[:1] == ["vector: S1_operand"] for band in best.bands) == mixed


def test_an_epilogue_that_stays_on_chip_can_use_both_vector_cores():
    best, plain = (autotile.tile("matmul_bias_gelu", "ascend950", sizes={"K": 128}, mixed=own) for own in (None, False))
    assert len(best.bands) == 1 and best.bands[0].stages and not best.bands[0].rings and best.cycles < plain.cycles
    verified("matmul_bias_gelu", "ascend950", sizes={"M": 100, "N": 130, "K": 70}, mixed=True)


def test_the_solver_agrees_with_exhaustive_search():
    options = {"sizes": {"M": 96, "N": 80, "K": 64}, "mixed": True}
    assert autotile.tile("matmul_bias_gelu", **options) == autotile.tile(
        "matmul_bias_gelu", solver="exhaustive", **options
    )


def test_two_vector_cores_halve_the_vector_work(cli, write):
    def busy(target):
        text = cli("explain", "matmul_bias_gelu", "-t", target, "--mixed=on", "--fix=m=128,128,16", "--fix=n=128").out
        return next(
            int(line.split()[1].replace(",", ""))
            for line in text.splitlines()
            if line.split()[:1] == ["Vector"] and line.split()[1][0].isdigit()
        )

    assert busy(write('base = "ascend910b"\n[cube]\nvector_cores = 1', "one.toml")) == 2 * busy("ascend910b")


def test_a_vector_core_cannot_see_the_others_rows():
    program, plan = lowered("flash_attention", **ATTENTION)
    assert not failed(program, plan)
    last = max(node.step for node, _ in program.nest.bands[0].instructions() if isinstance(node, Compute))

    def swapped(node):
        views = (structs.replace(v, vector_core=(v.vector_core + 1) % 2) if v.vector_core else v for v in node.views)
        return {"views": tuple(views)} if node.step >= last - 1 else {}

    assert "results" in failed(corrupted(program, nodes(Instruction, swapped)), plan)


def test_a_sum_that_is_not_rescaled_is_wrong():
    program, plan = lowered("flash_attention", **ATTENTION)

    without = nodes(Compute, lambda node: None if node.write.tensor == "total_local_UB" and not node.performs else {})
    assert failed(corrupted(program, without), plan) == {"results"}


def test_parts_that_are_added_without_their_maxima_are_wrong(monkeypatch):
    assert not failed(*lowered("flash_attention", **ATTENTION, split={"j": 3}))
    monkeypatch.setattr("autotile.program.joins._as_seen_by", lambda *_: None)
    assert failed(*lowered("flash_attention", **ATTENTION, split={"j": 3})) == {"results"}


def test_a_plain_max_is_waited_for_only_if_no_rescaling_can_follow_it(write):
    text = shipped_kernels()["flash_attention"].read_text().replace("running_max", "max")
    options = {"sizes": {"H": 1, "S": 512}, "fix": {"j": 32}, "mixed": True, "cut": "none"}
    assert autotile.tile(write(text), **options).cycles == autotile.tile("flash_attention", **options).cycles
    with pytest.raises(autotile.Infeasible, match="j cannot be tiled by 32"):
        autotile.tile(write(text.replace("exp(", "1 + exp(")), **options)


def test_a_stored_plan_with_unequal_levels_is_refused(cli, write):
    plan = json.loads(autotile.tile("matmul_bias_gelu", fix={"m": 128}, mixed=True).to_json())
    plan["bands"][0]["tiles"]["m"] = [128, 64, 16]
    result = cli("verify", "matmul_bias_gelu", "--plan", write(json.dumps(plan)))
    assert result.status == 2 and "m needs equal tiles in L1 and L0" in result.err


def test_each_stage_has_its_own_level():
    pins = {"m": (64, 64, 16), "n@UB": 32, "n": 64, "k": (256, 128, 32)}
    _, plan = verified("w4a8", sizes={"M": 100, "N": 130, "K": 600}, fix=pins, mixed=True)
    shapes = {buffer.name: buffer.shape for buffer in (*plan.bands[0].buffers, *plan.bands[0].rings)}
    assert (shapes["W_operand_local_UB"], shapes["W_operand_ring"]) == ([32, 32], [256, 64])
    assert (shapes["acc_local_UB"], shapes["acc_ring"]) == ([16, 32], [64, 64])


@pytest.mark.parametrize("kernel", ["matmul", "softmax"])
def test_nothing_to_mix(kernel, cli):
    result = cli("tile", kernel, "--mixed", "on")
    assert result.status == 1 and "no band can be mixed" in result.err


def test_a_stride_in_the_unified_buffer_is_priced(write):
    free = write('base = "ascend910b"\n[vector.cycles]\nstrided = [0, 0]', "free.toml")
    for kernel, slower in (("rope_slice", True), ("swiglu", False)):
        priced, unpriced = (autotile.tile(kernel, target, copies=1).cycles for target in (None, free))
        assert (priced > unpriced) == slower and priced >= unpriced
