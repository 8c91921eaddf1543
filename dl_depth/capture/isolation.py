"""Leaves a borrowed module, and the process around it, as they were."""

import logging
import random
import sys
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout

import numpy as np
import torch
from torch import nn


@contextmanager
def quiet() -> Iterator[None]:
    """Sends what the model prints to standard error, and drops its libraries' warnings."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


@contextmanager
def global_state_restored(device: torch.device | None = None) -> Iterator[None]:
    """Restores the random generators, and the switches that model code is known to flip."""
    with ExitStack() as stack:
        gpus = [device] if device is not None and device.type == "cuda" else []
        stack.enter_context(torch.random.fork_rng(gpus))
        for gpu in gpus:
            stack.enter_context(torch.cuda.device(gpu))  # for models that call .cuda() themselves
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        yield


def seed_everything(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would also reseed GPUs that are not ours
    if device is not None and device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def own_tensors(model: nn.Module) -> list[torch.Tensor]:
    loose = [item for module in model.modules() for item in vars(module).values() if isinstance(item, torch.Tensor)]
    return [tensor for tensor in (*model.parameters(), *model.buffers(), *loose) if not nn.parameter.is_lazy(tensor)]


@contextmanager
def attributes_restored(model: nn.Module) -> Iterator[None]:
    """Puts back every module's mode and attributes, the contents of its lists and dicts, and its tensors' data."""
    modules = [(module, module.training, dict(vars(module))) for module in model.modules()]
    collections = [
        (item, item.copy()) for _, _, saved in modules for item in saved.values() if type(item) in _COLLECTIONS
    ]
    leaves = [
        (tensor, tensor.data, tensor.grad, tensor.requires_grad) for tensor in own_tensors(model) if tensor.is_leaf
    ]
    try:
        yield
    finally:
        for module, training, saved in modules:
            vars(module).clear()
            vars(module).update(saved)
            module.training = training
        for item, contents in collections:
            item.clear()
            item.extend(contents) if isinstance(item, list) else item.update(contents)
        for tensor, data, gradient, requires_grad in leaves:
            tensor.data, tensor.grad, tensor.requires_grad = data, gradient, requires_grad


_COLLECTIONS = (list, dict, set, OrderedDict)
