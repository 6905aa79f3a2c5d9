"""The pages show what the plan or the schedule says, and nothing in them is more than text."""

import html
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import matplotlib
import msgspec
import numpy as np
import pytest
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import TextToPath
from PIL import Image

import autotile
from autotile.api import planning as api
from autotile.graph.schedule import Issued, MemoryUse, PipeUse, Stay
from autotile.options.keywords import space_of
from autotile.report.band_names import lines_and_writes
from autotile.report.html import plan_page as plan_pages
from autotile.report.html.boxes import Box, picture
from autotile.report.html.landscape import Landscape
from autotile.report.html.schedule_page import schedule_page
from autotile.report.html.style import BLUSH, FILLS, RED, SCOPE
from autotile.report.html.summary import plan_html
from autotile.search.plans import best_plans
from tests.graph.test_schedule_rules import DUAL, SPILLED
from tests.samples import STORED

pytestmark = pytest.mark.filterwarnings("error")

HOSTILE = '</svg><script>alert("$x^$")</script>名前'
SCALE = """
    def 缩放(输入: f32[4096], 输出: f32[4096]):
        for شمار in range(4096):
            输出[شمار] = 2 * 输入[شمار]
"""
ONE_COPY = ("-t", "scratchpad", "--copies", 1, "--in-place", "off")


