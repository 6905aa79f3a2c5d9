"""The rewrites that undo the way in which a kernel happens to be written, and which sets of them are tried."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple

from autotile.ir.kernel import Kernel
from autotile.rewrite.copies import with_scans_in_place, with_sums_in_place
from autotile.rewrite.extrema import with_extrema_as_reductions
from autotile.rewrite.first_steps import with_first_steps_apart, with_first_steps_within
from autotile.rewrite.interchange import with_dense_products, with_ordered_loops_outside, with_recurrences_apart
from autotile.rewrite.loop_merging import with_merged_loops
from autotile.rewrite.loop_splitting import with_split_loops
from autotile.rewrite.non_finite import with_non_finite_apart
from autotile.rewrite.privatisation import with_private_scratch
from autotile.rewrite.scaled_sums import with_group_sums, with_groups_first, with_scaled_terms
from autotile.rewrite.scans import with_blocked_scans
from autotile.rewrite.skewing import with_gathered_sums, with_offsets_in_bounds
from autotile.rewrite.states import with_states_by_step
from autotile.rewrite.sums import with_products_apart, with_running_maxima, with_unordered_reductions
from autotile.rewrite.triangles import with_masks_as_selects, with_whole_results
from autotile.rewrite.unit_loops import with_vectors_as_rows, without_unit_loops
from autotile.rewrite.views import with_views

VIEWS, MERGE = "read_flat_subscripts", "merge_loops"
# Over ranges these take the place of `blocked_scans`, one at a time.
SCAN_BLOCKS = {"scans_by_32": (32,), "scans_by_128": (128,), "scans_by_128_by_64": (128, 64)}


class Respelling(NamedTuple):
    rewrite: Callable[[Kernel], Kernel]
    may_lose: bool = False  # so the others are tried without it too
    for_cube: bool = False  # it gains nothing on a target that has none
    reshapes: bool = False  # it only changes coordinates, and the plan's tensors have its shapes. These come first
    renames: bool = False  # the plan then lacks some of the source's loops
    alone: bool = False  # it is also tried with no other, since those that reshape would hide its pattern
    by_extents: bool = False  # what it makes depends on the extents, so it does not serve a range of sizes


RESPELLINGS = {
    "split_loops": Respelling(with_split_loops, may_lose=True, reshapes=True, renames=True),
    VIEWS: Respelling(with_views, reshapes=True),
    MERGE: Respelling(with_merged_loops, may_lose=True, reshapes=True, renames=True, by_extents=True),
    "vectors_as_rows": Respelling(with_vectors_as_rows, may_lose=True, for_cube=True, reshapes=True),
    "drop_unit_loops": Respelling(without_unit_loops, may_lose=True),
    "privatise_scratch": Respelling(with_private_scratch),
    "extrema_as_reductions": Respelling(with_extrema_as_reductions),
    "blocked_scans": Respelling(with_blocked_scans, may_lose=True, renames=True, by_extents=True),
    **{name: Respelling(partial(with_blocked_scans, blocks=n), renames=True) for name, n in SCAN_BLOCKS.items()},
    "sums_in_place": Respelling(with_sums_in_place),
    "scans_in_place": Respelling(with_scans_in_place),
    "first_steps_within": Respelling(with_first_steps_within, may_lose=True),
    "first_steps_apart": Respelling(with_first_steps_apart, may_lose=True),
    "offsets_in_bounds": Respelling(with_offsets_in_bounds, may_lose=True, for_cube=True),
    "scaled_terms": Respelling(with_scaled_terms, may_lose=True, for_cube=True, renames=True, alone=True),
    "group_sums": Respelling(with_group_sums, may_lose=True, for_cube=True),
    "groups_first": Respelling(with_groups_first, for_cube=True),
    "part_products": Respelling(with_products_apart),
    "dense_products": Respelling(with_dense_products, may_lose=True),
    "gathered_sums": Respelling(with_gathered_sums, may_lose=True),
    "recurrences_apart": Respelling(with_recurrences_apart, may_lose=True),
    "interchange_loops": Respelling(with_ordered_loops_outside),
    "states_by_step": Respelling(with_states_by_step, may_lose=True, for_cube=True),
    "masks_as_selects": Respelling(with_masks_as_selects),
    "running_maxima": Respelling(with_running_maxima, may_lose=True),
    "unordered_reductions": Respelling(with_unordered_reductions, may_lose=True),
    "whole_results": Respelling(with_whole_results, for_cube=True),
    "non_finite_apart": Respelling(with_non_finite_apart, may_lose=True, for_cube=True),
}
_OPPOSITES = {
    "vectors_as_rows": "drop_unit_loops",
    "first_steps_within": "first_steps_apart",
    "scaled_terms": "group_sums",
}


class Respelled(NamedTuple):
    source: Kernel  # after the rewrites that reshape, so that it has the shapes of the planned parameters
    kernel: Kernel
    rewrites: tuple[str, ...]  # those that changed it


def respelled(source: Kernel, rewrites: Collection[str]) -> Respelled:
    kernel, done = source, list[str]()
    for name, respelling in RESPELLINGS.items():
        undoes = any(_OPPOSITES.get(earlier) == name for earlier in done)
        if name in rewrites and not undoes and (changed := respelling.rewrite(kernel)) is not kernel:
            source, kernel, done = changed if respelling.reshapes else source, changed, [*done, name]
    return Respelled(source, kernel, tuple(done))


def spellings(kernel: Kernel, cube: bool, without: Collection[str] = ()) -> Iterator[tuple[str, ...]]:
    """Yield the rewrites of each spelling to try: none; then all that apply, with some of those that may lose."""
    yield ()
    able = (n for n, r in RESPELLINGS.items() if (cube or not r.for_cube) and not (r.by_extents and kernel.any_size))
    useful = [name for name in able if name not in without and name not in SCAN_BLOCKS]
    found = respelled(kernel, useful).rewrites
    each = [{name} for name in found if RESPELLINGS[name].may_lose]
    doubtful = set[str]().union(*each)
    left_out = [doubtful, *(doubtful - one for one in each), *each, set()]
    yield from filter(None, dict.fromkeys(tuple(name for name in found if name not in out) for out in left_out))
    alone = (name for name in useful if RESPELLINGS[name].alone)
    yield from filter(None, (respelled(kernel, [name]).rewrites for name in alone))
