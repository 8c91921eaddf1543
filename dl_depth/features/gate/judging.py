"""Holds one profiled model to its entry in dldepth.yaml."""

import os
from pathlib import Path
from typing import TypeVar

from dl_depth.engine.loaders.onnx.refusals import is_onnx
from dl_depth.features.comparing.violations import require_same_inputs, violations
from dl_depth.features.confirming.result import Confirmation
from dl_depth.features.confirming.verdict import Verdict, judge_change, with_output_sizes_of
from dl_depth.features.diff.migration import migrate, outdated_figures
from dl_depth.features.diff.result import Change
from dl_depth.features.gate import rules
from dl_depth.features.gate.baseline import read_baseline, read_to_replace
from dl_depth.features.gate.config import Entry
from dl_depth.features.gate.plans import working_in
from dl_depth.features.gate.result import OUTDATED, ModelCheck
from dl_depth.features.mistakes.result import Mistake
from dl_depth.features.profile.limits import Limit
from dl_depth.features.profile.metrics import Architecture, architecture_of
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.report import Report, Violation
from dl_depth.features.profile.warnings import warnings_about
from dl_depth.features.shapes.merges import Problem, split_allowed
from dl_depth.support.errors import DlDepthError, listed

_DEPTHS = ("nominal_depth", "effective_depth", "shortest_depth", "gradient_depth")
_Located = TypeVar("_Located", Change, Problem, Confirmation, Mistake)
# The model in another revision, why it could not be profiled there, or None without --base.
Past = Architecture | DlDepthError | None


