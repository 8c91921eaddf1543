"""The attention kernels that a model allows: noted with each call, and kept from stopping the CPU.

A model chooses among a GPU's kernels with `sdpa_kernel` or `enable_*_sdp`. The CPU obeys the same switches, and has
only a flash kernel and the math one.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dl_depth.engine.capture.patches import patched
from dl_depth.engine.graph.attention import USUAL_BACKENDS, AttentionCall
from dl_depth.engine.graph.shapes import dtype_name
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation

ATTENTION = "scaled_dot_product_attention"
_ALIGNMENT = 16  # bytes


def describe_attention(call: Invocation) -> AttentionCall | None:
    """Returns what CUDA would choose a kernel by, or None for nested, sparse or empty operands."""
    if any(tensor.is_nested or tensor.layout is not torch.strided or not tensor.numel() for tensor in call.tensors):
        return None
    factors = call["query"], call["key"], call["value"]
    query, key, value = factors
    mask = call["attn_mask"]
    return AttentionCall(
        dtype=dtype_name(query.dtype),
        query=tuple(query.shape),
        key=tuple(key.shape),
        value=tuple(value.shape),
        mask=None if mask is None else tuple(mask.shape),
        is_causal=call["is_causal"],
        dropout=call["dropout_p"],
        enable_gqa=call["enable_gqa"],
        has_dense_rows=all(tensor.stride()[-1:] == (1,) for tensor in call.tensors),
        is_aligned=all(tensor.storage_offset() * tensor.itemsize % _ALIGNMENT == 0 for tensor in factors),
        needs_gradient=torch.is_grad_enabled() and any(tensor.requires_grad for tensor in factors),
        mask_needs_gradient=mask is not None and mask.requires_grad,
        backends=allowed_backends(),
    )


def allowed_backends() -> tuple[str, ...]:
    """Returns the kernels that the model has left enabled, in its order of priority."""
    return tuple(backend for backend in torch_private.attention_priority() if _is_enabled(backend))


def _is_enabled(backend: str) -> bool:
    return bool(getattr(torch.backends.cuda, f"{backend}_sdp_enabled")())


@contextmanager
def any_backend_on_cpu(on_restriction: Callable[[], None]) -> Iterator[None]:
    """Lets the model set and read the switches as it likes, while the CPU runs whatever it has chosen.

    The CPU's flash kernel stands for every fused one, so that results lie in memory as they would on a GPU, and the
    math kernel takes what that cannot. `on_restriction` is called when the model's choice could have stopped the CPU.
    """
    chosen = {backend: _is_enabled(backend) for backend in USUAL_BACKENDS}
    setters = {backend: torch_private.attention_switch(backend) for backend in USUAL_BACKENDS}

    def set_cpu_switches() -> None:
        setters["flash"](chosen["flash"] or chosen["mem_efficient"] or (chosen["cudnn"] and not chosen["math"]))
        setters["math"](True)
        if not chosen["math"]:
            on_restriction()

    def choose(backend: str, is_enabled: bool) -> None:
        setters[backend](is_enabled)  # torch checks the value
        chosen[backend] = is_enabled
        set_cpu_switches()

    def replacing_with(function: Callable[..., Any], backend: str) -> Callable[[Any], Any]:
        return lambda _: functools.partial(function, backend)

    wrappers = {}
    for backend in USUAL_BACKENDS:
        wrappers[f"torch._C._set_sdp_use_{backend}"] = replacing_with(choose, backend)
        wrappers[f"torch._C._get_{backend}_sdp_enabled"] = replacing_with(chosen.__getitem__, backend)
    try:
        set_cpu_switches()
        with patched(wrappers):
            yield
    finally:
        for backend, is_enabled in chosen.items():
            setters[backend](is_enabled)
