"""One small rule for each family of operators that holds MACs. Rules read shapes, never elements."""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from dl_depth.capture import pricing, torch_private
from dl_depth.capture.operators import Invocation, Work, per_axis, short_name, tensors_in
from dl_depth.errors import DlDepthError
from dl_depth.graph import Kind

Rule = Callable[[Invocation], list[Work]]
Counter = TypeVar("Counter", bound=Callable[..., int])
RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def register_rule(name: str) -> Callable[[Counter], Counter]:
    """Count an operator that dldepth does not know.

    The decorated function gets the operator's arguments and returns its MACs, 0 if it holds none.
    It may read the shapes of tensors, but not their elements.
    """

    def register(count: Counter) -> Counter:
        def rule(call: Invocation) -> list[Work]:
            try:
                macs = operator.index(count(*call.args, **call.kwargs))
                if macs < 0:
                    raise ValueError(f"it returned {macs}")
            except Exception as error:
                raise DlDepthError(
                    f"The rule for {name} failed ({type(error).__name__}: {error}). "
                    "It must take the operator's arguments and return a whole number of MACs."
                ) from error
            return [Work(Kind.PRODUCT if macs else Kind.OTHER, call.tensors, macs=macs)]

        RULES[short_name(name)] = rule
        return count

    return register


def _others(call: Invocation, *factors: Any) -> list[torch.Tensor]:
    skipped = (*factors, call["out"])
    return [tensor for tensor in call.tensors if not any(tensor is factor for factor in skipped)]


# Convolutions

CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution _convolution"


