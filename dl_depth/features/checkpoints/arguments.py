"""Guesses the arguments with which a model was built when its weights were saved."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from dl_depth.engine.capture.open_model import OpenModel
from dl_depth.engine.graph.module_paths import ancestors
from dl_depth.features.checkpoints.keys import Keys

# Libraries take these through **kwargs, so no signature shows them.
_COMMON_ARGUMENTS = ("num_classes", "in_chans", "in_channels")
_COMMON_ATTRIBUTES = ("img_size", "image_size", "patch_size", "window_size")
_SHAPES_NOTHING = re.compile("^_|^return_|^output_(attentions|hidden_states)|^use_cache$|_token_id$|dropout")
_FETCHES = re.compile("pre_?train|download|imagenet|(^|_)load")  # such a switch would fetch or read files
_MOST_EXTRA = 5  # rows that a table may have beyond its grid, for class tokens and the like


def find_settings(model: OpenModel, module: nn.Module) -> dict[str, Any]:
    """Returns the numbers, switches and lists of sizes that the model may have been built from.

    They come from its config, its constructor's defaults and its arguments.
    """
    found = dict(getattr(getattr(module, "config", None), "__dict__", {}))
    takes_any_name = not found
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(model.loaded.factory()).parameters
        found |= {name: parameter.default for name, parameter in parameters.items()}
        takes_any_name = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if takes_any_name:
        found = _common_attributes(module) | found
    found |= model.args
    return {name: value for name, value in found.items() if _is_setting(value) and not _SHAPES_NOTHING.search(name)}


def _common_attributes(module: nn.Module) -> dict[str, Any]:
    """Returns the sizes of images, patches and windows that the modules keep, as one number where they are square."""
    found: dict[str, Any] = {}
    for part in module.modules():
        for name in _COMMON_ATTRIBUTES:
            value = vars(part).get(name)
            if isinstance(value, tuple | list) and len(set(value)) == 1:
                value = value[0]
            if value is not None:
                found.setdefault(name, value)
    return found


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return 0 < len(value) <= 8 and all(type(item) is int for item in value)
    return isinstance(value, int) or (type(value) is float and 0.1 < value < 100)


def guess_arguments(settings: dict[str, Any], keys: Keys, *, tries_switches: bool) -> Iterator[tuple[str, Any]]:
    """Yields arguments to try, with their values, the likeliest first. `keys` are those that differ."""
    numbers = {name: value for name, value in settings.items() if type(value) is int}
    size_pairs = (pair for entry in keys.resized for pair in zip(entry.saved, entry.wanted, strict=False))
    wrong_sizes = list(dict.fromkeys((saved, wanted) for saved, wanted in size_pairs if saved != wanted and wanted))
    # An argument that equals a wrong size, or lists some.
    for saved, wanted in wrong_sizes:
        yield from ((name, saved) for name, value in numbers.items() if value == wanted)
    saved_sizes = {wanted: saved for saved, wanted in reversed(wrong_sizes)}
    for name, value in settings.items():
        if isinstance(value, tuple | list) and saved_sizes.keys() & set(value):
            yield name, type(value)(saved_sizes.get(size, size) for size in value)
    for name in _COMMON_ARGUMENTS:
        if name not in numbers:
            yield from ((name, saved) for saved, _ in wrong_sizes[:2])
    # One that it follows from.
    for saved, wanted in wrong_sizes:
        yield from _behind_a_grid(settings, saved, wanted)
    for saved, wanted in wrong_sizes:
        yield from _factors(settings, saved, wanted)
    # One that counts blocks, of which there are usually about 8.
    extra_blocks = _count_blocks(keys.unexpected, keys) - _count_blocks(keys.missing, keys)
    if extra_blocks:
        for name in sorted(numbers, key=lambda name: abs(numbers[name] - 8)):
            yield name, numbers[name] + extra_blocks
    # A switch, with those that speak of tying first.
    if tries_switches:
        switches = [name for name, value in settings.items() if isinstance(value, bool) and not _FETCHES.search(name)]
        for name in sorted(switches, key=lambda name: "tie" not in name and "share" not in name):
            yield name, not settings[name]


def _factors(settings: dict[str, Any], saved: int, wanted: int) -> Iterator[tuple[str, Any]]:
    """Yields the arguments that a wrong size may be a multiple of, scaled to give the saved size."""
    for name, value in settings.items():
        if type(value) is int and value and wanted % value == 0:
            yield name, value * saved // wanted
    for name, value in settings.items():
        if type(value) is float and (wanted / value).is_integer():
            yield name, value * saved / wanted


def _behind_a_grid(settings: dict[str, Any], saved: int, wanted: int) -> Iterator[tuple[str, Any]]:
    """Yields the arguments that would give the saved size, if a size is a grid's cells and a few more.

    That is so for tables of positions and of relative distances, and for a vocabulary with special tokens.

    >>> next(_behind_a_grid({"window": 12}, saved=13 * 13, wanted=23 * 23))
    ('window', 7)
    >>> next(_behind_a_grid({"image": 224, "patch": 16}, saved=577, wanted=197))
    ('image', 384)
    """
    divisors = [2, *(value for value in settings.values() if type(value) is int and value > 2)]
    for axes in (2, 3, 1):
        for extra in range(_MOST_EXTRA + 1):
            old_side, side = _root(saved - extra, axes), _root(wanted - extra, axes)
            if old_side is None or side is None:
                continue
            for name, value in settings.items():
                if isinstance(value, tuple | list) and len(set(value)) == 1:
                    for found in _values_for_side(value[0], divisors, old_side, side):
                        yield name, type(value)([found] * len(value))
                elif type(value) is int:
                    yield from ((name, found) for found in _values_for_side(value, divisors, old_side, side))


def _values_for_side(value: int, divisors: list[int], old_side: int, side: int) -> Iterator[int]:
    """Yields what an argument would be for a grid's old side, by each usual formula that gives its present side."""
    if value == side:
        yield old_side
    if 2 * value - 1 == side and old_side % 2:  # the distances within a window
        yield (old_side + 1) // 2
    if 2 * value + 1 == side and old_side % 2:  # those up to a radius
        yield old_side // 2
    for divisor in divisors:
        if value == side * divisor:  # an image, in patches
            yield old_side * divisor
    if value * side in divisors and value * side % old_side == 0:  # the patch
        yield value * side // old_side


def _root(size: int, axes: int) -> int | None:
    """Returns the side of a grid with this many cells and axes, or None if there is none."""
    if size < 1:
        return None
    side = round(size ** (1 / axes))
    return side if side**axes == size else None


def _count_blocks(names: list[str], keys: Keys) -> int:
    """Returns how many numbered blocks these keys belong to, of the modules that one side lacks as a whole."""
    whole_modules = set(keys.modules)
    return len({_numbered(name) for name in names if whole_modules.intersection(ancestors(name))} - {""})


def _numbered(key: str) -> str:
    """Returns the key up to its first number, which names a block, or nothing if it has none.

    >>> _numbered("layers.3.mlp.0.weight")
    'layers.3'
    """
    parts = key.split(".")
    return next((".".join(parts[: at + 1]) for at, part in enumerate(parts) if part.isdigit()), "")
