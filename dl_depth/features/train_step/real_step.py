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
from dl_depth.features.train_step.result import MeasuredStep
from dl_depth.features.train_step.turn import Turn
from dl_depth.support.errors import DlDepthError
from dl_depth.support.units import show_bytes

_RATE = 1e-8  # too small for made-up data to drive the weights to NaN
_OPTIMIZERS: dict[str, Any] = {
    "adamw": functools.partial(torch.optim.AdamW, foreach=True),
    "fused-adamw": functools.partial(torch.optim.AdamW, fused=True),
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9, foreach=True),
}


def measure_step(turn: Turn, device: torch.device, predicted: int) -> MeasuredStep:
    try:
        with isolation.global_state_restored(device), torch.inference_mode(False), torch.enable_grad():
            return MeasuredStep(str(device), _peak_of_second_iteration(turn, device, predicted))
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise DlDepthError(
            f"A real training step of {turn.model.name} ran out of memory on {device}; its tensors alone take "
            f"{show_bytes(predicted)}. Leave --device out, or try a smaller batch."
        ) from error


def _peak_of_second_iteration(turn: Turn, device: torch.device, predicted: int) -> int:
    module, given = turn.model.ready_to_run(device, "A training step with --device", needed=predicted)
    arguments = turn.inputs(module, given=given).to(device)
    del given
    set_mode(module, training=True)
    module.zero_grad()
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = _OPTIMIZERS[turn.settings.optimizer](trainable, _RATE)

    def step() -> None:
        for _ in range(min(turn.settings.accumulate, 2)):  # a third takes no more than the second
            turn.run(module, arguments, device)
        optimizer.step()
        optimizer.zero_grad()

    with turn.model.running_on(device), checkpointed(modules_matching(module, turn.settings.checkpoint), set()):
        step()
        held = [*snapshots.own_tensors(module), *find_tensors([arguments, list(optimizer.state.values())])]
        storages = {part.untyped_storage() for tensor in held for part in torch_private.stored_tensors(tensor)}
        resident = sum(storage.nbytes() for storage in storages if storage.device == device)
        if device.type == "cpu":
            return resident + max(itertools.accumulate(torch_private.cpu_allocations(step), initial=0))
        # Other tensors on the GPU, such as the caller's own, are no part of the step.
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return resident + torch.cuda.max_memory_allocated(device) - before
