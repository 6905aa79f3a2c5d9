"""Every command and example of the manual runs. Each page is followed from the top, in a folder of its own.

- A block is saved as a file if the paragraph before it names one of its type. Every page has the README's files.
- A `text` block, or a `csv` block with no name, is from the output of the commands before it, or of a benchmark.
- Commands that take minutes or install something are only checked: their targets, options and files must exist.
- Without its toolchain, a check of Triton must say how to get that.
- A block that cannot run here follows a comment: <!-- not run: why -->.
"""

import argparse
import ast
import importlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import autotile
from autotile.alloc.buffer_csv import read_csv
from autotile.codegen.triton.trial import toolchain_python
from autotile.frontends.triton.source import kernel_in
from autotile.graph.readers.source import load_graph
from autotile.sweep.sizes import read_shapes
from tests.manual import PAGES, ROOT, broken_links, examples, links, pipeline, shows
from tests.samples import TEXTS

SUFFIXES = {"python": "nest|py", "toml": "toml", "json": "json|info", "csv": "csv", "c": "c", "mlir": "mlir"}
INLINE_COMMAND = re.compile(
    r"(\w+=\S+ +)*((\S*/)?(autotile|make|pip|pytest|python3?|printf) +[^=]|\. \S+activate$|\.ci/run$)"
)
# What the capitals of a synopsis stand for. Any other word in capitals is a file that is missing.
STAND_INS = {"KERNEL...": "KERNEL", "D": "1", "N": "8192", "K": "2"}
PRODUCT = """
M, N, K = 32, 32, 32
def product(A: f16[M, K], B: f16[K, N], C: f32[M, N]):
    for m in range(M):
        for n in range(N):
            for k in range(K):
                C[m, n] += A[m, k] * B[k, n]"""
TOKENS = "def double(X: f16[T], Y: f16[T]):\n for t in range(T):\n  Y[t] = 2 * X[t]"


def file_name(example):
    names = re.findall(rf"`([\w-]+\.(?:{SUFFIXES[example.kind]}))`", example.lead) if example.kind in SUFFIXES else []
    return names[-1] if names else None


class Parsed(Exception):
    pass


