"""Sweeps against `tile`, and through everything that can stop one."""

import contextlib
import csv
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import autotile
from autotile.sweep import workers
from autotile.sweep.grid import Grid
from autotile.sweep.sizes import read_shapes, size_lists

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it finds the workers in /proc")
LONG = ["sweep", "scale_tokens", "-D", "T=1..150", "-D", "D=64"]


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def started(*arguments):
    command = [sys.executable, "-m", "autotile", *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)


def wait_for(path, lines, process):
    while not path.exists() or path.read_bytes().count(b"\n") < lines:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


def assert_whole(path):
    rows = rows_of(path.read_text())
    assert [(int(row["T"]), row["status"]) for row in rows] == [(n, "optimal") for n in range(1, 151)]
    assert all(
        int(r["cycles"]) == autotile.tile("scale_tokens", sizes={"T": int(r["T"]), "D": 64}).cycles for r in rows[::30]
    )


def test_rows_come_in_order_and_equal_the_plans(cli, tmp_path):
    sizes = ["-D", "M=48,777", "-D", "N=128..300*2", "-D", "R=7"]
    path, choices = (
        tmp_path / "rows.jsonl",
        ["-t", "ascend910", "-t", "Ascend910B3", "--solver", "auto", "--solver", "greedy"],
    )
    result = cli("sweep", "matmul", "softmax", *sizes, *choices, "-o", path, "--plot", tmp_path / "plot.svg")
    assert (result.status, result.out) == (0, "")
    shapes = [("matmul", {"M": m, "N": n}) for m in (48, 777) for n in (128, 256)] + [("softmax", {"R": 7})]
    points = [(*shape, t, s) for shape in shapes for t in ("ascend910", "ascend910b3") for s in ("auto", "greedy")]
    for row, (kernel, sizes, target, solver) in zip(
        map(json.loads, path.read_text().splitlines()), points, strict=True
    ):
        plan = autotile.tile(kernel, target, sizes=sizes, solver=solver)
        assert (row["kernel"], row["solver"], row["tiles"], row["peaks"]) == (
            kernel,
            solver,
            [band.tiles for band in plan.bands],
            {name: peak for band in plan.bands_as_run for name, peak in band.peak.items()},
        )
        assert all(row[name] == getattr(plan, name) for name in ("target", "sizes", "status", "cycles", "ddr_bytes"))
    assert "modelled µs" in (tmp_path / "plot.svg").read_text("utf-8")


def test_a_bad_point_is_a_row_and_names_stay_text(cli, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("=kernels").mkdir()
    write("def f(X: f32[N], Y: f32[N]):\n for i in range(N):\n  Y[i] = X[i]", "=kernels/a $x^$.nest")
    write("def f(:", "=kernels/b.nest")
    result = cli("sweep", "=kernels", "-D", "N=0,64,9999999", "--fix", "i=9999999", "-j", 1, "--plot", "plot.png")
    rows = rows_of(result.out)
    assert result.status == 0 and [row["status"] for row in rows] == ["error", "optimal", "infeasible", *["error"] * 3]
    assert "UB needs" in rows[2]["cause"] and "b.nest:1:7" in rows[3]["cause"] and len(result.out.splitlines()) == 7
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "text",
    [
        "M,N\n48,128\n777,256\n",
        "M,N\n4.8E+01,128\n777,2.56e2\n",
        'Shapes of a model\n\nlayer;m;n;\n"q;k";48;128;\n;;;\nv; 777 ;256.0;\n',
        "N\tM\r\n128\t48\r\n256\t777".encode("utf-16"),
    ],
)
def test_shapes_as_people_save_them(text, write):
    shapes = read_shapes(Path(write(text)), ["M", "N", "K"])[1]
    assert [shape.sizes for shape in shapes] == [{"M": 48, "N": 128}, {"M": 777, "N": 256}]


def test_a_bad_shape_is_a_row_with_its_line(cli, write):
    result = cli(
        "sweep", "softmax", "--shapes", write('R,C,Cs\n4,"1,024",\n4,64,\n4,1.024,\n,5,\n1,2,3,4', "s.csv"), "-j", 1
    )
    rows = rows_of(result.out)
    assert "s.csv:2: C is '1,024'" in rows[0]["cause"] and rows[1]["sizes"] == "R=4 C=64"
    assert [row["status"] for row in rows[2:]] == ["error"] * 3 and "unknown size 'Cs'; did you mean 'C'?" in result.err


@settings(max_examples=200)
@given(st.text('MN,;"\n 019.\t\0é', max_size=30))
def test_any_text_gives_shapes_or_names_its_file(target_file, text):
    try:
        assert all(s.fault or s.sizes for s in read_shapes(target_file(text), ["M", "N"])[1])
    except autotile.InputError as error:
        assert "random.toml" in str(error)


