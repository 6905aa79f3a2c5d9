"""`verify` does not trust the planner: rewrites are broken on purpose, at sizes too large to run whole."""

import random

import pytest
from msgspec import structs

from autotile.check.slices import Slicer
from autotile.check.verification import check_rewrites
from autotile.frontends.source import load_kernel, shipped_kernels
from autotile.ir.affine import Affine, iterator
from autotile.ir.builder import KernelBuilder
from autotile.ir.dtypes import bf16
from autotile.ir.expr import Const, Load, Op, rewrite
from autotile.ir.isl import Isl, set_text
from autotile.ir.kernel import Promises
from autotile.program import rewriting
from autotile.rewrite import isolation, operands
from tests.checks import LONG_ROWS

GEMM = """
def f(A: f16[4096, 4096], B: f16[4096, 4096], alpha: f32, C: f32[4096, 4096]):
    for m in range(4096):
        for n in range(4096):
            for k in range(4096):
                C[m, n] += alpha * A[m, k] * B[k, n]
"""
PADDED = """
def f(X: f16[64, 512, 128], F: f16[128, 3, 128], Y: f32[64, 512, 128]):
    for n in range(64):
        for w in range(512):
            for o in range(128):
                Y[n, w, o] = 0
                for s in range(3):
                    if 0 <= w + s - 1 < 512:
                        for c in range(128):
                            Y[n, w, o] += X[n, w + s - 1, c] * F[o, s, c]
"""
SQUARES = """
def f(X: bf16[4096, 4096], Y: bf16[4096]):
    for c in range(4096):
        total: f32 = 0
        for r in range(4096):
            total += X[r, c] * X[r, c]
        Y[c] = total / 7
"""


def failed(result):
    """The names of the checks that fail in the command's table."""
    rows = result.out.split("\n\n")[1].splitlines()
    return [row.partition("  ")[0] for row in rows if "FAILED" in row]


def rebuilt(kernel, statement, value=None, domain=None):
    """The kernel with a statement changed, and its accesses true to the change."""
    builder = KernelBuilder()
    builder.tensors = kernel.tensors
    where = (statement.loops, statement.nest, domain or statement.domain, statement.write.element)
    builder.add(*where, value or statement.value, reduction=statement.reduction, name=statement.name)
    return structs.replace(
        kernel, statements=tuple(builder.statements[0] if s is statement else s for s in kernel.statements)
    )


def transposed(kernel):
    def swap(node):
        is_b = isinstance(node, Load) and node.tensor == "B"
        return structs.replace(node, subscripts=node.subscripts[::-1]) if is_b else node

    product = max(kernel.statements, key=lambda statement: len(statement.loops))
    return rebuilt(kernel, product, rewrite(product.value, swap))


def without_tail(loop):
    def cut(kernel):
        product = max(kernel.statements, key=lambda statement: len(statement.loops))
        box = [f"0 <= i{k} < {len(values) - (k == loop)}" for k, values in enumerate(product.ranges)]
        return rebuilt(kernel, product, domain=set_text(len(box), box))

    return cut


@pytest.fixture
def broken(monkeypatch):
    """Has the planner's last rewrite also do this."""

    def patch(change):
        sound = rewriting.start_products_at_zero
        monkeypatch.setattr(rewriting, "start_products_at_zero", lambda *arguments: change(sound(*arguments)))

    return patch


@pytest.fixture
def kernels(write):
    """A source, and one that differs from it in a piece of text."""

    def pair(text, old, new):
        assert old in text
        return load_kernel(write(text), {}), load_kernel(write(text.replace(old, new)), {})

    return pair


@pytest.mark.parametrize("text", [GEMM, PADDED], ids=["gemm", "padded"])
def test_sound_rewrites_pass(text, cli, write):
    result = cli("verify", write(text))
    (row,) = (line.split() for line in result.out.splitlines() if line.startswith("rewrites"))
    assert result.status == 0 and row[1] == "ok" and row[3] == "boxes"


@pytest.mark.parametrize("change", [transposed, without_tail(1), without_tail(2)], ids=["B", "column", "term"])
def test_a_broken_product(change, broken, cli, write):
    broken(change)
    result = cli("verify", write(GEMM))
    assert result.status == 1 and failed(result) == ["rewrites"] and "as planned: C[" in result.err


def test_a_dropped_scale(monkeypatch, cli, write):
    sound = isolation.sum_apart
    for module in (isolation, operands):
        monkeypatch.setattr(module, "sum_apart", lambda *given: sound(*given[:4], [], *given[5:]))
    assert failed(cli("verify", write(GEMM))) == ["rewrites"]


def test_a_mask_that_is_off_by_one(broken, cli, write):
    def narrower(node):
        if isinstance(node, Op) and node.op in ("ge", "le") and isinstance(node.args[0], Affine):
            return structs.replace(node, op={"ge": "gt", "le": "lt"}[node.op])
        return node

    def change(kernel):
        staging = next(s for s in kernel.statements if rewrite(s.value, narrower) != s.value)
        return rebuilt(kernel, staging, rewrite(staging.value, narrower))

    broken(change)
    assert failed(cli("verify", write(PADDED))) == ["rewrites"]


