"""fvcore's counting functions, fed with shapes instead of TorchScript values."""

import functools
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import fvcore
import torch

# Read as a file, since importing `fvcore.nn` is slow and calls the deprecated `torch.jit.script`.
_HANDLES = runpy.run_path(str(Path(fvcore.__file__).with_name("nn") / "jit_handles.py"))


class _Shaped(NamedTuple):
    """As much of `torch._C.Value` as fvcore asks for."""

    shape: Sequence[int]

    def isCompleteTensor(self) -> bool:
        return True

    def type(self) -> "_Shaped":
        return self

    def sizes(self) -> list[int]:
        return list(self.shape)


def convolution(data: Sequence[int], kernel: Sequence[int], result: Sequence[int], transposed: bool) -> int:
    """Returns the MACs of a convolution with these shapes. `data` and `result` may lack the batch axis."""
    batch = [1] * (len(kernel) - len(data))
    return _HANDLES["conv_flop_count"]([*batch, *data], list(kernel), [*batch, *result], transposed)


@functools.lru_cache(1024)  # a loop asks again at each iteration
def product(rows: int, inner: int, columns: int) -> int:
    """Returns the MACs of a matrix product.

    Callers fold every batch axis into `rows`, since fvcore overlooks those that broadcasting adds.
    """
    return _HANDLES["matmul_flop_jit"]([_Shaped((rows, inner)), _Shaped((inner, columns))], [])


def real_products(factor: torch.Tensor) -> int:
    """Returns how many real multiply-accumulates make one in this tensor's dtype."""
    return 4 if factor.is_complex() else 1
