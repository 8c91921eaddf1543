"""Makes the draws by which a model chooses its layers all high, or all low. One of the two drops none."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dl_depth.engine.capture.observers import Observer
from dl_depth.engine.capture.skipping import deferral
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation

_WORDS = 624  # in the state of a Mersenne Twister. Two make a float, so 312 draws are pinned.
_WORD = {True: 0x12DD9BB3, False: 1}  # which it tempers into 2**32 - 1, and into about 2**22
_UNIFORM = {True: 1 - 2**-8, False: 2**-10}  # under 1 in bfloat16 too
_MOST_ELEMENTS = 1024  # a draw for each layer has fewer, and a mask more


class PinnedDraws(Observer):
    """Pins the draws of `random`, of NumPy's global generator, and of torch for one number or one row."""

    def __init__(self, *, high: bool) -> None:
        self._high = high
        self.by_python = False  # whether the step drew from `random` or NumPy
        self.by_torch = 0  # how many of torch's draws were pinned

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Pins Python's and NumPy's generators, and notes at the end whether they were used."""
        words = [_WORD[self._high]] * _WORDS
        random.setstate((3, (*words, 0), None))
        np.random.set_state(("MT19937", np.array(words, dtype=np.uint32), 0, 0, 0.0))
        try:
            yield
        finally:
            numpy_state: Any = np.random.get_state()
            self.by_python = bool(random.getstate()[1][-1] or numpy_state[2])

    def after_recording(self, call: Invocation, nodes: range, result: Any) -> Any:
        """Overwrites the result of a small random draw by torch."""
        if call.name not in ("rand", "rand_like", "uniform", "bernoulli") or self.by_torch >= _WORDS // 2:
            return result
        is_whole = result.numel() * result.itemsize == result.untyped_storage().nbytes()
        if is_whole and result.dim() <= 1 and result.numel() <= _MOST_ELEMENTS:
            self.by_torch += 1
            low, high = (call["from"], call["to"]) if call.name == "uniform" else (0, 1)
            share = self._high if call.name == "bernoulli" else _UNIFORM[self._high]
            deferral.forget(result.untyped_storage())
            with torch_private.outside_the_pass():
                result.data.fill_(low + share * (high - low))
        return result
