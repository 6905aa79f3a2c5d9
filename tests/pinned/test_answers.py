"""Plans stay as they were pinned, unless a change means to move them."""

import pytest

from autotile.frontends.source import shipped_kernels
from tests.pinned.answers import TARGETS, akg_files, answer, pinned


@pytest.mark.parametrize("target", TARGETS)
def test_shipped_kernels(target):
    found = {f"{name} {target}": answer(name, target) for name in shipped_kernels()}
    assert found == {key: value for key, value in pinned("shipped").items() if key.endswith(target)}


@pytest.mark.sampled
@pytest.mark.parametrize("target", TARGETS)
def test_akg_files(shared, target):
    found = {f"{name} {target}": answer(path, target) for name, path in akg_files(shared / "data" / "akg").items()}
    assert found == {key: value for key, value in pinned("akg").items() if key.endswith(target)}
