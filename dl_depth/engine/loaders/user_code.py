"""Imports the user's files as their own scripts would, and keeps one project's modules from meeting another's."""

import ast
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from dl_depth.engine.capture import snapshots
from dl_depth.engine.capture.sources import SourceFinder
from dl_depth.engine.loaders.script_guard import RunsAsScript, stopping_scripts
from dl_depth.support.errors import DlDepthError, did_you_mean

_PROJECT_MARKERS = (".git", "pyproject.toml", "setup.py", "dldepth.yaml")

# Each use imports afresh, so that no model sees what another did to a module's globals. But a second import can fail,
# where operators or registries refuse a second definition. Then the modules kept here serve, if they are unchanged.
_set_aside: dict[tuple[Path, ...], tuple[dict[str, ModuleType], dict[Path, int]]] = {}


class Imports(ExitStack):
    """The user's modules that one command has imported."""

    def __init__(self) -> None:
        super().__init__()
        self._modules: dict[str, ModuleType] = {}

    def module(self, target: str) -> ModuleType:
        """The one in a .py file or at a dotted path. Its project stays importable until this stack is closed."""
        if target not in self._modules:
            file = Path(target).expanduser() if target.lower().endswith(".py") else None
            if file and not file.is_file():
                hint = did_you_mean(target, map(str, file.parent.glob("*.py")), 3)
                raise DlDepthError(f"There is no file {target}.{hint or ' Check the path.'}")
            try:
                self._modules[target] = self._imported(target, file and file.resolve(), {})
            except DlDepthError:
                raise
            except (Exception, SystemExit) as error:
                raise DlDepthError(_import_failure(target, file, error)) from error
        return self._modules[target]

    def _imported(self, target: str, file: Path | None, reused: dict[str, ModuleType]) -> ModuleType:
        folders = _folders_of(file) if file else (Path.cwd(),)
        kept, stamps = _set_aside.get(folders, ({}, {}))
        try:
            with ExitStack() as attempt, stopping_scripts(target):
                attempt.enter_context(_isolated(folders, reused))
                module = _import_file(file, folders[0]) if file else importlib.import_module(target)
                self.push(attempt.pop_all())
        except Exception:
            if reused or not kept or _stamps(kept) != stamps:
                raise
            return self._imported(target, file, kept)
        return module

    def restore_later(self, factory: Any) -> None:
        """For code that was imported before, or is installed, and so is never imported afresh."""
        if module := inspect.getmodule(factory):
            self.enter_context(snapshots.definitions_restored(module))

    def renew(self) -> None:
        self.close()
        targets, self._modules = list(self._modules), {}
        for target in targets:
            self.module(target)


def _folders_of(file: Path) -> tuple[Path, ...]:
    """First the one above its outermost package, which its relative imports may imply without an __init__.py."""
    root, levels = file.parent, 0
    with suppress(SyntaxError, ValueError, OSError):  # importing it will say what is wrong
        levels = _levels_imported(file.read_bytes())
    while (levels > 0 or (root / "__init__.py").exists()) and root != root.parent:
        root, levels = root.parent, levels - 1
    project = next((it for it in root.parents if any((it / mark).exists() for mark in _PROJECT_MARKERS)), root)
    return tuple(dict.fromkeys((root, file.parent, Path.cwd(), project)))


@functools.lru_cache(4)  # each candidate of a search space imports the same file
def _levels_imported(source: bytes) -> int:
    return max((node.level for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)), default=0)


def _import_file(file: Path, root: Path) -> ModuleType:
    """Imports under the file's own dotted name, unless that is taken or is no name."""
    parts = [part.replace(".", "_") for part in file.relative_to(root).with_suffix("").parts]
    first = root / file.relative_to(root).parts[0]
    known = sys.modules.get(parts[0])
    if known is not None and not any(place.is_relative_to(first) for place in _places(known)):
        parts[0] = f"_user_{parts[0]}"
    module = None
    for count, name in enumerate(parts, 1):
        path = root.joinpath(*file.relative_to(root).parts[:count])
        if name == "__init__":
            break
        parent, module = module, sys.modules.get(".".join(parts[:count])) or _execute(".".join(parts[:count]), path)
        if parent is not None and not hasattr(parent, name):
            setattr(parent, name, module)
    assert module is not None
    return module


def _execute(name: str, path: Path) -> ModuleType:
    code = path / "__init__.py" if path.is_dir() else path
    loader = importlib.machinery.SourceFileLoader(name, str(code)) if code.exists() else None
    spec = importlib.machinery.ModuleSpec(name, loader, origin=str(code) if loader else None)
    spec.has_location = loader is not None
    spec.submodule_search_locations = [str(path)] if path.is_dir() else None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        if loader:
            loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _places(module: ModuleType) -> list[Path]:
    spec = vars(module).get("__spec__") if isinstance(module, ModuleType) else None
    if spec is None:
        return []
    return [Path(place) for place in ([spec.origin] if spec.has_location else spec.submodule_search_locations or [])]


def _stamps(modules: dict[str, ModuleType]) -> dict[Path, int]:
    files = [Path(file) for module in modules.values() if (file := vars(module).get("__file__"))]
    return {file: file.stat().st_mtime_ns for file in files if file.exists()}


@contextmanager
def _isolated(folders: tuple[Path, ...], reused: dict[str, ModuleType]) -> Iterator[None]:
    def is_the_users(module: ModuleType) -> bool:
        return any(
            place.is_relative_to(folder) and "site-packages" not in place.parts and place.suffix != ".so"
            for place in _places(module)
            for folder in folders
        ) and not any(place.is_relative_to(sys.base_prefix + "/lib") for place in _places(module))

    before, path, writes = set(sys.modules), sys.path.copy(), sys.dont_write_bytecode
    sys.modules.update({name: module for name, module in reused.items() if name not in before})
    sys.path[:0] = map(str, folders)
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        added = [name for name in set(sys.modules) - before if name.partition(".")[0] not in before]
        tops = {name for name in added if "." not in name and is_the_users(sys.modules[name])}
        own = {name: sys.modules.pop(name) for name in added if name.partition(".")[0] in tops}
        kept, stamps = _set_aside.get(folders, ({}, {}))
        _set_aside[folders] = (kept | own, stamps | _stamps(own))
        sys.path[:], sys.dont_write_bytecode = path, writes


def _import_failure(target: str, file: Path | None, error: BaseException) -> str:
    line = SourceFinder(file).of_error(error)
    place = f" at {line}" if line else ""
    if isinstance(error, SystemExit):
        what = str(error) if isinstance(error, RunsAsScript) else "exits"
        return f'{target} {what} when it is imported{place}. Move that code under `if __name__ == "__main__":`.'
    if isinstance(error, SyntaxError):
        return f"Cannot import {target}: {error.msg} at {Path(error.filename or target).name}:{error.lineno}."
    if isinstance(error, ModuleNotFoundError):
        return (
            f"Cannot import {target}{place}: there is no module {error.name!r}. "
            "If it is yours, run dldepth from the folder that holds it. If not, install it beside dldepth."
        )
    return f"Importing {target} failed{place}: {type(error).__name__}: {error}"
