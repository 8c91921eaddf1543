"""What `compare` returns."""

from typing import Any

from dl_depth.features.checkpoints.keys import Keys
from dl_depth.features.confirming.result import Confirmation
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.metrics import Totals
from dl_depth.features.profile.report import Report, Violation
from dl_depth.output.result import Result
from dl_depth.support.records import Record


class FailedModel(Record, frozen=True):
    """A model that could not be profiled, and why."""

    model: str
    error: str


class DropReason(Record, frozen=True):
    """Why a filter dropped a model. It reads as a `Violation`, but a model that lacks the figure has no numbers."""

    metric: str
    model: str
    limit: str
    value: float | None
    allowed: float | None
    baseline: float | None
    modules: list[str]
    message: str


class SweepPoint(Record, frozen=True):
    """The model that one row of a sweep is of, and the values that it was given."""

    model: str
    values: dict[str, Any]


class Comparison(Result, frozen=True, kw_only=True):
    """Models side by side, and for two of them what changed.

    Changes are measured from `reference`, the first model given, even if sorting moved it or --keep dropped it.
    """

    models: list[Report]
    reference: str
    reference_totals: Totals
    is_diff: bool
    changes: list[Change]
    limits: list[str]
    violations: list[Violation]
    dropped: list[DropReason]  # the first reason why --keep dropped each model
    failures: list[FailedModel]
    dropped_totals: dict[str, Totals] = {}  # by model
    budgets: dict[str, float] = {}  # by metric, the ceilings of --keep and --fail-on
    sweep: dict[str, SweepPoint] = {}  # by the name of its row
    columns: list[str] = []  # those that were chosen
    sort: str | None = None
    is_reversed: bool = False  # sorting has put the second model of a diff first
    existing_weights: str | None = None  # for a diff: same, changed or incompatible
    keys: Keys | None = None  # how the first model's weights differ from the second's
    run: Confirmation | None = None  # what running both models has shown
    across_export: bool = False  # an exporter lies between the two, so only what survives any export was compared

    view = "dl_depth.features.comparing.view"

    @property
    def pair(self) -> list[Report]:
        """Returns, for a diff, the model before and the model after."""
        return self.models[::-1] if self.is_reversed else self.models
