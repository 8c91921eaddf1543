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
    """He-normal weights and zero biases in every layer that is not frozen, and 1 for each scale that was 0."""
    tensors = {index: tensor for index, tensor in enumerate(model.parameters()) if tensor.requires_grad}

    def behind(values: tuple[int, ...], through: tuple[Kind, ...] = REARRANGING) -> list[nn.Parameter]:
        found = []
        for value in values:
            while (producer := trace.values[value].producer) is not None and trace.values[value].is_weight:
                if trace.nodes[producer].kind not in through:
                    break
                value = trace.nodes[producer].inputs[0]
            found += [tensors[index]] if (index := trace.values[value].parameter) in tensors else []  # type: ignore[index]
        return found

    for node in trace.nodes:
        kind = layer_kind(trace.values, node)
        if kind in ("convolution", "linear") and node.macs:
            fan_in = node.macs / math.prod(trace.values[node.outputs[0]].shape)
            for weight in behind(node.inputs):
                weight.normal_(0, math.sqrt(2 / fan_in))
            for bias in behind(node.extras):
                bias.zero_()
        elif node.kind in (Kind.NORM, Kind.MULTIPLY):
            scales = node.inputs[1:2] if node.kind is Kind.NORM else node.inputs
            for scale in behind(scales, (*REARRANGING, Kind.ACTIVATION)):
                scale.add_(0 if scale.any() else 1)


def load_weights(model: nn.Module, path: Path) -> None:
    wanted = model.state_dict(keep_vars=True)
    given: Mapping[str, Any] = read_checkpoint(path).keyed_like(wanted).state
    if "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel):
        given = _as_transformers_loads(model, given, path)
    supplied = {id(wanted[name]) for name in given.keys() & wanted.keys()}  # tied weights are saved once
    missing = [name for name, tensor in model.named_parameters() if id(tensor) not in supplied]
    shapes = [{name: getattr(item, "shape", None) for name, item in state.items()} for state in (wanted, given)]
    mismatches = [name for name, shape in shapes[0].items() if shapes[1].get(name, shape) != shape]
    foreign = [
        name for name, it in given.items() if name not in wanted and torch.is_tensor(it) and it.is_floating_point()
    ]
    for names, fault in ((missing, "lacks"), (mismatches, "has other shapes for"), (foreign, "also holds")):
        if names:
            raise DlDepthError(
                f"{path} {fault} {listed(names, most=3)}. It must come from this model, built with the same arguments."
            )
    model.load_state_dict(given, strict=False)


def _as_transformers_loads(model: Any, saved: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    """A hub checkpoint may have older names, separate experts, or heads that this class lacks."""
    if saved.keys() == model.state_dict().keys():
        return saved
    if getattr(model.config, "quantization_config", None):
        raise DlDepthError(f"{path} is for a quantized model, whose weights have no gradient. Use the unquantized one.")
    options = {"dtype": model.dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        with offline():
            loaded, found = type(model).from_pretrained(None, config=model.config, state_dict=dict(saved), **options)
    except Exception:
        return saved  # the caller names what does not fit
    converted = {name: tensor for name, tensor in loaded.state_dict().items() if name not in found["missing_keys"]}
    misshapen = {name: torch.empty(shape, device="meta") for name, shape, _ in found["mismatched_keys"]}
    # A further block means another architecture, where a further head does not.
    places = {re.sub(r"\d+", "", name) for name in converted}
    blocks = {name: torch.empty(0) for name in sorted(found["unexpected_keys"]) if re.sub(r"\d+", "", name) in places}
    return converted | misshapen | blocks
