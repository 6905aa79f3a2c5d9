"""Finds the factors on some constants that best explain timed rows, and keeps only those that the rows need."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotile.calibration.pricing import Floats, Prices

Flags = NDArray[np.bool_]

_OUTLIER = 0.2  # a row that is much further than this from the model, as a logarithm, hardly counts
_LEAST_NOISE, _MOST_NOISE = 0.03, 0.5
_SLOW_KERNELS = 0.3  # the weight of a row that ran slower than our best plan, as any kernel may
_SIGNIFICANT = 3  # standard deviations. Of some thirty constants, one often passes fewer by chance
_FURTHEST = np.log(8)
_SHARPNESS, _STEPS = (4, 12, 40, 1000), 12


class Fit(NamedTuple):
    prices: Prices
    measured: Floats
    pinned: Flags  # the rows whose tiles are known
    start: Floats  # the logarithms that hold where the rows say nothing

    def residuals(self, logs: Floats) -> Floats:
        return np.log(self.prices.at(logs)[0] / self.measured)

    def best(self, rows: Flags, free: Flags, first: Floats | None = None) -> tuple[Floats, Floats]:
        """Return the logarithms that fit these rows, and their deviations. It is Gauss-Newton, reweighted each step."""
        logs, deviations = np.where(free, self.start if first is None else first, self.start), np.zeros(len(free))
        start, doubts = self.start[free], self.prices.doubts[free]
        # The lanes are blurred at first, so that a constant whose lane is not yet the longest can still move.
        for sharpness in (each for each in (_SHARPNESS if first is None else _SHARPNESS[-2:]) for _ in range(_STEPS)):
            times, derivatives = self.prices.at(logs, sharpness)
            errors, slopes = np.log(times / self.measured)[rows], (derivatives / times[:, None])[rows][:, free]
            noise = _noise(errors)
            weights = self._weights(rows, errors) / noise**2 / (1 + (errors / max(_OUTLIER, noise)) ** 2)
            covariance = np.linalg.inv(slopes.T * weights @ slopes + np.diag(doubts**-2))
            step = covariance @ (slopes.T @ (weights * errors) + (logs[free] - start) / doubts**2)
            logs[free] = np.clip(logs[free] - 0.6 * np.clip(step, -0.5, 0.5), start - _FURTHEST, start + _FURTHEST)
            deviations[free] = np.sqrt(covariance.diagonal())
        return logs, deviations

    def determined(self, rows: Flags, first: Floats | None = None) -> Floats:
        """Return the best logarithms, with each that the rows can do without left at its start."""
        free = np.count_nonzero(self.prices.slopes, axis=0) > 0
        (logs, deviations), untried = self.best(rows, free, first), free.copy()
        while untried.any():
            # One at a time, the least moved first: of two that explain the same rows, one is needed.
            changes = abs(logs - self.start) / np.maximum(deviations, 1e-9)
            untried[weakest := np.where(untried, changes, np.inf).argmin()] = False
            fewer = free & (np.arange(len(free)) != weakest)
            without = self.best(rows, fewer, logs)
            # What the free constants absorb of the noise does not show in the residuals.
            absorbed = np.sum(1 - (deviations / self.prices.doubts)[free] ** 2) / rows.sum()
            noise = _noise(self.residuals(logs)[rows] / np.sqrt(max(1 - absorbed, 0.1)))
            if self._loss(rows, without[0], noise) - self._loss(rows, logs, noise) < _SIGNIFICANT**2:
                free, untried, (logs, deviations) = fewer, fewer.copy(), without
        return logs

    def _weights(self, rows: Flags, errors: Floats) -> Floats:
        return np.where(self.pinned[rows] | (errors > 0), 1, _SLOW_KERNELS)

    def _loss(self, rows: Flags, logs: Floats, noise: float) -> float:
        """What `best` minimises, in squared deviations."""
        errors, far = self.residuals(logs)[rows], max(_OUTLIER, noise)
        misfit = self._weights(rows, errors) @ np.log1p((errors / far) ** 2) * (far / noise) ** 2
        return float(misfit + np.sum(((logs - self.start) / self.prices.doubts) ** 2))


def _noise(errors: Floats) -> float:
    return float(np.clip(1.5 * np.median(abs(errors)), _LEAST_NOISE, _MOST_NOISE))
