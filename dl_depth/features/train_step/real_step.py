"""Takes real steps on a device, and asks its allocator for the peak."""

import functools
import itertools
from typing import Any

import torch

from dl_depth.engine.capture import isolation, snapshots
from dl_depth.engine.capture.containers import find_tensors
from dl_depth.engine.capture.open_model import set_mode
from dl_depth.engine.operators import torch_private
from dl_depth.features.train_step.checkpointing import checkpointed, modules_matching
from dl_depth.features.train_step.iteration import TrainingIteration
from dl_depth.features.train_step.result import MeasuredStep
from dl_depth.support.errors import DlDepthError
from dl_depth.support.units import show_bytes

_LEARNING_RATE = 1e-8  # too small for made-up data to drive the weights to NaN
_OPTIMIZERS: dict[str, Any] = {
    "adamw": functools.partial(torch.optim.AdamW, foreach=True),
    "fused-adamw": functools.partial(torch.optim.AdamW, fused=True),
    "amsgrad": functools.partial(torch.optim.AdamW, amsgrad=True, foreach=True),
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9, foreach=True),
    "plain-sgd": functools.partial(torch.optim.SGD, foreach=True),
}


def measure_step(iteration: TrainingIteration, device: torch.device, predicted: int) -> MeasuredStep:
    """Returns the peak memory of a real step. `predicted` is the recorded peak, to check for room and for errors."""
    try:
        with isolation.global_state_restored(device), torch.inference_mode(False), torch.enable_grad():
            return MeasuredStep(str(device), _peak_of_second_iteration(iteration, device, predicted))
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise DlDepthError(
            f"A real training step of {iteration.model.name} ran out of memory on {device}; its tensors alone take "
            f"{show_bytes(predicted)}. Leave --device out, or try a smaller batch."
        ) from error


def _peak_of_second_iteration(iteration: TrainingIteration, device: torch.device, predicted: int) -> int:
    """Takes two steps, since the first makes the optimizer's state, and returns the peak of the second."""
    module, given = iteration.model.ready_to_run(device, "A training step with --device", needed=predicted)
    arguments = iteration.inputs(module, given=given).to(device)
    del given
    set_mode(module, training=True)
    module.zero_grad()
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = _OPTIMIZERS[iteration.settings.optimizer](trainable, _LEARNING_RATE)

    def step() -> None:
        for _ in range(min(iteration.settings.accumulate, 2)):  # a third takes no more than the second
            iteration.run(module, arguments, device)
        optimizer.step()
        optimizer.zero_grad()

    with (
        iteration.model.running_on(device),
        checkpointed(modules_matching(module, iteration.settings.checkpoint), set()),
    ):
        if device.type == "cpu":
            torch_private.cpu_allocations(step)  # the profiler sees a release only if it saw the allocation
            resident = _resident_bytes(module, [arguments, list(optimizer.state.values())], device)
            return resident + max(itertools.accumulate(torch_private.cpu_allocations(step), initial=0))
        step()
        resident = _resident_bytes(module, [arguments, list(optimizer.state.values())], device)
        # Other tensors on the GPU, such as the caller's own, are no part of the step.
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return resident + torch.cuda.max_memory_allocated(device) - before


def _resident_bytes(module: torch.nn.Module, others: Any, device: torch.device) -> int:
    """Returns the memory of the module's tensors and those in `others`. It keeps none alive, as a step may free one."""
    held = [*snapshots.tensors_of_model(module), *find_tensors(others)]
    storages = {part.untyped_storage() for tensor in held for part in torch_private.stored_tensors(tensor)}
    return sum(storage.nbytes() for storage in storages if storage.device == device)
