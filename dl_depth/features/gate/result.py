"""What `check` returns."""

from dl_depth.engine.graph.shapes import Input
from dl_depth.features.checkpoints.keys import Keys
from dl_depth.features.checkpoints.result import Checkpoint
from dl_depth.features.confirming.result import Confirmation
from dl_depth.features.diff.result import Change
from dl_depth.features.mistakes.result import Mistake
from dl_depth.features.profile.metrics import Totals
from dl_depth.features.profile.report import Violation
from dl_depth.features.shapes.merges import Problem
from dl_depth.output.result import Result
from dl_depth.support.records import Record

# The start of the warning about stored figures that cannot be compared as they stand.
OUTDATED = "The baseline was measured by earlier rules, so these of its figures are outdated:"


class ModelCheck(Record, frozen=True):
    """The outcome for one entry of the config. With an `error`, the model could not be judged."""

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
    mistakes: list[Mistake] = []  # if there is a limit on them
    run: Confirmation | None = None  # what running both models has shown


class CheckResult(Result, frozen=True, kw_only=True):
    """The outcome for each model, and the baselines that were written."""

    ok: bool
    models: list[ModelCheck]
    written: list[str]

    view = "dl_depth.features.gate.view"
