"""The folder that training writes: checkpoints, finished runs, and the results of them all.

results.json            the settings, and every finished run
MODEL/profile.json      the architecture that was trained
MODEL/settings.json     what else its training depends on
MODEL/seed0.checkpoint  an unfinished run, after its last whole epoch
MODEL/seed0.json, .pt   a finished run, and its weights
"""

import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from dl_depth.features.profile.report import Report
from dl_depth.features.profile.training_results import TrainingResults
from dl_depth.features.profile.training_runs import Run, Training
from dl_depth.features.training.fingerprint import first_difference
from dl_depth.output.result import Result
from dl_depth.output.stored import load_stored
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.files import write_bytes, write_text


class _SavedRun(Result, frozen=True, kw_only=True):
    run: Run


class _SavedSettings(Result, frozen=True, kw_only=True):
    settings: dict[str, str]


class RunFiles:
    """The files of one model's run from one seed."""

    def __init__(self, folder: Path, seed: int) -> None:
        self._record = folder / f"seed{seed}.json"
        self._checkpoint = self._record.with_suffix(".checkpoint")
        self._weights = self._record.with_suffix(".pt")

    def load_finished(self) -> Run | None:
        """Returns the run, or None if it is not finished."""
        if not self._record.exists():
            return None
        return load_stored(_SavedRun, self._record, "a training run").run

    def load_checkpoint(self) -> dict[str, Any] | None:
        try:
            return torch.load(self._checkpoint, "cpu", weights_only=True) if self._checkpoint.exists() else None
        except Exception as error:
            raise DlDepthError(f"{self._checkpoint} is damaged. Delete it to start that run again.") from error

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        _save_tensors(self._checkpoint, state)

    def finish(self, run: Run, weights: dict[str, Any] | None = None) -> None:
        """Saves the finished run and its weights, and deletes its checkpoint."""
        if weights:
            _save_tensors(self._weights, weights)
        write_text(self._record, _SavedRun(run=run).to_json())
        self._checkpoint.unlink(missing_ok=True)


