"""Runs the protocol on several models and seeds."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch

from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.failures import BuiltDifferently
from dl_depth.engine.capture.forward import forward_trace
from dl_depth.engine.capture.open_model import OpenModel
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.engine.graph.trace import Trace
from dl_depth.engine.loaders.inputs import Fit
from dl_depth.engine.loaders.loading import open_model
from dl_depth.features.profile.plan import Plan
from dl_depth.features.profile.protocol import Protocol
from dl_depth.features.profile.report import Report
from dl_depth.features.profile.reporting import build_report
from dl_depth.features.profile.training_results import DataSummary, TrainingResults
from dl_depth.features.profile.training_runs import Epoch, Run, Training
from dl_depth.features.training import ranks as torchrun
from dl_depth.features.training.fingerprint import fingerprint
from dl_depth.features.training.images import ImageData, check_images, find_data, image_size
from dl_depth.features.training.loop import Trainer, class_scores
from dl_depth.features.training.run_folder import RunFiles, RunFolder, architecture
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.progress import Progress, silent
from dl_depth.support.units import counted


@dataclass
class Study:
    plans: Sequence[Plan]
    protocol: Protocol
    workers: int | None
    progress: Progress
    log: Callable[[str], None]

    def run(self, data_name: str, seeds: int, out: Path, device_name: str | None) -> TrainingResults:
        with torchrun.joined() as ranks, ExitStack() as claims:
            self._device, self._bar = ranks.device(device_name), self.progress if ranks.rank == 0 else silent
            with ranks.first_on_each_machine():
                data = find_data(data_name, self.protocol.limit)
            if data.skipped and ranks.rank == 0:
                strays = listed(map(str, data.skipped), most=3)
                self.log(f"Skipped {counted(len(data.skipped), 'stray file')}: {strays}.")
            reports, fingerprints = self._profiles(data)
            summary = DataSummary(len(data.classes), len(data.train), len(data.test), check_images(data, self.progress))
            planned = TrainingResults(protocol=self.protocol, data=summary, models=reports)
            with ranks.first_on_each_machine():
                folder = RunFolder(out, planned, fingerprints, claims if ranks.rank == 0 else None)
            jobs = list(ranks.share_of((index, seed) for index in range(len(reports)) for seed in range(seeds)))
            runs = {(index, seed): folder.files(reports[index], seed).finished() for index, seed in jobs}
            waiting = [job for job in jobs if runs[job] is None]
            clock = _Clock([reports[index].macs.total for index, _ in waiting], self.protocol.epochs)
            for index, seed in waiting:
                files = folder.files(reports[index], seed)
                runs[index, seed] = self._train((index, seed), reports[index], data, files, clock)
                folder.write_results()
            finished = {job: run for job, run in sorted(ranks.gather(list(runs.items()))) if run}
            if ranks.rank == 0:
                for (index, seed), run in finished.items():
                    folder.files(reports[index], seed).finish(run)  # other machines may not share this folder
                folder.write_results()
        trainings = (Training.of([finished[index, seed] for seed in range(seeds)]) for index in range(len(reports)))
        return planned._replace(models=[report._replace(training=next(trainings)) for report in reports])

    @contextmanager
    def _opened(self, index: int, data: ImageData) -> Iterator[tuple[OpenModel, Trace]]:
        fit = Fit(len(data.classes), self.protocol.size)
        with open_model(self.plans[index].request, fit) as model:
            yield model, forward_trace(model)

    def _profiles(self, data: ImageData) -> tuple[list[Report], list[dict[str, str]]]:
        """Every model is checked before any is trained."""
        reports: list[Report] = []
        fingerprints = []
        for index in range(len(self.plans)):
            with self._opened(index, data) as (model, trace):
                report = build_report(trace, model.name, model.args)
                fingerprints.append(fingerprint(model.ready_to_run(CPU, "Training")[0], model.loaded.factory()))
            image_size(report.model, report.inputs)
            outputs = [trace.values[value] for value in trace.outputs]
            if class_scores(outputs, len(data.classes)) is None:
                raise DlDepthError(
                    f"{report.model} gives {listed(show_shape(output.shape) for output in outputs) or 'no tensor'}, "
                    f"but the data has {len(data.classes)} classes. Set its number of classes with --arg."
                )
            if any(report.model == other.model for other in reports):
                raise DlDepthError(f"{report.model} is given twice. Name each model once, and use --seeds for repeats.")
            reports.append(report)
        return reports, fingerprints

    def _train(self, job: tuple[int, int], report: Report, data: ImageData, files: RunFiles, clock: "_Clock") -> Run:
        index, seed = job
        with self._opened(index, data) as (model, trace):
            if architecture(build_report(trace, model.name, model.args)) != architecture(report):
                raise BuiltDifferently(model.name)
            name = f"{model.name}, seed {seed}"

            def on_step(epochs: float) -> None:
                clock.advance(epochs)
                self._bar(name, clock.done, clock.total)

            def on_epoch(epoch: Epoch, seconds: float) -> None:
                if epoch.train_loss is not None:
                    self.log(
                        f"{name}, epoch {epoch.epoch}/{self.protocol.epochs}: loss {epoch.train_loss:.3f}, "
                        f"accuracy {epoch.accuracy:.1%}, {seconds:.0f} s; {clock.left()} left"
                    )

            try:
                with model.blamed(f"Training {name}"):
                    trainer = Trainer(model, trace, data, self.protocol, self._device, self.workers, on_step, on_epoch)
                    run = trainer.run(seed, files)
            except (MemoryError, torch.OutOfMemoryError) as error:
                raise DlDepthError(f"{name} does not fit in memory. Use a smaller --batch-size or --size.") from error
        clock.next_run()
        if run.diverged:
            self.log(f"{name} diverged in epoch {len(run.epochs)}.")
        return run


class _Clock:
    """Estimates the time left, taking an epoch to cost in proportion to the model's MACs."""

    def __init__(self, costs: list[int], epochs: int) -> None:
        self._costs, self._epochs = [max(cost, 1) for cost in costs], epochs
        self._started = time.monotonic()
        self._at: float | None = None
        self.done, self.total = 0.0, float(sum(self._costs) * epochs)

    def advance(self, epochs: float) -> None:
        if self._at is None:  # epochs resumed from a checkpoint took no time
            self._at = max(-(-epochs // 1) - 1, 0)
            self.total -= self._at * self._costs[0]
        self.done += (epochs - self._at) * self._costs[0]
        self._at = epochs

    def next_run(self) -> None:
        self.total -= (self._epochs - (self._at or 0)) * self._costs.pop(0)
        self._at = None

    def left(self) -> timedelta:
        return timedelta(seconds=round((time.monotonic() - self._started) * max(self.total / self.done - 1, 0)))
