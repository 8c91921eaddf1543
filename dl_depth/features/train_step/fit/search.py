"""The largest batch, or value of a symbol in the inputs' shapes, at which a step fits."""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.failures import PassFailed, TooCostly, TooManyOperators
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.open_model import Build, OpenModel
from dl_depth.engine.figures.blocks import Blocks
from dl_depth.features.hardware.needs import Needs, needs_within
from dl_depth.features.train_step.iteration import TrainingIteration
from dl_depth.features.train_step.memory import Timeline
from dl_depth.features.train_step.recorder import StepRecorder
from dl_depth.features.train_step.result import BatchFit, StepSettings
from dl_depth.features.train_step.steps import Steps, second_batch
from dl_depth.support.errors import DlDepthError
from dl_depth.support.interpreter import replaced
from dl_depth.support.search import largest_within, smallest_step
from dl_depth.support.units import show_bytes

_LARGEST_BATCH = 2**30
_LARGEST_VALUE = 2**24  # of a symbol
_LARGEST_STEP = 64  # between the values of a symbol
_SUDDEN_GROWTH = 4  # of the operators in a step, at which a recording is given up
_FEW_OPERATORS = 5000
_PAST_A_CHUNK = 32  # times the given size
_MOST_OPERATORS = 100_000  # in a step that loops over the size


class _BatchRefused(Exception):
    """The model takes the given batch, and not another that the search has tried."""


def largest_batch(steps: Steps) -> BatchFit:
    """Returns the largest batch at which the step fits, with its needs and those of the next."""
    iteration = steps.iteration
    given = steps.first.batch
    if given is None:
        raise DlDepthError(f"--fit varies the batch, and the inputs of {iteration.model.name} have no axis for one.")
    only_given = BatchFit(steps.first_timeline.peak.total, given, None, is_one_sample=True)
    if not steps.has_batch and not _takes_batch(steps, second_batch(given)):
        return only_given

    def on_refusal(batch: int, error: DlDepthError) -> None:
        if not isinstance(error, PassFailed):
            raise error
        if batch > 1:  # batch norm needs 2
            cause = str(error).partition("\n")[0].rpartition("a training step. ")[2]
            raise _BatchRefused(f"a batch of {batch:,}, along axis {iteration.batch_axis}, does not run. {cause}")

    sizes = _SizeSearch(steps, lambda batch: steps.timeline(iteration, batch), (given, second_batch(given)))
    try:
        fit = sizes.too_large_at_any_size() or sizes.largest(_LARGEST_BATCH, on_refusal=on_refusal)
    except _BatchRefused as refusal:
        return only_given._replace(refusal=str(refusal))
    if fit.value == _LARGEST_BATCH:
        raise _all_fit_error(f"a batch of {fit.value:,}", steps)
    return fit


def _takes_batch(steps: Steps, batch: int) -> bool:
    try:
        steps.recording(steps.iteration, batch)
    except PassFailed:
        return False
    return True


def largest_value(model: OpenModel, settings: StepSettings, symbol: str, blocks: Blocks) -> BatchFit:
    """Returns the largest value of the symbol at which a step fits, among those that the model takes.

    The search starts from the value in the model's settings, at which the model runs.
    """
    start = model.settings.symbol_value or 1

    def search(build: Build) -> BatchFit:
        def timeline_at(value: int) -> Timeline:
            return steps.timeline(replace(steps.iteration, model=model.with_settings(symbol_value=value)))

        steps = Steps(TrainingIteration(model, settings), build, blocks)
        sizes = _SizeSearch(steps, timeline_at, (start, 2 * start, 3 * start))
        if hopeless := sizes.too_large_at_any_size():
            return hopeless
        unit = _step_between_values(model, build, start)
        fit = sizes.largest(model.loaded.positions or _LARGEST_VALUE, unit)
        if fit.value == _LARGEST_VALUE // unit * unit:
            raise _all_fit_error(f"{symbol}={fit.value:,}", steps)
        return fit

    return model.run(search, f"A training step of {model.name}", CPU)._replace(symbol=symbol)


