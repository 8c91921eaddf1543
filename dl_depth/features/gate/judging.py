"""Holds one profiled model to its entry in dldepth.yaml."""

import os
from pathlib import Path
from typing import TypeVar

from dl_depth.features.comparing.violations import require_same_inputs, violations, with_field_of
from dl_depth.features.diff.changes import diff
from dl_depth.features.diff.result import Change
from dl_depth.features.diff.weights import existing_weights
from dl_depth.features.gate.baseline import read_baseline, read_to_replace
from dl_depth.features.gate.config import Entry
from dl_depth.features.gate.result import ModelCheck
from dl_depth.features.gate.rules import any_change, broken_rules, doubtful_names, forbidden, lost_training, unloadable
from dl_depth.features.profile.metrics import Architecture, architecture_of
from dl_depth.features.profile.report import Report, Violation
from dl_depth.features.profile.warnings import warnings_about
from dl_depth.features.shapes.merges import Problem, split_allowed
from dl_depth.support.errors import DlDepthError

_Located = TypeVar("_Located", Change, Problem)
# The model in another revision, why it could not be profiled there, or None without --base.
Past = Architecture | DlDepthError | None


class Judge:
    def __init__(self, entry: Entry, place: str, folder: Path, *, update: bool) -> None:
        self._entry, self._place, self._folder, self._update = entry, place, folder, update
        self._limits = entry.limits.parsed()
        self._needs_past = any(limit.is_growth for limit in self._limits) or bool(entry.fail_on)
        self._is_frozen = bool(entry.baseline) and not self._limits and not entry.fail_on
        self.blank = ModelCheck(entry.title, place, False, list(map(str, self._limits)))

    def verdict(self, report: Report, past: Past) -> ModelCheck:
        entry, model = self._entry, architecture_of(report)
        problems = self._from_here(split_allowed(report.shapes.problems, entry.allow)[0])
        warnings = warnings_about(report) + doubtful_names(entry.forbid)
        outcome = self.blank._replace(inputs=report.inputs, problems=problems, warnings=warnings)
        if report.mismatches:
            return outcome
        checks_shapes = problems or "allow" in entry.model_fields_set
        if not (self._limits or entry.baseline or entry.fail_on or entry.forbid or entry.weights or checks_shapes):
            raise DlDepthError(
                f"{self._place}: nothing to check. Add limits or a baseline, or `allow: []` to check shapes alone."
            )
        before = self._before(model, past)
        changes = self._from_here(diff(before, model)) if before else []
        before = before and with_field_of(model, before, changes)
        found = self._violations(model, before, changes) + forbidden(entry.forbid, report) + unloadable(report)
        verdict, keys = existing_weights(before, model, changes) if before else (None, None)
        lacks_facts = before and (before.behaviour is None)
        is_against_file = before is not None and past is None and not self._update
        return outcome._replace(
            ok=not found and not problems,
            totals=model.totals,
            baseline=before.name if before else None,
            is_outdated=is_against_file and bool(changes or lacks_facts),
            baseline_totals=before.totals if before else None,
            changes=changes,
            violations=found,
            existing_weights=verdict,
            keys=keys,
            checkpoint=report.checkpoint,
        )

    def _before(self, model: Architecture, past: Past) -> Architecture | None:
        entry = self._entry
        if isinstance(past, DlDepthError):
            if self._needs_past or self._is_frozen:
                raise past
            return None  # ceilings need no past, so a new model can be added
        if past:
            if self._needs_past:
                require_same_inputs(past, model, "Change the input in a pull request of its own, with ceilings only.")
            return past
        if not entry.baseline:
            if self._needs_past:
                lack = "fail_on" if entry.fail_on else "max_increase"
                raise DlDepthError(
                    f"{self._place}: {lack} has nothing to compare with. Add a baseline, or pass --base REVISION."
                )
            return None
        if self._update:
            return read_to_replace(self._folder / entry.baseline)
        before = read_baseline(self._folder / entry.baseline)
        require_same_inputs(before, model, "If that is meant, run `dldepth check --update` and commit the baseline.")
        return before

    def _violations(self, model: Architecture, before: Architecture | None, changes: list[Change]) -> list[Violation]:
        if self._update:
            violations(self._limits, model, model)  # raises if the next check could not judge them
            return violations([limit for limit in self._limits if not limit.is_growth], model, before, changes)
        lost = lost_training(before, model) if before else []
        if self._is_frozen:
            return lost or any_change(model, changes)
        broken = broken_rules(self._entry.fail_on, before, model, changes) if before else []
        return violations(self._limits, model, before, changes) + lost + broken

    def _from_here(self, items: list[_Located]) -> list[_Located]:
        """Source lines were found relative to the config."""
        return [
            item._replace(source=Path(os.path.normpath(self._folder / item.source)).as_posix())
            if item.source and (self._folder / item.source.rpartition(":")[0]).exists()
            else item
            for item in items
        ]
