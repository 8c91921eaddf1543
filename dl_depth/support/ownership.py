"""Tells the user's files from those of dldepth, of installed libraries and of the system."""

import importlib.util
import os
from pathlib import Path

_TORCH = importlib.util.find_spec("torch")  # which does not import it
_TORCH_FILE = _TORCH.origin if _TORCH else None
TORCH_FOLDER = f"{Path(str(_TORCH_FILE)).parent}{os.sep}"
OUR_FOLDER = f"{Path(__file__).parent.parent}{os.sep}"
INSTALLED = ("site-packages", "dist-packages")
# How the names of the standard library's and the system's files start. Python's pseudo-files are named like "<string>".
_SYSTEM = (f"{Path(os.__file__).parent}{os.sep}", "/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib/", "/usr/share/", "<")
_CACHES = os.path.expanduser("~/.cache/")  # noqa: PTH111 (it never raises)


def is_ours(file: str) -> bool:
    """Returns whether this file is part of dldepth."""
    return file.startswith(OUR_FOLDER)


def is_models_own_file(file: str) -> bool:
    """Returns whether this file is the model's own, and no installed library's."""
    return not file.startswith((TORCH_FOLDER, OUR_FOLDER)) and not any(folder in file for folder in INSTALLED)


def is_users_file(file: str) -> bool:
    """Returns whether the user may edit this file: it is no library's, not the system's, and no cached download."""
    is_cached = file.startswith(_CACHES) and not file.endswith(".py")  # a hub's config, a list of fonts
    return is_models_own_file(file) and not file.startswith(_SYSTEM) and not is_cached
