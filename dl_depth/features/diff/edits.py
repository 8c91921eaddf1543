"""Groups the differences between two aligned models into the edits that a person made."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator

from dl_depth.engine.figures.layers import Layer, input_name
from dl_depth.engine.figures.spelling import COMMUTATIVE
from dl_depth.engine.graph.module_paths import ancestors, outermost_outside
from dl_depth.features.diff.alignment import align
from dl_depth.features.diff.equivalence import without_unit_axes
from dl_depth.features.diff.facts import NEW, OLD, Pair, all_facts, chosen_facts
from dl_depth.features.diff.ordering import in_flow_order
from dl_depth.features.diff.resizing import ShapeTrace
from dl_depth.features.profile.metrics import Architecture
from dl_depth.support.records import grouped


def _pair_up(old: Architecture, new: Architecture) -> list[Pair]:
    """Returns the aligned layers, between layers that stand for inputs and outputs so that those edges count too."""
    return [
        *itertools.zip_longest(_input_layers(old), _input_layers(new)),
        *map(without_unit_axes, _align_in_best_order(old, new)),
        (_output_layer(old), _output_layer(new)),
    ]


def _input_layers(model: Architecture) -> list[Layer]:
    return [
        Layer(input_name(number), "", "input", "input", output_shape=list(tensor.shape))
        for number, tensor in enumerate(model.inputs)
    ]


def _output_layer(model: Architecture) -> Layer:
    return Layer("<output>", "", "output", "output", inputs=model.outputs)


def _align_in_best_order(old: Architecture, new: Architecture) -> list[Pair]:
    """Aligns the layers in the order of the dataflow, or in that in which they ran if this pairs more namesakes.

    Feeding a head from another source moves whole blocks in the first order, and nothing in the second.
    """
    by_flow = align(in_flow_order(old.layers, old.outputs), in_flow_order(new.layers, new.outputs))
    new_by_name = {layer.name: layer for layer in new.layers}
    by_name: list[Pair] = [(layer, new_by_name.get(layer.name)) for layer in old.layers]
    if _count_namesakes(by_flow) == _count_namesakes(by_name):
        return by_flow
    as_run = align(old.layers, new.layers)
    if _count_namesakes(as_run) > _count_namesakes(by_flow) and len(as_run) <= len(by_flow):
        return as_run
    return by_flow


def _count_namesakes(pairs: list[Pair]) -> int:
    """Returns how many layers with weights are paired with an equal one of the same name."""
    return sum(
        old.name == new.name and chosen_facts(old) == chosen_facts(new)
        for old, new in pairs
        if old and new and old.params
    )


class Edits:
    """Two models side by side, and the edits that lead from one to the other.

    `pairs` are the aligned layers, and `at` always means a position among them. `groups` holds the positions of each
    edit. They are found by union-find: each position that differs starts alone, and the `_join` methods merge them.
    """

    def __init__(self, old: Architecture, new: Architecture) -> None:
        self.pairs = _pair_up(old, new)
        self._positions = [{layer.name: at for at, layer in self._layers(side)} for side in (OLD, NEW)]
        self._knows_order_of_operands = new.age.has_traits
        # For each model, the modules of which the other has some layer.
        self.shared_modules = [self._find_shared_modules(side) for side in (OLD, NEW)]
        self.new_paths = self._find_new_paths()
        self.rewired = set(self._find_rewired())

        differing = {at for at, pair in enumerate(self.pairs) if _differs(pair)}
        self._parent = {at: at for at in sorted(differing | self.rewired)}
        for first, second in ShapeTrace(self.pairs, self.producers).links:
            self._join(first, second)
        for side in (OLD, NEW):
            self._join_unpaired(side)
        self._join_replacements()
        self._join_moves()
        self._join_idle_weights()
        self._join_unexplained()
        self.groups = list(grouped(self._parent, self._root).values())

    def is_paired(self, at: int) -> bool:
        """Whether both models have this layer."""
        return all(self.pairs[at])

    def layer_named(self, name: str, side: int) -> Layer | None:
        """Returns the layer or the input that has this name in one of the models."""
        at = self._positions[side].get(name)
        return None if at is None else self.pairs[at][side]

    def producers(self, at: int) -> list[int]:
        """Returns the positions that feed this one in the old model, and then those in the new."""
        return self._producers_in(OLD, at) + self._producers_in(NEW, at)

    def _producers_in(self, side: int, at: int) -> list[int]:
        layer = self.pairs[at][side]
        if layer is None:
            return []
        positions = self._positions[side]
        return [positions[name] for name in layer.inputs if name in positions]

    def _layers(self, side: int) -> Iterator[tuple[int, Layer]]:
        """Yields one model's layers, with their positions."""
        return ((at, layer) for at, pair in enumerate(self.pairs) if (layer := pair[side]))

    def _root(self, at: int) -> int:
        while self._parent[at] != at:
            self._parent[at] = self._parent[self._parent[at]]
            at = self._parent[at]
        return at

    def _join(self, first: int, second: int) -> None:
        self._parent[self._root(first)] = self._root(second)

    def _find_shared_modules(self, side: int) -> set[str]:
        modules = {""}
        for at, layer in self._layers(side):
            if self.is_paired(at):
                modules.update(ancestors(layer.module))
        return modules

    def _find_new_paths(self) -> dict[str, str]:
        """Returns where each old module is now, if any of its layers is left. Those with weights are the best guide."""
        paired = [(old, new) for old, new in self.pairs if old and new]
        found = {"": ""}
        for old, new in sorted(paired, key=lambda pair: not pair[OLD].params):
            if old.module not in found:
                for was, now in zip(ancestors(old.module), ancestors(new.module), strict=False):
                    found.setdefault(was, now)
        return found

    def _find_rewired(self) -> Iterator[int]:
        """Yields the paired layers that read other layers than before.

        A producer that still reaches one, through layers that were added or removed, is no other.
        """
        passed_on: dict[int, set[int]] = {}  # for each unpaired layer, the paired ones behind it

        def behind(producers: list[int]) -> set[int]:
            return {origin for producer in producers for origin in passed_on.get(producer, (producer,))}

        for at in range(len(self.pairs)):
            old_producers, new_producers = self._producers_in(OLD, at), self._producers_in(NEW, at)
            old_origins, new_origins = behind(old_producers), behind(new_producers)
            if not self.is_paired(at):
                passed_on[at] = old_origins | new_origins
                continue
            unmatched = (set(old_producers) - new_origins) | (set(new_producers) - old_origins)
            if self._has_swapped_operands(at, old_producers, new_producers) or any(map(self.is_paired, unmatched)):
                yield at

    def _has_swapped_operands(self, at: int, old: list[int], new: list[int]) -> bool:
        """Whether it reads the same layers in another order that matters, as in `a - b` and `b - a`."""
        layer = self.pairs[at][NEW]
        is_ordered = self._knows_order_of_operands and layer is not None and layer.op not in COMMUTATIVE
        return is_ordered and old != new and sorted(old) == sorted(new)

    def _join_unpaired(self, side: int) -> None:
        """Makes one edit of each module that only this model has, and joins loose layers to those that they touch."""
        modules = {at: layer.module for at, layer in self._layers(side) if not self.is_paired(at)}
        # The outermost module around each that the other model lacks, if any.
        units = {at: outermost_outside(module, self.shared_modules[side]) for at, module in modules.items()}
        members = grouped(units, units.__getitem__)
        blocks = {unit for unit, places in members.items() if unit and len({modules[at] for at in places}) > 1}
        for at, unit in units.items():
            if unit:
                self._join(at, members[unit][0])
            for producer in self._producers_in(side, at):
                if producer not in units:
                    continue
                # A functional layer in the parent belongs with the block before it, and not with the one after.
                follows_single_module = units[producer] and units[producer] not in blocks
                if unit not in blocks or follows_single_module:
                    self._join(at, producer)

    def _join_replacements(self) -> None:
        """Joins layers that were removed and added at one place, and a rewired layer to a neighbouring edit."""
        for at in self._parent:
            previous = at - 1
            if previous in self._parent and not self.is_paired(at) and not self.is_paired(previous):
                if (self.pairs[at][OLD] is None) != (self.pairs[previous][OLD] is None):
                    self._join(at, previous)
            elif at in self.rewired:
                for producer in self.producers(at):
                    if producer in self.rewired or not self.is_paired(producer):
                        self._join(at, producer)

    def _join_moves(self) -> None:
        """Joins a layer that was removed to an equal one that was added inside the same module."""
        removed: dict[Hashable, list[int]] = defaultdict(list)
        for at, layer in self._layers(OLD):
            if not self.is_paired(at):
                removed[self.new_paths.get(layer.holder), chosen_facts(layer)].append(at)
        for at, layer in self._layers(NEW):
            if not self.is_paired(at) and (twins := removed[layer.holder, chosen_facts(layer)]):
                self._join(at, twins.pop())

    def _join_idle_weights(self) -> None:
        """Joins a layer that no longer runs to the row for the weights that it leaves unused."""
        removed = {layer.module: at for at, layer in self._layers(OLD) if layer.params and not self.is_paired(at)}
        for at, layer in self._layers(NEW):
            if layer.kind == "unused" and not self.is_paired(at) and layer.module in removed:
                self._join(at, removed[layer.module])

    def _join_unexplained(self) -> None:
        """Joins shapes that changed for no visible reason, such as a router's indices, to an edit in their module."""
        edited = {self._root(at) for at in self._parent if self._is_edited(at)}
        nearby: dict[str, int] = {}  # a position in each module
        for at in sorted(self._parent, key=lambda at: self._root(at) not in edited):
            layer = self.pairs[at][NEW]
            if layer is None:
                continue
            modules = ancestors(layer.module)[:-1][:2] or [""]  # its own, and the one around that
            neighbour = next((nearby[module] for module in modules if module in nearby), None)
            if neighbour is not None and self._root(at) not in edited:
                self._join(at, neighbour)
            if self._is_edited(at) or self._root(at) not in edited:
                nearby.update(dict.fromkeys(modules, at))

    def _is_edited(self, at: int) -> bool:
        """Whether more than its shape differs."""
        old, new = self.pairs[at]
        return not old or not new or at in self.rewired or chosen_facts(old) != chosen_facts(new)


def _differs(pair: Pair) -> bool:
    old, new = pair
    return not old or not new or all_facts(old) != all_facts(new)
