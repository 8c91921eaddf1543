"""Profiles the models of another git revision: in a copy of its files, and in a process of its own."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath, PureWindowsPath

import dl_depth
from dl_depth.engine.graph.card import Hardware
from dl_depth.features.gate.config import Entry, read_config
from dl_depth.features.hardware.cards import is_calibration
from dl_depth.features.hardware.naming import parse_hardware
from dl_depth.features.profile.metrics import Architecture
from dl_depth.support.errors import DlDepthError, listed

# The working directory is dropped from the path, so that none of the working tree's modules can be met there.
_WORKER = (
    "import sys; sys.path[0] = sys.argv[1]; import dl_depth; del sys.path[0]; "
    "from dl_depth.features.gate.revision_worker import main; main(*sys.argv[2:])"
)
_RESOLVE = ("rev-parse", "--verify", "--quiet", "--end-of-options")
_NOT_SPARSE = ("-c", "core.sparseCheckout=false", "-c", "index.sparse=false")


def _git(folder: Path, *arguments: str, failure: str, **environment: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=os.environ | environment, capture_output=True)
    except OSError as error:
        raise DlDepthError(f"--base needs git, which cannot be run ({error.strerror}). Install it.") from error
    if done.returncode:
        raise DlDepthError(f"{failure} {os.fsdecode(done.stderr).strip()}".strip())
    return os.fsdecode(done.stdout).rstrip("\n")


def profile_revision(revision: str, config: Path, entries: Sequence[Entry]) -> list[Architecture | DlDepthError]:
    """Each entry's model as it was in that revision, or why it could not be profiled there."""
    folder = config.parent.resolve()
    root = Path(_git(folder, "rev-parse", "--show-toplevel", failure="--base needs a git repository.")).resolve()
    unknown = f"git knows no revision {revision!r}. In CI, fetch it first: give actions/checkout `fetch-depth: 0`."
    commit = _git(root, *_RESOLVE, f"{revision}^{{commit}}", failure=unknown)
    with tempfile.TemporaryDirectory() as scratch:
        tree, exchange = Path(scratch, "tree").resolve(), Path(scratch, "exchange")
        tree.mkdir()
        private = {"GIT_INDEX_FILE": str(Path(scratch, "index")), "GIT_LFS_SKIP_SMUDGE": "1"}
        for step in (("read-tree", commit), ("checkout-index", "--all", f"--prefix={tree}/")):
            _git(root, *_NOT_SPARSE, *step, failure=f"Cannot copy the files of {revision}.", **private)
        _repoint_links(root, tree)
        (tree / ".git").mkdir()  # it marks the root from which a subfolder's code may import
        old_config = _config_then(tree / folder.relative_to(root) / config.name, root, tree)
        old_folder = old_config.parent if old_config else tree / folder.relative_to(root)
        old_folder.mkdir(parents=True, exist_ok=True)
        try:
            earlier = [entry for entry, _ in read_config(old_config)] if old_config else []
        except DlDepthError as error:
            raise DlDepthError(f"Cannot read the config at {revision}: {str(error).replace(f'{tree}/', '')}") from error
        jobs = [_moved(old, new, root, tree) for old, new in zip(_counterparts(entries, earlier), entries, strict=True)]
        exchange.write_bytes(pickle.dumps(jobs))
        library = str(Path(dl_depth.__file__).parent.parent)
        command = [sys.executable, "-B", "-c", _WORKER, library, str(root), str(tree), str(old_folder), str(exchange)]
        if code := subprocess.run(command, stdin=subprocess.DEVNULL, stdout=2).returncode:
            raise DlDepthError(f"Profiling {revision} stopped with exit code {code}. Check that its models run.")
        results: list[Architecture | str] = pickle.loads(exchange.read_bytes())
    advice = (
        "A new model can have ceilings only until it is merged; a moved one needs the same `name` in both revisions."
    )
    return [
        DlDepthError(f"Cannot profile {entry.title} at {revision}: {result} {advice}")
        if isinstance(result, str)
        else result._replace(name=revision if old_config else f"{revision}, which had no config")
        for entry, result in zip(entries, results, strict=True)
    ]


def _repoint_links(root: Path, tree: Path) -> None:
    """A link into the working tree leads into the copy, and one that leaves the repository to where it did."""
    for link in [path for path in tree.rglob("*") if path.is_symlink()]:
        target = Path(os.path.normpath(root / link.parent.relative_to(tree) / link.readlink()))
        link.unlink()
        link.symlink_to(tree / target.relative_to(root) if target.is_relative_to(root) else target)


def _config_then(path: Path, root: Path, tree: Path) -> Path | None:
    """At the same place; or, if the config has been moved since, the one that is gone."""
    if path.exists():
        return path
    for file in sorted(tree.rglob("*.y*ml")):
        with suppress(DlDepthError):
            if not (root / file.relative_to(tree)).exists() and read_config(file):
                return file
    return None


def _counterparts(entries: Sequence[Entry], earlier: list[Entry]) -> list[Entry]:
    """Each entry as the revision had it, since its arguments may have changed. A new entry stands for itself."""
    found: dict[int, Entry] = {}
    left = dict(enumerate(earlier))
    for keys in map(str.split, ("name", "baseline", "model input args", "model args", "model input", "model", "")):
        for index, entry in enumerate(entries):
            if index in found or None in (own := _values(entry, keys)):
                continue
            candidates = [number for number, other in left.items() if _values(other, keys) == own]
            rivals = [it for number, it in enumerate(entries) if number not in found and _values(it, keys) == own]
            if len(candidates) == len(rivals) == 1 or (candidates and len(keys) == 3):
                found[index] = left.pop(candidates[0])
    if left and len(found) < len(entries):
        unsure = listed(entry.title for index, entry in enumerate(entries) if index not in found)
        raise DlDepthError(f"Cannot tell which earlier entries became {unsure}. Give them a `name`, in both revisions.")
    return [found.get(index, entry) for index, entry in enumerate(entries)]


def _values(entry: Entry, keys: list[str]) -> list[object]:
    return [getattr(entry, key) for key in keys]


def _moved(old: Entry, new: Entry, root: Path, tree: Path) -> Entry:
    """Absolute paths are turned to the copy. The old code gets the limits, step and card of the new."""
    paths = {key: moved_path(text, root, tree) for key in ("model", "inputs_from") if (text := getattr(old, key))}
    hardware: str | Hardware | None = new.hardware
    if new.hardware and is_calibration(new.hardware):  # read here, since the old code may not see the working tree
        hardware = parse_hardware(str(Path(new._folder, Path(new.hardware).expanduser())))
    measures = {"limits": new.limits, "train_step": new.train_step, "hardware": hardware}
    return old.model_copy(update={**paths, **measures, "weights": None})


def moved_path(reference: str, root: PurePath, tree: PurePath) -> str:
    """The config's paths have forward slashes, and Windows ignores their case.

    >>> moved_path("c:/Work/net.py:Net", PureWindowsPath("C:/work"), PureWindowsPath("D:/copy"))
    'D:/copy/net.py:Net'
    """
    flags = re.IGNORECASE if isinstance(root, PureWindowsPath) else 0
    pattern = f"^((?:[^=]*= *)?(?:hf:)?){re.escape(root.as_posix())}/"
    return re.sub(pattern, lambda found: f"{found[1]}{tree.as_posix()}/", reference, flags=flags)
