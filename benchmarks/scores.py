"""Reads tables of others' figures, and scores a model against them."""

from __future__ import annotations

import csv
import statistics
from collections.abc import Sequence
from pathlib import Path

Row = dict[str, str]
GEMM_SWEEP, VECTOR_SWEEP = (0.85, 0.05), (0.7, 0.1)  # the least Spearman and the most regret


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def matrix_tiles(row: Row) -> dict[str, tuple[int, ...]]:
    return {loop: (int(row[f"l1_{loop}"]), int(row[f"l0_{loop}"])) for loop in "mnk"}


def spearman(modelled: Sequence[float], measured: Sequence[float]) -> float:
    """Ties share their mean rank, and a model that cannot tell the rows apart scores 0."""
    if len(set(modelled)) < 2 or len(set(measured)) < 2:
        return 0
    return statistics.correlation(_ranks(modelled), _ranks(measured))


def _ranks(values: Sequence[float]) -> list[float]:
    return [sum(other < value for other in values) + values.count(value) / 2 for value in values]


def regret(modelled: Sequence[float], measured: Sequence[float]) -> float:
    """How much slower the model's pick ran than the best row. Of rows that it rates alike, the slowest counts."""
    best = min(modelled)
    return max(time for rating, time in zip(modelled, measured, strict=True) if rating == best) / min(measured) - 1
