"""Groups the differences between two aligned models into the edits that a person made."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator

from dl_depth.engine.figures.layers import Layer, input_name
from dl_depth.engine.figures.spelling import COMMUTATIVE
from dl_depth.engine.graph.module_paths import ancestors, outermost_outside
from dl_depth.features.diff.alignment import align
from dl_depth.features.diff.equivalence import without_unit_axes
from dl_depth.features.diff.ordering import Pair, all_facts, in_flow_order, own_facts
from dl_depth.features.diff.resizing import ShapeTrace
from dl_depth.features.profile.metrics import Architecture
from dl_depth.support.records import grouped

OLD, NEW = 0, 1


def _with_ends(model: Architecture) -> tuple[list[Layer], Layer]:
    """Layers that stand for the model's inputs and for its outputs, so that their edges are compared too."""
    inputs = [Layer(input_name(n), "", "input", "input", output_shape=[*it.shape]) for n, it in enumerate(model.inputs)]
    return inputs, Layer("<output>", "", "output", "output", inputs=model.outputs)


def _aligned(old: Architecture, new: Architecture) -> list[Pair]:
    """In the order of the dataflow, or in that in which layers ran if this pairs more of them with their namesakes.

    Feeding a head from another source moves whole blocks in the first order, and nothing in the second.
    """

    def namesakes(pairs: list[Pair]) -> int:
        return sum(bool(a and b and a.params and a.name == b.name and own_facts(a) == own_facts(b)) for a, b in pairs)

    by_flow = align(*(in_flow_order(model.layers, model.outputs) for model in (old, new)))
    by_name = {layer.name: layer for layer in new.layers}
    if namesakes(by_flow) == namesakes([(layer, by_name.get(layer.name)) for layer in old.layers]):
        return by_flow
    as_run = align(old.layers, new.layers)
    return as_run if namesakes(as_run) > namesakes(by_flow) and len(as_run) <= len(by_flow) else by_flow


