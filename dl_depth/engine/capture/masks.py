"""Reads what share of attention's pairs a mask rules out. Only a mask that needs no weights is read."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from dl_depth.engine.capture.lineage import MASKING_NUMBER
from dl_depth.engine.capture.skipping import deferral
from dl_depth.engine.capture.skipping.prediction import is_plain
from dl_depth.engine.capture.skipping.runners import RealRunner
from dl_depth.engine.graph.trace import Flow, Mask, Value
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation

FLEX = "higher_order::flex_attention"
MASKING_OPERATORS = frozenset(("add", "baddbmm", "masked_fill", "where", "scaled_dot_product_attention", FLEX))
_MOST_ELEMENTS = 2**27


def _mask(masked: torch.Tensor) -> Mask:
    share = int(masked.count_nonzero()) / masked.numel()
    # A causal mask lets the last query see the first key, and so needs no closer look.
    if masked.dim() < 2 or not masked.shape[-2] == masked.shape[-1] > 1 or not masked[..., -1, 0].all():
        return Mask(share)
    size = masked.shape[-1]
    return Mask(share, size, np.packbits(~masked.reshape(-1, size**2).all(0).cpu().numpy()).tobytes())


class MaskReader:
    def __init__(self, runner: RealRunner) -> None:
        self._runner = runner
        self._counted: dict[tuple[Any, ...], Mask] = {}  # each layer gets the same mask

    def mask_of(self, call: Invocation, value_of: Callable[[Any], Value]) -> Mask:
        """On the elements of this call's result, or on its scores."""
        if call.name == FLEX:
            return self.of_flex(call.args[0], call.args[1], call.args[4])
        for mask, masks_where in self._candidates(call):
            value = value_of(mask)
            is_data = value.lineage.flow is Flow.DATA and value.dtype != "bool"
            if len(value.shape) > 1 and not (is_data or value.learned or value.products_before) and is_plain(mask):
                key = value.allocation, mask.data_ptr(), value.shape, value.strides, masks_where
                if key not in self._counted:
                    self._counted[key] = self._read(mask, masks_where)
                return self._counted[key]
        return Mask()

    def _candidates(self, call: Invocation) -> list[tuple[torch.Tensor, bool]]:
        """The operands that may be masks, each with the truth value that rules a pair out."""
        if call.name == "scaled_dot_product_attention":
            return [(mask, False) for mask in call.tensors[3:]]
        if call.name == "add":
            return [(it, True) for it in call.tensors if it.is_floating_point()] if len(call.tensors) == 2 else []
        if call.name == "baddbmm":
            return [(call.args[0], True)] if call.kwargs.get("beta", 1) > 0 else []
        if call.name == "masked_fill":
            return [(call.args[1], True)] if self._is_masking(call.args[2]) else []
        return [(call.args[0], not index) for index, it in enumerate(call.args[1:3]) if self._is_masking(it)]

    def _is_masking(self, item: Any) -> bool:
        if isinstance(item, torch.Tensor):
            return (
                item.numel() == 1 and item.is_floating_point() and is_plain(item) and self._read(item, True).share == 1
            )
        return isinstance(item, int | float) and item <= MASKING_NUMBER

    def _read(self, mask: torch.Tensor, masks_where: bool) -> Mask:
        if mask.numel() > _MOST_ELEMENTS:
            return Mask(math.nan)
        if (self._runner.lacks_values(mask) and not deferral.is_cheap(mask)) or not mask.numel():
            return Mask()
        with torch_private.outside_the_pass():
            if not self._runner.try_to_compute([mask]):
                return Mask(math.nan)
            own = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]  # without what is expanded
            masked = own <= MASKING_NUMBER if own.is_floating_point() else own if masks_where else own.logical_not()
            return _mask(masked)

    def of_flex(self, query: torch.Tensor, key: torch.Tensor, block_mask: tuple[Any, ...]) -> Mask:
        """Its mask is a function of a sample, a head and two positions. The first sample and head stand for all."""
        allows, sizes = block_mask[-1], (query.shape[-2], key.shape[-2])
        if (allows, sizes) not in self._counted:
            self._counted[allows, sizes] = Mask(math.nan)
            with torch_private.outside_the_pass(), suppress(Exception):
                if math.prod(sizes) <= _MOST_ELEMENTS:
                    rows, columns, first = *(torch.arange(size, device=query.device) for size in sizes), torch.tensor(0)
                    allowed = allows(first, first, rows[:, None], columns).expand(sizes)
                    self._counted[allows, sizes] = _mask(~allowed)
        return self._counted[allows, sizes]
