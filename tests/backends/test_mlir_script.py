"""Transform scripts: mlir-opt applies them, and mlir-runner gives the kernel's values."""

import random
import re

import pytest

import autotile
from autotile import InputError
from tests.mlir_oracle import APPLY, KERNELS, RETURNED, SIZES, assert_runs_as, mlir_opt, needs_mlir

LINALG = [name for name, text in KERNELS.items() if "linalg." in text]


def transformed(name, target="scratchpad", flags="", **options):
    script = autotile.emit(KERNELS[name], target, format="mlir", sizes=SIZES.get(name, {}), **options)
    return mlir_opt(f"{KERNELS[name]}\n{script}", f"{APPLY} {flags}")


@needs_mlir
@pytest.mark.parametrize("target", ["scratchpad", "ascend910b"])
@pytest.mark.parametrize("name", LINALG)
def test_the_best_plan_keeps_the_values(name, target):
    assert_runs_as(transformed(name, target), KERNELS[name], SIZES.get(name, {}), RETURNED.get(name))


@needs_mlir
@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", LINALG)
def test_pinned_plans_keep_the_values(name, seed):
    rng, sizes = random.Random(seed), SIZES.get(name, {})
    bands = autotile.tile(KERNELS[name], "scratchpad", sizes=sizes).bands
    levels = rng.choice([1, 1, 2])
    loops = sorted(
        {loop for band in bands for loop in band.tiles if len(loop) == 1 or name in ("softmax", "convolution")}
    )
    fix = {loop: sorted(rng.choices(range(2, 9), k=levels), reverse=True) for loop in loops}
    text = transformed(name, fix=fix, hoist=rng.randrange(5), cores=rng.choice([1, 2]))
    assert "scf.for" in text
    assert_runs_as(text, KERNELS[name], sizes, RETURNED.get(name))


@needs_mlir
@pytest.mark.parametrize(
    ("fix", "hoist"),
    [({"m": 5, "n": 7, "k": 6}, 2), ({"m": 5, "n": 7, "k": 6}, 3), ({"m": (15, 5), "n": (16, 6), "k": 12}, 3)],
)
def test_mlir_packs_the_buffers_of_the_plan(fix, hoist):
    pins = {"fix": fix, "hoist": hoist, "cores": 1}
    buffers = autotile.tile(KERNELS["matmul"], "scratchpad", **pins).bands[0].buffers
    packed = re.findall(r"tensor.empty\(\) : tensor<(\S+)xf32>", transformed("matmul", **pins))
    assert sorted(packed) == sorted("x".join(map(str, each.shape)) for each in buffers if each.tensor in "AB")


@needs_mlir
def test_a_fill_and_an_epilogue_share_the_tiles_of_their_product():
    text = transformed("dense", fix={"m": 5, "n": 7, "k": 5})
    assert text.count("scf.for") - text.count("tensor.empty()") <= 3
    assert re.findall(r"^( +)\S+ = linalg\.(\w+)", text, re.M) == [
        (" " * 8, "fill"),
        (" " * 10, "matmul"),
        (" " * 8, "generic"),
    ]


def test_a_stored_plan_gives_its_script():
    plan = autotile.tile(KERNELS["matmul"], "scratchpad", fix={"m": 5, "n": 7, "k": 6})
    script = autotile.emit(KERNELS["matmul"], format="mlir", plan=plan)
    assert sorted(re.findall(r"tile_sizes (\[.*?\])", script)) == ["[0, 0, 6]", "[0, 7, 0]", "[5, 0, 0]"]


@pytest.mark.parametrize(
    ("kernel", "cause"), [("matmul", "for a kernel in MLIR's linalg"), (KERNELS["nans"], ":2:3: .*this is affine.for")]
)
def test_other_kernels_are_refused(kernel, cause):
    with pytest.raises(InputError, match=cause):
        autotile.emit(kernel, format="mlir")
