"""Tries a state dict on one build of a model, and finds the changes to it with which it loads."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from dl_depth.engine.capture.skipping.storages import zero_storage
from dl_depth.features.checkpoints.choosing import Saved
from dl_depth.features.checkpoints.judging import Outcome, shapes_of
from dl_depth.features.checkpoints.keys import Keys, Shapes, as_prefixes, compare_keys, owner, pair_by_names, rename
from dl_depth.features.checkpoints.questions import Question, find_questions
from dl_depth.features.checkpoints.regrouping import Regrouping, find_regroupings, find_reshape


class Trial(NamedTuple):
    """What came of loading a state dict as it is, and after the changes that were found for it."""

    outcome: Outcome
    keys: Keys
    regrouped: list[Regrouping]  # first these are applied
    renamed: dict[str, str]  # and then this
    mended_outcome: Outcome
    rest: Keys  # that still differ then
    questions: list[Question]


def try_and_mend(judge: Callable[[Saved], Outcome], saved: Saved, wanted: Shapes) -> Trial:
    """Has the judge load a state dict. If that fails, looks for changes that keep its weights, and has it load again.

    `wanted` has the shapes of the model's own state dict.
    """
    outcome = judge(saved)
    if outcome.is_sound or outcome.hollow:
        keys = compare_keys(*_as_judged(outcome, saved, wanted), moved={})
        return Trial(outcome, keys, [], {}, outcome, keys, [])
    given, taken = _as_judged(outcome, saved, wanted)
    regrouped, moved = _find_changes(given, taken, saved)
    keys = compare_keys(given, taken, moved)
    if not keys.missing and not keys.unexpected:  # otherwise layers may have moved, and sizes match only by chance
        reshapes = (find_reshape(entry.key, entry.saved, entry.wanted) for entry in keys.resized)
        regrouped += [entry for entry in reshapes if entry and entry.saved[0] in saved.state]

    changed = _regrouped(saved, regrouped)
    renamed = as_prefixes(moved, changed.state)
    changed = with_renamed_keys(changed, renamed)
    mended_outcome = judge(changed) if regrouped or renamed else outcome
    given, taken = _as_judged(mended_outcome, changed, wanted)
    rest = compare_keys(given, taken, moved={})
    return Trial(outcome, keys, regrouped, renamed, mended_outcome, rest, find_questions(rest, given, taken))


def _find_changes(given: Shapes, taken: Shapes, saved: Saved) -> tuple[list[Regrouping], dict[str, str]]:
    """Returns the tensors to regroup, and the model's key for each of the others that was renamed."""
    unexpected = {key: shape for key, shape in given.items() if key not in taken and key in saved.state}
    regrouped = find_regroupings(unexpected, {key: shape for key, shape in taken.items() if key not in given})
    used = {key for entry in regrouped for key in (*entry.saved, *entry.wanted)}
    moved = pair_by_names(
        {key: shape for key, shape in given.items() if key not in used},
        {key: shape for key, shape in taken.items() if key not in used},
    )
    return regrouped, {key: target for key, target in moved.items() if key in saved.state}


def _as_judged(outcome: Outcome, saved: Saved, wanted: Shapes) -> tuple[Shapes, Shapes]:
    """Returns the file's shapes and the model's, so that they differ exactly where the judge said that they do.

    A module may take an old name or another size, and those are no differences.
    """
    in_file = shapes_of(saved.state)
    unexpected = set(outcome.unexpected)
    missing = set(outcome.missing)
    missing |= _missing_counters(wanted.keys() - in_file.keys(), missing, in_file)
    given = {
        key: shape for key, shape in in_file.items() if key in unexpected or (key in wanted and key not in missing)
    }
    given |= {key: [] for key in outcome.unexpected if key not in given}
    taken = {}
    for key, shape in wanted.items():
        if key in missing:
            taken[key] = shape
        elif key in given and key not in unexpected:
            taken[key] = given[key]
    taken |= {key: [] for key in outcome.missing if key not in taken}
    for entry in outcome.resized:
        given[entry.key] = entry.saved
        taken[entry.key] = entry.wanted
    return given, taken


def _missing_counters(absent: set[str], missing: set[str], given: Iterable[str]) -> set[str]:
    """Returns the absent keys that torch overlooks, such as a norm's counter, if their module is missing too.

    They count only if the file has keys of that name elsewhere.
    """
    lacking_modules = set(map(owner, missing))
    saved_names = {key.rpartition(".")[2] for key in given}
    return {key for key in absent if owner(key) in lacking_modules and key.rpartition(".")[2] in saved_names}


def _regrouped(saved: Saved, regrouped: list[Regrouping]) -> Saved:
    """Returns the state dict with the keys and shapes that the regroupings give. The new tensors are not computed."""
    state: dict[str, Any] = dict(saved.state)
    for entry in regrouped:
        for key in entry.saved:
            del state[key]
        for key, shape in zip(entry.wanted, entry.shapes, strict=True):
            storage = zero_storage(4 * torch.Size(shape).numel())
            state[key] = torch.empty(0, dtype=torch.float32).set_(storage).view(shape)
    return saved._replace(state=state)


def with_renamed_keys(saved: Saved, rules: dict[str, str]) -> Saved:
    """Returns the state dict with its keys renamed, and the paths of its modules' versions too."""
    saved = saved._replace(state={rename(key, rules): item for key, item in saved.state.items()})
    if saved.versions is None:
        return saved
    return saved._replace(versions={rename(f"{path}.", rules)[:-1]: entry for path, entry in saved.versions.items()})
