"""The examples in the docs run."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import autotile

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [text for page in PAGES for text in re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)]


@pytest.mark.parametrize("text", blocks("python"), ids=lambda text: text.split()[-1][:20])
def test_python(text, write):
    if "import" in text:
        plan = runpy.run_path(write(text, "example.py")).get("plan")
        assert plan is None or plan.status == "optimal"
    else:
        assert autotile.tile(write(text)).status == "optimal"


def test_commands(cli, write, tmp_path, monkeypatch):
    write(blocks("python")[0], "scale.nest")
    monkeypatch.chdir(tmp_path)
    commands = [line for text in blocks("sh") for line in text.splitlines() if line.startswith("autotile")]
    assert commands and [cli(*shlex.split(line, comments=True)[1:]).status for line in commands] == [0] * len(commands)
    for text in blocks("console"):
        command, printed = text.split("\n", 1)
        result = cli(*shlex.split(command)[2:])
        assert result.out + result.err == printed


def test_the_demo_prints_what_the_readme_shows():
    plan = autotile.tile("matmul_cast", "ascend910").to_json()
    assert all(line in plan for line in blocks("text")[0].splitlines() if line.strip() != "...")


def test_targets(write):
    assert [autotile.tile("softmax", write(text)).capacity["UB"] for text in blocks("toml")] == [184 * 1024]
