"""Makes the draws by which a model chooses its layers all high, or all low. One of the two drops none."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dl_depth.engine.capture.observers import Observer
from dl_depth.engine.capture.patches import patched
from dl_depth.engine.capture.skipping import deferral
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation

_WORDS = 624  # in the state of a Mersenne Twister. Two make a float, so 312 draws are pinned.
_WORD = {True: 0x12DD9BB3, False: 1}  # which it tempers into 2**32 - 1, and into about 2**22
_UNIFORM = {True: 1 - 2**-8, False: 2**-10}  # under 1 in bfloat16 too
_DRAWS = ("rand", "rand_like", "uniform", "bernoulli", "randint")
_MOST_ELEMENTS = 1024  # a draw for each layer has fewer, and a mask more


class PinnedDraws(Observer):
    """Pins the draws of `random`, of NumPy's global generator, and of torch for one number or one row."""

    def __init__(self, *, high: bool) -> None:
        self._high = high
        self.by_python = False  # whether the step drew from `random` or NumPy
        self.by_torch = 0  # how many of torch's draws were pinned
        self._integers = 0  # how many of Python's and NumPy's were

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Pins Python's and NumPy's generators, and notes at the end whether they were used."""
        words = [_WORD[self._high]] * _WORDS
        random.setstate((3, (*words, 0), None))
        np.random.set_state(("MT19937", np.array(words, dtype=np.uint32), 0, 0, 0.0))
        try:
            with patched({"random._inst._randbelow": self._below, "numpy.random.randint": self._randint}):
                yield
        finally:
            numpy_state: Any = np.random.get_state()
            self.by_python = bool(random.getstate()[1][-1] or numpy_state[2] or self._integers)

    def _integer(self, low: int, high: int) -> int | None:
        """Returns the last or first integer of a range. After many, it gives None, so that a loop of draws can end."""
        self._integers += 1
        if low >= high or self._integers > _WORDS // 2:
            return None
        return high - 1 if self._high else low

    def _below(self, draw: Callable[[int], int]) -> Callable[[int], int]:
        """Wraps what `random.randint`, `randrange` and `choice` draw from."""
        return lambda count: draw(count) if (pinned := self._integer(0, count)) is None else pinned

    def _randint(self, draw: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps NumPy's `randint`, of which only a call for one plain integer is pinned."""

        def pinning(*bounds: Any, **options: Any) -> Any:
            is_plain = not options and len(bounds) in (1, 2) and all(type(bound) is int for bound in bounds)
            pinned = self._integer(*(0, *bounds)[-2:]) if is_plain else None
            return draw(*bounds, **options) if pinned is None else pinned

        return pinning

    def after_recording(self, call: Invocation, nodes: range, result: Any) -> Any:
        """Overwrites the result of a small random draw by torch."""
        if call.name not in _DRAWS or self.by_torch >= _WORDS // 2:
            return result
        is_whole = result.numel() * result.itemsize == result.untyped_storage().nbytes()
        most = 1 if call.name == "randint" else _MOST_ELEMENTS  # several integers are indices, and not a count
        if is_whole and result.dim() <= 1 and result.numel() <= most:
            self.by_torch += 1
            deferral.forget(result.untyped_storage())
            with torch_private.outside_the_pass():
                result.data.fill_(self._value_of(call))
        return result

    def _value_of(self, call: Invocation) -> float:
        """Returns the number that one of torch's draws is pinned to."""
        if call.name == "randint":
            return int(call["high"] - 1 if self._high else call.get("low") or 0)
        if call.name == "bernoulli":
            return self._high
        low, high = (call["from"], call["to"]) if call.name == "uniform" else (0, 1)
        return float(low + _UNIFORM[self._high] * (high - low))
