"""What a file says of its tensors, and the tensors that are made from that.

A tensor is a view of the file's memory map, so its elements take no time or memory until something reads them.
"""

import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dl_depth.engine.operators import torch_private
from dl_depth.support.errors import DlDepthError

_MAP_NORESERVE = 0x4000  # without it, Linux refuses a writable map that is larger than memory


class Contents(NamedTuple):
    """All that a checkpoint holds, with a `StoredTensor` for each tensor."""

    root: Any
    loading: str  # Python with which a user gets it
    runs_code: bool = False  # that Python calls classes or functions that the file names


class CutShort(ValueError):
    """A file ends before its last tensor does."""

    def __init__(self, expected: int) -> None:
        self.expected = expected  # bytes, at the least


def map_file(path: Path) -> memoryview:
    """Returns a file's bytes without reading them. Writes to them do not reach the file."""
    with path.open("rb") as file:
        try:
            if sys.platform == "linux":
                return memoryview(mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE))
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        except OSError as error:
            raise DlDepthError(
                f"{path} cannot be mapped into memory: {error.strerror}. Raise `ulimit -v`, or copy it to a local disk."
            ) from error


def bytes_at(data: memoryview, start: int, length: int) -> memoryview:
    """Returns a part of a file. Raises CutShort if the file ends before it does."""
    if start < 0 or length < 0:
        raise ValueError("a tensor has a negative place or size")
    if start + length > len(data):
        raise CutShort(start + length)
    return data[start : start + length]


@dataclass(eq=False)
class StoredBytes:
    """The storage of one or more tensors. Some formats tell where its `data` lies only after they have used it."""

    dtype: torch.dtype
    data: memoryview | None = None

    @cached_property
    def storage(self) -> torch.UntypedStorage:
        """The bytes as torch's storage, without a copy."""
        if self.data is None:
            raise ValueError("a tensor's bytes are not in the file")
        if not len(self.data):
            return torch.UntypedStorage(0)
        return torch.frombuffer(self.data, dtype=torch.uint8).untyped_storage()


class Unread(NamedTuple):
    """Stands in a state dict for an entry that only the file's own code could make."""

    kind: str  # the name of its class
    shape: tuple[int, ...] | None = None  # if it is a tensor


class Foreign(dict[Any, Any]):
    """Stands for any object whose class a file names. It keeps what the file gives it, and does nothing."""

    name = "object"  # of the class or function that it stands for
    attributes: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __new__(cls, *_: Any, **__: Any) -> "Foreign":
        # A nested class is pickled as a call of `getattr`, so it arrives here as an instance.
        return dict.__new__(cls if isinstance(cls, type) else type(cls))

    def __init__(self, *arguments: Any, **_: Any) -> None:
        for argument in arguments:
            if type(argument) is dict:
                self.update(argument)

    def __call__(self, *_: Any, **__: Any) -> "Foreign":
        return type(self)()

    def __setstate__(self, state: Any) -> None:
        self.attributes = state

    def extend(self, _: Any) -> None:
        """Ignores what a list would be given."""

    append = add = extend


@dataclass(eq=False)
class StoredTensor:
    """A tensor in a file. One without `stored` bytes was saved from the meta device."""

    shape: Sequence[int]
    dtype: torch.dtype
    stored: StoredBytes | None = None
    offset: int = 0
    strides: Sequence[int] | None = None  # None if it is contiguous

    def make(self) -> Any:
        """Returns the tensor. Raises if it does not lie within its bytes."""
        if self.stored is None:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if not self.stored.storage.nbytes():  # torch would grow an empty storage to fit
            raise ValueError("a tensor has no bytes")
        tensor = torch.empty(0, dtype=self.dtype, device="cpu")
        return tensor.set_(self.stored.storage, self.offset, self.shape, self.strides or ())


@dataclass(eq=False)
class StoredQuantized(StoredTensor):
    """A tensor of integers with scales, from `torch.ao.quantization`."""

    quantizer: Sequence[Any] = ()  # the scheme, the scales, the zero points and perhaps their axis

    def make(self) -> Any:
        assert self.stored and self.strides is not None
        layout = (self.offset, tuple(self.shape), tuple(self.strides))
        return torch_private.quantized_tensor(self.stored.storage, self.dtype, layout, _made(self.quantizer, {}))


@dataclass(eq=False)
class StoredSparse(StoredTensor):
    """A sparse tensor."""

    layout: torch.layout = torch.sparse_coo
    parts: Sequence[StoredTensor] = ()  # its indices, and then its values

    def make(self) -> Any:
        *indices, values = (part.make() for part in self.parts)
        shape = list(self.shape)
        if self.layout is torch.sparse_coo:
            return torch.sparse_coo_tensor(indices[0], values, shape, check_invariants=True)
        starts, places = indices
        return torch.sparse_compressed_tensor(starts, places, values, shape, layout=self.layout, check_invariants=True)


@dataclass(eq=False)
class StoredSubclass(StoredTensor):
    """A tensor whose class keeps its elements in a way of its own, such as a DTensor or one from torchao."""

    kind: str = ""

    def make(self) -> Any:
        return Unread(self.kind, tuple(map(int, self.shape)))


class _NeedsCode(Exception):
    """An entry holds a `Foreign` object, whose name is the message."""


def make_entry(entry: Any) -> Any:
    """Returns an entry of a state dict with real tensors in it, or `Unread` if it holds an object of some class."""
    try:
        return _made(entry, {})
    except _NeedsCode as error:
        return Unread(str(error))


def _made(item: Any, done: dict[int, Any]) -> Any:
    """Returns the item with each tensor in it made. `done` has the containers so far, which a file may repeat."""
    if isinstance(item, StoredTensor):
        return item.make()
    if isinstance(item, Foreign) or (isinstance(item, type) and issubclass(item, Foreign)):
        raise _NeedsCode(item.name)
    if id(item) not in done:
        if isinstance(item, dict):
            done[id(item)] = type(item)((key, _made(value, done)) for key, value in item.items())
        elif type(item) in (list, tuple):
            done[id(item)] = type(item)(_made(value, done) for value in item)
    return done.get(id(item), item)
