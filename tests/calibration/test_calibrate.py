"""`calibrate` finds the chip behind noisy timings, and reads files as people save them."""

import csv
import io
import random
from pathlib import Path

import pytest

import autotile
from autotile.calibration.timings import read_timings

SCALE = "N = 1\ndef scale(X: f16[N], Y: f16[N]):\n for i in range(N):\n  Y[i] = X[i] * 2\n"
TRUTH = {
    "base": "ascend910b",
    "barrier": 8000,
    "bus_gbps": {"DDR": 800},
    "path": {"DDR->UB": {"latency": 420}},
}
HEADER = "kernel,sizes,tiles,time_us\n"
PROFILE = "Name,Type,Duration(us),Input Shapes,Input Data Types,Input Formats,"
PROFILE += "Output Shapes,Output Data Types,Accelerator Core\n"


def timed(truth, folder):
    """A sweep of sizes and tiles, with the times of that chip and 3% of noise."""
    chip, noise, lines = autotile.load_target(truth), random.Random(1), [HEADER]
    (folder / "scale.nest").write_text(SCALE)
    for size in (1 << power for power in (12, 15, 18, 21, 24, 27, 28, 29)):
        for tile in (128, 512, 4096):
            plan = autotile.tile(SCALE, chip, sizes={"N": size}, fix={"i": tile})
            time = (plan.cycles + chip.barrier) / chip.clock_mhz * noise.lognormvariate(0, 0.03)
            lines.append(f"scale.nest,N={size},i={tile},{time:.4f}\n")
    (folder / "rows.csv").write_text("".join(lines))
    return folder / "rows.csv"


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return timed(TRUTH, tmp_path_factory.mktemp("perturbed"))


def test_a_perturbed_target_is_recovered(rows):
    result = autotile.calibrate(rows)
    target = result.target
    assert (target.barrier, target.bus_gbps["DDR"]) == pytest.approx((8000, 800), rel=0.1)
    assert target.path["DDR->UB"].latency == pytest.approx(420, rel=0.1)
    assert result.error_after < 0.05 < 0.25 < result.error_before
    assert set(result.changes) == {"barrier", "bus_gbps.DDR", 'path."DDR->UB".latency'}


def test_noise_alone_changes_nothing(tmp_path):
    result = autotile.calibrate(timed("ascend910b", tmp_path))
    assert (result.changes, result.target) == ({}, autotile.load_target("ascend910b"))
    assert "No change clearly lowers it" in str(result)


def test_the_command_writes_a_target_that_extends_its_base(rows, cli, tmp_path, write):
    base, output = write('base = "ascend910b"\nmemory.UB.bytes = "128 KiB"\n', "base.toml"), tmp_path / "out/mine.toml"
    output.parent.mkdir()
    result = cli("calibrate", rows, "-t", base, "-o", output)
    assert "24 rows; median error on held-out rows" in result.out
    fitted = autotile.load_target(output)
    assert (fitted.memory["UB"].bytes, fitted.bus_gbps["DDR"]) == (128 << 10, pytest.approx(800, rel=0.1))


def test_the_result_replaces_no_input(rows, cli):
    before = rows.read_text()
    assert "would replace" in cli("calibrate", rows, "-o", rows).err
    assert rows.read_text() == before


def test_the_result_replaces_no_base_of_its_base(rows, cli, write):
    first, second = write('base = "ascend910b"\n', "first.toml"), write('base = "first.toml"\n', "second.toml")
    assert "would replace" in cli("calibrate", rows, "-t", second, "-o", first).err
    assert autotile.load_target(second).clock_mhz == 1850


def test_a_chip_that_is_faster_in_all_ways_is_followed(tmp_path):
    """No one constant helps, since another lane then binds."""
    path = timed({"base": "ascend910b", "clock_mhz": 3700, "bus_gbps": {"DDR": 2500, "vector": 3820}}, tmp_path)
    result = autotile.calibrate(path)
    assert result.error_after < 0.1 < 0.8 < result.error_before


def test_times_in_another_unit_are_doubted(write):
    result = autotile.calibrate(write(HEADER + "".join(f"softmax,R={4**n},,0.00{n}\n" for n in range(3, 9))))
    assert "the unit of the times" in str(result)
    assert all(0.124 < new / old < 8.1 for old, new in result.changes.values())


