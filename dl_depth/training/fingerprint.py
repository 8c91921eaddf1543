"""What a model's training depends on beyond its layers: its modules' settings, and the user's own code."""

import ast
import hashlib
import inspect
import textwrap
from contextlib import suppress
from pathlib import Path

from torch import nn

_PLAIN = (bool, int, float, str)


def fingerprint(model: nn.Module) -> dict[str, str]:
    found = {}
    for path, module in model.named_modules():
        found[f"the class of {path or 'the model'}"] = type(module).__name__
        for name, value in vars(module).items():
            if isinstance(value, _PLAIN) and name != "training" and not name.startswith("_"):
                found[f"{path}.{name}".lstrip(".")] = repr(value)
    for kind in {kind for module in model.modules() for kind in type(module).__mro__}:
        with suppress(OSError, TypeError, SyntaxError):
            if "site-packages" not in Path(inspect.getfile(kind)).parts and not kind.__module__.startswith(
                ("dl_depth", "torch")
            ):
                code = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(kind))))  # without comments and layout
                found[f"the code of {kind.__name__}"] = hashlib.sha256(code.encode()).hexdigest()[:16]
    return dict(sorted(found.items()))


def first_difference(before: dict[str, str], now: dict[str, str]) -> str | None:
    """A setting that only one has came with another release of a library, but a module that only one has did not."""
    keys = (key for key in before | now if (key in before and key in now) or key.startswith("the class"))
    return next((key for key in keys if before.get(key) != now.get(key)), None)
