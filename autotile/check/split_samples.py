"""Lets a band that splits a reduction be sampled alone, without the band that clears or joins its results."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autotile.check.arrays import Array
from autotile.check.instructions import joined_by, stored_tensor, stores
from autotile.check.reference import Reference
from autotile.check.tensors import allocate, window
from autotile.check.trial import Box
from autotile.ir.affine import Affine
from autotile.ir.expr import Const, identity
from autotile.ir.isl import Isl, set_text
from autotile.ir.kernel import Tensor
from autotile.ir.tile_program import Band, TileProgram


class SplitSample:
    def __init__(self, program: TileProgram, band: Band, context: Isl) -> None:
        self.tensors, self.isl = program.kernel.tensors, context
        parts = {stored_tensor(store): store for store, _ in stores(band) if joined_by(store)}
        self.stores = {name: store for name, store in parts.items() if store.partial}
        self.replaced = {name for name, store in parts.items() if store.first is not None}  # by their first parts
        # What each result holds before the sample's parts reach it: the value of its fill.
        self.starts: dict[str, float] = {}
        for fill in (member.statement for member in band.members):
            if fill.write.tensor in parts and not fill.reduction and isinstance(fill.value, Const):
                self.starts[fill.write.tensor] = fill.value.value
        joins = itertools.takewhile(lambda other: other.role == "join", program.bands[band.number + 1 :])
        kernel = next(joins, band).kernel if self.stores else None
        self.joining = kernel.statements if kernel else ()

    def add_workspace(self, ddr: dict[str, Any], boxes: Mapping[str, Box]) -> None:
        """Allocate the tensors of partial results, filled so that a part which the sample leaves out adds nothing."""
        for name, store in self.stores.items():
            workspace = self._workspace(name)
            ddr[workspace.name] = allocate(workspace)
            if name in boxes:
                array, index = window(ddr[workspace.name], workspace, _of_all_parts(workspace, boxes[name]))
                array[index] = self.starts.get(name, identity(joined_by(store) or "", workspace.dtype))

    def join(self, ddr: Mapping[str, Any], boxes: Mapping[str, Box], outer: Sequence[int]) -> None:
        """Runs the statements that join the parts in the reference, on these boxes of their results."""
        results = {name: boxes[name] for name in self.stores if name in boxes}
        held = dict(boxes) | {self._workspace(n).name: _of_all_parts(self._workspace(n), b) for n, b in results.items()}
        windows = {name: window(ddr[name], self.tensors[name], box) for name, box in held.items()}
        bounds = {load.tensor for statement in self.joining for ragged in statement.ragged for load in ragged.reads}
        arrays = {
            name: Array(np.array(array[index]), [values.start for values in held[name]])
            for name, (array, index) in windows.items()
            if name in bounds or name in results or name not in boxes
        }
        domains = {}
        for statement in (statement for statement in self.joining if statement.write.tensor in results):
            ends = zip(statement.write.subscripts, results[statement.write.tensor], strict=True)
            inside = [f"{r.start} <= {index.text()} < {r.stop}" for index, r in ends if isinstance(index, Affine)]
            inside += [f"i{k} = {value}" for k, value in enumerate(outer)]
            points = self.isl.set(statement.domain).intersect(self.isl.set(set_text(len(statement.loops), inside)))
            domains[statement.name] = str(points)
        if domains:
            Reference(self.joining, self.isl).run(arrays, domains)
        for name in results:
            array, index = windows[name]
            array[index] = arrays[name].data

    def _workspace(self, name: str) -> Tensor:
        return self.tensors[self.stores[name].write.tensor]


def _of_all_parts(workspace: Tensor, box: Box) -> Box:
    return (range(workspace.shape[0]), *(box or (range(1),)))
