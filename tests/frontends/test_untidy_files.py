"""Files as people save, paste and edit them mean what the tidy ones do."""

import csv
import json
import re
import sys
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec import structs

from autotile import InputError, Plan
from autotile.files import csv_text, write_bytes
from autotile.frontends.nest.reader import read_nest
from autotile.frontends.source import load_kernel
from autotile.ir.kernel import Kernel
from tests.samples import NEST, TEXTS, read

NAMES = [name for name in TEXTS if name != "target.toml"]
JSON = [name for name in TEXTS if name.endswith(".json")]
SAVED = {
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "fenced": lambda text: f"\n```text\n{text}\n```\n\n",
}


@pytest.fixture
def same(tmp_path):
    def meaning(name, data):
        found = read(tmp_path, name, data)
        if isinstance(found, Kernel):
            return found.sizes, found.tensors, [structs.replace(s, position=None) for s in found.statements]
        return found

    def check(name, data):
        assert data != TEXTS[name] and meaning(name, data) == meaning(name, TEXTS[name])

    return check


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", NAMES)
def test_ways_to_save(name, way, same):
    same(name, SAVED[way](TEXTS[name]))


@pytest.mark.parametrize("spell", [float, str])
@pytest.mark.parametrize("name", JSON)
def test_numbers_as_other_tools_write_them(name, spell, same):
    # A valid extent or an offset that is text is a symbol.
    def symbols(pairs):
        return {k: json.loads(re.sub(r'"(\d+)"', r"\1", json.dumps(v))) if k in kept else v for k, v in pairs}

    kept = ("valid_shape", "src_offset")
    same(name, json.dumps(json.loads(TEXTS[name], parse_int=spell, object_pairs_hook=symbols)))


@pytest.mark.parametrize("name", JSON)
def test_keys_in_another_order(name, same):
    same(name, json.dumps(json.loads(TEXTS[name], object_pairs_hook=lambda pairs: dict(reversed(pairs)))))


@pytest.mark.parametrize("name", JSON)
def test_slips_in_json_are_named(name, tmp_path):
    with pytest.raises(InputError, match=r"(:2:1|line 2, column 1): .*JSON has no comments"):
        read(tmp_path, name, "\n// mine\n" + TEXTS[name])
    with pytest.raises(InputError, match="delete the comma"):
        read(tmp_path, name, TEXTS[name].rstrip()[:-1] + ",}")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("composite.json", "false", '"False"'),
        ("composite.json", "true", '"true"'),
        ("plan.json", '"memory": "UB"', '"memory": " ub"'),
        ("plan.json", '"goal": "cycles"', '"goal": "Cycles"'),
        ("graph.json", '"memory": "UB"', '"memory": " \uff35\uff22 "'),
        ("graph.json", '"MTE2"', '"MTE2 "'),
        ("graph.json", '"copy_in"', '" copy_in"'),
        ("contest.json", '"UB"', '" UB "'),
        ("contest.json", '"COPY_IN"', '"COPY_IN "'),
        ("case_Nodes.csv", "UB", "\uff35\uff22"),
        ("case_Nodes.csv", "Id,Op", "// exported\nId,Op"),
        ("buffers.csv", "2048", "\uff12\uff10\uff14\uff18"),
        ("kernel.nest", " ", "\xa0"),
        ("kernel.nest", "    ", "\t"),
        ("kernel.nest", "2 * 32", "1 << 7 >> 1"),
        ("kernel.nest", "the sizes", "размеры 尺寸 أحجام 👩\u200d💻 \u2028 \\"),
        ("kernel.nest", "Scales rows", "行を縮小 \\sum_i \\N{EM DASH} \\777 in C:\\Users\\x, 1in 2"),
        ("kernel.nest", "3 else", "3else"),
        ("kernel.nest", "0 and", "0and"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_other_spellings(name, old, new, same):
    same(name, TEXTS[name].replace(old, new))


@pytest.mark.parametrize("margin", ["    ", "\t"])
def test_a_function_pasted_with_its_indentation(margin, same):
    same("kernel.nest", "# 注释\n\n" + textwrap.indent(NEST, margin).replace("Scales rows", "Scales\nrows"))


@pytest.mark.parametrize("margin", ["", "  "])
@pytest.mark.parametrize("fault", ["Z[0]", "$"])
@pytest.mark.filterwarnings("error")
def test_columns_are_those_of_the_file(margin, fault):
    line = f'{margin} "é\\d 1in"; Y = 1if 2.or 0b1else {fault}'
    with pytest.raises(InputError, match=f"^f:2:{line.index(fault) + 1}: "):
        read_nest(f"{margin}def f(Y: f32):\n{line}\n", "f", {})


def test_a_large_file_is_held_to_the_limits_only_where_it_is_read():
    other = "def other():\n" + " x = 1\n" * 10_001
    assert read_nest(f"{other}{NEST}{other}", "f", {}, "scale").name == "scale"


def test_a_byte_that_is_not_text_is_placed(tmp_path):
    with pytest.raises(InputError, match=r":2:4: .*UTF-8"):
        read(tmp_path, "kernel.nest", "\ufeff\n# 尺".encode() + b"\xe9\n")


def test_a_plan_from_text_or_bytes():
    text = TEXTS["plan.json"]
    assert Plan.from_json("\ufeff" + text) == Plan.from_json(text.encode("utf-16")) == Plan.from_json(text)


def test_shipped_kernels_in_any_letter_case(tmp_path, monkeypatch):
    assert load_kernel("SoftMax", {}) == load_kernel("softmax", {})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "SoftMax").write_text(NEST)
    assert load_kernel("SoftMax", {}).name == "scale"


def test_threads_read_and_write_without_touching_the_filters_for_warnings(tmp_path, monkeypatch):
    def work(number):
        write_bytes(tmp_path / "out", bytes([number]) * 10_000)
        return read_nest(NEST.replace("Scales", "\\d"), "f", {})

    interval = sys.getswitchinterval()
    with warnings.catch_warnings(record=True, action="always") as seen, monkeypatch.context() as patch:
        patch.delattr(warnings, "catch_warnings")
        sys.setswitchinterval(1e-5)
        try:
            with ThreadPoolExecutor(4) as pool:
                kernels = list(pool.map(work, range(24)))
        finally:
            sys.setswitchinterval(interval)
    assert not seen and all(kernel == kernels[0] for kernel in kernels)
    assert len(set((tmp_path / "out").read_bytes())) == 1


def test_what_a_spreadsheet_would_run():
    for cell in ("=1+1", "+a", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "-", "-1\n"):
        assert csv_text(cell) == csv_text(csv_text(cell)) == f"'{cell}"
    for cell in ("", "a=b", "-5", "+1.5e-3", "'a"):
        assert csv_text(cell) == cell


def test_pack_writes_no_formulas_and_reads_what_it_wrote(cli):
    text = "id,lower,upper,size,gaps,=note\n =1+1,-5,3,4,-4--2,@x\n-7,0,3,4,,'y\n"
    packed = cli("pack", "-", "--capacity", 8, stdin=text).out
    rows = [row[:-1] for row in csv.reader(packed.splitlines())]
    assert rows[0][-1] == "'=note"
    assert rows[1:] == [["'=1+1", "-5", "3", "4", "-4--2", "'@x"], ["-7", "0", "3", "4", "", "'y"]]
    assert cli("pack", "-", "--capacity", 8, stdin=packed).out == packed