def test_a_column_that_is_ignored_is_named(write):
    notes = []
    read_timings(Path(write("kernel,M,tile,time_us\nmatmul,64,m=16,3\n")), notes.append)
    assert notes == ["These columns are ignored: tile."]


def test_a_sweeps_own_file_is_read(cli, tmp_path):
    path = tmp_path / "sweep.csv"
    cli("sweep", "matmul", "reduce_sum", "-D", "M=16,64,200,512,1024", "-j", 1, "-o", path)
    table = list(csv.DictReader(io.StringIO(path.read_text())))
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*table[0], "time_us"])
        writer.writeheader()
        writer.writerows(row | {"time_us": int(row["cycles"]) / 1850 + 2.3} for row in table)
    result = autotile.calibrate(path)
    assert (result.rows, result.error_before) == (6, pytest.approx(0, abs=0.002))


def read(write, text):
    return [row[1:] for row in read_timings(Path(write(text.encode())), lambda _: None)]


@pytest.mark.parametrize(
    "text",
    [
        '\ufeffKernel,Sizes,Tiles,TIME_US\r\nmatmul,M=64,"k=256,64",12.5\r\n\r\n,,,\r\n',
        "Timings of the new board\n\nkernel;sizes;tiles;time_us\nMatMul;M=64;k=256,64;12,5\n",
        "time_us\tkernel\tsizes\ttiles\n1.25E+01\tmatmul\tM = 64\tk=256, 64\nN/A\tsoftmax\t\t\n",
        'kernel,m,tiles,time_us\nmatmul,64,"k=256,64",12.5\n',
        HEADER + "".join(f'matmul,M=64,"k=256,64",{time}\n' for time in (12, 12.5, 90)),
    ],
)
def test_a_file_reads_as_the_clean_one(text, write):
    assert read(write, text) == [("matmul", {"M": 64}, ({"k": [256, 64]},), {}, 12.5, "")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("kernel,sizes\nmatmul,M=1\n", ":1: there is no column time_us"),
        ("kernel,time_us,Time_us\n", ":1: two columns give time_us"),
        (HEADER + "matmul,M=1,,fast\n", ":2: the time is 'fast'"),
        (HEADER + "matmul,M=1,,-3\n", ":2: the time is '-3'"),
        (HEADER + "matmul,M=1,,0\n", ":2: the time is 0"),
        (HEADER + 'matmul,M=1,,"1,250"\n', ":2: the time 1,250 may have a decimal comma"),
        ("kernel,M,sizes,time_us\nmatmul,2,M=1,3\n", ":2: M is 2 in its own column, and 1 under sizes"),
        (HEADER + "matmul,M,,3\n", ":2: sizes is 'M'"),
        (HEADER + "matmul,M=1,k=256,64,3\n", ":2: the header has 4 cells"),
        (HEADER + "matmul,M=1,,3\n", "needs 5 different timed rows, and has 1"),
        (HEADER + "matmull,M=1,,3\n", "matmull"),
        ("Op Type,Task Duration(us)\nAdd,3\n", "profile with shapes recorded"),
        ("kernel,target,time_us\nmatmul,ascend910,3\nmatmul,ascend950,3\n", "give one of those with -t"),
    ],
)
def test_bad_input_names_its_place_and_cause(text, message, cli, write, tmp_path):
    result = cli("calibrate", write(text.encode()), "-o", tmp_path / "mine.toml")
    assert (result.status, message in result.err) == (2, True), result.err
    assert not (tmp_path / "mine.toml").exists()


def test_a_profile_tells_a_slower_memory(write):
    lines, notes = [PROFILE, "all_reduce,HCCL,900,N/A,N/A,N/A,N/A,N/A\n"], []
    lines.append("cast,Cast,5000,64,FLOAT16,ND,64,FLOAT,AI_CPU\n")
    for rows in range(40_000, 100_000, 10_000):
        shape, time = f"{rows},8192", 3 * 2 * rows * 8192 / 600e3
        lines.append(f'add,Add,{time},"""{shape};{shape}""",FLOAT16;FLOAT16,ND;ND,"""{shape}""",FLOAT16\n')
    result = autotile.calibrate(write("".join(lines)), on_note=notes.append)
    assert notes == ["Rows that match no kernel are left out: 2, mostly of HCCL, Cast."]
    assert result.error_after < 0.05 < 0.4 < result.error_before
