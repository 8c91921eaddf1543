"""Which of a model's mistakes an earlier model did not have."""

from collections import Counter

from dl_depth.features.profile.metrics import Architecture, PlacedMistake


def added_mistakes(old: Architecture, new: Architecture) -> list[PlacedMistake] | None:
    """Returns the new model's mistakes that the old one lacks, or None if either is known only by its count."""
    if old.mistakes is None or new.mistakes is None:
        return None
    added = Counter(new.mistakes) - Counter(old.mistakes)
    if _modules_with_weights(old) == _modules_with_weights(new):
        return list(added.elements())
    # Modules have other paths, so a mistake that is gone from one may be the same as one that appears in another.
    gone = Counter(mistake.kind for mistake in (Counter(old.mistakes) - Counter(new.mistakes)).elements())
    unmatched = []
    for mistake in added.elements():
        if gone[mistake.kind]:
            gone[mistake.kind] -= 1
        else:
            unmatched.append(mistake)
    return unmatched


def _modules_with_weights(model: Architecture) -> set[str]:
    return {layer.module for layer in model.layers if layer.params}
