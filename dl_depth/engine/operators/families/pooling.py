"""Operators that slide a window without weights: pools, resizing and unfolding."""

import math
from typing import Any

from dl_depth.engine.graph.settings import Adaptive, Fold, Resize, Sliding, Unshuffle
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators.invocation import Invocation, OperatorEntry, per_axis
from dl_depth.engine.operators.layouts import sampled_layout
from dl_depth.engine.operators.registry import register


def _spatial_rank(call: Invocation) -> int:
    """Returns how many axes the window slides along: the digit in a name such as `max_pool3d`, or else 2."""
    return next((int(letter) for letter in call.name if letter.isdigit()), 2)


def _sliding_settings(call: Invocation) -> Sliding:
    axes = _spatial_rank(call)
    kernel = per_axis(call["kernel_size"], axes)
    return Sliding(
        kernel_size=kernel,
        stride=per_axis(call["stride"], axes, kernel),
        padding=per_axis(call["padding"], axes, 0),
        dilation=per_axis(call.get("dilation"), axes),
    )


def _pool_layout(call: Invocation) -> Any:
    """Returns the result's layout, found by pooling two samples of two channels."""
    if len(call.tensors) != 1:
        return NotImplemented
    data = call.args[0]
    return sampled_layout(call, data, range(data.dim() - _spatial_rank(call)))


def _resized_size(call: Invocation) -> int:
    """Returns how many elements the input or the result has, whichever is larger."""
    data, sizes = call.args[0], call["output_size"]
    if sizes is None:
        return math.ceil(data.numel() * max(math.prod(call["scale_factors"]), 1))
    return max(data.numel(), math.prod(data.shape[: -len(sizes)]) * math.prod(sizes))


_WINDOWED = """
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices
    quantized_max_pool1d quantized_max_pool2d quantized_max_pool3d quantized::max_pool1d quantized::max_pool2d
    mkldnn_max_pool2d mkldnn_max_pool3d
"""
register(_WINDOWED, Kind.POOL, settings=_sliding_settings, layout=_pool_layout)
_ADAPTIVE = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    adaptive_max_pool2d adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d mkldnn_adaptive_avg_pool2d
"""
register(
    _ADAPTIVE,
    Kind.POOL,
    settings=lambda call: Adaptive(tuple(call.outputs[0].shape[-_spatial_rank(call) :])),
    size=_resized_size,
)


def _interpolation_entry(taps: int, *, antialias: bool = False) -> OperatorEntry:
    """Returns the entry for an interpolation that reads `taps` neighbours along each axis."""

    def settings(call: Invocation) -> Resize:
        return Resize(_spatial_rank(call), taps, "corners" if call.get("align_corners") else "centres", antialias)

    return OperatorEntry(Kind.RESIZE, settings=settings, size=_resized_size)


register(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d max_unpool2d max_unpool3d",
    Kind.RESIZE,
    settings=lambda call: Resize(_spatial_rank(call)),
    size=_resized_size,
)
register("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", _interpolation_entry(taps=1))
register("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", _interpolation_entry(taps=2))
register("upsample_bicubic2d", _interpolation_entry(taps=4))
register("_upsample_bilinear2d_aa", _interpolation_entry(taps=2, antialias=True))
register("_upsample_bicubic2d_aa", _interpolation_entry(taps=4, antialias=True))
register("_upsample_lanczos2d_aa", _interpolation_entry(taps=6, antialias=True))
register("pixel_shuffle", Kind.RESIZE, settings=lambda _: Resize(rank=2))
register("pixel_unshuffle", Kind.RESIZE, settings=lambda _: Unshuffle(rank=2))

register(
    "im2col",
    Kind.OTHER,
    settings=_sliding_settings,
    size=lambda call: call["self"].numel() * math.prod(call["kernel_size"]),
)
register("col2im", Kind.OTHER, settings=lambda call: Fold(_sliding_settings(call)))
