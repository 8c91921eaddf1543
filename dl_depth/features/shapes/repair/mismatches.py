"""The readings of an operator that failed on its operands' shapes, the likeliest first, if it is understood."""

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
from dl_depth.features.shapes.explaining.layouts import Reader, Refit
from dl_depth.features.shapes.explaining.site import Site

RESHAPES = ("view", "reshape", "unflatten")
_NORMS = {"batch_norm": "BatchNorm", "instance_norm": "InstanceNorm", "layer_norm": "LayerNorm", "rms_norm": "RMSNorm"}


def readings(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    """`values` holds the number of each tensor in the call."""
    entry = call.operator.entry
    explain = _BY_NAME.get(call.name) or _BY_KIND.get(entry.kind)
    if explain is None and entry.size is elementwise_size:
        return operands.wrong_terms(site, values)
    return explain(call, site, values) if explain else []


def _sum(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    shapes = list(map(site.shape, values))
    fits = broadcast(*shapes) is not None and (not call.written or broadcast(*shapes) == shapes[0])
    return [] if fits or len(values) != 2 else operands.wrong_sum(site, values, "cannot be added")


def _concatenation(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    (rank, *others), axis = {len(site.shape(value)) for value in values}, call["dim"]
    return operands.wrong_join(site, values, axis % rank) if not others and -rank <= axis < rank else []


def target_of(call: Invocation) -> Shape:
    """The shape that a reshape asks for."""
    shape = tuple(call.tensors[0].shape)
    if call.name != "unflatten":
        return tuple(call.args[1]) if isinstance(call.args[1], list | tuple) else ()
    return (*shape[: call["dim"]], *call["sizes"], *shape[call["dim"] :][1:])


def _reshape(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    is_plain = call.tensors[0].layout is torch.strided and not call.tensors[0].is_nested
    return reshapes.wrong_reshape(site, values[0], target) if is_plain and (target := target_of(call)) else []


def _convolution(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    if call.operator.signature.arguments[:2] != ("input", "weight") or not 3 <= call.args[1].dim() <= 5:
        return []
    shape, kernel = site.shape(values[0]), site.shape(values[1])
    if len(shape) not in (len(kernel), len(kernel) - 1):
        return []
    is_transposed = call.get("transposed") or "transpose" in call.name
    channels = kernel[1] * (call.get("groups") or 1) if is_transposed else kernel[0]
    call.outputs = [torch.empty((1, channels, *kernel[2:]), device="meta")]  # its settings are read off a result
    settings = works_of(call)[-1].settings
    assert isinstance(settings, Convolution)
    axis = len(shape) - len(kernel) + 1
    if shape[axis] == settings.in_channels:
        return windows.kernel_too_large(site, values[0], settings)
    written: dict[str, Any] = {"padding": "same"} if call.get("padding") == "same" else {}
    shown = None
    # A module with a `padding_mode` pads its input first.
    for index, node, operand in site.behind(values[0]):
        if site.at(index).module == site.module in site.layers and isinstance(node.settings, Pad):
            written, shown = {"padding": node.settings.before, "padding_mode": node.settings.mode}, site.shape(operand)
        break
    built = functools.partial(refits.convolutions, settings, written=written)
    reader = Reader(values[0], axis, settings.in_channels, built, shown=shown)
    faults = widths.wrong_width(site, reader)
    if axis == 0 and settings.in_channels == 1:
        fed, edit = (shape[0], 1, *shape[1:]), Edit("before", site.module, "x.unsqueeze(1)")
        advice = "It takes the batch for the channels. Give its input an axis for the one channel."
        faults.insert(0, reader.fault(site, fed, Fix(advice, edits=(edit,))))
    return faults


def _pool(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    entry = call.operator.entry
    if "adaptive" in call.name or "fractional" in call.name or not entry.settings:
        return []
    window = entry.settings(call)
    assert isinstance(window, Sliding)
    return windows.pool_too_large(site, values[0], window, is_max="max" in call.name)


def _product(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    left, right = values[:2]
    is_linear, shape, weight = call.name == "linear", site.shape(left), site.shape(right)
    if not shape or len(weight) != 2 or not (is_linear or site.values[right].is_weight):
        return []
    expected, features = weight[::-1] if is_linear else weight
    # The weight may lie the wrong way round, unless it is that of an nn.Linear.
    if shape[-1] == expected or (shape[-1] == features and site.layers.get(site.module) != ""):
        return []
    has_bias = len(values) > 2
    reader = Reader(
        left, len(shape) - 1, expected, lambda fed: [refits.linear(fed, features, bias=has_bias)], "features"
    )
    return widths.wrong_width(site, reader._replace(takes_vectors=True))


def _by_channel(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    learned = sum(site.values[value].learned for value in values[1:])

    def refit(shape: Shape) -> Refit:
        width = shape[1]
        if call.name == "prelu":
            return Refit("PReLU", {"num_parameters": width}, width)
        if call.name == "group_norm":
            layer, arguments = "GroupNorm", {"num_groups": math.gcd(call["num_groups"], width), "num_channels": width}
        else:
            layer, arguments = f"{_NORMS[call.name]}{max(len(shape) - 2, 1)}d", {"num_features": width}
        return Refit(layer, arguments | ({} if learned else {"affine": False}), width * learned)

    shape = site.shape(values[0])
    if len(shape) < 2:
        return []
    if len(values) > 1:
        return widths.same_shape(site, values[0], 1, math.prod(site.shape(values[1])), refit)
    if call.name != "group_norm" or shape[1] % call["num_groups"] == 0:
        return []
    message = f"{shape[1]} channels ({show_shape(shape)}) do not split into {call['num_groups']} groups."
    return [site.fault(values, [shape], message, refit(shape).fix(site, "Use a number of groups that divides them."))]


def _over_last_axes(call: Invocation, site: Site, values: list[int]) -> list[Fault]:
    shape, expected = site.shape(values[0]), tuple(call["normalized_shape"])
    if not 0 < len(expected) <= len(shape) or shape[-len(expected) :] == expected:
        return []

    def refit(fed: Shape) -> Refit:
        sizes = fed[-len(expected) :]
        arguments: dict[str, Any] = {"normalized_shape": list(sizes) if len(sizes) > 1 else sizes[0]}
        arguments |= {} if len(values) > 1 else {"elementwise_affine": False}
        return Refit(_NORMS[call.name], arguments, math.prod(sizes) * (len(values) - 1))

    if len(expected) == 1:
        return widths.same_shape(site, values[0], len(shape) - 1, expected[0], refit)
    message = f"The layer expects its last axes to be {show_shape(expected)}, but gets {show_shape(shape)}."
    fix, wanted = refit(shape).fix(site, "Size it for those axes."), (*shape[: -len(expected)], *expected)
    return [site.fault(values[:1], [shape, wanted], message, fix, depends_on_size=site.grows_with_input(values[0]))]


_Explain = Callable[[Invocation, Site, list[int]], list[Fault]]
_BY_KIND: dict[Kind | None, _Explain] = {Kind.CONVOLUTION: _convolution, Kind.POOL: _pool, Kind.SUM: _sum}
_BY_NAME: dict[str, _Explain] = {
    "cat": _concatenation,
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("linear", "matmul", "mm", "bmm"), _product),
    **dict.fromkeys(("batch_norm", "instance_norm", "group_norm", "prelu"), _by_channel),
    **dict.fromkeys(("layer_norm", "rms_norm"), _over_last_axes),
}
