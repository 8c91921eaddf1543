"""The tensors that a file stores, and their dtypes. Large ones are mapped, and so read only if a pass needs them."""

import math
import mmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dl_depth.engine.capture.skipping import storages
from dl_depth.engine.graph.shapes import Shape
from dl_depth.engine.loaders.onnx.reading import Damaged, map_file
from dl_depth.engine.operators import torch_private
from dl_depth.support.errors import DlDepthError

FLOAT = 1
INT64 = 7
_MOST_SAMPLED = 2**16  # bytes
# By ONNX's number for a type. Integers of under 8 bits are held one to a byte.
_DTYPE_NAMES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16",
    11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128", 16: "bfloat16",
    17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz", 21: "uint8", 22: "int8",
    25: "uint8", 26: "int8",
}  # fmt: skip
DTYPES: dict[int, torch.dtype] = {number: getattr(torch, name) for number, name in _DTYPE_NAMES.items()}
PACKED_BITS = {21: 4, 22: 4, 25: 2, 26: 2}
# The field that lists a type's elements where they are not raw bytes, and its dtype. Other types use `int32_data`.
_LISTS = {
    1: ("float_data", "<f4"), 14: ("float_data", "<f4"), 11: ("double_data", "<f8"), 15: ("double_data", "<f8"),
    7: ("int64_data", "<i8"), 12: ("uint64_data", "<u4"), 13: ("uint64_data", "<u8"),
}  # fmt: skip


