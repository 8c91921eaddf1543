"""Traces each changed shape back to the layer that changed it, axis by axis.

Layers that adapt to a new width are part of the edit that set it. A change of resolution also reaches every later
layer, but other edits made there stay edits of their own.
"""

from collections.abc import Callable, Iterator, Sequence

from dl_depth.analysis.layers import Layer
from dl_depth.gate.ordering import Pair, all_facts, own_facts, plain_settings

_WIDTHS_IN, _WIDTHS_OUT = {"in_channels", "in_features"}, {"out_channels", "out_features"}


def _changed_settings(old: Layer, new: Layer) -> set[str]:
    before, after = plain_settings(old), plain_settings(new)
    return {key for key in before | after if before.get(key) != after.get(key)}


def only_adapts(old: Layer, new: Layer) -> bool:
    """Whether it differs as a layer must when its input gets another width."""
    changed = _changed_settings(old, new)
    return old.op == new.op and changed <= _WIDTHS_IN and (bool(changed) or not new.settings)


def _changed_axes(old: Layer, new: Layer) -> set[tuple[int, int]]:
    """Each as its number and the rank."""
    before, after = old.output_shape or [], new.output_shape or []
    return {(axis, len(after)) for axis, size in enumerate(after) if len(before) != len(after) or before[axis] != size}


def linked_by_shapes(pairs: Sequence[Pair], feeding: Callable[[int], list[int]]) -> Iterator[tuple[int, int]]:
    """Positions that belong to one edit. `feeding` gives a position's sources in both models."""
    origins: list[dict[tuple[int, int], int]] = []  # for each changed axis of each position's output
    widening: set[int] = set()
    for at, (old, new) in enumerate(pairs):
        sources = [source for source in feeding(at) if source < at]
        incoming = [(axis, origin) for source in sources for axis, origin in origins[source].items()]
        inherited = dict(incoming)
        if not old or not new:
            yield from ((at, origin) for _, origin in incoming if origin in widening)
            origins.append({axis: origin for axis, origin in inherited.items() if origin not in widening})
            continue
        unpaired = [source for source in sources if not all(pairs[source])]
        axes, settings = _changed_axes(old, new), _changed_settings(old, new)
        is_passive = own_facts(old) == own_facts(new)
        is_resized = settings & _WIDTHS_IN or (old.params != new.params and not new.settings)
        if is_passive and all_facts(old) != all_facts(new):
            # A new or lost layer is the cause of what no earlier change accounts for.
            is_explained = incoming and (axes <= inherited.keys() or not unpaired)
            cause = None if is_explained or not unpaired else unpaired[0]
            cause = cause or next(
                (origin for _, origin in incoming if origin in widening), incoming[0][1] if incoming else at
            )
            yield from ((at, source) for source in (cause, *(() if is_explained else unpaired)))
            yield from ((origin, inherited[axis]) for axis, origin in incoming)  # terms that changed alike
            widening.update([cause] * (len(old.inputs) != len(new.inputs) and not is_explained))
        else:
            cause = at
            if is_resized:
                causes = (
                    [origin for _, origin in incoming if origin in widening]
                    or unpaired
                    or [origin for _, origin in incoming]
                )
                yield from ((at, origin) for origin in causes)
            widening.update([at] * bool(settings & _WIDTHS_OUT or (is_resized and not new.settings)))
        origins.append({axis: inherited.get(axis, cause) for axis in axes})