def _all_fit_error(largest: str, steps: Steps) -> DlDepthError:
    return DlDepthError(f"Even {largest} fits in {show_bytes(steps.memory)}. Give --fit a smaller size.")


def _step_between_values(model: OpenModel, build: Build, start: int) -> int:
    """Returns the step between the values that the model takes: 32 for many U-Nets, or the size of a patch."""

    def runs(value: int) -> bool:
        resized = model.with_settings(symbol_value=value)
        prepared = resized.prepared(build, lambda: resized.make_inputs(build.module, model.fills), again=True)
        try:
            with model.within_memory(model.name), prepared as arguments, Interceptor(build.runner).intercepting():
                resized.forward(build.module, arguments)
        except DlDepthError:
            return False
        return True

    return smallest_step(start, lambda step: runs(start + step) and runs(start + 15 * step), most=_LARGEST_STEP) or 1


class _SizeSearch:
    """What a step needs at each size: recorded if that is cheap, and otherwise extrapolated."""

    def __init__(self, steps: Steps, timeline_at: Callable[[int], Timeline], small: Sequence[int]) -> None:
        """`small` are the sizes to extrapolate from: two for a line, or three for a parabola. The first is given."""
        self._steps = steps
        self._timeline_at = timeline_at
        self._small = small
        self._timelines = {small[0]: steps.first_timeline}
        # A build that skips nothing would really run each size.
        self._too_costly = math.inf if steps.build.runner.is_skipping else max(small) + 1
        self._needs: dict[int, Needs] = {}

    def needs(self, size: int) -> Needs:
        """Returns what the step needs at this size, from a recording unless that would be too costly."""
        if size not in self._needs:
            if size < self._too_costly and not self._loops_too_long(size):
                try:
                    return self._needs.setdefault(size, self._timeline(size).needs(self._steps.memory))
                except TooCostly:
                    self._too_costly = size
                except TooManyOperators:
                    self._too_costly = size
                    self._extrapolate_from_larger_sizes()
            elif self._loops_too_long(size):
                self._extrapolate_from_larger_sizes()
            self._needs[size] = self._extrapolation(self._small)(size)
        return self._needs[size]

    def largest(self, most: int, unit: int = 1, on_refusal: Callable[..., None] = lambda *_: None) -> BatchFit:
        """Returns the largest multiple of `unit` that fits, up to `most`.

        A size that the model refuses counts as too large past the start, and as too small before it. `on_refusal` is
        given that size and the error, and may raise.
        """
        start = self._small[0]
        memory = self._steps.memory
        refused: set[int] = set()

        def needed(count: int) -> int:
            size = count * unit
            try:
                return self.needs(size).total
            except TooCostly:
                raise
            except DlDepthError as error:
                on_refusal(size, error)
                refused.add(size)
                return 2 * memory + count if size > start else 0

        def hint() -> int | None:
            """Returns the largest count that fits, going by the latest recordings. It spares most further ones."""
            latest = list(self._timelines)[-len(self._small) :]
            if refused == {1} and len(latest) < 2:  # as batch norm does
                return 2
            if refused - {1} or len(latest) < 2 or self._too_costly < math.inf:
                return None
            needs_at = self._extrapolation(latest)
            size, _ = largest_within(memory, lambda size: needs_at(size).total, {}, most=most)
            return size // unit

        known = {start // unit: needed(start // unit)}
        count, _ = largest_within(memory, needed, known, most=most // unit, hint=hint)
        size = count * unit
        following = size + unit
        is_last = following in refused or following > most
        return self._fit_at(0 if size in refused else size, following, is_last=is_last)

    def _fit_at(self, size: int, following: int, *, is_last: bool) -> BatchFit:
        """Returns the search's result. `size` is 0 if none fits, and `is_last` if the model takes no larger one."""
        needs = self.needs(size) if size else None
        next_needs = None if is_last else self.needs(following)
        fit = BatchFit(
            peak_bytes=needs.tensor_bytes if needs else None,
            next_batch=following,
            next_peak_bytes=next_needs.tensor_bytes if next_needs else None,
            needs=needs,
            next_needs=next_needs,
            value=size,
        )
        if next_needs and not needs:
            return fit._replace(too_large="batch", too_large_bytes=next_needs.tensor_bytes)
        return fit._replace(is_extrapolated=size > 0 and size not in self._timelines)

    def too_large_at_any_size(self) -> BatchFit | None:
        """Returns a fit of no size if what does not grow with the size is too large already, or else None."""
        size, timeline = next(iter(self._timelines.items()))
        _, weights, gradients, optimizer = timeline.resident
        for part, nbytes in (("weights", weights), ("state", weights + gradients + optimizer)):
            if not needs_within(self._steps.memory, nbytes, weights, cards=timeline.cards).fits:
                return BatchFit(None, size, timeline.peak.total, part, nbytes, value=0)
        return None

    def _timeline(self, size: int) -> Timeline:
        if size not in self._timelines:
            # A loop over chunks does not show at the small sizes, which have only one.
            longest = max(len(timeline.trace.nodes) for timeline in self._timelines.values())
            most = min(_SUDDEN_GROWTH * longest + _FEW_OPERATORS, StepRecorder.most_operators)
            if size in self._small or self._loops_at_small_sizes():
                most = StepRecorder.most_operators
            with replaced(StepRecorder, "most_operators", most):
                self._timelines[size] = self._timeline_at(size)
        return self._timelines[size]

    def _loops_at_small_sizes(self) -> bool:
        counts = {len(self._timeline(size).trace.nodes) for size in self._small}
        return len(counts) > 1

    def _extrapolate_from_larger_sizes(self) -> None:
        """Moves the sizes to extrapolate from past the first chunks of a loop, within which memory grows faster."""
        larger = [_PAST_A_CHUNK * size for size in self._small]
        if max(larger) < self._too_costly and not self._loops_at_small_sizes():
            with suppress(DlDepthError):
                self._timelines.update({size: self._timeline_at(size) for size in larger})
                self._small = larger

    def _loops_too_long(self, size: int) -> bool:
        """Returns whether a step of this size would add too many operators, going by how their number has grown."""
        low = min(self._timelines)
        high = max(self._timelines)
        growth = len(self._timelines[high].trace.nodes) - len(self._timelines[low].trace.nodes)
        return size > high > low and growth * (size - low) > _MOST_OPERATORS * (high - low)

    def _extrapolation(self, sizes: Sequence[int]) -> Callable[[int], Needs]:
        """Returns a function from a size to its needs, by Lagrange interpolation through the steps of these sizes.

        There is one polynomial for each operator of each module, since the peak moves as the size grows.
        """
        timelines = [self._timeline(size) for size in sizes]
        peaks_at_sizes = [timeline.peaks_by_place() for timeline in timelines]
        shared_places = set.intersection(*map(set, peaks_at_sizes))
        curves = {tuple(peaks[place] for peaks in peaks_at_sizes) for place in shared_places}
        highest = max(timelines, key=lambda timeline: timeline.peak.total)
        workspace_share = highest.needs(self._steps.memory).workspace_bytes / highest.peak.total

        def needs(size: int) -> Needs:
            basis = [math.prod((size - other) / (at - other) for other in sizes if other != at) for at in sizes]
            tensors = round(max(sum(map(operator.mul, basis, curve)) for curve in curves))
            workspace = round(workspace_share * tensors)
            largest = highest.largest_tensor_bytes * tensors // highest.peak.total
            return needs_within(self._steps.memory, tensors, highest.peak.weights, workspace, highest.cards, largest)

        return needs
