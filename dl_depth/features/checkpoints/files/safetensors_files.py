"""Reads safetensors: a length, that much JSON, and then the tensors' bytes."""

import json
import math
from pathlib import Path

import torch

from dl_depth.features.checkpoints.files.stored import Contents, StoredBytes, StoredTensor, bytes_at, map_file
from dl_depth.support.errors import DlDepthError

_MOST_HEADER_BYTES = 100_000_000  # as in the library
_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U64": "uint64", "U32": "uint32", "U16": "uint16",
    "U8": "uint8", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2",
}  # fmt: skip


def is_safetensors(start: bytes) -> bool:
    """Returns whether a file that starts with these bytes is one of safetensors."""
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= _MOST_HEADER_BYTES


def read_safetensors(path: Path) -> Contents:
    """Reads a file's header. Raises unless the tensors' bytes are all there in a row, as the library requires."""
    data = map_file(path)
    length = int.from_bytes(data[:8], "little")
    entries = json.loads(bytes(bytes_at(data, 8, length)))
    entries.pop("__metadata__", None)
    position = 0
    for start, end in sorted(entry["data_offsets"] for entry in entries.values()):
        if start != position:
            raise ValueError("its tensors overlap, or leave a gap")
        position = end
    body = bytes_at(data, 8 + length, position)
    if 8 + length + position < len(data):
        raise ValueError("bytes follow its last tensor")

    tensors = {}
    for key, entry in entries.items():
        dtype = getattr(torch, _DTYPES.get(entry["dtype"], ""), None)
        if dtype is None:
            raise DlDepthError(f"{path} has {key} as {entry['dtype']}, a dtype that this torch lacks. Upgrade torch.")
        shape = entry["shape"]
        if entry["dtype"] == "F4":  # torch counts pairs of them
            shape = [*shape[:-1], shape[-1] // 2]
        start, end = entry["data_offsets"]
        if math.prod(shape) * dtype.itemsize != end - start:
            raise ValueError("a tensor's shape does not match its bytes")
        tensors[key] = StoredTensor(shape, dtype, StoredBytes(dtype, body[start:end]))
    return Contents(tensors, f"safetensors.torch.load_file({str(path)!r})")
