"""Installs each peer in a virtual environment of its own, since their Pythons and their islpy differ from ours."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers import akg
from benchmarks.peers.worker import PeerError, last_line


class Peer(NamedTuple):
    name: str
    release: str  # as `package==version`
    minors: range  # of Python 3
    only_needs: tuple[str, ...] = ()  # installed in place of the dependencies that it declares
    program: str | None = None  # that it calls


ACCELFORGE = Peer("AccelForge", "accelforge==1.0.467", range(12, 20), program="dot")
ZIGZAG = Peer("ZigZag", "zigzag-dse==3.10.0", range(11, 20))
AKG = Peer("AKG", akg.WITHOUT_DEPENDENCIES, range(9, 10), akg.REQUIREMENTS)


def installed(peer: Peer, folder: Path, base: str | None = None) -> Path:
    """The Python that has the peer. If there is none in `folder` yet, one is made from `base` or any that suits."""
    if peer.program and not shutil.which(peer.program):
        raise PeerError(f"it needs the program `{peer.program}`, which is not on PATH")
    home = folder.absolute() / peer.name.lower()
    python = home / "bin" / "python"
    package, version = peer.release.split("==")
    if _printed(python, f"import importlib.metadata as m; print(m.version({package!r}))") == version:
        return python
    interpreter = _suitable(peer, base)
    print(f"installing {peer.name} {version} in {home}", file=sys.stderr)
    _run(interpreter, "-m", "venv", home)
    pip = (python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check")
    if peer.only_needs:
        _run(*pip, *peer.only_needs)
    # Last, so that finding the peer means that all went well.
    _run(*pip, *["--no-deps"] * bool(peer.only_needs), peer.release)
    return python


def _suitable(peer: Peer, base: str | None) -> str:
    for python in [base] if base else _pythons(peer.minors):
        if _printed(python, "import sys; print(sys.version_info[:2])") in {str((3, minor)) for minor in peer.minors}:
            return python
    wanted = f"Python 3.{peer.minors[0]}{' or later' * (len(peer.minors) > 1)}"
    if base:
        raise PeerError(f"it needs {wanted}, which {base} is not")
    raise PeerError(f"it needs {wanted}; none is on PATH or in pyenv, so pass --{peer.name.lower()}-python")


def _pythons(minors: range) -> Iterator[str]:
    """Oldest first, since wheels come late for a new Python. A pyenv shim on PATH may not run."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for minor in minors:
        yield f"python3.{minor}"
        yield from map(str, sorted(pyenv.glob(f"versions/3.{minor}.*/bin/python")))
    yield sys.executable


def _printed(python: str | Path, code: str) -> str | None:
    try:
        return _run(python, "-c", code)
    except PeerError:
        return None


def _run(python: str | Path, *arguments: str | Path) -> str:
    """Isolated, or pip would take whatever is on PYTHONPATH as installed."""
    try:
        result = subprocess.run([python, "-I", *arguments], capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise PeerError(f"{python}: {error.strerror}") from None
    if result.returncode:
        raise PeerError(f"{arguments[1]} failed: {last_line(result.stderr)}")
    return result.stdout.strip()
