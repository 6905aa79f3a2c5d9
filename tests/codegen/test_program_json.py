"""The tile program's JSON is all that a back end needs: the manual's example runs it."""

import json
import runpy

import numpy as np
import pytest
from jsonschema import Draft202012Validator

import autotile
from tests.manual import ROOT, examples
from tests.unrolled import small_sizes

TINY = {"base": "scratchpad", "memory": {"SRAM": {"bytes": 512}}}
KERNELS = {
    "matmul": """
def f(A: f64[12, 14], B: f64[14, 10], C: f64[12, 10]):
    for m in range(12):
        for n in range(10):
            C[m, n] = 0
            for k in range(14):
                C[m, n] += A[m, k] * B[k, n]""",
    "rownorm": """
def f(X: f64[12, 8], s: f64[12], Y: f64[12, 8]):
    for r in range(12):
        s[r] = 0
        for c in range(8):
            s[r] += X[r, c]
        for c in range(8):
            Y[r, c] = X[r, c] / s[r]""",
    "jacobi": """
def f(A: f64[90], B: f64[90]):
    for t in range(12):
        for i in range(1, 89):
            B[i] = 0.33 * (A[i - 1] + A[i] + A[i + 1])
        for i in range(1, 89):
            A[i] = 0.33 * (B[i - 1] + B[i] + B[i + 1])""",
    "scaled": """
def f(A: f32[32, 32], B: f32[32, 32], C: f32[32, 32]):
    for m in range(32):
        for n in range(32):
            for k in range(32):
                C[m, n] += 2 * A[m, k] * B[k, n]""",
}


@pytest.fixture(scope="module")
def back_end(tmp_path_factory):
    (example,) = (block for block in examples((ROOT / "docs/guides/back-end.md").read_text()) if block.kind == "python")
    path = tmp_path_factory.mktemp("back_end") / "tiny.py"
    path.write_text(example.text)
    return runpy.run_path(str(path))["run"]


@pytest.mark.parametrize(
    ("name", "target", "pins"),
    [
        ("matmul", TINY, {}),
        ("matmul", "scratchpad", {"fix": {"m": 5, "n": 4, "k": 3}, "hoist": 2, "copies": 2}),
        ("matmul", {"base": "scratchpad", "vector": {"cores": 4}}, {"fix": {"k": 3}, "split": {"k": 2}}),
        ("rownorm", TINY, {}),
        ("jacobi", TINY, {}),
        ("scaled", "ascend910b", {}),
        ("scaled", "ascend910b", {"mixed": True}),
    ],
)
def test_the_example_back_end_agrees_with_python(name, target, pins, back_end):
    tensors = json.loads(autotile.emit(KERNELS[name], target, format="program", **pins))["tensors"]
    generator, parameters = np.random.default_rng(0), [t for t in tensors if t["role"] != "temporary"]
    arrays = {t["name"]: generator.random(t["shape"], f"float{t['dtype'][1:]}") for t in parameters}
    expected = {name: array.copy() for name, array in arrays.items()}
    scope = {}
    exec("from __future__ import annotations" + KERNELS[name], scope)
    scope["f"](**expected)
    back_end(KERNELS[name], target, arrays, **pins)
    assert all(np.allclose(arrays[name], expected[name]) for name in arrays)


@pytest.mark.parametrize("name", ["grouped", "kv_cache", "max_pool"])
def test_programs_follow_the_published_schema(name, cli):
    sizes = [f"-D{size}={value}" for size, value in small_sizes(name).items()]
    text = cli("emit", name, *sizes, "--format", "program").out
    assert text.strip() == autotile.tile_program(name, sizes=small_sizes(name)).to_json()
    validator = Draft202012Validator(json.loads((ROOT / "schemas/program.schema.json").read_text()))
    validator.validate(json.loads(text))
    assert not validator.is_valid(json.loads(text.replace('"kind": "band"', '"kind": "loop"')))
