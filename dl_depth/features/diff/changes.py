"""What changed between two models, edit by edit, with each edit's share of the change in the totals."""

from dl_depth.engine.figures.depth.paths import PathCount
from dl_depth.features.diff.depths import with_depths
from dl_depth.features.diff.details import detail_changes
from dl_depth.features.diff.edits import Edits
from dl_depth.features.diff.equivalence import comparable
from dl_depth.features.diff.migration import recount_paths
from dl_depth.features.diff.renames import find_renames
from dl_depth.features.diff.result import Change
from dl_depth.features.diff.training import backward_changes, only_in_training
from dl_depth.features.diff.wording import describe_edit
from dl_depth.features.profile.behaviour import TrainingPass
from dl_depth.features.profile.metrics import Architecture


def diff(old: Architecture, new: Architecture) -> list[Change]:
    """Returns what changed: the largest effect first, then what only training shows, then renames."""
    changes, _ = _diff_one_pass(old, new)
    changes += _training_changes(old, new, changes)
    return sorted(changes, key=lambda change: change.kind == "renamed")


def _diff_one_pass(old: Architecture, new: Architecture) -> tuple[list[Change], Edits]:
    """Returns the changes between two forward passes, and how their layers were aligned."""
    old, new = recount_paths(old, new), recount_paths(new, old)
    plain_old, plain_new = comparable(old, new)
    edits = Edits(plain_old, plain_new)
    changes = [describe_edit(edits, group) for group in edits.groups]
    changes = with_depths(changes, edits, old, new)
    changes += detail_changes(edits, plain_old, plain_new)
    changes.sort(key=lambda change: _effect(change, old), reverse=True)
    has_shifted = not all(map(all, edits.pairs))  # layers were added or removed, so numbers in names may have moved
    return changes + find_renames(edits.pairs, ignore_numbering=has_shifted), edits


def _effect(change: Change, old: Architecture) -> float:
    """Returns the largest fraction by which the change moves parameters, MACs or effective depth."""
    metrics = ("params", "macs", "effective_depth")
    return float(max(abs(getattr(change, metric) or 0) / (getattr(old.totals, metric) or 1) for metric in metrics))


def _training_changes(old: Architecture, new: Architecture, in_eval: list[Change]) -> list[Change]:
    """Returns the changes that eval mode does not show, as far as training was recorded of both models."""
    if old.behaviour is None or new.behaviour is None:
        return []
    before, after = old.behaviour.training, new.behaviour.training
    if before and after:
        in_training, edits = _diff_one_pass(_in_training_mode(old, before), _in_training_mode(new, after))
        in_backward = backward_changes(before, after, edits.new_paths, in_eval + in_training)
        return only_in_training(in_training, in_eval) + in_backward
    if {old.behaviour.can_train, new.behaviour.can_train} == {True, False}:
        return [Change("changed", "", "it can no longer train" if before else "it can now train", in_training=True)]
    return []


def _in_training_mode(model: Architecture, training: TrainingPass) -> Architecture:
    """Returns the model with its training pass in place of its eval pass."""
    return model._replace(
        totals=model.totals._replace(effective_depth=PathCount(training.layers, training.outputs).effective),
        layers=training.layers,
        outputs=training.outputs,
        returned=training.returned,
        buffer_bytes=0,
    )
