"""Runs a model with a change and without it, to time the change and to check that the outputs agree."""

import math
import statistics
from collections.abc import Callable
from contextlib import nullcontext

import torch

from dl_depth.engine.capture import isolation
from dl_depth.engine.capture.containers import find_tensors
from dl_depth.engine.capture.open_model import SEED, OpenModel
from dl_depth.features.hardware.latency import TimedPass, in_turns
from dl_depth.features.speedups.change import Apply, Change
from dl_depth.features.speedups.result import Speedup, SpeedupRun
from dl_depth.features.speedups.trial.outcomes import TOLERANCE, difference
from dl_depth.support.errors import DlDepthError

_SHARE_OF_TIME = 1 / 4  # of that for timing a model
_TOLERANCE_IN_16_BITS = 5e-2


def with_run(speedup: Speedup, change: Change, model: OpenModel, timed: TimedPass) -> Speedup:
    """Returns the speedup with what a real run shows, or with the reason why there was none."""
    apply = change.apply
    if apply is None:
        return speedup._replace(not_run=change.not_run)

    def time_with_change() -> float:
        with apply(timed.module):
            timed()  # the first call after a change is slower
            return timed()

    expected = _outputs(model, timed, None)
    in_16_bits = any("16" in value.dtype for value in change.trace.values if "float" in value.dtype)
    tolerance = _TOLERANCE_IN_16_BITS if change.rounds or in_16_bits else TOLERANCE
    if difference(expected, _outputs(model, timed, None)) > tolerance:
        return speedup._replace(not_run="the outputs differ from call to call without it")
    try:
        gap = difference(expected, _outputs(model, timed, apply))
        timers: list[Callable[[], float]] = [timed, time_with_change]
        before, after = (statistics.median(times) for times in in_turns(timers, _SHARE_OF_TIME))
    except DlDepthError:
        return speedup._replace(run=SpeedupRun(0, 0, False, None))
    shown = float(f"{gap:.3g}") if math.isfinite(gap) else None
    return speedup._replace(run=SpeedupRun(round(before, 4), round(after, 4), gap <= tolerance, shown))


def _outputs(model: OpenModel, timed: TimedPass, apply: Apply | None) -> list[torch.Tensor]:
    """Returns the outputs of one pass, from the same inputs and random draws each time."""
    module, device = timed.module, timed.device
    with model.within_memory(model.name), model.running_on(device), torch.set_grad_enabled(model.needs_gradients):
        isolation.seed_everything(SEED, device)
        arguments = model.make_inputs(module, model.fills).to(device)
        with apply(module) if apply else nullcontext():
            return [tensor.detach().clone() for tensor in find_tensors(model.forward(module, arguments))]
