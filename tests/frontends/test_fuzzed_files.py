"""A damaged file gives a result, or an error that names it. AUTOTILE_FUZZ sets how many are tried."""

import ast
import copy
import json
import os
import re
import tomllib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autotile.errors import CheckFailed, Error
from autotile.frontends.composite.ops import OPERATORS
from autotile.targets.reader import shipped_targets
from tests.samples import NEST, TEXTS, read

fuzz = settings(max_examples=int(os.environ.get("AUTOTILE_FUZZ", 200)) // 5 or 1, suppress_health_check=[*HealthCheck])
pytestmark = pytest.mark.filterwarnings("error")

WORDS = [
    *"\n\t\r\0\f \\\"'#,;:=.-+*/%()[]{}é²中\ufeff\u2028\xa0",
    *("", "0", "-1", "1.5", "1e999", "nan", "inf", "null", "true", "9" * 30, "9" * 5000, "0x" + "f" * 5000),
    *("\\ud800", "\\d", "1if", "**", "<<", "[" * 2000, "```\n", "\ud800"),
]
VALUES = [
    *(None, True, False, -1, 0, 1, 2, 3, 7, 16, 64, 2**40, 2**63, -(2**70), 10**400, 0.5, 1e300, float("nan")),
    *("", "x", "8", "UB", "L1", "DDR", "bool", "complex64", "FRACTAL_NZ", "\ud800", "\0", "中"),
    *([], [[]], [0], [1, 1], [-1, 2], ["x"], [None], {}, {"x": 1}),
]
EXPRESSIONS = [
    *("0", "-1", "1.5", "True", "None", "'f16'", "...", "2**40", "2**127", "1e308", "inf", "-inf", "1j", "()", "[m]"),
    *("m", "n", "M", "t", "X", "S[m]", "Rows[m]", "Y[0]", "f16", "bool", "f32[M]", "math.inf", "_[_]", "_[_, _]"),
    *(f"_ {sign} _" for sign in ("+", "-", "*", "/", "//", "%", "**", "<<", ">>", "<", "==", "!=", "and", "or")),
    *(f"{name}(_)" for name in ("abs", "round", "exp", "rsqrt", "i8", "bool", "complex64", "range", "not", "-")),
    *("min(_, _)", "max(_, _)", "_ if _ else _", "(_, _)", "_ < _ < _"),
]


@pytest.fixture(scope="module")
def survives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")

    def check(name, data):
        try:
            read(folder, name, data)
        except Error as error:
            # A plan that is read and then breaks a rule, or sets a size that its kernel lacks, is not at fault alone.
            elsewhere = isinstance(error, CheckFailed) or "strided.nest: unknown size" in str(error)
            assert str(folder) in str(error) or (name == "plan.json" and elsewhere)

    return check


def pick(data, items):
    return items[data.draw(st.integers(0, len(items) - 1))]


def edited(data, tree, values):
    """With a few of its parts replaced, deleted, repeated or moved."""
    tree = copy.deepcopy(tree)

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    for _ in range(pick(data, [1, 1, 2, 3])):
        if not (found := list(places(tree))):
            break
        (node, key), (other, other_key) = pick(data, found), pick(data, found)
        match pick(data, ["replace", "replace", "like", "like", "delete", "repeat", "move"]):
            case "replace":
                node[key] = copy.deepcopy(pick(data, values))
            case "like":
                alike = [own[at] for own, at in found if at == key] + [v for v in values if type(v) is type(node[key])]
                node[key] = copy.deepcopy(pick(data, alike))
            case "delete":
                del node[key]
            case "repeat" if isinstance(node, list):
                node.insert(key, copy.deepcopy(node[key]))
            case _:
                node[key] = copy.deepcopy(other[other_key])
    return tree


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value)


@pytest.mark.parametrize("name", TEXTS)
@fuzz
@given(st.data())
def test_damaged_text(survives, name, data):
    words = re.findall(r"\w+|\s+|.", TEXTS[name])
    for _ in range(pick(data, [1, 1, 2, 4])):
        at = data.draw(st.integers(0, len(words) - 1))
        words[at : at + pick(data, [0, 1, 1, 3])] = [pick(data, pick(data, [WORDS, words]))]
    saved = "".join(words).encode(pick(data, ["utf-8", "utf-8", "utf-8", "utf-16"]), "surrogatepass")
    survives(name, saved[: pick(data, [None] * 7 + [data.draw(st.integers(0, len(saved)))])])


@pytest.mark.parametrize("name", [name for name in TEXTS if name.endswith(".json")])
@fuzz
@given(st.data())
def test_edited_json(survives, name, data):
    survives(name, json.dumps(edited(data, json.loads(TEXTS[name]), VALUES)))


@fuzz
@given(st.data())
def test_other_operators_in_a_composite(survives, data):
    description = json.loads(TEXTS["composite.json"])
    op = pick(data, description["op_desc"])
    op["name"] = pick(data, [*OPERATORS, "Assign", "InplaceAssign"])
    op["input_desc"] = (op["input_desc"] * 4)[: pick(data, [1, 1, 2, 2, 3, 4])]
    names = ("axis", "head", "tail", "pad_val", "stride", "begin", "end", "strides", "perm", "src_format", "dst_format")
    op["attr"] = {name: pick(data, pick(data, [VALUES, [0, [0, 0], [1, 0], [0, 0, 0]]])) for name in names}
    survives("composite.json", json.dumps(description))


@pytest.mark.parametrize("name", [name for name in TEXTS if name.endswith(".csv")])
@fuzz
@given(st.data())
def test_edited_tables(survives, name, data):
    rows = edited(data, [line.split(",") for line in TEXTS[name].splitlines()], VALUES)
    survives(name, "\n".join(",".join(map(str, row)) if isinstance(row, list) else str(row) for row in rows))


@fuzz
@given(st.data())
def test_edited_targets(survives, data):
    table = tomllib.loads(
        pick(data, [TEXTS["target.toml"], *(path.read_text() for path in shipped_targets().values())])
    )
    table = edited(data, table, [value for value in VALUES if value is not None])
    survives("target.toml", "\n".join(f"{json.dumps(key)} = {toml(value)}" for key, value in table.items()))


@fuzz
@given(st.data())
def test_edited_nests(survives, data):
    def expression(depth):
        shape = pick(data, [e for e in EXPRESSIONS if depth or "_" not in e])
        return re.sub("_", lambda _: f"({expression(depth - 1)})", shape)

    lines = NEST.splitlines()
    node = pick(data, [node for node in ast.walk(ast.parse(NEST)) if isinstance(node, ast.expr)])
    line = lines[node.lineno - 1]
    lines[node.lineno - 1] = f"{line[: node.col_offset]}({expression(2)}){line[node.end_col_offset :]}"
    if pick(data, [False, False, True]):
        lines.insert(data.draw(st.integers(0, len(lines))), pick(data, lines))
    survives("kernel.nest", "\n".join(lines))
