"""Holds the diff of two graphs to a real run: drops the edits that compute the same, and adds what no graph shows."""

import math
from typing import NamedTuple

from dl_depth.engine.figures.traits import Output
from dl_depth.features.checkpoints.keys import Keys, Shapes, owner
from dl_depth.features.confirming.result import Confirmation, NotRun
from dl_depth.features.confirming.trial import Trial, a_run_can_clear
from dl_depth.features.diff.alignment import common_prefix
from dl_depth.features.diff.changes import diff
from dl_depth.features.diff.constants import stale_buffers, unreached_constants
from dl_depth.features.diff.details import other_outputs
from dl_depth.features.diff.exports import file_changes
from dl_depth.features.diff.result import Change
from dl_depth.features.diff.unreached import guard_changes
from dl_depth.features.diff.weights import existing_weights, is_edit, silent_changes
from dl_depth.features.profile.metrics import Architecture
from dl_depth.features.profile.plan import Plan


class Verdict(NamedTuple):
    """What has changed between two models, and what becomes of the first one's weights."""

    changes: list[Change]
    existing_weights: str
    keys: Keys | None
    run: Confirmation
    # On the same weights both ran the same operators, so any other sizes and figures come from their initial weights.
    is_identical: bool = False


def judge_change(old: Architecture, new: Architecture, plan: Plan, old_plan: Plan | None = None) -> Verdict:
    """Returns the verdict on the step from `old` to `new`, which `plan` builds.

    The old model is run too if it has a plan. Otherwise its stored fingerprint stands for it.
    """
    changes = file_changes(old, new)
    if changes is None:
        changes = diff(old, new)
    trial = Trial(old, new, plan, old_plan, changes)
    try:
        run = trial.run()
    except NotRun as reason:
        run = Confirmation("unconfirmed", str(reason))
    moved = None
    is_identical = run.outcome == "same" and trial.ran_the_same_operators
    if run.outcome == "same":
        if (resized := with_output_sizes_of(old, new)) != old:
            old = resized
            changes = diff(old, new)
        changes = _beyond_the_run(changes, old, new, is_identical=is_identical)
        moved = trial.match.moved
    else:
        changes = trial.without_cleared(changes)
    if run.outcome == "differs" and not silent_changes(old, new, changes):
        changes = (unreached_constants(old, new) or [_unexplained(run)]) + changes  # a look-up hides a table's values
    weights, keys = existing_weights(old, new, changes, moved)
    verdict = Verdict(changes, weights, keys, run, is_identical)
    if keys and old.behaviour and new.behaviour and new.behaviour.has_loading_code and not plan.is_saved:
        return _with_real_load(verdict, old.behaviour.state, plan, moved)
    return verdict


def with_output_sizes_of(old: Architecture, new: Architecture) -> Architecture:
    """Returns `old` with the other model's sizes for each output whose number of elements depends on values.

    This holds once a run has agreed: the two profiles then found other matches or boxes by their initial weights alone.
    """
    if not (old.behaviour and new.behaviour and new.behaviour.reads_values):
        return old
    behaviour = old.behaviour
    if behaviour.training and new.behaviour.training:
        returned = _with_sizes(behaviour.training.returned, new.behaviour.training.returned)
        behaviour = behaviour._replace(training=behaviour.training._replace(returned=returned))
    return old._replace(behaviour=behaviour, returned=old.returned and _with_sizes(old.returned, new.returned or []))


def _with_sizes(outputs: list[Output], others: list[Output]) -> list[Output]:
    shapes = {other.key: other.shape for other in others}
    resized = []
    for output in outputs:
        shape = shapes.get(output.key, output.shape)
        has_other_count = len(shape) == len(output.shape) and math.prod(shape) != math.prod(output.shape)
        resized.append(output._replace(shape=shape) if has_other_count else output)
    return resized


def _with_real_load(verdict: Verdict, saved: Shapes, plan: Plan, moved: dict[str, str] | None) -> Verdict:
    """Returns the verdict without the keys that differ, if the new model's own loading code takes the `saved` ones.

    `moved` are the renamed keys, if a run has confirmed them. Code that sends one elsewhere is a change.
    """
    from dl_depth.features.checkpoints.earlier import load_earlier_state

    loaded = load_earlier_state(plan.request, saved)
    if loaded is None:
        return verdict
    changes = [change._replace(changes_weights=False) for change in verdict.changes]  # no error will show them
    for key, target in loaded.items():
        if moved is not None and (matched := moved.get(key, key)) != target:
            changes.append(Change("changed", owner(target), f"loads {key} as {target}, where it is now {matched}"))
    weights = "changed" if any(map(is_edit, changes)) else "same"
    return verdict._replace(changes=changes, existing_weights=weights, keys=None)


def _beyond_the_run(changes: list[Change], old: Architecture, new: Architecture, *, is_identical: bool) -> list[Change]:
    """Returns the changes that stand although both models gave the same results.

    If one `is_identical` to the other in the run, even their settings differ only by their initial weights.
    """
    changes = _without_reorderings(changes, old, new)
    if is_identical:
        return [change for change in changes if change.kind == "renamed" or change.changes_weights]
    kept = [change for change in changes if not a_run_can_clear(change)]
    if stale := stale_buffers(old, new):
        kept = stale + [change for change in kept if not change.in_saved_buffer]
    if any(change.beyond_run for change in kept):
        return kept
    kept = other_outputs(old, new) + kept
    if common_prefix(old.layers, new.layers) == len(old.layers) == len(new.layers):
        kept = unreached_constants(old, new) + kept
    return guard_changes(old, new) + kept if any(map(a_run_can_clear, changes)) else kept


def _without_reorderings(changes: list[Change], old: Architecture, new: Architecture) -> list[Change]:
    """Returns the changes, less renamings among like layers that have only been called in another order."""
    if not old.behaviour or not new.behaviour or old.behaviour.state != new.behaviour.state:
        return changes
    if {layer.module for layer in old.layers} != {layer.module for layer in new.layers}:
        return changes
    return [change for change in changes if change.kind != "renamed"]


def _unexplained(run: Confirmation) -> Change:
    """Returns the change for a difference that the graphs do not show, as from work in NumPy."""
    detail = "other numbers from the same graph"
    if run.difference is None:  # it is no tensor that differs
        detail = "another chance of a random choice"
    elif run.first_layer:
        detail += ", at or before this layer"
    return Change("changed", run.first_layer or "", detail, source=run.source, in_training=run.in_training)
