"""Sums up rows as they come. It holds the top ones, and the figures of those that have an accuracy."""

import math
from array import array
from collections import Counter
from typing import Any

import numpy as np

from dl_depth.features.comparing.screening.candidates import ACCURACY
from dl_depth.features.comparing.screening.job import Job
from dl_depth.features.comparing.screening.result import Correlation, FilterEffect, Row, Screening
from dl_depth.features.comparing.selection import rank_key

_MOST_FAILURES = 3  # that are shown
_MOST_POINTS = 2000  # in a plot


def _ranks(values: np.ndarray) -> np.ndarray:
    """Returns the rank of each value. Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - counts / 2)[places])


def spearman(first: np.ndarray, second: np.ndarray) -> float | None:
    """Returns Spearman's rank correlation, or None for under three values or a figure that never varies.

    >>> spearman(np.array([1, 2, 3, 4, 5]), np.array([1, 3, 2, 5, 4]))
    0.8
    """
    if len(first) < 3 or np.ptp(first) == 0 or np.ptp(second) == 0:
        return None
    return round(float(np.corrcoef(_ranks(first), _ranks(second))[0, 1]), 4)


class Tally:
    """Counts the rows of a screen, holding no more of them than its result needs."""

    def __init__(self, job: Job, top: int | None) -> None:
        self.counts: Counter[str] = Counter()  # by outcome, and by filter
        self._job = job
        self._top = top
        self._filters = list(dict.fromkeys(map(str, job.filters.limits)))
        self._kept: list[Row] = []
        self._failures: list[Row] = []
        # A column for each figure of the candidates that have an accuracy. A filter's has 1 where it dropped one.
        self._trained = {name: array("d") for name in ("index", ACCURACY, *job.metrics, *self._filters)}

    def add(self, row: Row) -> None:
        self.counts["all"] += 1
        if row["error"]:
            self.counts["failed"] += 1
            self._failures = sorted([*self._failures, row], key=lambda failure: failure["index"])[:_MOST_FAILURES]
            return
        if row["dropped_by"]:
            self.counts.update(["dropped", *row["dropped_by"]])
        else:
            self.counts["kept"] += 1
            self._kept.append(row)
            if self._top and len(self._kept) > 2 * self._top:
                self._kept = self._top_rows()
        if row[ACCURACY] is not None:
            for name, column in self._trained.items():
                value = name in row["dropped_by"] if name in self._filters else row[name]
                column.append(np.nan if value is None else value)

    def result(self) -> Screening:
        worst_first = np.lexsort((self._trained["index"], self._trained[ACCURACY]))
        trained = {name: np.array(column)[worst_first] for name, column in self._trained.items()}
        tenth = math.ceil(len(worst_first) / 10)
        return Screening(
            model=self._job.plan.name,
            candidates=self.counts["all"],
            kept=self.counts["kept"],
            dropped=self.counts["dropped"],
            failed=self.counts["failed"],
            metrics=self._job.metrics,
            sort=self._job.sort,
            rows=self._top_rows(),
            failures=self._failures,
            with_accuracy=len(worst_first),
            tenth=tenth,
            correlations=self._correlations(trained),
            filters=[self._effect_of(name, trained[name], tenth) for name in self._filters],
            sample=self._sample_to_plot(trained),
        )

    def _top_rows(self) -> list[Row]:
        return sorted(self._kept, key=self._rank)[: self._top]

    def _rank(self, row: Row) -> tuple[Any, ...]:
        """Returns what orders a row: its value for --sort, and then its place in the file."""
        sort = self._job.sort or "index"
        value = str(row["args"]) if sort == "name" else row[sort]
        return rank_key(sort, value), row["index"]

    def _correlations(self, trained: dict[str, np.ndarray]) -> dict[str, Correlation]:
        """Returns each metric's correlation with accuracy, or nothing if no candidate has an accuracy."""
        accuracies = trained[ACCURACY]
        if len(accuracies) == 0:
            return {}
        correlations = {}
        for name in self._job.metrics:
            is_known = ~np.isnan(trained[name])
            coefficient = spearman(trained[name][is_known], accuracies[is_known])
            correlations[name] = Correlation(coefficient, int(is_known.sum()))
        return correlations

    def _effect_of(self, filter_name: str, dropped_worst_first: np.ndarray, tenth: int) -> FilterEffect:
        of_best = int(dropped_worst_first[::-1][:tenth].sum())
        of_worst = int(dropped_worst_first[:tenth].sum())
        return FilterEffect(filter_name, self.counts[filter_name], of_best, of_worst)

    def _sample_to_plot(self, trained: dict[str, np.ndarray]) -> dict[str, list[Any]]:
        """Returns the figures of some candidates, evenly spread over the accuracies, and whether each was dropped."""
        count = len(trained[ACCURACY])
        is_dropped = sum((trained[name] for name in self._filters), np.zeros(count)) > 0
        columns = trained | {"dropped": is_dropped}
        step = count // _MOST_POINTS + 1
        return {
            name: [None if np.isnan(value) else value for value in columns[name][::step].tolist()]
            for name in (ACCURACY, "dropped", *self._job.metrics)
        }
