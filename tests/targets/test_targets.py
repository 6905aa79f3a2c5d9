"""Targets as people have them: CANN's platform files, and TOML in any letter case."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

import autotile
from autotile.targets.reader import load_target
from tests.checks import verified

SPLIT = """# a chip with split cores
[version]
SoC_version=Ascend910B3
NpuArch=2201

[SoCInfo]
ai_core_cnt=20
cube_core_cnt=20
vector_core_cnt=40
memory_type=
cube_vector_combine=split
support_bf16=1

[AICoreSpec]
cube_freq=1800
l0_a_size=65536
l0_b_size=65536
l0_c_size=131072
l1_size=524288
ub_size=196608
ubblock_size=32
support_fixpipe=1

[AICoreMemoryRates]
l1_to_l0_a_rate=512

[DtypeMKN]
Default=16,16,16
DT_INT8=16,32,16

[AICoreintrinsicDtypeMap]
7=Intrinsic_fix_pipe_l0c2out|f32,100%
"""
COUPLED = """[version]
SoC_version=Ascend910B
[SoCInfo]
ai_core_cnt=30
vector_core_cnt=0
memory_size=
[AICoreSpec]
cube_freq=900
l0_a_size=32768
l0_b_size=65536
l0_c_size=262144
l1_size=1048576
ub_size=262144
[AICoreMemoryRates]
ddr_rate=32
l1_to_l0_a_rate=400
[DtypeMKN]
Default=16,16,8
"""


def nameless(target):
    return structs.replace(load_target(target), name="", description="")


@pytest.mark.parametrize(
    "text",
    [
        SPLIT,
        SPLIT.upper(),
        SPLIT.replace("=", " = ").replace("\nl0", "\n\tl0").replace("1800", "1800  # MHz"),
        SPLIT.replace("\n", "\r\n").encode("utf-8-sig"),
        f"; 昇腾\n{SPLIT}".encode("utf-16"),
        SPLIT.replace("NpuArch=2201\n", ""),
    ],
)
def test_a_platform_file_gives_the_shipped_variant(text, write):
    assert nameless(write(text, "chip.INI")) == nameless(write(text, "chip.txt")) == nameless("Ascend910B3")


def test_the_910b_without_a_digit_is_of_the_first_generation(write):
    path = write(COUPLED, "Ascend910B.ini")
    target = load_target(path)
    assert (target.cube.cores, target.vector.cores, target.cube.vector_cores, target.clock_mhz) == (30, 30, 0, 900)
    assert (target.path["L1->L0A"].rate, target.bus_gbps["DDR"], target.cube.types["f16"].macs) == (400, 864, 2048)
    plan = verified("matmul_cast", path, sizes={"M": 100, "N": 72, "K": 90})[1]
    assert plan.bands[0].flows["C"] == ["L0C", "UB", "DDR"] and plan.capacity["L0A"] == 32768


def test_a_platform_file_is_found_in_the_installation_and_may_be_extended(write, tmp_path, monkeypatch):
    folder = tmp_path / "cann" / "aarch64-linux" / "data" / "platform_config"
    folder.mkdir(parents=True)
    (folder / "Ascend910B3.ini").write_text(SPLIT.replace("196608", "65536"))
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    assert autotile.tile("softmax", "ascend910b3.ini").capacity["UB"] == 65536
    mine = load_target(write('base = "Ascend910B3.ini"\nvector.cores = 8', "mine.toml"))
    assert (mine.vector.cores, mine.memory["UB"].bytes) == (8, 65536)


def test_keys_and_names_match_in_any_case(write):
    text = 'base = "ascend910b"\nbus_gbps.DDR = 9\n[memory.UB]\nbytes = "8 KiB"\n[path."DDR->UB"]\nrate = 5'
    assert nameless(write(text.upper())) == nameless(write(text.lower())) == nameless(write(text))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.ini", SPLIT.replace("l1_size", "l1_sizes"), "has no l1_size; the nearest is l1_sizes"),
        ("a.ini", SPLIT.replace("=196608", "=192K"), "ub_size in [AICoreSpec] is '192K', not a whole number"),
        ("a.ini", SPLIT.replace("=524288", "=0"), "l1_size in [AICoreSpec] is 0"),
        ("a.ini", SPLIT.replace("16,32,16", "16,32"), "DT_INT8 in [DtypeMKN] is '16,32', not M,K,N"),
        ("a.ini", SPLIT.replace("cube_freq=", "cube_freq "), "a.ini:15:1: expected [section] or key=value"),
        ("a.ini", SPLIT + "[AICoreSpec]\nub_size=5", "a.ini:33:1"),
        ("a.ini", SPLIT.replace("=split", "=split."), "cube_vector_combine in [SoCInfo] is 'split.'"),
        ("a.ini", "", "there is no [SoCInfo]"),
        ("a.toml", 'base = "ascend910b"\nmemory.UB.byte = 5', "did you mean 'memory.UB.bytes'?"),
        ("a.toml", 'base = "ascend910b"\nmemory.L0.align = 64', "unknown memory 'L0'; did you mean"),
        ("a.toml", 'base = "ascend910b"\nclock = 5', "did you mean 'clock_mhz'?"),
        ("a.toml", 'base = "ascend910b"\nbarrier = 5\nBarrier = 6', "barrier is given twice"),
        ("a.toml", 'base = "Asend910B3"', "did you mean 'ascend910b3'?"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(name, text, cause, cli, write):
    result = cli("tile", "softmax", "-t", write(text, name))
    assert result.status == 2 and name in result.err and cause in result.err


@settings(max_examples=150)
@given(
    st.sampled_from([SPLIT, COUPLED]),
    st.lists(st.tuples(st.integers(0, 450), st.integers(0, 8), st.text("09=,[]\n x-٣²", max_size=14)), max_size=3),
)
def test_a_damaged_platform_file_gives_a_target_or_names_itself(target_file, text, edits):
    for at, length, new in edits:
        text = text[:at] + new + text[at + length :]
    try:
        assert load_target(target_file(text)).cube.cores > 0
    except autotile.InputError as error:
        assert "random.toml" in str(error)
