"""Gradients as a unit vector and the logarithm of their norm, which no depth can underflow or overflow."""

import math
from collections.abc import Iterable, Sequence

import torch

from dl_depth.features.gradients.detaching import Gradient

NOTHING = -math.inf  # the logarithm of a norm of zero


class NotFinite(ArithmeticError):
    """A gradient overflowed within one layer."""


def log_norm(tensors: Iterable[torch.Tensor | None]) -> float:
    """Returns the natural logarithm of the L2 norm of all these tensors together."""
    logs = [_log_norm(tensor) for tensor in tensors if tensor is not None and tensor.numel()]
    top = max(logs, default=NOTHING)
    if top == NOTHING:
        return NOTHING
    return top + math.log(sum(math.exp(2 * (log - top)) for log in logs)) / 2


def _log_norm(tensor: torch.Tensor) -> float:
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    norm = float(torch.linalg.vector_norm(tensor))
    if 1e-12 < norm < 1e12:
        return math.log(norm)
    largest = float(tensor.abs().max())  # the squares may have left the dtype's range
    if not math.isfinite(largest):
        raise NotFinite
    if not largest:
        return NOTHING
    return math.log(largest) + math.log(torch.linalg.vector_norm(tensor / largest))


def to_unit(gradient: Gradient, log: float) -> Gradient:
    """Divides a gradient by its norm, whose logarithm is `log`."""
    half = math.exp(-log / 2)  # in two steps, since the whole factor may not fit the dtype
    return {point: (part * half).mul_(half) for point, part in gradient.items()}


class ScaledSums:
    """Adds up the gradients that reach each detach point, each with the logarithm of its own scale."""

    def __init__(self) -> None:
        self._sums: dict[int, tuple[torch.Tensor, float]] = {}

    def add(self, gradient: Gradient, log_scale: float, factor: float = 1.0) -> None:
        """Adds `gradient` times `factor` times exp(`log_scale`). A sum is kept at the largest of its scales."""
        for point, part in gradient.items():
            if point not in self._sums:
                self._sums[point] = (part * factor, log_scale)
                continue
            total, scale = self._sums[point]
            if log_scale > scale:
                total, scale = total.mul_(math.exp(scale - log_scale)), log_scale
            self._sums[point] = (total.add_(part, alpha=factor * math.exp(log_scale - scale)), scale)

    def take(self, points: Sequence[int]) -> tuple[Gradient, float]:
        """Removes all that has reached these points, and returns it as a unit gradient and its log norm."""
        sums = {point: self._sums.pop(point) for point in points if point in self._sums}
        top = max((scale for _, scale in sums.values()), default=0.0)
        gradient = {point: total.mul_(math.exp(scale - top)) for point, (total, scale) in sums.items()}
        log = log_norm(gradient.values())
        if log == NOTHING:
            return {}, NOTHING
        return to_unit(gradient, log), top + log
