"""AKG's real tiler beside autotile: time, modelled cycles, and whether AKG builds our tiles as they were meant."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

import autotile
from autotile.backends.akg.planner import tilings
from autotile.backends.akg.request import Request, Tiling
from autotile.ir.kernel import BLOCK
from autotile.targets.reader import load_target
from benchmarks.composites import aicore_files
from benchmarks.peers.akg_prices import Inexpressible, cycles
from benchmarks.peers.akg_process import Akg, AkgMissing, Lowered, running
from benchmarks.scores import read_rows

# mindspore-ascend declares much that AKG does not import, so it goes in without its dependencies.
PYTHON = "3.9"
REQUIREMENTS = ("numpy<1.24", "scipy", "decorator")
WITHOUT_DEPENDENCIES = "mindspore-ascend==1.8.1"

TARGET = "ascend910"  # AKG's default chip
_ROUNDS = 3
_MOST_TIME = 0.4  # autotile's median over AKG's

Kind = Literal["file", "matmul"]
Description = dict[str, Any]


class Trial(Struct, frozen=True):
    """What AKG did with autotile's attributes."""

    attributes: dict[str, Any]
    rejected: str  # AKG's reason; empty if it got through storage allocation
    as_meant: bool  # its log has the predicted loops, with the tiles that were meant for them
    cycles: int | None


class Record(Struct, frozen=True):
    name: str
    kind: Kind
    our_ms: float  # `autotile.tile`, warm
    our_cycles: int
    optimal: bool
    unlowered: str  # why AKG fails with its own tiles; empty if it does not
    akg_ms: float | None  # None where AKG did not search
    akg_cycles: int | None
    inexpressible: str
    dim: Trial | None  # of `--format akg`
    attributes: Trial | None  # of `--format akg-attrs`, for a stitched kernel
    over_stored: Trial | None = None  # of `--format akg` on that, where AKG may take a peeling that it has stored

    @property
    def trial(self) -> Trial | None:
        return self.attributes or self.dim


def compare(python: Path, files: Path, only: str = "") -> list[Record]:
    """Over the aicore descriptions under `files`, and the shapes in its auto-matmul.csv. Raises AkgMissing."""
    request = Request(load_target(TARGET))
    with running(python) as akg:
        return [
            _record(akg, request, name, kind, description)
            for name, kind, description in _kernels(files)
            if only in name
        ]


def _kernels(files: Path) -> Iterator[tuple[str, Kind, Description]]:
    for path, description in aicore_files(files):
        yield str(path.relative_to(files)), "file", description
    for table in files.glob("auto-matmul.csv"):
        for row in read_rows(table):
            keys = ("batch", "M", "N", "K", "out_dtype", "transpose_a", "transpose_b", "bias")
            yield " ".join(f"{key}={row[key]}" for key in keys), "matmul", matmul_description(row)


