"""Gives a model other weights than its own: He-normal ones, or those in a file."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dl_depth.engine.figures.depth.topology import layer_kind
from dl_depth.engine.graph.trace import REARRANGING, Kind, Trace
from dl_depth.features.checkpoints.choosing import CheckpointFile, Saved
from dl_depth.features.checkpoints.judging import Outcome, load_state, readable_entries, shapes_of
from dl_depth.features.checkpoints.keys import as_prefixes, pair_through_wrappers
from dl_depth.features.checkpoints.mending import with_renamed_keys
from dl_depth.features.checkpoints.pretrained import is_transformers_model, load_transformers, with_base_prefix
from dl_depth.features.checkpoints.references import is_averaged
from dl_depth.support.errors import DlDepthError, listed

_REMEDY = "It must come from this model, built with the same arguments. `dldepth shapecheck --weights` says more."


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


def load_weights(model: nn.Module, file: str | Path) -> list[str]:
    """Loads `FILE` or `FILE#KEY` into the model. Raises if a parameter would not get its saved values, or more remain.

    Missing buffers and spare integers, such as counters, are let pass. Returns the keys of any averaged weights that
    lie beside those that were loaded.
    """
    own = model.state_dict(keep_vars=True)
    checkpoint = CheckpointFile(file)
    if is_transformers_model(model):
        saved = checkpoint.state_for(with_base_prefix(model, shapes_of(own)))
        outcome = _load_as_transformers_does(model, own, saved, file)
    else:
        saved = checkpoint.state_for(shapes_of(own))
        moved = pair_through_wrappers(saved.state.keys() - own.keys(), own.keys() - saved.state.keys())
        saved = with_renamed_keys(saved, as_prefixes(moved, saved.state))
        outcome = load_state(model, own, saved)

    missing = [key for key in outcome.missing if isinstance(own.get(key), nn.Parameter)]
    faults = {
        "has empty tensors for": outcome.hollow,
        "lacks": missing,
        "has other shapes for": [entry.key for entry in outcome.resized],
        "also holds": [key for key in outcome.unexpected if _may_be_a_weight(saved.state, key)],
        "has different values for the tied": [key for group in outcome.untied for key in group],
    }
    for fault, keys in faults.items():
        if keys:
            raise DlDepthError(f"{file} {fault} {listed(keys, most=3)}. {_REMEDY}")
    if outcome.errors:
        raise DlDepthError(f"{file} does not load: {outcome.errors[0].rstrip('.')}. {_REMEDY}")
    return [key for key in saved.beside if is_averaged(key)]


def _may_be_a_weight(state: Mapping[str, Any], key: str) -> bool:
    """Returns whether a saved entry is a tensor of floats. One that the loader has renamed is taken for one."""
    if key not in state:
        return True
    return torch.is_tensor(state[key]) and state[key].is_floating_point()


def _load_as_transformers_does(model: Any, own: Mapping[str, Any], saved: Saved, file: str | Path) -> Outcome:
    """Loads what `from_pretrained` makes of a hub checkpoint, which may have older names or separate experts."""
    if saved.state.keys() == own.keys():
        return load_state(model, own, saved)
    if getattr(model.config, "quantization_config", None):
        raise DlDepthError(f"{file} is for a quantized model, whose weights have no gradient. Use the unquantized one.")
    outcome = Outcome()
    loaded = load_transformers(model, own, readable_entries(saved.state, own, outcome), outcome)
    if loaded is not None:
        outcome.untied = load_state(model, own, saved._replace(state=loaded.state_dict(), versions=None)).untied
    return outcome
