"""Operators that make a tensor from nothing, or fill one."""

import math

import torch

from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators.families.elementwise import elementwise
from dl_depth.engine.operators.invocation import Invocation, OperatorEntry, Role
from dl_depth.engine.operators.layouts import Layout, elementwise_size
from dl_depth.engine.operators.registry import register

register("empty empty_like new_empty", elementwise(Kind.OTHER, Role.ALLOCATES))
_FROM_A_SHAPE = """
    zeros ones full rand randn randint zeros_like ones_like full_like rand_like randn_like randint_like new_zeros
    new_ones new_full
"""
register(_FROM_A_SHAPE, elementwise(Kind.OTHER, Role.CREATES))
register(
    "fill zero normal uniform bernoulli random exponential cauchy log_normal geometric",
    elementwise(Kind.OTHER, Role.OVERWRITES),
)


def _strided_layout(call: Invocation) -> Layout | None:
    """Returns the layout that the arguments of `empty_strided` spell out, or None if they may be wrong."""
    shape = tuple(call["size"])
    strides = tuple(call["stride"])
    if call.written or len(shape) != len(strides) or min((*shape, *strides), default=0) < 0:
        return None
    dtype = call["dtype"]
    if dtype is None:
        dtype = call.tensors[0].dtype if call.tensors else torch.get_default_dtype()
    return Layout(shape, strides, dtype)


register("empty_strided new_empty_strided", Kind.OTHER, Role.ALLOCATES, layout=_strided_layout, size=elementwise_size)
register("empty_permuted", Kind.OTHER, Role.ALLOCATES, size=elementwise_size)


def _range_size(call: Invocation) -> int:
    """Returns how many elements `arange` makes."""
    return math.ceil((call["end"] - (call.get("start") or 0)) / (call.get("step") or 1))


_CREATES = OperatorEntry(Kind.OTHER, Role.CREATES)
register("arange range", _CREATES, size=_range_size)
register("eye", _CREATES, size=lambda call: call["n"] * (call.get("m") or call["n"]))
register("tril_indices triu_indices", _CREATES, size=lambda call: call["row"] * call["col"])
register("randperm fft_fftfreq fft_rfftfreq", _CREATES, size=lambda call: call["n"])
_SMALL = """
    scalar_tensor bartlett_window blackman_window hamming_window hann_window kaiser_window _efficientzerotensor
    _empty_affine_quantized _empty_per_channel_affine_quantized empty_quantized _new_zeros_with_same_feature_meta
"""
register(_SMALL, _CREATES)
register("linspace logspace", Kind.OTHER, size=lambda call: call["steps"])
