"""Runs a kernel in Triton's interpreter at several sets of blocks, on equal inputs."""

import tempfile
from pathlib import Path

import numpy as np

from autotile.check.arrays import numpy_type
from autotile.codegen.triton.trial import _run
from autotile.frontends.triton.excerpt import KERNEL, excerpt
from autotile.frontends.triton.trace import Tensor
from autotile.ir.dtypes import LONG_NAMES, Kind

_SPARE = 4096  # elements beyond each tensor, where a wrong block shows by what it writes


def results(launch, choices, integers):
    """Return the tensors after each launch, by name. `integers(name, count)` gives those of an integer tensor."""
    pointers = {name: value for name, value in launch.arguments.items() if isinstance(value, Tensor)}
    draw, start = np.random.default_rng(0), {}
    for name, tensor in pointers.items():
        count = tensor.elements + _SPARE
        values = draw.uniform(-1, 1, count) if tensor.dtype.kind is Kind.FLOAT else integers(name, count)
        start[name] = values.astype(numpy_type(tensor.dtype))
    lines, tensors = ["def launch(*tensors, workspace):"], []
    with tempfile.TemporaryDirectory() as folder:
        for blocks in choices:
            values = launch.values(blocks)
            given = {name: f"tensors[{len(tensors) + k}]" for k, name in enumerate(pointers)}
            for name, array in start.items():
                array.tofile(file := Path(folder, str(len(tensors))))
                tensors.append({"file": str(file), "dtype": LONG_NAMES[pointers[name].dtype], "shape": [len(array)]})
            arguments = ", ".join(f"{name}={given.get(name, repr(value))}" for name, value in values.items())
            lines.append(f"    {KERNEL}[{launch.programs(blocks)}]({arguments})")
        source = excerpt(launch.kernel) + "\n".join(lines)
        _run("interpret", source, Path(folder), launcher="launch", tensors=tensors, workspace={})
        files = iter(tensors)
        return [{n: np.fromfile(next(files)["file"], a.dtype).astype(float) for n, a in start.items()} for _ in choices]


def agree(ours, theirs):
    """Sums in another order round otherwise."""
    return all(np.allclose(ours[name], theirs[name], rtol=4e-3, atol=4e-3, equal_nan=True) for name in theirs)
