"""Puts layers in an order that follows the dataflow, so that the order in which code runs its branches is no change."""

import re
from collections import defaultdict
from typing import Any

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.graph.module_paths import ancestors

Pair = tuple[Layer | None, Layer | None]  # in the old model and the new

USUAL_SETTINGS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "transposed": False}
_LOOK_BACK = 6


def plain_settings(layer: Layer) -> dict[str, Any]:
    """Without the usual values, and with a size that is the same on every axis given once."""
    once = {name: it[0] if isinstance(it, list) and len(set(it)) == 1 else it for name, it in layer.settings.items()}
    return {name: item for name, item in once.items() if item != USUAL_SETTINGS.get(name)}


def own_facts(layer: Layer) -> str:
    """What was chosen for this layer, as against what follows from the size of its input."""
    settings = sorted(plain_settings(layer).items()) if layer.kind != "matmul" else ()
    return repr((layer.kind, layer.op, layer.params, settings))


def all_facts(layer: Layer) -> str:
    return repr((own_facts(layer), layer.macs, layer.output_shape))


def role_of(layer: Layer) -> str:
    """Its path without the numbers of blocks, which shift. This tells apart layers that are alike by chance."""
    return re.sub(r"[0-9]+(?=\.)|(?<![^.])[0-9]+$", "", layer.module)


def in_flow_order(layers: list[Layer], outputs: list[str]) -> list[Layer]:
    """Depth first from the outputs: the parts of a concatenation in turn, the terms of a sum longest first."""
    by_name = {layer.name: layer for layer in layers}
    height: dict[str, int] = defaultdict(int)
    for layer in layers:
        height[layer.name] = 1 + max((height[name] for name in layer.inputs), default=0)

    def likeness(name: str) -> tuple[list[str], list[str], str]:
        """Breaks ties by the last few layers alone, so that an edit further up leaves the order as it is."""
        chain: list[Layer] = []
        while name in by_name and len(chain) < _LOOK_BACK:
            chain.append(by_name[name])
            name = max(chain[-1].inputs, key=height.__getitem__, default="")
        kernels = [f"{layer.op}{plain_settings(layer).get('kernel_size')}" for layer in chain]
        return kernels, list(map(all_facts, chain)), next((layer.name for layer in chain if layer.params), "")

    def operands(layer: Layer) -> list[str]:
        if layer.kind not in ("sum", "multiply"):
            return layer.inputs
        is_tied = len({height[name] for name in layer.inputs}) < len(layer.inputs)
        return sorted(sorted(layer.inputs, key=likeness) if is_tied else layer.inputs, key=lambda name: -height[name])

    reached: dict[str, Layer] = {}
    pending, opened = outputs[::-1], set()
    while pending:
        name = pending[-1]
        if name in by_name and name not in opened:
            opened.add(name)
            pending += reversed(operands(by_name[name]))
        elif pending.pop() in by_name:
            reached.setdefault(name, by_name[name])
    followers = _off_the_paths(layers, reached)
    return followers[None] + [layer for name, first in reached.items() for layer in (first, *followers[name])]


def _off_the_paths(layers: list[Layer], reached: dict[str, Layer]) -> dict[str | None, list[Layer]]:
    """Each layer that reaches no output stands after the last one so far, in the same module, that does."""
    followers: dict[str | None, list[Layer]] = defaultdict(list)
    if len(reached) < len(layers):
        latest: dict[str, str] = {}
        for layer in layers:
            if layer.name in reached:
                latest.update(dict.fromkeys(ancestors(layer.module), layer.name))
            else:
                leader = next((latest[path] for path in ancestors(layer.module) if path in latest), None)
                followers[leader].append(layer)
    return followers
