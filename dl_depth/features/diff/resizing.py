"""Traces each changed shape back to the layer that changed it, axis by axis.

Layers that adapt to a new width are part of the edit that set it. A change of resolution also reaches every later
layer, but other edits made there stay edits of their own.
"""

from collections.abc import Callable, Iterable, Sequence

from dl_depth.engine.figures.layers import Layer
from dl_depth.features.diff.ordering import Pair, all_facts, own_facts, plain_settings

Axis = tuple[int, int]  # its number, and the rank
Incoming = list[tuple[Axis, int]]  # the changed axes of a layer's inputs, with their origins
_WIDTHS_IN, _WIDTHS_OUT = {"in_channels", "in_features"}, {"out_channels", "out_features"}


def _changed_settings(old: Layer, new: Layer) -> set[str]:
    before, after = plain_settings(old), plain_settings(new)
    return {key for key in before | after if before.get(key) != after.get(key)}


def only_adapts(old: Layer, new: Layer) -> bool:
    """Whether it differs as a layer must when its input gets another width."""
    changed = _changed_settings(old, new)
    return old.op == new.op and changed <= _WIDTHS_IN and (bool(changed) or not new.settings)


def _changed_axes(old: Layer, new: Layer) -> set[Axis]:
    before, after = old.output_shape or [], new.output_shape or []
    return {(axis, len(after)) for axis, size in enumerate(after) if len(before) != len(after) or before[axis] != size}


class ShapeTrace:
    """`links` joins the positions that belong to one edit. `feeding` gives a position's producers in both models."""

    def __init__(self, pairs: Sequence[Pair], feeding: Callable[[int], list[int]]) -> None:
        self.links: list[tuple[int, int]] = []
        self._origins: list[dict[Axis, int]] = []  # for each position, where each changed axis of its output changed
        self._widening: set[int] = set()  # origins that changed a width, and not only a resolution
        for at, (old, new) in enumerate(pairs):
            producers = [producer for producer in feeding(at) if producer < at]
            incoming = [item for producer in producers for item in self._origins[producer].items()]
            unpaired = [producer for producer in producers if not all(pairs[producer])]
            inherited = dict(incoming)
            if not old or not new:
                self._link(at, self._of_widths(incoming))
                self._origins.append({axis: origin for axis, origin in incoming if origin not in self._widening})
                continue
            is_following = own_facts(old) == own_facts(new) and all_facts(old) != all_facts(new)
            cause = (self._follower if is_following else self._edited)(at, old, new, incoming, unpaired)
            self._origins.append({axis: inherited.get(axis, cause) for axis in _changed_axes(old, new)})

    def _link(self, at: int, others: Iterable[int]) -> None:
        self.links += ((at, other) for other in others)

    def _of_widths(self, incoming: Incoming) -> list[int]:
        return [origin for _, origin in incoming if origin in self._widening]

    def _follower(self, at: int, old: Layer, new: Layer, incoming: Incoming, unpaired: list[int]) -> int:
        """A layer whose shape only follows its input's goes with the cause of that, which is returned."""
        inherited = dict(incoming)
        self.links += ((origin, inherited[axis]) for axis, origin in incoming)  # terms that changed alike
        if unpaired and not (incoming and _changed_axes(old, new) <= inherited.keys()):
            self._link(at, unpaired)
            if len(old.inputs) != len(new.inputs):  # a part of a concatenation
                self._widening.add(unpaired[0])
            return unpaired[0]
        cause = [*self._of_widths(incoming), *(origin for _, origin in incoming), at][0]
        self._link(at, [cause])
        return cause

    def _edited(self, at: int, old: Layer, new: Layer, incoming: Incoming, unpaired: list[int]) -> int:
        """A layer with other settings is its own cause, and goes with an earlier edit only if it took a new width."""
        settings = _changed_settings(old, new)
        has_resized_weights = old.params != new.params and not new.settings  # a norm, say
        if settings & _WIDTHS_IN or has_resized_weights:
            self._link(at, self._of_widths(incoming) or unpaired or [origin for _, origin in incoming])
        if settings & _WIDTHS_OUT or has_resized_weights:
            self._widening.add(at)
        return at
