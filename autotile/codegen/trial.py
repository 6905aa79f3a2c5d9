"""Runs an emitted kernel against its source: whole if it is small, and else on sample tiles. Tensors pass as files."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from autotile.check.executor import Traffic
from autotile.check.lowered import Lowered
from autotile.check.samples import Samples
from autotile.check.verification import Check, compared
from autotile.check.whole_run import WholeRun
from autotile.errors import InputError
from autotile.ir.affine import constant, extremum, iterator
from autotile.ir.expr import apply
from autotile.ir.kernel import Tensor
from autotile.ir.tile_program import Band, Body, For, If, Node, TileProgram
from autotile.ir.trace import Window, ragged_bounds, working_cores

Runner = Callable[[TileProgram, Mapping[str, Any]], None]  # emits a program, and runs it on flat tensors in place

_MAX_BYTES = 1 << 30  # of the tensors of one sample, which are all written out and read back


def results_check(name: str, run: Runner, lowered: Lowered, budget: float) -> Check:
    whole = WholeRun(lowered, partial(Emitted, run, lowered.program))
    # NumPy multiplies matrices far faster than emitted code does.
    instances = sum(math.prod(map(len, statement.ranges)) for statement in lowered.source.statements)
    if max(whole.work(), instances) <= budget:
        return compared(name, whole, lowered.source, lambda: "all tiles")
    samples = Samples(lowered, partial(_run_sample, run, lowered.nest))
    return compared(
        name, samples, lowered.source, lambda: "too large to run whole, so a kernel for each sample of tiles"
    )


class Emitted:
    """A machine for the checker, in the simulator's place."""

    def __init__(self, runner: Runner, program: TileProgram, ddr: Mapping[str, Any]) -> None:
        self.runner, self.program, self.ddr = runner, program, ddr
        self.bytes: Traffic = Counter()  # emitted code counts none

    def run(self) -> None:
        self.runner(self.program, self.ddr)


def save(tensors: Sequence[Tensor], ddr: Mapping[str, Any], folder: Path) -> list[Path]:
    """Write each tensor to a file, with two of a 4-bit type in a byte."""
    paths = [folder / f"tensor{k}" for k in range(len(tensors))]
    for tensor, path in zip(tensors, paths, strict=True):
        stored = ddr[tensor.name].view(np.uint8)
        if tensor.dtype.bits == 4:
            halves = np.append(stored & 15, np.zeros(len(stored) % 2, np.uint8))
            stored = halves[::2] | halves[1::2] << 4
        stored.tofile(path)
    return paths


def restore(tensors: Sequence[Tensor], ddr: Mapping[str, Any], paths: Sequence[Path]) -> None:
    for tensor, path in zip(tensors, paths, strict=True):
        stored, found = ddr[tensor.name].view(np.uint8), np.fromfile(path, np.uint8)
        stored[:] = np.stack([found & 15, found >> 4], -1).ravel()[: len(stored)] if tensor.dtype.bits == 4 else found


def _run_sample(
    run: Runner, nest: TileProgram, ddr: Mapping[str, Any], band: Band, outer: Sequence[int], window: Window
) -> None:
    """Run a program that has only these tiles of one band, and takes every tensor as a parameter."""
    tensors = {name: tensor for name, tensor in nest.tensors.items() if name in ddr}
    if sum(ddr[name].nbytes for name in tensors) > _MAX_BYTES:
        raise InputError(f"the tensors of band {band.number} take more than {_MAX_BYTES >> 30} GiB; try smaller sizes")
    cores = working_cores(band, outer, ragged_bounds(nest, ddr), window)
    if not cores:
        return
    body = _within(band.body, window)
    if len(cores) < band.cores:
        tests = (apply("eq", iterator(band.core), constant(core)) for core in cores)
        body = (If(condition=reduce(partial(apply, "or"), tests), body=body),)
    body = (structs.replace(band, body=body),)
    for loop, value in zip(band.outer, outer, strict=True):
        body = (
            For(variable=nest.variables.index(loop.name), start=constant(value), stop=constant(value + 1), body=body),
        )
    rings = band.cores * band.ring_bytes
    run(structs.replace(nest, tensors=tensors, workspace={}, workspace_bytes=rings, body=body), ddr)


def _within(body: Body, window: Window) -> Body:
    def narrowed(node: Node) -> Node:
        if isinstance(node, For) and node.tiles and node.tiles[1] == 0 and node.tiles[0] in window:
            wanted = window[node.tiles[0]]
            start, stop = [node.start, constant(wanted.start)], [node.stop, constant(wanted.stop)]
            node = structs.replace(node, start=extremum("max", start), stop=extremum("min", stop))
        return structs.replace(node, body=_within(node.body, window)) if isinstance(node, For | If) else node

    return tuple(map(narrowed, body))
