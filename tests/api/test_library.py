"""autotile as a guest in another program."""

import gc
import multiprocessing
import os
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import autotile
from autotile.recent import Recent
from autotile.search import candidates
from autotile.search import ilp as scip
from autotile.search import solvers as search

JOBS = [("matmul_cast", "ascend910", {"M": 300}), ("softmax", None, {"R": 77}), ("stencil", "scratchpad", {})]


def planned(job):
    kernel, target, sizes = job
    return autotile.tile(kernel, target, sizes=sizes).to_json()


@pytest.fixture
def through_scip(monkeypatch):
    """Branch and bound settles most kernels alone."""
    solves, original = [], scip._Search.__init__
    monkeypatch.setattr(search, "BOX_BUDGET", 0)
    monkeypatch.setattr(search, "NODE_BUDGET", 20)
    monkeypatch.setattr(scip._Search, "__init__", lambda *arguments: solves.append(original(*arguments)))
    return solves


def test_threads_get_the_same_plans_and_nothing_is_printed_or_changed(through_scip, capfd):
    expected = list(map(planned, JOBS))
    before = signal.getsignal(signal.SIGINT), list(warnings.filters), sys.getrecursionlimit(), dict(os.environ)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(planned, JOBS * 4)) == expected * 4
    assert before == (signal.getsignal(signal.SIGINT), warnings.filters, sys.getrecursionlimit(), dict(os.environ))
    assert through_scip and capfd.readouterr() == ("", "")


def test_scheduling_leaves_the_collector_on():
    seen = []
    autotile.schedule(autotile.unroll("matmul"), effort=2, progress=lambda _: seen.append(gc.isenabled()))
    assert seen and all(seen)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_plans_as_its_parent(through_scip):
    expected = list(map(planned, JOBS))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(planned, JOBS).get(120) == expected


def test_calls_leave_no_objects_behind(through_scip, monkeypatch):
    monkeypatch.setattr(candidates, "_MADE", Recent(500, candidates._MADE.weight))

    def count_after(rows):
        for row in rows:
            autotile.tile("softmax", sizes={"R": row})
        gc.collect()
        return len(gc.get_objects())

    first = count_after(range(100, 160))  # by now the bounded caches are full
    assert count_after(range(200, 260)) - first < 30


@pytest.mark.parametrize("callback", [(scip._Watch, "eventexec"), (scip._Search, "consenfolp")])
def test_ctrl_c_inside_scip_stops_it_at_once_and_quietly(callback, through_scip, monkeypatch, capfd):
    calls, original = [], getattr(*callback)

    def interrupted(*arguments):
        calls.append(1)
        signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    monkeypatch.setattr(*callback, interrupted)
    with pytest.raises(KeyboardInterrupt):
        autotile.tile("matmul")
    assert len(calls) <= 2 and capfd.readouterr() == ("", "")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
