"""The installed libraries that a run imported, which are loaded ahead of the next one."""

import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from unittest import mock

from dl_depth.support.ownership import is_users_file
from dl_depth.support.reads import is_called_by_user
from dl_depth.support.records import grouped


class Libraries:
    """Notes the imports of one run, and repeats them in the process from which later runs start."""

    def __init__(self) -> None:
        self.variables: set[tuple[bytes, bytes]] = set()  # that the user's code set, and a library may have read
        self._modules: list[str] = []
        self._environments: dict[str, dict[str, str]] = {}  # in which each package was imported

    def listen(self) -> None:
        """Notes each import, and each variable that the user's code sets, for the rest of this process."""
        sys.addaudithook(self._note_variable)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """Notes an import, and leaves it to Python's own finders."""
        self._modules.append(name)
        package = name.partition(".")[0]
        if package not in self._environments:
            self._environments[package] = dict(os.environ)

    def _note_variable(self, event: str, arguments: Any) -> None:
        if event == "os.putenv" and is_called_by_user(sys._getframe(1)):
            self.variables.add(arguments)

    def keep_only_installed(self) -> None:
        """Forgets the imports that failed, and the user's modules, which every run must import afresh."""
        places = {name: getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in self._modules}
        self._modules = [name for name, place in places.items() if place and not is_users_file(place)]

    def add(self, later: "Libraries") -> None:
        """Adds the modules that a later run imported. Each package keeps the environment of its first import."""
        self._modules = list(dict.fromkeys(self._modules + later._modules))
        self._environments = later._environments | self._environments

    def load(self) -> None:
        """Imports torch and the libraries, without starting OpenMP or CUDA, after which no fork would work."""
        import torch

        import dl_depth.engine.loaders.loading  # noqa: F401 (which every run needs)
        from dl_depth.engine.capture.isolation import sandbox

        waiting = [name for name in self._modules if name not in sys.modules]
        for package, names in grouped(waiting, lambda name: name.partition(".")[0]).items():
            with mock.patch.dict(os.environ, self._environments[package], PYTORCH_NVML_BASED_CUDA_CHECK="1"), sandbox():
                torch.set_num_threads(1)
                for name in names:
                    with suppress(Exception):  # then each run imports it
                        importlib.import_module(name)
