"""Recognises sound files and folders that hold no state dict, and says what each is and how to get one from it."""

import shlex
from collections.abc import Collection
from pathlib import Path

from dl_depth.support.errors import DlDepthError

_USE_THE_ORIGINAL = "Pass the PyTorch weights that it was made from."
_BY_FIRST_BYTES = {
    b"version https://git-lfs": "a Git LFS pointer, and has no weights. Fetch the file with `git lfs pull`.",
    b"GGUF": f"a GGUF file, for llama.cpp. {_USE_THE_ORIGINAL}",
    b"\x89HDF": "an HDF5 file, as Keras saves. Convert its weights to a state dict.",
    b"\x93NUMPY": "one NumPy array. Pass a state dict.",
    b"\x1f\x8b\x08": "compressed with gzip. Unpack it, and pass the file that has the weights.",
    b"<!DOCTYPE": "a web page, which a download may give in place of the file. Download it again.",
    b"<!doctype": "a web page, which a download may give in place of the file. Download it again.",
    b"<html": "a web page, which a download may give in place of the file. Download it again.",
}
_BY_SUFFIX = {
    ".onnx": f"an ONNX model. {_USE_THE_ORIGINAL}",
    ".tflite": f"a LiteRT model. {_USE_THE_ORIGINAL}",
    ".msgpack": "a Flax checkpoint. Convert its weights to a state dict.",
    ".npz": "an archive of NumPy arrays. Convert them with torch.from_numpy, and save that dict with torch.save.",
}


def refuse_other_file(path: Path, start: bytes) -> None:
    """Raises if a file's name or first bytes show that it is something else."""
    if path.suffix == ".distcp" or path.name == ".metadata":
        raise _distributed_checkpoint(path.parent)
    for first_bytes, what in _BY_FIRST_BYTES.items():
        if start.startswith(first_bytes):
            raise DlDepthError(f"{path} is {what}")
    if path.suffix.lower() in _BY_SUFFIX:
        raise DlDepthError(f"{path} is {_BY_SUFFIX[path.suffix.lower()]}")


def refuse_other_archive(path: Path, names: Collection[str]) -> None:
    """Raises unless a zip archive with these members is one that `torch.save` wrote."""
    members = {name.partition("/")[2] for name in names}
    if "constants.pkl" in members:
        raise _program(path, "a TorchScript model", f"torch.jit.load({str(path)!r}, 'cpu').state_dict()")
    if "archive_format" in members or any(name.endswith("serialized_exported_program.json") for name in names):
        raise _program(path, "a program from torch.export", f"torch.export.load({str(path)!r}).state_dict")
    if "data.pkl" not in members:
        raise DlDepthError(
            f"{path} is a zip archive that torch.save did not write. Unpack it, and pass the file that has the weights."
        )


def refuse_other_folder(path: Path) -> None:
    """Raises if a folder holds the pieces that each rank of a distributed run saved."""
    if any(path.glob("*.distcp")):
        raise _distributed_checkpoint(path)
    if any(path.glob("*zero_pp_rank_*")) or any(path.glob("*/*zero_pp_rank_*")):
        raise DlDepthError(
            f"{path} is a distributed checkpoint from DeepSpeed, in which each rank saved its own part. Join the parts "
            "with the zero_to_fp32.py that DeepSpeed wrote beside them, and pass the result."
        )


def _program(path: Path, what: str, state_dict: str) -> DlDepthError:
    return DlDepthError(
        f"{path} is {what}: code with its weights, and not a state dict. If you trust that code, take the weights out "
        f"and pass their file:\ntorch.save({state_dict}, 'extracted.pth')"
    )


def _distributed_checkpoint(folder: Path) -> DlDepthError:
    return DlDepthError(
        f"{folder} is a distributed checkpoint, in which each rank saved its own part. If you trust it, join the parts "
        "and pass that file:\n"
        f"python -m torch.distributed.checkpoint.format_utils dcp_to_torch {shlex.quote(str(folder))} joined.pth"
    )
