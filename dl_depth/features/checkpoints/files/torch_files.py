"""Reads what `torch.save` writes, in each format that it has had, and tensors that `pickle.dump` wrote."""

import io
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path
from typing import IO, Any

from dl_depth.features.checkpoints.files.pickles import InertUnpickler
from dl_depth.features.checkpoints.files.stored import Contents, StoredBytes, StoredTensor, bytes_at, map_file
from dl_depth.support.errors import DlDepthError

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C  # the first pickle in the format before torch 1.6
_DEFAULT_PROTOCOL = pickle.PROTO + b"\x02"  # the only one that `weights_only=True` reads in full
_ZIP_HEADER = struct.Struct("<26xHH")  # before each member: the lengths of its name and of its extra field


def read_zip(path: Path, archive: zipfile.ZipFile) -> Contents:
    """Reads today's format: a zip archive with one pickle, and one member for each storage."""
    data = map_file(path)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "byteorder" in members and archive.read(members["byteorder"]) == b"big":
        raise DlDepthError(f"{path} is from a big-endian machine. Load it with torch.load here, and save it again.")
    storages: dict[str, StoredBytes] = {}

    def find_stored(reference: Any) -> StoredBytes:
        _, dtype, key, *_ = reference
        if key not in storages:
            storages[key] = StoredBytes(dtype, _member_bytes(archive, members[f"data/{key}"], data))
        return storages[key]

    pickled = archive.read(members["data.pkl"])
    unpickler = InertUnpickler(io.BytesIO(pickled), find_stored)
    root = unpickler.load()
    is_plain = pickled.startswith(_DEFAULT_PROTOCOL) and not unpickler.names_code
    return Contents(root, _torch_load(path, is_plain), unpickler.names_code)


def _member_bytes(archive: zipfile.ZipFile, member: zipfile.ZipInfo, data: memoryview) -> memoryview:
    """Returns the bytes of an archive's member: in place, unless another tool has compressed it."""
    if member.compress_type != zipfile.ZIP_STORED:
        return memoryview(bytearray(archive.read(member)))
    start = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(data, member.header_offset))
    return bytes_at(data, start, member.file_size)


def read_pickles(path: Path) -> Contents:
    """Reads the format before torch 1.6, or else one plain pickle."""
    data = map_file(path)
    with path.open("rb") as file:
        unpickler = InertUnpickler(file, _no_storage, {"torch.storage._load_from_bytes": _storage_from_bytes})
        first = unpickler.load()
        if first != _MAGIC_NUMBER:
            return Contents(first, f"pickle.load(open({str(path)!r}, 'rb'))", unpickler.names_code)
        root, names_code = _read_after_magic_number(file, data)
    is_plain = data[:2] == _DEFAULT_PROTOCOL and not names_code
    return Contents(root, _torch_load(path, is_plain), names_code)


def _read_after_magic_number(file: IO[bytes], data: memoryview) -> tuple[Any, bool]:
    """Returns the saved object in the format before 1.6, and whether it names code.

    Four pickles follow: a version, facts on the machine, the object, and the order of its storages. Then comes each
    storage, after the number of its elements.
    """
    storages: dict[str, StoredBytes] = {}

    def find_stored(reference: Any) -> Any:
        if reference[0] == "module":  # a class, with its source
            return reference[1]
        _, dtype, key, *_ = reference
        return storages.setdefault(key, StoredBytes(dtype))

    _next_pickle(file)
    _next_pickle(file)
    unpickler = InertUnpickler(file, find_stored)
    root = unpickler.load()
    for key in _next_pickle(file):
        storages[key].data = _next_storage(file, data, storages[key])
    return root, unpickler.names_code


def _storage_from_bytes(saved: bytes) -> StoredBytes:
    """Returns a storage in a plain pickle, which holds each as a small file in the format before 1.6."""
    file = io.BytesIO(saved)
    _next_pickle(file)
    return _read_after_magic_number(file, file.getbuffer())[0]


def read_tar(path: Path) -> Contents:
    """Reads the first format, in which some published weights still come: a tar of storages, tensors and a pickle."""
    data = map_file(path)
    with tarfile.open(path, "r:") as archive:
        starts = {name: archive.getmember(name).offset_data for name in ("storages", "tensors", "pickle")}
    with path.open("rb") as file:
        file.seek(starts["storages"])
        objects: dict[int, Any] = _tar_storages(file, data)
        file.seek(starts["tensors"])
        for _ in range(_next_pickle(file)):
            key, storage_key, _ = _next_pickle(file)
            (axes,) = struct.unpack("<i4x", file.read(8))
            *sizes, offset = struct.unpack(f"<{2 * axes + 1}q", file.read(16 * axes + 8))
            stored = objects[storage_key]
            objects[key] = StoredTensor(sizes[:axes], stored.dtype, stored, offset, sizes[axes:])

        def find_stored(reference: Any) -> Any:
            return reference[0] if isinstance(reference, tuple) else objects[int(reference)]

        file.seek(starts["pickle"])
        parameter = {"torch.nn.parameter.Parameter": lambda tensor, *_: _TarParameter(**vars(tensor))}
        unpickler = InertUnpickler(file, find_stored, parameter)
        return Contents(unpickler.load(), _torch_load(path, is_plain=False), unpickler.names_code)


class _TarParameter(StoredTensor):
    """A parameter in the first format, which is made from a tensor and then given its gradient and flags."""

    def __setstate__(self, _: Any) -> None:
        pass


def _tar_storages(file: IO[bytes], data: memoryview) -> dict[int, StoredBytes]:
    """Returns the storages in the first format by their keys, with those that are views of others."""
    storages = {}
    for _ in range(_next_pickle(file)):
        key, _, dtype = _next_pickle(file)
        storages[key] = StoredBytes(dtype)
        storages[key].data = _next_storage(file, data, storages[key])
    for key, whole_key, offset, count in _next_pickle(file):
        whole = storages[whole_key]
        assert whole.data is not None
        size = whole.dtype.itemsize
        storages[key] = StoredBytes(whole.dtype, bytes_at(whole.data, offset * size, count * size))
    return storages


def _next_pickle(file: IO[bytes]) -> Any:
    return InertUnpickler(file, _no_storage).load()


def _next_storage(file: IO[bytes], data: memoryview, stored: StoredBytes) -> memoryview:
    """Returns the bytes of the storage that starts here with the number of its elements, and moves past them."""
    count = int.from_bytes(bytes_at(data, file.tell(), 8), "little")
    found = bytes_at(data, file.tell() + 8, count * stored.dtype.itemsize)
    file.seek(8 + len(found), io.SEEK_CUR)
    return found


def _no_storage(_: Any) -> None:
    raise ValueError("a pickle refers to a storage where none can be")


def _torch_load(path: Path, is_plain: bool) -> str:
    """Returns the call of `torch.load` that reads a file. Only a plain one is read with the default settings."""
    if is_plain:
        return f"torch.load({str(path)!r}, 'cpu')"
    return f"torch.load({str(path)!r}, 'cpu', weights_only=False)"
