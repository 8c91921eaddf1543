"""Attention, and the fused layers that scripted transformers call."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from dl_depth.engine.graph.shapes import broadcast
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators import pricing, torch_private
from dl_depth.engine.operators.families.products import other_operands
from dl_depth.engine.operators.invocation import Entry, Invocation, ValueOf, Work
from dl_depth.engine.operators.layouts import dense, enlarged, shrunk
from dl_depth.engine.operators.registry import register


def _macs(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, result: torch.Tensor) -> int:
    if query.is_nested:
        sizes = [(q.numel() // q.shape[-1], k.shape[-2]) for q, k in zip(query.unbind(), key.unbind(), strict=True)]
    else:
        sizes = [(math.prod(result.shape[:-1]), key.shape[-2])]
    return sum(
        pricing.product(rows, query.size(-1), keys) + pricing.product(rows, keys, value.size(-1))
        for rows, keys in sizes
    )


def _attention(call: Invocation) -> list[Work]:
    factors = query, key, value = call.args[:3]
    macs = _macs(query, key, value, call.outputs[0])
    is_causal = "is_causal" in call.operator.positions and call["is_causal"] and not query.is_nested
    skipped = _above_diagonal(query.shape[-2], key.shape[-2]) if is_causal and macs else 0
    return [Work(Kind.ATTENTION, factors, extras=other_operands(call, *factors), macs=macs, skipped=skipped)]


def _above_diagonal(queries: int, keys: int) -> float:
    """The share of such pairs. The diagonal starts at the first of each.

    >>> _above_diagonal(2, 2), _above_diagonal(1, 4), _above_diagonal(4, 2)
    (0.25, 0.75, 0.125)
    """
    square = min(queries, keys)
    return 1 - (square * (square + 1) // 2 + (queries - square) * keys) / (queries * keys)


def _derivative(call: Invocation) -> list[Work]:
    """Each of the two products is paid once for each of its factors."""
    gradient, query, key, value = call.args[:4]
    return [Work(Kind.ATTENTION, call.args[:4], macs=2 * _macs(query, key, value, gradient))]


def _scores(call: Invocation) -> int:
    query, key = call.args[:2]
    return max(math.prod(query.shape[:-1]) * max(key.shape[-2:]), key.numel())


def _mask_fits(call: Invocation) -> bool:
    """While it is watched, torch adds the mask out of place, and so would let it enlarge the scores."""
    query, key, _, *mask = call.tensors
    scores = (*query.shape[:-1], *key.shape[-2:-1])
    return not mask or broadcast(scores, mask[0].shape) == scores


def _by_products(call: Invocation) -> torch.Tensor:
    query, key, value = call.args[:3]
    mask = call["attn_mask"]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    settings = {name: call[name] for name in ("dropout_p", "is_causal", "scale", "enable_gqa")}
    return torch_private.attention_by_products(query, key, value, mask, **settings)


def _expansion(call: Invocation, value_of: ValueOf) -> Any:
    """A learned query or key makes one of the products a weight layer."""
    if not any(value_of(tensor).is_weight for tensor in call.args[:3]):
        return None
    # The products would accept what the fused operator refuses, so such a call is left for it to judge.
    dtypes, mask = {tensor.dtype for tensor in call.args[:3]}, call["attn_mask"]
    is_valid = len(dtypes) == 1 and (mask is None or mask.dtype in (torch.bool, torch.float32, *dtypes))
    return _by_products if is_valid and _mask_fits(call) else None


def _flex_layout(call: Invocation) -> Any:
    """torch has checked the operands. The result lies in memory as the query does, and two statistics follow it."""
    query, _, value = call.args[:3]
    order = sorted(range(query.dim() - 1, -1, -1), key=query.stride)
    statistics = dense(query.shape[:-1], torch.float64 if query.dtype == torch.float64 else torch.float32)
    return dense((*query.shape[:-1], value.shape[-1]), query.dtype, order), statistics, statistics


def _cpu_kernel_layout(call: Invocation) -> Any:
    query, key, value = call.args[:3]
    if key.shape != value.shape or query.shape[::3] != key.shape[::3] or not _mask_fits(call):
        return None
    result, statistics = call.with_tensors(shrunk).run()
    return enlarged(result, query.shape), enlarged(statistics, query.shape[:-1])


_FUSED = Entry(Kind.ATTENTION, works=_attention, size=_scores)
register(
    "scaled_dot_product_attention",
    _FUSED,
    layout=lambda call: NotImplemented if _mask_fits(call) else None,
    expansion=_expansion,
)
_KERNELS = """
    _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps
"""
register(_KERNELS, _FUSED)
register("_scaled_dot_product_flash_attention_for_cpu", _FUSED, layout=_cpu_kernel_layout)
register("higher_order::flex_attention", _FUSED, layout=_flex_layout)
_DERIVATIVES = """
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward
"""
register(_DERIVATIVES, Kind.ATTENTION, works=_derivative)


def _multi_head(call: Invocation, operands: list[torch.Tensor], heads: int) -> tuple[torch.Tensor, ...]:
    """The attention of a scripted `nn.MultiheadAttention`, with its queries and keys."""
    query, key, value = (
        F.linear(data, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for data, weight, bias in zip(operands, call["qkv_weight"].chunk(3), call["qkv_bias"].chunk(3), strict=True)
    )
    allowed = None if call["mask"] is None else call["mask"] == 0
    if allowed is not None and call["mask_type"] == 1:
        allowed = allowed[:, None, None]
    mixed = F.scaled_dot_product_attention(query, key, value, allowed).transpose(1, 2).flatten(2)
    return F.linear(mixed, call["proj_weight"], call["proj_bias"]), query, key


def _native_attention(call: Invocation) -> tuple[torch.Tensor, torch.Tensor | None]:
    result, query, key = _multi_head(call, list(call.args[:3]), call["num_head"])
    if not call["need_weights"]:
        return result, None
    # Element-wise, because the attention above has already paid for these scores.
    weights = ((query.unsqueeze(-2) * key.unsqueeze(-3)).sum(-1) / query.shape[-1] ** 0.5).softmax(-1)
    return result, weights.mean(1) if call["average_attn_weights"] else weights


def _encoder_layer(call: Invocation) -> torch.Tensor:
    def attend(x: torch.Tensor) -> torch.Tensor:
        return _multi_head(call, [x, x, x], call["num_heads"])[0]

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        hidden = F.linear(x, call["ffn_weight_1"], call["ffn_bias_1"])
        return F.linear(F.gelu(hidden) if call["use_gelu"] else hidden.relu(), call["ffn_weight_2"], call["ffn_bias_2"])

    x = call["src"]
    for number, branch in enumerate((attend, feed_forward), 1):
        norm = (x.shape[-1:], call[f"norm_weight_{number}"], call[f"norm_bias_{number}"], call["eps"])
        x = x + branch(F.layer_norm(x, *norm)) if call["norm_first"] else F.layer_norm(x + branch(x), *norm)
    return x


register("_native_multi_head_attention", Entry(expansion=lambda *_: _native_attention))
register("_transformer_encoder_layer_fwd", Entry(expansion=lambda *_: _encoder_layer))