def test_a_range_of_sizes_shows_the_check_that_fails(broken, cli, write):
    broken(lambda kernel: structs.replace(kernel, statements=kernel.statements[:1]))
    nest = "def f(X: f32[N], Y: f32[N], Z: f32[N]):\n for i in range(N):\n  Y[i] = X[i]\n  Z[i] = X[i] * 3\n"
    result = cli("verify", write(nest), "-D", "N=100..200")
    assert result.status == 1 and "FAILED" in result.out and "at N=100, rewrites: as planned: Z[" in result.out


def test_one_lost_term_shows_through_a_narrow_type(kernels):
    """It is a 4096th of the sum, and bf16 is allowed a 25th."""
    (fault,) = check_rewrites(*kernels(SQUARES, "for r in range(4096)", "for r in range(4095)")).faults
    assert "with both in f32" in fault


def test_another_order_of_summing_is_no_fault(kernels):
    check = check_rewrites(*kernels(SQUARES, "X[r, c] * X[r, c]", "X[4095 - r, c] * X[4095 - r, c]"))
    assert check.verdict == "ok" and "boxes of Y" in check.note


def test_lost_precision(kernels):
    assert check_rewrites(*kernels(GEMM, "alpha * A[m, k]", "alpha * f32(bf16(A[m, k]))")).faults


@pytest.mark.parametrize(("dtype", "sound"), [("i16", True), ("i32", False)])
def test_integers_through_f32(dtype, sound, kernels):
    text = f"def f(X: {dtype}[64], Y: {dtype}[64]):\n for i in range(64):\n  Y[i] = max(X[i], 3)"
    faults = check_rewrites(*kernels(text, "max(X[i], 3)", f"{dtype}(max(f32(X[i]), 3))")).faults
    assert faults == () if sound else "on large integers" in faults[0]


def test_a_fault_on_one_column_in_the_interior(kernels):
    text = """
        def f(X: f32[9000, 9000], Y: f32[9000, 9000]):
            for i in range(9000):
                for j in range(9000):
                    Y[i, j] = X[i, j]
    """
    (fault,) = check_rewrites(*kernels(text, "= X[i, j]", "= X[i, j] if j != 1234 else 7")).faults
    assert ", 1234] is 7" in fault


CAUSAL = """
def f(P: f16[4096, 4096], V: f16[4096, 4096], O: f32[4096, 4096]):
    for m in range(4096):
        for n in range(4096):
            for k in range(m + 1):
                O[m, n] += P[m, k] * V[k, n]
"""


def test_a_product_with_zero_needs_the_promise(kernels):
    skipped = "range(m + 1):\n                O[m, n] += P[m, k]"
    source, planned = kernels(CAUSAL, skipped, "range(4096):\n                O[m, n] += (P[m, k] if k <= m else 0)")
    assert "with some NaNs" in check_rewrites(source, planned).faults[0]
    assert check_rewrites(structs.replace(source, promises=Promises(finite=("V",))), planned).verdict == "ok"
    claimed = structs.replace(source, assumed_finite=frozenset("V"))
    assert "takes V to be finite" in check_rewrites(source, claimed).faults[0]


def test_a_lost_fill(kernels):
    source, _ = kernels(SQUARES, "7", "7")
    assert "is nan" in check_rewrites(source, structs.replace(source, statements=source.statements[1:])).faults[0]


INDIRECT = {
    "gathered": (
        "def f(T: f32[90000, 512], I: i32[90000], Y: f32[90000, 512]):\n for t in range(90000):\n"
        "  for d in range(512):\n   Y[t, d] = T[I[t], d] * 2",
        "I[t]",
        "I[89999 - t]",
    ),
    "scattered": (
        "def f(X: f32[500, 90000], I: i32[500], Y: f32[100, 90000]):\n for t in range(500):\n"
        "  for d in range(90000):\n   Y[I[t], d] += X[t, d] * 2",
        "for t in range(500)",
        "for t in range(499)",
    ),
    "ragged": (
        "def f(X: f32[90000, 2048], Off: i32[9], Y: f32[8, 2048]):\n for g in range(8):\n  for d in range(2048):\n"
        "   for t in range(ragged(Off[g]), ragged(Off[g + 1])):\n    Y[g, d] += X[t, d] * 2",
        "X[t, d]",
        "X[89999 - t, d]",
    ),
}


@pytest.mark.parametrize("name", INDIRECT)
def test_slices_follow_indices_and_bounds_from_data(name, kernels):
    text, old, new = INDIRECT[name]
    sound = check_rewrites(*kernels(text, "* 2", "/ 0.5"))
    assert sound.verdict == "ok" and "boxes of Y" in sound.note
    assert check_rewrites(*kernels(text, old, new)).faults