class Page(HTMLParser):
    """Its tags, the text of its table rows, and its other text by the tag that holds it."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.rows, self.texts, self.open = set(), [], [], {}, []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        self.open += [tag] * (tag != "meta")
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        if {"td", "th"} & set(self.open):
            self.rows[-1][-1] += data
        elif self.open:
            self.texts.setdefault(self.open[-1], []).append(data)


@pytest.fixture
def explained(cli, tmp_path):
    def run(*arguments):
        result = cli("explain", *arguments, "--html", tmp_path / "page.html")
        assert (result.status, result.err) == (0, "")
        return Page((tmp_path / "page.html").read_text("utf-8"))

    return run


def planned(kernel, target=None, goal="cycles", **sizes):
    planning = api.planning(kernel, target, sizes, space_of(), goal, "auto", 1)
    return planning, best_plans(planning, 1)[0]


def test_a_plans_page_has_its_figures_and_needs_nothing_else(explained):
    page, plan = explained("matmul"), autotile.tile("matmul")
    (band,) = plan.bands
    assert page.texts["b"][0] == f"{plan.cycles:,}" and "Modelled cycles" in page.texts["div"]
    assert ["k", "reduced", "1,024", *map(str, band.tiles["k"]), "1"] in page.rows
    assert ["A ", "DDR → L1 → L0A"] in page.rows
    (binding,) = (row for row in page.rows if row[0].endswith(" (binds)"))
    added = [row for row in page.rows if row[0].startswith("+ ")]
    assert abs(sum(int(row[2].replace(",", "")) for row in (binding, *added)) - plan.cycles) <= 1

    tips = page.texts["title"]
    ranges = [found.groups() for tip in tips if (found := re.match(r"(\w+).*\nbytes \[([\d,]+), ([\d,]+)\)", tip))]
    copies = [(b, b.offset + copy * b.bytes) for b in band.buffers for copy in range(b.copies)]
    assert sorted(ranges) == sorted((b.name, f"{low:,}", f"{low + b.bytes:,}") for b, low in copies)
    assert f"m={band.tiles['m'][0]} n={band.tiles['n'][0]}: {plan.cycles:,} modelled cycles, fits" in [
        " ".join(sorted(where.split())) + ":" + rest for where, _, rest in (tip.partition(":") for tip in tips)
    ]
    ids = [value for name, value in page.attributes if name == "id"]
    links = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    links += re.findall(r"url\((.*?)\)", str(page.attributes) + str(page.texts["style"]))
    assert len(set(ids)) == len(ids) and links and set(links) <= {f"#{own}" for own in ids}
    assert not page.tags & {"script", "link", "img"}


def test_the_wall_is_where_the_memory_ends_and_reserved_bytes_count(explained, write):
    target = write('base = "scratchpad"\n[memory.SRAM]\nbytes = 8192\nreserved = [[0, 192]]', "small.toml")
    page = explained(write(SCALE), *ONE_COPY, "-t", target, "--fix", "شمار=300")
    tips = dict(re.findall(r"شمار=(\d+): .*, (.*)", "\n".join(page.texts["title"])))
    assert (tips["1000"], tips["1001"]) == ("fits", "overflows SRAM")  # 8,000 free bytes, and 8 to an element
    assert "reserved: [0, 192)" in page.texts["title"]
    assert {"SRAM tile of شمار", "300", "8 KiB", "capacity"} <= set(page.texts["text"])


@pytest.mark.parametrize(
    "case", [("matmul_cast", "ascend910"), ("layer_norm",), ("stencil",), ("matmul", "scratchpad", "traffic")], ids=str
)
def test_the_chosen_point_is_the_lowest_that_fits(case):
    planning, plan = planned(*case)
    for solved, band in zip(planning.bands, plan.bands, strict=True):
        land = Landscape(solved.solutions[0], band, planning.goal)
        for loop in land.loops:
            curve = land.along(loop, 16)
            assert curve[land.chosen(loop)] == (solved.solutions[0].figure, (), False)
            assert min(sample.cost for sample in curve.values() if sample.fits) == solved.solutions[0].figure


def test_a_curve_gives_what_pinning_that_tile_gives(explained, write, cli):
    kernel = write(SCALE)
    tips = explained(kernel, *ONE_COPY, "--fix", "شمار=100").texts["title"]
    cycles = json.loads(cli("tile", kernel, *ONE_COPY, "--fix", "شمار=64").out)["cycles"]
    assert f"شمار=64: {cycles:,} modelled cycles, fits" in tips


def test_a_stored_plan_and_the_text_beside_the_page(explained, cli, tmp_path):
    stored, text = tmp_path / "plan.json", tmp_path / "text"
    cli("tile", "softmax", "--fix", "r=3", "-o", stored)
    page = explained("softmax", "--plan", stored, "-o", text)
    assert "as given" in page.texts["b"] and ["r", "parallel", "4,096", "3", "1,366"] in page.rows
    assert text.read_text() == cli("explain", "softmax", "--plan", stored).out


def test_only_the_longest_of_many_bands_have_charts(monkeypatch):
    monkeypatch.setattr(plan_pages, "MOST_CHARTED", 1)
    planning, plan = planned("softmax", R=2, C=1 << 20)
    sections = plan_pages.plan_page(planning, plan).split("<section>")[1:]
    bands = plan.bands_as_run
    longest = max(bands, key=lambda band: band.cycles)
    assert len(sections) > 1 and ["<svg" in section for section in sections] == [band is longest for band in bands]


def label_boxes(svg):
    """Each horizontal label with its left, right and baseline, as set in DejaVu Sans, which is a wide font."""
    pattern = r'<text x="(\S+)" y="(\S+)" text-anchor="(\w+)" fill="\S+" font-size="(\d+)"( font-weight="700")?>(.*?)<'
    for x, y, anchor, size, bold, text in re.findall(pattern, svg):
        font = FontProperties(family="DejaVu Sans", size=int(size), weight="bold" if bold else "normal")
        width = TextToPath().get_text_width_height_descent(html.unescape(text), font, False)[0]
        left = float(x) - width * {"start": 0, "middle": 0.5, "end": 1}[anchor]
        yield text, left, left + width, float(y)


@pytest.mark.parametrize(("kernel", "sizes"), [("flash_attention", {}), ("matmul_bias_gelu", {"M": 16, "N": 16})])
def test_no_labels_overprint_with_five_memories(kernel, sizes, tmp_path):
    assert len(autotile.tile(kernel, sizes=sizes, mixed=True).bands[0].peak) == 5
    autotile.explain(kernel, sizes=sizes, mixed=True, html=tmp_path / "page.html")
    for svg in (tmp_path / "page.html").read_text("utf-8").split("<svg")[1:]:
        boxes = list(label_boxes(svg))
        assert len(boxes) > 10
        for a, b in itertools.combinations(boxes, 2):
            assert a[2] <= b[1] or b[2] <= a[1] or abs(a[3] - b[3]) > 10, (a, b)


TWO_BANDS = """\
def two(X: f32[64, 64], Y: f32[64, 64], Z: f32[64, 64]):
    for i in range(64):
        for j in range(64):
            Y[i, j] = 2 * X[i, j]

            Y[i, j] = exp(Y[i, j])
    for i in range(64):
        for j in range(64):
            Z[i, j] = Y[j, i] + Y[i, j]
