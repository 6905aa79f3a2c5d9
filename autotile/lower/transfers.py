"""The descriptors of a transfer on one tile. Loads move a bounding box, and stores only what was written."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from autotile.ir.affine import Affine
from autotile.ir.descriptors import Descriptor, Layout, runs, within_limits, within_pitch
from autotile.ir.expr import Expr, iterators
from autotile.lower.instances import Coordinates, Instances, Place, span_of
from autotile.lower.tile_program import Storage, Transfer
from autotile.program.program import Route

Reader = Callable[[Expr, Coordinates], Any]  # evaluates an index or a guard that lies in buffers


def origin_of(storage: Storage, place: Place) -> tuple[int, ...]:
    """The element of the tensor that comes first in the buffer while it stands for this tile."""
    return tuple(
        slot.evaluate([values.start for values in place]) if slot else span_of(span, place).start
        for span, slot in zip(storage.box, storage.slots, strict=True)
    )


class Transfers:
    """`origin` and `far_origin` are those of the buffers at the two ends; a tensor's is all zeros."""

    def __init__(self, transfer: Transfer, near: Storage, far: Layout, instances: Instances, read: Reader) -> None:
        self.transfer, self.near, self.far, self.instances, self.read = transfer, near, far, instances, read

    def descriptors(self, place: Place, origin: Sequence[int], far_origin: Sequence[int]) -> Iterator[Descriptor]:
        path = self.transfer.path
        burst = path.max_row_bytes and max(path.max_row_bytes * 8 // self.near.dtype.bits, 1)
        if self.transfer.box is None:
            found = self._routes(place, origin, far_origin)
        elif self.transfer.box and self.transfer.outward and self.transfer.in_ddr and not self._writes_whole_box(place):
            found = self._lines(place, origin)
        else:
            found = self._box(place, origin)
        if path.max_pitch and self.transfer.in_ddr and self.far.rows is None:  # blocks are copied as they lie
            found = (part for descriptor in found for part in within_pitch(descriptor, path.max_pitch))
        return (part for descriptor in found for part in within_limits(descriptor, burst, path.max_rows))

    def _near(self, index: Sequence[Any], origin: Sequence[int]) -> Any:
        return sum((i - o) * stride for i, o, stride in zip(index, origin, self.transfer.strides, strict=True))

    def _box(self, place: Place, origin: Sequence[int]) -> Iterator[Descriptor]:
        """A gathered dimension takes one transfer for each index."""
        box = self.transfer.box or ()
        choices: list[list[tuple[int, int, int]]] = []  # by dimension: where in the buffer and the tensor, how many
        for dim, (span, slot) in enumerate(zip(box, self.near.slots, strict=True)):
            if slot:
                points = self.instances.every(place, (span if span.leader is None else box[span.leader]).loops)
                count = max((np.size(values) for values in points.values()), default=1)
                indices = np.clip(self.read(self.transfer.routes[0].far[dim], points), 0, span.size - 1)
                pairs = zip(
                    *(np.broadcast_to(v, count).tolist() for v in (slot.evaluate(points), indices)), strict=True
                )
                choices.append([(own, index, 1) for own, index in pairs])
            else:
                values = span_of(span, place)
                choices.append([(values.start, values.start, len(values))] if values else [])
        units = np.eye(len(box), dtype=int).tolist()
        leaders = [dim if span.leader is None else span.leader for dim, span in enumerate(box)]
        for picks in itertools.product(*(range(len(own) if leaders[d] == d else 1) for d, own in enumerate(choices))):
            parts = [own[picks[leader]] for own, leader in zip(choices, leaders, strict=True)]
            axes = [
                (part[2], stride, unit) for part, stride, unit in zip(parts, self.transfer.strides, units, strict=True)
            ]
            yield from self.far.strided(
                self._near([part[0] for part in parts], origin), [part[1] for part in parts], axes
            )

    def _writes_whole_box(self, place: Place) -> bool:
        """Whether a store that data decides leaves no gap in its other dimensions. Others may be writing there."""
        (route, *others) = self.transfer.routes
        if others or not self.instances.fills(route.member, place):
            return False
        forms = [index for index in route.near if isinstance(index, Affine)]
        steps = [(k, dict(form.terms).get(k, 0)) for form in forms for k in form.iterators if len(place[k]) > 1]
        dense = all(form.linear and sum(len(place[k]) > 1 for k in form.iterators) < 2 for form in forms)
        return dense and all(abs(step) == 1 for _, step in steps) and len(dict(steps)) == len(steps)

    def _lines(self, place: Place, origin: Sequence[int]) -> Iterator[Descriptor]:
        """For each instance, all of the dimensions that data decides, and its own place in the others."""
        box, found = [span_of(span, place) for span in self.transfer.box or ()], []
        for route in self.transfer.routes:
            points = self.instances.listed(route.member, place)
            count = self.instances.count(points)
            written = np.zeros([len(values) for values in box], bool)
            known = (
                np.broadcast_to(index.evaluate(points), count) - values.start
                if isinstance(index, Affine)
                else slice(None)
                for index, values in zip(route.near, box, strict=True)
            )
            written[tuple(known)] = count > 0
            found.append(written)
        index = [offsets + values.start for offsets, values in zip(np.nonzero(np.any(found, axis=0)), box, strict=True)]
        near = self._near(index, origin)
        order = np.argsort(near)
        yield from runs(near[order], self.far.address(index)[order])

    def _routes(self, place: Place, origin: Sequence[int], far_origin: Sequence[int]) -> Iterator[Descriptor]:
        routes = self.transfer.routes
        alike = all(route.near == routes[0].near for route in routes)
        route = next((route for route in routes if self._is_regular(route, place)), None) if alike else None
        if route is None:
            addresses = np.concatenate([self._listed(own, place, origin, far_origin) for own in routes], axis=1)
            # Each element once. Indices from data may repeat, and their places ascend with time: the last wins.
            _, first = np.unique(addresses[0], return_index=True)
            yield from runs(*addresses[:, first])
            return
        near, far = ([index for index in own if isinstance(index, Affine)] for own in (route.near, route.far))
        corner = [values.start for values in place]
        axes = []
        for k in sorted({k for index in near for k in index.iterators}):
            steps = [[dict(index.terms).get(k, 0) for index in own] for own in (near, far)]
            axes.append((len(place[k]), self._near(steps[0], [0] * len(near)), steps[1]))
        index = [form.evaluate(corner) - o for form, o in zip(far, far_origin, strict=True)]
        yield from self.far.strided(self._near([form.evaluate(corner) for form in near], origin), index, axes)

    def _is_regular(self, route: Route, place: Place) -> bool:
        """Whether the elements form a lattice, with one stride level for each loop."""
        forms = [index for index in (*route.near, *route.far) if isinstance(index, Affine) and index.linear]
        if (
            len(forms) < len(route.near) + len(route.far)
            or route.guard
            or not self.instances.fills(route.member, place)
        ):
            return False
        moving = [[k for k in iterators(index) if len(place[k]) > 1] for index in route.far]
        if (
            self.far.rows
            and moving[-1]
            and (forms[-1].plain is None or any(set(moving[-1]) & set(m) for m in moving[:-1]))
        ):
            return False
        return all(len(loops) < 2 for loops in moving)

    def _listed(self, route: Route, place: Place, origin: Sequence[int], far_origin: Sequence[int]) -> Any:
        points = self.instances.listed(route.member, place)
        count = self.instances.count(points)
        keep = np.broadcast_to(True if route.guard is None else self.read(route.guard, points), count)

        def wide(index: Expr) -> Any:
            """An address would wrap in the index's own type."""
            return np.asarray(self.read(index, points), np.int64)

        near = self._near(list(map(wide, route.near)), origin)
        far = [wide(index) - o for index, o in zip(route.far, far_origin, strict=True)]
        for dim, index in enumerate(route.far):
            if not isinstance(index, Affine):  # read from data, so it may be anything
                far[dim] = np.clip(far[dim], 0, self.near.box[dim].size - 1)
        return np.stack(
            [np.broadcast_to(near, count)[keep], np.broadcast_to(self.far.address(far), count)[keep]]
        ).astype(np.int64)
