"""The largest batch, or value of a symbol in the inputs' shapes, at which a step fits."""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.failures import PassFailed, TooCostly
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.open_model import Build, OpenModel
from dl_depth.engine.figures.blocks import Blocks
from dl_depth.features.hardware.needs import Needs, needs_within
from dl_depth.features.train_step.memory import Timeline
from dl_depth.features.train_step.result import BatchFit, StepSettings
from dl_depth.features.train_step.steps import Steps
from dl_depth.features.train_step.turn import Turn
from dl_depth.support.errors import DlDepthError
from dl_depth.support.search import largest_within
from dl_depth.support.units import show_bytes

_LARGEST_BATCH, _LARGEST_VALUE = 2**30, 2**24
_MOST_OPERATORS = 100_000  # in a step that loops over the size


def largest_batch(steps: Steps) -> BatchFit:
    turn, given = steps.turn, steps.first.batch
    if given is None:
        raise DlDepthError(f"--fit varies the batch, and the inputs of {turn.model.name} have no axis for one.")

    def on_refusal(batch: int, error: DlDepthError) -> None:
        if not isinstance(error, PassFailed):
            raise error
        if batch > 1:  # batch norm needs 2
            what = f"--fit tried a batch of {batch:,}, along axis {turn.axis} of the inputs."
            raise DlDepthError(f"{what} {error}") from error

    sizes = _Sizes(steps, lambda batch: steps.timeline(turn, batch), (given, given // 2 if given > 3 else given + 1))
    fit = sizes.whatever_the_size() or sizes.largest(_LARGEST_BATCH, on_refusal=on_refusal)
    if fit.value == _LARGEST_BATCH:
        raise _all_fit(f"a batch of {fit.value:,}", steps)
    return fit


def largest_value(model: OpenModel, settings: StepSettings, symbol: str, blocks: Blocks) -> BatchFit:
    """The model's symbol has a value at which it runs, and keeps that."""
    start = model.settings.symbol_value or 1

    def search(build: Build) -> BatchFit:
        def timeline_at(value: int) -> Timeline:
            return steps.timeline(replace(steps.turn, model=model.with_settings(symbol_value=value)))

        steps = Steps(Turn(model, settings), build, blocks)
        sizes = _Sizes(steps, timeline_at, (start, 2 * start, 3 * start))
        if hopeless := sizes.whatever_the_size():
            return hopeless
        unit = _multiple_of(model, build, start)
        fit = sizes.largest(model.loaded.positions or _LARGEST_VALUE, unit)
        if fit.value == _LARGEST_VALUE // unit * unit:
            raise _all_fit(f"{symbol}={fit.value:,}", steps)
        return fit

    return model.run(search, f"A training step of {model.name}", CPU)._replace(symbol=symbol)


def _all_fit(largest: str, steps: Steps) -> DlDepthError:
    return DlDepthError(f"Even {largest} fits in {show_bytes(steps.memory)}. Give --fit a smaller size.")


def _multiple_of(model: OpenModel, build: Build, start: int) -> int:
    """The step between the values that the model takes: 32 for many U-Nets, or the size of a patch."""

    def runs(value: int) -> bool:
        resized = model.with_settings(symbol_value=value)
        prepared = resized.prepared(build, lambda: resized.make_inputs(build.module, model.fills), again=True)
        with suppress(DlDepthError), model.within_memory(model.name):
            with prepared as arguments, Interceptor(build.runner).intercepting():
                resized.forward(build.module, arguments)
            return True
        return False

    units = (unit for unit in range(1, min(start, 64) + 1) if start % unit == 0)
    return next((unit for unit in units if runs(start + unit) and runs(start + 15 * unit)), 1)


class _Sizes:
    """What a step needs at each size: recorded if that is cheap, and otherwise extrapolated."""

    def __init__(self, steps: Steps, timeline_at: Callable[[int], Timeline], small: Sequence[int]) -> None:
        """`small` are the sizes to extrapolate from: two for a line, or three for a parabola. The first is given."""
        self._steps, self._timeline_at, self._small = steps, timeline_at, small
        self._timelines = {small[0]: steps.first_timeline}
        # A build that skips nothing would really run each size.
        self._too_costly = math.inf if steps.build.runner.is_skipping else max(small) + 1
        self._needs: dict[int, Needs] = {}

    def needs(self, size: int) -> Needs:
        if size not in self._needs:
            if size < self._too_costly and not self._loops_too_long(size):
                try:
                    return self._needs.setdefault(size, self._timeline(size).needs(self._steps.memory))
                except TooCostly:
                    self._too_costly = size
            self._needs[size] = self._curves(self._small)(size)
        return self._needs[size]

    def largest(self, most: int, unit: int = 1, on_refusal: Callable[..., None] = lambda *_: None) -> BatchFit:
        """Of the multiples of `unit`. One that the model refuses is too large past the start, and too small before."""
        start, memory, refused = self._small[0], self._steps.memory, set()

        def needed(count: int) -> int:
            try:
                return self.needs(size := count * unit).total
            except TooCostly:
                raise
            except DlDepthError as error:
                on_refusal(size, error)
                refused.add(size)
                return 2 * memory + count if size > start else 0

        def hint() -> int | None:
            """The largest that fits, going by the latest recordings. It spares most of the search's own."""
            latest = list(self._timelines)[-len(self._small) :]
            if refused == {1} and len(latest) < 2:  # as batch norm does
                return 2
            if refused - {1} or len(latest) < 2 or self._too_costly < math.inf:
                return None
            curves = self._curves(latest)
            return largest_within(memory, lambda size: curves(size).total, {}, most=most)[0] // unit

        known = {start // unit: needed(start // unit)}
        size = unit * largest_within(memory, needed, known, most=most // unit, hint=hint)[0]
        value, following = 0 if size in refused else size, size + unit
        own = self.needs(value) if value else None
        after = None if following in refused or following > most else self.needs(following)
        peak, next_peak = (needs.tensor_bytes if needs else None for needs in (own, after))
        fit = BatchFit(peak, following, next_peak, needs=own, next_needs=after, value=value)
        if own or not after:
            return fit._replace(is_extrapolated=bool(value and value not in self._timelines))
        return fit._replace(too_large="batch", too_large_bytes=after.tensor_bytes)

    def whatever_the_size(self) -> BatchFit | None:
        """If what does not grow with the size is too large already."""
        size, timeline = next(iter(self._timelines.items()))
        _, weights, gradients, optimizer = timeline.resident
        for part, nbytes in (("weights", weights), ("state", weights + gradients + optimizer)):
            if not needs_within(self._steps.memory, nbytes, weights, cards=timeline.cards).fits:
                return BatchFit(None, size, timeline.peak.total, part, nbytes, value=0)
        return None

    def _timeline(self, size: int) -> Timeline:
        return self._timelines.get(size) or self._timelines.setdefault(size, self._timeline_at(size))

    def _loops_too_long(self, size: int) -> bool:
        (low, first), *_, (high, last) = [(at, len(it.trace.nodes)) for at, it in sorted(self._timelines.items())] * 2
        return size > high > low and (last - first) * (size - low) > _MOST_OPERATORS * (high - low)

    def _curves(self, sizes: Sequence[int]) -> Callable[[int], Needs]:
        """Through these sizes: one for each operator of each module, since the peak moves as the size grows."""
        known = [self._timeline(size) for size in sizes]
        peaks = [timeline.peaks_by_place() for timeline in known]
        places = {tuple(own[place] for own in peaks) for place in set.intersection(*map(set, peaks))}
        last = max(known, key=lambda timeline: timeline.peak.total)
        workspace_share = last.needs(self._steps.memory).workspace_bytes / last.peak.total

        def needs(size: int) -> Needs:
            weights = [math.prod((size - other) / (at - other) for other in sizes if other != at) for at in sizes]
            tensors = round(max(sum(map(operator.mul, weights, place)) for place in places))
            workspace = round(workspace_share * tensors)
            largest = last.largest * tensors // last.peak.total
            return needs_within(self._steps.memory, tensors, last.peak.weights, workspace, last.cards, largest)

        return needs
