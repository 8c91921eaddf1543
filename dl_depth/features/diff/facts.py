"""What is compared of a layer, and the pairs in which the layers of two models are compared."""

import re
from typing import Any

from dl_depth.engine.figures.layers import Layer

Pair = tuple[Layer | None, Layer | None]  # in the old model and in the new; None where one lacks it
OLD, NEW = 0, 1  # the sides of a pair

USUAL_SETTINGS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "transposed": False}


def plain_settings(layer: Layer) -> dict[str, Any]:
    """Returns the layer's settings without the usual values. A size that is the same on every axis is given once."""
    settings = {}
    for name, value in layer.settings.items():
        if isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        if value != USUAL_SETTINGS.get(name):
            settings[name] = value
    return settings


def chosen_facts(layer: Layer) -> str:
    """Returns a key for what was chosen for this layer, as against what follows from the size of its input."""
    settings = () if layer.kind == "matmul" else sorted(plain_settings(layer).items())
    return repr((layer.kind, layer.op, layer.params, settings))


def all_facts(layer: Layer) -> str:
    """Returns a key for what was chosen for this layer, with its MACs and its output's shape."""
    return repr((chosen_facts(layer), layer.macs, layer.output_shape))


def role_of(layer: Layer) -> str:
    """Returns its path without the numbers of blocks, which shift. This tells apart layers that are alike by chance."""
    return re.sub(r"[0-9]+(?=\.)|(?<![^.])[0-9]+$", "", layer.module)
