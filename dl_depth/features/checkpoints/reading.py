"""Reads weights as people save them: a state dict, safetensors or shards. No code in a file is ever run."""

import json
import pickle
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dl_depth.engine.operators import torch_private
from dl_depth.support.errors import DlDepthError, import_extra, listed
from dl_depth.support.files import MAX_JSON_BYTES, read_json

_WRAPPING_KEYS = ("state_dict", "model_state_dict", "model", "module", "net")
_IN_A_FOLDER = ("*.safetensors.index.json", "model.safetensors", "*.safetensors", "*.bin.index.json", "*model.bin")
_REMEDY = "Save the weights with torch.save(model.state_dict(), FILE)."


class Saved(NamedTuple):
    """The state dict that a checkpoint holds."""

    state: dict[str, Any]
    loading: str  # Python with which a user gets it
    prefix: str | None = None  # that was taken off every key

    def keyed_like(self, wanted: Collection[str]) -> "Saved":
        """Returns it without the prefix that wrappers such as DistributedDataParallel add to every key."""
        state = {torch_private.public_path(key): item for key, item in self.state.items()}
        first = next(iter(state), "")
        prefixes = ["", *(first[: end + 1] for end, letter in enumerate(first) if letter == ".")]
        for prefix in prefixes:
            if all(key.startswith(prefix) for key in state) and any(key[len(prefix) :] in wanted for key in state):
                as_saved = next(iter(self.state)).removesuffix(first[len(prefix) :])
                return Saved({key[len(prefix) :]: item for key, item in state.items()}, self.loading, as_saved or None)
        return self._replace(state=state)


def read_checkpoint(path: Path, *, shapes_only: bool = False) -> Saved:
    """Reads one file, or the shards that an index lists, or either in a folder. `shapes_only` gives meta tensors."""
    if path.is_dir():
        found = next((file for pattern in _IN_A_FOLDER for file in sorted(path.glob(pattern))), None)
        if found is None:
            raise DlDepthError(f"{path} holds no safetensors. Pass the file that has the weights.")
        path = found
    if path.suffix.lower() != ".json":
        return _read_file(path, shapes_only)
    index = read_json(path)
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise DlDepthError(f"{path} is not an index of shards. Pass model.safetensors.index.json, or its folder.")
    shards = (_read_file(path.parent / name, shapes_only) for name in sorted({*map(str, index["weight_map"].values())}))
    return Saved({key: item for shard in shards for key, item in shard.state.items()}, "...  # its shards, merged")


class _Inert:
    """Stands for each class and function that a file names beside its tensors, such as a config."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def _read_file(path: Path, shapes_only: bool) -> Saved:
    """Reads a file of safetensors, or one that `torch.save` wrote."""
    if not path.is_file():
        raise DlDepthError(f"There is no file {path}. Check the path.")
    try:
        if path.suffix.lower() == ".safetensors":
            contents: Any = _header(path)
            if not shapes_only:
                contents = import_extra("safetensors.torch", "safetensors").load_file(path)
            call, remark = f"safetensors.torch.load_file({str(path)!r})", ""
        else:
            contents, names_code = _unpickle(path, shapes_only)
            call, remark = f"torch.load({str(path)!r}, 'cpu')", ""
            if names_code:
                call = f"torch.load({str(path)!r}, 'cpu', weights_only=False)"
                remark = "  # runs its code, so trust it first"
    except DlDepthError:
        raise
    except pickle.UnpicklingError as error:
        raise DlDepthError(f"{path} holds more than tensors, or is damaged. {_REMEDY}") from error
    except Exception as error:
        raise DlDepthError(f"{path} is damaged. {_REMEDY}") from error
    if (key := _key_of_state_dict(contents, path)) is not None:
        contents, call = contents[key], f"{call}[{key!r}]"
    return Saved({str(name): item for name, item in contents.items()}, call + remark)


def _unpickle(path: Path, shapes_only: bool) -> tuple[Any, bool]:
    """Returns what `torch.save` wrote, and whether that names classes or functions, which are left inert."""
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    with torch.serialization.safe_globals([(_Inert, name) for name in foreign]):
        return torch.load(path, "meta" if shapes_only else "cpu", weights_only=True), bool(foreign)


def _key_of_state_dict(contents: Any, path: Path) -> Any:
    """Returns the key under which a file holds its weights, or None if it is a state dict itself."""
    if not isinstance(contents, Mapping):
        raise DlDepthError(f"{path} holds more than tensors, and is not a state dict. {_REMEDY}")
    inner = [key for key, item in contents.items() if _holds_tensors(item) and not str(key).endswith("_extra_state")]
    for key in _WRAPPING_KEYS:
        if key in inner:
            return key
    if len(inner) > 1:
        raise DlDepthError(f"{path} holds state dicts under {listed(map(str, inner))}. {_REMEDY}")
    if inner:
        return inner[0]
    if not _holds_tensors(contents):
        raise DlDepthError(f"{path} holds more than tensors, and no state dict. {_REMEDY}")
    return None


def _holds_tensors(item: Any) -> bool:
    return isinstance(item, Mapping) and any(map(torch.is_tensor, item.values()))


def _header(path: Path) -> dict[str, torch.Tensor]:
    """Returns meta tensors for a file of safetensors, which is a length, that much JSON, and the tensors' bytes.

    Raises ValueError unless those bytes are all there, one tensor after another, as the library requires.
    """
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(min(length, MAX_JSON_BYTES)))
    entries.pop("__metadata__", None)
    position = 0
    for start, end in sorted(entry["data_offsets"] for entry in entries.values()):
        if start != position:
            raise ValueError("its tensors overlap, or leave a gap")
        position = end
    expected, actual = 8 + length + position, path.stat().st_size
    if actual < expected:
        raise DlDepthError(
            f"{path} is cut short: it has {actual:,} of its {expected:,} bytes. Download, copy or save it again."
        )
    if actual > expected:
        raise ValueError("bytes follow its last tensor")
    return {key: torch.empty(entry["shape"], device="meta") for key, entry in entries.items()}
