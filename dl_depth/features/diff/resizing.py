"""Traces each changed shape back to the layer that changed it, axis by axis.

Layers that adapt to a new width are part of the edit that set it. A change of resolution also reaches every later
layer, but other edits made there stay edits of their own.
"""

from collections.abc import Callable, Iterable, Sequence

from dl_depth.engine.figures.layers import Layer
from dl_depth.features.diff.facts import Pair, all_facts, chosen_facts, plain_settings

Axis = tuple[int, int]  # its number, and the tensor's rank
Incoming = list[tuple[Axis, int]]  # the changed axes of a layer's inputs, with the position where each changed
_WIDTHS_IN = {"in_channels", "in_features"}
_WIDTHS_OUT = {"out_channels", "out_features"}


def only_adapts(old: Layer, new: Layer) -> bool:
    """Whether the layer differs only as it must when its input gets another width."""
    changed = _changed_settings(old, new)
    if old.op != new.op or not changed <= _WIDTHS_IN:
        return False
    return bool(changed) or not new.settings  # a norm has no settings to show its width


def _changed_settings(old: Layer, new: Layer) -> set[str]:
    before, after = plain_settings(old), plain_settings(new)
    return {key for key in before | after if before.get(key) != after.get(key)}


def _changed_axes(old: Layer, new: Layer) -> set[Axis]:
    """Returns the axes of the new output whose size has changed: all of them, if its rank has."""
    before, after = old.output_shape or [], new.output_shape or []
    return {(axis, len(after)) for axis, size in enumerate(after) if len(before) != len(after) or before[axis] != size}


class ShapeTrace:
    """Finds the positions among `pairs` whose shapes changed because of one edit. `links` joins those, two by two.

    `producers_of` gives the positions that feed a position, in both models.
    """

    def __init__(self, pairs: Sequence[Pair], producers_of: Callable[[int], list[int]]) -> None:
        self.links: list[tuple[int, int]] = []
        self._origins: list[dict[Axis, int]] = []  # for each position, where each changed axis of its output changed
        self._widening: set[int] = set()  # origins that changed a width, and not only a resolution
        for at, (old, new) in enumerate(pairs):
            producers = [producer for producer in producers_of(at) if producer < at]
            incoming = [item for producer in producers for item in self._origins[producer].items()]
            if not old or not new:
                self._link(at, self._width_origins(incoming))
                self._origins.append({axis: origin for axis, origin in incoming if origin not in self._widening})
                continue
            unpaired = [producer for producer in producers if not all(pairs[producer])]
            if chosen_facts(old) == chosen_facts(new) and all_facts(old) != all_facts(new):
                cause = self._link_follower(at, old, new, incoming, unpaired)
            else:
                self._link_edited(at, old, new, incoming, unpaired)
                cause = at
            inherited = dict(incoming)
            self._origins.append({axis: inherited.get(axis, cause) for axis in _changed_axes(old, new)})

    def _link(self, at: int, others: Iterable[int]) -> None:
        self.links += ((at, other) for other in others)

    def _width_origins(self, incoming: Incoming) -> list[int]:
        return [origin for _, origin in incoming if origin in self._widening]

    def _link_follower(self, at: int, old: Layer, new: Layer, incoming: Incoming, unpaired: list[int]) -> int:
        """Links a layer whose shape only follows its input's to the cause of that, and returns the cause."""
        inherited = dict(incoming)
        self.links += ((origin, inherited[axis]) for axis, origin in incoming)  # terms that changed alike
        is_explained = bool(incoming) and _changed_axes(old, new) <= inherited.keys()
        if unpaired and not is_explained:
            self._link(at, unpaired)
            if len(old.inputs) != len(new.inputs):  # a part of a concatenation
                self._widening.add(unpaired[0])
            return unpaired[0]
        causes = self._width_origins(incoming) or [origin for _, origin in incoming] or [at]
        self._link(at, causes[:1])
        return causes[0]

    def _link_edited(self, at: int, old: Layer, new: Layer, incoming: Incoming, unpaired: list[int]) -> None:
        """Links a layer that is its own cause to an earlier edit, but only if it took a new width from that."""
        settings = _changed_settings(old, new)
        has_resized_weights = old.params != new.params and not new.settings  # a norm, say
        if settings & _WIDTHS_IN or has_resized_weights:
            self._link(at, self._width_origins(incoming) or unpaired or [origin for _, origin in incoming])
        if settings & _WIDTHS_OUT or has_resized_weights:
            self._widening.add(at)
