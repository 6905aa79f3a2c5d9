"""What an emitted Triton module says, and what is refused. None of this needs the toolchain."""

import ast
import builtins
import sys
from types import SimpleNamespace

import pytest

import autotile
from autotile.codegen.triton import trial
from autotile.codegen.triton.helpers import HELPERS
from benchmarks.shipped import without_narrow_floats

ROWS = "def f(X: {t}[64, 64], Y: {t}[64, 64]):\n for r in range(64):\n  for c in range(64):\n   {body}"


def emitted(kernel, target=None, **options):
    return autotile.emit(kernel, target, format="triton", **options)


@pytest.fixture
def load(monkeypatch):
    """Runs a module with kernels that only record their launches."""
    launches = []

    class Kernel:
        def __init__(self, function):
            self.function = function

        def __getitem__(self, grid):
            return lambda *arguments, **named: launches.append((self.function.__name__, grid, arguments, named))

    def jit(function=None, **options):
        return Kernel(function) if function else Kernel

    language = SimpleNamespace(constexpr=int)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(jit=jit, language=language))
    monkeypatch.setitem(sys.modules, "triton.language", language)

    def run(source):
        exec(source, names := {})
        return SimpleNamespace(**names, launches=launches)

    return run


def shaped(*shape):
    return SimpleNamespace(shape=shape)


@pytest.mark.sampled
@pytest.mark.parametrize("name", without_narrow_floats())
def test_a_module_imports_only_triton_and_has_no_dead_or_unknown_name(name):
    tree = ast.parse(emitted(name))
    imported = {alias.name for node in tree.body if isinstance(node, ast.Import) for alias in node.names}
    assert imported == {"os", "triton", "triton.language"}
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    everywhere = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert functions.keys() - everywhere == {name}
    for function in functions.values():
        names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
        read = {node.id for node in names if isinstance(node.ctx, ast.Load)}
        written = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        given = {argument.arg for argument in function.args.args}
        assert read <= {*written, *given, *functions, *vars(builtins), "tl", "triton", "os", "torch"}
        assert not {each for each in written - read if not each.endswith(("_even", "_odd"))}


def test_the_launcher_takes_a_program_for_each_core_and_checks_shapes(load):
    module = load(emitted("softmax", cores=20))
    module.softmax(x := shaped(4096, 1024), y := shaped(4096, 1024))
    ((_, grid, arguments, named),) = module.launches
    assert (grid, arguments, named["BLOCK_C"], named["multibuffer"]) == ((20,), (x, y), 1024, True)
    with pytest.raises(ValueError, match=r"\(4096, 1000\)\), and this kernel takes"):
        module.softmax(x, shaped(4096, 1000))


def test_temporaries_come_from_the_given_workspace(load):
    module = load(emitted("matmul_bias_gelu", sizes={"M": 64, "N": 96, "K": 128}, mixed=False))
    ((name, entry),) = module.WORKSPACE.items()
    assert entry == ("f32", (64, 96))
    module.matmul_bias_gelu(shaped(64, 128), shaped(128, 96), shaped(96), shaped(64, 96), workspace={name: "space"})
    assert len(module.launches) == 2 and all("space" in arguments for _, _, arguments, _ in module.launches)


def test_a_module_over_ranges_has_a_variant_for_every_size(load):
    module = load(emitted("softmax", sizes={"R": (0, 5000), "C": (1, 3000)}))
    for rows, columns in ((r, c) for r in (1, 2, 47, 48, 49, 4999, 5000) for c in (1, 16, 17, 129, 1025, 3000)):
        module.softmax(shaped(rows, columns), shaped(rows, columns))
        _, _, arguments, named = module.launches[-1]
        assert arguments[2:] == (rows, columns) and named["BLOCK_C"] >= columns
    assert 2 <= len({(name, *named.items()) for name, _, _, named in module.launches}) <= 8
    module.launches.clear()
    module.softmax(shaped(0, 7), shaped(0, 7))
    assert not module.launches
    with pytest.raises(ValueError, match="R is 5001, and this kernel takes 0 to 5000"):
        module.softmax(shaped(5001, 7), shaped(5001, 7))


@pytest.mark.parametrize(("tokens", "wide"), [(1 << 19, False), (1 << 21, True)])
def test_offsets_have_64_bits_only_where_a_tensor_needs_them(tokens, wide):
    assert ("tl.int64" in emitted("scale_tokens", sizes={"T": tokens})) == wide


@pytest.mark.parametrize(
    ("kernel", "options", "cause"),
    [
        (ROWS.format(t="f64", body="Y[r, c] = X[r, c]"), {}, "it has no type f64"),
        (ROWS.format(t="i4", body="Y[r, c] = X[r, c]"), {}, "i4"),
        (ROWS.format(t="i32", body="Y[r, c] = X[r, c] ** 9"), {}, "no power of integers"),
        ("def f(X: f32[9]):\n for i in range(9):\n  X[i] *= N", {"sizes": {"N": (1, 9)}}, "no dimension tells N"),
    ],
)
def test_what_triton_cannot_express_is_refused_by_name(kernel, options, cause):
    with pytest.raises(autotile.InputError, match=f"Triton cannot express this kernel: .*{cause}"):
        emitted(kernel, **options)


def test_a_pin_that_the_compiler_would_not_fit_is_refused_with_one_that_it_would():
    with pytest.raises(autotile.Infeasible, match="within what Triton's compiler builds"):
        emitted("layer_norm", sizes={"D": 4096}, fix={"t": 5}, copies=1, cut=())


def test_a_stored_plan_keeps_its_tiles_and_is_told_what_may_not_fit():
    notes, options = [], {"sizes": {"D": 4096}}
    plan = autotile.tile("layer_norm", fix={"t": 5}, copies=1, hoist=0, **options)
    assert "BLOCK_T=5," in emitted("layer_norm", plan=plan, on_note=notes.append, **options)
    assert any("of UB for this plan" in note for note in notes)


def test_a_product_that_the_cube_cannot_store_runs_on_the_vector_unit_with_a_note():
    text = """
def f(A: f16[64, 128, 8], B: f16[128, 96, 8], C: f32[64, 96, 8]):
    for m in range(64):
        for n in range(96):
            for b in range(8):
                C[m, n, b] = 0
                for k in range(128):
                    C[m, n, b] += A[m, k, b] * B[k, n, b]"""
    notes = []
    assert "tl.dot" not in emitted(text, on_note=notes.append)
    assert any("runs on the vector unit" in note for note in notes)


def test_a_targets_name_stays_text():
    tree = ast.parse(emitted("softmax", {"base": "ascend910b", "name": '"""\nimport evil # \\'}))
    assert "evil" in ast.get_docstring(tree)


def test_every_helper_is_defined_after_those_that_it_calls():
    for place, text in enumerate(HELPERS.values()):
        assert not any(f"{later}(" in text for later in list(HELPERS)[place + 1 :])


def test_without_the_toolchain_verify_says_what_to_run(cli, monkeypatch):
    monkeypatch.setattr(trial, "toolchain_python", lambda: None)
    result = cli("verify", "softmax", "--backend", "triton")
    assert result.status == 2 and "run `make triton`" in result.err


@pytest.mark.parametrize(("python", "cause"), [("no-such-python", "cannot be run"), (sys.executable, "lacks")])
def test_a_wrong_toolchain_is_bad_input(python, cause, cli, monkeypatch):
    monkeypatch.setenv("AUTOTILE_TRITON_PYTHON", python)
    result = cli("verify", "softmax", "-D", "R=2", "--backend", "triton")
    assert result.status == 2 and cause in result.err
