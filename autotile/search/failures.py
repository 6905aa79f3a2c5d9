"""The ways in which a search fails, and which failure to report when several attempts have failed.

Most failures are never shown, so they carry only data. `report/diagnosis.py` works out the explanation.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from autotile.errors import Error, Infeasible

if TYPE_CHECKING:
    from autotile.model.model import Model
    from autotile.search.parts import Parts


class BadTiles(Infeasible):
    """The tiles overflow, or break a dependence. Others may do."""

    parts: Parts | None = None  # the grouping of statements that was being searched


class NothingFits(BadTiles):
    """No tiles of this model fit. `index` is its band's number, if the kernel has other bands."""

    def __init__(self, model: Model, index: int | None) -> None:
        super().__init__("nothing fits")
        self.model, self.index = model, index


class NothingToMix(Infeasible):
    """`--mixed on` found no product on the cube with vector work beside it."""


def among_stagings(failures: Sequence[Error]) -> Error:
    """Return the first failure that is not just `NothingToMix`, since it says more."""
    return next((failure for failure in failures if not isinstance(failure, NothingToMix)), failures[0])


def among_groupings(failures: Sequence[tuple[Parts, Error]]) -> Error:
    """Return the failure of the plain bands, unless a pin names a third level, which only mixed bands may have."""
    parts = failures[0][0]
    deep = any(pin.level == parts.target.vector.memory or len(pin.sizes) > 2 for pin in parts.pins.fix)
    return next((failure for grouping, failure in failures if grouping.fusion.mixes == deep), failures[0][1])
