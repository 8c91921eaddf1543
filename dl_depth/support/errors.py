"""The error that users are meant to read, and help with wording it."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class DlDepthError(Exception):
    """Something could not be evaluated. The message names the cause and the remedy; the command exits 2."""


def did_you_mean(word: str, known: Iterable[str], most: int = 12) -> str:
    """Returns a sentence that suggests the names close to `word`, with a leading space, or "" if none is close.

    >>> did_you_mean("mcas", ["macs", "params"])
    ' Did you mean macs?'
    """
    by_folded = {name.casefold(): name for name in known}
    folded = word.casefold()
    close = difflib.get_close_matches(folded, by_folded, n=most, cutoff=0.7)
    if len(folded) > 2:
        close += [name for name in by_folded if folded in name and name not in close]
    if not close:
        return ""
    return f" Did you mean {listed([by_folded[name] for name in close[:most]], 'or')}?"


def listed(items: Iterable[str], joiner: str = "and", most: int = 12) -> str:
    """Returns the items as a phrase. Any beyond the first `most` are only counted.

    >>> listed(["a", "b", "c"])
    'a, b and c'
    """
    words = list(items)
    if len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} {joiner} {words[-1]}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or raises an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise DlDepthError(
            f"This needs {package}, which cannot be imported ({error}). "
            f"Install it with: pip install {package} (the '{extra}' extra of dldepth)."
        ) from error