"""


def test_every_view_has_the_time_the_floor_the_notes_and_the_lines(tmp_path):
    plan = autotile.tile(TWO_BANDS, cut="S2")
    text = autotile.explain(TWO_BANDS, cut="S2", html=tmp_path / "page.html")
    for view in (text, (tmp_path / "page.html").read_text("utf-8"), plan._repr_html_()):
        for words in (f"{plan.time_us:.1f} ", f"{plan.floor:,} cycles", "lines 4-6; writes Y", "line 9; writes Z"):
            assert words in view
    scatter = "def put(X: f32[512, 8], At: i32[512], Y: f32[512, 8]):\n for i in range(512):\n  for j in range(8):\n"
    scatter += "   Y[At[i], j] = X[i, j]"
    plan, text = autotile.tile(scatter), autotile.explain(scatter, html=tmp_path / "page.html")
    assert plan.notes and set(plan.notes) <= set(text.splitlines())
    for view in ((tmp_path / "page.html").read_text("utf-8"), plan._repr_html_()):
        assert set(plan.notes) <= set(Page(view).texts["p"])


def test_a_span_of_lines_ends_at_another_bands_line():
    plan = autotile.tile(TWO_BANDS, cut="S2")
    bands = [msgspec.structs.replace(b, lines=n) for b, n in zip(plan.bands, [[3, 5, 9], [7]], strict=True)]
    assert lines_and_writes(msgspec.structs.replace(plan, bands=bands), bands[0]) == "lines 3-5, 9; writes Y"


def test_a_plan_from_the_release_shows_without_the_fields_that_it_lacks():
    page = Page(autotile.Plan.from_json((STORED / "plan-1.json").read_text())._repr_html_())
    assert "not measured" in page.texts["div"] and "Band 0: writes acc" in page.texts["bdi"]


def test_a_band_with_no_choice(explained, write):
    page = explained(write("def one(X: f32[1], Y: f32[1]):\n    Y[0] = X[0]"))
    assert "No loop of this band has a choice of tiles." in page.texts["p"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-D", "R=1..64", "--html", "page"], "--html is for a plan at fixed sizes"),
        (["--html", "nowhere/page"], "no such folder"),
        (["--html", "."], "it is a folder"),
        (["--html", "-"], "takes the name of a file"),
        (["--html", "page", "-o", "./page"], "the same file"),
    ],
)
def test_refusals(cli, tmp_path, monkeypatch, options, words):
    monkeypatch.chdir(tmp_path)
    result = cli("explain", "softmax", *options)
    assert (result.status, result.out, os.listdir()) == (2, "", []) and words in result.err


def test_same_bytes_and_no_global_state(explained, tmp_path):
    before = dict.copy(matplotlib.rcParams)
    explained("softmax")
    assert dict.copy(matplotlib.rcParams) == before
    script = """if True:
        import sys, autotile.cli
        autotile.tile("softmax")._repr_html_()
        assert "matplotlib" not in sys.modules
        autotile.cli.main(["explain", "softmax", "--html", sys.argv[1]])
        assert "matplotlib.pyplot" not in sys.modules"""
    command, seeded = [sys.executable, "-c", script, tmp_path / "again.html"], os.environ | {"PYTHONHASHSEED": "7"}
    assert subprocess.run(command, env=seeded, capture_output=True, text=True, timeout=60).stderr == ""
    assert (tmp_path / "again.html").read_bytes() == (tmp_path / "page.html").read_bytes()


def test_a_plan_in_a_notebook():
    plan = msgspec.structs.replace(autotile.tile("softmax", fix={"r": 4}, split="none"), kernel=HOSTILE)
    markup = plan._repr_html_()
    page = Page(markup)
    assert markup == plan_html(plan) and ["r", "4,096", "4", "1,024"] in page.rows
    assert page.texts["bdi"][0] == HOSTILE and "script" not in page.tags and "mathjax_ignore" in markup
    selectors = [own.strip() for rule in re.findall(r"([^{}]+)\{", page.texts["style"][0]) for own in rule.split(",")]
    assert selectors and all(own.split()[0] == f".{SCOPE}" for own in selectors)


def test_a_schedules_page_shows_spills_and_fused_moves():
    page = Page(schedule_page(SPILLED.made()[1]))
    assert {"sb: cycles [30, 37)\nsave of b, 128 B", "b: bytes [128, 256), cycles [10, 37)"} <= set(page.texts["title"])
    assert ["vector0 MTE3 (busiest)", "", "27", "32%"] in page.rows
    assert "m0 + m1: cycles [50, 60)" in Page(schedule_page(DUAL.made()[1])).texts["title"]


def test_the_schedule_command(cli, write, tmp_path):
    tensors = [
        {"name": name, "memory": at, "shape": [8], "dtype": "fp32"} for name, at in (("A", "DDR"), (HOSTILE, "UB"))
    ]
    ops = [
        {
            "name": HOSTILE + "\x07",
            "kind": "copy_in",
            "pipe": "MTE2",
            "inputs": ["A"],
            "outputs": [HOSTILE],
            "cycles": 40,
        }
    ]
    graph = write(json.dumps({"name": HOSTILE, "tensors": tensors, "ops": ops}))
    result = cli("schedule", graph, "--effort", 1, "--html", tmp_path / "page.html")
    assert (result.status, result.err, json.loads(result.out)["cycles"]) == (0, "", 40)
    page = Page((tmp_path / "page.html").read_text("utf-8"))
    assert page.texts["b"][:3] == ["40", "40", "optimal"] and "script" not in page.tags
    assert {HOSTILE, HOSTILE + "\\x07"} <= set(page.texts["text"])


def test_a_schedule_of_30000_operations_stays_small():
    count, pipes = 30_000, ("MTE2", "VECTOR", "MTE3")
    offsets = np.random.default_rng(0).integers(0, 64, count).tolist()
    schedule = msgspec.structs.replace(
        SPILLED.made()[1],
        cycles=10 * count,
        ops=[Issued(f"op{n}", "core", pipes[n % 3], 10 * n, 10 * n + 10) for n in range(count)],
        buffers=[Stay(f"b{n}", "UB", "core", 64 * at, 64, 10 * n, 10 * n + 10, n, n) for n, at in enumerate(offsets)],
        pipes=[PipeUse("core", pipe, 100_000, 1 / 3) for pipe in pipes],
        memories=[MemoryUse("core", "UB", 4096, 64, 1 / 64, 1 / 64)],
    )
    markup = schedule_page(schedule)
    assert len(markup) < 500_000 and markup.count('href="data:image/png') == 2
    assert "op15000: cycles [150,000, 150,010)" in Page(markup).texts["title"]


def test_a_pixel_is_as_opaque_as_it_is_covered():
    boxes = [Box(0, 1.4, 0, 1, "#ff0000", ""), Box(2.1, 2.3, 1, 2, "#0000ff", "")]
    assert picture(boxes, (0, 3), (0, 2), 3, 2).tolist() == [
        [[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 255, 50]],
        [[255, 0, 0, 255], [255, 0, 0, 100], [0, 0, 0, 0]],
    ]


def test_in_a_browser(explained, write, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    target = write(f"base = 'scratchpad'\nname = '{HOSTILE}'\n[memory.SRAM]\nbytes = 8192", "odd.toml")
    explained(write(SCALE), *ONE_COPY, "-t", target)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1440,1200 --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    paths = [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'page.png'}"]
    command = [browser, *flags.split(), *paths, (tmp_path / "page.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode())
    assert "script" not in page.tags and page.texts["title"][0] == f"缩放 on {HOSTILE}"
    with Image.open(tmp_path / "page.png") as image:
        areas = {"#{:02x}{:02x}{:02x}".format(*own): n for n, own in image.convert("RGB").getcolors(1 << 24)}
    # Both buffers, what lies beyond the wall, and the bar that binds.
    assert min(areas[FILLS[0]], areas[FILLS[1]], areas[BLUSH]) > 10_000 and areas[RED] > 1000
