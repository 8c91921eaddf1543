"""Whether a checkpoint would load into a model, and the arguments with which it would."""

import inspect
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from dl_depth.engine.capture.constants import state_of
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.open_model import Build, OpenModel
from dl_depth.engine.capture.request import ModelRequest
from dl_depth.engine.capture.skipping.runners import NeedsRealRun
from dl_depth.engine.capture.snapshots import module_restored
from dl_depth.engine.loaders.loading import open_model
from dl_depth.features.checkpoints.keys import Keys, compare_keys, owner
from dl_depth.features.checkpoints.reading import Saved, read_checkpoint
from dl_depth.features.checkpoints.result import Checkpoint
from dl_depth.support.errors import DlDepthError

_MOST_TRIALS = 24
_COMMON_ARGUMENTS = ("num_classes", "in_chans", "in_channels")  # libraries take these through **kwargs


class _Trial(NamedTuple):
    """What came of loading the file into one build of the model."""

    keys: Keys
    saved: Saved
    settings: dict[str, Any]  # the numbers and switches that the model may have been built from
    saved_once: list[str]  # keys that the file lacks, since they are tied to one that it has


def try_checkpoint(request: ModelRequest, file: str | Path) -> Checkpoint:
    """Returns how a checkpoint differs from the model, and the arguments that mend that."""
    saved = read_checkpoint(Path(file).expanduser(), shapes_only=True)
    first = _try_loading(request, saved)
    args, best = _search_arguments(request, saved, first)
    return Checkpoint(
        file=str(file),
        keys=first.keys,
        loading=saved.loading,
        prefix=first.saved.prefix,
        args={name: repr(value) for name, value in args.items()},
        mended=not _misfit(best.keys),
        renamed=best.keys.renamed if args else None,
        saved_once=first.saved_once,
    )


def _search_arguments(request: ModelRequest, saved: Saved, best: _Trial) -> tuple[dict[str, Any], _Trial]:
    """Returns the arguments with which the model fits the file better, found greedily, and the last trial."""
    args: dict[str, Any] = {}
    loading_more = set()  # the arguments with which more of the file is used
    tried: list[dict[str, Any]] = []
    while _misfit(best.keys):
        for name, value in _guesses(best):
            guess = args | {name: value}
            if guess in tried or len(tried) >= _MOST_TRIALS:
                continue
            tried.append(guess)
            try:
                trial = _try_loading(replace(request, args=dict(request.args or {}) | guess), saved)
            except DlDepthError:
                continue
            if _misfit(trial.keys) < _misfit(best.keys):
                if _misfit(trial.keys._replace(missing=[])) < _misfit(best.keys._replace(missing=[])):
                    loading_more.add(name)
                best, args = trial, guess
                break
        else:
            if best.keys.resized or best.keys.ambiguous:  # layers may have moved, and sizes match only by chance
                return {}, best
            # Short of a whole fix, an argument that only takes weights out of the model may drop renamed ones.
            return {name: value for name, value in args.items() if name in loading_more}, best
    return args, best


def _misfit(keys: Keys) -> int:
    """Scores what no renaming mends. A key counts for each axis that is wrong, since each may have its own argument."""
    axes = sum(a != b for key in keys.resized for a, b in itertools.zip_longest(key.saved, key.wanted))
    return axes + 2 * (len(keys.missing) + len(keys.unexpected))


def _try_loading(request: ModelRequest, saved: Saved) -> _Trial:
    """Builds the model, without its weights if possible, and loads the file into it."""
    with open_model(request) as model:
        with suppress(NeedsRealRun):
            return model.with_build(lambda build: _load(model, build, saved))
        return model.with_build(lambda build: _load(model, build, saved), real=True)


