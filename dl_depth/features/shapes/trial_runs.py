"""One pass of a model with trial edits, and what it has shown."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from dl_depth.engine.capture import containers
from dl_depth.engine.graph.faults import Failure, Place
from dl_depth.engine.graph.trace import Kind, Trace
from dl_depth.features.mistakes.flow import AxisFlow
from dl_depth.features.mistakes.mixing import takes_time_first
from dl_depth.features.shapes.merges import MergeFinder

Batching = Callable[[containers.Arguments], containers.Arguments]  # gives the inputs at another size


class TrialRun(NamedTuple):
    """One pass of the model with some edits."""

    trace: Trace
    finder: MergeFinder
    failures: list[Failure]  # less those that no edit mends
    batch: int

    @property
    def failing_places(self) -> set[Place]:
        return {failure.place for failure in self.failures}

    @property
    def is_clean(self) -> bool:
        """Whether the model ran to its end, and nothing failed on the way."""
        return not self.trace.failure and not self.trace.failures and not self.failures

    def batch_along(self, axis: int) -> int:
        """Returns the number of samples, if the inputs have them on this axis."""
        return self.trace.input_specs[0].shape[axis] if axis else self.batch

    def shapers(self, failure: Failure) -> Iterator[tuple[Place, Kind]]:
        """Yields the place and the kind of the operators that gave a failure's operands their shapes."""
        site = self.finder.site
        for operand in failure.explanations[0].operands:
            if shaper := site.shaper(operand):
                index, node, _ = shaper
                yield site.at(index).failure([]).place, node.kind

    @property
    def batch_axis(self) -> int:
        """The axis of the inputs on which the model takes its batch: 1 if a layer reads axis 0 as time."""
        with suppress(Exception):  # a rule that meets what it cannot take must not cost the fix
            return int(takes_time_first(AxisFlow(self.trace)))
        return 0
