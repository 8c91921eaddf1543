"""What each edit does to the paths: its share of the change in depth, and whether it loses a shortcut."""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from dl_depth.engine.figures.depth.paths import PathCount
from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.graph.module_paths import common_module
from dl_depth.features.diff.edits import Edits
from dl_depth.features.diff.facts import NEW, Pair
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.metrics import Architecture
from dl_depth.support.errors import listed


class _DepthShift(NamedTuple):
    """How much more the layer at one position adds to each depth than it did."""

    at: int
    nominal: int
    effective: float


class _LayerDepths:
    """What each of a model's layers adds to its depths."""

    def __init__(self, model: Architecture) -> None:
        self._paths = PathCount(model.layers, model.outputs)
        by_name = {layer.name: layer for layer in model.layers}
        self.nominal = self._along_longest_path(by_name, model.outputs)
        self.effective = {name: share * (by_name[name].length or 0) for name, share in self._paths.shares().items()}

    def _along_longest_path(self, by_name: dict[str, Layer], outputs: list[str]) -> dict[str, int]:
        """Returns the length of each layer on one longest path, which is followed back from the outputs."""
        lengths: dict[str, int] = {}
        candidates = outputs
        while True:
            deepest = max(candidates, key=lambda name: self._paths.longest_to(name) or 0, default="")
            if deepest not in by_name:
                return lengths
            layer = by_name.get(by_name[deepest].fused_with or "", by_name[deepest])
            if layer.name in lengths:
                return lengths
            lengths[layer.name] = layer.length or 0
            candidates = layer.inputs

    def skipped_by(self, layer: Layer | None) -> int:
        """Returns how many weight layers the shortcut into this layer goes around, or 0 if it is no merge."""
        if layer is None or layer.kind not in ("sum", "concatenation"):
            return 0
        depths = []
        for name in layer.inputs:
            depth = 0 if name.startswith("<") else self._paths.longest_to(name)  # "<" starts the name of an input
            if depth is not None:
                depths.append(depth)
        return max(depths, default=0) - min(depths, default=0)


def with_depths(changes: list[Change], edits: Edits, old: Architecture, new: Architecture) -> list[Change]:
    """Returns the changes, one for each of the edits' groups, with their shares of depth and `loses_shortcut`."""
    if old.totals.effective_depth is None:
        return _without_depths(changes)
    before, after = _LayerDepths(old), _LayerDepths(new)
    changes = [
        change._replace(loses_shortcut=_loses_shortcut([edits.pairs[at] for at in group], before, after))
        for change, group in zip(changes, edits.groups, strict=True)
    ]
    if new.totals.effective_depth is None:
        return _without_depths(changes)
    shifts = list(_find_shifts(edits.pairs, before, after))
    if changes:
        by_edit = _share_out(shifts, edits)
        return [
            _with_shifts(change, by_edit[number], edits.groups[number], edits) for number, change in enumerate(changes)
        ]
    if not shifts or old.totals.effective_depth == new.totals.effective_depth:
        return []
    # The layers are the same, but views or indexing between them differ.
    first = edits.pairs[shifts[0].at][NEW]
    return [_with_shifts(Change("rewired", first.module if first else "", "its paths differ"), shifts, [], edits)]


def _without_depths(changes: list[Change]) -> list[Change]:
    return [change._replace(nominal_depth=None, effective_depth=None) for change in changes]


def _find_shifts(pairs: list[Pair], before: _LayerDepths, after: _LayerDepths) -> Iterator[_DepthShift]:
    for at, (old, new) in enumerate(pairs):
        old_name = old.name if old else ""
        new_name = new.name if new else ""
        nominal = after.nominal.get(new_name, 0) - before.nominal.get(old_name, 0)
        effective = after.effective.get(new_name, 0) - before.effective.get(old_name, 0)
        if nominal or effective:
            yield _DepthShift(at, nominal, effective)


def _share_out(shifts: list[_DepthShift], edits: Edits) -> dict[int, list[_DepthShift]]:
    """Returns the shifts by the number of the edit that caused them.

    An edit also moves the share of paths through untouched layers. Those go to the nearest edit to the wiring.
    """
    edit_at = {at: number for number, group in enumerate(edits.groups) for at in group}
    wiring = sorted(at for at in edit_at if at in edits.rewired or not edits.is_paired(at)) or sorted(edit_at)
    by_edit = defaultdict(list)
    for shift in shifts:
        old, new = edits.pairs[shift.at]
        keeps_its_length = old is not None and new is not None and old.length == new.length
        is_its_own_cause = shift.at in edit_at and not keeps_its_length
        cause = shift.at if is_its_own_cause else _nearest(edits, wiring, shift.at)
        by_edit[edit_at[cause]].append(shift)
    return by_edit


def _with_shifts(change: Change, shifts: list[_DepthShift], group: list[int], edits: Edits) -> Change:
    """Returns the change with the sum of these shifts as its shares of depth."""
    detail = change.detail
    if shifts:
        places = sorted({shift.at for shift in shifts}.union(group))
        detail += _projection_note([edits.pairs[at] for at in places])
    nominal = sum(shift.nominal for shift in shifts)
    effective = 0.0
    for shift in shifts:  # sum() rounds otherwise from Python 3.12 on
        effective += shift.effective
    effective = round(effective, 12) + 0.0  # which turns -0.0 into 0.0
    return change._replace(detail=detail, nominal_depth=nominal, effective_depth=effective)


def _nearest(edits: Edits, places: list[int], at: int) -> int:
    """Returns the place just before this position or just after it: that which shares more of its module's path."""

    def closeness(place: int) -> tuple[int, int]:
        on_each_side = zip(edits.pairs[at], edits.pairs[place], strict=True)
        shared = [common_module([layer.module, other.module]) for layer, other in on_each_side if layer and other]
        return max(map(len, shared), default=0), -abs(place - at)

    index = bisect.bisect_left(places, at)
    return max(places[max(index - 1, 0) : index + 1], key=closeness)


def _loses_shortcut(pairs: list[Pair], before: _LayerDepths, after: _LayerDepths) -> bool:
    """Whether this edit takes away a shortcut, and keeps layers that it went around.

    Removing a whole block loses its shortcut too, but leaves nothing that needed it.
    """
    lost, gained = [], []  # how many layers each such shortcut goes around
    for old, new in pairs:
        skipped_before, skipped_now = before.skipped_by(old), after.skipped_by(new)
        if skipped_before and not skipped_now:
            lost.append(skipped_before)
        elif skipped_now and not skipped_before:
            gained.append(skipped_now)
    layers_before = sum(old.length or 0 for old, _ in pairs if old)
    layers_now = sum(new.length or 0 for _, new in pairs if new)
    return len(gained) < len(lost) and sum(lost) - sum(gained) > layers_before - layers_now


def _projection_note(pairs: list[Pair]) -> str:
    """Returns a note on layers that stay, and start or stop counting, which no edit to them would explain."""
    removed = {old.name: old for old, new in pairs if old and not new}
    staying = [(old or removed.get(new.name), new) for old, new in pairs if new]  # one that has moved stays too
    note = ""
    for lengths, adverb in (((1, 0), "now"), ((0, 1), "no longer")):
        names = [new.label for old, new in staying if old and (old.length, new.length) == lengths]
        if names:
            note += f"; {listed(names, most=2)} {adverb} counts as a projection shortcut, which adds no depth"
    return note