def _save_tensors(path: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch's own writer reports a full disk as an internal error
    torch.save(state, buffer)
    write_bytes(path, buffer.getbuffer())


class RunFolder:
    """Holds runs of one protocol on one data set, and refuses any other."""

    def __init__(
        self, root: Path, planned: TrainingResults, fingerprints: list[dict[str, str]], model_locks: ExitStack | None
    ) -> None:
        """Checks what the folder holds against what is planned, and records the plan there.

        Until `model_locks` closes, no other command may train these models here.
        """
        self._root = root
        self._planned = planned
        self._results = root / "results.json"
        with self._lock(".results"):
            if model_locks is not None:
                for report in planned.models:
                    model_locks.enter_context(self._lock(f".{self._folder_of(report).name}", report.model))
            self._require_same_protocol_and_data()
            for report, fingerprint in zip(planned.models, fingerprints, strict=True):
                self._require_same_model(report, fingerprint)
            self._write_plan(fingerprints)

    def files(self, report: Report, seed: int) -> RunFiles:
        return RunFiles(self._folder_of(report), seed)

    def write_results(self) -> None:
        """Writes results.json with every finished run in the folder, whichever command made it."""
        with self._lock(".results"):
            write_text(self._results, self._planned._replace(models=self._trained_models()).to_json())

    @contextmanager
    def _lock(self, name: str, model: str | None = None) -> Iterator[None]:
        """Holds a lock in the folder. That of a `model` is held for hours, so this raises rather than wait for it."""
        with ExitStack() as stack:
            try:
                self._root.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self._root / f"{name}.lock", timeout=0 if model else -1))
            except Timeout as error:
                raise DlDepthError(
                    f"Another command is training {model} in {self._root}. Wait for it, or choose another --out."
                ) from error
            except OSError as error:
                raise DlDepthError(f"Cannot write in {self._root}: {error.strerror}. Choose another --out.") from error
            yield

    def _require_same_protocol_and_data(self) -> None:
        root = self._root
        if self._results.exists():
            earlier = load_stored(TrainingResults, self._results, "training results")
            if differences := _describe_differences(earlier, self._planned):
                raise DlDepthError(f"{root} holds runs made with {listed(differences)}. Choose another --out.")
        elif any(root.glob("*/seed*.*")):
            raise DlDepthError(f"{root} holds runs, but no results.json to give their settings. Choose another --out.")

    def _require_same_model(self, report: Report, fingerprint: dict[str, str]) -> None:
        """Raises if the folder holds runs of a different model under this one's name."""
        folder = self._folder_of(report)
        if not any(folder.glob("seed*.*")):
            return
        trained = _load_profile(folder)
        settings = load_stored(_SavedSettings, folder / "settings.json", "a model's settings").settings
        changed = first_difference(settings, fingerprint) if has_same_layers(trained, report) else "its layers"
        if changed:
            raise DlDepthError(
                f"{folder} holds runs of another architecture named {report.model}; "
                f"it differs in {changed}. Choose another --out."
            )

    def _write_plan(self, fingerprints: list[dict[str, str]]) -> None:
        if not self._results.exists():
            write_text(self._results, self._planned._replace(models=[]).to_json())
        for report, fingerprint in zip(self._planned.models, fingerprints, strict=True):
            folder = self._folder_of(report)
            write_text(folder / "profile.json", report.to_json())
            write_text(folder / "settings.json", _SavedSettings(settings=fingerprint).to_json())

    def _folder_of(self, report: Report) -> Path:
        """Returns a model's folder: its name, with a hash if that had to be simplified or the model has arguments."""
        plain_name = re.sub(r"[^a-z0-9_]+", "-", report.model.lower()).strip("-")[-60:]
        chosen_args = {name: value for name, value in report.args.items() if name not in ("num_classes", "input")}
        if plain_name == report.model and not chosen_args:
            return self._root / plain_name
        digest = hashlib.sha256(repr((report.model, chosen_args)).encode()).hexdigest()[:6]
        return self._root / f"{plain_name}-{digest}"

    def _trained_models(self) -> list[Report]:
        """Returns each model that has a finished run here, with its runs. This command's models come first."""
        planned_folders = [self._folder_of(report) for report in self._planned.models]
        all_folders = [file.parent for file in sorted(self._root.glob("*/profile.json"))]
        models = []
        for folder in dict.fromkeys(planned_folders + all_folders):
            if runs := _finished_runs(folder):
                models.append(_load_profile(folder)._replace(training=Training.of(runs)))
        return models


def _load_profile(folder: Path) -> Report:
    return load_stored(Report, folder / "profile.json", "a dldepth report")


def _finished_runs(folder: Path) -> list[Run]:
    """Returns the finished runs in a model's folder, in the order of their seeds."""
    numbers = [file.stem.removeprefix("seed") for file in folder.glob("seed*.json")]
    seeds = sorted(int(number) for number in numbers if number.isdigit())
    return [run for seed in seeds if (run := RunFiles(folder, seed).load_finished())]


def _describe_differences(earlier: TrainingResults, planned: TrainingResults) -> list[str]:
    """Returns a phrase for each way in which the earlier runs' protocol or data differ from the planned."""
    before = asdict(earlier.protocol)
    differences = [
        f"{name.replace('_', ' ')} {before[name]} (now {now})"
        for name, now in asdict(planned.protocol).items()
        if before[name] != now
    ]
    if earlier.data != planned.data:
        differences.append("other images")
    return differences


def has_same_layers(first: Report, second: Report) -> bool:
    """Returns whether two reports have the same arguments, inputs and layers.

    Figures that are worked out from those, such as depth, are left out, since they may change with a release.
    """

    def definition(report: Report) -> object:
        layers = [(layer.name, layer.type, layer.op, layer.settings, layer.output_shape) for layer in report.layers]
        return report.args, report.inputs, layers

    return definition(first) == definition(second)
