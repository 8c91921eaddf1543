"""Attention, and the fused layers that scripted transformers call."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from dl_depth.engine.graph.shapes import broadcast
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators import pricing, torch_private
from dl_depth.engine.operators.families.products import other_operands
from dl_depth.engine.operators.invocation import Invocation, OperatorEntry, ValueOf, Work
from dl_depth.engine.operators.layouts import dense, enlarged, shrunk
from dl_depth.engine.operators.registry import register


def _attention_macs(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, result: torch.Tensor) -> int:
    """Returns the MACs of the two products: queries by keys, and scores by values."""
    if query.is_nested:
        sizes = [(q.numel() // q.shape[-1], k.shape[-2]) for q, k in zip(query.unbind(), key.unbind(), strict=True)]
    else:
        sizes = [(math.prod(result.shape[:-1]), key.shape[-2])]
    return sum(
        pricing.product(rows, query.size(-1), keys) + pricing.product(rows, keys, value.size(-1))
        for rows, keys in sizes
    )


def _attention_works(call: Invocation) -> list[Work]:
    """Returns the node for fused attention, with the share of its MACs that a causal mask makes needless."""
    factors = call.args[:3]
    query, key, value = factors
    macs = _attention_macs(query, key, value, call.outputs[0])
    is_causal = "is_causal" in call.operator.positions and call["is_causal"] and not query.is_nested
    skipped = _share_above_diagonal(query.shape[-2], key.shape[-2]) if is_causal and macs else 0
    return [Work(Kind.ATTENTION, factors, extras=other_operands(call, *factors), macs=macs, skipped=skipped)]


def _share_above_diagonal(queries: int, keys: int) -> float:
    """Returns the share of query-key pairs that a causal mask hides. The diagonal starts at the first of each.

    >>> _share_above_diagonal(2, 2), _share_above_diagonal(1, 4), _share_above_diagonal(4, 2)
    (0.25, 0.75, 0.125)
    """
    square = min(queries, keys)
    return 1 - (square * (square + 1) // 2 + (queries - square) * keys) / (queries * keys)


def _derivative_works(call: Invocation) -> list[Work]:
    """Returns the node for attention's backward pass, which pays for each product once for each of its factors."""
    gradient, query, key, value = call.args[:4]
    return [Work(Kind.ATTENTION, call.args[:4], macs=2 * _attention_macs(query, key, value, gradient))]


def _attention_size(call: Invocation) -> int:
    """Returns the most elements in the scores, the queries or the keys."""
    query, key = call.args[:2]
    return max(math.prod(query.shape[:-1]) * max(key.shape[-2:]), key.numel())


def _mask_fits(call: Invocation) -> bool:
    """Whether the mask, if there is one, broadcasts to the shape of the scores.

    While it is watched, torch adds the mask out of place, and so would let it enlarge the scores.
    """
    query, key, _, *mask = call.tensors
    scores = (*query.shape[:-1], *key.shape[-2:-1])
    return not mask or broadcast(scores, mask[0].shape) == scores


def _run_as_products(call: Invocation) -> torch.Tensor:
    """Runs attention as two products and a softmax, so that each is recorded."""
    query, key, value = call.args[:3]
    mask = call["attn_mask"]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    settings = {name: call[name] for name in ("dropout_p", "is_causal", "scale", "enable_gqa")}
    return torch_private.attention_by_products(query, key, value, mask, **settings)


def _expansion_for_weights(call: Invocation, value_of: ValueOf) -> Any:
    """Returns how to run attention as its parts if a factor is learned, since that product is then a weight layer."""
    if not any(value_of(tensor).is_weight for tensor in call.args[:3]):
        return None
    # The products would accept what the fused operator refuses, so such a call is left for it to judge.
    dtypes = {tensor.dtype for tensor in call.args[:3]}
    mask = call["attn_mask"]
    is_valid = len(dtypes) == 1 and (mask is None or mask.dtype in (torch.bool, torch.float32, *dtypes))
    if is_valid and _mask_fits(call):
        return _run_as_products
    return None


