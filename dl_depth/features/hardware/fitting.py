"""Fits the constants of the forecast to measured times, for `calibrate` and for the cards alike."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dl_depth.features.hardware.speeds import overlapped

_ROUNDS = 20
_LONGEST_STEP = 0.7  # in the logarithm of a constant
_DAMPING = 0.03
_SMALL_ERROR = 0.04  # past this share, an error counts by its size and not by its square


class Term(NamedTuple):
    """One kernel's seconds, if each constant were 1, and the constants that multiply them."""

    computing: float
    moving: float
    by_computing: tuple[Hashable, Hashable]
    by_moving: tuple[Hashable, Hashable]


class Measurement(NamedTuple):
    """A measured time, and the kernels that ran in it."""

    seconds: float
    terms: Sequence[Term]
    fixed_seconds: float = 0  # that no constant changes


class TimingModel:
    """The measured times as a function of the constants, which it fits by robust least squares."""

    def __init__(self, measurements: Sequence[Measurement], priors: Mapping[Hashable, tuple[float, float]]) -> None:
        """`priors` give each constant a value, and how firmly it holds to that."""
        # By constant.
        self._names = list(priors)
        prior_values, self._firmness = np.array(list(priors.values())).T
        self._prior_logs = np.log(prior_values)

        # By measurement.
        self._measured = np.array([measurement.seconds for measurement in measurements])
        self._fixed = np.array([measurement.fixed_seconds for measurement in measurements])

        # By term: its measurement, its two ideal times, and the positions of its four constants.
        terms = [term for measurement in measurements for term in measurement.terms]
        position = {name: index for index, name in enumerate(priors)}
        self._rows = np.repeat(np.arange(len(measurements)), [len(measurement.terms) for measurement in measurements])
        self._ideal = np.array([(term.computing, term.moving) for term in terms]).T
        self._factors = np.array([[position[name] for name in term.by_computing + term.by_moving] for term in terms]).T

    def solve(self, weights: Sequence[float]) -> dict[Hashable, float]:
        """Returns the constants that fit best, given a weight for each measurement.

        This is Gauss-Newton with reweighting, on the logarithms of the constants and of the times.
        """
        logs = self._prior_logs.copy()
        stiffness = self._firmness**2
        for _ in range(_ROUNDS):
            predicted, jacobian = self._seconds_and_jacobian(logs)
            errors = np.log(self._measured / predicted)
            robust_weights = np.array(weights) / np.hypot(1, errors / _SMALL_ERROR)
            curvature = jacobian.T @ (jacobian * robust_weights[:, None]) + np.diag(stiffness + _DAMPING)
            descent = jacobian.T @ (robust_weights * errors) + stiffness * (self._prior_logs - logs)
            logs += np.linalg.solve(curvature, descent).clip(-_LONGEST_STEP, _LONGEST_STEP)
        return dict(zip(self._names, np.exp(logs).tolist(), strict=True))

    def predict(self, constants: Mapping[Hashable, float]) -> list[float]:
        """Returns the seconds that these constants give for each measurement."""
        seconds, _ = self._seconds_and_jacobian(np.log([constants[name] for name in self._names]))
        return list(seconds)

    def _seconds_and_jacobian(self, logs: Any) -> tuple[Any, Any]:
        """Returns the seconds of each measurement, and the slope of their logarithm in that of each constant."""
        count = len(self._measured)
        parts = self._ideal * np.exp(logs[self._factors].reshape(2, 2, -1).sum(1))  # computing and moving
        times = overlapped(*parts)
        totals = np.bincount(self._rows, times, count) + self._fixed
        shares = np.repeat(parts**2 / times, 2, axis=0)
        slopes = np.bincount((self._rows * len(logs) + self._factors).ravel(), shares.ravel(), count * len(logs))
        return totals, slopes.reshape(count, -1) / totals[:, None]
