"""What `compare --candidates` returns."""

from typing import Any

from dl_depth.output.result import Result
from dl_depth.support.records import Record

Row = dict[str, Any]  # index, args, accuracy, each metric, uncounted, dropped_by and error


class Correlation(Record, frozen=True):
    """How well one metric ranks the candidates by accuracy."""

    spearman: float | None  # None for under three candidates, or if either figure never varies
    candidates: int  # that have both figures


class FilterEffect(Record, frozen=True):
    """How many candidates one filter dropped, and how accurate those were."""

    limit: str
    dropped: int
    of_best: int  # how many of the most accurate tenth it dropped
    of_worst: int


class Screening(Result, frozen=True, kw_only=True):
    """A summary of a search space: its top rows, and what its metrics and filters are worth against accuracy."""

    model: str
    candidates: int
    kept: int
    dropped: int
    failed: int
    metrics: list[str]
    sort: str | None
    rows: list[Row]  # the first of those that were kept
    failures: list[Row]  # the first few
    with_accuracy: int
    tenth: int  # of those with an accuracy, rounded up
    correlations: dict[str, Correlation]  # of each metric with accuracy
    filters: list[FilterEffect]
    sample: dict[str, list[Any]]  # for plots: figures of some candidates, spread evenly over the accuracies

    view = "dl_depth.features.comparing.screening.view"
