"""`autotile blocks`, as its users meet it."""

import ast
import json
import math
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import autotile
from autotile.api.blocks import launch_of
from autotile.blocking.confirming import faults
from autotile.codegen.triton.trial import toolchain_python
from autotile.errors import Error
from tests.blocking.launches import FILE, launches
from tests.checks import needs_triton
from tests.frontends.test_fuzzed_files import WORDS, fuzz, pick
from tests.frontends.test_untidy_files import SAVED

FULL = launches()
SCALE = """\
import triton
import triton.language as tl

@triton.jit
def scale(X, Y, n, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(X + at, mask=at < n)
        tl.store(Y + at, x * 2, mask=at < n)
"""
FLAGS = ["--arg", "X=f32[4096,4096]", "--arg", "Y=f32[4096,4096]", "--arg", "n=16777216", "--choose", "BLOCK"]
OPTIONS = {"arg": {"X": "f32[4096,4096]", "Y": "f32[4096,4096]", "n": 1 << 24}, "choose": "BLOCK", "grid": 48}


def chosen(name, arg=(), **more):
    kernel, options = FULL[name]
    return autotile.blocks(kernel, **options | {"arg": options["arg"] | dict(arg)} | more)


def test_both_formats_hold_the_same_choices_best_first(cli, write):
    command = ["blocks", f"{write(SCALE, 'k.py')}:scale", *FLAGS, "--grid", "48"]
    text, listed = cli(*command), cli(*command, "--format", "json")
    pasted, found = {"triton": SimpleNamespace(Config=dict)}, json.loads(listed.out)
    exec(text.out, pasted)
    assert pasted["configs"] == [each["blocks"] | {"multibuffer": each["multibuffer"]} for each in found]
    assert len(found) == 5 and [each["cycles"] for each in found] == sorted(each["cycles"] for each in found)
    assert "# BLOCK is free." in text.out and "BLOCK is free." in listed.err


