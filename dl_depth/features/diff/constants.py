"""Names the buffers and constants that differ between two models, with their old and new values."""

import math

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.figures.traits import NO_TRAITS
from dl_depth.engine.graph.constants import MASKING_NUMBER, are_equal
from dl_depth.engine.graph.module_paths import is_within
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.checkpoints.keys import owner
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.behaviour import HeldConstant
from dl_depth.features.profile.metrics import Architecture
from dl_depth.support.errors import listed
from dl_depth.support.units import show_bytes

_TOLERANCE = 1e-5  # of each element
_BEYOND_ROUNDING = 0.01  # of the norm; far out in a table of sines, float32 differs much between processors
_MOST_SHOWN = 4  # elements
_UNTIL_LOADED = ", until a checkpoint brings back its own"


def _constants_of(model: Architecture) -> dict[str, HeldConstant]:
    return (model.behaviour.constants if model.behaviour else None) or {}


def _saved_by_both(old: Architecture, new: Architecture) -> set[str]:
    return old.behaviour.state.keys() & new.behaviour.state.keys() if old.behaviour and new.behaviour else set()


class ChangedConstants:
    """The constants that both models hold under one name, and with other values."""

    def __init__(self, old: Architecture, new: Architecture) -> None:
        before, after = _constants_of(old), _constants_of(new)
        self._changed = {
            name: (before[name], constant)
            for name, constant in after.items()
            if name in before and _differ(before[name], constant)
        }
        self._saved = _saved_by_both(old, new)

    def _phrase(self, name: str) -> str:
        phrase = _describe(name, *self._changed[name])
        return phrase + _UNTIL_LOADED if name in self._saved else phrase

    def are_saved(self, phrases: list[str]) -> bool:
        """Whether each of these differences is the value of a buffer that a checkpoint holds."""
        return set(phrases) <= {self._phrase(name) for name in self._changed if name in self._saved}

    def _read(self, old: Layer, new: Layer) -> list[str]:
        """Returns the names of those that this layer reads as they are, in both models."""
        return [name for name, (was, now) in self._changed.items() if _reads(old, was) and _reads(new, now)]

    def read_by(self, old: Layer, new: Layer) -> list[str]:
        """Returns a phrase for each that this layer reads as it is."""
        return [self._phrase(name) for name in self._read(old, new)]

    def has_other_small_one(self, old: Layer, new: Layer) -> bool:
        """Whether the layer reads one of a few elements, of which even the smallest counts."""
        return any(_other_elements(*self._changed[name]) for name in self._read(old, new))

    def held_around(self, layer: Layer) -> list[str]:
        """Returns a phrase for each that the modules around this layer hold, from which its own may be computed."""
        return [self._phrase(name) for name in self._changed if is_within(layer.module, owner(name))]


def unreached_constants(old: Architecture, new: Architecture) -> list[Change]:
    """Returns a change for each table that differs in a way that this input may not show, as at later positions."""
    saved = _saved_by_both(old, new)
    return [
        _table_change(name, was, now, new, is_saved=name in saved)
        for name, (was, now) in _tables_far_apart(old, new).items()
        if not _are_masks_alike(was, now)
    ]


def stale_buffers(old: Architecture, new: Architecture) -> list[Change]:
    """Returns a change for each saved buffer that both models read, and whose values a checkpoint would set back.

    If the two agree in a run, each on its own values, the code has changed along with them, as for an inverted mask.
    """
    tables = _tables_far_apart(old, new)
    changes = []
    for name in sorted(tables.keys() & _saved_by_both(old, new)):
        was, now = tables[name]
        both_add_a_mask = all(min(held.values or held.extent) <= MASKING_NUMBER for held in (was, now))
        if not both_add_a_mask:
            changes.append(_table_change(name, was, now, new, is_saved=True))
    return changes


def _tables_far_apart(old: Architecture, new: Architecture) -> dict[str, tuple[HeldConstant, HeldConstant]]:
    """Returns the constants that both models read in one shape, and whose values differ by more than rounding."""
    before = _constants_of(old)
    tables = {}
    for name, now in _constants_of(new).items():
        was = before.get(name)
        if not was or was.shape != now.shape or not (was.is_read and now.is_read):
            continue
        if math.dist(was.sketch, now.sketch) > _BEYOND_ROUNDING * min(was.sketch[0], now.sketch[0]):
            tables[name] = was, now
    return tables


