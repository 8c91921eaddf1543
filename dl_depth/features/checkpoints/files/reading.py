"""Reads a checkpoint from its files, whatever their format."""

import glob
import os
import zipfile
from pathlib import Path
from typing import Any

from dl_depth.features.checkpoints.files import torch_files
from dl_depth.features.checkpoints.files.other_formats import refuse_other_archive, refuse_other_file
from dl_depth.features.checkpoints.files.safetensors_files import is_safetensors, read_safetensors
from dl_depth.features.checkpoints.files.shards import find_files
from dl_depth.features.checkpoints.files.stored import Contents, CutShort, StoredTensor
from dl_depth.support.errors import DlDepthError

_AGAIN = "Download, copy or save it again."
_TAR_MARK = slice(257, 262)


def read_contents(path: Path) -> Contents:
    """Returns what a file holds, or the merged shards that it or a folder stands for."""
    files = find_files(path)
    if len(files) == 1:
        return _read_file(files[0])
    return _merge(files)


def damaged(path: Path | str) -> DlDepthError:
    """Returns the error for a file that follows no format that we know."""
    return DlDepthError(f"{path} is damaged, or is neither safetensors nor from torch.save. {_AGAIN}")


def _read_file(path: Path) -> Contents:
    """Reads one file, and turns whatever goes wrong into a message."""
    try:
        return _read_by_format(path)
    except DlDepthError:
        raise
    except PermissionError as error:
        raise DlDepthError(f"{path} may not be read. Check its permissions.") from error
    except CutShort as error:
        sizes = f"it has {path.stat().st_size:,} bytes, and needs at least {error.expected:,}"
        raise DlDepthError(f"{path} is cut short: {sizes}. {_AGAIN}") from error
    except zipfile.BadZipFile as error:
        raise DlDepthError(f"{path} is cut short or damaged. {_AGAIN}") from error
    except Exception as error:
        raise damaged(path) from error


def _read_by_format(path: Path) -> Contents:
    """Reads one file in the format that its first bytes show. Its suffix often says nothing, as with `.bin`."""
    with path.open("rb") as file:
        start = file.read(512)
    if is_safetensors(start):
        return read_safetensors(path)
    refuse_other_file(path, start)
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            refuse_other_archive(path, archive.namelist())
            return torch_files.read_zip(path, archive)
    if start[_TAR_MARK] == b"ustar":
        return torch_files.read_tar(path)
    return torch_files.read_pickles(path)


def _merge(files: list[Path]) -> Contents:
    """Returns the tensors of all shards as one state dict. Raises if two of them hold the same key."""
    state: dict[str, Any] = {}
    homes: dict[str, Path] = {}
    shards = [_read_file(file) for file in files]
    for file, shard in zip(files, shards, strict=True):
        if not isinstance(shard.root, dict) or not any(isinstance(item, StoredTensor) for item in shard.root.values()):
            raise DlDepthError(f"{file} is no shard of a state dict. Pass the one file that has the weights.")
        for key, item in shard.root.items():
            if homes.setdefault(key, file) != file:
                raise DlDepthError(
                    f"{homes[key]} and {file.name} both hold {key}. If they are two checkpoints, pass one of them. "
                    "If each is one rank's part, join them with the tool that wrote them."
                )
            state[key] = item
    calls = [shard.loading.replace(repr(str(file)), "file") for file, shard in zip(files, shards, strict=True)]
    call = max(calls, key=len)  # that with `weights_only=False`, if any shard needs it
    loading = f"{{\n    k: v\n    for file in {_listing(files)}\n    for k, v in {call}.items()\n}}"
    return Contents(state, loading, any(shard.runs_code for shard in shards))


def _listing(files: list[Path]) -> str:
    """Returns Python that lists these files: a pattern if one matches them and no others."""
    names = list(map(str, files))
    pattern = f"{glob.escape(os.path.commonprefix(names).rstrip('0'))}*{files[0].suffix}"  # noqa: RUF071
    if sorted(glob.glob(pattern)) == sorted(names):  # noqa: PTH207
        return f"glob.glob({pattern!r})"
    return "[\n" + "".join(f"        {name!r},\n" for name in names) + "    ]"
