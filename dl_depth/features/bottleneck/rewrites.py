"""Prices the usual replacements for a costly layer. They change the model, and nothing is claimed about accuracy."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dl_depth.engine.figures.blocks import spanning
from dl_depth.engine.figures.layers import Layer, Ties
from dl_depth.engine.graph.settings import window_count
from dl_depth.features.bottleneck.convolutions import Conv, bias_count, parameter_count, reduced, separable, stacked
from dl_depth.support.records import Record, grouped

_REDUCTION = 4  # as in ResNet's bottleneck
_LEAST_SAVING = 0.01  # of the model's parameters or MACs
_NARROWEST_REDUCED = 16
_DEFAULT_GEOMETRY = {"stride": 1, "padding": 0, "dilation": 1}


class Rewrite(Record, frozen=True):
    """The replacement of a layer and its repeats, which are alike in all but the numbers in their names."""

    module: str  # of the first
    kind: str  # reduction, stacked, separable or global_pool
    layers: list[str]  # of the replacement, in words
    params_saved: int
    macs_saved: int
    name: str  # of them all
    repeats: list[str]  # the name of each, with the first
    weights: int  # of one replacement


class _Replacement(NamedTuple):
    """One way to replace a single layer, before its repeats and ties are counted."""

    kind: str
    layers: list[str]
    params_before: int
    weights: int
    biases: int
    macs_saved: int  # over all the layer's calls


def ranked_rewrites(layers: Sequence[list[Layer]], ties: Ties) -> list[tuple[Rewrite, list[Layer]]]:
    """Returns the rewrites that save enough, best first, each with the calls that it replaces.

    Each item of `layers` is all the calls of one layer.
    """
    by_name = {call.name: call for calls in layers for call in calls}
    total_params = max(sum(call.params for call in by_name.values()), 1)
    total_macs = max(sum(call.macs for call in by_name.values()), 1)

    def saving(rewrite: Rewrite) -> float:
        return max(rewrite.params_saved / total_params, rewrite.macs_saved / total_macs)

    learned = [calls for calls in layers if (calls[0].params or calls[0].name in ties) and calls[0].settings]
    found = []
    for repeats in grouped(learned, _likeness).values():
        for rewrite in rewrites_for(repeats, by_name, ties):
            if saving(rewrite) >= _LEAST_SAVING:
                found.append((rewrite, [call for calls in repeats for call in calls]))
    return sorted(found, key=lambda pair: -saving(pair[0]))


def _likeness(calls: list[Layer]) -> object:
    """Returns what is equal for a layer's repeats: its name without numbers, its settings and its input shapes."""
    shapes = [call.input_shape for call in calls]
    return re.sub("[0-9]+", "0", calls[0].label), repr((calls[0].settings, shapes))


def rewrites_for(repeats: Sequence[list[Layer]], by_name: Mapping[str, Layer], ties: Ties) -> Iterator[Rewrite]:
    """Yields each rewrite that applies to a layer and its repeats. Each item of `repeats` is all the calls of one.

    Ties among them are kept. A weight that another layer reads too is kept, and so is not saved.
    """
    calls = repeats[0]
    if any(call.input_shape is None for call in calls):
        return
    layers = [repeat[0] for repeat in repeats]
    names = [layer.label for layer in layers]
    name = f"{spanning(names)} x{len(names)}" if len(names) > 1 else names[0]
    replaced = {call.name for repeat in repeats for call in repeat}
    still_read = {
        owner: params for reader, (owner, params) in ties.items() if owner in replaced and reader not in replaced
    }
    weight_copies = len({ties[layer.name][0] if layer.name in ties else layer.name for layer in layers})
    bias_copies = max(weight_copies, sum(layer.params > 0 for layer in layers))
    if calls[0].kind == "convolution":
        replacements = _convolution_replacements(calls)
    else:
        replacements = _pooling_replacements(calls, by_name)
    for replacement in replacements:
        freed = sum(min(layer.params, replacement.params_before) for layer in layers) - sum(still_read.values())
        added = weight_copies * replacement.weights + bias_copies * replacement.biases
        yield Rewrite(
            module=calls[0].module,
            kind=replacement.kind,
            layers=replacement.layers,
            params_saved=freed - added,
            macs_saved=len(repeats) * replacement.macs_saved,
            name=name,
            repeats=names,
            weights=replacement.weights,
        )


