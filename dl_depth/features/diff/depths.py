"""What each edit does to the paths: its share of the change in depth, and whether it loses a shortcut."""

import bisect
from collections import defaultdict

from dl_depth.engine.figures.depth.paths import PathCount
from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.graph.module_paths import common_module
from dl_depth.features.diff.edits import NEW, OLD, Edits
from dl_depth.features.diff.ordering import Pair
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.metrics import Architecture
from dl_depth.support.errors import listed


def _depth_parts(model: Architecture, paths: PathCount) -> tuple[dict[str, int], dict[str, float]]:
    """What each layer adds to the nominal depth, along one longest path, and to the effective depth."""
    by_name = {layer.name: layer for layer in model.layers}
    longest, names = {}, model.outputs
    while layer := by_name.get(max(names, key=lambda name: paths.longest_to(name) or 0, default="")):
        layer = by_name.get(layer.fused_with or "", layer)
        if layer.name in longest:
            break
        longest[layer.name], names = layer.length or 0, layer.inputs
    return longest, {name: share * (by_name[name].length or 0) for name, share in paths.shares().items()}


def with_depths(changes: list[Change], edits: Edits, old: Architecture, new: Architecture) -> list[Change]:
    """An edit also moves the share of paths through untouched layers. Those go to the nearest edit to the wiring."""
    if old.totals.effective_depth is None or new.totals.effective_depth is None:
        return [change._replace(nominal_depth=None, effective_depth=None) for change in changes]
    owner = {at: number for number, group in enumerate(edits.groups) for at in group}
    wiring = sorted(at for at in owner if at in edits.rewired or not edits.is_paired(at)) or sorted(owner)
    paths = [PathCount(model.layers, model.outputs) for model in (old, new)]
    parts = [_depth_parts(old, paths[OLD]), _depth_parts(new, paths[NEW])]
    changes = [
        change._replace(loses_shortcut=_loses_shortcut([edits.pairs[at] for at in group], paths))
        for change, group in zip(changes, edits.groups, strict=True)
    ]
    affected: dict[int, set[int]] = defaultdict(set)
    shares: list[list[float]] = [[0, 0.0] for _ in changes]
    for at, (a, b) in enumerate(edits.pairs):
        was, now = (layer.name if layer else "" for layer in (a, b))
        moved = [parts[NEW][n].get(now, 0) - parts[OLD][n].get(was, 0) for n in range(2)]
        if not any(moved):
            continue
        if not wiring:  # the layers are the same, but views or indexing between them differ
            if old.totals.effective_depth == new.totals.effective_depth:
                continue
            owner[at], wiring = 0, [at]
            changes, shares = [Change("rewired", b.module if b else "", "its paths differ")], [[0, 0.0]]
        is_own = at in owner and not (a and b and a.length == b.length)
        number = owner[at if is_own else _nearest(edits, wiring, at)]
        affected[number].add(at)
        shares[number] = [total + step for total, step in zip(shares[number], moved, strict=True)]
    for number, places in affected.items():
        pairs = [edits.pairs[at] for at in sorted(places.union(*edits.groups[number : number + 1]))]
        changes[number] = changes[number]._replace(detail=changes[number].detail + _projection_note(pairs))
    return [
        change._replace(nominal_depth=int(nominal), effective_depth=round(effective, 12) + 0.0)
        for change, (nominal, effective) in zip(changes, shares, strict=True)
    ]


def _nearest(edits: Edits, places: list[int], at: int) -> int:
    def closeness(place: int) -> tuple[int, int]:
        both = zip(edits.pairs[at], edits.pairs[place], strict=True)
        return max((len(common_module([a.module, b.module])) for a, b in both if a and b), default=0), -abs(place - at)

    index = bisect.bisect_left(places, at)
    return max(places[max(index - 1, 0) : index + 1], key=closeness)


def _skipped(layer: Layer | None, paths: PathCount) -> int:
    """How many weight layers the shortcut into this merge goes around."""
    if layer is None or layer.kind not in ("sum", "concatenation"):
        return 0
    every = (0 if name.startswith("<") else paths.longest_to(name) for name in layer.inputs)
    depths = [depth for depth in every if depth is not None]
    return max(depths, default=0) - min(depths, default=0)


def _loses_shortcut(pairs: list[Pair], paths: list[PathCount]) -> bool:
    """Removing a whole block loses its shortcut too, but leaves nothing that needed it."""
    spans = [(_skipped(old, paths[OLD]), _skipped(new, paths[NEW])) for old, new in pairs]
    before, after = ([span[side] for span in spans if span[side] and not span[1 - side]] for side in (OLD, NEW))
    was, now = (sum(layer.length or 0 for pair in pairs if (layer := pair[side])) for side in (OLD, NEW))
    return len(after) < len(before) and sum(before) - sum(after) > was - now


def _projection_note(pairs: list[Pair]) -> str:
    """A layer that stays may start or stop counting, which no edit to it would explain."""
    gone = {old.name: old for old, new in pairs if old and not new}
    pairs = [(old or gone.get(new.name), new) for old, new in pairs if new]  # one that has moved stays too
    notes = []
    for lengths, verb in (((1, 0), "now"), ((0, 1), "no longer")):
        if names := [b.label for a, b in pairs if a and b and (a.length, b.length) == lengths]:
            notes.append(f"; {listed(names, most=2)} {verb} counts as a projection shortcut, which adds no depth")
    return "".join(notes)
