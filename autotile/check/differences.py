"""Judges results against the reference's: which differences are faults, and whether the results could show one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from autotile.check.tensors import Box
from autotile.check.trial import Trial, part
from autotile.ir.dtypes import Kind
from autotile.ir.expr import Load, loads, walk
from autotile.ir.kernel import Kernel, Statement, Tensor

# By the narrowest floating type that the kernel computes in. Integers must be equal.
TOLERANCE = {"bf16": 4e-2, "f16": 5e-3, "f32": 1e-4, "complex64": 1e-4, "f64": 1e-10}
TOLERANCE |= {"f8e4m3": 0.13, "f8e5m2": 0.26, "f4e2m1": 0.51, "e8m0": 0.51}  # a sum may round to the next value
_RERUNS = 8  # of the reference with its sums nudged, at most
_LEEWAY = 16  # a difference is put down to rounding if it is at most this many times what nudging did to that element


def tolerance(kernel: Kernel) -> float:
    types = {node.dtype.name for s in kernel.statements for node in walk(s.value) if not isinstance(node, Load)}
    types |= {statement.write.element.dtype.name for statement in kernel.statements}
    return max((TOLERANCE.get(name, 0.0) for name in types), default=0.0)


def reads_data(statements: Iterable[Statement]) -> bool:
    return any(loads(statement.value) for statement in statements)


class Result(NamedTuple):
    """A box of a tensor: as it started, as the plan left it, and as the reference did."""

    tensor: Tensor
    box: Box
    before: Any
    found: Any
    expected: Any
    subject: str  # what it is evidence of: an output or a band
    where: str  # what to blame


class Judge:
    """Keeps the tally of one check."""

    def __init__(self) -> None:
        self.error, self.elements, self.finite = 0.0, 0, 0
        self.noisy = 0  # elements that differ because the source amplifies rounding
        self.doubts: list[str] = []  # why some part could not be judged
        self._subjects: dict[str, bool] = {}  # whether each depends on data
        self._compared: set[str] = set()
        self._shown: set[str] = set()

    def expect(self, subject: str, from_data: bool) -> None:
        """The check is inconclusive until a result of this subject could have shown a fault."""
        self._subjects[subject] = from_data

    def has_judged(self, subject: str) -> bool:
        return subject in self._shown

    def unjudged(self) -> list[str]:
        """Why the check is inconclusive, if it is."""
        return self.doubts + [
            f"every result of {subject} is zero, not finite or unchanged on random inputs"
            if subject in self._compared
            else f"no result of {subject} was compared"
            for subject in self._subjects
            if subject not in self._shown
        ]

    def excuse(self, subject: str, doubt: str) -> None:
        """Give the reason why a subject has no results."""
        self._subjects.pop(subject, None)
        self.doubts.append(doubt)

    def faults(self, results: Sequence[Result], trial: Trial, tolerance: float) -> Iterator[str]:
        """`trial` gave the expected values."""
        differing = []
        for result in results:
            self._count(result)
            if same_bits(result.found, result.expected):
                continue
            errors = _errors(result)
            wrong = errors > tolerance
            self.error = max(self.error, float(errors.max(initial=0, where=~wrong)))
            if wrong.any():
                differing.append((result, wrong))
        remaining = _beyond_rounding(differing, trial)
        for (result, wrong), left in zip(differing, remaining, strict=True):
            if noisy := int(wrong.sum() - left.sum()):
                self.noisy += noisy
                self._shown.add(result.subject)  # noise is then the better account of it
            if left.any():
                self.error = max(self.error, float(_errors(result).max(initial=0, where=left)))
                at = np.unravel_index(int(left.argmax()), left.shape)
                element = ", ".join(str(values[k]) for values, k in zip(result.box, at, strict=True))
                values = f"is {result.found[at]}, not {result.expected[at]}"
                count = f"{int(left.sum()):,} of {left.size:,} differ"
                yield f"{result.where}: {result.tensor.name}[{element}] {values} ({count})"

    def _count(self, result: Result) -> None:
        expected = _numbers(result.expected)
        finite = np.isfinite(expected)
        self.elements += expected.size
        self.finite += int(finite.sum())
        self._compared.add(result.subject)
        if result.subject not in self._shown:
            telling = expected != _numbers(result.before)
            if self._subjects.get(result.subject, True):  # otherwise zero, or -inf, is all that there is to get right
                telling = telling & finite & (expected != 0)
            if telling.any():
                self._shown.add(result.subject)


def same_bits(a: Any, b: Any) -> bool:
    return a.dtype == b.dtype and np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def _numbers(values: Any) -> Any:
    """In a type that NumPy computes in quickly."""
    values = np.asarray(values)
    return values.astype(np.float32) if values.itemsize < 4 else values


def _distance(a: Any, b: Any) -> Any:
    """Infinite where they differ and either is not finite."""
    a, b = _numbers(a), _numbers(b)
    gap = np.maximum(a, b) - np.minimum(a, b) if a.dtype.kind == "u" else np.abs(a - b)
    gap = np.where(np.isnan(gap) | (gap < 0), np.inf, gap)  # a difference of integers may overflow
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gap)


def _errors(result: Result) -> Any:
    """The error of an element is relative to its own size plus the mean size, so that sums may cancel."""
    if result.tensor.dtype.kind < Kind.FLOAT:
        return np.where(result.found == result.expected, 0, np.inf)
    expected, distance = _numbers(result.expected), _distance(result.found, result.expected)
    size = np.where(np.isfinite(expected), np.abs(expected), 0)
    return np.where(distance == 0, 0, distance / (size + float(size.mean(dtype=float))))


def _beyond_rounding(differing: Sequence[tuple[Result, Any]], trial: Trial) -> list[Any]:
    """Return, of the wrong elements of each result, those that the reference does not lose by rounding otherwise."""
    remaining = [wrong for _, wrong in differing]
    excused = False
    for seed in range(_RERUNS):
        # The first two runs nudge every sum both ways. If they explain nothing, the source is steady there.
        hopeless = seed >= 2 and not excused
        if hopeless or not any(left.any() for left in remaining) or not (arrays := trial.rounded_otherwise(seed)):
            break
        for k, (result, _) in enumerate(differing):
            moved = _distance(part(arrays[result.tensor.name], result.box), result.expected)
            explained = remaining[k] & (_distance(result.found, result.expected) <= _LEEWAY * moved)
            excused |= bool(explained.any())
            remaining[k] = remaining[k] & ~explained
    return remaining
