"""Reads the shapes and settings off an operator that failed, and hands them to the rule that can explain it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from dl_depth.engine.graph.faults import Edit, Fault, Fix
from dl_depth.engine.graph.settings import Convolution, Pad, Sliding
from dl_depth.engine.graph.shapes import Shape, broadcast, show_shape
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.engine.operators.layouts import elementwise_size
from dl_depth.engine.operators.registry import works_of
from dl_depth.features.shapes.explaining import operands, refits, reshapes, widths, windows
from dl_depth.features.shapes.explaining.layouts import WidthMismatch
from dl_depth.features.shapes.explaining.refits import Refit
from dl_depth.features.shapes.explaining.site import Site

RESHAPES = ("view", "reshape", "unflatten")
_NORMS = {"batch_norm": "BatchNorm", "instance_norm": "InstanceNorm", "layer_norm": "LayerNorm", "rms_norm": "RMSNorm"}


def explain_operator(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    """Returns the explanations of a failed operator, the likeliest first, or none if it is not understood.

    `values` holds the number of each tensor in the call.
    """
    explain = _BY_NAME.get(call.name) or _BY_KIND.get(call.operator.entry.kind)
    if explain:
        return explain(call, site, values)
    if is_elementwise(call):
        return operands.wrong_terms(site, values)
    return []


def is_elementwise(call: Invocation) -> bool:
    return call.operator.entry.size is elementwise_size


def reshape_target(call: Invocation) -> Shape:
    """Returns the shape that a reshape asks for. It is empty for a view as another dtype."""
    if call.name == "unflatten":
        shape = tuple(call.tensors[0].shape)
        axis = call["dim"]
        return (*shape[:axis], *call["sizes"], *shape[axis:][1:])
    if isinstance(call.args[1], list | tuple):
        return tuple(call.args[1])
    return ()


def _explain_sum(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    if len(values) != 2:
        return []
    shapes = [site.shape(value) for value in values]
    result = broadcast(*shapes)
    if result is not None and (not call.written or result == shapes[0]):  # a sum in place cannot grow its first term
        return []
    return operands.wrong_sum(site, values, "cannot be added")


def _explain_concatenation(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    rank, *other_ranks = {len(site.shape(value)) for value in values}
    axis = call["dim"]
    if other_ranks or not -rank <= axis < rank:
        return []
    return operands.wrong_join(site, values, axis % rank)


def _explain_reshape(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    operand = call.tensors[0]
    if operand.layout is not torch.strided or operand.is_nested:
        return []
    target = reshape_target(call)
    if not target:
        return []
    return reshapes.wrong_reshape(site, values[0], target)


def _explain_convolution(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    if call.operator.signature.arguments[:2] != ("input", "weight") or not 3 <= call.args[1].dim() <= 5:
        return []
    operand = values[0]
    shape, weight_shape = site.shape(operand), site.shape(values[1])
    channel_axis = len(shape) - len(weight_shape) + 1  # 0 if there is no batch
    if channel_axis not in (0, 1):
        return []
    settings = _convolution_settings(call, weight_shape)
    if shape[channel_axis] == settings.in_channels:
        return windows.kernel_too_large(site, operand, settings)

    written, unpadded = _padding_as_written(call, site, operand)
    refit = functools.partial(refits.convolutions_taking, settings, written=written)
    mismatch = WidthMismatch(operand, channel_axis, settings.in_channels, refit, shown=unpadded)
    faults = widths.wrong_width(site, mismatch)
    if channel_axis == 0 and settings.in_channels == 1:
        advice = "It takes the batch for the channels. Give its input an axis for the one channel."
        fix = Fix(advice, edits=(Edit("before", site.module, "x.unsqueeze(1)"),))
        faults.insert(0, mismatch.fault(site, (shape[0], 1, *shape[1:]), fix))
    return faults


def _convolution_settings(call: Invocation, weight_shape: Shape) -> Convolution:
    """Returns the settings of a convolution that failed. They are read off a result, so it is given a stand-in."""
    out_channels = weight_shape[0]
    if call.get("transposed") or "transpose" in call.name:
        out_channels = weight_shape[1] * (call.get("groups") or 1)
    call.outputs = [torch.empty((1, out_channels, *weight_shape[2:]), device="meta")]
    settings = works_of(call)[-1].settings
    assert isinstance(settings, Convolution)
    return settings


def _padding_as_written(call: Invocation, site: Site, operand: int) -> tuple[dict[str, Any], Shape | None]:
    """Returns the arguments for padding that a convolution's settings do not show, and its input's shape before that.

    A module with a `padding_mode` pads its input first. For any other, the shape is None.
    """
    if previous := next(site.behind(operand), None):
        index, node, unpadded = previous
        is_same_layer = site.is_layer(site.module) and site.at(index).module == site.module
        if is_same_layer and isinstance(node.settings, Pad):
            return {"padding": node.settings.before, "padding_mode": node.settings.mode}, site.shape(unpadded)
    if call.get("padding") == "same":
        return {"padding": "same"}, None
    return {}, None


def _explain_pool(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    entry = call.operator.entry
    if "adaptive" in call.name or "fractional" in call.name or not entry.settings:
        return []
    window = entry.settings(call)
    assert isinstance(window, Sliding)
    return windows.pool_too_large(site, values[0], window, is_max="max" in call.name)


def _explain_product(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    """Explains a linear layer, or a product with a matrix of weights."""
    operand, weight = values[:2]
    shape, weight_shape = site.shape(operand), site.shape(weight)
    is_linear = call.name == "linear"
    if not shape or len(weight_shape) != 2 or not (is_linear or site.values[weight].is_weight):
        return []
    in_features, out_features = weight_shape[::-1] if is_linear else weight_shape
    if shape[-1] == in_features:
        return []
    if shape[-1] == out_features and not site.is_stock_layer(site.module):
        return []  # the weight may lie the wrong way round, which the trial search finds

    def refit(fed: Shape) -> list[Refit]:
        return [refits.linear(fed, out_features, bias=len(values) > 2)]

    mismatch = WidthMismatch(operand, len(shape) - 1, in_features, refit, "features", takes_vectors=True)
    return widths.wrong_width(site, mismatch)


def _explain_by_channel(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    """Explains a norm or a PReLU that has weights or statistics for each channel."""
    shape = site.shape(values[0])
    if len(shape) < 2:
        return []
    weight_count = sum(site.values[value].learned for value in values[1:])
    refit = functools.partial(_refit_by_channel, call, weight_count)
    if len(values) > 1:
        return widths.wrong_norm_width(site, values[0], 1, math.prod(site.shape(values[1])), refit)
    if call.name != "group_norm" or shape[1] % call["num_groups"] == 0:
        return []
    message = f"{shape[1]} channels ({show_shape(shape)}) do not split into {call['num_groups']} groups."
    return [site.fault(values, [shape], message, refit(shape).fix(site, "Use a number of groups that divides them."))]


def _refit_by_channel(call: Invocation, weight_count: int, shape: Shape) -> Refit:
    """Returns the call's layer for an operand of this shape. It has `weight_count` weights for each channel."""
    width = shape[1]
    if call.name == "prelu":
        return Refit("PReLU", {"num_parameters": width}, width)
    if call.name == "group_norm":
        layer = "GroupNorm"
        arguments = {"num_groups": math.gcd(call["num_groups"], width), "num_channels": width}
    else:
        layer = f"{_NORMS[call.name]}{max(len(shape) - 2, 1)}d"
        arguments = {"num_features": width}
    if not weight_count:
        arguments["affine"] = False
    return Refit(layer, arguments, width * weight_count)


