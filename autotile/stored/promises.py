"""The promises under which a stored plan is rebuilt: those that it was made with."""

from __future__ import annotations

from msgspec import structs

from autotile.ir.kernel import Kernel, Promises
from autotile.ir.plan import Plan
from autotile.ir.promises import all_finite, with_promises
from autotile.search.stagings import staged_as
from autotile.targets.schema import Target


def with_stored_promises(kernel: Kernel, target: Target, stored: Plan) -> Kernel:
    """A promise that the plan does not rely on is left out, since it could change the plan's bands."""
    with_promises(kernel, Promises.of(stored.distinct))  # refuses a name that the kernel lacks
    if stored.revision == 1:  # it records no `finite`, and its staged operands show what it assumed
        return structs.replace(kernel, promises=Promises.of(stored.distinct, all_finite(kernel)))
    recorded = structs.replace(kernel, promises=Promises.of(stored.distinct, stored.finite))
    listed = [name for band in stored.numbered_bands for name in band.statements]
    if set(kernel.promises.finite) <= set(stored.finite) or staged_as(listed, recorded, target):
        return recorded
    # An edited plan may leave it to the kernel to state what its staged operands need.
    return structs.replace(kernel, promises=recorded.promises | Promises(finite=kernel.promises.finite))
