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

_PLAIN = (bool, int, float, str)


def fingerprint(model: nn.Module, factory: Any) -> dict[str, str]:
    found = {}
    for path, module in model.named_modules():
        found[f"the class of {path or 'the model'}"] = type(module).__name__
        for name, value in vars(module).items():
            if isinstance(value, _PLAIN) and name != "training" and not name.startswith("_"):
                found[f"{path}.{name}".lstrip(".")] = repr(value)
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    held = [item for module in model.modules() for item in vars(module).values() if inspect.isfunction(item)]
    return dict(sorted((found | _users_code([factory, *kinds, *held])).items()))


def _is_users(item: Any) -> bool:
    with suppress(OSError, TypeError):
        file = Path(inspect.getfile(item))
        package = str(item.__name__ if inspect.ismodule(item) else item.__module__).partition(".")[0]
        return "site-packages" not in file.parts and package not in ("dl_depth", "torch", *sys.stdlib_module_names)
    return False


def _users_code(pending: list[Any]) -> dict[str, str]:
    """These classes and functions, and the functions and constants that they name, however indirectly."""
    digests: dict[str, set[str]] = defaultdict(set)
    seen = set()
    while pending:
        item = inspect.unwrap(pending.pop())
        if not (inspect.isclass(item) or inspect.isfunction(item)) or item in seen or not _is_users(item):
            continue
        seen.add(item)
        with suppress(OSError, TypeError, SyntaxError):
            tree = ast.parse(textwrap.dedent(inspect.getsource(item)))
            code = ast.unparse(tree)  # without comments and layout
            digests[f"the code of {item.__name__}"].add(hashlib.sha256(code.encode()).hexdigest()[:16])
            for name, value in _named_in(tree, inspect.getmodule(item)):
                if not name.startswith("__") and (text := _constant(value)) is not None:
                    digests[f"the constant {name}"].add(hashlib.sha256(text.encode()).hexdigest()[:16])
                pending += value.values() if isinstance(value, dict) else [value]
    return {key: " ".join(sorted(own)) for key, own in digests.items()}


def _named_in(tree: ast.AST, module: Any) -> Iterator[tuple[str, Any]]:
    """The globals that this code reads, and the attributes that it reads of those that hold settings."""

    def value_of(node: ast.AST) -> Any:
        if isinstance(node, ast.Name):
            return getattr(module, node.id, None)
        owner = value_of(node.value) if isinstance(node, ast.Attribute) else None
        is_library = inspect.ismodule(owner) and not _is_users(owner)
        return None if owner is None or is_library else inspect.getattr_static(owner, node.attr, None)  # type: ignore[attr-defined]

    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute) and (value := value_of(node)) is not None:
            yield ast.unparse(node), value


def _constant(value: Any) -> str | None:
    """Text that is the same in every process, or None if there is no such text."""
    if isinstance(value, (*_PLAIN, type(None))):
        return repr(value)
    if inspect.isroutine(value) or inspect.isclass(value):
        return str(getattr(value, "__name__", ""))
    if isinstance(value, dict | list | tuple):
        return repr([_constant(item) for item in (value.items() if isinstance(value, dict) else value)])
    return None


def first_difference(before: dict[str, str], now: dict[str, str]) -> str | None:
    """A setting that only one has came with another release of a library, but a module that only one has did not."""
    keys = (key for key in before | now if (key in before and key in now) or key.startswith("the class"))
    return next((key for key in keys if before.get(key) != now.get(key)), None)
