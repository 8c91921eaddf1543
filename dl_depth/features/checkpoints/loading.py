"""Whether a checkpoint would load into a model, and the arguments and changes with which it would."""

import copy
import functools
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.open_model import Build, OpenModel
from dl_depth.engine.capture.request import ModelRequest
from dl_depth.engine.capture.skipping.runners import NeedsRealRun
from dl_depth.engine.loaders.loading import open_model
from dl_depth.engine.operators import torch_private
from dl_depth.features.checkpoints.arguments import find_settings, guess_arguments
from dl_depth.features.checkpoints.choosing import CheckpointFile, Saved
from dl_depth.features.checkpoints.judging import Outcome, has_loading_code, load_state, on_trial, shapes_of
from dl_depth.features.checkpoints.keys import Keys, Shapes, owner
from dl_depth.features.checkpoints.mending import Trial, try_and_mend
from dl_depth.features.checkpoints.pretrained import (
    is_transformers_model,
    leave_output_alone,
    try_pretrained,
    with_base_prefix,
)
from dl_depth.features.checkpoints.result import Checkpoint
from dl_depth.support.errors import DlDepthError, listed

_MOST_TRIALS = 24


class _Attempt(NamedTuple):
    """A trial on the model as it is built with some arguments."""

    trial: Trial
    saved: Saved
    args: dict[str, Any]  # beyond the user's
    settings: dict[str, Any]  # what the model may have been built from
    is_pretrained: bool  # `from_pretrained` was the judge
    reads_versions: bool  # a module's loading may depend on the file's `_metadata`


def try_checkpoint(request: ModelRequest, file: str | Path) -> Checkpoint:
    """Returns whether a checkpoint loads into the model, how they differ, and what mends that.

    `file` may be `FILE#KEY`, to choose among the state dicts in it.
    """
    opened = CheckpointFile(file)
    first = _attempt(request, {}, opened.state_for)
    if first.is_pretrained:
        first = _excuse_idle_parameters(request, first)
    best = first if first.trial.outcome.hollow else _search_arguments(request, first)
    saved, outcome = first.saved, first.trial.outcome
    mended = best.trial.mended_outcome
    return Checkpoint(
        file=str(file),
        keys=first.trial.keys,
        loading=saved.loading,
        prefix=saved.prefix,
        args={name: repr(value) for name, value in best.args.items()},
        mended=mended.is_sound,
        renamed=best.trial.renamed if best.args or best.trial.regrouped else None,
        saved_once=mended.saved_once,
        judge="from_pretrained" if first.is_pretrained else "load_state_dict",
        errors=outcome.errors,
        untied=outcome.untied or mended.untied,
        hollow=outcome.hollow,
        is_part=saved.is_part,
        beside=list(saved.beside),
        keeps_versions=best.reads_versions and saved.versions is not None,
        regrouped=best.trial.regrouped,
        rest=None if mended.is_sound else best.trial.rest,
        questions=best.trial.questions,
        notes=outcome.notes + opened.notes(),
    )


def _excuse_idle_parameters(request: ModelRequest, attempt: _Attempt) -> _Attempt:
    """Returns the attempt as a sound one, with a note, if all that the file lacks is what its output does not need.

    `from_pretrained` makes those afresh, and some official checkpoints count on that.
    """
    missing = attempt.trial.outcome.missing
    outcome = replace(attempt.trial.outcome, missing=[])
    if not missing or not outcome.is_sound:
        return attempt
    with open_model(request) as model:
        if not leave_output_alone(model, missing):
            return attempt
    note = f"from_pretrained makes {listed(missing, most=2)} afresh, on which the output in inference does not depend."
    outcome = replace(outcome, notes=[*outcome.notes, note])
    return attempt._replace(trial=Trial(outcome, Keys(), [], {}, outcome, Keys(), []))


def _search_arguments(request: ModelRequest, first: _Attempt) -> _Attempt:
    """Returns the attempt with the arguments that make the model fit the file best. They are found greedily."""
    best = first
    loading_more = set()  # the arguments with which more of the file is used
    tried: list[dict[str, Any]] = []
    while _misfit(best.trial):
        better = _improve(request, best, tried)
        if better is None:
            break
        if _misfit(better.trial, counts_missing=False) < _misfit(best.trial, counts_missing=False):
            loading_more |= {name for name, value in better.args.items() if best.args.get(name) != value}
        best = better
    if best.trial.mended_outcome.is_sound:
        return best
    rest = best.trial.rest
    if rest.resized or rest.ambiguous or _stack_goes_on(first.trial.keys, rest):
        return first  # layers may have moved, and sizes match only by chance
    # Short of a whole fix, an argument that only takes weights out of the model may drop renamed ones.
    args = {name: value for name, value in best.args.items() if name in loading_more}
    if args == best.args:
        return best
    if args:
        with suppress(DlDepthError):
            return _attempt(request, args, lambda _: first.saved)
    return first


