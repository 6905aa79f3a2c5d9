"""The command line, targets, and stored plans."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import islpy as isl
import pytest

import autotile
from autotile import InputError, Plan
from autotile.cli import main
from autotile.frontends.source import shipped_kernels
from autotile.targets.reader import load_target, shipped_targets


def test_tile_prints_the_plan_and_nothing_else(cli):
    result = cli("tile", "matmul_cast", "-t", "ascend910", "-D", "M=512", "--fix", "n=256", "--cores", 20)
    plan = autotile.tile("matmul_cast", target="ascend910", sizes={"M": 512}, fix={"n": 256}, cores=20)
    assert (result.status, result.out, result.err) == (0, plan.to_json() + "\n", "")
    assert plan.bands[0].tiles["n"][0] == 256 and plan.bands[0].cores <= 20
    assert sum('"offset"' in line for line in result.out.splitlines()) == len(plan.bands[0].buffers)


def test_standard_input_and_output_file(cli, tmp_path):
    text = shipped_kernels()["softmax"].read_text()
    assert cli("tile", "-", "-o", tmp_path / "plan.json", stdin=text).out == ""
    assert Plan.from_json((tmp_path / "plan.json").read_text()) == autotile.tile("softmax")


@pytest.mark.parametrize("command", ["tile -", "sweep -", "schedule -", "pack - --capacity 4"])
def test_closed_standard_input_is_refused(command, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    assert main(command.split()) == 2 and capsys.readouterr().err == "autotile: standard input: it is closed\n"


def test_a_failure_leaves_the_output_file_alone(cli, write):
    path = write("kept")
    assert cli("tile", "softmax", "--fix", "r=4096", "--fix", "c=1024", "-o", path).status == 1
    assert [file.read_text() for file in Path(path).parent.iterdir()] == ["kept"]


def test_top_is_a_list(cli):
    assert [plan["kernel"] for plan in json.loads(cli("tile", "transpose", "--top", 3).out)] == ["transpose"] * 3


def test_akg_format(cli):
    pins = "-D M=1824 -D K=30528 --fix m=304,304 --fix n=128,128 --fix k=48,16 --format akg -t ascend910 --cut none"
    assert cli("tile", "matmul_cast", *pins.split()).out == "0 0 8 8 0 1 19 19 0 2 16 16 0 3 16 16 0 4 3 1\n"
    assert cli("tile", "softmax", "--fix", "r=4", "--format", "akg").out == "0 0 4 4 0 1 1024 1024\n"


def test_pins_by_band_and_level(cli):
    pins = ["--fix", "m=64", "--fix", "1.m=8", "--fix", "k@L0=32", "--order", "n,m"]
    cube, vector = json.loads(cli("tile", "matmul_bias_gelu", *pins).out)["bands"]
    assert (cube["tiles"]["m"][0], cube["tiles"]["k"][1], vector["tiles"]["m"]) == (64, 32, [8])
    assert (cube["order"], vector["order"]) == (["n", "m", "k"], ["n", "m"])


@pytest.mark.parametrize(
    "arguments",
    [
        "matmul --fix m=512 --fix n=512 --fix k=64",
        "matmul --fix m=256,256 --fix n=256,256 --fix k=512,512",
        "matmul --fix m=256,64 --fix k=128",
        "matmul --fix n@L0=1024 --fix k@L0=256",
        "matmul_bias_gelu --fix m=128 --fix n=256 --mixed off",
        "matmul_bias_gelu --fix m=256 --fix n=256 --mixed on",
        "softmax --fix r=512 --fix c=1024",
        "transpose --fix i=4096 --fix j=4096 -t scratchpad",
    ],
)
def test_the_nearest_tiles_do_fit(cli, arguments):
    result = cli("tile", *arguments.split())
    assert (result.status, result.out) == (1, "")
    advice = shlex.split(re.search("nearest tiles that fit: (.*)", result.err)[1])
    rest = re.sub(r"--fix \S+", "", arguments).split()
    assert cli("tile", *rest, *advice).status == 0


def test_a_target_too_small_for_anything(cli, write):
    result = cli("tile", "matmul_cast", "-t", write('base = "ascend910b"\nmemory.L0A.bytes = 256'))
    assert result.status == 1
    for part in ("L0A needs 512 B and has 256 B", "A_local_L1_local_L0A f16[16, 16]: 1 copy", "no tiles are small"):
        assert part in result.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tile matmull", "did you mean 'matmul'"),
        ("tile missing.nest", "missing.nest: cannot read it"),
        ("tile matmul -t ascend911", "unknown target"),
        ("tile matmul -D M", "NAME=N"),
        ("tile matmul -D M=1.5", "whole numbers"),
        ("tile matmul -D M=-3", "sizes start at 0"),
        ("tile matmul -D Q=3", "unknown size 'Q'"),
        ("tile matmul --fix q=16", "unknown loop 'q'"),
        ("tile matmul --fix m=0", "at least 1"),
        ("tile matmul --fix m=16 --fix m=32", "contradicts --fix m=16"),
        ("tile matmul --fix m=16 --fix m@L1=32", "both 16 and 32"),
        ("tile matmul --fix m=16,32", "cannot exceed"),
        ("tile matmul --fix m=64,32,16", "the levels are L1, L0"),
        ("tile matmul --fix m@UB=16", "unknown level 'UB'"),
        ("tile matmul --fix 3.m=16", "names band 3"),
        ("tile batch_matmul_cast --fix b=2,2", "must be 1"),
        ("tile matmul --order m,q", "unknown loop 'q'"),
        ("tile matmul --order m,m", "twice"),
        ("tile matmul --copies L2=1", "unknown memory or buffer"),
        ("tile matmul --cores 0", "at least 1"),
        ("tile matmul --top 0", "at least 1"),
        ("tile matmul --solver best", "invalid choice"),
        ("tile matmul -o missing/plan.json", "cannot write it"),
        ("", "usage"),
    ],
)
def test_bad_input_exits_with_2(cli, arguments, cause):
    result = cli(*arguments.split())
    assert (result.status, result.out) == (2, "") and cause in result.err


def test_explain(cli):
    text = cli("explain", "matmul_cast", "-t", "ascend910").out
    for part in ("modelled cycles", "DDR -> L1 -> L0A", "alloc acc_local_UB_local_L0C", "binds"):
        assert part in text


@pytest.mark.parametrize("name", shipped_kernels())
@pytest.mark.sampled
def test_isl_can_read_what_explain_prints(cli, name):
    text = cli("explain", name, "--isl", "-t", "ascend950" if name == "matmul_mx" else "ascend910b").out
    domains, rest = text.split("\nDomains\n")[1].split("\nAccesses: reads\n")
    instances = isl.UnionSet("{}")
    for line in domains.strip().splitlines():
        instances = instances.union(isl.UnionSet(line))
    maps = [isl.UnionMap(relation) for relation in re.findall(r"\{.*\}", rest.split("joining after")[0])]
    assert not any(relation.intersect_domain(instances).is_empty() for relation in maps)


def test_loop_names_that_isl_reserves(write):
    nest = write("def f(Y: f32[4, 4]):\n for mod in range(4):\n  for é in range(4):\n   Y[mod, é] = 1\n")
    assert isl.UnionMap(autotile.tile(nest).bands[0].schedule).is_bijective()


def test_list(cli):
    listed = {line.split()[0] for line in cli("list").out.splitlines() if line}
    assert listed == {"Kernels", "Targets", *shipped_kernels(), *shipped_targets()}


def test_a_target_extends_its_base(write):
    write('base = "ascend910b"\n[memory.UB]\nbytes = "184 KiB"\nreserved = [[0, 8192]]', "mine.toml")
    target = load_target(write(b'\xef\xbb\xbfbase = "mine.toml"\r\ncube.cores = 20\r\n', "child.toml"))
    assert (target.name, target.cube.cores, target.vector.cores) == ("child", 20, 48)
    assert target.memory["UB"].free == [range(8192, 184 * 1024)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[memory.UB]\nbyte = 3", r"did you mean 'memory.UB.bytes'"),
        ('memory.UB.bytes = "184 KB"', "memory.UB.bytes: '184 KB' is not a size"),
        ("memory.UB.bytes = -1", "memory.UB.bytes"),
        ("memory.SRAM.bytes = 1024", "no unit uses the memory SRAM; they use UB"),
        ("memory.UB.reserved = [[9, 3]]", "start < end"),
        ('path."DDR->UB".rate = nan', "path.DDR->UB.rate"),
        ('vector.memory = "L1"', "no unit uses the memory UB"),
        ("vector.scratch.cats = 8192", "did you mean 'cast'"),
        ("memory = [", "not valid TOML"),
    ],
)
def test_bad_targets(text, cause, write):
    with pytest.raises(InputError, match=cause):
        load_target(write(f'base = "ascend910b"\n{text}'))


def test_a_target_cannot_be_its_own_base(write):
    with pytest.raises(InputError, match="its own base"):
        load_target(write('base = "loop.toml"', "loop.toml"))


def test_a_stored_plan_of_format_1_opens_whole():
    text = (Path(__file__).parents[1] / "stored" / "plan-1.json").read_text()
    assert json.loads(Plan.from_json(text).to_json()) == json.loads(text)
    with pytest.raises(InputError, match="format 2"):
        Plan.from_json(text.replace('"format": 1', '"format": 2'))


def test_calls_from_threads():
    with ThreadPoolExecutor(4) as pool:
        assert len({plan.to_json() for plan in pool.map(autotile.tile, ["matmul_int8"] * 8)}) == 1


def test_the_nearest_tiles_allow_for_a_cut(cli):
    (rows,) = re.findall(r"--fix r=(\d+)", cli("tile", "softmax", "--fix", "r=4096").err)
    assert [cli("tile", "softmax", "--fix", f"r={int(rows) + more}").status for more in (0, 1)] == [0, 1]


@pytest.mark.parametrize(("kernel", "plan"), [("matmul_bias_gelu", "plan-1.json"), ("strided.nest", "strided.json")])
def test_stored_plans_still_verify(kernel, plan, cli, monkeypatch):
    """The second keeps a product on the vector unit that a fresh plan gives to the cube."""
    monkeypatch.chdir(Path(__file__).parents[1] / "stored")
    assert cli("verify", kernel, "--plan", plan).status == 0
