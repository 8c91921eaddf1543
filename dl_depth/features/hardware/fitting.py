"""Fits the constants of the forecast to measured times, for `calibrate` and for the cards alike."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dl_depth.features.hardware.speeds import overlapped

_ROUNDS, _LONGEST_STEP, _DAMPING = 20, 0.7, 0.03
_SMALL_ERROR = 0.04  # past this share, an error counts by its size and not by its square


class Term(NamedTuple):
    """One kernel's seconds, if each constant were 1, and the constants that multiply them."""

    computing: float
    moving: float
    by_computing: tuple[Hashable, Hashable]
    by_moving: tuple[Hashable, Hashable]


class Measurement(NamedTuple):
    seconds: float
    terms: Sequence[Term]
    fixed_seconds: float = 0  # that no constant changes


class Problem:
    def __init__(self, measurements: Sequence[Measurement], priors: Mapping[Hashable, tuple[float, float]]) -> None:
        """`priors` give each constant a value, and how firmly it holds to that."""
        self._names, terms = list(priors), [term for each in measurements for term in each.terms]
        places = {name: index for index, name in enumerate(priors)}
        values, self._firmness = np.array(list(priors.values())).T
        self._start = np.log(values)
        self._rows = np.repeat(np.arange(len(measurements)), [len(each.terms) for each in measurements])
        self._ideal = np.array([term[:2] for term in terms]).T
        self._factors = np.array([[places[name] for name in term.by_computing + term.by_moving] for term in terms]).T
        self._measured, self._fixed = np.array([(each.seconds, each.fixed_seconds) for each in measurements]).T

    def solve(self, weights: Sequence[float]) -> dict[Hashable, float]:
        """Gauss-Newton, on the logarithms of the constants and of the times."""
        logs = self._start.copy()
        for _ in range(_ROUNDS):
            predicted, slopes = self._predicted(logs)
            errors, firmness = np.log(self._measured / predicted), self._firmness**2
            own = np.array(weights) / np.hypot(1, errors / _SMALL_ERROR)
            curvature = slopes.T @ (slopes * own[:, None]) + np.diag(firmness + _DAMPING)
            step = np.linalg.solve(curvature, slopes.T @ (own * errors) + firmness * (self._start - logs))
            logs += step.clip(-_LONGEST_STEP, _LONGEST_STEP)
        return dict(zip(self._names, np.exp(logs).tolist(), strict=True))

    def predict(self, constants: Mapping[Hashable, float]) -> list[float]:
        return list(self._predicted(np.log([constants[name] for name in self._names]))[0])

    def _predicted(self, logs: Any) -> tuple[Any, Any]:
        """The seconds of each measurement, and the slope of their logarithm in that of each constant."""
        parts = self._ideal * np.exp(logs[self._factors].reshape(2, 2, -1).sum(1))
        times, count = overlapped(*parts), len(self._measured)
        totals = np.bincount(self._rows, times, count) + self._fixed
        shares = np.repeat(parts**2 / times, 2, axis=0)
        slopes = np.bincount((self._rows * len(logs) + self._factors).ravel(), shares.ravel(), count * len(logs))
        return totals, slopes.reshape(count, -1) / totals[:, None]
