"""What a step needs at each size of its batch or symbol: recorded if that is cheap, and otherwise extrapolated."""

import math
import operator
from collections.abc import Callable, Sequence

from dl_depth.capture.failures import TooCostly
from dl_depth.hardware.needs import Needs, needs_within
from dl_depth.passes.train_step.memory import Timeline
from dl_depth.passes.train_step.steps import Steps
from dl_depth.results.train_step import BatchFit
from dl_depth.support.search import largest_within

_MOST_OPERATORS = 100_000  # in a step that loops over the size


class Sizes:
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

    def result(self, largest: int | None, following: int, *, is_refused: bool = False) -> BatchFit:
        """`largest` is None if no size fits."""
        own, after = self.needs(largest) if largest else None, None if is_refused else self.needs(following)
        is_extrapolated = bool(largest and largest not in self._timelines)
        peak, next_peak = (needs.tensor_bytes if needs else None for needs in (own, after))
        fit = BatchFit(peak, following, next_peak, needs=own, next_needs=after)
        if own or not after:
            return fit._replace(is_extrapolated=is_extrapolated)
        return fit._replace(too_large="batch", too_large_bytes=after.tensor_bytes)

    def whatever_the_size(self) -> BatchFit | None:
        """If what does not grow with the size is too large already."""
        size, timeline = next(iter(self._timelines.items()))
        _, weights, gradients, optimizer = timeline.resident
        for part, nbytes in (("weights", weights), ("state", weights + gradients + optimizer)):
            if not needs_within(self._steps.memory, nbytes, weights, cards=timeline.cards).fits:
                return BatchFit(None, size, timeline.peak.total, part, nbytes)
        return None

    def _timeline(self, size: int) -> Timeline:
        return self._timelines.get(size) or self._timelines.setdefault(size, self._timeline_at(size))

    def _loops_too_long(self, size: int) -> bool:
        (low, first), *_, (high, last) = [(at, len(it.trace.nodes)) for at, it in sorted(self._timelines.items())] * 2
        return size > high > low and (last - first) * (size - low) > _MOST_OPERATORS * (high - low)

    def guess(self, most: int) -> int | None:
        """The largest size that fits, going by the latest recordings. It spares most of the search's own."""
        latest = list(self._timelines)[-len(self._small) :]
        if len(latest) < 2 or self._too_costly < math.inf:
            return None
        curves = self._curves(latest)
        return largest_within(self._steps.memory, lambda size: curves(size).total, {}, most=most)[0]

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
