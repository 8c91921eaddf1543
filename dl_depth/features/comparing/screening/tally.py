"""Sums up rows as they come. It holds the top ones, and the figures of those that have an accuracy."""

from array import array
from collections import Counter
from typing import Any

import numpy as np

from dl_depth.features.comparing.screening.candidates import ACCURACY
from dl_depth.features.comparing.screening.job import Job
from dl_depth.features.comparing.screening.result import Correlation, Filter, Row, Screening

_MOST_FAILURES, _MOST_POINTS = 3, 2000


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - counts / 2)[places])


def spearman(first: np.ndarray, second: np.ndarray) -> float | None:
    """
    >>> spearman(np.array([1, 2, 3, 4, 5]), np.array([1, 3, 2, 5, 4]))
    0.8
    """
    if len(first) < 3 or np.ptp(first) == 0 or np.ptp(second) == 0:
        return None
    return round(float(np.corrcoef(_ranks(first), _ranks(second))[0, 1]), 4)


class Tally:
    def __init__(self, job: Job, top: int | None) -> None:
        self._job, self._top, self._filters = job, top, list(dict.fromkeys(map(str, job.filters)))
        self.counts: Counter[str] = Counter()  # by outcome, and by filter
        self._rows: list[Row] = []
        self._failures: list[Row] = []
        self._trained = {name: array("d") for name in ("index", ACCURACY, *job.metrics, *self._filters)}

    def add(self, row: Row) -> None:
        self.counts.update(["all", "failed" if row["error"] else "dropped" if row["dropped_by"] else "kept"])
        if row["error"]:
            self._failures = sorted([*self._failures, row], key=lambda it: it["index"])[:_MOST_FAILURES]
            return
        self.counts.update(row["dropped_by"])
        self._rows += [] if row["dropped_by"] else [row]
        if self._top and len(self._rows) > 2 * self._top:
            self._rows = sorted(self._rows, key=self._rank)[: self._top]
        for name, column in self._trained.items() if row[ACCURACY] is not None else ():
            value = name in row["dropped_by"] if name in self._filters else row[name]
            column.append(np.nan if value is None else value)

    def _rank(self, row: Row) -> tuple[Any, ...]:
        """Smallest first, but most accurate first. Rows without the figure go last."""
        value: Any = str(row["args"]) if self._job.sort == "name" else row[self._job.sort or "index"]
        return value is None, 0 if value is None else -value if self._job.sort == ACCURACY else value, row["index"]

    def result(self) -> Screening:
        order = np.lexsort((self._trained["index"], self._trained[ACCURACY]))
        trained = {name: np.array(column)[order] for name, column in self._trained.items()}  # the worst first
        tenth, correlations = -(-len(order) // 10), {}
        for name in self._job.metrics if len(order) else ():
            is_known = ~np.isnan(trained[name])
            found = spearman(trained[name][is_known], trained[ACCURACY][is_known])
            correlations[name] = Correlation(found, int(is_known.sum()))
        filters = [
            Filter(name, self.counts[name], int(trained[name][::-1][:tenth].sum()), int(trained[name][:tenth].sum()))
            for name in self._filters
        ]
        trained["dropped"] = sum((trained[name] for name in self._filters), np.zeros(len(order))) > 0
        step = len(order) // _MOST_POINTS + 1
        return Screening(
            model=self._job.plan.name,
            candidates=self.counts["all"],
            kept=self.counts["kept"],
            dropped=self.counts["dropped"],
            failed=self.counts["failed"],
            metrics=self._job.metrics,
            sort=self._job.sort,
            rows=sorted(self._rows, key=self._rank)[: self._top],
            failures=self._failures,
            with_accuracy=len(order),
            tenth=tenth,
            correlations=correlations,
            filters=filters,
            sample={
                name: [None if np.isnan(value) else value for value in trained[name][::step].tolist()]
                for name in (ACCURACY, "dropped", *self._job.metrics)
            },
        )
