"""Pairs the layers of two models by what they are. Names only choose among layers that are alike."""

import itertools

from dl_depth.engine.figures.layers import Layer
from dl_depth.features.diff.ordering import Pair, all_facts, role_of

_CONTEXT = 64


def align(old: list[Layer], new: list[Layer]) -> list[Pair]:
    """Every layer of both, in order: paired, or with None where the other model lacks it."""
    start = _shared_run(old, new)
    end = _shared_run(old[start:][::-1], new[start:][::-1])
    if start == len(old) == len(new):
        return list(zip(old, new, strict=True))
    from dl_depth.features.diff.gotoh import best_pairs  # equal models need no numpy

    start, end = max(start - _CONTEXT, 0), max(end - _CONTEXT, 0)
    first, second = old[start : len(old) - end], new[start : len(new) - end]
    middle = best_pairs(first, second)
    for side in (0, 1):
        middle = _modules_kept_together(_modules_kept_together(middle, side)[::-1], side)[::-1]
    middle = _moved_norms_apart(middle)
    tail = zip(old[len(old) - end :], new[len(new) - end :], strict=True)
    return [*zip(old[:start], new, strict=False), *middle, *tail]


def _moved_norms_apart(pairs: list[Pair]) -> list[Pair]:
    """From pre-norm to post-norm, each norm takes the place of the next, which would hide that all have moved."""
    names = [{layer.name for pair in pairs if (layer := pair[side])} for side in (0, 1)]
    found: list[Pair] = []
    for old, new in pairs:
        is_other = old and new and old.kind == "norm" and role_of(old) != role_of(new)
        has_moved = is_other and old and new and old.name in names[1] and new.name in names[0]
        found += [(old, None), (None, new)] if has_moved else [(old, new)]
    return found


def _modules_kept_together(pairs: list[Pair], side: int) -> list[Pair]:
    """One gap is cheaper than two, so a module's last layers may have been paired with their twins in a later one."""
    pairs, last = list(pairs), 0
    for at, pair in enumerate(pairs):
        own, other = pair[side], pair[1 - side]
        if not own or not other:
            continue
        before, other_before = pairs[last][side], pairs[last][1 - side]
        gap, last = range(last + 1, at), at
        if not before or not other_before or other_before.holder != other.holder or before.holder == own.holder:
            continue
        for place in itertools.takewhile(lambda place: pairs[place][side], gap):
            twin = pairs[place][side]
            if twin and twin.holder == before.holder and all_facts(twin) == all_facts(own):
                pairs[place], pairs[at] = ((twin, other), (own, None)) if side == 0 else ((other, twin), (None, own))
                last = place
                break
    return pairs


def _shared_run(old: list[Layer], new: list[Layer]) -> int:
    are_equal = (a.name == b.name and all_facts(a) == all_facts(b) for a, b in zip(old, new, strict=False))
    return sum(itertools.takewhile(bool, are_equal))