class Reader:
    """Does what a page says. `on_KIND` takes a block, and `run_PROGRAM` a command."""

    def __init__(self, cli, monkeypatch):
        self.cli, self.monkeypatch = cli, monkeypatch
        self.printed, self.measuring = "", False

    def follow(self, page, name="page"):
        for example in examples(page):
            try:
                if example.kind == "inline" or not re.search(r"<!-- not run: .+ -->$", example.lead):
                    assert hasattr(self, f"on_{example.kind}"), f"no test takes a block of the kind {example.kind!r}"
                    getattr(self, f"on_{example.kind}")(example)
            except BaseException as error:
                error.add_note(f"{name}:{example.line}: {example.text}")
                raise

    def saved(self, example):
        path = Path(file_name(example) or "example")
        path.write_text(example.text, "utf-8")
        return path

    def on_inline(self, example):
        if INLINE_COMMAND.match(example.text):
            Path("KERNEL").write_text(TOKENS if " T=" in example.text else PRODUCT)
            self.succeeds(example.text.replace(r"\|", "|"), inline=True)

    def on_sh(self, example):
        for line in example.text.replace("\\\n", "").splitlines():
            self.succeeds(line)

    on_bash = on_sh

    def on_console(self, example):
        before, *sessions = re.split(r"(?m)^\$ ", example.text.replace("\\\n", ""))
        assert sessions and not before
        for line, _, shown in (session.partition("\n") for session in sessions):
            printed = self.shell(line)[1]
            assert shown == printed or (re.search(r"(?m)^ *\.\.\.$", shown) and shows(shown, printed)), printed

    def on_text(self, example):
        assert self.measuring or shows(example.text, self.printed), f"it printed:\n{self.printed[-2000:]}"

    def on_python(self, example):
        path = self.saved(example)
        if "@triton.jit" in example.text:
            assert kernel_in(str(path))
        elif any(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.parse(example.text).body):
            plan = runpy.run_path(str(path)).get("plan")
            assert plan is None or plan.status == "optimal"
        else:
            assert autotile.tile(path).status == "optimal"

    def on_toml(self, example):
        assert autotile.tile("softmax", self.saved(example)).status == "optimal"

    def on_json(self, example):
        path, fields = self.saved(example), json.loads(example.text)
        if "bands" in fields:
            assert autotile.Plan.from_json(example.text).bands
        elif "op_desc" in fields:
            assert autotile.tile(path).status == "optimal"
        elif "ops" in fields or "Nodes" in fields:
            assert load_graph(path) == load_graph(fields)
        else:  # AKG's attributes, which only AKG reads
            assert {"dim", "peeling"} & set(fields) or shows(example.text, self.printed), "this JSON has no reader"

    def on_csv(self, example):
        if not file_name(example):
            self.on_text(example)
        elif "size" in (header := example.text.partition("\n")[0].split(",")):
            assert read_csv(self.saved(example).read_text("utf-8"), "example").rows
        else:
            assert not any(shape.fault for shape in read_shapes(self.saved(example), header)[1])

    def on_c(self, example):
        path, flags = self.saved(example), "-std=c99 -Wall -Wno-unknown-pragmas -Werror -fsyntax-only -x c"
        if shutil.which("cc"):
            subprocess.run(["cc", *flags.split(), path], check=True)

    on_mlir = saved

    def succeeds(self, line, inline=False):
        status, printed = self.shell(line, inline)
        assert status == 0, printed

    def shell(self, line, inline=False):
        """The exit status of a line, and what it printed."""
        status, out, errors = 0, "", ""
        for words in pipeline(line):
            assert status == 0, errors
            while re.match(r"\w+=", words[0]):
                variable = words.pop(0).partition("=")[0]
                assert any(f'"{variable}"' in test.read_text("utf-8") for test in (ROOT / "tests").rglob("*.py"))
            program, *arguments = words
            if (program := program.removeprefix(".venv/bin/")) == "autotile":
                result = self.autotile(arguments, out, inline)
                status, out, errors = result.status, result.out, errors + result.err
            elif program in (".", ".ci/run"):
                assert arguments == [".venv/bin/activate"] if program == "." else os.access(ROOT / program, os.X_OK)
            else:
                assert hasattr(self, f"run_{program}"), f"no test takes the program {program}"
                out = getattr(self, f"run_{program}")(*arguments) or ""
        self.printed += out + errors
        return status, out + errors

    def autotile(self, arguments, stdin, inline):
        if inline and all(word.startswith("-") for word in arguments[1:]):
            manual = self.cli(arguments[0], "--help")
            if "positional arguments" in manual.out:  # the sentence only names a command and its options
                assert all(re.search(rf"{option}(?![\w-])", manual.out) for option in arguments[1:])
                return manual
        self.measuring &= inline
        if "--backend triton" in " ".join(arguments) and not toolchain_python():
            result, self.measuring = self.cli(*arguments), True  # what it would print is not checked
            assert "make triton" in result.err
            return SimpleNamespace(status=0, out="", err="")
        return self.cli(*(STAND_INS.get(word, word) if inline else word for word in arguments), stdin=stdin)

    def run_printf(self, text):
        return text.replace(r"\n", "\n")

    def run_make(self, *arguments):
        """Of its recipes, the demo is run and the benchmarks are checked."""
        if shutil.which("make"):
            recipes = subprocess.run(["make", "-n", *arguments], cwd=ROOT, capture_output=True, text=True, check=True)
            for line in re.findall(r"(?m)^\.venv/bin/(?:autotile|python -m benchmarks).*", recipes.stdout):
                self.succeeds(line)
        else:
            pytest.skip("make is not installed")

    def run_pip(self, command, project):
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
        assert command == "install" and project.partition("[")[0] == "."
        assert set(re.findall(r"\w+", project)) <= set(extras)

    def run_pytest(self, *paths):
        assert paths and all((ROOT / path).exists() for path in paths)

    def run_chromium(self, *arguments):
        assert Path(arguments[-1]).exists()

    def run_python(self, flag, text, *arguments):
        """A script must parse, and a benchmark must take its options."""
        if flag == "-c":
            assert ast.parse(text).body
            return
        assert flag == "-m" and text.startswith("benchmarks.")
        module, self.measuring = importlib.import_module(text), True
        if hasattr(module, "__path__"):
            module = importlib.import_module(f"{text}.__main__")
        if "argparse" not in vars(module):
            assert callable(module.main) and not arguments
            return
        parse = argparse.ArgumentParser.parse_args

        def parse_and_stop(parser):
            raise Parsed(parse(parser))

        with self.monkeypatch.context() as patch, pytest.raises(Parsed):
            patch.setattr(sys, "argv", [text, *arguments])
            patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
            module.main()