@pytest.mark.parametrize("name", [name for name in shipped_kernels() if name not in (*LONG_ROWS, "embedding_backward")])
@pytest.mark.sampled
def test_any_shipped_kernel_can_be_judged_at_full_size(name):
    source = load_kernel(name, {})
    recast = (
        s if s.reduction else structs.replace(s, value=Op("cast", (s.value,), s.value.dtype)) for s in source.statements
    )
    check = check_rewrites(source, structs.replace(source, statements=tuple(recast)))
    assert check.verdict == "ok" and "elements" in check.note


def test_an_index_in_a_variable_may_reach_far(kernels):
    text = """
        def f(X: f32[5001, 9000], Y: f32[5000, 9000]):
            for i in range(5000):
                below: i32 = i + 1
                for j in range(9000):
                    Y[i, j] = X[below, j]
    """
    assert check_rewrites(*kernels(text, "X[below, j]", "X[i + 1, j]")).verdict == "ok"
    assert check_rewrites(*kernels(text, "X[below, j]", "X[min(i + 1, 4999), j]")).faults


def test_a_slice_too_large_to_run_is_inconclusive(kernels):
    text = "def f(X: f32[10**10], Y: f32):\n for i in range(10**10):\n  Y += X[i] * 2"
    check = check_rewrites(*kernels(text, "* 2", "* 3"))
    assert check.verdict == "inconclusive" and "depends on too much" in check.note


@pytest.mark.parametrize("seed", range(20))
def test_a_slice_holds_all_that_an_element_depends_on(seed, write):
    """Against the flow of values through the loops, followed in plain Python."""
    rng = random.Random(seed)
    body = [
        (
            rng.choice("AB"),
            rng.choice("AB"),
            *(rng.choice(["i", "j", "i - 1", "j + 1", "15 - j", "i // 2"]) for _ in range(3)),
        )
        for _ in range(3)
    ]
    lines = "".join(f"   {to}[i, {a}] = {of}[{b}, {c}] + 1\n" for to, of, a, b, c in body)
    text = f"def f(A: i32[16, 16], B: i32[16, 16]):\n for i in range(1, 15):\n  for j in range(1, 15):\n{lines}"
    behind = {}
    for i in range(1, 15):
        for j in range(1, 15):
            for number, (to, of, *forms) in enumerate(body):
                a, b, c = (eval(form, {"i": i, "j": j}) for form in forms)
                behind[to, i, a] = behind.get((of, b, c), set()) | {(f"S{number}", i, j)}
    name, row, column = element = rng.choice(sorted(behind))
    found = Slicer(load_kernel(write(text), {}), Isl(), 64).slice(
        {name: (range(row, row + 1), range(column, column + 1))}
    )
    boxes = {statement.name: statement.ranges for statement in found.statements}
    assert all(i in boxes[statement][0] and j in boxes[statement][1] for statement, i, j in behind[element])


MARKS = """
def f(X: f32[8, 8], I: i32[8], Y: f32[4, 8], Top: f32[8]):
    for t in range(8):
        for d in range(8):
            Y[I[t], d] = X[t, d]
            Top[t] = max(Top[t], X[t, d])
"""


def statement(number, **changes):
    def change(kernel):
        old = kernel.statements[number]
        new = structs.replace(old, **{key: value(old) for key, value in changes.items()})
        return structs.replace(kernel, statements=tuple(new if s is old else s for s in kernel.statements))

    return change


def tensor(name, **changes):
    return lambda kernel: structs.replace(
        kernel, tensors=kernel.tensors | {name: structs.replace(kernel.tensors[name], **changes)}
    )


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (statement(0, distinct=lambda s: s.write.subscripts[0]), "takes I[t] to be distinct"),
        (statement(0, running=lambda s: True), "S0 is a running maximum"),
        (statement(1, accesses=lambda s: s.accesses[1:]), "S1 touches X[t, d] in a way"),
        (statement(0, accesses=lambda s: (*s.accesses[:-1], structs.replace(s.write, exact=True))), "touches Y["),
        (statement(1, ranges=lambda s: (range(8), range(7))), "another box"),
        (statement(1, value=lambda s: Load("X", (iterator(0) + 1, iterator(1)), s.value.dtype)), "out of bounds"),
        (statement(1, value=lambda s: Const(0.0, s.value.dtype)), "as planned: Top["),
        (statement(1, name=lambda s: "S0"), "two statements have one name"),
        (tensor("Top", role="temporary"), "Top is a parameter only in the source"),
        (tensor("Y", shape=(5, 8)), "`shape` of Y is (5, 8), not (4, 8)"),
        (tensor("X", dtype=bf16), "`dtype` of X is bf16, not f32"),
    ],
)
def test_what_the_planned_kernel_says_of_itself(change, fault, write):
    source = load_kernel(write(MARKS), {})
    assert fault in check_rewrites(source, change(source)).faults[0]