def designs_for(layer: Layer) -> dict[str, list[Conv]]:
    """Returns a convolution as it is, under "direct", and as each kind of rewrite would have it.

    It is empty for a transposed, grouped or 1x1 convolution.
    """
    settings = layer.settings
    if not settings or settings["transposed"] or settings["groups"] > 1 or max(settings["kernel_size"]) == 1:
        return {}
    kernel = tuple(settings["kernel_size"])
    geometry = {name: settings[name] for name in _DEFAULT_GEOMETRY}
    conv = Conv(settings["in_channels"], settings["out_channels"], kernel, 1, geometry)
    designs = {"direct": [conv]}
    if conv.in_channels >= _NARROWEST_REDUCED:
        designs["reduction"] = reduced(conv, conv.in_channels // _REDUCTION)
    is_plain = set(settings["stride"]) == set(settings["dilation"]) == {1}
    is_square = len(set(kernel)) == 1
    if is_plain and is_square and kernel[0] > 3 and kernel[0] % 2:
        designs["stacked"] = stacked(conv)
    designs["separable"] = separable(conv)
    return designs


def _convolution_replacements(calls: Sequence[Layer]) -> Iterator[_Replacement]:
    designs = designs_for(calls[0])
    direct = designs.pop("direct", [])
    for kind, convs in designs.items():
        has_bias = calls[0].settings["bias"]
        yield _Replacement(
            kind=kind,
            layers=[str(conv) for conv in convs],
            params_before=parameter_count(direct, has_bias),
            weights=sum(conv.weights for conv in convs),
            biases=bias_count(convs, has_bias),
            macs_saved=sum(_macs(direct, call) - _macs(convs, call) for call in calls),
        )


def _macs(convs: list[Conv], call: Layer) -> int:
    """Returns the MACs of these convolutions in a row, on the input of this call."""
    return sum(conv.macs_for(shape) for conv, shape in zip(convs, output_shapes(convs, call), strict=True))


def output_shapes(convs: list[Conv], call: Layer) -> Iterator[tuple[int, ...]]:
    """Yields the output shape of each of these convolutions in a row, on the input of this call."""
    input_shape = call.input_shape or []
    axes = len(convs[0].kernel)
    batch = input_shape[: -axes - 1]
    sizes = input_shape[-axes:]
    for conv in convs:
        if list(conv.kernel) == call.settings["kernel_size"]:
            sizes = (call.output_shape or [])[-axes:]  # as recorded, since the padding may be uneven
        else:
            geometry = [conv.geometry.get(name, [default] * axes) for name, default in _DEFAULT_GEOMETRY.items()]
            sizes = list(map(window_count, sizes, conv.kernel, *geometry))
        yield (*batch, conv.out_channels, *sizes)


def _pooling_replacements(calls: Sequence[Layer], by_name: Mapping[str, Layer]) -> Iterator[_Replacement]:
    """Yields global pooling and a smaller linear layer, if this is a linear layer on a whole flattened map."""
    layer = calls[0]
    map_shape = _feature_map_before(layer, by_name) if layer.kind == "linear" else None
    if map_shape is None:
        return
    _, channels, *grid = map_shape
    in_features = channels * math.prod(grid)
    if layer.settings.get("in_features") != in_features:
        return
    out_features = layer.settings.get("out_features", 0)
    biases = out_features if layer.settings["bias"] else 0
    macs = sum(call.macs for call in calls)
    yield _Replacement(
        kind="global_pool",
        layers=["global average pooling", f"linear {channels} to {out_features}"],
        params_before=in_features * out_features + biases,
        weights=channels * out_features,
        biases=biases,
        macs_saved=macs - macs // math.prod(grid),
    )


def _feature_map_before(layer: Layer, by_name: Mapping[str, Layer]) -> list[int] | None:
    """Returns the shape of the feature map that feeds a layer, looking past norms and activations of flat data."""

    def only_source(reader: Layer) -> Layer | None:
        return by_name.get(reader.inputs[0]) if len(reader.inputs) == 1 else None

    source = only_source(layer)
    while source and source.kind in ("activation", "norm") and len(source.output_shape or ()) == 2:
        source = only_source(source)
    if not source or len(source.output_shape or ()) < 3:
        return None
    if not source.receptive_field or not source.receptive_field.size:
        return None
    return source.output_shape
