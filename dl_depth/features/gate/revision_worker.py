"""The process that profiles another revision's files. Imports and reads of the working tree are turned to them."""

import builtins
import importlib.util
import io
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from dl_depth.features.gate.checking import profile_entry
from dl_depth.features.profile.metrics import Architecture, architecture_of
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.ownership import OUR_FOLDER
from dl_depth.support.records import grouped


def _is_importable(path: Path) -> bool:
    return path.is_dir() or (path.suffix == ".py" and not (path.parent / "__init__.py").exists())


class _Redirect:
    """An installed project is found in site-packages, or through a finder of its own, whatever the path says."""

    def __init__(self, root: Path, tree: Path) -> None:
        self._root, self._tree = root, tree
        self._by_name = grouped(filter(_is_importable, sorted(tree.rglob("*"))), lambda path: path.name)

    def counterpart(self, place: str) -> Path | None:
        """Where the revision would have this file or folder of the working tree."""
        path = Path(place).resolve()
        is_installed = "site-packages" in path.parts or path.is_relative_to(Path(os.__file__).resolve().parent)
        is_tracked_place = path.is_relative_to(self._root) and not path.is_relative_to(self._tree)
        return self._tree / path.relative_to(self._root) if is_tracked_place and not is_installed else None

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] == "dl_depth":
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is None:
            return self._ignored_module(name, path)
        place = next(iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None)
        if not place or not (old := self.counterpart(place) or (path is None and self._source_of(Path(place)))):
            return spec
        found = PathFinder.find_spec(name, [str(old.parent)])
        if found is None and not self.is_ignored(place):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return found or spec

    def _source_of(self, installed: Path) -> Path | None:
        """The revision's version of a package that `pip install .` copied out of the working tree."""

        def files(place: Path) -> set[Path]:
            return {file.relative_to(place) for file in place.rglob("*.py")}

        for old in self._by_name.get(installed.name, ()) if "site-packages" in installed.parts else ():
            now = self._root / old.relative_to(self._tree)
            if installed.is_file():
                is_at_the_top = old.parent.name in (self._tree.name, "src")
                if now.is_file() and (is_at_the_top or now.read_bytes() == installed.read_bytes()):
                    return old
            elif (copied := files(installed)) and 2 * len(copied & files(now)) >= len(copied):
                return old
        return None

    def _ignored_module(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """Generated and compiled modules are in no revision, so the working tree's have to do."""
        inside = (place for place in map(Path, path or ()) if place.is_relative_to(self._tree))
        spec = PathFinder.find_spec(name, [str(self._root / place.relative_to(self._tree)) for place in inside])
        return spec if spec and spec.origin and self.is_ignored(spec.origin) else None

    def is_ignored(self, place: str) -> bool:
        return subprocess.run(["git", "check-ignore", "-q", place], cwd=self._root).returncode == 0


class _Reads:
    """A model may name a file of the working tree by an absolute path, an environment variable or a link."""

    def __init__(self, redirect: _Redirect) -> None:
        self._redirect = redirect
        self._leaked: dict[str, Path] = {}  # each with its counterpart

    def _old(self, file: Any) -> Path | None:
        """None for a file that no revision holds, such as ignored data."""
        place = None if isinstance(file, int) else os.fsdecode(file)
        if not place or Path(place).is_relative_to(OUR_FOLDER):
            return None
        old = self._redirect.counterpart(place)
        return old if old and (old.exists() or not self._redirect.is_ignored(os.path.realpath(place))) else None

    def redirected(self, opener: Callable[..., Any]) -> Callable[..., Any]:
        return lambda file, *args, **kwargs: opener(self._old(file) or file, *args, **kwargs)

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Notes what `open` did not see, such as code that is loaded by its path."""
        if event != "open" or isinstance(arguments[0], int):
            return
        place = os.fsdecode(arguments[0])
        with suppress(ValueError):
            place = importlib.util.source_from_cache(place)
        if (old := self._old(place)) and Path(place).is_file():
            self._leaked[os.path.realpath(place)] = old

    def changed(self) -> list[str]:
        """Since the last call."""
        found = [place for place, old in sorted(self._leaked.items()) if not _same_bytes(place, old)]
        self._leaked.clear()
        return found


def _same_bytes(place: str, old: Path) -> bool:
    with io.FileIO(place) as file:
        return old.is_file() and file.read() == old.read_bytes()


def main(root: str, tree: str, folder: str, exchange: str) -> None:
    redirect = _Redirect(Path(root), Path(tree))
    sys.path[:] = [str(redirect.counterpart(place) or Path(place).resolve()) for place in sys.path]
    sys.meta_path.insert(0, redirect)
    reads = _Reads(redirect)
    builtins.open = io.open = reads.redirected(open)  # type: ignore[assignment]
    Path.open = reads.redirected(Path.open)  # type: ignore[method-assign]  # Python 3.10's keeps its own io.open
    sys.addaudithook(reads.audit)
    results: list[Architecture | str] = []
    for entry in pickle.loads(Path(exchange).read_bytes()):
        try:
            results.append(architecture_of(profile_entry(entry, Path(folder))))
        except DlDepthError as error:
            results.append(str(error))
        if changed := reads.changed():
            results[-1] = (
                f"it loads {listed(changed, most=3)} from the working tree, where that differs. "
                "Name it by a path that is relative to the code."
            )
    Path(exchange).write_bytes(pickle.dumps(results))
