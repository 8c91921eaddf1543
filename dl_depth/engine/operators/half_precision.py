"""Runs in float32 the operators that a GPU takes in 16 bits, where the CPU has no kernel for that."""

import re
from collections.abc import Callable
from typing import Any

import torch

from dl_depth.engine.operators.invocation import substitute, tensors_in

# CUDA has kernels in 16 bits for all of these families, derivatives included. It has none for linear algebra.
ON_CUDA_IN_16_BITS = re.compile(r"\w*(pool[123]d|upsample_|grid_sampler|_pad[123]d|margin_loss)\w*")
_HALVES = (torch.float16, torch.bfloat16)
_NO_KERNEL = re.compile("not implemented for '(Half|BFloat16)'")


def with_float32_fallback(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a kernel that computes in float32 when this one lacks the dtype, and rounds its results to 16 bits."""

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return kernel(*args, **kwargs)
        except RuntimeError as error:
            halves = [tensor for tensor in tensors_in(args) if tensor.dtype in _HALVES and tensor.is_cpu]
            if not halves or not _NO_KERNEL.search(str(error)):
                raise
        args, kwargs = substitute((args, kwargs), lambda tensor: tensor.float() if tensor.dtype in _HALVES else tensor)
        result = kernel(*args, **kwargs)
        return substitute(result, lambda tensor: tensor.to(halves[0].dtype) if tensor.is_floating_point() else tensor)

    return run