class Edits:
    """`pairs` are the aligned layers. `groups` holds, for each edit, the positions of its pairs."""

    def __init__(self, old: Architecture, new: Architecture) -> None:
        (old_inputs, old_end), (new_inputs, new_end) = _with_ends(old), _with_ends(new)
        self.pairs: list[Pair] = [
            *itertools.zip_longest(old_inputs, new_inputs),
            *map(without_unit_axes, _aligned(old, new)),
            (old_end, new_end),
        ]
        self._at = [{layer.name: at for at, layer in self.layers(side)} for side in (OLD, NEW)]
        self._knows_order = new.returned is not None
        # For each model, the modules of which the other has some layer.
        self.shared = [
            {"", *(path for at, layer in self.layers(side) if self.is_paired(at) for path in ancestors(layer.module))}
            for side in (OLD, NEW)
        ]
        self.new_paths = self._find_new_paths()
        self.rewired = set(self._find_rewired())
        touched = [at for at, (a, b) in enumerate(self.pairs) if not a or not b or all_facts(a) != all_facts(b)]
        self._parent = {at: at for at in sorted({*touched, *self.rewired})}
        for first, second in ShapeTrace(self.pairs, self.sources).links:
            self._join(first, second)
        for side in (OLD, NEW):
            self._join_unpaired(side)
        self._join_replacements()
        self._join_moves()
        self._join_unexplained()
        self.groups = list(grouped(self._parent, self._root).values())

    def layers(self, side: int) -> Iterator[tuple[int, Layer]]:
        return ((at, layer) for at, pair in enumerate(self.pairs) if (layer := pair[side]))

    def is_paired(self, at: int) -> bool:
        return all(self.pairs[at])

    def sources(self, at: int) -> list[int]:
        return self.feeding(at, OLD) + self.feeding(at, NEW)

    def feeding(self, at: int, side: int) -> list[int]:
        layer = self.pairs[at][side]
        return [self._at[side][name] for name in layer.inputs if name in self._at[side]] if layer else []

    def _root(self, at: int) -> int:
        while self._parent[at] != at:
            self._parent[at] = self._parent[self._parent[at]]
            at = self._parent[at]
        return at

    def _join(self, first: int, second: int) -> None:
        self._parent[self._root(first)] = self._root(second)

    def _find_new_paths(self) -> dict[str, str]:
        """Where each old module is now, if any of its layers is left. Layers with weights are the surest guide."""
        found = {"": ""}
        for old, new in sorted(self.pairs, key=lambda pair: not getattr(pair[OLD], "params", 0)):
            if old and new and old.module not in found:
                for was, now in zip(ancestors(old.module), ancestors(new.module), strict=False):
                    found.setdefault(was, now)
        return found

    def _find_rewired(self) -> Iterator[int]:
        """Pairs that read a paired layer in one model which nothing added or removed passes on to them in the other."""
        passed_on: dict[int, set[int]] = {}
        for at in range(len(self.pairs)):
            direct = [self.feeding(at, side) for side in (OLD, NEW)]
            reached = [
                {origin for producer in own for origin in passed_on.get(producer, (producer,))} for own in direct
            ]
            unmatched = (
                producer for side in (OLD, NEW) for producer in direct[side] if producer not in reached[1 - side]
            )
            if not self.is_paired(at):
                passed_on[at] = reached[OLD] | reached[NEW]
            elif self._is_swapped(at, *direct) or any(map(self.is_paired, unmatched)):
                yield at

    def _is_swapped(self, at: int, old: list[int], new: list[int]) -> bool:
        """As in `a - b` and `b - a`."""
        layer = self.pairs[at][NEW]
        is_ordered = self._knows_order and layer is not None and layer.op not in COMMUTATIVE
        return is_ordered and old != new and sorted(old) == sorted(new)

    def _join_unpaired(self, side: int) -> None:
        """A module that only one model has is an edit. Loose layers make one with those that they touch."""
        modules = {at: layer.module for at, layer in self.layers(side) if not self.is_paired(at)}
        units = {at: outermost_outside(module, self.shared[side]) for at, module in modules.items()}
        members = grouped(units, units.__getitem__)
        blocks = {unit for unit, own in members.items() if unit and len({modules[at] for at in own}) > 1}
        for at, unit in units.items():
            if unit:
                self._join(at, members[unit][0])
            for producer in self.feeding(at, side):
                # A functional layer in the parent belongs with the block before it.
                if producer in units and (unit not in blocks or (units[producer] and units[producer] not in blocks)):
                    self._join(at, producer)

    def _join_replacements(self) -> None:
        """Layers removed and added at one place, and a layer rewired to a neighbouring edit."""
        for at in self._parent:
            if at - 1 in self._parent and not self.is_paired(at) and not self.is_paired(at - 1):
                if (self.pairs[at][OLD] is None) != (self.pairs[at - 1][OLD] is None):
                    self._join(at, at - 1)
            elif at in self.rewired:
                for producer in self.sources(at):
                    if producer in self.rewired or not self.is_paired(producer):
                        self._join(at, producer)

    def _join_moves(self) -> None:
        """The same layer removed here and added there, inside one module."""
        removed: dict[Hashable, list[int]] = defaultdict(list)
        for side in (OLD, NEW):
            for at, layer in self.layers(side):
                if not self.is_paired(at):
                    key = (self.new_paths.get(layer.holder) if side == OLD else layer.holder, own_facts(layer))
                    if side == OLD:
                        removed[key].append(at)
                    elif removed[key]:
                        self._join(at, removed[key].pop())

    def _join_unexplained(self) -> None:
        """Shapes that changed for no visible reason, such as a router's indices, go with an edit in their module."""

        def is_edited(at: int) -> bool:
            old, new = self.pairs[at]
            return not old or not new or at in self.rewired or own_facts(old) != own_facts(new)

        edited = {self._root(at) for at in self._parent if is_edited(at)}
        nearby: dict[str, int] = {}
        for at in sorted(self._parent, key=lambda at: self._root(at) not in edited):
            if layer := self.pairs[at][NEW]:
                places = ancestors(layer.module)[:-1][:2] or [""]
                neighbour = next((nearby[place] for place in places if place in nearby), None)
                if neighbour is not None and self._root(at) not in edited:
                    self._join(at, neighbour)
                if is_edited(at) or self._root(at) not in edited:
                    nearby.update(dict.fromkeys(places, at))
