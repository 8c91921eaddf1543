"""What changed between two models, edit by edit, with each edit's share of the change in the totals."""

from collections import defaultdict

from dl_depth.engine.figures.depth.paths import PathCount
from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.graph.module_paths import ancestors
from dl_depth.features.checkpoints.keys import owner
from dl_depth.features.diff.depths import with_depths
from dl_depth.features.diff.details import detail_changes
from dl_depth.features.diff.edits import Edits
from dl_depth.features.diff.equivalence import comparable
from dl_depth.features.diff.migration import recount_paths
from dl_depth.features.diff.renames import find_renames
from dl_depth.features.diff.result import Change
from dl_depth.features.diff.training import backward_changes, only_in_training
from dl_depth.features.diff.unreached import precision_changes, threshold_changes
from dl_depth.features.diff.wording import describe_edit
from dl_depth.features.profile.behaviour import TrainingPass
from dl_depth.features.profile.metrics import Architecture


def diff(old: Architecture, new: Architecture) -> list[Change]:
    """Returns what changed: the largest effect first, then what only training shows, then renames."""
    changes, _ = _diff_one_pass(old, new)
    changes += _training_changes(old, new, changes)
    changes += precision_changes(old, new) + threshold_changes(old, new)
    changes = _with_sources(changes, new)
    return sorted(changes, key=lambda change: change.kind == "renamed")


def paired_layers(old: Architecture, new: Architecture) -> list[tuple[Layer, Layer]]:
    """Returns the layers that have the same place in both graphs: those of training, and then those of eval mode."""
    passes = [(old, new)]
    if old.behaviour and new.behaviour and old.behaviour.training and new.behaviour.training:
        in_training = _in_training_mode(old, old.behaviour.training), _in_training_mode(new, new.behaviour.training)
        passes.insert(0, in_training)
    return [(before, after) for pair in passes for before, after in Edits(*comparable(*pair)).pairs if before and after]


def _with_changed_keys(changes: list[Change], old: Architecture, new: Architecture) -> list[Change]:
    """Corrects `changes_weights` by the state dicts, which know better than the layers' counts of parameters.

    A weight is counted at the first layer that reads it, so a count can move, or miss a later reader that is resized.
    """
    if not old.behaviour or not new.behaviour:
        return changes
    if sorted(old.behaviour.state.values()) == sorted(new.behaviour.state.values()):
        return [change._replace(changes_weights=False) for change in changes]
    before, after = (_shapes_by_module(model.state) for model in (old.behaviour, new.behaviour))
    with_weights = {layer.module for layer in old.layers + new.layers if layer.params and not layer.is_function}
    marked = []
    for change in changes:
        previous = change.module if change.previous_module is None else change.previous_module
        is_layer = change.kind != "rewired" and (change.module in with_weights or (change.macs and change.module))
        if is_layer and before[previous] != after[change.module]:
            change = change._replace(changes_weights=True)
        marked.append(change)
    return marked


def _shapes_by_module(state: dict[str, list[int]]) -> dict[str, list[list[int]]]:
    shapes = defaultdict(list)
    for key in sorted(state, key=state.__getitem__):
        shapes[owner(key)].append(state[key])
    return shapes


def _with_sources(changes: list[Change], new: Architecture) -> list[Change]:
    """Gives each change that has no line that of its module's first layer, or else the model's last line."""
    located = [layer for layer in new.layers if layer.source]
    if not located or all(change.source for change in changes):
        return changes
    sources = {path: layer.source for layer in reversed(located) for path in ancestors(layer.module)}
    sources[""] = located[-1].source
    placed = []
    for change in changes:
        nearest = next(sources[path] for path in ancestors(change.module) if path in sources)
        placed.append(change._replace(source=change.source or nearest))
    return placed


def _diff_one_pass(old: Architecture, new: Architecture) -> tuple[list[Change], Edits]:
    """Returns the changes between two forward passes, and how their layers were aligned."""
    old, new = recount_paths(old, new), recount_paths(new, old)
    plain_old, plain_new = comparable(old, new)
    edits = Edits(plain_old, plain_new)
    changes = [describe_edit(edits, group) for group in edits.groups]
    changes = _with_changed_keys(with_depths(changes, edits, old, new), old, new)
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
        detail = "it can no longer train" if before else "it can now train"
        return [Change("changed", "", detail, in_training=True, beyond_run=True)]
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
