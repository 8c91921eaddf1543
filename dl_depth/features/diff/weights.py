"""What becomes of existing weights when a model changes, and which of its keys are which of the earlier model's."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from dl_depth.engine.figures.traits import NO_TRAITS
from dl_depth.engine.graph.module_paths import ancestors
from dl_depth.features.checkpoints.keys import Keys, compare_keys, owner, pair_by_names
from dl_depth.features.diff.changes import paired_layers
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.metrics import Architecture

_Shapes = dict[str, list[int]]  # by key


class KeyMatch:
    """Which key of an earlier model each key of a later one stands for, so that both can be given the same weights."""

    def __init__(self, saved: _Shapes, wanted: _Shapes, moved: Mapping[str, str]) -> None:
        """`saved` are the earlier model's weights, `wanted` the later one's, and `moved` the renamed keys."""
        self.moved = dict(moved)
        self.saved_keys = saved.keys()
        # Keys that are weights in one model and constants in the other, as a frozen table that becomes a buffer.
        self.once_weights: set[str] = set()
        self.once_constants: set[str] = set()
        self._earlier_keys = {new: old for old, new in moved.items()}
        self._later_modules = {owner(old): owner(new).partition(".parametrizations.")[0] for old, new in moved.items()}
        keys = compare_keys(saved, wanted, {old: new for old, new in moved.items() if old in saved and new in wanted})
        modules = {owner(key) for key in wanted}
        removed = [key for key in keys.unexpected if _is_bias(key) and self.later_module(owner(key)) in modules]
        # The biases that only one model has: by the later model's module, with their shapes; and by its keys.
        self.removed_biases = {self.later_module(owner(key)): saved[key] for key in removed}
        self.added_biases = set(filter(_is_bias, keys.missing))
        differing = len(keys.missing) + len(keys.unexpected) + len(keys.resized)
        self.is_whole = differing == len(removed) + len(self.added_biases)  # but for those biases
        for key in removed:
            self._earlier_keys[f"{self.later_module(owner(key))}.bias".lstrip(".")] = key

    def earlier_key(self, key: str) -> str:
        return self._earlier_keys.get(key, key)

    def later_module(self, path: str) -> str:
        return self._later_modules.get(path, path)


def _is_bias(key: str) -> bool:
    return key.rpartition(".")[2] == "bias"


SAME_KEYS = KeyMatch({}, {}, {})


def match_keys(old: Architecture, new: Architecture) -> KeyMatch:
    """Returns the match between the models' weights: by their keys, and where those differ by the layers' wiring."""
    if not old.behaviour or not new.behaviour:
        return SAME_KEYS
    saved, wanted = _weight_shapes(old), _weight_shapes(new)
    kept = {key for key, shape in new.behaviour.state.items() if old.behaviour.state.get(key) == shape}
    once_weights = (kept & saved.keys()) - wanted.keys()
    once_constants = (kept & wanted.keys()) - saved.keys()
    shared = {key: new.behaviour.state[key] for key in once_weights | once_constants}
    match = _match_weights(old, new, _with_scalars(saved, wanted) | shared, wanted | shared)
    match.once_weights, match.once_constants = once_weights, once_constants
    return match


def _match_weights(old: Architecture, new: Architecture, saved: _Shapes, wanted: _Shapes) -> KeyMatch:
    assert old.behaviour and new.behaviour
    unmoved = KeyMatch(saved, wanted, _renamed_by_torch(saved, wanted))
    if unmoved.is_whole:
        return unmoved
    saved_state, wanted_state = old.behaviour.state, new.behaviour.state
    moved = _paired_by_wiring(old, new, saved_state, wanted_state)
    taken = set(moved.values())
    moved |= pair_by_names(
        {key: shape for key, shape in saved_state.items() if key not in moved},
        {key: shape for key, shape in wanted_state.items() if key not in taken},
    )
    return KeyMatch(saved, wanted, {key: target for key, target in moved.items() if key != target})


def _with_scalars(saved: _Shapes, wanted: _Shapes) -> _Shapes:
    """Returns the saved shapes, in which a row of one is a scalar if that is wanted, as `load_state_dict` takes it."""
    return {key: [] if shape == [1] and wanted.get(key) == [] else shape for key, shape in saved.items()}


def _renamed_by_torch(saved: _Shapes, wanted: _Shapes) -> dict[str, str]:
    """Returns the keys of the old `weight_norm` that the parametrized one takes, since its hook renames them."""
    renamed = {}
    for key in saved.keys() - wanted.keys():
        if found := re.fullmatch(r"(.*\.)?(\w+)_([gv])", key):
            target = f"{found[1] or ''}parametrizations.{found[2]}.original{'gv'.index(found[3])}"
            if target in wanted:
                renamed[key] = target
    return renamed


def _weight_shapes(model: Architecture) -> _Shapes:
    """Returns the shapes in the state dict, less those of constants such as masks, which each model brings along."""
    assert model.behaviour
    constants = model.behaviour.constants or {}
    return {key: shape for key, shape in model.behaviour.state.items() if key not in constants}


def _paired_by_wiring(old: Architecture, new: Architecture, saved: _Shapes, wanted: _Shapes) -> dict[str, str]:
    """Returns the later key for each saved one whose layer has the same place in both graphs."""
    places: dict[str, str] = {}  # of a module or a single parameter
    for before, after in paired_layers(old, new):
        if not before.params or not after.params:
            continue
        old_weights, new_weights = ((layer.traits or NO_TRAITS).weights for layer in (before, after))
        if len(old_weights) == len(new_weights):
            places.update(zip(old_weights, new_weights, strict=True))
        if before.kind == after.kind == "unused" or not (before.is_function or after.is_function):
            places[before.module] = after.module
    pairs: dict[str, str] = {}
    taken = set()
    for key, shape in saved.items():
        place = next((path for path in ancestors(key) if path and path in places), None)
        target = None if place is None else (places[place] + key[len(place) :]).lstrip(".")
        if target and wanted.get(target) == shape and target not in taken:
            pairs[key] = target
            taken.add(target)
    return pairs


def existing_weights(
    old: Architecture, new: Architecture, changes: Sequence[Change], moved: Mapping[str, str] | None = None
) -> tuple[str, Keys | None]:
    """Returns the verdict on the old model's weights in the new one, and the keys that stop them from loading.

    They load and compute the `same`, load and compute something `changed`, or are `incompatible`. `moved` are the
    renamed keys, if a run has confirmed them.
    """
    saved, wanted = _state_shapes(old, new)
    accepted = _renamed_by_torch(saved, wanted)
    saved = {accepted.get(key, key): shape for key, shape in _with_scalars(saved, wanted).items()}
    moved = moved or {}
    # A key that both models have, and that has not moved on, was a second name for the same weight.
    renamed = {key: to for key, to in moved.items() if key not in accepted and (to not in saved or to in moved)}
    keys = compare_keys(saved, wanted, renamed or None)
    if keys.count:
        return "incompatible", keys
    if any(map(is_edit, changes)):
        return "changed", None
    return "same", None


def silent_changes(old: Architecture, new: Architecture, changes: Sequence[Change]) -> list[Change]:
    """Returns the edits that add, remove and resize no weight, whatever the others do. One may have been renamed."""
    edits = list(filter(is_edit, changes))
    before, after = _state_shapes(old, new)
    if sorted(before.values()) == sorted(after.values()):  # so weights have at most moved from one edit to another
        return edits
    return [change for change in edits if not change.changes_weights or change.also_rewires]


def is_edit(change: Change) -> bool:
    """Returns whether a change is more than a new name, or the effect of another input."""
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
