"""Constants to paste: against each framework's limits as arithmetic, and against plans pinned one by one."""

import ast
import contextlib
import itertools
import re
from pathlib import Path

import pytest

import autotile

KIB = 1024
PLAIN = {"hoist": 0, "split": "none", "bypass": "none", "dense": False, "cut": "none"}
DOUBLE = "def f(X: f32[T, D], Y: f32[T, D]):\n for t in range(T):\n  for d in range(D):\n   Y[t, d] = X[t, d] * 2"
DOUBLE = f"T, D = 40, 4100\n{DOUBLE}"


@pytest.fixture
def pasted(cli):
    def run(kernel, form, options="", **sizes):
        result = cli("tile", kernel, "--format", form, *options.split(), *(f"-D{k}={v}" for k, v in sizes.items()))
        assert result.status == 0, result.err
        return result.out

    return run


def cycles(text):
    return [int(own.replace(",", "")) for own in re.findall(r"([\d,]+) modelled", text)]


def shapes(text):
    return [tuple(map(int, own.split(","))) for own in re.findall(r"^using \w+ = GemmShape<(.*)>;$", text, re.M)]


def calls(text):
    found = (node.value for node in ast.parse(text).body)
    return [(ast.unparse(call.func), *map(ast.literal_eval, call.args)) for call in found]


def configs(text):
    lists = {node.targets[0].id: node.value.elts for node in ast.parse(text).body}
    assert all(ast.unparse(call.func) == "triton.Config" for own in lists.values() for call in own)
    return {name: [ast.literal_eval(call.args[0]) for call in own] for name, own in lists.items()}


def pinned(kernel, fixes, **options):
    """The cycles of each that fits."""
    found = []
    for fix in fixes:
        with contextlib.suppress(autotile.Infeasible):
            found.append(autotile.tile(kernel, fix=fix, **PLAIN, **options).cycles)
    return sorted(found)


def compiles_in_catlass(outer, inner, size):
    (m, n, k1), k0 = outer, inner[2]
    aligned = all(side * size % 32 == 0 for side in (m, n, k1, k0))
    fits = 2 * (m + n) * k1 * size <= 512 * KIB and 2 * max(m, n) * k0 * size <= 64 * KIB and 4 * m * n <= 128 * KIB
    return inner[:2] == (m, n) and k0 <= k1 and aligned and fits


@pytest.mark.parametrize(
    ("kernel", "size", "options", "sizes"),
    [
        ("matmul", 2, "", {}),
        ("matmul", 2, "--fix m=512", {"M": 1}),
        ("matmul", 2, "--powers-of-two --cores 1", {"M": 130, "N": 130, "K": 520}),
        ("matmul", 2, "--fix k@L0=512", {"K": 40}),
        ("matmul_int8", 1, "--cores 1", {"M": 8, "N": 1030, "K": 2000}),
        ("matmul_int8", 1, "", {"M": "1,100", "N": 48, "K": 64}),
        ("batch_matmul_cast", 2, "", {"M": 40}),
    ],
)
def test_catlass_shapes_pass_its_static_asserts(kernel, size, options, sizes, pasted):
    outer, inner = shapes(pasted(kernel, "catlass", options, **sizes))
    assert compiles_in_catlass(outer, inner, size)
    assert ("m=512" not in options or outer[0] == 512) and ("L0=512" not in options or inner[2] == 512)


def test_catlass_shapes_are_the_best_that_compile(pasted):
    sizes = {"M": 40, "N": 70, "K": 64}
    text = pasted("matmul_int8", "catlass", "--cores 2", **sizes)
    sides = itertools.product((32, 64), (32, 64, 96), ((32, 32), (64, 32), (64, 64)))
    fixes = [{"m": (m, m), "n": (n, n), "k": k} for m, n, k in sides]
    own = dict(zip("mnk", zip(*shapes(text), strict=True), strict=True))
    options = {"sizes": sizes, "cores": 2, "copies": 2}
    assert cycles(text) == pinned("matmul_int8", fixes, **options)[:1] == pinned("matmul_int8", [own], **options)


def test_catlass_names_other_stages_and_comments_out_the_rest(pasted):
    text = pasted("matmul_bias_gelu", "catlass", "--copies L0B=4 --top 3 --mixed off")
    (_, n, _), (_, _, k0) = shapes(text)
    assert "L0B 4" in text and 4 * n * k0 * 2 <= 64 * KIB and text.count("L1TileShape0") == 3
    assert "on the vector unit" in text.splitlines()[-1]


