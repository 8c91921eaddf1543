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
    def __init__(self, folder: Path, seed: int) -> None:
        self._record = folder / f"seed{seed}.json"
        self._checkpoint, self._weights = self._record.with_suffix(".checkpoint"), self._record.with_suffix(".pt")

    def finished(self) -> Run | None:
        return load_stored(_SavedRun, self._record, "a training run").run if self._record.exists() else None

    def load_checkpoint(self) -> dict[str, Any] | None:
        try:
            return torch.load(self._checkpoint, "cpu", weights_only=True) if self._checkpoint.exists() else None
        except Exception as error:
            raise DlDepthError(f"{self._checkpoint} is damaged. Delete it to start that run again.") from error

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        _save(self._checkpoint, state)

    def finish(self, run: Run, weights: dict[str, Any] | None = None) -> None:
        if weights:
            _save(self._weights, weights)
        write_text(self._record, _SavedRun(run=run).to_json())
        self._checkpoint.unlink(missing_ok=True)


def _save(path: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch's own writer reports a full disk as an internal error
    torch.save(state, buffer)
    write_bytes(path, buffer.getbuffer())


class RunFolder:
    """Holds runs of one protocol on one data set, and refuses any other."""

    def __init__(
        self, root: Path, planned: TrainingResults, fingerprints: list[dict[str, str]], claims: ExitStack | None
    ) -> None:
        """Until `claims` closes, no other command may train these models here."""
        self._root, self._planned = root, planned
        self._results = root / "results.json"
        with self._locked(".results"):
            for report in planned.models if claims else ():
                claims.enter_context(self._locked(f".{self._folder(report).name}", report.model))  # type: ignore[union-attr]
            self._open(fingerprints)

    @contextmanager
    def _locked(self, name: str, model: str | None = None) -> Iterator[None]:
        """A model's lock is held for hours, so nobody waits for that one."""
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

    def _open(self, fingerprints: list[dict[str, str]]) -> None:
        root, planned = self._root, self._planned
        if self._results.exists():
            earlier = load_stored(TrainingResults, self._results, "training results")
            before, now = (asdict(results.protocol) | {"data": results.data} for results in (earlier, planned))
            if differences := [_difference(name, before[name], now[name]) for name in now if before[name] != now[name]]:
                raise DlDepthError(f"{root} holds runs made with {listed(differences)}. Choose another --out.")
        elif any(root.glob("*/seed*.*")):
            raise DlDepthError(f"{root} holds runs, but no results.json to give their settings. Choose another --out.")
        for report, own in zip(planned.models, fingerprints, strict=True):
            folder = self._folder(report)
            if any(folder.glob("seed*.*")):
                trained = load_stored(Report, folder / "profile.json", "a dldepth report")
                settings = load_stored(_SavedSettings, folder / "settings.json", "a model's settings").settings
                has_other_layers = architecture(trained) != architecture(report)
                if changed := "its layers" if has_other_layers else first_difference(settings, own):
                    raise DlDepthError(
                        f"{folder} holds runs of another architecture named {report.model}; "
                        f"it differs in {changed}. Choose another --out."
                    )
        if not self._results.exists():
            write_text(self._results, planned._replace(models=[]).to_json())
        for report, own in zip(planned.models, fingerprints, strict=True):
            write_text(self._folder(report) / "profile.json", report.to_json())
            write_text(self._folder(report) / "settings.json", _SavedSettings(settings=own).to_json())

    def _folder(self, report: Report) -> Path:
        plain = re.sub(r"[^a-z0-9_]+", "-", report.model.lower()).strip("-")[-60:]
        own_args = {name: value for name, value in report.args.items() if name not in ("num_classes", "input")}
        if plain == report.model and not own_args:
            return self._root / plain
        return self._root / f"{plain}-{hashlib.sha256(repr((report.model, own_args)).encode()).hexdigest()[:6]}"

    def files(self, report: Report, seed: int) -> RunFiles:
        return RunFiles(self._folder(report), seed)

    def write_results(self) -> None:
        """With every finished run in the folder, whichever command made it."""
        with self._locked(".results"):
            write_text(self._results, self._planned._replace(models=self._trained()).to_json())

    def _trained(self) -> list[Report]:
        models = []
        planned = [self._folder(report) for report in self._planned.models]
        for folder in dict.fromkeys([*planned, *(file.parent for file in sorted(self._root.glob("*/profile.json")))]):
            seeds = sorted(int(file.stem[4:]) for file in folder.glob("seed*.json") if file.stem[4:].isdigit())
            if runs := [run for seed in seeds if (run := RunFiles(folder, seed).finished())]:
                report = load_stored(Report, folder / "profile.json", "a dldepth report")
                models.append(report._replace(training=Training.of(runs)))
        return models


def _difference(name: str, before: Any, now: Any) -> str:
    return "other images" if name == "data" else f"{name.replace('_', ' ')} {before} (now {now})"


def architecture(report: Report) -> Any:
    """What defines the model. Figures that are worked out from it, such as depth, may change with a release."""
    layers = [(layer.name, layer.type, layer.op, layer.settings, layer.output_shape) for layer in report.layers]
    return report.args, report.inputs, layers