def _stack_goes_on(keys: Keys, rest: Keys) -> bool:
    """Whether the file has further numbered layers beside a resized one, so that its stack was longer."""
    stacks = {owner(owner(key)) for key in rest.unexpected if owner(key).rpartition(".")[2].isdigit()}
    return any(owner(owner(entry.key)) in stacks for entry in keys.resized)


def _improve(request: ModelRequest, best: _Attempt, tried: list[dict[str, Any]]) -> _Attempt | None:
    """Returns the first attempt with one more argument that fits better, or None. It adds to what was `tried`."""
    trial = best.trial
    tries_switches = bool(trial.rest.missing or trial.rest.unexpected or trial.regrouped or trial.mended_outcome.untied)
    for name, value in guess_arguments(best.settings, trial.rest, tries_switches=tries_switches):
        guess = best.args | {name: value}
        if len(tried) >= _MOST_TRIALS:
            return None
        if guess in tried or best.settings.get(name) == value:
            continue
        tried.append(guess)
        with suppress(DlDepthError):  # the model cannot be built so
            attempt = _attempt(request, guess, lambda _: best.saved)
            if _misfit(attempt.trial) < _misfit(trial) and not attempt.trial.mended_outcome.errors:
                return attempt
    return None


def _misfit(trial: Trial, *, counts_missing: bool = True) -> int:
    """Scores what no renaming mends. A key counts for each axis that is wrong, since each may have its own argument.

    A regrouping counts too, since an argument that makes it needless is the surer fix.
    """
    rest = trial.rest
    axes = sum(a != b for key in rest.resized for a, b in itertools.zip_longest(key.saved, key.wanted))
    unpaired = len(rest.unexpected) + len(trial.mended_outcome.untied)
    if counts_missing:
        unpaired += len(rest.missing)
    return axes + 2 * unpaired + len(trial.regrouped)


def _attempt(request: ModelRequest, args: dict[str, Any], choose: Callable[[Shapes], Saved]) -> _Attempt:
    """Builds the model with further arguments, without its weights if possible, and loads a state dict into it.

    `choose` gives that state dict, for a model with these shapes.
    """
    with open_model(replace(request, args=dict(request.args or {}) | args)) as opened:
        model, built = _keeping_wrappers(opened)
        is_pretrained = opened.loaded.name.startswith("hf:")

        def load(build: Build) -> _Attempt:
            settings = find_settings(model, build.module)
            as_built = built.pop()
            if isinstance(as_built, nn.Module) and torch_private.unwrap(as_built) is build.module:
                build = build._replace(module=as_built)
            with Interceptor(build.runner).intercepting(), model.wrap_user_errors(f"The state_dict of {model.name}"):
                own = build.module.state_dict(keep_vars=True)
            wanted = shapes_of(own)
            if is_pretrained and is_transformers_model(build.module):
                saved = choose(with_base_prefix(build.module, wanted))
            else:
                saved = choose(wanted)
            judge = functools.partial(try_pretrained if is_pretrained else _try_state_dict, build, own)
            trial = try_and_mend(judge, saved, wanted)
            return _Attempt(trial, saved, args, settings, is_pretrained, has_loading_code(build.module))

        with suppress(NeedsRealRun):
            return model.with_build(load)
        return model.with_build(load, real=True)


def _keeping_wrappers(model: OpenModel) -> tuple[OpenModel, list[Any]]:
    """Returns the same model, and a list that holds what the user's code last built.

    A build is taken out of `torch.compile` and DataParallel, but those decide which keys load.
    """
    built: list[Any] = []

    def build() -> Any:
        built[:] = [model.loaded.build()]
        return built[0]

    keeping = copy.copy(model)
    keeping.loaded = model.loaded._replace(build=build)
    return keeping, built


def _try_state_dict(build: Build, own: dict[str, Any], saved: Saved) -> Outcome:
    """Returns what the model's `load_state_dict` makes of a state dict, and leaves the model as it was."""
    with on_trial(build):
        return load_state(build.module, own, saved)
