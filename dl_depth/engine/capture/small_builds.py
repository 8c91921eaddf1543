"""Builds a model whose tensors are expected to be small, without the cost of skipping its operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from dl_depth.engine.capture.skipping import prediction
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.engine.operators.registry import operator_of


def build_if_small(build: Callable[[], nn.Module]) -> nn.Module:
    """Returns the model, built for real. Raises MemoryError before a large tensor is made, or for one off the CPU."""
    with _SizeGuard() as guard, register_module_parameter_registration_hook(_require_cpu):
        module = build()
    if guard.has_refused:  # and the constructor went on without that tensor
        raise MemoryError
    return module


class _SizeGuard(torch_private.OperatorMode):
    """Raises MemoryError in place of any operator that would make a large tensor."""

    has_refused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        call = Invocation(operator_of(func), args, kwargs or {}, None)
        if call.size > prediction.LIMITS.drawn:
            self.has_refused = True
            raise MemoryError
        return func(*args, **call.kwargs)


def _require_cpu(module: nn.Module, name: str, weight: torch.Tensor) -> None:
    if not weight.is_cpu:
        raise MemoryError