@pytest.fixture
def reader(cli, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in filter(file_name, examples(PAGES[0].read_text("utf-8"))):
        write(example.text, file_name(example))
    write(TEXTS["contest.json"], "GRAPH")
    write(TEXTS["buffers.csv"], "BUFFERS.csv")
    write("kernel,sizes,time_us\n" + "".join(f"softmax,R={2**n},{n}\n" for n in range(5, 10)), "TIMINGS.csv")
    np.savez("I.npz", A=np.ones((32, 32), "f2"), B=np.ones((32, 32), "f2"), C=np.zeros((32, 32), "f4"))
    return Reader(cli, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_page(page, reader):
    reader.follow(page.read_text("utf-8"), page.relative_to(ROOT))


def test_links_lead_somewhere():
    assert [(page, link) for page in [*PAGES, ROOT / "CHANGELOG.md"] for link in broken_links(page)] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / link.partition("#")[0] for link in links(index.read_text("utf-8"))}
    assert set(PAGES) - listed == {PAGES[0], index}


def test_a_link_to_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `tile` command's pins\n\n```sh\n# comment\n```\n"
        "[a](page.md#the-tile-commands-pins) [b](#comment) [`c`](other.md) [d](https://example.com) `x[0](y)`"
    )
    assert broken_links(page) == ["#comment", "other.md"]


@pytest.mark.parametrize(
    "page",
    [
        "```rust\nfn main() {}\n```",
        "```\nautotile list\n```",
        "```sh\nautotile list",
        "Run:\n\n    autotile list",
        "```sh\ncurl example\n```",
        "```sh\nautotile tile softmax --fixed r=4\n```",
        "```sh\nautotile tile nothing | autotile list\n```",
        "```sh\nautotile list > list.txt\n```",
        "```console\n$ autotile schema plan\n{}\n```",
        "`autotile list`\n\n```text\nno such line\n```",
        "```python\nimport autotile\n\nautotile.tiles('softmax')\n```",
        "```python\ndef f(X: f32[4]):\n    X[4] = 0\n```",
        "```toml\nbase = 'ascend9'\n```",
        '```json\n{"ops": 1}\n```',
        '```json\n{"other": 1}\n```',
        "Save as `shapes.csv`:\n\n```csv\nM,N\n1,x\n```",
        "| `autotile tile KERNEL --format none` | a table |",
        "`autotile verify --plans`",
        "`autotile tiles`",
        "`make nothing`",
        "`pip install '.[nothing]'`",
        "`python -m benchmarks.planning --nothing`",
        "`AUTOTILE_NOTHING=1 pytest tests`",
    ],
)
def test_a_wrong_or_unknown_example_fails(page, reader):
    with pytest.raises((AssertionError, AttributeError, SystemExit, autotile.Error, subprocess.CalledProcessError)):
        reader.follow(page)
