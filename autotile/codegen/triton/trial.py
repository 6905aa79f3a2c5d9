"""Runs an emitted module in Triton's interpreter, and asks Huawei's compiler whether its kernels fit."""

from __future__ import annotations

import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autotile.check.arrays import Fault, numpy_type
from autotile.check.executor import JUNK
from autotile.codegen.trial import restore, save
from autotile.codegen.triton.module import Call, Module, is_number, stored_shape
from autotile.codegen.triton.values import type_name
from autotile.codegen.triton.variants import variant_at
from autotile.errors import InputError
from autotile.ir.dtypes import Kind
from autotile.ir.size import evaluate
from autotile.ir.tile_program import TileProgram
from autotile.targets.schema import Target

_SCRIPTS = Path(__file__).parent / "toolchain"
_BESIDE_THE_SOURCE = Path(__file__).parents[3] / ".triton"  # where `make triton` puts it
_VARIABLE = "AUTOTILE_TRITON_PYTHON"


class Verdict(NamedTuple):
    """What the compiler says of one call."""

    call: Call
    error: str | None = None
    peaks: Mapping[str, int] = {}  # in bytes, by memory. L0A and L0B are inside a library function
    doubled: Sequence[str] = ()  # the memories in which it gave some buffer a second copy
    fell_back: bool = False  # it turned double buffering off in order to fit

    @property
    def fault(self) -> str | None:
        if self.fell_back:
            return "it fits only without double buffering, which the compiler drops in silence"
        if lost := sorted(self.call.function.doubled.intersection(self.peaks).difference(self.doubled)):
            return f"the plan has two copies in {lost[0]}, and the compiler made one"
        return self.error


def toolchain_python() -> str | None:
    if named := os.environ.get(_VARIABLE):
        return named
    if (_BESIDE_THE_SOURCE / "installed").exists():
        return str(_BESIDE_THE_SOURCE / "bin" / "python")
    return sys.executable if importlib.util.find_spec("ascendnpuir") else None


def require_toolchain(option: str = "--backend triton") -> str:
    if not (python := toolchain_python()):
        raise InputError(
            f"{option} needs triton-ascend and Huawei's compiler. In a clone, run `make triton`. Otherwise "
            f"install autotile's extra `triton` under Python 3.11; if that is another environment, set {_VARIABLE} "
            "to its python"
        )
    return python


def chip_of(target: Target) -> str:
    if not target.soc_version:
        raise InputError(f"{target.name} has no soc_version for Huawei's compiler, which knows the 910B and the 950")
    return target.soc_version


def verdicts(module: Module, chip: str) -> list[Verdict]:
    """Return the verdict on each of the module's calls."""
    found = compiler_verdicts(module.source(), chip, list(map(_signature, module.calls)))
    return [Verdict(call, **verdict) for call, verdict in zip(module.calls, found, strict=True)]


def compiler_verdicts(source: str, chip: str, calls: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return the fields of a `Verdict` for each call of a function of that module."""
    with tempfile.TemporaryDirectory() as folder:
        return list(json.loads(_run("compile", source, Path(folder), chip=chip, calls=calls)))


def _signature(call: Call) -> dict[str, Any]:
    """Return a call with a type in place of each tensor, and some number for each scalar."""
    function, tensors = call.function, call.variant.nest.kernel.tensors
    arguments = [
        (2.0 if tensor.dtype.kind is Kind.FLOAT else 2) if is_number(tensor) else {"pointer": type_name(tensor.dtype)}
        for tensor in map(tensors.__getitem__, function.tensors)
    ]
    arguments += [2] * len(function.sizes + function.outer) + list(function.constants.values())
    return {"name": call.name, "arguments": arguments, "multibuffer": call.launch.multibuffer}


def interpret(module: Module, program: TileProgram, ddr: Mapping[str, Any]) -> None:
    """Call the launcher in place, on flat tensors with the program's shapes. Its workspace starts as junk."""
    tensors = program.tensors
    given = [tensors[parameter] for parameter in module.parameters]
    sizes = {
        name: (stored_shape(tensors[t])[dim] - more) // times for name, (t, dim, times, more) in module.sources.items()
    }
    variant = variant_at(module.tree, sizes)
    temporaries = {key: t for call in module.calls if call.variant is variant for key, t in call.temporaries.items()}
    with tempfile.TemporaryDirectory() as name:
        folder, workspace = Path(name), {}
        for number, (key, tensor) in enumerate(temporaries.items()):
            assert variant
            count = math.prod(evaluate(size, sizes) for size in tensor.shape)
            np.full(count * numpy_type(tensor.dtype).itemsize, JUNK, np.uint8).tofile(path := folder / f"space{number}")
            workspace[key] = {"file": str(path), "dtype": type_name(tensor.dtype), "shape": [count]}
        paths = save(given, ddr, folder)
        arguments = [
            ddr[tensor.name].astype("f8" if tensor.dtype.kind is Kind.FLOAT else "i8").item()
            if is_number(tensor)
            else {"file": str(path), "dtype": type_name(tensor.dtype), "shape": stored_shape(tensor)}
            for tensor, path in zip(given, paths, strict=True)
        ]
        _run("interpret", module.source(), folder, launcher=module.launcher, tensors=arguments, workspace=workspace)
        restore(given, ddr, paths)


def _run(script: str, source: str, folder: Path, **request: object) -> str:
    """Return the last line that the script prints."""
    (path := folder / "emitted.py").write_text(source, encoding="utf-8")
    command = [require_toolchain(), "-I", str(_SCRIPTS / f"{script}.py"), str(path)]
    environment = os.environ | {"TRITON_INTERPRET": str(int(script == "interpret")), "TRITON_CACHE_DIR": str(folder)}
    try:
        done = subprocess.run(
            command, input=json.dumps(request), env=environment, capture_output=True, errors="replace"
        )
    except OSError as error:
        raise InputError(f"{command[0]} cannot be run: {error.strerror}", _VARIABLE) from None
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2] or f"it exited with status {done.returncode}"
        if last.startswith(("ModuleNotFoundError", "ImportError")):
            raise InputError(f"{command[0]} lacks the Triton toolchain ({last}); run `make triton`")
        raise Fault(last)
    return done.stdout.strip().rpartition("\n")[2]