class Judge:
    """Gives the verdict on one entry. `place` is its file and line, and `folder` that of the config."""

    def __init__(self, entry: Entry, place: str, folder: Path, *, update: bool) -> None:
        self._entry = entry
        self._place = place
        self._folder = folder
        self._update = update
        self._limits = entry.limits.parsed()
        self._needs_past = any(limit.is_growth for limit in self._limits) or bool(entry.fail_on)
        self._is_frozen = bool(entry.baseline) and not self._limits and not entry.fail_on  # so any change fails
        self._unjudged = ModelCheck(entry.title, place, ok=False, limits=[str(limit) for limit in self._limits])

    def failure(self, error: DlDepthError) -> ModelCheck:
        """Returns the outcome for a model that could not be judged."""
        return self._unjudged._replace(error=str(error))

    def verdict(self, report: Report, plan: Plan, past: Past) -> ModelCheck:
        """Returns the outcome for this profile of the plan's model. Raises if it cannot be judged."""
        problems, _ = split_allowed(report.shapes.problems, self._entry.allow)
        outcome = self._unjudged._replace(
            inputs=report.inputs,
            problems=self._with_sources_from_here(problems),
            mistakes=self._with_sources_from_here([found for found in report.mistakes or () if not found.allowed]),
            warnings=warnings_about(report) + rules.misspelling_warnings(self._entry.forbid),
        )
        if report.mismatches:
            return outcome
        if not problems:
            self._require_something_to_check()
        model = architecture_of(report)
        earlier = self._earlier_model(model, past)
        if earlier is None:
            outcome = outcome._replace(violations=violations(self._limits_to_apply(model), model))
        else:
            outcome = self._compare(outcome, earlier, model, plan, is_against_file=past is None and not self._update)
        found = outcome.violations + rules.forbidden_uses(self._entry.forbid, report) + rules.unloadable_weights(report)
        return outcome._replace(
            ok=not found and not problems, totals=model.totals, violations=found, checkpoint=report.checkpoint
        )

    def _require_something_to_check(self) -> None:
        entry = self._entry
        checks_shapes = "allow" in entry.model_fields_set
        if not (self._limits or entry.baseline or entry.fail_on or entry.forbid or entry.weights or checks_shapes):
            raise DlDepthError(
                f"{self._place}: nothing to check. Add limits or a baseline, or `allow: []` to check shapes alone."
            )

    def _earlier_model(self, model: Architecture, past: Past) -> Architecture | None:
        """Returns what the model is compared with: that of another revision, its baseline, or None."""
        if isinstance(past, DlDepthError):
            if self._needs_past or self._is_frozen:
                raise past
            return None  # ceilings need no past, so a new model can be added
        if past is not None:
            if self._needs_past:
                require_same_inputs(past, model, "Change the input in a pull request of its own, with ceilings only.")
            return past
        if not self._entry.baseline:
            if self._needs_past:
                key = "fail_on" if self._entry.fail_on else "max_increase"
                raise DlDepthError(
                    f"{self._place}: {key} has nothing to compare with. Add a baseline, or pass --base REVISION."
                )
            return None
        path = self._folder / self._entry.baseline
        if self._update:
            return read_to_replace(path)
        baseline = read_baseline(path)
        require_same_inputs(baseline, model, "If that is meant, run `dldepth check --update` and commit the baseline.")
        return baseline

    def _compare(
        self, outcome: ModelCheck, stored: Architecture, model: Architecture, plan: Plan, *, is_against_file: bool
    ) -> ModelCheck:
        """Returns the outcome with what has changed since the stored model, and the limits and rules that it breaks."""
        with working_in(self._folder):
            verdict = judge_change(stored, model, plan)
        changes = self._with_sources_from_here(verdict.changes)
        verdict = verdict._replace(changes=changes, run=self._with_sources_from_here([verdict.run])[0])
        before = migrate(stored, model, changes)
        outdated = outdated_figures(stored, before) if is_against_file else []
        if verdict.run.outcome == "same":
            before = with_output_sizes_of(before, model)
        if verdict.is_identical and not changes:
            before = before._replace(totals=model.totals, layers=model.layers, returned=model.returned)
        found = self._violations(model, before, verdict)
        for metric in outdated:
            found = self._without_outdated_bounds(found, metric, stored, before)
        warnings = outcome.warnings
        if outdated:
            warnings = [*warnings, f"{OUTDATED} {listed(outdated)}. Run `dldepth check --update` on unchanged code."]
        is_complete = stored.age.has_run and stored.age.has_behaviour
        loads_weights = not is_onnx(plan.model)  # a file brings its own
        return outcome._replace(
            baseline=before.name,
            is_outdated=is_against_file and bool(changes or outdated or not is_complete),
            baseline_totals=before.totals,
            changes=changes,
            violations=found,
            warnings=warnings,
            existing_weights=verdict.existing_weights if loads_weights else None,
            keys=verdict.keys if loads_weights else None,
            run=verdict.run,
        )

    def _limits_to_apply(self, model: Architecture) -> list[Limit]:
        """Returns the entry's limits. --update accepts any growth, but raises if the next check could not judge it."""
        if not self._update:
            return self._limits
        violations(self._limits, model, model)
        return [limit for limit in self._limits if not limit.is_growth]

    def _violations(self, model: Architecture, before: Architecture, verdict: Verdict) -> list[Violation]:
        changes = verdict.changes
        if self._update:
            return violations(self._limits_to_apply(model), model, before, changes)
        lost_training = rules.lost_training(before, model)
        if self._is_frozen:
            return lost_training or rules.any_change(model, changes)
        broken_rules = rules.broken_rules(self._entry.fail_on, before, model, verdict)
        return violations(self._limits, model, before, changes) + lost_training + broken_rules

    def _without_outdated_bounds(
        self, found: list[Violation], metric: str, stored: Architecture, migrated: Architecture
    ) -> list[Violation]:
        """Returns the violations, less a floor or ceiling on a depth that only the new rules for paths have broken.

        That is one which the stored figure keeps, while the model's is the same as the stored one counted again.
        """
        if metric not in _DEPTHS:
            return found
        stored_figure = getattr(stored.totals, metric)
        bounds = [limit for limit in self._limits if limit.metric.name == metric and not limit.is_growth]
        kept = {limit.text for limit in bounds if not limit.is_past(stored_figure, limit.amount)}
        recounted = getattr(migrated.totals, metric)
        return [
            violation
            for violation in found
            if not (violation.metric == metric and violation.limit in kept and violation.value == recounted)
        ]

    def _with_sources_from_here(self, items: list[_Located]) -> list[_Located]:
        """Returns the items with their source lines relative to the working directory, and not to the config."""
        moved = []
        for item in items:
            if item.source and (self._folder / item.source.rpartition(":")[0]).exists():
                item = item._replace(source=Path(os.path.normpath(self._folder / item.source)).as_posix())
            moved.append(item)
        return moved
