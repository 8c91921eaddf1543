"""Pairs the layers of two models by what they are. Names only choose among layers that are alike."""

from dl_depth.engine.figures.layers import Layer
from dl_depth.features.diff.facts import NEW, OLD, Pair, all_facts, role_of

_CONTEXT = 64  # equal layers before and after the differences, which are aligned with those


def align(old: list[Layer], new: list[Layer]) -> list[Pair]:
    """Returns every layer of both models, in order: paired, or with None where the other model lacks it."""
    start = common_prefix(old, new)
    if start == len(old) == len(new):
        return list(zip(old, new, strict=True))
    from dl_depth.features.diff.gotoh import best_pairs  # equal models need no numpy

    end = common_prefix(old[start:][::-1], new[start:][::-1])
    start = max(start - _CONTEXT, 0)
    end = max(end - _CONTEXT, 0)
    old_stop, new_stop = len(old) - end, len(new) - end
    middle = best_pairs(old[start:old_stop], new[start:new_stop])
    for side in (OLD, NEW):
        middle = _keep_modules_together(middle, side)
        middle = _keep_modules_together(middle[::-1], side)[::-1]
    head = zip(old[:start], new[:start], strict=True)
    tail = zip(old[old_stop:], new[new_stop:], strict=True)
    return [*head, *_unpair_moved_norms(middle), *tail]


def common_prefix(old: list[Layer], new: list[Layer]) -> int:
    """Returns how many layers at the start are the same in both, names included."""
    for count, (before, after) in enumerate(zip(old, new, strict=False)):
        if before.name != after.name or all_facts(before) != all_facts(after):
            return count
    return min(len(old), len(new))


def _unpair_moved_norms(pairs: list[Pair]) -> list[Pair]:
    """Returns the pairs, with two norms parted if each of them stands elsewhere in the other model.

    From pre-norm to post-norm, each norm takes the place of the next, which would hide that all have moved.
    """
    old_names = {old.name for old, _ in pairs if old}
    new_names = {new.name for _, new in pairs if new}

    def have_moved(old: Layer, new: Layer) -> bool:
        return old.kind == "norm" and role_of(old) != role_of(new) and old.name in new_names and new.name in old_names

    found: list[Pair] = []
    for old, new in pairs:
        if old and new and have_moved(old, new):
            found += [(old, None), (None, new)]
        else:
            found.append((old, new))
    return found


def _keep_modules_together(pairs: list[Pair], side: int) -> list[Pair]:
    """Returns the pairs, mended where one module of the other model is paired with parts of two on this side.

    One gap is cheaper than two, so a module's last layers may have been paired with their twins in a later one.
    """
    pairs = list(pairs)
    last_paired = 0
    for at, pair in enumerate(pairs):
        layer, partner = pair[side], pair[1 - side]
        if not layer or not partner:
            continue
        previous, previous_partner = pairs[last_paired][side], pairs[last_paired][1 - side]
        gap = range(last_paired + 1, at)
        last_paired = at
        if not previous or not previous_partner:
            continue
        if previous_partner.holder != partner.holder or previous.holder == layer.holder:
            continue
        for place in gap:
            twin = pairs[place][side]
            if not twin:
                break
            if twin.holder == previous.holder and all_facts(twin) == all_facts(layer):
                pairs[place] = _pair(side, twin, partner)
                pairs[at] = _pair(side, layer, None)
                last_paired = place
                break
    return pairs


def _pair(side: int, layer: Layer, partner: Layer | None) -> Pair:
    return (layer, partner) if side == OLD else (partner, layer)
