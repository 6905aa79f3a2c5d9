"""Asks Huawei's compiler about some calls of a module's kernels, and prints its verdicts."""

from __future__ import annotations

import json
import math
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ascendnpuir
import triton
from triton._C.libtriton import ir
from triton.backends.ascend import compiler as ascend
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource
from triton.runtime.jit import mangle_type

_BINARIES = Path(ascendnpuir.__file__).parent / "bin"
_FLAGS = "--enable-hfusion-compile=true --enable-hivm-compile=true --save-temps=. -o kernel"
_MEMORIES = {"ub": "UB", "cbuf": "L1", "cc": "L0C"}
_BUFFER = re.compile(
    r"(%\w+) = hivm.hir.pointer_cast\((%\w+)\).*?memref<((?:\d+x)*)[a-z]+(\d+),.*?address_space<(?!gm)(\w+)>"
)
_ERROR = re.compile(r"(?:error|LLVM ERROR|Assertion):? (.+)")
_SECONDS = 120
_TRIES = 4  # on a busy machine it sometimes crashes on a mixed kernel that it otherwise builds


def received(argument: Any) -> Any:
    if not isinstance(argument, dict):
        return tuple(argument) if isinstance(argument, list) else argument
    if "pointer" in argument:
        return SimpleNamespace(dtype=argument["pointer"], data_ptr=lambda: 0)
    return getattr(triton.language, argument["type"])


def linalg(kernel: Any, arguments: list[Any], chip: str) -> str:
    """Run Triton's stages as a launch would, up to the one that asks the driver for a device."""
    backend = ascend.AscendBackend(GPUTarget("npu", chip, 0))
    given = list(map(received, arguments))
    hints = backend.get_attrs_descriptor(kernel.params, given)
    types, constants = {}, {}
    for parameter, value in zip(kernel.params, given, strict=True):
        if not parameter.is_constexpr:
            types[parameter.name] = "*i8" if value is None else mangle_type(value)
        if parameter.is_constexpr or value is None or parameter.num in hints.get_constants():
            constants[parameter.name] = value
    options, context = backend.parse_options({"compile_on_910_95": "950" in chip}), ir.context()
    ir.load_dialects(context)
    source = ASTSource(kernel, types, constants, hints)
    module, metadata = source.make_ir(options, backend.get_codegen_implementation(), {}, context), dict(vars(options))
    text = ascend.ttir_to_linalg(ascend.make_ttir(module, metadata, options), metadata, options, named_ops=True)
    return re.sub(r', mix_mode = "\w+"', "", text)


def compiled(text: str, chip: str, flags: list[str]) -> tuple[str | None, str]:
    """Return the final HIVM, if the kernel fits, and the log. The stage after that needs CANN, and always fails."""
    command = [str(_BINARIES / "bishengir-compile"), "kernel.mlir", f"--target={chip}", *flags, *_FLAGS.split()]
    environment = os.environ | {"PATH": os.pathsep.join([str(_BINARIES), os.environ["PATH"]])}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.mlir").write_text(text)
        try:
            done = subprocess.run(command, cwd=name, env=environment, capture_output=True, text=True, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            return None, f"error: the compiler took over {_SECONDS} s"
        result = folder / "module.hivm.opt.mlir"
        return result.read_text() if result.exists() else None, done.stdout + done.stderr


def memory_use(hivm: str) -> dict[str, Any]:
    """Return where the last buffer of each memory ends, and the memories in which a loop takes buffers in turn."""
    peaks, doubled = Counter[str](), set[str]()
    for function in hivm.split("func.func"):
        numbers = dict(re.findall(r"(%\w+) = (?:arith.constant |llvm.mlir.constant\()(\d+)", function))
        memories = {}  # by value
        for value, address, shape, bits, space in _BUFFER.findall(function):
            memory = memories[value] = _MEMORIES.get(space, space)
            size = math.prod(map(int, shape.split("x")[:-1])) * int(bits) // 8
            peaks[memory] = max(peaks[memory], int(numbers.get(address, 0)) + size)
        casts = re.findall(r"(%\w+) = builtin.unrealized_conversion_cast (%\w+)", function)
        memories |= {value: memories[source] for value, source in casts if source in memories}
        doubled |= {memories[value] for value in re.findall(r"\.select %\w+, (%\w+)", function) if value in memories}
    return {"peaks": peaks, "doubled": sorted(doubled)}


def verdict(kernel: Any, call: dict[str, Any], chip: str) -> dict[str, Any]:
    try:
        text = linalg(kernel, call["arguments"], chip)
    except (triton.CompilationError, subprocess.CalledProcessError, RuntimeError) as error:
        printed = (getattr(error, "stderr", None) or b"").decode(errors="replace")
        return {"error": next(iter(_ERROR.findall(printed)), str(error).strip().splitlines()[-1])}
    multibuffer = f"--enable-auto-multi-buffer={str(call['multibuffer']).lower()}"
    for _ in range(_TRIES):
        hivm, log = compiled(text, chip, ["--enable-triton-kernel-compile=true", multibuffer])
        if hivm:
            # On an overflow it turns double buffering off and tries again, with only a note to say so.
            return memory_use(hivm) | {"fell_back": "automatically set enable-auto-multi-buffer" in log}
        if overflow := re.search(r"(\w+) overflow, requires (\d+) bits while (\d+)", log):
            space, needed, room = overflow.groups()
            return {"error": f"{_MEMORIES.get(space, space)} needs {int(needed) // 8:,} B and has {int(room) // 8:,} B"}
        if errors := _ERROR.findall(log):
            return {"error": next((error for error in errors if not error.startswith("Failed to run")), errors[0])}
    return {"error": "the compiler crashed"}


if __name__ == "__main__":
    module, asked = runpy.run_path(sys.argv[1]), json.load(sys.stdin)
    print(json.dumps([verdict(module[call["name"]], call, asked["chip"]) for call in asked["calls"]]))
