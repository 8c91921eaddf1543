"""Gives a model other weights than its own: He-normal ones, or those in a file."""

import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dl_depth.engine.figures.depth.topology import layer_kind
from dl_depth.engine.graph.trace import REARRANGING, Kind, Trace
from dl_depth.engine.loaders.huggingface.hub import offline
from dl_depth.features.checkpoints.reading import read_checkpoint
from dl_depth.support.errors import DlDepthError, listed


@torch.no_grad()
def initialise_he(model: nn.Module, trace: Trace) -> None:
    """Gives each layer that is not frozen He-normal weights and zero biases, and sets each scale that was 0 to 1."""
    trainable = {index: parameter for index, parameter in enumerate(model.parameters()) if parameter.requires_grad}

    def parameters_behind(values: tuple[int, ...], through: tuple[Kind, ...] = REARRANGING) -> list[nn.Parameter]:
        indices = (_parameter_behind(trace, value, through) for value in values)
        return [trainable[index] for index in indices if index in trainable]

    for node in trace.nodes:
        if layer_kind(trace.values, node) in ("convolution", "linear") and node.macs:
            fan_in = node.macs / math.prod(trace.values[node.outputs[0]].shape)
            for weight in parameters_behind(node.inputs):
                weight.normal_(0, math.sqrt(2 / fan_in))
            for bias in parameters_behind(node.extras):
                bias.zero_()
        elif node.kind in (Kind.NORM, Kind.MULTIPLY):
            scales = node.inputs[1:2] if node.kind is Kind.NORM else node.inputs
            for scale in parameters_behind(scales, (*REARRANGING, Kind.ACTIVATION)):
                if not scale.any():
                    scale.add_(1)


def _parameter_behind(trace: Trace, number: int, through: tuple[Kind, ...]) -> int | None:
    """Returns the index of the parameter that a value is, or that it is made from by operators of these kinds."""
    value = trace.values[number]
    while value.is_weight and value.producer is not None and trace.nodes[value.producer].kind in through:
        value = trace.values[trace.nodes[value.producer].inputs[0]]
    return value.parameter


def load_weights(model: nn.Module, path: Path) -> None:
    """Loads a checkpoint into the model. Raises if it lacks a parameter, has another shape for one, or has more."""
    wanted = model.state_dict(keep_vars=True)
    given: Mapping[str, Any] = read_checkpoint(path).keyed_like(wanted).state
    if "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel):
        given = _as_transformers_loads(model, given, path)

    supplied = {id(wanted[name]) for name in given.keys() & wanted.keys()}  # tied weights are saved once
    if missing := [name for name, parameter in model.named_parameters() if id(parameter) not in supplied]:
        raise _mismatch_error(path, "lacks", missing)
    if misshapen := [name for name in wanted if name in given and _shape_of(given[name]) != _shape_of(wanted[name])]:
        raise _mismatch_error(path, "has other shapes for", misshapen)
    floats = (name for name, entry in given.items() if torch.is_tensor(entry) and entry.is_floating_point())
    if foreign := [name for name in floats if name not in wanted]:
        raise _mismatch_error(path, "also holds", foreign)
    model.load_state_dict(given, strict=False)


def _shape_of(entry: object) -> object:
    """Returns the shape of an entry of a state dict, or None if it is no tensor."""
    return getattr(entry, "shape", None)


def _mismatch_error(path: Path, fault: str, names: list[str]) -> DlDepthError:
    return DlDepthError(
        f"{path} {fault} {listed(names, most=3)}. It must come from this model, built with the same arguments."
    )


def _as_transformers_loads(model: Any, saved: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    """Returns the saved tensors under the names that `from_pretrained` gives them in this model.

    A hub checkpoint may have older names, separate experts, or heads that this class lacks.
    """
    if saved.keys() == model.state_dict().keys():
        return saved
    if getattr(model.config, "quantization_config", None):
        raise DlDepthError(f"{path} is for a quantized model, whose weights have no gradient. Use the unquantized one.")
    options = {"dtype": model.dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        with offline():
            loaded, info = type(model).from_pretrained(None, config=model.config, state_dict=dict(saved), **options)
    except Exception:
        return saved  # the caller names what does not fit
    converted = {name: tensor for name, tensor in loaded.state_dict().items() if name not in info["missing_keys"]}
    misshapen = {name: torch.empty(shape, device="meta") for name, shape, _ in info["mismatched_keys"]}
    # A further block means another architecture, where a further head does not.
    places = {re.sub(r"\d+", "", name) for name in converted}
    blocks = {name: torch.empty(0) for name in sorted(info["unexpected_keys"]) if re.sub(r"\d+", "", name) in places}
    return converted | misshapen | blocks
