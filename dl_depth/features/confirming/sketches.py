"""Reduces what a run computes to a few numbers for each output and each module."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.distributions.utils import lazy_property

from dl_depth.engine.capture.containers import attributes_of, keyed_tensors
from dl_depth.engine.operators import torch_private
from dl_depth.features.confirming.noise import PERIOD, period_for
from dl_depth.features.profile.fingerprint import Sketch

_DIRECTIONS = ("first", "second")
_LARGEST = 1e30  # a mask's infinity counts as this
_SMALLEST_SEEN = 1e-9  # of a tensor's typical element; well above float64's rounding
# What a distribution or a transform keeps for its own use. The last may lead back to where it came from.
_BOOKKEEPING = (
    "_batch_shape",
    "_event_shape",
    "_validate_args",
    "_param",
    "_num_events",
    "_is_scalar",
    "_cache_size",
    "_cached_x_y",
    "_inv",
)


class Sketcher:
    """Sums up the tensors that are added under each name."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = {}  # of the squares, and of each projection
        self.has_nan = False

    def add(self, name: str, tensor: torch.Tensor, key: str = "") -> None:
        """Adds a tensor to the sketch of this name. `key` tells it from others there, by choosing its directions."""
        with torch_private.outside_the_pass():
            flat = _elements(tensor)
            squares = float(flat @ flat)
            if not squares < _LARGEST:  # which holds for NaN too
                self.has_nan |= bool(flat.isnan().any())
                flat = flat.double().nan_to_num(0.12345).clamp(-_LARGEST, _LARGEST)
                squares = float(flat @ flat)
            folded = _folded(flat).double()
            projections = [float(folded @ period_for(f"{which} {key}", len(folded))) for which in _DIRECTIONS]
        earlier = self._sums.get(name, [0.0] * 3)
        self._sums[name] = [total + part for total, part in zip(earlier, [squares, *projections], strict=True)]

    def add_logarithms(self, name: str, tensor: torch.Tensor) -> None:
        """Adds a tensor on a logarithmic scale, on which its small elements weigh as much as its large ones."""
        with torch_private.outside_the_pass():
            flat = _elements(tensor).double().nan_to_num(0.12345).clamp(-_LARGEST, _LARGEST)
            typical = min(float(flat.abs().mean()), 1.0) if flat.any() else 1.0
            self.add(name, (flat / (_SMALLEST_SEEN * typical)).asinh())

    def sketches(self) -> dict[str, Sketch]:
        """Returns each name's norm and projections, to eight digits, in the order in which they were first added."""
        return {
            name: (_rounded(math.sqrt(squares)), _rounded(first), _rounded(second))
            for name, (squares, first, second) in self._sums.items()
        }


def _rounded(figure: float) -> float:
    return float(f"{figure:.8g}")


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the elements as one row of real numbers, in float32 or float64."""
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.reshape(-1).to(torch.float32 if tensor.dtype == torch.float32 else torch.float64)


def _folded(flat: torch.Tensor) -> torch.Tensor:
    """Returns the sum of the row's periods. The directions repeat, so its projections are those of the row."""
    if len(flat) <= PERIOD:
        return flat
    whole = len(flat) - len(flat) % PERIOD
    folded = flat[:whole].view(-1, PERIOD).sum(0)
    folded[: len(flat) - whole] += flat[whole:]
    return folded


def keyed_outputs(result: Any, key: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yields all the numbers that a model has returned, as tensors with their places.

    A distribution's class is part of the place, since the same tensors mean something else in another.
    """
    if isinstance(result, torch.Tensor):
        yield key, result
    elif isinstance(result, int | float | np.ndarray | np.number):
        if np.asarray(result).dtype.kind in "biufc":
            yield key, torch.from_numpy(np.array(result))
    elif isinstance(result, Mapping | list | tuple):
        for name, part in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from keyed_outputs(part, _joined(key, name))
    elif isinstance(result, torch.distributions.Distribution):
        stock = next(kind for kind in type(result).__mro__ if kind.__module__.startswith("torch."))
        for name, part in vars(result).items():
            is_cached = isinstance(getattr(stock, name, None), lazy_property) and part is not vars(result).get("_param")
            if name not in _BOOKKEEPING and not is_cached:
                yield from keyed_outputs(part, _joined(key, f"{stock.__name__}.{name}"))
    elif _stands_for_a_distribution(result):
        yield from keyed_outputs(
            {name: part for name, part in attributes_of(result).items() if name not in _BOOKKEEPING}, key
        )
    else:
        for name, tensor in keyed_tensors(result):
            yield _joined(key, name), tensor


def _stands_for_a_distribution(result: Any) -> bool:
    """Whether this is a wrapper or a transform, whose plain numbers decide what is later drawn from it."""
    if isinstance(result, torch.nn.Module):
        return False
    return any(hasattr(type(result), method) for method in ("sample", "log_prob", "log_abs_det_jacobian"))


def _joined(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)
