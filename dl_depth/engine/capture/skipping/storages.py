"""Memory that is never touched, and so never resident."""

import math
import mmap
import sys
import weakref
from typing import Any

import torch

from dl_depth.engine.operators.layouts import Layout

_MAP_NORESERVE = 0x4000  # without it, Linux refuses a mapping that is larger than memory, touched or not
_MAPPED_ZEROS_FROM = 2**15  # bytes; torch would wake its threads to fill more
_MAPPED_BLANKS_FROM = 2**24  # elements
_CPU = torch.device("cpu")

# torch cannot resize these, which is also how it marks memory that NumPy shares.
MAPPED: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


class TooLarge(BaseException):
    """The pass needs more memory than it may take. Not an Exception, so that the model cannot swallow it."""

    def __init__(self, needed: int, *, for_values: bool = False) -> None:
        self.needed = needed
        self.for_values = for_values  # the model read something that was skipped
        self.place: str | None = None  # the user's line


def zero_storage(nbytes: int) -> torch.UntypedStorage:
    """Returns a storage of zeros. A large one is mapped, and takes no memory until it is written."""
    if nbytes < _MAPPED_ZEROS_FROM:
        return torch.zeros(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
    try:
        pages = _map_zeros(nbytes)
    except (OSError, OverflowError) as error:
        raise TooLarge(nbytes) from error
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    MAPPED.add(storage)
    return storage


def _map_zeros(nbytes: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    flags = mmap.MAP_PRIVATE
    if sys.platform == "linux":
        flags |= _MAP_NORESERVE
    return mmap.mmap(-1, nbytes, flags=flags)


def tensor_on(storage: torch.UntypedStorage, layout: Layout, offset: Any = 0) -> torch.Tensor:
    """Returns a tensor with this layout that is a view of the storage."""
    return torch.empty(0, dtype=layout.dtype, device=storage.device).set_(storage, offset, layout.shape, layout.strides)


def blank(layout: Layout) -> torch.Tensor:
    """Returns an ordinary CPU tensor whose elements are not yet set."""
    if math.prod(layout.shape) >= _MAPPED_BLANKS_FROM:
        return tensor_on(zero_storage(layout.nbytes), layout)
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=_CPU)
