"""Gives a model made-up weights that depend only on their keys and shapes, and never on its initialisation."""

import torch
from torch import nn

from dl_depth.engine.capture import parameters
from dl_depth.engine.capture.constants import RUNNING_STATISTICS
from dl_depth.engine.figures.spelling import respelled
from dl_depth.engine.graph.trace import Trace
from dl_depth.engine.operators import torch_private
from dl_depth.features.confirming.noise import fill_with, period_for
from dl_depth.features.confirming.result import NotRun
from dl_depth.features.diff.weights import KeyMatch
from dl_depth.features.profile.fingerprint import Recipe

_FLOAT32_ROUNDING = 1e-7


def keyed_weights(module: nn.Module, match: KeyMatch) -> dict[str, torch.Tensor]:
    """Returns the parameters and the buffers that a checkpoint holds, by their keys in the earlier model.

    Tied ones come once, under the first of their keys in the alphabet that the earlier model has too.
    """
    state = module.state_dict(keep_vars=True)
    saved_buffers = [(key, buffer) for key, buffer in module.named_buffers(remove_duplicate=False) if key in state]
    named = [*module.named_parameters(remove_duplicate=False), *saved_buffers]
    by_key = {match.earlier_key(torch_private.public_path(key)): tensor for key, tensor in named}
    first_keys: dict[int, str] = {}
    for key in sorted(by_key, key=lambda key: (key not in match.saved_keys, key)):
        first_keys.setdefault(id(by_key[key]), key)
    return {key: by_key[key] for key in first_keys.values()}


def tied_keys(module: nn.Module) -> dict[str, str]:
    """Returns the first key in the alphabet of each parameter that has several, by each of its other keys."""
    named = {torch_private.public_path(key): weight for key, weight in module.named_parameters(remove_duplicate=False)}
    first_keys: dict[int, str] = {}
    for key in sorted(named):
        first_keys.setdefault(id(named[key]), key)
    return {key: first_keys[id(weight)] for key, weight in named.items() if first_keys[id(weight)] != key}


def factors_of_weights(trace: Trace) -> dict[str, float]:
    """Returns the small number by which the code multiplies each matrix, as for an equalized learning rate, by key.

    Such a matrix is made larger by that much, or a few layers would leave nothing of the input.
    """
    factors = {}
    for written in trace.nodes:
        if written.op not in ("mul", "div") or len(written.operands) != 1:
            continue
        weight = trace.values[written.operands[0]]
        node = respelled(trace, written)
        factor = dict(node.options).get("other")
        if weight.parameter is None or sum(size > 1 for size in weight.shape) < 2:
            continue
        if node.op == "mul" and isinstance(factor, float) and 0 < factor < 1:
            factors[trace.parameters[weight.parameter].name] = float(f"{factor:.2g}")
    return factors


def make_up_weights(
    module: nn.Module, recipe: Recipe, match: KeyMatch, *, jitters: bool = False
) -> dict[str, torch.Tensor]:
    """Overwrites the module's parameters and trained buffers, and returns its `keyed_weights`.

    A bias that the earlier model had is put back, and one that it lacked is zero, so the rest can still be compared.
    With `jitters`, each number moves as far as rounding to float32 would move it.
    """
    for holder, _ in parameters.find_parameters(module):
        if not isinstance(holder, torch.Tensor) or not _is_plain_float(holder):
            raise NotRun("its weights are quantized or packed")
    _restore_biases(module, match)
    trained = {*recipe.trained_buffers, *match.once_weights}
    weights = keyed_weights(module, match)
    dtype = getattr(torch, recipe.dtype)
    for key, tensor in weights.items():
        if not _is_plain_float(tensor):
            continue
        tensor.data = tensor.data.to(dtype.to_complex() if tensor.is_complex() else dtype)
        if key in match.added_biases:
            tensor.data.zero_()
        elif key in match.once_constants and isinstance(tensor, nn.Parameter):
            continue  # the earlier model ran on the code's own values
        elif isinstance(tensor, nn.Parameter) or key in trained or key.endswith(RUNNING_STATISTICS):
            elements = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
            period = _period_of(
                recipe.ties.get(key, key), tensor, elements.numel(), recipe.gain / recipe.factors.get(key, 1)
            )
            if jitters:
                period = period * (1 + _FLOAT32_ROUNDING * period_for(f"jitter {key}", len(period)))
            fill_with(elements, period)
            if recipe.adds_identity and tensor.dim() > 1 and tensor.numel() == len(tensor) ** 2:
                tensor.data += torch.eye(len(tensor)).view(tensor.shape)
    return weights


def _is_plain_float(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not torch_private.is_wrapper(tensor)
    return is_dense and (tensor.is_floating_point() or tensor.is_complex())


def _restore_biases(module: nn.Module, match: KeyMatch) -> None:
    layers = dict(module.named_modules())
    for path, shape in match.removed_biases.items():
        layer = layers.get(path)
        if layer is None or getattr(layer, "bias", NotImplemented) is not None:
            raise NotRun("the two models have different weights")
        layer.bias = nn.Parameter(torch.empty(shape))


def _period_of(key: str, tensor: torch.Tensor, count: int, gain: float) -> torch.Tensor:
    """Returns numbers that keep activations alive: scaled by fan-in for a matrix, small for a shift, else near 1."""
    name = key.rpartition(".")[2]
    fan_in = tensor.shape[1:].numel()
    long_axes = sum(size > 1 for size in tensor.shape)
    if long_axes > 1 or (fan_in > 1 and "weight" in name):
        return period_for(key, count) * (gain / max(fan_in, 1) ** 0.5)
    if "bias" in name or "mean" in name:
        return period_for(key, count) * 0.1
    return period_for(key, count, "uniform") + 0.5  # positive, since it may be a variance or go into a logarithm
