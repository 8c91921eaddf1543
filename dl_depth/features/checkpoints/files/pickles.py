"""Reads a pickle of any protocol without running its code.

A pickle calls the classes and functions that it names. Here no name is imported: those that describe a tensor or a
plain value get a function of ours, and every other gets a `Foreign`, which does nothing.
"""

import functools
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

import torch

from dl_depth.features.checkpoints.files.stored import (
    Foreign,
    StoredBytes,
    StoredQuantized,
    StoredSparse,
    StoredSubclass,
    StoredTensor,
)

_STORAGE_DTYPES = {
    "Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "ComplexDouble": torch.complex128, "ComplexFloat": torch.complex64, "Untyped": torch.uint8,
    "QInt8": torch.qint8, "QUInt8": torch.quint8, "QInt32": torch.qint32, "QUInt4x2": torch.quint4x2,
    "QUInt2x4": torch.quint2x4,
}  # fmt: skip
# These are left inert too, but `torch.load` takes them without `weights_only=False`.
_TRUSTED_BY_TORCH = ("collections.Counter", "builtins.bytearray", "torch.Tensor", "torch.nn.parameter.Parameter")


def _tensor(stored: StoredBytes, offset: int, shape: Any, strides: Any, *_: Any) -> StoredTensor:
    return StoredTensor(shape, stored.dtype, stored, offset, strides)


def _tensor_with_dtype(
    stored: StoredBytes, offset: int, shape: Any, strides: Any, _grad: bool, _hooks: Any, dtype: torch.dtype, *_: Any
) -> StoredTensor:
    return StoredTensor(shape, dtype, stored, offset, strides)


def _quantized(stored: StoredBytes, offset: int, shape: Any, strides: Any, quantizer: Any, *_: Any) -> StoredTensor:
    return StoredQuantized(shape, stored.dtype, stored, offset, strides, quantizer)


def _sparse(layout: torch.layout, data: Any) -> StoredTensor:
    count = 2 if layout is torch.sparse_coo else 3
    return StoredSparse(data[count], data[count - 1].dtype, layout=layout, parts=data[:count])


def _layout(name: str) -> torch.layout:
    return {str(item): item for item in vars(torch).values() if isinstance(item, torch.layout)}[name]


def _first(data: Any, *_: Any) -> Any:
    return data


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_meta_tensor_no_storage": lambda dtype, shape, *_: StoredTensor(shape, dtype),
    "torch._utils._rebuild_wrapper_subclass": lambda cls, dtype, shape, *_: StoredSubclass(shape, dtype, kind=cls.name),
    "torch._tensor._rebuild_from_type": lambda rebuild, _type, arguments, _state: rebuild(*arguments),
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _type, arguments, _state: rebuild(*arguments),
    "torch.serialization._get_layout": _layout,
    "torch.Size": tuple,
    "torch.device": torch.device,
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "builtins.complex": complex,
    "_codecs.encode": lambda text, _encoding: text.encode("latin1"),  # how protocol 2 spells bytes
}


class InertUnpickler(pickle._Unpickler):
    """Reads one pickle. It builds on the unpickler in Python, since that in C allocates whatever a file asks for."""

    def __init__(
        self, file: IO[bytes], find_stored: Callable[[Any], Any], functions: dict[str, Callable[..., Any]] | None = None
    ) -> None:
        """`find_stored` gives what the pickle refers to outside itself. `functions` stand for further names."""
        super().__init__(file, encoding="latin1")  # for the strings of Python 2
        self._find_stored = find_stored
        self._functions = _FUNCTIONS | (functions or {})
        self.names_code = False  # it has met a name that `torch.load` refuses by default

    def persistent_load(self, reference: Any) -> Any:
        return self._find_stored(reference)

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full_name in self._functions:
            return functools.partial(self._functions[full_name])  # a pickle may set attributes on what it gets
        if module in ("torch", "torch.cuda", "torch.storage") and name.endswith("Storage"):
            return _STORAGE_DTYPES[name.removesuffix("Storage")]
        if module == "torch" and isinstance(constant := vars(torch).get(name), torch.dtype | torch.qscheme):
            return constant
        if full_name not in _TRUSTED_BY_TORCH:
            self.names_code = True
        return type("Foreign", (Foreign,), {"name": name})
