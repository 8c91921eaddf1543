"""Runs the protocol on several models and seeds."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch

from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.failures import BuiltDifferently
from dl_depth.engine.capture.forward import forward_trace
from dl_depth.engine.capture.open_model import OpenModel
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.engine.graph.trace import Trace
from dl_depth.engine.loaders.inputs import Adjustments
from dl_depth.engine.loaders.loading import open_model
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.protocol import Protocol
from dl_depth.features.profile.report import Report
from dl_depth.features.profile.reporting import build_report
from dl_depth.features.profile.training_results import DataSummary, TrainingResults
from dl_depth.features.profile.training_runs import Epoch, Run, Training
from dl_depth.features.training.fingerprint import fingerprint
from dl_depth.features.training.images import ImageData, check_images, find_data, image_size
from dl_depth.features.training.loop import Trainer, class_scores
from dl_depth.features.training.ranks import Ranks, join_ranks
from dl_depth.features.training.run_folder import RunFiles, RunFolder, has_same_layers
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.progress import Progress, silent
from dl_depth.support.units import counted


class _RunKey(NamedTuple):
    """Which run of a study this is."""

    model: int  # a place among the plans
    seed: int


@dataclass
class Study:
    """Trains each planned model from each seed. Under torchrun, every rank makes one, and takes a share of the runs."""

    plans: Sequence[Plan]
    protocol: Protocol
    workers: int | None  # processes that load images
    progress: Progress
    log: Callable[[str], None]

    def run(self, data_name: str, seeds: int, out: Path, device_name: str | None) -> TrainingResults:
        """Trains whatever the folder `out` does not hold yet, and returns the results of all the runs."""
        with join_ranks() as ranks, ExitStack() as model_locks:
            is_first_rank = ranks.rank == 0
            self._device = ranks.device(device_name)
            self._training_progress = self.progress if is_first_rank else silent
            data = self._find_data(data_name, ranks)
            reports, fingerprints = self._check_models(data)
            summary = DataSummary(len(data.classes), len(data.train), len(data.test), check_images(data, self.progress))
            planned = TrainingResults(protocol=self.protocol, data=summary, models=reports)
            with ranks.first_on_each_machine():
                folder = RunFolder(out, planned, fingerprints, model_locks if is_first_rank else None)
            keys = [_RunKey(model, seed) for model in range(len(reports)) for seed in range(seeds)]
            share = self._finish_runs(list(ranks.share_of(keys)), reports, data, folder)
            runs = dict(sorted(ranks.gather(list(share.items()))))
            if is_first_rank:
                for key, run in runs.items():
                    folder.files(reports[key.model], key.seed).finish(run)  # other machines may not share this folder
                folder.write_results()
        trained = [
            report._replace(training=Training.of([runs[_RunKey(model, seed)] for seed in range(seeds)]))
            for model, report in enumerate(reports)
        ]
        return planned._replace(models=trained)

    def _find_data(self, name: str, ranks: Ranks) -> ImageData:
        with ranks.first_on_each_machine():
            data = find_data(name, self.protocol.limit)
        if data.skipped and ranks.rank == 0:
            strays = listed(map(str, data.skipped), most=3)
            self.log(f"Skipped {counted(len(data.skipped), 'stray file')}: {strays}.")
        return data

    @contextmanager
    def _open(self, plan: Plan, data: ImageData) -> Iterator[tuple[OpenModel, Trace]]:
        """Yields the model, fitted to the data's classes and the protocol's image size, and its forward pass."""
        with open_model(plan.request, Adjustments(len(data.classes), self.protocol.size)) as model:
            yield model, forward_trace(model)

    def _check_models(self, data: ImageData) -> tuple[list[Report], list[dict[str, str]]]:
        """Checks that every model suits the data, before any is trained. Returns their reports and fingerprints."""
        reports: list[Report] = []
        fingerprints = []
        for plan in self.plans:
            with self._open(plan, data) as (model, trace):
                report = build_report(trace, model.name, model.args)
                module, _ = model.ready_to_run(CPU, "Training")
                fingerprints.append(fingerprint(module, model.loaded.factory()))
                del module  # or its weights would stay in memory beside the next model's
            _require_image_classifier(report, trace, len(data.classes))
            if any(report.model == other.model for other in reports):
                raise DlDepthError(f"{report.model} is given twice. Name each model once, and use --seeds for repeats.")
            reports.append(report)
        return reports, fingerprints

    def _finish_runs(
        self, keys: list[_RunKey], reports: list[Report], data: ImageData, folder: RunFolder
    ) -> dict[_RunKey, Run]:
        """Returns these runs: read from the folder if they are finished, and trained if not."""
        files = {key: folder.files(reports[key.model], key.seed) for key in keys}
        runs = {key: run for key in keys if (run := files[key].load_finished())}
        waiting = [key for key in keys if key not in runs]
        clock = _TimeLeft([reports[key.model].macs.total for key in waiting], self.protocol.epochs)
        for key in waiting:
            runs[key] = self._train(key, reports[key.model], data, files[key], clock)
            folder.write_results()
        return runs

    def _train(self, key: _RunKey, report: Report, data: ImageData, files: RunFiles, clock: "_TimeLeft") -> Run:
        """Trains one model from one seed, and logs each epoch."""
        with self._open(self.plans[key.model], data) as (model, trace):
            if not has_same_layers(build_report(trace, model.name, model.args), report):
                raise BuiltDifferently(model.name)
            name = f"{model.name}, seed {key.seed}"

            def on_step(epochs_done: float) -> None:
                clock.advance(epochs_done)
                self._training_progress(name, clock.done, clock.total)

            def on_epoch(epoch: Epoch, seconds: float) -> None:
                if epoch.train_loss is not None:
                    self.log(
                        f"{name}, epoch {epoch.epoch}/{self.protocol.epochs}: loss {epoch.train_loss:.3f}, "
                        f"accuracy {epoch.accuracy:.1%}, {seconds:.0f} s; {clock.estimate()} left"
                    )

            try:
                with model.wrap_user_errors(f"Training {name}"):
                    trainer = Trainer(model, trace, data, self.protocol, self._device, self.workers, on_step, on_epoch)
                    run = trainer.run(key.seed, files)
            except (MemoryError, torch.OutOfMemoryError) as error:
                raise DlDepthError(f"{name} does not fit in memory. Use a smaller --batch-size or --size.") from error
        clock.end_run()
        if run.diverged:
            self.log(f"{name} diverged in epoch {len(run.epochs)}.")
        return run


def _require_image_classifier(report: Report, trace: Trace, classes: int) -> None:
    """Raises unless the model takes images, and gives a score for each class."""
    image_size(report.model, report.inputs)
    outputs = [trace.values[value] for value in trace.outputs]
    if class_scores(outputs, classes) is None:
        raise DlDepthError(
            f"{report.model} gives {listed(show_shape(output.shape) for output in outputs) or 'no tensor'}, "
            f"but the data has {classes} classes. Set its number of classes with --arg."
        )


class _TimeLeft:
    """Estimates the time left, taking an epoch to cost in proportion to the model's MACs."""

    def __init__(self, macs_of_runs: list[int], epochs: int) -> None:
        self._epoch_costs = [max(macs, 1) for macs in macs_of_runs]  # of the current run, and those after it
        self._epochs = epochs
        self._started = time.monotonic()
        self._epochs_done: float | None = None  # of the current run; None before its first step
        self.done = 0.0
        self.total = float(sum(self._epoch_costs) * epochs)

    def advance(self, epochs_done: float) -> None:
        """Notes how far the current run has got."""
        epoch_cost = self._epoch_costs[0]
        if self._epochs_done is None:  # epochs resumed from a checkpoint took no time
            self._epochs_done = max(math.ceil(epochs_done) - 1, 0)
            self.total -= self._epochs_done * epoch_cost
        self.done += (epochs_done - self._epochs_done) * epoch_cost
        self._epochs_done = epochs_done

    def end_run(self) -> None:
        """Moves on to the next run. The epochs that a diverged run never reached leave the total."""
        epochs_not_run = self._epochs - (self._epochs_done or 0)
        self.total -= epochs_not_run * self._epoch_costs.pop(0)
        self._epochs_done = None

    def estimate(self) -> timedelta:
        elapsed = time.monotonic() - self._started
        return timedelta(seconds=round(elapsed * max(self.total / self.done - 1, 0)))