def test_a_product_keeps_its_prologue_and_epilogue_where_the_framework_can_say_so(pasted):
    sizes = "-D N=512 -D K=1024"
    assert (
        "Band" not in (text := pasted("w4a8", "catlass", sizes)) and "a prologue of k" in text and "an epilogue" in text
    )
    assert pasted("w4a8", "pypto", sizes).count("# Band") == 3
    assert "L1TileShape0" in pasted("matmul_bias_gelu", "catlass", "--fix 1.m=2")


@pytest.mark.parametrize(
    ("kernel", "size", "options", "sizes"),
    [
        ("matmul", 2, "", {"M": 300, "N": 500, "K": 1000}),
        ("matmul", 2, "--fix k@L0=96", {"M": 64, "N": 64, "K": 200}),
        ("matmul", 2, "--fix k=1024", {"M": 64, "N": 64, "K": 1000}),
        ("matmul_int8", 1, "", {"M": 1, "N": 200, "K": 999}),
    ],
)
def test_pypto_cube_shapes_pass_its_checks(kernel, size, options, sizes, pasted):
    ((name, m, k, n),) = calls(pasted(kernel, "pypto", options, **sizes))
    assert name == "pypto.set_cube_tile_shapes"
    assert all(outer % inner == 0 and inner * size % 32 == 0 for inner, outer in (m, k, n))
    assert max(m[0], n[0]) * k[0] * size <= 64 * KIB and 4 * m[0] * n[0] <= 128 * KIB
    assert (m[1] + n[1]) * k[1] * size <= 512 * KIB
    assert ("L0=96" not in options or k[0] == 96) and ("k=1024" not in options or k[1] == 1024)


def test_pypto_shapes_are_the_best_that_divide(pasted):
    sizes, fix = {"M": 256, "N": 256, "K": 112}, {"m": (128, 128), "n": (256, 256)}
    text = pasted("matmul", "pypto", "--fix m=128,128 --fix n=256,256", **sizes)
    pairs = [(outer, inner) for inner in range(16, 113, 16) for outer in range(inner, 112 + inner, inner)]
    assert cycles(text) == pinned("matmul", [fix | {"k": k} for k in pairs], sizes=sizes)[:1]


def test_pypto_has_calls_for_each_band_along_the_tensors_axes(pasted, write):
    cube, (name, _, columns) = calls(pasted("matmul_bias_gelu", "pypto", M=64, N=100, K=64))
    assert cube[0].endswith("cube_tile_shapes") and name == "pypto.set_vec_tile_shapes" and columns % 16 == 0
    swapped = write(DOUBLE.replace("[T, D]", "[D, T]").replace("[t, d]", "[d, t]"))
    assert calls(pasted(swapped, "pypto", "--fix t=8 --fix d=3")) == [("pypto.set_vec_tile_shapes", 3, 8)]


def test_a_pypto_shape_counts_the_elements_of_a_tensor_that_the_user_has(pasted):
    assert "set_vec_tile_shapes(8, 64)  # along the axes of X" in pasted("rope_slice", "pypto", "--fix t=8 --fix p=32")
    assert re.search(r"set_vec_tile_shapes\(\d+, \d+\)  # along the axes of D\n", pasted("grouped", "pypto"))


def test_triton_configs_are_the_best_whose_whole_blocks_fit(pasted, write):
    nest = write(DOUBLE)
    text = pasted(nest, "triton", "--powers-of-two --cores 2 --fix d=8192 --in-place off --top 9 --block t=ROWS")
    expected = [
        (pinned(nest, [{"t": t, "d": 8192}], cores=2, copies=copies, in_place=False)[0], t, copies > 1)
        for t, copies in itertools.product((1, 2, 4, 8), (1, 2))
        if 2 * copies * t * 8192 * 4 <= 192 * KIB
    ]
    assert configs(text)["configs"] == [
        {"ROWS": t, "BLOCK_D": 8192, "multibuffer": on} for _, t, on in sorted(expected)
    ]
    assert cycles(text) == sorted(own for own, *_ in expected)


