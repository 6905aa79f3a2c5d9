"""Compiles an emitted kernel with warnings as errors, and runs it under the sanitizers against its source."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from autotile.check.arrays import Fault
from autotile.check.executor import JUNK
from autotile.check.lowered import Lowered
from autotile.check.verification import Check
from autotile.codegen.c.instructions import by_value
from autotile.codegen.c.kernel import CKernel
from autotile.codegen.c.runtime import stored_type
from autotile.codegen.trial import restore, results_check, save
from autotile.errors import InputError
from autotile.ir.tile_program import TileProgram

FLAGS = "-std=c99 -Wall -Wextra -Werror -O1 -fsanitize=address,undefined -fno-sanitize-recover=all"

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
        results = results_check("C results", compiler.run, lowered, budget)
    return [Check("C compiles", (), shlex.join(compiler.command)), results]


class Compiler:
    """The command is `$CC`, or else cc, with `FLAGS` and then `$CFLAGS`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._built = folder, dict[str, Path]()
        try:
            compiler, flags = (shlex.split(os.environ.get(name, "")) for name in ("CC", "CFLAGS"))
        except ValueError as error:
            raise InputError(f"CC or CFLAGS cannot be read: {error}") from None
        self.command = [*(compiler or ["cc"]), *FLAGS.split(), *flags]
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
        paths, workspace = save(tensors, ddr, self.folder), self.folder / "workspace"
        np.full(program.workspace_bytes, JUNK, np.uint8).tofile(workspace)
        self._call(self.executable(program), *(path.name for path in (*paths, workspace)))
        restore(tensors, ddr, paths)

    def _call(self, *command: str | Path) -> None:
        """Raise the first error that the command prints, if it fails."""
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # the leak checker fails under a debugger
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, errors="replace")
        if done.returncode:
            lines = done.stderr.splitlines()
            errors = [line for line in lines if "error" in line.lower()] or lines
            raise Fault(errors[0] if errors else f"it exited with status {done.returncode}")
