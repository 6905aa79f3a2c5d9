"""The MLIR reader, against MLIR's own tools."""

import re

import pytest
from msgspec import structs

import autotile
from autotile import InputError
from autotile.frontends.mlir.named_ops import _PRODUCTS, PRODUCTS
from autotile.frontends.source import load_kernel
from autotile.ir.expr import Load, Op
from tests.checks import verified
from tests.mlir_oracle import KERNELS, RETURNED, SIZES, assert_runs_as, mlir_opt, needs_mlir


def unnamed(kernel):
    """With its tensors numbered, and no names of loops or places in the file."""
    numbers = {name: str(k) for k, name in enumerate(kernel.tensors)}

    def renamed(value):
        if isinstance(value, Load):
            return Load(numbers[value.tensor], tuple(map(renamed, value.subscripts)), value.dtype)
        return structs.replace(value, args=tuple(map(renamed, value.args))) if isinstance(value, Op) else value

    statements = [
        (s.nest, s.domain, s.reduction, renamed(s.write.element), renamed(s.value)) for s in kernel.statements
    ]
    return [(t.dtype, t.shape, t.role) for t in kernel.tensors.values()], statements


@needs_mlir
@pytest.mark.parametrize("name", KERNELS)
def test_values_are_those_of_the_runner(name):
    assert_runs_as(KERNELS[name], KERNELS[name], SIZES.get(name, {}), RETURNED.get(name))


@needs_mlir
@pytest.mark.parametrize("flags", ["", "-mlir-print-local-scope -mlir-print-debuginfo", "-mlir-print-debuginfo"])
@pytest.mark.parametrize("name", KERNELS)
def test_a_reprint_is_the_same_kernel(name, flags):
    text, sizes = KERNELS[name], SIZES.get(name, {})
    places = {each: f"arg{k}" for k, each in enumerate(re.findall(r"%(\w+):", re.search(r"func.func @.*", text)[0]))}
    again = {re.sub("^[^_]+", lambda found: places[found[0]], key): size for key, size in sizes.items()}
    assert unnamed(load_kernel(mlir_opt(text, flags), again)) == unnamed(load_kernel(text, sizes))


@needs_mlir
@pytest.mark.parametrize("name", sorted(each for each in PRODUCTS if not re.search("contract|transpose", each)))
def test_a_named_operation_is_its_generic_form(name):
    loops, *operands = (part.split() for part in re.split("[:,]", _PRODUCTS[name.removeprefix("linalg.")]))
    windows = [loop for loop in "dhw" if f"k{loop}" in loops]
    extents = {loop: k + 2 for k, loop in enumerate(loops)}
    factors = {"strides": [2, 3, 4][: len(windows)], "dilations": [3, 1, 2][: len(windows)]} if "_n" in name else {}
    reach = {loop: 4 * extents[loop] + 3 * extents[f"k{loop}"] for loop in windows}
    a, b, c = (
        f"memref<{''.join(f'{sizes[loop]}x' for loop in operand)}f32>"
        for operand, sizes in zip(operands, (extents | reach, extents, extents), strict=True)
    )
    given = ", ".join(f"{key} = dense<{values}> : tensor<{len(values)}xi64>" for key, values in factors.items())
    op = f"{name} {f'{{{given}}}' * bool(given)} ins(%A, %B : {a}, {b}) outs(%C : {c})"
    text = f"func.func @f(%A: {a}, %B: {b}, %C: {c}) {{\n{op}\nreturn\n}}"
    assert "linalg.generic" in (generic := mlir_opt(text, "-linalg-generalize-named-ops"))
    assert unnamed(load_kernel(generic, {})) == unnamed(load_kernel(text, {}))


def test_a_product_on_tensors_goes_to_the_cube():
    _, plan = verified(KERNELS["dense"], "ascend910b", sizes={"X_0": 300})
    flows = {tensor: flow for band in plan.bands for tensor, flow in band.flows.items()}
    assert flows["X"] == ["DDR", "L1", "L0A"] and flows["W"] == ["DDR", "L1", "L0B"] and flows["Y"][-1] == "DDR"


def test_what_else_a_module_holds_is_passed_over():
    text = f"ml_program.global private mutable @seed(dense<0> : tensor<i64>) : tensor<i64>\n{KERNELS['matmul']}"
    resources = '{-#\n  dialect_resources: { builtin: { w: "0x04" } }\n#-}'
    assert unnamed(load_kernel(text + resources, {})) == unnamed(load_kernel(KERNELS["matmul"], {}))


def test_dynamic_sizes_may_be_ranges():
    function = autotile.tiling_function(KERNELS["dense"], "scratchpad", sizes={"X_0": (1, 64)})
    assert function(X_0=40)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("gemm", "math.fma", "vector.fma", r":16:14: vector.fma is not among"),
        ("gemm", "%A[%i, %k]", "%A[%i, %k + 1]", r":\d+:\d+: .*out of bounds"),
        ("gemm", "%A[%i, %k]", "%A[%i * %j, %k]", r":9:16: .*not affine"),
        ("gemm", "%a, %b fast", "%a, %lost fast", r":11:16: %lost is not defined"),
        ("gemm", "memref<9x6xf32>,", "memref<9x6xf32, strided<[8, 1]>>,", r":3:\d+: .*no other layout"),
        ("gemm", "%n: i32", "%m: i32", r"%n is not defined|unknown size"),
        ("matmul", "12x25", "13x25", r":2:8: one loop runs over 12 elements of %A and over 13 of %B"),
        ("matmul", "linalg.matmul ins", '"linalg.matmul"(', r":2:8: this is MLIR's generic form"),
        ("matmul", "24x12", "?x?", None),
        ("chain", "3x", "?x", r"A_0 has no value; .*-D A_0="),
    ],
)
def test_refusals_name_their_line(name, old, new, cause):
    text = KERNELS[name].replace(old, new)
    if cause is None:  # the other operands tell these sizes
        assert unnamed(load_kernel(text, {})) == unnamed(load_kernel(KERNELS[name], {}))
        return
    with pytest.raises(InputError, match=cause):
        load_kernel(text, SIZES.get(name, {}))
