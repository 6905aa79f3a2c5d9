"""AKG in a process of its own: give it a description and attributes, and get back what its logs say."""

from __future__ import annotations

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import islpy as isl
import msgspec
from msgspec import Struct

from autotile.backends.akg.schedule import outer_bands
from autotile.errors import Error

_WHERE = "import importlib.util as u; print(u.find_spec('mindspore').submodule_search_locations[0])"


class AkgMissing(Error):
    """The Python that was given cannot run AKG."""


class Piece(Struct, frozen=True):
    groups: list[tuple[int, str, int, int]]  # band, label, outer tile and inner tile
    schedule: str  # isl's tree, just before it is tiled
    milliseconds: float  # of the tiling pass
    searched: bool  # False where AKG was given the tiles

    def bands(self) -> list[list[tuple[int, int]]]:
        """Each loop's extent and outer tile. A band with no groups of its own takes band 0's."""
        root = isl.Schedule.read_from_str(isl.Context(), self.schedule).get_root()
        bands = []
        for index, extents in enumerate(map(_extents, outer_bands(root))):
            source = index if any(band == index for band, *_ in self.groups) else 0
            tiles = [outer for band, _, outer, _ in self.groups if band == source]
            bands.append([(n, min(n, tiles[k]) if k < len(tiles) else n) for k, n in enumerate(extents)])
        return bands


class Lowered(Struct, frozen=True):
    error: str  # empty if AKG got through
    pieces: list[Piece]
    cores: int | None
    peeling: str  # from AKG's store of tuned kernels

    def bands(self) -> list[list[tuple[int, int]]]:
        return [band for piece in self.pieces for band in piece.bands()]

    def cause(self) -> str:
        return re.sub(r"^(\s*what\(\):|TVMError:|\s*Check failed:( false:)?)+\s*", "", self.error).strip()


def _extents(band: isl.ScheduleNode) -> list[int]:
    reached = band.band_get_partial_schedule_union_map().intersect_domain(band.get_domain()).range()
    points = isl.Set.from_union_set(reached)
    return [points.dim_max_val(k).to_python() + 1 for k in range(band.band_n_member())]


class Akg:
    def __init__(self, jobs: IO[str], answers: IO[str], messages: IO[str]) -> None:
        self._jobs, self._answers, self._messages = jobs, answers, messages

    def lower(
        self,
        description: Mapping[str, Any],
        attributes: Mapping[str, Any],
        stored: bool = False,
        tiles_only: bool = False,
    ) -> Lowered:
        """Through storage allocation, unless `tiles_only`. `stored` lets a stitched kernel take tuned attributes."""
        job = {"description": description, "attributes": attributes, "stored": stored, "tiles_only": tiles_only}
        try:
            print(json.dumps(job), file=self._jobs, flush=True)
            answer = self._answers.readline()
        except BrokenPipeError:
            answer = ""
        if not answer:
            self._messages.seek(0)
            raise AkgMissing(f"AKG stopped: {self._messages.read().strip().rpartition(os.linesep)[2]}")
        return msgspec.json.decode(answer, type=Lowered)


@contextmanager
def running(python: Path) -> Iterator[Akg]:
    try:
        home = Path(subprocess.run([python, "-c", _WHERE], capture_output=True, text=True, check=True).stdout.strip())
    except (OSError, subprocess.CalledProcessError):
        raise AkgMissing(f"{python} is not a Python that has mindspore-ascend") from None
    settings = {"PYTHONPATH": str(home / "_akg"), "LD_LIBRARY_PATH": str(home / "lib"), "MS_DEV_DUMP_IR": "on"}
    # As the body of -c, the worker does not have this folder, with its own akg.py, on its path.
    command = [str(python.absolute()), "-c", Path(__file__).with_name("akg_worker.py").read_text()]
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w+", errors="replace") as messages,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=messages,
            text=True,
            cwd=folder,
            env=os.environ | settings,
        ) as worker,
    ):
        assert worker.stdin and worker.stdout
        yield Akg(worker.stdin, worker.stdout, messages)
