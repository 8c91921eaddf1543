"""Real runs that confirm or refute a suspicion: change one position of an input, and see which outputs move."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import nn

from dl_depth.engine.capture import isolation
from dl_depth.engine.capture.containers import Arguments, find_tensors
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.open_model import SEED, OpenModel
from dl_depth.engine.graph.trace import Trace
from dl_depth.features.mistakes.mixing import Dependence
from dl_depth.features.mistakes.result import Mistake
from dl_depth.support.errors import DlDepthError

_MOST_MACS = 20 * 10**9
_MOST_PARAMS = 200 * 10**6
_SHARE_UNSUSPECTED = 0.1  # of those two, for a run that the trace gives no cause for
_ROUNDING = 1e-4  # of an output's largest element


class Experiments:
    """Runs one real build, which is made only when it is first needed. `trace` is of a pass on the same inputs."""

    def __init__(self, model: OpenModel, trace: Trace, make_inputs: Callable[[nn.Module], Arguments]) -> None:
        self._model = model.with_settings(amp=None)
        self._make_inputs = make_inputs
        params = sum(parameter.elements for parameter in trace.parameters)
        self._is_cheap = trace.macs <= _MOST_MACS and params <= _MOST_PARAMS
        self._is_tiny = trace.macs <= _MOST_MACS * _SHARE_UNSUSPECTED and params <= _MOST_PARAMS * _SHARE_UNSUSPECTED

    @cached_property
    def _module(self) -> nn.Module:
        """A private build in float32, in which no weight is zero: a branch that starts at zero would hide all in it."""
        module, _ = self._model.ready_to_run(CPU, self._model.name)
        with torch.no_grad():
            for weight in module.parameters():
                if weight.is_floating_point() and not weight.any():
                    weight.normal_(0, 0.1 / weight.shape[1:].numel() ** 0.5)
        is_narrow = any(weight.is_floating_point() and weight.itemsize < 4 for weight in module.parameters())
        return module.float() if is_narrow else module

    def _outputs(
        self, change: Callable[[list[torch.Tensor]], None] | None = None, seed: int = SEED
    ) -> list[torch.Tensor]:
        """Returns the outputs of a real pass, after `change` has been applied to the input tensors."""
        module = self._module
        with self._model.running_on(CPU), torch.set_grad_enabled(self._model.needs_gradients):
            isolation.seed_everything(SEED)
            arguments = self._make_inputs(module).to(CPU)
            if change:
                with torch.no_grad():
                    change(find_tensors(arguments))
            isolation.seed_everything(seed)
            return [tensor.detach().clone() for tensor in find_tensors(self._model.forward(module, arguments))]

    def decide(self, dependence: Dependence) -> Mistake | None:
        """Returns the mistake with what a run has shown, or None if that refutes it. With no run, the trace decides."""
        mistake = dependence.mistake
        is_worth_a_run = self._is_cheap if dependence.is_suspected else self._is_tiny
        try:
            moved = self._movement(dependence) if is_worth_a_run else None
        except DlDepthError:
            moved = None
        if moved is None:
            return mistake if dependence.is_suspected else None
        size, place, changed = moved
        if not size:
            return None
        noun = "sample" if mistake.kind == "samples_mix" else "position"
        seen = f"{noun.capitalize()} {place} moves by {size:.2g} when {noun} {changed} changes."
        return mistake._replace(evidence=f"{mistake.evidence} {seen}", confirmed=True)

    def _movement(self, dependence: Dependence) -> tuple[float, int, int] | None:
        """Changes one position, and returns how far another moves, which one that is, and which was changed."""
        changed = dependence.changed

        def shuffle_lengths(inputs: list[torch.Tensor]) -> None:
            """Lengths that are equal or in order would hide a sort, so these are out of order everywhere."""
            if dependence.lengths is None:
                return
            lengths, steps = inputs[dependence.lengths], inputs[0].size(1)
            if lengths.argsort(descending=True, stable=True)[changed] == changed or len(lengths.unique()) == 1:
                lengths.copy_(steps - torch.arange(len(lengths)).roll(1) * steps // len(lengths))

        def change(inputs: list[torch.Tensor]) -> None:
            shuffle_lengths(inputs)
            part = inputs[dependence.position].select(dependence.axis, changed)
            if part.is_floating_point():
                part.mul_(0.5).add_(torch.rand_like(part) * part.abs().mean().clamp(min=1))
            elif part.dtype == torch.bool:
                part.logical_not_()
            else:
                part.copy_(torch.where(part > 1, part - 1, part + 1))

        before, again, after = (self._outputs(step) for step in (shuffle_lengths, shuffle_lengths, change))
        if not len(before) == len(after) > max(dependence.outputs):
            return None
        largest = 0.0, 0, 0
        for position, (axis, count, step) in dependence.outputs.items():
            # The pass before is the one to compare with, in case the model keeps state.
            first, second, third = (
                outputs[position].double().nan_to_num(0, 0, 0) for outputs in (before, again, after)
            )
            if (
                not first.shape == second.shape == third.shape
                or axis >= first.dim()
                or first.size(axis) % (count * step)
            ):
                return None
            noise = max(10 * float((second - first).abs().max()), _ROUNDING * float(second.abs().max()))
            movement = (third - second).abs().movedim(axis, 0).reshape(first.size(axis), -1).amax(1)
            by_place = movement.reshape(-1, count, step).amax((0, 2))
            by_place[changed] = 0
            if (size := float(by_place.max())) > max(noise, largest[0]):
                largest = size, int(by_place.argmax()), changed
        return largest

    def with_two_seeds(self, mistake: Mistake) -> Mistake:
        """Returns a mistake about dropout with how far two passes in eval mode are apart, if that can be run."""
        if not self._is_cheap:
            return mistake
        try:
            pairs = zip(self._outputs(), self._outputs(seed=SEED + 1), strict=False)
        except DlDepthError:
            return mistake
        gaps = [(one.double() - other.double()).abs() for one, other in pairs if one.shape == other.shape]
        size = max((float(gap.nan_to_num(0).max()) for gap in gaps if gap.numel()), default=0)
        if not size:
            return mistake
        return mistake._replace(evidence=f"{mistake.evidence} Two passes differ by {size:.2g}.", confirmed=True)
