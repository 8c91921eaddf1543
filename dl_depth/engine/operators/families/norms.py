"""Norms. Their statistics hold no MACs, and widen no receptive field."""

from typing import Any

import torch

from dl_depth.engine.graph.settings import GroupNorm
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators.invocation import Invocation, tensors_in
from dl_depth.engine.operators.layouts import sampled_layout
from dl_depth.engine.operators.registry import register


def _running_statistics(call: Invocation) -> list[torch.Tensor]:
    """Returns the running mean and variance if this call updates them."""
    if call.get("training") or call.get("use_input_stats"):
        return tensors_in([call["running_mean"], call["running_var"]])
    return []


def _channel_norm_layout(call: Invocation) -> Any:
    """Returns the result's layout, found on a sample in which only the channels keep their size."""
    return sampled_layout(call, call["input"], {0, *range(2, call["input"].dim())})


def _layer_norm_layout(call: Invocation) -> Any:
    """Returns the result's layout, found on a sample in which only the normalised axes keep their size."""
    return sampled_layout(call, call["input"], range(call["input"].dim() - len(call["normalized_shape"])))


register(
    "batch_norm instance_norm native_batch_norm", Kind.NORM, layout=_channel_norm_layout, writes=_running_statistics
)
register("group_norm", Kind.NORM, layout=_channel_norm_layout, settings=lambda call: GroupNorm(call["num_groups"]))
register("layer_norm rms_norm native_layer_norm", Kind.NORM, layout=_layer_norm_layout)
register("cudnn_batch_norm miopen_batch_norm", Kind.NORM, writes=_running_statistics)
_KERNELS = """
    native_group_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _batch_norm_no_update _batch_norm_with_update _fused_rms_norm batch_norm_elemt quantized_batch_norm
    quantized::batch_norm quantized::batch_norm1d quantized::batch_norm2d quantized::batch_norm3d
    quantized::batch_norm2d_relu quantized::batch_norm3d_relu quantized::group_norm quantized::instance_norm
    quantized::layer_norm
"""
register(_KERNELS, Kind.NORM)
register("native_batch_norm_backward", Kind.OTHER, layout=_channel_norm_layout)
register("native_layer_norm_backward", Kind.OTHER, layout=_layer_norm_layout)
register("renorm _weight_norm_interface", Kind.OTHER)
