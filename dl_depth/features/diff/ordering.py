"""Puts layers in an order that follows the dataflow, so that the order in which code runs its branches is no change."""

from collections import defaultdict

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.graph.module_paths import ancestors
from dl_depth.features.diff.facts import all_facts, plain_settings

_LOOK_BACK = 6  # layers, to tell apart two terms of the same length


def in_flow_order(layers: list[Layer], outputs: list[str]) -> list[Layer]:
    """Returns the layers in the order in which a depth-first search from the outputs finishes them.

    It takes the parts of a concatenation in turn, and the terms of a sum longest first.
    """
    reached = _Dataflow(layers).search_from(outputs)
    followers = _place_unreached(layers, reached)
    ordered = followers[None]
    for name, layer in reached.items():
        ordered.append(layer)
        ordered += followers[name]
    return ordered


class _Dataflow:
    """A model's layers, with the length of the longest chain that ends at each."""

    def __init__(self, layers: list[Layer]) -> None:
        self._by_name = {layer.name: layer for layer in layers}
        self._heights: dict[str, int] = defaultdict(int)
        for layer in layers:
            self._heights[layer.name] = 1 + max((self._heights[name] for name in layer.inputs), default=0)

    def search_from(self, outputs: list[str]) -> dict[str, Layer]:
        """Returns the layers that lead to these outputs, each after all that it reads."""
        reached: dict[str, Layer] = {}
        opened = set()
        pending = outputs[::-1]
        while pending:
            name = pending[-1]
            layer = self._by_name.get(name)
            if layer and name not in opened:
                opened.add(name)
                pending += reversed(self._operands(layer))
                continue
            pending.pop()
            if layer:
                reached.setdefault(name, layer)
        return reached

    def _operands(self, layer: Layer) -> list[str]:
        """Returns the layer's inputs; if they commute, in an order that owes nothing to how they were written."""
        operands = layer.inputs
        if layer.kind not in ("sum", "multiply"):
            return operands
        has_ties = len({self._heights[name] for name in operands}) < len(operands)
        if has_ties:
            operands = sorted(operands, key=self._tie_breaker)
        return sorted(operands, key=lambda name: -self._heights[name])

    def _tie_breaker(self, name: str) -> tuple[list[str], list[str], str]:
        """Returns a key from a term's last few layers alone, so that an edit further up leaves the order as it is."""
        chain: list[Layer] = []
        while name in self._by_name and len(chain) < _LOOK_BACK:
            chain.append(self._by_name[name])
            name = max(chain[-1].inputs, key=self._heights.__getitem__, default="")
        kernels = [f"{layer.op}{plain_settings(layer).get('kernel_size')}" for layer in chain]
        last_with_weights = next((layer.name for layer in chain if layer.params), "")
        return kernels, [all_facts(layer) for layer in chain], last_with_weights


def _place_unreached(layers: list[Layer], reached: dict[str, Layer]) -> dict[str | None, list[Layer]]:
    """Returns the layers that reach no output, by the layer that they are to follow, or by None for the start.

    Each follows the last layer so far, in the same module, that does reach one.
    """
    followers: dict[str | None, list[Layer]] = defaultdict(list)
    if len(reached) == len(layers):
        return followers
    latest: dict[str, str] = {}  # by module
    for layer in layers:
        if layer.name in reached:
            latest.update(dict.fromkeys(ancestors(layer.module), layer.name))
        else:
            leader = next((latest[path] for path in ancestors(layer.module) if path in latest), None)
            followers[leader].append(layer)
    return followers
