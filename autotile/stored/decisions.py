"""Reads the decisions of a stored plan, which its user may have edited.

A plan states them twice: in `mapping`, and in `bands`, which also have the addresses. Its checksums show which of the
two was edited, and that one counts. If both were, they must agree.
"""

from __future__ import annotations

from typing import NamedTuple

from msgspec import structs

from autotile.errors import InputError
from autotile.files import bare
from autotile.ir import plan as plans
from autotile.ir.kernel import Kernel, Promises
from autotile.ir.mapping import BandMapping, Mapping
from autotile.ir.promises import all_finite, with_promises
from autotile.model.model import Goal
from autotile.program.build import BuiltBand, build, mapping_at
from autotile.search.placing import place
from autotile.search.planner import Planning
from autotile.search.plans import best_plans
from autotile.stored.migration import forms, migrate
from autotile.targets.schema import Target


class Decisions(NamedTuple):
    kernel: Kernel  # under the promises that the plan was made with
    mapping: Mapping
    addresses: plans.Addresses  # of the bands whose addresses stand
    goal: Goal


def decisions(kernel: Kernel, target: Target, stored: plans.Plan) -> Decisions:
    kernel, mapping = _with_stored_promises(kernel, target, stored), stored.mapping
    goal: Goal = "traffic" if bare(stored.goal).lower() == "traffic" else "cycles"
    edited = {part for part, checksum in plans.checksums(stored).items() if stored.checksums.get(part) != checksum}
    made_for = (stored.sizes, stored.target, stored.revision) == (kernel.sizes, target.name, plans.REVISION)
    if mapping and not edited and made_for:
        return Decisions(kernel, mapping, plans.addresses_of(stored.bands_as_run), goal)
    if not mapping or ("mapping" not in edited and stored.bands):
        return Decisions(kernel, *migrate(kernel, target, stored), goal)
    built = build(kernel, target, mapping)
    for index, (band, given) in enumerate(zip(built.bands, mapping.bands, strict=True)):
        _check_effective(band, given, f"mapping.bands[{index}]")
    if "bands" not in edited or not stored.bands:
        return Decisions(kernel, mapping, {}, goal)
    shown, addresses = migrate(kernel, target, stored)
    if _choices(place(built), mapping) != _choices(place(build(kernel, target, shown), goal, addresses), mapping):
        raise InputError(
            "`mapping` and `bands` were both edited, and they disagree; "
            "delete `mapping` to keep the bands, or set `bands` to [] to keep the mapping"
        )
    return Decisions(kernel, shown, addresses, goal)


def _check_effective(band: BuiltBand, given: BandMapping, field: str) -> None:
    """Refuse a decision that the build has passed over."""
    taken = mapping_at(band.program, band.point, [buffer.copies for buffer in band.program.buffers])
    asked = structs.asdict(given.layout) | {"scratch": given.scratch, "queues": given.queues}
    found = structs.asdict(taken.layout) | {"scratch": taken.scratch, "queues": taken.queues}
    for name, value in asked.items():
        if set(value) != set(found[name]) if name in ("bypass", "transposed") else value != found[name]:
            raise InputError(f"its `{name}` does not suit these statements", field)
    for index, pair in enumerate(zip(band.beside, given.beside, strict=False)):
        _check_effective(*pair, f"{field}.beside[{index}]")


def _choices(planning: Planning, mapping: Mapping) -> list[object]:
    """Return the decisions in the bands that a mapping makes too. It leaves addresses and most of `split` open."""
    dealt = {name for band in mapping.bands for name in band.parts}
    capped = any(band.cores for band in mapping.bands)
    return [
        (
            (band.statements, band.outer, band.order, band.tiles, band.dense, band.merged, band.single, band.stages),
            ({name: count for name, count in band.split.items() if name in dealt}, capped and band.cores),
            [structs.replace(buffer, offset=0) for buffer in band.on_chip],
        )
        for band in best_plans(planning, 1)[0].bands_as_run
    ]


def _with_stored_promises(kernel: Kernel, target: Target, stored: plans.Plan) -> Kernel:
    """A promise that the plan does not rely on is left out, since it could change the plan's bands."""
    with_promises(kernel, Promises.of(stored.distinct))  # refuses a name that the kernel lacks
    if stored.revision == 1:  # it records no `finite`, and its staged operands show what it assumed
        return structs.replace(kernel, promises=Promises.of(stored.distinct, all_finite(kernel)))
    recorded = structs.replace(kernel, promises=Promises.of(stored.distinct, stored.finite))
    bands = stored.numbered_bands or (stored.mapping.bands if stored.mapping else ())
    listed = {name for band in bands for name in band.statements}
    if set(kernel.promises.finite) <= set(stored.finite) or any(f.names == listed for f in forms(recorded, target)):
        return recorded
    # An edited plan may leave it to the kernel to state what its staged operands need.
    return structs.replace(kernel, promises=recorded.promises | Promises(finite=kernel.promises.finite))