def matmul_description(row: Mapping[str, str]) -> Description:
    """A bare product in FRACTAL_NZ, with all that AKG's front end wants."""
    batch, m, n, k = (int(row[size]) for size in ("batch", "M", "N", "K"))
    flip_a, flip_b, result = row["transpose_a"] == "1", row["transpose_b"] == "1", row["out_dtype"] or "float16"

    def matrix(name: str, rows: int, columns: int, dtype: str) -> Description:
        shape = [*[batch] * (batch > 1), columns // BLOCK, rows // BLOCK, BLOCK, BLOCK]
        return {"tensor_name": name, "name": name, "shape": shape, "data_type": dtype, "format": "FRACTAL_NZ"}

    inputs = [
        matrix("input_0", *((k, m) if flip_a else (m, k)), "float16"),
        matrix("input_1", *((n, k) if flip_b else (k, n)), "float16"),
    ]
    output = matrix("output_0_0", m, n, result)
    if row["bias"] == "1":
        inputs.append(matrix("input_2", 0, 0, result) | {"shape": [n], "format": "DefaultFormat"})
    attributes = {"transpose_a": flip_a, "transpose_b": flip_b, "dst_type": result}
    attributes |= {"left_format": "FRACTAL_NZ", "right_format": "FRACTAL_NZ"}
    operands = [[tensor] for tensor in inputs]
    op = {
        "name": "BatchMatMul" if batch > 1 else "MatMul",
        "input_desc": operands,
        "output_desc": [output],
        "attr": [{"name": name, "value": value} for name, value in attributes.items()],
    }
    return {"op": "matmul", "process": "aicore", "input_desc": operands, "op_desc": [op], "output_desc": [output]}


def _record(akg: Akg, request: Request, name: str, kind: Kind, description: Description) -> Record:
    # The passes after tiling take seconds on a matmul, and change nothing that is compared.
    auto = akg.lower(description, {}, stored=True, tiles_only=kind == "matmul")
    plan = autotile.tile(description, TARGET)
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        autotile.tile(description, TARGET)
        times.append(1000 * (time.perf_counter() - start))
    price, cause = None, ""
    try:
        price = None if auto.error else cycles(description, auto, request)
    except Inexpressible as error:
        cause = str(error)

    def tried(peel: bool, stored: bool = False) -> Trial:
        (tiling,) = tilings(description, {}, request, peel=peel)
        lowered = akg.lower(description, tiling.attributes, stored)
        return Trial(tiling.attributes, lowered.cause(), as_meant(tiling, lowered), tiling.cycles)

    return Record(
        name,
        kind,
        statistics.median(times),
        plan.cycles,
        plan.status == "optimal",
        auto.cause(),
        sum(piece.milliseconds for piece in auto.pieces) if any(piece.searched for piece in auto.pieces) else None,
        price,
        cause,
        tried(peel=False) if kind == "file" else None,
        tried(peel=True) if "buffer_stitch" in description else None,
        tried(peel=False, stored=True) if "buffer_stitch" in description else None,
    )


def as_meant(tiling: Tiling, lowered: Lowered) -> bool:
    """Loops whose order is open have one tile, and all bands have one string, so neither order is compared."""
    strings = [value["dim"] for key, value in tiling.attributes.items() if key.startswith("sub_attr")]
    logged = [" ".join(str(field) for group in piece.groups for field in group) for piece in lowered.pieces]
    return (
        not lowered.error
        and logged == (strings or [tiling.attributes["dim"]] * len(logged))
        and sorted(map(sorted, tiling.bands)) == sorted(map(sorted, lowered.bands()))
    )


def _times(records: Sequence[Record]) -> tuple[int, float, float]:
    """How many kernels AKG searched, and the median time of each tiler on those."""
    pairs = [(record.our_ms, record.akg_ms) for record in records if record.akg_ms]
    ours, akgs = zip(*pairs, strict=True) if pairs else ((0.0,), (0.0,))
    return len(pairs), statistics.median(ours), statistics.median(akgs)


def _ratios(label: str, ratios: Mapping[str, float]) -> Iterator[str]:
    if ratios:
        low, high = min(ratios, key=ratios.__getitem__), max(ratios, key=ratios.__getitem__)
        yield f"  {label}, on {len(ratios)}: geometric mean {statistics.geometric_mean(ratios.values()):.2f}"
        yield f"    least {ratios[low]:.2f} ({low})"
        yield f"    most {ratios[high]:.2f} ({high})"


def lines(records: Sequence[Record]) -> Iterator[str]:
    for kind, title in (("file", "aicore files"), ("matmul", "matmul shapes")):
        if not (some := [record for record in records if record.kind == kind]):
            continue
        lowered = [record for record in some if not record.unlowered]
        count, ours, akgs = _times(some)
        yield f"AKG on {len(some)} {title}: it lowers {len(lowered)}, and searches for tiles on {count}"
        if count:
            yield f"  median on those: autotile {ours:.1f} ms, AKG's pass {akgs:.1f} ms, ratio {ours / akgs:.2f}"
        yield f"  optimal plans: {sum(record.optimal for record in some)} of {len(some)}"
        priced = [(record, record.akg_cycles) for record in some if record.akg_cycles]
        yield from _ratios("modelled cycles, AKG's tiles over our plan", {r.name: n / r.our_cycles for r, n in priced})
        given = {r.name: n / r.trial.cycles for r, n in priced if r.trial and r.trial.cycles}
        yield from _ratios("modelled cycles, AKG's tiles over those that we give AKG", given)
        yield from (
            f"  cannot express {record.name}: {record.inexpressible}" for record in some if record.inexpressible
        )
        yield from _acceptance(lowered)
        for cause, files in Counter(record.unlowered for record in some if record.unlowered).items():
            yield f"  AKG cannot lower {files}: {cause}"
        for record in some:
            if record.unlowered and record.trial and record.trial.as_meant:
                yield f"  AKG lowers {record.name} only with our tiles"


def _acceptance(records: Sequence[Record]) -> Iterator[str]:
    groups = {
        "--format akg, on files of one piece": [(r.name, r.dim) for r in records if r.dim and not r.attributes],
        "--format akg-attrs, on stitched files": [(r.name, r.attributes) for r in records if r.attributes],
        "--format akg alone, on stitched files": [(r.name, r.dim) for r in records if r.dim and r.attributes],
    }
    for label, trials in groups.items():
        if trials:
            accepted, meant = sum(not t.rejected for _, t in trials), sum(t.as_meant for _, t in trials)
            yield f"  {label}: AKG allocates {accepted} of {len(trials)}, and logs the tiles that we meant on {meant}"
        for name, trial in trials:
            if not trial.as_meant:
                yield f"    {name}: {trial.rejected or 'other loops or tiles'}"
    if stored := [record.over_stored for record in records if record.over_stored]:
        accepted = sum(not trial.rejected for trial in stored)
        yield f"  the same, on the other loops of AKG's stored peelings: it allocates {accepted} of {len(stored)}"


def misses(records: Sequence[Record]) -> Iterator[str]:
    """The targets that autotile does not meet."""
    for kind in ("file", "matmul"):
        _, ours, akgs = _times([record for record in records if record.kind == kind])
        if ours > _MOST_TIME * akgs:
            yield f"the median {kind} takes {ours / akgs:.2f} times AKG's tiling pass, not at most {_MOST_TIME}"
    for record in records:
        if not record.optimal:
            yield f"the plan of {record.name} is not proved optimal"
        if record.trial and not record.unlowered and not record.trial.as_meant:
            yield f"AKG does not build our tiles for {record.name}"


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.peers.akg", description=__doc__)
    add = parser.add_argument
    add("files", type=Path, metavar="FOLDER", help="with AKG's composite files, and perhaps auto-matmul.csv")
    add("--python", type=Path, required=True, help=f"Python {PYTHON}, with {WITHOUT_DEPENDENCIES}")
    add("--only", default="", metavar="TEXT", help="just the kernels with this in their name")
    add("--records", type=Path, metavar="FILE", help="write each kernel's figures here, as JSON")
    options = parser.parse_args()
    try:
        records = compare(options.python, options.files, only=options.only)
    except AkgMissing as error:
        parser.error(str(error))
    if not records:
        parser.error(f"no such aicore kernels lie under {options.files}")
    if options.records:
        options.records.write_bytes(msgspec.json.encode(records))
    missed = [f"missed: {miss}" for miss in misses(records)]
    print("\n".join([*lines(records), *missed]))
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