def _explain_layer_norm(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    """Explains a layer norm or an RMS norm, which work on the last axes."""
    operand, *weights = values
    shape = site.shape(operand)
    expected = tuple(call["normalized_shape"])
    axes = len(expected)
    if not 0 < axes <= len(shape) or shape[-axes:] == expected:
        return []

    def refit(fed: Shape) -> Refit:
        sizes = fed[-axes:]
        arguments: dict[str, Any] = {"normalized_shape": list(sizes) if len(sizes) > 1 else sizes[0]}
        if not weights:
            arguments["elementwise_affine"] = False
        return Refit(_NORMS[call.name], arguments, math.prod(sizes) * len(weights))

    if axes == 1:
        return widths.wrong_norm_width(site, operand, len(shape) - 1, expected[0], refit)
    message = f"The layer expects its last axes to be {show_shape(expected)}, but gets {show_shape(shape)}."
    fix = refit(shape).fix(site, "Size it for those axes.")
    wanted = (*shape[:-axes], *expected)
    return [site.fault([operand], [shape, wanted], message, fix, depends_on_size=site.grows_with_input(operand))]


_Explain = Callable[[Invocation, Site, list[int]], list[Fault]]
_BY_KIND: dict[Kind | None, _Explain] = {
    Kind.CONVOLUTION: _explain_convolution,
    Kind.POOL: _explain_pool,
    Kind.SUM: _explain_sum,
}
_BY_NAME: dict[str, _Explain] = {
    "cat": _explain_concatenation,
    **dict.fromkeys(RESHAPES, _explain_reshape),
    **dict.fromkeys(("linear", "matmul", "mm", "bmm"), _explain_product),
    **dict.fromkeys(("batch_norm", "instance_norm", "group_norm", "prelu"), _explain_by_channel),
    **dict.fromkeys(("layer_norm", "rms_norm"), _explain_layer_norm),
}
