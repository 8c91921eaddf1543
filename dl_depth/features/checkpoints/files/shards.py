"""Finds the files that make up a checkpoint: one file, or shards with or without an index."""

import re
from pathlib import Path

from dl_depth.features.checkpoints.files.other_formats import refuse_other_folder
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.files import read_json

_NUMBERED = re.compile(r"(?P<stem>.*?)(?P<number>[0-9]+)(?P<tail>[-_]of[-_](?P<count>[0-9]{1,6})\.\w+)")
# The first pattern that any file in a folder matches gives the checkpoint.
_AS_LIBRARIES_SAVE = (
    "model.safetensors", "model.safetensors.index.json", "diffusion_pytorch_model.safetensors",
    "*.safetensors.index.json", "*.safetensors", "pytorch_model.bin", "*.bin.index.json", "*model*.bin",
)  # fmt: skip
_AS_SCRIPTS_SAVE = ("*model*.pt", "*model*.pth", "*.pth", "*.pt", "*.ckpt", "*.bin")


def find_files(path: Path) -> list[Path]:
    """Returns the files of the checkpoint that a file, an index, a folder or any one numbered shard stands for."""
    if not path.is_dir():
        return _files_of(path)
    found = _first_matches(path, _AS_LIBRARIES_SAVE)
    if not found:
        refuse_other_folder(path)  # whose ranks' files would match next
        found = _first_matches(path, _AS_SCRIPTS_SAVE)
    if not found:
        raise DlDepthError(f"{path} holds no safetensors and no .pt file. Pass the file that has the weights.")
    return _files_in_folder(found)


def _first_matches(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Returns the files in a folder that match the first pattern that any does. Hidden files are left out."""
    for pattern in patterns:
        if found := sorted(file for file in folder.glob(pattern) if not file.name.startswith(".")):
            return found
    return []


def _files_in_folder(found: list[Path]) -> list[Path]:
    """Returns the shards among files of one kind: those that are listed or numbered, or else all of them."""
    if found[0].suffix == ".json":
        if len(found) > 1:
            raise DlDepthError(f"{found[0].parent} has {listed(file.name for file in found)}. Pass one of them.")
        return _files_of(found[0])
    series: dict[Path, None] = {}
    for file in found:
        if file not in series and _NUMBERED.fullmatch(file.name):
            series |= dict.fromkeys(_files_of(file))
    return list(series) or found


def _files_of(path: Path) -> list[Path]:
    """Returns the shards that an index lists, or the series of a numbered shard, or else the file alone."""
    if not path.is_file():
        raise DlDepthError(f"There is no file {path}. Check the path.")
    if path.suffix.lower() == ".json":
        files = _listed_in(path)
    elif match := _NUMBERED.fullmatch(path.name):
        files = _series_of(path, match)
    else:
        return [path]
    if absent := [file.name for file in files if not file.is_file()]:
        raise DlDepthError(
            f"The checkpoint in {path.parent.absolute().name} has {len(files):,} shards, and lacks "
            f"{listed(absent, most=3)}. Download or copy the rest into that folder."
        )
    return files


def _listed_in(path: Path) -> list[Path]:
    """Returns the shards that an index names."""
    index = read_json(path)
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict) or not index["weight_map"]:
        raise DlDepthError(f"{path} is not an index of shards. Pass model.safetensors.index.json, or its folder.")
    return [path.parent / name for name in sorted(set(map(str, index["weight_map"].values())))]


def _series_of(path: Path, match: re.Match[str]) -> list[Path]:
    """Returns every shard of the series that a name such as `model-00001-of-00004.safetensors` belongs to."""
    width = len(match["number"]) if match["number"].startswith("0") or _has_padded_first(path, match) else 1
    count = int(match["count"])
    files = [path.with_name(f"{match['stem']}{number:0{width}}{match['tail']}") for number in range(count + 1)]
    if path not in files:
        return [path]
    if files[0].is_file() and files[-1].is_file():
        return files
    return files[:-1] if files[0].is_file() else files[1:]


def _has_padded_first(path: Path, match: re.Match[str]) -> bool:
    """Returns whether shard 1 is written with as many digits as this one, as `01` is beside `12`."""
    return path.with_name(f"{match['stem']}{1:0{len(match['number'])}}{match['tail']}").is_file()
