"""Compiles an emitted kernel with warnings as errors, and runs it under the sanitizers against its source."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from autotile.check.arrays import Fault
from autotile.check.executor import JUNK, Traffic
from autotile.check.lowered import Lowered
from autotile.check.samples import Samples
from autotile.check.verification import Check, compared
from autotile.check.whole_run import WholeRun
from autotile.codegen.c.instructions import by_value
from autotile.codegen.c.kernel import CKernel
from autotile.codegen.c.runtime import stored_type
from autotile.errors import InputError
from autotile.ir.affine import constant, extremum, iterator
from autotile.ir.dtypes import i4
from autotile.ir.expr import apply
from autotile.ir.tile_program import Band, Body, For, If, Let, Node, TileProgram
from autotile.ir.trace import Window, ragged_bounds, working_cores

FLAGS = "-std=c99 -Wall -Wextra -Werror -O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
_MAX_BYTES = 4 << 30  # of the tensors of one run

# Each tensor is a file, and gets a block of exactly its size, so that the sanitizer sees an access beyond it.
_DRIVER = """\
#include <stdio.h>
#include <stdlib.h>

void autotile_trial(void **tensors);

int main(int count, char **paths) {
    void *tensors[count];
    size_t sizes[count];
    for (int k = 1; k < count; k++) {
        FILE *file = fopen(paths[k], "rb");
        if (!file || fseek(file, 0, SEEK_END)) return 2;
        sizes[k] = (size_t)ftell(file);
        rewind(file);
        if (fread(tensors[k] = malloc(sizes[k]), 1, sizes[k], file) != sizes[k] || fclose(file)) return 2;
    }
    autotile_trial(tensors + 1);
    for (int k = 1; k < count; k++) {
        FILE *file = fopen(paths[k], "r+b");
        if (!file || fwrite(tensors[k], 1, sizes[k], file) != sizes[k] || fclose(file)) return 2;
        free(tensors[k]);
    }
    return 0;
}
"""


def c_checks(lowered: Lowered, budget: float) -> list[Check]:
    """Return whether the kernel compiles, and whether it gives its source's results."""
    with tempfile.TemporaryDirectory() as folder:
        compiler = Compiler(Path(folder))
        try:
            compiler.executable(lowered.program)
        except Fault as fault:
            return [Check("C compiles", (str(fault),))]
        whole = WholeRun(lowered, partial(Compiled, compiler, lowered.program))
        if whole.work() <= budget:
            results = compared("C results", whole, lowered.source, lambda: "all tiles")
        else:
            samples = Samples(lowered, partial(_run_sample, compiler, lowered.nest))
            extent = "too large to run whole, so the same sample of tiles, without the pipeline"
            results = compared("C results", samples, lowered.source, lambda: extent)
    return [Check("C compiles", (), shlex.join(compiler.command)), results]


