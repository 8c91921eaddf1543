"""How a user names weights: `FILE`, or `FILE#KEY` for one of several state dicts in it. This file needs no torch."""

import os
import re
from pathlib import Path

_AVERAGING_WORDS = frozenset(("ema", "emas", "swa", "avg", "average", "averaged", "shadow", "polyak"))
_WORD = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def split_choice(reference: str | Path) -> tuple[str, str | None]:
    """Returns the file that a reference names, and the key after its `#`. A file may have that sign in its name.

    >>> split_choice("run.pth#params_ema")
    ('run.pth', 'params_ema')
    """
    text = str(reference)
    file, sign, choice = text.rpartition("#")
    if not sign or not file or os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111
        return text, None
    return file, choice or None


def is_averaged(key: str) -> bool:
    """Returns whether a key's name says that its weights are a moving average.

    >>> is_averaged("params_ema"), is_averaged("modelEMA"), is_averaged("schema")
    (True, True, False)
    """
    return any(word.lower() in _AVERAGING_WORDS for word in _WORD.findall(key))