def _convolution_work(call: Invocation, inputs: list[Any], kernel: torch.Size, given: Callable[[str], Any]) -> Work:
    source, result = call.args[0].shape, call.outputs[0].shape
    axes = len(kernel) - 2
    transposed = bool(given("transposed")) or "transpose" in call.name
    dilation = per_axis(given("dilation"), axes)
    padding = given("padding")
    if isinstance(padding, str):
        padding = [(size - 1) * gap // 2 * (padding == "same") for size, gap in zip(kernel[2:], dilation, strict=True)]
    groups = given("groups") or 1
    settings = {
        "in_channels": kernel[0] if transposed else kernel[1] * groups,
        "out_channels": result[-axes - 1],
        "kernel_size": tuple(kernel[2:]),
        "stride": per_axis(given("stride"), axes),
        "padding": per_axis(padding, axes, 0),
        "dilation": dilation,
        "groups": groups,
        "bias": given("bias") is not None,
        "transposed": transposed,
    }
    if any(extra := per_axis(given("output_padding"), axes, 0)):
        settings["output_padding"] = extra
    macs = pricing.convolution(source, kernel, result, transposed)
    return Work(Kind.CONVOLUTION, inputs, extras=_others(call, *inputs), macs=macs, settings=settings)


@_rule(f"""
    {CONVOLUTIONS} _convolution_mode convolution_overrideable mkldnn_convolution _nnpack_spatial_convolution
    cudnn_convolution cudnn_convolution_transpose cudnn_convolution_relu miopen_convolution _mps_convolution
    miopen_convolution_transpose miopen_convolution_relu miopen_depthwise_convolution _mps_convolution_transpose
    _conv_depthwise2d conv_depthwise3d _slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d
    slow_conv_dilated3d slow_conv_transpose2d slow_conv_transpose3d
""")
def _convolution(call: Invocation) -> list[Work]:
    return [_convolution_work(call, list(call.args[:2]), call.args[1].shape, call.__getitem__)]


@_rule("torchvision::deform_conv2d")
def _deformable_convolution(call: Invocation) -> list[Work]:
    given = {"groups": call["groups"], "bias": call["bias"]}
    for setting, stem in (("stride", "stride"), ("padding", "pad"), ("dilation", "dilation")):
        given[setting] = (call[f"{stem}_h"], call[f"{stem}_w"])
    inputs = [call["input"], call["weight"], call["offset"], call["mask"]]
    return [_convolution_work(call, inputs, call["weight"].shape, given.get)]


@_rule(" ".join(f"quantized::conv{family}{axes}d{suffix}" for axes in "123" for family, suffix in (
    ("", ""), ("", "_relu"), ("", "_dynamic"), ("_transpose", ""), ("_transpose", "_dynamic"),
)))  # fmt: skip
def _quantized_convolution(call: Invocation) -> list[Work]:
    source, packed = call.args[:2]
    kernel, *bias = torch_private.unpack(packed)
    axes = source.dim() - 2  # one-dimensional kernels are stored as two-dimensional ones
    given = {name: getattr(packed, name)()[-axes:] for name in ("stride", "padding", "dilation")}
    given |= {"groups": packed.groups(), "bias": bias or None}
    shape = torch.Size([*kernel.shape[:2], *kernel.shape[-axes:]])
    return _with_fused_activation(call, _convolution_work(call, [source, packed], shape, given.get))


def _with_fused_activation(call: Invocation, work: Work) -> list[Work]:
    return [work, Work(Kind.ACTIVATION, [])] if "relu" in call.name or "tanh" in call.name else [work]


@_rule("conv_tbc")
def _time_first_convolution(call: Invocation) -> list[Work]:
    taps, channels, _ = call["weight"].shape
    macs = pricing.product(call.outputs[0].numel(), taps * channels, 1)
    return [Work(Kind.CONVOLUTION, call.args[:2], extras=call.args[2:3], macs=macs)]


# Matrix products


def _product_work(call: Invocation, left: Any, right: Any, inner: int, repeats: int = 1) -> Work:
    result = call.outputs[0]
    columns = result.shape[-1] if result.dim() else 1
    macs = pricing.product(repeats * math.prod(result.shape[:-1]), inner, columns)
    extras = _others(call, left, right)
    settings = {"in_features": inner, "out_features": columns, "bias": bool(extras)}
    return Work(Kind.PRODUCT, (left, right), extras=extras, macs=macs, settings=settings)


PRODUCTS = "matmul mm bmm mv dot vdot"
ADDED_PRODUCTS = "addmm baddbmm addmv addbmm"


@_rule(f"""
    {PRODUCTS} _int_mm _scaled_mm _scaled_mm_v2 _sparse_sparse_matmul _sparse_mm _sparse_mm_reduce_impl hspmm smm
    mkldnn_linear _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _dyn_quant_matmul_4bit
    _weight_int4pack_mm_with_scales_and_zeros _mixed_dtypes_linear _sparse_semi_structured_linear quantized::matmul
    quantized::int4mm_packed_weight_cpu quantized::linear_dynamic_fp16_unpacked_weight mkl::_mkl_linear
""")
def _product(call: Invocation) -> list[Work]:
    left, right = call.args[:2]
    return [_product_work(call, left, right, left.shape[-1])]


@_rule("linear")
def _linear(call: Invocation) -> list[Work]:
    source, weight = call.args[:2]
    return [_product_work(call, source, weight, weight.shape[-1])]


@_rule(" ".join(f"quantized::linear{suffix}" for suffix in (
    "", "_relu", "_leaky_relu", "_tanh", "_dynamic", "_relu_dynamic", "_dynamic_fp16", "_relu_dynamic_fp16",
)))  # fmt: skip
def _quantized_linear(call: Invocation) -> list[Work]:
    return _with_fused_activation(call, *_product(call))


@_rule(f"{ADDED_PRODUCTS} _addmm_activation _sparse_addmm sspaddmm sparse_sampled_addmm addr")
def _added_product(call: Invocation) -> list[Work]:
    left, right = call.args[1:3]
    inner = 1 if call.name == "addr" else left.shape[-1]
    return [_product_work(call, left, right, inner, repeats=left.shape[0] if call.name == "addbmm" else 1)]


@_rule("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2 transformers::grouped_mm_fallback")
def _grouped_product(call: Invocation) -> list[Work]:
    """The groups partition one axis, so the cost is that of one product, whichever group a row falls in."""
    left, right = call.args[:2]
    work = _product_work(call, left, right, left.shape[-1])
    if left.dim() == right.dim() == 2:
        work = work._replace(macs=pricing.product(left.shape[0], left.shape[1], right.shape[-1]))
    return [work]


@_rule("einsum")
def _product_over_one(call: Invocation) -> list[Work]:
    """Every other einsum is split into products before it gets here."""
    return [_product_work(call, call.tensors[0], call.tensors[1], 1)]


@_rule("linalg_vecdot")
def _vector_product(call: Invocation) -> list[Work]:
    left, right = call.args[:2]
    return [_product_work(call, left, right, torch.broadcast_shapes(left.shape, right.shape)[call["dim"]])]


@_rule("cdist _cdist_forward _euclidean_dist _pdist_forward")
def _distances(call: Invocation) -> list[Work]:
    """Euclidean distances are a matrix product in disguise; the other norms multiply nothing."""
    if call["p"] not in (None, 2):
        return [Work(Kind.OTHER, call.tensors)]
    return [_product_work(call, call.tensors[0], call.tensors[-1], call.tensors[0].shape[-1])]


@_rule("affine_grid_generator cudnn_affine_grid_generator")
def _affine_grid(call: Invocation) -> list[Work]:
    return [Work(Kind.OTHER, call.tensors, macs=pricing.product(call.outputs[0].numel(), call.args[0].shape[-1], 1))]


@_rule("bilinear")
def _bilinear(call: Invocation) -> list[Work]:
    _, left, right = call["weight"].shape
    macs = pricing.product(call.outputs[0].numel(), left + 1, right)
    return [Work(Kind.PRODUCT, call.args[:3], extras=tensors_in([call["bias"]]), macs=macs)]


# Attention


@_rule("""
    scaled_dot_product_attention _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention higher_order::flex_attention
    _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps
""")
def _attention(call: Invocation) -> list[Work]:
    query, key, value = call.args[:3]
    if query.is_nested:
        sizes = [(q.numel() // q.shape[-1], k.shape[-2]) for q, k in zip(query.unbind(), key.unbind(), strict=True)]
    else:
        sizes = [(math.prod(call.outputs[0].shape[:-1]), key.shape[-2])]
    macs = sum(
        pricing.product(rows, query.shape[-1], keys) + pricing.product(rows, keys, value.shape[-1])
        for rows, keys in sizes
    )
    return [Work(Kind.ATTENTION, call.args[:3], extras=_others(call, query, key, value), macs=macs)]


# Recurrent layers

RECURRENT_STACKS = "lstm gru rnn_tanh rnn_relu"
RECURRENT_CELLS = "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"


def _recurrent_work(call: Invocation, inputs: list[Any], weights: list[Any]) -> Work:
    """Each matrix multiplies one vector for every real time step of every sequence."""
    steps = math.prod(call.args[0].shape[:-1])
    tensors = [t for w in weights for t in ([w] if isinstance(w, torch.Tensor) else torch_private.unpack(w))]
    macs = sum(pricing.product(steps, *tensor.shape) for tensor in tensors if tensor.dim() == 2)
    return Work(Kind.RECURRENT, inputs + weights, macs=macs)


@_rule(f"{RECURRENT_STACKS} quantized_lstm quantized_gru")
def _recurrent_stack(call: Invocation) -> list[Work]:
    weights = list(call["params"])
    each = len(weights) // call["num_layers"]
    sequence = tensors_in([call.args[0], call["hx"]])
    return [
        _recurrent_work(call, [] if start else sequence, weights[start : start + each])
        for start in range(0, len(weights), each)
    ]


@_rule(RECURRENT_CELLS + "".join(f" quantized::quantized_{cell}_dynamic" for cell in RECURRENT_CELLS.split()))
def _recurrent_cell(call: Invocation) -> list[Work]:
    weights = [*call.args[2:4], *tensors_in(call.args[4:])]
    return [_recurrent_work(call, tensors_in(call.args[:2]), weights)]
