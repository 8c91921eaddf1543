"""The JSON files of a model, in a folder or on the Hugging Face Hub. Nothing else is ever fetched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from dl_depth.support.errors import DlDepthError, import_extra, listed
from dl_depth.support.files import read_json

# By the hub's class of error. One without an entry gets that of its nearest base.
_CAUSES = {
    "GatedRepoError": "the repository is gated. Accept its terms on its page and log in with `hf auth login`",
    "RepositoryNotFoundError": "it has no such repository, or a private one. Check the name, or run `hf auth login`",
    "RevisionNotFoundError": "the repository has no such revision. Give a branch, tag or commit of it after the @",
    "LocalEntryNotFoundError": "it cannot be reached, and the cache has no copy. Go online, without HF_HUB_OFFLINE",
    "EntryNotFoundError": "the repository has no such file. Name the folder that has it, as in hf:OWNER/REPO/FOLDER",
}


class ConfigFile(NamedTuple):
    """A JSON file that describes a model, and what it says."""

    path: Path
    settings: dict[str, Any]


def read_config(reference: str, *names: str) -> ConfigFile:
    """Reads the first of these files that a folder, or `OWNER/REPO[/SUBFOLDER][@REVISION]`, has.

    If the reference is itself a file, it reads that.
    """
    path = Path(reference).expanduser()
    if path.is_dir():
        found = next((path / name for name in names if (path / name).is_file()), None)
        if found is None:
            raise DlDepthError(f"{reference} has no {listed(names, 'or')}. Pass the folder that the model is saved in.")
        path = found
    elif not path.exists():
        path = _fetch(reference, names)
    settings = read_json(path, allow_nan=True)
    if not isinstance(settings, dict):
        raise DlDepthError(f"{path} is not a model's config: it holds no settings. Pass the model's config.json.")
    return ConfigFile(path, settings)


def _fetch(reference: str, names: tuple[str, ...]) -> Path:
    """Returns the path in the hub's cache of the first of these files that the repository has."""
    hub = import_extra("huggingface_hub", "transformers")
    place, _, revision = reference.partition("@")
    if Path(place).expanduser().is_dir():
        raise DlDepthError(f"{place} is a folder, which has no revisions. Leave out @{revision}.")
    parts = place.strip("/").split("/")
    repository = "/".join(parts[:2])
    subfolder = parts[2:]
    failures = []
    for name in names:
        try:
            return Path(hub.hf_hub_download(repository, "/".join([*subfolder, name]), revision=revision or None))
        except Exception as error:
            failures.append(error)
            if not isinstance(error, hub.errors.EntryNotFoundError):
                break
    raise DlDepthError(
        f"{reference} is not a folder here, and its config.json could not be fetched from the Hugging Face Hub: "
        f"{_cause_of(failures[0])}. Or save the file, and pass its folder."
    ) from failures[0]


def _cause_of(error: Exception) -> str:
    """Returns why a download failed, and what to do about it."""
    for kind in type(error).__mro__:
        if kind.__name__ in _CAUSES:
            return _CAUSES[kind.__name__]
    return f"{type(error).__name__}. Check the name and your connection"


@contextmanager
def offline() -> Iterator[None]:
    """A context in which nothing is fetched from the hub, and no kernel from it is loaded.

    Some models fetch a backbone or a kernel as they are built, and a cached kernel loads even offline.
    """
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True), mock.patch.dict(os.environ, USE_HUB_KERNELS="0"):
        yield


def invalid_config(reference: str, error: Exception) -> DlDepthError:
    """Returns the error for a config that its library rejected, with the library's reason on one line."""
    return DlDepthError(f"The config of {reference} is not valid: {' '.join(str(error).split())[:400]}")
