"""Finds and writes AKG's composite descriptions."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def aicore_files(folder: Path) -> Iterator[tuple[Path, Json]]:
    for path in sorted(path for path in folder.rglob("*") if path.suffix in (".info", ".json")):
        description = json.loads(path.read_text())
        if isinstance(description, dict) and description.get("process") == "aicore":
            yield path, description


def tensor(name: str, shape: Sequence[int], dtype: str = "float32", nz: bool = False) -> Json:
    shape = [*shape[:-2], shape[-1] // 16, shape[-2] // 16, 16, 16] if nz else list(shape)
    return {"tensor_name": name, "shape": shape, "data_type": dtype, "format": "FRACTAL_NZ" if nz else "DefaultFormat"}


def op(name: str, operands: Sequence[Json], result: Json, **attributes: object) -> Json:
    attr = [{"name": key, "value": value} for key, value in attributes.items()]
    return {"name": name, "input_desc": [[t] for t in operands], "output_desc": [result], "attr": attr or None}


def composite(inputs: Sequence[Json], ops: Sequence[Json], outputs: Sequence[Json] | None = None) -> Json:
    outputs = outputs or ops[-1]["output_desc"]
    return {"op": "test", "input_desc": [[t] for t in inputs] or None, "op_desc": ops, "output_desc": outputs}


def matmul(row: Mapping[str, str]) -> Json:
    """From a row of AKG's tables of tilings."""
    batch = [int(row["batch"]) // 16, 16] * (row["batch"] != "1")  # sequences and heads
    m, n, k = (int(row[size]) for size in "MNK")
    flip_a, flip_b = row["transpose_a"] == "1", row["transpose_b"] == "1"
    a = tensor("a", [*batch, *((k, m) if flip_a else (m, k))], "float16", True)
    b = tensor("b", [*batch, *((n, k) if flip_b else (k, n))], "float16", True)
    c = tensor("c", [*batch, m, n], row["out_dtype"] or "float16", True)
    inputs = [a, b] + [tensor("bias", [n], c["data_type"])] * (row["bias"] == "1")
    return composite(inputs, [op("MatMul", inputs, c, transpose_a=flip_a, transpose_b=flip_b)])
