"""What becomes of existing weights when a model changes."""

from collections import Counter
from collections.abc import Sequence

from dl_depth.features.checkpoints.keys import Keys, compare_keys
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.metrics import Architecture

_Shapes = dict[str, list[int]]  # by key


def existing_weights(old: Architecture, new: Architecture, changes: Sequence[Change]) -> tuple[str, Keys | None]:
    """Returns the verdict on the old model's weights in the new one, and the keys that stop them from loading.

    They load and compute the `same`, load and compute something `changed`, or are `incompatible`.
    """
    keys = compare_keys(*_state_shapes(old, new))
    if keys.count:
        return "incompatible", keys
    if any(map(_is_edit, changes)):
        return "changed", None
    return "same", None


def silent_changes(old: Architecture, new: Architecture, changes: Sequence[Change]) -> list[Change]:
    """Returns the edits among the changes, if no weight was added, removed or resized. One may have been renamed."""
    before, after = _state_shapes(old, new)
    if sorted(before.values()) != sorted(after.values()):
        return []
    return [change for change in changes if _is_edit(change)]


def _is_edit(change: Change) -> bool:
    return change.kind != "renamed" and not change.only_of_input


def _state_shapes(old: Architecture, new: Architecture) -> tuple[_Shapes, _Shapes]:
    """Returns the shapes in both state dicts. If either was not recorded, counts of parameters stand for both."""
    if old.behaviour and new.behaviour:
        return old.behaviour.state, new.behaviour.state
    return _parameters_by_module(old), _parameters_by_module(new)


def _parameters_by_module(model: Architecture) -> _Shapes:
    counts: Counter[str] = Counter()
    for layer in model.layers:
        counts[f"{layer.module}.parameters".lstrip(".")] += layer.params
    return {key: [count] for key, count in counts.items() if count}