def _flex_layout(call: Invocation) -> Any:
    """Returns the layouts of flex attention's result, which lies in memory as the query does, and of two statistics.

    torch has checked the operands already.
    """
    query, _, value = call.args[:3]
    order = sorted(range(query.dim() - 1, -1, -1), key=query.stride)
    statistics = dense(query.shape[:-1], torch.float64 if query.dtype == torch.float64 else torch.float32)
    return dense((*query.shape[:-1], value.shape[-1]), query.dtype, order), statistics, statistics


def _cpu_kernel_layout(call: Invocation) -> Any:
    """Returns the layouts of the CPU flash kernel's result and statistics, or None if the operands may be wrong."""
    query, key, value = call.args[:3]
    if key.shape != value.shape or query.shape[::3] != key.shape[::3] or not _mask_fits(call):
        return None
    result, statistics = call.with_tensors(shrunk).run()
    return enlarged(result, query.shape), enlarged(statistics, query.shape[:-1])


_FUSED = OperatorEntry(Kind.ATTENTION, works=_attention_works, size=_attention_size)
register(
    "scaled_dot_product_attention",
    _FUSED,
    layout=lambda call: NotImplemented if _mask_fits(call) else None,
    expansion=_expansion_for_weights,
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
register(_DERIVATIVES, Kind.ATTENTION, works=_derivative_works)


def _run_multi_head(call: Invocation, operands: list[torch.Tensor], heads: int) -> tuple[torch.Tensor, ...]:
    """Runs a scripted `nn.MultiheadAttention` as its parts. Returns the result, the queries and the keys."""
    query, key, value = (
        F.linear(data, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for data, weight, bias in zip(operands, call["qkv_weight"].chunk(3), call["qkv_bias"].chunk(3), strict=True)
    )
    allowed = None
    if call["mask"] is not None:
        allowed = call["mask"] == 0
        if call["mask_type"] == 1:  # a mask of padding, with one row for each sequence
            allowed = allowed[:, None, None]
    mixed = F.scaled_dot_product_attention(query, key, value, allowed).transpose(1, 2).flatten(2)
    return F.linear(mixed, call["proj_weight"], call["proj_bias"]), query, key


def _run_native_attention(call: Invocation) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Runs `_native_multi_head_attention` as its parts. Returns the result, and the attention weights if asked."""
    result, query, key = _run_multi_head(call, list(call.args[:3]), call["num_head"])
    if not call["need_weights"]:
        return result, None
    # Element-wise, because the attention above has already paid for these scores.
    weights = ((query.unsqueeze(-2) * key.unsqueeze(-3)).sum(-1) / query.shape[-1] ** 0.5).softmax(-1)
    return result, weights.mean(1) if call["average_attn_weights"] else weights


def _run_encoder_layer(call: Invocation) -> torch.Tensor:
    """Runs a fused `nn.TransformerEncoderLayer` as its parts."""

    def attend(x: torch.Tensor) -> torch.Tensor:
        return _run_multi_head(call, [x, x, x], call["num_heads"])[0]

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        hidden = F.linear(x, call["ffn_weight_1"], call["ffn_bias_1"])
        return F.linear(F.gelu(hidden) if call["use_gelu"] else hidden.relu(), call["ffn_weight_2"], call["ffn_bias_2"])

    x = call["src"]
    for number, branch in enumerate((attend, feed_forward), 1):
        norm = (x.shape[-1:], call[f"norm_weight_{number}"], call[f"norm_bias_{number}"], call["eps"])
        x = x + branch(F.layer_norm(x, *norm)) if call["norm_first"] else F.layer_norm(x + branch(x), *norm)
    return x


register("_native_multi_head_attention", OperatorEntry(expansion=lambda *_: _run_native_attention))
register("_transformer_encoder_layer_fwd", OperatorEntry(expansion=lambda *_: _run_encoder_layer))
