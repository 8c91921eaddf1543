"""Everything that `--train-step` adds to a report."""

import traceback
from collections.abc import Callable
from dataclasses import replace

import torch

from dl_depth.capture import devices, isolation
from dl_depth.capture.deferral import NoWeights
from dl_depth.capture.execution import bytes_to_run, no_weights
from dl_depth.capture.integers import PassFailed
from dl_depth.capture.runners import NeedsRealRun
from dl_depth.capture.storages import TooLarge
from dl_depth.capture.subject import Subject
from dl_depth.graph.nodes import Graph
from dl_depth.results.report import Report
from dl_depth.results.train_step import BatchFit, StepMemory, StepSettings, TrainStep
from dl_depth.support.errors import DlDepthError
from dl_depth.support.units import show_bytes
from dl_depth.train_step.costing import macs_of, memory_of
from dl_depth.train_step.recording import Recording, StepRecorder
from dl_depth.train_step.roofline import step_roofline
from dl_depth.train_step.search import largest_within
from dl_depth.train_step.turn import Turn

_LARGEST_BATCH = 2**30


def estimate_step(
    subject: Subject, graph: Graph, report: Report, settings: StepSettings, device: torch.device | None
) -> TrainStep:
    """`graph` and `report` are those of the model's forward pass in eval mode."""
    if device is not None and settings.shards > 1:
        raise DlDepthError("--device takes a real step on one device, so it cannot measure --shards. Keep one.")
    turn = Turn(subject, settings, graph.values[graph.outputs[0]].shape if graph.outputs else None)
    try:
        with isolation.sandbox():
            try:
                step = _estimate(turn, report, skips=True)
            except NeedsRealRun:
                if (needed := bytes_to_run(graph) + 2 * sum(graph.allocations)) > devices.memory_budget(devices.CPU):
                    raise TooLarge(needed, for_values=True) from None
                step = _estimate(turn, report, skips=False)
    except NoWeights as error:
        raise no_weights(subject) from error
    except (TooLarge, MemoryError) as error:
        if isinstance(error, TooLarge) and error.for_values:
            place = subject.sources.of_error(error)
            raise DlDepthError(
                f"A training step of {subject.name} needs real values{f' at {place}' if place else ''}, which could "
                f"change its figures, but finding them would take {show_bytes(error.needed)}. Profile a smaller "
                "configuration or input, or remove that read."
            ) from error
        raise DlDepthError(
            f"A training step of {subject.name} is too large to follow here. Try a smaller input, or a smaller --fit."
        ) from error
    if device is None:
        return step
    from dl_depth.train_step.real_step import measure_step

    return replace(step, measured=measure_step(turn, graph, device, step.memory.peak_bytes))


def _estimate(turn: Turn, report: Report, *, skips: bool) -> TrainStep:
    recorder, settings = StepRecorder(turn, skips=skips), turn.settings
    try:
        step = _first_step(recorder, turn, with_traffic=report.roofline is not None)
        memory = memory_of(step, settings, report.layers)
        result = TrainStep(
            settings=settings,
            loss=turn.loss_kind,
            batch=step.batch,
            tokens=step.tokens,
            macs=macs_of(step),
            memory=memory,
            checkpointed=step.checkpointed,
            without_gradient=step.without_gradient,
            differs_on_cpu=step.differs_on_cpu,
            has_recurrent_layers=step.has_recurrent_layers,
            trains_quantized=step.trains_quantized,
            roofline=step_roofline(step, settings, report, memory.peak_bytes),
        )
        if settings.fit_bytes is None:
            return result
        if step.batch is None:
            raise DlDepthError(f"--fit varies the first axis of the inputs, and those of {report.model} have none.")
        largest, fit = _fit(
            settings.fit_bytes, step.batch, memory, lambda batch: memory_of(recorder.record(batch), settings).peak_bytes
        )
        return replace(result, largest_batch=largest, fit=fit)
    except BaseException as error:
        _release_frames(error)
        raise
    finally:
        recorder.close()


def _first_step(recorder: StepRecorder, turn: Turn, *, with_traffic: bool) -> Recording:
    try:
        return recorder.record(with_traffic=with_traffic)
    except PassFailed as error:
        if not turn.has_made_labels:
            raise
        _release_frames(error)
    turn.scores = None  # it wants labels of another kind, such as boxes, so its outputs get a loss of ours
    return recorder.record(with_traffic=with_traffic)


def _release_frames(error: BaseException | None) -> None:
    """An exception holds the model through its frames."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


def _fit(budget: int, batch: int, memory: StepMemory, peak_at: Callable[[int], int]) -> tuple[int, BatchFit]:
    state = memory.weight_bytes + memory.gradient_bytes + memory.optimizer_bytes
    for part, nbytes in (("weights", memory.weight_bytes), ("state", state)):
        if nbytes > budget:
            return 0, BatchFit(None, batch, memory.peak_bytes, part, nbytes)
    known = {batch: memory.peak_bytes}

    def peak(size: int) -> int:
        try:
            known[size] = peak_at(size)
        except PassFailed as error:
            raise _BatchFailed(
                size, f"--fit tried a batch of {size:,}, along the first axis of the inputs. {error}"
            ) from error
        return known[size]

    try:
        largest, peaks = largest_within(budget, peak, known, most=_LARGEST_BATCH)
    except _BatchFailed as failure:
        if failure.batch > 1:
            raise
        largest, peaks = largest_within(budget, peak, known, least=2, most=_LARGEST_BATCH)  # as batch norm needs
    if largest == _LARGEST_BATCH:
        raise DlDepthError(f"Even a batch of {largest:,} fits in {show_bytes(budget)}. Give --fit a smaller size.")
    if largest not in peaks:
        return 0, BatchFit(None, largest + 1, peaks[largest + 1], "batch", peaks[largest + 1])
    return largest, BatchFit(peaks[largest], largest + 1, peaks[largest + 1])


class _BatchFailed(DlDepthError):
    def __init__(self, batch: int, message: str) -> None:
        super().__init__(message)
        self.batch = batch
