"""Records further forward passes of one build, with a change made or in training mode."""

from contextlib import nullcontext
from functools import cached_property

from dl_depth.engine.capture.forward import forward_trace, record_call
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.open_model import Build, OpenModel
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.graph.trace import Trace
from dl_depth.features.speedups.change import Apply
from dl_depth.support.errors import DlDepthError


def settled_trace(model: OpenModel, trace: Trace) -> Trace:
    """Returns the forward pass's trace, recorded once more if tensors other than its outputs outlived it.

    The first pass may import a module, and the garbage of that holds tensors, which then look as if they were stored.
    """
    returned = {trace.values[value].allocation for value in trace.outputs}
    if all(died is not None or born < 0 or at in returned for at, (_, born, died) in enumerate(trace.allocations)):
        return trace
    try:
        return forward_trace(model.with_traces(), confirms_failures=False)
    except DlDepthError:
        return trace


class Recordings:
    """Records passes of a build, and leaves it as it was after each."""

    def __init__(self, model: OpenModel, build: Build, forward: Trace | None = None) -> None:
        self._forward = forward
        self.model = model
        self.module = build.module
        self.runner = build.runner
        self._build = build

    def trace(self, apply: Apply | None = None, *, training: bool = False) -> Trace | None:
        """Returns the trace of a forward pass with this change, or None if the model does not run so."""
        try:
            return self.record(apply, training=training)
        except DlDepthError:
            return None

    def record(self, apply: Apply | None = None, *, training: bool = False) -> Trace:
        """Returns the trace of a forward pass with this change. It raises if the model does not run so."""
        model, module = self.model, self.module
        prepared = model.prepared(
            self._build, lambda: model.make_inputs(module, model.fills), training=training, again=True
        )
        change = apply(module) if apply else nullcontext()
        with model.within_memory(model.name), prepared as arguments, change:
            recorder = Recorder(module, model.sources)
            return record_call(model, module, arguments, Interceptor(self.runner, reads_masks=True), recorder)[0]

    @cached_property
    def forward(self) -> Trace:
        """The forward pass as it is."""
        return self._forward or self.record()

    @property
    def takes_derivative(self) -> bool:
        """Whether a pass so far has called autograd itself. What a derivative needs, no trace shows."""
        return self.model.needs_gradients or self.runner.calls_autograd

    @cached_property
    def in_training(self) -> Trace | None:
        """The forward pass in training mode, or None if that fails."""
        return self.trace(training=True)