class StoredTensor(NamedTuple):
    """A tensor of the file: an initializer, or the value of a `Constant` node."""

    shape: Shape
    data_type: int
    data: mmap.mmap | bytearray | None  # None if its external file is missing
    offset: int = 0
    is_initializer: bool = False
    name: str = ""

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.data_type]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size that it is stored in."""
        return math.ceil(self.elements * PACKED_BITS.get(self.data_type, 8 * self.dtype.itemsize) / 8)

    def to_torch(self) -> torch.Tensor:
        """Returns the tensor. One whose file is missing is drawn at random."""
        if self.data is None and self.dtype.is_floating_point and self.dtype.itemsize > 1:
            return torch.empty(self.shape, dtype=self.dtype).uniform_(0, 0.02)
        if self.data is None or not self.elements:
            return torch.zeros(self.shape, dtype=self.dtype)
        is_aligned = self.offset % self.dtype.itemsize == 0
        dtype = self.dtype if is_aligned else torch.uint8
        with torch_private.outside_the_pass():
            flat = torch.frombuffer(self.data, dtype=dtype, count=self.nbytes // dtype.itemsize, offset=self.offset)
            storages.MAPPED.add(flat.untyped_storage())  # nothing outside torch writes it, so no pass needs a copy
        if not is_aligned:
            flat = flat.clone().view(self.dtype)
        if self.data_type in PACKED_BITS:
            flat = unpack_bits(flat, PACKED_BITS[self.data_type])[: self.elements]
        return flat if flat.shape == self.shape else flat.view(self.shape)

    def first_row(self) -> list[float]:
        """Returns the first elements along the last axis, or nothing if they are missing."""
        if self.data is None:
            return []
        count = min(self.shape[-1] if self.shape else 1, 1024)
        start = bytearray(self.data[self.offset : self.offset + count * self.dtype.itemsize])
        return torch.frombuffer(start, dtype=self.dtype).tolist()

    def repeats_one_filter(self) -> bool:
        """Whether it is a depthwise kernel with one filter for all channels, neither uniform nor a single tap."""
        if self.data is None or len(self.shape) < 3 or self.shape[0] < 2 or self.shape[1] != 1:
            return False
        if not self.elements or not self.dtype.is_floating_point or self.data_type in PACKED_BITS:
            return False
        size = self.nbytes // self.shape[0]
        first = self.data[self.offset : self.offset + size]
        starts = range(self.offset, self.offset + self.nbytes, size)
        if any(self.data[start : start + size] != first for start in starts):
            return False
        taps = torch.frombuffer(bytearray(first), dtype=self.dtype).tolist()
        return len(set(taps)) > 1 and sum(map(bool, taps)) > 1

    def is_ones_or_zeros(self) -> bool:
        """Whether it holds floats that are all 1 or all 0. A large one is judged by its two ends."""
        if self.data is None or not self.elements or not self.dtype.is_floating_point:
            return False
        if set(self.first_row()) not in ({0}, {1}):
            return False
        element = bytes(self.data[self.offset : self.offset + self.dtype.itemsize])
        end = self.offset + self.nbytes
        size = min(self.nbytes, _MOST_SAMPLED)
        uniform = element * (size // len(element))
        return self.data[self.offset : self.offset + size] == uniform == self.data[end - size : end]


def unpack_bits(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """Returns the integers that share each byte, lowest first, along the last axis. Signed bytes hold signed ones."""
    if bits == 8:
        return packed
    parts = [(packed << shift) >> (8 - bits) for shift in range(8 - bits, -1, -bits)]
    return torch.stack(parts, -1).flatten(-2)


def from_numbers(numbers: Any, data_type: int) -> StoredTensor:
    """Returns a number, or a list of them, as a tensor of `FLOAT` or `INT64`."""
    array = np.array(numbers, _LISTS[data_type][1])
    return StoredTensor(array.shape, data_type, bytearray(array.tobytes()))


class TensorReader:
    """Finds the elements of a file's tensors: in their messages, in the file, or in external files beside it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files: dict[str, mmap.mmap | None] = {}  # by location

    @property
    def missing_files(self) -> list[str]:
        """The external files that the tensors so far lie in, and that are not there."""
        return [location for location, data in self._files.items() if data is None]

    def read(self, proto: Any, *, is_initializer: bool = False) -> StoredTensor:
        """Returns the tensor that a `TensorProto` describes, once its data is known to be of the right size."""
        if proto.data_type not in DTYPES:
            kind = "text" if proto.data_type == proto.STRING else f"ONNX's type {proto.data_type}"
            raise DlDepthError(
                f"The tensor {proto.name!r} of {self._path} holds {kind}, which torch has no dtype for. "
                "Export the numerical part of the model, in a standard dtype."
            )
        tensor = StoredTensor(tuple(proto.dims), proto.data_type, None, 0, is_initializer, proto.name)
        if min(tensor.shape, default=0) < 0 or math.prod(filter(None, tensor.shape)) >= 2**48:
            raise Damaged(f"the tensor {proto.name!r} has an impossible shape")
        if proto.data_location == proto.EXTERNAL:
            return self._external(tensor, {entry.key: entry.value for entry in proto.external_data})
        data = bytearray(proto.raw_data or _listed_bytes(proto))
        if len(data) != tensor.nbytes:
            raise Damaged(f"the tensor {proto.name!r} has {len(data):,} bytes, and its shape needs {tensor.nbytes:,}")
        return tensor._replace(data=data)

    def _external(self, tensor: StoredTensor, place: dict[str, str]) -> StoredTensor:
        location = place.get("location", "")
        if location not in self._files:
            self._files[location] = self._map(location)
        data = self._files[location]
        if data is None:
            if not tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
                raise DlDepthError(
                    f"{self._path} keeps the indices {tensor.name!r} in {location}, which is missing. "
                    "Put that file beside it."
                )
            return tensor
        try:
            offset = int(place.get("offset", 0))
            length = int(place.get("length", tensor.nbytes))
        except ValueError as error:
            raise Damaged(f"the place of the tensor {tensor.name!r} is no number") from error
        if offset < 0 or length < tensor.nbytes or offset + tensor.nbytes > len(data):
            raise Damaged(f"{location or 'it'} has too few bytes for the tensor {tensor.name!r}")
        return tensor._replace(data=data, offset=offset)

    def _map(self, location: str) -> mmap.mmap | None:
        """Returns the bytes of an external file, or None if it is missing. Refuses one outside the model's folder."""
        if not location:
            return map_file(self._path)
        # Hugging Face's cache links a model and its data into one other folder, which is then the model's own.
        folders = (self._path.parent.resolve(), self._path.resolve().parent)
        try:
            file = (self._path.parent / location).resolve()
            is_there = file.exists()
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise Damaged(f"{location!r} is no name of a file") from error
        if Path(location).anchor or ".." in Path(location).parts or not any(map(file.is_relative_to, folders)):
            raise DlDepthError(
                f"{self._path} takes data from {location!r}, which leads outside its folder, so it is not read. "
                "Save the model with its data beside it, as a file and not a link."
            )
        return map_file(file) if is_there else None


def _listed_bytes(proto: Any) -> bytes:
    """Returns the raw form of elements that a tensor lists as numbers."""
    if proto.data_type in _LISTS:
        field, dtype = _LISTS[proto.data_type]
    else:
        field, dtype = "int32_data", f"<i{DTYPES[proto.data_type].itemsize}"
    return np.array(getattr(proto, field)).astype(dtype).tobytes()
