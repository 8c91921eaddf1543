"""What becomes of existing weights when a model changes."""

from collections import Counter
from collections.abc import Sequence

from dl_depth.features.checkpoints.keys import Keys, compare_keys
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.metrics import Architecture


def _states(*models: Architecture) -> list[dict[str, list[int]]]:
    """If a model was saved without its keys, each module's number of parameters stands for them."""
    if all(model.behaviour for model in models):
        return [model.behaviour.state for model in models if model.behaviour]
    counts = [Counter[str]() for _ in models]
    for own, layer in ((own, layer) for own, model in zip(counts, models, strict=True) for layer in model.layers):
        own[f"{layer.module}.parameters".lstrip(".")] += layer.params
    return [{key: [count] for key, count in own.items() if count} for own in counts]


def _is_edit(change: Change) -> bool:
    return change.kind != "renamed" and not change.only_of_input


def existing_weights(old: Architecture, new: Architecture, changes: Sequence[Change]) -> tuple[str, Keys | None]:
    """They load and compute the `same`, load and compute something `changed`, or are `incompatible`."""
    keys = compare_keys(*_states(old, new))
    if keys.count:
        return "incompatible", keys
    return "changed" if any(map(_is_edit, changes)) else "same", None


def silent_changes(old: Architecture, new: Architecture, changes: Sequence[Change]) -> list[Change]:
    """The edits, if no weight was added, removed or resized. One may have been renamed."""
    before, after = (sorted(state.values()) for state in _states(old, new))
    return list(filter(_is_edit, changes)) if before == after else []
