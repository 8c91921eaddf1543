"""Convolutions."""

from collections.abc import Callable
from typing import Any

import torch

from dl_depth.engine.graph.settings import Convolution, Mix, window_count
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators import pricing, torch_private
from dl_depth.engine.operators.families.products import other_operands, with_fused_activation
from dl_depth.engine.operators.invocation import Invocation, OperatorEntry, Work, per_axis
from dl_depth.engine.operators.layouts import USUAL_DTYPES, Layout, channels_last, dense
from dl_depth.engine.operators.registry import register


def _convolution_settings(
    kernel: torch.Size, result: torch.Size, given: Callable[[str], Any], transposed: bool
) -> Convolution:
    """Returns a convolution's settings in one spelling. `given` looks up an argument by name, or returns None."""
    axes = len(kernel) - 2
    dilation = per_axis(given("dilation"), axes)
    groups = given("groups") or 1
    padding = given("padding")
    if padding == "same":
        padding = [(size - 1) * gap // 2 for size, gap in zip(kernel[2:], dilation, strict=True)]
    elif padding == "valid":
        padding = 0
    output_padding = per_axis(given("output_padding"), axes, 0)
    return Convolution(
        in_channels=kernel[0] if transposed else kernel[1] * groups,
        out_channels=result[-axes - 1],
        kernel_size=tuple(kernel[2:]),
        stride=per_axis(given("stride"), axes),
        padding=per_axis(padding, axes, 0),
        dilation=dilation,
        groups=groups,
        bias=given("bias") is not None,
        transposed=transposed,
        output_padding=output_padding if any(output_padding) else (),
    )


def _convolution_work(call: Invocation, inputs: list[Any], kernel: torch.Size, given: Callable[[str], Any]) -> Work:
    """Returns the node for a convolution of the call's first argument with a kernel of this shape."""
    data, result = call.args[0], call.outputs[0].shape
    transposed = bool(given("transposed")) or "transpose" in call.name
    macs = pricing.convolution(data.shape, kernel, result, transposed) * pricing.real_products(data)
    settings = _convolution_settings(kernel, result, given, transposed)
    return Work(Kind.CONVOLUTION, inputs, extras=other_operands(call, *inputs), macs=macs, settings=settings)


def _convolution_works(call: Invocation) -> list[Work]:
    return [_convolution_work(call, list(call.args[:2]), call.args[1].shape, call.get)]


def _geometry(call: Invocation, kernel: torch.Tensor) -> list[tuple[int, ...]]:
    """Returns the stride, padding, dilation and output padding, each with one number for each axis."""
    return [per_axis(call[name], kernel.dim() - 2) for name in ("stride", "padding", "dilation", "output_padding")]


def _layout_maker(call: Invocation, data: torch.Tensor, kernel: torch.Tensor, bias: Any) -> Any:
    """Returns `dense` or `channels_last`, as the CPU kernel lays out its results. None if it rejects the operands."""
    is_channels_last = torch_private.convolution_is_channels_last(
        data, kernel, bias, _geometry(call, kernel), call["transposed"], call["groups"]
    )
    if is_channels_last is None:
        return None
    return channels_last if is_channels_last else dense


def _output_sizes(call: Invocation, data: torch.Tensor, kernel: torch.Tensor) -> list[int] | None:
    """Returns the result's size along each spatial axis, or None if the settings are wrong or leave one empty."""
    geometry = _geometry(call, kernel)
    if any(len(setting) != kernel.dim() - 2 for setting in geometry):
        return None
    transposed = call["transposed"]
    sizes = []
    for size, taps, stride, padding, dilation, extra in zip(data.shape[2:], kernel.shape[2:], *geometry, strict=True):
        if min(stride, dilation) < 1:
            return None
        if extra and not (transposed and 0 < extra < max(stride, dilation)):
            return None
        if transposed:
            sizes.append((size - 1) * stride - 2 * padding + (taps - 1) * dilation + 1 + extra)
        else:
            sizes.append(window_count(size, taps, stride, padding, dilation))
    return sizes if min(sizes) >= 1 else None


def _convolution_layout(call: Invocation) -> Layout | None:
    """Returns the result's layout, or None if the operands may be wrong."""
    data, kernel, bias = call.args[:3]
    if data.dtype not in USUAL_DTYPES or any(tensor.dtype != data.dtype for tensor in call.tensors):
        return None
    if kernel.dim() not in (3, 4, 5) or data.dim() != kernel.dim() or not data.numel() or not kernel.numel():
        return None
    sizes = _output_sizes(call, data, kernel)
    if sizes is None:
        return None
    make_layout = _layout_maker(call, data, kernel, bias)
    if make_layout is None:
        return None
    channels = kernel.shape[1] * call["groups"] if call["transposed"] else kernel.shape[0]
    return make_layout((data.shape[0], channels, *sizes), data.dtype)


# torch spells the first group with `convolution`, so that one rule gives the shapes of all.
_SPELLINGS = """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d _convolution_mode

    _convolution convolution_overrideable mkldnn_convolution _nnpack_spatial_convolution cudnn_convolution
    cudnn_convolution_transpose cudnn_convolution_relu miopen_convolution _mps_convolution miopen_convolution_transpose
    miopen_convolution_relu miopen_depthwise_convolution _mps_convolution_transpose _conv_depthwise2d conv_depthwise3d
    _slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d slow_conv_transpose2d
    slow_conv_transpose3d
"""
register(_SPELLINGS, Kind.CONVOLUTION, works=_convolution_works)
register("convolution", Kind.CONVOLUTION, works=_convolution_works, layout=_convolution_layout)


def _derivative_works(call: Invocation) -> list[Work]:
    """Returns the node for `convolution_backward`.

    The derivative by the input is the transposed convolution, and that by the kernel costs as much.
    """
    gradient, data, kernel = call.args[:3]
    by_input, by_kernel, _ = call["output_mask"]
    macs = pricing.convolution(data.shape, kernel.shape, gradient.shape, call["transposed"])
    macs = macs * (by_input + by_kernel) * pricing.real_products(data)
    if not by_input:
        return [Work(Kind.PRODUCT, (gradient, data), macs=macs)]
    settings = _convolution_settings(kernel.shape, data.shape, call.get, not call["transposed"])
    return [Work(Kind.CONVOLUTION, (gradient, kernel), extras=[data], macs=macs, settings=settings)]


def _derivative_layout(call: Invocation) -> Any:
    """Returns the layouts of the gradients of the input, the kernel and the bias, with None for one not asked for."""
    gradient, data, kernel = call.args[:3]
    if not (make_layout := _layout_maker(call, data, kernel, None)):
        return NotImplemented
    layouts = [
        make_layout(data.shape, data.dtype),
        make_layout(kernel.shape, kernel.dtype),
        dense(gradient.shape[1:2], kernel.dtype),
    ]
    return tuple(layout if wanted else None for layout, wanted in zip(layouts, call["output_mask"], strict=True))


register("convolution_backward", Kind.CONVOLUTION, works=_derivative_works, layout=_derivative_layout)


def _deformable_works(call: Invocation) -> list[Work]:
    given = {"groups": call["groups"], "bias": call["bias"]}
    for setting, stem in (("stride", "stride"), ("padding", "pad"), ("dilation", "dilation")):
        given[setting] = (call[f"{stem}_h"], call[f"{stem}_w"])
    inputs = [call["input"], call["weight"], call["offset"], call["mask"]]
    return [_convolution_work(call, inputs, call["weight"].shape, given.get)]


register("torchvision::deform_conv2d", Kind.CONVOLUTION, works=_deformable_works)


def _quantized_works(call: Invocation) -> list[Work]:
    """Returns the nodes for a quantized convolution, whose kernel and settings are packed into one argument."""
    data, packed = call.args[:2]
    kernel, *bias = torch_private.unpack(packed)
    axes = data.dim() - 2  # one-dimensional kernels are stored as two-dimensional ones
    given = {name: getattr(packed, name)()[-axes:] for name in ("stride", "padding", "dilation")}
    given |= {"groups": packed.groups(), "bias": bias or None}
    shape = torch.Size([*kernel.shape[:2], *kernel.shape[-axes:]])
    return with_fused_activation(call, _convolution_work(call, [data, packed], shape, given.get))


for _form in ("conv{}d", "conv{}d_relu", "conv{}d_dynamic", "conv_transpose{}d", "conv_transpose{}d_dynamic"):
    register(
        " ".join(f"quantized::{_form.format(axes)}" for axes in "123"),
        OperatorEntry(Kind.CONVOLUTION, works=_quantized_works),
    )


def _time_first_works(call: Invocation) -> list[Work]:
    """Returns the node for `conv_tbc`, whose input's axes are time, batch and channels."""
    taps, channels, _ = call["weight"].shape
    macs = pricing.product(call.outputs[0].numel(), taps * channels, 1)
    return [Work(Kind.CONVOLUTION, call.args[:2], extras=call.args[2:3], macs=macs, settings=Mix((0, 2)))]


register("conv_tbc", Kind.CONVOLUTION, works=_time_first_works)
