"""Finds the line by which a module of the user's makes a GPU the default device when it is imported.

Such a line is guarded by `is_available()`, and an import is not run again, so only the source shows it.
"""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dl_depth.support.ownership import is_users_file


def find_default_gpu() -> str | None:
    """Returns the first such line among the imported modules, as in "utils.py:8"."""
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or not is_users_file(file):
            continue
        with suppress(OSError, SyntaxError, ValueError):
            source = Path(file).read_bytes()
            calls = _calls_on_import(ast.parse(source)) if b"set_default_" in source else ()
            if call := next(filter(_may_name_a_gpu, calls), None):
                return f"{Path(file).name}:{call.lineno}"
    return None


def _calls_on_import(node: ast.AST) -> Iterator[ast.Call]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call):
            yield child
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield from _calls_on_import(child)


def _may_name_a_gpu(call: ast.Call) -> bool:
    """Whether a call sets the default device or tensor type, to CUDA or to what a variable holds."""
    if not ast.unparse(call.func).endswith(("set_default_device", "set_default_tensor_type")):
        return False
    return "cuda" in ast.unparse(call) or any(isinstance(argument, ast.Name) for argument in call.args)
