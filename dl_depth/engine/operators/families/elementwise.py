"""Sums, element-wise products, activations, comparisons and losses."""

import torch

from dl_depth.engine.graph.settings import Equals, Mix
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators.families.products import product_then_sum
from dl_depth.engine.operators.invocation import OperatorEntry, Role, arguments, axes_of
from dl_depth.engine.operators.layouts import elementwise_layout, elementwise_size
from dl_depth.engine.operators.registry import BY_TAG, register


def elementwise(kind: Kind, role: Role = Role.COMPUTES) -> OperatorEntry:
    """Returns the entry for an operator whose result has the shape of its operands, once they are broadcast."""
    return OperatorEntry(kind, role, layout=elementwise_layout, size=elementwise_size)


BY_TAG["pointwise"] = elementwise(Kind.OTHER)

register("add sub rsub lerp", elementwise(Kind.SUM))
register("_add_relu quantized::add quantized::add_relu", Kind.SUM)
register("mul div", elementwise(Kind.MULTIPLY))
register("quantized::mul quantized::mul_relu", Kind.MULTIPLY)
register("addcmul", elementwise(Kind.OTHER), expansion=product_then_sum(torch.mul))
register("addcdiv", elementwise(Kind.OTHER), expansion=product_then_sum(torch.div))

_ACTIVATIONS = """
    relu relu6 gelu silu mish elu celu selu leaky_relu hardtanh hardswish hardsigmoid hardshrink softshrink softplus
    threshold sigmoid tanh clamp clamp_min clamp_max maximum minimum fmax fmin abs exp expm1 exp2 log log1p log2 log10
    sin cos tan atan erf erfc pow sqrt rsqrt reciprocal sign sgn heaviside
"""
register(_ACTIVATIONS, elementwise(Kind.ACTIVATION))
_UNSKIPPED_ACTIVATIONS = """
    prelu _prelu_kernel rrelu_with_noise log_sigmoid_forward glu _masked_softmax quantized::relu6 quantized::celu
    quantized::elu quantized::hardswish quantized::leaky_relu quantized::prelu quantized::sigmoid quantized::threshold
    quantized::clamp
"""
register(_UNSKIPPED_ACTIVATIONS, Kind.ACTIVATION)
register(
    "softmax log_softmax _softmax _log_softmax _safe_softmax quantized::softmax",
    elementwise(Kind.ACTIVATION),
    settings=lambda call: Mix(axes_of(call)),
)

register(
    "eq ne",
    elementwise(Kind.OTHER, Role.COMPARES),
    settings=lambda call: Equals(call["other"]) if isinstance(call["other"], int | float) else None,
)
register("lt le gt ge isnan isposinf isneginf signbit", elementwise(Kind.OTHER, Role.COMPARES))
register("isin isinf", Kind.OTHER, Role.COMPARES)

register("masked_fill floor_divide gcd lcm copysign xlogy complex polar native_dropout", elementwise(Kind.OTHER))
_UNTAGGED = """
    __lshift__ __rshift__ __ilshift__ __irshift__ linalg_cross tril triu _fused_dropout poisson binomial
    _standard_gamma _sample_dirichlet normal_functional

    fake_quantize_per_channel_affine_cachemask fake_quantize_per_tensor_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fake_quantize_learnable_per_channel_affine
    _fake_quantize_learnable_per_tensor_affine _fused_moving_avg_obs_fq_helper
    quantized::add_scalar quantized::mul_scalar quantized::add_scalar_relu quantized::mul_scalar_relu

    mse_loss huber_loss smooth_l1_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits
"""
register(_UNTAGGED, Kind.OTHER, size=elementwise_size)
register("multi_margin_loss multilabel_margin_loss_forward nll_loss_forward nll_loss2d_forward", Kind.OTHER)
register("_ctc_loss", Kind.OTHER, reads=arguments("input_lengths", "target_lengths"))
register("ctc_loss", OperatorEntry(reads=arguments("input_lengths", "target_lengths")))