def _table_change(name: str, was: HeldConstant, now: HeldConstant, new: Architecture, *, is_saved: bool) -> Change:
    source = next((layer.source for layer in new.layers if is_within(layer.module, owner(name))), None)
    detail = _describe(name, was, now) + (_UNTIL_LOADED if is_saved else "")
    return Change("changed", owner(name), detail, source=source, beyond_run=True, in_saved_buffer=is_saved)


def _are_masks_alike(*constants: HeldConstant) -> bool:
    """Whether all are masks that leave nothing to the size of the scores, so that a run shows any difference."""
    ranges = [(min(held.values or held.extent), max(held.values or held.extent)) for held in constants]
    return all(least <= MASKING_NUMBER or (least, greatest) == (0, 1) for least, greatest in ranges)


def _reads(layer: Layer, constant: HeldConstant) -> bool:
    return any(are_equal(constant.sketch, sketch) for sketch in (layer.traits or NO_TRAITS).constants)


def _differ(was: HeldConstant, now: HeldConstant) -> bool:
    return was.shape != now.shape or not are_equal(was.sketch, now.sketch) or bool(_other_elements(was, now))


def _other_elements(was: HeldConstant, now: HeldConstant) -> list[int]:
    """Returns where two constants of a few elements differ. A zero may be rounded to either side."""
    if len(was.values) != len(now.values):
        return []
    places = []
    for place, (old, new) in enumerate(zip(was.values, now.values, strict=True)):
        floor = 0 if old * new > 0 else _TOLERANCE * was.sketch[0]
        if max(old, new) > MASKING_NUMBER and not math.isclose(old, new, rel_tol=_TOLERANCE, abs_tol=floor):
            places.append(place)
    return places


def _describe(name: str, was: HeldConstant, now: HeldConstant) -> str:
    """Returns the constant's name with its values before and now, or as much of them as tells the two apart."""
    places = _other_elements(was, now)
    if places and len(now.values) > _MOST_SHOWN:
        others = f", and {len(places) - 1} more" if len(places) > 1 else ""
        return f"{name}[{places[0]}] {_number(was.values[places[0]])} to {_number(now.values[places[0]])}{others}"
    before, after = _summary(was), _summary(now)
    if before == after:
        return f"{name} has other values, in the same range and with the same mean"
    return f"{name} was {before}, and is {after}"


def _summary(constant: HeldConstant) -> str:
    values = constant.values
    if len(values) == 1:
        return f"all {_number(values[0])}" if constant.shape else _number(values[0])
    if values and len(values) <= _MOST_SHOWN:
        return f"[{', '.join(map(_number, values))}]"
    least, mean, greatest = constant.extent or (min(values), sum(values) / len(values), max(values))
    return f"{_number(least)}..{_number(greatest)} with mean {_number(mean)}"


def _number(value: float) -> str:
    """Returns a number to five digits. Infinity is stored as a huge number, since JSON has none."""
    return f"{math.copysign(math.inf, value) if abs(value) > 1e290 else value:.5g}"


def buffer_change(old: Architecture, new: Architecture) -> Change:
    """Returns the change in the size of the buffers, with the names of those that account for it if they are known."""
    if not old.behaviour or not new.behaviour:
        return Change("changed", "", _describe_sizes(old.buffer_bytes, new.buffer_bytes))
    before, after = dict(old.behaviour.state), dict(new.behaviour.state)
    is_saved = sorted(before.values()) != sorted(after.values())
    if old.behaviour.constants is not None:
        before = {name: constant.shape for name, constant in _constants_of(old).items()} | before
        after = {name: constant.shape for name, constant in _constants_of(new).items()} | after
    phrases = {name: f"{name} removed" for name in before if name not in after}
    for name, shape in after.items():
        if name not in before:
            phrases[name] = f"{name} added"
        elif shape != before[name]:
            phrases[name] = f"{name} {show_shape(before[name])} to {show_shape(shape)}"
    if not phrases:
        return Change("changed", "", _describe_sizes(old.buffer_bytes, new.buffer_bytes))
    detail = f"buffer {listed(phrases.values(), most=3)}"
    return Change("changed", owner(next(iter(phrases))), detail, changes_weights=is_saved)


def _describe_sizes(old_bytes: int, new_bytes: int) -> str:
    direction = "grew" if new_bytes > old_bytes else "shrank"
    return f"its buffers {direction} by {show_bytes(abs(new_bytes - old_bytes))}"
