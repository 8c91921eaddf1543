"""Derivatives that are worth skipping in a training step. Those with MACs stand beside their operators."""

import math
from typing import Any

from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators.families.elementwise import elementwise
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.engine.operators.layouts import channels_last, dense, layout_of
from dl_depth.engine.operators.registry import register

_ELEMENTWISE = """
    native_dropout_backward threshold_backward hardtanh_backward hardswish_backward hardsigmoid_backward gelu_backward
    silu_backward elu_backward softplus_backward leaky_relu_backward _softmax_backward_data _log_softmax_backward_data
"""
register(_ELEMENTWISE, elementwise(Kind.OTHER))


def _dense_like_input(call: Invocation) -> Any:
    """Returns a contiguous layout with the shape and dtype of the forward operator's input."""
    return dense(call["self"].shape, call["self"].dtype)


def _pool_gradient_layout(call: Invocation) -> Any:
    """Returns the layout of a pool's gradient, if its input is plainly contiguous or plainly channels-last."""
    data = call["self"]
    if data.is_contiguous() and 1 not in data.shape[1:]:
        return _dense_like_input(call)
    if data.dim() == 4 and layout_of(data) == channels_last(data.shape, data.dtype):
        return layout_of(data)
    return NotImplemented


register("nll_loss_backward nll_loss2d_backward", Kind.OTHER, layout=_dense_like_input)
_POOLS = "max_pool2d_with_indices_backward avg_pool2d_backward _adaptive_avg_pool2d_backward"
register(_POOLS, Kind.OTHER, layout=_pool_gradient_layout)

# Their results can be far larger than their operands.
register(
    "slice_backward select_backward",
    Kind.OTHER,
    layout=lambda call: dense(call["input_sizes"], call["grad_output"].dtype),
    size=lambda call: math.prod(call["input_sizes"]),
)
register(
    "embedding_dense_backward",
    Kind.OTHER,
    layout=lambda call: dense((call["num_weights"], call["grad_output"].shape[-1]), call["grad_output"].dtype),
    size=lambda call: call["num_weights"] * call["grad_output"].shape[-1],
)
register("_embedding_bag_backward", Kind.OTHER, size=lambda call: call["num_weights"] * call["grad"].shape[-1])