def test_the_file_is_never_run_and_helpers_are_found_in_other_files(write, tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    write(f"import triton\n{trap}TWO = 2\n@triton.jit\ndef twice(x):\n    return x * TWO\n", "helpers.py")
    file = write(f"{trap}import helpers\n" + SCALE.replace("x * 2", "helpers.twice(x)"), "k.py")
    found = autotile.blocks(file, **OPTIONS, check=bool(toolchain_python()), top=1)
    assert list(found) == list(autotile.blocks(write(SCALE), **OPTIONS, top=1)) and not (tmp_path / "ran").exists()


def test_blocks_that_overflow_are_explained_by_line_with_the_nearest_that_fit():
    found = chosen("softmax", {"ROWS": 64, "COLUMNS": 2048})
    lines = FILE.read_text().splitlines()
    number = next(n for n, line in enumerate(lines, 1) if "x - tl.max(x, 1)" in line)
    assert f"should overflow: line {number} needs" in found.notes[0]
    assert any("f32[64, 2048]" in note and "524,288" in note for note in found.notes)
    assert found.notes[-1].startswith("The nearest that fit: ROWS=")


def test_a_row_that_cannot_fit_is_an_error_that_says_why():
    with pytest.raises(autotile.Infeasible, match=r"(?s)At ROWS=1, COLUMNS=100000, line \d+ needs.*must cover 100,000"):
        chosen("softmax", {"n": 100_000})


def test_the_grid_keeps_within_its_limit():
    n = 65_535 * 9000
    assert all(math.ceil(n / each.blocks["BLOCK"]) <= 65_535 for each in chosen("gated", {"n": n}))
    with pytest.raises(autotile.Infeasible, match="65,535 programs"):
        chosen("gated", {"n": 100 * n})


def test_conditions_and_powers_of_two_hold():
    assert all(each.blocks["BLOCK"] % 384 == 0 for each in chosen("axpy", require="BLOCK % 384 == 0"))
    assert all(each.blocks["BLOCK"].bit_count() == 1 for each in chosen("axpy", powers_of_two=True))


def test_a_block_that_sets_a_layout_changes_only_if_told_to():
    assert [each.blocks for each in chosen("partial sums")] == [{"BLOCK": 1536}]
    assert len(chosen("partial sums", vary="BLOCK")) > 1


def test_a_wrapped_index_is_pointed_out_and_priced():
    wrapped, masked = chosen("wrapped product"), chosen("product")
    assert "index of A is wrapped by %" in wrapped.notes[0] and not masked.notes
    assert wrapped[0].cycles > masked[0].cycles


def test_a_product_is_priced_as_the_planner_prices_its_nest():
    sizes = dict.fromkeys("MNK", 2048)
    planned, found = autotile.tile("matmul_cast", sizes=sizes, hoist=0).cycles, chosen("product")[0]
    assert found.cycles == pytest.approx(planned, rel=0.2) and found.blocks["BM"] * found.blocks["BN"] == 128 * 256


@pytest.mark.parametrize("target", ["ascend950", "ascend910", "ascend310p", "scratchpad"])
@pytest.mark.parametrize("name", ["softmax", "product", "attention"])
def test_other_targets(name, target):
    try:
        assert chosen(name, target=target)[0].cycles > 0
    except Error as error:
        assert target == "scratchpad" and ("no cube" in str(error) or "no blocks fit" in str(error))


@needs_triton
@pytest.mark.sampled
@pytest.mark.parametrize("name", FULL)
def test_the_first_choice_compiles_with_its_buffering(name):
    assert faults(launch_of(*FULL[name]), chosen(name).configs[:1], "Ascend910B1") == [None]


@needs_triton
def test_check_backs_off_from_what_the_compiler_refuses(write):
    roomy = write('base = "ascend910b"\n[memory]\nUB = { bytes = "2 MiB" }\n', "roomy.toml")
    options = {"target": roomy, "require": "BLOCK >= 8192", "top": 2}
    hoped, confirmed = chosen("gelu", **options), chosen("gelu", **options, check=True)
    launch = launch_of(*FULL["gelu"])
    assert any(faults(launch, hoped.configs, "Ascend910B1")) and "The compiler refuses" in confirmed.notes[-1]
    assert not any(faults(launch, confirmed.configs, "Ascend910B1"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--grid"),
        (["--grid", "cdiv(m, BLOCK)"], "m is not defined"),
        (["--grid", "48", "--arg", "N=3"], "did you mean 'n'"),
        (["--grid", "48", "--arg", "n=3"], "contradicts"),
        (["--grid", "48", "--choose", "n"], "no tl.constexpr"),
        (["--grid", "48", "--arg", "BLOCK=4,096"], "without a comma"),
        (["--grid", "48", "--arg", "BLOCK=f17[3]"], "unknown type"),
        (["--grid", "48", "--arg", "BLOCK"], "NAME=VALUE"),
        (["--grid", "48", "--vary", "B"], "unknown block"),
        (["--grid", "__import__('os')"], "not defined"),
        (["--grid", "0"], "0 programs"),
    ],
)
def test_bad_flags(flags, cause, cli, write):
    result = cli("blocks", write(SCALE), *FLAGS, *flags)
    assert result.status == 2 and cause in result.err and not result.out


def test_the_kernel_is_not_written_over(cli, write):
    file = write(SCALE, "k.py")
    assert cli("blocks", f"{file}:scale", *FLAGS, "--grid", "48", "-o", file).status == 2
    assert Path(file).read_text() == SCALE


@pytest.mark.parametrize("way", SAVED)
def test_ways_to_save(way, write):
    assert autotile.blocks(write(SAVED[way](SCALE)), **OPTIONS) == autotile.blocks(write(SCALE), **OPTIONS)


PIECES = [
    *("0", "-1", "1.5", "None", "True", "'s'", "2**70", "()", "(_, _)", "tl", "tl.float16", "X", "n", "BLOCK", "BM"),
    *(f"_ {sign} _" for sign in ("+", "-", "*", "/", "//", "%", "**", "<<", "&", "<", "==", "and")),
    *("_[:, None]", "_[None, :]", "_ if _ else _", "-_", "_.to(tl.int8)", "_.to(tl.int64)", "_.T", "tl.arange(0, _)"),
    *(f"tl.{name}(_)" for name in ("sum", "exp", "load", "trans", "cumsum", "zeros_like", "program_id", "ravel")),
    *("tl.dot(_, _)", "tl.where(_, _, _)", "tl.max(_, 0)", "tl.cdiv(_, _)", "min(_, _)", "tl.reshape(_, (_, 2))"),
]


@fuzz
@given(st.data())
def test_a_damaged_kernel_gives_blocks_or_an_error(tmp_path_factory, data):
    kernel, options = pick(data, list(launches(small=True).values()))
    tree, name = ast.parse(FILE.read_text()), kernel.rpartition(":")[2]
    function = next(node for node in tree.body if getattr(node, "name", "") == name)
    nodes = [node for line in function.body for node in ast.walk(line) if isinstance(node, ast.expr)]
    lines, node = FILE.read_text().split("\n"), pick(data, [node for node in nodes if node.lineno == node.end_lineno])
    piece = pick(data, pick(data, [PIECES, PIECES, PIECES, WORDS]))
    text = re.sub(r"\b_\b", lambda _: f"({ast.unparse(pick(data, nodes))})", piece)
    line = lines[node.lineno - 1]
    lines[node.lineno - 1] = line[: node.col_offset] + text + line[node.end_col_offset :]
    (file := tmp_path_factory.getbasetemp() / "damaged.py").write_text("\n".join(lines), errors="surrogatepass")
    try:
        assert autotile.blocks(f"{file}:{name}", **options)
    except Error as error:
        assert str(file) in str(error) or isinstance(error, autotile.Infeasible)


@needs_triton
def test_the_decorator_in_the_interpreter():
    version = subprocess.check_output([toolchain_python(), "-V"], text=True).split()[1]
    if not version.startswith(sysconfig.get_python_version()):
        pytest.skip("the toolchain's Python cannot import this one's packages")
    script, paths = (
        Path(__file__).with_name("decorated_kernels.py"),
        [str(Path(autotile.__file__).parents[1]), *sys.path],
    )
    command = [toolchain_python(), str(script), *filter(None, paths)]
    done = subprocess.run(command, env={"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
