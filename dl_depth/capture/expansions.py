"""Fused operators spelled out, for when the graph must see what happens between their parts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from dl_depth.capture import torch_private
from dl_depth.capture.operators import Invocation
from dl_depth.graph import Value

Expansion = Callable[[Invocation], Any]


def expansion_for(call: Invocation, value_of: Callable[[torch.Tensor], Value]) -> Expansion | None:
    name = call.name
    if name == "einsum" and not _sums_only_over_ones(call):
        return _einsum_left_to_right
    if name in _ALWAYS:
        return _ALWAYS[name]
    if name in _PRODUCT_OF and call["beta"] != 0 and value_of(call.args[0]).carries and "out" not in call.kwargs:
        return _product_then_sum  # the addend bypasses the layer
    if name == "scaled_dot_product_attention" and any(value_of(tensor).is_weight for tensor in call.args[:3]):
        return _attention_by_products  # a learned query or key makes one of the products a weight layer
    return None


_PRODUCT_OF: dict[str, Callable[..., torch.Tensor]] = {
    "addmm": torch.mm,
    "baddbmm": torch.bmm,
    "addmv": torch.mv,
    "addbmm": lambda left, right: torch.bmm(left, right).sum(0),
    "addcmul": torch.mul,
    "addcdiv": torch.div,
}


def _product_then_sum(call: Invocation) -> torch.Tensor:
    addend, left, right = call.args[:3]
    product = _PRODUCT_OF[call.name](left, right)
    scale = call["value"] if call["alpha"] is None else call["alpha"]
    in_place = bool(call.operator.signature.written)
    if call["beta"] not in (None, 1):
        addend = addend.mul_(call["beta"]) if in_place else addend * call["beta"]
    return addend.add_(product, alpha=scale) if in_place else addend.add(product, alpha=scale)


def _attention_by_products(call: Invocation) -> torch.Tensor:
    query, key, value = call.args[:3]
    mask = call["attn_mask"]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    return torch_private.attention_by_products(
        query,
        key,
        value,
        mask,
        call["dropout_p"],
        call["is_causal"],
        scale=call["scale"],
        enable_gqa=call["enable_gqa"],
    )


def _multi_head(call: Invocation, sources: list[torch.Tensor], heads: int) -> tuple[torch.Tensor, ...]:
    """The attention of a scripted `nn.MultiheadAttention`, with its queries and keys."""
    query, key, value = (
        F.linear(source, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for source, weight, bias in zip(sources, call["qkv_weight"].chunk(3), call["qkv_bias"].chunk(3), strict=True)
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


def _sums_only_over_ones(call: Invocation) -> bool:
    """Such a product is left whole, because torch would spell it as an element-wise one."""
    terms, arrow, result = call.args[0].replace(" ", "").partition("->")
    if len(call.tensors) != 2 or terms.count(",") != 1:
        return False
    sizes = []
    for term, tensor in zip(terms.split(","), call.tensors, strict=True):
        front, _, back = term.partition("...")
        sizes.append(
            dict([*zip(front, tensor.shape, strict=False), *zip(back[::-1], tensor.shape[::-1], strict=False)])
        )
    summed = (sizes[0].keys() & sizes[1].keys()) - set(result if arrow else "")
    return bool(summed) and all(own[label] == 1 for label in summed for own in sizes)


def _einsum_left_to_right(call: Invocation) -> torch.Tensor:
    """Without the contraction order from opt_einsum, so that the count is the same wherever that is installed."""
    return torch_private.decomposition(call.operator.func)(*call.args[:2])


def _condition(call: Invocation) -> Any:
    predicate, if_true, if_false, operands = call.args
    return (if_true if predicate else if_false)(*operands)


def _while_loop(call: Invocation) -> Any:
    condition, body, carried, constants = call.args
    while condition(*carried, *constants):
        carried = body(*carried, *constants)
    return tuple(carried)


_ALWAYS: dict[str, Expansion] = {
    "_native_multi_head_attention": _native_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "higher_order::cond": _condition,
    "higher_order::while_loop": _while_loop,
}