def test_triton_configs_of_a_product_differ_and_reproduce(pasted):
    sizes = {"B": 2, "M": 100, "N": 100, "K": 300}
    text = pasted("batch_matmul_cast", "triton", **sizes)
    found = configs(text)["configs"]
    assert len({str(own) for own in found}) == 5 and cycles(text) == sorted(cycles(text))
    for own, figure in zip(found, cycles(text), strict=True):
        m, n, k, on = own.values()
        fix = {"b": 1, "m": (m, m), "n": (n, n), "k": k}
        assert pinned("batch_matmul_cast", [fix], sizes=sizes, copies=1 + on) == [figure]


def test_triton_with_bands_names_and_a_list_of_sizes(pasted):
    assert list(configs(pasted("softmax", "triton", "--fix c=256", R=8))) == ["configs0", "configs1", "configs2"]
    assert list(configs(pasted("softmax", "triton", "--block c=none"))["configs"][0]) == ["BLOCK_R", "multibuffer"]
    text = pasted("layer_norm", "triton", "--cores 2", T="1,64")
    ((own,),) = configs(text).values()
    options = {"cores": 2, "copies": 1 + own["multibuffer"]}
    each = [pinned("layer_norm", [{"t": own["BLOCK_T"]}], sizes={"T": count}, **options)[0] for count in (1, 64)]
    assert f"{each[0]:,} / {each[1]:,} modelled" in text


@pytest.mark.parametrize("form", ["catlass", "pypto", "triton"])
def test_names_stay_in_comments(form, cli, write):
    nest = (Path(__file__).parents[1] / "schedules" / "matmul.nest").read_text().replace("K", "encoding")
    chip = (Path(__file__).parents[1] / "constraints" / "ascend910b.toml").read_text()
    result = cli("tile", write(nest), "-D", "M=16", "--format", form, "-t", write(chip, "a\nb coding:x\\.toml"))
    assert result.status == 0 and "\\" not in result.out and "encoding = 1024" in result.out.splitlines()[0]
    assert len(shapes(result.out)) == 2 if form == "catlass" else compile(result.out.encode(), "pasted", "exec")


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("softmax --format catlass", 2, "none on the cube"),
        ("matmul --format catlass -t scratchpad", 2, "has none"),
        ("matmul --format catlass --fix m=128,64", 2, "equal tiles"),
        ("matmul --format catlass -D M=1 --fix m=128,64", 2, "must equal"),
        ("matmul --format catlass -D M=1 --fix m=256 --fix n=256", 1, "L0C needs 262144 B"),
        ("matmul --format catlass --hoist B=1", 2, "--hoist"),
        ("matmul --format catlass --copies A_local_L1=1", 2, "each memory"),
        ("matmul_int8 --format catlass --fix n=48", 2, "multiple of 32"),
        ("batch_matmul_cast --format catlass --fix b=2", 2, "must be 1"),
        ("matmul --format pypto --fix k=256,96", 2, "must divide"),
        ("matmul --format pypto --split k=2", 2, "--split"),
        ("scale_tokens --format pypto --fix d=100", 2, "multiple of 16"),
        ("max_pool --format pypto", 2, "tensor's axes"),
        ("conv2d --format triton", 2, "sums over"),
        ("matmul --format triton --bypass B", 2, "--bypass"),
        ("softmax --format triton --copies 3", 2, "multibuffer"),
        ("softmax --format triton --powers-of-two --fix r=3", 2, "power of two"),
        ("softmax --format triton -D R=1 --fix r=64 --cut none", 1, "UB needs"),
        ("softmax --format triton --block x=X", 2, "unknown loop"),
        ("softmax --format triton --block r=a'b", 2, "LOOP=NAME"),
        ("softmax --format triton --block r=BLOCK_C", 2, "both"),
        ("softmax --format triton --block r=none", 2, "--fix"),
        ("softmax --format triton --solver greedy", 2, "scip"),
        ("softmax --format triton -D R=1,2 --top 2", 2, "--top"),
        ("softmax --format triton -D R=1..9", 2, "fixed sizes"),
        ("softmax --block r=R", 2, "--format triton"),
        ("softmax --powers-of-two", 2, "--format"),
    ],
)
def test_refusals_give_the_cause(command, status, cause, cli):
    result = cli("tile", *command.split())
    assert (result.status, result.out) == (status, "") and cause in result.err
