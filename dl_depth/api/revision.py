"""Profiles the models of another git revision: in a copy of its files, and in a process of its own."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import dl_depth
from dl_depth.errors import DlDepthError
from dl_depth.gate.config import Entry, read_config
from dl_depth.gate.figures import Architecture

# The working directory is dropped from the path, so that none of the working tree's modules can be met there.
_WORKER = (
    "import sys; sys.path[0] = sys.argv[1]; import dl_depth; del sys.path[0]; "
    "from dl_depth.api.revision_worker import main; main(*sys.argv[2:])"
)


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
    commit = _git(
        root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}", failure=unknown
    )
    with tempfile.TemporaryDirectory() as scratch:
        tree, exchange = Path(scratch, "tree").resolve(), Path(scratch, "exchange")
        old_folder = tree / folder.relative_to(root)
        old_folder.mkdir(parents=True)
        private = {"GIT_INDEX_FILE": str(Path(scratch, "index")), "GIT_LFS_SKIP_SMUDGE": "1"}
        for step in (
            ("read-tree", commit),
            ("checkout-index", "--all", "--ignore-skip-worktree-bits", f"--prefix={tree}/"),
        ):
            _git(root, *step, failure=f"Cannot copy the files of {revision}.", **private)
        earlier = []
        with suppress(DlDepthError):
            earlier = [entry for entry, _ in read_config(old_folder / config.name)]
        jobs = [_as_it_was(entry, earlier, len(entries), root, tree) for entry in entries]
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
        else result._replace(name=revision)
        for entry, result in zip(entries, results, strict=True)
    ]


def _as_it_was(entry: Entry, earlier: list[Entry], count: int, root: Path, tree: Path) -> Entry:
    """The revision's own entry, whose arguments may differ; without one, today's."""

    def likeness(other: Entry) -> tuple[bool, ...]:
        same = [
            getattr(entry, key) is not None and getattr(entry, key) == getattr(other, key)
            for key in ("name", "baseline", "model")
        ]
        return (*same, same[-1] and entry.input == other.input, same[-1] and entry.args == other.args)

    found = max(earlier, key=likeness, default=entry)
    found = found if any(likeness(found)) or len(earlier) == count == 1 else entry
    moved = {
        key: text.replace(f"{root}/", f"{tree}/") for key in ("model", "inputs_from") if (text := getattr(found, key))
    }
    return found.model_copy(update={**moved, "limits": entry.limits})
