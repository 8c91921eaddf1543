"""Finds the linear layers that transformers has stacked into one tensor for all the experts, and their routers.

A checkpoint stores each of these as a layer of its own, and so `--lora` adapts them, although no `nn.Linear` shows.
"""

import sys
from typing import Any

from torch import nn

from dl_depth.engine.capture.parameters import is_linear
from dl_depth.engine.operators import torch_private
from dl_depth.support.errors import import_extra


def hidden_linear_layers(model: nn.Module) -> dict[nn.Module, dict[str, int]]:
    """Returns the modules that hold such weights. Each has their names, with the number of layers fused in each.

    That number is 2 where an expert's gate and up projections are one matrix, and otherwise 1.
    """
    fused_layers = _stacked_on_loading(model)
    found: dict[nn.Module, dict[str, int]] = {}
    if not fused_layers or not _peft_adapts_stacks(model):
        return found
    for parent in model.modules():
        for experts in parent.children():
            weights = dict(experts.named_parameters(recurse=False))
            stacks = [name for name, weight in weights.items() if name in fused_layers and weight.dim() == 3]
            if not stacks:
                continue
            found[experts] = {name: fused_layers[name] for name in stacks}
            for sibling in parent.children():
                if _is_router(sibling, expert_count=len(weights[stacks[0]])):
                    found[sibling] = {"weight": 1}
    return found


def _stacked_on_loading(model: nn.Module) -> dict[str, int]:
    """Returns the names of the weights that transformers stacks as it loads a checkpoint, each with its sources' count.

    Before version 5 it stacks none, and each expert has ordinary linear layers.
    """
    conversions: Any = sys.modules.get("transformers.conversion_mapping")
    if conversions is None:
        return {}
    from transformers import PreTrainedModel
    from transformers.core_model_loading import MergeModulelist

    found = {}
    for module in model.modules():
        if not isinstance(module, PreTrainedModel):
            continue
        for conversion in conversions.get_model_conversion_mapping(module):
            if any(isinstance(step, MergeModulelist) for step in getattr(conversion, "operations", ())):
                for target in conversion.target_patterns:
                    found[target.rpartition(".")[2].rstrip("$")] = len(conversion.source_patterns)
    return found


def _peft_adapts_stacks(model: nn.Module) -> bool:
    """Asks peft whether its `all-linear` reaches this model's stacked experts. That differs by family and release."""
    with torch_private.outside_the_pass():
        peft = import_extra("peft", "peft")
        try:
            from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
        except ImportError:  # a release that adapts none
            return False
        config = peft.LoraConfig(target_modules="all-linear")
        convert_peft_config_for_transformers(config, model, None)
    return bool(config.target_parameters)


def _is_router(module: nn.Module, expert_count: int) -> bool:
    """Returns whether the module holds a matrix with a row for each expert, and is no ordinary linear layer."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return weight is not None and weight.dim() == 2 and len(weight) == expert_count and not is_linear(module)
