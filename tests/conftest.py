import gc
import io
import itertools
import os
import sys
import textwrap
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import Phase, settings

from autotile.cli import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("seeded")
# With SymPy, Numba and thousands of tests in memory, the default spends a thirtieth of the run on collections.
gc.set_threshold(50_000)


def pytest_collection_modifyitems(config, items):
    """Of a test marked `sampled`, a quarter of the cases run, unless AUTOTILE_ALL is set."""
    seen, kept, dropped = Counter(), [], []
    for item in items:
        test = item.nodeid.partition("[")[0]
        place, seen[test] = seen[test], seen[test] + 1
        # The phase moves, so that a grid of two targets does not keep only one.
        thinned = item.get_closest_marker("sampled") and (place + place // 4) % 4 and not os.environ.get("AUTOTILE_ALL")
        (dropped if thinned else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.fixture
def write(tmp_path):
    """Saves text to a new file and gives its path."""
    numbers = itertools.count()

    def save(text, name=None):
        path = tmp_path / (name or f"file{next(numbers)}")
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return str(path)

    return save


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def shared():
    """Real kernels and outside checkers, which are kept beside the repository."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data" / "akg").is_dir():
        pytest.skip("AKG's kernel files are not beside this checkout")
    return folder


@pytest.fixture(scope="module")
def target_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("targets") / "random.toml"

    def save(text):
        path.write_text(text)
        return path

    return save
