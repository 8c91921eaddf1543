"""Changes that an ordinary input does not show: in epsilons, bounds and caps, and in the precision of products."""

from collections import Counter

from dl_depth.engine.figures.guards import CHANCE, EPSILON, THRESHOLD, Guard
from dl_depth.features.diff.result import Change
from dl_depth.features.profile.metrics import Architecture
from dl_depth.support.errors import listed
from dl_depth.support.records import grouped


def guard_changes(old: Architecture, new: Architecture) -> list[Change]:
    """Returns a change for each kind of guard of which one model has more, or others, wherever they stand."""
    before, after = _guards_by_kind(old, new)
    changes = []
    for kind in dict.fromkeys([*before, *after]):
        if kind == THRESHOLD:
            continue
        old_counts, new_counts = _count_values(before[kind]), _count_values(after[kind])
        gone, added = old_counts - new_counts, new_counts - old_counts
        if not gone and not added:
            continue
        if kind == CHANCE and not _is_another_chance(gone, added):
            continue
        guard = _odd_one(after[kind], added, before[kind]) or _odd_one(before[kind], gone, after[kind])
        assert guard
        source = guard.source if added else None
        detail = _describe(kind, gone, added)
        if not added and guard.source:
            detail += f", which was at {guard.source}"
        changes.append(Change("changed", guard.module, detail, source=source, beyond_run=True))
    return changes


def threshold_changes(old: Architecture, new: Architecture) -> list[Change]:
    """Returns a change if a number that chooses a branch is now another. One that comes or goes may only assert."""
    before, after = (guards[THRESHOLD] for guards in _guards_by_kind(old, new))
    was, now = ({guard.value for guard in guards} for guards in (before, after))
    if was <= now or now <= was:
        return []
    guard = next(guard for guard in after if guard.value not in was)
    detail = _describe(THRESHOLD, Counter(sorted(was - now)), Counter(sorted(now - was)))
    return [Change("changed", guard.module, detail, source=guard.source, beyond_run=True)]


def _guards_by_kind(old: Architecture, new: Architecture) -> tuple[dict[str, list[Guard]], ...]:
    """Returns the guards of each model, or none of either if they cannot be compared."""
    recorded = [model.behaviour.guards if model.behaviour else None for model in (old, new)]
    if None in recorded or not _are_recorded_alike(old, new):
        recorded = [[], []]
    return tuple(grouped(guards or [], lambda guard: guard.kind) for guards in recorded)


def _is_another_chance(gone: Counter[str], added: Counter[str]) -> bool:
    """Whether a rate has changed. One that only comes or goes may be a dropout on the other side.

    Some code gives the chance to keep and some the chance to drop, and a run tells those apart.
    """
    before, after = ({round(abs(float(rate) - 0.5), 6) for rate in rates} for rates in (gone, added))
    return bool(before and after) and before != after


def _are_recorded_alike(old: Architecture, new: Architecture) -> bool:
    """Whether both have a training pass, or neither. Guards and precisions are taken from that where there is one."""
    return bool(old.behaviour and old.behaviour.training) == bool(new.behaviour and new.behaviour.training)


def _count_values(guards: list[Guard]) -> Counter[str]:
    """Counts guards by their value. An epsilon counts once, since one norm may do the work of two."""
    counts = Counter(guard.value for guard in guards)
    if any(guard.kind == EPSILON for guard in guards):
        return Counter(counts.keys())
    return counts


def _odd_one(guards: list[Guard], values: Counter[str], others: list[Guard]) -> Guard | None:
    """Returns a guard with one of these values, preferring one that the other model lacks in that module."""
    known = {(guard.module, guard.value) for guard in others}
    candidates = [guard for guard in guards if guard.value in values]
    return min(candidates, key=lambda guard: (guard.module, guard.value) in known, default=None)


def _describe(kind: str, gone: Counter[str], added: Counter[str]) -> str:
    """Returns the change in words.

    >>> _describe("epsilon", Counter(["1e-06"]), Counter(["1e-05"])), _describe("bound", Counter(["6"]), Counter())
    ('epsilon 1e-06 to 1e-05', 'bound 6 removed')
    """
    was, now = listed(gone, most=3), listed(added, most=3)
    if gone and added:
        return f"{kind} {was} to {now}"
    return " ".join(filter(None, (kind, was or now, "removed" if gone else "added")))


def precision_changes(old: Architecture, new: Architecture) -> list[Change]:
    """Returns a change for each module whose products run in other dtypes, as after an autocast guard is removed."""
    before = old.behaviour.precision if old.behaviour else None
    after = new.behaviour.precision if new.behaviour else None
    if not before or not after or before == after or before.amp != after.amp or not _are_recorded_alike(old, new):
        return []
    old_modules = {layer.module for layer in old.layers if layer.macs}
    sources = {layer.module: layer.source for layer in new.layers if layer.macs and layer.module in old_modules}
    changes = []
    for module in sources:
        was, now = before.unusual.get(module, before.usual), after.unusual.get(module, after.usual)
        if was != now:
            detail = f"{was} to {now}" + (f" under {after.amp} autocast" if after.amp else "")
            changes.append(Change("changed", module, f"products in {detail}", source=sources[module], beyond_run=True))
    return changes
