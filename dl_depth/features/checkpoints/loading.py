"""Whether a checkpoint would load into a model, and the arguments with which it would."""

import inspect
import itertools
from collections.abc import Iterator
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
    keys: Keys
    saved: Saved
    settings: dict[str, Any]  # the numbers and switches that the model may have been built from


def try_checkpoint(request: ModelRequest, file: str | Path) -> Checkpoint:
    """Returns how a checkpoint differs from the model, and the arguments that mend that."""
    saved = read_checkpoint(Path(file).expanduser(), shapes_only=True)
    first = best = _try(request, saved)
    args: dict[str, Any] = {}
    loading_more = set()  # the arguments with which more of the file is used
    tried: list[dict[str, Any]] = []
    while _misfit(best.keys):
        for name, value in _guesses(best):
            guess = args | {name: value}
            if guess not in tried and len(tried) < _MOST_TRIALS:
                tried.append(guess)
                with suppress(DlDepthError):
                    trial = _try(replace(request, args=dict(request.args or {}) | guess), saved)
                    if _misfit(trial.keys) < _misfit(best.keys):
                        if _misfit(trial.keys._replace(missing=[])) < _misfit(best.keys._replace(missing=[])):
                            loading_more.add(name)
                        best, args = trial, guess
                        break
        else:
            break
    is_mended = not _misfit(best.keys)
    # Short of a whole fix, an argument that only takes weights out of the model may drop ones that were renamed.
    shown = {name: repr(value) for name, value in args.items() if is_mended or name in loading_more}
    renamed = best.keys.renamed if shown else None
    return Checkpoint(str(file), first.keys, saved.loading, first.saved.prefix, shown, is_mended, renamed)


def _misfit(keys: Keys) -> int:
    """Scores what no renaming mends. A key counts for each axis that is wrong, since each may have its own argument."""
    axes = sum(a != b for key in keys.resized for a, b in itertools.zip_longest(key.saved, key.wanted))
    return axes + 2 * (len(keys.missing) + len(keys.unexpected))


def _try(request: ModelRequest, saved: Saved) -> _Trial:
    with open_model(request) as model:
        with suppress(NeedsRealRun):
            return model.with_build(lambda build: _load(model, build, saved))
        return model.with_build(lambda build: _load(model, build, saved), real=True)


def _load(model: OpenModel, build: Build, saved: Saved) -> _Trial:
    """torch's own `load_state_dict` says which keys it wants, since a module may still take the names it once had."""
    module, own = build.module, state_of(*build)
    saved = saved.keyed_like(own)
    wanted = {key: _shape(item, saved.state.get(key)) for key, item in own.items()}
    given = {key: _shape(item) for key, item in saved.state.items()}
    # A lazy tensor takes any shape, and loading would give it one.
    stand_ins = {key: own.get(key, it) for key, it in saved.state.items() if not is_lazy(own.get(key, it))}
    with module_restored(module), Interceptor(build.runner).intercepting(), model.blamed(f"Loading into {model.name}"):
        result = module.load_state_dict(stand_ins, strict=False, assign=True)
    supplied = {id(own[key]) for key in given.keys() & own.keys()}  # safetensors holds tied weights once
    missing = {key for key in result.missing_keys if id(own.get(key)) not in supplied}
    # torch lets a norm's counter be missing. If the file has counters, it is missing with its module.
    lacking, names = set(map(owner, missing)), {key.rpartition(".")[2] for key in given}
    missing |= {
        key for key in wanted.keys() - given.keys() if owner(key) in lacking and key.rpartition(".")[2] in names
    }
    given = {key: shape for key, shape in given.items() if key in wanted or key in result.unexpected_keys}
    keys = compare_keys(given, {key: shape for key, shape in wanted.items() if key in given or key in missing})
    return _Trial(keys, saved, _settings(model, module))


def _shape(item: Any, if_lazy: Any = None) -> list[int]:
    return list(getattr(if_lazy if is_lazy(item) else item, "shape", ()))


def _settings(model: OpenModel, module: torch.nn.Module) -> dict[str, Any]:
    found = dict(getattr(getattr(module, "config", None), "__dict__", {}))
    with suppress(TypeError, ValueError):
        found |= {name: it.default for name, it in inspect.signature(model.loaded.factory()).parameters.items()}
    return {name: value for name, value in (found | model.args).items() if isinstance(value, int)}


def _guesses(trial: _Trial) -> Iterator[tuple[str, int]]:
    """An argument that equals a wrong size, then one that differs from it by a factor or a count, then a switch."""
    keys, numbers = trial.keys, {name: value for name, value in trial.settings.items() if type(value) is int}
    sizes = dict.fromkeys((a, b) for it in keys.resized for a, b in zip(it.saved, it.wanted, strict=False) if a != b)
    has, lacks = ({_numbered(key) for key in own} - {""} for own in (keys.unexpected, keys.missing))
    yield from ((name, saved) for saved, wanted in sizes for name, value in numbers.items() if value == wanted)
    yield from ((name, saved) for name in _COMMON_ARGUMENTS if name not in numbers for saved, _ in list(sizes)[:2])
    for saved, wanted in sizes:
        yield from ((name, value * saved // wanted) for name, value in numbers.items() if value and wanted % value == 0)
    if more := len(has) - len(lacks):
        yield from ((name, numbers[name] + more) for name in sorted(numbers, key=lambda it: abs(numbers[it] - 8)))
    if keys.missing or keys.unexpected:
        yield from ((name, not value) for name, value in trial.settings.items() if isinstance(value, bool))


def _numbered(key: str) -> str:
    """
    >>> _numbered("layers.3.mlp.0.weight")
    'layers.3'
    """
    parts = key.split(".")
    return next((".".join(parts[: at + 1]) for at, part in enumerate(parts) if part.isdigit()), "")
