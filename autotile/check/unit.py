"""Executes transfers and operations on whichever bytes stand for a band's buffers."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from autotile.check.arrays import OPERATORS, Array, Evaluation, Fault, strided
from autotile.check.blocks import StoredBlocks
from autotile.ir.affine import Affine
from autotile.ir.descriptors import Descriptor, Layout
from autotile.ir.expr import Expr, iterators
from autotile.ir.kernel import Kernel
from autotile.lower.instances import Coordinates, Instances, Place
from autotile.lower.tile_program import BandProgram, Compute, Storage, Transfer
from autotile.lower.transfers import Transfers, origin_of
from autotile.lower.workspace import in_slice, layout_in_ddr
from autotile.polyhedral.band import Member
from autotile.polyhedral.footprint import Span

JUNK = 0xFF  # NaN in every floating type, so that it spreads

Traffic = Counter[tuple[str, str]]  # bytes, by path


class Unit:
    def __init__(
        self, kernel: Kernel, band: BandProgram, ddr: Mapping[str, Any], instances: Instances, traffic: Traffic
    ) -> None:
        self.kernel, self.band, self.ddr, self.instances, self.traffic = kernel, band, ddr, instances, traffic
        self.arrays: dict[str, Array] = {}
        self.flat: dict[str, Any] = {}
        self.stored: set[object] = set()  # results that a part of their reduction has reached
        self.core, self.blocks = 0, StoredBlocks()
        self._transfers: dict[int, Transfers] = {}
        self._bits = 7  # not yet counted as a byte. It starts so that the total is rounded up

    def bind(self, name: str, flat: Any, place: Place) -> None:
        """From now on these elements are the buffer, and stand for this tile's part of its tensor."""
        storage = self.band.buffers[name]
        self.flat[name] = flat
        # A random index may lie beyond its tensor. It is clipped as in the reference, and so not to the padding.
        held = (slice(span.size if _held_whole(span) else None) for span in storage.box)
        self.arrays[name] = Array(_shaped(flat, storage)[(*held, ...)], origin_of(storage, place))

    def finish(self) -> None:
        """When all cores have run the band. One that stored less than a block has left junk in another's results."""
        for overrun in self.blocks.overruns():
            self.ddr[overrun.tensor][overrun.beyond.start : overrun.beyond.stop].view(np.uint8)[:] = JUNK
        self.stored, self.blocks = set(), StoredBlocks()

    def _read(self, value: Expr, points: Coordinates) -> Any:
        return Evaluation(self.arrays, points=points).value(value)

    def transfer(self, transfer: Transfer, place: Place, ahead: Any = None) -> None:
        """A prefetch fills the elements `ahead`, which are not yet the buffer."""
        storage = self.band.buffers[transfer.buffers[0]]
        tensor = self.kernel.tensors[transfer.workspace or transfer.far] if transfer.in_ddr else None
        if transfer.step not in self._transfers:
            layout = layout_in_ddr(self.kernel, transfer) if tensor else Layout(self.band.buffers[transfer.far].strides)
            self._transfers[transfer.step] = Transfers(transfer, storage, layout, self.instances, self._read)
        near = self.flat[storage.name] if ahead is None else ahead
        origin = self.arrays[storage.name].origin if ahead is None else origin_of(storage, place)
        far = self.ddr[tensor.name] if tensor else self.flat[transfer.far]
        far_origin = [0] * len(self.kernel.tensors[transfer.far].shape) if tensor else self.arrays[transfer.far].origin
        if transfer.pad is not None:
            near[:] = transfer.pad
        combines = False
        if transfer.combines and not transfer.workspace:
            result = (transfer.step, *(place[k].start for index in transfer.routes[0].far for k in iterators(index)))
            combines = not transfer.first_stores or result in self.stored
            self.stored.add(result)
        descriptors = list(self._transfers[transfer.step].descriptors(place, origin, far_origin))
        descriptors = in_slice(self.kernel, transfer, descriptors)
        moved = sum(descriptor.elements for descriptor in descriptors) * (2 if combines else 1)
        if tensor and transfer.outward and transfer.path.block > 1 and not combines:
            self.blocks.add(tensor, self.core, descriptors, transfer.path.block)
        for descriptor in descriptors:
            ends = _elements(near, descriptor, 0, storage.name), _elements(far, descriptor, 1, transfer.far)
            source, destination = ends if transfer.outward else ends[::-1]
            destination[...] = OPERATORS[transfer.combines or ""](destination, source) if combines else source
        counted = tensor or (self.band.buffers[transfer.far] if transfer.outward else storage)
        count, self._bits = divmod(moved * counted.dtype.bits + self._bits, 8)
        self.traffic[transfer.memories] += count

    def compute(self, compute: Compute, place: Place) -> None:
        action = compute.action
        axes = [k for k, row in enumerate(action.member.schedule) if row]
        points = None
        if compute.granules:
            rounded = zip(place, itertools.chain(compute.granules, itertools.repeat(1)), strict=False)
            place = [range(values.start, values.stop + -len(values) % granule) for values, granule in rounded]
            if not self.instances.fills(action.member, [values[:1] for values in place]):
                return
        elif not self.instances.fills(action.member, place):
            points = self.instances.listed(action.member, place)
        evaluation = Evaluation(self.arrays, place, axes, points)
        evaluation.assign(action.write, action.value, action.reduction, action.guard)

    def interleave(self, computes: Sequence[Compute], place: Place) -> None:
        """In the order of the source. Instances that differ only in loops that carry nothing run together."""
        members: dict[int, Member] = {c.action.member.index: c.action.member for c in computes}
        carrying = {m.statement.nest[k] for m in members.values() for k in m.carrying}
        first: dict[int, int] = {}
        groups = []
        for index, member in sorted(members.items()):
            points = self.instances.listed(member, place)
            count, nest = len(points[-1]), member.statement.nest
            times = np.full((count, 2 * len(nest) + 1), index)
            for k, loop in enumerate(nest):
                times[:, 2 * k] = first.setdefault(loop, index)
                times[:, 2 * k + 1] = member.iterators[k].evaluate(points) if loop in carrying else 0
            order = np.lexsort(times.T[::-1])
            starts = np.flatnonzero(np.diff(times[order], axis=0).any(axis=1)) + 1
            for chosen in np.split(order, starts) if count else ():
                own = {k: values[chosen] if np.ndim(values) else values for k, values in points.items()}
                groups.append((times[chosen[0]].tolist(), index, own))
        actions = {index: [c.action for c in computes if c.action.member.index == index] for index in members}
        for _, index, points in sorted(groups, key=lambda group: group[0]):
            for action in actions[index]:
                evaluation = Evaluation(self.arrays, points=points)
                evaluation.assign(action.write, action.value, action.reduction, action.guard)


def _held_whole(span: Span) -> bool:
    return not span.gathered and any(not isinstance(form, Affine) for form in span.forms)


def _shaped(flat: Any, storage: Storage) -> Any:
    order: Literal["F", "C"] = "F" if storage.transposed else "C"
    return flat[: math.prod(storage.shape)].reshape(storage.shape, order=order)


def _elements(flat: Any, descriptor: Descriptor, end: int, name: str) -> Any:
    """What a descriptor touches at its near (0) or far (1) end, in place."""
    start = descriptor.far if end else descriptor.near
    counts = [level.repeats for level in descriptor.levels] + [descriptor.burst]
    strides = [level[1 + end] for level in descriptor.levels] + [1]
    try:
        return strided(flat, start * flat.itemsize, counts, [stride * flat.itemsize for stride in strides])
    except (ValueError, TypeError):
        raise Fault(f"the transfer from element {start} on reaches outside the {len(flat)} of {name}") from None
