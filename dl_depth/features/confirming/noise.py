"""Random numbers that are the same on every machine and in every release, and that depend only on a name."""

import functools
import zlib
from typing import Literal

import numpy as np
import torch

PERIOD = 65_521  # a prime, so that no row's length lines up with it
Distribution = Literal["normal", "uniform"]


@functools.cache
def _table(distribution: Distribution) -> torch.Tensor:
    """Returns one period of numbers twice over, so that a period may start anywhere."""
    generator = np.random.RandomState(1)  # NumPy never changes this stream, where torch's depends on the processor
    numbers = generator.standard_normal(PERIOD) if distribution == "normal" else generator.random_sample(PERIOD)
    return torch.from_numpy(np.tile(numbers, 2))


def period_for(name: str, count: int, distribution: Distribution = "normal") -> torch.Tensor:
    """Returns the first `count` numbers for this name, or one period if that is fewer. Do not write to them."""
    start = zlib.crc32(name.encode()) % PERIOD
    return _table(distribution)[start : start + min(count, PERIOD)]


def fill_with(tensor: torch.Tensor, period: torch.Tensor) -> torch.Tensor:
    """Repeats the period over the tensor's elements, whatever their order in memory, and returns the tensor."""
    target = tensor.detach()
    if not target.numel():
        return tensor
    dense = target.contiguous()
    flat = dense.view(-1)
    whole = len(flat) - len(flat) % len(period)
    period = period.to(flat.dtype)
    flat[:whole].view(-1, len(period)).copy_(period)
    flat[whole:].copy_(period[: len(flat) - whole])
    if dense is not target:
        target.copy_(dense)
    return tensor
