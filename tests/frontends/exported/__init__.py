"""Layers as `torch.export` wrote them, each with what eager PyTorch computes. `layers.py` makes the files."""

import io
import zipfile
import zlib
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent


def sample(name, shape, dtype):
    """Return an input. Matrices are scaled as weights are, and vectors are positive, as variances are."""
    draw = np.random.default_rng(zlib.crc32(name.encode()))
    if "int" in str(dtype):
        return draw.integers(0, 4, shape)
    scale = np.prod(shape[1:]) ** -0.5 if name.endswith("weight") else 1
    return (
        (draw.uniform(0.5, 1.5, shape) if len(shape) == 1 else draw.normal(0, scale, shape)).astype("f2").astype("f4")
    )


def eager_results(name):
    with zipfile.ZipFile(FOLDER / f"{name}.pt2") as archive:
        return list(np.load(io.BytesIO(archive.read("eager.npz"))).values())
