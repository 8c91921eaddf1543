"""Gradients as a unit vector and the logarithm of their norm, which no depth can underflow or overflow."""

import math
from collections.abc import Iterable, Sequence

import torch

from dl_depth.training.cuts import Signal

NOTHING = -math.inf  # the logarithm of a norm of zero


class NotFinite(ArithmeticError):
    """A gradient overflowed within one layer."""


def log_norm(tensors: Iterable[torch.Tensor | None]) -> float:
    logs = [_log_norm(tensor) for tensor in tensors if tensor is not None and tensor.numel()]
    top = max(logs, default=NOTHING)
    return top if top == NOTHING else top + math.log(sum(math.exp(2 * (log - top)) for log in logs)) / 2


def _log_norm(tensor: torch.Tensor) -> float:
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    norm = float(torch.linalg.vector_norm(tensor))
    if 1e-12 < norm < 1e12:
        return math.log(norm)
    largest = float(tensor.abs().max())  # the squares may have left the dtype's range
    if not math.isfinite(largest):
        raise NotFinite
    return math.log(largest) + math.log(torch.linalg.vector_norm(tensor / largest)) if largest else NOTHING


def to_unit(signal: Signal, log: float) -> Signal:
    """`log` is the signal's own log norm. A norm near 1 is left alone by callers, who keep track of it."""
    half = math.exp(-log / 2)  # in two steps, since the whole factor may not fit the dtype
    return {port: (gradient * half).mul_(half) for port, gradient in signal.items()}


class Arrivals:
    """Sums the gradients that reach each port at different scales."""

    def __init__(self) -> None:
        self._sums: dict[int, tuple[torch.Tensor, float]] = {}

    def add(self, signal: Signal, log_scale: float, factor: float = 1.0) -> None:
        for port, gradient in signal.items():
            if port not in self._sums:
                self._sums[port] = (gradient * factor, log_scale)
                continue
            total, scale = self._sums[port]
            if log_scale > scale:
                total, scale = total.mul_(math.exp(scale - log_scale)), log_scale
            self._sums[port] = (total.add_(gradient, alpha=factor * math.exp(log_scale - scale)), scale)

    def take(self, ports: Sequence[int]) -> tuple[Signal, float]:
        """All that has reached these ports, as a unit signal and its log norm."""
        sums = {port: self._sums.pop(port) for port in ports if port in self._sums}
        top = max((scale for _, scale in sums.values()), default=0.0)
        signal = {port: total.mul_(math.exp(scale - top)) for port, (total, scale) in sums.items()}
        log = log_norm(signal.values())
        return ({}, NOTHING) if log == NOTHING else (to_unit(signal, log), top + log)