class Compiler:
    """The command is `$CC`, or else cc, with `FLAGS` and then `$CFLAGS`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._built = folder, dict[str, Path]()
        self.command = shlex.split(f"{os.environ.get('CC') or 'cc'} {FLAGS} {os.environ.get('CFLAGS', '')}")
        if not shutil.which(self.command[0]):
            raise InputError(f"--backend c needs a C compiler, and {self.command[0]} is not installed; set CC to one")
        (folder / "driver.c").write_text(_DRIVER)
        (folder / "empty.c").write_text("void autotile_trial(void **tensors) { (void)tensors; }\n")
        try:
            self._call(*self.command, "-c", "driver.c")
            self._call(*self.command, "driver.o", "empty.c", "-o", "empty")
        except Fault as fault:
            raise InputError(f"{self.command[0]} cannot build a program with {FLAGS}: {fault}") from None

    def executable(self, program: TileProgram) -> Path:
        kernel = CKernel(program)
        arguments = [f"autotile_tensors[{k}]" for k in range(len(kernel.parameters) + bool(program.workspace_bytes))]
        for k, name in enumerate(kernel.parameters):
            if by_value(program, name):
                arguments[k] = f"*({stored_type(program.tensors[name].dtype)} *){arguments[k]}"
        call = f"void autotile_trial(void **autotile_tensors) {{ {kernel.name}({', '.join(arguments)}); }}"
        if (source := f"{kernel.source()}\n\n{call}\n") not in self._built:
            path = self.folder / f"kernel{len(self._built)}"
            (self.folder / "kernel.c").write_text(source)
            self._call(*self.command, "driver.o", "kernel.c", "-lm", "-o", path.name)
            self._built[source] = path
        return self._built[source]

    def run(self, program: TileProgram, ddr: Mapping[str, Any]) -> None:
        """Run the program's kernel on these flat tensors, in place. Its workspace starts as junk."""
        tensors = [tensor for name, tensor in program.tensors.items() if name not in program.workspace]
        if sum(ddr[tensor.name].nbytes for tensor in tensors) + program.workspace_bytes > _MAX_BYTES:
            raise InputError(f"the tensors take more than {_MAX_BYTES >> 30} GiB")
        paths = [self.folder / f"tensor{k}" for k in range(len(tensors) + bool(program.workspace_bytes))]
        for tensor, path in zip(tensors, paths, strict=False):
            stored = ddr[tensor.name].view(np.uint8)
            (_in_pairs(stored) if tensor.dtype == i4 else stored).tofile(path)
        if program.workspace_bytes:
            np.full(program.workspace_bytes, JUNK, np.uint8).tofile(paths[-1])
        self._call(self.executable(program), *(path.name for path in paths))
        for tensor, path in zip(tensors, paths, strict=False):
            stored, found = ddr[tensor.name].view(np.uint8), np.fromfile(path, np.uint8)
            stored[:] = np.stack([found & 15, found >> 4], -1).ravel()[: len(stored)] if tensor.dtype == i4 else found

    def _call(self, *command: str | Path) -> None:
        """Raise the first error that the command prints, if it fails."""
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # the leak checker fails under a debugger
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, errors="replace")
        if done.returncode:
            lines = done.stderr.splitlines()
            errors = [line for line in lines if "error" in line.lower()] or lines
            raise Fault(errors[0] if errors else f"it exited with status {done.returncode}")


def _in_pairs(halves: Any) -> Any:
    even = np.append(halves & 15, np.zeros(len(halves) % 2, np.uint8))
    return even[::2] | even[1::2] << 4


class Compiled:
    def __init__(self, compiler: Compiler, program: TileProgram, ddr: Mapping[str, Any]) -> None:
        self.compiler, self.program, self.ddr = compiler, program, ddr
        self.bytes: Traffic = Counter()  # compiled code counts none

    def run(self) -> None:
        self.compiler.run(self.program, self.ddr)


def _run_sample(
    compiler: Compiler, nest: TileProgram, ddr: Mapping[str, Any], band: Band, outer: Sequence[int], window: Window
) -> None:
    """Run the kernel of a program that has only these tiles of one band, and takes every tensor as a parameter."""
    tests = [
        apply("eq", iterator(band.core), constant(core))
        for core in working_cores(band, outer, ragged_bounds(nest, ddr), window)
    ]
    if not tests:
        return
    working = reduce(partial(apply, "or"), tests)
    around = [
        Let(variable=nest.variables.index(loop.name), value=constant(value))
        for loop, value in zip(band.outer, outer, strict=True)
    ]
    sample = structs.replace(band, body=(If(condition=working, body=_within(band.body, window)),))
    tensors = {name: tensor for name, tensor in nest.tensors.items() if name in ddr}
    rings = band.cores * band.ring_bytes
    compiler.run(
        structs.replace(nest, tensors=tensors, workspace={}, workspace_bytes=rings, body=(*around, sample)), ddr
    )


def _within(body: Body, window: Window) -> Body:
    def narrowed(node: Node) -> Node:
        if isinstance(node, For) and node.tiles and node.tiles[1] == 0 and node.tiles[0] in window:
            wanted = window[node.tiles[0]]
            start, stop = [node.start, constant(wanted.start)], [node.stop, constant(wanted.stop)]
            node = structs.replace(node, start=extremum("max", start), stop=extremum("min", stop))
        return structs.replace(node, body=_within(node.body, window)) if isinstance(node, For | If) else node

    return tuple(map(narrowed, body))
