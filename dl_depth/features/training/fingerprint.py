"""What a model's training depends on beyond its layers: its modules' settings, and the user's own code."""

import ast
import hashlib
import inspect
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

_PLAIN_TYPES = (bool, int, float, str)


def fingerprint(model: nn.Module, factory: Any) -> dict[str, str]:
    """Returns each module's class and settings, and digests of the user's code, under names that a message can use."""
    settings = {}
    for path, module in model.named_modules():
        settings[f"the class of {path or 'the model'}"] = type(module).__name__
        for name, value in vars(module).items():
            if isinstance(value, _PLAIN_TYPES) and name != "training" and not name.startswith("_"):
                settings[f"{path}.{name}".lstrip(".")] = repr(value)
    classes = {base for module in model.modules() for base in type(module).__mro__}
    functions = [value for module in model.modules() for value in vars(module).values() if inspect.isfunction(value)]
    code = _digests_of_users_code([factory, *classes, *functions])
    return dict(sorted((settings | code).items()))


def first_difference(before: dict[str, str], now: dict[str, str]) -> str | None:
    """Returns the name of the first entry in which two fingerprints differ, if any.

    A setting that only one has is no difference, since it came with another release of a library. A module that only
    one has is.
    """
    for key in before | now:
        is_in_both = key in before and key in now
        if (is_in_both or key.startswith("the class")) and before.get(key) != now.get(key):
            return key
    return None


def _digests_of_users_code(pending: list[Any]) -> dict[str, str]:
    """Returns digests of these classes and functions, and of the functions and constants that they name, in turn."""
    digests: dict[str, set[str]] = defaultdict(set)
    seen = set()
    while pending:
        item = inspect.unwrap(pending.pop())
        is_code = inspect.isclass(item) or inspect.isfunction(item)
        if not is_code or item in seen or not _is_users(item):
            continue
        seen.add(item)
        with suppress(OSError, TypeError, SyntaxError):
            tree = ast.parse(textwrap.dedent(inspect.getsource(item)))
            digests[f"the code of {item.__name__}"].add(_digest(ast.unparse(tree)))  # without comments and layout
            for name, value in _globals_read_by(tree, inspect.getmodule(item)):
                if not name.startswith("__") and (text := _stable_repr(value)) is not None:
                    digests[f"the constant {name}"].add(_digest(text))
                pending += value.values() if isinstance(value, dict) else [value]
    return {key: " ".join(sorted(namesakes)) for key, namesakes in digests.items()}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_users(item: Any) -> bool:
    """Returns whether a module, class or function is the user's, and no library's."""
    with suppress(OSError, TypeError):
        file = Path(inspect.getfile(item))
        package = str(item.__name__ if inspect.ismodule(item) else item.__module__).partition(".")[0]
        return "site-packages" not in file.parts and package not in ("dl_depth", "torch", *sys.stdlib_module_names)
    return False


def _globals_read_by(tree: ast.AST, module: Any) -> Iterator[tuple[str, Any]]:
    """Yields the name and value of each global that this code reads, and of each attribute that it reads of one."""
    for node in ast.walk(tree):
        if (value := _global_value(node, module)) is not None:
            yield ast.unparse(node), value


def _global_value(node: ast.AST, module: Any) -> Any:
    """Returns what a name or a dotted name means in this module. It is None for what lies inside a library."""
    if isinstance(node, ast.Name):
        return getattr(module, node.id, None)
    if not isinstance(node, ast.Attribute):
        return None
    owner = _global_value(node.value, module)
    is_library = inspect.ismodule(owner) and not _is_users(owner)
    if owner is None or is_library:
        return None
    return inspect.getattr_static(owner, node.attr, None)


def _stable_repr(value: Any) -> str | None:
    """Returns a text for the value that is the same in every process, or None if there is no such text."""
    if value is None or isinstance(value, _PLAIN_TYPES):
        return repr(value)
    if inspect.isroutine(value) or inspect.isclass(value):
        return str(getattr(value, "__name__", ""))
    if isinstance(value, dict):
        return repr([_stable_repr(item) for item in value.items()])
    if isinstance(value, list | tuple):
        return repr([_stable_repr(item) for item in value])
    return None
