"""What `compare` and `check` return."""

from typing import Any

from dl_depth.engine.graph.shapes import Input
from dl_depth.features.checkpoints.keys import Keys
from dl_depth.features.profile.behaviour import Checkpoint
from dl_depth.features.profile.metrics import Totals
from dl_depth.features.profile.report import Report, Violation
from dl_depth.features.shapes.merges import Problem
from dl_depth.output.result import Result
from dl_depth.support.records import Record


class Change(Record, frozen=True):
    """`kind` is added, removed, changed, renamed or rewired. `module` is the new path, unless it was removed."""

    kind: str
    module: str
    detail: str
    params: int = 0
    macs: int = 0
    nominal_depth: int | None = 0
    effective_depth: float | None = 0.0
    previous_module: str | None = None
    layers: tuple[str, ...] = ()  # of the second model
    removed_layers: tuple[str, ...] = ()  # of the first
    source: str | None = None
    loses_shortcut: bool = False  # and keeps the layers that it went around
    in_training: bool = False  # eval mode does not show it
    only_of_input: bool = False  # the model was given another size, and is as it was

    @property
    def flops(self) -> int:
        return 2 * self.macs


class Failure(Record, frozen=True):
    model: str
    error: str


class SweepPoint(Record, frozen=True):
    model: str
    values: dict[str, Any]


class Comparison(Result, frozen=True, kw_only=True):
    """Changes are measured from `reference`, the first model given, even if sorting moved it or --keep dropped it."""

    models: list[Report]
    reference: str
    reference_totals: Totals
    is_diff: bool
    changes: list[Change]
    limits: list[str]
    violations: list[Violation]
    dropped: list[Violation]  # the first reason why --keep dropped each model
    failures: list[Failure]
    dropped_totals: dict[str, Totals] = {}  # by model
    budgets: dict[str, float] = {}  # by metric, the ceilings of --keep and --fail-on
    sweep: dict[str, SweepPoint] = {}  # by the name of its row
    columns: list[str] = []  # those that were chosen
    sort: str | None = None
    is_reversed: bool = False  # sorting has put the second model of a diff first
    existing_weights: str | None = None  # for a diff: same, changed or incompatible
    keys: Keys | None = None  # how the first model's weights differ from the second's

    view = "dl_depth.features.comparing.view"

    @property
    def pair(self) -> list[Report]:
        """For a diff, the model before and the model after."""
        return self.models[::-1] if self.is_reversed else self.models


class ModelCheck(Record, frozen=True):
    """With an `error`, the model could not be judged."""

    model: str
    place: str  # the file and line of its entry
    ok: bool
    limits: list[str]
    inputs: list[Input] = []
    totals: Totals | None = None
    baseline: str | None = None
    is_outdated: bool = False  # --update would write something new into its baseline
    baseline_totals: Totals | None = None
    changes: list[Change] = []
    violations: list[Violation] = []
    problems: list[Problem] = []
    warnings: list[str] = []
    error: str | None = None
    existing_weights: str | None = None
    keys: Keys | None = None
    checkpoint: Checkpoint | None = None


class CheckResult(Result, frozen=True, kw_only=True):
    ok: bool
    models: list[ModelCheck]
    written: list[str]

    view = "dl_depth.features.gate.view"