def _load(model: OpenModel, build: Build, saved: Saved) -> _Trial:
    """Compares the keys through torch's own `load_state_dict`, since a module may still take names that it once had."""
    module, state = build.module, state_of(*build)
    saved = saved.keyed_like(state)
    wanted = {key: _shape(item, saved.state.get(key)) for key, item in state.items()}
    given = {key: _shape(item) for key, item in saved.state.items()}
    # A lazy tensor takes any shape, and loading would give it one.
    stand_ins = {key: state.get(key, item) for key, item in saved.state.items() if not is_lazy(state.get(key, item))}
    with (
        module_restored(module),
        Interceptor(build.runner).intercepting(),
        model.wrap_user_errors(f"Loading into {model.name}"),
    ):
        result = module.load_state_dict(stand_ins, strict=False, assign=True)
    supplied = {id(state[key]) for key in given.keys() & state.keys()}  # safetensors holds tied weights once
    missing = {key for key in result.missing_keys if id(state.get(key)) not in supplied}
    saved_once = [key for key in result.missing_keys if key not in missing and key not in given]
    missing |= _missing_counters(wanted.keys() - given.keys(), missing, given)
    given = {key: shape for key, shape in given.items() if key in wanted or key in result.unexpected_keys}
    keys = compare_keys(given, {key: shape for key, shape in wanted.items() if key in given or key in missing})
    return _Trial(keys, saved, _settings(model, module), saved_once)


def _missing_counters(absent: set[str], missing: set[str], given: Iterable[str]) -> set[str]:
    """Returns the absent keys that torch overlooks, such as a norm's counter, if their module is missing too.

    They count only if the file has keys of that name elsewhere.
    """
    lacking_modules = set(map(owner, missing))
    saved_names = {key.rpartition(".")[2] for key in given}
    return {key for key in absent if owner(key) in lacking_modules and key.rpartition(".")[2] in saved_names}


def _shape(item: Any, if_lazy: Any = None) -> list[int]:
    """Returns the shape of an entry of a state dict, or for a lazy tensor that of `if_lazy`."""
    return list(getattr(if_lazy if is_lazy(item) else item, "shape", ()))


def _settings(model: OpenModel, module: torch.nn.Module) -> dict[str, Any]:
    """Returns the whole numbers and switches in the model's config, its constructor's defaults and its arguments."""
    found = dict(getattr(getattr(module, "config", None), "__dict__", {}))
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(model.loaded.factory()).parameters
        found |= {name: parameter.default for name, parameter in parameters.items()}
    return {name: value for name, value in (found | model.args).items() if isinstance(value, int)}


def _guesses(trial: _Trial) -> Iterator[tuple[str, int]]:
    """Yields arguments to try, with their values, the likeliest first."""
    keys = trial.keys
    numbers = {name: value for name, value in trial.settings.items() if type(value) is int}
    size_pairs = (pair for entry in keys.resized for pair in zip(entry.saved, entry.wanted, strict=False))
    wrong_sizes = list(dict.fromkeys((saved, wanted) for saved, wanted in size_pairs if saved != wanted))
    # An argument that equals a wrong size.
    for saved, wanted in wrong_sizes:
        yield from ((name, saved) for name, value in numbers.items() if value == wanted)
    for name in _COMMON_ARGUMENTS:
        if name not in numbers:
            yield from ((name, saved) for saved, _ in wrong_sizes[:2])
    # One that is a factor of it.
    for saved, wanted in wrong_sizes:
        yield from ((name, value * saved // wanted) for name, value in numbers.items() if value and wanted % value == 0)
    # One that counts blocks, of which there are usually about 8.
    extra_blocks = len(set(map(_numbered, keys.unexpected)) - {""}) - len(set(map(_numbered, keys.missing)) - {""})
    if extra_blocks:
        for name in sorted(numbers, key=lambda name: abs(numbers[name] - 8)):
            yield name, numbers[name] + extra_blocks
    # A switch.
    if keys.missing or keys.unexpected:
        yield from ((name, not value) for name, value in trial.settings.items() if isinstance(value, bool))


def _numbered(key: str) -> str:
    """Returns the key up to its first number, which names a block, or nothing if it has none.

    >>> _numbered("layers.3.mlp.0.weight")
    'layers.3'
    """
    parts = key.split(".")
    return next((".".join(parts[: at + 1]) for at, part in enumerate(parts) if part.isdigit()), "")