def test_ranges():
    (values,) = size_lists(["N=1..3,128..1000*2", "N=10..35+10", f"N=1..{10**12}"]).values()
    assert [values.at(n) for n in range(10)] == [1, 2, 3, 128, 256, 512, 10, 20, 30, 1] and values.length == 10**12 + 9


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-D R=9..1", "9..1 does not ascend"),
        ("-D R=0..8*2", "does not ascend"),
        ("-D R=1..8*1", "does not ascend"),
        ("-D R=a", "write it as M=48,777"),
        ("-D R=4,096", "write thousands without one"),
        ("-D r=1", "did you mean 'R'?"),
        ("-t ascend91b3", "did you mean 'ascend910b3'?"),
        ("--plot a.gif", "ends in .png"),
        ("-j 0", "at least 1"),
    ],
)
def test_a_wrong_command_is_refused_before_anything_is_written(arguments, cause, cli, tmp_path):
    result = cli("sweep", "softmax", *arguments.split(), "-o", tmp_path / "rows.csv")
    assert result.status == 2 and cause in result.err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_only_its_own_file_is_resumed(name, cli, tmp_path):
    path = tmp_path / name
    command = ["sweep", "softmax", "-D", "R=1..3", "-o", path, "-j", 1]
    cli(*command)
    whole = path.read_bytes()
    for other in (["--cores", 2], ["-t", "ascend910"], ["-D", "C=8"]):
        result = cli(*command, *other)
        assert result.status == 2 and "--overwrite" in result.err and path.read_bytes() == whole
    path.write_bytes(whole[:-9])
    assert "3 optimal; 2 were in" in cli(*command).err
    assert path.read_bytes().splitlines()[:-1] == whole.splitlines()[:-1] and path.read_bytes()[-14:] == whole[-14:]
    path.write_text("my notes")
    assert cli(*command).status == 2 and path.read_text() == "my notes"


def workers_of(process):
    tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
    children = [int(pid) for task in tasks for pid in task.read_text().split()]
    return [pid for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"


@on_linux
def test_it_survives_ctrl_c_a_kill_and_a_dead_worker(cli, tmp_path):
    path = tmp_path / "rows.csv"
    command = [*LONG, "-o", path, "-j", 2]
    with started(*command) as process:
        wait_for(path, 10, process)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 130 and re.fullmatch(
            r"autotile: stopped after \d+ of 150 rows.*\n", process.stderr.read()
        )
    with started(*command) as process:
        wait_for(path, path.read_bytes().count(b"\n") + 5, process)
        process.send_signal(signal.SIGSTOP)
        assert "another sweep is writing" in cli(*command).err
        orphans = workers_of(process)
        process.kill()
    with started(*command) as process:
        wait_for(path, path.read_bytes().count(b"\n") + 5, process)
        os.kill(workers_of(process)[0], signal.SIGKILL)
        assert process.wait() == 0 and "Traceback" not in process.stderr.read()
    assert_whole(path)
    assert len(orphans) == 2 and not any(map(running, orphans))


class Deadly(str):
    def __reduce__(self):
        return os._exit, (1,)


def test_only_the_point_that_kills_its_worker_is_blamed(monkeypatch):
    monkeypatch.setattr(workers, "_SHIFT", 1)
    points = list(Grid(["softmax"], size_lists(["R=1..4"]), None, [None], ["auto"]).points())
    points[0] = points[0]._replace(goal=Deadly())
    rows = [row for _, row in workers.in_processes(iter(points), 1)]
    assert [row["status"] for row in rows] == ["error", *["optimal"] * 3] and "died" in rows[0]["cause"]


def test_on_a_dask_cluster_that_loses_a_worker(tmp_path):
    pytest.importorskip("distributed")
    path, contact = tmp_path / "rows.csv", tmp_path / "scheduler.json"
    with contextlib.ExitStack() as stack:

        def dask(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
            command += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", contact]
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        scheduler = dask("scheduler", "--port", "0")
        first, _ = (dask("worker", "--nthreads", "1", "--no-nanny") for _ in range(2))
        while not contact.exists() or not contact.read_text().endswith("}"):
            assert scheduler.poll() is None
            time.sleep(0.05)
        with started(*LONG, "-o", path, "--dask", json.loads(contact.read_text())["address"]) as process:
            wait_for(path, 30, process)
            first.kill()
            assert process.wait(120) == 0, process.stderr.read()
    assert_whole(path)


RELEASED = Path(__file__).with_name("released")
PINS = "--fix r=4 --order r,c --copies 2 --copies UB=1 --split none --hoist 0 --in-place off --no-reuse"


@pytest.mark.parametrize(
    ("name", "arguments", "solver"),
    [
        ("plain.csv", "", "auto"),
        ("plain.csv", "--solver scip", "scip"),
        ("plain.csv", "--solver auto", "auto"),
        ("pinned.jsonl", f"-t small.toml {PINS} --scratch UB=65536 --queues X,Y --goal traffic", "auto"),
    ],
)
def test_a_sweep_that_the_release_began_resumes(name, arguments, solver, cli, tmp_path, monkeypatch):
    """Each file has the first two rows that version 0.1.0 wrote, with its default solver, scip."""
    monkeypatch.chdir(RELEASED)
    path = Path(shutil.copy(name, tmp_path))
    result = cli("sweep", "softmax", "-D", "R=16,32,64", *arguments.split(), "-j", 1, "-o", path)
    assert "3 optimal; 2 were in" in result.err
    assert solver in path.read_text().removeprefix(Path(name).read_text()).replace('"', ",").split(",")


def test_rows_of_the_old_default_do_not_serve_another_solver(cli, tmp_path):
    path = shutil.copy(RELEASED / "plain.csv", tmp_path)
    assert "not from the same" in cli("sweep", "softmax", "-D", "R=16,32,64", "--solver", "greedy", "-o", path).err
