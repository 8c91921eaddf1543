"""Runs one call for real, and says how two such runs differ."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from dl_depth.engine.capture import isolation
from dl_depth.engine.capture.containers import keyed_tensors
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.open_model import SEED, set_mode
from dl_depth.features.speedups.trial.calls import Call

TOLERANCE = 1e-3  # how far outputs may differ, as a share of their largest element
_MASKED = -500.0  # a score below this is masked, even if it was scaled afterwards
_RATE = 0.25  # for a dropout that is set to drop nothing


class Outcome(NamedTuple):
    """All that a caller can see of one call."""

    tensors: dict[str, torch.Tensor]  # returned, stored, or left in the arguments
    attributes: list[list[str]]  # the names in each module among the arguments
    gradients: list[torch.Tensor | None]  # of the inputs and the weights
    scores: torch.Size | None  # the shape of the first softmax


class _Comparable(TorchFunctionMode):
    """Makes attention by hand and the fused call comparable number by number.

    They draw their dropout differently, so it becomes a factor that shows its rate. A query whose keys are all masked
    has no right result, so it gets zeros.
    """

    scores: torch.Size | None = None

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "dropout":
            return _scaled_for_dropout(*args, **kwargs)
        if name == "softmax" and args and args[0].dim() > 1 and args[0].numel():
            self.scores = self.scores or args[0].shape
            is_masked = args[0].amax(-1, keepdim=True) < _MASKED
            return func(args[0].masked_fill(is_masked, 0), *args[1:], **kwargs).masked_fill(is_masked, 0)
        if name == "scaled_dot_product_attention":
            return _fused(func, *args, **kwargs)
        if name == "multi_head_attention_forward":  # its dropout is torch's own, with the flag or without
            kwargs = kwargs | {"training": False}
        return func(*args, **kwargs)


def _scaled_for_dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, *_: Any, **more: Any) -> Any:
    return input * (1 + p) if more.get("train", training) else input


def _fused(
    attend: Callable[..., Any], query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0,
    *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    result = attend(query, key, value, attn_mask, 0.0, *args, **kwargs) * (1 + dropout_p)
    if attn_mask is None:
        return result
    is_kept = attn_mask if attn_mask.dtype == torch.bool else attn_mask >= _MASKED
    return result.masked_fill(~is_kept.any(-1, keepdim=True), 0)


def outcome_of(call: Call, *, training: bool) -> Outcome:
    """Runs a call whose arguments are its own, and in training its backward pass too. Its errors are not caught."""
    modules = [item for item in call.arguments.values() if isinstance(item, nn.Module)]
    for module in modules:
        set_mode(module, training=training)
        for layer in module.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = layer.p or _RATE
    leaves = [tensor for tensor in call.held if tensor.requires_grad]
    with torch.inference_mode(False), torch.set_grad_enabled(training):
        if training:
            inputs = [tensor.requires_grad_() for tensor in call.inputs if tensor.is_floating_point()]
            leaves += inputs
            for name, item in call.arguments.items():  # a leaf may not be written in place
                if isinstance(item, torch.Tensor):
                    call.arguments[name] = item.clone()
        isolation.seed_everything(SEED, CPU)
        with _Comparable() as comparable:
            result = call.run()
        seen = keyed_tensors((result, call.arguments), within_modules=True)
        tensors = {key: tensor for key, tensor in seen if not isinstance(tensor, nn.Parameter)}
        gradients = _gradients([tensor for _, tensor in keyed_tensors(result)], leaves) if training else []
    return Outcome(tensors, [sorted(vars(module)) for module in modules], gradients, comparable.scores)


def _gradients(results: list[torch.Tensor], leaves: list[torch.Tensor]) -> list[torch.Tensor | None]:
    results = [tensor for tensor in results if tensor.requires_grad]
    if not results or not leaves:
        return [None] * len(leaves)
    generator = torch.Generator().manual_seed(SEED)
    # One number, since passing gradients for the results would import sympy.
    loss: Any = sum((tensor * torch.randn(tensor.shape, generator=generator)).sum().real for tensor in results)
    return list(torch.autograd.grad(loss, leaves, allow_unused=True))


def fault_of(old: Outcome, new: Outcome, *, by_value: bool = True) -> str | None:
    """Returns in words how the new outcome differs from the old, or None if it does not."""
    forms = [{key: (each.shape, each.dtype) for key, each in outcome.tensors.items()} for outcome in (old, new)]
    if forms[0] != forms[1] or old.attributes != new.attributes:
        return "returns or stores other things"
    if not by_value:
        return None
    if difference(list(old.tensors.values()), [new.tensors[key] for key in old.tensors]) > TOLERANCE:
        return "gives other outputs"
    if [each is None for each in old.gradients] != [each is None for each in new.gradients]:
        return "sends gradients to other weights"
    # Together, since some are zero but for rounding, as that of the keys' bias is.
    reached = [[each.flatten() for each in outcome.gradients if each is not None] for outcome in (old, new)]
    if reached[0] and difference(*([torch.cat(each)] for each in reached)) > TOLERANCE:
        return "gives other gradients"
    return None


def difference(expected: list[torch.Tensor], found: list[torch.Tensor]) -> float:
    """Returns the most by which two lists of outputs differ, each as a share of its own largest element."""
    if [tensor.shape for tensor in expected] != [tensor.shape for tensor in found]:
        return math.inf
    largest = 0.0
    for old, new in zip(expected, found, strict=True):
        wide = torch.promote_types(old.dtype, torch.float32)
        old, new = (tensor.detach().to_dense().to(wide) for tensor in (old, new))
        is_finite = old.isfinite()
        if not torch.equal(is_finite, new.isfinite()):
            return math.inf
        if is_finite.any():
            gap = float((old - new).where(is_finite, 0).abs().max())
            largest = max(largest, gap / (float(old.where(is_finite, 0).abs().max()) or 1))
    return largest
