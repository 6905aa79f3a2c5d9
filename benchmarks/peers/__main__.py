"""Installs AccelForge, ZigZag and AKG, and runs them beside autotile. Exits with 1 if autotile misses a target."""

from __future__ import annotations

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.peers import akg, brute_force, gemms, ours
from benchmarks.peers.akg_process import AkgMissing
from benchmarks.peers.environments import ACCELFORGE, AKG, ZIGZAG, Peer, installed
from benchmarks.peers.plot import draw
from benchmarks.peers.problems import shapes
from benchmarks.peers.worker import Mapper, PeerError, remote, timed


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("--envs", type=Path, default=Path(".peers"), metavar="FOLDER", help="for the environments (%(default)s)")
    add("--plot", type=Path, metavar="FILE", help="the picture (peers.png in that folder)")
    add("--akg", type=Path, metavar="FOLDER", help="run AKG's tiler too, on the aicore composite files under this")
    add("--odd", type=int, default=6, metavar="N", help="seeded shapes beside the three fixed ones (%(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="of those shapes (%(default)s)")
    add("--rounds", type=int, default=3, metavar="N", help="runs of which the quickest counts (%(default)s)")
    add("--lpf-limit", type=int, default=6, metavar="N", help="ZigZag's limit on loops (%(default)s, its default)")
    for peer in (ACCELFORGE, ZIGZAG, AKG):
        add(f"--{peer.name.lower()}-python", metavar="PYTHON", help=f"to make {peer.name}'s environment from")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.akg and not options.akg.is_dir():
        parser.error(f"{options.akg} is not a folder")
    return options


def _python(peer: Peer, options: argparse.Namespace) -> Path | None:
    try:
        return installed(peer, options.envs, getattr(options, f"{peer.name.lower()}_python"))
    except PeerError as error:
        print(f"{peer.name} is left out: {error}")
        return None


def _gemms(options: argparse.Namespace) -> gemms.Results:
    problems = shapes(options.seed, options.odd)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        mappers: dict[str, Mapper] = {
            gemms.OURS: partial(timed, partial(ours.search, folder)),
            gemms.BRUTE_FORCE: partial(timed, brute_force.search),
        }
        for peer, arguments in ((ACCELFORGE, []), (ZIGZAG, [str(options.lpf_limit)])):
            if python := _python(peer, options):
                module = f"benchmarks.peers.{peer.name.lower()}_worker"
                mappers[peer.name] = stack.enter_context(remote(python, module, *arguments))
        results, failures = gemms.run(mappers, [*problems, *(p.on_cube() for p in problems)], options.rounds)
    print("\n".join([*gemms.lines(results), *failures]), flush=True)
    return results


def _akg(options: argparse.Namespace) -> list[akg.Record]:
    if not options.akg or not (python := _python(AKG, options)):
        return []
    try:
        records = akg.compare(python, options.akg)
    except AkgMissing as error:
        print(f"{AKG.name} is left out: {error}")
        return []
    print("\n".join(akg.lines(records)) or f"{AKG.name} is left out: no aicore kernels lie under {options.akg}")
    return records


def main() -> int:
    options = _options()
    results, records = _gemms(options), _akg(options)
    misses = [*gemms.misses(results), *akg.misses(records)]
    print("\n".join(f"missed: {miss}" for miss in misses) or "autotile meets its targets against the mappers above")

    path = options.plot or options.envs / "peers.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    draw(path, results, records)
    print(f"the plot is in {path}")
    return 1 if misses else 0


if __name__ == "__main__":
    raise SystemExit(main())
